"""Write a file whole or not at all."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from chakra_tools.errors import ChakraError

PathLike = str | os.PathLike[str]
PARTIAL_SUFFIX = ".partial"
_BUFFER = 1 << 18


def refuse_overwrite(output: PathLike, inputs: Iterable[PathLike | None]) -> None:
    for source in inputs:
        with contextlib.suppress(OSError):
            if source is not None and os.path.samefile(output, source):
                raise ChakraError(f"The output {output} is also an input.", "Choose another output path.")


@contextlib.contextmanager
def whole_file(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a hidden file that takes the place of `path` only once the block has ended well."""
    with whole_files() as batch, batch.open(path) as stream:
        yield stream


def write_text(path: PathLike, text: str) -> None:
    with whole_file(path) as stream:
        stream.write(text.encode(errors="backslashreplace"))


def partial_path(target: Path) -> Path:
    return target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")


class Batch:
    """Files that appear together, so that a failure never leaves a mix of old and new ranks."""

    def __init__(self) -> None:
        self.moves: list[tuple[Path, Path]] = []

    @contextlib.contextmanager
    def open(self, path: PathLike) -> Iterator[BinaryIO]:
        target = Path(path)
        try:
            if target.exists() and not target.is_file():
                # A pipe or a device must not be replaced by a rename; a folder fails here.
                with target.open("wb") as stream:
                    yield stream
                return
            target = Path(os.path.realpath(target))
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = partial_path(target)
            self.moves.append((partial, target))
            with partial.open("wb", buffering=_BUFFER) as stream:
                yield stream
        except BrokenPipeError:
            raise
        except OSError as error:
            raise _cannot_write(path, error) from error


@contextlib.contextmanager
def whole_files() -> Iterator[Batch]:
    batch = Batch()
    try:
        yield batch
        for partial, target in batch.moves:
            try:
                partial.replace(target)
            except OSError as error:
                raise _cannot_write(target, error) from error
    finally:
        for partial, _ in batch.moves:
            with contextlib.suppress(OSError):
                partial.unlink()


def _cannot_write(path: PathLike, error: OSError) -> ChakraError:
    return ChakraError(
        f"Cannot write {path}: {error.strerror or error}.",
        "Any earlier file there is unchanged. Free some space or choose another output path.",
    )
