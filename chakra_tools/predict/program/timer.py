"""Time the kernels and the host of a program that nobody has traced: by the hardware model, or from a like trace."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from statistics import median
from typing import NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.cluster import Cluster, cluster_of, network_of
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.op_spec import OpSpec
from chakra_tools.hardware.operator_cost import (
    flops_from_shapes,
    operator_dtype,
)
from chakra_tools.hardware.operator_time import Workload
from chakra_tools.hardware.retiming import KernelModel, scaled_time
from chakra_tools.hardware.uncertainty import ATTENTION_ERROR, KERNEL_ERROR, KERNEL_ERROR_WITH_TABLES
from chakra_tools.job.kinds import NO_ROW
from chakra_tools.job.rank_columns import operator_call
from chakra_tools.job.ranks.placement import gpus_of
from chakra_tools.job.replay.rank_work import rank_work
from chakra_tools.job.replay.retiming import event_times
from chakra_tools.job.replay.run import Baseline, Run
from chakra_tools.job.structure import outermost
from chakra_tools.notes import Notes
from chakra_tools.predict.edits.profiler import without_profiler
from chakra_tools.predict.traced_network import TracedNetwork
from chakra_tools.records import OperatorCall

_FLOOR_US = 2.0  # the part of a kernel, or of an operator on a CPU, that does not grow with its work
_SHAPE = re.compile(r"\[(\d[\d, ]*)\]")

_HOST_SCALE_WORTH_A_WARNING = 5
_UNTABULATED = "float32", "float8", "float4"  # the types whose matmuls no GPU's curves were fitted to
_LARGE_KERNEL_NS = 50_000


class TracedTime(NamedTuple):
    us: float
    has_same_shapes: bool  # otherwise it was scaled from the nearest shapes


class _Sample(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]
    work: int  # FLOPs, or else elements
    us: float


def _key_of(operator: OperatorCall) -> tuple[str, str]:
    return operator.name, operator_dtype(operator)


def _sample_of(operator: OperatorCall, time_us: float = 0) -> _Sample:
    shapes = tuple(tuple(map(int, sides.split(","))) for sides in _SHAPE.findall(operator.shapes))
    work = flops_from_shapes(operator) or sum(map(math.prod, shapes))
    return _Sample(shapes, work, time_us)


class Calibration:
    def __init__(self, prefix: str, baseline: Baseline, traced_gpu: Gpu | None, notes: Notes) -> None:
        job = baseline.run.job
        if not any(re.search(r"\d", operator.shapes) for operator in job.operators):
            advice = "Trace it with record_shapes=True, as capture does."
            raise ChakraError(f"{prefix} has no operators with shapes.", advice)
        self.prefix = prefix
        self.on_host = not len(job.computing)
        self.gpu = None if self.on_host else traced_gpu or gpus_of(job, notes)[0]
        profiling = job.infos[0].profiling
        self.knows_host = profiling.removed or bool(profiling.unprofiled_step)  # without the profiler's cost
        self.network = TracedNetwork(baseline.run, self.gpu)

        self._job = job
        self._run = baseline.run if profiling.removed else self._without_profiler(baseline.run, notes)
        if self.on_host:
            _, self._compute_ns = event_times(self._run.schedule(), range(len(job.ranks)))
        else:
            self._compute_ns = self._kernel_time_within_each_node()
        is_operator = (job.nodes.operator != NO_ROW) & job.nodes.on_host
        self._computing_rows = np.flatnonzero(is_operator & (job.steps.of_node != NO_ROW) & (self._compute_ns > 0))
        self._samples = self._operator_samples()
        self._slowdowns = self._collective_slowdowns()

    def _without_profiler(self, run: Run, notes: Notes) -> Run:
        if self.knows_host:
            return without_profiler(run, None, notes).run
        # The estimate's own note would name a flag that a dry run lacks.
        text = f"the profiler's cost in {self.prefix}; for a better one, use what `chakra replay --step-time` writes"
        notes.say("guessed", "profiler_estimated", text)
        return without_profiler(run, None, Notes()).run

    def _kernel_time_within_each_node(self) -> Array:
        nodes = self._job.nodes
        total_ns = np.zeros(len(nodes))
        lengths = nodes.length[self._job.computing]
        ancestors = nodes.parent[self._job.computing]
        while len(ancestors):
            lengths = lengths[ancestors != NO_ROW]
            ancestors = ancestors[ancestors != NO_ROW]
            np.add.at(total_ns, ancestors, lengths)
            ancestors = nodes.parent[ancestors]
        return total_ns

    def _operator_samples(self) -> dict[tuple[str, str], list[_Sample]]:
        """Return the mean time of each operator with each of its shapes, by its name and dtype."""
        operator_index = self._job.nodes.operator[self._computing_rows]
        counts = np.bincount(operator_index)
        totals_ns = np.bincount(operator_index, self._compute_ns[self._computing_rows])
        samples = defaultdict(list)
        for index in np.flatnonzero(counts).tolist():
            operator = self._job.operators[index]
            samples[_key_of(operator)].append(_sample_of(operator, totals_ns[index] / counts[index] / 1000))
        return samples

    def _collective_slowdowns(self) -> dict[tuple[str, bool], dict[int, float]]:
        """Return measured over modelled times: by kind and whether it crossed nodes, and then by bytes."""
        network = self.network
        slowdown = network.unshared_ns / network.speedups / network.modelled.total()
        samples: dict[tuple[str, bool], dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for row in np.flatnonzero(network.collectives.moves_data).tolist():
            comm = self._job.comm_ops.records[row]
            if comm.bytes > 0:
                samples[comm.kind, bool(network.modelled.crosses_nodes[row])][comm.bytes].append(slowdown[row])
        return {key: {size: median(ratios) for size, ratios in by_size.items()} for key, by_size in samples.items()}

    def operator_time(self, operator: OperatorCall) -> TracedTime | None:
        """Return None if the trace has no operator of that name and dtype."""
        wanted = _sample_of(operator)
        samples = self._samples.get(_key_of(operator), [])
        if same_us := [sample.us for sample in samples if sample.shapes == wanted.shapes]:
            return TracedTime(sum(same_us) / len(same_us), has_same_shapes=True)
        samples = [sample for sample in samples if sample.work]
        if not wanted.work or not samples:
            return None
        nearest = min(samples, key=lambda sample: abs(math.log(sample.work / wanted.work)))
        return TracedTime(scaled_time(nearest.us, wanted.work / nearest.work, _FLOOR_US), has_same_shapes=False)

    def collective_slowdown(self, kind: str, size: int, crosses_nodes: bool) -> float:
        """Return how many times as long as modelled the traced collective of the nearest size took."""
        by_size = self._slowdowns.get((kind, crosses_nodes))
        if not by_size and self.on_host:  # the model knows nothing of a CPU backend, so any traced kind is better
            by_size = next(iter(self._slowdowns.values()), None)
        if not by_size:
            return 1.0
        nearest = min(by_size, key=lambda traced_size: abs(math.log(traced_size / max(1, size))))
        return by_size[nearest]

    def host_ns_per_operator(self, names: set[str]) -> float | None:
        """Return the host's time for each operator that launches work, without the profiler.

        In a CPU job those are the outermost operators with these names, and their own computing does not count.
        """
        nodes = self._job.nodes
        host_ns = rank_work(self._job, self._run.timing).host.sum()
        if self.on_host:
            is_named = nodes.names_where(names.__contains__)
            rows = self._computing_rows[is_named[nodes.name[self._computing_rows]]]
            rows = rows[outermost(nodes, rows, lambda around: is_named[nodes.name[around]]) == NO_ROW]
            host_ns -= self._compute_ns[rows].sum()
        else:
            rows = np.unique(nodes.parent[self._job.computing])
        return max(0.0, float(host_ns)) / len(rows) if len(rows) else None


class TimedKernel(NamedTuple):
    workload: Workload
    ns: int
    method: str  # "measured" or "scaled" from a trace; "modelled"; or "unknown", if its FLOPs are
    error: float  # the share by which it may be off either way
    may_shrink: float = 0  # and these further shares, one way only
    may_grow: float = 0


class Timer:
    """The machine that a dry run or a plan is timed for."""

    def __init__(self, gpu: Gpu | None, asked: Cluster, calibration: Calibration | None) -> None:
        self.calibration = calibration
        self.on_host = calibration is not None and calibration.on_host  # the job computes on the CPU
        if calibration and gpu and calibration.gpu is None:
            where = "a CPU" if self.on_host else "an unknown GPU"
            remedy = "" if self.on_host else ", or give --traced-gpu"
            cause = f"{calibration.prefix} ran on {where}, which says nothing of {gpu.name}."
            raise ChakraError(cause, f"Leave --gpu out to predict for the same machine{remedy}.")
        self.gpu = gpu or (calibration.gpu if calibration else None)

        known = cluster_of(self.gpu)
        self.knows_inter = bool(asked.inter_node_bandwidth)
        if calibration and self.gpu == calibration.gpu:
            known = calibration.network.cluster
            self.knows_inter = self.knows_inter or calibration.network.knows_inter
        self.cluster = asked.over(known)
        self.network = network_of(self.gpu, self.cluster)
        self.host_scale = 1.0  # how many times as long as the usual host this one takes
        self._model = KernelModel(self.gpu) if self.gpu else None

    def scale_host(self, launching: set[str], usual_ns: float, notes: Notes) -> None:
        """Set `host_scale` by the trace. On a usual host, each of the operators with those names takes `usual_ns`."""
        calibration = self.calibration
        if not calibration or not (traced_ns := calibration.host_ns_per_operator(launching)):
            return
        self.host_scale = traced_ns / usual_ns

        text = f"the traced host takes {traced_ns / 1000:.1f} us for each operator that computes"
        if self.host_scale > _HOST_SCALE_WORTH_A_WARNING and not calibration.knows_host:
            text += f", {self.host_scale:.0f} times the usual; if that is the profiler's, so is much of this step"
            notes.say("warning", "host_from_trace", text)
        else:
            notes.say("inferred", "host_from_trace", text)

    def modelled(self, workload: Workload, traced: list[TimedKernel]) -> TimedKernel:
        """Time a kernel by the model. With no GPU to go by, the kernels that `from_trace` has timed give the rate."""
        kernel = timed_kernel(workload, self._modelled_ns(workload, traced), "modelled")
        is_like_the_tables = not workload.flops or (
            workload.dtype not in _UNTABULATED and workload.family != "convolution"
        )
        if self.gpu and self.gpu.curves and is_like_the_tables and kernel.ns >= _LARGE_KERNEL_NS:
            attention = workload.attention
            return kernel._replace(error=ATTENTION_ERROR[attention.backend] if attention else KERNEL_ERROR_WITH_TABLES)
        return kernel

    def from_trace(self, spec: OpSpec, workload: Workload) -> TimedKernel | None:
        """Return None unless there is a trace, and it has such an operator."""
        if not self.calibration:
            return None
        traced = self.calibration.operator_time(operator_call(spec.name, spec.record.signature))
        if traced is None:
            return None
        time_us = traced.us
        method = "measured" if traced.has_same_shapes else "scaled"
        traced_gpu = self.calibration.gpu
        if traced_gpu and traced_gpu != self.gpu:
            time_us *= KernelModel(traced_gpu).ratio(workload, workload, target=self._model)
            method = "scaled"
        return timed_kernel(workload, max(1, round(time_us * 1000)), method)

    def _modelled_ns(self, workload: Workload, traced: list[TimedKernel]) -> int:
        if self._model:
            return round(self._model.ns(workload))
        alike = [kernel for kernel in traced if bool(kernel.workload.flops) == bool(workload.flops)]
        if not alike:
            raise ChakraError(
                f"The trace has no operator like the script's {workload.family}.", "Trace the same model."
            )
        amount = sum(kernel.workload.flops or kernel.workload.bytes for kernel in alike)
        ns_per_unit = sum(kernel.ns for kernel in alike) / max(1, amount)
        return max(1, round(ns_per_unit * (workload.flops or workload.bytes)))


def timed_kernel(workload: Workload, time_ns: int, method: str) -> TimedKernel:
    return TimedKernel(workload, time_ns, method, KERNEL_ERROR[method])
