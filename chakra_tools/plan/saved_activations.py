"""The activations that each part of a model keeps for its backward."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from chakra_tools.kernels.tensors import Tensor


@dataclass
class Made:
    at: int
    bytes: int
    last_read: int | None = None  # by a backward


class Storages:
    """Shown each operator in order."""

    def __init__(self) -> None:
        self.latest: dict[int, Made] = {}
        self.clock = 0

    def forward(self, inputs: list[Tensor], outputs: list[Tensor]) -> list[Made]:
        """Ids are reused, so a result that is none of its operator's inputs is new."""
        self.clock += 1
        read = {tensor.storage for tensor in inputs}
        made = {one.storage: Made(self.clock, one.bytes) for one in outputs if one.storage and one.storage not in read}
        self.latest |= made
        return list(made.values())

    def backward(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.forward(inputs, outputs)
        for tensor in inputs:
            if tensor.storage in self.latest:
                self.latest[tensor.storage].last_read = self.clock


def most_kept(made: Iterable[Made]) -> int:
    """At one time, so microbatches count only while they are in flight together."""
    changes = [
        change
        for one in made
        if one.last_read is not None
        for change in ((one.at, one.bytes), (one.last_read, -one.bytes))
    ]
    return max(accumulate(growth for _, growth in sorted(changes)), default=0)
