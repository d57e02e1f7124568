"""Read linked JSON: ours, or Chakra's."""

from __future__ import annotations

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
        _file_link(document)  # a newer version is refused before its nodes are misread
    reader, count = OperatorReader(), 0
    events: list[HostEvent] = []
    work: list[DeviceOp] = []
    untimed: list[Operator] = []
    places: dict[int | None, int] = {}
    for batch in document.batches(LinkedNode):
        count += len(batch)
        for node, op in zip(batch, reader.from_nested(batch), strict=True):
            link = node.link
            if link is None:
                untimed.append(op)
            elif not -_LATEST < link.start_ns <= link.end_ns < _LATEST:
                raise _damaged(document, f"node {node.id} ends before it starts")
            elif link.kind in _DEVICE_KINDS:
                work.append(
                    DeviceOp(
                        op.name, _DEVICE_KINDS[link.kind], link.device, node.stream or 0, link.start_ns, link.end_ns,
                        link.correlation, 0, link.bytes, link.comm, places.get(link.launch, NONE),
                        places.get(op.parent, NONE), link.inherited, link.grid,
                    )
                )  # fmt: skip
            elif link.kind in _HOST_KINDS and (not events or events[-1].start <= link.start_ns):
                events.append(_event(node, link, op, places.get(op.parent, NONE)))
                places[node.id] = len(events) - 1
            else:
                raise _damaged(document, f"node {node.id} is of an unknown kind or out of order")
    header = _file_link(document)
    if count != header.node_count:
        raise _damaged(document, f"it has {count:,} of its {header.node_count:,} nodes")
    work.sort(key=lambda op: op.start)
    notes = Notes([*header.notes, *mended])
    return LinkedTrace(
        header.origin_ns, header.window_ns, header.placement, header.matching, events, work, header.host_header,
        untimed, notes, header.profiling, header.sites, header.memory,
    )  # fmt: skip


def _event(node: LinkedNode, link: NodeLink, op: Operator, parent: int) -> HostEvent:
    if not link.twin:
        op.id = 0
    kind = _HOST_KINDS[link.kind]
    exclusive = round(min(max(0, node.exclusive_dur or 0) * 1000, link.end_ns - link.start_ns))
    return HostEvent(
        op.name, kind, link.thread, link.start_ns, link.end_ns, link.correlation, 0, op.rf_id, link.sequence,
        None if kind in ev.CALL_KINDS else op, link.comm, link.sync, parent, exclusive,
    )  # fmt: skip
