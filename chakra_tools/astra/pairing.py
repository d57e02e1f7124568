"""Match calls as ASTRA-sim does: by their turn in a group, and by route, tag and size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from chakra_tools.astra.rank_faults import about_row
from chakra_tools.model.finding import Finding
from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import BROADCAST, COLLECTIVE, DEFAULT_GROUP, RECV, SEND, collective_name
from chakra_tools.model.tables import Array, Collectives

ByRank = dict[int, list[int]]  # rows of `Calls`
Route = tuple[int | None, int | None, int | None, int | None]  # source, destination, tag, size


class Pairing:
    def __init__(self, graphs: Graphs, starts: Array, world: int) -> None:
        """`starts` are when each rank, left alone, reaches its calls."""
        self.graphs, self.world, self.present = graphs, world, set(graphs.ranks)
        self.wires = [call.wire for call in graphs.calls.records]
        self.in_group: dict[str, ByRank] = defaultdict(lambda: defaultdict(list))
        self.on_route: dict[Route, dict[int, list[int]]] = defaultdict(lambda: {SEND: [], RECV: []})
        self.broadcasts: list[int] = []
        rank_index = graphs.nodes.rank_index(graphs.calls.node)
        order = np.lexsort((starts, rank_index))
        for call, index in zip(order.tolist(), rank_index[order].tolist(), strict=True):
            self._add(graphs.ranks[index], call)

    def _add(self, rank: int, call: int) -> None:
        wire = self.wires[call]
        if wire.type in (SEND, RECV):
            source, destination = (rank, wire.comm_dst) if wire.type == SEND else (wire.comm_src, rank)
            self.on_route[source, destination, wire.comm_tag, wire.comm_size][wire.type].append(call)
        elif wire.type == COLLECTIVE and wire.comm_type == BROADCAST:
            self.broadcasts.append(call)
        elif wire.type == COLLECTIVE:
            self.in_group[wire.pg_name or DEFAULT_GROUP][rank].append(call)

    def collectives(self) -> Collectives:
        turns = [list(turn) for calls in self.in_group.values() for turn in zip(*calls.values(), strict=False)]
        pairs = [list(pair) for sides in self.on_route.values() for pair in zip(sides[SEND], sides[RECV], strict=False)]
        return Collectives.of(turns + pairs, [[len(turn)] * len(turn) for turn in turns] + [[1, 2]] * len(pairs))

    def faults(self) -> Iterator[Finding]:
        groups = self.graphs.groups
        for call in self.broadcasts:
            name = self.wires[call].pg_name or DEFAULT_GROUP
            if name != DEFAULT_GROUP and name not in groups:
                yield self._about(call, "undefined_group", f"uses group {name}, which is not in the groups file")
        if DEFAULT_GROUP in self.in_group and len(self.in_group) > 1:
            text = "uses the default group beside listed groups, on which ASTRA-sim hangs: "
            first = next(iter(self.in_group[DEFAULT_GROUP].values()))[0]
            yield self._about(first, "default_group_mixed", text + "list the world under another number")
        for name, calls in self.in_group.items():
            yield from self._group_faults(name, range(self.world) if name == DEFAULT_GROUP else groups.get(name), calls)
        for route, sides in self.on_route.items():
            yield from self._route_faults(route, sides[SEND], sides[RECV])

    def _route_faults(self, route: Route, sends: list[int], receives: list[int]) -> Iterator[Finding]:
        source, destination, tag, size = route
        for call in sends[len(receives) :] + receives[len(sends) :]:
            peer = destination if self.wires[call].type == SEND else source
            if peer in self.present or peer is None or peer not in range(self.world):
                text = f"has no other side (from rank {source} to rank {destination}, tag {tag}, {size} bytes)"
                yield self._about(call, "unmatched_transfer", text)

    def _group_faults(self, name: str, members: Sequence[int] | None, calls: ByRank) -> Iterator[Finding]:
        first = next(iter(calls.values()))[0]
        if members is None:
            yield self._about(first, "undefined_group", f"uses group {name}, which is not in the groups file")
            return
        if len(members) < 2:
            yield self._about(first, "group_of_one", f"uses group {name}, which has one member; ASTRA-sim hangs")
        for rank in calls.keys() - set(members):
            yield self._about(calls[rank][0], "not_a_member", f"uses group {name}, which lacks this rank")
        longest = max(calls, key=lambda rank: len(calls[rank]))
        for rank in members:
            if rank in self.present:
                yield from self._first_difference(name, rank, calls.get(rank, []), longest, calls[longest])

    def _first_difference(
        self, name: str, rank: int, own: list[int], other: int, theirs: list[int]
    ) -> Iterator[Finding]:
        for turn, (call, twin) in enumerate(zip(own, theirs, strict=False), 1):
            here, there = self.wires[call], self.wires[twin]
            if (here.comm_type, here.comm_size) != (there.comm_type, there.comm_size):
                differs = f"{self._told(twin)} on rank {other} (node {self.graphs.calls.records[twin].node})"
                text = f"is collective {turn} of group {name}: {self._told(call)} here, but {differs}"
                yield self._about(call, "collectives_disagree", f"{text}; ASTRA-sim deadlocks")
                return
        if len(own) < len(theirs):
            text = f"is collective {len(own) + 1} of group {name}; it waits forever, as rank {rank} has {len(own)}"
            yield self._about(theirs[len(own)], "unmatched_collective", text)

    def _told(self, call: int) -> str:
        return f"{collective_name(self.wires[call].comm_type)} of {self.wires[call].comm_size} bytes"

    def _about(self, call: int, code: str, text: str) -> Finding:
        return about_row(self.graphs, self.graphs.calls.node[call], code, text)
