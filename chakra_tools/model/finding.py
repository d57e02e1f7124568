"""What check and repair tell of a graph."""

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
        place = [
            f"{what} {number}" for what, number in (("rank", self.rank), ("node", self.node)) if number is not None
        ]
        return f"{', '.join(place)}: {self.text}" if place else self.text


def about(rank: int, node_id: int, name: str, code: str, text: str) -> Finding:
    return Finding(code, f"{short(name, 40)!r} {text}", rank, node_id)
