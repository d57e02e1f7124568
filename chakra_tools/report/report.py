"""Everything that a report says, as data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from chakra_tools.hardware.gpu import Gpu, known_gpus
from chakra_tools.hardware.profiler import WORTH_A_WARNING
from chakra_tools.job.job import Graphs, Job
from chakra_tools.job.kinds import EdgeKind
from chakra_tools.job.phases import PHASES
from chakra_tools.job.ranks.placement import capacities_of, gpus_of
from chakra_tools.job.replay.measured import is_traced
from chakra_tools.job.replay.periods import step_index_of
from chakra_tools.job.replay.run import Baseline, Run, profiled_window
from chakra_tools.job.replay.timing import Timing
from chakra_tools.notes import Notes, merge_notes
from chakra_tools.predict.changes import apply_changes
from chakra_tools.predict.edits.profiler import lasting_profiler_warnings, profiler_share, profiler_warnings
from chakra_tools.predict.replay_figures import ReplayedStep
from chakra_tools.predict.step_range import StepEstimate, alternatives_to, step_with_range
from chakra_tools.predict.target_hardware import recorded_sharing
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.records import Memory
from chakra_tools.report.breakdown import RankTime, break_down
from chakra_tools.report.communication import (
    GroupTraffic,
    Straggler,
    hide_impossible_bandwidths,
    stragglers,
    traffic_by_group,
)
from chakra_tools.report.critical_path import (
    PathShare,
    by_network_level,
    by_operator,
    events_on,
    namesake_among,
    network_limit_text,
    path_of,
)
from chakra_tools.report.findings import (
    Candidate,
    Opportunity,
    candidates_of_a_device,
    candidates_of_any_job,
    candidates_of_pauses,
    candidates_of_slow_ranks,
    candidates_of_the_loader,
    candidates_of_the_program,
    try_out,
)
from chakra_tools.report.hot_spots import (
    HostPause,
    HotSpot,
    Sites,
    SiteTime,
    blocking_syncs,
    by_site,
    host_pauses,
    kernels,
)
from chakra_tools.report.kinds import KindOfStep, kind_of_step
from chakra_tools.report.roofline import GpuLimits, RooflineRow, work_of
from chakra_tools.report.typical_step import NodeRef, TypicalStep
from chakra_tools.report.verdict import (
    DOMINATES,
    Evidence,
    StepOutline,
    Verdict,
    blind_spots,
    missing_gpu_verdict,
    verdict_of,
)
from chakra_tools.results import Result

_ANY_NVLINK_GBS = 300  # a PCIe card may have a bridge, which its file does not know
_LOADER_AS_PROFILED = (
    "this is of the step with the profiler; by the estimate of its cost, the GPU would hide the loader"
)


# Memory


@dataclass
class RankMemory:
    rank: int
    peak_bytes: int | None  # None where neither trace tells
    found_by: str | None  # kineto, lifetimes or dry_run
    at_least: bool  # what was allocated before the profile is missing
    parts: dict[str, int]
    reserved_bytes: int | None
    capacity_bytes: int | None  # what the GPU has for tensors
    fits: bool | None
    place: NodeRef | None


def memory_of(graphs: Graphs, capacities: Sequence[int | None]) -> list[RankMemory]:
    by_rank = zip(graphs.ranks, graphs.infos, capacities, strict=True)
    return [_of_rank(rank, info.memory, capacity) for rank, info, capacity in by_rank]


def _of_rank(rank: int, memory: Memory | None, capacity: int | None) -> RankMemory:
    peak_node = None
    if memory and memory.curve:
        node_id, _ = max(memory.curve, key=lambda point: point[1])
        peak_node = NodeRef(rank, node_id)
    return RankMemory(
        rank=rank,
        peak_bytes=memory.peak if memory else None,
        found_by=memory.found_by if memory else None,
        at_least=memory.is_partial if memory else False,
        parts=memory.parts if memory else {},
        reserved_bytes=memory.reserved if memory else None,
        capacity_bytes=capacity,
        fits=memory.fits(capacity) if memory else None,
        place=peak_node,
    )


# The report


@dataclass
class Trust:
    worst_replay_error: float | None
    profiler_share: float  # of the step: what --without-profiler takes off it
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


@dataclass(repr=False)
class Report(Result):
    """A job's report. All but `steps` and `trust` is of one step."""

    prefix: str
    verdict: Verdict
    step_us: float
    unprofiled_step_us: float | None  # given where the profiler matters; the findings are then of this step
    of_steps: list[int]  # one item: the step that was asked for, or the typical one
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
    limits: GpuLimits | None  # None where the GPU is unknown
    message_sizes: list[GroupTraffic]
    modules: list[SiteTime]
    memory: list[RankMemory]
    trust: Trust
    measured_step_us: float | None = None  # the same step in the trace, which the tables are of; None in a prediction
    why_measured_differs: str = ""
    host_pauses: list[HostPause] = field(default_factory=list)  # of all steps
    kind: str | None = None  # of this step, if it is a serving step or the job's steps differ in kind
    kinds: list[KindOfStep] = field(default_factory=list)  # each with its own typical step
    earlier_work_us: float = 0.0  # for so long the trace begins by waiting for work from before it
    # Of a prediction for a cluster: the time of the critical path that each level of its network takes.
    network_levels_us: dict[str, float] = field(default_factory=dict)


