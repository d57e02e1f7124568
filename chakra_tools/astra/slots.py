"""A replay by ASTRA-sim's rules: one node at a time in each slot, the lowest id first, and order edges count."""

from __future__ import annotations

import heapq
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from chakra_tools.model.job import Graphs, Job
from chakra_tools.model.kinds import BROADCAST, COLLECTIVE, COMPUTE, NO_ROW, RECV, SEND, EdgeKind
from chakra_tools.model.tables import Array, Collectives, rows_where
from chakra_tools.ranks.view import view_of
from chakra_tools.replay.longest_path import DeadlockError, refuse_too_long
from chakra_tools.replay.plan import NO_LINKS, Links
from chakra_tools.replay.schedule import NEVER, Schedule, StartTimes
from chakra_tools.replay.timing import Timing

HOST_SLOT = 0
COMPUTE_SLOT = 1
COMM_SLOT = 2
NO_SLOT = -1
# Kinds of event, in the order in which those of one time happen.
_RELEASED = 0
_ENDED = 1


def slots_of(graphs: Graphs) -> Array:
    """Return each node's slot: 3 times its rank index, plus the kind of slot. A receive takes none."""
    nodes = graphs.nodes
    kinds = np.where(nodes.on_host, HOST_SLOT, np.where(nodes.type == COMPUTE, COMPUTE_SLOT, COMM_SLOT))
    return np.where(~nodes.on_host & (nodes.type == RECV), NO_SLOT, 3 * nodes.lanes.rank_index[nodes.lane] + kinds)


def order_edges(graphs: Graphs) -> Links:
    """Return the order edges that the comm ops hold."""
    sources = [NO_LINKS[0]]
    targets = [NO_LINKS[1]]
    for index, rank_view in enumerate(view_of(graphs).values()):
        if pairs := [(source, comm.node) for comm in rank_view.comm_ops for source in comm.simulated.follows]:
            rows = graphs.nodes.rows_of(index, [node for pair in pairs for node in pair])
            sources.append(rows[::2])
            targets.append(rows[1::2])
    return np.concatenate(sources), np.concatenate(targets)


def astra_collectives(job: Job) -> Collectives:
    """Return the collectives as ASTRA-sim plays them. There, a send and a broadcast wait for no one."""
    members = []
    needs = []
    old = job.collectives
    for comm_ops, member_needs in zip(
        np.split(old.comm_op, old.first[1:-1]), np.split(old.needs, old.first[1:-1]), strict=True
    ):
        simulated_ops = [job.comm_ops.records[comm].simulated for comm in comm_ops.tolist()]
        is_transfer = [simulated.type for simulated in simulated_ops] == [SEND, RECV]
        if is_transfer or (
            simulated_ops
            and all(simulated.type == COLLECTIVE and simulated.comm_type != BROADCAST for simulated in simulated_ops)
        ):
            members.append(comm_ops.tolist())
            needs.append([1, 2] if is_transfer else member_needs.tolist())
    return Collectives.of(members, needs)


class SlotRun(NamedTuple):
    """When each node started and ended, or NEVER where a deadlock prevented it."""

    start: Array
    end: Array


class SlotReplayer:
    """The timing must have no lags."""

    def __init__(self, graphs: Graphs, collectives: Collectives, timing: Timing) -> None:
        refuse_too_long(timing.work, timing.transfer)
        self.graphs = graphs
        self.collectives = collectives
        self.timing = timing
        nodes = graphs.nodes
        edges = graphs.edges
        order = order_edges(graphs)
        is_in_force = edges.kind != int(EdgeKind.REMOVED)
        children = rows_where(nodes.parent != NO_ROW)
        sources = np.concatenate([edges.source[is_in_force], nodes.parent[children], order[0]])
        targets = np.concatenate([edges.target[is_in_force], children, order[1]])
        self.missing = np.bincount(targets, minlength=len(nodes))
        self.followers = targets[np.argsort(sources, kind="stable")]
        self.first_follower = np.concatenate([[0], np.cumsum(np.bincount(sources, minlength=len(nodes)))])
        self.slot = slots_of(graphs)
        self.ids = np.concatenate(nodes.ids)
        self.duration = timing.work.copy()
        self.duration[graphs.comm_ops.node] += timing.transfer

    def run(self, release: StartTimes) -> SlotRun:
        return _EventLoop(self, release).run()

    def schedule(self, release: StartTimes) -> Schedule:
        graphs = self.graphs
        (start, end) = self.run(release)
        if len(stuck := np.flatnonzero(end == NEVER)):
            raise DeadlockError([graphs.ranks[index] for index in set(graphs.nodes.rank_index(stuck).tolist())])
        arrival = start[graphs.comm_ops.node] + self.timing.work[graphs.comm_ops.node]
        return Schedule(graphs, self.collectives, self.timing, release=release, end=end, arrival=arrival)

    def ends(self, release: StartTimes, rows: Array) -> Array:
        end_times: Array = self.schedule(release).end[rows]
        return end_times


