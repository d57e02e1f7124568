"""Run graphs as ASTRA-sim would, to see whether they end, and who waits for whom if they do not."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from chakra_tools.astra.slots import COMM_SLOT, NO_SLOT, SlotReplayer, SlotRun, order_edges, slots_of
from chakra_tools.model.finding import Finding
from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import COMM_TYPES, NO_ROW
from chakra_tools.model.tables import NO_COLLECTIVES, Collectives, is_any_of
from chakra_tools.replay.longest_path import LongestPath, refuse_too_long
from chakra_tools.replay.plan import ReplayPlan, make_plan
from chakra_tools.replay.schedule import NEVER, StartTimes
from chakra_tools.replay.timing import Timing, timing_of
from chakra_tools.text import short

_NETWORK_SLOWDOWNS = (1, 0.01, 100)


class AstraTrial:
    """Trial runs of graphs, which must have no defects."""

    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs
        self.order = order_edges(graphs)
        self.slots = slots_of(graphs)
        self.release = StartTimes(np.zeros(len(graphs.ranks), np.int64))

    @cached_property
    def without_slots(self) -> SlotRun:
        """Each rank alone, as if ASTRA-sim could run any number of nodes at once."""
        return self._longest_path(make_plan(self.graphs, NO_COLLECTIVES), self._timing(1))

    @cached_property
    def alone(self) -> SlotRun:
        return self._run(self._plan_alone, self._timing(1))

    def deadlocks(self, collectives: Collectives) -> Iterator[Finding]:
        """The order in which a rank reaches its comm ops can change with the bandwidth, so try three."""
        plan = make_plan(self.graphs, collectives, self.order)
        if not len(collectives) or (not len(plan.stuck) and self._calls_form_chains()):
            return
        for slowdown in _NETWORK_SLOWDOWNS:
            run = self._run(plan, self._timing(slowdown))
            if stuck := int((run.end == NEVER).sum()):
                row, story = self._who_waits(collectives, run)
                when = "" if slowdown == 1 else f" when communication takes {slowdown} times as long"
                text = f"deadlock{when}; {stuck:,} nodes never end:\n{story}"
                yield Finding("deadlock", text, self._rank(row), self.graphs.nodes.id_of(row))
                return

    @cached_property
    def _plan_alone(self) -> ReplayPlan:
        return make_plan(self.graphs, NO_COLLECTIVES, self.order)

    def _calls_form_chains(self) -> bool:
        """Tell whether one path leads through all of each rank's comm ops. Then none can keep another from its slot."""
        graphs = self.graphs
        takes_slot = ((self.slots != NO_SLOT) & (self.slots % 3 == COMM_SLOT)).astype(np.int64)
        timing = timing_of(graphs, takes_slot, np.zeros(len(graphs.comm_ops), np.int64))
        on_one_path = LongestPath(graphs, self._plan_alone, timing).schedule(self.release).rank_ends()
        return bool((on_one_path == np.add.reduceat(takes_slot, graphs.nodes.first[:-1])).all())

    def _timing(self, slowdown: float) -> Timing:
        """In ASTRA-sim, every node takes at least a nanosecond."""
        nodes = self.graphs.nodes
        comm_ops = self.graphs.comm_ops.node
        work = np.maximum(1, nodes.duration)
        work[comm_ops] = 0
        transfer = nodes.duration[comm_ops] * np.where(
            is_any_of(nodes.type[comm_ops], *COMM_TYPES), float(slowdown), 1.0
        )
        refuse_too_long(transfer)
        return timing_of(self.graphs, work, np.maximum(1, np.rint(transfer).astype(np.int64)))

    def _longest_path(self, plan: ReplayPlan, timing: Timing) -> SlotRun:
        schedule = LongestPath(self.graphs, plan, timing).schedule(self.release)
        return SlotRun(schedule.start(np.arange(len(schedule.end))), schedule.end)

    def _run(self, plan: ReplayPlan, timing: Timing) -> SlotRun:
        """Where no two nodes ever want one slot, the far quicker longest path gives the same times."""
        if not len(plan.stuck) and not self._share_a_slot(run := self._longest_path(plan, timing)):
            return run
        return SlotReplayer(self.graphs, plan.collectives, timing).run(self.release)

    def _share_a_slot(self, run: SlotRun) -> bool:
        order = np.lexsort((run.start, self.slots))
        order = order[self.slots[order] != NO_SLOT]
        return bool(((np.diff(self.slots[order]) == 0) & (run.start[order][1:] < run.end[order][:-1])).any())

    def _rank(self, row: int) -> int:
        return self.graphs.ranks[int(self.graphs.nodes.lanes.rank_index[self.graphs.nodes.lane[row]])]

    def _who_waits(self, collectives: Collectives, run: SlotRun) -> tuple[int, str]:
        nodes = self.graphs.nodes
        rows = self.graphs.comm_ops.node[collectives.comm_op]
        fellows = dict(zip(rows.tolist(), collectives.of_member.tolist(), strict=True))
        held = rows[(run.start[rows] != NEVER) & (run.end[rows] == NEVER)].tolist()
        in_slot = {int(self.slots[row]): row for row in held}
        lines: dict[int, str] = {}
        row = held[0]
        while row not in lines:
            members = rows[collectives.first[fellows[row]] : collectives.first[fellows[row] + 1]]
            absent = int(members[run.start[members] == NEVER][0])
            following, why = self._blocker(absent, run, in_slot)
            lines[row] = (
                f"  rank {self._rank(row)} node {nodes.id_of(row)} ({short(nodes.name_of(row), 30)!r}) waits for rank "
                f"{self._rank(absent)} node {nodes.id_of(absent)}, which cannot start: "
                f"{why} node {nodes.id_of(following)}"
            )
            row = following
        return row, "\n".join(list(lines.values())[list(lines).index(row) :])

    def _blocker(self, row: int, run: SlotRun, in_slot: dict[int, int]) -> tuple[int, str]:
        """Return the started comm op that keeps this node from starting, and how it does."""
        edges = self.graphs.edges
        why = ""
        while run.start[row] == NEVER:
            dependencies = edges.source[edges.into(slice(row, row + 1))]
            sources = [
                int(self.graphs.nodes.parent[row]),
                *dependencies.tolist(),
                *self.order[0][self.order[1] == row].tolist(),
            ]
            unended = [source for source in sources if source != NO_ROW and run.end[source] == NEVER]
            if unended:
                row = unended[0]
                why = "it depends on"
            else:
                row = in_slot[int(self.slots[row])]
                why = "the communication slot is held by"
        return row, why
