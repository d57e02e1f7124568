"""One rank's nodes as columns of bytes. It needs no NumPy, so that converting starts quickly."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import lru_cache
from itertools import count
from typing import TypeVar

import msgspec

from chakra_tools.formats.groups_text import decode_groups, encode_groups
from chakra_tools.formats.reader import stored_texts
from chakra_tools.model.comm import CommOp
from chakra_tools.model.defects import find_defects, stand_in_order
from chakra_tools.model.finding import Finding
from chakra_tools.model.info import Info, Kernel, OperatorCall
from chakra_tools.model.kinds import COLLECTIVE, INVALID, NO_ROW, OPERATOR, ORDER, EdgeKind, Role
from chakra_tools.model.node import Graph, Node, Stored, comm_ops_of
from chakra_tools.model.node_order import topological
from chakra_tools.model.overhead import estimate_overhead
from chakra_tools.model.python_lists import python_list
from chakra_tools.records import Operator, Signature

# Each column's type, in the codes that `struct` and NumPy share. Rows and places count within the rank.
COLUMNS = {
    "id": "Q",
    "name": "i",
    "lane": "i",
    "role": "B",
    "type": "B",
    "operator": "i",
    "parent": "i",
    "start": "q",
    "length": "q",
    "duration": "q",
    "edge_target": "i",
    "edge_source": "i",
    "edge_kind": "B",
    "edge_inferred": "B",
    "call_node": "i",
    "call_issuer": "i",
    "call_waiter": "i",
    "call_carrier": "i",
    "cost_node": "i",
    "cost_kernel": "i",
    "cost_flops": "q",
    "cost_bytes": "q",
}
Columns = dict[str, bytes]  # those above; the lists "names", "lanes", "operators" and "kernels"; and "head"
Value = TypeVar("Value", bound=Hashable)
_ROLES = {role.name.lower(): int(role) for role in Role}
_EDGE_KINDS = {kind.name.lower(): int(kind) for kind in EdgeKind if EdgeKind.LAUNCH <= kind <= EdgeKind.ORDER}
_LARGEST = (1 << 63) - 1


class Head(msgspec.Struct, array_like=True):
    """All of a rank that is not a column. The ranks' agreement changes nothing else."""

    info: Info
    groups: str
    comm_ops: list[CommOp]
    defects: list[Finding]


_decode_head = msgspec.msgpack.Decoder(Head).decode


def encode_head(info: Info, comm_ops: list[CommOp], defects: Iterable[Finding] = ()) -> bytes:
    head = Head(msgspec.structs.replace(info, groups=[]), encode_groups(info.groups), comm_ops, list(defects))
    return msgspec.msgpack.encode(head)


def decode_head(data: bytes) -> Head:
    head = _decode_head(data)
    head.info.groups = decode_groups(head.groups)
    return head


def columns_of_any(rank: int, graph: Graph) -> Columns:
    """Of a graph that may be out of order, or broken."""
    if stand_in_order(graph.nodes):
        return columns_of(graph)
    defects = list(find_defects(rank, graph.nodes))
    return columns_of(graph if defects else Graph(graph.info, topological(graph.nodes)), defects)


def columns_of(graph: Graph, defects: Iterable[Finding] = ()) -> Columns:
    """Also sets `graph.info.overhead`."""
    nodes = graph.nodes
    ids = [node.id for node in nodes]
    row_of = dict(zip(reversed(ids), reversed(range(len(ids))), strict=True))  # the first of a shared id wins
    names, name = _numbered([node.name for node in nodes])
    lanes, lane = _numbered([(node.on_host, node.device, node.lane) for node in nodes])
    operators, operator = _operators(nodes)
    costed = [row for row, node in enumerate(nodes) if node.tensor_size is not None or node.kernel or node.num_ops]
    kernels, kernel = _numbered([nodes[row].kernel or Kernel() for row in costed])
    communicating = [row for row, node in enumerate(nodes) if node.comm]
    comm_ops = comm_ops_of(nodes[row] for row in communicating)
    graph.info.overhead = estimate_overhead(graph, operators, operator, [nodes[row] for row in costed])
    values = {"id": ids, "name": name, "lane": lane, "operator": operator}
    values |= _plain_columns(nodes, row_of) | _edges(nodes, row_of)
    values |= {"call_node": communicating, **_nodes_of_calls(comm_ops, row_of)}
    values |= {"cost_node": costed, "cost_kernel": kernel}
    values["cost_flops"] = [_figure(nodes[row].num_ops) for row in costed]
    values["cost_bytes"] = [_figure(nodes[row].tensor_size) for row in costed]
    columns = {key: struct.Struct(f"={len(values[key])}{code}").pack(*values[key]) for key, code in COLUMNS.items()}
    lists = {"names": names, "lanes": lanes, "operators": operators, "kernels": kernels}
    columns.update({key: msgspec.msgpack.encode(items) for key, items in lists.items()})
    return columns | {"head": encode_head(graph.info, comm_ops, defects)}


