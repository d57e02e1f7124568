"""Our own replay: each node starts as soon as its sources let it."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from chakra_tools.errors import ChakraError
from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import EdgeKind
from chakra_tools.model.tables import Array
from chakra_tools.replay.loops import relax, run_loop
from chakra_tools.replay.plan import ReplayPlan
from chakra_tools.replay.schedule import NEVER, Schedule, StartTimes
from chakra_tools.replay.timing import Timing
from chakra_tools.text import rank_list

_BLOCK = 1 << 16
PARTS = 8
IN_PARTS_FROM = 1 << 20  # nodes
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
    def __init__(self, graphs: Graphs, plan: ReplayPlan, timing: Timing) -> None:
        if len(plan.stuck):
            raise DeadlockError([graphs.ranks[index] for index in set(plan.rank_index[plan.stuck].tolist())])
        refuse_too_long(timing.work, timing.transfer)
        self.graphs, self.plan, self.timing = graphs, plan, timing
        self.member_nodes = graphs.comm_ops.node[plan.collectives.comm_op]
        self._weights = np.zeros(0, np.int64)  # of the plan's edges
        self._asked: tuple[Array, Array] | None = None  # the rows that `ends` was last given, and their elapsed times

    def ends(self, release: StartTimes, rows: Array) -> Array:
        if self._asked is None or self._asked[0] is not rows:
            of_sources, of_rows = self._elapsed_at(self.plan.source_nodes, rows)
            self._weights, self._asked = self._weigh(of_sources), (rows, of_rows)
        found: Array = self._row_times(release)[self.plan.end_row[rows]] + self._asked[1]
        return found

    def schedule(self, release: StartTimes) -> Schedule:
        end, comm_ops = self._elapsed(0, len(self.timing.work)), self.graphs.comm_ops.node
        if not len(self._weights):
            self._weights = self._weigh(end[self.plan.source_nodes])
        times = self._row_times(release)
        for first in range(0, len(end), _BLOCK):
            end[first : first + _BLOCK] += times[self.plan.end_row[first : first + _BLOCK]]
        arrival = times[self.plan.start_rows(comm_ops)] + self.timing.work[comm_ops]
        return Schedule(self.graphs, self.plan.collectives, self.timing, release, end, arrival)

    def _elapsed(self, first: int, stop: int) -> Array:
        """For each node of some whole ranks: from the time of its row to its end."""
        plan, work, comm_ops = self.plan, self.timing.work[first:stop], self.graphs.comm_ops.node
        heads, unchained, members, own_calls = (
            (rows >= first) & (rows < stop) for rows in (plan.chain_heads, plan.unchained, self.member_nodes, comm_ops)
        )
        heads, unchained = plan.chain_heads[heads] - first, plan.unchained[unchained] - first
        elapsed = work.copy()
        elapsed[unchained] = 0
        if len(heads):
            elapsed[heads[1:]] -= np.add.reduceat(elapsed, heads)[:-1]
        np.cumsum(elapsed, out=elapsed)
        elapsed[unchained] = work[unchained]
        elapsed[self.member_nodes[members] - first] = 0
        elapsed[comm_ops[own_calls] - first] += self.timing.transfer[own_calls]
        return elapsed

    def _elapsed_at(self, *wanted: Array) -> list[Array]:
        """A large job goes in parts, which spares it one more column of all its nodes."""
        first, found = self.graphs.nodes.first, [np.empty(len(rows), np.int64) for rows in wanted]
        parts = PARTS if first[-1] >= IN_PARTS_FROM else 1
        for start, stop in pairwise(first[np.linspace(0, len(first) - 1, parts + 1, dtype=int)].tolist()):
            elapsed = self._elapsed(start, stop)
            for rows, times in zip(wanted, found, strict=True):
                inside = (rows >= start) & (rows < stop)
                times[inside] = elapsed.take(rows[inside] - start)
        return found

    def _weigh(self, of_sources: Array) -> Array:
        plan, to_arrival = self.plan, self.timing.work[self.member_nodes]
        weights = np.zeros(len(plan.order), np.int64)
        between_nodes, own = len(plan.source_nodes), weights[: len(plan.edges)]
        weights[:between_nodes] = of_sources
        own += self.timing.lag[plan.edges]
        own[self.graphs.edges.kind[plan.edges] == int(EdgeKind.REMOVED)] = NEVER
        weights[between_nodes : between_nodes + 2 * len(to_arrival)] = np.tile(to_arrival, 2)
        return weights[plan.order]

    def _row_times(self, release: StartTimes) -> Array:
        plan = self.plan
        times: Array = release.rank_start[plan.rank_index]
        np.maximum.at(times, plan.start_rows(release.nodes), release.times)
        run_loop(relax, len(plan.source), times, plan.source, plan.target, self._weights)
        return times
