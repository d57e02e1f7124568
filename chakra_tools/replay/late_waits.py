"""A CPU backend's send or receive is recorded until the wait for it returns, which can be long after it was done."""

from __future__ import annotations

import numpy as np

from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW, Role
from chakra_tools.model.structure import Waits
from chakra_tools.model.tables import Array

_SURELY_BLOCKED = 1_000_000  # nanoseconds; a shorter wait may be only Python


def end_when_done(job: Job, work: Array, transfer: Array) -> None:
    """Shorten such transfers, in place. What their wait took beyond that becomes the host's own time."""
    nodes = job.nodes
    pairs = _cpu_transfers(job)
    if not pairs.size:
        return

    # Each of these has a row for the sends and a row for the receives.
    rows = job.comm_ops.node[pairs]
    waiters = job.comm_ops.waiter[pairs]
    rank_start = job.offsets[nodes.rank_index(rows)]
    end = rank_start + nodes.end(rows)
    start = end - transfer[pairs]
    wait_start = rank_start + _wait_starts(job, waiters.ravel()).reshape(rows.shape)
    wait_start = np.where(waiters == NO_ROW, end, wait_start)

    # The recorded end is the true one only if the host was already waiting by then.
    send_end, receive_end = end
    receive_start = start[1]
    is_send_end_true, is_receive_end_true = (wait_start <= receive_start) | (end - wait_start > _SURELY_BLOCKED)
    sizes = np.array([max(1, job.comm_ops.records[row].bytes) for row in pairs[0].tolist()], dtype=float)
    longest_possible = np.maximum(0, end.min(axis=0) - receive_start)
    usual = _usual_times(sizes, longest_possible, is_receive_end_true | is_send_end_true)
    estimate = np.where(is_send_end_true, longest_possible, np.minimum(longest_possible, usual))
    received = np.where(is_receive_end_true, receive_end, receive_start + estimate)
    done = np.clip(np.stack([np.minimum(send_end, received), received]), start, end)

    transfer[pairs] = done - start
    host_ns = np.maximum(end, wait_start) - np.maximum(done, wait_start)
    has_waiter = waiters != NO_ROW
    np.add.at(work, waiters[has_waiter], host_ns[has_waiter])


def _cpu_transfers(job: Job) -> Array:
    """Return the comm ops of a CPU backend's transfers, as a row of sends and a row of receives."""
    first = job.collectives.first[:-1]
    pairs = job.collectives.comm_op[np.stack([first, first + 1])]
    # A lowered all-to-all has the span of the whole collective, which does end when it is done.
    is_send = job.comm_ops.where(lambda comm: comm.kind == "send" and not comm.is_from_all_to_all)
    pairs = pairs[:, is_send[pairs[0]]]
    are_spans = (job.nodes.role[job.comm_ops.node[pairs]] == Role.SPAN).all(axis=0)
    cpu_pairs: Array = pairs[:, are_spans]
    return cpu_pairs


def _wait_starts(job: Job, waiters: Array) -> Array:
    """Return when each wait started. Of waits in a row, each starts when the one before it has ended."""
    before = job.previous[waiters]
    ended = Waits(job).busy_from(before) + job.nodes.duration[before]
    return np.where(before == NO_ROW, job.nodes.start[waiters], np.maximum(job.nodes.start[waiters], ended))


def _usual_times(sizes: Array, times: Array, is_seen: Array) -> Array:
    """Return the median time of the transfers of the nearest size whose end was seen, or else the shortest time."""
    if not is_seen.any():
        return np.full(len(sizes), times.min())
    seen_sizes = np.unique(sizes[is_seen])
    medians = np.array([np.median(times[is_seen & (sizes == size)]) for size in seen_sizes])
    nearest = np.searchsorted(np.sqrt(seen_sizes[1:] * seen_sizes[:-1]), sizes)
    usual_times: Array = (
        np.rint(medians[nearest] * np.maximum(1, sizes / seen_sizes[nearest])).clip(max=times).astype(np.int64)
    )
    return usual_times
