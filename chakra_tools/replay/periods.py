"""The step time: the period from the end of one step to the end of the next."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import NamedTuple

import numpy as np

from chakra_tools.errors import ChakraError, require
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import CPU_DEVICE, NO_ROW, Role
from chakra_tools.model.tables import Array, positions_in, rows_where
from chakra_tools.replay.schedule import NEVER, Replayer, StartTimes
from chakra_tools.replay.timing import Timing
from chakra_tools.text import rank_list

_MOST_REPEATS = 32


class Carry(NamedTuple):
    """How a step that is played behind itself holds up its next turn."""

    held_by: Array  # for each node of the release: the node of the turn before that it waits for
    earlier_by: Array  # how much earlier that node ended then


@dataclass(frozen=True, eq=False)
class Periods:
    """Each rank's typical step, and the replay that shows it. An even number of steps has two in the middle."""

    replayer: Replayer
    release: StartTimes
    steps: Array  # by rank index: two places in `Steps.numbers`, which may be the same
    start: Array  # by rank index, for both
    end: Array
    carry: Carry | None = None  # None unless a step was played behind itself
    of_all_steps: Array | None = None  # by rank index, the period of each step but the first; None if it was

    @property
    def of_ranks(self) -> Array:
        found: Array = (self.end - self.start).mean(axis=1)
        return found

    @property
    def slowest(self) -> int:
        return int(self.of_ranks.argmax())

    @property
    def of_job(self) -> float:
        return float(self.of_ranks.max())


def step_index_of(job: Job, number: int | None) -> int | None:
    if number is None:
        return None
    require(isinstance(number, Integral), "step", number, "a step's number")
    if number not in job.steps.numbers:
        raise ChakraError(f"The job has no step {number}.", f"Its steps are {rank_list(job.steps.numbers)}.")
    return job.steps.numbers.index(number)


def step_ends(job: Job, ends_of_tails: Array, durations: Array) -> Array:
    """By rank index and step. `durations` are of all nodes."""
    steps = job.steps
    ends = ends_of_tails - np.rint(durations[steps.tails] * (1 - steps.tail_inside)).astype(np.int64)
    rows = steps.tails[steps.tail_ends_step]
    found = np.zeros((len(job.ranks), len(steps)), np.int64)
    np.maximum.at(found, (job.nodes.rank_index(rows), steps.of_node[rows]), ends[steps.tail_ends_step])
    return np.maximum.accumulate(found, axis=1)