def analyse(prefix: str, baseline: Baseline, step_number: int | None, traced_gpu: Gpu | None = None) -> Report:
    run = baseline.run
    step_index = step_index_of(run.job, step_number)
    report, profiled, ideas = _describe_step(prefix, baseline, step_index, traced_gpu)
    if verdict := missing_gpu_verdict(run.job, report.step_us):
        report.verdict = verdict
        return report

    loader_ideas = [idea for idea in ideas if idea.topic == "loader"]
    command = ["chakra", "replay", prefix]
    if step_number is not None:
        command += ["--step", str(step_number)]

    # Where the profiler matters, the findings are about the step without it.
    profiler_matters = report.trust.profiler_share > WORTH_A_WARNING
    changed = apply_changes(run, WhatIf(without_profiler=profiler_matters))
    real = profiled
    flags = []
    if profiler_matters:
        real, ideas = _outline_and_ideas(changed.run, step_index, report)
        report.unprofiled_step_us = real.step_us
        flags = ["--without-profiler"]

    def without_profiler() -> StepEstimate:
        return step_with_range(changed.run, alternatives_to(changed), step_index=step_index)

    most_saved_share = 1 - real.unexplained if real.unexplained > DOMINATES else 1
    report.findings = blind_spots(run.job, profiled, real, without_profiler, command)
    report.findings += try_out(changed.run, ideas, command + flags, step_index, most_saved_share)
    if profiler_matters and not any(finding.topic == "loader" for finding in report.findings):
        loader_ideas = [idea._replace(warnings=(_LOADER_AS_PROFILED,)) for idea in loader_ideas]
        as_profiled = try_out(run, loader_ideas, command, step_index, most_saved_share=1)
        report.findings += [finding for finding in as_profiled if finding.share > WORTH_A_WARNING]
    in_table = {share.place for share in profiled.path}
    for finding in report.findings:
        if finding.place not in in_table:
            # The tables' path has the last word, but a cause may lie only on the path without the profiler.
            on_real_path = namesake_among(run.job, real.events_on_path, finding.place)
            finding.place = namesake_among(run.job, profiled.events_on_path, on_real_path)
    report.kinds = _kinds(run, report, real, traced_gpu)
    evidence = Evidence(
        steps_us=[step.simulated_us for step in report.steps if step.kind == report.kind],
        unnamed_share=_unnamed_share(run.job, report),
        kind=report.kind,
        kinds=report.kinds,
        number=report.of_steps[0],
        earlier_work_us=report.earlier_work_us,
    )
    report.verdict = verdict_of(run.job, profiled, real, report.findings, evidence)
    if report.network_levels_us:
        report.verdict.text += f" {network_limit_text(report.network_levels_us)}"
    return report


