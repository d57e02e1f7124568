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
from chakra_tools.edits.remove_profiler import without_profiler
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.profiler import WORTH_A_WARNING
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import EdgeKind
from chakra_tools.model.phases import PHASES
from chakra_tools.notes import Notes, merge_notes
from chakra_tools.predict.replay_figures import ReplayedStep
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


def analyse(prefix: str, baseline: Baseline, number: int | None, traced_gpu: Gpu | None = None) -> Report:
    job, place, notes = baseline.run.job, step_index_of(baseline.run.job, number), Notes()
    step, sites, steps = TypicalStep(baseline.run, place), Sites(job), _steps(baseline)
    gpus: list[Gpu | None] = [traced_gpu] * len(job.ranks) if traced_gpu else gpus_of(job, notes)
    profiled = _outline(step)
    families, shapes, limits = work_of(step, gpus[0] if len(job.computing) else None)
    report = Report(
        prefix=prefix,
        verdict=Verdict("", "", 0, 0),
        step_us=profiled.step_us,
        unprofiled_step_us=None,
        of_steps=[job.steps.numbers[place] for place in step.places],
        steps=steps,
        phases=_phases(step, profiled.times),
        has_backward=step.phases.exists("backward"),
        findings=[],
        ranks=profiled.times,
        critical_path=profiled.path,
        stragglers=stragglers(step, profiled.times),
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
    run, real, flags, loader = baseline.run, profiled, [], list(candidates.of_the_loader(step))
    if report.trust.profiler_share > WORTH_A_WARNING:
        del step  # a large job has room for one replay at a time
        run, flags = without_profiler(run, None, Notes()).run, ["--without-profiler"]
        step = TypicalStep(run, place)
        real = _outline(step)
        report.unprofiled_step_us = real.step_us
    ideas = _candidates(step, real, report)
    del step
    command = ["chakra", "replay", prefix, *([] if number is None else ["--step", str(number)])]
    most = 1 - real.unexplained if real.unexplained > DOMINATES else 1
    report.findings = blind_spots(profiled, real, command) + try_out(run, ideas, command + flags, place, most)
    if flags and not any(finding.topic == "loader" for finding in report.findings):
        loader = [one._replace(warnings=(_LOADER_AS_PROFILED,)) for one in loader]
        report.findings += [
            one for one in try_out(baseline.run, loader, command, place, 1) if one.share > WORTH_A_WARNING
        ]
    report.verdict = verdict_of(job, profiled, real, report.findings, [one.simulated_us for one in steps])
    return report


def _outline(step: TypicalStep) -> StepOutline:
    return StepOutline(step.periods.of_job / 1000, break_down(step), by_operator(step))


def _candidates(step: TypicalStep, real: StepOutline, report: Report) -> list[candidates.Candidate]:
    found = [*candidates.of_any_job(step, real.times, real.path, report.collectives), *candidates.of_slow_ranks(step)]
    found += candidates.of_the_loader(step)
    if report.kernels:
        found += candidates.of_a_device(real.times, report.kernels[0], step.job.nodes.names)
    if report.kernels and step.job.is_ours.all():
        found += candidates.of_the_program(step, real.path, report.host_syncs, report.collectives)
    return found


def _steps(baseline: Baseline) -> list[ReplayedStep]:
    job = baseline.run.job
    profiled, simulated = (
        (times.max(axis=0) / 1000).tolist() for times in (profiled_steps(job), baseline.window.steps)
    )
    return [
        ReplayedStep(number, measured if job.is_ours.all() else None, replayed)
        for number, measured, replayed in zip(job.steps.numbers, profiled, simulated, strict=True)
    ]


def _phases(step: TypicalStep, times: list[RankTime]) -> list[PhaseTime]:
    """A phase's place is its longest host node on the slowest rank; the bubble's is the longest wait of a transfer."""
    job, index = step.job, step.periods.slowest
    own = job.nodes.by_rank[index]
    rows = step.within(own.start + np.flatnonzero(job.nodes.on_host[own]))
    longest = step.examples(rows, step.phases.at(index, job.nodes.start[rows]).astype(int), job.nodes.duration[rows])
    waits = step.schedule.waiting * step.weights(job.comm_ops.node) * job.comm_ops.where(lambda call: call.peer >= 0)
    places = {PHASES[phase]: place for phase, place in longest.items()} | {
        "bubble": step.longest(job.comm_ops.node, waits)
    }
    means = {phase: fmean(time.phases_us[phase] for time in times) for phase in times[0].phases_us}
    return [
        PhaseTime(phase, mean, mean / (sum(means.values()) or 1), places.get(phase)) for phase, mean in means.items()
    ]


def _trust(baseline: Baseline, own: Notes) -> Trust:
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
        notes=[*map(str, (*job.notes, *baseline.lag_notes, *own)), *merge_notes(notes)],
    )


def _edge_counts(job: Job, inferred: bool) -> dict[str, int]:
    kinds = job.edges.kind[(job.edges.kind != int(EdgeKind.PLAIN)) & (job.edges.inferred == inferred)]
    counts = np.bincount(kinds, minlength=len(EdgeKind))
    return {kind.name.lower(): int(counts[kind]) for kind in EdgeKind if kind < EdgeKind.ORDER and counts[kind]}
