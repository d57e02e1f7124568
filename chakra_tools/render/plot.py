"""A plot of dots and lines: its scales and ticks. A template draws it as SVG."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from chakra_tools.analysis.typical_step import NodeRef

_MOST_TICKS = 7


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
