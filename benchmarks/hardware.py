"""The GPU and network models against measured rows that their fit did not see."""

import tempfile
from itertools import permutations
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd

from benchmarks.hardware_tables import GEMM_GPUS, collectives, gemms, measured
from chakra_tools import WhatIf, convert_job, load
from chakra_tools.hardware.collective_time import Network, Placement, collective_time
from chakra_tools.hardware.gpu import gpu_named
from chakra_tools.hardware.kernel_time import kernel_time, median_curves
from chakra_tools.hardware.lesser_gpus import can_stand_in, lesser_gpus

GPUS = {column: gpu_named(name) for column, name in GEMM_GPUS.items()}
NODE_GB_S = 8  # the network of nccl-two-nodes.csv


def errors_of(predicted, real) -> np.ndarray:
    return np.abs(np.asarray(predicted) / np.asarray(real) - 1)


def summary(errors: np.ndarray) -> str:
    return f"median {np.median(errors):.1%}, p90 {np.quantile(errors, 0.9):.1%}"


def by_data_sheet(column: str):
    """With nothing that was measured on it: the other four's curves and share."""
    others = [gpu for other, gpu in GPUS.items() if other != column]
    share = float(np.median([gpu.attained["bfloat16"] for gpu in others]))
    return msgspec.structs.replace(
        GPUS[column], curves=median_curves([gpu.curves for gpu in others]), attained={"bfloat16": share}
    )


def gemm_times(gpu, table) -> np.ndarray:
    """As in a prediction, no GPU is slower than a lesser one."""
    gpus = [gpu, *(lesser for lesser in lesser_gpus(gpu) if can_stand_in(lesser, gpu, "bfloat16"))]
    return np.min([kernel_time(each, "bfloat16", table.flops.values, table.bytes.values) for each in gpus], axis=0)


def gemm_errors(target_of) -> list[np.ndarray]:
    table = gemms(for_the_fit=False)
    errors = []
    for old, new in permutations(GPUS, 2):
        before = gemm_times(GPUS[old], table)
        after = gemm_times(target_of(new), table)
        errors.append(errors_of(table[f"{old}_us"] * after / before, table[f"{new}_us"]))
    return errors


def modelled(column: str, kind: str, ranks: int, total: int, fabric: str | None = None) -> float:
    network = Network(fabric or GPUS[column].fabric, 8, GPUS[column].link, 50)
    return collective_time(
        network, kind, total / ranks if kind == "all_gather" else total, Placement(ranks, 1, ranks)
    ).total()


def size_error() -> np.ndarray:
    """Anchored on the measured call of a quarter of the size."""
    times = collectives(for_the_fit=False).set_index(["gpu", "collective", "ranks", "total_bytes"]).time_us
    pairs = [(key, (*key[:3], key[3] // 4)) for key in times.index if (*key[:3], key[3] // 4) in times.index]
    return errors_of(
        [times[old] * modelled(*new) / modelled(*old) for new, old in pairs], [times[new] for new, _ in pairs]
    )


def ranks_error(ranks: int, borrowed: bool) -> np.ndarray:
    times = collectives(for_the_fit=False).set_index(["gpu", "collective", "ranks", "total_bytes"]).time_us
    predicted = []
    real = []
    for gpu, kind, _, total in (key for key in times.index if key[2] == 8):
        fabric = ("h100" if gpu == "a100_sxm" else "a100") if borrowed else None
        growth = modelled(gpu, kind, 8, total, fabric) / modelled(gpu, kind, ranks, total, fabric)
        predicted.append(times[gpu, kind, ranks, total] * growth)
        real.append(times[gpu, kind, 8, total])
    return errors_of(predicted, real)


def two_nodes_error() -> np.ndarray:
    """Each prediction keeps the factor by which one node's measured time missed the model."""
    table = pd.read_csv(measured() / "tables" / "nccl-two-nodes.csv").query("gpus_per_node == 8 and bytes >= 2**24")
    times = table.pivot_table(index="bytes", columns="ranks", values="time_us")
    network = Network("a100", 8, 300, NODE_GB_S / 8)
    predicted = []
    for size, one_node_us in times[8].items():
        factor = one_node_us / collective_time(network, "all_reduce", size, Placement(8, 1, 8)).total()
        two_nodes = collective_time(network, "all_reduce", size, Placement(16, 2, 8))
        predicted.append(two_nodes._replace(within=two_nodes.within * factor).total())
    return errors_of(predicted, times[16])


def device_time(run) -> float:
    nodes = run.nodes()
    return nodes[nodes.role.isin(["kernel", "gpu_memcpy", "gpu_memset"])].duration_us.sum()


def main() -> None:
    for name, target_of in (("from another GPU", GPUS.get), ("the target known by its data sheet", by_data_sheet)):
        errors = gemm_errors(target_of)
        pairs = [np.median(of_pair) for of_pair in errors]
        print(f"bf16 GEMM, {name}: {summary(np.concatenate(errors))}; pairs from {min(pairs):.1%} to {max(pairs):.1%}")
    print(f"A collective at four times the size: {summary(size_error())}")
    for ranks in (2, 4):
        print(f"{ranks} to 8 ranks: {summary(ranks_error(ranks, borrowed=False))}")
        print(f"{ranks} to 8 ranks, with another GPU's fabric: {summary(ranks_error(ranks, borrowed=True))}")
    print(f"8 to 16 ranks over two nodes: {summary(two_nodes_error())}")
    for folder in sorted((measured() / "h100-mi300x").iterdir()):
        with tempfile.TemporaryDirectory() as scratch:
            for gpu in ("h100", "mi300x"):
                convert_job(folder / gpu, Path(scratch, gpu))
            predicted = load(Path(scratch, "h100")).replay(WhatIf(gpu="mi300x"))
            error = device_time(predicted) / device_time(load(Path(scratch, "mi300x"))) - 1
            print(f"H100 to MI300X, device time of {folder.name}: {error:+.0%}")


if __name__ == "__main__":
    main()
