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
    """How a step that is played again and again holds up its own next turn."""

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
        periods: Array = (self.end - self.start).mean(axis=1)
        return periods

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
    """Return when each step ends, by rank index and step. `durations` has an item for each node."""
    steps = job.steps
    ends = ends_of_tails - np.rint(durations[steps.tails] * (1 - steps.tail_inside)).astype(np.int64)
    rows = steps.tails[steps.tail_ends_step]
    latest = np.zeros((len(job.ranks), len(steps)), np.int64)
    np.maximum.at(latest, (job.nodes.rank_index(rows), steps.of_node[rows]), ends[steps.tail_ends_step])
    return np.maximum.accumulate(latest, axis=1)


def time_steps(job: Job, timing: Timing, replayer_of: Callable[[Timing], Replayer], step: int | None = None) -> Periods:
    """`step` is an index into `Steps.numbers`. The first step has none before it, so it is played after itself."""
    if len(job.steps) == 1 or step == 0:
        return _behind_itself(job, _first_step_alone(job, timing), replayer_of)
    replayer = replayer_of(timing)
    release = StartTimes(job.offsets)
    ends = step_ends(job, replayer.ends(release, job.steps.tails), timing.work)
    if step is None:
        by_period = np.argsort(np.diff(ends, axis=1), axis=1, kind="stable") + 1
        typical = by_period[:, [(len(job.steps) - 2) // 2, (len(job.steps) - 1) // 2]]
    else:
        typical = np.full((len(job.ranks), 2), step)
    start = np.take_along_axis(ends, (typical - 1), axis=1)
    end = np.take_along_axis(ends, typical, axis=1)
    return Periods(replayer, release, typical, start, end, of_all_steps=np.diff(ends, axis=1))


def _first_step_alone(job: Job, timing: Timing) -> Timing:
    """Return a timing in which only the first step takes time, so that it can be played after itself."""
    steps = job.steps
    outside = job.steps.of_node != 0
    overhanging = steps.tail_inside < 1
    if not (overhanging.any() or outside[job.comm_ops.node].any() or timing.work[outside].any()):
        return timing
    work = np.where(outside, 0, timing.work)
    rows = steps.tails[overhanging]
    work[rows] = np.rint(work[rows] * steps.tail_inside[overhanging])
    transfer = np.where(outside[job.comm_ops.node], 0, timing.transfer)
    return replace(timing, work=work, transfer=transfer, lag=np.where(outside[job.edges.target], 0, timing.lag))


class _Turns:
    """Each thread and stream starts a turn when it has ended the one before. Other tools' ranks do so as a whole."""

    def __init__(self, job: Job, timing: Timing) -> None:
        nodes = job.nodes
        steps = job.steps
        is_of_first_step = steps.of_node[steps.tails] == 0
        self.exits = steps.tails[is_of_first_step]  # the last nodes of a turn
        self.ends_step = steps.tail_ends_step[is_of_first_step]
        self.rank_of_exit = nodes.rank_index(self.exits)

        # A queue is a lane in our graphs, and a whole rank in another tool's.
        lanes = nodes.lanes
        self.queues = len(lanes.number)
        queue_of_lane = np.where(
            job.is_ours[lanes.rank_index], np.arange(self.queues), job.main_lanes[lanes.rank_index]
        )
        self.queue_of_exit = queue_of_lane[nodes.lane[self.exits]]
        has_exit = np.bincount(self.queue_of_exit, minlength=self.queues) > 0

        entries = _first_nodes_of_lanes(job)
        self.entries = entries[has_exit[queue_of_lane[nodes.lane[entries]]]]  # the first nodes of a turn
        self.queue_of_entry = queue_of_lane[nodes.lane[self.entries]]
        heads = positions_in(nodes.off_host, job.stall_before(self.entries))
        self.lag = np.append(timing.queue_lag, 0)[heads]  # a host node has none
        self.together = np.zeros(len(job.ranks), np.int64)

    def last_exits(self, ends: Array) -> Array:
        """Return, for each entry, the index among `exits` of the node that it waits for."""
        last = np.zeros(self.queues, np.int64)
        order = np.argsort(ends, kind="stable")
        last[self.queue_of_exit[order]] = order
        last_exits: Array = last[self.queue_of_entry]
        return last_exits

    def after(self, ends: Array) -> StartTimes:
        return StartTimes(self.together, self.entries, ends[self.last_exits(ends)] + self.lag)

    def most_of_each_rank(self, values: Array, among: Array | slice = slice(None)) -> Array:
        greatest = np.full(len(self.together), NEVER)
        np.maximum.at(greatest, self.rank_of_exit[among], values[among])
        return greatest.clip(min=0)


def _first_nodes_of_lanes(job: Job) -> Array:
    """A stall in front of a stream's first kernel is skipped, since it may be the step before at work."""
    nodes = job.nodes
    firsts = rows_where(job.previous == NO_ROW)
    firsts = firsts[(nodes.role[firsts] != Role.END) & _is_serial(job, firsts)]
    heads = job.stall_before(nodes.off_host)
    leading = np.flatnonzero(job.previous[heads] == NO_ROW)
    on_streams = nodes.off_host[leading[positions_in(firsts, heads[leading]) != NO_ROW]]
    return np.concatenate([firsts[nodes.on_host[firsts]], on_streams[nodes.role[on_streams] != Role.STALL]])


def _is_serial(job: Job, rows: Array) -> Array:
    """A CPU backend's comm ops, and those with no kernel, do not queue behind those of the step before."""
    nodes = job.nodes
    is_unqueued = (nodes.role[rows] == Role.MARK) & (nodes.length[rows] == 0)
    is_serial: Array = ~is_unqueued & (nodes.lanes.device[nodes.lane[rows]] != CPU_DEVICE)
    return is_serial


def _behind_itself(job: Job, timing: Timing, replayer_of: Callable[[Timing], Replayer]) -> Periods:
    """Play the first step again and again until its period is steady.

    The ranks start together, since their skew comes from the profiler. A rank's period is that of its slowest lane.
    """
    replayer = replayer_of(timing)
    turns = _Turns(job, timing)
    release = StartTimes(turns.together)
    ends = [replayer.ends(release, turns.exits)]
    while not _is_steady(ends) and len(ends) <= _MOST_REPEATS:
        release = turns.after(ends[-1])
        ends.append(replayer.ends(release, turns.exits))
    turns_averaged = 1 if _is_steady(ends) else _MOST_REPEATS // 2  # periods can also alternate
    period = turns.most_of_each_rank((ends[-1] - ends[-1 - turns_averaged]) // turns_averaged)
    end = np.repeat(turns.most_of_each_rank(ends[-1], turns.ends_step), 2).reshape(-1, 2)
    last = turns.last_exits(ends[-2])
    carry = Carry(turns.exits[last], (ends[-1] - ends[-2])[last])
    return Periods(
        replayer=replayer, release=release, steps=np.zeros_like(end), start=end - period[:, None], end=end, carry=carry
    )


def _is_steady(ends: list[Array]) -> bool:
    """Tell whether all lanes advanced equally in the last turn, or each as much as in the turn before."""
    if len(ends) < 2:
        return False
    growth = ends[-1] - ends[-2]
    if (growth == growth[:1]).all():
        return True
    return len(ends) > 2 and bool((growth == ends[-2] - ends[-3]).all())
