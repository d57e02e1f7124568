"""Chrome's trace format, which Perfetto reads."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Any

import orjson

from chakra_tools.files import PathLike, atomic_write

Event = dict[str, Any]
_BATCH = 10_000  # events


def write_chrome_trace(events: Iterable[Event], path: PathLike, header: dict[str, Any]) -> int:
    """Returns the number of events."""
    lines = map(orjson.dumps, events)
    count = 0
    with atomic_write(path) as stream:
        stream.write(orjson.dumps(header)[:-1] + b',"traceEvents":[')
        while batch := list(islice(lines, _BATCH)):
            stream.write((b",\n" if count else b"\n") + b",\n".join(batch))
            count += len(batch)
        stream.write(b"\n]}\n")
    return count
