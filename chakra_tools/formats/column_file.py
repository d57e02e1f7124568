"""The column file: a cache of a job's graphs that loads many times faster than they do.

It holds blocks of bytes, then an index, then the index's place. A block that several ranks share is stored once.
"""

from __future__ import annotations

import contextlib
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from hashlib import blake2b
from pathlib import Path
from typing import BinaryIO

import msgspec

from chakra_tools.files import PathLike, partial_path
from chakra_tools.model.rank_columns import Columns

_LAYOUT = f"6 {sys.byteorder}"  # to be raised with any change to what a rank's columns hold
Block = tuple[int, int, int]  # its offset, length and checksum
_FOOTER = struct.Struct("<QQI")
_MOST_KEPT = 64 << 20  # bytes of blocks that are kept for the next rank


class _Entry(msgspec.Struct, array_like=True):
    state: str  # of the .et file that it was made from
    blocks: dict[str, Block]


class _Index(msgspec.Struct):
    layout: str
    ranks: dict[int, _Entry]


class _DamagedError(Exception):
    pass


def column_path(prefix: PathLike) -> Path:
    return Path(prefix).with_name(f".{Path(prefix).name}.columns")


class ColumnWriter:
    """Where the file cannot be written, as in a folder that is read-only, there is simply none."""

    def __init__(self, prefix: PathLike) -> None:
        self._path = column_path(prefix)
        self._partial = partial_path(self._path)
        self._stream: BinaryIO | None = None
        self._size, self._failed = 0, False
        self._written: dict[bytes, Block] = {}
        self._blocks: dict[int, dict[str, Block]] = {}

    def __enter__(self) -> ColumnWriter:
        return self

    def __exit__(self, *_: object) -> None:
        if self._stream is not None:
            with contextlib.suppress(OSError), contextlib.closing(self._stream):
                self._partial.unlink()

    def add(self, rank: int, columns: Columns) -> None:
        self._blocks[rank] = {key: self._block(data) for key, data in columns.items()}

    def finish(self, state_of: Callable[[int], str]) -> None:
        ranks = {rank: _Entry(state_of(rank), blocks) for rank, blocks in self._blocks.items()}
        self._write(_FOOTER.pack(*self._block(msgspec.msgpack.encode(_Index(_LAYOUT, ranks)))))
        if self._stream is not None and not self._failed:
            with contextlib.suppress(OSError):
                self._stream.close()
                self._partial.replace(self._path)

    def _block(self, data: bytes) -> Block:
        digest = blake2b(data, digest_size=16).digest()
        if digest not in self._written:
            self._written[digest] = self._size, len(data), zlib.crc32(data)
            self._write(data)
        return self._written[digest]

    def _write(self, data: bytes) -> None:
        try:
            self._stream = self._stream or self._partial.open("wb")
            self._size += self._stream.write(data)
        except OSError:
            self._failed = True


class ColumnReader:
    """Whatever is missing, stale or damaged is simply not there."""

    def __init__(self, stream: BinaryIO | None) -> None:
        self._stream = stream
        self._ranks: dict[int, _Entry] = {}
        self._kept: dict[Block, bytes] = {}
        self._kept_size = 0
        if stream is not None:
            with contextlib.suppress(OSError, _DamagedError, msgspec.DecodeError):
                self._size = stream.seek(-_FOOTER.size, 2)
                index = msgspec.msgpack.decode(self._read(_FOOTER.unpack(stream.read())), type=_Index)
                self._ranks = index.ranks if index.layout == _LAYOUT else {}

    def get(self, rank: int, state: str) -> Columns | None:
        entry = self._ranks.get(rank)
        if entry is None or entry.state != state:
            return None
        if self._kept_size > _MOST_KEPT:
            self._kept, self._kept_size = {}, 0
        try:
            return {key: self._kept.get(block) or self._read(block) for key, block in entry.blocks.items()}
        except (OSError, _DamagedError):
            return None

    def _read(self, block: Block) -> bytes:
        offset, length, checksum = block
        if self._stream is None or offset + length > self._size:
            raise _DamagedError
        self._stream.seek(offset)
        data = self._stream.read(length)
        if zlib.crc32(data) != checksum:
            raise _DamagedError
        self._kept[block], self._kept_size = data, self._kept_size + length
        return data


@contextlib.contextmanager
def open_columns(prefix: PathLike) -> Iterator[ColumnReader]:
    with contextlib.ExitStack() as stack:
        stream = None
        with contextlib.suppress(OSError):
            stream = stack.enter_context(column_path(prefix).open("rb"))
        yield ColumnReader(stream)
