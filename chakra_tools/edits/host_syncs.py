"""The host no longer blocks on the device."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from chakra_tools.analysis.candidates import only
from chakra_tools.edits.selection import on_chosen_ranks, require_our_graphs
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW, EdgeKind
from chakra_tools.model.structure import Waits, host_syncs, nearest
from chakra_tools.model.tables import Array, positions_in
from chakra_tools.notes import Notes
from chakra_tools.patterns import pattern
from chakra_tools.replay.run import Run


def no_host_syncs(run: Run, chosen: Array, regex: str, notes: Notes) -> Run:
    """`regex` is searched for in the name of the blocking call and of each operator around it."""
    job, nodes = run.job, run.job.nodes
    require_our_graphs(job, "--no-host-syncs")
    wanted, rows = nodes.names_where(pattern(regex).search), on_chosen_ranks(job, chosen, host_syncs(job))
    rows = rows[nearest(nodes.parent, rows, lambda around: wanted[nodes.name[around]]) != NO_ROW]
    notes.count("replaced", "host_syncs_removed", "host syncs, by calls that do not block", len(rows))
    if not len(rows):
        notes.say(
            "warning", "no_effect", f"--no-host-syncs found no host sync{f' that matches {only!r}' if regex else ''}"
        )
        return run
    # The call's own time after the wait goes too; what follows the call stays.
    work = run.timing.work.copy()
    work[rows] -= np.clip(nodes.end(rows) - Waits(job).busy_from(rows), 0, work[rows])
    return replace(run, job=without_edges(job, EdgeKind.HOST_WAIT, rows), timing=replace(run.timing, work=work))


def without_edges(job: Job, kind: EdgeKind, targets: Array) -> Job:
    """`targets` must be sorted."""
    edges, kinds = job.edges.of_kind(kind), job.edges.kind.copy()
    kinds[edges[positions_in(targets, job.edges.target[edges]) != NO_ROW]] = EdgeKind.REMOVED
    return job.with_edge_kinds(kinds)
