"""Nodes as bytes, several times faster than building a message for each.

The protobuf library encodes whatever repeats, once. Nodes are joined from those pieces and their few own
numbers, a field at a time for many nodes. A test holds the result equal to the library's.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import repeat
from operator import add
from typing import Any

from msgspec.structs import astuple

from chakra_tools.formats.attributes import COMM_ATTRS, KERNEL_ATTRS, SIMULATED_ATTRS, TIME_ATTRS, encode_attribute
from chakra_tools.formats.schema import message
from chakra_tools.model.comm import CommOp, SimulatedComm
from chakra_tools.model.info import Kernel
from chakra_tools.model.node import Edge, Node, Stored
from chakra_tools.model.python_lists import python_list, python_lists
from chakra_tools.records import Operator, Signature

# The keys of Node's fields, and of the first field of any message.
_ID, _CTRL_DEPS, _DATA_DEPS, _START, _DURATION = b"\x08", b"\x22", b"\x2a", b"\x30", b"\x38"
_INPUTS, _OUTPUTS, _ATTR, _FIRST = b"\x42", b"\x4a", b"\x52", b"\x0a"
_BYTES = [bytes([n]) for n in range(256)]
_SHORT = _BYTES[:128] + [low + high for high in _BYTES[1:128] for low in _BYTES[128:]]  # varints under 2**14
_LOW = [low + high for high in _BYTES[128:] for low in _BYTES[128:]]  # the first two bytes of longer ones
_COMM_PLACES = [
    (CommOp.__struct_fields__.index(name), getattr(CommOp(), name), *attr) for name, attr in COMM_ATTRS.items()
]
_WIRE_PLACES = [
    (SimulatedComm.__struct_fields__.index(name), getattr(SimulatedComm(), name), *attr)
    for name, attr in SIMULATED_ATTRS.items()
]
_SELDOM_REPEATED = frozenset({"comm_sequence", "comm_batch", "comm_call", "comm_wait"})
_NO_COST = None, None, None
_remembered = lru_cache(maxsize=1 << 14)


def varint(value: int) -> bytes:
    if value < 16384:
        return _SHORT[value]
    return _LOW[value & 16383] + (_SHORT[value >> 14] if value < 1 << 28 else _long_varint(value >> 14))


_long_varint = _remembered(varint)


def _field(key: bytes, data: bytes) -> bytes:
    return key + varint(len(data)) + data


@_remembered
def _attr(name: str, kind: str, value: Any) -> bytes:
    return _field(_ATTR, encode_attribute(name, kind, value))


def _count_attr(name: str, kind: str, value: int) -> bytes:
    """For numbers that seldom repeat: the library's bytes for another number of that length, and then this one."""
    if not 0 <= value < 1 << 63:
        return _attr(name, kind, value)
    number = varint(value)
    return _attr(name, kind, 1 << 7 * (len(number) - 1))[: -len(number)] + number


@_remembered
def _small_numbers(keys: tuple[bytes, ...]) -> list[bytes]:
    return [*map(keys[1].__add__, _SHORT[:128]), *map(keys[2].__add__, _SHORT[128:]), b""]


def _numbers(keys: tuple[bytes, ...], values: Sequence[int]) -> list[bytes]:
    """Each value as a varint, after the key for a varint of its length; nothing for -1."""
    small, short, low, three = _small_numbers(keys), _SHORT, _LOW, keys[3]
    if max(values) < 16384:
        return list(map(small.__getitem__, values))
    if max(values) < 2097152:
        return [small[n] if n < 16384 else three + low[n & 16383] + short[n >> 14] for n in values]
    return [small[n] if n < 16384 else keys[len(number := varint(n))] + number for n in values]


def _dependencies(key: bytes, lists: Sequence[tuple[int, ...]]) -> list[bytes]:
    """Most lists hold one id, or none."""
    keys = tuple(key + size for size in _BYTES[:11])
    pieces = _numbers(keys, [ids[0] if ids else -1 for ids in lists])
    for place in [place for place, size in enumerate(map(len, lists)) if size > 1]:
        pieces[place] = _field(key, b"".join(map(varint, lists[place])))
    return pieces


