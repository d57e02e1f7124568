"""Public tables of measured times, which lie in measured/tables beside CHAKRA_PUBLIC_TRACES, and their split."""

import os
import sys
from pathlib import Path

import pandas as pd

GEMM_GPUS = {
    "a100_sxm": "a100-sxm-80gb",
    "h100_sxm": "h100-sxm",
    "h200_sxm": "h200",
    "b200_sxm": "b200",
    "l40s": "l40s",
}


def measured() -> Path:
    return Path(os.environ.get("CHAKRA_PUBLIC_TRACES") or sys.exit("Set CHAKRA_PUBLIC_TRACES.")).parent / "measured"


def gemms(for_the_fit: bool) -> pd.DataFrame:
    """The fit gets every other pair of n and k, with all of its m."""
    table = pd.read_csv(measured() / "tables" / "gemm-bf16.csv.gz")
    table["flops"] = 2.0 * table.m * table.n * table.k
    table["bytes"] = 2.0 * (table.m * table.k + table.k * table.n + table.m * table.n)
    return table[(table.groupby(["n", "k"]).ngroup() % 2 == 0) == for_the_fit]


def collectives(for_the_fit: bool) -> pd.DataFrame:
    """The fit gets every other size."""
    table = pd.read_csv(measured() / "tables" / "nccl-one-node.csv")
    return table[(table.groupby("total_bytes").ngroup() % 2 == 0) == for_the_fit]
