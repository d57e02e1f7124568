"""A report, a replay and a simulation, as text."""

from __future__ import annotations

from collections.abc import Iterator

from chakra_tools.predict.replay_figures import ReplayedRank, ReplayFigures
from chakra_tools.report.critical_path import network_limit_text
from chakra_tools.report.findings import WORTH_SAYING
from chakra_tools.report.render.section import FOLDED_ROWS, time_of
from chakra_tools.report.render.sections import sections
from chakra_tools.report.report import Report, Trust
from chakra_tools.report.simulation import SimulationFigures
from chakra_tools.text import Table, fit_verb, ms, percent, short, size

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
    step = f"step {number}, {short(report.kind)}" if report.kind else f"step {number}"
    if count == 1:
        return f"{step}, the only step {verb}"
    return f"{step}; {count:,} steps were {verb}"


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
        f"{time_of(report.unprofiled_step_us)}. The savings are of that step; all else includes the profiler."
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


def replay_lines(result: ReplayFigures, step: int | None) -> Iterator[str | Table]:
    subject = "Step time" if step is None else f"Time of step {step}"
    before = result.baseline_step_us
    after = result.step_us
    if result.changes:
        change = percent(after / before - 1 if before else 0)
        yield f"{subject}: {ms(before * 1000)} before, {ms(after * 1000)} after ({change}){_of_kind(result.kind)}"
        yield f"Predicted for: {'; '.join(result.changes)}"
    else:
        yield f"{subject}: {ms(after * 1000)}{_of_kind(result.kind)}"
    if result.unprofiled_step_us not in (None, after):
        yield f"Without the profiler alone: {ms((result.unprofiled_step_us or 0) * 1000)}"
    if result.doubts:
        low, high = result.step_range_us
        yield f"Range: {ms(low * 1000)} to {ms(high * 1000)}, mainly from {result.doubts[0].text}"
    yield from filter(None, [network_limit_text(result.network_levels_us)])
    if result.peak_bytes and result.baseline_peak_bytes:
        yield f"Peak memory: {size(result.baseline_peak_bytes)} before, {size(result.peak_bytes)} after"
    if result.peak_bytes and result.capacity_bytes:
        yield f"It {fit_verb(result.fits)} the {size(result.capacity_bytes)} that the GPU has for tensors."
    yield from map(str, result.notes)
    if result.jobs:
        yield from ("", _jobs_table(result))
    if result.kinds:
        yield from ("", _kinds_table(result))
    header = ["rank", "step", "window: profiled", "simulated", "error"]
    if result.changes:
        header = ["rank", "step: before", "after", "window: in the graphs", "before", "error", "after", "change"]
    yield from ("", Table(header, [_row(rank, bool(result.changes)) for rank in result.ranks]))
    if result.graph_plans:
        plans = [(plan, ms(us * 1000)) for plan, us in sorted(result.graph_plans.items(), key=lambda plan: plan[1])]
        yield from ("", Table(("other ways to break the phases", "slowest window"), plans))
    if result.astra_sim_command:
        yield f"\nRun it in ASTRA-sim with:\n  {result.astra_sim_command}"


def _of_kind(kind: str | None) -> str:
    return f", for the kind {short(kind)}" if kind else ""


def _jobs_table(result: ReplayFigures) -> Table:
    rows = [
        (
            short(job.name),
            f"{job.first_rank}-{job.first_rank + job.ranks - 1}",
            *map(time_of, (job.alone_step_us, job.step_us)),
            percent(job.slowdown - 1),
            " to ".join(percent(end - 1) for end in job.slowdown_range),
            ", ".join(f"{short(name, 30)} {percent(by - 1)}" for name, by in job.slowdown_by.items()),
        )
        for job in result.jobs
    ]
    return Table(("job", "ranks", "step: alone", "together", "slowed by", "range", "by each other job alone"), rows)


def _kinds_table(result: ReplayFigures) -> Table:
    rows: list[list[object]] = []
    for kind in result.kinds:
        rows.append([short(kind.kind), kind.step, ms(kind.baseline_step_us * 1000)])
        if result.changes:
            change = kind.step_us / kind.baseline_step_us - 1 if kind.baseline_step_us else 0
            rows[-1] += [ms(kind.step_us * 1000), percent(change)]
    return Table(["kind", "typical step", *(["before", "after", "change"] if result.changes else ["time"])], rows)


def _row(rank: ReplayedRank, is_changed: bool) -> list[object]:
    profiled = "-" if rank.profiled_us is None else ms(rank.profiled_us * 1000)
    step = ms(rank.step_us * 1000)
    window = [profiled, ms(rank.baseline_us * 1000), percent(rank.error)]
    if not is_changed:
        return [rank.rank, step, *window]
    return [
        rank.rank,
        ms(rank.baseline_step_us * 1000),
        step,
        *window,
        ms(rank.simulated_us * 1000),
        percent(rank.change),
    ]


def simulation_lines(result: SimulationFigures) -> Iterator[str | Table]:
    theirs = time_of(result.astra_sim_step_us)
    both = f"{time_of(result.step_us)} in our replay, {theirs} in ASTRA-sim"
    yield f"Step time: {both} ({percent(result.change)}){_of_kind(result.kind)}"
    change = percent(result.astra_sim_window_us / result.window_us - 1 if result.window_us else None)
    windows = f"{time_of(result.window_us)} in our replay, {time_of(result.astra_sim_window_us)} in ASTRA-sim"
    yield f"All steps, from an idle GPU: {windows} ({change})"
    yield from map(str, result.notes)
    if result.causes:
        rows = [(f"{cause.change_us / 1000:+,.3f} ms", cause.text) for cause in result.causes]
        yield ""
        yield Table(("adds", "how ASTRA-sim differs"), rows)
