"""A cluster's real links, as the hosts, switches and cables of ns-3's topology file.

Rank r is host r, so a placement decides what each host is wired to. ns-3 takes the route with the fewest hops, so each
network card is a switch of two ports. That keeps a node's own traffic off the leaves.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from chakra_tools.hardware.collective_time import Network, switches_in
from chakra_tools.hardware.topology import Switches

# A message ends only with its last acknowledgement. Between nodes that crosses 8 to 12 cables, and within a node 4.
_CABLES_PER_HOP = 10
_NODE_CABLE_NS = 250
_SHORTEST_CABLE_NS = 100  # on shorter ones a pause comes too late, and packets are dropped
_BITS_PER_GB = 8e9

Device = tuple[str, int]  # its kind and its number in the cluster


class Cable(NamedTuple):
    """A link that carries both directions. Its ends are ns-3's ids."""

    near: int
    far: int
    bits_per_s: int
    nanoseconds: int


class Wiring(NamedTuple):
    hosts: int  # they have the first ids
    switches: int
    cables: list[Cable]

    def ports(self) -> int:
        """Return how many ports the largest switch has."""
        return max(Counter(end for cable in self.cables for end in cable[:2]).values(), default=0)

    def text(self) -> str:
        devices = self.hosts + self.switches
        lines = [
            f"{devices} {self.switches} {len(self.cables)}",
            " ".join(map(str, range(self.hosts, devices))),
            *(f"{near} {far} {rate}bps {nanoseconds}ns 0" for near, far, rate, nanoseconds in self.cables),
        ]
        return "\n".join(lines) + "\n"


def wiring_of(network: Network, ranks: int) -> Wiring:
    """Return the part of the cluster that the ranks can use. Failed links are left out."""
    switches = switches_in(network, ranks)
    between_ns = max(_SHORTEST_CABLE_NS, round(network.latency * 1000 / _CABLES_PER_HOP))
    levels = (
        (_within_nodes(switches), network.intra, _NODE_CABLE_NS),
        (_between_nodes(switches), network.inter, between_ns),
    )
    ids: dict[Device, int] = {("host", rank): rank for rank in range(ranks)}
    cables = []
    for links, gb_per_s, nanoseconds in levels:
        for near, far, speed in links:
            if speed:
                rate = max(1, round(gb_per_s * speed * _BITS_PER_GB))
                cables.append(Cable(ids.setdefault(near, len(ids)), ids.setdefault(far, len(ids)), rate, nanoseconds))
    return Wiring(ranks, len(ids) - ranks, cables)


def _within_nodes(switches: Switches) -> Iterator[tuple[Device, Device, float]]:
    nodes = switches.position // switches.topology.gpus_per_node
    neighbours = np.bincount(nodes) - 1
    for rank, (gpu, node) in enumerate(zip(switches.position.tolist(), nodes.tolist(), strict=True)):
        if neighbours[node]:
            yield ("host", rank), ("node", node), switches.nvlink_speed[gpu]


def _between_nodes(switches: Switches) -> Iterator[tuple[Device, Device, float]]:
    """Yield the ends of each link from the cards upwards, and its speed in cards."""
    gpus = switches.position
    if len(np.unique(gpus // switches.topology.gpus_per_node)) == 1:
        return
    leaves = switches.leaf_of(gpus)
    for rank, (gpu, leaf) in enumerate(zip(gpus.tolist(), leaves.tolist(), strict=True)):
        yield ("host", rank), ("card", gpu), switches.card_speed[gpu]
        yield ("card", gpu), ("leaf", leaf), switches.card_speed[gpu]

    used_leaves = np.unique(leaves).tolist()
    for leaf in used_leaves if len(used_leaves) > 1 else ():
        first_spine = leaf // switches.leaves_per_pod * switches.spines
        for plane, speed in enumerate(switches.leaf_speed[leaf].tolist()):
            yield ("leaf", leaf), ("spine", first_spine + plane), speed * switches.leaf_rate

    used_pods = np.unique(leaves // switches.leaves_per_pod).tolist()
    for pod in used_pods if len(used_pods) > 1 else ():
        for (plane, core), speed in np.ndenumerate(switches.pod_speed[pod]):
            spine = "spine", pod * switches.spines + plane
            yield spine, ("core", plane * switches.cores + core), float(speed) * switches.pod_rate


def cables_between(switches: Switches, source: int, target: int) -> int:
    """Return how many cables a packet crosses from one rank to another."""
    gpus = switches.position[[source, target]]
    leaves = switches.leaf_of(gpus)
    holders = gpus // switches.topology.gpus_per_node, leaves, leaves // switches.leaves_per_pod
    return 2 + 2 * next((level for level, (one, other) in enumerate(holders) if one == other), len(holders))
