"""What PyTorch's profiler adds to each host event, as operators that do no work reveal it. Times are nanoseconds.

Kineto costs about the same for every event, half of it within the event and half around it. The execution trace
observer writes each argument out, mostly within the event.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

_LEAVES = "as_strided", "view", "_unsafe_view", "_reshape_alias", "alias", "resolve_conj", "resolve_neg"
_WRAPPERS = "t", "transpose", "expand", "select", "slice", "unsqueeze", "squeeze", "permute", "narrow", "detach"
IDLE_OPERATORS = frozenset(f"aten::{name}" for name in (*_LEAVES, *_WRAPPERS))
_AROUND_ONE_CHILD = frozenset(f"aten::{name}" for name in _WRAPPERS)
# Their own time is nearly all the profiler's, however it varies, so they may give more than the usual.
CHEAP_OPERATORS = IDLE_OPERATORS | {f"aten::{name}" for name in ("to", "_to_copy", "empty", "empty_strided", "reshape")}
CHEAP_MARGIN = 2.5
_USUAL_KINETO, _MOST_KINETO = 2000, 3000  # beyond the latter, it is the observer
_UNSEEN, _UNSEEN_OBSERVER = 1.4, 1.1  # cold caches and freed records slow the code between events too
OUTER_WEIGHT = 1  # what the observer spends around an operator
_OUTLIER = 3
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
    """A wrapper's own time holds one whole event's cost: its own inner part, and its child's outer part."""
    if len(samples) < _LEAST_SAMPLES:
        return Overhead(_USUAL_KINETO)
    wrappers = [sample.own_time for sample in samples if sample.name in _AROUND_ONE_CHILD]
    seen = median_low(wrappers or [2 * sample.own_time for sample in samples])
    event = min(_MOST_KINETO, round(_UNSEEN * seen))
    # What adds up is the mean, but a thread that lost its core must not count.
    weights = [one.weight + OUTER_WEIGHT * (one.name in _AROUND_ONE_CHILD) for one in samples]
    longest = _OUTLIER * median_low(one.own_time / weight for one, weight in zip(samples, weights, strict=True))
    total = sum(min(one.own_time, longest * weight) - event for one, weight in zip(samples, weights, strict=True))
    return Overhead(event, max(0, round(_UNSEEN_OBSERVER * total / sum(weights))), True)
