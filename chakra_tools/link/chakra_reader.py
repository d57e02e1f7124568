"""Read linked JSON as MLCommons Chakra writes it, in any of its three layouts."""

from __future__ import annotations

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import msgspec

from chakra_tools.errors import ChakraError
from chakra_tools.link.matching_records import BOOKKEEPING
from chakra_tools.link.model import LinkedTrace, Matching, Window
from chakra_tools.link.nesting import merge_calls, nest, sort_operators
from chakra_tools.notes import Notes
from chakra_tools.records import Operator
from chakra_tools.traces import events as ev
from chakra_tools.traces.distributed import GROUPS_NODE, read_distributed_info
from chakra_tools.traces.document import Document
from chakra_tools.traces.events import NONE, DeviceOp, HostEvent
from chakra_tools.traces.host import FlatNode, NestedNode, OperatorReader, host_header, integer, is_flat
from chakra_tools.traces.kineto import nanoseconds

_ANNOTATION_SCOPE = 7
_LAUNCH_DELAY = 5_000  # nanoseconds; a usual time from a launch to its kernel on an idle device


class _Flat(FlatNode, gc=False):
    ts: int | float | None = None
    dur: int | float | None = None
    inclusive_dur: int | float | None = None
    cat: str | None = None
    stream: Any = None
    args: dict[str, Any] | None = None


_Nested: Any = msgspec.defstruct(
    "_Nested",
    [(field.name, field.type, None) for field in msgspec.structs.fields(_Flat)[len(FlatNode.__struct_fields__) :]],
    bases=(NestedNode,),
)


def _nodes(document: Document) -> Iterator[tuple[Any, Operator]]:
    reader = OperatorReader()
    if is_flat(document):
        for flat in document.batches(_Flat):
            yield from zip(flat, reader.from_flat(flat), strict=True)
    else:
        for nested in document.batches(_Nested):
            yield from zip(nested, reader.from_nested(nested), strict=True)


def read_chakras(document: Document, notes: Notes) -> LinkedTrace:
    operators: dict[int, HostEvent] = {}
    work: list[tuple[DeviceOp, int]] = []
    untimed: list[Operator] = []
    for node, op in _nodes(document):
        start = nanoseconds(str(node.ts).encode())
        length = nanoseconds(str(node.dur if node.inclusive_dur is None else node.inclusive_dur).encode())
        if not start or length is None or length < 0 or op.name.startswith(BOOKKEEPING):
            untimed.append(op)
        elif node.cat and node.cat not in ("cpu_op", "user_annotation"):
            kind = {"gpu_memcpy": ev.COPY, "gpu_memset": ev.MEMSET}.get(node.cat, ev.KERNEL)
            stream = integer((node.args or {}).get("stream", node.stream), NONE)
            work.append(
                (DeviceOp(name=op.name, kind=kind, device=0, stream=stream, start=start, end=start + length), op.parent)
            )
        else:
            kind = ev.ANNOTATION if op.signature.scope == _ANNOTATION_SCOPE else ev.OPERATOR
            kind = ev.SPAN if op.name.startswith("gloo:") else kind
            operators[op.id] = HostEvent(
                name=op.name,
                kind=kind,
                thread=op.signature.tid,
                start=start,
                end=start + length,
                order=op.id,
                external_id=0,
                rf_id=op.rf_id,
                sequence=op.seq_id,
                operator=op,
            )
    if not operators:
        raise ChakraError(
            f"{document.path} is an execution trace with no times, not a linked trace.",
            "Run trace_link on it and its Kineto trace first.",
        )
    notes.say(
        "warning",
        "linked_by_chakra",
        "linked by Chakra, so it has no launch calls, waits or rank: launch times are guessed, the host's waits for "
        "the device count as host work, and device events that Chakra dropped are gone; link the two traces again "
        "with trace_link if you have them",
    )
    lost = len([op for op in untimed if not op.name.startswith(BOOKKEEPING) and op.name != GROUPS_NODE])
    notes.count("left out", "untimed_nodes", "nodes that Chakra gave no time", lost)
    events, device = _with_launches(operators, work, notes)
    host_end = max(event.end for event in events)
    window = Window(events[0].start, host_end, max([host_end, *(op.end for op in device)]))
    header = host_header(document)
    matching = Matching("Chakra", len(operators) + lost, len(operators))
    return LinkedTrace(
        origin=0,
        window=window,
        placement=read_distributed_info({}, untimed, (), notes),
        matching=matching,
        events=events,
        work=device,
        host_header=header,
        untimed=untimed,
        notes=notes,
    )


def _guess_streams(work: list[DeviceOp], notes: Notes) -> None:
    """Each event takes the first stream that is free; communication has streams of its own."""
    free_at: dict[int, int] = {}
    for op in work:
        op.stream = 1 if "nccl" in op.name else 0
        while free_at.get(op.stream, 0) > op.start:
            op.stream += 2
        free_at[op.stream] = op.end
    notes.count("guessed", "streams_guessed", "streams of device events, which this file does not record", len(work))


def _queue_up(work: list[DeviceOp], notes: Notes) -> None:
    """Some releases give device events the time of their launch. A stream still runs one at a time."""
    free_at: dict[int, int] = {}
    for op in work:
        delay = max(0, free_at.get(op.stream, 0) - op.start)
        op.start = op.start + delay
        op.end = op.end + delay
        free_at[op.stream] = op.end
        if delay:
            notes.count(
                "repaired", "work_moved_later", "device events that start before their stream is free, moved later"
            )


def _with_launches(
    operators: dict[int, HostEvent], work: list[tuple[DeviceOp, int]], notes: Notes
) -> tuple[list[HostEvent], list[DeviceOp]]:
    """Add a launch to each device event's operator, as late as it can have been."""
    work.sort(key=lambda pair: attrgetter("start", "end")(pair[0]))
    _guess_streams([op for op, _ in work if op.stream == NONE], notes)
    launches = []
    for number, (op, parent) in enumerate(work):
        op.correlation = number
        if owner := operators.get(parent):
            launch_time = max(owner.start, min(owner.end - 1, op.start - _LAUNCH_DELAY))
            launches.append(
                HostEvent(
                    name="[launch]",
                    kind=ev.LAUNCH,
                    thread=owner.thread,
                    start=launch_time,
                    end=launch_time + 1,
                    order=number,
                )
            )
    _queue_up([op for op, _ in work], notes)
    work.sort(key=lambda pair: pair[0].start)
    ordered = list(operators.values())
    sort_operators(ordered)
    events = merge_calls(ordered, launches, notes)
    nest(events)
    launch_indexes = {event.order: index for index, event in enumerate(events) if event.kind is ev.LAUNCH}
    event_indexes = {event.order: index for index, event in enumerate(events) if event.kind is not ev.LAUNCH}
    for op, parent in work:
        op.launch = launch_indexes.get(op.correlation, NONE)
        op.operator = event_indexes.get(parent, NONE)
    return events, [op for op, _ in work]
