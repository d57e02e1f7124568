"""One rank's graph as a list of nodes: what the builder collects, and what the .et reader returns.

Times are integer nanoseconds from the graph's origin.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec

from chakra_tools.model.comm import CommOp
from chakra_tools.model.info import Info
from chakra_tools.model.kinds import ANNOTATION, COMPUTE, END, GAP, MARK, OPERATOR, ORDER, STALL, WAIT
from chakra_tools.model.record_names import NUMBERED_STEP, STEP_PREFIX
from chakra_tools.records import Kernel, Operator

NodeIds = tuple[int, ...]


class Edge(msgspec.Struct, frozen=True, gc=False):
    source: int
    kind: str
    inferred: bool = False


class Stored(msgspec.Struct, gc=False):
    """The parts of a node in a file that are carried along without being parsed."""

    inputs: bytes
    outputs: bytes
    attrs: list[bytes]
    input_shapes: str = ""  # these two are read only for operators
    input_types: str = ""
    other_fields: bytes = b""  # `storage`, and any that a later schema adds


class Node(msgspec.Struct, gc=False):
    id: int
    name: str
    role: str = ""
    on_host: bool = False
    lane: int = 0  # its thread or stream
    start: int = 0  # as measured
    duration: int = 0  # what it takes once all its dependencies have ended
    inclusive: int = 0  # the measured length of its event
    exclusive: int = 0  # the same, without the operators inside it
    parents: NodeIds = ()  # the operator around it
    after: NodeIds = ()  # plain dependencies, such as the node before it on its lane
    edges: tuple[Edge, ...] = ()  # dependencies of any other kind
    payload: Operator | Stored | None = None  # its tensors and further attributes, from a trace or from a file
    type: int = COMPUTE
    device: int = 0
    comm: CommOp | None = None
    num_ops: int | None = None
    tensor_size: int | None = None
    kernel: Kernel | None = None

    def sources(self, with_order: bool = False) -> Iterator[int]:
        yield from self.parents
        yield from self.after
        for edge in self.edges:
            if with_order or edge.kind != ORDER:
                yield edge.source

    @property
    def end(self) -> int:
        """The measured end of its event."""
        return self.start + self.inclusive

    @property
    def is_filler(self) -> bool:
        return self.role in (GAP, WAIT, STALL, MARK, END)


@dataclass
class Graph:
    """In a graph that we built, every node comes after its sources. ORDER edges are the exception."""

    info: Info
    nodes: list[Node]

    def time_zero(self) -> int:
        """Our nodes count from the start of the window. Another tool's may count from anywhere."""
        if self.info.origin is not None:
            return 0
        return min((node.start for node in self.nodes), default=0)


def step_numbers(nodes: Iterable[Node]) -> tuple[int, ...]:
    """Return the numbers of the ProfilerStep records."""
    numbers = []
    for node in nodes:
        may_be_step = node.role == ANNOTATION or (not node.parents and node.role == OPERATOR)
        if may_be_step and NUMBERED_STEP.match(node.name):
            numbers.append(int(node.name.removeprefix(STEP_PREFIX)))
    return tuple(numbers)


def comm_ops_of(nodes: Iterable[Node]) -> list[CommOp]:
    """Return the nodes' comm ops, each with a copy of what the passes across ranks need from its node.

    After those passes, `update_comm_nodes` carries their changes back.
    """
    comm_ops = []
    for node in nodes:
        comm = node.comm
        if comm is None:
            continue
        comm.node = node.id
        comm.start = node.start
        comm.end = node.end
        comm.lane = (node.device, node.lane)
        comm.is_mark = node.role == MARK
        comm.simulated.type = node.type
        comm.simulated.follows = tuple([edge.source for edge in node.edges if edge.kind == ORDER])
        comm_ops.append(comm)
    return comm_ops


def update_comm_nodes(nodes: Iterable[Node]) -> None:
    """Give each node the type and the order edges that its comm op now has."""
    for node in nodes:
        if node.comm is None:
            continue
        simulated = node.comm.simulated
        simulated.drop_order_edges_from(set(node.sources()))
        other_edges = [edge for edge in node.edges if edge.kind != ORDER]
        order_edges = [Edge(source, ORDER) for source in simulated.follows]
        node.type = simulated.type
        node.edges = (*other_edges, *order_edges)
