"""The switches between a cluster's nodes: where each rank lies, which links there are, and how fast each is.

Each GPU has a network card on a leaf. Each leaf has one link to each spine of its pod. The nth spine of every pod has
one link to each core of the nth plane. All of these are numbered from 0 through the whole cluster.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.errors import ChakraError, require
from chakra_tools.files import PathLike
from chakra_tools.records import MAX_WORLD
from chakra_tools.text import quantity_in, runs_of

ROUTINGS = "adaptive", "ecmp"
PLACEMENTS = "ordered", "scattered", "scattered-nodes"
USUAL_GPUS_PER_LEAF = 32  # half of a switch's 64 ports
LINK_KINDS = "card_up", "card_down", "leaf_up", "leaf_down", "pod_up", "pod_down"

_LINK = re.compile(r"(nvlink|card|node|leaf|spine|pod)(\d{1,9})(?:-(spine|core)(\d{1,9}))?")
_LINK_NAMES = "card5, node2, nvlink5, leaf1, leaf1-spine0, spine0, spine0-core3 or pod1"
_POSITIONS = re.compile(r"\[?[\d\s,-]*\d[\s,]*\]?")
_RUN = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?")
_SPEEDS = 1e-6, 1e6
_LARGEST_FILE = 1 << 24


class Topology(NamedTuple):
    """A cluster's settings beyond its two bandwidths. With no `gpus_per_leaf`, one switch joins all the cards."""

    gpus_per_node: int
    gpus_per_leaf: int | None = None
    oversubscription: float = 1.0
    rails: bool = False
    gpus_per_pod: int | None = None
    pod_oversubscription: float = 1.0
    routing: str = "adaptive"
    placement: str = "ordered"  # or positions, as `placement_in` writes them
    link_speed: str = ""  # as `link_speeds_in` writes them


def names_a_file(placement: object) -> bool:
    if isinstance(placement, str):
        return placement not in PLACEMENTS and not _POSITIONS.fullmatch(placement)
    return isinstance(placement, os.PathLike)


def read_placement(path: PathLike) -> str:
    """Return the GPUs that a file lists, as runs such as 0-7,32-39."""
    try:
        with open(path, encoding="utf-8-sig") as stream:
            text = re.sub("#.*", "", stream.read(_LARGEST_FILE))
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        advice = f"A placement is {', '.join(PLACEMENTS)}, or a file with each rank's GPU."
        raise ChakraError(f"Cannot read the placement {path}: {cause}.", advice) from error
    return runs_of(_positions_in(text.strip(), os.fspath(path)).tolist())


@lru_cache(maxsize=4)  # each rank's graph records the same one
def placement_in(text: str) -> str:
    """Return a placement's name, or else the GPUs that the text lists, as runs."""
    return text if text in PLACEMENTS else runs_of(_positions_in(text, "The placement").tolist())


def _positions_in(text: str, where: str) -> Array:
    advice = "List the number of each rank's GPU in the cluster, in the order of the ranks, as in 0-7,32-39."
    runs = [_RUN.fullmatch(word) for word in text.strip("[]").replace(",", " ").split()]
    if not runs or not all(runs):
        raise ChakraError(f"{where} is no list of GPUs.", advice)
    spans = [range(int(run[1]), int(run[2] or run[1]) + 1) for run in runs if run]
    if not all(spans) or max(span.stop for span in spans) > MAX_WORLD or sum(map(len, spans)) > MAX_WORLD:
        raise ChakraError(f"{where} has a run that goes down, or GPUs past the limit of {MAX_WORLD:,}.", advice)
    positions = np.concatenate([np.arange(span.start, span.stop) for span in spans])
    uses = np.bincount(positions)
    if uses.max() > 1:
        raise ChakraError(f"{where} puts {uses.max()} ranks on GPU {uses.argmax()}.", advice)
    return positions


