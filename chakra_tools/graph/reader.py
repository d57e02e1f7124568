"""Read .et files: ours, or any other tool's."""

from __future__ import annotations

import sys
from operator import index
from typing import Any

import msgspec

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.graph.attributes import COMM_ATTRS, FORMAT_VERSION, HOST_HEADER_ATTRS, TIME_ATTRS, decode_attribute
from chakra_tools.graph.framing import PARSE_ERRORS, damaged, frames
from chakra_tools.graph.model import COMM_TYPES, Account, Comm, Edge, Graph, Info, Node, Stored
from chakra_tools.graph.schema import message, shallow_node
from chakra_tools.records import Group
from chakra_tools.traces.distributed import MAX_WORLD

_SHARED_ATTRS = {"is_cpu_op", "num_ops", "tensor_size"}
_OUR_ATTRS = {"role", "tid", "stream", "device", "edge_sources", "edge_kinds", "edge_inferred"}
_COMM_NAMES = {name.encode() for name, _ in COMM_ATTRS.values()}
_TIME_NAMES = {name.encode(): name for name in TIME_ATTRS}
_OUR_METADATA = {"format_version", "rank", "world_size", "origin_ns", "profiled_ns", "host_name", "groups", "account"}
_LATEST = 1 << 62


def read_graph(path: PathLike, details: bool = True) -> Graph:
    """Without `details`, tensors and unknown attributes are skipped, and the graph must not be written back."""
    stream = frames(path)
    nodes: list[Node] = []
    try:
        info = _info(path, next(stream))
        decoder = _NodeDecoder(info.origin, details)
        for frame in stream:
            nodes.append(decoder.decode(frame))
    except (*PARSE_ERRORS, ValueError, TypeError, KeyError, IndexError) as error:
        raise damaged(path, f"the message after {len(nodes):,} nodes does not parse") from error
    return Graph(info, nodes)


def _info(path: PathLike, frame: bytes) -> Info:
    metadata = message("GlobalMetadata").FromString(frame)
    encoded = [attr.SerializeToString() for attr in metadata.attr]
    attrs = dict(map(decode_attribute.__wrapped__, encoded))
    info = Info(version=_typed(metadata.version, str), other_attrs=encoded)
    if "format_version" not in attrs or "origin_ns" not in attrs:
        return info
    if attrs["format_version"] > FORMAT_VERSION:
        raise ChakraError(
            f"{path} has format version {attrs['format_version']}; this release reads up to {FORMAT_VERSION}.",
            "Upgrade chakra-tools.",
        )
    info.origin, info.profiled = _typed(attrs["origin_ns"], int), _typed(attrs.get("profiled_ns"), int | None)
    info.rank, info.world_size = _typed(attrs.get("rank"), int | None), _typed(attrs.get("world_size"), int | None)
    if not 0 <= (info.world_size or 0) <= MAX_WORLD or max(abs(info.profiled or 0), abs(info.origin)) >= _LATEST:
        raise damaged(path, "its world size or its times are out of range")
    info.host_name = _typed(attrs.get("host_name", ""), str)
    try:
        info.groups = msgspec.json.decode(attrs["groups"], type=list[Group])
        info.account = msgspec.json.decode(attrs["account"], type=Account)
    except msgspec.DecodeError as error:
        raise damaged(path, f"its metadata does not parse ({error})") from error
    info.host_header = {name: attrs[name] for name in HOST_HEADER_ATTRS if name in attrs}
    ours = _OUR_METADATA | HOST_HEADER_ATTRS.keys()
    info.other_attrs = [data for data, attr in zip(encoded, metadata.attr, strict=True) if attr.name not in ours]
    return info