@_remembered
def _name(name: str, node_type: int) -> bytes:
    return bytes(message("Node")(name=name, type=node_type).SerializeToString())


@_remembered
def _edge_attrs(edges: tuple[Edge, ...]) -> bytes:
    sources = b"".join([varint(edge.source) for edge in edges])
    return _edge_sources_key(len(sources)) + sources + _edge_kinds(*[(edge.kind, edge.inferred) for edge in edges])


@_remembered
def _edge_sources_key(size: int) -> bytes:
    return _attr("edge_sources", "uint64_list", (1,) * size)[:-size]


@_remembered
def _edge_kinds(*edges: tuple[str, bool]) -> bytes:
    kinds, inferred = zip(*edges, strict=True)
    return _attr("edge_kinds", "string_list", kinds) + _attr("edge_inferred", "bool_list", inferred)


@_remembered
def _place(on_host: bool, role: str | None = None, lane: int = 0, device: int = 0) -> bytes:
    piece = _attr("is_cpu_op", "bool", on_host)
    if role is not None:
        piece += _attr("role", "string", role) + _attr("tid" if on_host else "stream", "int64", lane)
    return piece + (_attr("device", "int64", device) if device else b"")


@_remembered
def _cost(num_ops: int | None, tensor_size: int | None, kernel: Kernel | None) -> bytes:
    piece = b"" if num_ops is None else _count_attr("num_ops", "int64", num_ops)
    piece += b"" if tensor_size is None else _count_attr("tensor_size", "uint64", tensor_size)
    return piece + (_kernel(kernel) if kernel else b"")


@_remembered
def _kernel(kernel: Kernel) -> bytes:
    return b"".join([_attr(*attr, value) for attr, value in zip(KERNEL_ATTRS.values(), kernel, strict=True) if value])


def _comm(comm: CommOp) -> bytes:
    return b"".join(
        [
            (_count_attr if name in _SELDOM_REPEATED else _attr)(name, kind, values[at])
            for values, places in ((astuple(comm.simulated), _WIRE_PLACES), (astuple(comm), _COMM_PLACES))
            for at, default, name, kind in places
            if values[at] != default
        ]
    )


@_remembered
def _shapes_and_types(shapes: bytes, types: bytes) -> bytes:
    return bytes(message("IOInfo")(shapes=python_list(shapes), types=python_list(types)).SerializeToString())


@_remembered
def _signature(s: Signature) -> tuple[bytes, bytes, bytes]:
    attrs = (
        _attr("scope", "int64", s.scope) + _attr("fw_tid", "int64", s.fw_tid) + _attr("op_schema", "string", s.schema)
    )
    for name, _, value in s.extra:
        if name.startswith("kernel_") and isinstance(value, str) and value:
            attrs += _attr(name, "string", value)
    return _shapes_and_types(s.input_shapes, s.input_types), _shapes_and_types(s.output_shapes, s.output_types), attrs


@_remembered
def _io_head(key: bytes, values: int, rest: int) -> bytes:
    head = _FIRST + varint(values)
    return key + varint(len(head) + values + rest) + head


def _rf_ids(values: Sequence[int]) -> list[bytes]:
    if min(values) < 0 or max(values) >= 1 << 63:
        return [_attr("rf_id", "int64", value) for value in values]
    keys = (b"", *(_attr("rf_id", "int64", 1 << 7 * size)[: -size - 1] for size in range(9)))
    return _numbers(keys, values)


@_remembered
def _numbering(fw_parent: int, seq_id: int) -> bytes:
    return _count_attr("fw_parent", "int64", fw_parent) + _count_attr("seq_id", "int64", seq_id)


