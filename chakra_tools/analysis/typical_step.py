"""The step that a report is about, as replayed."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from chakra_tools.model.phases import Phases
from chakra_tools.model.stalls import find_stalls
from chakra_tools.model.structure import Waits
from chakra_tools.model.tables import Array
from chakra_tools.replay.run import Run


class TypicalStep:
    """The median step, or the one at `place`. Where two steps share the middle, figures are the mean of both."""

    def __init__(self, run: Run, place: int | None) -> None:
        self.job, self.periods = run.job, run.periods(place)
        self.schedule = self.periods.player.schedule(self.periods.release)
        self.waits, self.phases = Waits(run.job), Phases(run.job)
        self.stalls = find_stalls(run.job)

    @cached_property
    def places(self) -> list[int]:
        """In `Steps.numbers`: the slowest rank's."""
        return sorted(set(self.periods.steps[self.periods.slowest].tolist()))

    def bounds(self, rank_index: int) -> list[tuple[int, int, int]]:
        """The place, the start and the end of each of a rank's one or two middle steps."""
        columns = self.periods.steps, self.periods.start, self.periods.end
        return sorted(set(zip(*(column[rank_index].tolist() for column in columns), strict=True)))

    def weights(self, rows: Array) -> Array:
        """How much each node counts: 0 outside the step."""
        of_step = np.zeros(len(self.job.steps) + 1)  # the last is for NO_ROW
        of_step[self.places] = 1 / len(self.places)
        found: Array = of_step[self.job.steps.of_node[rows]]
        return found

    def within(self, rows: Array) -> Array:
        found: Array = rows[self.weights(rows) > 0]
        return found
