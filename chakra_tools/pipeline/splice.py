"""Write a rank's final file from the one its worker wrote, replacing only the metadata and communication."""

from __future__ import annotations

from itertools import islice
from typing import BinaryIO

import msgspec

from chakra_tools.formats.node_bytes import encode_nodes
from chakra_tools.formats.seal import Sealer
from chakra_tools.formats.writer import encode_metadata
from chakra_tools.model.info import Info
from chakra_tools.model.node import Node
from chakra_tools.pipeline.worker import Summary

_BLOCK = 1 << 20
_CHUNK = 512  # nodes


def splice(
    source: BinaryIO, stream: BinaryIO, summary: Summary, info: Info, nodes: list[Node], inserted: dict[int, list[Node]]
) -> None:
    """`nodes` are the summary's entries as the ranks agreed on them. The summary then describes the new file."""
    source.seek(summary.body)
    metadata = encode_metadata(info)
    target = Sealer(stream, metadata, summary.nodes + sum(map(len, inserted.values())))
    summary.body = position = len(metadata)
    for first in range(0, len(nodes), _CHUNK):
        chunk = list(zip(summary.entries[first : first + _CHUNK], nodes[first : first + _CHUNK], strict=True))
        resume, payloads = source.tell(), []
        for entry, _ in chunk:
            source.seek(entry.offset + entry.payload[0])
            payloads.append(source.read(entry.payload[1]))
        source.seek(resume)
        new, micros = [], []
        for (entry, node), payload in zip(chunk, payloads, strict=True):
            new += [*inserted.get(node.id, ()), msgspec.structs.replace(node, payload=payload)]
            micros += [entry.micros, *[0] * len(inserted.get(node.id, ()))]  # the first carries the time
        frames = iter(encode_nodes(new, micros, info.origin))
        for (entry, node), payload in zip(chunk, payloads, strict=True):
            position += _copy(source, target, entry.offset - source.tell())
            source.seek(entry.offset + entry.length)
            data = b"".join(islice(frames, 1 + len(inserted.get(node.id, ()))))
            entry.offset, entry.length, entry.payload = position, len(data), (data.rindex(payload), len(payload))
            position += target.write(data)
    _copy(source, target, 1 << 62)
    target.finish()


def _copy(source: BinaryIO, target: Sealer, size: int) -> int:
    copied = 0
    while copied < size and (block := source.read(min(_BLOCK, size - copied))):
        copied += target.write(block)
    return copied