def _kinds(run: Run, report: Report, real: StepOutline, traced_gpu: Gpu | None) -> list[KindOfStep]:
    """Return each kind's figures, as the report on its typical step gives them."""
    job = run.job
    kinds = []
    for kind in job.steps.kinds:
        if [job.steps.numbers[kind.typical]] == report.of_steps:
            kinds.append(kind_of_step(job.steps, kind, report.step_us, real.bound(), report.limits))
            continue
        periods = run.periods(kind.typical)
        step_ns = periods.of_job
        step = TypicalStep.of(job, periods)
        del periods
        _, _, limits = work_of(step, _fastest_gpu(job, gpus_of(job, Notes(), traced_gpu)), Notes())
        if profiler_share(run, kind.typical, step_ns) > WORTH_A_WARNING:
            unprofiled = apply_changes(run, WhatIf(without_profiler=True)).run
            step = TypicalStep.steady(unprofiled.job, unprofiled.periods(kind.typical))
        bound = StepOutline(step_ns / 1000, [], by_operator(step), np.zeros(0)).bound()
        kinds.append(kind_of_step(job.steps, kind, step_ns / 1000, bound, limits))
    return kinds


def _fastest_gpu(job: Job, gpus: Sequence[Gpu | None]) -> Gpu | None:
    known = filter(None, gpus) if len(job.computing) else ()
    return max(known, key=lambda gpu: gpu.memory_bandwidth, default=None)


def _unnamed_share(job: Job, report: Report) -> float:
    """Return the share of the GPUs' time that is in kernels of no family. Another tool's graphs name no families."""
    if not len(job.computing) or not job.is_ours.all():
        return 0.0
    unnamed_us = sum(row.time_us for row in report.families if row.family == "other")
    computing_us = sum(row.time_us for row in report.families)
    communicating_us = sum(traffic.transfer_us * traffic.callers for traffic in report.collectives) / len(job.ranks)
    return unnamed_us / ((computing_us + communicating_us) or 1)


def _describe_step(
    prefix: str, baseline: Baseline, step_index: int | None, traced_gpu: Gpu | None
) -> tuple[Report, StepOutline, list[Candidate]]:
    """Return the report without its verdict and findings, the step in outline, and the what-ifs to try on it."""
    job = baseline.run.job
    notes = Notes()
    periods = baseline.run.periods(step_index)
    step_ns = periods.of_job
    step = TypicalStep.of(job, periods)
    del periods  # a large job has room for only one replay at a time
    sites = Sites(job)
    gpus = gpus_of(job, notes, traced_gpu)
    outline = _outline(step, step_ns)
    families, shapes, limits = work_of(step, _fastest_gpu(job, gpus), notes)
    collectives = traffic_by_group(step)
    message_sizes = traffic_by_group(step, by_size=True)
    if not job.changes:
        link_gbs = max(gpu.link for gpu in known_gpus()) if limits is None else max(limits.link_gbs, _ANY_NVLINK_GBS)
        hide_impossible_bandwidths([*collectives, *message_sizes], link_gbs, notes)
    share = profiler_share(baseline.run, step_index, step_ns)
    report = Report(
        prefix=prefix,
        verdict=Verdict(text="", bound_by="", share=0, unexplained_share=0),
        step_us=outline.step_us,
        unprofiled_step_us=None,
        of_steps=[job.steps.numbers[step.index]],
        steps=_steps(baseline),
        phases=_phases(step, outline.times),
        has_backward=step.phases.exists("backward"),
        findings=[],
        ranks=outline.times,
        critical_path=outline.path,
        stragglers=stragglers(step, outline.times),
        collectives=collectives,
        host_syncs=blocking_syncs(step, sites),
        kernels=kernels(step),
        families=families,
        shapes=shapes,
        limits=limits,
        message_sizes=message_sizes,
        modules=by_site(step, sites),
        memory=memory_of(job, capacities_of(job, gpus)),
        trust=_trust(baseline, share, notes),
        host_pauses=host_pauses(step),
        kind=job.steps.kind_at(step.index),
        earlier_work_us=int(job.nodes.duration[job.steps.earlier_waits].max(initial=0)) / 1000,
    )
    if sharing := recorded_sharing(baseline.run):
        report.network_levels_us = by_network_level(baseline.run, step.index, step_ns, sharing.links)
    if step.is_measured:
        report.measured_step_us = step.length_ns / 1000
        report.why_measured_differs = step.why_not_steady(step_ns)
    if report.trust.profiler_share > WORTH_A_WARNING:  # the other what-ifs are then tried without the profiler
        return report, outline, list(candidates_of_the_loader(step, report.ranks))
    return report, outline, _candidates(step, baseline.run.timing, report)


def _outline_and_ideas(run: Run, step_index: int | None, report: Report) -> tuple[StepOutline, list[Candidate]]:
    step = TypicalStep.steady(run.job, run.periods(step_index))
    outline = _outline(step, step.length_ns)
    return outline, _candidates(step, run.timing, report)


