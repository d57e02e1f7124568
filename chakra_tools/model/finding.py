"""A finding is what `check` and `repair` report about a graph."""

from __future__ import annotations

from dataclasses import dataclass

from chakra_tools.text import short


@dataclass(frozen=True)
class Finding:
    """A fault, a warning or a change. `code` is stable; `text` is for people."""

    code: str
    text: str
    rank: int | None = None
    node: int | None = None

    def __str__(self) -> str:
        location = []
        if self.rank is not None:
            location.append(f"rank {self.rank}")
        if self.node is not None:
            location.append(f"node {self.node}")
        return f"{', '.join(location)}: {self.text}" if location else self.text


def about(rank: int, node_id: int, name: str, code: str, text: str) -> Finding:
    return Finding(code, f"{short(name, 40)!r} {text}", rank, node_id)
