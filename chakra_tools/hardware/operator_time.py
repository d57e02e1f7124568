"""How long an operator takes on a GPU where no measured time is at hand, as in a dry run."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from chakra_tools.hardware.arithmetic import arithmetic_rate, dtype_on
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.kernel_time import streaming_time, time_at_rate
from chakra_tools.hardware.lesser_gpus import can_stand_in, lesser_gpus
from chakra_tools.hardware.training_rates import training_rates
from chakra_tools.kernels.attention_backends import Attention
from chakra_tools.kernels.catalogue import Arithmetic

_ATTENTION_WITHOUT_TENSOR_CORES = 0.6  # of the peak; an estimate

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
    accumulates: bool = False  # a matmul of narrow operands that adds to a float32 result
    groups: int = 0  # of a grouped matmul
    attention: Attention | None = None
    name: str = ""  # of the operator


def operator_us(workload: Workload, gpu: Gpu) -> float:
    stand_ins = [
        lesser for lesser in lesser_gpus(gpu) if not workload.flops or can_stand_in(lesser, gpu, workload.dtype)
    ]
    return min(time_by_own_tables(workload, candidate) for candidate in (gpu, *stand_ins))


def time_by_own_tables(workload: Workload, gpu: Gpu) -> float:
    size = np.array(float(workload.bytes))
    if not workload.flops:
        sm_us = workload.elements / _elements_per_sm_us(workload) / gpu.sms
        return float(streaming_time(gpu, size, np.array(sm_us)))

    is_floating = "float" in workload.dtype or workload.dtype == "tf32"
    dtype = workload.dtype if is_floating else "float16"
    arithmetic = Arithmetic(dtype, workload.family == "convolution", attention=workload.attention)
    rate = arithmetic_rate(gpu, arithmetic, is_training=True)
    flops_per_us = rate.flops_per_us
    if workload.family == "attention" and not rate.on_tensor_cores:
        peak = gpu.tflops[dtype_on(gpu, dtype)] * 1e6
        flops_per_us = min(flops_per_us, peak * _ATTENTION_WITHOUT_TENSOR_CORES)
    elif workload.family == "matmul" and not rate.on_tensor_cores:
        flops_per_us *= useful_share_of_tiles(workload.result_shape, _tile_of(workload.result_shape, gpu))
    if workload.accumulates:
        flops_per_us *= training_rates().accumulating
    if workload.groups:
        flops_per_us *= training_rates().grouped

    time_us = time_at_rate(gpu, rate._replace(flops_per_us=flops_per_us), np.array(float(workload.flops)), size)
    return float(time_us) + workload.groups * training_rates().group_us


def _elements_per_sm_us(workload: Workload) -> float:
    if workload.name.startswith("aten::") and "rms_norm" in workload.name:
        direction = "backward" if workload.name.endswith("backward") else "forward"
        return training_rates().rms_norm_elements_per_us[direction]
    if workload.name.startswith(("transformer_engine::", "triton_")):  # tuned kernels are bound by memory alone
        return math.inf
    if workload.family in ("softmax", "normalization"):
        return ROW_ELEMENTS_PER_US
    return STRIDED_ELEMENTS_PER_US if workload.is_strided else math.inf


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
