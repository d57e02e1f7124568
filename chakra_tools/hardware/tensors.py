"""Tensors, and the lists in which either kind of trace records an operator's arguments."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from chakra_tools.records import Operator, parse_list

# How an execution trace spells each dtype. The keys are PyTorch's names, and "float8" for its usual kind.
TRACED_TYPES = {
    "float64": "double",
    "float32": "float",
    "float16": "c10::Half",
    "bfloat16": "c10::BFloat16",
    "float8": "c10::Float8_e4m3fn",
    "float8_e4m3fn": "c10::Float8_e4m3fn",
    "float8_e5m2": "c10::Float8_e5m2",
    "float4_e2m1fn_x2": "c10::Float4_e2m1fn_x2",
    "int64": "long int",
    "int32": "int",
    "uint8": "unsigned char",
    "bool": "bool",
}
PACKED_FLOAT4 = "float4_e2m1fn_x2"
_ITEM_SIZES = {
    1: "bool|byte|char|signed char|unsigned char|float8(_.*)?|float4_.*|q?u?int8|"
    "quint[24]x[24]|bits[124]x[248]|u?int[1-7]|dummy_u?int1_7_t<\\d>",
    2: "half|b?float16|short|short int|short unsigned int|unsigned short|u?int16",
    4: "float|float32|int|unsigned int|q?u?int32|complex<(half|bfloat16)>|complexhalf|b?complex32",
    8: "double|float64|long|long int|long long|long unsigned int|unsigned long( long)?|_*u?int64|"
    "complex<float>|complexfloat|complex64",
    16: "complex<double>|complexdouble|complex128",
}
_TENSOR_TYPE = re.compile(r"Tensor\(((?:[^()]|\([^()]*\))*)\)")
_shared_list = lru_cache(maxsize=1024)(parse_list)  # for lists that nobody changes

Shape = tuple[int, ...]


class Tensor(NamedTuple):
    shape: Shape
    dtype: str = "bfloat16"  # as PyTorch names it; empty if unknown
    storage: int = 0  # 0: unknown
    offset: int = 0
    argument: int = 0  # its place among its operator's inputs, or among the outputs

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def item_size(self) -> int:
        """The bytes of an element, or 0 if unknown."""
        return item_size(self.dtype)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * item_size(self.dtype)

    def to(self, dtype: str) -> Tensor:
        return Tensor(self.shape, dtype, *self[2:])

    def reshaped(self, shape: Shape) -> Tensor:
        return Tensor(shape, *self[1:])

    def stored_in(self, storage: int) -> Tensor:
        return self if storage == self.storage else Tensor(self.shape, self.dtype, storage, 0, self.argument)

    def transposed(self) -> Tensor:
        return self.reshaped((*self.shape[:-2], self.shape[-1], self.shape[-2]))

    def shard(self, ranks: int) -> Tensor:
        return self.reshaped((-(-self.shape[0] // ranks), *self.shape[1:]))


class Argument(NamedTuple):
    value: Any
    type: str
    tensors: list[Tensor]  # one for a tensor, any number for a list of them


def _plain_name(dtype: str) -> str:
    return re.sub(r"c10::|at::|torch\.|struct |class ", "", dtype).lower()


@lru_cache(maxsize=1024)
def item_size(dtype: str) -> int:
    """Return the bytes of an element, for C++ and scalar-type spellings alike, or 0 if unknown."""
    name = _plain_name(dtype)
    if bits := re.fullmatch(r"bits(\d{1,30})", name):
        return int(bits[1]) // 8
    return next((size for size, names in _ITEM_SIZES.items() if re.fullmatch(names, name)), 0)


@lru_cache(maxsize=1024)
def _dtype_of(spelled: str, size: int = 0) -> str:
    """Return PyTorch's name for a trace's type. If that does not have the recorded `size`, only its bits are known."""
    name = _plain_name(spelled)
    if size and size != item_size(name):
        return f"bits{8 * size}"
    return {_plain_name(traced): dtype for dtype, traced in TRACED_TYPES.items()}.get(name, name)


def inputs_of(operator: Operator | None) -> list[Argument]:
    if operator is None:
        return []
    signature = operator.signature
    shapes = _shared_list(signature.input_shapes)
    types = _shared_list(signature.input_types)
    return arguments(parse_list(operator.inputs) if operator.id else recorded_values(operator), shapes, types)


def first_input_of(operator: Operator, values: list[Any]) -> Argument:
    """Return the first of `inputs_of`, given the operator's parsed values."""
    signature = operator.signature
    return arguments(values, _shared_list(signature.input_shapes), _shared_list(signature.input_types)[:1])[0]


def outputs_of(operator: Operator) -> list[Argument]:
    signature = operator.signature
    return arguments(
        parse_list(operator.outputs), parse_list(signature.output_shapes), parse_list(signature.output_types)
    )


def arguments(values: list[Any], shapes: list[Any], types: list[Any]) -> list[Argument]:
    """Join the three lists that a trace has for an operator's inputs or outputs."""
    joined = []
    for index, kind in enumerate(map(str, types)):
        value = values[index] if index < len(values) else None
        shape = shapes[index] if index < len(shapes) else None
        joined.append(Argument(value, kind, [slot[0] for slot in _slots(index, value, shape, kind)]))
    return joined


