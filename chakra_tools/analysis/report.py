"""Everything that a report says, as data."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

import numpy as np

from chakra_tools.analysis import candidates
from chakra_tools.analysis.breakdown import RankTime, break_down
from chakra_tools.analysis.communication import GroupTraffic, Straggler, stragglers, traffic_by_group
from chakra_tools.analysis.critical_path import PathShare, by_operator
from chakra_tools.analysis.findings import Opportunity, try_out
from chakra_tools.analysis.hot_spots import HotSpot, blocking_syncs, kernels
from chakra_tools.analysis.memory import RankMemory, memory_of
from chakra_tools.analysis.roofline import Limits, RooflineRow, work_of
from chakra_tools.analysis.sites import Sites, SiteTime, by_site
from chakra_tools.analysis.typical_step import NodeRef, TypicalStep
from chakra_tools.analysis.verdict import DOMINATES, StepOutline, Verdict, blind_spots, verdict_of
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.profiler import WORTH_A_WARNING
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import EdgeKind
from chakra_tools.model.phases import PHASES
from chakra_tools.notes import Notes, merge_notes
from chakra_tools.predict.alternatives import alternatives_to
from chakra_tools.predict.changes import apply_changes
from chakra_tools.predict.replay_figures import ReplayedStep
from chakra_tools.predict.step_range import StepEstimate, step_with_range
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.ranks.machine import gpus_of
from chakra_tools.ranks.profiler_share import profiler_share
from chakra_tools.replay.periods import step_index_of
from chakra_tools.replay.run import Baseline, profiled_steps

_LOADER_AS_PROFILED = (
    "this is of the profiled step; by the estimate of the profiler's cost, the GPU would hide the loader"
)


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
    place: NodeRef | None


@dataclass
class Report:
    """All but `steps` and `trust` is of one step."""

    prefix: str
    verdict: Verdict
    step_us: float
    unprofiled_step_us: float | None  # given where the profiler matters; the findings are then of this step
    of_steps: list[int]  # the step that was asked for, or the one or two in the middle
    steps: list[ReplayedStep]  # each on its slowest rank
    phases: list[PhaseTime]
    has_backward: bool
    findings: list[Opportunity]
    ranks: list[RankTime]
    critical_path: list[PathShare]
    stragglers: list[Straggler]
    collectives: list[GroupTraffic]
    host_syncs: list[HotSpot]
    kernels: list[HotSpot]
    families: list[RooflineRow]
    shapes: list[RooflineRow]
    limits: Limits | None  # None where the GPU is unknown
    message_sizes: list[GroupTraffic]
    modules: list[SiteTime]
    memory: list[RankMemory]
    trust: Trust


def analyse(prefix: str, baseline: Baseline, step_number: int | None, traced_gpu: Gpu | None = None) -> Report:
    step_index = step_index_of(baseline.run.job, step_number)
    report, profiled, ideas = _describe_step(prefix, baseline, step_index, traced_gpu)
    loader_ideas = [idea for idea in ideas if idea.topic == "loader"]
    command = ["chakra", "replay", prefix]
    if step_number is not None:
        command += ["--step", str(step_number)]

    # Where the profiler matters, the findings are about the step without it.
    profiler_matters = report.trust.profiler_share > WORTH_A_WARNING
    changed = apply_changes(baseline.run, WhatIf(without_profiler=profiler_matters))
    real = profiled
    flags = []
    if profiler_matters:
        real, ideas = _outline_and_ideas(TypicalStep(changed.run, step_index), report)
        report.unprofiled_step_us = real.step_us
        flags = ["--without-profiler"]

    def without_profiler() -> StepEstimate:
        return step_with_range(changed.run, alternatives_to(changed), step_index=step_index)

    most_saved_share = 1 - real.unexplained if real.unexplained > DOMINATES else 1
    report.findings = blind_spots(profiled, real, without_profiler, command)
    report.findings += try_out(changed.run, ideas, command + flags, step_index, most_saved_share)
    if profiler_matters and not any(finding.topic == "loader" for finding in report.findings):
        loader_ideas = [idea._replace(warnings=(_LOADER_AS_PROFILED,)) for idea in loader_ideas]
        as_profiled = try_out(baseline.run, loader_ideas, command, step_index, most_saved_share=1)
        report.findings += [finding for finding in as_profiled if finding.share > WORTH_A_WARNING]
    steps_us = [step.simulated_us for step in report.steps]
    report.verdict = verdict_of(baseline.run.job, profiled, real, report.findings, steps_us)
    return report


def _describe_step(
    prefix: str, baseline: Baseline, step_index: int | None, traced_gpu: Gpu | None
) -> tuple[Report, StepOutline, list[candidates.Candidate]]:
    """Return the report without its verdict and findings, the step in outline, and the what-ifs to try on it."""
    job = baseline.run.job
    notes = Notes()
    step = TypicalStep(baseline.run, step_index)
    sites = Sites(job)
    gpus: list[Gpu | None] = [traced_gpu] * len(job.ranks) if traced_gpu else gpus_of(job, notes)
    outline = _outline(step)
    families, shapes, limits = work_of(step, gpus[0] if len(job.computing) else None)
    report = Report(
        prefix=prefix,
        verdict=Verdict(text="", bound_by="", share=0, unexplained_share=0),
        step_us=outline.step_us,
        unprofiled_step_us=None,
        of_steps=[job.steps.numbers[index] for index in step.places],
        steps=_steps(baseline),
        phases=_phases(step, outline.times),
        has_backward=step.phases.exists("backward"),
        findings=[],
        ranks=outline.times,
        critical_path=outline.path,
        stragglers=stragglers(step, outline.times),
        collectives=traffic_by_group(step),
        host_syncs=blocking_syncs(step, sites),
        kernels=kernels(step),
        families=families,
        shapes=shapes,
        limits=limits,
        message_sizes=traffic_by_group(step, by_size=True),
        modules=by_site(step, sites),
        memory=memory_of(job, gpus),
        trust=_trust(baseline, notes),
    )
    if report.trust.profiler_share > WORTH_A_WARNING:  # the other what-ifs are then tried without the profiler
        return report, outline, list(candidates.of_the_loader(step))
    return report, outline, _candidates(step, outline, report)


def _outline_and_ideas(step: TypicalStep, report: Report) -> tuple[StepOutline, list[candidates.Candidate]]:
    outline = _outline(step)
    return outline, _candidates(step, outline, report)


def _outline(step: TypicalStep) -> StepOutline:
    return StepOutline(step.periods.of_job / 1000, break_down(step), by_operator(step))


def _candidates(step: TypicalStep, real: StepOutline, report: Report) -> list[candidates.Candidate]:
    ideas = [*candidates.of_any_job(step, real.times, real.path, report.collectives), *candidates.of_slow_ranks(step)]
    ideas += candidates.of_the_loader(step)
    if report.kernels:
        ideas += candidates.of_a_device(real.times, report.kernels[0], step.job.nodes.names)
    if report.kernels and step.job.is_ours.all():
        ideas += candidates.of_the_program(step, real.path, report.host_syncs, report.collectives)
    return ideas


def _steps(baseline: Baseline) -> list[ReplayedStep]:
    job = baseline.run.job
    profiled = (profiled_steps(job).max(axis=0) / 1000).tolist()
    simulated = (baseline.window.steps.max(axis=0) / 1000).tolist()
    return [
        ReplayedStep(number, measured if job.is_ours.all() else None, replayed)
        for number, measured, replayed in zip(job.steps.numbers, profiled, simulated, strict=True)
    ]


def _phases(step: TypicalStep, times: list[RankTime]) -> list[PhaseTime]:
    """A phase's place is its longest host node on the slowest rank; the bubble's is the longest wait of a transfer."""
    job = step.job
    index = step.periods.slowest
    rank_rows = job.nodes.by_rank[index]
    rows = step.within(rank_rows.start + np.flatnonzero(job.nodes.on_host[rank_rows]))
    longest = step.examples(rows, step.phases.at(index, job.nodes.start[rows]).astype(int), job.nodes.duration[rows])
    is_transfer = job.comm_ops.where(lambda comm: comm.peer >= 0)
    waits = np.where(is_transfer, step.schedule.waiting * step.weights(job.comm_ops.node), 0)
    places = {PHASES[phase]: place for phase, place in longest.items()} | {
        "bubble": step.longest(job.comm_ops.node, waits)
    }
    means = {phase: fmean(time.phases_us[phase] for time in times) for phase in times[0].phases_us}
    return [
        PhaseTime(phase, mean, mean / (sum(means.values()) or 1), places.get(phase)) for phase, mean in means.items()
    ]


def _trust(baseline: Baseline, report_notes: Notes) -> Trust:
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
        notes=[*map(str, (*job.notes, *baseline.lag_notes, *report_notes)), *merge_notes(notes)],
    )


def _edge_counts(job: Job, inferred: bool) -> dict[str, int]:
    kinds = job.edges.kind[(job.edges.kind != int(EdgeKind.PLAIN)) & (job.edges.inferred == inferred)]
    counts = np.bincount(kinds, minlength=len(EdgeKind))
    return {kind.name.lower(): int(counts[kind]) for kind in EdgeKind if kind < EdgeKind.ORDER and counts[kind]}
