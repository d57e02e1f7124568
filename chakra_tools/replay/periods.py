"""The step time: the period at which one step repeats when it is played again and again.

That period cannot fall when any part of the step gets slower, which a median over unlike steps can.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np

from chakra_tools.errors import ChakraError, require
from chakra_tools.model.job import Job
from chakra_tools.model.tables import Array
from chakra_tools.replay.schedule import Replayer, StartTimes
from chakra_tools.replay.timing import Timing
from chakra_tools.replay.turns import Carry, Turns
from chakra_tools.text import rank_list

_MOST_TURNS = 32


@dataclass(frozen=True, eq=False)
class Periods:
    """One step's steady period on each rank, and the replay that shows it."""

    replayer: Replayer
    release: StartTimes
    step_index: int
    start: Array  # by rank index
    end: Array
    carry: Carry

    @property
    def of_ranks(self) -> Array:
        periods: Array = self.end - self.start
        return periods

    @property
    def of_job(self) -> float:
        return float(self.of_ranks.max())


def step_index_of(job: Job, number: int | None) -> int | None:
    if number is None:
        return None
    require(isinstance(number, Integral), "step", number, "a step's number")
    numbers = job.steps.numbers
    if number in numbers:
        return numbers.index(number)
    if job.steps.marked_by == "joined" and number in job.infos[0].steps and number > numbers[0]:
        return bisect_right(numbers, number) - 1  # the iteration that holds this ProfilerStep
    raise ChakraError(f"The job has no step {number}.", f"Its steps are {rank_list(numbers)}.")


def time_steps(job: Job, timing: Timing, replayer_of: Callable[[Timing], Replayer], step: int | None = None) -> Periods:
    """Play the typical step, or the one at the index `step`, until its period is steady.

    The ranks start together, since their skew comes from the profiler. A rank's period is that of its slowest lane.
    """
    step_index = job.steps.typical if step is None else step
    turns = Turns(job, timing, step_index)
    replayer = replayer_of(_step_alone(job, timing, step_index))
    release = StartTimes(turns.together)
    ends = [replayer.ends(release, turns.watched)]
    while not _is_steady(ends, turns) and len(ends) <= _MOST_TURNS:
        release = turns.after(ends)
        ends.append(replayer.ends(release, turns.watched))
    turns_averaged = 1 if _is_steady(ends, turns) else _MOST_TURNS // 2  # periods can also alternate
    period = turns.longest_of_each_rank((ends[-1] - ends[-1 - turns_averaged]) // turns_averaged)
    end = turns.step_end(ends[-1])
    return Periods(
        replayer=replayer, release=release, step_index=step_index, start=end - period, end=end, carry=turns.carry(ends)
    )


def _step_alone(job: Job, timing: Timing, step_index: int) -> Timing:
    """Return a timing in which only this step takes time."""
    steps = job.steps
    outside = steps.of_node != step_index
    overhanging = steps.tail_inside < 1
    if not (overhanging.any() or outside[job.comm_ops.node].any() or timing.work[outside].any()):
        return timing
    work = np.where(outside, 0, timing.work)
    rows = steps.tails[overhanging]
    work[rows] = np.rint(work[rows] * steps.tail_inside[overhanging])
    transfer = np.where(outside[job.comm_ops.node], 0, timing.transfer)
    return replace(timing, work=work, transfer=transfer, lag=np.where(outside[job.edges.target], 0, timing.lag))


def _is_steady(ends: list[Array], turns: Turns) -> bool:
    """Tell whether all lanes advanced equally in the last turns, or each as much as in the turn before.

    A lane that runs ahead must be let go on until whatever makes it wait for an earlier turn has caught it.
    """
    if len(ends) <= turns.reach:
        return False
    growths = np.diff(ends[-turns.reach - 1 :], axis=0)
    if (growths == growths[:1, :1]).all():
        return True
    if len(ends) <= turns.reach + 1:
        return False
    growths = np.diff(ends[-turns.reach - 2 :], axis=0)
    return bool((growths == growths[:1]).all())
