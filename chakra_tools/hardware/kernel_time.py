"""How long kernels take on a GPU, in microseconds. Arguments are arrays."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chakra_tools.hardware.gpu import IDEAL_US, Curves, Gpu, known_gpus

Array = NDArray[Any]
USUAL_SHARE = 0.75  # of the peak, for large matmuls
_OVERLAP = 2  # compute and memory overlap only in part, so their times add as the sides of a right triangle
_IDEALS = np.geomspace(1e-3, 1e9, 400)


def mean_curves(measured: list[Curves]) -> Curves:
    matmul, memory = (np.median([getattr(one, part) for one in measured], axis=0) for part in ("matmul", "memory"))
    return Curves(float(np.median([one.floor_us for one in measured])), tuple(matmul), tuple(memory))


@cache
def _typical_curves() -> Curves:
    return mean_curves([gpu.curves for gpu in known_gpus() if gpu.curves])


def flops_per_us(gpu: Gpu, dtype: str) -> float:
    return gpu.tflops[dtype] * gpu.attained.get(dtype, USUAL_SHARE) * 1e6


def _time(gpu: Gpu, computing: Array, moving: Array) -> Array:
    """From the times at the full rates."""
    curves = gpu.curves or _typical_curves()
    parts = (
        ideal / np.interp(np.log(ideal + 1e-9), np.log(IDEAL_US), shares)
        for ideal, shares in ((computing, curves.matmul), (moving, curves.memory))
    )
    found: Array = curves.floor_us + sum(part**_OVERLAP for part in parts) ** (1 / _OVERLAP)
    return found


def time_at_rate(gpu: Gpu, rate: float, flops: Array, size: Array) -> Array:
    return _time(gpu, flops / rate, size / (gpu.memory_bandwidth * 1e3))


def kernel_time(gpu: Gpu, dtype: str, flops: Array, size: Array) -> Array:
    return time_at_rate(gpu, flops_per_us(gpu, dtype), flops, size)


def carried_over(old: Gpu, new: Gpu, measured: Array, rates: tuple[float, float] | None) -> Array:
    """For work known only by its time: as much as takes that long on `old`. Memory bounds it, or else the rates."""
    ratio = old.memory_bandwidth / new.memory_bandwidth if rates is None else rates[0] / rates[1]
    before, after = (
        np.maximum.accumulate(_time(gpu, 0 * ideal, ideal) if rates is None else _time(gpu, ideal, 0 * ideal))
        for gpu, ideal in ((old, _IDEALS), (new, _IDEALS * ratio))
    )
    found: Array = measured * np.interp(np.log(measured + 1e-9), np.log(before), after / before)
    return found
