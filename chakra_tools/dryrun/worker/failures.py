"""Tell why a script failed: the whole chain of causes, each with its line, and what to do."""

from __future__ import annotations

import errno
import os
import traceback
from collections.abc import Iterator
from typing import NamedTuple

from chakra_tools.dryrun.guard import trackers
from chakra_tools.dryrun.messages import ScriptFailure
from chakra_tools.dryrun.worker.source_lines import is_installed, is_users
from chakra_tools.dryrun.worker.values import UnknownInteger, unknown_shape
from chakra_tools.errors import ChakraError

_ALLOW_WRITES = "--allow-writes DIR lets real writes through."
_OVERLAY_REFUSALS = (errno.EROFS, errno.EOVERFLOW, errno.EBUSY)
_ADVICE_BY_ERROR = {
    errno.EROFS: f"A dry run refuses the writes that it cannot redirect. {_ALLOW_WRITES}",
    errno.EBUSY: f"A dry run cannot delete or rename a folder that lies beside a mount point. {_ALLOW_WRITES}",
    errno.EOVERFLOW: (
        "Without root, a dry run cannot redirect this change to a file of another user or group. "
        f"`newgrp GROUP` makes a group of yours the current one. {_ALLOW_WRITES}"
    ),
    errno.EXDEV: f"A dry run cannot redirect native code's renaming of a real folder. {_ALLOW_WRITES}",
    errno.ESRCH: "In a dry run, the script sees no processes but its own.",
}
_LIMIT_OF_OURS = "If it runs on a real GPU, this is a limit of ours."
_UNSURE = "If this does not happen on a real GPU, CHAKRA_TRACEBACK=1 shows where the dry run differs."


class _Cause(NamedTuple):
    error: BaseException
    relation: str  # to the error before it in the chain


def failure_of(error: BaseException, script_path: str, rank: int) -> ScriptFailure:
    """Describe the error that ended the script. If the dry run itself refused something, that comes first."""
    chain = list(_chain(error, "That ended in", set()))
    errors = [cause.error for cause in chain]
    first = next((link for link in errors if isinstance(link, ChakraError)), error)
    summary = _summary(first)
    if isinstance(first, ChakraError):
        advice = first.advice
    elif any(UnknownInteger.__name__ in str(link) for link in errors):
        refusal = unknown_shape("an integer that was read from a tensor")
        summary = refusal.cause
        advice = refusal.advice
    else:
        advice = _advice(errors)

    if isinstance(first, SystemExit):
        lines = [f"{script_path} exited on rank {rank}: {first.code}."]
    else:
        lines = [f"{script_path} failed on rank {rank}: {summary.rstrip('.')}."]
    lines += _source_lines(first)
    for cause in chain:
        if cause.error is not first:
            lines += [f"{cause.relation}: {_summary(cause.error)}", *_source_lines(cause.error)]
    return ScriptFailure("\n".join(lines), advice, _refused_paths(errors))


def _chain(error: BaseException, relation: str, seen: set[int]) -> Iterator[_Cause]:
    """Yield the error and all that led to it, the latest first.

    What `raise ... from None` hides is yielded too, since libraries so hide the refusals of the dry run.
    """
    if id(error) in seen:
        return
    seen.add(id(error))
    yield _Cause(error, relation)
    members = getattr(error, "exceptions", None)  # of an ExceptionGroup
    for member in members if isinstance(members, tuple) else ():
        if isinstance(member, BaseException):
            yield from _chain(member, "Among its errors", seen)
    if error.__cause__ is not None:
        yield from _chain(error.__cause__, "Caused by", seen)
    if error.__context__ is not None:
        yield from _chain(error.__context__, "While handling", seen)


def _summary(error: BaseException) -> str:
    if isinstance(error, ChakraError):
        return error.cause
    parts = [f"{type(error).__name__}: {error}".strip().removesuffix(":"), *getattr(error, "__notes__", ())]
    return "\n".join(map(str, parts))


def _source_lines(error: BaseException) -> list[str]:
    """Return the innermost line of the user's own files, and that of a library if the error arose further in."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    shown = [frame for frame in frames if not is_installed(frame.filename)][-1:] + frames[-1:]
    return list(dict.fromkeys(f"  {frame.filename}, line {frame.lineno}: {frame.line}" for frame in shown))


def _advice(errors: list[BaseException]) -> str:
    text = "\n".join(map(_summary, errors))
    if "offline" in text.lower() or "huggingface.co" in text:
        return (
            "A dry run keeps the Hugging Face Hub offline, so that nothing is uploaded. "
            f"To download public models, give --allow-network, and --allow-writes {trackers.hub_cache()} to keep them."
        )
    for number, advice in _ADVICE_BY_ERROR.items():
        if os.strerror(number) in text:
            return advice
    others = [error for error in errors if not _is_the_scripts(error)]
    if any(isinstance(error, NotImplementedError) for error in others):
        return _LIMIT_OF_OURS
    return _UNSURE if others else ""


def _is_the_scripts(error: BaseException) -> bool:
    """Tell whether an error would arise on a real GPU too, as far as can be seen."""
    if isinstance(error, ImportError | SyntaxError | OSError | SystemExit):
        return True
    return all(is_users(frame.filename) for frame in traceback.extract_tb(error.__traceback__)[-1:])


def _refused_paths(errors: list[BaseException]) -> tuple[str, ...]:
    """Return the paths at which an overlay met a mount point, or an owner that the user namespace does not know."""
    refusals = [error for error in errors if isinstance(error, OSError) and error.errno in _OVERLAY_REFUSALS]
    paths = [path for error in refusals for path in (error.filename, error.filename2)]
    return tuple(os.path.realpath(os.fsdecode(path)) for path in paths if isinstance(path, str | bytes | os.PathLike))
