"""Write .et files."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from chakra_tools.files import PathLike, atomic_write
from chakra_tools.formats.attributes import FORMAT_VERSION, HOST_HEADER_ATTRS, PREDICTION_ATTR, encode_attribute
from chakra_tools.formats.groups_text import encode_groups
from chakra_tools.formats.node_bytes import encode_nodes, varint
from chakra_tools.formats.schema import message
from chakra_tools.formats.seal import Sealer, blank_seal
from chakra_tools.hardware.machine import Machine
from chakra_tools.model.info import Info
from chakra_tools.model.node import Graph, Node
from chakra_tools.model.node_order import earliest_ends
from chakra_tools.text import plain_text

_CHUNK = 512  # nodes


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
            ("groups", "string", encode_groups(info.groups)),
            ("account", "string", msgspec.json.encode(info.account).decode()),
            ("profiling", "string", msgspec.json.encode(info.profiling).decode()),
            ("device_properties", "string", msgspec.json.encode(info.devices).decode() if info.devices else None),
            ("machine", "string", msgspec.json.encode(info.machine).decode() if info.machine != Machine() else None),
            ("sites", "string", msgspec.json.encode(info.sites).decode() if info.sites else None),
            ("memory", "string", msgspec.json.encode(info.memory).decode() if info.memory else None),
        ]
        attrs += [encode_attribute.__wrapped__(*attr) for attr in ours if attr[2] is not None] + blank_seal()
    elif info.account.changes:
        attrs.append(encode_attribute(PREDICTION_ATTR, "string_list", tuple(map(plain_text, info.account.changes))))
    metadata = message("GlobalMetadata")(version=info.version)
    for attr in attrs:
        metadata.attr.add().MergeFromString(attr)
    data: bytes = metadata.SerializeToString()
    return varint(len(data)) + data


def encoded_chunks(
    graph: Graph, ends: dict[int, int] | None = None
) -> Iterator[tuple[list[Node], list[int], list[bytes]]]:
    """Some nodes at a time, with their whole microseconds and their bytes."""
    origin = graph.info.origin
    end = {} if origin is None else ends or earliest_ends(graph.nodes)
    for first in range(0, len(graph.nodes), _CHUNK):
        nodes = graph.nodes[first : first + _CHUNK]
        if origin is None:
            micros = [(node.duration + 500) // 1000 for node in nodes]
        else:  # rounding each start and end, not the length, carries remainders forward
            micros = [(at := end[node.id] + 500) // 1000 - (at - node.duration) // 1000 for node in nodes]
        yield nodes, micros, encode_nodes(nodes, micros, origin)


def write_graph(graph: Graph, path: PathLike, ends: dict[int, int] | None = None) -> None:
    with atomic_write(path) as stream:
        sealer = Sealer(stream, encode_metadata(graph.info), len(graph.nodes))
        for _, _, frames in encoded_chunks(graph, ends):
            sealer.write(b"".join(frames))
        sealer.finish()