def _plain_columns(nodes: list[Node], row_of: dict[int, int]) -> dict[str, list[int]]:
    return {
        "role": [_ROLES.get(node.role, 0) for node in nodes],
        "type": [node.type if 0 <= node.type <= COLLECTIVE else INVALID for node in nodes],
        "parent": [row_of.get(node.parents[0], NO_ROW) if node.parents else NO_ROW for node in nodes],
        "start": [node.start for node in nodes],
        "length": [node.inclusive for node in nodes],
        "duration": [node.duration for node in nodes],
    }


def _nodes_of_calls(comm_ops: list[CommOp], row_of: dict[int, int]) -> dict[str, list[int]]:
    return {
        "call_issuer": [row_of.get(comm.issued_by or NO_ROW, NO_ROW) for comm in comm_ops],
        "call_waiter": [row_of.get(comm.awaited_by or NO_ROW, NO_ROW) for comm in comm_ops],
        "call_carrier": [row_of.get(comm.batch or NO_ROW, NO_ROW) for comm in comm_ops],
    }


def _figure(value: int | None) -> int:
    return -1 if value is None else min(value, _LARGEST)


def _numbered(values: list[Value]) -> tuple[list[Value], list[int]]:
    """The distinct values, and the place of each value among them."""
    places: dict[Value, int] = defaultdict(count().__next__)
    numbers = list(map(places.__getitem__, values))
    return list(places), numbers


def _operators(nodes: list[Node]) -> tuple[list[OperatorCall], list[int]]:
    keys = [
        None
        if node.role != OPERATOR or (payload := node.payload) is None
        else (node.name, payload.signature if type(payload) is Operator else _texts(payload))
        for node in nodes
    ]
    operators: dict[OperatorCall, int] = {}
    places: dict[object, int] = {None: NO_ROW}
    for key in dict.fromkeys(keys):
        if key is not None:
            name, texts = key
            comm = OperatorCall(name, *(_signature_texts(texts) if isinstance(texts, Signature) else texts))
            places[key] = operators.setdefault(comm, len(operators))
    return list(operators), list(map(places.__getitem__, keys))


def _texts(payload: object) -> tuple[str, str]:
    return stored_texts(payload.inputs)[1:] if isinstance(payload, Stored) else ("", "")


def _signature_texts(signature: Signature) -> tuple[str, str]:
    return _as_python(signature.input_shapes), _as_python(signature.input_types)


@lru_cache(maxsize=1 << 14)
def _as_python(text: bytes) -> str:
    return python_list(text).decode()


def _edges(nodes: list[Node], row_of: dict[int, int]) -> dict[str, list[int]]:
    """Without a call's order edges, which its record holds, and without edges from ids that no node has."""
    targets: list[int] = []
    sources: list[int] = []
    special: list[tuple[int, int, bool]] = []  # the place, kind and inferredness of each edge that is not plain
    for row, node in enumerate(nodes):
        for source in node.after:
            if source in row_of:
                targets.append(row)
                sources.append(row_of[source])
        if node.edges or len(node.parents) > 1:
            for source, kind, inferred in _special_edges(node):
                if source in row_of:
                    special.append((len(targets), kind, inferred))
                    targets.append(row)
                    sources.append(row_of[source])
    kinds, guesses = [0] * len(targets), [0] * len(targets)
    for place, kind, inferred in special:
        kinds[place], guesses[place] = kind, inferred
    return {"edge_target": targets, "edge_source": sources, "edge_kind": kinds, "edge_inferred": guesses}


def _special_edges(node: Node) -> list[tuple[int, int, bool]]:
    typed = [
        (edge.source, _EDGE_KINDS.get(edge.kind, EdgeKind.UNKNOWN), edge.inferred)
        for edge in node.edges
        if edge.kind != ORDER or node.comm is None
    ]
    return typed + [(source, EdgeKind.CONTROL, False) for source in node.parents[1:]]
