"""Encode the part of each node that the job's tables leave out: inputs, outputs and the operator's attributes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from msgspec.structs import replace

from chakra_tools.formats import wire
from chakra_tools.formats.schema import message
from chakra_tools.model.node import Stored
from chakra_tools.python_lists import cached_python_list, python_lists
from chakra_tools.records import Operator, Signature

Payload = Operator | Stored | None

_INPUTS_KEY = b"\x42"  # of Node.inputs
_OUTPUTS_KEY = b"\x4a"
_VALUES_KEY = b"\x0a"  # of IOInfo.values
_CHUNK = 512  # payloads at a time


def encode_payloads(payloads: Iterable[Payload]) -> Iterator[bytes]:
    return chain.from_iterable(encode_in_chunks(payloads))


def encode_in_chunks(payloads: Iterable[Payload]) -> Iterator[list[bytes]]:
    remaining = iter(payloads)
    while chunk := list(islice(remaining, _CHUNK)):
        operators = _encode_operators([payload for payload in chunk if type(payload) is Operator])
        yield [next(operators) if type(payload) is Operator else _encode_stored(payload) for payload in chunk]


def stored_with_operands(stored: Stored, operator: Operator) -> Stored:
    """Return the payload with this operator's arguments and results in place of its own."""
    signature = operator.signature
    values, shapes, types = map(cached_python_list, (operator.inputs, signature.input_shapes, signature.input_types))
    inputs = message("IOInfo")(values=values, shapes=shapes, types=types)
    outputs = message("IOInfo")(
        values=cached_python_list(operator.outputs),
        shapes=cached_python_list(signature.output_shapes),
        types=cached_python_list(signature.output_types),
    )
    return replace(
        stored,
        inputs=inputs.SerializeToString(),
        outputs=outputs.SerializeToString(),
        input_shapes=shapes.decode(),
        input_types=types.decode(),
    )


def _encode_stored(payload: Payload) -> bytes:
    if not isinstance(payload, Stored):
        return b""
    fields = []
    if payload.inputs:
        fields.append(wire.field(_INPUTS_KEY, payload.inputs))
    if payload.outputs:
        fields.append(wire.field(_OUTPUTS_KEY, payload.outputs))
    fields += [wire.field(wire.ATTR_KEY, attribute) for attribute in payload.attrs]
    return b"".join(fields) + payload.other_fields


def _encode_operators(operators: list[Operator]) -> Iterator[bytes]:
    """Only an operator's values and its three ids are its own. The rest is encoded once for its signature."""
    if not operators:
        return iter(())
    input_values = python_lists([operator.inputs for operator in operators])
    output_values = python_lists([operator.outputs for operator in operators])
    signatures = [_encode_signature(operator.signature) for operator in operators]
    input_rests, output_rests, signature_attrs = zip(*signatures, strict=True)
    pieces = (
        map(_inputs_head, map(len, input_values), map(len, input_rests)),
        input_values,
        input_rests,
        map(_outputs_head, map(len, output_values), map(len, output_rests)),
        output_values,
        output_rests,
        _rf_id_attrs([operator.rf_id for operator in operators]),
        [_autograd_attrs(operator.fw_parent, operator.seq_id) for operator in operators],
        signature_attrs,
    )
    return map(b"".join, zip(*pieces, strict=True))


@wire.cached
def _encode_signature(signature: Signature) -> tuple[bytes, bytes, bytes]:
    """Return the shapes and types of the inputs, those of the outputs, and the attributes."""
    attrs = wire.attr("scope", "int64", signature.scope)
    attrs += wire.attr("fw_tid", "int64", signature.fw_tid)
    attrs += wire.attr("op_schema", "string", signature.schema)
    for name, _, value in signature.extra:
        if name.startswith("kernel_") and isinstance(value, str) and value:
            attrs += wire.attr(name, "string", value)
    inputs = _shapes_and_types(signature.input_shapes, signature.input_types)
    outputs = _shapes_and_types(signature.output_shapes, signature.output_types)
    return inputs, outputs, attrs


@wire.cached
def _shapes_and_types(shapes: bytes, types: bytes) -> bytes:
    io_info = message("IOInfo")(shapes=cached_python_list(shapes), types=cached_python_list(types))
    return bytes(io_info.SerializeToString())


def _io_head(key: bytes, values_length: int, rest_length: int) -> bytes:
    """Return an IOInfo field up to the text of its values."""
    values_head = _VALUES_KEY + wire.varint(values_length)
    return key + wire.varint(len(values_head) + values_length + rest_length) + values_head


@wire.cached
def _inputs_head(values_length: int, rest_length: int) -> bytes:
    return _io_head(_INPUTS_KEY, values_length, rest_length)


@wire.cached
def _outputs_head(values_length: int, rest_length: int) -> bytes:
    return _io_head(_OUTPUTS_KEY, values_length, rest_length)


def _rf_id_attrs(rf_ids: list[int]) -> list[bytes]:
    if min(rf_ids) < 0 or max(rf_ids) >= 1 << 63:
        return [wire.attr("rf_id", "int64", rf_id) for rf_id in rf_ids]
    return wire.number_fields(wire.attr_prefixes("rf_id", "int64"), rf_ids)


@wire.cached
def _autograd_attrs(fw_parent: int, seq_id: int) -> bytes:
    return wire.count_attr("fw_parent", "int64", fw_parent) + wire.count_attr("seq_id", "int64", seq_id)
