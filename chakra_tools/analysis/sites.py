"""Time by nn.Module and source line, where the trace has Python's stacks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from chakra_tools.analysis.typical_step import NodeRef, TypicalStep
from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.model.structure import nearest
from chakra_tools.model.tables import Array


@dataclass
class SiteTime:
    """Figures are for one rank, on average."""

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
    host = total(operators, nodes.length[operators])
    device = total(kernels, nodes.length[kernels])
    times = [
        SiteTime(*sites.names[site], calls[site], host[site] / 1000, device[site] / 1000, place)
        for site, place in step.examples(operators, sites.site_of_node[operators], nodes.length[operators]).items()
    ]
    return sorted(times, key=lambda time: (-time.device_us, -time.host_us))
