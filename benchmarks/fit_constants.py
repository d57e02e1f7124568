"""Measure the element rates of hardware/operator_time.py, and the GPUs' `streaming` and `speed_spread`.

It reads the public traces, prints each figure beside the value in use, and changes no file.
"""

import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd

from benchmarks.hardware_tables import measured
from chakra_tools import convert_job, load
from chakra_tools.hardware import operator_time
from chakra_tools.hardware.gpu import Gpu, gpu_named
from chakra_tools.hardware.kernel_time import bytes_per_us, streaming_time

# The public traces that have shapes, by their folder beside `measured`.
TRACES = {
    "traces/megatron-tp8": "a100-sxm-80gb",
    "traces/kineto-cuda-graphs": "a100-sxm-80gb",
    "measured/h100-mi300x/qwen-0.5b/h100": "h100-sxm",
    "measured/data-loader/before": "v100-sxm2",
}
SHORTEST_US = 8  # a shorter kernel shows mostly its start-up
SMALLEST = 2e6  # bytes; a smaller kernel leaves SMs idle
BEYOND_THE_CACHE = 100e6  # bytes; twice an H100's L2


def traced_kernels() -> pd.DataFrame:
    """For a kernel that is no matmul, the column `flops` holds its number of elements."""
    tables = []
    with tempfile.TemporaryDirectory() as scratch:
        for number, (folder, gpu) in enumerate(TRACES.items()):
            prefix = Path(scratch, str(number))
            convert_job(measured().parent / folder, prefix)
            nodes = load(prefix).nodes()
            kernels = nodes[(nodes.role == "kernel") & (nodes.bytes > SMALLEST) & (nodes.duration_us > SHORTEST_US)]
            kernels = kernels.assign(trace=folder)
            tables.append(kernels.assign(gpu=gpu, name=kernels.name.astype(str), family=kernels.family.astype(str)))
    return pd.concat(tables)


def fit_elements_per_us(gpu: Gpu, kernels: pd.DataFrame) -> int:
    """Return the rate with the least absolute error of the logarithms."""
    elements = kernels.flops.to_numpy(float)
    size = kernels.bytes.to_numpy(float)
    real_us = kernels.duration_us.to_numpy(float)

    def error(rate: int) -> float:
        predicted_us = streaming_time(gpu, size, elements / rate / gpu.sms)
        return float(np.abs(np.log(predicted_us / real_us)).sum())

    return min(range(100, 20_001, 50), key=error)


def show_rates(label: str, kernels: pd.DataFrame, in_use: int) -> None:
    """Each kind of kernel on each GPU counts once, however often it ran."""
    kind = kernels.name.str.extract(r"(\w+<\w*(?:, \d+)?)", expand=False)
    rates = [fit_elements_per_us(gpu_named(gpu), rows) for (gpu, _), rows in kernels.groupby(["gpu", kind])]
    print(f"{label}, elements a microsecond on an SM: {sorted(rates)}", end="; ")
    print(f"geometric mean {geometric_mean(rates):,.0f}; in use {in_use:,}")


def main() -> None:
    kernels = traced_kernels()
    # PyTorch runs the plain elementwise_kernel where the layouts differ, and the vectorized one where they are alike.
    strided = kernels[kernels.name.str.contains("::elementwise_kernel")]
    show_rates("Strided kernels", strided, operator_time.STRIDED_ELEMENTS_PER_US)
    by_rows = kernels[kernels.family.isin(["softmax", "normalization"])]
    show_rates("Softmax and normalization", by_rows, operator_time.ROW_ELEMENTS_PER_US)

    matmuls = kernels[(kernels.trace == "traces/megatron-tp8") & (kernels.family == "matmul")]
    by_rank = matmuls.groupby("rank").duration_us.sum()
    in_use = gpu_named("a100-sxm-80gb").speed_spread
    print(f"speed_spread, from the same matmuls on 8 A100s: {by_rank.std() / by_rank.mean():.3f}; in use {in_use}")

    is_addition = kernels.name.str.contains("vectorized_elementwise_kernel.*(?:AddFunctor|Functor_add)")
    for name, rows in kernels[is_addition & (kernels.bytes > BEYOND_THE_CACHE)].groupby("gpu"):
        gpu = gpu_named(name)
        share = (rows.bytes / rows.duration_us).median() / bytes_per_us(gpu)
        print(f"streaming of {name}, from {len(rows)} large additions: {share:.3f}; in use {gpu.streaming}")


if __name__ == "__main__":
    main()
