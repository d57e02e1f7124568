"""An operator's arguments, the same from either trace."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from chakra_tools.records import Operator, parse_list

_ITEM_SIZES = {
    1: "bool|byte|char|signed char|unsigned char|float8_.*|float4_.*|q?u?int8|"
    "quint[24]x[24]|bits(8|[124]x[248])|u?int[1-7]|dummy_u?int1_7_t<\\d>",
    2: "half|b?float16|short|short int|short unsigned int|unsigned short|u?int16|bits16",
    4: "float|float32|int|unsigned int|q?u?int32|complex<(half|bfloat16)>|complexhalf|b?complex32",
    8: "double|float64|long|long int|long long|long unsigned int|unsigned long( long)?|_*u?int64|"
    "complex<float>|complexfloat|complex64",
    16: "complex<double>|complexdouble|complex128",
}
_shared_list = lru_cache(maxsize=1024)(parse_list)  # for lists that nobody changes


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    elements: int
    item_size: int  # 0: unknown
    storage: int = 0  # 0: unknown
    offset: int = 0

    @property
    def bytes(self) -> int:
        return self.elements * self.item_size


class Argument(NamedTuple):
    value: Any
    type: str
    tensors: list[Tensor]  # one for a tensor, any number for a list of them


@lru_cache(maxsize=1024)
def item_size(dtype: str) -> int:
    """Bytes an element, for C++ and scalar-type spellings alike; 0 if unknown."""
    name = re.sub(r"c10::|at::|torch\.|struct |class ", "", dtype).lower()
    return next((size for size, names in _ITEM_SIZES.items() if re.fullmatch(names, name)), 0)


def inputs_of(operator: Operator | None) -> list[Argument]:
    if operator is None:
        return []
    signature = operator.signature
    shapes, types = _shared_list(signature.input_shapes), _shared_list(signature.input_types)
    return arguments(parse_list(operator.inputs) if operator.id else recorded_values(operator), shapes, types)


def outputs_of(operator: Operator) -> list[Argument]:
    signature = operator.signature
    return arguments(
        parse_list(operator.outputs), parse_list(signature.output_shapes), parse_list(signature.output_types)
    )


def arguments(values: list[Any], shapes: list[Any], types: list[Any]) -> list[Argument]:
    found = []
    for place, kind in enumerate(map(str, types)):
        value = values[place] if place < len(values) else None
        shape = shapes[place] if place < len(shapes) else None
        if "Tensor(" in kind:
            tensors = list(_host_tensors(value, shape, kind))
        elif not shape and value not in (None, ""):
            tensors = []
        elif kind == "TensorList":
            tensors = [_by_shape(item, 0) for item in shape or () if _is_shape(item)] if isinstance(shape, list) else []
        elif _is_shape(shape) and (shape or (value in (None, "") and item_size(kind))):
            tensors = [_by_shape(shape, item_size(kind))]  # type: ignore[arg-type]
        else:
            tensors = []
        found.append(Argument(value, kind, tensors))
    return found


def _host_tensors(value: Any, shape: Any, kind: str) -> Iterator[Tensor]:
    pending = [(value, shape)]
    while pending:
        value, shape = pending.pop()
        if not isinstance(value, list):
            continue
        if len(value) in (5, 6) and _is_shape(value[:5]):
            dims = tuple(shape) if _is_shape(shape) else (value[3],)
            if value[4]:
                yield Tensor(dims, value[3], value[4], value[1], value[2])
            elif dims and (named := re.search(r"Tensor\(([^()]*)\)", kind)):  # symbolic, or with no storage
                yield _by_shape(list(dims), item_size(named.group(1)))
        else:
            shapes = shape if isinstance(shape, list) and len(shape) == len(value) else [None] * len(value)
            pending += reversed(list(zip(value, shapes, strict=True)))


def _is_shape(value: Any) -> bool:
    return isinstance(value, list) and all(type(size) is int and size >= 0 for size in value)


def _by_shape(shape: list[int], size: int) -> Tensor:
    return Tensor(tuple(shape), math.prod(shape), size)


def recorded_values(operator: Operator) -> list[Any]:
    """Kineto's `Concrete Inputs` are strings; this gives them as a host trace would."""
    values = []
    for text in parse_list(operator.inputs):
        parsed = parse_list(f"[{text.lower()}]") if isinstance(text, str) else [text]
        values.append(parsed[0] if parsed else None)
    return values
