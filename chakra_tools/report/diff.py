"""Compare the typical steps of two jobs, and decide whether the second is slower.

Times are microseconds, for one rank on average.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean, median, median_high, median_low
from typing import NamedTuple

import numpy as np

from chakra_tools.hardware.cluster import gpu_in
from chakra_tools.job.job import Job
from chakra_tools.job.kinds import NO_ROW, STEP_RECORD
from chakra_tools.job.replay.host_time import split_by_owner
from chakra_tools.job.replay.laws import require_kernels
from chakra_tools.job.replay.measured import is_traced
from chakra_tools.job.replay.periods import step_index_of
from chakra_tools.job.replay.rank_work import CLEARLY_SLOWER, GARBAGE_COLLECTION, PAUSE, rank_work
from chakra_tools.job.replay.run import Run
from chakra_tools.job.structure import operators_of
from chakra_tools.notes import Note, Notes
from chakra_tools.predict.edits.profiler import profiler_share
from chakra_tools.report.breakdown import RankTime, break_down
from chakra_tools.report.communication import traffic_by_group
from chakra_tools.report.critical_path import HOST_GAP
from chakra_tools.report.hot_spots import kernels
from chakra_tools.report.typical_step import TypicalStep
from chakra_tools.results import Result
from chakra_tools.text import percent, rank_list, rough_ms, short

_UNLIKE_PROFILERS = 0.1  # of the step
_WORTH_NAMING = 0.02  # of the step
Times = dict[str, float]  # microseconds, by name


# The check for CI


@dataclass
class Regression:
    ok: bool
    outcome: str  # within_limit, within_spread, slower or not_comparable
    limit: float  # as a fraction of A's step
    text: str


def judge(diff: Diff, a: Job, b: Job, limit: float) -> Regression:
    """Decide whether job B is slower than job A by more than `limit`, a fraction.

    If the profiler takes different shares of their steps, the answer must be the same with it and without it.
    """
    if obstacles := list(_obstacles(diff, a, b)):
        return Regression(False, "not_comparable", limit, f"A and B cannot be compared: {'; '.join(obstacles)}.")
    assert diff.change is not None
    change = f"B's step changed by {percent(diff.change)}"
    allowed = f"the limit of {limit * 100:g}%"
    if any(note.key == "profilers_differ" for note in diff.notes) and is_traced(a) and is_traced(b):
        unprofiled_change = (1 + diff.change) * (1 - diff.b.profiler_share) / (1 - diff.a.profiler_share) - 1
        change += f", and by about {percent(unprofiled_change)} without the profiler"
        if (diff.change <= limit) != (unprofiled_change <= limit):
            text = f"A and B cannot be compared: {change}, so the profiler's cost decides whether it is past {allowed}."
            return Regression(False, "not_comparable", limit, text)
    if diff.change <= limit:
        return Regression(True, "within_limit", limit, f"{change}, which is within {allowed}.")
    spreads = f"A's steps take {_spread(diff.a)}, and B's {_spread(diff.b)}"
    if diff.b.step_spread_us[0] <= diff.a.step_spread_us[1]:
        text = f"{change}, past {allowed} but within the steps' own spread: {spreads}. Trace more steps."
        return Regression(True, "within_spread", limit, text)
    if min(len(a.steps), len(b.steps)) < 3:  # the first step has none before it, and is not counted
        spreads = "too few steps were traced to know their spread"
    return Regression(False, "slower", limit, f"{change}, past {allowed}; {spreads}.")


def _spread(side: Side) -> str:
    low_us, high_us = side.step_spread_us
    return f"{rough_ms(low_us * 1000)} to {rough_ms(high_us * 1000)}"


def _obstacles(diff: Diff, a: Job, b: Job) -> Iterator[str]:
    if not diff.a.step_us or not diff.b.step_us:
        yield "a step takes no time"
    if a.ranks != b.ranks:
        yield f"A has ranks {short(rank_list(a.ranks))}, and B has {short(rank_list(b.ranks))}"
    elif (a.infos[0].world_size or len(a.ranks)) != (b.infos[0].world_size or len(b.ranks)):
        yield "they are parts of jobs of different sizes"
    if (a.steps.marked_by == "window") != (b.steps.marked_by == "window"):
        unmarked = "A" if a.steps.marked_by == "window" else "B"
        yield f"nothing marks the steps of {unmarked}, so its step is its whole trace"
    if difference := _unlike_kinds(a, b):
        yield difference
    if not (is_traced(a) and is_traced(b)):  # a prediction is meant to differ
        return
    if bool(len(a.computing)) != bool(len(b.computing)):
        yield f"only {'A' if len(a.computing) else 'B'} has kernels"
    gpu_a = _gpu_name(a)
    gpu_b = _gpu_name(b)
    if gpu_a and gpu_b and gpu_a != gpu_b:
        yield f"A ran on {short(gpu_a)}, and B on {short(gpu_b)}"


def _unlike_kinds(a: Job, b: Job, index_a: int | None = None, index_b: int | None = None) -> str:
    """Say so if the two steps, by default the typical ones, are of unlike kinds."""
    kind_a = a.steps.kind_at(index_a)
    kind_b = b.steps.kind_at(index_b)
    return f"A's step is of the kind {kind_a}, and B's {kind_b}" if kind_a and kind_b and kind_a != kind_b else ""


def _gpu_name(job: Job) -> str:
    info = job.infos[0]
    gpu, _ = gpu_in(info.machine, info.devices)
    if gpu:
        return gpu.name
    return str(info.devices[0].get("name", "")) if info.devices else ""


# The comparison


@dataclass
class Side:
    prefix: str
    ranks: int
    step_us: float
    changes: list[str]  # with any, it is a prediction
    step_spread_us: list[float]  # from the first to the last decile of its steps
    profiler_share: float = 0.0  # of the step: what --without-profiler takes off it


@dataclass
class TimeChange:
    name: str
    a_us: float | None  # None where that job has no such thing
    b_us: float | None
    change_us: float
    status: str  # came, went or stayed


@dataclass
class RankChange:
    """Ranks whose own work changed much more than the others'."""

    ranks: list[int]
    part: str  # device or host
    ratio: float  # B's time over A's
    others_ratio: float


