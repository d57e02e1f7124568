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
    """Return the memory of the device with the highest peak."""
    by_device = defaultdict(list)
    for allocation in sorted(allocations, key=lambda allocation: allocation.time):
        if (allocation.device[0] == 0) == on_host:
            by_device[allocation.device].append(allocation)
    by_each_device = (
        [_of_device(device_allocations, events, window, on_host) for device_allocations in by_device.values()]
        if events
        else []
    )
    return max(filter(None, by_each_device), key=lambda memory: memory.peak, default=None)


def _of_device(
    device_allocations: list[Allocation], events: list[HostEvent], window: Window, on_host: bool
) -> Memory | None:
    has_totals = device_allocations[0].allocated != NONE
    totals = (
        [allocation.allocated for allocation in device_allocations]
        if has_totals
        else accumulate(allocation.growth for allocation in device_allocations)
    )
    inside = [
        (allocation, total)
        for allocation, total in zip(device_allocations, totals, strict=True)
        if window.start <= allocation.time <= window.end
    ]
    if not inside:
        return None
    curve = [
        (max(0, bisect_right(events, allocation.time, key=lambda event: event.start) - 1), min(max(0, total), _LARGEST))
        for allocation, total in inside
    ]
    reserved = min(max(allocation.reserved for allocation, _ in inside), _LARGEST)
    peak = max(size for _, size in curve)
    return Memory(
        found_by="kineto",
        peak=peak,
        curve=thinned(curve),
        parts={},
        reserved=reserved if reserved > 0 else None,
        is_partial=on_host or not has_totals,
    )
