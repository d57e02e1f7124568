"""Write a rank's final file from the one its worker wrote, replacing only the metadata and communication."""

from __future__ import annotations

from typing import BinaryIO

import msgspec

from chakra_tools.graph.model import Info, Node
from chakra_tools.graph.writer import NodeEncoder, encode_metadata
from chakra_tools.job.worker import Entry, Summary

_BLOCK = 1 << 20


def splice(
    source: BinaryIO, target: BinaryIO, summary: Summary, info: Info, nodes: list[Node], inserted: dict[int, list[Node]]
) -> None:
    """`nodes` are the summary's entries as the ranks agreed on them. The summary then describes the new file."""
    encoder = NodeEncoder(info.origin)
    source.seek(summary.body)
    summary.body = position = target.write(encode_metadata(info))
    for entry, node in zip(summary.entries, nodes, strict=True):
        position += _copy(source, target, entry.offset - source.tell())
        data = source.read(entry.length)
        patched = node != entry.node()
        if patched or entry.patched:
            data = _replacement(data, entry, node, inserted.get(node.id, []), encoder, info)
        entry.offset, entry.length, entry.patched = position, len(data), patched
        position += target.write(data)
    _copy(source, target, 1 << 62)


def _replacement(
    data: bytes, entry: Entry, node: Node, inserted: list[Node], encoder: NodeEncoder, info: Info
) -> bytes:
    from chakra_tools.graph.framing import split_frames
    from chakra_tools.graph.reader import payload_of

    whole = msgspec.structs.replace(node, payload=payload_of(split_frames(data)[-1], info.origin))
    micros = [entry.micros, *[0] * len(inserted)]  # the first carries the time
    return b"".join(map(encoder.encode, [*inserted, whole], micros))


def _copy(source: BinaryIO, target: BinaryIO, size: int) -> int:
    copied = 0
    while copied < size and (block := source.read(min(_BLOCK, size - copied))):
        copied += target.write(block)
    return copied
