"""Read an execution trace. The two layouts are told apart by their fields, never by the version."""

from __future__ import annotations

import re
from collections.abc import Iterable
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
    """Turns nodes into operators, sharing what repeats: a trace is mostly the same few calls."""

    signatures: dict[tuple[Any, ...], Signature] = {}
    names: dict[str, str] = {}

    def from_flat(self, nodes: Iterable[FlatNode]) -> list[Operator]:
        signatures, share, operators = self.signatures, self.names.setdefault, []
        for n in nodes:
            lists = _join((n.input_shapes, n.input_types, n.output_shapes, n.output_types))
            key = lists, n.op_schema, n.scope, n.tid, n.fw_tid
            operators.append(
                Operator(
                    n.id, share(n.name, n.name), n.parent or 0, n.rf_id or 0, n.fw_parent or 0,
                    -1 if n.seq_id is None else n.seq_id, b"" + n.inputs, b"" + n.outputs,
                    signatures.get(key) or self._add(key, ()),
                )
            )  # fmt: skip
        return operators

    def from_nested(self, nodes: Iterable[NestedNode]) -> list[Operator]:
        signatures, share, operators, nothing = self.signatures, self.names.setdefault, [], Tensors()
        for n in nodes:
            attrs = {a.name: a.value for a in n.attrs or ()}
            take, inputs, outputs = attrs.pop, n.inputs or nothing, n.outputs or nothing
            rf_id, fw_parent, seq_id = take("rf_id", 0), take("fw_parent", 0), take("seq_id", -1)
            if not (type(rf_id) is type(fw_parent) is type(seq_id) is int):
                rf_id, fw_parent, seq_id = integer(rf_id), integer(fw_parent), integer(seq_id, -1)
            key = (
                _join((inputs.shapes, inputs.types, outputs.shapes, outputs.types, inputs.strides, outputs.strides)),
                take("op_schema", ""), take("scope", 0), take("tid", 0), take("fw_tid", 0), *attrs.values(),
            )  # fmt: skip
            try:
                signature = signatures.get(key)
            except TypeError:  # an attribute that holds a list
                key = (key[0], *map(str, key[1:]))
                signature = signatures.get(key)
            if signature is None:
                signature = self._add(key, tuple((a.name, a.type, a.value) for a in n.attrs or () if a.name in attrs))
            parent = n.ctrl_deps
            if isinstance(parent, list):
                parent = parent[0] if parent else 0
            operators.append(
                Operator(
                    n.id, share(n.name, n.name), parent or 0, rf_id, fw_parent, seq_id, b"" + inputs.values,
                    b"" + outputs.values, signature,
                )
            )  # fmt: skip
        return operators

    def _add(self, key: tuple[Any, ...], extra: tuple[tuple[str, str, Any], ...]) -> Signature:
        lists, schema, scope, tid, fw_tid = key[:5]
        schema = self.names.setdefault(schema, schema) if isinstance(schema, str) else ""
        signature = Signature(schema, integer(scope), integer(tid), integer(fw_tid), *lists.split(b"\0"))
        signature.extra = extra
        self.signatures[key] = signature
        return signature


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
    reader, operators = OperatorReader(), []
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
