"""Small helpers for plain text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_NUMBER = re.compile(r"(at least )?[-+]?[\d,.]+ ?(%|[kMGT]?B(/s)?|ms)?|-|unknown|")


def ms(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e6:,.3f} ms"


def rough_ms(nanoseconds: float) -> str:
    """For sentences: three digits or so."""
    time = nanoseconds / 1e6
    return f"{time:,.0f} ms" if time >= 100 else f"{time:.3g} ms"


def percent(share: float | None, signed: bool = True) -> str:
    return "-" if share is None else f"{round(share, 4) + 0.0:{'+' if signed else ''}.2%}"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def short(name: str, width: int = 60) -> str:
    name = name.replace("\n", "\\n")
    return name if len(name) <= width else name[: width - 3] + "..."


def rank_list(ranks: Iterable[int]) -> str:
    """Such as 0-3,7."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def cells(self) -> list[list[str]]:
        return [[short(str(cell), 200) for cell in row] for row in self.rows]

    def numeric_columns(self) -> list[bool]:
        return [all(map(is_number, column[1:])) for column in zip(self.header, *self.cells(), strict=True)]

    def __str__(self) -> str:
        """Columns of numbers are aligned right."""
        rows = [self.header, *self.cells()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligners = [str.rjust if is_numeric else str.ljust for is_numeric in self.numeric_columns()]
        return "\n".join(
            "  ".join(align(cell, width) for cell, width, align in zip(row, widths, aligners, strict=True)).rstrip()
            for row in rows
        )


def bandwidth_in(text: str) -> float:
    """GB/s, from such as 50, 50GB/s or 400Gb/s."""
    found = re.fullmatch(
        r"\s*\+?((?:\d{1,9}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d)?)\s*(?:([MGT])(B/s|Bps|b/s|bps|bit/s))?\s*", text
    )
    if not found or not float(found.group(1)):
        raise ValueError(f"{text!r} is not a bandwidth such as 50, 50GB/s or 400Gb/s.")
    number, prefix, unit = found.groups("")
    return float(number) * {"M": 1e-3, "T": 1e3}.get(prefix, 1) / (8 if unit.startswith("b") else 1)


def plain_text(value: object) -> str:
    return "" if value is None else str(value).encode(errors="replace").decode()
