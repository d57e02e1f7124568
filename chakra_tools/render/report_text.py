"""A report's sentences, and all of it as text."""

from __future__ import annotations

from collections.abc import Iterator

from chakra_tools.analysis.findings import WORTH_SAYING
from chakra_tools.analysis.report import Report, Trust
from chakra_tools.render.section import FOLDED_ROWS, time_of
from chakra_tools.render.sections import sections
from chakra_tools.text import Table, percent

_MOST_NOTES = 30
_MOST_RANKS = 16
_MOST_STEPS = 20


def no_findings(report: Report) -> str:
    if report.verdict.unexplained_share == 1:
        return "No what-if means anything for this step."
    return f"No what-if that was tried would save more than {WORTH_SAYING:.1%} of the step."


def headline(report: Report) -> str:
    return f"Step time: {time_of(report.step_us)} ({_which_steps(report)})"


def _which_steps(report: Report) -> str:
    number = report.of_steps[0]
    count = len(report.steps)
    verb = "predicted" if report.trust.changes else "traced"
    if count == 1:
        return f"step {number}, the only step {verb}"
    return f"step {number}; {count:,} steps were {verb}"


def measured_line(report: Report) -> str:
    if not report.why_measured_differs:
        return ""
    return (
        f"That is its time in a steady run. In the trace, and so in the tables, it takes "
        f"{time_of(report.measured_step_us)}: {report.why_measured_differs}."
    )


def profiler_line(report: Report) -> str:
    if report.unprofiled_step_us is None:
        return ""
    subject = "the run that this is predicted from" if report.trust.changes else "this run"
    return (
        f"Warning: the profiler slowed {subject}. Without it a step would take about "
        f"{time_of(report.unprofiled_step_us)}. The findings are of that step; the tables include the profiler."
    )


def trust_lines(trust: Trust) -> list[str]:
    def edges(counts: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in counts.items()) or "none"

    if trust.changes:
        replay = f"These graphs are a prediction, not a measurement: {'; '.join(trust.changes)}."
    elif trust.worst_replay_error is None:
        replay = "Replay error: unknown; these graphs record no profiled duration."
    else:
        replay = f"Replay error: {percent(trust.worst_replay_error)}, which shows only that no time was lost."
    matched = "no host traces" if trust.match_rate is None else percent(trust.match_rate, False)
    more = [f"{len(trust.notes) - _MOST_NOTES:,} more notes are in --json."] if len(trust.notes) > _MOST_NOTES else []
    return [
        replay,
        f"Operators matched: {matched}.",
        f"Recorded edges: {edges(trust.recorded_edges)}.",
        f"Inferred edges: {edges(trust.inferred_edges)}.",
        *(trust.notes[:_MOST_NOTES] or ["Nothing was repaired."]),
        *more,
    ]


def summary(report: Report) -> Iterator[str]:
    yield report.verdict.text
    yield ""
    yield headline(report)
    yield from filter(None, (measured_line(report), profiler_line(report)))
    yield ""
    yield "Findings (predictions)"
    for number, finding in enumerate(report.findings, 1):
        yield f"{number}. {finding.text}"
        yield from (f"     warning: {warning}" for warning in finding.warnings)
        yield f"     {finding.command}".replace("\n", "\\n")
    if not report.findings:
        yield no_findings(report)


def as_text(report: Report) -> Iterator[str | Table]:
    yield from summary(report)
    for section in sections(report, _MOST_RANKS):
        yield from section.as_text({"ranks": _MOST_RANKS, "steps": _MOST_STEPS}.get(section.key, FOLDED_ROWS))
    yield from ("", "How far to trust it", *trust_lines(report.trust))
