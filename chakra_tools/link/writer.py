"""Write a linked trace as JSON, one node a line."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw

from chakra_tools.files import PathLike, atomic_write
from chakra_tools.link.layout import FORMAT_VERSION, LAYOUT_SCHEMA, FileLink, LinkedNode, NodeLink
from chakra_tools.link.matching_records import BOOKKEEPING
from chakra_tools.link.model import LinkedTrace
from chakra_tools.link.nesting import thread_numbers
from chakra_tools.records import EMPTY_LIST, NO_OPERATOR, Operator, Signature
from chakra_tools.traces.events import CALL_KINDS, NONE, HostEvent
from chakra_tools.traces.host import Attr


class _Writer:
    def __init__(self, trace: LinkedTrace) -> None:
        self.trace = trace
        matched = [event.operator for event in trace.events if event.operator and event.operator.id]
        self.next_id = max((op.id for op in (*matched, *trace.untimed)), default=0) + 1
        self.untimed = list(trace.untimed)
        self.root = self.bookkeeping_node("process", 0, 0)
        self.tids = thread_numbers(trace.events)
        self.roots = {thread: self.bookkeeping_node("thread", tid, self.root) for thread, tid in self.tids.items()}
        self.ids = [(event.operator and event.operator.id) or self.new_id() for event in trace.events]

    def new_id(self) -> int:
        self.next_id += 1
        return self.next_id - 1

    def bookkeeping_node(self, what: str, tid: int, parent: int) -> int:
        for op in self.untimed:
            if op.name.startswith(BOOKKEEPING) and op.name.endswith(f"{what}]") and tid in (0, op.signature.tid):
                return op.id
        node_id = self.new_id()
        name = f"{BOOKKEEPING}execution_trace|{what}]"
        self.untimed.append(
            Operator(
                id=node_id,
                name=name,
                parent=parent or node_id,
                rf_id=0,
                fw_parent=0,
                seq_id=NONE,
                inputs=EMPTY_LIST,
                outputs=EMPTY_LIST,
                signature=Signature(tid=tid),
            )
        )
        return node_id

    def nodes(self) -> Iterator[LinkedNode]:
        trace = self.trace
        ids = self.ids
        present = {*ids, *(op.id for op in self.untimed)}
        for op in self.untimed:
            yield _node(op.id, op.name, op.parent if op.parent in present else self.root, op, op.signature.tid)
        for event, node_id in zip(trace.events, ids, strict=True):
            parent = self.roots[event.thread] if event.parent == NONE else ids[event.parent]
            node = self.copy_of(event, node_id, event.name, parent)
            self.set_times(node, event.start, event.end, event.exclusive)
            node.link = NodeLink(
                kind=event.kind,
                start_ns=event.start,
                end_ns=event.end,
                thread=event.thread,
                twin=bool(event.operator and event.operator.id),
                correlation=event.order if event.kind in CALL_KINDS else NONE,
                sequence=event.sequence,
                comm=event.comm,
                sync=event.sync,
            )
            yield node
        for work in trace.work:
            if work.operator == NONE:
                node = _node(self.new_id(), work.name, self.root, NO_OPERATOR, 0)
            else:
                node = self.copy_of(trace.events[work.operator], self.new_id(), work.name, ids[work.operator])
            self.set_times(node, work.start, work.end, work.end - work.start)
            node.cat = work.kind
            node.ph = "X"
            node.stream = work.stream
            node.link = NodeLink(
                kind=work.kind,
                start_ns=work.start,
                end_ns=work.end,
                correlation=work.correlation,
                device=work.device,
                launch=None if work.launch == NONE else ids[work.launch],
                inherited=work.inherited,
                bytes=work.bytes,
                comm=work.comm,
                grid=work.grid,
            )
            yield node

    def copy_of(self, event: HostEvent, node_id: int, name: str, parent: int) -> LinkedNode:
        op = event.operator or NO_OPERATOR
        if not op.id:
            op = msgspec.structs.replace(op, rf_id=event.rf_id, seq_id=event.sequence)
        return _node(node_id, name, parent, op, op.signature.tid if op.id else self.tids[event.thread])

    def set_times(self, node: LinkedNode, start: int, end: int, exclusive: int) -> None:
        node.ts = _microseconds(self.trace.origin + start)
        node.inclusive_dur = _microseconds(end - start)
        node.exclusive_dur = _microseconds(exclusive)


def _microseconds(nanoseconds: int) -> int | float:
    return nanoseconds / 1000 if nanoseconds % 1000 else nanoseconds // 1000


class _Tensors(msgspec.Struct, gc=False):
    values: Raw
    shapes: Raw
    types: Raw
    strides: Raw


@lru_cache(maxsize=4096)
def _shared_parts(signature: Signature, tid: int) -> tuple[list[Attr], tuple[Raw, ...], tuple[Raw, ...]]:
    """Return the attributes, and the lists of inputs and of outputs, that all calls with a signature have in common."""
    attrs = [
        Attr("scope", "uint64", signature.scope),
        Attr("tid", "uint64", tid),
        Attr("fw_tid", "uint64", signature.fw_tid),
        Attr("op_schema", "string", signature.schema),
        *(Attr(*attr) for attr in signature.extra),
    ]
    inputs = signature.input_shapes, signature.input_types, signature.input_strides or EMPTY_LIST
    outputs = signature.output_shapes, signature.output_types, signature.output_strides or EMPTY_LIST
    return attrs, tuple(map(Raw, inputs)), tuple(map(Raw, outputs))


def _node(node_id: int, name: str, parent: int, op: Operator, tid: int) -> LinkedNode:
    shared_attrs, input_lists, output_lists = _shared_parts(op.signature, tid)
    attrs = [
        Attr("rf_id", "uint64", op.rf_id),
        Attr("fw_parent", "uint64", op.fw_parent),
        Attr("seq_id", "int64", op.seq_id),
        *shared_attrs,
    ]
    inputs: Any = _Tensors(Raw(op.inputs), *input_lists)
    outputs: Any = _Tensors(Raw(op.outputs), *output_lists)
    return LinkedNode(node_id, name, parent, inputs, outputs, attrs)


def write_linked(trace: LinkedTrace, path: PathLike) -> None:
    writer = _Writer(trace)
    count = len(writer.untimed) + len(trace.events) + len(trace.work)
    link = FileLink(
        format_version=FORMAT_VERSION,
        origin_ns=trace.origin,
        window_ns=trace.window,
        placement=trace.placement,
        matching=trace.matching,
        host_header=trace.host_header,
        notes=list(trace.notes),
        node_count=count,
        profiling=trace.profiling,
        sites=trace.sites,
        memory=trace.memory,
    )
    header = {"pid": 0, "time": "", "start_ts": 0, "finish_ts": 0} | trace.host_header
    encoder = msgspec.json.Encoder()
    nodes = writer.nodes()
    with atomic_write(path) as stream:
        stream.write(encoder.encode({"link": link, **header, "schema": LAYOUT_SCHEMA})[:-1] + b',"nodes":[\n')
        separator = b""
        while batch := list(islice(nodes, 1024)):
            stream.write(separator + b",\n".join(map(encoder.encode, batch)))
            separator = b",\n"
        stream.write(b"\n]}\n")
