"""Place device work: after its launch, after the work before it on its stream, and after what that waited for."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict

from chakra_tools.convert.device import DEVICE_SLACK, Device, QueuedWork, Stream
from chakra_tools.convert.event_builder import EventGraphBuilder
from chakra_tools.convert.stream_waits import StreamWaits
from chakra_tools.kernels.catalogue import COPY_KERNEL, describe_kernel
from chakra_tools.model.kinds import MARK, MAX_DISPATCH, OPERATOR, STREAM_WAIT
from chakra_tools.model.node import Edge, Node
from chakra_tools.notes import NoteKind
from chakra_tools.records import Kernel, Operator
from chakra_tools.traces.events import CALL_KINDS, KERNEL, NONE, DeviceOp, HostEvent

BEFORE_ALL = -1  # the issue point of work that was launched before the window
_NOTES: tuple[tuple[NoteKind, str, str], ...] = (
    ("guessed", "waits_by_timing", "stream waits that only the timing shows"),
    ("left out", "waits_contradicted", "recorded stream waits that the measured times contradict"),
    ("repaired", "work_before_launch", "device events timed before their launch (clock skew), moved after it"),
    ("repaired", "work_overlaps", "device events that overlap the one before on their stream, shortened"),
)


def issue_points(work: list[QueuedWork], events: list[HostEvent]) -> dict[int, list[QueuedWork]]:
    """Return, by event index, the work that enters its stream once that event has begun. No stream is reordered."""
    points = [BEFORE_ALL if queued.op.inherited else queued.op.launch for queued in work]

    # Work with no launch record is issued by the host event that was running when it started.
    next_launch: dict[tuple[int, int], int] = {}
    for index in reversed(range(len(work))):
        op = work[index].op
        stream = work[index].stream
        if op.launch != NONE:
            next_launch[stream] = op.launch
        elif not op.inherited:
            running = bisect_right(events, op.start, key=lambda event: event.start) - 1
            if running >= 0 and events[running].kind in CALL_KINDS and events[running].end > op.start:
                running -= 1  # a call that is under way may be waiting for it
            points[index] = min(running, next_launch.get(stream, len(events)) - 1)

    latest_point: dict[tuple[int, int], int] = {}
    issued = defaultdict(list)
    for queued, point in zip(work, points, strict=True):
        point = max(point, latest_point.get(queued.stream, BEFORE_ALL))
        latest_point[queued.stream] = point
        issued[point].append(queued)
    return issued


class Streams:
    def __init__(self, builder: EventGraphBuilder, device: Device, waits: StreamWaits) -> None:
        self.builder = builder
        self.device = device
        self.waits = waits
        self.counts: Counter[str] = Counter()  # by the key of a note
        self.computing: list[Node] = []  # kernels and copies, without communication

    def place(self, work: QueuedWork, launch_edges: tuple[Edge, ...], launched: int) -> None:
        """Add the work's node. `launched` is when its launch ends in the replay."""
        op = work.op
        stream = self.device.streams[work.stream]
        tail = stream.tail
        start = max(op.start, self.builder.zero)
        if launched > start + DEVICE_SLACK:
            self.counts["work_before_launch"] += 1
        ready = launched if tail is None else max(launched, tail.end)
        wait_edges, ready = self._stream_waits(work, stream, ready, start)

        node, work.end = self.builder.add_device_work(
            op.name,
            op.kind,
            device=op.device,
            stream=op.stream,
            ready=ready,
            start=start,
            end=max(start, op.end),
            after=tail.ids if tail else (),
            edges=launch_edges + wait_edges,
        )
        if tail is not None and tail.op.end > start:
            # It began before the work ahead of it ended. An edge cannot express that, so only the rest is kept.
            overlap = min(tail.op.end - start, node.duration)
            node.duration -= overlap
            work.end -= overlap
            if overlap > DEVICE_SLACK:
                self.counts["work_overlaps"] += 1

        node.parents = self.builder.node_of_event[op.operator]
        operator = self.builder.node(node.parents[0]) if node.parents else None
        if operator is not None:
            node.payload = operator.payload
        work.ids = (node.id,)
        if work.comms:
            self._add_communication(work, node)
        else:
            node.tensor_size = op.bytes if op.bytes and op.kind is not KERNEL else None
            node.kernel = _describe(op, operator)
            self.computing.append(node)

        self.device.append(work, stream)
        if self.waits.has_records:
            stream.remember(op.correlation)
        self.waits.note_work(work)

    def _stream_waits(self, work: QueuedWork, stream: Stream, ready: int, start: int) -> tuple[tuple[Edge, ...], int]:
        """Return the edges from work on other streams, and when the work is ready with those."""
        is_inferred = dict.fromkeys(self.waits.inferred_sources(work, stream), True)  # by source
        for source in stream.awaited:
            if source.op.end > work.op.start + MAX_DISPATCH:
                self.counts["waits_contradicted"] += 1
            elif source.stream != work.stream:
                is_inferred[source] = False
        for source in is_inferred:
            ready = max(ready, source.end)

        if start - ready > MAX_DISPATCH:
            cause = self.device.last_to_end(ready, start + DEVICE_SLACK, skip=work.stream)
            if cause is not None:
                if cause not in is_inferred:
                    self.counts["waits_by_timing"] += 1
                    is_inferred[cause] = True
                ready = max(ready, cause.end)
        if not is_inferred:
            return (), ready
        edges = [Edge(node, STREAM_WAIT, inferred) for source, inferred in is_inferred.items() for node in source.ids]
        return tuple(edges), ready

    def _add_communication(self, work: QueuedWork, carrier: Node) -> None:
        """The transfers of a batch become siblings. Chained, they could deadlock."""
        assert work.comms
        for index, described in enumerate(work.comms):
            node = carrier
            if index > 0:
                node = self._add_sibling(carrier, f"[{described.comm.kind}]")
                work.ids += (node.id,)
            node.comm = described.comm
            node.comm.issued_by = next(iter(self.builder.node_of_event[described.call]), 0)
            node.comm.batch = carrier.id if len(work.comms) > 1 else 0

    def _add_sibling(self, carrier: Node, name: str) -> Node:
        start = self.builder.zero + carrier.start
        node = self.builder.add(name, MARK, on_host=False, lane=carrier.lane, start=start, length=carrier.inclusive)
        node.device = carrier.device
        node.parents = carrier.parents
        node.after = carrier.after
        node.edges = carrier.edges
        return node

    def report(self) -> None:
        for kind, key, text in _NOTES:
            self.builder.notes.count(kind, key, text, self.counts[key])


def _describe(op: DeviceOp, operator: Node | None) -> Kernel:
    if op.kind is not KERNEL:
        return COPY_KERNEL
    if operator is None or operator.role is not OPERATOR or not isinstance(operator.payload, Operator):
        return describe_kernel(op.name, op.grid)
    return describe_kernel(op.name, op.grid, operator.name, operator.payload.signature.input_types)