def link_speeds_in(speeds: Mapping[str, float] | str) -> str:
    """Return the speeds of some links as text such as "card5=0.5 leaf1-spine0=0"."""
    wanted = 'such as "leaf1-spine0=0.5", or a dict from links to speeds'
    require(isinstance(speeds, Mapping | str), "link_speed", speeds, wanted)
    words = speeds.replace(",", " ").split() if isinstance(speeds, str) else [f"{k}={v}" for k, v in speeds.items()]
    by_link: dict[str, float] = {}
    for word in words:
        name, _, number = word.lower().partition("=")
        link = _LINK.fullmatch(name)
        if not link or (link[3] and (link[1], link[3]) not in (("leaf", "spine"), ("spine", "core"))):
            raise ChakraError(f"{name!r:.80} names no link.", f"Give LINK=X, where LINK is such as {_LINK_NAMES}.")
        speed = quantity_in(number, {"": 1})
        if speed is None or (speed and not _SPEEDS[0] <= speed <= _SPEEDS[1]):
            raise ChakraError(f"{word!r:.80} gives no speed.", "Give LINK=X, where 0.5 is half speed and 0 has failed.")
        if by_link.setdefault(name, speed) != speed:
            raise ChakraError(f"{name} is given two speeds.", "Only sweep and plan try several.")
    return " ".join(f"{name}={speed:.12g}" for name, speed in by_link.items())


