"""Replay a job, as it ran or with changes, and say how the two compare."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from chakra_tools.columns import Array
from chakra_tools.job.job import Job
from chakra_tools.job.replay.laws import require_kernels
from chakra_tools.job.replay.periods import Periods, step_index_of
from chakra_tools.job.replay.run import Baseline, Run, Window, profiled_window, window_of
from chakra_tools.notes import Note, Notes
from chakra_tools.predict.changes import Changed, apply_changes
from chakra_tools.predict.edited_model import Replanner, start_of
from chakra_tools.predict.edits.graph_launch import regroupings
from chakra_tools.predict.edits.profiler import (
    lasting_profiler_warnings,
    may_be_worth_a_warning,
    profiler_share,
    profiler_warnings,
)
from chakra_tools.predict.edits.replicas import ReplicaLayout
from chakra_tools.predict.edits.selection import chosen_ranks
from chakra_tools.predict.neighbours import slowed
from chakra_tools.predict.step_range import StepEstimate, Uncertainty, alternatives_to, step_with_range
from chakra_tools.predict.target_hardware import TracedHardware
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.records import all_fit
from chakra_tools.results import Result

if TYPE_CHECKING:
    from chakra_tools.et.saving import Saved


@dataclass
class ReplayedStep:
    step: int
    profiled_us: float | None  # None for other tools' graphs
    simulated_us: float  # with the what-ifs, if any
    kind: str | None = None


@dataclass
class ReplayedKind:
    kind: str
    step: int  # the number of its typical step
    step_us: float  # with the what-ifs, if any
    baseline_step_us: float


@dataclass
class ReplayedRank:
    """All but the last three figures are of the whole window."""

    rank: int
    profiled_us: float | None
    simulated_us: float  # with the what-ifs, if any
    baseline_us: float  # without them
    error: float | None  # of the baseline against the profile
    change: float
    start_us: float
    clock_offset_us: float
    step_us: float
    baseline_step_us: float
    steps: list[ReplayedStep]


@dataclass
class SharingJob:
    """One of several jobs on a cluster."""

    name: str
    first_rank: int
    ranks: int
    alone_step_us: float  # in the same place, with the others idle
    step_us: float
    step_range_us: list[float]
    slowdown: float  # `step_us` over `alone_step_us`
    slowdown_range: list[float]  # from when the others communicate, and from the hashes
    slowdown_by: dict[str, float]  # with only that other job running


@dataclass(repr=False)
class ReplayFigures(Result):
    step_us: float  # the slowest rank's, with the what-ifs, if any
    baseline_step_us: float
    ranks: list[ReplayedRank]
    changes: list[str]  # with any, the result is a prediction
    notes: list[Note]
    step_range_us: list[float] = field(default_factory=list)  # low and high
    doubts: list[Uncertainty] = field(default_factory=list)  # what the range comes from, the widest first
    unprofiled_step_us: float | None = None  # with the profiler taken out, and no other change
    graph_plans: dict[str, float] = field(default_factory=dict)  # the slowest window for each way to join the phases
    modelled_by: dict[str, float] = field(default_factory=dict)  # on another GPU: the share of device time, by method
    peak_bytes: int | None = None  # after an edit of the model, or on another GPU: the memory of the fullest rank
    baseline_peak_bytes: int | None = None
    astra_sim_command: str | None = None  # where the run was written as a whole job
    capacity_bytes: int | None = None  # with `peak_bytes`: what the smallest GPU has for tensors
    fits: bool | None = None
    kind: str | None = None  # of this step, if it is a serving step or the job's steps differ in kind
    kinds: list[ReplayedKind] = field(default_factory=list)  # where there are several, and no step was chosen or edited
    # On a modelled network: how much each of its levels adds to the step, the largest first.
    network_levels_us: dict[str, float] = field(default_factory=dict)
    jobs: list[SharingJob] = field(default_factory=list)  # where several were merged

    def saved(self, saved: Saved) -> ReplayFigures:
        """Add what writing the graphs had to tell."""
        self.astra_sim_command = saved.astra_sim_command
        self.notes = [*self.notes, *saved.notes]
        return self


class _Outcome(NamedTuple):
    window: Window
    periods: Array  # by rank index


class Crowding(NamedTuple):
    """What other jobs on the cluster do to this one."""

    slowdown: Array  # for each comm op
    step_range: tuple[float, float]  # as multiples of the step time


class Prediction(NamedTuple):
    figures: ReplayFigures
    changed: Changed
    estimate: StepEstimate
    periods: Periods  # of the changed run


def predict(
    baseline: Baseline,
    what_if: WhatIf,
    *,
    slots: bool,
    step: int | None,
    layout: ReplicaLayout | None,
    replan: Replanner,
    crowding: Crowding | None = None,
) -> Prediction:
    """Replay the job with the what-if's changes. With a layout, the traced ranks stand for all of its replicas."""
    job = baseline.run.job
    require_kernels(job)
    step_index = step_index_of(job, step)
    change_notes = Notes(baseline.lag_notes)
    start = start_of(baseline.run, what_if, step_index, change_notes, replan, adds_calls=bool(layout and layout.added))
    if layout and layout.added:
        start = start.with_gradient_all_reduces(change_notes)
    rest = start.rest_of(what_if)
    traced_hardware = TracedHardware(start.run, rest.source_gpu)
    hardware = traced_hardware.target(rest, chosen_ranks(job, what_if.ranks), layout, change_notes)
    changed = start.apply(what_if, change_notes, hardware)
    others = alternatives_to(changed)
    factors = start.factors
    if crowding:
        changed = _crowded(changed, crowding.slowdown)
        others = ((cause, slowed(other, crowding.slowdown)) for cause, other in others)
        factors = factors | {"neighbours": crowding.step_range}

    traced = under_rules(baseline.run, slots, is_changed=False)
    run = traced
    periods = traced.periods(step_index)
    before = _Outcome(window_of(traced.job, traced.schedule()) if slots else baseline.window, periods.of_ranks)
    after = before
    if changed.descriptions:
        run = under_rules(changed.run, slots)
        periods = run.periods(start.step_index)
        after = _Outcome(window_of(run.job, run.schedule()), periods.of_ranks)
    alternatives = ((cause, under_rules(other, slots)) for cause, other in others)
    estimate = step_with_range(run, alternatives, step_index=start.step_index, factors=factors, periods=periods)
    if start.is_edited:
        ranks = _edited_ranks(job, before, after, job.steps.typical if step_index is None else step_index)
    else:
        ranks = _replayed_ranks(changed.run.job, before, after, step_index)

    figures = ReplayFigures(
        step_us=estimate.step_us,
        baseline_step_us=float(before.periods.max()) / 1000,
        ranks=ranks,
        changes=job.changes + changed.descriptions,
        notes=notes_that_still_hold(baseline.run, what_if, step_index, None if slots else before.periods.max()),
        step_range_us=estimate.range_us,
        doubts=estimate.uncertainties,
        graph_plans=_other_graph_plans(changed, slots),
        modelled_by=hardware.method_shares if hardware else {},
        kind=job.steps.kind_at(step_index),
    )
    if len(job.steps.kinds) > 1 and step is None and not start.is_edited:
        for name, _, index in job.steps.kinds:
            times_us = (played.periods(index).of_job / 1000 for played in (run, traced))
            figures.kinds.append(ReplayedKind(name, job.steps.numbers[index], *times_us))
    if changed.descriptions:
        figures.notes += change_notes
    if what_if.removes_profiler:
        unprofiled = start.unprofiled or changed.unprofiled
        figures.unprofiled_step_us = under_rules(unprofiled, slots).periods(step_index).of_job / 1000
    if what_if.edits_model or what_if.gpu is not None:
        capacities = traced_hardware.capacities(hardware)
        figures.peak_bytes = _peak_bytes(changed.run.job)
        figures.baseline_peak_bytes = _peak_bytes(job)
        figures.capacity_bytes = min(filter(None, capacities), default=None)
        memories = [layout.memory_of(info.memory) if layout else info.memory for info in changed.run.job.infos]
        figures.fits = all_fit(memories, capacities)
    return Prediction(figures, changed, estimate, periods)


