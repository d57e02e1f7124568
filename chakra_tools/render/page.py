"""The report as a page."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from chakra_tools.analysis.rank_work import against_the_others, rank_work
from chakra_tools.analysis.report import Report
from chakra_tools.analysis.typical_step import NodeRef
from chakra_tools.files import PathLike
from chakra_tools.render.html import MOST_ROWS, write_html
from chakra_tools.render.page_timeline import leading_rank, timeline_of
from chakra_tools.render.report_plots import plots_of
from chakra_tools.render.report_text import headline, measured_line, no_findings, profiler_line, trust_lines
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
    links: list[NodeRef | int | None] = [finding.place for finding in report.findings]
    links += [place for table in tables for place in table.places]
    links += [dot.place for plot in plots.values() for series in plot.series for dot in series.dots]
    link_targets = [target for target in links if target is not None]
    outliers = [heat_map["odd"] for heat_map in maps]
    drawn = _drawn_ranks(report, outliers) if ranks is None else sorted(ranks)
    timeline = timeline_of(report, run, step_index_of(job, step), drawn, link_targets)
    write_html(
        "report.html",
        path,
        report=report,
        headline=headline(report),
        profiler_line=profiler_line(report),
        no_findings=no_findings(report),
        measured_line=measured_line(report),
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


def _drawn_ranks(report: Report, outliers: list[int | None]) -> list[int]:
    """Choose the slowest rank, outliers, those of the findings, the worst stragglers, one of each stage, and others."""
    ranks = [time.rank for time in report.ranks]
    first_of_stage: dict[int | None, int] = {}
    for time in report.ranks:
        first_of_stage.setdefault(time.stage, time.rank)
    wanted = [leading_rank(report)]
    wanted += [rank for rank in outliers if rank is not None]
    wanted += [finding.place.rank for finding in report.findings if finding.place]
    wanted += [straggler.rank for straggler in report.stragglers[:2]]
    wanted += first_of_stage.values()
    wanted += ranks[:: max(1, len(ranks) // 8)]
    wanted += ranks
    return sorted(list(dict.fromkeys(wanted))[:_USUALLY_DRAWN])


def _heat_maps(run: Run, step_ns: float) -> list[dict[str, Any]]:
    job = run.job
    maps = []
    if len(job.ranks) < _FEWEST_FOR_A_MAP:
        return []
    for part, times in zip(("device", "host"), rank_work(job, run.timing), strict=True):
        if times.max() <= _SLIGHT * step_ns:
            continue
        ratios = against_the_others(job, times)
        rank_index, step_index = np.unravel_index(ratios.argmax(), ratios.shape)
        count = max(1, _MOST_CELLS // len(job.ranks))
        first = max(0, min(int(step_index) - count // 2, len(job.steps) - count))
        shown = slice(first, first + count)
        outlier = job.ranks[rank_index] if ratios.max() > _STANDS_OUT else None
        caption = f"No rank's {part} work is over {_STANDS_OUT - 1:.0%} above the others'."
        if outlier is not None:
            caption = f"Rank {outlier} stands out most: its {part} work in step {job.steps.numbers[step_index]} takes "
            caption += f"{ratios.max():.2f} times as long as the others'."
        if count < len(job.steps):
            caption += f" Shown: {count:,} of {len(job.steps):,} steps."
        cells = {"ranks": job.ranks, "steps": job.steps.numbers[shown], "part": part}
        cells["percent"] = np.rint(ratios[:, shown] * 100).astype(int).tolist()
        maps.append({"odd": outlier, "step": job.steps.numbers[step_index], "caption": caption, "cells": cells})
    return maps
