"""The flows of NCCL's algorithms between nodes, the links that they take, and how flows share a link.

A load is a time, as a multiple of the time for which the same collective keeps a network card busy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from chakra_tools.columns import Array, ranges
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.topology import Switches

CONNECTIONS = 2  # NCCL runs each ring twice, and opens two channels to each peer
_MOST_LEAF_PAIRS = 5_000_000
_LEAST_HASHED = 1 << 16  # up to so many connections are always hashed one by one

Luck = Literal["mean", "best", "worst"]
BY_LUCK: dict[Luck, Callable[..., Any]] = {"mean": np.mean, "best": np.min, "worst": np.max}  # of the times, by hash


class Pattern(IntEnum):
    RING = 0
    TREE = 1
    ALL_TO_ALL = 2
    SEND = 3


class Flows(NamedTuple):
    """Bundles of connections. Each bundle goes from one leaf to another, or to the same."""

    source: Array  # a GPU of each leaf
    target: Array
    load: Array  # of the whole bundle
    connections: Array


class Visits:
    """Some groups' members, node by node. A visit is one group's part of one node, and they are in the ranks' order."""

    def __init__(self, gpus: Array, gpus_per_node: int) -> None:
        """`gpus` has a row for each group, with the GPU of each member."""
        flat = gpus.ravel()
        group = np.repeat(np.arange(len(gpus)), gpus.shape[1])
        keys = group * (int(flat.max()) + 1) + flat // gpus_per_node
        _, first_seen, of_member = np.unique(keys, return_index=True, return_inverse=True)
        self.members = np.lexsort((flat, first_seen[of_member]))  # indexes into the flattened `gpus`
        _, self.first, self.count = np.unique(first_seen[of_member][self.members], True, return_counts=True)
        self.group = group[self.members[self.first]]
        self.nodes = np.bincount(self.group)  # by group
        self.place = np.arange(len(self.group)) - (np.cumsum(self.nodes) - self.nodes)[self.group]  # in its group

    def member(self, visits: Array, channel: Array | int) -> Array:
        """Return the member at which a channel enters each of these visits."""
        members: Array = self.members[self.first[visits] + channel % self.count[visits]]
        return members

    def ring(self) -> tuple[Array, Array]:
        """Return each visit of a group that has several, and the next one."""
        visits = np.flatnonzero(self.nodes[self.group] > 1)
        place = self.place[visits]
        return visits, visits - place + (place + 1) % self.nodes[self.group[visits]]

    def trees(self) -> tuple[Array, Array]:
        """Return the child and the parent of each edge in NCCL's two binary trees.

        The second tree is the first one mirrored, or shifted by one if the number of nodes is odd.
        """
        children = np.flatnonzero(self.place > 0)
        place = self.place[children]
        nodes = self.nodes[self.group[children]]
        lowest_bit = place & -place
        above = (place ^ lowest_bit) | (lowest_bit << 1)
        parent = np.where(above < nodes, above, place ^ lowest_bit)
        child, parent = (
            np.concatenate([ends, np.where(nodes % 2, (ends + 1) % nodes, nodes - 1 - ends)])
            + np.tile(children - place, 2)
            for ends in (place, parent)
        )
        return child, parent


