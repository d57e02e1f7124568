"""Run the graphs of many ranks together, event by event."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from chakra_tools.graph.model import COMPUTE, ORDER, RECV, STREAM_WAIT, Job, Node

Key = tuple[int, int]  # rank, node id


class Meeting(Struct, eq=False):
    """Nodes that communicate with each other. Each ends once the first `needs` members have arrived."""

    members: list[Key]
    needs: list[int]


class Lags(NamedTuple):
    """How soon device work can start after its launch, the work ahead of it, and work on another stream."""

    launch: int
    queue: int
    stream_wait: int


class Schedule(Struct):
    start: dict[int, dict[int, int]]  # by rank and node id; nodes that never start or end are missing
    end: dict[int, dict[int, int]]
    last_to_arrive: dict[Key, Key] = {}  # for nodes that waited for another rank


def slot_of(node: Node) -> str | None:
    """ASTRA-sim runs one node at a time in each slot."""
    if node.on_host:
        return "host"
    return "compute" if node.type == COMPUTE else None if node.type == RECV else "comm"


def transfer_of(node: Node) -> int:
    return node.duration if node.comm is None or node.comm.transfer is None else node.comm.transfer


def lead_of(node: Node) -> int:
    """The part of a device node's duration that passes before its work starts."""
    return max(0, node.duration - (node.inclusive if node.comm is None else transfer_of(node)))


def last_ends(node: Node, ends: dict[int, int]) -> tuple[int | None, ...]:
    """When the last source of each cause in `Lags` ended."""
    launched = [ends[edge.source] for edge in node.edges if edge.kind not in (STREAM_WAIT, ORDER)]
    awaited = [ends[edge.source] for edge in node.edges if edge.kind == STREAM_WAIT]
    return tuple(max(times, default=None) for times in (launched, [ends[source] for source in node.after], awaited))


def delay_of(node: Node, lags: Lags, ready: int, ends: dict[int, int]) -> int:
    return max(
        [0, *(end + lag - ready for end, lag in zip(last_ends(node, ends), lags, strict=True) if end is not None)]
    )


class _Gathering:
    def __init__(self, meeting: Meeting) -> None:
        self.meeting = meeting
        self.arrivals: dict[int, int] = {}
        self.latest: list[tuple[int, int]] = []  # for each prefix that has arrived: the time and place of its last
        self.waiting: dict[int, list[tuple[int, int]]] = defaultdict(list)

    def arrive(self, place: int, index: int, time: int) -> list[tuple[int, int, int]]:
        """Returns who can go now: the node's index, when, and the place of the member that held it up."""
        self.arrivals[place] = time
        needs = self.meeting.needs[place]
        released = [(place, index)] if needs <= len(self.latest) else []
        if not released:
            self.waiting[needs].append((place, index))
        while (next_place := len(self.latest)) in self.arrivals:
            self.latest.append(max([(self.arrivals[next_place], next_place), *self.latest[-1:]]))
            released += self.waiting.pop(next_place + 1, ())
        going = []
        for member, node in released:
            own, needs = (self.arrivals[member], member), self.meeting.needs[member]
            held = self.latest[needs - 1] if needs and self.latest[needs - 1][0] > own[0] else own
            going.append((node, *held))
        return going


def simulate(
    job: Job,
    meetings: list[Meeting],
    offsets: dict[int, int] | None = None,
    slots: bool = False,
    duration: Callable[[Node], int] | None = None,
    lags: dict[int, dict[int, Lags]] | None = None,
) -> Schedule:
    """With `slots`, ASTRA-sim's rules hold: one node a slot, lowest id first, and ORDER edges count."""
    nodes: list[Node] = []
    ranks: list[int] = []
    followers: list[list[int]] = []
    missing: list[int] = []
    seats: dict[int, tuple[_Gathering, int]] = {}
    indexes: dict[int, dict[int, int]] = {}
    for rank, graph in job.items():
        index_of = indexes[rank] = {node.id: index for index, node in enumerate(graph.nodes, len(nodes))}
        followers += [[] for _ in graph.nodes]
        for index, node in enumerate(graph.nodes, len(nodes)):
            sources = set(node.sources(slots)) if node.edges else {*node.after, *node.parents}
            missing.append(len(sources))
            for source in sources:
                if source in index_of:
                    followers[index_of[source]].append(index)
        nodes += graph.nodes
        ranks += [rank] * len(graph.nodes)
    for meeting in meetings:
        gathering = _Gathering(meeting)
        seats.update({indexes[rank][node]: (gathering, place) for place, (rank, node) in enumerate(meeting.members)})

    schedule = Schedule({rank: {} for rank in job}, {rank: {} for rank in job})
    ending: list[tuple[int, int]] = []  # a negative index stands for a node with no sources that may now start
    queues: dict[tuple[int, str | None], list[tuple[int, int]]] = defaultdict(list)
    busy: set[tuple[int, str | None]] = set()

    def begin(index: int, now: int) -> None:
        node, rank = nodes[index], ranks[index]
        schedule.start[rank][node.id] = now
        if lags and (own := lags[rank].get(node.id)):
            now += delay_of(node, own, now, schedule.end[rank])
        if index not in seats:
            heapq.heappush(ending, (now + (duration(node) if duration else node.duration), index))
            return
        gathering, place = seats[index]
        for released, time, holder in gathering.arrive(place, index, now + node.duration - transfer_of(node)):
            going = nodes[released]
            if holder != seats[released][1]:
                schedule.last_to_arrive[ranks[released], going.id] = gathering.meeting.members[holder]
            heapq.heappush(ending, (time + (duration(going) if duration else transfer_of(going)), released))

    for index, count in enumerate(missing):
        if not count:
            heapq.heappush(ending, ((offsets or {}).get(ranks[index], 0), index - len(nodes)))
    touched = []
    while ending:
        now, index = heapq.heappop(ending)
        if index < 0:
            ready = [index + len(nodes)]
        else:
            schedule.end[ranks[index]][nodes[index].id] = now
            ready = []
            for follower in followers[index]:
                missing[follower] -= 1
                if not missing[follower]:
                    ready.append(follower)
            if slots:
                touched.append((ranks[index], slot_of(nodes[index])))
                busy.discard(touched[-1])
        for one in ready:
            if slots and (slot := slot_of(nodes[one])):
                touched.append((ranks[one], slot))
                heapq.heappush(queues[touched[-1]], (nodes[one].id, one))
            else:
                begin(one, now)
        if touched and not (ending and ending[0][1] < 0 and ending[0][0] == now):
            for place in touched:
                if place not in busy and queues[place]:
                    busy.add(place)
                    begin(heapq.heappop(queues[place])[1], now)
            touched.clear()
    return schedule
