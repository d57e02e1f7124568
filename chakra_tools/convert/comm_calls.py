"""Gather the events that make up each communication call: c10d operator, record, backend annotation, kernel."""

from __future__ import annotations

import re
from functools import lru_cache

from msgspec import Struct

from chakra_tools.kernels.families import function_name
from chakra_tools.kernels.tensors import inputs_of
from chakra_tools.link.model import LinkedTrace
from chakra_tools.record.gloo_groups import GROUP_NOTE
from chakra_tools.records import parse_list
from chakra_tools.traces.events import CALL_KINDS, KERNEL, NONE, SPAN, STREAM_WAIT, DeviceOp, HostEvent

RECORD = "record_param_comms"
_C10D = "c10d"
_BACKEND = "backend"
_LIBRARY = "library"  # a call of NCCL's own API, which Nsight records
_LIBRARY_NAME = re.compile("nccl[A-Z]")
_BACKEND_NAME = re.compile(r"(\w*ccl|ucc):(?!:)")
_COMM_KERNEL = re.compile(r"nccl|rccl|msccl|oneccl", re.IGNORECASE)
_KINDS = (
    "reduce_scatter",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "barrier",
    "gather",
    "scatter",
    "reduce",
    "send",
    "recv",
    "wait",
    "init",
    "coalesced",
    "split",
)
_NO_DATA = ("wait", "init", "split")


class CommCall(Struct, eq=False):
    index: int  # of its outermost event
    operator: HostEvent | None = None
    record: HostEvent | None = None
    annotation: HostEvent | None = None
    kind: str = ""
    noted_group: str = ""
    work: list[DeviceOp] = []  # launched by the call itself, not by operators in it
    spans: list[int] = []  # indexes of events
    has_sync_record: bool = False


class CommCalls(Struct):
    data: list[CommCall] = []  # in order of start, as are the others
    waits: list[CommCall] = []
    loose_kernels: list[DeviceOp] = []  # communication that no single call launched
    spans: list[int] = []
    owners: dict[int, CommCall] = {}  # by event index


@lru_cache(maxsize=1024)
def kind_named(name: str) -> str:
    """PyTorch spells one collective in many ways: allreduce_, _all_gather_base, all_to_allv, recvAnySource."""
    letters = name.rpartition(":")[2].replace("_", "").lower()
    return next((kind for kind in _KINDS if kind.replace("_", "") in letters), "")


def recorded_name(record: HostEvent) -> str:
    if record.comm:
        return str(record.comm.get("Collective name"))
    values = parse_list(record.operator.inputs) if record.operator and record.operator.id else []
    return next((value for value in values if isinstance(value, str) and not value.startswith("<")), "")


def _layer(name: str) -> str:
    if name.startswith("c10d::"):
        return _C10D if kind_named(name) else ""
    if name.startswith(GROUP_NOTE):
        return GROUP_NOTE
    if name == RECORD:
        return RECORD
    if _LIBRARY_NAME.match(name):
        return _LIBRARY
    return _BACKEND if _BACKEND_NAME.match(name) else ""


def find_calls(trace: LinkedTrace) -> CommCalls:
    events = trace.events
    calls = CommCalls()
    owners = calls.owners
    all_calls = []
    layers = {name: _layer(name) for name in {event.name for event in events}}
    for index, event in enumerate(events):
        if event.kind is SPAN:
            calls.spans.append(index)
        elif layer := layers[event.name]:
            outer = owners.get(event.parent)
            call = _join(outer, layer, event, index, events)
            if call is not None:
                owners[index] = call
                if call is not outer:
                    all_calls.append(call)
        elif event.sync is not None and event.kind is STREAM_WAIT and event.parent in owners:
            owners[event.parent].has_sync_record |= event.sync.on_stream != NONE
    for op in trace.work:
        call = owners.get(op.operator)
        if call is not None and call.kind not in ("coalesced", *_NO_DATA):
            call.work.append(op)
        elif op.kind is KERNEL and (op.comm or (call and call.kind == "coalesced") or _is_comm_kernel(op.name)):
            calls.loose_kernels.append(op)
    for call in all_calls:
        if call.kind == "wait" or not (call.kind or call.work or call.annotation):
            calls.waits.append(call)  # with no shapes recorded, a record that does nothing else is a wait
        elif call.kind not in ("coalesced", *_NO_DATA):
            calls.data.append(call)
    return calls


@lru_cache(maxsize=4096)
def _is_comm_kernel(name: str) -> bool:
    """The name says that a kernel communicates, but not how."""
    return bool(_COMM_KERNEL.search(function_name(name)))


def _join(outer: CommCall | None, layer: str, event: HostEvent, index: int, events: list[HostEvent]) -> CommCall | None:
    """Return the call that this event is part of: `outer`, a new one, or None."""
    if event.kind in CALL_KINDS:
        return None
    if layer is GROUP_NOTE:
        if outer is not None:
            outer.noted_group = event.name.removeprefix(GROUP_NOTE)
        return None
    if layer is _C10D:
        return outer or CommCall(
            index, operator=event, kind=kind_named(event.name), noted_group=_functional_group(event, events)
        )
    if layer is _BACKEND:
        call = outer or CommCall(index)
        call.annotation = call.annotation or event
        call.kind = call.kind or kind_named(event.name)
        return call
    if layer is _LIBRARY and (outer or not event.comm):
        if outer and event.comm:
            outer.record = outer.record or event
        return outer
    kind = kind_named(recorded_name(event))
    if outer is None or kind in _NO_DATA or (outer.record and events[event.parent] is outer.operator):
        return CommCall(index, record=event, kind=kind)
    outer.record = outer.record or event
    outer.kind = outer.kind or kind
    return outer


def _functional_group(event: HostEvent, events: list[HostEvent]) -> str:
    """Functional collectives take their group's name as their last argument."""
    around = events[event.parent] if event.parent != NONE else None
    if around is None or "c10d_functional" not in around.name:
        return ""
    last = inputs_of(around.operator)[-1:]
    return last[0].value if last and last[0].type == "String" and isinstance(last[0].value, str) else ""
