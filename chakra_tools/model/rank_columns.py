"""One rank's share of a job's tables, as columns of bytes.

Every source of a job comes through `columns_of`. The job's tables are joined from these columns, and .et files are
written from them. Nothing here needs NumPy, so that `et_converter` starts quickly.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import count
from typing import Any, TypeVar

import msgspec

from chakra_tools.model.comm import CommOp
from chakra_tools.model.defects import find_defects, is_in_order
from chakra_tools.model.finding import Finding
from chakra_tools.model.info import Info
from chakra_tools.model.kinds import INVALID, NO_ROW, OPERATOR, ORDER, EdgeKind, Role
from chakra_tools.model.node import Graph, Node, Stored, comm_ops_of
from chakra_tools.model.node_order import topological
from chakra_tools.model.overhead import EventTimes, estimate_overhead
from chakra_tools.python_lists import cached_python_list
from chakra_tools.records import Operator, OperatorCall

# Each column's type, in the codes that `struct` and NumPy share. Rows count within the rank.
COLUMN_TYPES = {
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
    "comm_node": "i",
    "comm_issuer": "i",
    "comm_waiter": "i",
    "comm_carrier": "i",
    "cost_node": "i",
    "cost_kernel": "i",
    "cost_flops": "q",
    "cost_bytes": "q",
}
NOT_RECORDED = -1  # in a column of costs

Value = TypeVar("Value", bound=Hashable)
_RowOf = dict[int, int]  # by node id
_ROLES = {role.name.lower(): int(role) for role in Role}
_EDGE_KINDS = {kind.name.lower(): int(kind) for kind in EdgeKind if EdgeKind.LAUNCH <= kind <= EdgeKind.ORDER}
_LARGEST_COST = (1 << 63) - 1


class RankColumns(msgspec.Struct):
    """`blocks` holds the columns, and the lists that they index: "names", "lanes", "operators" and "kernels"."""

    info: Info
    comm_ops: list[CommOp]  # in the order of their nodes; the passes across ranks change only these and `info`
    blocks: dict[str, bytes] = {}
    defects: list[Finding] = []

    def column(self, key: str) -> Sequence[int]:
        code: Any = COLUMN_TYPES[key]
        return memoryview(self.blocks[key]).cast(code)

    def set_column(self, key: str, values: Sequence[int]) -> None:
        self.blocks[key] = struct.Struct(f"={len(values)}{COLUMN_TYPES[key]}").pack(*values)

    def set_list(self, key: str, items: Sequence[object]) -> None:
        self.blocks[key] = msgspec.msgpack.encode(items)


def columns_of_any(rank: int, graph: Graph) -> RankColumns:
    """Like `columns_of`, for a graph that may be out of order or broken."""
    if is_in_order(graph.nodes):
        return columns_of(graph)
    defects = list(find_defects(rank, graph.nodes))
    if not defects:
        return columns_of(Graph(graph.info, topological(graph.nodes)))
    columns = columns_of(graph)
    columns.defects = defects
    return columns


def columns_of(graph: Graph) -> RankColumns:
    """Return all of the graph's columns, and set `graph.info.overhead`."""
    columns = columns_for_writing(graph)
    operators, operator_column = _distinct_operators(graph.nodes)
    columns.set_list("operators", operators)
    columns.set_column("operator", operator_column)

    def times_of(row: int) -> EventTimes:
        node = graph.nodes[row]
        return EventTimes(node.start, node.inclusive, node.exclusive)

    graph.info.overhead = estimate_overhead(graph.info, operators, operator_column, times_of)
    return columns


def columns_for_writing(graph: Graph) -> RankColumns:
    """Return the columns that an .et file is written from, which is all but the operators."""
    nodes = graph.nodes
    ids = [node.id for node in nodes]
    row_of: _RowOf = defaultdict(lambda: NO_ROW)
    row_of.update(zip(reversed(ids), reversed(range(len(ids))), strict=True))  # of nodes with one id, the first wins

    columns = RankColumns(graph.info, [])
    columns.set_column("id", ids)
    _add_nodes(columns, nodes, row_of)
    _add_edges(columns, nodes, row_of)
    _add_comm_ops(columns, nodes, row_of)
    _add_costs(columns, nodes)
    return columns


def _add_nodes(columns: RankColumns, nodes: list[Node], row_of: _RowOf) -> None:
    names, name_column = _number_distinct([node.name for node in nodes])
    columns.set_list("names", names)
    columns.set_column("name", name_column)

    lanes, lane_column = _number_distinct([(node.on_host, node.device, node.lane) for node in nodes])
    columns.set_list("lanes", lanes)
    columns.set_column("lane", lane_column)

    unknown_role = int(Role.UNKNOWN)
    columns.set_column("role", [_ROLES.get(node.role, unknown_role) for node in nodes])
    columns.set_column("type", [node.type if 0 <= node.type < 256 else INVALID for node in nodes])
    columns.set_column("parent", [row_of[node.parents[0]] if node.parents else NO_ROW for node in nodes])
    columns.set_column("start", [node.start for node in nodes])
    columns.set_column("length", [node.inclusive for node in nodes])
    columns.set_column("duration", [node.duration for node in nodes])


