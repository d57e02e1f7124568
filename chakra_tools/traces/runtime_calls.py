"""Pick the runtime calls that launch, record or wait, and join each launch to its work."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count
from operator import attrgetter

from chakra_tools.notes import Notes
from chakra_tools.traces import events as ev
from chakra_tools.traces.events import NONE, DeviceOp, HostEvent, SyncRecord

Call = tuple[str, int, int, int, int | None, int]  # name, thread, start, end, correlation id, external id
_POLL, _IDLE_LAUNCH = "poll", "idle launch"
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


def keep_calls(
    calls: list[Call],
    work: list[DeviceOp],
    operators: list[HostEvent],
    syncs: dict[int | None, SyncRecord],
    notes: Notes,
) -> list[HostEvent]:
    notes.count(
        "repaired",
        "shared_correlation",
        "device events with another launch's correlation id, given to their own launch",
        _part_shared_ids(calls, work),
    )
    launched, kept, polls = {op.correlation for op in work}, [], []
    kinds = {name: next((kind for kind, named in _KINDS if named.search(name)), "") for name in {c[0] for c in calls}}
    for call in calls:
        name, thread, start, end, correlation, external_id = call
        kind = ev.LAUNCH if correlation in launched else kinds[name]
        if kind is _POLL:
            polls.append(call)
        elif kind is _IDLE_LAUNCH:
            text = "launch calls with no recorded kernel (their host time is kept)"
            notes.count("left out", "launch_without_kernel", text)
        elif kind:
            kept.append(
                HostEvent(name, kind, thread, start, end, NONE if correlation is None else correlation, external_id)
            )
            kept[-1].sync = syncs.get(correlation) if kind is not ev.LAUNCH else None
    waits = list(_polling(polls, kept, operators, work)) if len(polls) > 1 else []
    notes.count("inferred", "polling", "runs of queries that end with the device's work, taken as waits", len(waits))
    return kept + waits


def _part_shared_ids(calls: list[Call], work: list[DeviceOp]) -> int:
    """The external id tells whose work it is; in old traces, which only repeat the correlation id there, the time."""
    shared = {number for number, times in Counter(op.correlation for op in work).items() if times > 1} - {NONE}
    if not shared:
        return 0
    launched, owners, idle = {op.correlation for op in work}, defaultdict(list), defaultdict(list)
    for place, (name, _, _, _, correlation, external_id) in enumerate(calls):
        if correlation in shared:
            owners[correlation].append(place)
        elif correlation not in launched and external_id and re.search("Launch|Mem(cpy|set)", name):
            idle[external_id].append(place)
    spare, moved = count(NONE - 1, -1), 0
    new_ids = {place: next(spare) for places in owners.values() for place in places[1:]}
    for op in sorted((op for op in work if op.correlation in owners), key=attrgetter("start")):
        places = owners[op.correlation]
        named = op.external_id not in (0, op.correlation)
        own = [place for place in places if named and calls[place][5] == op.external_id]
        if not own and named and idle[op.external_id]:
            op.correlation, moved = calls[idle[op.external_id].pop(0)][4] or NONE, moved + 1
        elif len(places) > 1:
            before = [place for place in own or places if calls[place][2] <= op.start + _CLOCK_SLACK]
            place = max(before or own or places, key=lambda place: calls[place][2])
            op.correlation, moved = new_ids.get(place, op.correlation), moved + (place in new_ids)
    for place, number in new_ids.items():
        calls[place] = *calls[place][:4], number, calls[place][5]
    return moved


def _polling(
    polls: list[Call], kept: list[HostEvent], operators: list[HostEvent], work: list[DeviceOp]
) -> Iterator[HostEvent]:
    """A thread that only asks, until some work ends, waits for it. The allocator asks within an operator."""
    by_thread, ends = defaultdict(list), sorted(op.end for op in work)
    for poll in polls:
        by_thread[poll[1]].append(poll)
    for thread, own in by_thread.items():
        events = sorted([e for e in (*operators, *kept) if e.thread == thread], key=attrgetter("start"))
        marks = sorted([event.start for event in events] + [event.end for event in events])
        runs = defaultdict(list)
        for poll in sorted(own, key=lambda poll: poll[2]) if events else ():
            runs[bisect_right(marks, poll[2])].append(poll)
        for run in runs.values():
            name, _, start, _, correlation, external_id = run[0]
            if len(run) < 2 or run[-1][3] - start < _LEAST_POLLING:
                continue
            ended = bisect_right(ends, run[-1][3]) > bisect_left(ends, run[-2][2] - _CLOCK_SLACK)
            around = _innermost(events, start)
            if ended and not around.startswith("aten::") and (len(run) > 2 or around == "record_param_comms"):
                yield HostEvent(name, ev.SYNC, thread, start, run[-1][3], correlation or NONE, external_id)


def _innermost(events: list[HostEvent], time: int) -> str:
    last = bisect_right(events, time, key=attrgetter("start"))
    return next((event.name for event in reversed(events[max(0, last - 64) : last]) if event.end > time), "")
