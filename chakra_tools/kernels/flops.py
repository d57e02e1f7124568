"""Floating-point operations of the matmul, convolution and attention families, counted as PyTorch counts them."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from math import prod

from chakra_tools.kernels.tensors import Argument

Shape = tuple[int, ...]
Count = tuple[int, int]  # operations, and elements written
Formula = Callable[[list[Argument], list[Argument]], Count]


def _shapes(args: list[Argument], first: int, count: int) -> list[Shape]:
    return [args[place].tensors[0].shape for place in range(first, first + count)]


def _matmul(first: int) -> Formula:
    def count(inputs: list[Argument], _: list[Argument]) -> Count:
        a, b = _shapes(inputs, first, 2)
        rows, columns = a[-2] if len(a) > 1 else 1, b[-1] if len(b) > 1 else 1
        written = max(prod(a[:-2]), prod(b[:-2])) * rows * columns
        return 2 * written * a[-1], written

    return count


def _grouped_matmul(inputs: list[Argument], _: list[Argument]) -> Count:
    """Each row meets one expert's weights only."""
    a, b = _shapes(inputs, 0, 2)
    written = prod(a[:-1]) * b[-1]
    return 2 * written * a[-1], written


def _linear(inputs: list[Argument], _: list[Argument]) -> Count:
    x, weight = _shapes(inputs, 0, 2)
    return 2 * prod(x) * weight[0], prod(x[:-1]) * weight[0]


def _convolution(inputs: list[Argument], outputs: list[Argument]) -> Count:
    x, weight = _shapes(inputs, 0, 2)
    if inputs[6].value:  # transposed
        written = outputs[0].tensors[0].elements if outputs else prod(x)
        return 2 * x[0] * prod(x[2:]) * prod(weight), written
    if outputs:
        places = prod(outputs[0].tensors[0].shape[2:])
    else:
        stride, padding, dilation = ((arg.value * len(x))[: len(x) - 2] for arg in inputs[3:6])
        sides = zip(x[2:], weight[2:], stride, padding, dilation, strict=True)
        places = prod(
            (side + 2 * pad - spread * (kernel - 1) - 1) // step + 1 for side, kernel, step, pad, spread in sides
        )
    return 2 * x[0] * places * prod(weight), x[0] * weight[0] * places


def _convolution_backward(inputs: list[Argument], _: list[Argument]) -> Count:
    gradient, x, weight = _shapes(inputs, 0, 3)
    for_input, for_weight = map(bool, inputs[10].value[:2])
    forward = 2 * x[0] * prod((x if inputs[7].value else gradient)[2:]) * prod(weight)
    return forward * (for_input + for_weight), prod(x) * for_input + prod(weight) * for_weight


def _attention(heads_first: bool, backward: bool) -> Formula:
    def count(inputs: list[Argument], _: list[Argument]) -> Count:
        query, key, value = _shapes(inputs, int(backward), 3)
        batch, second, third, width = query
        scores = batch * second * third * key[2 if heads_first else 1]
        if backward:  # the scores again, then four gradients
            return 2 * scores * (3 * width + 2 * value[3]), prod(query) + prod(key) + prod(value)
        return 2 * scores * (width + value[3]), batch * second * third * value[3]

    return count


_FAMILIES: tuple[tuple[str, Formula], ...] = (
    (r"aten::(mm|bmm|mv|dot|matmul|_scaled_mm|_int_mm)", _matmul(0)),
    (r"aten::(addmm_?|baddbmm_?|addmv_?|_addmm_activation)", _matmul(1)),
    (r"aten::_(scaled_)?grouped_mm", _grouped_matmul),
    (r"aten::linear", _linear),
    (r"aten::_?convolution", _convolution),
    (r"aten::convolution_backward", _convolution_backward),
    (r"aten::_scaled_dot_product_\w+_backward", _attention(True, True)),
    (r"aten::_scaled_dot_product_(flash|efficient|cudnn|fused)\w+", _attention(True, False)),
    (r"aten::_(flash|efficient)_attention_backward|flash_attn\w*::_flash_attn_backward", _attention(False, True)),
    (r"aten::_(flash|efficient)_attention_forward|flash_attn\w*::_flash_attn_forward", _attention(False, False)),
)


@lru_cache(maxsize=4096)
def formula_for(name: str) -> Formula | None:
    return next((formula for pattern, formula in _FAMILIES if re.fullmatch(pattern, name)), None)


def count_flops(name: str, inputs: list[Argument], outputs: list[Argument]) -> Count | None:
    """None if the operator is of no family, or the trace lacks what the formula needs."""
    formula = formula_for(name)
    try:
        return formula(inputs, outputs) if formula else None
    except (IndexError, TypeError, ValueError, ZeroDivisionError):
        return None