def tensors_in(values: bytes, shapes: bytes, types: bytes) -> tuple[Tensor, ...]:
    """Return the tensors of all arguments, from the three lists as JSON."""
    candidates = _tensor_arguments(shapes, types)
    listed = parse_list(values) if candidates else []
    count = len(listed)
    return tuple(
        [
            slot[0]
            for index, shape, kind in candidates
            for slot in _slots(index, listed[index] if index < count else None, shape, kind)
        ]
    )


@lru_cache(maxsize=4096)
def _tensor_arguments(shapes: bytes, types: bytes) -> list[tuple[int, Any, str]]:
    """Return the place, the shape and the type of each argument that may hold tensors."""
    kinds = map(str, parse_list(types))
    return [
        (index, shape, kind)
        for index, (shape, kind) in enumerate(zip(parse_list(shapes), kinds, strict=False))
        if "Tensor(" in kind or (shape and _kineto_slots(index, None, shape, kind))
    ]


def replace_tensors(values: list[Any], shapes: list[Any], types: list[Any], tensors: Sequence[Tensor]) -> None:
    """Write these tensors into the three lists, in place of those that `tensors_in` finds there."""
    remaining = iter(tensors)
    for index, (shapes_of_argument, kind) in enumerate(zip(shapes, map(str, types), strict=False)):
        if not (shapes_of_argument or "Tensor(" in kind):
            continue
        listed = values[index] if index < len(values) else None
        for old, value, shape, place in _slots(index, listed, shapes_of_argument, kind):
            new = next(remaining)
            if new.shape != old.shape and isinstance(shape, list):
                shape[:] = new.shape
            if new.dtype != old.dtype:
                types[index] = _retyped(str(types[index]), place, TRACED_TYPES[new.dtype])
            if value and new.storage != old.storage:
                value[:3] = new.storage, new.storage, 0
            if value and value[4]:
                elements = new.elements
                value[2:5] = value[2] * elements // max(1, value[3]), elements, new.item_size or value[4]


def _retyped(kind: str, place: int, spelled: str) -> str:
    """Return an argument's type, with another dtype for its tensor at that place."""
    parts = _TENSOR_TYPE.split(kind)
    if len(parts) == 1:
        return kind if kind == "TensorList" else spelled
    if 2 * place + 1 < len(parts):
        parts[2 * place + 1] = spelled
    return "".join(f"Tensor({part})" if number % 2 else part for number, part in enumerate(parts))


_Slot = tuple[Tensor, list[Any] | None, Any, int]  # a tensor, the lists of its value and its shape, and its place


def _slots(index: int, value: Any, shape: Any, kind: str) -> list[_Slot]:
    """Return the tensors of one argument.

    An execution trace writes a tensor as [id, storage, offset, elements, item size, device], perhaps in lists.
    """
    spellings = _spellings_in(kind)
    if not spellings:
        return _kineto_slots(index, value, shape, kind)
    slots: list[_Slot] = []
    place = 0
    pending = [(value, shape)]
    while pending:
        value, shape = pending.pop()
        if type(value) is not list:
            continue
        if len(value) not in (5, 6) or not _is_shape(value[:5]):
            shapes = shape if isinstance(shape, list) and len(shape) == len(value) else [None] * len(value)
            pending += reversed(list(zip(value, shapes, strict=True)))
            continue
        _, storage, offset, elements, size = value[:5]
        spelled = spellings[place] if place < len(spellings) else spellings[0]
        # A symbolic tensor, or one with no storage, has only its shape.
        dims = tuple(shape) if _is_shape(shape) and (not size or math.prod(shape) == elements) else (elements,)
        if size or (dims and "nullptr" not in spelled):
            slots.append((Tensor(dims, _dtype_of(spelled, size), storage, offset, index), value, shape, place))
        place += 1
    return slots


@lru_cache(maxsize=1024)
def _spellings_in(kind: str) -> list[str]:
    return _TENSOR_TYPE.findall(kind) or ([""] if "Tensor(" in kind else [])


def _kineto_slots(index: int, value: Any, shape: Any, kind: str) -> list[_Slot]:
    """Return the tensors of an argument from Kineto, which gives a tensor a shape and a dtype, and a scalar a value."""
    has_value = value not in (None, "")
    if has_value and not shape:
        return []
    if kind == "TensorList":
        items = filter(_is_shape, shape) if isinstance(shape, list) else ()
        return [(Tensor(tuple(item), "", argument=index), None, item, 0) for item in items]
    if _is_shape(shape) and (shape or item_size(kind)):
        return [(Tensor(tuple(shape), _dtype_of(kind), argument=index), None, shape, 0)]
    return []


def _is_shape(value: Any) -> bool:
    if type(value) is not list:
        return False
    for size in value:  # noqa: SIM110 (twice as fast as all() on lists this short)
        if type(size) is not int or size < 0:
            return False
    return True


def recorded_values(operator: Operator) -> list[Any]:
    """Return Kineto's `Concrete Inputs`, which are strings, as the values that a host trace would have."""
    values = []
    for text in parse_list(operator.inputs):
        parsed = parse_list(f"[{text.lower()}]") if isinstance(text, str) else [text]
        values.append(parsed[0] if parsed else None)
    return values
