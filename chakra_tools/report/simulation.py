"""Compare ASTRA-sim's step with ours, by applying its rules and times to our replay one by one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.et.astra.ns3.running import Ns3Cost
from chakra_tools.et.astra.runnable import with_slots
from chakra_tools.job.job import Job
from chakra_tools.job.kinds import BROADCAST, TRANSFER_KINDS
from chakra_tools.job.replay.laws import require_kernels
from chakra_tools.job.replay.run import Run, window_of
from chakra_tools.job.replay.schedule import Schedule
from chakra_tools.notes import Note
from chakra_tools.predict.modelled_collectives import slowdowns
from chakra_tools.predict.speeds import rounded_ns
from chakra_tools.predict.target_hardware import recorded_sharing
from chakra_tools.results import Result

_MOST_KINDS_OF_CALL = 4  # that get a replay of their own
_WORTH_NAMING = 0.002  # of our step
_MICROSECOND = 1000


@dataclass
class Cause:
    cause: str  # steady_step, slots, compute, host, communication or unexplained
    text: str
    change_us: float  # what it adds to ASTRA-sim's step


@dataclass(repr=False)
class SimulationFigures(Result):
    step_us: float  # ours
    astra_sim_step_us: float
    change: float | None  # from ours to ASTRA-sim's, as a fraction
    step: int  # its number
    window_us: float  # when the last rank finishes all steps in our replay
    astra_sim_window_us: float
    causes: list[Cause]  # the largest first
    notes: list[Note]
    kind: str | None = None  # of that step, if it is a serving step or the job's steps differ in kind
    backend: str = "analytical"
    estimate: Ns3Cost | None = None  # what was said before a run of ns-3
    seconds: float | None = None  # that the run then took


class _CallTimes(NamedTuple):
    """Nanoseconds, for each of some comm ops."""

    ours: Array
    theirs: Array


class _Change(NamedTuple):
    cause: str
    text: str  # for calls, only their name
    run: Run  # with this change and all before it
    calls: _CallTimes | None = None


def compare_with_log(run: Run, logged: Schedule, notes: list[Note]) -> SimulationFigures:
    """Split the difference between ASTRA-sim's step and ours into causes.

    In `run`, as in the log, all ranks start together.
    """
    job = run.job
    require_kernels(job)
    ours_ns = run.periods().of_job
    theirs_ns = _step_ns(job, logged)
    causes = []
    previous_ns = ours_ns
    for cause, text, changed, calls in _from_ours_to_theirs(run, logged):
        step_ns = _step_ns(job, changed.schedule())
        text = text if calls is None else _how_calls_differ(text, calls, step_ns - previous_ns)
        causes.append(Cause(cause, text, (step_ns - previous_ns) / 1000))
        previous_ns = step_ns
    causes.append(Cause("unexplained", "what these do not explain", (theirs_ns - previous_ns) / 1000))

    named = [cause for cause in causes if abs(cause.change_us) * 1000 > _WORTH_NAMING * ours_ns]
    return SimulationFigures(
        step_us=ours_ns / 1000,
        astra_sim_step_us=theirs_ns / 1000,
        change=theirs_ns / ours_ns - 1 if ours_ns else None,
        step=job.steps.numbers[job.steps.typical],
        window_us=int(run.schedule().end.max()) / 1000,
        astra_sim_window_us=int(logged.end.max()) / 1000,
        causes=sorted(named, key=lambda cause: -abs(cause.change_us)),
        notes=notes,
        kind=job.steps.kind_at(),
    )


def _step_ns(job: Job, schedule: Schedule) -> float:
    return float(window_of(job, schedule).steps[:, job.steps.typical].max())


def _from_ours_to_theirs(run: Run, logged: Schedule) -> Iterator[_Change]:
    job = run.job
    yield _Change("steady_step", "it plays the steps once from an idle GPU, and we repeat one until it is steady", run)
    run = with_slots(_uncrowded(run), changed=False)
    text = "it runs one host, one compute and one communication node at a time, and no send waits"
    yield _Change("slots", text, run)

    on_host = job.nodes.on_host
    kernels = ~on_host & ~job.is_comm
    is_rounding = (np.abs(logged.timing.work - job.nodes.duration)[kernels] <= _MICROSECOND).all()
    how = "take whole microseconds" if is_rounding else "do not take their recorded times, as in roofline mode"
    for cause, text, rows in (
        ("compute", f"its kernels {how}", kernels),
        ("host", "its host nodes take whole microseconds", on_host),
    ):
        work = np.where(rows, logged.timing.work, run.timing.work)
        if (work != run.timing.work).any():
            run = replace(run, timing=replace(run.timing, work=work))
            yield _Change(cause, text, run)

    step_of = job.steps.of_node[job.comm_ops.node]
    in_step = (step_of == job.steps.typical) | (len(job.steps) == 1)
    if not in_step.all():
        run = _with_their_times(run, logged, np.flatnonzero(~in_step))
        yield _Change("communication", "the other steps' calls take other times, which moves this step's start", run)
    ours = run.timing.transfer + run.timing.work[job.comm_ops.node]
    theirs = logged.timing.transfer
    for name, calls in _kinds_of_call(job, np.flatnonzero(in_step), np.abs(theirs - ours)):
        run = _with_their_times(run, logged, calls)
        yield _Change("communication", name, run, _CallTimes(ours[calls], theirs[calls]))


def _uncrowded(run: Run) -> Run:
    """Take out of a prediction what each rank's comm ops cost each other, since in ASTRA-sim they run in turn."""
    if (sharing := recorded_sharing(run)) is None:
        return run
    always_full = sharing.links._replace(load=np.ones(len(sharing.slowdown)), switches=None)
    crowding = np.minimum(sharing.slowdown, slowdowns(run, always_full))
    return replace(run, timing=replace(run.timing, transfer=rounded_ns(run.timing.transfer / crowding)))


