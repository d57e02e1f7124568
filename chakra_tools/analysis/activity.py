"""What each rank is doing at each moment of a replay."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from chakra_tools.analysis.typical_step import Replayed
from chakra_tools.model.kinds import NO_ROW, TRANSFER_KINDS, Role
from chakra_tools.model.phases import OTHER, PHASES
from chakra_tools.model.stalls import IN_A_GRAPH
from chakra_tools.model.structure import host_syncs
from chakra_tools.model.tables import Array, is_any_of, positions_in
from chakra_tools.replay.host_time import replayed_time, split_by_owner, times_of
from chakra_tools.replay.schedule import NEVER

# Where several things go on at once, the first of these tells what the moment is.
COMPUTE, BUBBLE, WAITING, COMMUNICATION, DISPATCH, GRAPH_STALL, STALL, IDLE = range(8)


class Stretches(NamedTuple):
    """They may overlap."""

    start: Array
    end: Array
    kind: Array
    phase: Array  # a place in PHASES, or NO_ROW for the host's phase at the time


@dataclass(frozen=True)
class Moments:
    """A step, cut wherever anything starts or ends."""

    start: Array
    length: Array
    kind: Array
    communicates: Array
    phase: Array
    host_wakes: Array  # whether a sync lets the host go on at its start


class Activity:
    def __init__(self, step: Replayed) -> None:
        self.step, self.job, self.schedule = step, step.job, step.schedule
        self.syncs = self.job.nodes.split_by_rank(host_syncs(self.job))
        self.graph_stalls = step.stalls.row[step.stalls.cause == IN_A_GRAPH]
        self.first_off_host = np.searchsorted(self.job.nodes.off_host, self.job.nodes.first)
        self.first_call = np.searchsorted(self.job.comm_ops.node, self.job.nodes.first)

    def moments(self, rank_index: int, start: int, end: int) -> Moments:
        stretches = self._off_host(rank_index)
        if self.job.computes_on_host[rank_index]:
            stretches = _joined(stretches, self._host_compute(rank_index))
        changes, host_phases = self._host_phases(rank_index)
        wakes = self.schedule.start(self.syncs[rank_index])
        if self.step.carry:  # its next turn may begin before it ends
            period = end - start
            stretches = _joined(
                stretches, stretches._replace(start=stretches.start + period, end=stretches.end + period)
            )
            changes, host_phases = np.append(changes, changes[1:] + period), np.append(host_phases, host_phases[1:])
            wakes = np.append(wakes, wakes + period)
        began, ended = np.clip(stretches.start, start, end), np.clip(stretches.end, start, end)
        stretches = Stretches(*(column[ended > began] for column in (began, ended, *stretches[2:])))
        cuts = np.sort(np.concatenate([[start, end], stretches.start, stretches.end, np.clip(changes, start, end)]))
        cuts = cuts[np.append(True, cuts[1:] != cuts[:-1])]  # several times as fast as np.unique
        kind = np.full(len(cuts) - 1, IDLE)
        phase = host_phases[np.searchsorted(np.maximum.accumulate(changes), cuts[:-1], side="right") - 1]
        communicates = np.zeros(len(kind), dtype=bool)
        present = np.bincount(stretches.kind, minlength=IDLE)
        for one in filter(present.item, (STALL, GRAPH_STALL, DISPATCH, COMMUNICATION, WAITING, BUBBLE, COMPUTE)):
            held, holder = _held(stretches, one, cuts)
            own_phase = stretches.phase[holder]
            kind[held], phase[held] = one, np.where(own_phase == NO_ROW, phase[held], own_phase)
            if one == COMMUNICATION:
                communicates[held] = True
        return Moments(
            cuts[:-1], np.diff(cuts), kind, communicates, phase, positions_in(np.sort(wakes), cuts[:-1]) >= 0
        )

    @cached_property
    def in_pipeline(self) -> Array:
        """For each call: whether waiting in it is waiting for another stage."""
        calls, members = self.job.comm_ops, self.job.members
        found = calls.where(lambda comm: comm.kind in TRANSFER_KINDS and not comm.is_from_all_to_all)
        if not found.any():
            return found
        ranks = np.array(self.job.ranks)[self.job.nodes.rank_index(calls.node)].tolist()
        neighbours = {ranks[comm]: calls.records[comm].peer for comm in np.flatnonzero(found).tolist()}
        across_stages = set()
        for name, group in members.items():
            inside = set(group)
            if any(neighbours.get(rank) in inside for rank in group):
                across_stages.add(name)
        found |= calls.where(lambda comm: comm.group in across_stages and not comm.is_from_all_to_all)
        return found

    @cached_property
    def _waits(self) -> Stretches:
        """For each call: from its arrival to its transfer."""
        arrival, kind = self.schedule.arrival, np.where(self.in_pipeline, BUBBLE, WAITING)
        places = positions_in(self.job.nodes.off_host, self.job.comm_ops.node)
        phase = np.append(self.step.phases.off_host, NO_ROW)[places]
        return Stretches(arrival, arrival + self.schedule.waiting * (places != NO_ROW), kind, phase)

    def _off_host(self, rank_index: int) -> Stretches:
        own = slice(*self.first_off_host[rank_index : rank_index + 2])
        rows, busy_from = self.job.nodes.off_host[own], self.schedule.busy_from[own]
        kind = np.where(self.job.is_comm[rows], COMMUNICATION, COMPUTE)
        kind[self.job.nodes.role[rows] == Role.STALL] = STALL
        busy_from = np.where(kind == STALL, self.schedule.start(rows), busy_from)
        kind[positions_in(self.graph_stalls, rows) != NO_ROW] = GRAPH_STALL
        phase = self.step.phases.off_host[own]
        return _joined(
            Stretches(busy_from, self.schedule.end[rows], kind, phase),
            Stretches(self.schedule.ready[own], busy_from, np.full(len(rows), DISPATCH), phase),
            Stretches(*(column[slice(*self.first_call[rank_index : rank_index + 2])] for column in self._waits)),
        )

    def _host_compute(self, rank_index: int) -> Stretches:
        nodes, own = self.job.nodes, self.job.nodes.by_rank[rank_index]
        rows = own.start + np.flatnonzero(nodes.on_host[own])
        pieces = split_by_owner(self.job, self.step.waits, rows)
        computes = (pieces.owner != NO_ROW) & is_any_of(nodes.role[pieces.owner], Role.OPERATOR, Role.UNKNOWN)
        start, end = (times[computes] for times in times_of(self.schedule, rows, pieces))
        return Stretches(start, end, np.full(len(start), COMPUTE), np.full(len(start), NO_ROW))

    def _host_phases(self, rank_index: int) -> tuple[Array, Array]:
        """When the host's phase changes in the replay, and what to."""
        phases = self.step.phases
        measured = np.unique(
            np.concatenate([times for name in PHASES[:OTHER] for times in phases.spans(name)[rank_index]])
        )
        replayed = self._replayed(rank_index, measured) if len(measured) else measured
        return np.append(NEVER, replayed), np.append(OTHER, phases.at(rank_index, measured))

    def _replayed(self, rank_index: int, times: Array) -> Array:
        """A measured time stays in the shortest host node that was at work then, or else the nearest one."""
        nodes, waits, own = self.job.nodes, self.step.waits, self.job.nodes.by_rank[rank_index]
        lanes, candidates = nodes.lane[own], []
        for lane in np.flatnonzero(np.bincount(lanes - lanes.min())) + lanes.min():
            if nodes.lanes.on_host[lane]:
                thread = own.start + np.flatnonzero(lanes == lane)
                candidates.append(thread[np.maximum(0, np.searchsorted(nodes.start[thread], times, side="right") - 1)])
        rows = np.stack(candidates)
        began = waits.busy_from(rows.ravel()).reshape(rows.shape)
        distance = np.maximum(0, np.maximum(began - times, times - began - nodes.duration[rows]))
        best = np.lexsort((nodes.duration[rows], distance), axis=0)[0]
        return replayed_time(self.schedule, waits, rows[best, np.arange(len(times))], times)


def _joined(*parts: Stretches) -> Stretches:
    return Stretches(*map(np.concatenate, zip(*parts, strict=True)))


def _held(stretches: Stretches, kind: int, cuts: Array) -> tuple[Array, Array]:
    """The moments that lie in a stretch of that kind, and for each the one of them that lasts longest from there."""
    places = np.flatnonzero(stretches.kind == kind)
    places = places[np.argsort(stretches.start[places], kind="stable")]
    ends = stretches.end[places]
    places = places[ends == np.maximum.accumulate(ends)]
    first, stop = np.searchsorted(cuts, stretches.start[places]), np.searchsorted(cuts, stretches.end[places])
    counts = np.minimum(stop, np.append(first[1:], len(cuts))) - first
    return np.repeat(first - np.cumsum(counts) + counts, counts) + np.arange(counts.sum()), np.repeat(places, counts)
