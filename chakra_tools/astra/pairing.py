"""Match comm ops as ASTRA-sim does: by their turn in a group, and by route, tag and size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from chakra_tools.astra.rank_faults import about_row
from chakra_tools.model.finding import Finding
from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import BROADCAST, COLLECTIVE, DEFAULT_GROUP, RECV, SEND, collective_name
from chakra_tools.model.tables import Array, Collectives

ByRank = dict[int, list[int]]  # rows of `CommOps`
Route = tuple[int | None, int | None, int | None, int | None]  # source, destination, tag, size


class Pairing:
    def __init__(self, graphs: Graphs, starts: Array, world: int) -> None:
        """`starts` are when each rank, left alone, reaches its comm ops."""
        self.graphs = graphs
        self.world = world
        self.present = set(graphs.ranks)
        self.simulated_ops = [comm.simulated for comm in graphs.comm_ops.records]
        self.in_group: dict[str, ByRank] = defaultdict(lambda: defaultdict(list))
        self.on_route: dict[Route, dict[int, list[int]]] = defaultdict(lambda: {SEND: [], RECV: []})
        self.broadcasts: list[int] = []
        rank_index = graphs.nodes.rank_index(graphs.comm_ops.node)
        order = np.lexsort((starts, rank_index))
        for comm, index in zip(order.tolist(), rank_index[order].tolist(), strict=True):
            self._add(graphs.ranks[index], comm)

    def _add(self, rank: int, comm: int) -> None:
        simulated = self.simulated_ops[comm]
        if simulated.type in (SEND, RECV):
            source, destination = (rank, simulated.comm_dst) if simulated.type == SEND else (simulated.comm_src, rank)
            self.on_route[source, destination, simulated.comm_tag, simulated.comm_size][simulated.type].append(comm)
        elif simulated.type == COLLECTIVE and simulated.comm_type == BROADCAST:
            self.broadcasts.append(comm)
        elif simulated.type == COLLECTIVE:
            self.in_group[simulated.pg_name or DEFAULT_GROUP][rank].append(comm)

    def collectives(self) -> Collectives:
        turns = [list(turn) for comm_ops in self.in_group.values() for turn in zip(*comm_ops.values(), strict=False)]
        pairs = [list(pair) for sides in self.on_route.values() for pair in zip(sides[SEND], sides[RECV], strict=False)]
        return Collectives.of(turns + pairs, [[len(turn)] * len(turn) for turn in turns] + [[1, 2]] * len(pairs))

    def faults(self) -> Iterator[Finding]:
        groups = self.graphs.groups
        for comm in self.broadcasts:
            name = self.simulated_ops[comm].pg_name or DEFAULT_GROUP
            if name != DEFAULT_GROUP and name not in groups:
                yield self._about(comm, "undefined_group", f"uses group {name}, which is not in the groups file")
        if DEFAULT_GROUP in self.in_group and len(self.in_group) > 1:
            text = "uses the default group beside listed groups, on which ASTRA-sim hangs: "
            first = next(iter(self.in_group[DEFAULT_GROUP].values()))[0]
            yield self._about(first, "default_group_mixed", text + "list the world under another number")
        for name, comm_ops in self.in_group.items():
            yield from self._group_faults(
                name, range(self.world) if name == DEFAULT_GROUP else groups.get(name), comm_ops
            )
        for route, sides in self.on_route.items():
            yield from self._route_faults(route, sides[SEND], sides[RECV])

    def _route_faults(self, route: Route, sends: list[int], receives: list[int]) -> Iterator[Finding]:
        source, destination, tag, size = route
        for comm in sends[len(receives) :] + receives[len(sends) :]:
            peer = destination if self.simulated_ops[comm].type == SEND else source
            if peer in self.present or peer is None or peer not in range(self.world):
                text = f"has no other side (from rank {source} to rank {destination}, tag {tag}, {size} bytes)"
                yield self._about(comm, "unmatched_transfer", text)

    def _group_faults(self, name: str, members: Sequence[int] | None, comm_ops: ByRank) -> Iterator[Finding]:
        first = next(iter(comm_ops.values()))[0]
        if members is None:
            yield self._about(first, "undefined_group", f"uses group {name}, which is not in the groups file")
            return
        if len(members) < 2:
            yield self._about(first, "group_of_one", f"uses group {name}, which has one member; ASTRA-sim hangs")
        for rank in comm_ops.keys() - set(members):
            yield self._about(comm_ops[rank][0], "not_a_member", f"uses group {name}, which lacks this rank")
        longest = max(comm_ops, key=lambda rank: len(comm_ops[rank]))
        for rank in members:
            if rank in self.present:
                yield from self._first_difference(name, rank, comm_ops.get(rank, []), longest, comm_ops[longest])

    def _first_difference(
        self, name: str, rank: int, rank_ops: list[int], other: int, other_ops: list[int]
    ) -> Iterator[Finding]:
        for turn, (comm, counterpart) in enumerate(zip(rank_ops, other_ops, strict=False), 1):
            here = self.simulated_ops[comm]
            there = self.simulated_ops[counterpart]
            if (here.comm_type, here.comm_size) != (there.comm_type, there.comm_size):
                differs = (
                    f"{self._told(counterpart)} on rank {other} (node {self.graphs.comm_ops.records[counterpart].node})"
                )
                text = f"is collective {turn} of group {name}: {self._told(comm)} here, but {differs}"
                yield self._about(comm, "collectives_disagree", f"{text}; ASTRA-sim deadlocks")
                return
        if len(rank_ops) < len(other_ops):
            count = len(rank_ops)
            text = f"is collective {count + 1} of group {name}; it waits forever, as rank {rank} has {count}"
            yield self._about(other_ops[len(rank_ops)], "unmatched_collective", text)

    def _told(self, comm: int) -> str:
        return f"{collective_name(self.simulated_ops[comm].comm_type)} of {self.simulated_ops[comm].comm_size} bytes"

    def _about(self, comm: int, code: str, text: str) -> Finding:
        return about_row(self.graphs, self.graphs.comm_ops.node[comm], code, text)
