"""Write times, sizes and tables as plain text, and parse numbers with units."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

_NUMBER = re.compile(r"(at least )?[-+]?[\d,.]+ ?(%|[kMGT]?B(/s)?|ms)?|-|unknown|")
_QUANTITY = re.compile(r"\+?(?P<number>(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*(?P<unit>\D*)")
_LARGEST_NUMBER = 1e20

_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0, "µs": 1.0, "ns": 1e-3}
_GB_PER_SECOND = {"": 1.0} | {
    prefix + unit: in_giga * in_bytes
    for prefix, in_giga in {"M": 1e-3, "G": 1, "T": 1e3}.items()
    for unit, in_bytes in {"B/s": 1, "Bps": 1, "b/s": 1 / 8, "bps": 1 / 8, "bit/s": 1 / 8}.items()
}
_BYTES = {"": 1, "b": 1} | {
    prefix + unit: base**power
    for power, prefix in enumerate("kmgt", 1)
    for unit, base in {"": 1000, "b": 1000, "i": 1024, "ib": 1024}.items()
}
_BUCKET_BYTES = {"": 1024**2} | {
    prefix + unit: 1024**power for power, prefix in enumerate("kmg", 1) for unit in ("", "b", "i", "ib")
}


def ms(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e6:,.3f} ms"


def rough_ms(nanoseconds: float) -> str:
    """Return a time with about three digits, for use in a sentence."""
    time = nanoseconds / 1e6
    return f"{time:,.0f} ms" if time >= 100 else f"{time:.3g} ms"


def percent(share: float | None, signed: bool = True) -> str:
    if share is None:
        return "-"
    rounded = round(share, 4) + 0.0  # adding zero turns -0.0 into 0.0
    return f"{rounded:+.2%}" if signed else f"{rounded:.2%}"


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
    """Return ranks as text such as 0-3,7."""
    return runs_of(sorted(ranks))


def runs_of(ranks: Iterable[int]) -> str:
    """Return numbers in their order, as text such as 8-11,0."""
    runs: list[list[int]] = []
    for rank in ranks:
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
        """Return the table as plain text, with columns of numbers aligned right."""
        rows = [self.header, *self.cells()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligners = [str.rjust if is_numeric else str.ljust for is_numeric in self.numeric_columns()]
        lines = []
        for row in rows:
            cells = [align(cell, width) for cell, width, align in zip(row, widths, aligners, strict=True)]
            lines.append("  ".join(cells).rstrip())
        return "\n".join(lines)


def plain_text(value: object) -> str:
    return "" if value is None else str(value).encode(errors="replace").decode()


def fit_verb(fits: bool | None) -> str:
    return {True: "fits", False: "does not fit", None: "may not fit"}[fits]


def peak_text(dtype: str | None, tflops: float | None) -> str:
    return f"the {dtype} peak of {tflops:,g} TFLOP/s"


def quantity_in(text: str, units: Mapping[str, float]) -> float | None:
    """Return the number in the text times its unit's factor, or None if it is no number with one of these units.

    A bare number has the unit "".
    """
    match = _QUANTITY.fullmatch(text.strip())
    if not match or match["unit"] not in units:
        return None
    number = float(match["number"])
    return number * units[match["unit"]] if number < _LARGEST_NUMBER else None


def bandwidth_in(text: str) -> float:
    """Return GB/s, from text such as 50, 50GB/s or 400Gb/s."""
    if not (bandwidth := quantity_in(text, _GB_PER_SECOND)):
        raise ValueError(f"{text!r} is not a bandwidth such as 50, 50GB/s or 400Gb/s.")
    return bandwidth


def ratio_in(text: str) -> float:
    """Return a ratio, from text such as 4, 4:1 or 3:2."""
    above, _, below = text.partition(":")
    numerator, denominator = quantity_in(above, {"": 1}), quantity_in(below or "1", {"": 1})
    if not numerator or not denominator:
        raise ValueError(f"{text!r} is not a ratio such as 4 or 4:1.")
    if below and numerator < denominator:  # people write 1:4 for either
        raise ValueError(f"{text!r} can be read both ways. For fewer uplinks than cards, write {below}:{above}.")
    return numerator / denominator


def bytes_in(text: str) -> int:
    """Return bytes, from text such as 80GB or 512MiB."""
    if not (count := quantity_in(text.lower(), _BYTES)):
        raise ValueError(f"{text!r} is not a size such as 80GB or 512MiB.")
    return int(count)


def bucket_bytes_in(text: str) -> int:
    """Return bytes, from text such as 100MB or 100. As in DDP's bucket_cap_mb, a megabyte is 1,024 x 1,024 bytes."""
    if not (count := round(quantity_in(text.lower(), _BUCKET_BYTES) or 0)):
        raise ValueError(f"{text!r} is not a size such as 100MB.")
    return count


def microseconds_in(text: str, usual_unit: str = "") -> float:
    """Return microseconds, from text such as 5us or 1.5s. With no `usual_unit`, it needs a unit and cannot be zero."""
    units = _MICROSECONDS | {"": _MICROSECONDS[usual_unit]} if usual_unit else _MICROSECONDS
    time = quantity_in(text, units)
    if time is None or not (time or usual_unit):
        raise ValueError(f"{text!r} is not a time with its unit, such as 117ms or 1.5s.")
    return time
