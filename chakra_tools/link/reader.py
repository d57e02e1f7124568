"""Read linked JSON: ours, or Chakra's."""

from __future__ import annotations

import sys

import msgspec

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.formats.byte_stream import ReadOptions
from chakra_tools.link.layout import FORMAT_VERSION, FileLink, LinkedNode, NodeLink
from chakra_tools.link.model import LinkedTrace
from chakra_tools.notes import Notes
from chakra_tools.records import Operator
from chakra_tools.traces import events as ev
from chakra_tools.traces.document import Document
from chakra_tools.traces.events import NONE, DeviceOp, HostEvent
from chakra_tools.traces.host import OperatorReader

# These map a kind to the one string that the converter compares by identity.
_HOST_KINDS = {kind: kind for kind in (ev.OPERATOR, ev.ANNOTATION, ev.SPAN, *ev.CALL_KINDS)}
_DEVICE_KINDS = {kind: kind for kind in (ev.KERNEL, ev.COPY, ev.MEMSET)}
_LATEST = 1 << 61


def read_linked(path: PathLike, options: ReadOptions | None = None) -> LinkedTrace:
    notes = Notes()
    document = Document(path, options or ReadOptions(), notes)
    try:
        if document.key != "nodes":
            raise ChakraError(f"{path} is a Kineto trace, not a linked trace.", "Run trace_link on it first.")
        if "link" in document.header or b'"start_ns"' in document.head:
            return _read_ours(document, notes)
        from chakra_tools.link.chakra_reader import read_chakras

        return read_chakras(document, notes)
    finally:
        document.close()


def _damaged(document: Document, cause: str) -> ChakraError:
    return ChakraError(f"{document.path} is a damaged linked trace: {cause}.", "Run trace_link again.")


def _file_link(document: Document) -> FileLink:
    link = document.header.get("link")
    version = link.get("format_version") if isinstance(link, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ChakraError(
            f"{document.path} has format version {version}; this release reads up to {FORMAT_VERSION}.",
            "Upgrade chakra-tools.",
        )
    try:
        header = msgspec.convert(link, FileLink)
        msgspec.msgpack.encode(header)  # fails on what no graph could hold: huge numbers and broken text
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise _damaged(document, f'in its "link" key, {error}') from error
    window = header.window_ns
    if not (-_LATEST < window.start <= window.host_end <= window.end < _LATEST and abs(header.origin_ns) < 1 << 62):
        raise _damaged(document, "its window is no span of time")
    return header


def _read_ours(document: Document, mended: Notes) -> LinkedTrace:
    if "link" in document.header:
        _file_link(document)  # so that a newer version is refused before its nodes are misread
    reader = OperatorReader()
    node_count = 0
    events: list[HostEvent] = []
    work: list[DeviceOp] = []
    untimed: list[Operator] = []
    event_index: dict[int | None, int] = {}  # by node id
    for batch in document.batches(LinkedNode):
        node_count += len(batch)
        for node, operator in zip(batch, reader.from_nested(batch), strict=True):
            link = node.link
            if link is None:
                untimed.append(operator)
                continue
            if not -_LATEST < link.start_ns <= link.end_ns < _LATEST:
                raise _damaged(document, f"node {node.id} ends before it starts")
            parent = event_index.get(operator.parent, NONE)
            if link.kind in _HOST_KINDS and (not events or events[-1].start <= link.start_ns):
                event_index[node.id] = len(events)
                events.append(_host_event(node, link, operator, parent))
            elif link.kind in _DEVICE_KINDS:
                work.append(_device_op(node, link, parent, launch=event_index.get(link.launch, NONE)))
            else:
                raise _damaged(document, f"node {node.id} is of an unknown kind or out of order")

    header = _file_link(document)
    if node_count != header.node_count:
        raise _damaged(document, f"it has {node_count:,} of its {header.node_count:,} nodes")
    work.sort(key=lambda op: op.start)
    return LinkedTrace(
        origin=header.origin_ns,
        window=header.window_ns,
        placement=header.placement,
        matching=header.matching,
        events=events,
        work=work,
        host_header=header.host_header,
        untimed=untimed,
        notes=Notes([*header.notes, *mended]),
        profiling=header.profiling,
        sites=header.sites,
        memory=header.memory,
    )


def _host_event(node: LinkedNode, link: NodeLink, operator: Operator, parent: int) -> HostEvent:
    kind = _HOST_KINDS[link.kind]
    event = HostEvent(operator.name, kind, link.thread, link.start_ns, link.end_ns)
    event.order = link.correlation
    event.rf_id = operator.rf_id
    event.sequence = link.sequence
    event.comm = link.comm
    event.sync = link.sync
    event.parent = parent
    if kind not in ev.CALL_KINDS:
        event.operator = operator
    if not link.twin:
        operator.id = 0
    exclusive = (node.exclusive_dur or 0) * 1000
    length = link.end_ns - link.start_ns
    if exclusive > 0:
        event.exclusive = round(exclusive) if exclusive < length else length
    return event


def _device_op(node: LinkedNode, link: NodeLink, operator: int, launch: int) -> DeviceOp:
    return DeviceOp(
        name=sys.intern(node.name),
        kind=_DEVICE_KINDS[link.kind],
        device=link.device,
        stream=node.stream or 0,
        start=link.start_ns,
        end=link.end_ns,
        correlation=link.correlation,
        bytes=link.bytes,
        comm=link.comm,
        launch=launch,
        operator=operator,
        inherited=link.inherited,
        grid=link.grid,
    )
