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
        places: dict[tuple[str, str], int] = {}
        self.nodes, has_any = graphs.nodes, any(info.sites for info in graphs.infos)
        self.own = np.full(len(graphs.nodes) if has_any else 0, NO_ROW, np.int32)
        for index, info in enumerate(graphs.infos):
            if info.sites:
                rows = graphs.nodes.rows_of(index, [node for site in info.sites for node in site.at])
                numbers = [places.setdefault((site.module, site.source), len(places)) for site in info.sites]
                self.own[rows[rows != NO_ROW]] = np.repeat(numbers, [len(site.at) for site in info.sites])[
                    rows != NO_ROW
                ]
        self.names = [*places, ("", "")]  # so that NO_ROW has one

    def of(self, rows: Array) -> Array:
        """For each row, a place in `names`: that of the outermost operator around it."""
        if not len(self.own):
            return np.full(len(rows), NO_ROW)
        holders = nearest(self.nodes.parent, rows, lambda at: self.own[at] != NO_ROW)
        return np.where(holders == NO_ROW, NO_ROW, self.own[holders])


def by_site(step: TypicalStep, sites: Sites) -> list[SiteTime]:
    if not len(sites.own):
        return []
    nodes, count = step.job.nodes, len(step.job.ranks)
    operators, kernels = step.within(np.flatnonzero(sites.own != NO_ROW)), step.within(step.job.computing)
    kernels = kernels[sites.of(kernels) != NO_ROW]

    def total(rows: Array, values: Array | int) -> list[float]:
        return list((np.bincount(sites.of(rows), step.weights(rows) * values, len(sites.names)) / count).tolist())

    calls, host, device = (
        total(operators, 1),
        total(operators, nodes.length[operators]),
        total(kernels, nodes.length[kernels]),
    )
    found = [
        SiteTime(*sites.names[site], calls[site], host[site] / 1000, device[site] / 1000, place)
        for site, place in step.examples(operators, sites.own[operators], nodes.length[operators]).items()
    ]
    return sorted(found, key=lambda one: (-one.device_us, -one.host_us))