def _crowded(changed: Changed, slowdown: Array) -> Changed:
    hardware = changed.hardware
    if hardware and hardware.comm_ratios and (links := changed.links) and links.switches:
        links = links._replace(shares=links.shares_after(slowdown))
        hardware = replace(hardware, comm_ratios=hardware.comm_ratios._replace(links=links))
    return changed._replace(run=slowed(changed.run, slowdown), hardware=hardware)


def _peak_bytes(job: Job) -> int | None:
    return max((info.memory.peak for info in job.infos if info.memory), default=None)


def notes_that_still_hold(
    traced: Run, what_if: WhatIf, step_index: int | None = None, step_ns: float | None = None
) -> list[Note]:
    notes = [*traced.job.notes, *lasting_profiler_warnings(traced.job)]
    if not what_if.removes_profiler and may_be_worth_a_warning(traced.job, step_index):
        notes += profiler_warnings(profiler_share(traced, step_index, step_ns))
    return notes


def _other_graph_plans(changed: Changed, slots: bool) -> dict[str, float]:
    """Return the slowest rank's window, in microseconds, for each way to join the same phases into graphs."""
    if not changed.what_if.graph_launch:
        return {}
    windows_us = {}
    for plan in regroupings(changed.what_if.graph_launch):
        what_if = replace(changed.what_if, graph_launch=plan, without_profiler=False, step_time_us=None)
        run = under_rules(apply_changes(changed.unprofiled, what_if, hardware=changed.hardware).run, slots)
        windows_us[plan] = int((run.schedule().rank_ends() - run.job.offsets).max()) / 1000
    return windows_us


