"""The GPUs and the nodes that a job ran on, as far as its graphs tell."""

from __future__ import annotations

from collections import Counter

import numpy as np

from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.machine import gpu_in
from chakra_tools.model.job import Graphs
from chakra_tools.notes import Notes


def gpus_of(graphs: Graphs, notes: Notes) -> list[Gpu | None]:
    """Return each rank's GPU, or None where it is unknown or the rank uses none."""
    lanes = graphs.nodes.lanes
    device = np.full(len(graphs.ranks), -1)
    np.maximum.at(device, lanes.rank_index[~lanes.on_host], lanes.device[~lanes.on_host])
    gpus = []
    for info, device_id, on_host in zip(graphs.infos, device.tolist(), graphs.computes_on_host, strict=True):
        gpu, is_guess = (None, False) if on_host else gpu_in(info.machine, info.devices, device_id)
        if gpu and is_guess:
            text = f"the traced GPU is taken for {gpu.name}, by its SMs and memory; --traced-gpu names another"
            notes.say("guessed", "traced_gpu", text)
        gpus.append(gpu)
    return gpus


def ranks_per_host(graphs: Graphs, world: int) -> int | None:
    """Return None unless the host names show it: all ranks are traced, and they fill their hosts in order."""
    hosts = [info.host_name for info in graphs.infos]
    count = max(Counter(hosts).values())
    in_order = all(host == hosts[rank - rank % count] for rank, host in enumerate(hosts))
    return count if len(hosts) == world and all(hosts) and in_order else None
