"""A host thread, as a chain of nodes. A node's duration is settled by whatever the thread does next."""

from __future__ import annotations

from chakra_tools.model.builder import GraphBuilder
from chakra_tools.model.kinds import GAP, HANDOVER, WAIT
from chakra_tools.model.node import Edge, Node, NodeIds

MICROSECOND = 1000
MIN_GAP = 50 * MICROSECOND  # less time after an operator stays on its node, and more becomes a gap node


class HostThread:
    def __init__(self, builder: GraphBuilder, lane: int) -> None:
        self.builder = builder
        self.lane = lane
        self.last: NodeIds = ()
        self.clock = builder.zero  # when the open node starts in the replay, or the last one ends
        self.open: Node | None = None  # the node whose duration is not settled yet
        self.open_end = 0  # the measured end of the open node's event
        self.edges: tuple[Edge, ...] = ()  # for the next node
        self.parked = 0  # how many threads it is waiting for
        self.unblocked: tuple[NodeIds, int] = ((), builder.zero)  # `last` and `clock` before its latest wait

    def advance(self, time: int) -> None:
        """Count the thread's time up to `time` as work."""
        if self.open is not None:
            is_short_gap = time - self.open_end <= MIN_GAP or time - self.clock <= MIN_GAP
            self.close(time if is_short_gap else self.open_end)
        if time > self.clock and not self.parked:
            gap = self.builder.add(
                "[host gap]", GAP, on_host=True, lane=self.lane, start=self.clock, length=time - self.clock
            )
            self.begin(gap, time)
            self.close(time)

    def begin(self, node: Node, event_end: int) -> None:
        """Append the node to the chain, and make it the open one."""
        node.after = self.last
        node.edges = self.edges
        self.last = (node.id,)
        self.edges = ()
        self.open = node
        self.open_end = event_end

    def close(self, time: int) -> None:
        """End the open node at `time`."""
        if self.open is not None and time > self.clock:
            self.open.duration = time - self.clock
            self.clock = time
        self.open = None

    def follow(self, edge: Edge, source_end: int) -> None:
        """Make the next node wait for the edge's source. The thread must have no open node."""
        if all(edge.source != other.source for other in self.edges) and edge.source not in self.last:
            self.edges += (edge,)
        self.clock = max(self.clock, source_end)

    def wait(self, edge: Edge, since: int, source_end: int) -> Node:
        """Add a node for a wait that the trace has no event for."""
        self.advance(since)
        if self.clock <= since:  # of waits in a row, only the first begins unblocked
            self.unblocked = (self.last, self.clock)
        self.follow(edge, source_end)
        node = self.builder.add(
            "[wait]", WAIT, on_host=True, lane=self.lane, start=since, length=max(0, source_end - since)
        )
        self.begin(node, source_end)
        return node

    def anchor(self, time: int, kind: str = HANDOVER, inferred: bool = True) -> tuple[tuple[Edge, ...], int]:
        """Return edges from where this thread stood at `time`, and when their sources end."""
        if time >= self.clock:
            self.advance(time)
            last = self.last
            clock = self.clock
            pending_edges = self.edges
        else:  # it was blocked at that time
            last, clock = self.unblocked
            pending_edges = ()
        edges = tuple(Edge(source, kind, inferred) for source in last)
        return edges + pending_edges, clock
