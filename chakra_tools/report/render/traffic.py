"""A step's traffic as CSV, as a table of the network's levels, and as a page."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from statistics import fmean
from typing import NamedTuple

from chakra_tools.files import PathLike, atomic_write
from chakra_tools.predict.modelled_collectives import LEVEL_NAMES
from chakra_tools.report.render.html import MOST_ROWS, Axis, Dot, Plot, Series, is_page, write_html
from chakra_tools.report.render.section import TableSection, count_of, rate_of, share_of, size_of
from chakra_tools.report.traffic import JobLoads, Traffic
from chakra_tools.text import size

_MOST_CELLS = 128  # along each side of the heat map
_MOST_TICKS = 8
_FAINTEST = 0.12
_MOST_DECADES = 4
_LINES_AT_ONCE = 1 << 16


class Cell(NamedTuple):
    x: int
    y: int
    opacity: float
    title: str


def csv_text(traffic: Traffic) -> Iterator[str]:
    """Yield the CSV in pieces. All its cells are whole numbers."""
    rows = (f"{pair.source},{pair.destination},{pair.bytes}\n" for pair in traffic.pairs)
    lines = chain(["source,destination,bytes\n"], rows)
    while piece := "".join(islice(lines, _LINES_AT_ONCE)):
        yield piece


def summary(traffic: Traffic) -> str:
    total = sum(pair.bytes for pair in traffic.pairs)
    if not total:
        return "The ranks send nothing to each other in this step."
    return f"In a step, {traffic.ranks:,} ranks send {size(total)}, between {len(traffic.pairs):,} pairs."


def levels_section(traffic: Traffic) -> TableSection:
    rows: list[Sequence[str]] = [
        (
            job.name,
            LEVEL_NAMES[level.level].removeprefix("the "),
            size_of(level.bytes),
            rate_of(level.bandwidth_gbs),
            share_of(fmean(level.load)),
            share_of(max(level.load)),
        )
        for job in traffic.jobs
        for level in job.levels
    ]
    lead = "A load is of all the level's links together, in one direction. Single links may be fuller."
    header = "job", "level", "bytes", "GB/s", "mean load", "highest load"
    section = TableSection(key="levels", title="Each level", lead=lead, header=header, rows=rows, bar_column=5)
    return section if len(traffic.jobs) > 1 else section.without_column("job")


def load_plots(traffic: Traffic) -> list[Plot]:
    return [_load_plot(job, len(traffic.jobs) > 1) for job in traffic.jobs if job.levels]


def _load_plot(job: JobLoads, is_named: bool) -> Plot:
    series = []
    for level in job.levels:
        width_ms = job.span_us / 1000 / len(level.load)
        dots = [Dot((at + side) * width_ms, load, radius=0) for at, load in enumerate(level.load) for side in (0, 1)]
        series.append(Series(LEVEL_NAMES[level.level].removeprefix("the "), dots, "solid"))
    title = f"Load in step {job.step}" + (f" of {job.name}" if is_named else "")
    return Plot(title, Axis("ms"), Axis("share of the bandwidth", write=lambda share: f"{100 * share:.4g}%"), series)


def write_traffic(traffic: Traffic, path: PathLike) -> None:
    if is_page(path):
        _write_page(traffic, path)
        return
    with atomic_write(path) as stream:
        stream.writelines(piece.encode() for piece in csv_text(traffic))


def _write_page(traffic: Traffic, path: PathLike) -> None:
    width = math.ceil(traffic.ranks / _MOST_CELLS)  # ranks in a cell
    sums = Counter[tuple[int, int]]()
    for pair in traffic.pairs:
        sums[pair.destination // width, pair.source // width] += pair.bytes
    most = max(sums.values(), default=1)
    decades = min(_MOST_DECADES, max(1.0, math.log10(most / min(sums.values(), default=1))))

    def ranks_in(cell: int) -> str:
        return f"rank {cell}" if width == 1 else f"ranks {cell * width}-{min(traffic.ranks, (cell + 1) * width) - 1}"

    def opacity(total: int) -> float:
        return round(max(_FAINTEST, 1 - (1 - _FAINTEST) * math.log10(most / total) / decades), 3)

    cells = [
        Cell(x, y, opacity(total), f"{ranks_in(y)} to {ranks_in(x)}: {size(total)}") for (x, y), total in sums.items()
    ]
    side = math.ceil(traffic.ranks / width)
    busiest = sorted(traffic.pairs, key=lambda pair: -pair.bytes)[:MOST_ROWS]
    pairs = TableSection(
        key="pairs",
        title="The busiest pairs",
        lead="The CSV has all pairs.",
        header=("source", "destination", "bytes"),
        rows=[(count_of(pair.source), count_of(pair.destination), size_of(pair.bytes)) for pair in busiest],
        bar_column=2,
    )
    write_html(
        "traffic.html",
        path,
        traffic=traffic,
        summary=summary(traffic),
        cells=cells,
        side=side,
        width=width,
        ticks=range(0, side, 2 ** math.ceil(math.log2(max(1, side / _MOST_TICKS)))),
        scale=[
            (size(most / 10 ** (decades * step / 3)), opacity(round(most / 10 ** (decades * step / 3)) or 1))
            for step in (3, 2, 1, 0)
        ],
        plots=load_plots(traffic),
        sections=[section for section in (levels_section(traffic), pairs) if section.rows],
    )
