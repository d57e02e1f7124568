"""Each rank's peak memory, and whether it fits its GPU."""

from __future__ import annotations

from dataclasses import dataclass

from chakra_tools.analysis.typical_step import NodeRef
from chakra_tools.hardware.gpu import Gpu, usable_bytes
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


def memory_of(graphs: Graphs, gpus: list[Gpu | None]) -> list[RankMemory]:
    return [_of_rank(rank, info.memory, gpu) for rank, info, gpu in zip(graphs.ranks, graphs.infos, gpus, strict=True)]


def _of_rank(rank: int, memory: Memory | None, gpu: Gpu | None) -> RankMemory:
    capacity = usable_bytes(gpu) if gpu else None
    fits = None
    if memory and capacity is not None:
        if memory.peak > capacity:
            fits = False
        elif not memory.is_partial:  # otherwise the true peak may be higher
            fits = True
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
        fits=fits,
        place=peak_node,
    )
