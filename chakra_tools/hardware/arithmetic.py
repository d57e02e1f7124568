"""Which of a GPU's rates a kernel computes at."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from chakra_tools.errors import ChakraError
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.kernel_time import flops_per_us
from chakra_tools.kernels.families import ARITHMETIC_FAMILIES

_ONLY_MOVES_DATA = re.compile(r"nchwtonhwc|nhwctonchw|transpose|splitkreduce|elementwise|padding|im2col|col2im|init")
_TF32 = re.compile(r"tf32|xf32|s1688gemm(?!.*f16)|cutlass_cudnn.*tfloat")
_TENSOR_CORES = re.compile(r"nvjet|s16816|s884|^cijk_|flash|fmha|wmma|xmma")


class Arithmetic(NamedTuple):
    dtype: str
    is_convolution: bool
    is_guess: bool = False

    def on(self, gpu: Gpu) -> str:
        """Without tf32, the same program runs in float32."""
        dtype = "float32" if self.dtype == "tf32" and "tf32" not in gpu.tflops else self.dtype
        if dtype not in gpu.tflops:
            raise ChakraError(
                f"The job multiplies {dtype} matrices, which {gpu.name} cannot.",
                f"It has {', '.join(gpu.tflops)}. Choose another GPU, or trace the job in a type that it has.",
            )
        return dtype

    def moved(self, old: Gpu, new: Gpu) -> Arithmetic:
        """PyTorch lets float32 convolutions use tf32 wherever there is any."""
        gains_tf32 = self.is_convolution and self.dtype == "float32" and "tf32" not in old.tflops
        return self._replace(dtype="tf32") if gains_tf32 and "tf32" in new.tflops else self

    def rate(self, gpu: Gpu) -> float:
        """FLOPs a microsecond. A tf32 convolution also converts its layout, and gains only part of tf32's speed."""
        rate = flops_per_us(gpu, self.on(gpu))
        if self.is_convolution and self.on(gpu) == "tf32":
            return math.sqrt(rate * flops_per_us(gpu, self._replace(dtype="float32").on(gpu)))
        return rate


def arithmetic_of(kernel: str, family: str, dtype: str) -> Arithmetic | None:
    """None for a kernel that memory bounds."""
    name, is_convolution = kernel.lower(), family == "convolution"
    if family not in ARITHMETIC_FAMILIES or _ONLY_MOVES_DATA.search(name.partition("<")[0]):
        return None
    if dtype in ("float32", "") and _TF32.search(name):
        return Arithmetic("tf32", is_convolution)
    if dtype in ("float32", "float16", "bfloat16", "float8"):
        return Arithmetic(dtype, is_convolution)
    return Arithmetic("float16" if _TENSOR_CORES.search(name) else "float32", is_convolution, is_guess=True)
