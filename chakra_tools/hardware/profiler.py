"""What PyTorch's profiler adds to each host event, as operators that do no work reveal it. Times are nanoseconds.

Kineto costs about the same for every event, half of it within the event and half around it. The execution trace
observer writes each argument out, within the event.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

_LEAVES = "as_strided", "view", "_unsafe_view", "_reshape_alias", "alias", "resolve_conj", "resolve_neg"
_WRAPPERS = "t", "transpose", "expand", "select", "slice", "unsqueeze", "squeeze", "permute", "narrow", "detach"
IDLE_OPERATORS = frozenset(f"aten::{name}" for name in (*_LEAVES, *_WRAPPERS))
_AROUND_ONE_CHILD = frozenset(f"aten::{name}" for name in _WRAPPERS)
_USUAL_KINETO, _MOST_KINETO = 2000, 3000  # beyond the latter, it is the observer
_LEAST_SAMPLES = 5
WORTH_A_WARNING = 0.1  # of the step


class Sample(NamedTuple):
    name: str
    own_time: int
    weight: int


class Overhead(NamedTuple):
    """A rank's. With `is_measured` false it had too few idle operators, and has Kineto's usual cost."""

    event: int = 0  # for each event
    argument: int = 0  # for each unit of an operator's weight
    is_measured: bool = False
    share: float = 0.0  # of the window, at most

    @property
    def frame(self) -> int:
        """For each Python call, where those are recorded."""
        return self.event // 2


def weight_of(types: str) -> int:
    """How much the observer has to write of an operator: each number counts, and a tensor twice."""
    return 2 + types.count(",") + types.count("Tensor")


def overhead_from(samples: Sequence[Sample]) -> Overhead:
    """A wrapper's own time holds one whole event's cost: its own inner half, and its child's outer half."""
    if len(samples) < _LEAST_SAMPLES:
        return Overhead(_USUAL_KINETO)
    wrappers = [sample.own_time for sample in samples if sample.name in _AROUND_ONE_CHILD]
    event = min(_MOST_KINETO, median_low(wrappers or [2 * sample.own_time for sample in samples]))
    return Overhead(event, max(0, median_low((one.own_time - event) // one.weight for one in samples)), True)