def under_rules(run: Run, slots: bool, is_changed: bool = True) -> Run:
    """Return the run as ASTRA-sim would play it if `slots` is set, and otherwise as it is."""
    if not slots:
        return run
    from chakra_tools.et.astra.runnable import with_slots

    return with_slots(run, is_changed)


def steps_by_rank(job: Job, window: Window, step_index: int | None) -> list[list[ReplayedStep]]:
    shown = slice(None) if step_index is None else slice(step_index, step_index + 1)
    numbers = job.steps.numbers[shown]
    profiled_us = (profiled_window(job).steps[:, shown] / 1000).tolist()
    simulated_us = (window.steps[:, shown] / 1000).tolist()
    by_rank = []
    for index, is_ours in enumerate(job.is_ours):
        profiled = profiled_us[index] if is_ours else [None] * len(numbers)
        by_rank.append(list(map(ReplayedStep, numbers, profiled, simulated_us[index], job.steps.kind_of_each[shown])))
    return by_rank


def _replayed_ranks(job: Job, before: _Outcome, after: _Outcome, step_index: int | None) -> list[ReplayedRank]:
    steps = steps_by_rank(job, after.window, step_index)
    ranks = []
    for index, rank in enumerate(job.ranks):
        profiled_ns = job.infos[index].profiled
        baseline_ns = float(before.window.lengths[index])
        simulated_ns = float(after.window.lengths[index])
        replayed = ReplayedRank(
            rank=rank,
            profiled_us=None if profiled_ns is None else profiled_ns / 1000,
            simulated_us=simulated_ns / 1000,
            baseline_us=baseline_ns / 1000,
            error=baseline_ns / profiled_ns - 1 if profiled_ns else None,
            change=simulated_ns / baseline_ns - 1 if baseline_ns else 0.0,
            start_us=float(job.offsets[index]) / 1000,
            clock_offset_us=float(job.clock_offsets[index]) / 1000,
            step_us=float(after.periods[index]) / 1000,
            baseline_step_us=float(before.periods[index]) / 1000,
            steps=steps[index],
        )
        ranks.append(replayed)
    return ranks


def _edited_ranks(traced: Job, before: _Outcome, after: _Outcome, step_index: int) -> list[ReplayedRank]:
    """Return each rank's figures before and after an edit of the model.

    An edited job has one step, so that step stands for the window on both sides.
    """
    profiled_us = (profiled_window(traced).steps[:, step_index] / 1000).tolist()
    ranks = _replayed_ranks(traced, before, before, step_index)
    for index, rank in enumerate(ranks):
        rank.profiled_us = profiled_us[index]
        rank.baseline_us = rank.steps[0].simulated_us
        rank.simulated_us = float(after.window.steps[index, 0]) / 1000
        rank.error = rank.baseline_us / profiled_us[index] - 1 if profiled_us[index] else None
        rank.change = rank.simulated_us / rank.baseline_us - 1 if rank.baseline_us else 0.0
        rank.step_us = float(after.periods[index]) / 1000
        rank.steps[0].simulated_us = rank.simulated_us
    return ranks
