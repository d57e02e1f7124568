"""A traced job's comm ops, sorted into classes that take the same time on any network."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from chakra_tools.edits.replica_layout import Layout
from chakra_tools.hardware.collective_time import Network, Placement, collective_time
from chakra_tools.model.comm import CommOp
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import TRANSFER_KINDS
from chakra_tools.model.tables import Array
from chakra_tools.predict.modelled_collectives import Message, ModelledCollectives, model_collectives
from chakra_tools.ranks.view import view_of, world_size

LinkName = Literal["intra", "inter"]

_TABULATED_SIZES = np.geomspace(1, 1 << 40, 161)  # to look a size up by its time
_SLOWEST_LINK = 1e-3  # GB/s; the search for a link's bandwidth stays between these
_FASTEST_LINK = 1e5
_LEAST_BYTES_TO_FIT = 1 << 16  # smaller comm ops show only latency


class CommClass(NamedTuple):
    kind: str
    bytes: int  # -1: unknown
    group: str
    ends: tuple[int, ...]  # the two ranks of a transfer


class TracedCollectives:
    def __init__(self, job: Job, transfer: Array) -> None:
        self.job = job
        self.transfer = transfer  # measured nanoseconds of each comm op
        self.world = world_size(view_of(job))
        has_peers = job.comm_ops.where(lambda comm: len(job.members.get(comm.group, ())) != 1)
        self.moves_data = (transfer > 0) & has_peers

        classes = map(self._class_of, job.comm_ops.records, job.ranks_of(job.comm_ops.node))
        index_of: dict[CommClass, int] = {}
        self.class_index = np.array([index_of.setdefault(key, len(index_of)) for key in classes], dtype=int)
        self.classes = list(index_of)

    def _class_of(self, comm: CommOp, rank: int) -> CommClass:
        ends: tuple[int, ...] = ()
        if comm.kind in TRANSFER_KINDS:
            next_rank = (rank + 1) % max(2, self.world)
            ends = (rank, comm.peer if comm.peer >= 0 else next_rank)
        kind = "all_reduce" if comm.kind == "unknown" else comm.kind
        return CommClass(kind, comm.bytes, comm.group, ends)

    def members(self, comm_class: CommClass) -> tuple[int, ...]:
        """A group whose members are unknown is taken to be the world."""
        return comm_class.ends or self.job.members.get(comm_class.group) or tuple(range(max(2, self.world)))

    def for_each_comm_op(self, by_class: Sequence[float]) -> Array:
        if not by_class:
            return np.zeros(0, bool)
        by_comm_op: Array = np.array(by_class)[self.class_index]
        return by_comm_op

    @cached_property
    def waiting(self) -> Array:
        """Where peers were not traced, what a comm op takes beyond the quickest of its class is waiting for them."""
        is_unmatched = self.moves_data & self.for_each_comm_op([key.bytes >= 0 for key in self.classes])
        is_unmatched[self.job.collectives.comm_op] = False
        quickest = np.full(len(self.classes), np.iinfo(np.int64).max)
        np.minimum.at(quickest, self.class_index[is_unmatched], self.transfer[is_unmatched])
        return np.where(is_unmatched, self.transfer - quickest[self.class_index], 0)

    def placements(self, gpus_per_node: int, layout: Layout | None = None) -> list[Placement]:
        """Return one for each class. Of a group's copies in the replicas, the one on the most nodes sets the pace."""
        by_members = {}
        for members in set(map(self.members, self.classes)):
            groups = layout.groups_like(members) if layout else [members]
            placements = [Placement.of(group, gpus_per_node) for group in groups]
            by_members[members] = max(placements, key=lambda placement: placement.nodes)
        return [by_members[self.members(comm_class)] for comm_class in self.classes]

    def sizes(self, network: Network, placements: list[Placement], times_ns: Array) -> Array:
        """Return each comm op's bytes. An unknown size is taken to be the one that would take its time."""
        sizes = self.for_each_comm_op([comm_class.bytes for comm_class in self.classes]).astype(float)
        for index, (comm_class, placement) in enumerate(zip(self.classes, placements, strict=True)):
            if comm_class.bytes >= 0:
                continue
            is_member = self.class_index == index
            if comm_class.kind == "barrier":
                sizes[is_member] = 0
                continue
            table_us = [collective_time(network, comm_class.kind, size, placement).total() for size in _TABULATED_SIZES]
            sizes[is_member] = np.interp(times_ns[is_member] / 1000, np.maximum.accumulate(table_us), _TABULATED_SIZES)
        return sizes

    def modelled(self, network: Network, placements: list[Placement], sizes: Array) -> ModelledCollectives:
        messages = [
            Message(self.classes[index].kind, size, placements[index])
            for index, size in zip(self.class_index.tolist(), sizes.tolist(), strict=True)
        ]
        return model_collectives(network, messages)

    def fitted_bandwidth(self, network: Network, link: LinkName, times_ns: Array) -> float | None:
        """Return the link's bandwidth at which the model gives the measured time of the large comm ops over it."""
        counts = np.bincount(self.class_index, self.moves_data, len(self.classes))
        totals = np.bincount(self.class_index, times_ns * self.moves_data, len(self.classes))
        means = (totals / np.maximum(counts, 1)).tolist()
        messages = []
        measured_ns = 0.0
        for comm_class, placement, mean in zip(
            self.classes, self.placements(network.gpus_per_node), means, strict=True
        ):
            uses_link = placement.crosses_nodes == (link == "inter")
            if mean and uses_link and comm_class.bytes >= _LEAST_BYTES_TO_FIT:
                messages.append(Message(comm_class.kind, comm_class.bytes, placement))
                measured_ns += mean
        if not messages:
            return None

        low = _SLOWEST_LINK
        high = _FASTEST_LINK
        while high > low * 1.001:
            middle = (low * high) ** 0.5
            tried = network._replace(inter=middle) if link == "inter" else network._replace(intra=middle)
            if model_collectives(tried, messages).total().sum() > measured_ns:
                low = middle
            else:
                high = middle
        return float(f"{high:.3g}") if high < _FASTEST_LINK else None
