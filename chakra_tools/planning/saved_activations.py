"""The activations that each part of a model keeps for its backward."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from chakra_tools.kernels.tensors import Tensor


@dataclass
class Allocation:
    made_at: int
    bytes: int
    last_read: int | None = None  # by a backward


class Storages:
    """Follows each storage, from the operator that makes it to the last backward operator that reads it."""

    def __init__(self) -> None:
        self.latest: dict[int, Allocation] = {}
        self.clock = 0

    def forward(self, inputs: list[Tensor], outputs: list[Tensor]) -> list[Allocation]:
        """Return the storages that an operator made. Ids are reused, so a result that is none of its inputs is new."""
        self.clock += 1
        read = {tensor.storage for tensor in inputs}
        allocations = {
            output.storage: Allocation(self.clock, output.bytes)
            for output in outputs
            if output.storage and output.storage not in read
        }
        self.latest |= allocations
        return list(allocations.values())

    def backward(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.forward(inputs, outputs)
        for tensor in inputs:
            if tensor.storage in self.latest:
                self.latest[tensor.storage].last_read = self.clock


def peak_saved_bytes(allocations: Iterable[Allocation]) -> int:
    """Return the most that is saved at one time, so microbatches count only while they are in flight together."""
    changes = []
    for allocation in allocations:
        if allocation.last_read is not None:
            changes.append((allocation.made_at, allocation.bytes))
            changes.append((allocation.last_read, -allocation.bytes))
    return max(accumulate(growth for _, growth in sorted(changes)), default=0)
