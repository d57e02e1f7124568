"""Results in one line, and as HTML for a notebook. It has no script, since notebooks that are shared run none."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from chakra_tools.api.anonymize import Anonymized
from chakra_tools.api.summaries import conversion_lines, dry_run_lines
from chakra_tools.convert.job.conversion import ConvertResult
from chakra_tools.dryrun.prediction import DryRunFigures
from chakra_tools.et.astra.checking import CheckResult
from chakra_tools.et.astra.repair import RepairResult
from chakra_tools.et.saving import Saved
from chakra_tools.job.defects import Finding
from chakra_tools.predict.replay_figures import ReplayFigures
from chakra_tools.report.breakdown import RankTime
from chakra_tools.report.diff import Diff
from chakra_tools.report.render import diff, sections, sweep, traffic
from chakra_tools.report.render.html import Plot, rendered
from chakra_tools.report.render.page import plots_of
from chakra_tools.report.render.section import FOLDED_ROWS, TableSection, time_of
from chakra_tools.report.render.sweep import sweep_plots
from chakra_tools.report.render.text import replay_lines, simulation_lines, summary, trust_lines
from chakra_tools.report.report import Report
from chakra_tools.report.simulation import SimulationFigures
from chakra_tools.report.sweep import Sweep
from chakra_tools.report.traffic import Traffic
from chakra_tools.results import Result
from chakra_tools.text import Table, short

_LONGEST_BRIEF = 300
_MOST_LINES = 30
_MOST_PLOTS = 4


class Bars(NamedTuple):
    rows: list[tuple[str, dict[str, float]]]
    parts: dict[str, str]  # the label of each colour


@dataclass
class ResultView:
    lines: list[str]  # the first says the most
    tables: list[TableSection] = field(default_factory=list)
    bars: Bars | None = None
    plots: list[Plot] = field(default_factory=list)


def brief(result: Result) -> str:
    return short(_view_of(result).lines[0], _LONGEST_BRIEF)


def as_html(result: Result) -> str:
    view = _view_of(result)
    if len(view.lines) > _MOST_LINES:
        view.lines[_MOST_LINES:] = [f"{len(view.lines) - _MOST_LINES:,} more lines are in the result's fields."]
    view.tables = [replace(table.cut(FOLDED_ROWS), places=[]) for table in view.tables]
    return rendered("notebook.html", view=view, plots=view.plots[:_MOST_PLOTS])


def _view_of(result: Result) -> ResultView:
    match result:
        case Report():
            return _report(result)
        case Diff():
            return ResultView(list(diff.lines_of(result)), diff.sections_of(result), Bars(*diff.bars_of(result)))
        case Sweep():
            return _sweep(result)
        case Traffic():
            lines = [traffic.summary(result), *map(str, result.notes)]
            return ResultView(lines, [traffic.levels_section(result)], plots=traffic.load_plots(result))
        case ReplayFigures():
            return _from_text(replay_lines(result, step=None))
        case DryRunFigures():
            return _from_text(dry_run_lines(result, output=None))
        case SimulationFigures():
            return _from_text(simulation_lines(result))
        case ConvertResult():
            counts = f"{len(result.ranks):,} ranks converted, {len(result.failures):,} failures"
            return _from_text([counts, *(failure.message for failure in result.failures), *conversion_lines(result)])
        case CheckResult():
            counts = f"{result.ranks:,} ranks, {len(result.faults):,} faults, {len(result.warnings):,} warnings"
            return ResultView([counts], _findings(Faults=result.faults, Warnings=result.warnings))
        case RepairResult():
            counts = f"{len(result.changes):,} changes, {len(result.faults):,} faults left"
            return ResultView(
                [counts, *map(str, result.notes)], _findings(Faults=result.faults, Changes=result.changes)
            )
        case Anonymized():
            counts = (
                f"{result.nodes:,} of {result.original_nodes:,} nodes written, with {result.renamed:,} names replaced"
            )
            return ResultView([counts, *map(str, result.notes)])
        case Saved():
            command = [f"Run it in ASTRA-sim with: {result.astra_sim_command}"] if result.astra_sim_command else []
            return ResultView([f"written, with {len(result.notes):,} notes", *map(str, result.notes), *command])
    raise NotImplementedError(type(result))


def _from_text(printed: Iterable[str | Table]) -> ResultView:
    view = ResultView([])
    for item in printed:
        if isinstance(item, Table):
            view.tables.append(TableSection(key="", title="", lead="", header=item.header, rows=list(item.cells())))
        elif item.strip():
            view.lines.append(item.strip())
    return view


def _findings(**by_title: list[Finding]) -> list[TableSection]:
    return [
        TableSection(
            key="", title=title, lead="", header=("code", "what"), rows=[(item.code, str(item)) for item in items]
        )
        for title, items in by_title.items()
        if items
    ]


def _report(report: Report) -> ResultView:
    view = _from_text([*summary(report), *trust_lines(report.trust)])
    view.tables = sections.sections(report, FOLDED_ROWS)
    shown: list[RankTime] = sections.extremes(report.ranks, FOLDED_ROWS)
    view.bars = Bars([(f"rank {time.rank}", sections.parts_of(time)) for time in shown], sections.parts_in(report))
    view.plots = list(plots_of(report, job=None).values())
    return view


def _sweep(result: Sweep) -> ResultView:
    steps_us = [point.step_us for point in result.points]
    span = f"{len(steps_us):,} points, with steps from {time_of(min(steps_us))} to {time_of(max(steps_us))}"
    view = _from_text([span, sweep.fixed_settings(result), *map(str, result.notes)])
    view.tables = [sweep.section_of(result)]
    view.plots, _ = sweep_plots(result)
    return view
