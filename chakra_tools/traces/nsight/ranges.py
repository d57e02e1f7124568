"""NVTX ranges as operators and annotations. emit_nvtx writes an operator's numbers and shapes into its text."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from chakra_tools.kernels.families import dtype_named, family_named
from chakra_tools.model.record_names import BACKWARD_PREFIX, STEP_PREFIX
from chakra_tools.notes import Notes
from chakra_tools.records import Operator, parse_list
from chakra_tools.traces import events as ev
from chakra_tools.traces.events import NONE, DeviceOp, HostEvent
from chakra_tools.traces.kineto import operator_with_shapes
from chakra_tools.traces.nsight import database
from chakra_tools.traces.nsight.database import ID_MASK, Export
from chakra_tools.traces.nsight.payloads import Payload, PayloadReader

# Values of eventType.
_MARK = 34
_RANGE_TYPES = (59, 60)  # push and pop; start and end
_DOMAIN_NAME = 75

_FIELD = re.compile(r", (seq|stashed seq|op_id|sizes|input_op_ids) = ")
_OPERATOR_NAME = re.compile(rf"[a-z_]\w*::\w+$|{BACKWARD_PREFIX}|record_param_comms$")
_ITERATION = re.compile(r"(?:(?:train(?:ing)?[ _]?step|iter(?:ation)?)|(?:step|batch)(?=\D*\d))[ _#:=]*\d{0,9}", re.I)
_MATMULS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")
_TRACED_TYPES = {"float64": "double", "float32": "float", "bfloat16": "c10::BFloat16", "float16": "c10::Half"}


class Ranges(NamedTuple):
    events: list[HostEvent]
    nccl: list[tuple[HostEvent, Payload | None]]  # the calls of NCCL's API among them
    untimed: int


def read_ranges(export: Export, process: int, last_time: int, notes: Notes) -> Ranges:
    """A range that was still open when the capture stopped lasts until `last_time`."""
    payloads = PayloadReader(export)
    nccl_domains = _nccl_domains(export, process)
    names: dict[str, tuple[str, bool]] = {}  # one copy of each, and whether it is an operator's
    shapes: dict[str, Operator] = {}
    events = []
    nccl = []
    counts: Counter[str] = Counter()
    columns = "start", "end", "eventType", "globalTid", "text", "textId", "domainId", "binaryData"
    for start, end, kind, thread, text, text_id, domain, data in export.rows(database.RANGES, columns, process):
        if kind is not None and kind not in _RANGE_TYPES:
            counts["marks"] += kind == _MARK
            continue
        if end is None and start is not None:
            counts["open"] += 1
            end = max(start, last_time)
        if start is None or not -database.LATEST < start <= end < database.LATEST:
            counts["untimed"] += 1
            continue

        name, *parts = _FIELD.split(text or export.string(text_id))
        payload = payloads.read(data) if data else None
        if (payload or domain in nccl_domains) and not name.startswith("nccl"):
            name = f"nccl{name}"  # as --trace=nccl names them
        if name not in names:
            names[name] = name, bool(_OPERATOR_NAME.match(name))
        name, is_operator = names[name]
        event = HostEvent(name, ev.OPERATOR if is_operator else ev.ANNOTATION, (thread or 0) & ID_MASK, start, end)
        if parts:
            _add_fields(event, dict(zip(parts[::2], parts[1::2], strict=True)), shapes)
        elif name.startswith("nccl"):
            nccl.append((event, payload))
        events.append(event)

    notes.count("left out", "nvtx_marks", "NVTX marks, which take no time", counts["marks"])
    notes.count("repaired", "ranges_left_open", "NVTX ranges that the capture's end left open, closed", counts["open"])
    notes.count("left out", "payloads_unreadable", "NVTX payloads that are cut short", payloads.unreadable)
    return Ranges(events, nccl, counts["untimed"])


def _nccl_domains(export: Export, process: int) -> set[int]:
    if "eventType" not in export.columns_of(database.RANGES):
        return set()
    rows = export.rows(database.RANGES, ("domainId", "text", "textId"), process, where=f"eventType = {_DOMAIN_NAME}")
    return {domain for domain, text, text_id in rows if domain and (text or export.string(text_id)).upper() == "NCCL"}


def _add_fields(event: HostEvent, fields: dict[str, str], shapes: dict[str, Operator]) -> None:
    event.rf_id = max(0, _number(fields.get("op_id")))  # the execution trace knows the operator by it
    event.sequence = _number(fields.get("seq") or fields.get("stashed seq"))
    if event.sequence != NONE:
        event.kind = ev.OPERATOR
    if sizes := fields.get("sizes"):
        if sizes not in shapes:
            shapes[sizes] = _with_shapes(parse_list(sizes), traced_type="")
        event.operator = shapes[sizes]


def _number(text: str | None) -> int:
    return int(text) if text and text.isdecimal() and len(text) < 19 else NONE


def _with_shapes(sizes: list[Any], traced_type: str) -> Operator:
    """An empty size may be that of any other argument, so it gets no type."""
    types = []
    for size in sizes:
        is_list = isinstance(size, list) and any(isinstance(item, list) for item in size)
        types.append("TensorList" if is_list else traced_type if size else "")
    return operator_with_shapes(msgspec.json.encode(sizes), msgspec.json.encode(types))


def add_matmul_types(events: list[HostEvent], calls: list[HostEvent], work: list[DeviceOp], notes: Notes) -> None:
    """emit_nvtx writes no dtypes, and a cost needs them. A matmul's kernel has its type in its name."""
    matmuls = [event for event in events if event.operator and event.name in _MATMULS]
    if not matmuls:
        return
    dtypes = {op.correlation: dtype_named(op.name) for op in work if family_named(op.name) == "matmul"}
    launches = defaultdict(list)
    for call in sorted(calls, key=attrgetter("start")):
        if call.kind is ev.LAUNCH and dtypes.get(call.order) in _TRACED_TYPES:
            launches[call.thread].append(call)

    typed: dict[tuple[bytes, str], Operator] = {}
    for event in matmuls:
        of_thread = launches[event.thread]
        first = bisect_left(of_thread, event.start, key=attrgetter("start"))
        if first == len(of_thread) or of_thread[first].start > event.end or event.operator is None:
            continue
        sizes = event.operator.signature.input_shapes
        traced_type = _TRACED_TYPES[dtypes[of_thread[first].order]]
        if (sizes, traced_type) not in typed:
            typed[sizes, traced_type] = _with_shapes(parse_list(sizes), traced_type)
        event.operator = typed[sizes, traced_type]
        notes.count("inferred", "dtype_from_kernel", "matmuls whose dtype is taken from their kernel's name")


def step_marks(events: list[HostEvent], notes: Notes) -> list[HostEvent]:
    """Return a ProfilerStep for each of the user's own ranges around an iteration, where PyTorch wrote none."""
    names = {event.name for event in events if event.kind is ev.ANNOTATION}
    if any(name.startswith(STEP_PREFIX) for name in names):
        return []
    iteration_names = set(filter(_ITERATION.fullmatch, names))
    outermost: list[HostEvent] = []
    for event in sorted((event for event in events if event.name in iteration_names), key=lambda e: (e.start, -e.end)):
        if not outermost or event.start >= outermost[-1].end:
            outermost.append(event)
    if outermost:
        notes.say("guessed", "steps_from_ranges", f"NVTX ranges such as {outermost[0].name!r} are taken for the steps")

    numbers = [_number(re.sub(r"\D", "", event.name)) for event in outermost]
    if NONE in numbers or len(set(numbers)) < len(numbers):
        numbers = list(range(len(outermost)))
    return [
        HostEvent(f"{STEP_PREFIX}{number}", ev.ANNOTATION, event.thread, event.start, event.end)
        for number, event in zip(numbers, outermost, strict=True)
    ]
