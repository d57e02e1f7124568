"""Each rank's peak memory, and whether it fits its GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from chakra_tools.analysis.typical_step import NodeRef
from chakra_tools.model.job import Graphs
from chakra_tools.records import Memory


@dataclass
class RankMemory:
    rank: int
    peak_bytes: int | None  # None where neither trace tells
    found_by: str | None  # kineto, lifetimes or dry_run
    at_least: bool  # what was allocated before the profile is missing
    parts: dict[str, int]
    reserved_bytes: int | None
    capacity_bytes: int | None  # what the GPU has for tensors
    fits: bool | None
    place: NodeRef | None


def memory_of(graphs: Graphs, capacities: Sequence[int | None]) -> list[RankMemory]:
    by_rank = zip(graphs.ranks, graphs.infos, capacities, strict=True)
    return [_of_rank(rank, info.memory, capacity) for rank, info, capacity in by_rank]


def _of_rank(rank: int, memory: Memory | None, capacity: int | None) -> RankMemory:
    peak_node = None
    if memory and memory.curve:
        node_id, _ = max(memory.curve, key=lambda point: point[1])
        peak_node = NodeRef(rank, node_id)
    return RankMemory(
        rank=rank,
        peak_bytes=memory.peak if memory else None,
        found_by=memory.found_by if memory else None,
        at_least=memory.is_partial if memory else False,
        parts=memory.parts if memory else {},
        reserved_bytes=memory.reserved if memory else None,
        capacity_bytes=capacity,
        fits=memory.fits(capacity) if memory else None,
        place=peak_node,
    )
