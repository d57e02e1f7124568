"""How long kernels take on a GPU, in microseconds. Arguments are arrays."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chakra_tools.hardware.gpu import IDEAL_US, Curves, Gpu, known_gpus

Array = NDArray[Any]
USUAL_SHARE = 0.75  # of the peak, for large matmuls
# Without tensor cores a matmul takes this many times the root of its ideal time more, as its first and last tiles
# leave SMs idle. Five of six GPUs gave 4.1 to 5.2.
_PLAIN_RAMP = 4.5
_IDEALS = np.geomspace(1e-3, 1e9, 400)


def mean_curves(measured: list[Curves]) -> Curves:
    matmul, memory = (np.median([getattr(one, part) for one in measured], axis=0) for part in ("matmul", "memory"))
    return Curves(float(np.median([one.floor_us for one in measured])), tuple(matmul), tuple(memory))


@cache
def _typical_curves() -> Curves:
    return mean_curves([gpu.curves for gpu in known_gpus() if gpu.curves])


def flops_per_us(gpu: Gpu, dtype: str) -> float:
    return gpu.tflops[dtype] * gpu.attained.get(dtype, USUAL_SHARE) * 1e6


def _along(shares: tuple[float, ...], ideal: Array) -> Array:
    found: Array = ideal / np.interp(np.log(ideal + 1e-9), np.log(IDEAL_US), shares)
    return found


def _time(gpu: Gpu, computing: Array, moving: Array, is_plain: bool = False) -> Array:
    """From the times at the full rates. The two overlap only in part, so they add as the sides of a right triangle."""
    curves = gpu.curves or _typical_curves()
    computing = computing + _PLAIN_RAMP * np.sqrt(computing) if is_plain else _along(curves.matmul, computing)
    found: Array = curves.floor_us + np.hypot(computing, _along(curves.memory, moving))
    return found


def time_at_rate(gpu: Gpu, rate: float, flops: Array, size: Array, is_plain: bool = False) -> Array:
    return _time(gpu, flops / rate, size / (gpu.memory_bandwidth * 1e3), is_plain)


def kernel_time(gpu: Gpu, dtype: str, flops: Array, size: Array) -> Array:
    return time_at_rate(gpu, flops_per_us(gpu, dtype), flops, size, dtype == "float32")


def streaming_time(gpu: Gpu, size: Array, computing: Array) -> Array:
    """Of a kernel that is no matmul, and whose arithmetic alone would take `computing`."""
    curves = gpu.curves or _typical_curves()
    bandwidth = gpu.memory_bandwidth * 1e3 * (gpu.streaming or curves.memory[-1]) / curves.memory[-1]
    found: Array = curves.floor_us + np.hypot(computing, _along(curves.memory, size / bandwidth))
    return found


def carried_over(old: Gpu, new: Gpu, measured: Array, rates: tuple[float, float] | None) -> Array:
    """For work known only by its time: as much as takes that long on `old`. Memory bounds it, or else the rates."""
    if rates is None:
        times = (streaming_time(gpu, _IDEALS * old.memory_bandwidth * 1e3, 0 * _IDEALS) for gpu in (old, new))
    else:
        times = (
            _time(gpu, _IDEALS * rates[0] / rate, 0 * _IDEALS) for gpu, rate in zip((old, new), rates, strict=True)
        )
    before, after = map(np.maximum.accumulate, times)
    found: Array = measured * np.interp(np.log(measured + 1e-9), np.log(before), after / before)
    return found
