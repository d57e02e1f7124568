"""A sweep as a page with plots."""

from __future__ import annotations

import math
from collections import defaultdict

from chakra_tools.analysis.sweep import MOST_POINTS, Point, Sweep
from chakra_tools.files import PathLike
from chakra_tools.render.html import write_html
from chakra_tools.render.plot import Axis, Dot, Plot, Series
from chakra_tools.render.section import time_of
from chakra_tools.render.sweep import AXIS_NAMES, described, fixed_settings, section_of, setting
from chakra_tools.text import short

_MOST_SERIES = 8
_MOST_PANELS = 18
_TOO_CLOSE_TO_SEE = 0.012  # of a plot's height
_MOST_TICKS = 9


def write_sweep_page(sweep: Sweep, path: PathLike) -> None:
    plots, left_out = sweep_plots(sweep)
    section = section_of(sweep).cut(MOST_POINTS)
    write_html(
        "sweep.html", path, sweep=sweep, section=section, plots=plots, left_out=left_out, fixed=fixed_settings(sweep)
    )


def _label(point: Point, axes: list[str]) -> str:
    return short(", ".join(described(point, axis) for axis in axes), 120)


def sweep_plots(sweep: Sweep) -> tuple[list[Plot], int]:
    """Return the plots, and how many points they all leave out. Each swept setting is the x axis of some of them."""
    values = {axis: list(dict.fromkeys(getattr(point, axis) for point in sweep.points)) for axis in sweep.axes}
    varied = [axis for axis in values if len(values[axis]) > 1]
    varied.sort(key=lambda axis: (axis != "ranks", axis == "gpu", -len(values[axis])))
    if not varied:
        return [], 0

    plots = []
    drawn: set[int] = set()
    for across in varied:
        panels = _panels(sweep, [axis for axis in varied if axis != across])
        for title, lines in list(panels.items())[: max(1, _MOST_PANELS // len(varied))]:
            shown = dict(list(lines.items())[:_MOST_SERIES])
            drawn.update(id(point) for line in shown.values() for point in line)
            plots.append(_plot("Step time", title, shown, across, values[across]))
            if across == "ranks":
                plots.append(_plot("Scaling efficiency", title, shown, across, values[across]))
    return plots, len(sweep.points) - len(drawn)


def _panels(sweep: Sweep, others: list[str]) -> dict[str, dict[str, list[Point]]]:
    """The first of the other settings gives a line for each of its values, and the rest a plot for each of theirs."""
    others = sorted(others, key=lambda axis: axis != "gpu")
    panels: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for point in sweep.points:
        panels[_label(point, others[1:])][_label(point, others[:1])].append(point)
    return panels


def _coinciding(series: list[Series]) -> str:
    """Say which lines hide each other."""
    top = max(dot.y for line in series for dot in line.dots)
    groups: list[list[Series]] = []
    for line in series:
        for group in groups:
            pairs = zip(line.dots, group[0].dots, strict=False)
            if all(abs(dot.y - other.y) <= _TOO_CLOSE_TO_SEE * top for dot, other in pairs):
                group.append(line)
                break
        else:
            groups.append([line])
    hidden = [" and ".join(line.label for line in group) for group in groups if len(group) > 1]
    return " ".join(f"The lines of {labels} coincide." for labels in hidden)


def _plot(figure: str, title: str, lines: dict[str, list[Point]], across: str, values: list[object]) -> Plot:
    """Settings stand evenly apart, in order."""
    order = values if across == "gpu" else sorted(values, key=lambda value: float(str(value or 0)))
    labels = {order.index(getattr(point, across)): setting(point, across) for line in lines.values() for point in line}
    most_ticks = 5 if across == "gpu" else _MOST_TICKS
    stride = math.ceil(len(order) / most_ticks)
    ticks = [-0.5, *range(0, len(order), stride), len(order) - 0.5]
    x = Axis(AXIS_NAMES[across], write=lambda at: short(labels.get(at, ""), 20), ticks=ticks)  # type: ignore[call-overload]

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
    heading = f"{figure} by {AXIS_NAMES[across]}"
    return Plot(f"{heading}, at {title}" if title else heading, x, y, series, remark=_coinciding(series))
