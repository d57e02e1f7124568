"""Each rank's peak memory, and whether it fits its GPU."""

from __future__ import annotations

from dataclasses import dataclass

from chakra_tools.analysis.typical_step import NodeRef
from chakra_tools.hardware.gpu import Gpu, usable_bytes
from chakra_tools.model.job import Graphs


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
    found = []
    for rank, info, gpu in zip(graphs.ranks, graphs.infos, gpus, strict=True):
        capacity = usable_bytes(gpu) if gpu else None
        if (memory := info.memory) is None:
            found.append(RankMemory(rank, None, None, False, {}, None, capacity, None, None))
            continue
        fits = None if capacity is None or (memory.is_partial and memory.peak <= capacity) else memory.peak <= capacity
        place = NodeRef(rank, max(memory.curve, key=lambda point: point[1])[0]) if memory.curve else None
        found.append(
            RankMemory(
                rank,
                memory.peak,
                memory.found_by,
                memory.is_partial,
                memory.parts,
                memory.reserved,
                capacity,
                fits,
                place,
            )
        )
    return found