def _dealt(count: int, size: int) -> Array:
    """Return where each of `count` things goes if they are dealt in turn over just enough holders of `size`."""
    holders = -(-count // size)
    index = np.arange(count)
    places: Array = index % holders * size + index // holders
    return places


class Switches:
    """The links of a cluster that is just large enough for a job. Their rates count in network cards."""

    def __init__(self, topology: Topology, ranks: int) -> None:
        self.topology = topology
        per_node = topology.gpus_per_node
        per_leaf = topology.gpus_per_leaf or MAX_WORLD
        self._block = per_leaf * (per_node if topology.rails else 1)  # the GPUs in a row that share their leaves
        if (topology.gpus_per_pod or 0) % self._block:
            what = f"{per_node} rails of {per_leaf}" if topology.rails else "a leaf"
            raise ChakraError(
                f"A pod of {topology.gpus_per_pod:,} GPUs does not hold whole leaves.",
                f"Make --gpus-per-pod a multiple of {self._block:,}, the GPUs of {what}.",
            )
        positions = self._positions(ranks)
        self.position = positions[:ranks]  # of each rank's GPU
        self.gpus = (int(positions.max()) // per_node + 1) * per_node
        self.leaves = int(self.leaf_of(np.arange(self.gpus)).max()) + 1
        self.leaves_per_pod = topology.gpus_per_pod // per_leaf if topology.gpus_per_pod else self.leaves
        self.pods = -(-self.leaves // self.leaves_per_pod)

        # Links are as fast as a card, except where the ratio gives no whole number of them.
        uplinks = per_leaf / topology.oversubscription if self.leaves > 1 else 0
        self.spines = math.ceil(uplinks - 1e-9)  # of a pod
        corelinks = self.leaves_per_pod / topology.pod_oversubscription if self.pods > 1 else 0
        self.cores = math.ceil(corelinks - 1e-9)  # of a plane
        self.leaf_rate = uplinks / max(1, self.spines)
        self.pod_rate = self.leaf_rate * corelinks / max(1, self.cores)

        self.nvlink_speed = np.ones(self.gpus)
        self.card_speed = np.ones(self.gpus)
        self.leaf_speed = np.ones((self.leaves, self.spines))
        self.pod_speed = np.ones((self.pods, self.spines, self.cores))
        for word in topology.link_speed.split():
            name, _, speed = word.partition("=")
            self._speeds_of(name)[...] *= float(speed)

    def _positions(self, ranks: int) -> Array:
        """Return the GPU of each rank. A list may go on with GPUs that the job does not use."""
        topology = self.topology
        per_node = topology.gpus_per_node
        rank = np.arange(ranks)
        if topology.placement == "ordered":
            return rank
        if topology.placement == "scattered":
            return _dealt(ranks, per_node)
        if topology.placement == "scattered-nodes":
            nodes = -(-ranks // per_node)
            nodes_per_block = max(1, self._block // per_node)
            block, within = np.divmod(_dealt(nodes, nodes_per_block), nodes_per_block)
            if topology.gpus_per_pod:
                blocks_per_pod = max(1, topology.gpus_per_pod // (nodes_per_block * per_node))
                block = _dealt(int(block.max()) + 1, blocks_per_pod)[block]
            scattered: Array = (block * nodes_per_block + within)[rank // per_node] * per_node + rank % per_node
            return scattered
        positions = _positions_in(topology.placement, "The placement")
        if len(positions) < ranks:
            cause = f"The placement has GPUs for {len(positions):,} ranks, and the job has {ranks:,}."
            raise ChakraError(cause, "List a GPU for each rank.")
        return positions

    def _speeds_of(self, name: str) -> Array:
        """Return a view of the speeds of the links with that name."""
        link = _LINK.fullmatch(name)
        assert link
        kind = link[1]
        number = int(link[2])
        far_number = int(link[4] or 0)
        per_node = self.topology.gpus_per_node
        counts = {
            "nvlink": self.gpus,
            "card": self.gpus,
            "node": self.gpus // per_node,
            "leaf": self.leaves if self.spines else 0,
            "spine": self.pods * self.spines,
            "pod": self.pods if self.cores else 0,
        }
        _require_link(name, kind, number, range(counts[kind]))
        if kind in ("nvlink", "card"):
            return (self.card_speed if kind == "card" else self.nvlink_speed)[number : number + 1]
        if kind == "node":
            return self.card_speed[number * per_node : (number + 1) * per_node]
        if kind == "pod":
            return self.pod_speed[number : number + 1]
        if kind == "leaf":
            if not link[3]:
                return self.leaf_speed[number : number + 1]
            first = number // self.leaves_per_pod * self.spines
            _require_link(name, "spine", far_number, range(first, first + self.spines))
            return self.leaf_speed[number, far_number - first : far_number - first + 1]
        pod, plane = divmod(number, self.spines)
        if not link[3]:
            return self.leaf_speed[pod * self.leaves_per_pod : (pod + 1) * self.leaves_per_pod, plane]
        first = plane * self.cores
        _require_link(name, "core", far_number, range(first, first + self.cores))
        return self.pod_speed[pod, plane, far_number - first : far_number - first + 1]

    def leaf_of(self, gpus: Array) -> Array:
        per_node = self.topology.gpus_per_node
        leaves: Array = gpus // self._block
        return leaves * per_node + gpus % per_node if self.topology.rails else leaves

    @cached_property
    def rates(self) -> Array:
        """The rate of each link in each direction, in the order of LINK_KINDS."""
        each_way = self.card_speed, self.leaf_speed.ravel() * self.leaf_rate, self.pod_speed.ravel() * self.pod_rate
        return np.concatenate([rates for rates in each_way for _ in ("up", "down")])

    @cached_property
    def first_link(self) -> dict[str, int]:
        """Where the links of each of LINK_KINDS start among `rates`."""
        counts = np.repeat([self.gpus, self.leaf_speed.size, self.pod_speed.size], 2)
        return dict(zip(LINK_KINDS, (np.cumsum(counts) - counts).tolist(), strict=True))

    def path_rates(self, source_leaf: int, target_leaf: int) -> Array:
        """Return what each path between two leaves can carry, by spine and core. Within a pod there is one column."""
        by_spine = np.minimum(self.leaf_speed[source_leaf], self.leaf_speed[target_leaf])[:, np.newaxis]
        source_pod, target_pod = source_leaf // self.leaves_per_pod, target_leaf // self.leaves_per_pod
        rates: Array = by_spine
        if source_pod != target_pod:
            by_core = np.minimum(self.pod_speed[source_pod], self.pod_speed[target_pod])
            of_plane = by_core.mean(axis=1, keepdims=True)
            rates = by_core * np.minimum(by_spine, of_plane) / np.maximum(of_plane, 1e-30)
        if not rates.any():
            cause = f"No path is left from leaf{source_leaf} to leaf{target_leaf}, so the job would hang."
            raise ChakraError(cause, "Fail fewer links, or leave those GPUs out with --placement FILE.")
        return rates

    @cached_property
    def health(self) -> Array:
        """A code for each leaf. Leaves with the same code have the same speeds on all the links above them."""
        _, of_pod = np.unique(self.pod_speed.reshape(self.pods, -1), axis=0, return_inverse=True)
        pod = np.arange(self.leaves) // self.leaves_per_pod
        _, codes = np.unique(np.column_stack([self.leaf_speed, of_pod.ravel()[pod]]), axis=0, return_inverse=True)
        return codes.ravel()


def _require_link(name: str, kind: str, number: int, numbers: range) -> None:
    if number in numbers:
        return
    if numbers:
        advice = f"There, a {kind}'s number is from {numbers[0]} to {numbers[-1]}."
    else:
        flag = "--gpus-per-pod" if kind in ("pod", "core") else "--gpus-per-leaf"
        advice = f"The job lies below one switch of that level, so it has no such links; {flag} makes more."
    raise ChakraError(f"The job's cluster has no link {name}.", advice)


switches_of = lru_cache(maxsize=16)(Switches)
