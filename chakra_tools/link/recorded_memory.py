"""A rank's memory, from Kineto's [memory] events."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from itertools import accumulate

from chakra_tools.link.model import Window
from chakra_tools.records import Memory, thinned
from chakra_tools.traces.events import NONE, Allocation, HostEvent

_LARGEST = (1 << 60) - 1


def recorded_memory(
    allocations: list[Allocation], events: list[HostEvent], window: Window, on_host: bool
) -> Memory | None:
    """Of the device with the highest peak."""
    by_device = defaultdict(list)
    for one in sorted(allocations, key=lambda one: one.time):
        if (one.device[0] == 0) == on_host:
            by_device[one.device].append(one)
    found = [_of_device(own, events, window, on_host) for own in by_device.values()] if events else []
    return max(filter(None, found), key=lambda memory: memory.peak, default=None)


def _of_device(own: list[Allocation], events: list[HostEvent], window: Window, on_host: bool) -> Memory | None:
    has_totals = own[0].allocated != NONE
    totals = [one.allocated for one in own] if has_totals else accumulate(one.growth for one in own)
    inside = [(one, total) for one, total in zip(own, totals, strict=True) if window.start <= one.time <= window.end]
    if not inside:
        return None
    curve = [
        (max(0, bisect_right(events, one.time, key=lambda event: event.start) - 1), min(max(0, total), _LARGEST))
        for one, total in inside
    ]
    reserved = min(max(one.reserved for one, _ in inside), _LARGEST)
    peak = max(size for _, size in curve)
    return Memory("kineto", peak, thinned(curve), {}, reserved if reserved > 0 else None, on_host or not has_totals)
