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
    first, first_times = _summary(prefixes[0], runs[0])
    second, second_times = _summary(prefixes[1], runs[1])
    notes = Notes()
    first_share = profiler_share(runs[0].job.infos)
    second_share = profiler_share(runs[1].job.infos)
    if abs(first_share - second_share) > _UNLIKE_PROFILERS:
        text = f"the profiler is about {first_share:.0%} of the first step and {second_share:.0%} of the second"
        notes.say("warning", "profilers_differ", f"{text}, so some of the change may be the profiler's")
    for prefix, run in zip(prefixes, runs, strict=True):
        for note in run.job.notes:
            text = str(note).removeprefix(f"{note.kind}: ")
            notes.say(note.kind, note.key, f"{prefix}: {text}")
    return Diff(
        a=first,
        b=second,
        change_us=second.step_us - first.step_us,
        change=second.step_us / first.step_us - 1 if first.step_us else None,
        **{table: _changes(first_times[table], second_times[table]) for table in first_times},
        notes=list(notes),
    )


def _summary(prefix: str, run: Run) -> tuple[Side, dict[str, Times]]:
    step = TypicalStep(run, None)
    times = break_down(step)
    collectives: Times = defaultdict(float)
    for traffic in traffic_by_group(step):
        group = traffic.description if traffic.description not in ("", "undefined") else traffic.group
        name = f"{traffic.kind} in {group}" if group else traffic.kind
        collectives[name] += (traffic.waiting_us + traffic.transfer_us) * traffic.callers / len(times)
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
    job = step.job
    nodes = step.job.nodes
    work = step.schedule.timing.work
    gap = len(nodes.names)
    is_step = nodes.names_where(STEP_RECORD.search)
    launched = step.within(job.computing[nodes.parent[job.computing] != NO_ROW])
    launched = launched[~is_step[nodes.name[nodes.parent[launched]]]]
    totals = np.bincount(
        operators_of(nodes, launched), nodes.length[launched] * step.weights(launched), gap + 1
    ).astype(float)
    for rank_rows in nodes.by_rank:
        rows = step.within(rank_rows.start + np.flatnonzero(nodes.on_host[rank_rows]))
        pieces = split_by_owner(job, step.waits, rows)
        is_gap = (pieces.owner == NO_ROW) | is_step[nodes.name[pieces.owner]]
        times = (work[rows] * step.weights(rows))[pieces.place] * (pieces.end - pieces.start)
        totals += np.bincount(np.where(is_gap, gap, operators_of(nodes, pieces.owner)), times, gap + 1)
    times_us: Times = {}
    for name, total in zip((*nodes.names, "[host gap]"), totals.tolist(), strict=True):
        times_us[name] = times_us.get(name, 0) + total / len(job.ranks) / 1000
    return times_us


def _changes(a: Times, b: Times) -> list[Change]:
    """Return the change of each item. One that takes no time counts as absent."""
    changes = []
    for name in a | b:
        before = round(a.get(name, 0), 3) or None
        after = round(b.get(name, 0), 3) or None
        if before or after:
            status = _status(before, after)
            changes.append(Change(name, before, after, round((after or 0) - (before or 0), 3), status))
    return sorted(changes, key=lambda change: (-abs(change.change_us), change.name))


def _status(before: float | None, after: float | None) -> str:
    if before is None:
        return "came"
    return "went" if after is None else "stayed"
