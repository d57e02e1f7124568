"""The blocking host syncs and the costliest kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from chakra_tools.graph.simulation import Schedule
from chakra_tools.graph.structure import Structure
from chakra_tools.report.breakdown import is_device_compute
from chakra_tools.whatif.host_syncs import is_host_sync


@dataclass
class HotSpot:
    name: str
    detail: str  # of a sync, the runtime call; of a kernel, its commonest operator
    calls: int  # over all ranks
    time_us: float  # the mean over ranks


def _tally(items: Iterable[tuple[str, str, int]], ranks: int) -> list[HotSpot]:
    times: Counter[str] = Counter()
    details: dict[str, Counter[str]] = {}
    for name, detail, time in items:
        times[name] += time
        details.setdefault(name, Counter())[detail] += 1
    return [
        HotSpot(name, details[name].most_common(1)[0][0], details[name].total(), time / ranks / 1000)
        for name, time in times.most_common()
    ]


def host_syncs(structures: dict[int, Structure], schedule: Schedule) -> list[HotSpot]:
    def blocked(rank: int, node_id: int, before: tuple[int, ...]) -> int:
        start = schedule.start[rank][node_id]
        return start - max((schedule.end[rank][source] for source in before), default=start)

    return _tally(
        (
            (structure.outermost_operator(node), node.name, blocked(rank, node.id, node.after))
            for rank, structure in structures.items()
            for node in structure.nodes
            if node.edges and is_host_sync(node)
        ),
        len(structures),
    )


def kernels(structures: dict[int, Structure]) -> list[HotSpot]:
    return _tally(
        (
            (node.name, structure.operator_name(node) if node.parents else "", node.inclusive)
            for structure in structures.values()
            for node in structure.nodes
            if is_device_compute(node)
        ),
        len(structures),
    )
