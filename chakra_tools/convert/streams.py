"""Place device work: after its launch, after the work before it on its stream, and after what that waited for."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict

from chakra_tools.convert.device import DEVICE_SLACK, Device, QueuedWork
from chakra_tools.convert.kernels import describe_kernel
from chakra_tools.convert.stream_waits import StreamWaits
from chakra_tools.convert.thread import Builder
from chakra_tools.model.kinds import MARK, MAX_DISPATCH, STREAM_WAIT
from chakra_tools.model.node import Edge, Node
from chakra_tools.traces.events import CALL_KINDS, KERNEL, NONE, HostEvent

BEFORE_ALL = -1


def issue_places(work: list[QueuedWork], events: list[HostEvent]) -> dict[int, list[QueuedWork]]:
    """For each host event, the work that enters its stream once that event has begun. No stream is reordered."""
    places = [BEFORE_ALL if w.op.inherited else w.op.launch for w in work]
    next_launch: dict[tuple[int, int], int] = {}
    for at in reversed(range(len(work))):
        op, stream = work[at].op, work[at].stream
        if op.launch == NONE and not op.inherited:
            running = bisect_right(events, op.start, key=lambda event: event.start) - 1
            if running >= 0 and events[running].kind in CALL_KINDS and events[running].end > op.start:
                running -= 1  # a call that is under way may be waiting for it
            places[at] = min(running, next_launch.get(stream, len(events)) - 1)
        elif op.launch != NONE:
            next_launch[stream] = op.launch
    latest: dict[tuple[int, int], int] = {}
    issued = defaultdict(list)
    for one, place in zip(work, places, strict=True):
        latest[one.stream] = place = max(place, latest.get(one.stream, BEFORE_ALL))
        issued[place].append(one)
    return issued


class Streams:
    def __init__(self, builder: Builder, device: Device, waits: StreamWaits) -> None:
        self.builder, self.device, self.waits = builder, device, waits
        self.counts: Counter[str] = Counter()
        self.computing: list[Node] = []

    def place(self, work: QueuedWork, launch: tuple[Edge, ...], launched: int) -> None:
        builder, op, stream = self.builder, work.op, self.device.streams[work.stream]
        start = max(op.start, builder.zero)
        tail, ready, edges = stream.tail, launched, launch
        if launched > start + DEVICE_SLACK:
            self.counts["early"] += 1
        if tail is not None:
            ready = max(ready, tail.end)
        sources = dict.fromkeys(self.waits.inferred_sources(work, stream), True)
        for source in stream.awaited:
            if source.op.end > op.start + MAX_DISPATCH:
                self.counts["contradicted"] += 1
            elif source.stream != work.stream:
                sources[source] = False
        if sources:
            ready = max(ready, *[source.end for source in sources])
        if start - ready > MAX_DISPATCH and (
            cause := self.device.last_to_end(ready, start + DEVICE_SLACK, work.stream)
        ):
            self.counts["by timing"] += cause not in sources
            sources.setdefault(cause, True)
            ready = max(ready, cause.end)
        if sources:
            edges += tuple([Edge(node, STREAM_WAIT, inferred) for w, inferred in sources.items() for node in w.ids])

        after = tail.ids if tail else ()
        node, work.end = builder.add_device(
            op.name, op.kind, work.stream, (start, max(start, op.end)), ready, after, edges
        )
        if tail is not None and tail.op.end > start:
            # It began before the work ahead of it ended; an edge can only keep the rest.
            overlap = min(tail.op.end - start, node.duration)
            node.duration, work.end = node.duration - overlap, work.end - overlap
            self.counts["overlapping"] += overlap > DEVICE_SLACK
        if op.operator != NONE and builder.refs[op.operator]:
            node.parents, node.payload = (
                builder.refs[op.operator],
                builder.nodes[builder.refs[op.operator][0] - 1].payload,
            )
        work.ids = (node.id,)
        if work.comms:
            self._add_communication(work, node)
        else:
            node.tensor_size = op.bytes if op.bytes and op.kind is not KERNEL else None
            node.kernel = describe_kernel(op, builder.nodes[node.parents[0] - 1] if node.parents else None)
            self.computing.append(node)
        self.device.append(work, stream)
        if self.waits.has_records:
            stream.remember(op.correlation)
        self.waits.note_work(work)

    def _add_communication(self, work: QueuedWork, carrier: Node) -> None:
        """The transfers of a batch are siblings: chained, they could deadlock."""
        assert work.comms
        for place, one in enumerate(work.comms):
            node = carrier
            if place:
                node = self.builder.add(f"[{one.comm.kind}]", MARK, False, carrier.lane, 0, carrier.inclusive)
                node.start, node.device, node.parents = carrier.start, carrier.device, carrier.parents
                node.after, node.edges = carrier.after, carrier.edges
                work.ids += (node.id,)
            node.comm = one.comm
            one.comm.issued_by = next(iter(self.builder.refs[one.call]), 0)
            one.comm.batch = carrier.id if len(work.comms) > 1 else 0

    def report(self) -> None:
        count = self.builder.notes.count
        count("guessed", "waits_by_timing", "stream waits that only the timing shows", self.counts["by timing"])
        count(
            "left out",
            "waits_contradicted",
            "recorded stream waits that the measured times contradict",
            self.counts["contradicted"],
        )
        count(
            "repaired",
            "work_before_launch",
            "device events timed before their launch (clock skew), moved after it",
            self.counts["early"],
        )
        count(
            "repaired",
            "work_overlaps",
            "device events that overlap the one before on their stream, shortened",
            self.counts["overlapping"],
        )
