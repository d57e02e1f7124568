"""Starter configuration files for ASTRA-sim, and the command that runs its analytical backend on them."""

from __future__ import annotations

import json
import os
import shlex
from pathlib import Path
from typing import Any

from chakra_tools.errors import ChakraError
from chakra_tools.et.astra.lowering import ESTIMATED
from chakra_tools.et.astra.network import USUAL_CHUNKS, Dimension, NetworkFit, dimensions_for, split_in_two, traffic_of
from chakra_tools.et.astra.ns3.files import add_ns3_files, ns3_flags, ns3_folder, ns3_network
from chakra_tools.et.job_files import groups_path
from chakra_tools.files import Batch, PathLike
from chakra_tools.hardware.cluster import UNSPECIFIED, Cluster, gpu_in, network_of
from chakra_tools.hardware.collective_time import Network
from chakra_tools.job.comm import Groups
from chakra_tools.job.info import Info
from chakra_tools.job.ranks.view import JobView, by_job, world_size
from chakra_tools.notes import Notes

PROGRAM = "AstraSim_Analytical_Congestion_Unaware"
_USUAL_OPEN_FILES = 1000
_USUAL_TFLOPS = 312
_USUAL_MEMORY_BANDWIDTH = 1600


def network_path(prefix: PathLike) -> Path:
    return Path(f"{os.fspath(prefix)}.network.yml")


def system_path(prefix: PathLike) -> Path:
    return Path(f"{os.fspath(prefix)}.system.json")


def network_meant_by(info: Info, cluster: Cluster = UNSPECIFIED) -> Network:
    """Return the network that a graph's times hold for, or that it was converted for. `cluster` overrules both."""
    machine = info.machine
    gpu, _ = gpu_in(machine, info.devices)
    # Each merged job may hold for a cluster of its own, and `planned` is the one that they share.
    recorded = machine.planned.over(machine.cluster) if info.account.merged else machine.cluster.over(machine.planned)
    network = network_of(machine.network_gpu or gpu, cluster.over(recorded))
    if machine.link_speed == 1:
        return network
    return network._replace(intra=network.intra * machine.link_speed, inter=network.inter * machine.link_speed)


def system_settings(info: Info, dimensions: int, chunks: int, all_to_all: str) -> dict[str, Any]:
    """Return the contents of a system file for the graph's GPU."""
    gpu, _ = gpu_in(info.machine, info.devices)
    return {
        "scheduling-policy": "LIFO",
        "endpoint-delay": 10,
        "active-chunks-per-dimension": 1,
        "preferred-dataset-splits": chunks,
        **{f"{name}-implementation": ["ring"] * dimensions for name in ("all-reduce", "all-gather", "reduce-scatter")},
        "all-to-all-implementation": [all_to_all] * dimensions,
        "collective-optimization": "localBWAware",
        "local-mem-bw": _memory_bandwidth(info),
        "boost-mode": 0,
        "replay-only": 0,
        "roofline-enabled": 0,
        "peak-perf": gpu.tflops.get("float16", max(gpu.tflops.values(), default=0)) if gpu else _USUAL_TFLOPS,
        "trace-enabled": 0,
    }


def _memory_bandwidth(info: Info) -> int:
    gpu, _ = gpu_in(info.machine, info.devices)
    return round(gpu.memory_bandwidth) if gpu else _USUAL_MEMORY_BANDWIDTH


def _own_networks(view: JobView) -> dict[int, Network]:
    """Return the network of each rank of merged jobs. Their GPUs, and so their nodes' links, may differ."""
    networks = {}
    for job in by_job(view):
        info = next(iter(job.values())).info
        if info.account.merged:
            networks.update(dict.fromkeys(job, network_meant_by(info)))
    return networks


def require_like_nodes(view: JobView) -> None:
    """Refuse merged jobs whose nodes have different links, since ns-3's files have one speed for them."""
    if len({network.intra for network in _own_networks(view).values()}) > 1:
        cause = "The merged jobs' GPUs have different links within a node, and ns-3's files have one speed for those."
        raise ChakraError(cause, "Give --intra-node-bandwidth, or move the jobs to one GPU before merging them.")


