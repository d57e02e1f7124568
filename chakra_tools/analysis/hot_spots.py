"""The blocking host syncs and the costliest kernels of a step."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from chakra_tools.analysis.sites import Sites
from chakra_tools.analysis.typical_step import NodeRef, TypicalStep
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.model.naming import operators_of, outermost_operators
from chakra_tools.model.structure import host_syncs
from chakra_tools.model.tables import Array


@dataclass
class HotSpot:
    name: str
    detail: str  # of a sync, the runtime call; of a kernel, its commonest operator
    calls: int  # over all ranks
    time_us: float  # the mean over ranks
    calls_per_rank: float
    place: NodeRef | None
    source: str = ""  # the line that made the call at `place`


def blocking_syncs(step: TypicalStep, sites: Sites) -> list[HotSpot]:
    job = step.job
    rows = step.within(host_syncs(step.job))
    start = step.schedule.start(rows)
    before = job.previous[rows]
    blocked = np.where(before == NO_ROW, 0, start - step.schedule.end[before])
    spots = _tally(step, rows, outermost_operators(job.nodes, rows), job.nodes.name[rows], blocked)
    for spot in spots:
        if spot.place and len(sites.site_of_node):
            (site,) = sites.of(job.nodes.rows_of(job.ranks.index(spot.place.rank), [spot.place.node]))
            spot.source = sites.names[site][1]
    return spots


def kernels(step: TypicalStep) -> list[HotSpot]:
    nodes = step.job.nodes
    rows = step.within(step.job.computing)
    operators = np.where(nodes.parent[rows] == NO_ROW, len(nodes.names), operators_of(nodes, rows))
    return _tally(step, rows, nodes.name[rows], operators, nodes.length[rows])


def _tally(step: TypicalStep, rows: Array, names: Array, details: Array, times: Array) -> list[HotSpot]:
    """Sum the rows by name. `names` and `details` index `Nodes.names`, where the index after the last means none."""
    texts = (*step.job.nodes.names, "")
    weight = step.weights(rows)
    ranks = len(step.job.ranks)
    calls = np.bincount(names, weight)
    totals = (np.bincount(names, weight * times) / ranks / 1000).tolist()
    pairs, counts = np.unique(names.astype(np.int64) * len(texts) + details, return_counts=True)
    commonest = dict(divmod(pair, len(texts)) for pair in pairs[np.argsort(counts, kind="stable")].tolist())
    examples = step.examples(rows, names, times)
    spots = [
        HotSpot(
            name=texts[name],
            detail=texts[detail],
            calls=int(np.ceil(calls[name])),
            time_us=totals[name],
            calls_per_rank=float(calls[name]) / ranks,
            place=examples[name],
        )
        for name, detail in commonest.items()
    ]
    return sorted(spots, key=lambda spot: (-spot.time_us, spot.name))
