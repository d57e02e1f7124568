"""Read the log that ASTRA-sim writes with "trace-enabled": 1."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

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


def _lines(path: PathLike) -> Iterator[str]:
    rest = b""
    for block in ByteStream(path, ReadOptions()).text():
        *lines, rest = (rest + block).replace(b"\r", b"\n").split(b"\n")
        yield from (line.decode() for line in lines)
    yield rest.decode(errors="replace")


def read_log(path: PathLike, notes: Notes) -> list[LoggedNode]:
    running: dict[tuple[int, int], LoggedNode] = {}
    done = []
    for line in _lines(path):
        if not (match := _LINE.search(line)):
            if "sys->id=" in line:
                notes.count("left out", "log_lines_unparsed", "lines of the log that do not parse")
            continue
        event, rank, tick, node_id, name, kind = match.groups()
        key = int(rank), int(node_id)
        if event == "issue":
            running[key] = LoggedNode(*key, name, kind and int(kind), int(tick))  # type: ignore[arg-type]
        elif (node := running.pop(key, None)) is not None:
            node.end = int(tick)
            done.append(node)
        else:
            notes.count(
                "left out", "log_ends_unstarted", "nodes that end in the log without a start (it may have been rotated)"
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