class Routes:
    """The links that some like groups load when they all run the same collective at once."""

    def __init__(self, switches: Switches, groups: Array) -> None:
        """`groups` has a row of ranks for each group. A transfer's group is its sender and its receiver."""
        self.switches = switches
        self._gpus = switches.position[groups]
        self._visits = visits = Visits(self._gpus, switches.topology.gpus_per_node)
        widest = int(visits.nodes.argmax())  # it sets the pace
        self.nodes = int(visits.nodes[widest])
        self.ranks_per_node = int(visits.count[visits.group == widest].max())
        self._crossing = self._gpus[visits.nodes > 1]
        self.card_speed = _slowest("card", switches.card_speed, self._crossing)
        with_neighbour = self._gpus.ravel()[visits.members[np.repeat(visits.count > 1, visits.count)]]
        self.nvlink_speed = _slowest("nvlink", switches.nvlink_speed, with_neighbour)
        self._busiest: dict[Pattern, Array] = {}
        self._used: dict[Pattern, int] = {}

    def busiest(self, pattern: Pattern) -> Array:
        """Return, for each hash, the load of the busiest link above the leaves, and of the busiest above the spines."""
        if pattern not in self._busiest:
            first = self.switches.first_link
            _, of_leaves, of_pods = np.split(self.loads(pattern), [first["leaf_up"], first["pod_up"]], axis=1)
            busiest = np.stack([of_leaves.max(axis=1, initial=0), of_pods.max(axis=1, initial=0)], axis=1)
            self._busiest[pattern] = busiest.astype(float).round(5)
        return self._busiest[pattern]

    def switches_used(self, pattern: Pattern) -> int:
        """Return a mask with a bit for each direction of each leaf's uplinks and each pod's, set if it uses them."""
        if pattern not in self._used:
            switches = self.switches
            first = switches.first_link
            _, of_leaves, of_pods = np.split(self.loads(pattern).any(axis=0), [first["leaf_up"], first["pod_up"]])
            by_switch = of_leaves.reshape(2 * switches.leaves, -1), of_pods.reshape(2 * switches.pods, -1)
            self._used[pattern] = int.from_bytes(
                np.packbits(np.concatenate([used.any(axis=1) for used in by_switch])).tobytes(), "big"
            )
        return self._used[pattern]

    def loads(self, pattern: Pattern) -> Array:
        """Return the load of each link, with a row for each hash. Adaptive routing has one row."""
        return _loads_of(self, pattern)

    def shares_above(self, pattern: Pattern) -> tuple[float, float]:
        """Return how much of what the cards send leaves its leaf, and how much its pod."""
        if self.nodes == 1:
            return 0.0, 0.0
        flows = self.flows(pattern)
        total = self._crossing.size if pattern == Pattern.ALL_TO_ALL else flows.load.sum()
        source, target = self.switches.leaf_of(flows.source), self.switches.leaf_of(flows.target)
        per_pod = self.switches.leaves_per_pod
        leaves_its_pod = source // per_pod != target // per_pod
        return float(flows.load[source != target].sum() / total), float(flows.load[leaves_its_pod].sum() / total)

    def cards(self, pattern: Pattern) -> tuple[Array, Array]:
        """Return the GPUs whose cards send, and those whose cards receive."""
        if pattern == Pattern.SEND:
            return self._crossing[:, 0], self._crossing[:, 1]
        return self._crossing.ravel(), self._crossing.ravel()

    def connections(self, pattern: Pattern) -> int:
        """Return how many connections share a card's sending."""
        if pattern == Pattern.TREE:
            return 2 if self.nodes == 2 else 4  # to a parent in each tree, and to two children in one of them
        peers = self._gpus.shape[1] - self.ranks_per_node if pattern == Pattern.ALL_TO_ALL else 1
        return CONNECTIONS * peers

    def flows(self, pattern: Pattern) -> Flows:
        """Return the flows between nodes. A ring or a tree has a channel for each rank of a node, through its card."""
        if pattern == Pattern.ALL_TO_ALL:
            source, target, pairs = self._between_all_leaves()
            connections = CONNECTIONS * pairs
        elif pattern == Pattern.SEND:
            source, target = self.cards(pattern)
            connections = np.full(len(source), CONNECTIONS)
        else:
            ends = self._visits.trees() if pattern == Pattern.TREE else self._visits.ring()
            if pattern == Pattern.TREE:
                ends = np.concatenate(ends), np.concatenate(ends[::-1])  # up, and then down
            channels = np.arange(self.ranks_per_node)[:, np.newaxis]
            source, target = (self._gpus.ravel()[self._visits.member(end, channels).ravel()] for end in ends)
            connections = np.full(len(source), 1 if pattern == Pattern.TREE else CONNECTIONS)
        return Flows(source, target, connections / self.connections(pattern), connections)

    def _between_all_leaves(self) -> tuple[Array, Array, Array]:
        """Return an all-to-all's bundles, each with the number of pairs of ranks that it serves.

        On rails, NCCL first moves the data within its node to the receiver's rail (PXN), if the group has a GPU there.
        """
        switches = self.switches
        per_node = switches.topology.gpus_per_node
        gpus = self._crossing.ravel()
        groups, size = self._crossing.shape
        group = np.repeat(np.arange(groups), size)
        leaf = switches.leaf_of(gpus)
        node = gpus // per_node
        rail = group * per_node + gpus % per_node
        visit = group * switches.gpus + node
        visits = len(np.unique(visit))
        senders = self.ranks_per_node
        keeps_to_rails = len(np.unique(rail)) == groups * senders and visits * senders == len(gpus)
        if switches.topology.rails and keeps_to_rails:
            group, part = rail, leaf
        else:
            senders = 1
            splits_nodes = len(np.unique(visit * switches.leaves + leaf)) > visits
            part = leaf + (node * switches.leaves if splits_nodes else 0)

        _, first, count = np.unique(group * (int(part.max()) + 1) + part, return_index=True, return_counts=True)
        _, starts, of_part, parts = np.unique(group[first], True, return_inverse=True, return_counts=True)
        if (pairs := int((parts**2).sum())) > _MOST_LEAF_PAIRS:
            cause = f"An all-to-all joins {pairs:,} pairs of leaves, and the limit is {_MOST_LEAF_PAIRS:,}."
            raise ChakraError(cause, "Give more --gpus-per-leaf, or fewer ranks.")
        source = np.repeat(np.arange(len(first)), parts[of_part])
        target = ranges(starts[of_part], parts[of_part])
        is_apart = node[first][source] != node[first][target]
        source, target = source[is_apart], target[is_apart]
        return gpus[first][source], gpus[first][target], count[source] * count[target] * senders


