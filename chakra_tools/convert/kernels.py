"""Give each piece of device compute its family, data type and grid."""

from __future__ import annotations

from functools import lru_cache

from chakra_tools.kernels.families import dtype_named, dtype_of_tensors, family_named
from chakra_tools.model.info import Kernel
from chakra_tools.model.node import Node
from chakra_tools.records import Operator, parse_list
from chakra_tools.traces.events import KERNEL, OPERATOR, DeviceOp

_COPY = Kernel("copy")


def describe_kernel(op: DeviceOp, operator: Node | None) -> Kernel:
    if op.kind is not KERNEL:
        return _COPY
    if operator is None or operator.role is not OPERATOR or not isinstance(operator.payload, Operator):
        return _described(op.name, op.grid, "", b"[]")
    return _described(op.name, op.grid, operator.name, operator.payload.signature.input_types)


@lru_cache(maxsize=4096)
def _described(name: str, grid: tuple[int, ...], operator: str, types: bytes) -> Kernel:
    """The operator knows the type best, and the kernel the family: a convolution also launches plain additions."""
    dtype = dtype_of_tensors(tuple(map(str, parse_list(types)))) or dtype_named(name)
    family = family_named(name)
    if not family or (family == "matmul" and family_named(operator) == "convolution"):
        family = family_named(operator)
    return Kernel(family, dtype, grid)
