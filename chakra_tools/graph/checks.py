"""What makes ASTRA-sim abort, hang or skip nodes within one rank."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from chakra_tools.graph import model
from chakra_tools.graph.lowering import MIN_BYTES, MODELLED, TAG_LIMIT
from chakra_tools.graph.model import COLLECTIVE, RECV, SEND, Graph, Node
from chakra_tools.graph.timing import topological
from chakra_tools.text import short

RUNNABLE = {*MODELLED.values(), model.BROADCAST}
_REQUIRED = {
    COLLECTIVE: ("comm_type", "comm_size"),
    SEND: ("comm_dst", "comm_size", "comm_tag"),
    RECV: ("comm_src", "comm_size", "comm_tag"),
}


@dataclass(frozen=True)
class Finding:
    """A fault, a warning or a change. `code` is stable; `text` is for people."""

    code: str
    text: str
    rank: int | None = None
    node: int | None = None

    def __str__(self) -> str:
        place = [
            f"{what} {number}" for what, number in (("rank", self.rank), ("node", self.node)) if number is not None
        ]
        return f"{', '.join(place)}: {self.text}" if place else self.text


def about(rank: int, node: Node, code: str, text: str) -> Finding:
    return Finding(code, f"{short(node.name, 40)!r} {text}", rank, node.id)


def valid_group_name(name: str | None) -> bool:
    return not name or (bool(re.fullmatch(r"[0-9]{1,10}", name)) and int(name) < 1 << 31)


def collective_name(comm_type: int | None) -> str:
    if comm_type is not None and 0 <= comm_type < len(model.COLLECTIVE_NAMES):
        return model.COLLECTIVE_NAMES[comm_type]
    return f"type {comm_type}"


def rank_faults(rank: int, graph: Graph) -> Iterator[Finding]:
    nodes = graph.nodes
    if not nodes:
        yield Finding("no_nodes", "the graph has no nodes", rank)
    ids = Counter(node.id for node in nodes)
    yield from (Finding("duplicate_id", f"{n} nodes share this id", rank, node) for node, n in ids.items() if n > 1)
    followed = set()
    for node in nodes:
        sources = set(node.sources(with_order=True))
        followed |= sources
        if dangling := sorted(source for source in sources if source not in ids):
            yield about(
                rank, node, "dangling_edge", f"depends on the missing id {dangling[0]}; ASTRA-sim aborts the load"
            )
        if node.type != model.COMPUTE:
            yield from (about(rank, node, code, text) for code, text in _node_faults(rank, node))
    if len(ids) == len(nodes) and (cycle := find_cycle(nodes)):
        path = " -> ".join(str(node.id) for node in [*cycle[:12], cycle[0]])
        yield about(rank, cycle[0], "cycle", f"is in a dependency cycle ({path}); ASTRA-sim silently drops those nodes")
    if any(node.on_host for node in nodes):
        for node in nodes:
            if node.type in (SEND, RECV) and node.id not in followed:
                yield about(
                    rank, node, "ends_on_transfer", "is followed by nothing; ASTRA-sim aborts if a rank ends on it"
                )


def _node_faults(rank: int, node: Node) -> Iterator[tuple[str, str]]:
    comm = node.comm
    if node.type == model.METADATA:
        yield "metadata_node", "is a METADATA_NODE, on which ASTRA-sim aborts"
    elif not model.METADATA < node.type <= COLLECTIVE:
        yield "invalid_node", "is an INVALID_NODE or of an unknown type, behind which ASTRA-sim stalls"
    elif node.type in (model.MEM_LOAD, model.MEM_STORE) and node.tensor_size is None:
        yield "missing_attribute", "is a memory node with no tensor_size"
    if comm is None or node.type not in _REQUIRED:
        return
    if node.on_host:
        yield "comm_on_host", "communicates but is marked is_cpu_op, on which ASTRA-sim throws"
    for name in _REQUIRED[node.type]:
        if getattr(comm, name) is None:
            yield "missing_attribute", f"has no integer {name}"
    if node.type == COLLECTIVE:
        if comm.comm_type is not None and comm.comm_type not in RUNNABLE:
            yield "unsupported_collective", f"is a {collective_name(comm.comm_type)}, on which ASTRA-sim throws"
        if comm.comm_size is not None and comm.comm_size < MIN_BYTES:
            yield "too_small", f"has {comm.comm_size} bytes; ASTRA-sim hangs on a collective of under {MIN_BYTES}"
        if not valid_group_name(comm.pg_name):
            yield "bad_group_name", f"has the pg_name {comm.pg_name!r}; ASTRA-sim needs a 32-bit number as a string"
        return
    if comm.comm_size is not None and comm.comm_size <= 0:
        yield "too_small", "is an empty transfer, on which ASTRA-sim aborts"
    if not 0 <= (comm.comm_tag or 0) < TAG_LIMIT:
        yield "bad_tag", f"has the tag {comm.comm_tag}; ASTRA-sim needs one under {TAG_LIMIT:,}"
    if (comm.comm_src if node.type == SEND else comm.comm_dst) not in (None, rank):
        yield "wrong_end", "names another rank as its own end, on which ASTRA-sim throws"


def find_cycle(nodes: list[Node]) -> list[Node]:
    """One cycle, each node before its source; empty if there is none. Ids must be unique."""
    ordered = {node.id for node in topological(nodes, with_order=True)}
    stuck = {node.id: node for node in nodes if node.id not in ordered}
    path: dict[int, Node] = {}
    node = next(iter(stuck.values()), None)
    while node is not None and node.id not in path:
        path[node.id] = node
        node = stuck[next(source for source in node.sources(with_order=True) if source in stuck)]
    return list(path.values())[list(path).index(node.id) :] if node else []
