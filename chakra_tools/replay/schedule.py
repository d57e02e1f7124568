"""When each node ran in a replay, and what held it up. Times count from the first rank's start."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import NO_ROW, EdgeKind
from chakra_tools.model.tables import Array, Collectives, Table, is_any_of, positions_in
from chakra_tools.replay.timing import Timing

NEVER = -(1 << 62)
_NONE = np.zeros(0, np.int64)


class StartTimes(NamedTuple):
    """Nothing starts before its rank does, and each of `nodes` not before its time."""

    rank_start: Array
    nodes: Array = _NONE
    times: Array = _NONE


@dataclass(frozen=True, eq=False)
class Schedule(Table):
    graphs: Graphs
    collectives: Collectives
    timing: Timing
    release: StartTimes
    end: Array  # for each node
    arrival: Array  # for each call

    def start(self, rows: Array) -> Array:
        """When each node's work begins."""
        done = self.end[rows]
        comm_ops = self.graphs.is_comm[rows]
        done[comm_ops] = self.arrival[np.searchsorted(self.graphs.comm_ops.node, rows[comm_ops])]
        found: Array = done - self.timing.work[rows]
        return found

    @cached_property
    def busy_from(self) -> Array:
        """For each of `nodes.off_host`: when its kernel starts."""
        rows, comm_ops = self.graphs.nodes.off_host, self.graphs.comm_ops.node
        found: Array = self.end[rows] - np.maximum(0, self.timing.work[rows] - self.timing.lead)
        places = positions_in(rows, comm_ops)
        found[places[places != NO_ROW]] = self.arrival[places != NO_ROW]
        return found

    @cached_property
    def ready(self) -> Array:
        """For each of `nodes.off_host`: when its last source ended, before any lag."""
        nodes, edges, rows = self.graphs.nodes, self.graphs.edges, self.graphs.nodes.off_host
        parents = nodes.parent[rows]
        found = np.where(parents == NO_ROW, NEVER, self.end[parents])
        into = np.flatnonzero(~nodes.on_host[edges.target] & (edges.kind < int(EdgeKind.ORDER)))
        np.maximum.at(found, np.searchsorted(rows, edges.target[into]), self.end[edges.source[into]])
        start = self.start(rows)
        has_lag = np.zeros(len(rows), dtype=bool)
        has_lag[np.searchsorted(rows, edges.target[into[self.timing.lag[into] > 0]])] = True
        released = positions_in(rows, self.release.nodes)
        places = released[released != NO_ROW]
        found[places] = np.maximum(
            found[places], self.release.times[released != NO_ROW] - self.timing.queue_lag[places]
        )
        return np.where(has_lag, np.minimum(found, start), start)

    @cached_property
    def waiting(self) -> Array:
        """For each call: from its arrival to the start of its transfer."""
        found: Array = self.end[self.graphs.comm_ops.node] - self.timing.transfer - self.arrival
        return found

    @cached_property
    def waited_for(self) -> Array:
        """For each call: the call on another rank that came last and kept it waiting, or NO_ROW."""
        collectives, found = self.collectives, np.full(len(self.graphs.comm_ops), NO_ROW)
        arrival = self.arrival[collectives.comm_op]
        by_arrival = np.lexsort((arrival, collectives.of_member))
        latest_so_far = by_arrival[np.maximum.accumulate(np.argsort(by_arrival))]
        last = latest_so_far[collectives.last_needed]
        waited = (arrival < arrival[last]) & (arrival[last] <= self.end[self.graphs.comm_ops.node[collectives.comm_op]])
        found[collectives.comm_op[waited]] = collectives.comm_op[last[waited]]
        return found

    def held_by(self, rank_index: int) -> Array:
        """For each node of a rank: the source that let it start last, or NO_ROW."""
        rows, edges = self.graphs.nodes.by_rank[rank_index], self.graphs.edges
        own = edges.into(rows)
        counted = ~is_any_of(edges.kind[own], EdgeKind.ORDER, EdgeKind.REMOVED)
        source, target = edges.source[own][counted], edges.target[own][counted] - rows.start
        lets_go = self.end[source] + self.timing.lag[own][counted]
        found = self.graphs.nodes.parent[rows].copy()
        latest = np.where(found == NO_ROW, NEVER, self.end[found])
        np.maximum.at(latest, target, lets_go)
        binding = (lets_go == latest[target]) & (lets_go > NEVER)
        found[target[binding][::-1]] = source[binding][::-1]
        return np.where(latest > NEVER, found, NO_ROW)

    def rank_ends(self) -> Array:
        return np.maximum.reduceat(self.end, self.graphs.nodes.first[:-1])


class Replayer(Protocol):
    """Replays one job with one timing."""

    def schedule(self, release: StartTimes) -> Schedule: ...

    def ends(self, release: StartTimes, rows: Array) -> Array:
        """The same for a few nodes, at less cost."""
