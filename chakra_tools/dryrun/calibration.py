"""What a real trace tells a dry run about operators, collectives and the host."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from statistics import median
from typing import NamedTuple

import numpy as np

from chakra_tools.analysis.rank_work import rank_work
from chakra_tools.edits.remove_profiler import without_profiler
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.kernels.catalogue import flops_from_shapes, operator_dtype
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.model.structure import outermost
from chakra_tools.model.tables import Array
from chakra_tools.notes import Notes
from chakra_tools.predict.traced_network import TracedNetwork
from chakra_tools.ranks.machine import gpus_of
from chakra_tools.records import OperatorCall
from chakra_tools.replay.retiming import event_times
from chakra_tools.replay.run import Baseline, Run

_FLOOR_US = 2.0  # the part of a kernel, or of an operator on a CPU, that does not grow with its work
_SHAPE = re.compile(r"\[(\d[\d, ]*)\]")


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
        floor_us = min(_FLOOR_US, nearest.us)
        return TracedTime(floor_us + (nearest.us - floor_us) * wanted.work / nearest.work, has_same_shapes=False)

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
