"""A rank's peak memory, from its memory events or from the lifetimes of its tensors."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from itertools import accumulate, compress

from msgspec.structs import replace

from chakra_tools.link.model import LinkedTrace
from chakra_tools.model.lifetimes import BACKWARD, BEFORE_THE_TRACE, ON_DEVICE, ON_HOST, lifetimes_of, phases_of
from chakra_tools.records import ACTIVATIONS, MEMORY_PARTS, Memory, thinned
from chakra_tools.traces.events import HostEvent

_MAKES_STATE = {f"aten::{name}" for name in ("zeros", "zeros_like", "new_zeros", "full_like", "ones_like", "clone")}
_LARGEST = (1 << 60) - 1


def memory_of(trace: LinkedTrace) -> Memory | None:
    """Prefer Kineto's memory events to the estimate. The estimate can still tell what the peak is made of."""
    recorded = trace.memory
    if not trace.matching.matched or (recorded and (recorded.parts or recorded.is_partial)):
        return recorded
    estimate = _estimate(trace.events, ON_DEVICE if trace.work else ON_HOST)
    if not (recorded and estimate):
        return recorded or estimate
    lasting = {part: size for part, size in estimate.parts.items() if part != ACTIVATIONS}
    rest = recorded.peak - sum(lasting.values())
    return replace(recorded, parts=lasting | {ACTIVATIONS: rest}) if rest >= 0 else recorded


def _estimate(events: list[HostEvent], tensor: re.Pattern[bytes]) -> Memory | None:
    phases = phases_of(events)
    lifetimes = lifetimes_of(events, phases, tensor)
    if not lifetimes:
        return None
    growth = [0] * (len(events) + 1)
    for lifetime in lifetimes:
        if lifetime.born == BEFORE_THE_TRACE:  # it is taken to outlive the trace too
            lifetime.last = len(events) - 1
        growth[max(0, lifetime.born)] += lifetime.size
        growth[lifetime.last + 1] -= lifetime.size
    totals = list(accumulate(growth[:-1]))
    peak = max(totals)
    if peak > _LARGEST:
        return None

    peak_index = totals.index(peak)
    backward = [index for index, phase in enumerate(phases) if phase & BACKWARD]
    parts: Counter[str] = Counter()
    for lifetime in lifetimes:
        if lifetime.born <= peak_index <= lifetime.last:
            spans_a_pass = bisect_left(backward, lifetime.born) < bisect_left(backward, lifetime.last)
            is_kept = spans_a_pass or events[lifetime.born].name in _MAKES_STATE
            parts[lifetime.part(phases[lifetime.born], is_kept)] += lifetime.size
    changes = list(compress(enumerate(totals), growth))
    curve = thinned(changes or [(0, peak)])
    return Memory("lifetimes", peak, curve, {part: parts[part] for part in MEMORY_PARTS if parts[part]})
