"""Put each host event under the innermost operator around it, by Kineto's times alone."""

from __future__ import annotations

from collections import defaultdict
from operator import attrgetter

from chakra_tools.notes import Notes
from chakra_tools.traces.events import ANNOTATION, CALL_KINDS, LAUNCH, NONE, OPERATOR, SPAN, DeviceOp, HostEvent


def sort_operators(operators: list[HostEvent]) -> None:
    """Within one microsecond only Kineto's own order tells a parent from its child; failing that, length."""
    if not any(event.order for event in operators):
        operators.sort(key=attrgetter("end"), reverse=True)
    operators.sort(key=attrgetter("start", "order"))


def merge_calls(operators: list[HostEvent], calls: list[HostEvent], notes: Notes) -> list[HostEvent]:
    """Return all host events in order of start."""
    threads = {event.thread for event in operators}
    strays = [call for call in calls if call.thread not in threads]
    if strays and operators:
        _adopt(strays, operators)
        # A thread that runs no operators and launches nothing, such as NCCL's watchdog, only polls.
        threads |= {call.thread for call in strays if call.kind is LAUNCH}
        on_known_threads = [call for call in calls if call.thread in threads]
        notes.count(
            "left out",
            "background_calls",
            "runtime calls of background threads that launch nothing",
            len(calls) - len(on_known_threads),
        )
        calls = on_known_threads
    calls.sort(key=attrgetter("start", "order"))
    events = operators + calls
    events.sort(key=attrgetter("start"))  # stable: at one time, a call comes after the operators that hold it
    return events


def _adopt(strays: list[HostEvent], operators: list[HostEvent]) -> None:
    """Some builds give runtime calls another thread id than their operators; the external id still joins them."""
    by_external_id = {event.external_id: event for event in operators if event.external_id}
    true_threads = {}
    for call in strays:
        owner = by_external_id.get(call.external_id) if call.external_id != call.order else None
        if owner is not None and owner.start <= call.start <= owner.end:
            true_threads[call.thread] = owner.thread
    for call in strays:
        call.thread = true_threads.get(call.thread, call.thread)


def close_open_batches(operators: list[HostEvent], notes: Notes) -> None:
    """PyTorch can leave a batch's annotation open until its work is freed. It holds a launch, and no operator."""
    for index in [index for index, event in enumerate(operators) if event.name.endswith("ccl:coalesced")]:
        batch = operators[index]
        for later in range(index + 1, len(operators)):
            if operators[later].start >= batch.end:
                break
            if operators[later].thread == batch.thread:
                batch.end = operators[later].start
                notes.count("repaired", "batch_left_open", "coalesced annotations that were left open, closed")


def nest(events: list[HostEvent]) -> None:
    """Set each event's `parent` and `exclusive`."""
    stacks: dict[int, list[int]] = defaultdict(list)
    for index, event in enumerate(events):
        stack = stacks[event.thread]
        start = event.start
        kind = event.kind
        length = event.end - start
        event.exclusive = length
        while stack:
            around = events[stack[-1]]
            if start < around.end or event.end <= around.end:
                event.parent = stack[-1]
                if kind is OPERATOR or kind is ANNOTATION:
                    around.exclusive = around.exclusive - length if around.exclusive > length else 0
                break
            stack.pop()
        # A span on its caller's thread outlasts the call, and holds nothing of what runs meanwhile.
        if kind is OPERATOR or kind is ANNOTATION or (kind is SPAN and not stack):
            stack.append(index)


def attach_work(work: list[DeviceOp], events: list[HostEvent], notes: Notes) -> None:
    """Set the `launch` and the `operator` of each piece of device work."""
    launches = {event.order: index for index, event in enumerate(events) if event.kind is LAUNCH}
    orphans = []
    for op in work:
        op.launch = NONE if op.inherited else launches.get(op.correlation, NONE)
        if op.launch != NONE:
            op.operator = events[op.launch].parent
        elif not op.inherited:
            orphans.append(op)
    if orphans:
        owners = {
            event.external_id: index
            for index, event in enumerate(events)
            if event.external_id and event.kind not in CALL_KINDS
        }
        for op in orphans:
            owner = owners.get(op.external_id, NONE) if op.external_id != op.correlation else NONE
            op.operator = owner if owner != NONE and events[owner].start <= op.start else NONE
    inherited = [op for op in work if op.inherited]
    notes.count("warning", "inherited_work", "device events launched before the window (kept)", len(inherited))
    notes.count("warning", "work_without_launch", "device events with no launch record (kept)", len(orphans))
    ownerless = len([op for op in work if op.launch != NONE and op.operator == NONE])
    notes.count("warning", "work_without_operator", "device events launched outside any operator (kept)", ownerless)


def thread_numbers(events: list[HostEvent]) -> dict[int, int]:
    """Number threads 1, 2, ... as the host trace does, where it tells."""
    numbers: dict[int, int] = {}
    threads = dict.fromkeys(map(attrgetter("thread"), events))
    for event in events:
        if event.thread not in numbers and event.operator and event.operator.id:
            tid = event.operator.signature.tid
            if 0 < tid < 1 << 31 and tid not in numbers.values():
                numbers[event.thread] = tid
                if len(numbers) == len(threads):
                    break
    for thread in threads:
        numbers.setdefault(thread, max(numbers.values(), default=0) + 1)
    return numbers