class _Arrivals:
    """Who has arrived at each collective, and who may go on."""

    def __init__(self, replayer: SlotReplayer) -> None:
        collectives = replayer.collectives
        rows = replayer.graphs.comm_ops.node[collectives.comm_op]
        self.rows = rows.tolist()
        self.member_of = {row: member for member, row in enumerate(rows.tolist())}
        self.work = replayer.timing.work[rows].tolist()
        self.transfer = replayer.timing.transfer[collectives.comm_op].tolist()
        self.collective = collectives.of_member.tolist()
        self.last_needed = collectives.last_needed.tolist()
        self.first = collectives.first.tolist()
        self.next_absent = collectives.first.tolist()
        self.arrival = [NEVER] * len(rows)
        self.latest = [NEVER] * len(rows)  # of the members up to each, once they have all arrived
        self.waiting: dict[int, list[int]] = defaultdict(list)

    def arrive(self, row: int, start: int) -> list[tuple[int, int, int]]:
        """Record a member's arrival, and return the end events of the members that can now go on."""
        member = self.member_of[row]
        collective = self.collective[member]
        arrival = self.arrival
        latest = self.latest
        arrival[member] = start + self.work[member]
        absent = self.next_absent[collective]
        going = [member] if self.last_needed[member] < absent else []
        if not going:
            self.waiting[self.last_needed[member]].append(member)
        while absent < self.first[collective + 1] and arrival[absent] != NEVER:
            latest[absent] = max(arrival[absent], latest[absent - 1] if absent > self.first[collective] else NEVER)
            going += self.waiting.pop(absent, ())
            absent += 1
        self.next_absent[collective] = absent
        return [
            (
                max(arrival[leaving], latest[self.last_needed[leaving]]) + self.transfer[leaving],
                _ENDED,
                self.rows[leaving],
            )
            for leaving in going
        ]


class _EventLoop:
    def __init__(self, replayer: SlotReplayer, release: StartTimes) -> None:
        self.replayer = replayer
        self.arrivals = _Arrivals(replayer)
        nodes = replayer.graphs.nodes
        roots = np.flatnonzero(replayer.missing == 0)
        released = np.concatenate([roots, release.nodes])
        times = np.concatenate([release.rank_start[nodes.rank_index(roots)], release.times])
        self.events = sorted(zip(times.tolist(), [_RELEASED] * len(times), released.tolist(), strict=True))
        self.missing = (replayer.missing + np.bincount(released, minlength=len(nodes))).data
        self.start = np.full(len(nodes), NEVER)
        self.end = np.full(len(nodes), NEVER)
        self.starts = self.start.data
        self.durations = replayer.duration.data
        self.queues: list[list[tuple[int, int]]] = [[] for _ in range(3 * len(replayer.graphs.ranks))]
        self.busy = [False] * len(self.queues)

    def run(self) -> SlotRun:
        replayer = self.replayer
        events = self.events
        missing = self.missing
        ends = self.end.data
        followers = replayer.followers.data
        first = replayer.first_follower.data
        slots = replayer.slot.data
        ids = replayer.ids.data
        touched = []
        while events:
            now, kind, row = heapq.heappop(events)
            if kind == _ENDED:
                ends[row] = now
                if slots[row] != NO_SLOT:
                    self.busy[slots[row]] = False
                    touched.append(slots[row])
            for follower in followers[first[row] : first[row + 1]] if kind == _ENDED else (row,):
                missing[follower] -= 1
                if missing[follower]:
                    continue
                if slots[follower] == NO_SLOT:
                    self._begin(follower, now)
                else:
                    heapq.heappush(self.queues[slots[follower]], (ids[follower], follower))
                    touched.append(slots[follower])
            if not (events and events[0][1] == _RELEASED and events[0][0] == now):  # those compete for slots too
                self._fill(touched, now)
        return SlotRun(self.start, self.end)

    def _fill(self, slots: list[int], now: int) -> None:
        for slot in slots:
            if not self.busy[slot] and self.queues[slot]:
                self.busy[slot] = True
                self._begin(heapq.heappop(self.queues[slot])[1], now)
        slots.clear()

    def _begin(self, row: int, now: int) -> None:
        self.starts[row] = now
        if row in self.arrivals.member_of:
            for event in self.arrivals.arrive(row, now):
                heapq.heappush(self.events, event)
        else:
            heapq.heappush(self.events, (now + self.durations[row], _ENDED, row))
