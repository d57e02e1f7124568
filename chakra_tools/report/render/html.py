"""Pages and their plots. Each page is one file that loads nothing, and Jinja2 escapes every text in it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike, write_text
from chakra_tools.report.render.section import FOLDED_ROWS, Figure, TableSection
from chakra_tools.report.typical_step import NodeRef
from chakra_tools.text import short

MOST_ROWS = 200

_MOST_TICKS = 7


# Pages


class Column(NamedTuple):
    name: str
    is_numeric: bool
    unit: str  # where all of its cells share one, it stands in the header
    largest: float


def columns_of(section: TableSection) -> list[Column]:
    columns = []
    for name, *cells in zip(section.header, *section.rows, strict=True):
        figures = [cell for cell in cells if isinstance(cell, Figure)]
        known = [figure for figure in figures if figure.value is not None]
        unit = "ms" if known and all(figure.endswith(" ms") for figure in known) else ""
        largest = max((abs(figure.value or 0) for figure in known), default=0)
        columns.append(Column(name=name, is_numeric=bool(figures), unit=unit, largest=largest or 1))
    return columns


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("chakra_tools.report.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"short": short, "columns": columns_of}
    environment.globals["folded_rows"] = FOLDED_ROWS
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def rendered(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def is_page(path: PathLike) -> bool:
    """Tell a page's name from a CSV's, and refuse any other."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".html", ".htm"):
        raise ChakraError(f"Cannot tell what to write to {path}.", "End its name in .csv or .html.")
    return suffix != ".csv"


def write_html(template: str, path: PathLike, **values: Any) -> None:
    write_text(path, rendered(template, **values))


# Plots. Their scales and ticks are computed here, and a template draws them as SVG.


class Dot(NamedTuple):
    x: float
    y: float
    title: str = ""
    place: NodeRef | None = None
    radius: float = 3.5  # 0 for a corner of a line
    is_hollow: bool = False
    y_range: tuple[float, float] | None = None


class Series(NamedTuple):
    label: str
    dots: list[Dot]
    line: str = ""  # "solid", "dashed", or empty for none


def plain(value: float) -> str:
    return f"{value:,.10g}" if value >= 1e-4 or not value else f"{value:.0e}"


@dataclass
class Axis:
    label: str
    is_log: bool = False
    write: Callable[[float], str] = plain
    ticks: list[float] = field(default_factory=list)  # the first and the last are its ends

    def fit(self, values: list[float]) -> None:
        if self.ticks:
            return
        if self.is_log:
            low = math.floor(math.log10(min(values)))
            high = max(low + 1, math.ceil(math.log10(max(values))))
            stride = math.ceil((high - low) / (_MOST_TICKS - 1))
            self.ticks = [10.0**power for power in range(low, high + stride, stride)]
        else:
            top = max(values) or 1
            decade = 10.0 ** math.floor(math.log10(top / _MOST_TICKS))
            step = next(decade * times for times in (1, 2, 5, 10, 20) if top / (decade * times) < _MOST_TICKS - 1)
            self.ticks = [step * count for count in range(math.ceil(top / step) + 1)]

    def share(self, value: float) -> float:
        low = math.log(self.ticks[0]) if self.is_log else self.ticks[0]
        high = math.log(self.ticks[-1]) if self.is_log else self.ticks[-1]
        at = math.log(value) if self.is_log else value
        return min(1.0, max(0.0, (at - low) / (high - low))) if high > low else 0.5


@dataclass
class Plot:
    title: str
    x: Axis
    y: Axis
    series: list[Series]
    remark: str = ""

    def __post_init__(self) -> None:
        dots = [dot for series in self.series for dot in series.dots]
        self.x.fit([dot.x for dot in dots])
        self.y.fit([y for dot in dots for y in (dot.y, *(dot.y_range or ()))])
