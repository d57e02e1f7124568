"""Describe an operator's arguments as an execution trace does, and count the bytes that it moves."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import msgspec
import torch

from chakra_tools.dryrun.program import OperatorInfo
from chakra_tools.dryrun.worker.storages import Storages
from chakra_tools.records import Signature

_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "c10::Half",
    torch.bfloat16: "c10::BFloat16",
    torch.int64: "long int",
    torch.int32: "int",
    torch.uint8: "unsigned char",
}
_SCALARS = {bool: "Bool", int: "Int", float: "Double", str: "String"}
_NEVER_READ = {
    "self": re.compile(r"::(_foreach_)?(copy_|fill_|zero_|\w+_like|new_\w+|uniform_|normal_|bernoulli_?|nll_loss\w+)$"),
    "all_gather_output": re.compile("::all_gather_copy_in$"),
}
_COPIES = "aten::copy_", "aten::_to_copy", "aten::clone"
_encode = msgspec.json.Encoder().encode


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


@cache
def parameters_of(operator: Any) -> list[tuple[str, Any, bool]]:
    """The name and the default of each, and whether it is written to."""
    return [
        (one.name, one.default_value, bool(one.alias_info and one.alias_info.is_write))
        for one in operator._schema.arguments
    ]


def arguments_by_name(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: args[place] if place < len(args) else kwargs.get(name, default)
        for place, (name, default, _) in enumerate(parameters_of(operator))
    }


def written_by(operator: Any, named: dict[str, Any]) -> list[torch.Tensor]:
    return [one for name, _, is_written in parameters_of(operator) if is_written for one in tensors_in(named[name])]


def _likeness(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_likeness, value))
    return value if isinstance(value, int) else type(value)


def _shape(value: Any) -> list[Any]:
    return list(value.shape) if isinstance(value, torch.Tensor) else [*map(_shape, value)] if _is_list(value) else []


def _type(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"Tensor({_TYPES.get(value.dtype) or str(value.dtype).removeprefix('torch.')})"
    return f"GenericList[{','.join(map(_type, value))}]" if _is_list(value) else _SCALARS.get(type(value), "None")


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _footprint(tensor: torch.Tensor) -> int:
    """An expanded side is read once."""
    sides = (side for side, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return int(math.prod(sides) * tensor.element_size())


def _bytes_moved(operator: Any, named: dict[str, Any], outputs: list[Any]) -> int:
    name = operator._schema.name
    unread = {"out", *(argument for argument, pattern in _NEVER_READ.items() if pattern.search(name))}
    read = [tensor for argument, value in named.items() if argument not in unread for tensor in tensors_in(value)]
    if name.endswith("all_gather_copy_in"):  # it fills only its own part of the output
        return 2 * sum(map(_footprint, read))
    written = [*written_by(operator, named), *tensors_in(outputs)]
    return sum(_footprint(one) for side in (read, written) for one in {id(one): one for one in side}.values())


def _is_strided(operator: Any, tensors: list[torch.Tensor]) -> bool:
    layouts = {
        tuple((side, stride) for side, stride in zip(one.shape, one.stride(), strict=True) if side > 1)
        for one in tensors
        if one.dim()
    }
    return len(layouts) > 1 and (torch.Tag.pointwise in operator.tags or operator._schema.name in _COPIES)


class OperatorTable:
    def __init__(self, storages: Storages) -> None:
        self.storages = storages
        self.places = dict[object, int]()
        self.all: list[OperatorInfo] = []

    def place_of(self, operator: Any, named: dict[str, Any], outputs: list[Any]) -> int:
        inputs = list(named.values())
        place = self.places.setdefault((operator, _likeness(inputs)), len(self.places))
        if place == len(self.all):
            self.all.append(self._form(operator, named, outputs))
        return place

    def _form(self, operator: Any, named: dict[str, Any], outputs: list[Any]) -> OperatorInfo:
        inputs = list(named.values())
        name = operator._schema.name
        tensors = list(tensors_in([inputs, outputs]))
        shapes = [_encode(list(map(_shape, side))) for side in (inputs, outputs)]
        types = [_encode(list(map(_type, side))) for side in (inputs, outputs)]
        dtype = next((one.dtype for one in tensors if one.is_floating_point()), tensors[0].dtype if tensors else "")
        backend = torch.backends.cudnn.conv if "convolution" in name else torch.backends.cuda.matmul
        return OperatorInfo(
            name=name.replace("_for_cpu", ""),
            signature=Signature(str(operator._schema), 0, 1, 0, shapes[0], types[0], shapes[1], types[1]),
            bytes=_bytes_moved(operator, named, outputs),
            dtype=str(dtype).removeprefix("torch."),
            uses_tf32=dtype == torch.float32 and backend.fp32_precision == "tf32",
            is_causal=bool(named.get("is_causal")),
            tensors=len(tensors),
            elements=max((one.numel() for one in tensors), default=0),
            is_strided=_is_strided(operator, tensors),
        )

    def values(self, side: Any) -> bytes:
        return _encode(self._value(side))

    def _value(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            storage = self.storages.life_of(value).number
            return storage, storage, value.storage_offset(), value.numel(), value.element_size(), "cuda:0"
        if _is_list(value):
            return list(map(self._value, value))
        return value if type(value) in _SCALARS else "<None>"
