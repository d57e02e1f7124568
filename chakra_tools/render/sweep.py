"""A sweep as a table, as CSV, and as a page."""

from __future__ import annotations

import csv
import io
from collections.abc import Callable, Sequence
from pathlib import Path

from chakra_tools.analysis.sweep import Point, Sweep
from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike, write_text
from chakra_tools.render.section import NONE, Figure, Section, time_of
from chakra_tools.text import Table

AXIS_NAMES = {
    "gpu": "GPU",
    "ranks": "ranks",
    "gpus_per_node": "GPUs a node",
    "intra_node_bandwidth": "GB/s within",
    "inter_node_bandwidth": "GB/s between",
    "inter_node_latency": "µs between",
}


def setting(point: Point, axis: str) -> str:
    value = getattr(point, axis)
    if value is None:
        return NONE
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
    return value if axis == "gpu" else f"{value} {AXIS_NAMES[axis]}"


def section_of(sweep: Sweep) -> Section:
    axes = [axis for axis in AXIS_NAMES if axis in ("gpu", "ranks", *sweep.axes)]
    has_memory = any(point.peak_bytes is not None for point in sweep.points)
    rows: list[Sequence[str]] = [
        (
            *(setting(point, axis) for axis in axes),
            *map(time_of, (point.step_us, *point.step_range_us)),
            Figure(f"{point.scaling_efficiency:.0%}", point.scaling_efficiency),
            f"{point.limited_by} ({point.limit_share:.0%})",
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
        "fits",
    )
    lead = "Efficiency is the step with as many ranks as were traced, on the same machine, over this step."
    section = Section(key="points", title="Each point", lead=lead, header=header, rows=rows, bar_column=len(axes))
    return section if has_memory else section.without_column("fits")


def as_table(sweep: Sweep) -> Table:
    section = section_of(sweep)
    return Table(section.header, section.rows)


def _as_text(value: object) -> object:
    """A spreadsheet would run a GPU's name that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def write_csv(sweep: Sweep, path: PathLike) -> None:
    rows = [point.row() for point in sweep.points]
    text = io.StringIO()
    csv.writer(text).writerows([rows[0], *(map(_as_text, row.values()) for row in rows)])
    write_text(path, text.getvalue())


def writer_for(path: PathLike) -> Callable[[Sweep, PathLike], None]:
    suffix = Path(path).suffix.lower()
    if suffix in (".html", ".htm"):
        from chakra_tools.render.sweep_page import write_sweep_page

        return write_sweep_page
    if suffix != ".csv":
        raise ChakraError(f"Cannot tell what to write to {path}.", "End its name in .csv or .html.")
    return write_csv
