"""The FLOPs of matmuls, convolutions and attention, counted as torch.utils.flop_counter counts them."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple

from chakra_tools.kernels.tensors import Argument


class FlopCount(NamedTuple):
    flops: int
    elements_written: int


Shape = tuple[int, ...]
Formula = Callable[[list[Argument], list[Argument]], FlopCount]  # of the inputs and the outputs


def _shapes(arguments: list[Argument], first: int, count: int) -> list[Shape]:
    return [arguments[index].tensors[0].shape for index in range(first, first + count)]


def _matmul(inputs: list[Argument], _: list[Argument], first_operand: int = 0) -> FlopCount:
    left, right = _shapes(inputs, first_operand, 2)  # [..., rows, inner] and [..., inner, columns]
    rows = left[-2] if len(left) > 1 else 1
    columns = right[-1] if len(right) > 1 else 1
    batch = max(prod(left[:-2]), prod(right[:-2]))
    written = batch * rows * columns
    return FlopCount(2 * written * left[-1], written)


def _grouped_matmul(inputs: list[Argument], _: list[Argument]) -> FlopCount:
    """Each row meets one expert's weights only."""
    left, right = _shapes(inputs, 0, 2)
    written = prod(left[:-1]) * right[-1]
    return FlopCount(2 * written * left[-1], written)


def _linear(inputs: list[Argument], _: list[Argument]) -> FlopCount:
    x, weight = _shapes(inputs, 0, 2)  # [..., in_features] and [out_features, in_features]
    out_features = weight[0]
    return FlopCount(2 * prod(x) * out_features, prod(x[:-1]) * out_features)


def _convolution(inputs: list[Argument], outputs: list[Argument]) -> FlopCount:
    x, weight = _shapes(inputs, 0, 2)  # [batch, channels, *sides] and [out_channels, channels / groups, *kernel]
    batch = x[0]
    is_transposed = inputs[6].value
    if is_transposed:
        written = outputs[0].tensors[0].elements if outputs else prod(x)
        return FlopCount(2 * batch * prod(x[2:]) * prod(weight), written)
    output_positions = prod(outputs[0].tensors[0].shape[2:]) if outputs else _output_positions(x, weight, inputs)
    return FlopCount(2 * batch * output_positions * prod(weight), batch * weight[0] * output_positions)


def _output_positions(x: Shape, weight: Shape, inputs: list[Argument]) -> int:
    """By the formula in torch.nn.Conv2d's documentation. One stride may stand for all dimensions."""
    dimensions = len(x) - 2
    strides, paddings, dilations = ((argument.value * dimensions)[:dimensions] for argument in inputs[3:6])
    positions = 1
    for side, kernel, stride, padding, dilation in zip(x[2:], weight[2:], strides, paddings, dilations, strict=True):
        positions *= (side + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
    return positions


def _convolution_backward(inputs: list[Argument], _: list[Argument]) -> FlopCount:
    """Each gradient that is asked for costs as much as the forward pass."""
    grad_output, x, weight = _shapes(inputs, 0, 3)
    is_transposed = inputs[7].value
    wants_input_grad, wants_weight_grad = inputs[10].value[:2]
    positions = prod(x[2:]) if is_transposed else prod(grad_output[2:])
    forward_flops = 2 * x[0] * positions * prod(weight)
    flops = 0
    written = 0
    if wants_input_grad:
        flops += forward_flops
        written += prod(x)
    if wants_weight_grad:
        flops += forward_flops
        written += prod(weight)
    return FlopCount(flops, written)


def _attention(inputs: list[Argument], _: list[Argument], heads_first: bool, backward: bool) -> FlopCount:
    """Shapes are [batch, heads, tokens, width] with `heads_first`, and otherwise [batch, tokens, heads, width]."""
    query, key, value = _shapes(inputs, 1 if backward else 0, 3)
    batch, second, third, query_width = query
    query_rows = batch * second * third
    key_tokens = key[2] if heads_first else key[1]
    value_width = value[3]
    scores = query_rows * key_tokens
    if backward:  # the scores again, and the gradients of the scores, the query, the key and the value
        return FlopCount(2 * scores * (3 * query_width + 2 * value_width), prod(query) + prod(key) + prod(value))
    return FlopCount(2 * scores * (query_width + value_width), query_rows * value_width)


# The first pattern that matches the whole name wins.
_FORMULAS: dict[str, Formula] = {
    r"aten::(mm|bmm|mv|dot|matmul|_scaled_mm|_int_mm)": _matmul,
    r"aten::(addmm_?|baddbmm_?|addmv_?|_addmm_activation)": partial(_matmul, first_operand=1),
    r"aten::_(scaled_)?grouped_mm": _grouped_matmul,
    r"aten::linear": _linear,
    r"aten::_?convolution": _convolution,
    r"aten::convolution_backward": _convolution_backward,
    r"aten::_scaled_dot_product_\w+_backward": partial(_attention, heads_first=True, backward=True),
    r"aten::_scaled_dot_product_(flash|efficient|cudnn|fused)\w+": partial(
        _attention, heads_first=True, backward=False
    ),
    r"aten::_(flash|efficient)_attention_backward|flash_attn\w*::_flash_attn_backward": partial(
        _attention, heads_first=False, backward=True
    ),
    r"aten::_(flash|efficient)_attention_forward|flash_attn\w*::_flash_attn_forward": partial(
        _attention, heads_first=False, backward=False
    ),
}


@lru_cache(maxsize=4096)
def formula_for(name: str) -> Formula | None:
    for pattern, formula in _FORMULAS.items():
        if re.fullmatch(pattern, name):
            return formula
    return None


def count_flops(name: str, inputs: list[Argument], outputs: list[Argument]) -> FlopCount | None:
    """Return None if the operator has no formula, or the trace lacks what its formula needs."""
    formula = formula_for(name)
    if formula is None:
        return None
    try:
        return formula(inputs, outputs)
    except (IndexError, TypeError, ValueError, ZeroDivisionError):
        return None
