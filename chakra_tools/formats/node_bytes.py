"""Encode a rank's columns as Chakra nodes, one field at a time for many nodes.

That is several times faster than building a protobuf message for each node.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import compress, repeat
from operator import add, eq
from typing import NamedTuple

import msgspec
from msgspec.structs import astuple

from chakra_tools.formats import wire
from chakra_tools.formats.attributes import COMM_ATTRS, KERNEL_ATTRS, SIMULATED_ATTRS, TIME_ATTRS
from chakra_tools.formats.schema import message
from chakra_tools.model.comm import CommOp, SimulatedComm
from chakra_tools.model.kinds import EdgeKind, Role
from chakra_tools.model.rank_columns import NOT_RECORDED, RankColumns
from chakra_tools.records import Kernel

# The keys of Node's fields.
_CTRL_DEPS_KEY = b"\x22"
_DATA_DEPS_KEY = b"\x2a"
_START_KEY = b"\x30"
_ID = wire.scalar_prefixes(b"\x08")
_DURATION = wire.scalar_prefixes(b"\x38")
_ONE_CTRL_DEP = wire.packed_prefixes(_CTRL_DEPS_KEY)
_ONE_DATA_DEP = wire.packed_prefixes(_DATA_DEPS_KEY)

_PLAIN = int(EdgeKind.PLAIN)
_ORDER = int(EdgeKind.ORDER)
_CONTROL = int(EdgeKind.CONTROL)
_SELDOM_REPEATED = frozenset({"comm_sequence", "comm_batch", "comm_call", "comm_wait"})

_Edge = tuple[int, int, int]  # the source's id, the kind, and whether it is inferred


class NodeTimes(NamedTuple):
    """The times that a file has for each node beyond those in the columns, in nanoseconds."""

    exclusive: Sequence[int]
    replayed_end: Sequence[int]  # in a replay of its rank alone


class NodeEncoder:
    def __init__(self, columns: RankColumns, times: NodeTimes) -> None:
        self._columns = columns
        self._times = times
        self._origin = columns.info.origin  # None for another tool's graph, which gets none of our attributes
        self._ids = [*columns.column("id"), wire.ABSENT]  # NO_ROW takes the last

        names = msgspec.msgpack.decode(columns.blocks["names"])
        lanes = msgspec.msgpack.decode(columns.blocks["lanes"])
        is_ours = self._origin is not None
        self._name_fields = cache(lambda name, node_type: _name_and_type(names[name], node_type))
        self._lane_attrs = cache(lambda lane, role: _lane_attrs(lanes[lane], role if is_ours else None))

        self._last_source_id = [wire.ABSENT] * len(self._ids)  # by row
        for target, source in zip(columns.column("edge_target"), columns.column("edge_source"), strict=True):
            self._last_source_id[target] = self._ids[source]
        self._listed_edges = self._edges_beyond_one_plain()
        self._uncommon_rows = {*self._listed_edges, *columns.column("comm_node")}
        self._cost_attrs = self._encode_costs()
        self._comm_ops: dict[int, CommOp] = {}  # by row
        self.set_comm_ops(columns.comm_ops)

    def set_comm_ops(self, comm_ops: list[CommOp]) -> None:
        """Encode these from now on. Copies of a rank differ in nothing else."""
        self._comm_ops = dict(zip(self._columns.column("comm_node"), comm_ops, strict=True))
        parents = self._columns.column("parent")
        for row, comm in self._comm_ops.items():
            if comm.simulated.follows:
                sources = {source for source, _, _ in self._edges_into(row)}
                comm.simulated.drop_order_edges_from(sources | {self._ids[parents[row]]})

    def encode(self, rows: Sequence[int], payloads: Iterable[bytes]) -> list[bytes]:
        """Return the nodes of these rows, each with its length in front."""
        starts = self._take("start", rows)
        durations = self._take("duration", rows)
        types = self._take("type", rows)
        ids = self._ids
        parent_ids = [ids[parent] for parent in self._take("parent", rows)]

        ctrl_deps = wire.number_fields(_ONE_CTRL_DEP, parent_ids)
        data_deps = wire.number_fields(_ONE_DATA_DEP, _pick(self._last_source_id, rows))

        # Most nodes have one plain edge, no cost and no communication. The others are filled in one by one.
        last_attrs = list(map(self._cost_attrs.get, rows, repeat(b"")))
        for index in compress(range(len(rows)), map(self._uncommon_rows.__contains__, rows)):
            row = rows[index]
            edges = self._edges_into(row)
            if comm := self._comm_ops.get(row):
                types[index] = comm.simulated.type
                edges = edges + [(source, _ORDER, False) for source in comm.simulated.follows]
                last_attrs[index] += _comm_attrs(comm)
            more_parents, data_deps[index], edge_attrs = _encode_edges(edges)
            if more_parents:
                ctrl_deps[index] = _id_list(_CTRL_DEPS_KEY, [parent_ids[index], *more_parents])
            if self._origin is not None:
                last_attrs[index] = edge_attrs + last_attrs[index]

        fields: list[Iterable[bytes]] = [
            wire.number_fields(_ID, _pick(ids, rows), omit_zero=True),
            map(self._name_fields, self._take("name", rows), types),
            ctrl_deps,
            data_deps,
            *_start_fields(starts, self._origin or 0),
            wire.number_fields(_DURATION, self._duration_micros(rows, durations), omit_zero=True),
            payloads,
            map(self._lane_attrs, self._take("lane", rows), self._take("role", rows)),
        ]
        if self._origin is not None:
            epoch_starts = map(add, starts, repeat(self._origin))
            exclusive = _pick(self._times.exclusive, rows)
            fields.append(_time_attrs(epoch_starts, durations, self._take("length", rows), exclusive))
        fields.append(last_attrs)

        nodes = list(map(b"".join, zip(*fields, strict=True)))
        return wire.with_lengths(nodes)

    def _take(self, key: str, rows: Sequence[int]) -> list[int]:
        return _pick(self._columns.column(key), rows)

    def _duration_micros(self, rows: Sequence[int], durations: list[int]) -> list[int]:
        if self._origin is None:
            return [(duration + 500) // 1000 for duration in durations]
        # Rounding each start and end, rather than each duration, keeps the errors from adding up.
        ends = _pick(self._times.replayed_end, rows)
        return [
            (end + 500) // 1000 - (end + 500 - duration) // 1000 for end, duration in zip(ends, durations, strict=True)
        ]

    def _edges_into(self, row: int) -> list[_Edge]:
        if row in self._listed_edges:
            return self._listed_edges[row]
        source = self._last_source_id[row]
        return [] if source == wire.ABSENT else [(source, _PLAIN, False)]

    def _edges_beyond_one_plain(self) -> dict[int, list[_Edge]]:
        """Return all the edges of each row that has several, or one that is not plain."""
        targets = self._columns.column("edge_target")
        sources = self._columns.column("edge_source")
        kinds = self._columns.column("edge_kind")
        inferred = self._columns.column("edge_inferred")
        rows = set(compress(targets, kinds))
        rows.update(compress(targets, map(eq, targets, targets[1:])))
        edges = defaultdict(list)
        for index in compress(range(len(targets)), map(rows.__contains__, targets)):
            edges[targets[index]].append((self._ids[sources[index]], kinds[index], inferred[index]))
        return edges

    def _encode_costs(self) -> dict[int, bytes]:
        kernels = msgspec.msgpack.decode(self._columns.blocks["kernels"], type=list[Kernel])
        kernel_attrs = [*map(_kernel_attrs, kernels), b""]  # NO_ROW takes the last
        column = self._columns.column
        costs = zip(column("cost_node"), column("cost_flops"), column("cost_bytes"), column("cost_kernel"), strict=True)
        return {row: _cost_attrs(flops, size) + kernel_attrs[kernel] for row, flops, size, kernel in costs}


def _pick(column: Sequence[int], rows: Sequence[int]) -> list[int]:
    if isinstance(rows, range):
        return list(column[rows.start : rows.stop])
    return [column[row] for row in rows]


@wire.cached
def _name_and_type(name: str, node_type: int) -> bytes:
    return bytes(message("Node")(name=name, type=node_type).SerializeToString())


def _lane_attrs(lane: tuple[bool, int, int], role: int | None) -> bytes:
    on_host, device, number = lane
    attrs = wire.attr("is_cpu_op", "bool", on_host)
    if role is None:
        return attrs
    attrs += wire.attr("role", "string", "" if role == Role.UNKNOWN else Role(role).name.lower())
    attrs += wire.attr("tid" if on_host else "stream", "int64", number)
    if device:
        attrs += wire.attr("device", "int64", device)
    return attrs


def _id_list(key: bytes, ids: Iterable[int]) -> bytes:
    packed = b"".join(map(wire.varint, ids))
    return wire.field(key, packed) if packed else b""


def _encode_edges(edges: list[_Edge]) -> tuple[list[int], bytes, bytes]:
    """Return the ids of further control dependencies, the data_deps field, and the attributes of typed edges."""
    more_parents = []
    plain_sources = []
    typed_sources = []
    kinds = []
    for source, kind, inferred in dict.fromkeys(edges):
        if kind == _PLAIN:
            plain_sources.append(source)
        elif kind == _CONTROL:
            more_parents.append(source)
        else:
            typed_sources.append(source)
            kinds.append((kind, inferred))

    data_deps = _id_list(_DATA_DEPS_KEY, dict.fromkeys(plain_sources + typed_sources))
    if not typed_sources:
        return more_parents, data_deps, b""
    packed = b"".join(map(wire.varint, typed_sources))
    return more_parents, data_deps, _edge_sources_head(len(packed)) + packed + _edge_kind_attrs(*kinds)


@wire.cached
def _edge_sources_head(packed_length: int) -> bytes:
    """Return the edge_sources attribute up to its ids, which stand last."""
    one_byte_ids = (1,) * packed_length
    return wire.attr("edge_sources", "uint64_list", one_byte_ids)[:-packed_length]


@wire.cached
def _edge_kind_attrs(*edges: tuple[int, int]) -> bytes:
    kinds = tuple(EdgeKind(kind).name.lower() for kind, _ in edges)
    inferred = tuple(bool(is_inferred) for _, is_inferred in edges)
    return wire.attr("edge_kinds", "string_list", kinds) + wire.attr("edge_inferred", "bool_list", inferred)


@wire.cached
def _cost_attrs(flops: int, size: int) -> bytes:
    attrs = b""
    if flops != NOT_RECORDED:
        attrs += wire.count_attr("num_ops", "int64", flops)
    if size != NOT_RECORDED:
        attrs += wire.count_attr("tensor_size", "uint64", size)
    return attrs


def _kernel_attrs(kernel: Kernel) -> bytes:
    named_values = zip(KERNEL_ATTRS.values(), kernel, strict=True)
    return b"".join([wire.attr(name, kind, value) for (name, kind), value in named_values if value])


def _attr_layout(defaults: msgspec.Struct, attrs: dict[str, tuple[str, str]]) -> list[tuple[int, object, str, str]]:
    """Return each attribute's index among the record's fields, its default, its name and its type."""
    fields = defaults.__struct_fields__
    return [(fields.index(field), getattr(defaults, field), name, kind) for field, (name, kind) in attrs.items()]


_SIMULATED_LAYOUT = _attr_layout(SimulatedComm(), SIMULATED_ATTRS)
_COMM_LAYOUT = _attr_layout(CommOp(), COMM_ATTRS)


def _comm_attrs(comm: CommOp) -> bytes:
    attrs = []
    for values, layout in ((astuple(comm.simulated), _SIMULATED_LAYOUT), (astuple(comm), _COMM_LAYOUT)):
        for index, default, name, kind in layout:
            if values[index] != default:
                encode = wire.count_attr if name in _SELDOM_REPEATED else wire.attr
                attrs.append(encode(name, kind, values[index]))
    return b"".join(attrs)


def _start_fields(starts: list[int], origin: int) -> list[list[bytes]]:
    """Return start_time_micros in pieces. Times since the epoch share their high bits, which are encoded once."""
    origin_high_bits, origin_rest_ns = divmod(origin, 16384 * 1000)
    micros = [(start + origin_rest_ns) // 1000 for start in starts]
    if origin_high_bits + (min(micros) >> 14) < 1:  # some times are too small to have high bits
        times = [max(0, time + (origin_high_bits << 14)) for time in micros]
        return [wire.number_fields(wire.scalar_prefixes(_START_KEY), times, omit_zero=True)]
    high_bits = [time >> 14 for time in micros]
    high_pieces = {bits: wire.varint(origin_high_bits + bits) for bits in set(high_bits)}
    low_pieces = [wire.LOW_14_BITS[time & 16383] for time in micros]
    return [[_START_KEY] * len(micros), low_pieces, [high_pieces[bits] for bits in high_bits]]


def _time_attrs(*columns: Iterable[int]) -> Iterator[bytes]:
    """Return the TIME_ATTRS of each node. They have a fixed width, so one call packs them with their keys."""
    layout = "<"
    arguments: list[Iterable[object]] = []
    for name, column in zip(TIME_ATTRS, columns, strict=True):
        key = wire.attr(name, "sfixed64", 0)[:-8]
        layout += f"{len(key)}sq"
        arguments += [repeat(key), column]
    return map(struct.Struct(layout).pack, *arguments)
