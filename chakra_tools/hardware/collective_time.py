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

from chakra_tools.errors import ChakraError

FOLDER = Path(__file__).with_name("fabrics")
_GENERATIONS = ("l40s", "a100", "h100", "h200", "b200")  # the fabrics, the slowest first
MEASURED_RANKS = (2, 4, 8)
RING_KINDS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")

# Microseconds for a hop between nodes and for one within a node, as NCCL assumes them (src/graph/tuning.cc).
USUAL_LATENCY = 5.0
_LOCAL_HOP_US = 0.6
_NIC_EFFICIENCY = 0.95  # an estimate of the share of a network card's line rate that is left after its headers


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


class Placement(NamedTuple):
    """Where a collective's ranks are."""

    ranks: int
    nodes: int
    ranks_per_node: int  # on its fullest node

    @classmethod
    def of(cls, ranks: Iterable[int], gpus_per_node: int) -> Placement:
        counts = Counter(rank // gpus_per_node for rank in ranks)
        return cls(ranks=counts.total(), nodes=len(counts), ranks_per_node=max(counts.values()))

    @property
    def crosses_nodes(self) -> bool:
        return self.nodes > 1


class CollectiveTime(NamedTuple):
    """Microseconds. The links within and between the nodes work at the same time."""

    within: float
    between: float
    latency: float

    def total(self) -> float:
        return max(self.within, self.between) + self.latency


def collective_time(network: Network, kind: str, size: float, placement: Placement) -> CollectiveTime:
    """`size` is the bytes of one rank's input."""
    if kind == "barrier":
        kind = "all_reduce"
    total_bytes = size * placement.ranks if kind == "all_gather" else size
    within_us = _time_within_nodes(network, kind, total_bytes, placement)
    if not placement.crosses_nodes:
        return CollectiveTime(within_us, 0, 0)
    nic_bytes_per_us = network.inter * _NIC_EFFICIENCY * 1e3
    between_us = _bytes_on_each_nic(kind, total_bytes, placement) / nic_bytes_per_us
    return CollectiveTime(within_us, between_us, _latency(network, kind, placement))


def bus_factor(kind: str, ranks: int) -> float:
    """Return the bytes on each link for each byte of a rank's input, as nccl-tests counts them."""
    if kind not in RING_KINDS:
        return 1
    if kind == "all_gather":
        return ranks - 1
    passes = 2 if kind == "all_reduce" else 1
    return passes * (ranks - 1) / ranks


def _time_within_nodes(network: Network, kind: str, total_bytes: float, placement: Placement) -> float:
    local_ranks = placement.ranks_per_node
    link = network.intra
    if network.per_peer:
        peers = max(1, local_ranks - 1)
        link *= min(1.0, network.per_peer * peers)
    if placement.crosses_nodes and local_ranks == 1:
        total_bytes = 0  # nothing moves within a node, but the kernel still has to start
    elif kind == "all_to_all":
        total_bytes *= local_ranks / placement.ranks
    return _measured_time(fabric_named(network.fabric), kind, total_bytes, max(2, local_ranks), link)


def _bytes_on_each_nic(kind: str, total_bytes: float, placement: Placement) -> float:
    """Each GPU has its own network card, so the GPUs of a node share the node's traffic."""
    ranks, nodes, local_ranks = placement
    if kind == "all_reduce":
        return 2 * (1 - 1 / nodes) * total_bytes / local_ranks
    if kind in ("all_gather", "reduce_scatter"):
        return (1 - 1 / ranks) * total_bytes / local_ranks
    if kind == "all_to_all":
        return (1 - local_ranks / ranks) * total_bytes
    return total_bytes / local_ranks


def _latency(network: Network, kind: str, placement: Placement) -> float:
    """Return the latency of the hops that the measured time of one node does not hold."""
    ranks, nodes, local_ranks = placement
    if kind == "all_to_all":
        return network.latency + (ranks - local_ranks) * _LOCAL_HOP_US
    hops_in_other_nodes = ranks - nodes - local_ranks + 1
    ring_us = (nodes - 1) * network.latency + hops_in_other_nodes * _LOCAL_HOP_US
    if kind != "all_reduce":
        return ring_us
    tree_us = math.ceil(math.log2(nodes)) * network.latency
    return 2 * min(ring_us, tree_us)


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
