"""The blocking host syncs and the costliest kernels of a step."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from chakra_tools.analysis.typical_step import TypicalStep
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


def blocking_syncs(step: TypicalStep) -> list[HotSpot]:
    nodes, rows = step.job.nodes, step.within(host_syncs(step.job))
    start, before = step.schedule.start(rows), step.job.previous[rows]
    blocked = np.where(before == NO_ROW, 0, start - step.schedule.end[before])
    return _tally(step, rows, outermost_operators(nodes, rows), nodes.name[rows], blocked)


def kernels(step: TypicalStep) -> list[HotSpot]:
    nodes, rows = step.job.nodes, step.within(step.job.computing)
    operators = np.where(nodes.parent[rows] == NO_ROW, len(nodes.names), operators_of(nodes, rows))
    return _tally(step, rows, nodes.name[rows], operators, nodes.length[rows])


def _tally(step: TypicalStep, rows: Array, names: Array, details: Array, times: Array) -> list[HotSpot]:
    """Names and details are places in `Nodes.names`; the place after its last stands for none."""
    texts, weight = (*step.job.nodes.names, ""), step.weights(rows)
    calls, totals = np.ceil(np.bincount(names, weight)), np.bincount(names, weight * times) / len(step.job.ranks) / 1000
    pairs, counts = np.unique(names.astype(np.int64) * len(texts) + details, return_counts=True)
    commonest = dict(divmod(pair, len(texts)) for pair in pairs[np.argsort(counts, kind="stable")].tolist())
    found = [
        HotSpot(texts[name], texts[detail], int(calls[name]), float(totals[name])) for name, detail in commonest.items()
    ]
    return sorted(found, key=lambda spot: (-spot.time_us, spot.name))
