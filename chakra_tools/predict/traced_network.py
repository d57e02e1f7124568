"""The network that a job was traced on, as far as its graphs and its measured times tell."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from chakra_tools.hardware.cluster import Cluster, network_of
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.model.job import Job
from chakra_tools.model.tables import Array
from chakra_tools.notes import Notes
from chakra_tools.predict.link_sharing import slowdowns
from chakra_tools.predict.speeds import rounded_ns
from chakra_tools.predict.traced_collectives import LinkName, TracedCollectives
from chakra_tools.ranks.machine import ranks_per_host
from chakra_tools.replay.run import Run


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
        self.notes = Notes()
        self.speedups = np.array([comm.speedup for comm in job.comm_ops.records]).clip(1e-18, 1e18)
        self.collectives = TracedCollectives(job, rounded_ns(traced.timing.transfer * self.speedups))
        recorded = _recorded_anchors(job)
        self.waiting = recorded.waiting if recorded else self.collectives.waiting
        self.knows_inter = bool(machine.cluster.inter_node_bandwidth or machine.planned.inter_node_bandwidth)
        assumed = Cluster(
            gpus_per_node=self._gpus_per_node(job),
            intra_node_bandwidth=None,
            inter_node_bandwidth=machine.planned.inter_node_bandwidth,
        )
        self.network = network_of(gpu, machine.cluster.over(assumed))
        self.placements = self.collectives.placements(self.network.gpus_per_node)

        # Take the waiting and the sharing of links out of the measured times. What is left shows the links' speed.
        moving_ns = np.maximum(0, self.collectives.transfer - self.waiting)
        sizes = self.collectives.sizes(self.network, self.placements, moving_ns)
        first_model = self.collectives.modelled(self.network, self.placements, sizes)
        self.sharing_slowdown = slowdowns(traced, first_model.links(self.collectives.moves_data))
        self.unshared_ns = moving_ns / self.sharing_slowdown
        if not recorded:  # a link that is still unknown was guessed, and its times tell nothing new
            self._fit_unknown_links(machine.cluster)
        self.sizes = self.collectives.sizes(self.network, self.placements, self.unshared_ns)
        self.modelled = self.collectives.modelled(self.network, self.placements, self.sizes)
        self.anchors = recorded or Anchors(
            measured=self.unshared_ns,
            modelled=self.modelled.total(),
            waiting=self.waiting,
            crossed_nodes=self.modelled.crosses_nodes,
        )

    @property
    def cluster(self) -> Cluster:
        return Cluster(self.network.gpus_per_node, self.network.intra, self.network.inter, self.network.latency)

    def _gpus_per_node(self, job: Job) -> int:
        machine = job.infos[0].machine
        world = self.collectives.world
        guess = machine.cluster.gpus_per_node or network_of(self.gpu, machine.planned).gpus_per_node
        counted = ranks_per_host(job, world)
        if counted is not None:
            return counted if counted < world else max(counted, guess)  # one host may have had more GPUs than it used
        if not machine.cluster.gpus_per_node and world > 1:
            where = "in one node" if world <= guess else f"in nodes of {guess}"
            text = f"the traces do not name all hosts, so the traced ranks are taken to have been {where}"
            self.notes.say("guessed", "traced_nodes", text)
        return guess

    def _fit_unknown_links(self, known: Cluster) -> None:
        """A link that nothing describes is taken to be as fast as the comm ops over it show."""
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
