"""The bytes that each rank sends to each other in a collective, by NCCL's algorithms."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.hardware.collective_time import TRANSFERS, bus_factor
from chakra_tools.hardware.flows import Pattern, Visits

Pairs = tuple[Array, Array, float]  # senders, receivers, and what each pair carries for a byte of a rank's input


def pairs_of(kind: str, pattern: Pattern, groups: Array, gpus: Array, gpus_per_node: int, root: int) -> Iterator[Pairs]:
    """Yield the pairs of ranks that exchange data. A pair may come several times.

    `groups` has a row of ranks for each group, and `gpus` has where they lie. `root` is a place in a group.
    """
    size = groups.shape[1]
    if kind in TRANSFERS:
        yield groups[:, 0], groups[:, 1], 1
    elif kind == "all_to_all":
        for shift in range(1, size):
            yield groups.ravel(), np.roll(groups, -shift, axis=1).ravel(), 1 / size
    elif kind in ("gather", "scatter"):
        ends = np.delete(groups, root, axis=1).ravel(), np.repeat(groups[:, root], size - 1)
        yield (ends[0], ends[1], 1) if kind == "gather" else (ends[1], ends[0], 1 / size)
    else:
        visits = Visits(gpus, gpus_per_node)
        for source, target, share in _tree(visits) if pattern == Pattern.TREE else _ring(visits, kind, size, root):
            yield groups.ravel()[source], groups.ravel()[target], share


def _chains(visits: Visits) -> Iterator[tuple[int, Array, Array, float]]:
    """Yield each channel, the hops of its chains through the nodes, and its share of the data."""
    channels = int(visits.count.max())
    hops = np.repeat(np.arange(len(visits.count)), visits.count - 1)
    along = np.arange(len(hops)) - np.searchsorted(hops, hops)
    for channel in range(channels):
        yield channel, visits.member(hops, channel + along), visits.member(hops, channel + along + 1), 1 / channels


def _ring(visits: Visits, kind: str, size: int, root: int) -> Iterator[Pairs]:
    every = np.arange(len(visits.count))
    following = every - visits.place + (visits.place + 1) % visits.nodes[visits.group]
    for channel, source, target, share in _chains(visits):
        source = np.concatenate([source, visits.member(every, channel - 1)])
        target = np.concatenate([target, visits.member(following, channel)])
        if kind in ("broadcast", "reduce"):  # the ring is open at the root
            is_used = (target if kind == "broadcast" else source) % size != root
            source, target = source[is_used], target[is_used]
        yield source, target, share * bus_factor(kind, size)


def _tree(visits: Visits) -> Iterator[Pairs]:
    children, parents = visits.trees()
    for channel, source, target, share in _chains(visits):
        child, parent = visits.member(children, channel), visits.member(parents, channel)
        yield from ((source, target, share), (target, source, share))
        yield from ((child, parent, share / 2), (parent, child, share / 2))  # each tree has half of the data