def time_steps(job: Job, timing: Timing, replayer_of: Callable[[Timing], Replayer], step: int | None = None) -> Periods:
    """`step` is a place in `Steps.numbers`. The first step has none before it, so it is played behind itself."""
    if len(job.steps) == 1 or step == 0:
        return _behind_itself(job, _first_step_alone(job, timing), replayer_of)
    replayer, release = replayer_of(timing), StartTimes(job.offsets)
    ends = step_ends(job, replayer.ends(release, job.steps.tails), timing.work)
    if step is None:
        by_period = np.argsort(np.diff(ends, axis=1), axis=1, kind="stable") + 1
        typical = by_period[:, [(len(job.steps) - 2) // 2, (len(job.steps) - 1) // 2]]
    else:
        typical = np.full((len(job.ranks), 2), step)
    start, end = (np.take_along_axis(ends, places, axis=1) for places in (typical - 1, typical))
    return Periods(replayer, release, typical, start, end, of_all_steps=np.diff(ends, axis=1))


def _first_step_alone(job: Job, timing: Timing) -> Timing:
    """All else takes no time: what was left of the step before is now this step's own last turn."""
    steps, outside = job.steps, job.steps.of_node != 0
    overhanging = steps.tail_inside < 1
    if not (overhanging.any() or outside[job.comm_ops.node].any() or timing.work[outside].any()):
        return timing
    work, rows = np.where(outside, 0, timing.work), steps.tails[overhanging]
    work[rows] = np.rint(work[rows] * steps.tail_inside[overhanging])
    transfer = np.where(outside[job.comm_ops.node], 0, timing.transfer)
    return replace(timing, work=work, transfer=transfer, lag=np.where(outside[job.edges.target], 0, timing.lag))


class _Turns:
    """Each thread and stream starts a turn when it has ended the one before. Other tools' ranks do so as a whole."""

    def __init__(self, job: Job, timing: Timing) -> None:
        nodes, steps = job.nodes, job.steps
        own = steps.of_node[steps.tails] == 0
        self.exits, self.ends_step = steps.tails[own], steps.tail_ends_step[own]
        self.rank_of_exit = nodes.rank_index(self.exits)
        firsts = rows_where(job.previous == NO_ROW)
        firsts = firsts[(nodes.role[firsts] != Role.END) & _is_serial(job, firsts)]
        # A stall in front of a stream's first kernel may itself be the step before, at work unrecorded.
        heads = job.stall_before(nodes.off_host)
        leading = np.flatnonzero(job.previous[heads] == NO_ROW)
        stalled = nodes.off_host[leading[positions_in(firsts, heads[leading]) != NO_ROW]]
        entries = np.concatenate([firsts[nodes.on_host[firsts]], stalled[nodes.role[stalled] != Role.STALL]])
        queues = np.where(job.is_ours[nodes.lanes.rank_index], np.arange(len(nodes.lanes.number)), NO_ROW)
        queues = np.where(queues == NO_ROW, job.main_lanes[nodes.lanes.rank_index], queues)
        self.queue_of_exit, self.queues = queues[nodes.lane[self.exits]], len(queues)
        self.entries = entries[np.bincount(self.queue_of_exit, minlength=self.queues)[queues[nodes.lane[entries]]] > 0]
        self.queue_of_entry = queues[nodes.lane[self.entries]]
        heads = positions_in(nodes.off_host, job.stall_before(self.entries))
        self.lag = np.append(timing.queue_lag, 0)[heads]
        self.together = np.zeros(len(job.ranks), np.int64)

    def last_exits(self, ends: Array) -> Array:
        """For each entry: the place among `exits` of the node that it waits for."""
        last = np.zeros(self.queues, np.int64)
        order = np.argsort(ends, kind="stable")
        last[self.queue_of_exit[order]] = order
        found: Array = last[self.queue_of_entry]
        return found

    def after(self, ends: Array) -> StartTimes:
        return StartTimes(self.together, self.entries, ends[self.last_exits(ends)] + self.lag)

    def most_of_each_rank(self, values: Array, among: Array | slice = slice(None)) -> Array:
        found = np.full(len(self.together), NEVER)
        np.maximum.at(found, self.rank_of_exit[among], values[among])
        return found.clip(min=0)


def _is_serial(job: Job, rows: Array) -> Array:
    """A CPU backend's calls, and calls with no kernel, do not queue behind those of the step before."""
    nodes = job.nodes
    is_unqueued = (nodes.role[rows] == Role.MARK) & (nodes.length[rows] == 0)
    found: Array = ~is_unqueued & (nodes.lanes.device[nodes.lane[rows]] != CPU_DEVICE)
    return found


def _behind_itself(job: Job, timing: Timing, replayer_of: Callable[[Timing], Replayer]) -> Periods:
    """Ranks start together, as their skew is the profiler's. A rank's period is that of its slowest lane."""
    replayer, turns = replayer_of(timing), _Turns(job, timing)
    release = StartTimes(turns.together)
    ends = [replayer.ends(release, turns.exits)]
    while not _is_steady(ends) and len(ends) <= _MOST_REPEATS:
        release = turns.after(ends[-1])
        ends.append(replayer.ends(release, turns.exits))
    span = 1 if _is_steady(ends) else _MOST_REPEATS // 2  # periods can also alternate
    period = turns.most_of_each_rank((ends[-1] - ends[-1 - span]) // span)
    end = np.repeat(turns.most_of_each_rank(ends[-1], turns.ends_step), 2).reshape(-1, 2)
    last = turns.last_exits(ends[-2])
    carry = Carry(turns.exits[last], (ends[-1] - ends[-2])[last])
    return Periods(replayer, release, np.zeros_like(end), end - period[:, None], end, carry)


def _is_steady(ends: list[Array]) -> bool:
    """All moved on alike in the last turn, or each as it did in the turn before."""
    if len(ends) < 2:
        return False
    growth = ends[-1] - ends[-2]
    return bool((growth == growth[:1]).all() or (len(ends) > 2 and (growth == ends[-2] - ends[-3]).all()))
