"""How much a collective moves over each link."""

from __future__ import annotations

RING_KINDS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")


def bus_factor(kind: str, members: int) -> float:
    """Bytes on each link for each byte of a rank's input, as NCCL's benchmarks count them."""
    if kind not in RING_KINDS:
        return 1
    if kind == "all_gather":
        return members - 1
    return (2 if kind == "all_reduce" else 1) * (members - 1) / members
