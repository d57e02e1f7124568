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

MAX_MESSAGE = 256 << 20
PARSE_ERRORS = (DecodeError, UnicodeError, RecursionError)


def damaged(path: PathLike, cause: str) -> ChakraError:
    return ChakraError(f"{path} is a damaged .et file: {cause}.", "Convert the traces again, or copy the file again.")


def frames(path: PathLike, accept_edits: bool = False) -> Iterator[bytes]:
    """A broken seal is an error once all messages have been yielded."""
    source, seal = ByteStream(path, ReadOptions()), None
    blocks = source.unpacked()
    buffer, at, count = next(blocks, b""), 0, 0
    if re.match(rb'\s*(\[\s*)?\{\s*"\w+"', buffer):
        raise ChakraError(f"{path} is JSON, not an .et graph.", "Convert it first, with `chakra convert`.")
    if buffer[1:3] != b"\x0a\x05" and buffer[1:2] != b"\x12":
        refuse_other_formats(path, buffer)
    while True:
        size, start = _length(buffer, at, path)
        while size is None or start + size > len(buffer):
            parts, missing = [buffer[at:]], 1 if size is None else start + size - len(buffer)
            while missing > 0 and (block := next(blocks, b"")):
                parts.append(block)
                missing -= len(block)
            if missing > 0:
                if parts[0] or source.gzip_cut_short:
                    raise damaged(path, f"it is cut short after {max(0, count - 1):,} whole nodes")
                if seal and not accept_edits:
                    seal.finish(count - 1)
                return
            buffer, at = b"".join(parts), 0
            size, start = _length(buffer, at, path)
        if seal:
            seal.add(buffer[at : start + size])
        seal = seal or SealCheck(path, buffer[at : start + size])
        at, count = start + size, count + 1
        if count > 1 and not size:
            raise damaged(path, f"node {count - 1:,} is empty")
        yield buffer[start:at]


def _length(buffer: bytes, at: int, path: PathLike) -> tuple[int | None, int]:
    size = 0
    for place, byte in enumerate(buffer[at : at + 6]):
        size |= (byte & 127) << 7 * place
        if size > MAX_MESSAGE or place == 5:
            raise damaged(path, f"a message claims more than the limit of {MAX_MESSAGE >> 20} MiB")
        if byte < 128:
            return size, at + place + 1
    return None, at


def messages(path: PathLike) -> Iterator[Any]:
    """The metadata, then each node, as the protobuf library's messages."""
    for count, frame in enumerate(frames(path)):
        try:
            yield message("Node" if count else "GlobalMetadata").FromString(frame)
        except PARSE_ERRORS as error:
            raise damaged(path, f"message {count:,} does not parse") from error
