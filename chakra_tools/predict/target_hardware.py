"""What other hardware, or more of it, makes of each kernel and each comm op of a traced job."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.cluster import UNSPECIFIED, Cluster, Machine
from chakra_tools.hardware.gpu import Gpu, usable_bytes
from chakra_tools.job.job import Job
from chakra_tools.job.phases import PHASES, Phases
from chakra_tools.job.ranks.placement import capacities_of, gpus_of
from chakra_tools.job.replay.run import Run
from chakra_tools.job.replay.timing import Timing
from chakra_tools.job.stalls import UNEXPLAINED, find_stalls
from chakra_tools.notes import Notes
from chakra_tools.predict.edits.replicas import ReplicaLayout
from chakra_tools.predict.edits.selection import on_chosen_ranks
from chakra_tools.predict.modelled_collectives import Links, slowest_gpu_factor
from chakra_tools.predict.other_gpu import NOT_MOVED, KernelRatios, Method, Move, kernel_ratios
from chakra_tools.predict.other_network import CommRatios, on_other_network, on_unknown_network
from chakra_tools.predict.speeds import rounded_ns, scale_kernels
from chakra_tools.predict.traced_network import Anchors, TracedNetwork
from chakra_tools.predict.what_if import WhatIf

_METHOD_TEXTS = {
    "flops": "by FLOPs",
    "bytes": "by bytes",
    "floor": "as tiny kernels",
    "link": "by the link that it copies over",
    "name": "by name alone",
    "unchanged": "left as it was, as it fills neither GPU",
}
_LEAST_SHARE_SHOWN = 0.005


class Sharing(NamedTuple):
    links: Links
    slowdown: Array  # that each comm op's time holds


@dataclass(frozen=True)
class TargetHardware:
    machines: list[Machine]  # by rank index
    descriptions: list[str]
    kernel_ratios: Array | None = None  # for each of `job.computing`: how many times as long it takes
    comm_ratios: CommRatios | None = None
    anchors: Anchors | None = None
    method_shares: dict[str, float] = field(default_factory=dict)  # of device time, by how it was retimed
    alternatives: list[tuple[str, TargetHardware]] = field(default_factory=list)  # each with its cause

    def retime(self, run: Run) -> Run:
        timing = run.timing
        if self.kernel_ratios is not None:
            timing = scale_kernels(run.job, timing, run.job.computing, self.kernel_ratios)
            timing = _scale_unrecorded_kernels(run.job, timing, self.kernel_ratios)
        if self.comm_ratios is not None:
            timing = replace(timing, transfer=rounded_ns(timing.transfer * self.comm_ratios.ratio))
        return replace(run, timing=timing)


def with_recorded_links(run: Run, target: TargetHardware | None) -> TargetHardware | None:
    """Add the links that a prediction's comm ops shared, since any further change shifts which of them overlap."""
    if (sharing := recorded_sharing(run)) is None:
        return target
    ratios = CommRatios(np.ones(len(run.job.comm_ops)), *sharing)
    target = target or TargetHardware([info.machine for info in run.job.infos], descriptions=[])
    alternatives = [(cause, replace(other, comm_ratios=ratios)) for cause, other in target.alternatives]
    return replace(target, comm_ratios=ratios, alternatives=alternatives)


def recorded_sharing(run: Run) -> Sharing | None:
    """Return how a prediction's comm ops share the network that it holds for, or None if it holds for none."""
    job = run.job
    machine = job.infos[0].machine
    if machine.cluster == UNSPECIFIED or not len(job.comm_ops):
        return None
    network = TracedNetwork(run, machine.network_gpu or gpus_of(job, Notes())[0])
    return Sharing(network.links_of(network.modelled, network.unshared_ns), network.sharing_slowdown)


def _scale_unrecorded_kernels(job: Job, timing: Timing, ratios: Array) -> Timing:
    """Scale the stalls that stand for unrecorded kernels, as their rank's other kernels change in all."""
    lengths = job.nodes.length[job.computing] + 1
    rank_index = job.nodes.rank_index(job.computing)
    before = np.bincount(rank_index, lengths, len(job.ranks)) + 1
    after = np.bincount(rank_index, lengths * ratios, len(job.ranks)) + 1
    stalls = find_stalls(job)
    rows = stalls.row[stalls.cause != UNEXPLAINED]
    work = timing.work.copy()
    work[rows] = rounded_ns(work[rows] * (after / before)[job.nodes.rank_index(rows)])
    return replace(timing, work=work)


