"""How long a collective or a transfer takes, in microseconds, from its kind, its bytes and where its members are."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from chakra_tools.errors import ChakraError

FOLDER = Path(__file__).with_name("fabrics")
MEASURED_RANKS = 2, 4, 8
USUAL_LATENCY = 5.0  # of a hop between nodes, as NCCL reckons it
_LOCAL_HOP = 0.6
_NIC_EFFICIENCY = 0.95


class Fabric(msgspec.Struct):
    """A node's collectives, as measured."""

    link: float
    sizes: list[int]  # as nccl-tests counts them: an all-gather's is the whole
    times_us: dict[str, list[list[float]]]  # by kind, then by MEASURED_RANKS, then by size
    source: str


class Network(NamedTuple):
    fabric: str
    gpus_per_node: int
    intra: float  # GB/s for each GPU
    inter: float
    latency: float = USUAL_LATENCY
    per_peer: float | None = None  # the share of `intra` that one pair has, where each has its own link


class Placement(NamedTuple):
    ranks: int
    nodes: int
    on_a_node: int  # the most

    @classmethod
    def of(cls, ranks: Iterable[int], gpus_per_node: int) -> Placement:
        counts = Counter(rank // gpus_per_node for rank in ranks)
        return cls(counts.total(), len(counts), max(counts.values()))


@cache
def fabric_named(name: str) -> Fabric:
    known = {path.stem: path for path in FOLDER.glob("*.json")}
    if name not in known:
        raise ChakraError(f"No fabric is named {name!r}.", f"They are {', '.join(sorted(known))}.")
    return msgspec.json.decode(known[name].read_bytes(), type=Fabric)


def _at_size(sizes: list[int], times: list[float], size: float) -> float:
    """Straight between measured sizes; beyond them, at the last rate."""
    if size <= sizes[0]:
        return times[0]
    upper = min(bisect_right(sizes, size), len(sizes) - 1)
    return times[upper - 1] + (times[upper] - times[upper - 1]) * (size - sizes[upper - 1]) / (
        sizes[upper] - sizes[upper - 1]
    )


def within_node(fabric: Fabric, kind: str, total: float, ranks: int, link: float) -> float:
    """A faster link makes a call as if it were smaller, so its latency stays."""
    if kind not in fabric.times_us:  # all of its bytes cross one link, as in an all-to-all of two with twice as many
        kind, total, ranks = "all_to_all", 2 * total, 2
    size = total * fabric.link / link
    times = [_at_size(fabric.sizes, own, size) for own in fabric.times_us[kind]]
    if ranks <= MEASURED_RANKS[-1]:
        return _at_size(list(MEASURED_RANKS), times, ranks)
    most = MEASURED_RANKS[-1]
    hops = (ranks - most) * _LOCAL_HOP * (2 if kind == "all_reduce" else 1)
    return _at_size(fabric.sizes, fabric.times_us[kind][-1], size * (1 - 1 / ranks) / (1 - 1 / most)) + hops


class Parts(NamedTuple):
    """The two levels work at once."""

    within: float
    between: float
    latency: float

    def total(self, within_factor: float = 1.0) -> float:
        return max(self.within * within_factor, self.between) + self.latency


def collective_time(network: Network, kind: str, size: float, spread: Placement) -> Parts:
    """`size` is one rank's input."""
    ranks, nodes, local = spread
    total = size * ranks if kind == "all_gather" else size
    link = network.intra * min(1.0, network.per_peer * max(1, local - 1)) if network.per_peer else network.intra
    kind = "all_reduce" if kind == "barrier" else kind
    within = within_node(
        fabric_named(network.fabric), kind, total * (local / ranks if kind == "all_to_all" else 1), max(2, local), link
    )
    if nodes == 1:
        return Parts(within, 0, 0)
    if local == 1:  # nothing moves within a node, but the kernel still has to start
        within = within_node(fabric_named(network.fabric), kind, 0, 2, link)
    ring = (nodes - 1) * network.latency + (ranks - nodes - local + 1) * _LOCAL_HOP
    tree = math.ceil(math.log2(nodes)) * network.latency
    # The bytes on each GPU's own network card, and the hops' latency.
    if kind == "all_reduce":
        carried, latency = 2 * (1 - 1 / nodes) * total / local, 2 * min(ring, tree)
    elif kind in ("all_gather", "reduce_scatter"):
        carried, latency = (1 - 1 / ranks) * total / local, ring
    elif kind == "all_to_all":
        carried, latency = (1 - local / ranks) * total, network.latency + (ranks - local) * _LOCAL_HOP
    else:
        carried, latency = total / local, ring
    return Parts(within, carried / (network.inter * _NIC_EFFICIENCY * 1e3), latency)