def _with_their_times(run: Run, logged: Schedule, calls: Array) -> Run:
    work = run.timing.work.copy()
    work[run.job.comm_ops.node[calls]] = 0
    transfer = run.timing.transfer.copy()
    transfer[calls] = logged.timing.transfer[calls]
    return replace(run, timing=replace(run.timing, work=work, transfer=transfer))


def _how_calls_differ(name: str, calls: _CallTimes, change_ns: float) -> str:
    """Give the calls' factor. If the step moves the other way, also give that of the calls which move it."""
    ours, theirs = calls
    text = f"{name} take {theirs.sum() / max(1, ours.sum()):.2f} times as long"
    if (theirs.sum() - ours.sum()) * np.sign(change_ns) >= 0:
        return text
    moving = np.sign(theirs - ours) == np.sign(change_ns)
    if not moving.any():
        return f"{text}, which changes what the step waits for"
    return f"{text} in all, but some take {theirs[moving].sum() / max(1, ours[moving].sum()):.2f} times as long"


def _kinds_of_call(job: Job, rows: Array, differences: Array) -> Iterator[tuple[str, Array]]:
    """Yield those of the comm ops that differ most, by their kind and the size of their group, and then all others."""
    by_name = defaultdict(list)
    for index in rows.tolist():
        comm = job.comm_ops.records[index]
        members = len(job.members.get(comm.group, ()))
        name = f"calls of {comm.kind}" + (f" among {members} ranks" if members else "")
        if comm.simulated.comm_type == BROADCAST:
            name = "calls that keep their measured time, waiting included,"
        elif comm.kind in TRANSFER_KINDS:
            name = "sends and receives"
        by_name[name].append(index)
    names = sorted(by_name, key=lambda name: -differences[by_name[name]].sum())
    for name in names[:_MOST_KINDS_OF_CALL]:
        yield name, np.array(by_name[name])
    if others := [index for name in names[_MOST_KINDS_OF_CALL:] for index in by_name[name]]:
        yield "the other collectives", np.array(others)