class TracedHardware:
    """The machine that a job was traced on. It keeps what the predictions for several targets have in common."""

    def __init__(self, traced: Run, named_gpu: Gpu | None) -> None:
        self._traced = traced
        self._job = traced.job
        self._named_gpu = named_gpu
        self._notes = Notes()
        self._kernel_ratios: dict[object, KernelRatios] = {}

    @cached_property
    def gpus(self) -> list[Gpu | None]:
        return gpus_of(self._job, self._notes, self._named_gpu)

    @cached_property
    def _network_gpu(self) -> Gpu | None:
        return self._job.infos[0].machine.network_gpu or self.gpus[0]

    @cached_property
    def _network(self) -> TracedNetwork:
        return TracedNetwork(self._traced, self._network_gpu)

    def capacities(self, target: TargetHardware | None) -> list[int | None]:
        """Return the bytes that each rank's GPU has for tensors, once the job is on the target."""
        capacities = capacities_of(self._job, self.gpus)
        for index, machine in enumerate(target.machines if target else ()):
            if machine.gpu and machine.gpu != self.gpus[index]:
                capacities[index] = usable_bytes(machine.gpu)
        return capacities

    def target(
        self, what_if: WhatIf, chosen: Array, layout: ReplicaLayout | None, notes: Notes
    ) -> TargetHardware | None:
        """Return None if the hardware stays as traced."""
        gpu = what_if.target_gpu
        asked = what_if.target_cluster
        if gpu is None and asked == UNSPECIFIED and layout is None:
            return None
        if chosen.all() or layout:
            asked = asked.over(self._job.infos[0].machine.switches_to_simulate)

        machines = [info.machine for info in self._job.infos]
        if self._named_gpu:
            machines = [machine.but(gpu=current) for machine, current in zip(machines, self.gpus, strict=True)]
        target = TargetHardware(machines, descriptions=[])
        if gpu is not None:
            target = self._with_gpu(machines, gpu, chosen, notes)
        if chosen.all():
            target = self._with_network(target, gpu, asked, layout, notes)
        elif layout:
            target = self._with_network(target, None, asked, layout, notes)
        elif asked != UNSPECIFIED:
            raise ChakraError(
                "A network is the whole job's, so --ranks cannot go with its flags.", "Use --network-speed."
            )
        notes.extend(self._notes)
        return target

    def _with_gpu(self, machines: list[Machine], gpu: Gpu, chosen: Array, notes: Notes) -> TargetHardware:
        kernels = self._kernels_on(gpu, chosen)
        network_gpu = None if chosen.all() else self._network_gpu
        machines = [machine.but(network_gpu=network_gpu) for machine in machines]
        for index in np.flatnonzero(chosen).tolist():
            machines[index] = machines[index].but(gpu=gpu, traced_gpu=machines[index].traced_gpu or self.gpus[index])
        target = TargetHardware(machines, [f"on {gpu.label}"])

        is_moved = kernels.method != NOT_MOVED
        lengths = self._job.nodes.length[self._job.computing]
        times = np.bincount(kernels.method[is_moved], lengths[is_moved], len(Method))
        shares = {method.name.lower(): float(times[method] / times.sum()) for method in Method if times[method]}
        if not shares:
            notes.say("warning", "no_effect", f"the job is already on {gpu.name}, so its kernels stay as they are")
            return target
        shown = [f"{share:.0%} {_METHOD_TEXTS[name]}" for name, share in shares.items() if share >= _LEAST_SHARE_SHOWN]
        notes.say("guessed", "gpu_model", f"device time on {gpu.name}: {', '.join(shown)}; the host stays as it is")

        target = replace(target, kernel_ratios=kernels.ratio, method_shares=shares)
        quickest = replace(target, kernel_ratios=kernels.ratio / (1 + kernels.error))
        slowest = replace(target, kernel_ratios=kernels.ratio * (1 + kernels.error))
        return replace(target, alternatives=[("gpu_model", quickest), ("gpu_model", slowest)])

    def _kernels_on(self, gpu: Gpu, chosen: Array) -> KernelRatios:
        job = self._job
        if not len(on_chosen_ranks(job, chosen, job.computing)):
            advice = "Use --host-speed, or `chakra dry-run` on its script."
            raise ChakraError("The job runs no kernels, so it has nothing to move to another GPU.", advice)
        needs_gpu = chosen & ~job.computes_on_host
        if any(self.gpus[index] is None for index in np.flatnonzero(needs_gpu)):
            raise ChakraError(
                f"The traced GPU is unknown: {_why_unknown(job)}.", "Name it with --traced-gpu NAME|FILE."
            )
        key = (repr(gpu), chosen.tobytes())
        if key not in self._kernel_ratios:
            moves = [
                Move(info.machine.traced_gpu or current, current) if is_chosen and current else None
                for info, current, is_chosen in zip(job.infos, self.gpus, chosen, strict=True)
            ]
            self._kernel_ratios[key] = kernel_ratios(job, moves, gpu)
        return self._kernel_ratios[key]

    def _with_network(
        self, target: TargetHardware, gpu: Gpu | None, asked: Cluster, layout: ReplicaLayout | None, notes: Notes
    ) -> TargetHardware:
        descriptions = [*target.descriptions, *asked.descriptions()]
        if layout is not None:
            descriptions.insert(0, f"scaled from {len(layout.peers)} to {layout.ranks} ranks")
        knows_links = self._network_gpu or gpu or asked.intra_node_bandwidth or target.machines[0].cluster.given()
        if layout is not None and layout.added and not knows_links:
            cause = "The replicas' all-reduce needs the speed of their links, and the traced GPU is unknown."
            raise ChakraError(cause, "Give --traced-gpu, or --intra-node-bandwidth and --inter-node-bandwidth.")
        if layout is not None and self._network_gpu is None and asked == target.machines[0].cluster == UNSPECIFIED:
            change = on_unknown_network(self._job, layout, notes)
        else:
            change, cluster = on_other_network(self._network, gpu, asked, layout, notes)
            all_asked = asked.over(target.machines[0].asked)
            machines = [machine.but(cluster=cluster, asked=all_asked) for machine in target.machines]
            target = replace(target, machines=machines, anchors=self._network.anchors)

        likely = replace(target, descriptions=descriptions, comm_ratios=change.likely, alternatives=[])
        alternatives = [(cause, replace(other, comm_ratios=change.likely)) for cause, other in target.alternatives]
        alternatives += [(cause, replace(likely, comm_ratios=ratios)) for cause, ratios in change.alternatives]
        if layout is not None and len(self._job.computing):
            ratios = np.ones(len(self._job.computing)) if likely.kernel_ratios is None else likely.kernel_ratios
            for cause, factor in self._kernels_among_more_ranks(layout, gpu or self.gpus[0], notes):
                alternatives.append((cause, replace(likely, kernel_ratios=ratios * factor)))
        return replace(likely, alternatives=alternatives)

    def _kernels_among_more_ranks(
        self, layout: ReplicaLayout, gpu: Gpu | None, notes: Notes
    ) -> Iterator[tuple[str, Array | float]]:
        """Yield each cause for which the wider job's kernels may take another time, with the factor."""
        if gpu and (lag := slowest_gpu_factor(gpu, layout.ranks) / slowest_gpu_factor(gpu, len(layout.peers))) > 1:
            yield "interference", lag
        if layout.shard_share < 1:
            text = (
                "smaller shards shorten the optimizer's step, as at the range's low end; the memory is an upper bound"
            )
            notes.say("guessed", "shards_shrink", text)
            yield "shards", np.where(self._is_in_optimizer, layout.shard_share, 1)

    @cached_property
    def _is_in_optimizer(self) -> Array:
        """For each of `job.computing`."""
        is_in: Array = Phases(self._job).of_nodes()[self._job.computing] == PHASES.index("optimizer")
        return is_in


def _why_unknown(job: Job) -> str:
    names = {str(device.get("name", "")) for info in job.infos for device in info.devices} - {""}
    return f"we have no file for {min(names)!r}" if names else "the trace does not name it"
