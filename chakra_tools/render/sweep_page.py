"""A sweep as a page with plots."""

from __future__ import annotations

import math
from collections import defaultdict

from chakra_tools.analysis.sweep import MOST_POINTS, Point, Sweep
from chakra_tools.files import PathLike
from chakra_tools.render.html import write_html
from chakra_tools.render.plot import Axis, Dot, Plot, Series
from chakra_tools.render.section import time_of
from chakra_tools.render.sweep import AXIS_NAMES, section_of, setting
from chakra_tools.text import short

_MOST_SERIES = 8
_MOST_PLOTS = 12
_MOST_TICKS = 9


def write_sweep_page(sweep: Sweep, path: PathLike) -> None:
    plots, left_out = _plots(sweep)
    section = section_of(sweep).cut(MOST_POINTS)
    write_html("sweep.html", path, sweep=sweep, section=section, plots=plots, left_out=left_out)


def _label(point: Point, axes: list[str]) -> str:
    settings = []
    for axis in axes:
        value = setting(point, axis)
        settings.append(value if axis == "gpu" else f"{value} {AXIS_NAMES[axis]}")
    return short(", ".join(settings))


def _plots(sweep: Sweep) -> tuple[list[Plot], int]:
    """Return the plots, and how many points they leave out.

    The x axis is the ranks, or else the setting with the most values. The next setting gives a line for each of its
    values, and the rest give a plot for each of theirs.
    """
    values = {axis: list(dict.fromkeys(getattr(point, axis) for point in sweep.points)) for axis in sweep.axes}
    varied = sorted((axis for axis in values if len(values[axis]) > 1), key=lambda axis: -len(values[axis]))
    if not varied:
        return [], 0
    across = "ranks" if "ranks" in varied else next((axis for axis in varied if axis != "gpu"), "gpu")
    others = sorted((axis for axis in varied if axis != across), key=lambda axis: axis != "gpu")
    panels: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for point in sweep.points:
        panels[_label(point, others[1:])][_label(point, others[:1])].append(point)
    plots = []
    drawn = 0
    for title, lines in list(panels.items())[:_MOST_PLOTS]:
        shown = dict(list(lines.items())[:_MOST_SERIES])
        drawn += sum(map(len, shown.values()))
        plots.append(_plot("Step time", title, shown, across, values[across]))
        if across == "ranks":
            plots.append(_plot("Scaling efficiency", title, shown, across, values[across]))
    return plots, len(sweep.points) - drawn


def _plot(figure: str, title: str, lines: dict[str, list[Point]], across: str, values: list[object]) -> Plot:
    """Settings stand evenly apart, in order."""
    order = values if across == "gpu" else sorted(values, key=lambda value: float(str(value or 0)))
    labels = {order.index(getattr(point, across)): setting(point, across) for line in lines.values() for point in line}
    most_ticks = 5 if across == "gpu" else _MOST_TICKS
    stride = math.ceil(len(order) / most_ticks)
    ticks = [-0.5, *range(0, len(order), stride), len(order) - 0.5]
    x = Axis(AXIS_NAMES[across], write=lambda at: short(labels.get(at, ""), 15), ticks=ticks)  # type: ignore[call-overload]

    def dot(point: Point) -> Dot:
        position = order.index(getattr(point, across))
        text = f"{_label(point, [across])}: {time_of(point.step_us)}, limited by {point.limited_by}"
        is_too_large = point.fits is False
        if is_too_large:
            text += ", does not fit"
        if figure != "Step time":
            return Dot(position, point.scaling_efficiency, text, is_hollow=is_too_large)
        low_us, high_us = point.step_range_us
        y_range = low_us / 1000, high_us / 1000
        return Dot(position, point.step_us / 1000, text, is_hollow=is_too_large, y_range=y_range)

    style = "" if across == "gpu" else "solid"
    series = [Series(label, sorted(map(dot, line)), style) for label, line in lines.items()]
    y = Axis("ms") if figure == "Step time" else Axis("efficiency", write="{:.0%}".format)
    return Plot(f"{figure}, at {title}" if title else figure, x, y, series)
