"""What each operator costs the host and the GPU, by the hardware models alone."""

from __future__ import annotations

import json
import math
import re
from typing import NamedTuple

import numpy as np

from chakra_tools.dryrun.program import Event, OperatorInfo
from chakra_tools.hardware.arithmetic import Arithmetic
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.kernel_time import streaming_time, time_at_rate
from chakra_tools.kernels.families import ARITHMETIC_FAMILIES, family_named
from chakra_tools.kernels.flops import count_flops
from chakra_tools.kernels.sparse import is_sparse, touched
from chakra_tools.kernels.tensors import inputs_of, outputs_of
from chakra_tools.records import Operator

# The host's nanoseconds. The manual's page on dry runs gives their sources.
LAUNCH, OPERATOR, FREE_OPERATOR, SUBCLASS_OPERATOR, ANNOTATION, CALL, SYNC = (
    4000,
    6000,
    1500,
    20_000,
    3000,
    30_000,
    10_000,
)
_EACH_TENSOR = 500  # of an operator that takes lists of them
_ATTENTION_SHARE, _ATTENTION_SHARE_FROM_HOPPER = 0.6, 0.35  # of the peak
_FLOAT64_SLOWER = 2
_HIDES_ARITHMETIC = re.compile("rnn|lstm|linalg_(?!vector_norm)|fft|cdist|trilinear")
_TILE, _LARGE_TILE = 64, 128
_STRIDED_RATE, _ROW_RATE = 4500, 1700  # elements a microsecond on one SM, were memory no limit


class Cost(NamedTuple):
    family: str
    dtype: str  # that it computes in
    flops: int  # as PyTorch counts them; 0 where memory bounds it
    bytes: int
    is_causal: bool
    is_known: bool  # false for an operator of an extension, whose FLOPs may be anything
    result: tuple[int, ...]  # its shape
    sm_us: float  # what one SM would take to find its elements, or to reduce its rows


def operator_of(form: OperatorInfo, event: Event, number: int) -> Operator:
    return Operator(number, form.name, 0, number, 0, event.sequence, event.inputs, event.outputs, form.signature)


def cost_of(form: OperatorInfo, event: Event) -> Cost:
    operator = operator_of(form, event, 1)
    inputs, outputs = inputs_of(operator), outputs_of(operator)
    flops, _ = count_flops(form.name, inputs, outputs) or (0, 0)
    _, size = (is_sparse(form.name) and touched(form.name, inputs, outputs)) or (0, form.bytes)
    family = family_named(form.name) or ("matmul" if flops else "copy" if "copy" in form.name else "elementwise")
    dtype = "tf32" if flops and form.uses_tf32 else "float8" if form.dtype.startswith("float8") else form.dtype
    is_known = bool(flops) or (family not in ARITHMETIC_FAMILIES and form.name.startswith(("aten::", "fsdp::")))
    is_known &= not _HIDES_ARITHMETIC.search(form.name)
    rate = _ROW_RATE if family in ("softmax", "normalization") else _STRIDED_RATE if form.is_strided else math.inf
    result = tuple(json.loads(form.signature.output_shapes)[0]) if flops and family == "matmul" else ()
    return Cost(family, dtype, flops, size, form.is_causal, is_known, result, form.elements / rate)


def kernel_us(cost: Cost, gpu: Gpu) -> float:
    size = np.array(float(cost.bytes))
    if not cost.flops:
        return float(streaming_time(gpu, size, np.array(cost.sm_us / gpu.sms)))
    dtype = cost.dtype if "float" in cost.dtype or cost.dtype == "tf32" else "float16"
    arithmetic = Arithmetic(dtype.replace("64", "32"), cost.family == "convolution")
    rate, is_plain = arithmetic.rate(gpu), arithmetic.on(gpu) == "float32"
    if cost.family == "attention":
        is_new = gpu.capability[:2] not in ("7.", "8.") and not is_plain
        share = _ATTENTION_SHARE_FROM_HOPPER if is_new else _ATTENTION_SHARE
        rate = min(rate, gpu.tflops[arithmetic.on(gpu)] * 1e6 * share) * (2 if cost.is_causal else 1)
    elif cost.family == "matmul" and is_plain:
        rate *= _share_of_tiles(cost.result, gpu)
    rate /= _FLOAT64_SLOWER if dtype == "float64" else 1
    return float(time_at_rate(gpu, rate, np.array(float(cost.flops)), size, is_plain))


def _share_of_tiles(result: tuple[int, ...], gpu: Gpu) -> float:
    """A float32 matmul computes whole tiles. On Ampere and Ada a batched one has only the large tile."""
    tile = _LARGE_TILE if len(result) > 2 and gpu.capability.startswith("8.") else _TILE
    return math.prod(side / (math.ceil(side / tile) * tile) for side in result[-2:] if side >= _TILE // 2)


def host_ns(event: Event, form: OperatorInfo | None) -> int:
    """With all that launches nothing since the event before, and without its own launch."""
    before = FREE_OPERATOR * event.free_operators + SUBCLASS_OPERATOR * event.subclass_operators
    if form is None:
        return before + ANNOTATION
    return before + (CALL if event.call else OPERATOR) + _EACH_TENSOR * max(0, form.tensors - 4)
