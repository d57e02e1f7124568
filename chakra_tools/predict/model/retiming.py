"""The times of calls whose tensors an edit has changed, and of those that it adds.

The models give only ratios. A measured time stays the anchor wherever there is one.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Protocol

import msgspec

from chakra_tools.hardware.attention_backends import attention_named
from chakra_tools.hardware.families import HOST_COPY, PEER_COPY, dtype_named
from chakra_tools.hardware.host_costs import LAUNCH_NS, OPERATOR_NS
from chakra_tools.hardware.op_spec import OpSpec
from chakra_tools.hardware.operator_cost import (
    UNKNOWN_COST,
    arithmetic_of,
    has_flop_formula,
    is_backend_operator,
    operator_family,
)
from chakra_tools.hardware.operator_time import Workload
from chakra_tools.hardware.profiler import IDLE_OPERATORS
from chakra_tools.hardware.retiming import KernelModel, scaled_time, workload_of
from chakra_tools.hardware.uncertainty import EDIT_ERROR, EDIT_ERROR_ON_A_CPU, EDIT_ERROR_WITHOUT_COST
from chakra_tools.job.kinds import KERNEL, LAUNCH, LAUNCH_CALL, OPERATOR
from chakra_tools.predict.program.program import Call, Comm, Link, Op, Program, graph_launch_of, ops_of
from chakra_tools.records import Kernel

_LARGE_TENSOR = 1 << 16  # bytes; smaller ones show only the dispatch


class CommModel(Protocol):
    def __call__(self, comm: Comm, size: int) -> float:
        """Return the time that a comm op like this one takes with that many bytes."""

    def traits_of(self, rows: slice) -> Hashable:
        """Return what those times depend on for these traced comm ops, beyond their sizes and their own times."""


@dataclass
class Retimer:
    kernels: KernelModel
    comm_model: CommModel

    def change_operators(self, program: Program, calls: list[Call], changed: Mapping[Op, OpSpec]) -> None:
        """Give the ops their new operators, and retime the kernels and the CPU work of those."""
        on_cpu = {op: _Growth.of(op, new) for op, new in changed.items()} if program.computes_on_host else {}
        for op in ops_of(calls):
            owner = operator_with_the_cost(op.parent) if op.computes else None
            if owner and owner in changed:
                self._retime_kernel(op, owner, changed[owner], _Growth.of(owner, changed[owner]))
            elif op.on_host and program.computes_on_host:
                _retime_on_cpu(op, on_cpu)
        for op, spec in changed.items():
            op.spec = spec

    def scale_kernel(self, kernel: Op, factor: float, error: float = EDIT_ERROR_WITHOUT_COST) -> None:
        """Give a kernel whose tensors are unknown `factor` times its work."""
        time_ns = scaled_time(kernel.work, factor, floor=self.kernels.streaming_ns(1))
        scale_work(kernel, time_ns / max(1.0, kernel.work), error)
        _scale_costs(kernel, factor, factor)

    def resize_comm(self, op: Op, factor: float) -> None:
        comm = op.comm
        assert comm
        record = comm.record
        size = round(record.bytes * factor) if record.bytes >= 0 else record.bytes
        transfer = self.comm_model(comm, size) if record.bytes >= 0 else comm.transfer * factor
        widen_range(op, abs(transfer - comm.transfer) * EDIT_ERROR_WITHOUT_COST)
        comm.transfer = transfer
        comm.record = msgspec.structs.replace(
            record,
            bytes=size,
            in_splits=tuple(round(split * factor) for split in record.in_splits),
            out_splits=tuple(round(split * factor) for split in record.out_splits),
        )

    def _retime_kernel(self, kernel: Op, owner: Op, spec: OpSpec, growth: _Growth) -> None:
        assert owner.spec
        if HOST_COPY.search(kernel.name) or PEER_COPY.search(kernel.name):
            self.scale_kernel(kernel, growth.bytes)
            return
        before = _workload(kernel, owner.spec)
        after = _workload(kernel, spec)
        if before is None or after is None:
            self.scale_kernel(kernel, growth.work)
            return
        scale_work(kernel, self.kernels.ratio(before, after), EDIT_ERROR)
        _scale_costs(kernel, growth.work, growth.bytes)

    def change_arithmetic(self, kernel: Op, owner: Op, spec: OpSpec, dtype: str, name: str) -> None:
        """Run a matmul, a convolution or attention in another type, as a kernel of that name."""
        assert kernel.kernel and owner.spec
        before = _workload(kernel, owner.spec, even_without_cost=True)
        kernel.name = name
        kernel.kernel = Kernel(kernel.kernel.family, dtype)
        after = _workload(kernel, spec, even_without_cost=True)
        assert before and after
        ratio = self.kernels.ratio(before, after)
        scale_work(kernel, ratio, error=0)
        widen_range(kernel, kernel.work * (EDIT_ERROR if before.family == "matmul" else EDIT_ERROR_WITHOUT_COST))
        _scale_costs(kernel, 1, after.bytes / before.bytes)

    def model_attention(self, kernel: Op, operator: Op) -> None:
        """Make it the fused float32 kernel of that operator, which has no measured time to start from."""
        assert operator.spec
        kernel.name = f"{operator.name.removeprefix('aten::')} (float32)"
        kernel.kernel = Kernel("attention", "float32")
        workload = _workload(kernel, operator.spec)
        assert workload
        kernel.times = (self.kernels.ns(workload),)
        kernel.flops = workload.flops
        kernel.bytes = workload.bytes


@dataclass(frozen=True)
class _Growth:
    """How many times as much an operator computes, and reads and writes."""

    work: float
    bytes: float

    @classmethod
    def of(cls, op: Op, spec: OpSpec) -> _Growth:
        assert op.spec
        before = op.spec.cost()
        after = spec.cost()
        if before and after and before.bytes:
            of_bytes = after.bytes / before.bytes
            return cls(after.flops / before.flops if before.flops else of_bytes, of_bytes)

        # With its cost unknown, it grows as the tensor that changes most.
        pairs = zip(op.inputs + op.outputs, spec.inputs + spec.outputs, strict=False)
        ratios = [now.elements / was.elements for was, now in pairs if was.elements]
        most = max(ratios, key=_far_from_one, default=1)
        return cls(most, most)


def _far_from_one(ratio: float) -> float:
    return max(ratio, 1 / ratio) if ratio else 0


def operator_with_the_cost(op: Op | None) -> Op | None:
    """Return the operator whose arguments tell the op's cost.

    Backends such as cudnn_convolution order their arguments freely. The operator around them does not.
    """
    outer = op
    while outer and outer.parent and is_backend_operator(outer.name):
        outer = outer.parent
    return outer if outer and has_flop_formula(outer.name) else op


def _workload(kernel: Op, spec: OpSpec, even_without_cost: bool = False) -> Workload | None:
    """Describe the whole operator, as this kernel of it runs. Return None if its tensors do not tell its cost."""
    family, dtype, _ = kernel.kernel or Kernel()
    arithmetic = arithmetic_of(kernel.name, family, dtype, spec.name)
    cost = spec.cost()
    if arithmetic is None:
        return workload_of(spec, cost._replace(flops=0), family, dtype) if cost else None
    if not cost or not cost.flops:
        # With its FLOPs unknown, it is taken to be large enough to run at its type's full rate.
        large = Workload(family, arithmetic.dtype, flops=1 << 44, bytes=1 << 20, attention=arithmetic.attention)
        return large if even_without_cost else None
    workload = workload_of(spec, cost, family, arithmetic.dtype)
    if workload.attention:
        workload = workload._replace(
            attention=workload.attention._replace(backend=attention_named(kernel.name).backend)
        )
    return workload._replace(family="convolution") if arithmetic.is_convolution else workload


def _retime_on_cpu(op: Op, growths: Mapping[Op, _Growth]) -> None:
    before = op.work
    times = []
    for owner, time_ns in op.pieces():
        costed = operator_with_the_cost(owner)
        growth = growths.get(costed) if costed and costed.name not in IDLE_OPERATORS else None
        times.append(scaled_time(time_ns, growth.work, floor=OPERATOR_NS) if growth else time_ns)
    op.times = tuple(times)
    widen_range(op, abs(op.work - before) * EDIT_ERROR_ON_A_CPU)


def scale_work(op: Op, ratio: float, error: float) -> None:
    """Multiply the op's work by `ratio`. `error` is how far the change may be off, as a share of it."""
    before = op.work
    op.times = tuple([time_ns * ratio for time_ns in op.times])
    op.may_shrink *= ratio
    op.may_grow *= ratio
    widen_range(op, abs(op.work - before) * error)


