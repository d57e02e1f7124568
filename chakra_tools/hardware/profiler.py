"""What PyTorch's profiler adds to each host event, as operators that do no work reveal it. Times are nanoseconds.

Kineto costs about the same for every event, half of it within the event and half around it. The execution trace
observer writes each argument out, mostly within the event.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

_LEAVES = "as_strided", "view", "_unsafe_view", "_reshape_alias", "alias", "resolve_conj", "resolve_neg"
_WRAPPERS = "t", "transpose", "expand", "select", "slice", "unsqueeze", "squeeze", "permute", "narrow", "detach"
IDLE_OPERATORS = frozenset(f"aten::{name}" for name in (*_LEAVES, *_WRAPPERS))
_AROUND_ONE_CHILD = frozenset(f"aten::{name}" for name in _WRAPPERS)
# Their own time is nearly all the profiler's, so up to CHEAP_MARGIN times the usual cost is taken out of them.
CHEAP_OPERATORS = IDLE_OPERATORS | {f"aten::{name}" for name in ("to", "_to_copy", "empty", "empty_strided", "reshape")}
CHEAP_MARGIN = 2.5
# Kineto's cost for each event. What an event costs beyond the most is the observer's.
_USUAL_KINETO = 2000
_MOST_KINETO = 3000
# Cold caches and freed records also slow the code between events, so the cost is this many times what events show.
# Both factors were set on CPU runs of an MLP and a convolutional network, with and without the profiler.
_UNSEEN = 1.4
_UNSEEN_OBSERVER = 1.1
OUTER_WEIGHT = 1  # what the observer spends around an operator
_OUTLIER = 3
_LEAST_SAMPLES = 5
WORTH_A_WARNING = 0.1  # of the step


class Sample(NamedTuple):
    name: str
    own_time: int
    weight: int


class Overhead(NamedTuple):
    """The profiler's cost on one rank. Unless `is_measured`, it had too few idle operators, and has the usual cost."""

    event: int = 0  # for each event
    argument: int = 0  # for each unit of an operator's weight
    is_measured: bool = False

    @property
    def frame(self) -> int:
        """The cost of each Python call, where those are recorded."""
        return self.event // 2


def weight_of(types: str) -> int:
    """Return how much the observer has to write about an operator. Each argument counts, and a tensor twice."""
    return 2 + types.count(",") + types.count("Tensor")


def overhead_from(samples: Sequence[Sample]) -> Overhead:
    """Estimate the profiler's cost from operators that do no work."""
    from statistics import median_low  # here, since it is slow to import and et_converter needs none of this

    if len(samples) < _LEAST_SAMPLES:
        return Overhead(_USUAL_KINETO)

    # A wrapper's own time holds the cost of one whole event: its own inner half, and its child's outer half.
    wrapper_times = [sample.own_time for sample in samples if sample.name in _AROUND_ONE_CHILD]
    whole_event_times = wrapper_times or [2 * sample.own_time for sample in samples]
    event_ns = min(_MOST_KINETO, round(_UNSEEN * median_low(whole_event_times)))

    # The rest is the observer's. Its mean is what adds up, but a thread that lost its core must not count.
    weights = [
        sample.weight + OUTER_WEIGHT if sample.name in _AROUND_ONE_CHILD else sample.weight for sample in samples
    ]
    weighted = list(zip(samples, weights, strict=True))
    most_per_weight = _OUTLIER * median_low(sample.own_time / weight for sample, weight in weighted)
    observer_ns = sum(min(sample.own_time, most_per_weight * weight) - event_ns for sample, weight in weighted)
    argument_ns = max(0, round(_UNSEEN_OBSERVER * observer_ns / sum(weights)))
    return Overhead(event_ns, argument_ns, is_measured=True)
