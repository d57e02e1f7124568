"""Describe an operator's arguments as an execution trace does, and count the bytes that it moves."""

from __future__ import annotations

import math
import re
from typing import Any

import msgspec
import torch

from chakra_tools.dryrun.recorded import OperatorInfo, Place
from chakra_tools.dryrun.worker.calls import Dispatch, tensors_in
from chakra_tools.dryrun.worker.storages import Storages
from chakra_tools.hardware.operator_cost import operands_start
from chakra_tools.hardware.tensors import TRACED_TYPES
from chakra_tools.records import Signature

_SCALARS = {bool: "Bool", int: "Int", float: "Double", str: "String"}
_NEVER_READ = {
    "self": re.compile(r"::(_foreach_)?(copy_|fill_|zero_|\w+_like|new_\w+|uniform_|normal_|bernoulli_?|nll_loss\w+)$"),
    "all_gather_output": re.compile("::all_gather_copy_in$"),
}
_COPIES = "aten::copy_", "aten::_to_copy", "aten::clone"
_encode = msgspec.json.Encoder().encode


def _shape(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return list(value.shape)
    return [_shape(item) for item in value] if _is_list(value) else []


def _type(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        return f"Tensor({TRACED_TYPES.get(dtype, dtype)})"
    return f"GenericList[{','.join(map(_type, value))}]" if _is_list(value) else _SCALARS.get(type(value), "None")


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def footprint(tensor: torch.Tensor) -> int:
    """Return the bytes behind a tensor. An expanded dimension has stride 0, and is read once."""
    sides = (side for side, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return int(math.prod(sides) * tensor.element_size())


def most_flops(values: list[Any]) -> int:
    """Return the FLOPs of two matmuls on the three largest matrices among the values, or 0 if there are fewer."""
    sizes = sorted(value.numel() for value in values if isinstance(value, torch.Tensor) and value.dim() > 1)[-3:]
    return 2 * 2 * math.isqrt(math.prod(sizes)) if len(sizes) == 3 else 0


def _bytes_moved(call: Dispatch, outputs: list[Any]) -> int:
    name = call.traits.name
    unread = {"out", *(argument for argument, pattern in _NEVER_READ.items() if pattern.search(name))}
    read = tensors_in([value for argument, value in call.named().items() if argument not in unread])
    if name.endswith("all_gather_copy_in"):  # it fills only its own part of the output
        return 2 * sum(map(footprint, read))
    return _distinct_bytes(read) + _distinct_bytes([*call.written(), *tensors_in(outputs)])


def _distinct_bytes(tensors: list[torch.Tensor]) -> int:
    distinct = {id(tensor): tensor for tensor in tensors}
    return sum(map(footprint, distinct.values()))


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
        self.all: list[OperatorInfo] = []
        self._indexes: dict[object, int] = {}

    def index_of(self, call: Dispatch, outputs: list[Any]) -> int:
        if call.shared.info_index is None:
            call.shared.info_index = self.add(self._describe(call, outputs))
        return call.shared.info_index

    def add(self, info: OperatorInfo) -> int:
        index = self._indexes.setdefault(msgspec.msgpack.encode(info), len(self.all))
        if index == len(self.all):
            self.all.append(info)
        return index

    def _describe(self, call: Dispatch, outputs: list[Any]) -> OperatorInfo:
        inputs = list(call.named().values())
        name = call.traits.name
        tensors = tensors_in([inputs, outputs])
        shapes = [_encode(list(map(_shape, side))) for side in (inputs, outputs)]
        types = [_encode(list(map(_type, side))) for side in (inputs, outputs)]
        operands = tensors[operands_start(name) :]
        dtype = next(
            (tensor.dtype for tensor in operands if tensor.is_floating_point()), tensors[0].dtype if tensors else ""
        )
        backend = torch.backends.cudnn.conv if "convolution" in name else torch.backends.cuda.matmul
        place = self.place_of(call, tensors_in(outputs))
        is_between_devices = place in ("HtoD", "DtoH")
        return OperatorInfo(
            name=name.replace("_for_cpu", ""),
            signature=Signature(
                schema=str(call.operator._schema),
                scope=0,
                tid=1,
                fw_tid=0,
                input_shapes=shapes[0],
                input_types=types[0],
                output_shapes=shapes[1],
                output_types=types[1],
            ),
            bytes=min(map(footprint, tensors)) if is_between_devices else _bytes_moved(call, outputs),
            dtype=str(dtype).removeprefix("torch."),
            uses_tf32=dtype == torch.float32 and backend.fp32_precision == "tf32",
            tensors=len(tensors),
            elements=max((tensor.numel() for tensor in tensors), default=0),
            is_strided=_is_strided(call.operator, tensors),
            place=place,
            # Calls that differ only in these, as in whether attention is causal, cost differently.
            settings=_encode([value for value in inputs if _is_setting(call, value)]),
            is_deterministic=torch.are_deterministic_algorithms_enabled()
            or ("convolution" in name and torch.backends.cudnn.deterministic),
            most_flops=most_flops([*inputs, *outputs]),
        )

    def place_of(self, call: Dispatch, outputs: list[torch.Tensor]) -> Place:
        if self.storages.cpu_is_gpu:
            return "gpu"
        if call.traits.is_copy and outputs[0].is_cuda != call.inputs[-1].is_cuda:
            return "HtoD" if outputs[0].is_cuda else "DtoH"
        return "gpu" if any(tensor.is_cuda for tensor in (*call.inputs, *outputs)) else "host"

    def values(self, side: Any) -> bytes:
        return _encode(self._value(side))

    def _value(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            life = self.storages.life_of(value)
            device = "cuda:0" if life.is_on_gpu else "cpu"
            return life.number, life.number, value.storage_offset(), value.numel(), value.element_size(), device
        if type(value) in _SCALARS:
            return value
        return [self._value(item) for item in value] if _is_list(value) else "<None>"


def _is_setting(call: Dispatch, value: Any) -> bool:
    if not call.traits.is_arithmetic:
        return False

    return type(value) in _SCALARS or (_is_list(value) and not tensors_in(value))
