"""Read the log that ASTRA-sim writes with "trace-enabled": 1."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.formats.byte_stream import ByteStream, ReadOptions
from chakra_tools.notes import Notes

# Names contain commas, so the type is taken from the end of the line.
_LINE = re.compile(
    r"\b(issue|callback), ?sys->id=(\d{1,9}), ?tick=(\d{1,20}), ?node->id=(\d{1,20}),"
    r" ?node->name=(.*?)(?:, ?node->type=(\d))?\s*$"
)


@dataclass
class LoggedNode:
    rank: int
    id: int
    name: str
    type: int | None
    start: int  # ticks
    end: int = 0


def parts_of_log(path: PathLike) -> list[Path]:
    """At 10 MB, log.log becomes log.1.log, which becomes log.2.log, and so on. Return them all, the oldest first."""
    newest = Path(path, "log.log") if os.path.isdir(path) else Path(path)
    stem, dot, suffixes = newest.name.partition(".")
    suffixes = re.sub(r"^\d+\.", "", suffixes)
    parts = [newest.with_name(f"{stem}{dot}{suffixes}")] if stem else []
    while parts and (older := newest.with_name(f"{stem}.{len(parts)}{dot}{suffixes}")).exists():
        parts.append(older)
    return parts[::-1] if newest in parts and parts[0].exists() else [newest]


def _lines(path: PathLike) -> Iterator[str]:
    parts = parts_of_log(path)
    for part in parts:
        if len(parts) == 1 or part.stat().st_size:
            yield from _lines_of_part(part)


def _lines_of_part(path: PathLike) -> Iterator[str]:
    rest = b""
    for block in ByteStream(path, ReadOptions()).text():
        *lines, rest = (rest + block).replace(b"\r", b"\n").split(b"\n")
        yield from (line.decode() for line in lines)
    yield rest.decode(errors="replace")


def read_log(path: PathLike, notes: Notes) -> list[LoggedNode]:
    running: dict[tuple[int, int], LoggedNode] = {}
    issued: set[tuple[int, int]] = set()
    done: list[LoggedNode] = []
    for line in _lines(path):
        if not (match := _LINE.search(line)):
            if "sys->id=" in line:
                notes.count("left out", "log_lines_unparsed", "lines of the log that do not parse")
            continue
        event, rank, tick, node_id, name, kind = match.groups()
        key = int(rank), int(node_id)
        if event == "issue" and key in issued:  # ASTRA-sim appends to the log of an earlier run
            notes.count("left out", "earlier_runs", "earlier runs in the same log")
            issued.clear()
            running.clear()
            done.clear()
        if event == "issue":
            issued.add(key)
            running[key] = LoggedNode(*key, name, kind and int(kind), int(tick))  # type: ignore[arg-type]
        elif (node := running.pop(key, None)) is not None:
            node.end = int(tick)
            done.append(node)
        else:
            notes.count(
                "left out",
                "log_ends_unstarted",
                "nodes that end in the log without a start (ASTRA-sim keeps its last 11 parts)",
            )
    notes.count(
        "left out",
        "log_starts_unended",
        "nodes that start in the log and never end (a deadlock, or a log cut short)",
        len(running),
    )
    if not done:
        raise ChakraError(
            f"{path} has no issue and callback lines of ASTRA-sim.",
            'Set "trace-enabled": 1 in its system file, and give the log/log.log that it writes.',
        )
    return done
