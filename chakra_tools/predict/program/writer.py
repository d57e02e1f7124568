"""Write a program that nobody has traced, as dry runs and plans do: on one host thread, with its streams."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from chakra_tools.hardware.gpu import as_device
from chakra_tools.hardware.host_costs import SYNC_NS
from chakra_tools.hardware.op_spec import OpSpec
from chakra_tools.hardware.operator_cost import UNKNOWN_COST
from chakra_tools.hardware.operator_time import Workload
from chakra_tools.job import kinds
from chakra_tools.job.comm import CommOp
from chakra_tools.job.info import Account, Info
from chakra_tools.notes import Note
from chakra_tools.predict.program.program import Call, Comm, Link, Op, Program
from chakra_tools.predict.program.timer import TimedKernel, Timer
from chakra_tools.records import Group, Kernel, Memory, Profiling, Site

_THREAD = 1
_DEFAULT_STREAM = 7  # as Kineto numbers it
_UNTIMED_NS = 1  # of a collective, until all ranks are in view
_BYTES_PER_OPERATION = 8  # of a kernel without FLOPs: one float32 read, and one written


def kernel_name(workload: Workload, is_recomputed: bool) -> str:
    return f"{workload.name.rpartition('::')[2]} ({workload.dtype}){kinds.RECOMPUTED_SUFFIX if is_recomputed else ''}"


class ProgramWriter:
    """The host's times that are passed in are those of a usual host. Streams count from 0."""

    def __init__(self, rank: int, timer: Timer) -> None:
        self.rank = rank
        self.calls: list[Call] = []
        self.tails: dict[int, Op] = {}  # by stream: its latest work
        self._timer = timer
        self._used_groups: set[str] = set()

    def call(
        self, name: str, role: str, host_ns: float, parent: Op | None, spec: OpSpec | None, site: int | None = None
    ) -> Op:
        """Begin a call with an operator, an annotation, or a launch that stands alone."""
        op = Op(name, role, True, _THREAD, self._host_time(host_ns), parent, spec, site)
        self.calls.append(Call([op]))
        return op

    def launch(self, launch_ns: int) -> None:
        """Add the runtime call with which the latest operator launches its work."""
        ops = self.calls[-1].ops
        ops.append(Op("cudaLaunchKernel", kinds.LAUNCH_CALL, True, _THREAD, self._host_time(launch_ns), ops[0]))

    def kernel(self, name: str, kernel: TimedKernel, stream: int, after: Sequence[Op]) -> Op:
        """Add the latest operator's kernel. It also waits for the work in `after`."""
        workload = kernel.workload
        op = self._work(name, kernel.ns, stream, after)
        op.kernel = Kernel(workload.family, "float32" if workload.dtype == "tf32" else workload.dtype)
        op.flops = workload.flops or max(UNKNOWN_COST + 1, workload.bytes // _BYTES_PER_OPERATION)
        op.bytes = workload.bytes
        op.may_shrink = (kernel.error + kernel.may_shrink) * kernel.ns
        op.may_grow = (kernel.error + kernel.may_grow) * kernel.ns
        return op

    def comm_op(self, record: CommOp, stream: int, after: Sequence[Op]) -> Op:
        """Add the latest operator's collective, send or receive."""
        op = self._work(f"{'gloo' if self._timer.on_host else 'nccl'}:{record.kind}", 0, stream, after)
        op.comm = Comm(record, _UNTIMED_NS, issuer=self.calls[-1].head)
        self._used_groups.add(record.group)
        return op

    def synchronize(self, awaited: Iterable[Op]) -> None:
        """Make the latest operator wait for that work."""
        ops = self.calls[-1].ops
        if self._timer.on_host:
            wait = Op("[wait]", kinds.WAIT, True, _THREAD, self._host_time(0), ops[0])
        else:
            wait = Op("cudaStreamSynchronize", kinds.SYNC_CALL, True, _THREAD, self._host_time(SYNC_NS), ops[0])
        wait.links = tuple(Link(op, kinds.COMM_WAIT if self._timer.on_host else kinds.HOST_WAIT) for op in awaited)
        if wait.links:
            ops.append(wait)

    def wait_on_cpu(self, awaited: Sequence[Op], parent: Op | None) -> None:
        """Make a CPU job wait for those comm ops before its next operator."""
        if awaited:
            self.call("[wait]", kinds.WAIT, 0, parent, None).links = tuple(Link(op, kinds.COMM_WAIT) for op in awaited)

    def finish(
        self, groups: list[Group], sites: Iterable[tuple[str, str]], memory: Memory, notes: list[Note]
    ) -> Program:
        """Return the program. It keeps the groups that it uses, and the points of `memory` name its calls."""
        gpu = self._timer.gpu
        used = [group for group in groups if group.name in self._used_groups]
        info = Info(
            origin=0,
            rank=self.rank,
            groups=[Group(group.name, group.size, group.ranks, group.description) for group in used],
            account=Account(notes=notes),
            devices=[as_device(gpu)] if gpu else [],
            profiling=Profiling(removed=True),
            sites=[Site(module, source, []) for module, source in sites],
        )
        return Program(self.rank, info, self.calls, _THREAD, self._timer.on_host, [self.rank], memory)

    def _host_time(self, usual_ns: float) -> tuple[float]:
        return (round(usual_ns * self._timer.host_scale) or 1,)

    def _work(self, name: str, time_ns: int, stream: int, after: Sequence[Op]) -> Op:
        """Add work that the call's latest op launches."""
        ops = self.calls[-1].ops
        lane = _DEFAULT_STREAM + stream
        op = Op(
            name, kinds.KERNEL, False, lane, (time_ns,), ops[0].parent if ops[0].role == kinds.LAUNCH_CALL else ops[0]
        )
        if self._timer.on_host:
            op.role = kinds.SPAN
            op.device = kinds.CPU_DEVICE
        op.follows_lane = stream in self.tails
        op.links = (Link(ops[-1], kinds.LAUNCH),)
        for source in after:
            if source.lane != lane:
                op.links += (Link(source, kinds.STREAM_WAIT),)
        ops.append(op)
        self.tails[stream] = op
        return op