@dataclass(repr=False)
class Diff(Result):
    """The differences between two jobs. Each list has the largest change first."""

    a: Side
    b: Side
    change_us: float
    change: float | None  # as a fraction of a's step
    phases: list[TimeChange]
    breakdown: list[TimeChange]
    operators: list[TimeChange]  # their own time on the host, and that of the kernels they launch
    kernels: list[TimeChange]
    collectives: list[TimeChange]  # their transfer
    notes: list[Note]
    waiting: list[TimeChange] = field(default_factory=list)  # for other ranks, in each collective
    ranks_that_changed: list[RankChange] = field(default_factory=list)
    regression: Regression | None = None  # where a limit was given


class _Summary(NamedTuple):
    side: Side
    tables: dict[str, Times]
    work_ns: dict[str, dict[int, float]]  # by "device" or "host", and then by rank
    length_ns: float  # of the step that the tables show
    why_not_steady: str


def _tables_disagree(a: _Summary, b: _Summary) -> bool:
    """Tell whether the tables' steps differ by another time than the steady ones."""
    unexplained_us = (b.length_ns - a.length_ns) / 1000 - (b.side.step_us - a.side.step_us)
    return abs(unexplained_us) > _WORTH_NAMING * a.side.step_us


def compare(prefixes: tuple[str, str], runs: tuple[Run, Run], step_numbers: tuple[int | None, int | None]) -> Diff:
    both_traced = all(is_traced(run.job) for run in runs)  # one table must not mix measured and predicted times
    indexes = [step_index_of(run.job, number) for run, number in zip(runs, step_numbers, strict=True)]
    a = _summary(prefixes[0], runs[0], both_traced, indexes[0])
    b = _summary(prefixes[1], runs[1], both_traced, indexes[1])
    notes = Notes()

    share_a = a.side.profiler_share
    share_b = b.side.profiler_share
    if abs(share_a - share_b) > _UNLIKE_PROFILERS:
        text = f"the profiler is about {share_a:.0%} of the first step and {share_b:.0%} of the second"
        notes.say("warning", "profilers_differ", f"{text}, so some of the change may be the profiler's")
    if difference := _unlike_kinds(runs[0].job, runs[1].job, *indexes):
        notes.say("warning", "kinds_differ", difference)
    for label, summary in (("A", a), ("B", b)) if _tables_disagree(a, b) else ():
        if summary.why_not_steady:
            text = f"{label}'s step time is that of a steady run. In its trace, and so in the tables, the step takes "
            notes.say("warning", "not_steady", f"{text}{rough_ms(summary.length_ns)}: {summary.why_not_steady}")
    for prefix, run in zip(prefixes, runs, strict=True):
        for note in run.job.notes:
            text = str(note).removeprefix(f"{note.kind}: ")
            notes.say(note.kind, note.key, f"{prefix}: {text}")
    return Diff(
        a=a.side,
        b=b.side,
        change_us=b.side.step_us - a.side.step_us,
        change=b.side.step_us / a.side.step_us - 1 if a.side.step_us else None,
        **{table: _changes(a.tables[table], b.tables[table]) for table in a.tables},
        ranks_that_changed=[change for part in a.work_ns for change in _rank_changes(a, b, part)],
        notes=list(notes),
        regression=None,
    )


