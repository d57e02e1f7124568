"""A faster or slower device, host or network. A speed of 2 is twice as fast."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from chakra_tools.edits.selection import groups_named, on_chosen_ranks
from chakra_tools.model.job import Job
from chakra_tools.model.tables import Array
from chakra_tools.replay.longest_path import refuse_too_long
from chakra_tools.replay.timing import Timing


def rounded_ns(times: Array) -> Array:
    refuse_too_long(times)
    return np.rint(times).astype(np.int64)


def gpu_speed(job: Job, timing: Timing, chosen: Array, speed: float) -> Timing:
    """Speed up all work on streams. A collective's transfer is the network's work, and stays."""
    rows = on_chosen_ranks(job, chosen, job.nodes.on_gpu)
    work = timing.work.copy()
    lead = timing.lead.copy()
    positions = np.searchsorted(job.nodes.off_host, rows)
    work[rows] = rounded_ns(work[rows] / speed)
    lead[positions] = rounded_ns(lead[positions] / speed)
    return replace(timing, work=work, lead=lead)


def scale_kernels(job: Job, timing: Timing, rows: Array, ratio: Array | float) -> Timing:
    """Multiply kernels' lengths by `ratio`. That includes the part of a kernel that overlapped the one ahead of it."""
    nodes = job.nodes
    work = timing.work.copy()
    hidden = np.maximum(0, nodes.length[rows] - nodes.duration[rows])
    busy = np.maximum(0, work[rows] - timing.lead[np.searchsorted(nodes.off_host, rows)]) + hidden
    work[rows] = np.maximum(0, work[rows] - busy + rounded_ns(busy * ratio))
    return replace(timing, work=work)


def host_speed(job: Job, timing: Timing, chosen: Array, speed: float) -> Timing:
    nodes = job.nodes
    work = timing.work.copy()
    for index in np.flatnonzero(chosen).tolist():
        work[nodes.by_rank[index]] = rounded_ns(work[nodes.by_rank[index]] / speed)
    work[nodes.on_gpu] = timing.work[nodes.on_gpu]
    return replace(timing, work=work)


def network_speed(job: Job, timing: Timing, chosen: Array, speed: float, group: str | None = None) -> Timing:
    """A collective goes at the pace of its slowest link."""
    speeds = np.where(chosen[job.nodes.rank_index(job.comm_ops.node)], speed, 1.0)
    members = job.collectives.comm_op
    speeds[members] = job.collectives.least(speeds[members])
    if group is not None:
        names = groups_named(job, group)
        speeds[~job.comm_ops.where(lambda comm: comm.group in names)] = 1
    return replace(timing, transfer=rounded_ns(timing.transfer / speeds))
