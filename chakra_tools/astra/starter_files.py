"""Starter configuration files for ASTRA-sim's analytical backend, and the command that runs them."""

from __future__ import annotations

import json
import math
import os
import shlex
from dataclasses import dataclass
from numbers import Integral, Real

from chakra_tools.errors import require
from chakra_tools.files import Batch, PathLike
from chakra_tools.formats.job_files import groups_path
from chakra_tools.notes import Notes

PROGRAM = "AstraSim_Analytical_Congestion_Unaware"
_LATENCY_WITHIN, _LATENCY_BETWEEN = 500.0, 2000.0  # nanoseconds
_USUAL_OPEN_FILES = 1000


@dataclass(frozen=True)
class Cluster:
    """The machines to simulate. Bandwidths are GB/s for each GPU."""

    gpus_per_node: int = 8
    intra_node_bandwidth: float = 300.0
    inter_node_bandwidth: float = 50.0

    def __post_init__(self) -> None:
        count = self.gpus_per_node
        require(isinstance(count, Integral) and count > 0, "gpus_per_node", count, "a positive whole number")
        for name in ("intra_node_bandwidth", "inter_node_bandwidth"):
            value = getattr(self, name)
            require(isinstance(value, Real) and 0 < float(value) < math.inf, name, value, "a positive number of GB/s")


def _dimensions(ranks: int, cluster: Cluster, notes: Notes) -> list[tuple[int, float, float]]:
    per_node = cluster.gpus_per_node
    if ranks <= per_node:
        return [(ranks, cluster.intra_node_bandwidth, _LATENCY_WITHIN)]
    if per_node == 1 or ranks % per_node:
        if per_node > 1:
            notes.say(
                "warning",
                "nodes_not_filled",
                f"{ranks} ranks do not fill nodes of {per_node}; the network file has one flat level",
            )
        return [(ranks, cluster.inter_node_bandwidth, _LATENCY_BETWEEN)]
    return [
        (per_node, cluster.intra_node_bandwidth, _LATENCY_WITHIN),
        (ranks // per_node, cluster.inter_node_bandwidth, _LATENCY_BETWEEN),
    ]


def _split(ranks: int, bandwidth: float, latency: float, notes: Notes) -> list[tuple[int, float, float]]:
    """With subgroups on one dimension ASTRA-sim crashes as it exits. Two alike give any two ranks the same link."""
    factor = next((factor for factor in range(2, ranks) if ranks % factor == 0), None)
    if factor is None:
        notes.say(
            "warning",
            "flat_network_subgroups",
            "with subgroups on a flat network ASTRA-sim can crash as it exits, after its results",
        )
        return [(ranks, bandwidth, latency)]
    return [(ranks // factor, bandwidth, latency), (factor, bandwidth, latency)]


def add_starter_files(
    batch: Batch, prefix: PathLike, ranks: int, has_groups: bool, cluster: Cluster, notes: Notes
) -> str:
    """Returns the command."""
    dimensions = _dimensions(ranks, cluster, notes)
    if has_groups and len(dimensions) == 1:
        dimensions = _split(*dimensions[0], notes)
    counts, bandwidths, latencies = ([*map(str, column)] for column in zip(*dimensions, strict=True))
    network = (
        f"topology: [ {', '.join(['Switch'] * len(dimensions))} ]\n"
        f"npus_count: [ {', '.join(counts)} ]\n"
        f"bandwidth: [ {', '.join(bandwidths)} ]  # GB/s\n"
        f"latency: [ {', '.join(latencies)} ]  # ns\n"
    )
    system = {
        "scheduling-policy": "LIFO",
        "endpoint-delay": 10,
        "active-chunks-per-dimension": 1,
        "preferred-dataset-splits": 4,
        **{
            f"{name}-implementation": ["ring"] * len(dimensions)
            for name in ("all-reduce", "all-gather", "reduce-scatter")
        },
        "all-to-all-implementation": ["direct"] * len(dimensions),
        "collective-optimization": "localBWAware",
        "local-mem-bw": 1600,
        "boost-mode": 0,
        "replay-only": 0,
        "roofline-enabled": 0,
        "peak-perf": 312,
        "trace-enabled": 0,
    }
    files = {
        "system": ("system.json", json.dumps(system, indent=2) + "\n"),
        "network": ("network.yml", network),
        "remote-memory": ("memory.json", json.dumps({"memory-type": "NO_MEMORY_EXPANSION"}) + "\n"),
    }
    base = os.path.abspath(prefix)
    words = [PROGRAM, f"--workload-configuration={base}"]
    for flag, (suffix, text) in files.items():
        with batch.open(f"{base}.{suffix}") as stream:
            stream.write(text.encode())
        words.append(f"--{flag}-configuration={base}.{suffix}")
    if has_groups:
        words.append(f"--comm-group-configuration={groups_path(base)}")
        if "empty" in base:
            notes.say(
                "warning",
                "groups_path_ignored",
                'ASTRA-sim ignores a groups file whose path contains "empty"; choose another prefix',
            )
    if ranks > _USUAL_OPEN_FILES:
        notes.say(
            "warning", "open_files", f"ASTRA-sim opens every rank's file at once: run `ulimit -n {2 * ranks}` first"
        )
    return shlex.join(words)
