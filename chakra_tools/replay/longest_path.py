"""Our own replay: each node starts as soon as its sources let it."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from chakra_tools.errors import ChakraError
from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import EdgeKind
from chakra_tools.model.tables import Array
from chakra_tools.replay.loops import relax, run_loop
from chakra_tools.replay.plan import Plan
from chakra_tools.replay.schedule import NEVER, Release, Schedule
from chakra_tools.replay.timing import Timing
from chakra_tools.text import rank_list

_BLOCK = 1 << 16
LONGEST = 1 << 61  # nanoseconds of work in all; beyond it, times could overflow


class DeadlockError(ChakraError):
    def __init__(self, ranks: list[int]) -> None:
        super().__init__(
            f"The replay deadlocks on ranks {rank_list(ranks)}.", "`chakra check` shows who waits for whom."
        )


def refuse_too_long(*times: Array) -> None:
    if sum(float(column.sum(dtype=np.float64)) for column in times) >= LONGEST:
        raise ChakraError("The ranks' times add up to over 73 years, which is the limit.", "Check the speeds given.")


class LongestPath:
    def __init__(self, graphs: Graphs, plan: Plan, timing: Timing) -> None:
        if len(plan.stuck):
            raise DeadlockError([graphs.ranks[index] for index in set(plan.rank_index[plan.stuck].tolist())])
        refuse_too_long(timing.work, timing.transfer)
        self.graphs, self.plan, self.timing = graphs, plan, timing
        self.member_nodes = graphs.calls.node[plan.collectives.call]
        self.weights = self._weights()

    @cached_property
    def elapsed(self) -> Array:
        """For each node: from the time of its row to its end."""
        plan, timing, calls = self.plan, self.timing, self.graphs.calls
        elapsed = timing.work.copy()
        elapsed[plan.unchained] = 0
        if len(plan.chain_heads):
            elapsed[plan.chain_heads[1:]] -= np.add.reduceat(elapsed, plan.chain_heads)[:-1]
        np.cumsum(elapsed, out=elapsed)
        elapsed[plan.unchained] = timing.work[plan.unchained]
        elapsed[self.member_nodes] = 0
        elapsed[calls.node] += timing.transfer
        return elapsed

    def _weights(self) -> Array:
        plan, to_arrival = self.plan, self.timing.work[self.member_nodes]
        weights = np.zeros(len(plan.order), np.int64)
        between_nodes, own = len(plan.source_nodes), weights[: len(plan.edges)]
        weights[:between_nodes] = self.elapsed[plan.source_nodes]
        own += self.timing.lag[plan.edges]
        own[self.graphs.edges.kind[plan.edges] == int(EdgeKind.REMOVED)] = NEVER
        weights[between_nodes : between_nodes + 2 * len(to_arrival)] = np.tile(to_arrival, 2)
        return weights[plan.order]

    def _row_times(self, release: Release) -> Array:
        plan = self.plan
        times: Array = release.rank_start[plan.rank_index]
        np.maximum.at(times, plan.start_rows(release.nodes), release.times)
        run_loop(relax, len(plan.source), times, plan.source, plan.target, self.weights)
        return times

    def ends(self, release: Release, rows: Array) -> Array:
        found: Array = self._row_times(release)[self.plan.end_row[rows]] + self.elapsed[rows]
        return found

    def schedule(self, release: Release) -> Schedule:
        times, calls = self._row_times(release), self.graphs.calls.node
        end = self.elapsed
        del self.elapsed  # it is overwritten, as a large job has no room for both
        for first in range(0, len(end), _BLOCK):
            end[first : first + _BLOCK] += times[self.plan.end_row[first : first + _BLOCK]]
        arrival = times[self.plan.start_rows(calls)] + self.timing.work[calls]
        return Schedule(self.graphs, self.plan.collectives, self.timing, release, end, arrival)
