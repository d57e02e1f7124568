"""Where a step's time goes in the user's program: modules, source lines, blocking syncs, pauses and costly kernels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.job.job import Graphs
from chakra_tools.job.kinds import NO_ROW
from chakra_tools.job.structure import host_syncs, nearest, operators_of, outermost_operators
from chakra_tools.report.typical_step import NodeRef, TypicalStep, node_ref_of


@dataclass
class SiteTime:
    """The time of one module and source line, for one rank on average."""

    module: str
    source: str
    operators: float
    host_us: float
    device_us: float
    place: NodeRef | None


class Sites:
    def __init__(self, graphs: Graphs) -> None:
        self.nodes = graphs.nodes
        has_any = any(info.sites for info in graphs.infos)
        self.site_of_node = np.full(
            len(graphs.nodes) if has_any else 0, NO_ROW, np.int32
        )  # by row: an index into `names`
        index_of: dict[tuple[str, str], int] = {}
        for rank_index, info in enumerate(graphs.infos):
            if not info.sites:
                continue
            rows = graphs.nodes.rows_of(rank_index, [node for site in info.sites for node in site.at])
            indexes = [index_of.setdefault((site.module, site.source), len(index_of)) for site in info.sites]
            index_by_node = np.repeat(indexes, [len(site.at) for site in info.sites])
            self.site_of_node[rows[rows != NO_ROW]] = index_by_node[rows != NO_ROW]
        self.names = [*index_of, ("", "")]  # NO_ROW takes the last

    def of(self, rows: Array) -> Array:
        """Return, for each row, the index in `names` of the site of the outermost operator around it."""
        if not len(self.site_of_node):
            return np.full(len(rows), NO_ROW)
        holders = nearest(self.nodes.parent, rows, lambda at: self.site_of_node[at] != NO_ROW)
        return np.where(holders == NO_ROW, NO_ROW, self.site_of_node[holders])


def by_site(step: TypicalStep, sites: Sites) -> list[SiteTime]:
    if not len(sites.site_of_node):
        return []
    nodes = step.job.nodes
    count = len(step.job.ranks)
    operators = step.within(np.flatnonzero(sites.site_of_node != NO_ROW))
    kernels = step.within(step.job.computing)
    kernels = kernels[sites.of(kernels) != NO_ROW]

    def total(rows: Array, values: Array | None) -> list[float]:
        return list((np.bincount(sites.of(rows), values, len(sites.names)) / count).tolist())

    calls = total(operators, None)
    host = total(operators, step.own_lengths(operators))
    device = total(kernels, nodes.length[kernels])
    times = [
        SiteTime(*sites.names[site], calls[site], host[site] / 1000, device[site] / 1000, place)
        for site, place in step.examples(operators, sites.site_of_node[operators], nodes.length[operators]).items()
    ]
    return sorted(times, key=lambda time: (-time.device_us, -time.host_us))


@dataclass
class HotSpot:
    name: str
    detail: str  # of a sync, the runtime call; of a kernel, its commonest operator
    calls: int  # over all ranks
    time_us: float  # the mean over ranks
    calls_per_rank: float
    place: NodeRef | None
    source: str = ""  # the line that made the call at `place`


@dataclass
class HostPause:
    rank: int
    cause: str  # "garbage collection" where `capture` recorded one, and else "unknown"
    within: str  # the event that it fell in
    time_us: float
    step: int | None  # None outside the whole steps
    place: NodeRef | None


def blocking_syncs(step: TypicalStep, sites: Sites) -> list[HotSpot]:
    job = step.job
    rows = step.within(host_syncs(step.job))
    if step.is_measured:
        blocked = step.own_lengths(rows)
    else:
        before = job.previous[rows]
        blocked = np.where(before == NO_ROW, 0, step.schedule.start(rows) - step.schedule.end[before])
    operators = outermost_operators(job.nodes, rows)
    spots = _tally(step, rows, operators, job.nodes.name[rows], blocked, any_rank=True)
    for spot in spots:
        if spot.place and len(sites.site_of_node):
            (site,) = sites.of(job.nodes.rows_of(job.ranks.index(spot.place.rank), [spot.place.node]))
            spot.source = sites.names[site][1]
    return spots


def host_pauses(step: TypicalStep) -> list[HostPause]:
    """Return those of all steps, since a pause seldom falls in the typical one. The longest comes first."""
    job = step.job
    pauses = []
    for row, owner, length, is_collection, _ in zip(*(column.tolist() for column in step.pauses), strict=True):
        step_index = int(job.steps.of_node[row])
        pause = HostPause(
            rank=job.ranks_of(np.array([row]))[0],
            cause="garbage collection" if is_collection else "unknown",
            within="" if owner == NO_ROW else job.nodes.name_of(owner),
            time_us=length / 1000,
            step=None if step_index == NO_ROW else job.steps.numbers[step_index],
            place=node_ref_of(job, owner),
        )
        pauses.append(pause)
    return sorted(pauses, key=lambda pause: -pause.time_us)


def kernels(step: TypicalStep) -> list[HotSpot]:
    nodes = step.job.nodes
    rows = step.within(step.job.computing)
    operators = np.where(nodes.parent[rows] == NO_ROW, len(nodes.names), operators_of(nodes, rows))
    return _tally(step, rows, nodes.name[rows], operators, nodes.length[rows])


def _tally(
    step: TypicalStep, rows: Array, names: Array, details: Array, times: Array, any_rank: bool = False
) -> list[HotSpot]:
    """Sum the rows by name. `names` and `details` index `Nodes.names`, where the index after the last means none."""
    texts = (*step.job.nodes.names, "")

    ranks = len(step.job.ranks)
    calls = np.bincount(names)
    totals = (np.bincount(names, times) / ranks / 1000).tolist()
    pairs, counts = np.unique(names.astype(np.int64) * len(texts) + details, return_counts=True)
    commonest = dict(divmod(pair, len(texts)) for pair in pairs[np.argsort(counts, kind="stable")].tolist())
    examples = step.examples(rows, names, times, any_rank)
    spots = [
        HotSpot(
            name=texts[name],
            detail=texts[detail],
            calls=int(calls[name]),
            time_us=totals[name],
            calls_per_rank=float(calls[name]) / ranks,
            place=examples[name],
        )
        for name, detail in commonest.items()
    ]
    return sorted(spots, key=lambda spot: (-spot.time_us, spot.name))
