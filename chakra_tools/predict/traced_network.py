"""The network that a job was traced on, as far as its graphs and the times of its comm ops tell."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.hardware.cluster import Cluster, network_of
from chakra_tools.hardware.collective_size import sizes_taking
from chakra_tools.hardware.collective_time import Network, Placement
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.job.comm import CommOp
from chakra_tools.job.job import Job
from chakra_tools.job.kinds import TRANSFER_KINDS
from chakra_tools.job.ranks.placement import ranks_per_host
from chakra_tools.job.ranks.view import view_of, world_size
from chakra_tools.job.replay.run import Run
from chakra_tools.notes import Notes
from chakra_tools.predict.edits.data_parallel_groups import ADDED_GROUP
from chakra_tools.predict.edits.replicas import ReplicaLayout
from chakra_tools.predict.like_groups import LikeGroups, Party, like_groups
from chakra_tools.predict.modelled_collectives import Links, Message, ModelledCollectives, model_collectives, slowdowns
from chakra_tools.predict.speeds import rounded_ns

LinkName = Literal["intra", "inter"]

_SLOWEST_LINK = 1e-3  # GB/s; the search for a link's bandwidth stays between these
_FASTEST_LINK = 1e5
_LEAST_BYTES_TO_FIT = 1 << 16  # smaller comm ops show only latency
_ON_CARDS = 1.1  # times as long as with cards that take no time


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
        # `scale` adds these among one rank, so only the model can time them.
        self.is_added = ~has_peers & job.comm_ops.where(lambda comm: comm.group.startswith(ADDED_GROUP.format("")))
        self.moves_data = (transfer > 0) & has_peers | self.is_added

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
        """Return the ranks that take part. A group whose members are unknown is taken to be the world."""
        return comm_class.ends or self.job.members.get(comm_class.group) or tuple(range(max(2, self.world)))

    def for_each_comm_op(self, by_class: Sequence[float]) -> Array:
        if not by_class:
            return np.zeros(0, bool)
        by_comm_op: Array = np.array(by_class)[self.class_index]
        return by_comm_op

    @cached_property
    def waiting(self) -> Array:
        """Where peers were not traced, what a comm op takes beyond the quickest of its class is waiting for them."""
        is_unmatched = (
            self.moves_data & ~self.is_added & self.for_each_comm_op([key.bytes >= 0 for key in self.classes])
        )
        is_unmatched[self.job.collectives.comm_op] = False
        quickest = np.full(len(self.classes), np.iinfo(np.int64).max)
        np.minimum.at(quickest, self.class_index[is_unmatched], self.transfer[is_unmatched])
        return np.where(is_unmatched, self.transfer - quickest[self.class_index], 0)

    def placements(self, network: Network, layout: ReplicaLayout | None = None) -> list[Placement]:
        """Return one for each class. It stands for the group's copies in the replicas too."""
        if network.topology is not None:
            return self._placements_on_switches(network, layout)
        by_members = {
            members: Placement.together(layout.groups_like(members) if layout else [members], network, self.world)
            for members in set(map(self.members, self.classes))
        }
        return [by_members[self.members(comm_class)] for comm_class in self.classes]

    def _placements_on_switches(self, network: Network, layout: ReplicaLayout | None) -> list[Placement]:
        placement_of = {}
        for traced, groups, _ in self.like_groups:
            if layout:
                groups = list({copy: None for group in groups for copy in layout.groups_like(group)})
            world = layout.ranks if layout else max(2, self.world)
            placement_of.update(dict.fromkeys(traced, Placement.together(groups, network, world)))
        return [placement_of[party] for party in self.parties]

    @cached_property
    def parties(self) -> list[Party]:
        """For each class: who takes part."""
        return [
            Party(key.ends[::-1] if key.kind == "recv" else self.members(key), bool(key.ends)) for key in self.classes
        ]

    @cached_property
    def like_groups(self) -> list[LikeGroups]:
        return like_groups(self.job, self.parties, self.class_index, self.transfer, self.world)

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
            sizes[is_member] = sizes_taking(network, comm_class.kind, placement, times_ns[is_member] / 1000)
        return sizes

    def modelled(self, network: Network, placements: list[Placement], sizes: Array) -> ModelledCollectives:
        messages = [
            Message(self.classes[index].kind, size, placements[index])
            for index, size in zip(self.class_index.tolist(), sizes.tolist(), strict=True)
        ]
        return model_collectives(network, messages)

    def fitted_bandwidth(self, network: Network, link: LinkName, times_ns: Array) -> float | None:
        """Return the link's bandwidth at which the model gives the measured time of the large comm ops over it."""
        is_measured = self.moves_data & ~self.is_added
        counts = np.bincount(self.class_index, is_measured, len(self.classes))
        totals = np.bincount(self.class_index, times_ns * is_measured, len(self.classes))
        means = (totals / np.maximum(counts, 1)).tolist()
        messages = []
        measured_ns = 0.0
        for comm_class, placement, mean in zip(self.classes, self.placements(network), means, strict=True):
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


class Anchors(NamedTuple):
    """What was measured of each comm op, before any prediction. Times are nanoseconds."""

    measured: Array  # without waiting, and as if it had its link to itself
    modelled: Array  # the model's time for the same
    waiting: Array  # for peers that were not traced
    crossed_nodes: Array