def _summary(prefix: str, run: Run, is_measured: bool, step_index: int | None) -> _Summary:
    job = run.job
    require_kernels(job)
    periods = run.periods(step_index)
    step = TypicalStep.measured(job, periods.step_index) if is_measured else TypicalStep.steady(job, periods)
    times = break_down(step)
    transfer: Times = defaultdict(float)
    waiting: Times = defaultdict(float)
    for traffic in traffic_by_group(step):
        group = traffic.description if traffic.description not in ("", "undefined") else traffic.group
        name = f"{traffic.kind} in {group}" if group else traffic.kind
        transfer[name] += traffic.transfer_us * traffic.callers / len(times)
        waiting[name] += traffic.waiting_us * traffic.callers / len(times)
    tables = {
        "phases": _means([time.phases_us for time in times]),
        "breakdown": _means(list(map(_parts, times))),
        "operators": _operators(step),
        "kernels": {spot.name: spot.time_us for spot in kernels(step)},
        "collectives": dict(transfer),
        "waiting": dict(waiting),
    }
    of_its_kind = list(job.steps.kinds[0].steps if job.steps.kinds else range(len(job.steps)))
    if step_index is not None:
        of_its_kind = [step_index]
    work_ns = {
        part: dict(zip(job.ranks, np.median(by_step[:, of_its_kind], axis=1).tolist(), strict=True))
        for part, by_step in rank_work(job, run.timing, step.pauses)._asdict().items()
    }
    step_us = periods.of_job / 1000
    spread_us = [step_us * factor for factor in (job.steps.spread if step_index is None else (1, 1))]
    side = Side(prefix, len(times), step_us, job.changes, spread_us, profiler_share(run, step_index, periods.of_job))
    return _Summary(side, tables, work_ns, step.length_ns, step.why_not_steady(periods.of_job) if is_measured else "")


def _rank_changes(a: _Summary, b: _Summary, part: str) -> Iterator[RankChange]:
    """Yield the ranks that got slower than the rest did, and those that got faster."""
    before = a.work_ns[part]
    after = b.work_ns[part]
    ratios = {rank: after[rank] / before[rank] for rank in before if before[rank] and after.get(rank)}
    if len(ratios) < 2:
        return
    middle = median_low(ratios.values()), median_high(ratios.values())
    usual = min(middle, key=lambda ratio: abs(math.log(ratio)))
    least_ns = _WORTH_NAMING * min(a.side.step_us, b.side.step_us) * 1000
    notable = [rank for rank in ratios if abs(after[rank] - usual * before[rank]) > least_ns]
    slower = [rank for rank in notable if ratios[rank] > usual * CLEARLY_SLOWER]
    faster = [rank for rank in notable if ratios[rank] < usual / CLEARLY_SLOWER]
    for ranks in (slower, faster):
        if ranks:
            yield RankChange(ranks, part, median(ratios[rank] for rank in ranks), usual)


def _parts(time: RankTime) -> Times:
    busy = {
        "compute": time.compute_us,
        "overlapped_comm": time.overlapped_comm_us,
        "exposed_comm": time.exposed_comm_us - time.waiting_us,
        "waiting": time.waiting_us,
    }
    return busy | {f"idle_{cause}": us for cause, us in time.idle_us.items()}


def _means(by_rank: list[Times]) -> Times:
    return {name: fmean(times[name] for times in by_rank) for name in by_rank[0]}


def _operators(step: TypicalStep) -> Times:
    job = step.job
    nodes = job.nodes
    work = step.schedule.timing.work
    names = (*nodes.names, HOST_GAP, PAUSE, GARBAGE_COLLECTION)
    gap, pause, collection = range(len(nodes.names), len(names))
    is_step = nodes.names_where(STEP_RECORD.search)

    launched = step.within(job.computing[nodes.parent[job.computing] != NO_ROW])
    launched = launched[~is_step[nodes.name[nodes.parent[launched]]]]
    totals = np.bincount(operators_of(nodes, launched), nodes.length[launched], len(names)).astype(float)
    name_of_pause = np.append(np.where(step.pauses.is_collection, collection, pause), NO_ROW)
    for rank_rows in nodes.by_rank:
        rows = step.within(rank_rows.start + np.flatnonzero(nodes.on_host[rank_rows]))
        pieces = split_by_owner(job, step.waits, rows)
        is_gap = (pieces.owner == NO_ROW) | is_step[nodes.name[pieces.owner]]
        name = np.where(is_gap, gap, operators_of(nodes, pieces.owner))
        pauses = step.pauses.index_of(rows[pieces.place], pieces.owner)
        name = np.where(pauses == NO_ROW, name, name_of_pause[pauses])
        totals += np.bincount(name, work[rows][pieces.place] * (pieces.end - pieces.start), len(names))

    times_us: Times = {}
    for text, total in zip(names, totals.tolist(), strict=True):
        times_us[text] = times_us.get(text, 0) + total / len(job.ranks) / 1000
    return times_us


def _changes(a: Times, b: Times) -> list[TimeChange]:
    """Return the change of each item. One that takes no time counts as absent."""
    changes = []
    for name in a | b:
        before = round(a.get(name, 0), 3) or None
        after = round(b.get(name, 0), 3) or None
        if before or after:
            status = _status(before, after)
            changes.append(TimeChange(name, before, after, round((after or 0) - (before or 0), 3), status))
    return sorted(changes, key=lambda change: (-abs(change.change_us), change.name))


def _status(before: float | None, after: float | None) -> str:
    if before is None:
        return "came"
    return "went" if after is None else "stayed"
