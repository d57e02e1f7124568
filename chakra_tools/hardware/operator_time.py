"""How long an operator takes on a GPU where no measured time is at hand, as in a dry run."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from chakra_tools.hardware.arithmetic import arithmetic_rate, dtype_on, uses_tensor_cores
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.kernel_time import streaming_time, time_at_rate
from chakra_tools.hardware.lesser_gpus import can_stand_in, lesser_gpus
from chakra_tools.kernels.catalogue import Arithmetic

# The share of the peak that attention reaches. The FlashAttention-2 paper reports 50 to 73% on an A100, and the
# FlashAttention-3 paper reports 35% for those same kernels on an H100.
_ATTENTION_SHARE = 0.6
_ATTENTION_SHARE_FROM_HOPPER = 0.35

# The sides of the tiles in which cuBLAS computes a float32 matmul, as its kernels' names give them: volta_sgemm_64x64
# is the commonest in the public traces, and attention's batched matmuls on Ampere run ampere_sgemm_128x128.
TILE = 64
BATCHED_TILE_ON_CAPABILITY_8 = 128

# The most elements that one SM handles in a microsecond, were memory no limit. They are round figures near the middle
# of what single kernels attain in the public traces, which benchmarks/fit_constants.py measures again.
STRIDED_ELEMENTS_PER_US = 4500  # elementwise work on tensors whose layouts differ
ROW_ELEMENTS_PER_US = 1700  # softmax and normalization


class Workload(NamedTuple):
    """All that an operator's time depends on."""

    family: str
    dtype: str  # that it computes in
    flops: int  # 0 if it is no matmul, convolution or attention
    bytes: int
    elements: int = 0  # of its largest tensor
    is_strided: bool = False

    result_shape: tuple[int, ...] = ()  # of a matmul


def operator_us(workload: Workload, gpu: Gpu) -> float:
    stand_ins = [
        lesser for lesser in lesser_gpus(gpu) if not workload.flops or can_stand_in(lesser, gpu, workload.dtype)
    ]
    return min(_by_its_own_tables(workload, candidate) for candidate in (gpu, *stand_ins))


def _by_its_own_tables(workload: Workload, gpu: Gpu) -> float:
    size = np.array(float(workload.bytes))
    if not workload.flops:
        sm_us = workload.elements / _elements_per_sm_us(workload) / gpu.sms
        return float(streaming_time(gpu, size, np.array(sm_us)))

    is_floating = "float" in workload.dtype or workload.dtype == "tf32"
    dtype = workload.dtype if is_floating else "float16"
    arithmetic = Arithmetic(dtype, workload.family == "convolution")
    rate = arithmetic_rate(gpu, arithmetic)
    tensor_cores = uses_tensor_cores(gpu, arithmetic)
    if workload.family == "attention":
        rate = min(rate, _attention_rate(gpu, arithmetic))

    elif workload.family == "matmul" and not tensor_cores:
        rate *= useful_share_of_tiles(workload.result_shape, _tile_of(workload.result_shape, gpu))

    return float(time_at_rate(gpu, rate, np.array(float(workload.flops)), size, tensor_cores))


def _elements_per_sm_us(workload: Workload) -> float:
    if workload.family in ("softmax", "normalization"):
        return ROW_ELEMENTS_PER_US
    return STRIDED_ELEMENTS_PER_US if workload.is_strided else math.inf


def _attention_rate(gpu: Gpu, arithmetic: Arithmetic) -> float:
    is_before_hopper = gpu.capability.startswith(("7.", "8."))
    if is_before_hopper or not uses_tensor_cores(gpu, arithmetic):
        share = _ATTENTION_SHARE
    else:
        share = _ATTENTION_SHARE_FROM_HOPPER
    return gpu.tflops[dtype_on(gpu, arithmetic.dtype)] * 1e6 * share


def _tile_of(result_shape: tuple[int, ...], gpu: Gpu) -> int:
    is_batched = len(result_shape) > 2
    return BATCHED_TILE_ON_CAPABILITY_8 if is_batched and gpu.capability.startswith("8.") else TILE


def useful_share_of_tiles(result_shape: tuple[int, ...], tile: int) -> float:
    """A matmul computes whole tiles, also where its result fills them only in part. Thin ones have other kernels."""
    share = 1.0
    for side in result_shape[-2:]:
        if side >= TILE // 2:
            share *= side / (math.ceil(side / tile) * tile)
    return share
