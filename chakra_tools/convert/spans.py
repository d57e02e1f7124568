"""Communication of a CPU backend such as Gloo, which has no device events and no wait records."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right

from msgspec import Struct

from chakra_tools.convert.communication import DescribedComm
from chakra_tools.convert.event_builder import EventGraphBuilder, payload_of
from chakra_tools.convert.handover import thread_marks
from chakra_tools.convert.thread import MICROSECOND, HostThread
from chakra_tools.model.kinds import COMM_WAIT, CPU_DEVICE, LAUNCH, TRANSFER_KINDS
from chakra_tools.model.node import Edge, NodeIds
from chakra_tools.traces.events import NONE, SPAN, HostEvent

_EARLY_WAKE = 50 * MICROSECOND  # a caller can resume just before the span's end is recorded
_LATE_WAKE = 300 * MICROSECOND
_USES_RESULTS = re.compile(r"wait_tensor|copy_bucket_to_grad|all_gather_copy_out|^Optimizer\.step")


class Span(Struct):
    index: int
    event: HostEvent
    described: DescribedComm
    caller: int  # thread
    issued: int
    start: int
    awaited_from: int | None = None
    certain: bool = False
    node: int = 0
    end: int = 0  # in the replay


class _Caller:
    def __init__(self, events: list[HostEvent], thread: int, window: tuple[int, int]) -> None:
        self.all_events = events
        self.events = [event for event in events if event.thread == thread and event.kind is not SPAN]
        self.marks = [window[0], *thread_marks(self.events), window[1]]
        names = {name for name in {event.name for event in self.events} if _USES_RESULTS.search(name)}
        self.uses = [event.start for event in self.events if event.name in names]

    def gap_ending_near(self, time: int) -> tuple[int, int] | None:
        marks = self.marks
        first = max(1, bisect_left(marks, time - _EARLY_WAKE))
        last = min(bisect_left(marks, time), len(marks) - 1)
        gaps = [(marks[index - 1], marks[index]) for index in range(first, last + 1)]
        return max(gaps, key=lambda gap: min(gap[1], time) - gap[0], default=None)

    def gap_at(self, time: int) -> tuple[int, int] | None:
        """Return the interval around `time` in which the caller recorded nothing. Computing is no gap."""
        index = bisect_left(self.marks, time)
        if not 0 < index < len(self.marks):
            return self.gap_ending_near(time)
        since = self.marks[index - 1]
        return time if self.innermost(since).startswith("aten::") else since, self.marks[index]

    def innermost(self, time: int) -> str:
        index = bisect_right(self.events, time, key=lambda event: event.start)
        event = self.events[index - 1] if index else None
        while event is not None and event.end <= time:
            event = None if event.parent == NONE else self.all_events[event.parent]
        return event.name if event else ""


def plan_spans(
    events: list[HostEvent], described: dict[int, DescribedComm], main: int, window: tuple[int, int]
) -> list[Span]:
    callers: dict[int, _Caller] = {}
    spans = []
    for index, described_comm in described.items():
        event = events[index]
        call = None if described_comm.call == NONE else events[described_comm.call]
        issued = min(call.end, event.start) if call else event.start
        span = Span(
            index=index,
            event=event,
            described=described_comm,
            caller=call.thread if call else main,
            issued=issued,
            start=event.start,
        )
        if (
            call and described_comm.comm.kind in TRANSFER_KINDS
        ):  # its data can move within the call, before the span opens
            span.issued = min(call.start, event.start)
            span.start = span.issued
        if span.caller not in callers:
            callers[span.caller] = _Caller(events, span.caller, window)
        _find_wait(span, event, call, callers[span.caller])
        spans.append(span)
    return spans


def _find_wait(span: Span, event: HostEvent, call: HostEvent | None, caller: _Caller) -> None:
    """Work out from when the caller waited for the span, if it did."""
    is_transfer = span.described.comm.kind in TRANSFER_KINDS  # its span is closed by the wait for it
    gap = caller.gap_at(event.end) if is_transfer else caller.gap_ending_near(event.end)
    if gap is None:
        return
    since = max(gap[0], span.issued if call is None else min(call.end, event.start))
    blocking = span.described.args.blocking
    around = caller.innermost(since)
    span.certain = bool(blocking) or is_transfer or "wait_tensor" in around
    prompt = gap[1] - event.end <= max(_LATE_WAKE, (event.end - since) // 4) and not around.startswith("aten::")
    if span.certain or prompt or (blocking is None and call is not None and gap[0] == call.end):
        span.awaited_from = since
    elif (index := bisect_left(caller.uses, event.end)) < len(caller.uses):
        span.awaited_from = caller.uses[index]  # it delayed nothing here, but would on a slower network


class Spans:
    def __init__(self, builder: EventGraphBuilder, lanes: dict[int, int]) -> None:
        self.builder = builder
        self.lanes = lanes
        self.tails: dict[int, Span] = {}  # the last collective of each worker thread

    def add(self, span: Span, caller: HostThread) -> None:
        event = span.event
        described = span.described
        edges, ready = caller.anchor(span.issued, LAUNCH, inferred=described.call == NONE)
        after: NodeIds = ()
        if described.comm.kind not in TRANSFER_KINDS:  # those do not queue for a worker thread
            previous = self.tails.get(event.thread)
            if previous is not None and previous.event.end <= event.start:
                after = (previous.node,)
                ready = max(ready, previous.end)
            self.tails[event.thread] = span
        node, span.end = self.builder.add_device_work(
            event.name,
            SPAN,
            device=CPU_DEVICE,
            stream=self.lanes[event.thread],
            ready=ready,
            start=span.start,
            end=event.end,
            after=after,
            edges=edges,
        )
        node.parents = self.builder.node_of_event[described.call]
        node.payload = payload_of(event)
        node.comm = described.comm
        node.comm.issued_by = next(iter(node.parents), 0)
        span.node = node.id
        self.builder.node_of_event[span.index] = (node.id,)

    def wait(self, span: Span, caller: HostThread) -> None:
        assert span.awaited_from is not None
        node = caller.wait(Edge(span.node, COMM_WAIT, not span.certain), span.awaited_from, span.end)
        span.described.comm.awaited_by = node.id
