"""The report as a page."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from chakra_tools.analysis.rank_work import against_the_others, rank_work
from chakra_tools.analysis.report import Report
from chakra_tools.files import PathLike
from chakra_tools.render.html import MOST_ROWS, write_html
from chakra_tools.render.page_timeline import timeline_of
from chakra_tools.render.report_plots import plots_of
from chakra_tools.render.report_text import NO_FINDINGS, headline, profiler_line, trust_lines
from chakra_tools.render.sections import extremes, parts_in, parts_of, sections
from chakra_tools.replay.periods import step_index_of
from chakra_tools.replay.run import Run

_USUALLY_DRAWN = 12
_MOST_BARS = 16
_MOST_RANK_ROWS = 64
_FEWEST_FOR_A_MAP = 3
_MOST_CELLS = 100_000
_STANDS_OUT = 1.15
_SLIGHT = 0.01  # of the step


def write_page(report: Report, run: Run, step: int | None, ranks: Collection[int] | None, path: PathLike) -> None:
    job = run.job
    tables = [section.cut(MOST_ROWS) for section in sections(report, _MOST_RANK_ROWS)]
    plots = plots_of(report, job)
    maps = _heat_maps(run, report.step_us * 1000)
    wanted = [finding.place for finding in report.findings] + [place for one in tables for place in one.places]
    wanted += [dot.place for plot in plots.values() for series in plot.series for dot in series.dots]
    drawn = _drawn_ranks(report, [one["odd"] for one in maps]) if ranks is None else sorted(ranks)
    timeline = timeline_of(report, run, step_index_of(job, step), drawn, [one for one in wanted if one is not None])
    write_html(
        "report.html",
        path,
        report=report,
        headline=headline(report),
        profiler_line=profiler_line(report),
        no_findings=NO_FINDINGS,
        sections=tables,
        plots=plots,
        parts=parts_in(report),
        bars=[(_label(time.rank, time.stage), parts_of(time)) for time in extremes(report.ranks, _MOST_BARS)],
        maps=maps,
        timeline=timeline,
        trust=trust_lines(report.trust),
    )


def _label(rank: int, stage: int | None) -> str:
    return f"rank {rank}" + ("" if stage is None else f", stage {stage}")


def _drawn_ranks(report: Report, odd: list[int | None]) -> list[int]:
    """The slowest, the odd ones, those of the findings, the worst stragglers, one of each stage, and a spread."""
    ranks = [time.rank for time in report.ranks]
    wanted = [max(report.ranks, key=lambda time: time.step_us).rank, *odd]
    wanted += [finding.place.rank for finding in report.findings if finding.place]
    wanted += [one.rank for one in report.stragglers[:2]]
    wanted += reversed({time.stage: time.rank for time in reversed(report.ranks)}.values())
    wanted += [*ranks[:: max(1, len(ranks) // 8)], *ranks]
    return sorted([rank for rank in dict.fromkeys(wanted) if rank is not None][:_USUALLY_DRAWN])


def _heat_maps(run: Run, step: float) -> list[dict[str, Any]]:
    job = run.job
    found = []
    if len(job.ranks) < _FEWEST_FOR_A_MAP:
        return []
    for part, times in zip(("device", "host"), rank_work(job, run.timing), strict=True):
        if times.max() <= _SLIGHT * step:
            continue
        ratios = against_the_others(job, times)
        index, place = np.unravel_index(ratios.argmax(), ratios.shape)
        count = max(1, _MOST_CELLS // len(job.ranks))
        shown = slice(first := max(0, min(int(place) - count // 2, len(job.steps) - count)), first + count)
        odd = job.ranks[index] if ratios.max() > _STANDS_OUT else None
        caption = f"No rank's {part} work is over {_STANDS_OUT - 1:.0%} above the others'."
        if odd is not None:
            caption = f"Rank {odd} stands out most: its {part} work in step {job.steps.numbers[place]} takes "
            caption += f"{ratios.max():.2f} times as long as the others'."
        if count < len(job.steps):
            caption += f" Shown: {count:,} of {len(job.steps):,} steps."
        cells = {"ranks": job.ranks, "steps": job.steps.numbers[shown], "part": part}
        cells["percent"] = np.rint(ratios[:, shown] * 100).astype(int).tolist()
        found.append({"odd": odd, "step": job.steps.numbers[place], "caption": caption, "cells": cells})
    return found
