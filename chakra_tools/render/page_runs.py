"""The runs that a page's timeline can show: as measured, as replayed, and without the profiler."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from chakra_tools.analysis.activity import IDLE, Activity
from chakra_tools.analysis.critical_path import path_in_window
from chakra_tools.analysis.typical_step import Replayed
from chakra_tools.model.kinds import NO_ROW, EdgeKind
from chakra_tools.model.tables import Array, positions_in
from chakra_tools.replay.measured import measured_schedule
from chakra_tools.replay.retiming import event_times
from chakra_tools.replay.run import Run, profiled_window, window_of

_MOST_LEGS = 400


class Leg(NamedTuple):
    """The critical path, for as long as it stays on one thread or stream."""

    row: int  # its longest node
    nodes: int
    start: int
    end: int


class ShownRun:
    """Times count from the first rank's start."""

    def __init__(self, label: str, run: Run, step_index: int | None, is_measured: bool = False) -> None:
        self.label = label
        self.job = run.job
        self.step_index = step_index
        self.is_measured = is_measured
        self.schedule = measured_schedule(run.job) if is_measured else run.schedule()
        self.activity = Activity(Replayed(run.job, self.schedule))

    @cached_property
    def all_legs(self) -> list[Leg]:
        path = path_in_window(self.job, self.schedule, self.step_index)
        takes_time = path.end > path.start
        rows = path.row[takes_time]
        start = path.start[takes_time]
        end = path.end[takes_time]
        lane_changes = np.flatnonzero(np.diff(self.job.nodes.lane[rows])) + 1
        legs = []
        for leg in np.split(np.arange(len(rows)), lane_changes):
            if len(leg):
                longest = leg[(end[leg] - start[leg]).argmax()]
                legs.append(
                    Leg(row=int(rows[longest]), nodes=len(leg), start=int(start[leg[0]]), end=int(end[leg[-1]]))
                )
        return legs

    @cached_property
    def legs(self) -> list[Leg]:
        longest_first = sorted(self.all_legs, key=lambda leg: leg.start - leg.end)
        return sorted(longest_first[:_MOST_LEGS], key=lambda leg: leg.start)

    @cached_property
    def step_bounds(self) -> Array:
        """By rank index: when the first step starts, and each step ends."""
        window = profiled_window(self.job) if self.is_measured else window_of(self.job, self.schedule)
        return window.bounds

    @cached_property
    def last_to_arrive(self) -> Array:
        """For each comm op: the index of the rank that came last, or NO_ROW where its peers were not traced."""
        job = self.job
        last_ranks = np.full(len(self.job.comm_ops), NO_ROW)
        members = job.collectives
        by_arrival = np.lexsort((self.schedule.arrival[members.comm_op], members.of_member))
        last = members.comm_op[by_arrival[members.first[1:] - 1]]
        last_ranks[members.comm_op] = job.nodes.rank_index(job.comm_ops.node[last])[members.of_member]
        return last_ranks

    def arrivals(self, collective: int) -> list[tuple[int, int]]:
        """Return each member's rank, and how long before the last member it arrived. The earliest comes first."""
        job = self.job
        members = job.collectives.comm_op[job.collectives.first[collective] : job.collectives.first[collective + 1]]
        arrival = self.schedule.arrival[members]
        by_rank = zip(job.ranks_of(job.comm_ops.node[members]), (arrival.max() - arrival).tolist(), strict=True)
        return sorted(by_rank, key=lambda member: -member[1])

    def awaited_by(self, syncs: Array) -> Array:
        """Return, for each sync, the device work that it waits for and that ends last, or NO_ROW."""
        edges = self.job.edges
        waits = edges.of_kind(EdgeKind.HOST_WAIT)
        waits = waits[np.argsort(self.schedule.end[edges.source[waits]], kind="stable")]
        positions = positions_in(syncs, edges.target[waits])
        awaited = np.full(len(syncs), NO_ROW)
        awaited[positions[positions != NO_ROW]] = edges.source[waits[positions != NO_ROW]]
        return awaited

    def event_times(self, rows: Array) -> tuple[Array, Array]:
        """Return the start and the end of each row."""
        indexes = self.job.nodes.rank_index(rows)
        if self.is_measured:
            start = self.job.nodes.start
            length = self.job.nodes.length
        else:
            start, length = event_times(self.schedule, np.unique(indexes).tolist())
        return start[rows] + self.job.offsets[indexes], (start + length)[rows] + self.job.offsets[indexes]

    def strip(self, index: int, most: int) -> tuple[Array, Array]:
        """Return the times at which a rank's activity changes, and the new activities: `most` at most, by sampling."""
        start = int(self.job.offsets[index])
        end = int(self.schedule.end[self.job.nodes.by_rank[index]].max())
        if self.step_index is not None:
            start, end = self.step_bounds[index, self.step_index : self.step_index + 2].tolist()
        moments = self.activity.moments(index, start, max(end, start + 1))
        times = moments.start
        kinds = moments.kind
        if np.count_nonzero(np.diff(kinds)) > most:
            times = np.linspace(start, end, most, endpoint=False).astype(np.int64)
            kinds = kinds[np.searchsorted(moments.start, times + (end - start) // (2 * most), side="right") - 1]
        changes = np.append(True, np.diff(kinds) != 0)
        return np.append(times[changes], end), np.append(kinds[changes], IDLE)
