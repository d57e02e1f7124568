"""Walk the host's program in order of time, and add each node after all that it depends on."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from chakra_tools.convert.comm_calls import CommCalls
from chakra_tools.convert.communication import Communication, DescribedComm
from chakra_tools.convert.device import Device, QueuedWork
from chakra_tools.convert.event_builder import EventGraphBuilder, payload_of
from chakra_tools.convert.handover import Burst, survey_threads
from chakra_tools.convert.host_waits import Awaited, HostWaits
from chakra_tools.convert.spans import Spans, plan_spans
from chakra_tools.convert.stream_waits import StreamWaits
from chakra_tools.convert.streams import BEFORE_ALL, Streams, issue_points
from chakra_tools.convert.thread import MIN_GAP, HostThread
from chakra_tools.link.model import LinkedTrace
from chakra_tools.link.nesting import thread_numbers
from chakra_tools.model.kinds import LAUNCH, MARK, MAX_DISPATCH
from chakra_tools.model.node import Edge, Node
from chakra_tools.traces import events as ev
from chakra_tools.traces.events import HostEvent

_MARK_LANE = -1
_RELEASED_AT_ONCE = 4096
_SPENT = HostEvent("", "", 0, 0, 0)
_LAST = 1 << 63


class HostProgram:
    def __init__(
        self, trace: LinkedTrace, builder: EventGraphBuilder, calls: CommCalls, communication: Communication
    ) -> None:
        events = trace.events
        self.events = events
        self.builder = builder
        self.calls = calls
        self.communication = communication
        self.window = trace.window
        survey = survey_threads(events)
        lanes = thread_numbers(events) or {survey.main: 1}
        self.threads = {thread: HostThread(builder, lane) for thread, lane in lanes.items()}
        self.main = self.threads[survey.main]
        self.passive = survey.passive
        self.device = Device(trace.work, communication)
        self.waits = StreamWaits(self.device, communication, any(map(attrgetter("sync"), events)))
        self.host_waits = HostWaits(self.device, self.waits, events)
        self.streams = Streams(builder, self.device, self.waits)
        self.issued = issue_points(self.device.work, events)
        self.overtaken = {
            queued.op.launch
            for index, issued_work in self.issued.items()
            for queued in issued_work
            if queued.op.launch != index
        }
        self.launches: dict[int, tuple[tuple[Edge, ...], int]] = {}

        # What happens between events: the index of the event that it precedes, its time, and the deed.
        self.agenda: list[tuple[int, int, Callable[[], object]]] = []
        for burst in survey.bursts:
            self._plan_burst(burst)
        spans = Spans(builder, lanes)
        for span in plan_spans(events, communication.spans, survey.main, (self.window.start, self.window.host_end)):
            caller = self.threads[span.caller]
            self.agenda.append(
                (min(span.index, self._after(span.issued)), span.issued, partial(spans.add, span, caller))
            )
            if span.awaited_from is not None:
                self._plan(span.awaited_from, partial(spans.wait, span, caller))
        for described in communication.marks:
            self._plan(events[described.call].end, partial(self._mark, described, events[described.call]))
        for index in communication.waits:
            self.agenda.append((index + 1, events[index].start, partial(self._wait_record, index)))
        for index in self.issued:
            if index == BEFORE_ALL or events[index].kind is not ev.LAUNCH or events[index].thread in self.passive:
                time = self.window.start if index == BEFORE_ALL else events[index].start
                self.agenda.append((index + 1, time, partial(self._place_work, index)))

    def _release(self, stop: int) -> None:
        """Drop events that have their nodes, so that their memory serves the nodes to come."""
        first = max(0, stop - _RELEASED_AT_ONCE)
        self.events[first:stop] = [_SPENT] * (stop - first)

    def _after(self, time: int) -> int:
        return bisect_right(self.events, time, key=_start)

    def _plan(self, time: int, action: Callable[[], object]) -> None:
        self.agenda.append((self._after(time), time, action))

    def _plan_burst(self, burst: Burst) -> None:
        def index_at(time: int) -> int:
            if time == burst.start:
                return burst.first
            return max(burst.last + 1 if time == burst.end else 0, bisect_left(self.events, time, key=_start))

        worker = self.threads[burst.thread]
        self.agenda.append((burst.first, burst.start, partial(_hand_over, self.main, worker, burst.start)))
        for start, end in burst.awaited:
            self.agenda.append((index_at(start), start, partial(self._park, start)))
            self.agenda.append((index_at(end), end, partial(self._resume, worker, min(end, self.window.host_end))))
        rest = max(burst.last + 1, index_at(burst.end))
        self.agenda.append((rest, burst.end, partial(worker.advance, min(burst.end, self.window.host_end))))

    def run(self) -> None:
        for index in range(0, len(self.events), _RELEASED_AT_ONCE):
            self.agenda.append((index, _LAST, partial(self._release, index)))
        self.agenda.sort(key=lambda item: item[:2])
        self.agenda.reverse()
        done = 0
        while self.agenda:  # emptied, since it refers back to this object and the cycle collector is off
            index, _, action = self.agenda.pop()
            if index > done:
                self._add_events(done, index)
                done = index
            action()
        self._add_events(done, len(self.events))
        for thread in self.threads.values():
            if thread.open is not None or thread is self.main:
                thread.advance(
                    self.window.host_end if thread is self.main else min(thread.open_end, self.window.host_end)
                )
        self.builder.add_end(self.main.lane, self.window.end)
        self.streams.report()

    def _add_events(self, first: int, stop: int) -> None:
        nodes = self.builder.nodes
        node_of_event = self.builder.node_of_event
        zero = self.builder.zero
        for index in range(first, stop):
            event = self.events[index]
            kind = event.kind
            thread = self.threads[event.thread]
            if kind is ev.SPAN:
                continue
            if event.thread in self.passive:
                self._add_event(index, event, thread)
                thread.open = None
                continue
            if kind is not ev.OPERATOR and kind is not ev.ANNOTATION:
                self._add_call(index, event, thread)
                continue

            # This is `thread.advance` and `_add_event`, written out because it runs for nearly every event.
            start = event.start
            previous = thread.open
            if previous is not None and start - thread.open_end <= MIN_GAP and start >= thread.clock:
                previous.duration = start - thread.clock
                thread.clock = start
            else:
                thread.advance(start)
            node = Node(len(nodes) + 1, event.name, kind, True)
            node.lane = thread.lane
            node.start = start - zero
            node.inclusive = event.end - start
            node.exclusive = event.exclusive
            node.parents = node_of_event[event.parent]
            node.after = thread.last
            operator = event.operator
            node.payload = operator if operator is not None and operator.id else payload_of(event)
            if thread.edges:
                node.edges = thread.edges
                thread.edges = ()
            nodes.append(node)
            thread.last = (node.id,)
            node_of_event[index] = thread.last
            thread.open = node
            thread.open_end = event.end

    def _add_event(self, index: int, event: HostEvent, thread: HostThread) -> Node:
        length = event.end - event.start
        node = self.builder.add(
            event.name, event.kind, on_host=True, lane=thread.lane, start=event.start, length=length
        )
        node.exclusive = event.exclusive
        node.parents = self.builder.node_of_event[event.parent]
        if event.kind not in ev.CALL_KINDS:
            node.payload = payload_of(event)
        thread.begin(node, event.end)
        self.builder.node_of_event[index] = thread.last
        return node

    def _add_call(self, index: int, call: HostEvent, thread: HostThread) -> None:
        thread.advance(call.start)
        if call.kind is ev.LAUNCH:
            self._add_launch(index, call, thread)
            return
        if call.kind is ev.SYNC:
            self._block(thread, self.host_waits.of_sync(call))
        elif call.kind is ev.STREAM_WAIT:
            self.waits.note_wait_call(call, call.parent in self.calls.owners)
        elif call.parent not in self.calls.owners:
            self.waits.note_event_record()
            self.host_waits.note_event_record()
        self._add_event(index, call, thread)

    def _block(self, thread: HostThread, awaited: list[Awaited]) -> None:
        thread.unblocked = thread.last, thread.clock
        for work, kind, inferred in awaited:
            for node in work.ids:
                thread.follow(Edge(node, kind, inferred), work.end)

    def _add_launch(self, index: int, call: HostEvent, thread: HostThread) -> None:
        launched = [work for work in self.issued.get(index, ()) if work.op.launch == index]
        queued = min(call.end, launched[0].op.start) if launched else call.end
        copy = self.host_waits.on_own_copy(call, launched)
        if copy is None:
            awaited = self.host_waits.before_launch(call, launched)
            self._block(thread, [awaited] if awaited else [])
            self._add_event(index, call, thread)
        else:
            # The call both launches the copy and waits for it, and one node cannot do both.
            queued = min(queued, call.start + min(self.host_waits.usual_launch, MAX_DISPATCH))
            length = max(0, queued - call.start)
            node = self.builder.add(
                "[launch]", ev.LAUNCH, on_host=True, lane=thread.lane, start=call.start, length=length
            )
            node.parents = self.builder.node_of_event[call.parent]
            thread.begin(node, queued)
        thread.close(queued)
        self.launches[index] = (Edge(thread.last[0], LAUNCH, call.name == "[launch]"),), thread.clock
        self._place_work(index)
        if copy is not None:
            self._block(thread, [copy])
            self._add_event(index, call, thread).role = ev.SYNC

    def _place_work(self, index: int) -> None:
        for work in self.issued.pop(index, ()):
            self.streams.place(work, *(self.launches.get(work.op.launch) or self._unrecorded_launch(work, index)))
        if index not in self.overtaken:
            self.launches.pop(index, None)

    def _unrecorded_launch(self, work: QueuedWork, index: int) -> tuple[tuple[Edge, ...], int]:
        """Guess a launch for work that starts on an idle stream. A stall from time 0 would block ASTRA-sim."""
        tail = self.device.streams[work.stream].tail
        if work.op.inherited or not self.events or (tail and work.op.start - tail.op.end <= MAX_DISPATCH):
            return (), self.window.start
        next_event = self.events[index + 1].start if index + 1 < len(self.events) else self.window.host_end
        return self.main.anchor(min(work.op.start, next_event), LAUNCH)

    def _wait_record(self, index: int) -> None:
        self.waits.note_wait_record(self.communication.waits[index], self.builder.node_of_event[index][0])

    def _mark(self, described: DescribedComm, call: HostEvent) -> None:
        """Add a node for a comm op that left no event on the device."""
        edges, ready = self.threads[call.thread].anchor(call.end, LAUNCH, False)
        node = self.builder.add(f"[{described.comm.kind}]", MARK, on_host=False, lane=_MARK_LANE, start=ready)
        node.edges = edges
        node.parents = self.builder.node_of_event[described.call]
        node.comm = described.comm
        described.comm.issued_by = node.parents[0]

    def _park(self, time: int) -> None:
        self.main.advance(time)
        self.main.parked += 1

    def _resume(self, worker: HostThread, time: int) -> None:
        _hand_over(worker, self.main, time)
        self.main.parked -= 1


def _hand_over(giver: HostThread, taker: HostThread, time: int) -> None:
    edges, ready = giver.anchor(time)
    taker.close(taker.clock)
    for edge in edges:
        taker.follow(edge, ready)


def _start(event: HostEvent) -> int:
    return event.start
