"""A sweep as a page with plots."""

from __future__ import annotations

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
    named = (setting(point, axis) + f" {AXIS_NAMES[axis]}" * (axis != "gpu") for axis in axes)
    return short(", ".join(named))


def _plots(sweep: Sweep) -> tuple[list[Plot], int]:
    """The ranks, or else the setting with the most values, go across. The next makes lines, and the rest make plots."""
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
        for figure in ("Step time", "Scaling efficiency")[: 1 + (across == "ranks")]:
            plots.append(_plot(figure, title, shown, across, values[across]))
    return plots, len(sweep.points) - drawn


def _plot(figure: str, title: str, lines: dict[str, list[Point]], across: str, values: list[object]) -> Plot:
    """Settings stand evenly apart, in order."""
    order = values if across == "gpu" else sorted(values, key=lambda value: float(str(value or 0)))
    labels = {order.index(getattr(point, across)): setting(point, across) for line in lines.values() for point in line}
    ticks = [
        -0.5,
        *list(range(len(order)))[:: -(-len(order) // (5 if across == "gpu" else _MOST_TICKS))],
        len(order) - 0.5,
    ]
    x = Axis(AXIS_NAMES[across], write=lambda at: short(labels.get(at, ""), 15), ticks=ticks)  # type: ignore[call-overload]

    def dot(point: Point) -> Dot:
        at, low, high = order.index(getattr(point, across)), *(us / 1000 for us in point.step_range_us)
        text = f"{_label(point, [across])}: {time_of(point.step_us)}, limited by {point.limited_by}"
        text += ", does not fit" * (point.fits is False)
        y, y_range = (point.step_us / 1000, (low, high)) if figure == "Step time" else (point.scaling_efficiency, None)
        return Dot(at, y, text, is_hollow=point.fits is False, y_range=y_range)

    series = [Series(label, sorted(map(dot, line)), "solid" * (across != "gpu")) for label, line in lines.items()]
    y = Axis("ms") if figure == "Step time" else Axis("efficiency", write="{:.0%}".format)
    return Plot(f"{figure}, at {title}" if title else figure, x, y, series)
