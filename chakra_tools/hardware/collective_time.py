"""The network model: how long a collective or a transfer takes, from its kind, its size and where its ranks are."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from chakra_tools.errors import ChakraError
from chakra_tools.hardware.flows import BY_LUCK, Luck, Pattern, Routes, routes_of
from chakra_tools.hardware.topology import Switches, Topology, switches_of

FOLDER = Path(__file__).with_name("fabrics")
_GENERATIONS = ("l40s", "a100", "h100", "h200", "b200")  # the fabrics, the slowest first
MEASURED_RANKS = (2, 4, 8)
TRANSFERS = ("send", "recv")
RING_KINDS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")

BETWEEN_NODES_FILE = Path(__file__).with_name("between_nodes.json")
USUAL_LATENCY = 5.0  # microseconds for a hop between nodes; the protocols' latencies hold for it
_LOCAL_HOP_US = 0.6  # of the protocol that small messages take within a node


class _Protocol(NamedTuple):
    """From NCCL's src/graph/tuning.cc. Latencies are microseconds for a hop."""

    ring_hop: float  # between nodes
    tree_hop: float
    local_hop: float
    payload: float  # the share of the bytes that are data, not flags
    most_gb_per_s: float = math.inf


_LL = _Protocol(ring_hop=2.7, tree_hop=5.0, local_hop=0.6, payload=0.5, most_gb_per_s=20)
_LL128 = _Protocol(ring_hop=4.0, tree_hop=8.5, local_hop=1.9, payload=0.92)
_SIMPLE = _Protocol(ring_hop=14.0, tree_hop=14.0, local_hop=3.4, payload=1.0)
_PAT_HOP_SPEEDUP = 3.5
_PAT_PEER_US = 2.8
_PAT_SHARE = 0.75  # of a ring's bandwidth


class BetweenNodes(msgspec.Struct):
    """What NCCL really attains across nodes. benchmarks/fit_training.py fits it to nccl-tests."""

    nic_share: float  # of a network card's line rate
    link_share: float  # of the link within a node, for a ring that also leaves the node
    ring_relay_us: float  # what each hop within a node adds to NCCL's own estimate, for large messages
    tree_relay_us: float
    all_to_all_share: float  # of the line rate
    all_to_all_peer_us: float
    send_gb_per_s: float  # at which a send's few channels stage its bytes, before they cross the network
    source: str


class Fabric(msgspec.Struct):
    """The measured times of one node's collectives."""

    link: float  # GB/s for each GPU
    sizes: list[int]  # as nccl-tests counts them: an all-gather's is that of its result
    times_us: dict[str, list[list[float]]]  # by kind, then by MEASURED_RANKS, then by size
    source: str


class Network(NamedTuple):
    fabric: str
    gpus_per_node: int
    intra: float  # GB/s for each GPU within a node
    inter: float  # and between nodes
    latency: float = USUAL_LATENCY
    per_peer: float | None = None  # the share of `intra` that one pair has, where each pair has its own link
    topology: Topology | None = None  # None: the ranks lie in order, and one switch joins the nodes at full speed
    luck: Luck = "mean"  # which of the hashes of ECMP counts


def switches_in(network: Network, ranks: int) -> Switches:
    """Return the network's switches. With no topology, one of them joins all cards."""
    return switches_of(network.topology or Topology(network.gpus_per_node), ranks)