def _outline(step: TypicalStep, steady_ns: float) -> StepOutline:
    path = path_of(step)
    return StepOutline(steady_ns / 1000, break_down(step), by_operator(step, path), events_on(step.job, path))


def _candidates(step: TypicalStep, timing: Timing, report: Report) -> list[Candidate]:
    """Return the what-ifs to try on the step. Their figures and links are those of the report's tables."""
    path = report.critical_path
    ideas = list(candidates_of_any_job(step, report.ranks, path, report.collectives))
    ideas += candidates_of_pauses(path)
    ideas += candidates_of_slow_ranks(step, timing)
    ideas += candidates_of_the_loader(step, report.ranks)
    if report.kernels:
        ideas += candidates_of_a_device(report.ranks, path, report.kernels[0], step.job.nodes.names)
    if report.kernels and step.job.is_ours.all():
        ideas += candidates_of_the_program(step, path, report.host_syncs, report.collectives)
    return ideas


def _steps(baseline: Baseline) -> list[ReplayedStep]:
    job = baseline.run.job
    profiled = (profiled_window(job).steps.max(axis=0) / 1000).tolist()
    simulated = (baseline.window.steps.max(axis=0) / 1000).tolist()
    kinds = job.steps.kind_of_each
    return [
        ReplayedStep(number, measured if is_traced(job) else None, replayed, kind)
        for number, measured, replayed, kind in zip(job.steps.numbers, profiled, simulated, kinds, strict=True)
    ]


def _phases(step: TypicalStep, times: list[RankTime]) -> list[PhaseTime]:
    """Return each phase's mean time, with a node to link to.

    That node is the phase's longest host node on the slowest rank. For the bubble it is the transfer that waits
    longest.
    """
    job = step.job
    index = step.slowest
    rank_rows = job.nodes.by_rank[index]
    rows = step.within(rank_rows.start + np.flatnonzero(job.nodes.on_host[rank_rows]))
    longest = step.examples(rows, step.phases.at(index, job.nodes.start[rows]).astype(int), job.nodes.duration[rows])
    is_transfer = job.comm_ops.where(lambda comm: comm.peer >= 0)
    waits = np.where(is_transfer & step.holds(job.comm_ops.node), step.schedule.waiting, 0)
    places = {PHASES[phase]: place for phase, place in longest.items()} | {
        "bubble": step.longest(job.comm_ops.node, waits)
    }
    means = {phase: fmean(time.phases_us[phase] for time in times) for phase in times[0].phases_us}
    return [
        PhaseTime(phase, mean, mean / (sum(means.values()) or 1), places.get(phase)) for phase, mean in means.items()
    ]


def _trust(baseline: Baseline, share: float, report_notes: Notes) -> Trust:
    job = baseline.run.job
    lengths = zip(job.infos, baseline.window.lengths.tolist(), strict=True)
    errors = [length / info.profiled - 1 for info, length in lengths if info.profiled]
    accounts = [info.account for info in job.infos if info.account.match_method]
    operators = sum(account.operators for account in accounts)
    of_ranks = zip(job.ranks, job.infos, strict=True)
    notes = {rank: [note for note in info.account.notes if note.kind != "inferred"] for rank, info in of_ranks}
    return Trust(
        worst_replay_error=max(errors, key=abs, default=None),
        profiler_share=share,
        match_rate=sum(account.matched for account in accounts) / operators if operators else None,
        recorded_edges=_edge_counts(job, inferred=False),
        inferred_edges=_edge_counts(job, inferred=True),
        changes=job.changes,
        notes=[
            *map(
                str,
                (
                    *job.notes,
                    *profiler_warnings(share),
                    *lasting_profiler_warnings(job),
                    *baseline.lag_notes,
                    *report_notes,
                ),
            ),
            *merge_notes(notes),
        ],
    )


def _edge_counts(job: Job, inferred: bool) -> dict[str, int]:
    kinds = job.edges.kind[(job.edges.kind != int(EdgeKind.PLAIN)) & (job.edges.inferred == inferred)]
    counts = np.bincount(kinds, minlength=len(EdgeKind))
    return {kind.name.lower(): int(counts[kind]) for kind in EdgeKind if kind < EdgeKind.ORDER and counts[kind]}
