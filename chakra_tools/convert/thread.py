"""Collects nodes. A node can only name nodes that are already there, so the graph cannot have a cycle."""

from __future__ import annotations

from itertools import compress

from chakra_tools.link.model import LinkedTrace
from chakra_tools.model.kinds import END, GAP, HANDOVER, MAX_DISPATCH, STALL, WAIT
from chakra_tools.model.node import Edge, Node
from chakra_tools.notes import Notes
from chakra_tools.records import NO_OPERATOR, Operator
from chakra_tools.traces.events import HostEvent

MICROSECOND = 1000
MIN_GAP = 50 * MICROSECOND  # less time after an operator stays on its node
Ref = tuple[int, ...]


def payload_of(event: HostEvent) -> Operator:
    """An operator's twin, or else what Kineto recorded of it."""
    known = event.operator or NO_OPERATOR
    return (
        known
        if known.id
        else Operator(0, "", 0, event.rf_id, 0, event.sequence, known.inputs, known.outputs, known.signature)
    )


class Builder:
    def __init__(self, trace: LinkedTrace, notes: Notes) -> None:
        self.zero = trace.window.start
        self.notes = notes
        self.nodes: list[Node] = []
        self.refs: list[Ref] = [()] * (len(trace.events) + 1)  # each event's node; the last stands for no event
        self.stalled = 0

    def add(self, name: str, role: str, on_host: bool, lane: int, start: int, length: int = 0) -> Node:
        node = Node(len(self.nodes) + 1, name, role, on_host, lane, start - self.zero, 0, length, length)
        self.nodes.append(node)
        return node

    def add_device(
        self, name: str, role: str, place: tuple[int, int], span: tuple[int, int], ready: int, after: Ref,
        edges: tuple[Edge, ...],
    ) -> tuple[Node, int]:  # fmt: skip
        """Add work that was ready at `ready` and ran over `span`. Returns its node and when the replay ends it."""
        (device, stream), (start, end) = place, span
        if start - ready > MAX_DISPATCH:
            stall = self.add("[stall]", STALL, False, stream, ready, start - ready - MAX_DISPATCH)
            stall.duration, stall.after, stall.edges, stall.device = stall.inclusive, after, edges, device
            self.stalled += stall.duration
            ready, after, edges = start - MAX_DISPATCH, (stall.id,), ()
        node = self.add(name, role, False, stream, start, end - start)
        node.duration = end - start + max(0, start - ready)
        node.after, node.edges, node.device = after, edges, device
        return node, ready + node.duration

    def close(self, lane: int, at: int) -> None:
        unfollowed = bytearray(b"\0" + b"\1" * len(self.nodes))
        for node in self.nodes:
            for source in node.after:
                unfollowed[source] = 0
            for edge in node.edges:
                unfollowed[edge.source] = 0
        last = tuple(compress(range(len(unfollowed)), unfollowed))
        self.add("[end]", END, True, lane, at).after = last


class Thread:
    """A host thread as a chain of nodes. A node's duration is settled by whatever the thread does next."""

    def __init__(self, builder: Builder, lane: int) -> None:
        self.builder = builder
        self.lane = lane
        self.last: Ref = ()
        self.clock = builder.zero  # when the open node starts in the replay, or the last one ends
        self.open: Node | None = None
        self.open_end = 0  # the measured end of the open node's event
        self.edges: tuple[Edge, ...] = ()  # for the next node
        self.parked = 0  # threads that it is waiting for
        self.unblocked: tuple[Ref, int] = ((), builder.zero)  # `last` and `clock` before its latest call

    def advance(self, time: int) -> None:
        """Book the thread's time up to `time` as work."""
        node, clock = self.open, self.clock
        if node is not None:
            until = time if time - self.open_end <= MIN_GAP or time - clock <= MIN_GAP else self.open_end
            if until > clock:
                node.duration, self.clock, clock = until - clock, until, until
            self.open = None
        if time > clock and not self.parked:
            nodes, length = self.builder.nodes, time - clock
            start = clock - self.builder.zero
            nodes.append(
                Node(
                    len(nodes) + 1,
                    "[host gap]",
                    GAP,
                    True,
                    self.lane,
                    start,
                    length,
                    length,
                    length,
                    (),
                    self.last,
                    self.edges,
                )
            )
            self.last, self.edges, self.clock = (len(nodes),), (), time

    def begin(self, node: Node, event_end: int) -> None:
        node.after, node.edges = self.last, self.edges
        self.last, self.edges, self.open, self.open_end = (node.id,), (), node, event_end

    def close(self, time: int) -> None:
        if self.open is not None and time > self.clock:
            self.open.duration, self.clock = time - self.clock, time
        self.open = None

    def follow(self, edge: Edge, source_end: int) -> None:
        """Make the next node wait. The thread must have no open node."""
        if all(edge.source != other.source for other in self.edges) and edge.source not in self.last:
            self.edges += (edge,)
        self.clock = max(self.clock, source_end)

    def wait(self, edge: Edge, since: int, source_end: int) -> Node:
        """A wait that no event of the trace stands for."""
        self.advance(since)
        if self.clock <= since:  # of waits in a row, only the first begins unblocked
            self.unblocked = self.last, self.clock
        self.follow(edge, source_end)
        node = self.builder.add("[wait]", WAIT, True, self.lane, since, max(0, source_end - since))
        self.begin(node, source_end)
        return node

    def anchor(self, time: int, kind: str = HANDOVER, inferred: bool = True) -> tuple[tuple[Edge, ...], int]:
        """An edge from where this thread stood at `time`, and when its source ends."""
        if time >= self.clock:
            self.advance(time)
        last, clock = (self.last, self.clock) if time >= self.clock else self.unblocked
        return tuple(Edge(source, kind, inferred) for source in last) + (
            self.edges if time >= self.clock else ()
        ), clock