class Placement(NamedTuple):
    """Where a collective's ranks are."""

    ranks: int
    nodes: int
    ranks_per_node: int  # on its fullest node
    routes: Routes | None = None  # through a topology, with those of the groups that run beside it

    @classmethod
    def of(cls, ranks: Iterable[int], gpus_per_node: int) -> Placement:
        counts = Counter(rank // gpus_per_node for rank in ranks)
        return cls(ranks=counts.total(), nodes=len(counts), ranks_per_node=max(counts.values()))

    @classmethod
    def together(cls, groups: Sequence[Sequence[int]], network: Network, world: int) -> Placement:
        """Return the placement of like groups that run at once. The one on the most nodes sets the pace."""
        if network.topology is None:
            placements = (cls.of(group, network.gpus_per_node) for group in groups)
            return max(placements, key=lambda placement: placement.nodes)
        routes = routes_of(switches_of(network.topology, world), groups)
        return cls(len(groups[0]), routes.nodes, routes.ranks_per_node, routes)

    @property
    def crosses_nodes(self) -> bool:
        return self.nodes > 1


class CollectiveTime(NamedTuple):
    """Microseconds. The links within and between the nodes work at the same time."""

    within: float
    between: float
    latency: float
    wire: float = 0  # for how long its bytes, flags included, keep a card of full speed busy
    on_cards: float = 0  # what `between` would be if the switches were no limit
    pattern: Pattern = Pattern.RING

    def total(self) -> float:
        return max(self.within, self.between) + self.latency


def collective_time(network: Network, kind: str, size: float, placement: Placement) -> CollectiveTime:
    """Return the time by the quickest algorithm and protocol, as NCCL chooses. `size` is one rank's input in bytes."""
    return min(times_by_algorithm(network, kind, size, placement), key=CollectiveTime.total)


def times_by_algorithm(network: Network, kind: str, size: float, placement: Placement) -> list[CollectiveTime]:
    """Return the time of each algorithm and protocol that the collective could run with."""
    routes = placement.routes
    if routes is None:
        return [time._replace(on_cards=time.between) for time in _times_on_one_switch(network, kind, size, placement)]
    network = network._replace(intra=network.intra * routes.nvlink_speed, inter=network.inter * routes.card_speed)
    times = []
    for time in _times_on_one_switch(network, kind, size, placement):
        wire_us = time.wire * routes.card_speed
        by_hash = np.maximum(time.between, wire_us * routes.busiest(time.pattern).max(axis=1)) if wire_us else [0]
        times.append(time._replace(between=float(BY_LUCK[network.luck](by_hash)), wire=wire_us, on_cards=time.between))
    return times


def _times_on_one_switch(network: Network, kind: str, size: float, placement: Placement) -> list[CollectiveTime]:
    if kind == "barrier":
        kind = "all_reduce"
    total_bytes = size * placement.ranks if kind == "all_gather" else size
    within_us = _time_within_nodes(network, kind, total_bytes, placement)
    if not placement.crosses_nodes:
        return [CollectiveTime(within_us, 0, 0)]
    if kind == "all_to_all":
        return [_all_to_all_between_nodes(network, total_bytes, placement, within_us)]
    if kind in TRANSFERS:
        between_us = total_bytes / 1e3 * (1 / network.inter + 1 / between_nodes().send_gb_per_s)
        wire_us = total_bytes / 1e3 / network.inter
        return [CollectiveTime(within_us, between_us, network.latency, wire_us, pattern=Pattern.SEND)]

    algorithms = (_ring, _tree) if kind == "all_reduce" else (_ring,)
    candidates = [
        algorithm(network, kind, total_bytes, placement, protocol)
        for algorithm in algorithms
        for protocol in (_LL, _LL128, _SIMPLE)
    ]
    if kind in ("all_gather", "reduce_scatter") and placement.ranks_per_node == 1:
        candidates.append(_pat(network, total_bytes, placement))
    # None is quicker than the same collective within one of its nodes.
    return [candidate._replace(within=max(candidate.within, within_us)) for candidate in candidates]


def bus_factor(kind: str, ranks: int) -> float:
    """Return the bytes on each link for each byte of a rank's input, as nccl-tests counts them."""
    if kind not in RING_KINDS:
        return 1
    if kind == "all_gather":
        return ranks - 1
    passes = 2 if kind == "all_reduce" else 1
    return passes * (ranks - 1) / ranks


def _link_of(network: Network, local_ranks: int) -> float:
    """Return the GB/s that a GPU has towards that many ranks of its node.

    Where each pair has a link of its own, few ranks use only a part of a GPU's links.
    """
    if not network.per_peer:
        return network.intra
    peers = max(1, local_ranks - 1)
    return network.intra * min(1.0, network.per_peer * peers)


def _time_within_nodes(network: Network, kind: str, total_bytes: float, placement: Placement) -> float:
    local_ranks = placement.ranks_per_node
    link = _link_of(network, local_ranks)
    if placement.crosses_nodes and local_ranks == 1:
        total_bytes = 0  # nothing moves within a node, but the kernel still has to start
    elif kind == "all_to_all":
        total_bytes *= local_ranks / placement.ranks
    return _measured_time(fabric_named(network.fabric), kind, total_bytes, max(2, local_ranks), link)


def _ring(network: Network, kind: str, total_bytes: float, placement: Placement, protocol: _Protocol) -> CollectiveTime:
    ranks, nodes = placement.ranks, placement.nodes
    passes = 2 if kind == "all_reduce" else 1
    bus_bytes = passes * total_bytes * (1 - 1 / ranks if kind in RING_KINDS else 1)
    local_hop_us = protocol.local_hop + (0 if protocol is _LL else between_nodes().ring_relay_us)
    hop_us = protocol.tree_hop if placement.ranks_per_node == 1 else protocol.ring_hop  # no local hop hides a part
    network_hop_us = hop_us * network.latency / USUAL_LATENCY
    latency_us = passes * ((nodes - 1) * network_hop_us + (ranks - nodes) * local_hop_us)
    return _over_all_channels(network, bus_bytes, placement, protocol, latency_us)


def _tree(network: Network, kind: str, total_bytes: float, placement: Placement, protocol: _Protocol) -> CollectiveTime:
    """Return the time by the tree algorithm.

    Two binary trees join the nodes, and a chain joins each node's ranks. Data goes up and then down.
    """
    nodes, local_ranks = placement.nodes, placement.ranks_per_node
    bus_bytes = 2 * total_bytes * (1 - 1 / nodes)
    network_hop_us = protocol.tree_hop * network.latency / USUAL_LATENCY
    latency_us = 2 * (math.log2(nodes) * network_hop_us + (local_ranks - 1) * protocol.local_hop)
    time = _over_all_channels(network, bus_bytes, placement, protocol, latency_us)
    relay_us = 0 if protocol is _LL else 2 * (local_ranks - 1) * between_nodes().tree_relay_us
    return time._replace(within=time.within + relay_us, pattern=Pattern.TREE)


def _pat(network: Network, total_bytes: float, placement: Placement) -> CollectiveTime:
    """Return the time by parallel aggregated trees, which NCCL has since 2.23 for one rank on each node.

    They move as many bytes as a ring, in fewer steps. Most go to near ranks, so they load the switches much as a ring.
    """
    ranks = placement.ranks
    hop_us = _SIMPLE.tree_hop / _PAT_HOP_SPEEDUP * network.latency / USUAL_LATENCY
    latency_us = math.log2(ranks) * hop_us + ranks * _PAT_PEER_US
    time = _over_all_channels(network, total_bytes * (1 - 1 / ranks), placement, _SIMPLE, latency_us)
    return time._replace(between=time.between / _PAT_SHARE)


def _over_all_channels(
    network: Network, bus_bytes: float, placement: Placement, protocol: _Protocol, latency_us: float
) -> CollectiveTime:
    """Return the time of those bytes on the links within nodes and between them.

    Each GPU has its own network card, so the GPUs of a node share the node's traffic.
    """
    local_ranks = placement.ranks_per_node
    nics_gb_per_s = network.inter * local_ranks * between_nodes().nic_share * protocol.payload
    between_us = bus_bytes / 1e3 / min(nics_gb_per_s, protocol.most_gb_per_s)
    link_gb_per_s = _link_of(network, local_ranks) * between_nodes().link_share * protocol.payload
    within_us = bus_bytes / 1e3 / link_gb_per_s if local_ranks > 1 else 0
    return CollectiveTime(within_us, between_us, latency_us, wire=bus_bytes / 1e3 / nics_gb_per_s)


def _all_to_all_between_nodes(
    network: Network, total_bytes: float, placement: Placement, within_us: float
) -> CollectiveTime:
    remote_peers = placement.ranks - placement.ranks_per_node
    remote_bytes = total_bytes * remote_peers / placement.ranks
    between_us = remote_bytes / 1e3 / (network.inter * between_nodes().all_to_all_share)
    # NCCL serves the peers in turn, and each turn waits for a hop.
    latency_us = network.latency * (1 + remote_peers * between_nodes().all_to_all_peer_us / USUAL_LATENCY)
    return CollectiveTime(within_us, between_us, latency_us, wire=between_us, pattern=Pattern.ALL_TO_ALL)


@cache
def between_nodes() -> BetweenNodes:
    return msgspec.json.decode(BETWEEN_NODES_FILE.read_bytes(), type=BetweenNodes)


@cache
def fabric_named(name: str) -> Fabric:
    """Measured times are noisy. Here none is above that of a larger message, or that of an older fabric."""
    known = {path.stem: path for path in FOLDER.glob("*.json")}
    if name not in known:
        raise ChakraError(f"No fabric is named {name!r}.", f"They are {', '.join(sorted(known))}.")
    fabric = msgspec.json.decode(known[name].read_bytes(), type=Fabric)
    generation = _GENERATIONS.index(name)
    older = fabric_named(_GENERATIONS[generation - 1]) if generation else fabric
    for kind, by_ranks in fabric.times_us.items():
        for times, older_times in zip(by_ranks, older.times_us[kind], strict=True):
            times[:] = _never_falling(list(map(min, times, older_times)))
    return fabric


def _never_falling(times: list[float]) -> list[float]:
    return list(accumulate(reversed(times), min))[::-1]


def _measured_time(fabric: Fabric, kind: str, total_bytes: float, ranks: int, link: float) -> float:
    """Look a collective up in a node's table. On a faster link it counts as a smaller one, so its latency stays."""
    if kind not in fabric.times_us:  # all its bytes cross one link, as in an all-to-all of two with twice as many
        kind = "all_to_all"
        total_bytes = 2 * total_bytes
        ranks = 2
    size = total_bytes * fabric.link / link
    most_ranks = MEASURED_RANKS[-1]
    if ranks <= most_ranks:
        by_ranks = [_interpolate(fabric.sizes, times, size) for times in fabric.times_us[kind]]
        return _interpolate(MEASURED_RANKS, by_ranks, ranks)

    # A longer ring carries a little more on each link, and has more hops.
    size = size * (1 - 1 / ranks) / (1 - 1 / most_ranks)
    passes = 2 if kind == "all_reduce" else 1
    extra_hops_us = (ranks - most_ranks) * _LOCAL_HOP_US * passes
    return _interpolate(fabric.sizes, fabric.times_us[kind][-1], size) + extra_hops_us


def _interpolate(points: Sequence[int], times: Sequence[float], point: float) -> float:
    """Interpolate linearly. Beyond the last point, the last slope goes on."""
    if point <= points[0]:
        return times[0]
    upper = min(bisect_right(points, point), len(points) - 1)
    lower = upper - 1
    return times[lower] + (times[upper] - times[lower]) * (point - points[lower]) / (points[upper] - points[lower])
