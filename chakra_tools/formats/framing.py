"""Split an .et file into its messages, as a stream."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.formats.byte_stream import ByteStream, ReadOptions, refuse_other_formats
from chakra_tools.formats.schema import message
from chakra_tools.formats.seal import SealCheck

MAX_MESSAGE = 256 << 20  # bytes
MOST_SIZE_BYTES = 6  # of the varint before a message
PARSE_ERRORS = (DecodeError, UnicodeError, RecursionError)


def damaged(path: PathLike, cause: str) -> ChakraError:
    return ChakraError(f"{path} is a damaged .et file: {cause}.", "Convert the traces again, or copy the file again.")


def frames(path: PathLike, accept_edits: bool = False) -> Iterator[bytes]:
    """Yield the bytes of each message. A wrong checksum raises an error after the last one."""
    stream = ByteStream(path, ReadOptions())
    blocks = stream.unpacked()
    buffer = next(blocks, b"")
    _refuse_other_files(path, buffer)
    seal = None
    offset = 0
    node_count = -1  # the metadata comes first
    while True:
        size, start = message_size(buffer, offset, path)
        while size is None or start + size > len(buffer):
            rest = buffer[offset:]
            missing = 1 if size is None else start + size - len(buffer)
            more = _read_at_least(blocks, missing)
            if len(more) < missing:
                if rest or stream.gzip_cut_short:
                    raise damaged(path, f"it is cut short after {max(0, node_count):,} whole nodes")
                if seal and not accept_edits:
                    seal.finish(node_count)
                return
            buffer = rest + more
            offset = 0
            size, start = message_size(buffer, offset, path)

        with_size = buffer[offset : start + size]
        if seal:
            seal.add(with_size)
        else:
            seal = SealCheck(path, with_size)
        offset = start + size
        node_count += 1
        if node_count and not size:
            raise damaged(path, f"node {node_count:,} is empty")
        yield buffer[start:offset]


def _refuse_other_files(path: PathLike, head: bytes) -> None:
    if re.match(rb'\s*(\[\s*)?\{\s*"\w+"', head):
        raise ChakraError(f"{path} is JSON, not an .et graph.", "Convert it first, with `chakra convert`.")
    starts_like_metadata = head[1:3] == b"\x0a\x05" or head[1:2] == b"\x12"  # with its version, or an attribute
    if not starts_like_metadata:
        refuse_other_formats(path, head)


def _read_at_least(blocks: Iterator[bytes], size: int) -> bytes:
    parts = []
    while size > 0 and (block := next(blocks, b"")):
        parts.append(block)
        size -= len(block)
    return b"".join(parts)


def message_size(buffer: bytes, offset: int, path: PathLike) -> tuple[int | None, int]:
    """Read the varint at `offset`. Return it and where its message starts, or None if the buffer ends first."""
    size = 0
    for index, byte in enumerate(buffer[offset : offset + MOST_SIZE_BYTES]):
        size |= (byte & 127) << 7 * index
        if size > MAX_MESSAGE or index == MOST_SIZE_BYTES - 1:
            raise damaged(path, f"a message claims more than the limit of {MAX_MESSAGE >> 20} MiB")
        if byte < 128:
            return size, offset + index + 1
    return None, offset


def messages(path: PathLike) -> Iterator[Any]:
    """Yield the metadata and then each node, as the protobuf library's messages."""
    for count, frame in enumerate(frames(path)):
        try:
            yield message("Node" if count else "GlobalMetadata").FromString(frame)
        except PARSE_ERRORS as error:
            raise damaged(path, f"message {count:,} does not parse") from error


def is_intact(path: PathLike) -> bool:
    """Tell whether a file has a seal and matches it, without parsing any node."""
    try:
        with open(path, "rb") as stream:
            size, size_length = message_size(stream.read(MOST_SIZE_BYTES), 0, path)
            stream.seek(0)
            check = SealCheck(path, stream.read(size_length + (size or 0)))
            while block := stream.read(1 << 20):
                check.add(block)
        check.finish(None)
    except (OSError, ChakraError):
        return False
    return check.recorded is not None
