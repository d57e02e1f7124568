"""Read an execution trace. The two layouts are told apart by their fields, never by the version."""

from __future__ import annotations

import re
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw, Struct

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.formats.byte_stream import ReadOptions
from chakra_tools.notes import Notes
from chakra_tools.records import EMPTY_LIST, Operator, Signature
from chakra_tools.traces.document import Document, file_name

_KNOWN_SCHEMA = re.compile(r"1\.0\.1|1\.(0\.[234]|1\.[01])-chakra\.0\.0\.4")
_NO_LIST = Raw(EMPTY_LIST)
_ABSENT = Raw(b"")
# The attributes of every node, in the order in which PyTorch writes them, with their defaults.
_USUAL_ATTRS = {"rf_id": 0, "fw_parent": 0, "seq_id": -1, "scope": 0, "tid": 0, "fw_tid": 0, "op_schema": ""}
_value_of = attrgetter("value")
_join = b"\0".join  # one copy for several pieces of JSON, which never holds this byte


class Attr(msgspec.Struct, gc=False):
    name: str
    type: str = ""
    value: Any = None


class Tensors(msgspec.Struct, gc=False, omit_defaults=True):
    values: Raw = _NO_LIST
    shapes: Raw = _NO_LIST
    types: Raw = _NO_LIST
    strides: Raw = _ABSENT


_NO_TENSORS = Tensors()


class NestedNode(msgspec.Struct, gc=False):
    """Schema 1.0.2 and later."""

    id: int
    name: str = ""
    ctrl_deps: int | list[int] | None = None
    inputs: Tensors | None = None
    outputs: Tensors | None = None
    attrs: list[Attr] | None = None


class FlatNode(msgspec.Struct, gc=False):
    """Schema 1.0.1."""

    name: str
    id: int
    rf_id: int | None = 0
    parent: int | None = 0
    fw_parent: int | None = 0
    seq_id: int | None = -1
    scope: int | None = 0
    tid: int | str | None = 0
    fw_tid: int | None = 0
    op_schema: str | None = ""
    inputs: Raw = _NO_LIST
    input_shapes: Raw = _NO_LIST
    input_types: Raw = _NO_LIST
    outputs: Raw = _NO_LIST
    output_shapes: Raw = _NO_LIST
    output_types: Raw = _NO_LIST


class HostTrace(Struct):
    path: PathLike
    header: dict[str, Any]
    operators: list[Operator]  # in order of entry


