"""Time each recorded rank's operators, and write its program."""

from __future__ import annotations

import re
from typing import NamedTuple

from msgspec.structs import replace

from chakra_tools.dryrun.messages import MASK_UNKNOWN
from chakra_tools.dryrun.recorded import NO_EVENT, CollectiveCall, OperatorInfo, RecordedEvent, RecordedRank
from chakra_tools.hardware import host_costs
from chakra_tools.hardware.kernel_time import host_copy_us
from chakra_tools.hardware.operator_cost import may_hide_flops
from chakra_tools.hardware.operator_time import Workload
from chakra_tools.hardware.retiming import untraced_workload
from chakra_tools.hardware.uncertainty import DETERMINISTIC_SLOWDOWNS
from chakra_tools.job.comm import CommOp
from chakra_tools.job.kinds import ANNOTATION, BACKWARD_PREFIX, OPERATOR
from chakra_tools.notes import Notes
from chakra_tools.predict.program.program import PLAIN, Link, Op, Program
from chakra_tools.predict.program.timer import TimedKernel, Timer, timed_kernel
from chakra_tools.predict.program.writer import ProgramWriter, kernel_name

_FSDP = "FSDP::", "FullyShardedDataParallel."  # how the annotations of its two versions begin


class TimedRank(NamedTuple):
    recorded: RecordedRank
    kernels: dict[int, TimedKernel]  # by `RecordedEvent.info_index`

    def launches(self) -> list[tuple[RecordedEvent, TimedKernel]]:
        events = (event for event in self.recorded.events if event.stream is not None)
        return [(event, self.kernels[event.info_index]) for event in events if event.info_index in self.kernels]


def host_ns(recorded: RecordedRank, event: RecordedEvent) -> int:
    """Return the event's time, with that of the operators before it that launch nothing. Its launch is not included."""
    before_ns = host_costs.OPERATOR_NS * event.free_operators + host_costs.SUBCLASS_NS * event.subclass_operators
    info = recorded.info_of(event)
    if info is None:
        return before_ns + (host_costs.FSDP_HOOK_NS if event.name.startswith(_FSDP) else host_costs.ANNOTATION_NS)
    if event.is_recomputed and event.launcher == "eager":
        before_ns += host_costs.RECOMPUTED_NS
    return before_ns + host_costs.operator_ns(event.launcher, info.tensors, communicates=bool(event.collective))


def time_ranks(ranks: list[RecordedRank], timer: Timer, notes: Notes) -> list[TimedRank]:
    """Time the ranks' kernels. If the timer has a trace, its host is scaled to that."""
    timed = [TimedRank(recorded, _kernels_of(recorded, timer)) for recorded in ranks]
    launches = [launch for rank in timed for launch in rank.launches()]
    for event, kernel in launches:
        if kernel.method == "unknown":
            notes.count("warning", "flops_unknown", f"calls of {event.name}, whose FLOPs are unknown, timed by bytes")
        elif kernel.may_grow:
            text = "deterministic kernels are timed as the usual ones; the range's high end allows for slower ones"
            notes.say("warning", "deterministic", text)
    infos = (recorded.info_of(event) for recorded in ranks for event in recorded.events)
    if any(info and info.place == "host" for info in infos):
        notes.say("guessed", "host_computes", "the CPU computes on large tensors too, at a server's usual rates")
    if timer.calibration and launches:
        usual_ns = sum(host_ns(recorded, event) for recorded in ranks for event in recorded.events) / len(launches)
        usual_ns += 0 if timer.on_host else host_costs.LAUNCH_NS
        timer.scale_host({event.name for event, _ in launches}, usual_ns, notes)
    return timed


def _kernels_of(recorded: RecordedRank, timer: Timer) -> dict[int, TimedKernel]:
    examples = {event.info_index: event for event in recorded.events if event.info_index >= 0 and not event.collective}
    off_the_gpu = {}
    traced = {}
    others = {}
    for index, event in examples.items():
        info = recorded.operator_infos[index]
        spec = recorded.spec_of(event)
        workload = untraced_workload(spec, info.dtype, info.bytes, info.elements, info.uses_tf32)
        if info.place != "gpu":
            off_the_gpu[index] = _off_the_gpu(workload, info, timer)
        elif kernel := timer.from_trace(spec, workload):
            traced[index] = kernel
        else:
            others[index] = workload

    kernels = off_the_gpu | traced
    unknowns = {note.key for note in recorded.notes}
    for index, workload in others.items():
        kernels[index] = timer.modelled(workload, list(traced.values()))
        if may_hide_flops(workload.name, workload.flops):
            kernels[index] = timed_kernel(workload, kernels[index].ns, "unknown")
        kernels[index] = _with_unknowns(kernels[index], recorded.operator_infos[index], unknowns, timer)
    return kernels


