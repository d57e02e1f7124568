"""What a real trace tells of operators, calls and the host."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from statistics import median
from typing import NamedTuple

import numpy as np

from chakra_tools.analysis.rank_work import rank_work
from chakra_tools.analysis.roofline import flops_on_host
from chakra_tools.edits.remove_profiler import without_profiler
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.kernels.families import dtype_of_tensors
from chakra_tools.model.info import OperatorCall
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.model.python_lists import python_literal_list
from chakra_tools.model.structure import outermost
from chakra_tools.model.tables import Array
from chakra_tools.notes import Notes
from chakra_tools.predict.other_network import TracedNetwork
from chakra_tools.ranks.machine import gpus_of
from chakra_tools.replay.retiming import event_times
from chakra_tools.replay.run import Baseline

_FLOOR_US = 2.0  # of a kernel, or of an operator on a CPU; it does not grow with the work


class _Seen(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]
    work: int  # FLOPs, or else elements
    us: float


def _described(call: OperatorCall) -> tuple[tuple[str, str], _Seen]:
    shapes = tuple(tuple(map(int, sides.split(","))) for sides in re.findall(r"\[(\d[\d, ]*)\]", call.shapes))
    dtype = dtype_of_tensors(tuple(map(str, python_literal_list(call.types))))
    return (call.name, dtype), _Seen(shapes, flops_on_host(call) or sum(map(math.prod, shapes)), 0)


class Calibration:
    def __init__(self, prefix: str, baseline: Baseline, traced_gpu: Gpu | None, notes: Notes) -> None:
        job = self.job = baseline.run.job
        if not any(re.search(r"\d", call.shapes) for call in job.operators):
            raise ChakraError(
                f"{prefix} has no operators with shapes.", "Trace it with record_shapes=True, as capture does."
            )
        self.prefix, self.on_host = prefix, not len(job.computing)
        self.gpu = None if self.on_host else traced_gpu or gpus_of(job, notes)[0]
        profiling = job.infos[0].profiling
        self.knows_host = profiling.removed or bool(profiling.unprofiled_step)
        told = notes if self.knows_host else Notes()  # the estimate's own note names a flag that a dry run lacks
        self.run = baseline.run if profiling.removed else without_profiler(baseline.run, None, told).run
        if not self.knows_host:
            text = f"the profiler's cost in {prefix}; for a better one, use what `chakra replay --step-time` writes"
            notes.say("guessed", "profiler_estimated", text)
        self.network = TracedNetwork(baseline.run, self.gpu)
        self.times = event_times(self.run.schedule(), range(len(job.ranks)))[1] if self.on_host else self._on_device()
        self.rows = np.flatnonzero((job.nodes.operator != NO_ROW) & (job.steps.of_node != NO_ROW) & job.nodes.on_host)
        self.operators, self.calls = self._operators(), self._calls()

    def _on_device(self) -> Array:
        """For each node: the time of all the kernels that were launched within it."""
        nodes, rows = self.job.nodes, self.job.computing
        found, lengths = np.zeros(len(nodes)), nodes.length[rows]
        while len(rows := nodes.parent[rows]):
            rows, lengths = rows[rows != NO_ROW], lengths[rows != NO_ROW]
            np.add.at(found, rows, lengths)
        return found

    def _operators(self) -> dict[tuple[str, str], list[_Seen]]:
        rows, found = self.rows[self.times[self.rows] > 0], defaultdict(list)
        keys = self.job.nodes.operator[rows]
        counts, totals = np.bincount(keys), np.bincount(keys, self.times[rows])
        for place in np.flatnonzero(counts).tolist():
            key, seen = _described(self.job.operators[place])
            found[key].append(seen._replace(us=totals[place] / counts[place] / 1000))
        return found

    def _calls(self) -> dict[tuple[str, bool], dict[int, float]]:
        """By kind, whether it left its node, and bytes: its time over the model's."""
        network, ratios = self.network, defaultdict(lambda: defaultdict(list))  # type: ignore[var-annotated]
        for call in np.flatnonzero(network.comm_ops.moves).tolist():
            record, key = self.job.comm_ops.records[call], bool(network.before.latency[call])
            if record.bytes > 0:
                ratios[record.kind, key][record.bytes].append(network.alone[call] / network.before.total()[call])
        return {key: {size: median(own) for size, own in sizes.items()} for key, sizes in ratios.items()}

    def operator_us(self, call: OperatorCall) -> tuple[float, bool] | None:
        """Also whether these very shapes were seen. None if nothing like it was."""
        key, own = _described(call)
        alike = self.operators.get(key, [])
        if same := [seen.us for seen in alike if seen.shapes == own.shapes]:
            return sum(same) / len(same), True
        if not own.work or not (alike := [seen for seen in alike if seen.work]):
            return None
        near = min(alike, key=lambda seen: abs(math.log(seen.work / own.work)))
        floor = min(_FLOOR_US, near.us)
        return floor + (near.us - floor) * own.work / near.work, False

    def call_factor(self, kind: str, size: int, crosses_nodes: bool) -> float:
        ratios = self.calls.get((kind, crosses_nodes)) or (
            self.calls and self.on_host and next(iter(self.calls.values()))
        )
        return ratios[min(ratios, key=lambda seen: abs(math.log(seen / max(1, size))))] if ratios else 1.0

    def host_ns_an_operator(self, names: set[str]) -> float | None:
        """Without the profiler: for each launch, or on a CPU for each outermost operator of these names."""
        nodes, is_named = self.job.nodes, self.job.nodes.names_where(names.__contains__)
        total = rank_work(self.job, self.run.timing).host.sum()
        if self.on_host:
            rows = self.rows[is_named[nodes.name[self.rows]] & (self.times[self.rows] > 0)]
            rows = rows[outermost(nodes, rows, lambda around: is_named[nodes.name[around]]) == NO_ROW]
            total -= self.times[rows].sum()
        else:
            rows = np.unique(nodes.parent[self.job.computing])
        return max(0.0, float(total)) / len(rows) if len(rows) else None
