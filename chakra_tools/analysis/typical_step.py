"""The step that a report is about, as replayed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.model.phases import Phases
from chakra_tools.model.stalls import find_stalls
from chakra_tools.model.structure import Waits
from chakra_tools.model.tables import Array
from chakra_tools.replay.periods import Carry
from chakra_tools.replay.run import Run
from chakra_tools.replay.schedule import Schedule


@dataclass(frozen=True)
class NodeRef:
    """An event that shows what a row or a finding is about."""

    rank: int
    node: int  # its id


def node_ref_of(job: Job, row: int) -> NodeRef | None:
    return None if row == NO_ROW else NodeRef(job.ranks[job.nodes.rank_index(np.array(row))], job.nodes.id_of(row))


class Replayed:
    """A replay, with the facts about its job that several analyses need."""

    def __init__(self, job: Job, schedule: Schedule, carry: Carry | None = None) -> None:
        self.job = job
        self.schedule = schedule
        self.carry = carry
        self.waits = Waits(job)
        self.phases = Phases(job)
        self.stalls = find_stalls(job)


class TypicalStep(Replayed):
    """The median step, or the one at `step_index`. Where two steps share the middle, figures are the mean of both."""

    def __init__(self, run: Run, step_index: int | None) -> None:
        self.periods = run.periods(step_index)
        super().__init__(run.job, self.periods.replayer.schedule(self.periods.release), self.periods.carry)

    @cached_property
    def places(self) -> list[int]:
        """The indexes in `Steps.numbers` of the slowest rank's typical steps."""
        return sorted(set(self.periods.steps[self.periods.slowest].tolist()))

    def bounds(self, rank_index: int) -> list[tuple[int, int, int]]:
        """Return the index, the start and the end of each of a rank's one or two middle steps."""
        columns = self.periods.steps, self.periods.start, self.periods.end
        return sorted(set(zip(*(column[rank_index].tolist() for column in columns), strict=True)))

    def weights(self, rows: Array) -> Array:
        """How much each node counts: 0 outside the step."""
        of_step = np.zeros(len(self.job.steps) + 1)  # the last is for NO_ROW
        of_step[self.places] = 1 / len(self.places)
        weights: Array = of_step[self.job.steps.of_node[rows]]
        return weights

    def within(self, rows: Array) -> Array:
        inside: Array = rows[self.weights(rows) > 0]
        return inside

    def longest(self, rows: Array, times: Array) -> NodeRef | None:
        return node_ref_of(self.job, int(rows[times.argmax()]) if len(rows) else NO_ROW)

    def examples(self, rows: Array, keys: Array, times: Array) -> dict[int, NodeRef | None]:
        """Return the longest node for each key. Prefer the slowest rank, so that a page needs few ranks."""
        if not len(rows):
            return {}
        is_on_slowest = self.job.nodes.rank_index(rows) == self.periods.slowest
        score = times + np.where(is_on_slowest, float(times.max()) + 1, 0)
        best = np.full(keys.max() + 1, -np.inf)
        np.maximum.at(best, keys, score)
        winners = np.flatnonzero(score == best[keys])[::-1]
        by_key = dict(zip(keys[winners].tolist(), rows[winners].tolist(), strict=True))
        return {key: node_ref_of(self.job, row) for key, row in by_key.items()}
