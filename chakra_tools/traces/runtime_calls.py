"""Pick the runtime calls that launch, record or wait, and join each launch to its work."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count
from operator import attrgetter

from msgspec import Struct

from chakra_tools.notes import Notes
from chakra_tools.traces import events as ev
from chakra_tools.traces.events import NONE, DeviceOp, HostEvent, SyncRecord


class RuntimeCall(Struct, gc=False):
    name: str
    thread: int
    start: int
    end: int
    correlation: int | None
    external_id: int


_POLL = "poll"
_IDLE_LAUNCH = "idle launch"
_KINDS = (
    (ev.STREAM_WAIT, re.compile(r"StreamWaitEvent|waitOnEvent")),
    (ev.EVENT_RECORD, re.compile(r"EventRecord|recordEvent")),
    (ev.SYNC, re.compile(r"Synchronize|QueueFinish|EventWait$|WaitForEvents")),
    (ev.SYNC, re.compile(r"^(cuda|hip|cuMem)(Free|FreeHost|HostFree|FreeArray|HostUnregister)(_v\d+)?$")),
    (_POLL, re.compile(r"(Event|Stream)Query")),
    (_IDLE_LAUNCH, re.compile(r"Launch(Cooperative)?Kernel")),
)
_LEAST_POLLING = 200_000  # nanoseconds
_CLOCK_SLACK = 20_000
_AFTER_THE_COUNTS = 100_000  # for so long the kernel may run on; in DeepSeek's training trace it is up to 70 us


def keep_calls(
    calls: list[RuntimeCall],
    work: list[DeviceOp],
    operators: list[HostEvent],
    syncs: dict[int | None, SyncRecord],
    notes: Notes,
) -> list[HostEvent]:
    """Return the calls that launch work, record an event or wait."""
    text = "device events with another launch's correlation id, given to their own launch"
    notes.count("repaired", "shared_correlation", text, _separate_shared_ids(calls, work))

    launched = {op.correlation for op in work}
    kind_of_name = {name: _kind_named(name) for name in {call.name for call in calls}}
    events = []
    polls = []
    for call in calls:
        kind = ev.LAUNCH if call.correlation in launched else kind_of_name[call.name]
        if kind is _POLL:
            polls.append(call)
        elif kind is _IDLE_LAUNCH:
            notes.count(
                "left out", "launch_without_kernel", "launch calls with no recorded kernel (their host time is kept)"
            )
        elif kind:
            event = HostEvent(call.name, kind, call.thread, call.start, call.end)
            event.order = NONE if call.correlation is None else call.correlation
            event.external_id = call.external_id
            if kind is not ev.LAUNCH:
                event.sync = syncs.get(call.correlation)
            events.append(event)

    waits = list(_waits_by_polling(polls, operators + events, work))
    notes.count("inferred", "polling", "runs of queries that end with the device's work, taken as waits", len(waits))
    spins = list(_waits_for_token_counts(operators + events, work))
    notes.count("inferred", "token_counts", "waits of the host for DeepEP's counts of tokens", len(spins))
    return events + waits + spins


def _kind_named(name: str) -> str:
    return next((kind for kind, pattern in _KINDS if pattern.search(name)), "")


def _separate_shared_ids(calls: list[RuntimeCall], work: list[DeviceOp]) -> int:
    """Give work that shares a correlation id to its own launch. Return how much work was moved.

    The external id tells whose work it is. Old traces only repeat the correlation id there, so the time decides.
    """
    counts = Counter(op.correlation for op in work)
    shared_ids = {correlation for correlation, times in counts.items() if times > 1} - {NONE}
    if not shared_ids:
        return 0
    claimants = defaultdict(list)  # by correlation id: indexes of calls
    idle_launches = defaultdict(list)  # by external id: launches with no work of their own
    for index, call in enumerate(calls):
        if call.correlation in shared_ids:
            claimants[call.correlation].append(index)
        elif call.correlation not in counts and call.external_id and re.search("Launch|Mem(cpy|set)", call.name):
            idle_launches[call.external_id].append(call)

    unused_ids = count(NONE - 1, -1)
    new_ids = {index: next(unused_ids) for indexes in claimants.values() for index in indexes[1:]}
    moved = 0
    for op in sorted((op for op in work if op.correlation in claimants), key=attrgetter("start")):
        indexes = claimants[op.correlation]
        has_external_id = op.external_id not in (0, op.correlation)
        same_operator = [index for index in indexes if has_external_id and calls[index].external_id == op.external_id]
        if has_external_id and not same_operator and idle_launches[op.external_id]:
            op.correlation = idle_launches[op.external_id].pop(0).correlation or NONE
            moved += 1
        elif len(indexes) > 1:
            candidates = same_operator or indexes
            early_enough = [index for index in candidates if calls[index].start <= op.start + _CLOCK_SLACK]
            launch = max(early_enough or candidates, key=lambda index: calls[index].start)
            if launch in new_ids:
                op.correlation = new_ids[launch]
                moved += 1
    for index, correlation in new_ids.items():
        calls[index].correlation = correlation
    return moved


def _waits_by_polling(polls: list[RuntimeCall], events: list[HostEvent], work: list[DeviceOp]) -> Iterator[HostEvent]:
    """A thread that does nothing but query until some work ends is waiting for it."""
    work_ends = sorted(op.end for op in work)
    by_thread = defaultdict(list)
    for poll in sorted(polls, key=attrgetter("start")):
        by_thread[poll.thread].append(poll)
    for thread, thread_polls in by_thread.items():
        thread_events = sorted([event for event in events if event.thread == thread], key=attrgetter("start"))
        if not thread_events:
            continue
        marks = sorted([event.start for event in thread_events] + [event.end for event in thread_events])
        runs = defaultdict(list)  # polls with no other event between them
        for poll in thread_polls:
            runs[bisect_right(marks, poll.start)].append(poll)
        for run in runs.values():
            first = run[0]
            last = run[-1]
            if len(run) < 2 or last.end - first.start < _LEAST_POLLING:
                continue
            work_ended = bisect_right(work_ends, last.end) > bisect_left(work_ends, run[-2].start - _CLOCK_SLACK)
            around = _innermost(thread_events, first.start)
            is_allocator = around.startswith("aten::")  # the caching allocator queries events within operators
            if work_ended and not is_allocator and (len(run) > 2 or around == "record_param_comms"):
                order = first.correlation or NONE
                yield HostEvent(
                    first.name, ev.SYNC, thread, first.start, last.end, order=order, external_id=first.external_id
                )


def _waits_for_token_counts(events: list[HostEvent], work: list[DeviceOp]) -> Iterator[HostEvent]:
    """DeepEP's dispatch spins, with no runtime call, until a kernel has told the host how many tokens will come."""
    kernels = {op.correlation: op for op in work if "::notify_dispatch" in op.name}
    if not kernels:
        return
    launches = [event for event in events if event.kind is ev.LAUNCH and event.order in kernels]
    for thread in {launch.thread for launch in launches}:
        marks = sorted(time for event in events if event.thread == thread for time in (event.start, event.end))
        for launch in launches:
            following = bisect_right(marks, launch.end)
            if launch.thread != thread or following == len(marks):
                continue
            kernel = kernels[launch.order]
            went_on = marks[following]
            if went_on > max(kernel.start, kernel.end - _AFTER_THE_COUNTS):
                yield HostEvent(ev.TOKEN_COUNTS_WAIT, ev.SYNC, thread, launch.end, went_on, order=launch.order)


def _innermost(events: list[HostEvent], time: int) -> str:
    last = bisect_right(events, time, key=attrgetter("start"))
    return next((event.name for event in reversed(events[max(0, last - 64) : last]) if event.end > time), "")
