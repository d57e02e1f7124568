"""Time a dry run's events and calls, by the models and by a real trace where one is given."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from chakra_tools.dryrun import times
from chakra_tools.dryrun.calibration import Calibration
from chakra_tools.dryrun.program import OperatorInfo, Program
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.cluster import Cluster, cluster_of, network_of
from chakra_tools.hardware.collective_time import Parts, Placement, collective_time
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.model.info import OperatorCall
from chakra_tools.notes import Notes

# How far each way can be off, for a whole step's kernels.
ERRORS = {"measured": 0.03, "scaled": 0.15, "modelled": 0.2, "unknown": 1.0}
_ODD_HOST = 5


class Work(NamedTuple):
    cost: times.Cost
    ns: int
    way: str


@dataclass
class Timed:
    program: Program
    work: dict[int, Work]  # by form


class Timer:
    def __init__(self, gpu: Gpu | None, asked: Cluster, calibration: Calibration | None) -> None:
        self.calibration, self.on_host = calibration, calibration is not None and calibration.on_host
        if calibration and gpu and calibration.gpu is None:
            where, remedy = ("a CPU", "") if self.on_host else ("an unknown GPU", ", or give --traced-gpu")
            cause = f"{calibration.prefix} ran on {where}, which says nothing of {gpu.name}."
            raise ChakraError(cause, f"Leave --gpu out to predict for the same machine{remedy}.")
        self.gpu = gpu or (calibration.gpu if calibration else None)
        known = cluster_of(self.gpu)
        self.knows_inter = bool(asked.inter_node_bandwidth)
        if calibration and self.gpu == calibration.gpu:
            traced = calibration.network.network
            known = Cluster(traced.gpus_per_node, traced.intra, traced.inter, traced.latency)
            self.knows_inter |= calibration.network.knows_inter
        self.cluster = asked.over(known)
        self.network, self.host_scale = network_of(self.gpu, self.cluster), 1.0
        self.ways: Counter[str] = Counter()  # nanoseconds of kernels

    def time(self, programs: list[Program], notes: Notes) -> list[Timed]:
        found = [Timed(program, self._work_of(program)) for program in programs]
        launches = [(one, event) for one in found for event in one.program.events if event.form in one.work]
        for one, event in launches:
            self.ways[one.work[event.form].way] += one.work[event.form].ns
            if one.work[event.form].way == "unknown":
                notes.count(
                    "warning", "flops_unknown", f"calls of {event.name}, whose FLOPs are unknown, timed by bytes"
                )
        if self.calibration and (each := self.calibration.host_ns_an_operator({event.name for _, event in launches})):
            stated = sum(
                times.host_ns(e, one.forms[e.form] if e.form >= 0 else None) for one in programs for e in one.events
            )
            self.host_scale = each / (stated / len(launches) + times.LAUNCH * (not self.on_host))
            text = f"the traced host takes {each / 1000:.1f} us for each operator that computes"
            if is_odd := self.host_scale > _ODD_HOST and not self.calibration.knows_host:
                text += f", {self.host_scale:.0f} times the usual; if that is the profiler's, so is much of this step"
            notes.say("warning" if is_odd else "inferred", "host_from_trace", text)
        return found

    def _work_of(self, program: Program) -> dict[int, Work]:
        examples = {event.form: event for event in program.events if event.stream is not None and not event.call}
        costs = {form: times.cost_of(program.forms[form], event) for form, event in examples.items()}
        seen = {form: work for form, cost in costs.items() if (work := self._as_traced(program.forms[form], cost))}
        return {form: seen.get(form) or self._modelled(cost, list(seen.values())) for form, cost in costs.items()}

    def _as_traced(self, form: OperatorInfo, cost: times.Cost) -> Work | None:
        shapes, types = (text.decode() for text in (form.signature.input_shapes, form.signature.input_types))
        if not self.calibration or not (found := self.calibration.operator_us(OperatorCall(form.name, shapes, types))):
            return None
        (us, is_same), traced = found, self.calibration.gpu
        if self.gpu and traced and traced != self.gpu:
            us, is_same = us * times.kernel_us(cost, self.gpu) / times.kernel_us(cost, traced), False
        return Work(cost, max(1, round(us * 1000)), "measured" if is_same else "scaled")

    def _modelled(self, cost: times.Cost, seen: list[Work]) -> Work:
        """With no GPU to go by, it has the rate of the operators that the trace has."""
        way = "modelled" if cost.is_known else "unknown"
        if self.gpu:
            return Work(cost, round(times.kernel_us(cost, self.gpu) * 1000), way)
        alike = [work for work in seen if bool(work.cost.flops) == bool(cost.flops)]
        if not alike:
            raise ChakraError(f"The trace has no operator like the script's {cost.family}.", "Trace the same model.")
        rate = sum(work.ns for work in alike) / max(1, sum(work.cost.flops or work.cost.bytes for work in alike))
        return Work(cost, max(1, round(rate * (cost.flops or cost.bytes))), way)

    def call(self, kind: str, size: int, spread: Placement) -> tuple[Parts, float]:
        """Its parts, in microseconds, and how many times as long the trace shows that it takes."""
        if spread.ranks == 1:
            return Parts(0, 0, 0), 1.0
        factor = self.calibration.call_factor(kind, size, spread.nodes > 1) if self.calibration else 1.0
        return collective_time(self.network, kind, size, spread), factor