def _operators(operators: list[Operator]) -> Iterator[bytes]:
    if not operators:
        return iter(())
    _, _, _, rf_ids, fw_parents, seq_ids, inputs, outputs, signatures = zip(*map(astuple, operators), strict=True)
    input_rests, output_rests, attrs = zip(*map(_signature, signatures), strict=True)
    read, written = python_lists(inputs), python_lists(outputs)
    columns = (
        map(_io_head, repeat(_INPUTS), map(len, read), map(len, input_rests)),
        read,
        input_rests,
        map(_io_head, repeat(_OUTPUTS), map(len, written), map(len, output_rests)),
        written,
        output_rests,
        _rf_ids(rf_ids),
        map(_numbering, fw_parents, seq_ids),
        attrs,
    )
    return map(b"".join, zip(*columns, strict=True))


def _stored(payload: Stored | bytes | None) -> bytes:
    if not isinstance(payload, Stored):
        return payload or b""
    parts = [_field(key, io) for key, io in ((_INPUTS, payload.inputs), (_OUTPUTS, payload.outputs)) if io]
    return b"".join(parts + [_field(_ATTR, attr) for attr in payload.attrs])


def encode_payloads(payloads: Iterable[Any]) -> list[bytes]:
    """Inputs, outputs and the attributes that the model has no field for."""
    payloads = list(payloads)
    encoded = _operators([one for one in payloads if type(one) is Operator])
    return [b"" if one is None else next(encoded) if type(one) is Operator else _stored(one) for one in payloads]


def _start_micros(starts: Sequence[int], origin: int) -> list[bytes]:
    """Times since the epoch share all but their last bytes, and small numbers are quicker to work with."""
    high, low = divmod(origin, 16384 * 1000)
    wholes = [(start + low) // 1000 for start in starts]
    if high + (min(wholes) >> 14) < 1:
        return [_START + varint(whole) if whole > 0 else b"" for whole in map(add, wholes, repeat(high << 14))]
    rests, first = {step: varint(high + step) for step in {whole >> 14 for whole in wholes}}, _LOW
    return [_START + first[whole & 16383] + rests[whole >> 14] for whole in wholes]


def _times(*columns: Iterable[int]) -> Iterator[bytes]:
    keys = [_attr(name, "sfixed64", 0)[:-8] for name in TIME_ATTRS]
    pack = struct.Struct("<" + "".join(f"{len(key)}sq" for key in keys)).pack
    return map(pack, *(part for key, column in zip(keys, columns, strict=True) for part in (repeat(key), column)))


def encode_nodes(nodes: list[Node], micros: list[int], origin: int | None) -> list[bytes]:
    """Each node with its length in front. Without `origin` the graph is another tool's, and gets none of ours."""
    f: dict[str, Any] = dict(zip(Node.__struct_fields__, zip(*map(astuple, nodes), strict=True), strict=True))
    sources = [
        tuple(dict.fromkeys((*after, *[edge.source for edge in edges]))) if edges else after
        for after, edges in zip(f["after"], f["edges"], strict=True)
    ]
    columns: list[Iterable[bytes]] = [
        _numbers((_ID,) * 11, [number or -1 for number in f["id"]]),
        map(_name, f["name"], f["type"]),
        _dependencies(_CTRL_DEPS, f["parents"]),
        _dependencies(_DATA_DEPS, sources),
        _start_micros(f["start"], origin or 0),
        _numbers((_DURATION,) * 11, [time or -1 for time in micros]),
        encode_payloads(f["payload"]),
    ]
    if origin is None:
        columns.append(map(_place, f["on_host"]))
    else:
        columns.append(map(_place, f["on_host"], f["role"], f["lane"], f["device"]))
        starts = map(add, f["start"], repeat(origin))
        columns += [
            _times(starts, f["duration"], f["inclusive"], f["exclusive"]),
            [_edge_attrs(edges) if edges else b"" for edges in f["edges"]],
        ]
    columns += [
        [
            b"" if cost == _NO_COST else _cost(*cost)
            for cost in zip(f["num_ops"], f["tensor_size"], f["kernel"], strict=True)
        ],
        [_comm(comm) if comm else b"" for comm in f["comm"]],
    ]
    bodies = list(map(b"".join, zip(*columns, strict=True)))
    return list(map(add, _numbers((b"",) * 11, list(map(len, bodies))), bodies))
