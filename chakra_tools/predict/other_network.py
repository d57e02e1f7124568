"""The network that a job was traced on, the one that it moves to, and what else either might be."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from chakra_tools.edits.replica_layout import Layout
from chakra_tools.hardware.cluster import Cluster, cluster_of, network_of
from chakra_tools.hardware.collective_time import Network, Placement
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.network import RING_KINDS, bus_factor
from chakra_tools.model.comm import CommOp
from chakra_tools.model.job import Job
from chakra_tools.model.tables import Array
from chakra_tools.notes import Notes
from chakra_tools.predict.link_sharing import Links, slowdowns
from chakra_tools.predict.traced_collectives import Modelled, TracedCalls, anchored
from chakra_tools.ranks.machine import ranks_per_host
from chakra_tools.replay.run import Run

_ERROR_WITHIN, _ERROR_BETWEEN = 0.15, 0.35  # of a call's change, as the benchmark finds them
_GUESSED_BANDWIDTH = 0.25, 2  # times the usual one
_FAR_SLOWER = 2.5


class CallRatios(NamedTuple):
    ratio: Array  # for each call: how many times as long it takes
    links: Links | None = None
    shared: Array | None = None  # how much of its measured time came from sharing them


Others = list[tuple[str, CallRatios]]


class TracedNetwork:
    def __init__(self, traced: Run, gpu: Gpu | None) -> None:
        job, self.gpu, self.notes = traced.job, gpu, Notes()
        self.comm_ops, machine = TracedCalls(job, traced.timing.transfer), job.infos[0].machine
        self.known, usual = machine.cluster, cluster_of(gpu)
        usual = Cluster(self._gpus_per_node(job, usual), None, machine.planned.inter_node_bandwidth).over(usual)
        self.knows_inter = bool(self.known.inter_node_bandwidth or machine.planned.inter_node_bandwidth)
        self.network = network_of(gpu, self.known.over(usual))
        self.spreads = self.comm_ops.spreads(self.network.gpus_per_node)
        moving = self.comm_ops.transfer - self.comm_ops.waiting
        self.shared = slowdowns(traced, self._links(self._modelled(moving)[1]))
        self.alone = moving / self.shared
        self._fit()
        self.sizes, self.before = self._modelled(self.alone)

    def _gpus_per_node(self, job: Job, usual: Cluster) -> int:
        count, world = ranks_per_host(job, self.comm_ops.world), self.comm_ops.world
        guess = self.known.gpus_per_node or job.infos[0].machine.planned.gpus_per_node or usual.gpus_per_node or 8
        if count is None and not self.known.gpus_per_node and world > 1:
            where = "in one node" if world <= guess else f"in nodes of {guess}"
            text = f"the traces do not name all hosts, so the traced ranks are taken to have been {where}"
            self.notes.say("guessed", "traced_nodes", text)
        return guess if count is None else count if count < world else max(count, guess)

    def _modelled(self, times: Array) -> tuple[Array, Modelled]:
        sizes = self.comm_ops.sizes(self.network, self.spreads, times)
        return sizes, self.comm_ops.modelled(self.network, self.spreads, sizes)

    def _links(self, modelled: Modelled) -> Links:
        return Links(modelled.between > modelled.within, modelled.load * self.comm_ops.moves)

    def _fit(self) -> None:
        """A link that nothing describes is as fast as the calls over it show."""
        if not (self.gpu or self.known.intra_node_bandwidth) and (intra := self._fitted("intra", "within a node")):
            self.network = self.network._replace(intra=intra)
        if not self.known.inter_node_bandwidth and (inter := self._fitted("inter", "between nodes")):
            self.network, self.knows_inter = self.network._replace(inter=inter), True

    def _fitted(self, link: str, where: str) -> float | None:
        if found := self.comm_ops.fitted_bandwidth(self.network, link, self.alone):
            self.notes.say("inferred", f"traced_{link}", f"the traced calls show {found:g} GB/s a GPU {where}")
        return found

    def moved(
        self, gpu: Gpu | None, asked: Cluster, layout: Layout | None, notes: Notes
    ) -> tuple[Cluster, CallRatios, Others]:
        old, is_other = self.network, gpu is not None and gpu != self.gpu
        cluster = Cluster(old.gpus_per_node, old.intra, old.inter, old.latency)
        if gpu is not None and is_other:
            cluster = Cluster(gpu.gpus_per_node, gpu.link, None).over(cluster)
        cluster = asked.over(cluster)
        new = network_of(gpu or self.gpu, cluster)
        spreads = self.comm_ops.spreads(new.gpus_per_node, layout)
        sizes = self.sizes * self._shrinking(spreads, layout)
        after = self.comm_ops.modelled(new, spreads, sizes)
        times, crosses = anchored(self.alone, self.before, after), (after.latency > 0) & self.comm_ops.moves
        comm_ops, others = self._ratios(times, after), self._doubts(times, after, new)
        self._say(notes, crosses, asked)
        if not (asked.inter_node_bandwidth or self.knows_inter):
            cluster = Cluster(cluster.gpus_per_node, cluster.intra_node_bandwidth, None, cluster.inter_node_latency)
            if crosses.any():
                text = f"{new.inter:g} GB/s a GPU between nodes; give yours with --inter-node-bandwidth"
                notes.say("guessed", "inter_node_bandwidth", text)
                for factor in _GUESSED_BANDWIDTH:
                    other = self.comm_ops.modelled(new._replace(inter=new.inter * factor), spreads, sizes)
                    others.append(("bandwidth", self._ratios(anchored(self.alone, self.before, other), other)))
        return cluster, comm_ops, others

    def _shrinking(self, spreads: list[Placement], layout: Layout | None) -> Array:
        """Where the gathered whole stays, more ranks have smaller shards."""
        sharded = layout.sharded if layout else set()
        return self.comm_ops.of_calls(
            [
                old.ranks / new.ranks if kind.kind == "all_gather" and kind.group in sharded else 1.0
                for kind, old, new in zip(self.comm_ops.kinds, self.spreads, spreads, strict=True)
            ]
        )

    def _ratios(self, alone: Array, after: Modelled) -> CallRatios:
        ratio = (alone * self.shared + self.comm_ops.waiting) / np.maximum(self.comm_ops.transfer, 1)
        return CallRatios(np.where(self.comm_ops.moves, ratio, 1), self._links(after), self.shared)

    def _doubts(self, times: Array, after: Modelled, new: Network) -> Others:
        """What a call took beyond the model may be a fixed delay, or the fault of links that the move leaves behind."""
        changed = ~np.isclose(after.total(), self.before.total())
        if not (changed & self.comm_ops.moves).any():
            return []
        error = 1 + changed * np.where(after.latency > 0, _ERROR_BETWEEN, _ERROR_WITHIN)
        delayed = np.where(self.alone > self.before.total(), after.total() + self.alone - self.before.total(), times)
        extremes = [times / error, times * error, delayed]
        if new.intra != self.network.intra:
            extremes.append(np.where(changed, after.total(), times))
        low, high = np.min(extremes, axis=0), np.max(extremes, axis=0)
        return [("network_model", self._ratios(one, after)) for one in (low, high)]

    def _say(self, notes: Notes, crosses: Array, asked: Cluster) -> None:
        moves, kinds = self.comm_ops.moves, self.comm_ops.kinds
        for note in self.notes if moves.any() else ():
            notes.say(note.kind, note.key, note.text)
        unsized = moves & self.comm_ops.of_calls([kind.bytes < 0 and kind.kind != "barrier" for kind in kinds])
        notes.count("guessed", "sizes_from_times", "calls of unknown size, sized by their time", int(unsized.sum()))
        lost = moves & self.comm_ops.of_calls(
            [not kind.ends and kind.group not in self.comm_ops.job.members for kind in kinds]
        )
        notes.count(
            "guessed", "group_as_world", "calls of an unknown group, taken to be among all ranks", int(lost.sum())
        )
        slower = self.alone[moves].sum() / max(1.0, self.before.total()[moves].sum())
        if slower > _FAR_SLOWER and self.gpu:
            text = (
                f"the traced calls took {slower:.1f} times as long as {self.gpu.name}'s links need, through slower "
                "links, waiting or a busy GPU; the prediction keeps that factor within nodes"
            )
            notes.say("warning", "calls_slow", text)
        if (asked.inter_node_bandwidth or asked.inter_node_latency is not None) and not crosses.any():
            notes.say("warning", "no_effect", "no call goes between nodes, so that network changes nothing")
        elif asked.intra_node_bandwidth and not moves.any():
            notes.say("warning", "no_effect", "the job does not communicate, so its links change nothing")


def by_ring_rule(job: Job, layout: Layout, notes: Notes) -> tuple[CallRatios, Others]:
    """With nothing known of the machine, a call grows as the bytes on each link do, or at worst as a tree's depth."""

    def growth(comm: CommOp) -> tuple[float, float]:
        if comm.group not in layout.widened:
            return 1.0, 1.0
        before, after = len(job.members[comm.group]), len(layout.widened[comm.group])
        on_a_ring = bus_factor(comm.kind, after) / bus_factor(comm.kind, before) if comm.kind in RING_KINDS else 1
        if comm.kind == "all_gather" and comm.group in layout.sharded:
            on_a_ring *= before / after
        return on_a_ring, max(on_a_ring, math.log(after, before))

    text = "the machine is unknown, so all links are taken to be as traced; give --gpus-per-node and the bandwidths"
    notes.say("guessed", "links_as_traced", text)
    likely, worst = np.array(list(map(growth, job.comm_ops.records))).reshape(-1, 2).T
    return CallRatios(likely), [("network", CallRatios(worst))]
