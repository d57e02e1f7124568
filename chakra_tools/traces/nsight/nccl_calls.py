"""Give NCCL's calls the named arguments that Kineto would record, from their ranges, payloads and kernels."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from chakra_tools.notes import Notes
from chakra_tools.traces import events as ev
from chakra_tools.traces.events import DeviceOp, HostEvent
from chakra_tools.traces.nsight.payloads import Payload
from chakra_tools.traces.nsight.processes import Communicator, RankInExport
from chakra_tools.traces.nsight.ranges import Ranges

_KIND_OF_FUNCTION = {
    "AllReduce": "all_reduce",
    "AllGather": "all_gather",
    "ReduceScatter": "reduce_scatter",
    "AlltoAll": "all_to_all",
    "Broadcast": "broadcast",
    "Bcast": "broadcast",
    "Reduce": "reduce",
    "Gather": "gather",
    "Scatter": "scatter",
    "Send": "send",
    "Recv": "recv",
}
_KERNEL = re.compile(r"nccl(?:Dev|Symk?Dev)?Kernel_?([A-Za-z]*)")
_RECORD = "record_param_comms"
_UNKNOWN = Communicator(0, ())
_START = attrgetter("start")


class _Call(NamedTuple):
    event: HostEvent
    kind: str
    payload: Payload


class _Group(NamedTuple):
    """Calls that NCCL launches together, during `launching`."""

    calls: list[_Call]
    launching: HostEvent
    follows_count: bool  # PyTorch asks for the number of ranks just before an all-to-all


def describe_nccl_calls(
    ranges: Ranges, calls: list[HostEvent], work: list[DeviceOp], place: RankInExport, notes: Notes
) -> None:
    """Set `comm` on PyTorch's record of each call, or else on NCCL's own range, or else on the kernel."""
    kernels = [op for op in work if op.kind is ev.KERNEL and "nccl" in op.name[:16] and _KERNEL.search(op.name)]
    if not kernels:
        return
    kernel_of = {op.correlation: op for op in kernels}
    launches = _by_thread([call for call in calls if call.kind is ev.LAUNCH and call.order in kernel_of])
    records = _by_thread([event for event in ranges.events if event.name == _RECORD])

    described: set[int] = set()  # correlation ids
    sized: set[int] = set()
    stream = kernels[0].stream
    for group in _groups(ranges):
        span = group.launching
        of_thread = launches[span.thread]
        within = of_thread[
            bisect_left(of_thread, span.start, key=_START) : bisect_right(of_thread, span.end, key=_START)
        ]
        stream = kernel_of[within[0].order].stream if within else stream
        for event, arguments in _arguments_of(group, records[span.thread], place):
            # With no kernel, it is most likely a group of one, or a CUDA graph that is being captured.
            if within or event.name == _RECORD:
                event.comm = arguments if "Group size" in arguments else arguments | {"Process Group ID": stream}
        described.update(launch.order for launch in within)
        if all(call.payload.size >= 0 for call in group.calls):
            sized.update(launch.order for launch in within)

    for op in kernels:
        function = _KERNEL.search(op.name)
        if op.correlation not in described and function and function.group(1) in _KIND_OF_FUNCTION:
            op.comm = {"Collective name": _KIND_OF_FUNCTION[function.group(1)]}
    text = (
        "NCCL kernels without a recorded size or group, which are matched by order; to record them, profile with "
        "--trace=cuda,nvtx, outside CUDA graphs, and export with --include-blobs=true"
    )
    notes.count("warning", "nccl_payloads_missing", text, sum(op.correlation not in sized for op in kernels))


def _by_thread(events: list[HostEvent]) -> dict[int, list[HostEvent]]:
    by_thread = defaultdict(list)
    for event in sorted(events, key=_START):
        by_thread[event.thread].append(event)
    return by_thread


def _groups(ranges: Ranges) -> Iterator[_Group]:
    """Between ncclGroupStart and its ncclGroupEnd, calls only queue their work. Groups nest."""
    by_thread = defaultdict(list)
    for event, payload in sorted(ranges.nccl, key=lambda pair: pair[0].start):
        by_thread[event.thread].append((event, payload or Payload()))
    for api_calls in by_thread.values():
        depth = 0
        queued: list[_Call] = []
        follows_count = False
        previous = ""
        for event, payload in api_calls:
            function = event.name.removeprefix("nccl")
            if function == "GroupStart":
                follows_count = follows_count if depth else previous == "CommCount"
                depth += 1
            elif function == "GroupEnd":
                depth = max(0, depth - 1)
            elif function in _KIND_OF_FUNCTION:
                queued.append(_Call(event, _KIND_OF_FUNCTION[function], payload))
            if queued and not depth:
                yield _Group(queued, event, follows_count)
                queued = []
                follows_count = False
            previous = function


def _arguments_of(
    group: _Group, records: list[HostEvent], place: RankInExport
) -> Iterator[tuple[HostEvent, dict[str, Any]]]:
    """Yield each event that stands for one of PyTorch's calls, which may be several of NCCL's."""
    by_record: dict[int, list[_Call]] = defaultdict(list)
    unrecorded: dict[int | None, list[_Call]] = defaultdict(list)  # by communicator
    for call in group.calls:
        position = bisect_right(records, call.event.start, key=_START) - 1
        if position >= 0 and records[position].end >= call.event.end:
            by_record[position].append(call)
        else:
            unrecorded[call.payload.communicator].append(call)

    for position, calls in by_record.items():
        yield records[position], _named_arguments(calls, place)
    for calls in unrecorded.values():
        if _is_all_to_all(calls, group.follows_count, place):
            yield calls[0].event, _named_arguments(calls, place)
        else:
            yield from ((call.event, _named_arguments([call], place)) for call in calls)


def _is_all_to_all(calls: list[_Call], follows_count: bool, place: RankInExport) -> bool:
    """A pipeline also sends and receives in one group, but never to itself."""
    if {call.kind for call in calls} != {"send", "recv"}:
        return False
    members = _communicator_of(calls[0], place).members
    own_position = members.index(place.rank) if place.rank in members else None
    return follows_count or any(call.payload.peer == own_position for call in calls)


def _communicator_of(call: _Call, place: RankInExport) -> Communicator:
    number = call.payload.communicator
    return _UNKNOWN if number is None else place.communicators.get(number, _UNKNOWN)


def _named_arguments(calls: list[_Call], place: RankInExport) -> dict[str, Any]:
    first = calls[0]
    communicator = _communicator_of(first, place)
    is_exchange = len(calls) > 1 and first.kind in ("send", "recv")
    kind = "all_to_all" if is_exchange else first.kind
    arguments: dict[str, Any] = {"Collective name": kind}
    if first.payload.communicator is not None:
        arguments["Process Group Name"] = f"nccl-{first.payload.communicator:016x}"
        arguments["Group size"] = communicator.size
        arguments["Process Group Ranks"] = list(communicator.members)
    if not is_exchange and first.payload.peer >= 0:
        arguments["Rank"] = first.payload.peer

    # NCCL gives the size of one rank's part where the input has a part for each.
    parts = communicator.size if first.kind in ("reduce_scatter", "all_to_all", "scatter") else 1
    if not parts or any(call.payload.size < 0 for call in calls):
        return arguments
    sent = [call for call in calls if call.kind == "send"] if is_exchange else calls
    arguments |= {"dtype": "Byte", "In msg nelems": parts * sum(call.payload.size for call in sent)}
    if is_exchange:
        arguments["In split size"] = _by_peer(sent, communicator.size)
        arguments["Out split size"] = _by_peer([call for call in calls if call.kind == "recv"], communicator.size)
        arguments["Out msg nelems"] = sum(arguments["Out split size"])
    return arguments


def _by_peer(calls: list[_Call], members: int) -> list[int]:
    sizes: Counter[int] = Counter()
    for call in calls:
        sizes[call.payload.peer] += call.payload.size
    return [sizes[peer] for peer in range(members)]