def _slowest(link: str, speeds: Array, gpus: Array) -> float:
    gpus = gpus.ravel()
    if not len(gpus):
        return 1.0
    slowest = int(gpus[speeds[gpus].argmin()])
    if not speeds[slowest]:
        cause = f"The job sends through {link}{slowest}, which has failed, so it would hang."
        raise ChakraError(cause, "Leave that GPU out with --placement FILE, or give the link a speed above 0.")
    return float(speeds[slowest])


def routes_of(switches: Switches, groups: Sequence[Sequence[int]]) -> Routes:
    """Return the routes of these groups. The same groups get the same object."""
    ranks = np.array(groups, np.int64)
    return _cached_routes(switches, ranks[np.lexsort(ranks.T[1::-1])].tobytes(), ranks.shape[1])


@lru_cache(maxsize=1 << 12)
def _cached_routes(switches: Switches, groups: bytes, size: int) -> Routes:
    return Routes(switches, np.frombuffer(groups, np.int64).reshape(-1, size))


def hash_count(switches: Switches) -> int:
    """Return how many hashes are tried. A larger cluster needs fewer, since its busiest link varies less."""
    if switches.topology.routing != "ecmp" or not switches.spines:
        return 1
    return 64 if switches.gpus <= 256 else 32 if switches.gpus <= 2048 else 8


@lru_cache(maxsize=64)
def _loads_of(routes: Routes, pattern: Pattern) -> Array:
    switches = routes.switches
    loads = np.zeros((hash_count(switches), len(switches.rates)), np.float32)
    if switches.spines and routes.nodes > 1:
        flows = routes.flows(pattern)
        leaves_its_leaf = switches.leaf_of(flows.source) != switches.leaf_of(flows.target)
        flows = Flows(*(column[leaves_its_leaf] for column in flows))
        if len(flows.source):
            loads[:] = _hashed_loads(switches, flows) if len(loads) > 1 else _spread_loads(switches, flows)
    for kind, gpus in zip(("card_up", "card_down"), routes.cards(pattern), strict=True):
        loads[:, switches.first_link[kind] + gpus] = 1
    loads /= np.where(switches.rates > 0, switches.rates, 1)
    return loads


