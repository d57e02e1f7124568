"""Everything that a report says, as data."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

import numpy as np

from chakra_tools.analysis import findings
from chakra_tools.analysis.breakdown import RankTime, share_out
from chakra_tools.analysis.communication import GroupCalls, Straggler, calls_by_group, stragglers
from chakra_tools.analysis.critical_path import PathShare, by_operator
from chakra_tools.analysis.hot_spots import HotSpot, blocking_syncs, kernels
from chakra_tools.analysis.typical_step import TypicalStep
from chakra_tools.hardware.profiler import WORTH_A_WARNING
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import EdgeKind
from chakra_tools.notes import Notes, merge_notes
from chakra_tools.ranks.profiler_share import profiler_share
from chakra_tools.replay.periods import place_of_step
from chakra_tools.replay.run import Baseline, Run, profiled_steps
from chakra_tools.whatif.no_profiler import without_profiler
from chakra_tools.whatif.prediction import ReplayedStep

_GRAPHABLE = "forward", "backward", "optimizer"


@dataclass
class Trust:
    worst_replay_error: float | None
    profiler_share: float  # of the step, roughly
    match_rate: float | None  # None without host traces
    recorded_edges: dict[str, int]
    inferred_edges: dict[str, int]
    changes: list[str]  # with any, the graphs are a prediction
    notes: list[str]


@dataclass
class PhaseTime:
    phase: str
    time_us: float  # the mean over ranks
    share: float


@dataclass
class Report:
    """All but `steps` and `trust` is of one step."""

    prefix: str
    step_us: float
    unprofiled_step_us: float | None  # given where the profiler matters; the findings are then of this step
    of_steps: list[int]  # the step that was asked for, or the one or two in the middle
    steps: list[ReplayedStep]  # each on its slowest rank
    phases: list[PhaseTime]
    has_backward: bool
    findings: list[findings.Opportunity]
    ranks: list[RankTime]
    critical_path: list[PathShare]
    stragglers: list[Straggler]
    collectives: list[GroupCalls]
    host_syncs: list[HotSpot]
    kernels: list[HotSpot]
    trust: Trust


def analyse(prefix: str, baseline: Baseline, number: int | None) -> Report:
    job, place = baseline.run.job, place_of_step(baseline.run.job, number)
    step = TypicalStep(baseline.run, place)
    times = share_out(step)
    report = Report(
        prefix=prefix,
        step_us=step.periods.of_job / 1000,
        unprofiled_step_us=None,
        of_steps=[job.steps.numbers[place] for place in step.places],
        steps=_steps(baseline),
        phases=_phases(times),
        has_backward=step.phases.exists("backward"),
        findings=[],
        ranks=times,
        critical_path=by_operator(step),
        stragglers=stragglers(step, times),
        collectives=calls_by_group(step),
        host_syncs=blocking_syncs(step),
        kernels=kernels(step),
        trust=_trust(baseline),
    )
    graphable = [name for name in _GRAPHABLE if len(step.phases.spans(name)[0].start)]
    del step  # a large job has room for one replay at a time
    run, late = baseline.run, report.stragglers
    command = ["chakra", "replay", prefix, *([] if number is None else ["--step", str(number)])]
    if report.trust.profiler_share > WORTH_A_WARNING:
        run, command = without_profiler(run, None, Notes()).run, [*command, "--without-profiler"]
        report.unprofiled_step_us, times, late = _shared_out(run, place)
    candidates = list(findings.of_any_job(times, late, bool(report.kernels)))
    if report.kernels:
        candidates += findings.of_a_device(times, report.kernels[0])
    if report.kernels and job.is_ours.all():
        candidates += findings.of_the_program(times, report.host_syncs, graphable)
    report.findings = findings.try_out(run, candidates, command, place)
    return report


def _shared_out(run: Run, place: int | None) -> tuple[float, list[RankTime], list[Straggler]]:
    step = TypicalStep(run, place)
    times = share_out(step)
    return step.periods.of_job / 1000, times, stragglers(step, times)


def _steps(baseline: Baseline) -> list[ReplayedStep]:
    job = baseline.run.job
    profiled, simulated = (
        (times.max(axis=0) / 1000).tolist() for times in (profiled_steps(job), baseline.window.steps)
    )
    return [
        ReplayedStep(number, measured if job.is_ours.all() else None, replayed)
        for number, measured, replayed in zip(job.steps.numbers, profiled, simulated, strict=True)
    ]


def _phases(times: list[RankTime]) -> list[PhaseTime]:
    means = {phase: fmean(time.phases_us[phase] for time in times) for phase in times[0].phases_us}
    return [PhaseTime(phase, mean, mean / (sum(means.values()) or 1)) for phase, mean in means.items()]


def _trust(baseline: Baseline) -> Trust:
    job = baseline.run.job
    lengths = zip(job.infos, baseline.window.lengths.tolist(), strict=True)
    errors = [length / info.profiled - 1 for info, length in lengths if info.profiled]
    accounts = [info.account for info in job.infos if info.account.match_method]
    operators = sum(account.operators for account in accounts)
    of_ranks = zip(job.ranks, job.infos, strict=True)
    notes = {rank: [note for note in info.account.notes if note.kind != "inferred"] for rank, info in of_ranks}
    return Trust(
        worst_replay_error=max(errors, key=abs, default=None),
        profiler_share=profiler_share(job.infos),
        match_rate=sum(account.matched for account in accounts) / operators if operators else None,
        recorded_edges=_edge_counts(job, inferred=False),
        inferred_edges=_edge_counts(job, inferred=True),
        changes=job.changes,
        notes=[*map(str, (*job.notes, *baseline.lag_notes)), *merge_notes(notes)],
    )


def _edge_counts(job: Job, inferred: bool) -> dict[str, int]:
    kinds = job.edges.kind[(job.edges.kind != int(EdgeKind.PLAIN)) & (job.edges.inferred == inferred)]
    counts = np.bincount(kinds, minlength=len(EdgeKind))
    return {kind.name.lower(): int(counts[kind]) for kind in EdgeKind if kind < EdgeKind.ORDER and counts[kind]}
