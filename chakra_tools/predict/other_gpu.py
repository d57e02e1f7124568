"""How many times as long each kernel takes on another GPU.

The model gives only the ratio. A kernel's measured time stays the anchor.
"""

from __future__ import annotations

import math
import re
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from chakra_tools.hardware.arithmetic import arithmetic_on_target, arithmetic_rate, uses_tensor_cores
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.kernel_time import bytes_per_us, time_at_rate, time_on_target
from chakra_tools.kernels.catalogue import UNKNOWN_COST, Arithmetic, arithmetic_of
from chakra_tools.model.job import Job
from chakra_tools.model.tables import Array
from chakra_tools.records import Kernel


class Method(IntEnum):
    """How a kernel was retimed. In lower case, a name is a key of `modelled_by` in results."""

    FLOPS = 0
    BYTES = 1
    FLOOR = 2  # it is so short that its launch decides its time
    LINK = 3
    NAME = 4  # its cost is unknown
    UNCHANGED = 5  # it fills neither GPU


NOT_MOVED = -1  # in place of a Method

# How far off all the kernels of each method may be together. These are estimates; benchmarks/hardware.py shows how
# often the ranges that they give hold the measured time.
_ERROR_OF_METHOD = np.array([0.12, 0.15, 0.2, 0.25, 0.3, 0.5])
_LIBRARY_ERROR = 0.3  # attention and convolutions depend more on their libraries than matmuls do
_OTHER_MAKER_FACTOR = 2
_UNMEASURED_GPU_FACTOR = 1.5

_TINY_KERNEL_US = 5
_COPY_EFFICIENCY = 0.8  # an estimate: a PCIe 4 link of 31 GB/s copies about 25
_HOST_COPY = re.compile(r"HtoD|DtoH|HostToDevice|DeviceToHost")
_PEER_COPY = re.compile(r"PtoP|Peer")


class KernelRatios(NamedTuple):
    """Each array has an item for each of `job.computing`."""

    ratio: Array
    method: Array
    error: Array


class _SameKernels(NamedTuple):
    """Kernels with one name and description, on one kind of GPU."""

    name: str
    kernel: Kernel
    measured_us: Array
    flops: Array  # UNKNOWN_COST or less where unknown
    bytes: Array


def kernel_ratios(job: Job, traced_gpus: list[Gpu | None], target: Gpu) -> KernelRatios:
    """`traced_gpus` has each rank's GPU, or None for a rank that stays as it is."""
    nodes = job.nodes
    rows = job.computing
    result = KernelRatios(ratio=np.ones(len(rows)), method=np.full(len(rows), NOT_MOVED), error=np.zeros(len(rows)))
    if not len(rows):
        return result

    costs = job.costs.of_rows(rows)
    measured_us = np.maximum(nodes.length[rows], 1) / 1000
    gpus = list({id(gpu): gpu for gpu in traced_gpus}.values())
    gpu_index = np.array([gpus.index(gpu) for gpu in traced_gpus])[nodes.rank_index(rows)]
    name_and_kernel = nodes.name[rows].astype(np.int64) * len(costs.kernels) + costs.kernel
    key = name_and_kernel * len(gpus) + gpu_index
    order = np.argsort(key, kind="stable")
    for same in np.split(order, np.flatnonzero(np.diff(key[order])) + 1):
        first = same[0]
        traced = gpus[gpu_index[first]]
        if traced is None or traced == target:
            continue
        kernel = costs.kernels[costs.kernel[first]]
        kernels = _SameKernels(
            nodes.name_of(rows[first]), kernel, measured_us[same], costs.flops[same], costs.bytes[same]
        )
        result.ratio[same], result.method[same] = _ratios_and_methods(kernels, traced, target)
        error = _ERROR_OF_METHOD[result.method[same]]
        if kernel.family in ("attention", "convolution"):
            error = np.maximum(error, _LIBRARY_ERROR)
        result.error[same] = error * _error_factor(traced, target)
    return result


def _error_factor(traced: Gpu, target: Gpu) -> float:
    """Another maker's libraries, and a GPU that nobody measured, are further from what the model knows."""
    factor = 1.0
    if _is_amd(traced) != _is_amd(target):
        factor *= _OTHER_MAKER_FACTOR
    if not (traced.curves and target.curves):
        factor *= _UNMEASURED_GPU_FACTOR
    return factor


def _is_amd(gpu: Gpu) -> bool:
    return any("AMD" in name for name in gpu.kineto_names)


def _ratios_and_methods(kernels: _SameKernels, traced: Gpu, target: Gpu) -> tuple[Array, Array]:
    if _HOST_COPY.search(kernels.name):
        return _copies_over_a_link(kernels, traced.host_link, target.host_link)
    if _PEER_COPY.search(kernels.name):
        return _copies_over_a_link(kernels, traced.link, target.link)

    family, dtype, grid = kernels.kernel
    if arithmetic := arithmetic_of(kernels.name, family, dtype):
        ratio, method = _arithmetic_kernels(kernels, arithmetic, traced, target)
    elif grid and math.prod(grid) < min(traced.sms, target.sms):
        ratio = np.ones(len(kernels.measured_us))
        method = np.array(Method.UNCHANGED)
    else:
        ratio = time_on_target(traced, target, kernels.measured_us, rates=None) / kernels.measured_us
        method = np.where(kernels.flops > UNKNOWN_COST, Method.BYTES, Method.NAME)
    return ratio, np.where(kernels.measured_us < _TINY_KERNEL_US, Method.FLOOR, method)


def _copies_over_a_link(copies: _SameKernels, traced_gbs: float, target_gbs: float) -> tuple[Array, Array]:
    """Only the time on the link changes. A pageable copy also passes through the host's memory."""
    from_bytes_us = copies.bytes / (traced_gbs * 1e3 * _COPY_EFFICIENCY)
    on_link_us = np.where(copies.bytes > UNKNOWN_COST, from_bytes_us, copies.measured_us - _TINY_KERNEL_US)
    share_on_link = np.clip(on_link_us / copies.measured_us, 0, 1)
    ratio = 1 + share_on_link * (traced_gbs / target_gbs - 1)
    return ratio, np.full(len(ratio), Method.LINK)


def _arithmetic_kernels(kernels: _SameKernels, arithmetic: Arithmetic, traced: Gpu, target: Gpu) -> tuple[Array, Array]:
    target_arithmetic = arithmetic_on_target(arithmetic, traced, target)
    traced_rate = arithmetic_rate(traced, arithmetic)
    target_rate = arithmetic_rate(target, target_arithmetic)
    flops = np.maximum(kernels.flops, 1)
    size = np.maximum(kernels.bytes, 1)
    traced_us = time_at_rate(traced, traced_rate, flops, size, uses_tensor_cores(traced, arithmetic))
    target_us = time_at_rate(target, target_rate, flops, size, uses_tensor_cores(target, target_arithmetic))
    from_time_alone = time_on_target(traced, target, kernels.measured_us, (traced_rate, target_rate))

    has_cost = kernels.flops > UNKNOWN_COST
    ratio = np.where(has_cost, target_us / traced_us, from_time_alone / kernels.measured_us)
    if arithmetic.is_guess:
        return ratio, np.full(len(ratio), Method.NAME)
    is_compute_bound = flops / traced_rate > size / bytes_per_us(traced)
    return ratio, np.where(has_cost, np.where(is_compute_bound, Method.FLOPS, Method.BYTES), Method.NAME)
