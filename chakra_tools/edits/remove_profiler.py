"""Take the profiler's cost out of each host event."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from chakra_tools.edits.selection import require_our_graphs
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.profiler import CHEAP_MARGIN, CHEAP_OPERATORS, OUTER_WEIGHT, Overhead, weight_of
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW, Role
from chakra_tools.model.structure import Waits
from chakra_tools.model.tables import Array, is_any_of
from chakra_tools.notes import Notes
from chakra_tools.records import Profiling
from chakra_tools.replay.host_time import split_by_owner
from chakra_tools.replay.run import Run
from chakra_tools.text import ms

_REAL_WORK = 200  # nanoseconds that even an idle operator keeps
_MOST_SCALE = 4.0  # of the estimate; beyond it, what is left to take comes off all operators alike
_MOST_SLOWDOWN = 0.5  # of an operator's real work, by cold caches
_CLOSE = 0.005
_BLOCK = 200_000  # nodes at a time
_CALLS = Role.LAUNCH, Role.SYNC, Role.STREAM_WAIT, Role.EVENT_RECORD


class Removal(NamedTuple):
    run: Run
    scale: float  # of the estimate
    is_fitted: bool


class _Charges(NamedTuple):
    """For each stretch of a host node that lies within one event."""

    rows: slice
    place: Array  # its node, among `rows`
    length: Array
    charged: Array  # the share of its event's own time that the estimate calls the profiler's
    most: Array  # the share that can go
    computes: Array


def without_profiler(run: Run, step_time_us: float | None, notes: Notes) -> Removal:
    job = run.job
    require_our_graphs(job, "--without-profiler")
    if any(info.profiling.removed for info in job.infos):
        raise ChakraError("The profiler has already been taken out of these graphs.", "Leave --without-profiler out.")
    known = [info.profiling.unprofiled_step for info in job.infos if info.profiling.unprofiled_step]
    target = step_time_us * 1000 if step_time_us else float(np.median(known)) if known else None
    if target is None:
        _note_estimate(job, notes)
        return Removal(scaled_removal(run, 1.0), 1.0, False)
    charges = list(_charges(job))
    scale = _fit(run, charges, target)
    fitted = _removed(run, charges, scale)
    reached = fitted.periods().of_job
    notes.say("inferred", "profiler_fitted", f"the profiler's cost was fitted to an unprofiled step of {ms(target)}")
    if is_missed := abs(reached / target - 1) > 10 * _CLOSE:
        cause = "the profiled step is no longer" if reached < target else "the rest is not the host's to give"
        notes.say(
            "warning",
            "step_time_missed",
            f"without the profiler the step takes {ms(reached)}, not {ms(target)}: {cause}",
        )
    return Removal(fitted, scale, not is_missed)


def scaled_removal(run: Run, scale: float) -> Run:
    return _removed(run, _charges(run.job), scale)


def _note_estimate(job: Job, notes: Notes) -> None:
    how = "from operators that do no work; --step-time fits it to a measured step"
    if not any(info.overhead.is_measured for info in job.infos):
        how = "as Kineto's usual, since too few operators here do no work; --step-time fits it to a measured step"
    notes.say("guessed", "profiler_estimated", f"the profiler's cost was estimated {how}")


def _fit(run: Run, charges: list[_Charges], target: float) -> float:
    """Where the device sets the pace, the step time says nothing of the host, and the estimate stands."""

    def step_at(scale: float) -> float:
        return _removed(run, charges, scale).periods().of_job

    estimated = step_at(1.0)
    low, high = (0.0, 1.0) if estimated < target else (1.0, _MOST_SCALE + 1)
    limit = step_at(low if estimated < target else high)
    target = min(target, limit) if estimated < target else max(target, limit)
    scale, reached = 1.0, estimated
    for _ in range(16):
        if abs(reached - target) <= _CLOSE * target:
            break
        scale = (low + high) / 2
        reached = step_at(scale)
        low, high = (scale, high) if reached > target else (low, scale)
    return scale


def _removed(run: Run, charges: Iterable[_Charges], scale: float) -> Run:
    work, slowdown = run.timing.work.copy(), _MOST_SLOWDOWN * max(0.0, scale - _MOST_SCALE)
    for rows, place, length, charged, most, computes in charges:
        share = np.minimum(charged * min(scale, _MOST_SCALE), most)
        share += (1 - share) * slowdown * computes
        work[rows] -= np.minimum(
            work[rows], np.bincount(place, length * share, rows.stop - rows.start).astype(np.int64)
        )
    infos = [
        msgspec.structs.replace(info, profiling=Profiling(removed=True), overhead=Overhead()) for info in run.job.infos
    ]
    job = run.job.with_edge_kinds(run.job.edges.kind, infos=tuple(infos))
    return replace(run, job=job, timing=replace(run.timing, work=work))


def _charges(job: Job) -> Iterator[_Charges]:
    weights = [weight_of(call.types) * (CHEAP_MARGIN if call.name in CHEAP_OPERATORS else 1) for call in job.operators]
    waits, by_operator = Waits(job), np.array([*weights, weight_of("")])
    ranks = max(1, _BLOCK * len(job.ranks) // len(job.nodes))
    for first in range(0, len(job.ranks), ranks):
        yield _of_ranks(job, waits, by_operator, range(first, min(first + ranks, len(job.ranks))))


def _of_ranks(job: Job, waits: Waits, weights: Array, indexes: range) -> _Charges:
    """Time outside all events has an owner of its own on each rank, after the nodes."""
    nodes, rows = job.nodes, slice(int(job.nodes.first[indexes.start]), int(job.nodes.first[indexes.stop]))
    count, rank = rows.stop - rows.start, nodes.lanes.rank_index[nodes.lane[rows]] - indexes.start
    host = np.flatnonzero(nodes.on_host[rows])
    pieces = split_by_owner(job, waits, host + rows.start)
    place = host[pieces.place]
    owner = np.where(pieces.owner == NO_ROW, count + rank[place], pieces.owner - rows.start)
    length = (pieces.end - pieces.start) * nodes.duration[rows][place]
    own_time = np.maximum(np.bincount(owner, length, count + len(indexes)), 1)

    infos, role, parent = job.infos[indexes.start : indexes.stop], nodes.role[rows], nodes.parent[rows]
    event, argument = np.array([info.overhead[:2] for info in infos], dtype=float).T
    is_operator = nodes.on_host[rows] & is_any_of(role, Role.OPERATOR, Role.ANNOTATION)
    around = np.where(parent == NO_ROW, count + rank, parent - rows.start)[is_operator]
    charge = np.bincount(around, (event / 2 + OUTER_WEIGHT * argument)[rank[is_operator]], len(own_time)).astype(float)
    charge[:count] += is_operator * (event[rank] / 2 + argument[rank] * weights[nodes.operator[rows]])
    charge[:count] += is_any_of(role, *_CALLS) * event[rank]

    # Python runs between operators, so its frames are shared out over that time.
    in_python = np.append(role == Role.ANNOTATION, np.ones(len(indexes), dtype=bool)) * own_time
    rank = np.append(rank, np.arange(len(indexes)))
    frames = np.array([info.profiling.frames * info.overhead.frame for info in infos])
    charge += in_python * (frames / np.bincount(rank, in_python))[rank]
    computes = np.append(role == Role.OPERATOR, np.zeros(len(indexes), dtype=bool))
    most = np.maximum(0, 1 - _REAL_WORK / own_time)
    return _Charges(rows, place, length, (charge / own_time)[owner], most[owner], computes[owner])