def _dimensions(
    view: JobView, groups: Groups, network: Network, memory_bandwidth: float, notes: Notes
) -> tuple[list[Dimension], bool]:
    """Return the real links if ASTRA-sim would time the job well on them, and else fitted ones. Tell which."""
    ranks = world_size(view)
    traffic = traffic_of(view, groups, ranks)
    on_real_links = Notes()
    dimensions = dimensions_for(ranks, network, traffic, on_real_links)
    if groups and len(dimensions) == 1:
        dimensions = split_in_two(dimensions[0], on_real_links)

    infos = [rank_view.info for rank_view in view.values()]
    longest_or_shortest = min if infos[0].account.merged else max  # the shortest of merged jobs feels an error most
    window_us = longest_or_shortest(info.profiled or 0 for info in infos) / 1000
    # A size that our model estimated gives the measured time only in a network that agrees with that model.
    has_estimates = any(comm.simulated.stand_in == ESTIMATED for rank in view.values() for comm in rank.comm_ops)
    may_differ = bool(groups or ranks > network.gpus_per_node or has_estimates or network.topology)
    can_fit = len(view) == ranks and window_us > 0 and may_differ
    fit = NetworkFit(ranks, network, traffic, memory_bandwidth, _own_networks(view)) if can_fit else None
    if fit is None or fit.is_close(dimensions, window_us):
        notes.add(on_real_links)
        return dimensions, False

    dimensions = fit.best(needs_two_dimensions=bool(groups))
    if groups and len(dimensions) == 1:
        dimensions = split_in_two(dimensions[0], notes)
    text = "the network file has the bandwidths that the job's groups attain, in place of those of the links"
    notes.say("replaced", "network_laid_out", text)
    fit.note_errors(dimensions, window_us, notes)
    return dimensions, True


def add_starter_files(batch: Batch, prefix: PathLike, view: JobView, groups: Groups, notes: Notes) -> str:
    """Add files that describe the machine that the graphs record. Return the command that runs them."""
    info = next(iter(view.values())).info
    ranks = world_size(view)
    network_meant = network_meant_by(info)
    dimensions, is_fitted = _dimensions(view, groups, network_meant, _memory_bandwidth(info), notes)
    counts, bandwidths, latencies = ([*map(str, column)] for column in zip(*dimensions, strict=True))
    network = (
        f"topology: [ {', '.join(['Switch'] * len(dimensions))} ]\n"
        f"npus_count: [ {', '.join(counts)} ]\n"
        f"bandwidth: [ {', '.join(bandwidths)} ]  # GB/s\n"
        f"latency: [ {', '.join(latencies)} ]  # ns\n"
    )
    if is_fitted:
        network += (
            f"# These are fitted to what the job's groups attain. The links have {network_meant.intra:g} GB/s within "
            f"nodes of {network_meant.gpus_per_node}, and {network_meant.inter:g} between them.\n"
        )
    # Here "direct" would send to all peers at once, each at full speed.
    system = system_settings(info, len(dimensions), 1 if is_fitted else USUAL_CHUNKS, all_to_all="direct1")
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
    if groups:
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
    if len(view) == ranks > 1 and (network_meant.topology or ns3_folder(prefix).is_dir()):
        _add_ns3_folder(batch, prefix, view, groups, network_meant, ranks, notes)
    return shlex.join(words)


def _add_ns3_folder(
    batch: Batch, prefix: PathLike, view: JobView, groups: Groups, network: Network, ranks: int, notes: Notes
) -> None:
    """Add the files with which ns-3 runs the graphs as they are, by ASTRA-sim's own algorithms."""
    folder = ns3_folder(prefix)
    info = next(iter(view.values())).info
    try:
        require_like_nodes(view)
        files = ns3_network(network, ranks)
    except ChakraError as error:
        earlier = f" Those in {folder} are of an earlier job." if folder.is_dir() else ""
        notes.say("left out", "ns3_files", f"the files for ns-3. {error.cause}{earlier}".rstrip("."))
        return
    # With several dimensions, a subgroup's all-to-all would travel round a ring.
    per_node = network.gpus_per_node
    is_in_order = not network.topology or network.topology.placement == "ordered"
    has_levels = is_in_order and not groups and 1 < per_node < ranks and ranks % per_node == 0
    dimensions = [per_node, ranks // per_node] if has_levels else [ranks]
    workload = os.path.join(os.pardir, os.path.basename(prefix))
    flags = ns3_flags(workload, os.fspath(groups_path(workload)) if groups else None)
    system = system_settings(info, len(dimensions), USUAL_CHUNKS, all_to_all="direct")
    add_ns3_files(batch, folder, files, system, dimensions, flags, open_files=ranks)
    if network.topology:
        text = f"the network file cannot hold the cluster's switches; {folder} has the real links, for ns-3"
        notes.say("left out", "switches_in_ns3", text)
