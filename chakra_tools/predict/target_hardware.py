"""A job's move to other hardware, or to more of it: what that makes of each kernel and each call."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from chakra_tools.edits.replica_layout import Layout
from chakra_tools.edits.selection import among
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.cluster import UNSPECIFIED, Cluster
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.machine import Machine
from chakra_tools.model.job import Job
from chakra_tools.model.stalls import UNEXPLAINED, find_stalls
from chakra_tools.model.tables import Array
from chakra_tools.notes import Notes
from chakra_tools.predict.other_gpu import WAYS, KernelRatios, kernel_ratios
from chakra_tools.predict.other_network import CallRatios, TracedNetwork, by_ring_rule
from chakra_tools.predict.speeds import rounded_ns, slower_kernels
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.ranks.machine import gpus_of
from chakra_tools.replay.run import Run

_HOW = {
    "flops": "by FLOPs",
    "bytes": "by bytes",
    "floor": "as tiny kernels",
    "link": "by the link that it copies over",
    "name": "by name alone",
    "unchanged": "left as it was, as it fills neither GPU",
}


@dataclass(frozen=True)
class TargetHardware:
    machine: Machine
    descriptions: list[str]
    kernels: Array | None = None  # for each of `job.computing`: how many times as long it takes
    comm_ops: CallRatios | None = None
    ways: dict[str, float] = field(default_factory=dict)  # the share of device time that was modelled each way
    others: list[tuple[str, TargetHardware]] = field(
        default_factory=list
    )  # what else may be true, and the cause of doubt

    def applied(self, run: Run) -> Run:
        job, timing = run.job, run.timing
        if self.kernels is not None:
            timing = slower_kernels(job, timing, job.computing, self.kernels)
            stalls, work, length = find_stalls(job), timing.work.copy(), job.nodes.length[job.computing] + 1
            ranks = job.nodes.rank_index(job.computing)
            after, before = (np.bincount(ranks, times, len(job.ranks)) + 1 for times in (length * self.kernels, length))
            unrecorded = stalls.row[stalls.cause != UNEXPLAINED]  # kernels too, which go as the rank's others do
            work[unrecorded] = rounded_ns(work[unrecorded] * (after / before)[job.nodes.rank_index(unrecorded)])
            timing = replace(timing, work=work)
        if self.comm_ops is not None:
            timing = replace(timing, transfer=rounded_ns(timing.transfer * self.comm_ops.ratio))
        return replace(run, timing=timing)


class TracedHardware:
    """The machine that a job was traced on. It keeps what several moves from it have in common."""

    def __init__(self, traced: Run, named: Gpu | None) -> None:
        self.traced, self.job, self.named, self.notes = traced, traced.job, named, Notes()
        self._kernels: dict[object, KernelRatios] = {}

    @cached_property
    def gpus(self) -> list[Gpu | None]:
        return [self.named] * len(self.job.ranks) if self.named else gpus_of(self.job, self.notes)

    @cached_property
    def network(self) -> TracedNetwork:
        return TracedNetwork(self.traced, self.gpus[0])

    def move(self, what_if: WhatIf, chosen: Array, layout: Layout | None, notes: Notes) -> TargetHardware | None:
        gpu, asked, machine = what_if.target_gpu, what_if.target_cluster, self.job.infos[0].machine
        if gpu is None and asked == UNSPECIFIED and layout is None:
            return None
        move = TargetHardware(machine if self.named is None else machine.on(self.named), [])
        if gpu is not None:
            move = self._to_gpu(move, gpu, chosen, notes)
        if chosen.all():
            move = self._to_network(move, gpu, asked, layout, notes)
        elif asked != UNSPECIFIED:
            raise ChakraError(
                "A network is the whole job's, so --ranks cannot go with its flags.", "Use --network-speed."
            )
        for note in self.notes:
            notes.say(note.kind, note.key, note.text)
        return move

    def _to_gpu(self, move: TargetHardware, gpu: Gpu, chosen: Array, notes: Notes) -> TargetHardware:
        job = self.job
        if not len(among(job, chosen, job.computing)):
            advice = "Use --host-speed, or `chakra dry-run` on its script."
            raise ChakraError("The job runs no kernels, so it has nothing to move to another GPU.", advice)
        if any(old is None for old, used in zip(self.gpus, chosen & ~job.computes_on_host, strict=True) if used):
            raise ChakraError(f"The traced GPU is unknown: {_as_traced(job)}.", "Name it with --traced-gpu NAME|FILE.")
        if (key := (repr(gpu), chosen.tobytes())) not in self._kernels:
            old = [own if is_chosen else None for own, is_chosen in zip(self.gpus, chosen, strict=True)]
            self._kernels[key] = kernel_ratios(job, old, gpu)
        found = self._kernels[key]
        moved, machine = found.way >= 0, move.machine.on(gpu) if chosen.all() else move.machine
        times = np.bincount(found.way[moved], job.nodes.length[job.computing][moved], len(WAYS))
        ways = {way: time / times.sum() for way, time in zip(WAYS, times.tolist(), strict=True) if time}
        if not ways:
            notes.say("warning", "no_effect", f"the job was traced on {gpu.name}, so its kernels stay as they are")
            return TargetHardware(machine, [f"on {gpu.name}"])
        shares = ", ".join(f"{share:.0%} {_HOW[way]}" for way, share in ways.items() if share >= 0.005)
        notes.say("guessed", "gpu_model", f"device time on {gpu.name}: {shares}; the host stays as traced")
        move = TargetHardware(
            machine, [f"on {gpu.name}"], found.ratio, ways={way: float(share) for way, share in ways.items()}
        )
        extremes = found.ratio / (1 + found.error), found.ratio * (1 + found.error)
        return replace(move, others=[("gpu_model", replace(move, kernels=ratio)) for ratio in extremes])

    def _to_network(
        self, move: TargetHardware, gpu: Gpu | None, asked: Cluster, layout: Layout | None, notes: Notes
    ) -> TargetHardware:
        machine, descriptions = move.machine, [*move.descriptions, *asked.descriptions()]
        if layout is not None:
            descriptions.insert(0, f"scaled from {len(layout.peers)} to {layout.ranks} ranks")
        if layout is not None and self.gpus[0] is None and asked == UNSPECIFIED and machine.cluster == UNSPECIFIED:
            comm_ops, others = by_ring_rule(self.job, layout, notes)
        else:
            cluster, comm_ops, others = self.network.moved(gpu, asked, layout, notes)
            machine = machine.on(cluster=cluster)
        whole_move = replace(move, machine=machine, descriptions=descriptions, comm_ops=comm_ops, others=[])
        variants = [(cause, replace(other, comm_ops=comm_ops)) for cause, other in move.others]
        return replace(
            whole_move, others=variants + [(cause, replace(whole_move, comm_ops=one)) for cause, one in others]
        )


def _as_traced(job: Job) -> str:
    names = {str(device.get("name", "")) for info in job.infos for device in info.devices} - {""}
    return f"we have no file for {min(names)!r}" if names else "the trace does not name it"
