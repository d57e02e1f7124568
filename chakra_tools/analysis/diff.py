"""What differs between the typical steps of two jobs. Times are of one rank, on average."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from chakra_tools.analysis.breakdown import RankTime, break_down
from chakra_tools.analysis.communication import traffic_by_group
from chakra_tools.analysis.hot_spots import kernels
from chakra_tools.analysis.typical_step import TypicalStep
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.model.naming import operators_of
from chakra_tools.model.phases import STEP_RECORD
from chakra_tools.notes import Note, Notes
from chakra_tools.ranks.profiler_share import profiler_share
from chakra_tools.replay.host_time import split_by_owner
from chakra_tools.replay.run import Run

_UNLIKE_PROFILERS = 0.1  # of the step
Times = dict[str, float]  # microseconds, by name


@dataclass
class Side:
    prefix: str
    ranks: int
    step_us: float
    changes: list[str]  # with any, it is a prediction


@dataclass
class Change:
    name: str
    a_us: float | None  # None where that job has no such thing
    b_us: float | None
    change_us: float
    status: str  # came, went or stayed


@dataclass
class Diff:
    """Each list has the largest change first."""

    a: Side
    b: Side
    change_us: float
    change: float | None  # as a fraction of a's step
    phases: list[Change]
    breakdown: list[Change]
    operators: list[Change]  # their own time on the host, and that of the kernels they launch
    kernels: list[Change]
    collectives: list[Change]  # waiting and transfer
    notes: list[Note]


def compare(prefixes: tuple[str, str], runs: tuple[Run, Run]) -> Diff:
    (a, of_a), (b, of_b) = map(_summary, prefixes, runs)
    notes, shares = Notes(), [profiler_share(run.job.infos) for run in runs]
    if abs(shares[0] - shares[1]) > _UNLIKE_PROFILERS:
        text = f"the profiler is about {shares[0]:.0%} of the first step and {shares[1]:.0%} of the second"
        notes.say("warning", "profilers_differ", f"{text}, so some of the change may be the profiler's")
    for prefix, run in zip(prefixes, runs, strict=True):
        for note in run.job.notes:
            notes.say(note.kind, note.key, f"{prefix}: {str(note).removeprefix(f'{note.kind}: ')}")
    lists = {key: _changes(of_a[key], of_b[key]) for key in of_a}
    return Diff(
        a, b, b.step_us - a.step_us, b.step_us / a.step_us - 1 if a.step_us else None, **lists, notes=list(notes)
    )


def _summary(prefix: str, run: Run) -> tuple[Side, dict[str, Times]]:
    step = TypicalStep(run, None)
    times = break_down(step)
    collectives: Times = defaultdict(float)
    for calls in traffic_by_group(step):
        group = calls.description if calls.description not in ("", "undefined") else calls.group
        name = f"{calls.kind} in {group}" if group else calls.kind
        collectives[name] += (calls.waiting_us + calls.transfer_us) * calls.callers / len(times)
    return Side(prefix, len(times), step.periods.of_job / 1000, run.job.changes), {
        "phases": _means([time.phases_us for time in times]),
        "breakdown": _means(list(map(_parts, times))),
        "operators": _operators(step),
        "kernels": {spot.name: spot.time_us for spot in kernels(step)},
        "collectives": dict(collectives),
    }


def _parts(time: RankTime) -> Times:
    busy = {
        "compute": time.compute_us,
        "overlapped_comm": time.overlapped_comm_us,
        "exposed_comm": time.exposed_comm_us,
    }
    return busy | {f"idle_{cause}": us for cause, us in time.idle_us.items()}


def _means(by_rank: list[Times]) -> Times:
    return {name: fmean(times[name] for times in by_rank) for name in by_rank[0]}


def _operators(step: TypicalStep) -> Times:
    job, nodes, work = step.job, step.job.nodes, step.schedule.timing.work
    gap, is_step = len(nodes.names), nodes.names_where(STEP_RECORD.search)
    launched = step.within(job.computing[nodes.parent[job.computing] != NO_ROW])
    launched = launched[~is_step[nodes.name[nodes.parent[launched]]]]
    totals = np.bincount(
        operators_of(nodes, launched), nodes.length[launched] * step.weights(launched), gap + 1
    ).astype(float)
    for own in nodes.by_rank:
        rows = step.within(own.start + np.flatnonzero(nodes.on_host[own]))
        pieces = split_by_owner(job, step.waits, rows)
        is_gap = (pieces.owner == NO_ROW) | is_step[nodes.name[pieces.owner]]
        times = (work[rows] * step.weights(rows))[pieces.place] * (pieces.end - pieces.start)
        totals += np.bincount(np.where(is_gap, gap, operators_of(nodes, pieces.owner)), times, gap + 1)
    found: Times = {}
    for name, total in zip((*nodes.names, "[host gap]"), totals.tolist(), strict=True):
        found[name] = found.get(name, 0) + total / len(job.ranks) / 1000
    return found


def _changes(a: Times, b: Times) -> list[Change]:
    """What takes no time is not there."""
    found = []
    for name in a | b:
        before, after = (round(times.get(name, 0), 3) or None for times in (a, b))
        if before or after:
            status = "came" if before is None else "went" if after is None else "stayed"
            found.append(Change(name, before, after, round((after or 0) - (before or 0), 3), status))
    return sorted(found, key=lambda change: (-abs(change.change_us), change.name))
