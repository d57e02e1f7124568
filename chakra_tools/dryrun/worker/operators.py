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
    """Return each parameter's name, its default, and whether it is written to."""
    return [
        (argument.name, argument.default_value, bool(argument.alias_info and argument.alias_info.is_write))
        for argument in operator._schema.arguments
    ]


def arguments_by_name(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        name: args[position] if position < len(args) else kwargs.get(name, default)
        for position, (name, default, _) in enumerate(parameters_of(operator))
    }


def written_by(operator: Any, named: dict[str, Any]) -> list[torch.Tensor]:
    return [
        tensor for name, _, is_written in parameters_of(operator) if is_written for tensor in tensors_in(named[name])
    ]


def _signature_key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature_key, value))
    return value if isinstance(value, int) else type(value)


def _shape(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return list(value.shape)
    return [_shape(item) for item in value] if _is_list(value) else []


def _type(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"Tensor({_TYPES.get(value.dtype) or str(value.dtype).removeprefix('torch.')})"
    return f"GenericList[{','.join(map(_type, value))}]" if _is_list(value) else _SCALARS.get(type(value), "None")


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _footprint(tensor: torch.Tensor) -> int:
    """Return the bytes behind a tensor. An expanded dimension has stride 0, and is read once."""
    sides = (side for side, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return int(math.prod(sides) * tensor.element_size())


def _bytes_moved(operator: Any, named: dict[str, Any], outputs: list[Any]) -> int:
    name = operator._schema.name
    unread = {"out", *(argument for argument, pattern in _NEVER_READ.items() if pattern.search(name))}
    read = [tensor for argument, value in named.items() if argument not in unread for tensor in tensors_in(value)]
    if name.endswith("all_gather_copy_in"):  # it fills only its own part of the output
        return 2 * sum(map(_footprint, read))
    written = [*written_by(operator, named), *tensors_in(outputs)]
    return _distinct_bytes(read) + _distinct_bytes(written)


def _distinct_bytes(tensors: list[torch.Tensor]) -> int:
    distinct = {id(tensor): tensor for tensor in tensors}
    return sum(map(_footprint, distinct.values()))


def _is_strided(operator: Any, tensors: list[torch.Tensor]) -> bool:
    layouts = {
        tuple((side, stride) for side, stride in zip(tensor.shape, tensor.stride(), strict=True) if side > 1)
        for tensor in tensors
        if tensor.dim()
    }
    return len(layouts) > 1 and (torch.Tag.pointwise in operator.tags or operator._schema.name in _COPIES)


class OperatorTable:
    def __init__(self, storages: Storages) -> None:
        self.storages = storages
        self.indexes = dict[object, int]()
        self.all: list[OperatorInfo] = []

    def index_of(self, operator: Any, named: dict[str, Any], outputs: list[Any]) -> int:
        inputs = list(named.values())
        index = self.indexes.setdefault((operator, _signature_key(inputs)), len(self.indexes))
        if index == len(self.all):
            self.all.append(self._describe(operator, named, outputs))
        return index

    def _describe(self, operator: Any, named: dict[str, Any], outputs: list[Any]) -> OperatorInfo:
        inputs = list(named.values())
        name = operator._schema.name
        tensors = list(tensors_in([inputs, outputs]))
        shapes = [_encode(list(map(_shape, side))) for side in (inputs, outputs)]
        types = [_encode(list(map(_type, side))) for side in (inputs, outputs)]
        dtype = next(
            (tensor.dtype for tensor in tensors if tensor.is_floating_point()), tensors[0].dtype if tensors else ""
        )
        backend = torch.backends.cudnn.conv if "convolution" in name else torch.backends.cuda.matmul
        return OperatorInfo(
            name=name.replace("_for_cpu", ""),
            signature=Signature(
                schema=str(operator._schema),
                scope=0,
                tid=1,
                fw_tid=0,
                input_shapes=shapes[0],
                input_types=types[0],
                output_shapes=shapes[1],
                output_types=types[1],
            ),
            bytes=_bytes_moved(operator, named, outputs),
            dtype=str(dtype).removeprefix("torch."),
            uses_tf32=dtype == torch.float32 and backend.fp32_precision == "tf32",
            tensors=len(tensors),
            elements=max((tensor.numel() for tensor in tensors), default=0),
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
