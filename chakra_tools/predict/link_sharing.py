"""Calls that use one link at once share it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chakra_tools.model.job import Job
from chakra_tools.model.kinds import CPU_DEVICE, NO_ROW
from chakra_tools.model.tables import Array
from chakra_tools.predict.speeds import rounded_ns
from chakra_tools.replay.run import Run
from chakra_tools.replay.schedule import StartTimes

_MOST_ROUNDS, _SETTLED = 12, 0.002


class Links(NamedTuple):
    """For each call."""

    crosses_nodes: Array  # whether its network card bounds it, rather than its node's own links
    load: Array  # the share of its time for which it fills that link


def slowdowns(run: Run, links: Links) -> Array:
    """For each call: how many times as long it takes as it would alone. A link carries both directions at once."""
    job, transfer = run.job, run.timing.transfer
    found = np.ones(len(transfer))
    if _one_at_a_time(job):
        return found
    end = run.replayer(run.timing).ends(StartTimes(job.offsets), job.comm_ops.node).astype(float)
    apart = (2 * job.nodes.rank_index(job.comm_ops.node) + links.crosses_nodes) * (
        end.max() + 1
    )  # one axis for all links
    for other_way in ("recv", "send"):
        own = (transfer > 0) & np.array([comm.kind != other_way for comm in job.comm_ops.records])
        if own.any():
            found[own] = np.maximum(
                found[own], _crowding((end + apart - transfer)[own], (end + apart)[own], links.load[own])
            )
    found[job.collectives.comm_op] = -job.collectives.least(-found[job.collectives.comm_op])
    return found


def _one_at_a_time(job: Job) -> bool:
    """So it is where each rank has one stream for its calls, and batches none."""
    lanes = np.unique(job.nodes.lane[job.comm_ops.node])
    on_streams = (job.nodes.lanes.device[lanes] != CPU_DEVICE).all() and (job.comm_ops.carrier == NO_ROW).all()
    return bool(on_streams) and len(np.unique(job.nodes.lanes.rank_index[lanes])) == len(lanes)


def _crowding(start: Array, end: Array, load: Array) -> Array:
    times = np.concatenate([start, end])
    order = np.argsort(times, kind="stable")
    demand = np.cumsum(np.concatenate([load, -load])[order])
    progress = np.empty(len(times))
    progress[order] = np.append(0, np.cumsum(np.diff(times[order]) / np.maximum(1, demand[:-1])))
    made = progress[len(start) :] - progress[: len(start)]
    found: Array = np.maximum(1, np.round((end - start) / np.maximum(made, 1e-3), 6))
    return found


def with_shared_links(run: Run, links: Links, already: Array) -> Run:
    """`already` is the slowdown that the transfers hold. Longer calls overlap anew, so it takes several rounds."""
    alone, current = run.timing.transfer / already, already
    for turn in range(_MOST_ROUNDS):
        wanted = slowdowns(run, links)
        if np.allclose(wanted, current, rtol=_SETTLED):
            break
        current = wanted if turn < _MOST_ROUNDS // 2 else (wanted + current) / 2  # or two states may alternate
        run = replace(run, timing=replace(run.timing, transfer=rounded_ns(alone * current)))
    return run