class TracedNetwork:
    """Its arrays have an item for each comm op."""

    def __init__(self, traced: Run, gpu: Gpu | None) -> None:
        job = traced.job
        machine = job.infos[0].machine
        self.gpu = gpu
        self.asked_before = machine.asked
        self._switches = machine.cluster.switches_only()
        self.notes = Notes()
        self.speedups = np.array([comm.speedup for comm in job.comm_ops.records]).clip(1e-18, 1e18)
        self.collectives = TracedCollectives(job, rounded_ns(traced.timing.transfer * self.speedups))
        recorded = _recorded_anchors(job)
        self.waiting = recorded.waiting if recorded else self.collectives.waiting
        self.knows_inter = bool(machine.cluster.inter_node_bandwidth or machine.hinted.inter_node_bandwidth)
        assumed = Cluster(
            gpus_per_node=self._gpus_per_node(job),
            inter_node_bandwidth=machine.hinted.inter_node_bandwidth,
        )
        self.network = network_of(gpu, machine.cluster.over(assumed))
        self.placements = self.collectives.placements(self.network)

        # Take the waiting and the sharing of links out of the measured times. What is left shows the links' speed.
        moving_ns = np.maximum(0, self.collectives.transfer - self.waiting)
        sizes = self.collectives.sizes(self.network, self.placements, moving_ns)
        first_model = self.collectives.modelled(self.network, self.placements, sizes)
        self.sharing_slowdown = slowdowns(traced, first_model.links(job, self.collectives.moves_data))
        self.unshared_ns = moving_ns / self.sharing_slowdown
        if not recorded:  # a link that is still unknown was guessed, and its times tell nothing new
            self._fit_unknown_links(machine.cluster)
        self.sizes = self.collectives.sizes(self.network, self.placements, self.unshared_ns)
        self.modelled = self.collectives.modelled(self.network, self.placements, self.sizes)
        self.unshared_ns = np.where(self.collectives.is_added, self.modelled.total(), self.unshared_ns)
        self.anchors = recorded or Anchors(
            measured=self.unshared_ns,
            modelled=self.modelled.total(),
            waiting=self.waiting,
            crossed_nodes=self.modelled.crosses_nodes,
        )

    def links_of(self, modelled: ModelledCollectives, times_ns: Array) -> Links:
        """Return the links that the comm ops fill, if they take these times where the model gives those."""
        # One that was traced slow within a node may yet be bound by the cards, if faster ones would shorten it.
        factor = self.anchors.measured / self.anchors.modelled
        with_free_cards = modelled._replace(between=0 * modelled.between).total(within_factor=factor)
        is_on_cards = modelled.crosses_nodes & (
            times_ns > _ON_CARDS * np.maximum(with_free_cards, self.anchors.measured)
        )
        slowdown_in_node = np.where(self.anchors.crossed_nodes | is_on_cards, 1, times_ns / modelled.total())
        return modelled.links(self.collectives.job, self.collectives.moves_data, slowdown_in_node)

    @property
    def cluster(self) -> Cluster:
        network = self.network
        return Cluster(network.gpus_per_node, network.intra, network.inter, network.latency).over(self._switches)

    def _gpus_per_node(self, job: Job) -> int:
        machine = job.infos[0].machine
        world = self.collectives.world
        guess = machine.cluster.gpus_per_node or network_of(self.gpu, machine.hinted).gpus_per_node
        counted = ranks_per_host(job, world)
        if counted is not None:
            return counted if counted < world else max(counted, guess)  # one host may have had more GPUs than it used
        if not machine.cluster.gpus_per_node and world > 1:
            where = "in one node" if world <= guess else f"in nodes of {guess}"
            text = f"the traces do not name all hosts, so the traced ranks are taken to have been {where}"
            self.notes.say("guessed", "traced_nodes", text)
        return guess

    def _fit_unknown_links(self, known: Cluster) -> None:
        """Give each link that nothing describes the speed that the comm ops over it show."""
        knows_intra = self.gpu or known.intra_node_bandwidth
        if not knows_intra and (intra := self._fitted("intra", "within a node")):
            self.network = self.network._replace(intra=intra)
        if not known.inter_node_bandwidth and (inter := self._fitted("inter", "between nodes")):
            self.network = self.network._replace(inter=inter)
            self.knows_inter = True

    def _fitted(self, link: LinkName, where: str) -> float | None:
        bandwidth = self.collectives.fitted_bandwidth(self.network, link, self.unshared_ns)
        if bandwidth:
            self.notes.say(
                "inferred", f"traced_{link}", f"the traced collectives show {bandwidth:g} GB/s a GPU {where}"
            )
        return bandwidth


def _recorded_anchors(job: Job) -> Anchors | None:
    rows = [comm.anchor for comm in job.comm_ops.records]
    if not rows or any(len(row) != len(Anchors._fields) or min(row) < 0 for row in rows):
        return None
    measured, modelled, waiting, crossed_nodes = np.array(rows, dtype=float).T
    return Anchors(measured, np.maximum(modelled, 1), waiting, crossed_nodes.astype(bool))
