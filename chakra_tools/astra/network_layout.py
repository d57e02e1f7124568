"""Lay ASTRA-sim's network out so that the collectives which go between nodes feel the slow link.

It charges a hop to the first dimension in which two ranks differ, and runs a subgroup as one flat ring. So a hop is
slow only between ranks that agree in the first dimension, whatever nodes they are on.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from chakra_tools.hardware.collective_time import Network
from chakra_tools.model.comm import Groups
from chakra_tools.model.kinds import BROADCAST, COLLECTIVE, SEND, collective_name
from chakra_tools.notes import Notes
from chakra_tools.ranks.view import JobView

_LATENCY_WITHIN = 500.0  # nanoseconds


class Dimension(NamedTuple):
    ranks: int
    bandwidth: float
    latency: float


class Traffic(NamedTuple):
    members: tuple[int, ...]
    calls: Counter[tuple[str, int]]  # by kind and size, as ASTRA-sim is told them; each rank's part counts
    is_world: bool  # such a collective goes dimension by dimension

    @property
    def comm_ops(self) -> int:
        return self.calls.total()

    @property
    def bytes(self) -> int:
        return sum(size * count for (_, size), count in self.calls.items())


def traffic_of(view: JobView, groups: Groups, world: int) -> list[Traffic]:
    calls: dict[str | tuple[int, int], Counter[tuple[str, int]]] = defaultdict(Counter)
    for rank, rank_view in view.items():
        for simulated in (comm.simulated for comm in rank_view.comm_ops):
            if simulated.type == SEND:
                calls[rank, simulated.comm_dst or 0]["send", simulated.comm_size or 0] += 1
            elif simulated.type == COLLECTIVE and simulated.comm_type != BROADCAST:
                calls[simulated.pg_name or ""][collective_name(simulated.comm_type), simulated.comm_size or 0] += 1
    traffic = []
    for route, of_route in calls.items():
        members = route if isinstance(route, tuple) else tuple(groups.get(route, range(world)))
        traffic.append(Traffic(members, of_route, isinstance(route, str) and len(members) == world))
    return traffic


def _is_misjudged(traffic: Traffic, first: int, per_node: int) -> bool:
    ranks = traffic.members
    if traffic.is_world:
        return first != per_node
    feels_it = any((rank - before) % first == 0 for before, rank in zip((ranks[-1], *ranks), ranks, strict=False))
    return feels_it != (len({rank // per_node for rank in ranks}) > 1)


def dimensions_for(ranks: int, network: Network, traffic: list[Traffic], notes: Notes) -> list[Dimension]:
    per_node = network.gpus_per_node
    if ranks <= per_node:
        return [Dimension(ranks, network.intra, _LATENCY_WITHIN)]
    if ranks % per_node:
        text = f"{ranks} ranks do not fill nodes of {per_node}, so the network file is only near to that cluster"
        notes.say("warning", "nodes_not_filled", text)
    misjudged = {
        first: [route for route in traffic if _is_misjudged(route, first, per_node)]
        for first in range(per_node, 0, -1)
        if per_node % first == 0 and ranks % first == 0
    }
    first = min(misjudged, key=lambda first: sum(route.bytes for route in misjudged[first]))
    crossing = [
        route
        for route in misjudged[first]
        if len({rank // per_node for rank in route.members}) > 1 and not route.is_world
    ]
    too_fast = sum(route.comm_ops for route in crossing)
    text = "collectives between nodes that will not feel --inter-node-bandwidth in ASTRA-sim's best layout"
    notes.count("warning", "slow_link_unfelt", text, too_fast)
    text = "collectives that ASTRA-sim will charge to the link between nodes for hops within a node"
    notes.count("warning", "slow_link_overfelt", text, sum(route.comm_ops for route in misjudged[first]) - too_fast)
    if 1 < first < per_node:
        text = f"the network's first dimension has {first} ranks, not {per_node}, so that subgroups feel the slow link"
        notes.say("replaced", "network_laid_out", text)
    slow = Dimension(ranks // first, network.inter, network.latency * 1000)
    return [Dimension(first, network.intra, _LATENCY_WITHIN), slow] if first > 1 else [slow]


def split_in_two(flat: Dimension, notes: Notes) -> list[Dimension]:
    """Split a flat network into two equal dimensions, since ASTRA-sim crashes on exit with subgroups in one."""
    factor = next((factor for factor in range(2, flat.ranks) if flat.ranks % factor == 0), None)
    if factor is None:
        text = "with subgroups on a flat network ASTRA-sim can crash as it exits, after its results"
        notes.say("warning", "flat_network_subgroups", text)
        return [flat]
    return [flat._replace(ranks=flat.ranks // factor), flat._replace(ranks=factor)]