def _typed(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(value)
    return value


class _NodeDecoder:
    def __init__(self, origin: int | None, details: bool) -> None:
        self.origin, self.details = origin, details
        self.parse = shallow_node().FromString
        self.wanted = {name.encode() for name in _SHARED_ATTRS | (set() if origin is None else _OUR_ATTRS)}
        self.wanted_of_comm = self.wanted | _COMM_NAMES
        self.times = {} if origin is None else _TIME_NAMES
        self.shared: dict[Any, Any] = {}

    def decode(self, frame: bytes) -> Node:
        raw = self.parse(frame)
        share, times = self.shared.setdefault, self.times
        wanted = self.wanted_of_comm if raw.type in COMM_TYPES or times else self.wanted
        attrs: dict[str, Any] = {}
        others = []
        for data in raw.attr:
            name = data[2 : 2 + data[1]] if data[:1] == b"\x0a" else decode_attribute(data)[0].encode()
            if name in times:
                attrs[times[name]] = int.from_bytes(data[-8:], "little", signed=True)
            elif name in wanted:
                key, attrs[key] = decode_attribute(data)
            elif self.details:
                others.append(share(data, data))
        name = _typed(raw.name, str)
        node = Node(raw.id, share(name, name), "", bool(attrs.get("is_cpu_op")), type=raw.type)
        node.parents, node.after = tuple(raw.ctrl_deps), tuple(raw.data_deps)
        if self.origin is None:
            node.start = raw.start_time_micros * 1000
            node.duration = node.inclusive = raw.duration_micros * 1000
        else:
            self.set_ours(node, attrs, self.origin)
        if self.details:
            node.payload = Stored(raw.inputs, raw.outputs, others)
        node.num_ops, node.tensor_size = _count(attrs.get("num_ops")), _count(attrs.get("tensor_size"))
        if node.type in COMM_TYPES or "comm_kind" in attrs:
            node.comm = _comm(attrs)
        return node

    def set_ours(self, node: Node, attrs: dict[str, Any], origin: int) -> None:
        node.role = sys.intern(attrs["role"])
        node.lane, node.device = index(attrs.get("tid" if node.on_host else "stream", 0)), index(attrs.get("device", 0))
        node.start, node.duration = attrs["start_ns"] - origin, attrs["duration_ns"]
        node.inclusive, node.exclusive = attrs["inclusive_ns"], attrs["exclusive_ns"]
        if not (0 <= node.duration < _LATEST and 0 <= node.inclusive < _LATEST and abs(node.start) < _LATEST):
            raise ValueError(node.duration)
        if "edge_sources" in attrs:
            sources = attrs["edge_sources"]
            kinds, inferred = _typed(attrs["edge_kinds"], tuple), _typed(attrs["edge_inferred"], tuple)
            edges = map(Edge, sources, map(sys.intern, kinds), map(bool, inferred))
            node.edges = tuple(edge for edge in edges if edge.source in node.after)  # data_deps has the last word
            typed = {edge.source for edge in node.edges}
            node.after = tuple(source for source in node.after if source not in typed)


def _count(value: Any) -> int | None:
    return value if isinstance(value, int) else None


def _comm(attrs: dict[str, Any]) -> Comm:
    comm = Comm()
    for field, (name, kind) in COMM_ATTRS.items():
        value = attrs.get(name)
        if kind.endswith("_list"):
            fits = isinstance(value, tuple) and all(isinstance(item, int) for item in value)
        else:
            fits = isinstance(value, str if kind == "string" else int)
        if fits:
            setattr(comm, field, value)
        elif name == "pg_name" and value is not None:
            comm.pg_name = f"{value} (not a string)"  # so that `check` reports it
    return comm


def stored_attributes(node: Node) -> dict[str, Any]:
    """The attributes that the model has no field for, such as seq_id and op_schema."""
    try:
        return dict(map(decode_attribute, node.payload.attrs)) if isinstance(node.payload, Stored) else {}
    except PARSE_ERRORS:
        return {}


def stored_lists(encoded_io: bytes) -> tuple[list[Any], list[Any], list[Any]]:
    """The values, shapes and types of a node's inputs or outputs; empty where they do not parse."""
    import ast

    def as_list(text: str) -> list[Any]:
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError, MemoryError, RecursionError, TypeError):
            return []
        return value if isinstance(value, list) else []

    try:
        io = message("IOInfo").FromString(encoded_io)
    except PARSE_ERRORS:
        return [], [], []
    return as_list(io.values), as_list(io.shapes), as_list(io.types)
