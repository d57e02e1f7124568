"""A node as an .et file holds it: what the converter builds, and the codec reads and writes.

Times are integer nanoseconds from the graph's origin.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec

from chakra_tools.model.comm import CommOp
from chakra_tools.model.info import Info, Kernel
from chakra_tools.model.kinds import ANNOTATION, COMPUTE, END, GAP, MARK, OPERATOR, ORDER, STALL, WAIT
from chakra_tools.model.record_names import NUMBERED_STEP
from chakra_tools.records import Operator


class Edge(msgspec.Struct, frozen=True, gc=False):
    source: int
    kind: str
    inferred: bool = False


class Stored(msgspec.Struct, gc=False):
    """The parts of a node read from a file that we carry along unopened."""

    inputs: bytes
    outputs: bytes
    attrs: list[bytes]


class Node(msgspec.Struct, gc=False):
    id: int
    name: str
    role: str = ""
    on_host: bool = False
    lane: int = 0  # its thread or stream
    start: int = 0  # as measured
    duration: int = 0  # what it takes once all that it follows has ended
    inclusive: int = 0  # the measured length of its event
    exclusive: int = 0
    parents: tuple[int, ...] = ()  # the operator around it
    after: tuple[int, ...] = ()
    edges: tuple[Edge, ...] = ()
    payload: Operator | Stored | bytes | None = None  # from a trace, from a file, or already encoded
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
    """In a graph of ours, every node stands after its sources, ORDER edges aside."""

    info: Info
    nodes: list[Node]

    def time_zero(self) -> int:
        """Our nodes count from the window's start; another tool's count from anywhere."""
        return 0 if self.info.origin is not None else min((node.start for node in self.nodes), default=0)


def step_numbers(nodes: Iterable[Node]) -> tuple[int, ...]:
    names = [node.name for node in nodes if node.role == ANNOTATION or (node.role == OPERATOR and not node.parents)]
    return tuple([int(found.group(1)) for found in map(NUMBERED_STEP.match, names) if found])


def comm_ops_of(nodes: Iterable[Node]) -> list[CommOp]:
    """The nodes' calls, told where their nodes stand. After a change to them, `update_comm_nodes` carries it back."""
    comm_ops = []
    for node in nodes:
        if (comm := node.comm) is not None:
            comm.node, comm.start, comm.end = node.id, node.start, node.end
            comm.lane, comm.is_mark = (node.device, node.lane), node.role == MARK
            comm.simulated.type = node.type
            comm.simulated.follows = tuple([edge.source for edge in node.edges if edge.kind == ORDER])
            comm_ops.append(comm)
    return comm_ops


def update_comm_nodes(nodes: Iterable[Node]) -> None:
    """Give each node the type and the order edges that its call now has."""
    for node in nodes:
        if node.comm is not None:
            simulated, present = node.comm.simulated, set(node.sources())
            simulated.follows = tuple([source for source in simulated.follows if source not in present])
            kept = [edge for edge in node.edges if edge.kind != ORDER]
            node.type, node.edges = simulated.type, (*kept, *[Edge(source, ORDER) for source in simulated.follows])
