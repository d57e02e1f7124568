"""A CPU backend's send or receive is recorded until the wait for it returns, which can be long after it was done."""

from __future__ import annotations

import numpy as np

from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW, Role
from chakra_tools.model.structure import Waits
from chakra_tools.model.tables import Array

_SURELY_BLOCKED = 1_000_000  # nanoseconds; a shorter wait may be only Python


def end_when_done(job: Job, work: Array, transfer: Array) -> None:
    """Shorten such transfers, in place. What their wait took beyond that is the host's own time."""
    nodes, comm_ops, first = job.nodes, job.comm_ops, job.collectives.first[:-1]
    pairs = job.collectives.comm_op[np.stack([first, first + 1])]
    # A lowered all-to-all's span is the whole call's, which ends when it is done.
    is_send = comm_ops.where(lambda comm: comm.kind == "send" and not comm.is_from_all_to_all)
    pairs = pairs[:, is_send[pairs[0]]]
    pairs = pairs[:, (nodes.role[comm_ops.node[pairs]] == Role.SPAN).all(axis=0)]
    if not pairs.size:
        return
    rows, waiters = comm_ops.node[pairs], comm_ops.waiter[pairs]
    zero = job.offsets[nodes.rank_index(rows)]
    end = zero + nodes.end(rows)
    began = end - transfer[pairs]
    awaited = np.where(waiters == NO_ROW, end, zero + _wait_starts(job, waiters.ravel()).reshape(rows.shape))
    # A receive is done no sooner than its send. It shows when only if it was waiting by then.
    is_seen = (awaited[1] <= began[1]) | (end[1] - awaited[1] > _SURELY_BLOCKED)
    is_sent_seen = (awaited[0] <= began[0]) | (end[0] - awaited[0] > _SURELY_BLOCKED)
    sizes = np.array([max(1, comm_ops.records[comm].bytes) for comm in pairs[0].tolist()], dtype=float)
    bound = np.maximum(0, end.min(axis=0) - began[1])
    usual = _usual_times(sizes, bound, is_seen | is_sent_seen)
    received = np.where(is_seen, end[1], began[1] + np.where(is_sent_seen, bound, np.minimum(bound, usual)))
    done = np.clip(np.stack([np.minimum(end[0], received), received]), began, end)
    transfer[pairs] = done - began
    has_waiter = waiters != NO_ROW
    np.add.at(work, waiters[has_waiter], (np.maximum(end, awaited) - np.maximum(done, awaited))[has_waiter])


def _wait_starts(job: Job, waiters: Array) -> Array:
    """Of waits in a row, each starts when the one before it has ended."""
    before = job.previous[waiters]
    ended = Waits(job).busy_from(before) + job.nodes.duration[before]
    return np.where(before == NO_ROW, job.nodes.start[waiters], np.maximum(job.nodes.start[waiters], ended))


def _usual_times(sizes: Array, times: Array, is_seen: Array) -> Array:
    """The median of the transfers of the nearest size whose end was seen; with none, of the quickest of all."""
    if not is_seen.any():
        return np.full(len(sizes), times.min())
    known = np.unique(sizes[is_seen])
    medians = np.array([np.median(times[is_seen & (sizes == size)]) for size in known])
    nearest = np.searchsorted(np.sqrt(known[1:] * known[:-1]), sizes)
    found: Array = np.rint(medians[nearest] * np.maximum(1, sizes / known[nearest])).clip(max=times).astype(np.int64)
    return found
