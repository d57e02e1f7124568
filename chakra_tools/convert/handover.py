"""Find where one thread hands over to another, as the main thread does to autograd's for backward."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import Struct

from chakra_tools.model.record_names import BACKWARD_PREFIX, STEP_PREFIX
from chakra_tools.traces.events import ANNOTATION, CALL_KINDS, NONE, OPERATOR, SPAN, HostEvent


class Burst(Struct):
    """A stretch in which a thread other than the main one was busy."""

    thread: int
    first: int  # indexes of events
    last: int
    start: int
    end: int
    awaited: list[tuple[int, int]] = []  # the stretches in which the main thread only waited


class Threads(Struct):
    main: int
    passive: set[int]  # threads whose events are no host work: a CPU backend's workers, or bare annotations
    bursts: list[Burst]


def survey_threads(events: list[HostEvent]) -> Threads:
    if len(threads := {event.thread for event in events}) < 2:
        return Threads(next(iter(threads), 0), set(), [])
    by_thread: dict[int, list[int]] = defaultdict(list)
    for index, event in enumerate(events):
        by_thread[event.thread].append(index)
    passive = {
        thread for thread, indexes in by_thread.items() if _is_passive([events[event_index] for event_index in indexes])
    }
    candidates = [thread for thread in by_thread if thread not in passive] or list(by_thread)
    main = max(
        candidates, key=lambda thread: _claim_to_be_main([events[event_index] for event_index in by_thread[thread]])
    )
    passive.discard(main)
    main_events = [events[event_index] for event_index in by_thread[main]]
    marks = thread_marks(main_events)
    calls = [event for event in main_events if event.kind in CALL_KINDS]
    backward = _outermost([event for event in main_events if event.name.startswith(BACKWARD_PREFIX)])
    bursts = []
    for thread in candidates:
        if thread != main:
            thread_bursts = _bursts(events, by_thread[thread], marks)
            if any(events[event_index].kind is OPERATOR for event_index in by_thread[thread]):
                for burst in thread_bursts:
                    # Autograd leaves the CPU's share of backward to the main thread, which waits before and after.
                    shared = backward if events[burst.first].name.startswith(BACKWARD_PREFIX) else []
                    burst.awaited = [
                        (start, end)
                        for start, end in _outside(shared, burst.start, burst.end)
                        if not _marks_between(marks, start, end) and not _inside_any(calls, start)
                    ]
            bursts += thread_bursts
    return Threads(main, passive, bursts)


def _outermost(events: list[HostEvent]) -> list[HostEvent]:
    outer: list[HostEvent] = []
    for event in events:
        if not outer or event.start >= outer[-1].end:
            outer.append(event)
    return outer


def _outside(events: list[HostEvent], start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the parts of an interval that the events do not cover."""
    for index in range(bisect_right(events, start, key=lambda event: event.end), len(events)):
        if events[index].start >= end:
            break
        if events[index].start > start:
            yield start, events[index].start
        start = events[index].end
    if start < end:
        yield start, end


def thread_marks(events: list[HostEvent]) -> list[int]:
    """The times at which a thread is known to have been running."""
    running = [event for event in events if event.kind is not SPAN]
    return sorted([event.start for event in running] + [event.end for event in running])


def _is_passive(events: list[HostEvent]) -> bool:
    if any(event.kind is SPAN and event.parent == NONE for event in events):
        return not any(event.name.startswith("c10d::") for event in events)
    return all(event.kind is ANNOTATION for event in events)


def _claim_to_be_main(events: list[HostEvent]) -> tuple[bool, bool, int]:
    """Return a score for how much a thread looks like the main one. The highest wins."""
    top = Counter(event.name.startswith(BACKWARD_PREFIX) for event in events if event.parent == NONE)
    steps = any(event.name.startswith(STEP_PREFIX) for event in events if event.parent == NONE)
    only_backward = top[True] > 0 and events[0].name.startswith(BACKWARD_PREFIX)
    return steps, not only_backward, sum(event.kind is OPERATOR for event in events)


def _marks_between(marks: list[int], start: int, end: int) -> bool:
    return bisect_right(marks, start) < bisect_left(marks, end)


def _inside_any(calls: list[HostEvent], time: int) -> bool:
    index = bisect_right(calls, time, key=lambda call: call.start)
    return index > 0 and calls[index - 1].end > time


def _bursts(events: list[HostEvent], indexes: list[int], marks: list[int]) -> list[Burst]:
    """Between two of its operators, a thread was idle if the main thread ran meanwhile, and else it was working."""
    bursts: list[Burst] = []
    for index in indexes:
        event = events[index]
        end = event.end
        if event.kind is SPAN or (event.kind is ANNOTATION and _marks_between(marks, event.start, end)):
            end = event.start  # it may stay open while the thread sleeps
        if bursts and (event.start < bursts[-1].end or not _marks_between(marks, bursts[-1].end - 1, event.start + 1)):
            bursts[-1].last = index
            bursts[-1].end = max(bursts[-1].end, end)
        else:
            bursts.append(Burst(event.thread, index, index, event.start, end))
    return bursts
