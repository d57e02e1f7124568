"""A sweep as a table, as CSV, and as a page with plots."""

from __future__ import annotations

import csv
import io
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from chakra_tools.files import PathLike, write_text
from chakra_tools.hardware.cluster import TOPOLOGY_KEYS, described_setting
from chakra_tools.predict.modelled_collectives import LEVEL_NAMES
from chakra_tools.report.render.html import Axis, Dot, Plot, Series, is_page, write_html
from chakra_tools.report.render.section import NONE, Figure, TableSection, time_of
from chakra_tools.report.sweep import MOST_POINTS, Point, Sweep
from chakra_tools.text import Table, short

AXIS_NAMES = {
    "gpu": "GPU",
    "ranks": "ranks",
    "gpus_per_node": "GPUs a node",
    "intra_node_bandwidth": "GB/s within",
    "inter_node_bandwidth": "GB/s between",
    "inter_node_latency": "µs between",
    "gpus_per_leaf": "GPUs a leaf",
    "oversubscription": "oversubscription",
    "rails": "rails",
    "gpus_per_pod": "GPUs a pod",
    "pod_oversubscription": "pod oversubscription",
    "routing": "routing",
    "placement": "placement",
    "link_speed": "link speeds",
}
_UNORDERED = "gpu", "rails", "routing", "placement", "link_speed"

_MOST_SERIES = 8
_MOST_PANELS = 18
_TOO_CLOSE_TO_SEE = 0.012  # of a plot's height
_MOST_TICKS = 9


def setting(point: Point, axis: str) -> str:
    value = getattr(point, axis)
    if value is None:
        return NONE
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, str) else Figure(f"{value:,.10g}", value)


def fixed_settings(sweep: Sweep) -> str:
    """Say what is the same at every point."""
    first = sweep.points[0]
    fixed = [
        described(first, axis)
        for axis in AXIS_NAMES
        if getattr(first, axis) is not None and len({getattr(point, axis) for point in sweep.points}) == 1
    ]
    return f"At every point: {', '.join(fixed)}." if fixed else ""


def described(point: Point, axis: str) -> str:
    value = setting(point, axis)
    if axis in TOPOLOGY_KEYS and getattr(point, axis) is not None:
        return described_setting(axis, getattr(point, axis))
    return value if axis == "gpu" else f"{value} {AXIS_NAMES[axis]}"


def _network_limit(point: Point) -> str:
    if point.network_limit is None:
        return "-"
    return f"{LEVEL_NAMES[point.network_limit].removeprefix('the ')} ({point.network_limit_share:.0%})"


def section_of(sweep: Sweep) -> TableSection:
    axes = [axis for axis in AXIS_NAMES if axis in ("gpu", "ranks", *sweep.axes)]
    has_memory = any(point.peak_bytes is not None for point in sweep.points)
    rows: list[Sequence[str]] = [
        (
            *(setting(point, axis) for axis in axes),
            *map(time_of, (point.step_us, *point.step_range_us)),
            Figure(f"{point.scaling_efficiency:.0%}", point.scaling_efficiency),
            f"{point.limited_by} ({point.limit_share:.0%})",
            _network_limit(point),
            {True: "yes", False: "NO", None: "unknown"}[point.fits],
        )
        for point in sweep.points
    ]
    header = (
        *map(AXIS_NAMES.__getitem__, axes),
        "step",
        "low",
        "high",
        "efficiency",
        "limited by",
        "the network's limit",
        "fits",
    )
    lead = "Efficiency is the step with as many ranks as were traced, on the same machine, over this step."
    section = TableSection(key="points", title="Each point", lead=lead, header=header, rows=rows, bar_column=len(axes))
    if not any(point.network_limit for point in sweep.points):
        section = section.without_column("the network's limit")
    return section if has_memory else section.without_column("fits")


def as_table(sweep: Sweep) -> Table:
    section = section_of(sweep)
    return Table(section.header, section.rows)


def _as_text(value: object) -> object:
    """Escape a CSV cell that a spreadsheet would take for a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def write_csv(sweep: Sweep, path: PathLike) -> None:
    rows = [point.row() for point in sweep.points]
    text = io.StringIO()
    csv.writer(text).writerows([rows[0], *(map(_as_text, row.values()) for row in rows)])
    write_text(path, text.getvalue())


def writer_for(path: PathLike) -> Callable[[Sweep, PathLike], None]:
    return write_sweep_page if is_page(path) else write_csv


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
    varied.sort(key=lambda axis: (axis != "ranks", axis in _UNORDERED, -len(values[axis])))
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
            if across == "ranks" or (across.endswith("bandwidth") and "ranks" in sweep.axes):
                plots.append(_plot("Scaling efficiency", title, shown, across, values[across]))
    return plots, len(sweep.points) - len(drawn)


def _panels(sweep: Sweep, others: list[str]) -> dict[str, dict[str, list[Point]]]:
    """Group the points by plot and by line.

    The first of the other settings gives a line for each of its values, and the rest a plot for each of theirs.
    """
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
    """Plot a figure against one swept setting, whose values are evenly spaced."""
    order = values if across in _UNORDERED else sorted(values, key=lambda value: float(str(value or 0)))
    labels = {order.index(getattr(point, across)): setting(point, across) for line in lines.values() for point in line}
    most_ticks = 5 if across in _UNORDERED else _MOST_TICKS
    stride = math.ceil(len(order) / most_ticks)
    ticks = [-0.5, *range(0, len(order), stride), len(order) - 0.5]
    x = Axis(AXIS_NAMES[across], write=lambda at: short(labels.get(at, ""), 20), ticks=ticks)  # type: ignore[call-overload]

    def dot(point: Point) -> Dot:
        position = order.index(getattr(point, across))
        text = f"{_label(point, [across])}: {time_of(point.step_us)}, limited by {point.limited_by}"
        if point.network_limit:
            text += f"; the network's limit is {LEVEL_NAMES[point.network_limit]}"
        is_too_large = point.fits is False
        if is_too_large:
            text += ", does not fit"
        if figure != "Step time":
            return Dot(position, point.scaling_efficiency, text, is_hollow=is_too_large)
        low_us, high_us = point.step_range_us
        y_range = low_us / 1000, high_us / 1000
        return Dot(position, point.step_us / 1000, text, is_hollow=is_too_large, y_range=y_range)

    style = "" if across in _UNORDERED else "solid"
    series = [Series(label, sorted(map(dot, line)), style) for label, line in lines.items()]
    y = Axis("ms") if figure == "Step time" else Axis("efficiency", write="{:.0%}".format)
    heading = f"{figure} by {AXIS_NAMES[across]}"
    return Plot(f"{heading}, at {title}" if title else heading, x, y, series, remark=_coinciding(series))
