"""The rate at which a GPU runs a kind of arithmetic."""

from __future__ import annotations

import math

from chakra_tools.errors import ChakraError
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.kernel_time import Rate, flops_per_us
from chakra_tools.hardware.training_rates import attention_share
from chakra_tools.kernels.catalogue import Arithmetic

_FLOAT64_SLOWDOWN = 2  # against float32, where a GPU's file has no float64; so it is on a V100


def dtype_on(gpu: Gpu, dtype: str) -> str:
    """Return the dtype that the GPU computes in. Without tf32, the same program runs in float32."""
    if dtype in ("tf32", "float64") and dtype not in gpu.tflops:
        dtype = "float32"
    if dtype not in gpu.tflops:
        raise ChakraError(
            f"The job multiplies {dtype} matrices, which {gpu.name} cannot.",
            f"It has {', '.join(gpu.tflops)}. Choose another GPU, or trace the job in a type that it has.",
        )
    return dtype


def uses_tensor_cores(gpu: Gpu, arithmetic: Arithmetic) -> bool:
    return dtype_on(gpu, arithmetic.dtype) not in ("float32", "float64")


def arithmetic_as_run(arithmetic: Arithmetic, traced: Gpu) -> Arithmetic:
    """A kernel on weights of a narrow type that its GPU lacks must have widened them first."""
    if arithmetic.dtype in ("float8", "float4") and arithmetic.dtype not in traced.tflops:
        return arithmetic._replace(dtype="float16", is_guess=True)
    return arithmetic


def arithmetic_on_target(arithmetic: Arithmetic, traced: Gpu, target: Gpu) -> Arithmetic:
    """By default, PyTorch lets float32 convolutions use tf32 on every GPU that has it."""
    gains_tf32 = "tf32" not in traced.tflops and "tf32" in target.tflops
    if gains_tf32 and arithmetic.is_convolution and arithmetic.dtype == "float32":
        return arithmetic._replace(dtype="tf32")
    return arithmetic


def arithmetic_rate(gpu: Gpu, arithmetic: Arithmetic, is_training: bool) -> Rate:
    """Training keeps a GPU at its power limit, where it computes more slowly than in a benchmark of one kernel."""
    rate = _matmul_rate(gpu, arithmetic)
    if not uses_tensor_cores(gpu, arithmetic):
        return Rate(rate, on_tensor_cores=False)
    if arithmetic.attention:
        return Rate(rate * gpu.sustained * attention_share(gpu, arithmetic.attention), True, is_sustained=True)
    if is_training:
        return Rate(rate * gpu.sustained, True, is_sustained=True)
    return Rate(rate, on_tensor_cores=True)


def _matmul_rate(gpu: Gpu, arithmetic: Arithmetic) -> float:
    dtype = dtype_on(gpu, arithmetic.dtype)
    rate = flops_per_us(gpu, dtype)
    if arithmetic.dtype == "float64" and dtype == "float32":
        return rate / _FLOAT64_SLOWDOWN
    if arithmetic.is_convolution and dtype == "tf32":
        # It also converts its layout, and so gains only part of tf32's speed. The geometric mean is an estimate.
        return math.sqrt(rate * flops_per_us(gpu, dtype_on(gpu, "float32")))
    return rate
