"""The graph of one rank. Times are integer nanoseconds from the graph's origin."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from chakra_tools.notes import Note
from chakra_tools.records import Group, Operator

# Node types, as on the wire.
INVALID, METADATA, MEM_LOAD, MEM_STORE, COMPUTE, SEND, RECV, COLLECTIVE = range(8)
COMM_TYPES = (SEND, RECV, COLLECTIVE)

# Collective types, as on the wire.
COLLECTIVE_NAMES = (
    "all_reduce", "reduce", "all_gather", "gather", "scatter", "broadcast", "all_to_all", "reduce_scatter",
    "reduce_scatter_block", "barrier",
)  # fmt: skip
ALL_REDUCE, ALL_GATHER, BROADCAST, ALL_TO_ALL, REDUCE_SCATTER = 0, 2, 5, 6, 7
TRANSFER_KINDS = ("send", "recv")

# Roles of nodes that stand for no event. The others take the kind of their event.
GAP, WAIT, STALL, MARK, END = "gap", "wait", "stall", "mark", "end"

# Kinds of edge, beside plain order on a thread or a stream.
LAUNCH = "launch"
HANDOVER = "handover"
STREAM_WAIT = "stream_wait"
HOST_WAIT = "host_wait"
QUEUE_WAIT = "queue_wait"
COMM_WAIT = "comm_wait"
ORDER = "order"  # only there to keep ASTRA-sim from deadlock; our replay ignores it

CPU_DEVICE = -1  # the "device" of a CPU backend's communication
MAX_DISPATCH = 10_000  # the most of a delay that goes into a device node's own duration


class Edge(msgspec.Struct, frozen=True, gc=False):
    source: int
    kind: str
    inferred: bool = False


class Comm(msgspec.Struct, gc=False):
    # What was called.
    kind: str = ""
    bytes: int = -1  # of this rank's input; -1: unknown
    group: str = ""  # names one of the graph's groups
    sequence: int = -1  # PyTorch's count of the group's calls
    peer: int = -1  # global rank
    local_peer: int = -1  # the peer, or the root, in the group's own numbering
    channel: int = 0  # the caller's tag
    in_splits: tuple[int, ...] = ()  # bytes to each member, where they differ
    out_splits: tuple[int, ...] = ()
    batch: int = 0  # id of the node that has the kernel which it shares
    call: int = 0  # id of the host node that issued it
    wait: int = 0  # id of the host node that waited for it
    stand_in: str = ""  # why the simulator is told something else
    transfer: int | None = None  # its duration without dispatch or waiting; set for a replay, and never written
    # What the simulator is told.
    comm_type: int | None = None
    comm_size: int | None = None
    pg_name: str | None = None
    comm_src: int | None = None
    comm_dst: int | None = None
    comm_tag: int | None = None
    involved_dim: tuple[bool, ...] = ()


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
    comm: Comm | None = None
    num_ops: int | None = None
    tensor_size: int | None = None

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


class Account(msgspec.Struct):
    """How far a graph can be trusted."""

    match_method: str = ""
    operators: int = 0
    matched: int = 0
    device_events: int = 0
    costed_share: float | None = None  # of device compute time
    notes: list[Note] = []
    changes: list[str] = []  # what-ifs; with any, the graph is a prediction


@dataclass
class Info:
    """A graph's metadata. Without `origin` the graph is another tool's, and has only whole microseconds."""

    origin: int | None = None  # nanoseconds since the epoch
    profiled: int | None = None
    rank: int | None = None
    world_size: int | None = None
    host_name: str = ""
    groups: list[Group] = field(default_factory=list)
    account: Account = field(default_factory=Account)
    host_header: dict[str, Any] = field(default_factory=dict)
    version: str = "0.0.4"
    other_attrs: list[bytes] = field(default_factory=list)


@dataclass
class Graph:
    """In a graph of ours, every node stands after its sources, ORDER edges aside."""

    info: Info
    nodes: list[Node]

    def time_zero(self) -> int:
        """Our nodes count from the window's start; another tool's count from anywhere."""
        return 0 if self.info.origin is not None else min((node.start for node in self.nodes), default=0)


Job = dict[int, Graph]  # by rank
Groups = dict[str, list[int]]  # a groups file: the members of each pg_name
