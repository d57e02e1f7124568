"""Choose the window, and keep what Kineto recorded in it."""

from __future__ import annotations

from bisect import bisect_left

from chakra_tools.errors import ChakraError
from chakra_tools.link.model import Window
from chakra_tools.model.record_names import STEP_PREFIX
from chakra_tools.notes import Notes
from chakra_tools.traces.events import LAUNCH, NONE, SPAN, DeviceOp, HostEvent
from chakra_tools.traces.kineto import KinetoTrace


def host_span(kineto: KinetoTrace, matched: list[HostEvent] | None, step: int | None) -> tuple[int, int]:
    """Return the start and the end of the window on the host."""
    steps = [event for event in kineto.operators if event.name.startswith(STEP_PREFIX)]
    if step is not None:
        return _one_step(kineto, steps, step)
    events = matched or kineto.operators or kineto.calls
    if kineto.keeps_all_work and not matched:
        on_host = [*kineto.operators, *kineto.calls]
        start = min([kineto.work[0].start, *(event.start for event in on_host)])
        return start, max([start, *(event.end for event in on_host)])
    if not events:
        return kineto.work[0].start, kineto.work[0].start
    starts = sorted([event.start for event in events])
    start = starts[0]
    end = max([event.start if event.kind is SPAN else event.end for event in events])
    if not kineto.operators and kineto.work:
        start = min(start, kineto.work[0].start)
    for around in steps if matched else ():
        first = bisect_left(starts, around.start)
        if first < len(starts) and starts[first] < around.end:
            start = min(start, around.start)
            end = max(end, around.end)
    return start, end


def _one_step(kineto: KinetoTrace, steps: list[HostEvent], step: int) -> tuple[int, int]:
    for event in steps:
        if event.name == f"{STEP_PREFIX}{step}":
            return event.start, event.end
    present = ", ".join(event.name.removeprefix(STEP_PREFIX) for event in steps)
    raise ChakraError(
        f"{kineto.path} has no {STEP_PREFIX}{step}.",
        f"Its steps are {present}." if steps else "It has no ProfilerStep at all; leave --step out.",
    )


def operators_within(kineto: KinetoTrace, start: int, end: int, notes: Notes) -> list[HostEvent]:
    """An operator that starts at the very end belongs to the next step, unless it takes no time."""
    inside = [
        event
        for event in kineto.operators
        if start <= event.start < end or (event.start == end and (event.end == end or event.kind is SPAN))
    ]
    notes.count(
        "left out", "operators_outside", "Kineto operators outside the window", len(kineto.operators) - len(inside)
    )
    return inside


def work_within(
    kineto: KinetoTrace, start: int, host_end: int, keeps_all: bool, notes: Notes
) -> tuple[list[DeviceOp], Window]:
    """Return the work that was launched in the window or held the device during it, and the window."""
    launched_at = {call.order: call.start for call in kineto.calls if call.kind is LAUNCH}
    first_call = min((call.order for call in kineto.calls if call.order > NONE), default=NONE)
    running = kineto.work
    if not keeps_all:
        running = [op for op in running if op.end > start or launched_at.get(op.correlation, start - 1) >= start]
    end = max([host_end, *(op.end for op in running if launched_at.get(op.correlation, host_end + 1) <= host_end)])
    inside = []
    for op in running:
        launch = launched_at.get(op.correlation)
        if launch is None:
            wanted = op.start < end or not launched_at
            op.inherited = op.start < start or NONE < op.correlation < first_call  # correlation ids only grow
        else:
            wanted = launch <= host_end
            op.inherited = launch < start
        if wanted or keeps_all:
            inside.append(op)
    notes.count("left out", "work_outside", "device events outside the window", len(kineto.work) - len(inside))
    return inside, Window(start, host_end, max([end, *(op.end for op in inside)]))
