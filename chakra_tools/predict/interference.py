"""What work costs in a whole job beyond what it costs alone. A trace has these in its times; a model must add them."""

from __future__ import annotations

from dataclasses import replace
from statistics import NormalDist

import numpy as np

from chakra_tools.hardware.gpu import Gpu
from chakra_tools.model.tables import Array
from chakra_tools.predict.speeds import rounded_ns
from chakra_tools.replay.run import Run

_NCCL_SMS = 16  # an estimate: each of NCCL's channels holds an SM, and large collectives use 8 to 32 of them
_ROUNDS = 3


def slowest_gpu_factor(gpu: Gpu, ranks: int) -> float:
    """A job keeps the pace of its slowest GPU. Return how much slower than the mean that one is likely to be."""
    deviations = NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))  # Blom's formula for the expected maximum
    return 1 + gpu.speed_spread * deviations


def overlap_slowdown(gpu: Gpu) -> float:
    """Return how many times as long a kernel and a collective both take while they run side by side."""
    return gpu.sms / max(gpu.sms / 2, gpu.sms - _NCCL_SMS)


def with_overlap_slowed(run: Run, slowdown: float, moves_data: Array) -> Run:
    """Slower work overlaps with more in turn, so it takes several rounds."""
    job = run.job
    kernels = job.computing
    if not len(kernels) or not moves_data.any():
        return run
    alone = run.timing
    lost_share = 1 - 1 / slowdown  # of the time side by side
    members = job.collectives.comm_op

    for _ in range(_ROUNDS):
        timing = run.timing
        ends = run.schedule().end
        # Each rank gets its own stretch of one time axis, so that one sweep serves them all.
        stretch = int(ends.max()) + 1
        kernel_ends = ends[kernels] + job.nodes.rank_index(kernels).astype(np.int64) * stretch
        comm_ends = ends[job.comm_ops.node] + job.nodes.rank_index(job.comm_ops.node).astype(np.int64) * stretch
        kernel_spans = kernel_ends - timing.work[kernels], kernel_ends
        comm_spans = comm_ends - np.where(moves_data, timing.transfer, 0), comm_ends

        beside_kernels = _covered(comm_spans, by=kernel_spans)
        if not beside_kernels.any():
            break
        beside_kernels[members] = job.collectives.greatest(beside_kernels[members])
        work = alone.work.copy()
        work[kernels] += np.rint(_covered(kernel_spans, by=comm_spans) * lost_share).astype(work.dtype)
        transfer = rounded_ns(alone.transfer + beside_kernels * lost_share)
        run = replace(run, timing=replace(timing, work=work, transfer=transfer))
    return run


def _covered(spans: tuple[Array, Array], by: tuple[Array, Array]) -> Array:
    """Return for how long each span runs beside at least one of the others."""
    times = np.concatenate(by)
    order = np.argsort(times, kind="stable")
    running = np.cumsum(np.repeat([1, -1], len(by[0]))[order])
    times = times[order]
    busy_until = np.append(0, np.cumsum(np.diff(times) * (running[:-1] > 0)))
    start, end = spans
    covered: Array = np.interp(end, times, busy_until) - np.interp(start, times, busy_until)
    return covered