def _add_edges(columns: RankColumns, nodes: list[Node], row_of: _RowOf) -> None:
    """A comm op holds its own order edges, so they are left out here. So are edges from ids that no node has."""
    targets = []
    sources = []
    typed_edges = []  # the index, the kind, and whether it is inferred
    for row, node in enumerate(nodes):
        for source in node.after:
            targets.append(row)
            sources.append(row_of[source])
        if node.edges or len(node.parents) > 1:
            for source, kind, is_inferred in _typed_edges(node):
                typed_edges.append((len(targets), kind, is_inferred))
                targets.append(row)
                sources.append(row_of[source])

    kinds = [int(EdgeKind.PLAIN)] * len(targets)
    inferred = [0] * len(targets)
    for index, kind, is_inferred in typed_edges:
        kinds[index] = kind
        inferred[index] = is_inferred

    has_dangling = NO_ROW in sources
    edge_columns = {"edge_target": targets, "edge_source": sources, "edge_kind": kinds, "edge_inferred": inferred}
    for key, values in edge_columns.items():
        if has_dangling:
            values = [value for value, source in zip(values, sources, strict=True) if source != NO_ROW]
        columns.set_column(key, values)


def _typed_edges(node: Node) -> list[tuple[int, int, bool]]:
    """Return the source's id, the kind, and whether it is inferred, for each edge that is not plain."""
    edges = []
    for edge in node.edges:
        if edge.kind != ORDER or node.comm is None:
            edges.append((edge.source, _EDGE_KINDS.get(edge.kind) or EdgeKind.UNKNOWN, edge.inferred))
    for source in node.parents[1:]:
        edges.append((source, EdgeKind.CONTROL, False))
    return edges


def _add_comm_ops(columns: RankColumns, nodes: list[Node], row_of: _RowOf) -> None:
    def rows_of(ids: Iterable[int]) -> list[int]:
        return [row_of[node_id] if node_id else NO_ROW for node_id in ids]

    rows = [row for row, node in enumerate(nodes) if node.comm]
    columns.comm_ops = comm_ops_of(nodes[row] for row in rows)
    columns.set_column("comm_node", rows)
    columns.set_column("comm_issuer", rows_of(comm.issued_by for comm in columns.comm_ops))
    columns.set_column("comm_waiter", rows_of(comm.awaited_by for comm in columns.comm_ops))
    columns.set_column("comm_carrier", rows_of(comm.batch for comm in columns.comm_ops))


def _add_costs(columns: RankColumns, nodes: list[Node]) -> None:
    def figure(value: int | None) -> int:
        return NOT_RECORDED if value is None else min(value, _LARGEST_COST)

    rows = [
        row for row, node in enumerate(nodes) if node.tensor_size is not None or node.num_ops is not None or node.kernel
    ]
    costed = [nodes[row] for row in rows]
    kernels = list(dict.fromkeys(node.kernel for node in costed if node.kernel))
    kernel_index = {kernel: index for index, kernel in enumerate(kernels)}
    columns.set_list("kernels", kernels)
    columns.set_column("cost_node", rows)
    columns.set_column("cost_kernel", [kernel_index[node.kernel] if node.kernel else NO_ROW for node in costed])
    columns.set_column("cost_flops", [figure(node.num_ops) for node in costed])
    columns.set_column("cost_bytes", [figure(node.tensor_size) for node in costed])


def _number_distinct(values: list[Value]) -> tuple[list[Value], list[int]]:
    """Return the distinct values, and each value's index among them."""
    index_of: dict[Value, int] = defaultdict(count().__next__)
    indexes = list(map(index_of.__getitem__, values))
    return list(index_of), indexes


def _distinct_operators(nodes: list[Node]) -> tuple[list[OperatorCall], list[int]]:
    """Return the distinct operators with their shapes and types, and each node's index among them or NO_ROW."""
    index_of: dict[OperatorCall, int] = defaultdict(count().__next__)
    index_by_signature: dict[object, int] = {}  # so that each signature is turned into text once
    column = [NO_ROW] * len(nodes)
    for row, node in enumerate(nodes):
        if node.role != OPERATOR:
            continue
        payload = node.payload
        if type(payload) is Operator:
            key = (node.name, payload.signature)
            index = index_by_signature.get(key)
            if index is None:
                shapes = cached_python_list(payload.signature.input_shapes).decode()
                types = cached_python_list(payload.signature.input_types).decode()
                index = index_of[OperatorCall(node.name, shapes, types)]
                index_by_signature[key] = index
            column[row] = index
        elif type(payload) is Stored:
            column[row] = index_of[OperatorCall(node.name, payload.input_shapes, payload.input_types)]
    return list(index_of), column