class OperatorReader(Struct):
    """Turns nodes into operators, and shares what repeats: a trace is mostly the same few calls.

    Its loops run for every node, so they build each Operator by position, which is twice as fast as by keyword.
    """

    signatures: dict[tuple[Any, ...], Signature] = {}
    texts: dict[str, str] = {}  # one copy of each name and schema

    def from_flat(self, nodes: Iterable[FlatNode]) -> list[Operator]:
        operators = []
        for node in nodes:
            lists = _join((node.input_shapes, node.input_types, node.output_shapes, node.output_types))
            key = (lists, node.op_schema, node.scope, node.tid, node.fw_tid)
            signature = self.signatures.get(key)
            if signature is None:
                signature = self._signature(*key)
                self.signatures[key] = signature
            name = self.texts.setdefault(node.name, node.name)
            parent = node.parent or 0
            rf_id = node.rf_id or 0
            fw_parent = node.fw_parent or 0
            seq_id = -1 if node.seq_id is None else node.seq_id
            inputs = b"" + node.inputs  # a copy, so that the batch's buffer can be freed
            outputs = b"" + node.outputs
            operators.append(Operator(node.id, name, parent, rf_id, fw_parent, seq_id, inputs, outputs, signature))
        return operators

    def from_nested(self, nodes: Iterable[NestedNode]) -> list[Operator]:
        operators = []
        for node in nodes:
            attrs = node.attrs or []
            if len(attrs) < 3 or attrs[0].name != "rf_id" or attrs[1].name != "fw_parent" or attrs[2].name != "seq_id":
                attrs = _in_usual_order(attrs)
            rf_id = attrs[0].value
            fw_parent = attrs[1].value
            seq_id = attrs[2].value
            if not (type(rf_id) is type(fw_parent) is type(seq_id) is int):
                rf_id = integer(rf_id)
                fw_parent = integer(fw_parent)
                seq_id = integer(seq_id, -1)

            read = node.inputs or _NO_TENSORS
            written = node.outputs or _NO_TENSORS
            lists = _join((read.shapes, read.types, written.shapes, written.types, read.strides, written.strides))
            key = (lists, *map(_value_of, attrs[3:]))
            try:
                signature = self.signatures.get(key)
            except TypeError:  # an attribute holds a list
                key = (lists, *map(str, key[1:]))
                signature = self.signatures.get(key)
            if signature is None:
                signature = self._nested_signature(lists, attrs)
                self.signatures[key] = signature

            name = self.texts.setdefault(node.name, node.name)
            parent = node.ctrl_deps or 0
            if isinstance(parent, list):
                parent = parent[0]
            inputs = b"" + read.values  # a copy, so that the batch's buffer can be freed
            outputs = b"" + written.values
            operators.append(Operator(node.id, name, parent, rf_id, fw_parent, seq_id, inputs, outputs, signature))
        return operators

    def _nested_signature(self, lists: bytes, attrs: list[Attr]) -> Signature:
        _, _, _, scope, tid, fw_tid, schema, *extra = _in_usual_order(attrs)
        signature = self._signature(lists, schema.value, scope.value, tid.value, fw_tid.value)
        signature.extra = tuple([(attr.name, attr.type, attr.value) for attr in extra])
        return signature

    def _signature(self, lists: bytes, schema: Any, scope: Any, tid: Any, fw_tid: Any) -> Signature:
        schema = self.texts.setdefault(schema, schema) if isinstance(schema, str) else ""
        shapes_and_types: list[Any] = lists.split(b"\0")
        return Signature(schema, integer(scope), integer(tid), integer(fw_tid), *shapes_and_types)


def _in_usual_order(attrs: list[Attr]) -> list[Attr]:
    """Return the usual attributes, with defaults for those that are missing, and then all others."""
    by_name = {name: Attr(name, value=default) for name, default in _USUAL_ATTRS.items()}
    by_name.update({attr.name: attr for attr in attrs})
    return list(by_name.values())


def integer(value: Any, default: int = 0) -> int:
    if isinstance(value, int):
        return value
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        return default


def host_header(document: Document) -> dict[str, Any]:
    """The keys that Chakra carries into a graph, where they are of the right kind."""
    texts = {key: document.header.get(key) for key in ("schema", "time")}
    numbers = {key: integer(document.header.get(key), -1) for key in ("pid", "start_ts", "finish_ts")}
    header = {key: text.encode(errors="replace").decode() for key, text in texts.items() if isinstance(text, str)}
    return header | {key: number for key, number in numbers.items() if 0 <= number < 1 << 63}


def is_flat(document: Document) -> bool:
    return re.search(rb'"ctrl_deps"\s*:', document.head) is None


def read_host_trace(path: PathLike, options: ReadOptions, notes: Notes) -> HostTrace:
    document = Document(path, options, notes)
    if document.key != "nodes":
        document.close()
        raise ChakraError(
            f'{path} is a Kineto trace (it has "traceEvents"), not an execution trace.',
            "Swap the two files if they are mixed up. Otherwise record one with "
            "torch.profiler.ExecutionTraceObserver, or leave the execution trace out.",
        )
    reader = OperatorReader()
    operators = []
    if is_flat(document):
        for flat in document.batches(FlatNode):
            operators += reader.from_flat(flat)
    else:
        for nested in document.batches(NestedNode):
            operators += reader.from_nested(nested)
    schema = document.header.get("schema")
    if not _KNOWN_SCHEMA.fullmatch(str(schema)):
        notes.say(
            "warning",
            "unknown_schema",
            f"{file_name(path)}: unknown schema version {schema!r}; read by the shape of its nodes",
        )
    operators.sort(key=lambda operator: operator.id)
    return HostTrace(path, host_header(document), operators)
