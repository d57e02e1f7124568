"""ASTRA-sim's own run of a job, from its log."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from chakra_tools.astra.log import read_log
from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.notes import Notes
from chakra_tools.replay.longest_path import LONGEST
from chakra_tools.replay.schedule import NEVER, Schedule, StartTimes
from chakra_tools.replay.timing import timing_of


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
    transfer = work[comm_ops]
    work[comm_ops] = 0
    release = StartTimes(np.zeros_like(job.offsets))
    return Schedule(
        job, job.collectives, timing_of(job, work, transfer), release=release, end=end, arrival=start[comm_ops]
    )