def _with_unknowns(kernel: TimedKernel, info: OperatorInfo, unknowns: set[str], timer: Timer) -> TimedKernel:
    """Widen a modelled kernel's range by what is unknown of it. `unknowns` has the keys of the rank's notes."""
    if kernel.method == "unknown" and info.most_flops and timer.gpu:
        dtype = info.dtype if info.dtype in timer.gpu.tflops else "float32"
        as_matmul = timer.modelled(Workload("matmul", dtype, info.most_flops, info.bytes), [])
        return kernel._replace(may_grow=max(0, as_matmul.ns / kernel.ns - 1 - kernel.error))
    if MASK_UNKNOWN in unknowns and "flex_attention" in info.name:
        return kernel._replace(may_shrink=1 / (1 + kernel.error))
    if info.is_deterministic:
        slowdowns = (times for pattern, times in DETERMINISTIC_SLOWDOWNS.items() if re.search(pattern, info.name))
        return kernel._replace(may_grow=next(slowdowns, 1) - 1)
    return kernel


def _off_the_gpu(workload: Workload, info: OperatorInfo, timer: Timer) -> TimedKernel:
    if info.place == "host":
        return timed_kernel(workload, host_costs.computing_ns(workload.flops, workload.bytes), "modelled")
    assert timer.gpu  # only a script that sees a GPU copies to it
    return timed_kernel(workload, round(host_copy_us(timer.gpu, workload.bytes) * 1000), "modelled")


def program_of(timed: TimedRank, timer: Timer) -> Program:
    recorded = timed.recorded
    writer = ProgramWriter(recorded.rank, timer)
    operators: list[Op] = []  # by event
    call_indexes = []
    launched: dict[int, Op] = {}
    waiting_for_streams: list[tuple[Op, int]] = []  # for their work in the step before
    for index, event in enumerate(recorded.events):
        parent = None if event.parent == NO_EVENT else operators[event.parent]
        after = [launched[source] for source in event.after if source in launched]
        if timer.on_host and event.stream is not None and not event.collective:  # it needs the collectives' results
            writer.wait_on_cpu([*after, *([writer.tails.pop(0)] if 0 in writer.tails else [])], parent)

        info = recorded.info_of(event)
        is_operator = info or event.awaits is not None or event.name.startswith(BACKWARD_PREFIX)
        role = OPERATOR if is_operator else ANNOTATION
        spec = recorded.spec_of(event)
        operators.append(writer.call(event.name, role, host_ns(recorded, event), parent, spec, event.site or None))
        call_indexes.append(len(writer.calls) - 1)

        if info and not event.collective and (timer.on_host or event.stream is None):
            operators[-1].times = (operators[-1].work + timed.kernels[event.info_index].ns,)
        elif info:
            launched[index] = _launch(writer, timed, event, after, timer.on_host)
        elif event.awaits is not None:
            writer.synchronize(launched[source] for source in event.awaits if source in launched)
        if not timer.on_host:
            waiting_for_streams += [(launched.get(index, operators[-1]), stream) for stream in event.streams_before]

    for waiter, stream in waiting_for_streams:
        if stream in writer.tails:
            waiter.links += (Link(writer.tails[stream], PLAIN, reaches_back=True),)
    curve = [(call_indexes[min(event, len(call_indexes) - 1)], size) for event, size in recorded.memory.curve]
    return writer.finish(recorded.groups, recorded.sites, replace(recorded.memory, curve=curve), recorded.notes)


def _launch(writer: ProgramWriter, timed: TimedRank, event: RecordedEvent, after: list[Op], on_cpu: bool) -> Op:
    stream = event.stream or 0
    if not on_cpu:
        writer.launch(host_costs.launch_ns(event.launcher))
    if event.collective:
        return writer.comm_op(_comm_record(event.collective, timed.recorded, on_cpu), stream, after)
    kernel = timed.kernels[event.info_index]
    place = timed.recorded.operator_infos[event.info_index].place
    name = kernel_name(kernel.workload, event.is_recomputed) if place == "gpu" else f"Memcpy {place}"
    return writer.kernel(name, kernel, stream, after)


def _comm_record(collective: CollectiveCall, recorded: RecordedRank, on_cpu: bool) -> CommOp:
    return CommOp(
        kind=collective.kind,
        bytes=collective.bytes,
        group=recorded.groups[collective.group].name,
        peer=collective.peer,
        local_peer=collective.local_peer,
        channel=collective.tag if on_cpu else 0,  # NCCL ignores tags
        in_splits=collective.in_splits,
        out_splits=collective.out_splits,
    )
