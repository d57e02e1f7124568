"""A collective that is waited for at once runs on its caller's stream."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from chakra_tools.edits.selection import require_our_graphs
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import FILLERS, NO_ROW, TRANSFER_KINDS, EdgeKind, Role
from chakra_tools.model.structure import Waits, nearest
from chakra_tools.model.tables import Array, is_any_of, positions_in, rows_where
from chakra_tools.notes import Notes
from chakra_tools.replay.run import Run
from chakra_tools.replay.schedule import NEVER


def collectives_on_compute_stream(run: Run, chosen: Array, notes: Notes) -> Run:
    job, nodes, edges = run.job, run.job.nodes, run.job.edges
    require_our_graphs(job, "--collectives-on-compute-stream")
    waits, comm_ops = edges.of_kind(EdgeKind.STREAM_WAIT), _awaited_at_once(job, chosen)
    caller = _callers_work(job, waits, job.comm_ops.node[comm_ops])
    comm_ops, caller = comm_ops[caller != NO_ROW], caller[caller != NO_ROW]
    text = "collectives that are waited for at once, moved to their caller's stream"
    notes.count("replaced", "collectives_moved", text, len(comm_ops))
    if not len(comm_ops):
        notes.say("warning", "no_effect", "no collective runs on a stream of its own and is waited for at once")
        return run

    rows, work = job.comm_ops.node[comm_ops], run.timing.work.copy()
    heads = job.stall_before(rows)
    followers = edges.target[waits[positions_in(rows, edges.source[waits]) != NO_ROW]]
    handed_over = np.unique(np.concatenate([heads, followers]))
    waits = waits[positions_in(handed_over, edges.target[waits]) != NO_ROW]
    _drop_host_calls(job, work, comm_ops)
    work[_stalls_held_by_another_stream(job, handed_over)] = 0

    kind, lag, lane, waiter = edges.kind.copy(), run.timing.lag.copy(), nodes.lane.copy(), job.comm_ops.waiter.copy()
    kind[waits] = EdgeKind.PLAIN
    lag[waits] = run.timing.queue_lag[np.searchsorted(nodes.off_host, edges.target[waits])]
    lane[rows] = lane[heads] = nodes.lane[caller]
    waiter[comm_ops] = NO_ROW
    job = job.with_edge_kinds(kind, nodes=replace(nodes, lane=lane), comm_ops=replace(job.comm_ops, waiter=waiter))
    return replace(run, job=job, timing=replace(run.timing, work=work, lag=lag))


def _awaited_at_once(job: Job, chosen: Array) -> Array:
    """The calls with no other launch between them and their wait."""
    nodes, comm_ops = job.nodes, job.comm_ops
    next_launch = np.append(nodes.off_host, len(nodes))[np.searchsorted(nodes.off_host, comm_ops.node, side="right")]
    fits = (comm_ops.issuer != NO_ROW) & (comm_ops.node < comm_ops.waiter) & (comm_ops.waiter <= next_launch)
    fits &= ~is_any_of(nodes.role[comm_ops.node], *FILLERS) & (positions_in(nodes.on_gpu, comm_ops.node) != NO_ROW)
    return np.flatnonzero(
        fits & chosen[nodes.rank_index(comm_ops.node)] & comm_ops.where(lambda c: c.kind not in TRANSFER_KINDS)
    )


def _callers_work(job: Job, waits: Array, rows: Array) -> Array:
    """Work on the stream that each collective waits for, or else on one that waits for it. NO_ROW if there is none."""
    if not len(waits):
        return np.full(len(rows), NO_ROW)
    sources, targets = job.edges.source[waits], job.edges.target[waits]
    by_source = np.argsort(sources, kind="stable")
    before, after = positions_in(targets, job.stall_before(rows)), positions_in(sources[by_source], rows)
    return np.where(before != NO_ROW, sources[before], np.where(after != NO_ROW, targets[by_source[after]], NO_ROW))


def _stalls_held_by_another_stream(job: Job, heads: Array) -> Array:
    nodes, edges = job.nodes, job.edges
    stalls = heads[nodes.role[heads] == Role.STALL]
    into = rows_where(nodes.role[edges.target] == int(Role.STALL)) if len(stalls) else np.zeros(0, np.int32)
    into = into[(positions_in(stalls, edges.target[into]) != NO_ROW) & (edges.kind[into] < int(EdgeKind.ORDER))]
    sources = edges.source[into]
    released = nodes.start[sources] + np.where(nodes.on_host[sources], nodes.duration[sources], nodes.length[sources])
    latest = np.full((2, len(stalls)), NEVER)
    is_wait = (edges.kind[into] == EdgeKind.STREAM_WAIT).astype(int)
    np.maximum.at(latest, (is_wait, np.searchsorted(stalls, edges.target[into])), released)
    found: Array = stalls[latest[1] > latest[0]]
    return found


def _drop_host_calls(job: Job, work: Array, comm_ops: Array) -> None:
    """The wait, and the event calls that hand the collective over to its own stream, cost the host nothing."""
    nodes, waits = job.nodes, Waits(job)
    is_waiter, is_issuer = np.zeros((2, len(nodes) + 1), dtype=bool)  # the spare place answers for NO_ROW
    is_waiter[job.comm_ops.waiter[comm_ops]] = is_issuer[job.comm_ops.issuer[comm_ops]] = True
    waiters, inside = rows_where(is_waiter), rows_where(is_waiter[nodes.parent] & nodes.on_host)
    for rows, around in ((waiters, waiters), (inside, nodes.parent[inside])):
        work[rows] -= waits.part_before(rows, work[rows], nodes.end(around))
    rows = nodes.with_role(Role.EVENT_RECORD, Role.STREAM_WAIT)
    rows = rows[nearest(nodes.parent, nodes.parent[rows], is_issuer.take) != NO_ROW]
    rows = rows[positions_in(_nccls_own(job, rows), rows) == NO_ROW]
    work[rows] -= waits.part_before(rows, work[rows], nodes.end(rows))


def _nccls_own(job: Job, event_calls: Array) -> Array:
    """A record followed by a wait, directly within NCCL's annotation, stays."""
    nodes = job.nodes
    is_around = np.zeros(len(nodes) + 1, dtype=bool)
    parents = nodes.parent[event_calls]
    is_around[parents[nodes.role[parents] == Role.ANNOTATION]] = True
    children = rows_where(is_around[nodes.parent] & nodes.on_host)
    children = children[np.argsort(nodes.parent[children], kind="stable")]
    first, second = children[:-1], children[1:]
    is_pair = (nodes.role[first] == Role.EVENT_RECORD) & (nodes.role[second] == Role.STREAM_WAIT)
    is_pair &= nodes.parent[first] == nodes.parent[second]
    return np.sort(np.concatenate([first[is_pair], second[is_pair]]))