def widen_range(op: Op, time_ns: float) -> None:
    op.may_shrink += time_ns
    op.may_grow += time_ns


def may_scale(op: Op, factor: float) -> None:
    """Leave its time as it is, and let the range allow that it takes `factor` times as long."""
    op.may_grow += op.time * max(0.0, factor - 1)
    op.may_shrink += op.time * max(0.0, 1 - factor)


def _scale_costs(kernel: Op, work: float, size: float) -> None:
    if kernel.flops and kernel.flops > UNKNOWN_COST:
        kernel.flops = max(UNKNOWN_COST + 1, round(kernel.flops * work))
    if kernel.bytes and kernel.bytes > UNKNOWN_COST:
        kernel.bytes = max(UNKNOWN_COST + 1, round(kernel.bytes * size))


class Elementwise:
    """Makes the casts and additions that an edit adds. They cost the host what the step's own small operators do."""

    def __init__(self, program: Program, retimer: Retimer) -> None:
        self._retimer = retimer
        host_times = []
        queue_lags = []
        launch_lags = []
        cpu_ns = 0.0
        cpu_bytes = 0
        for call in program.calls:
            head = call.head
            kernels = [op for op in call.ops if op.computes]
            is_sample = len(kernels) == 1 or head.name.startswith(("aten::add", "aten::mul"))
            if not is_sample or not head.name.startswith("aten::") or call.arithmetic_families():
                continue
            own_ns = sum(ns for op in call.ops if op.on_host for owner, ns in op.pieces() if owner in call.ops)
            if len(kernels) == 1:
                host_times.append(own_ns)
                queue_lags.append(kernels[0].queue_lag)
                launch_lags += [link.lag for link in kernels[0].links if link.kind == LAUNCH]
            elif head.spec and (cost := head.spec.cost()) and cost.bytes >= _LARGE_TENSOR:
                cpu_ns += own_ns
                cpu_bytes += cost.bytes
        self._host_ns = median(host_times or [OPERATOR_NS + LAUNCH_NS])
        self._queue_lag = round(median(queue_lags or [0]))
        self._launch_lag = round(median(launch_lags or [0]))
        self._cpu_ns_per_byte = cpu_ns / max(1, cpu_bytes)

    def call(self, spec: OpSpec, beside: Call, stream: Op | None) -> Call:
        """Return a new call of an elementwise operator.

        It goes on the thread of `beside`, within the same records, and on the stream of the kernel `stream`. If
        that kernel is in a CUDA graph, the new one joins the graph, and costs the host nothing.
        """
        head = beside.head
        spec = spec.on_device("cpu" if stream is None else f"cuda:{stream.device}")
        operator = Op(spec.name, OPERATOR, True, head.lane, (self._host_ns / 2,), head.parent, spec, head.site)
        size = sum(tensor.bytes for tensor in spec.inputs + spec.outputs)
        if stream is None:
            operator.times = (OPERATOR_NS + size * self._cpu_ns_per_byte,)
            widen_range(operator, operator.work * EDIT_ERROR_ON_A_CPU)
            return Call([operator], beside.phase)

        on_host = [operator]
        if launch := graph_launch_of(stream):
            operator.times = (0,)
            queue_lag = stream.queue_lag
        else:
            on_host.append(Op("cudaLaunchKernel", LAUNCH_CALL, True, head.lane, operator.times, operator))
            launch = Link(on_host[-1], LAUNCH, lag=self._launch_lag)
            queue_lag = self._queue_lag
        widen_range(operator, operator.work * EDIT_ERROR_WITHOUT_COST)
        dtype = dtype_named(spec.inputs[0].dtype)
        kernel = Op(
            name=f"{spec.name.rpartition('::')[2]} ({dtype})",
            role=KERNEL,
            on_host=False,
            lane=stream.lane,
            device=stream.device,
            times=(self._retimer.kernels.streaming_ns(size),),
            parent=operator,
            links=(launch,),
            lane_lag=queue_lag,
            queue_lag=queue_lag,
            kernel=Kernel(operator_family(spec.name, flops=0), dtype),
            flops=max(UNKNOWN_COST + 1, spec.inputs[0].elements),
            bytes=size,
        )
        widen_range(kernel, kernel.work * EDIT_ERROR)
        return Call([*on_host, kernel], beside.phase)
