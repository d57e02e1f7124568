"""Write .et files.

The protobuf library encodes whatever repeats, once. Each node is then joined from those pieces and its few
own numbers, several times faster than building a message. A test holds the bytes equal to the library's.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, BinaryIO

import msgspec

from chakra_tools.files import PathLike, whole_file
from chakra_tools.graph.attributes import COMM_ATTRS, FORMAT_VERSION, HOST_HEADER_ATTRS, TIME_ATTRS, encode_attribute
from chakra_tools.graph.model import Comm, Edge, Graph, Info, Node, Stored
from chakra_tools.graph.schema import message
from chakra_tools.graph.timing import earliest_ends
from chakra_tools.records import EMPTY_LIST, Operator, Signature, parse_json

_SHORT = [bytes([n]) for n in range(128)] + [bytes([n & 127 | 128, n >> 7]) for n in range(128, 1 << 14)]
_LOW = [bytes([n & 127 | 128, n >> 7 | 128]) for n in range(1 << 14)]
_ATTR = b"\x52"  # the key of Node.attr
_NO_COMM = Comm()


def varint(value: int) -> bytes:
    if value < 16384:
        return _SHORT[value]
    if value < 268435456:
        return _LOW[value & 16383] + _SHORT[value >> 14]
    return _LOW[value & 16383] + _high_varint(value >> 14)


_high_varint = lru_cache(maxsize=1024)(varint)


def _field(key: bytes, data: bytes) -> bytes:
    return key + varint(len(data)) + data


@lru_cache(maxsize=1 << 14, typed=True)
def _attr(name: str, kind: str, value: Any) -> bytes:
    return _field(_ATTR, encode_attribute(name, kind, value))


def _python_list(text: bytes) -> bytes:
    return EMPTY_LIST if text == EMPTY_LIST else repr(parse_json(text)).encode()


class NodeEncoder:
    def __init__(self, origin: int | None) -> None:
        self._origin = origin
        self._names: dict[tuple[str, int], bytes] = {}
        self._places: dict[tuple[str, bool, int, int], bytes] = {}
        self._signatures: dict[Signature, tuple[bytes, bytes, bytes]] = {}
        self._edge_kinds: dict[tuple[tuple[str, bool], ...], bytes] = {}
        self._shapes: dict[tuple[bytes, bytes], bytes] = {}
        self._time_keys = [_attr(name, "sfixed64", 0)[:-8] for name in TIME_ATTRS]
        self._pack_times = struct.Struct("<" + "".join(f"{len(key)}sq" for key in self._time_keys)).pack
        self._rf_id = [_attr("rf_id", "int64", 1 << 7 * size)[: -size - 1] for size in range(9)]

    def encode(self, node: Node, micros: int) -> bytes:
        """The node with its length in front."""
        head = self._names.get((node.name, node.type)) or self._name(node)
        parts = [b"\x08" + varint(node.id) + head if node.id else head]
        if node.parents:
            ids = varint(node.parents[0]) if len(node.parents) == 1 else b"".join(map(varint, node.parents))
            parts.append(b"\x22" + varint(len(ids)) + ids)
        edge_attrs = b""
        if node.edges:
            sources = dict.fromkeys((*node.after, *[edge.source for edge in node.edges]))
            parts.append(_field(b"\x2a", b"".join(map(varint, sources))))
            edge_attrs = self._edges(node.edges)
        elif node.after:
            ids = varint(node.after[0]) if len(node.after) == 1 else b"".join(map(varint, node.after))
            parts.append(b"\x2a" + varint(len(ids)) + ids)
        start = node.start + (self._origin or 0)
        if start >= 1000:
            parts.append(b"\x30" + varint(start // 1000))
        if micros:
            parts.append(b"\x38" + varint(micros))
        payload = node.payload
        if type(payload) is Operator:
            parts.append(self._operator(payload))
        elif type(payload) is Stored:
            parts += [_field(key, io) for key, io in ((b"\x42", payload.inputs), (b"\x4a", payload.outputs)) if io]
            parts += [_field(_ATTR, attr) for attr in payload.attrs]
        parts.append(self._places.get((node.role, node.on_host, node.lane, node.device)) or self._place(node))
        if self._origin is not None:
            a, b, c, d = self._time_keys
            parts.append(self._pack_times(a, start, b, node.duration, c, node.inclusive, d, node.exclusive))
            parts.append(edge_attrs)
        if not node.on_host or node.comm is not None:
            parts += _device_attrs(node)
        body = b"".join(parts)
        return varint(len(body)) + body

    def _name(self, node: Node) -> bytes:
        piece: bytes = message("Node")(name=node.name, type=node.type).SerializeToString()
        self._names[node.name, node.type] = piece
        return piece

    def _place(self, node: Node) -> bytes:
        piece = _attr("is_cpu_op", "bool", node.on_host)
        if self._origin is not None:
            piece += _attr("role", "string", node.role) + _attr("tid" if node.on_host else "stream", "int64", node.lane)
            piece += _attr("device", "int64", node.device) if node.device else b""
        self._places[node.role, node.on_host, node.lane, node.device] = piece
        return piece

    def _edges(self, edges: tuple[Edge, ...]) -> bytes:
        key = tuple([(edge.kind, edge.inferred) for edge in edges])
        kinds = self._edge_kinds.get(key)
        if kinds is None:
            names, inferred = zip(*key, strict=True)
            kinds = _attr("edge_kinds", "string_list", names) + _attr("edge_inferred", "bool_list", inferred)
            self._edge_kinds[key] = kinds
        sources = _field(b"\x0a", b"".join([varint(edge.source) for edge in edges]))
        return _field(_ATTR, b"\x0a\x0cedge_sources" + _field(b"\x72", sources)) + kinds

    def _operator(self, op: Operator) -> bytes:
        input_rest, output_rest, attrs = self._signatures.get(op.signature) or self._signature(op.signature)
        inputs, outputs = _python_list(op.inputs), _python_list(op.outputs)
        inputs = b"\x0a" + varint(len(inputs)) + inputs + input_rest
        outputs = b"\x0a" + varint(len(outputs)) + outputs + output_rest
        if 0 <= op.rf_id < 1 << 62:
            number = varint(op.rf_id)
            rf_id = self._rf_id[len(number) - 1] + number
        else:
            rf_id = _attr("rf_id", "int64", op.rf_id)
        return b"".join(
            (
                b"\x42", varint(len(inputs)), inputs, b"\x4a", varint(len(outputs)), outputs, rf_id,
                _attr("fw_parent", "int64", op.fw_parent), _attr("seq_id", "int64", op.seq_id), attrs,
            )
        )  # fmt: skip

    def _signature(self, s: Signature) -> tuple[bytes, bytes, bytes]:
        attrs = _attr("scope", "int64", s.scope) + _attr("fw_tid", "int64", s.fw_tid)
        attrs += _attr("op_schema", "string", s.schema)
        for name, _, value in s.extra:
            if name.startswith("kernel_") and isinstance(value, str) and value:
                attrs += _attr(name, "string", value)
        pieces = self._io(s.input_shapes, s.input_types), self._io(s.output_shapes, s.output_types), attrs
        self._signatures[s] = pieces
        return pieces

    def _io(self, shapes: bytes, types: bytes) -> bytes:
        if (shapes, types) not in self._shapes:
            io = message("IOInfo")(shapes=_python_list(shapes), types=_python_list(types))
            self._shapes[shapes, types] = io.SerializeToString()
        return self._shapes[shapes, types]


def _device_attrs(node: Node) -> Iterator[bytes]:
    if node.num_ops is not None:
        yield _attr("num_ops", "int64", node.num_ops)
    if node.tensor_size is not None:
        yield _attr("tensor_size", "uint64", node.tensor_size)
    if node.comm is not None:
        for field, (name, kind) in COMM_ATTRS.items():
            value = getattr(node.comm, field)
            if value != getattr(_NO_COMM, field):
                yield _attr(name, kind, value)


def encode_metadata(info: Info) -> bytes:
    attrs = list(info.other_attrs)
    if info.origin is not None:
        for name, kind in HOST_HEADER_ATTRS.items():
            value = info.host_header.get(name)
            fitting = str(value or "") if kind == "string" else value if isinstance(value, int) else 0
            attrs.append(encode_attribute(name, kind, fitting))
        ours = [
            ("format_version", "int64", FORMAT_VERSION),
            ("rank", "int64", info.rank),
            ("world_size", "int64", info.world_size),
            ("origin_ns", "int64", info.origin),
            ("profiled_ns", "int64", info.profiled),
            ("host_name", "string", info.host_name or None),
            ("groups", "string", msgspec.json.encode(info.groups).decode()),
            ("account", "string", msgspec.json.encode(info.account).decode()),
        ]
        attrs += [encode_attribute.__wrapped__(*attr) for attr in ours if attr[2] is not None]
    metadata = message("GlobalMetadata")(version=info.version)
    for attr in attrs:
        metadata.attr.add().MergeFromString(attr)
    return _field(b"", metadata.SerializeToString())


def whole_microseconds(graph: Graph, ends: dict[int, int] | None = None) -> Iterator[int]:
    """Round each node's start and end, not its length, so that remainders carry forward."""
    if graph.info.origin is None:
        return ((node.duration + 500) // 1000 for node in graph.nodes)
    end = earliest_ends(graph.nodes) if ends is None else ends
    return ((end[n.id] + 500) // 1000 - (end[n.id] - n.duration + 500) // 1000 for n in graph.nodes)


def dump_graph(graph: Graph, stream: BinaryIO) -> None:
    stream.write(encode_metadata(graph.info))
    stream.writelines(map(NodeEncoder(graph.info.origin).encode, graph.nodes, whole_microseconds(graph)))


def write_graph(graph: Graph, path: PathLike) -> None:
    with whole_file(path) as stream:
        dump_graph(graph, stream)
