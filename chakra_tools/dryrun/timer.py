"""Time a dry run's kernels: by the hardware model, or from a real trace where one is given."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import NamedTuple

from chakra_tools.dryrun.calibration import Calibration
from chakra_tools.dryrun.host_time import LAUNCH_NS, host_compute_ns, host_ns
from chakra_tools.dryrun.program import Event, OperatorInfo, Place, Program, operator_of
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.cluster import Cluster, cluster_of, network_of
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.kernel_time import host_copy_us
from chakra_tools.hardware.operator_time import Workload, operator_us
from chakra_tools.kernels.catalogue import attention_of, groups_of, may_hide_flops, operator_cost, operator_family
from chakra_tools.notes import Notes
from chakra_tools.records import OperatorCall

_HOST_SCALE_WORTH_A_WARNING = 5
# How far off all the kernels of a step may be together. These are estimates. That for large kernels on a GPU whose
# tables we have is near their median error on the rows that the fit did not see.
_ERROR_OF_METHOD = {"measured": 0.03, "scaled": 0.15, "modelled": 0.2, "unknown": 1.0}
_ERROR_WITH_TABLES = 0.07
_ERROR_OF_ATTENTION = {"cudnn": 0.12, "flash": 0.12, "efficient": 0.3}  # which differs more from release to release
_LARGE_KERNEL_NS = 50_000


class TimedKernel(NamedTuple):
    workload: Workload
    ns: int
    method: str  # "measured" or "scaled" from a trace; "modelled"; or "unknown", if its FLOPs are
    error: float


@dataclass
class TimedProgram:
    program: Program
    kernels: dict[int, TimedKernel]  # by `Event.info_index`

    def launches(self) -> list[tuple[Event, TimedKernel]]:
        events = self.program.events
        return [
            (event, self.kernels[event.info_index])
            for event in events
            if event.stream is not None and event.info_index in self.kernels
        ]


class Timer:
    """The machine that a dry run is timed for."""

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
        self._us_of_workload: dict[Workload, float] = {}

    def time(self, programs: list[Program], notes: Notes) -> list[TimedProgram]:
        timed = [TimedProgram(program, self._kernels_of(program)) for program in programs]
        launches = [launch for program in timed for launch in program.launches()]
        for event, kernel in launches:
            if kernel.method == "unknown":
                notes.count(
                    "warning", "flops_unknown", f"calls of {event.name}, whose FLOPs are unknown, timed by bytes"
                )
        infos = (program.info_of(event) for program in programs for event in program.events)
        if any(info and info.place == "host" for info in infos):
            notes.say("guessed", "host_computes", "the CPU computes on large tensors too, at a server's usual rates")
        if self.calibration:
            self._scale_host(self.calibration, programs, [event for event, _ in launches], notes)
        return timed

    def _scale_host(
        self, calibration: Calibration, programs: list[Program], launches: list[Event], notes: Notes
    ) -> None:
        traced_ns = calibration.host_ns_per_operator({event.name for event in launches})
        if not traced_ns or not launches:
            return
        usual_ns = sum(host_ns(program, event) for program in programs for event in program.events) / len(launches)
        if not self.on_host:
            usual_ns += LAUNCH_NS
        self.host_scale = traced_ns / usual_ns

        text = f"the traced host takes {traced_ns / 1000:.1f} us for each operator that computes"
        if self.host_scale > _HOST_SCALE_WORTH_A_WARNING and not calibration.knows_host:
            text += f", {self.host_scale:.0f} times the usual; if that is the profiler's, so is much of this step"
            notes.say("warning", "host_from_trace", text)
        else:
            notes.say("inferred", "host_from_trace", text)

    def _kernels_of(self, program: Program) -> dict[int, TimedKernel]:
        examples = {
            event.info_index: event for event in program.events if event.info_index >= 0 and not event.collective
        }
        workloads = {index: workload_of(event, program.operator_infos[index]) for index, event in examples.items()}
        kernels = {}
        traced = {}
        for index, workload in list(workloads.items()):
            place = program.operator_infos[index].place
            if place != "gpu":
                kernels[index] = self._off_the_gpu(workloads.pop(index), place)
            elif kernel := self._from_trace(program, index, workload):
                traced[index] = kernel
        for index, workload in workloads.items():
            if index in traced:
                kernels[index] = traced[index]
                continue
            kernel = self.modelled(workload, list(traced.values()))
            if may_hide_flops(workload.name, workload.flops):
                kernel = _timed(workload, kernel.ns, "unknown")
            kernels[index] = kernel
        return kernels

    def modelled(self, workload: Workload, traced: list[TimedKernel]) -> TimedKernel:
        kernel = _timed(workload, self._modelled_ns(workload, traced), "modelled")
        is_like_the_tables = not workload.flops or (workload.dtype != "float32" and workload.family != "convolution")
        if self.gpu and self.gpu.curves and is_like_the_tables and kernel.ns >= _LARGE_KERNEL_NS:
            attention = workload.attention
            return kernel._replace(error=_ERROR_OF_ATTENTION[attention.backend] if attention else _ERROR_WITH_TABLES)
        return kernel

    def _off_the_gpu(self, workload: Workload, place: Place) -> TimedKernel:
        if place == "host":
            return _timed(workload, host_compute_ns(workload.flops, workload.bytes), "modelled")
        assert self.gpu  # only a script that sees a GPU copies to it
        return _timed(workload, round(host_copy_us(self.gpu, workload.bytes) * 1000), "modelled")

    def _from_trace(self, program: Program, info_index: int, workload: Workload) -> TimedKernel | None:
        if not self.calibration:
            return None
        info = program.operator_infos[info_index]
        operator = OperatorCall(info.name, info.signature.input_shapes.decode(), info.signature.input_types.decode())
        traced = self.calibration.operator_time(operator)
        if traced is None:
            return None
        time_us = traced.us
        method = "measured" if traced.has_same_shapes else "scaled"
        traced_gpu = self.calibration.gpu
        if self.gpu and traced_gpu and traced_gpu != self.gpu:
            time_us = time_us * operator_us(workload, self.gpu) / operator_us(workload, traced_gpu)
            method = "scaled"
        return _timed(workload, max(1, round(time_us * 1000)), method)

    def _modelled_ns(self, workload: Workload, traced: list[TimedKernel]) -> int:
        if self.gpu:
            if workload not in self._us_of_workload:
                self._us_of_workload[workload] = operator_us(workload, self.gpu)
            return round(self._us_of_workload[workload] * 1000)
        # With no GPU to go by, it runs at the rate of the traced operators that are bound by the same thing.
        alike = [kernel for kernel in traced if bool(kernel.workload.flops) == bool(workload.flops)]
        if not alike:
            raise ChakraError(
                f"The trace has no operator like the script's {workload.family}.", "Trace the same model."
            )
        amount = sum(kernel.workload.flops or kernel.workload.bytes for kernel in alike)
        ns_per_unit = sum(kernel.ns for kernel in alike) / max(1, amount)
        return max(1, round(ns_per_unit * (workload.flops or workload.bytes)))


def _timed(workload: Workload, time_ns: int, method: str) -> TimedKernel:
    return TimedKernel(workload, time_ns, method, _ERROR_OF_METHOD[method])


def workload_of(event: Event, info: OperatorInfo) -> Workload:
    operator = operator_of(event, info, node_id=1)
    name_in_schema = info.signature.schema.partition("(")[0].partition(".")[0]  # the arguments are in its order
    cost = operator_cost(name_in_schema or info.name, operator, tensor_bytes=info.bytes)
    assert cost is not None  # with its bytes given, every operator has a cost
    family = operator_family(info.name, cost.flops)
    dtype = info.dtype
    if cost.flops and info.uses_tf32:
        dtype = "tf32"
    elif dtype.startswith(("float8", "float4")):
        dtype = dtype.partition("_")[0]
    is_matmul = cost.flops and family == "matmul"
    return Workload(
        family=family,
        dtype=dtype,
        flops=cost.flops,
        bytes=cost.bytes,
        elements=info.elements,
        is_strided=info.is_strided,
        result_shape=tuple(json.loads(info.signature.output_shapes)[0]) if is_matmul else (),
        accumulates=bool(is_matmul) and _accumulates(info),
        groups=groups_of(info.name, operator) if is_matmul else 0,
        attention=attention_of(info.name, operator, cost.flops) if cost.flops and family == "attention" else None,
        name=info.name,
    )


def _accumulates(info: OperatorInfo) -> bool:
    return info.dtype != "float32" and info.signature.output_types == b'["Tensor(float)"]'
