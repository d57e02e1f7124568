"""ASTRA-sim's own run of a job, from its log."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from chakra_tools.astra.log import read_log
from chakra_tools.astra.runnable import agreed
from chakra_tools.astra.slots import astra_collectives
from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.model.job import Graphs, Job
from chakra_tools.model.kinds import NO_ROW, EdgeKind
from chakra_tools.model.tables import Array
from chakra_tools.notes import Notes
from chakra_tools.replay.longest_path import LONGEST
from chakra_tools.replay.retiming import as_measured
from chakra_tools.replay.schedule import NEVER, Schedule, StartTimes
from chakra_tools.replay.timing import measured_timing, timing_of


def logged_schedule(job: Job, log: PathLike, notes: Notes) -> Schedule:
    """Return the log as a schedule. A node that is not in the log ends at NEVER."""
    by_rank = defaultdict(list)
    indexes = {rank: index for index, rank in enumerate(job.ranks)}
    for node in read_log(log, notes):
        if max(node.start, node.end) >= LONGEST or node.id >> 64:
            raise ChakraError(f"{log} has a tick or an id that is out of range.", "Give ASTRA-sim's log/log.log.")
        by_rank[node.rank].append(node)
    start, end = np.full((2, len(job.nodes)), NEVER)
    for rank, logged in by_rank.items():
        rows = job.nodes.rows_of(indexes[rank], [node.id for node in logged]) if rank in indexes else np.array([NO_ROW])
        if rows.min() == NO_ROW:
            cause = f"{log} is not of these graphs: they have no node {logged[rows.argmin()].id} on rank {rank}."
            raise ChakraError(cause, "Check the prefix.")
        start[rows] = [node.start for node in logged]
        end[rows] = [node.end for node in logged]
    notes.count("left out", "not_in_log", "nodes that are not in the log", int((end == NEVER).sum()))
    work = end - start
    comm_ops = job.comm_ops.node
    transfer = work[comm_ops] if (end == NEVER).any() else _transfers(job, start[comm_ops], end[comm_ops])
    work[comm_ops] = 0
    release = StartTimes(np.zeros_like(job.offsets))
    return Schedule(
        job, job.collectives, timing_of(job, work, transfer), release=release, end=end, arrival=start[comm_ops]
    )


def _transfers(job: Job, arrival: Array, end: Array) -> Array:
    """A comm op's time in the log includes its waiting for the members that it needs."""
    collectives = astra_collectives(job)
    of_members = arrival[collectives.comm_op]
    is_send = collectives.last_needed == collectives.first[collectives.of_member]
    all_there = arrival.copy()
    all_there[collectives.comm_op] = np.where(is_send, of_members, collectives.greatest(of_members))
    transfer: Array = np.maximum(0, end - all_there)
    return transfer


def logged_graphs(job: Job, logged: Schedule) -> Graphs:
    """Return the run as graphs. Ours have no slots, so a node's wait for one becomes a part of it."""
    nodes = job.nodes
    edges = job.edges
    ready = np.where(nodes.parent == NO_ROW, 0, logged.end[nodes.parent])
    in_force = edges.kind < int(EdgeKind.ORDER)
    np.maximum.at(ready, edges.target[in_force], logged.end[edges.source[in_force]])
    slot_wait = np.maximum(0, logged.start(np.arange(len(nodes))) - ready)
    own_lead = np.minimum(measured_timing(job).lead, logged.timing.work[nodes.off_host])
    timing = replace(logged.timing, work=logged.timing.work + slot_wait, lead=own_lead + slot_wait[nodes.off_host])
    return agreed(as_measured(job, replace(logged, timing=timing), [*job.changes, "as ASTRA-sim ran it"]), Notes())
