"""The operators and collectives that a plan's blocks are made of."""

from __future__ import annotations

from typing import NamedTuple

from chakra_tools.hardware.attention import SCHEMAS
from chakra_tools.hardware.op_spec import OpSpec, op_spec
from chakra_tools.hardware.tensors import PACKED_FLOAT4, Tensor

_SCALED = "float8", "float4"


class Collective(NamedTuple):
    """A collective. `tensor` is one rank's input."""

    kind: str
    tensor: Tensor
    purpose: str  # of its group
    overlaps: bool = False  # it runs beside the next kernel; otherwise the stream waits for it
    span: int = 1  # or beside so many kernels, which it shares with the collectives that follow it at once


Operation = OpSpec | Collective

# It stands for the router's many small kernels, and for the GPU's wait while the host reads each expert's tokens.
EXPERT_OVERHEAD = op_spec("expert_overhead", [Tensor((1,))], [])


def stored_bytes(tensor: Tensor) -> int:
    return tensor.elements // 2 if tensor.dtype == "float4" else tensor.bytes


def _packed(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Return the operands as PyTorch holds them. An element of float4 has two values of the inner dimension."""
    if left.dtype != "float4":
        return left, right
    inner = -(-left.shape[-1] // 2)
    return Tensor((*left.shape[:-1], inner), PACKED_FLOAT4), Tensor(
        (*right.shape[:-2], inner, right.shape[-1]), PACKED_FLOAT4
    )


def matmul(left: Tensor, right: Tensor, accumulates: bool = False) -> OpSpec:
    """Return the kernel of a product. With `accumulates`, it is added to a float32 tensor."""
    shape = (*left.shape[:-1], right.shape[-1])
    is_scaled = left.dtype in _SCALED
    left, right = _packed(left, right)
    if accumulates:
        total = Tensor(shape, "float32")
        return op_spec("aten::addmm_", (total, left, right), (total,))
    if is_scaled:
        return op_spec("aten::_scaled_mm", (left, right), (Tensor(shape),))
    return op_spec("aten::bmm" if len(shape) == 3 else "aten::mm", (left, right), (Tensor(shape, left.dtype),))


def grouped_matmul(left: Tensor, right: Tensor, result: Tensor) -> OpSpec:
    name = "aten::_scaled_grouped_mm" if left.dtype in _SCALED else "aten::_grouped_mm"
    left, right = _packed(left, right)
    is_added_to = result.dtype == "float32"
    return op_spec(name, (left, right, result) if is_added_to else (left, right), (result,))


def fused_attention(backend: str, query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> tuple[OpSpec, OpSpec]:
    """Return forward and backward. The tensors are [batch, heads, tokens, width]."""
    output = Tensor((*query.shape[:-1], value.shape[-1]))
    name = f"aten::_scaled_dot_product_{backend}_attention"

    def call(name: str, tensors: list[Tensor], results: tuple[Tensor, ...]) -> OpSpec:
        unused = [None] * (SCHEMAS[name].causal - len(tensors))
        return op_spec(name, (*tensors, *unused, is_causal), results)

    forward = call(name, [query, key, value], (output,))
    backward = call(f"{name}_backward", [output, query, key, value, output], (query, key, value))
    return forward, backward
