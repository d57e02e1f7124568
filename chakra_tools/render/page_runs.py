"""The runs that a page's timeline can show: as profiled, as replayed, and without the profiler."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from chakra_tools.analysis.activity import IDLE, Activity
from chakra_tools.analysis.critical_path import path_in_window
from chakra_tools.analysis.typical_step import Replayed
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.model.tables import Array
from chakra_tools.replay.retiming import event_times
from chakra_tools.replay.run import Run, window_of

_MOST_LEGS = 400


class Leg(NamedTuple):
    """The critical path, for as long as it stays on one thread or stream."""

    row: int  # its longest node
    nodes: int
    start: int
    end: int


class ShownRun:
    """Times count from the first rank's start."""

    def __init__(self, label: str, run: Run, place: int | None) -> None:
        self.label = label
        self.job = run.job
        self.place = place
        self.schedule = run.schedule()
        self.activity = Activity(Replayed(run.job, self.schedule))

    @cached_property
    def all_legs(self) -> list[Leg]:
        path = path_in_window(self.job, self.schedule, self.place)
        row, start, end = (column[path.end > path.start] for column in path[:3])
        parts = np.split(np.arange(len(row)), np.flatnonzero(np.diff(self.job.nodes.lane[row])) + 1)
        return [
            Leg(int(row[own[(end[own] - start[own]).argmax()]]), len(own), int(start[own[0]]), int(end[own[-1]]))
            for own in parts
            if len(own)
        ]

    @cached_property
    def legs(self) -> list[Leg]:
        return sorted(
            sorted(self.all_legs, key=lambda leg: leg.start - leg.end)[:_MOST_LEGS], key=lambda leg: leg.start
        )

    @cached_property
    def step_bounds(self) -> Array:
        """By rank index: when the first step starts, and each step ends."""
        window = window_of(self.job, self.schedule)
        return np.cumsum(np.concatenate([window.first_start, window.steps], axis=1), axis=1)

    @cached_property
    def last_to_arrive(self) -> Array:
        """For each call: a rank index, or NO_ROW where its peers were not traced."""
        job = self.job
        found = np.full(len(self.job.comm_ops), NO_ROW)
        members = job.collectives
        last = members.comm_op[
            np.lexsort((self.schedule.arrival[members.comm_op], members.of_member))[members.first[1:] - 1]
        ]
        found[members.comm_op] = job.nodes.rank_index(job.comm_ops.node[last])[members.of_member]
        return found

    def event_times(self, rows: Array) -> tuple[Array, Array]:
        """The start and the end of each."""
        indexes = self.job.nodes.rank_index(rows)
        start, length = event_times(self.schedule, np.unique(indexes).tolist())
        return start[rows] + self.job.offsets[indexes], (start + length)[rows] + self.job.offsets[indexes]

    def strip(self, index: int, most: int) -> tuple[Array, Array]:
        """When what a rank does changes, and what to; sampled, where it changes more often than `most`."""
        start = int(self.job.offsets[index])
        end = int(self.schedule.end[self.job.nodes.by_rank[index]].max())
        if self.place is not None:
            start, end = self.step_bounds[index, self.place : self.place + 2].tolist()
        moments = self.activity.moments(index, start, max(end, start + 1))
        times = moments.start
        kinds = moments.kind
        if np.count_nonzero(np.diff(kinds)) > most:
            times = np.linspace(start, end, most, endpoint=False).astype(np.int64)
            kinds = kinds[np.searchsorted(moments.start, times + (end - start) // (2 * most), side="right") - 1]
        changes = np.append(True, np.diff(kinds) != 0)
        return np.append(times[changes], end), np.append(kinds[changes], IDLE)


def as_profiled(times: Array, replayed: Array, measured: Array) -> Array:
    """Replayed times, moved as much as the events around them; both lists are of one rank's events' starts."""
    if not len(replayed):
        return times
    order = np.argsort(replayed, kind="stable")
    moved = times + np.interp(times, replayed[order], (measured - replayed)[order])
    return np.maximum.accumulate(np.rint(moved).astype(np.int64))
