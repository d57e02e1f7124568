"""How many times as long each call takes on another network, or among more ranks. Its measured time is the anchor."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from chakra_tools.edits.replica_layout import Layout
from chakra_tools.hardware.collective_time import Network, Placement, collective_time
from chakra_tools.model.comm import CommOp
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import TRANSFER_KINDS
from chakra_tools.model.tables import Array
from chakra_tools.ranks.view import view_of, world_size

_SIZES = np.geomspace(1, 1 << 40, 161)
_SLOWEST, _FASTEST = 1e-3, 1e5  # GB/s, for the search for a link's bandwidth
_WORTH_FITTING = 1 << 16  # bytes; smaller calls show only latency


class CallKind(NamedTuple):
    """All that a call's time depends on, beside the network."""

    kind: str
    bytes: int  # -1: unknown
    group: str
    ends: tuple[int, ...]  # of a transfer


class Modelled(NamedTuple):
    """For each call, in nanoseconds."""

    within: Array
    between: Array
    latency: Array
    empty: Array  # the whole time of such a call with no bytes

    def total(self, within_factor: Array | float = 1.0) -> Array:
        found: Array = np.maximum(self.within * within_factor, self.between) + self.latency
        return found

    @property
    def load(self) -> Array:
        """The share of its time for which it fills its link."""
        found: Array = np.clip(1 - self.empty / self.total(), 0, 1)
        return found


class TracedCalls:
    """A job's calls that move data between ranks, sorted into kinds."""

    def __init__(self, job: Job, transfer: Array) -> None:
        self.job, self.world, places = job, world_size(view_of(job)), dict[CallKind, int]()
        ranks = np.array(job.ranks)[job.nodes.rank_index(job.comm_ops.node)].tolist()
        self.moves = (transfer > 0) & job.comm_ops.where(lambda comm: len(job.members.get(comm.group, ())) != 1)
        kinds = map(self._kind, job.comm_ops.records, ranks)
        self.kind_of_call = np.array([places.setdefault(kind, len(places)) for kind in kinds], dtype=int)
        self.kinds, self.transfer = list(places), transfer

    def _kind(self, comm: CommOp, rank: int) -> CallKind:
        is_transfer = comm.kind in TRANSFER_KINDS
        ends = (rank, comm.peer if comm.peer >= 0 else (rank + 1) % max(2, self.world)) if is_transfer else ()
        return CallKind("all_reduce" if comm.kind == "unknown" else comm.kind, comm.bytes, comm.group, ends)

    def members(self, kind: CallKind) -> tuple[int, ...]:
        """A group whose members are unknown is taken for the world."""
        return kind.ends or self.job.members.get(kind.group) or tuple(range(max(2, self.world)))

    def of_calls(self, values: list[int] | list[bool] | list[float]) -> Array:
        found: Array = np.array(values)[self.kind_of_call] if values else np.zeros(0, bool)
        return found

    @cached_property
    def waiting(self) -> Array:
        """Where peers were not traced, what a call takes beyond the quickest of its like is waiting for them."""
        alone = self.moves & self.of_calls([kind.bytes >= 0 for kind in self.kinds])
        alone[self.job.collectives.comm_op] = False
        quickest = np.full(len(self.kinds), np.iinfo(np.int64).max)
        np.minimum.at(quickest, self.kind_of_call[alone], self.transfer[alone])
        return np.where(alone, self.transfer - quickest[self.kind_of_call], 0)

    def spreads(self, gpus_per_node: int, layout: Layout | None = None) -> list[Placement]:
        """For each kind. Of the replicas, the one that spans the most nodes sets the pace."""
        found: dict[tuple[int, ...], Placement] = {}
        for members in set(map(self.members, self.kinds)):
            groups = layout.groups_like(members) if layout else [members]
            found[members] = max((Placement.of(group, gpus_per_node) for group in groups), key=lambda one: one.nodes)
        return [found[self.members(kind)] for kind in self.kinds]

    def sizes(self, network: Network, spreads: list[Placement], times: Array) -> Array:
        """For each call. An unknown size is the one that would take its time."""
        sizes = self.of_calls([kind.bytes for kind in self.kinds]).astype(float)
        for place, (kind, spread) in enumerate(zip(self.kinds, spreads, strict=True)):
            if kind.bytes < 0:
                curve = np.maximum.accumulate(
                    [collective_time(network, kind.kind, size, spread).total() for size in _SIZES]
                )
                own = self.kind_of_call == place
                sizes[own] = 0 if kind.kind == "barrier" else np.interp(times[own] / 1000, curve, _SIZES)
        return sizes

    def modelled(self, network: Network, spreads: list[Placement], sizes: Array) -> Modelled:
        known: dict[tuple[str, float, Placement], tuple[float, ...]] = {}
        keys = [
            (self.kinds[k].kind, size, spreads[k])
            for k, size in zip(self.kind_of_call.tolist(), sizes.tolist(), strict=True)
        ]
        for kind, size, spread in set(keys):
            known[kind, size, spread] = (
                *collective_time(network, kind, size, spread),
                collective_time(network, kind, 0, spread).total(),
            )
        return Modelled(*np.array([known[key] for key in keys]).reshape(-1, 4).T * 1000)

    def fitted_bandwidth(self, network: Network, link: str, times: Array) -> float | None:
        """Of "intra" or "inter": the one at which the model gives the measured time of the calls that it bounds."""
        spreads = self.spreads(network.gpus_per_node)
        comm_ops = list(self._large_calls(spreads, link, times))
        if not comm_ops:
            return None
        low, high, measured = _SLOWEST, _FASTEST, sum(time for _, _, time in comm_ops)
        while high > low * 1.001:
            middle = (low * high) ** 0.5
            tried = network._replace(inter=middle) if link == "inter" else network._replace(intra=middle)
            modelled = sum(
                collective_time(tried, kind.kind, kind.bytes, spread).total() for kind, spread, _ in comm_ops
            )
            low, high = (middle, high) if modelled * 1000 > measured else (low, middle)
        return float(f"{high:.3g}") if high < _FASTEST else None

    def _large_calls(
        self, spreads: list[Placement], link: str, times: Array
    ) -> Iterator[tuple[CallKind, Placement, float]]:
        counts = np.bincount(self.kind_of_call, self.moves, len(self.kinds))
        means = np.bincount(self.kind_of_call, times * self.moves, len(self.kinds)) / np.maximum(counts, 1)
        for kind, spread, time in zip(self.kinds, spreads, means.tolist(), strict=True):
            if time and kind.bytes >= _WORTH_FITTING and (spread.nodes > 1) == (link == "inter"):
                yield kind, spread, time


def anchored(measured: Array, before: Modelled, after: Modelled) -> Array:
    """A call that ran within a node says nothing of the network between nodes."""
    factor = measured / before.total()
    return np.where(before.latency > 0, after.total() * factor, after.total(factor))