def _with_the_same_paths(switches: Switches, source_leaf: Array, target_leaf: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the indexes of the flows that have the same choice of paths, and the rates of those paths."""
    leaves_its_pod = source_leaf // switches.leaves_per_pod != target_leaf // switches.leaves_per_pod
    health = switches.health
    codes = (health[source_leaf] * switches.leaves + health[target_leaf]) * 2 + leaves_its_pod
    order = np.argsort(codes, kind="stable")
    for alike in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        yield alike, switches.path_rates(int(source_leaf[alike[0]]), int(target_leaf[alike[0]]))


def _spread_loads(switches: Switches, flows: Flows, by_rate: bool = True) -> Array:
    """Return what each link carries if every flow spreads over its working paths, by their rates or evenly."""
    leaf_loads = np.zeros((2, *switches.leaf_speed.shape))  # up and down
    pod_loads = np.zeros((2, *switches.pod_speed.shape))
    ends = switches.leaf_of(flows.source), switches.leaf_of(flows.target)
    for alike, rates in _with_the_same_paths(switches, *ends):
        shares = rates / rates.sum() if by_rate else (rates > 0) / np.count_nonzero(rates)
        for direction, leaves in enumerate(ends):
            by_leaf = np.bincount(leaves[alike], flows.load[alike], switches.leaves)
            leaf_loads[direction] += np.outer(by_leaf, shares.sum(axis=1))
            if len({int(end[alike[0]]) // switches.leaves_per_pod for end in ends}) > 1:
                by_pod = np.bincount(np.arange(switches.leaves) // switches.leaves_per_pod, by_leaf)
                pod_loads[direction] += np.multiply.outer(by_pod, shares)
    return np.concatenate([np.zeros(2 * switches.gpus), leaf_loads.ravel(), pod_loads.ravel()])


def _hashed_loads(switches: Switches, flows: Flows) -> Array:
    """Return what each link carries, for each hash, if every connection keeps to one path.

    Very many connections are hashed in lumps, and the links' deviations from the mean then shrink to those of single
    connections.
    """
    connections = int(flows.connections.sum())
    share = min(1.0, max(_LEAST_HASHED, 4 * switches.gpus) / connections)
    lumps = np.ceil(flows.connections * share).astype(np.int64)
    source, target, load = (np.repeat(column, lumps) for column in (flows.source, flows.target, flows.load / lumps))
    paths = HashedPaths(switches, source, target)
    links = len(switches.rates)
    loads = np.array(
        [
            sum(np.bincount(hop, load, links + 1) for hop in paths.links(number))[:links]  # type: ignore[index]
            for number in range(hash_count(switches))
        ]
    )
    if len(source) == connections:
        return loads
    mean = _spread_loads(switches, flows, by_rate=False)
    shrunk: Array = mean + (loads - mean) * (len(source) / connections) ** 0.5
    return shrunk


class HashedPaths:
    """The paths that a hash picks for connections between different leaves. Each run picks the same."""

    def __init__(self, switches: Switches, source: Array, target: Array) -> None:
        self._switches = switches
        self._leaves = switches.leaf_of(source), switches.leaf_of(target)
        self._pods = [leaves // switches.leaves_per_pod for leaves in self._leaves]
        self._keys = mixed(mixed(source * switches.gpus + target) + np.arange(len(source), dtype=np.uint64))
        self._choices = [(alike, np.nonzero(rates)) for alike, rates in _with_the_same_paths(switches, *self._leaves)]

    def links(self, hash_number: int) -> list[Array]:
        """Return each connection's link at each hop between switches. An unused hop has the number of links."""
        switches = self._switches
        first = switches.first_link
        hashed = (mixed(self._keys + np.uint64(hash_number)) >> np.uint64(33)).astype(np.int64)
        spine = np.empty(len(hashed), np.int64)
        core = np.empty(len(hashed), np.int64)
        for alike, (spines, cores) in self._choices:
            choice = hashed[alike] % len(spines)
            spine[alike] = spines[choice]
            core[alike] = cores[choice]
        hops = [
            first[kind] + leaves * switches.spines + spine
            for kind, leaves in zip(("leaf_up", "leaf_down"), self._leaves, strict=True)
        ]
        for kind, pods in zip(("pod_up", "pod_down"), self._pods, strict=True) if switches.cores else ():
            link = first[kind] + (pods * switches.spines + spine) * switches.cores + core
            hops.append(np.where(self._pods[0] != self._pods[1], link, len(switches.rates)))
        return hops


def mixed(numbers: Array) -> Array:
    """Return SplitMix64's hash of each number."""
    hashes: Array = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(factor)
    hashes ^= hashes >> np.uint64(31)
    return hashes


def fair_rates(loads: Array, most: Array, weights: Array) -> Array:
    """Return the max-min fair rates of the users of some links, by hash and user.

    `loads` has, by hash, user and link, the share of the link that the user takes at a rate of 1. All rates rise
    together, in proportion to `weights`. Each stops at its `most`, or when one of its links is full.
    """
    rates = np.zeros(most.shape)
    rising = np.ones(most.shape, dtype=bool)
    while rising.any():
        speeds = np.where(rising, weights, 0.0)
        used, filling = (np.stack([rates, speeds], axis=1) @ loads).transpose(1, 0, 2)
        until_full = np.where(filling > 0, (1 - used) / np.maximum(filling, 1e-30), np.inf)
        until_most = np.where(rising, (most - rates) / weights, np.inf)
        rise = np.minimum(until_full.min(axis=1, initial=np.inf), until_most.min(axis=1))
        rise = np.where(rising.any(axis=1), np.maximum(rise, 0), 0)[:, np.newaxis]
        rates += rise * speeds
        enough = rise * (1 + 1e-6) + 1e-12
        rising &= (until_most > enough) & ((loads @ (until_full <= enough)[..., np.newaxis])[..., 0] == 0)
    return rates
