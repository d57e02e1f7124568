"""Replay a job, as it ran or with changes, and say how the two compare."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from chakra_tools.edits.graph_launch import regroupings
from chakra_tools.edits.replica_layout import Layout
from chakra_tools.model.job import Job
from chakra_tools.model.tables import Array
from chakra_tools.notes import Note, Notes
from chakra_tools.predict.alternatives import Uncertainty, doubts_of, known_spreads, step_range, variants_of
from chakra_tools.predict.changes import Changed, apply, chosen_ranks
from chakra_tools.predict.target_hardware import TracedHardware
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.ranks.profiler_share import PROFILER_OVERHEAD
from chakra_tools.replay.periods import step_index_of
from chakra_tools.replay.run import Baseline, Run, Window, profiled_steps, window_of

if TYPE_CHECKING:
    from chakra_tools.storage.writing import Saved


@dataclass
class ReplayedStep:
    step: int
    profiled_us: float | None  # None for other tools' graphs
    simulated_us: float  # with the what-ifs, if any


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
class ReplayFigures:
    step_us: float  # the slowest rank's, with the what-ifs, if any
    baseline_step_us: float
    ranks: list[ReplayedRank]
    changes: list[str]  # with any, the result is a prediction
    notes: list[Note]
    step_range_us: list[float] = field(default_factory=list)  # low and high
    doubts: list[Uncertainty] = field(default_factory=list)  # what the range comes from, the widest first
    unprofiled_step_us: float | None = None  # with the profiler taken out, and no other change
    graph_plans: dict[str, float] = field(default_factory=dict)  # the slowest window for each way to join the phases
    modelled_by: dict[str, float] = field(default_factory=dict)  # on another GPU: each way's share of device time
    astra_sim_command: str | None = None  # where the run was written as a whole job

    def saved(self, saved: Saved) -> ReplayFigures:
        self.astra_sim_command, self.notes = saved.astra_sim_command, [*self.notes, *saved.notes]
        return self


class Outcome(NamedTuple):
    window: Window
    periods: Array  # by rank index


def predict(
    baseline: Baseline, what_if: WhatIf, slots: bool, step: int | None, layout: Layout | None = None
) -> tuple[ReplayFigures, Changed]:
    """With a layout, the traced ranks stand for all of its replicas."""
    job, place, notes = baseline.run.job, step_index_of(baseline.run.job, step), Notes(baseline.run.job.notes)
    if slots:
        before = _outcome(played(baseline.run, slots, changed=False), place)
    else:
        before = Outcome(baseline.window, baseline.run.periods(place).of_ranks)
    own_notes = Notes(baseline.lag_notes)
    move = TracedHardware(baseline.run, what_if.source_gpu).move(what_if, chosen_ranks(job, what_if), layout, own_notes)
    changed = apply(baseline.run, what_if, own_notes, move=move)
    run, changes = changed.run, changed.descriptions
    after = _outcome(played(run, slots), place) if changes else before
    figures = _figures(run.job, before, after, place)
    figures.changes, figures.modelled_by = job.changes + changes, move.ways if move else {}
    figures.notes = [note for note in notes if not (what_if.removes_profiler and note.key == PROFILER_OVERHEAD)]
    figures.notes += own_notes if changes else ()
    if what_if.removes_profiler:
        figures.unprofiled_step_us = played(changed.unprofiled, slots).periods(place).of_job / 1000
    variants = ((cause, played(one, slots)) for cause, one in variants_of(baseline.run, changed, what_if))
    figures.doubts = doubts_of(variants, figures.step_us * 1000, known_spreads(job, after.window.steps, place), place)
    figures.step_range_us = step_range(figures.step_us, figures.doubts)
    for plan in regroupings(what_if.graph_launch) if what_if.graph_launch else ():
        regrouped = replace(what_if, graph_launch=plan, without_profiler=False, step_time_us=None)
        other = played(apply(changed.unprofiled, regrouped, move=move).run, slots)
        figures.graph_plans[plan] = int((other.schedule().rank_ends() - job.offsets).max()) / 1000
    return figures, changed


def kept_range(figures: ReplayFigures) -> tuple[float, float]:
    """As multiples of the step time, and without the steps' own spread, which the graphs still show."""
    doubts = [doubt for doubt in figures.doubts if doubt.cause != "steps"]
    low, high = (time / figures.step_us for time in step_range(figures.step_us, doubts)) if figures.step_us else (1, 1)
    return float(f"{low:.4g}"), float(f"{high:.4g}")


def played(run: Run, slots: bool, changed: bool = True) -> Run:
    if not slots:
        return run
    from chakra_tools.astra.runnable import with_slots

    return with_slots(run, changed)


def _outcome(run: Run, step: int | None) -> Outcome:
    return Outcome(window_of(run.job, run.schedule()), run.periods(step).of_ranks)


def steps_by_rank(job: Job, window: Window, step: int | None) -> list[list[ReplayedStep]]:
    shown = slice(None) if step is None else slice(step, step + 1)
    profiled, simulated = ((times[:, shown] / 1000).tolist() for times in (profiled_steps(job), window.steps))
    return [
        [
            ReplayedStep(number, measured if is_ours else None, replayed)
            for number, measured, replayed in zip(job.steps.numbers[shown], *times, strict=True)
        ]
        for is_ours, *times in zip(job.is_ours, profiled, simulated, strict=True)
    ]


def _figures(job: Job, before: Outcome, after: Outcome, step: int | None) -> ReplayFigures:
    columns = before.window.lengths, after.window.lengths, job.offsets, job.clock_offsets, before.periods, after.periods
    ranks = []
    for rank, info, steps, times in zip(
        job.ranks, job.infos, steps_by_rank(job, after.window, step), np.stack(columns, axis=1).tolist(), strict=True
    ):
        baseline, simulated, start, clock_offset, baseline_step, own_step = times
        ranks.append(
            ReplayedRank(
                rank=rank,
                profiled_us=None if info.profiled is None else info.profiled / 1000,
                simulated_us=simulated / 1000,
                baseline_us=baseline / 1000,
                error=baseline / info.profiled - 1 if info.profiled else None,
                change=simulated / baseline - 1 if baseline else 0.0,
                start_us=start / 1000,
                clock_offset_us=clock_offset / 1000,
                step_us=own_step / 1000,
                baseline_step_us=baseline_step / 1000,
                steps=steps,
            )
        )
    return ReplayFigures(float(after.periods.max()) / 1000, float(before.periods.max()) / 1000, ranks, [], [])
