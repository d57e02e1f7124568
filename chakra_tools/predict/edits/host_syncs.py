"""Remove what stops the host: its syncs with the device, and its one-off pauses."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.job.job import Job
from chakra_tools.job.kinds import NO_ROW, EdgeKind
from chakra_tools.job.replay.rank_work import find_pauses
from chakra_tools.job.replay.run import Run
from chakra_tools.job.structure import Waits, host_syncs, nearest
from chakra_tools.job.tables import positions_in
from chakra_tools.notes import Notes
from chakra_tools.patterns import pattern
from chakra_tools.predict.edits.selection import on_chosen_ranks, require_our_graphs
from chakra_tools.predict.speeds import rounded_ns


def no_host_syncs(run: Run, chosen: Array, regex: str, notes: Notes) -> Run:
    """Return the run without the host's waits for the GPU.

    `regex` is searched for in the name of each blocking call, and of each operator around it.
    """
    job = run.job
    nodes = job.nodes
    require_our_graphs(job, "--no-host-syncs")
    name_matches = nodes.names_where(pattern(regex).search)
    syncs = on_chosen_ranks(job, chosen, host_syncs(job))
    syncs = syncs[nearest(nodes.parent, syncs, lambda around: name_matches[nodes.name[around]]) != NO_ROW]
    notes.count("replaced", "host_syncs_removed", "host syncs, by calls that do not block", len(syncs))
    if not len(syncs):
        which = f" that matches {regex!r}" if regex else ""
        notes.say("warning", "no_effect", f"--no-host-syncs found no host sync{which}")
        return run

    # The call's own time after the wait goes too. What follows the call stays.
    work = run.timing.work.copy()
    after_the_wait = nodes.end(syncs) - Waits(job).busy_from(syncs)
    work[syncs] -= np.clip(after_the_wait, 0, work[syncs])
    return replace(run, job=without_edges(job, EdgeKind.HOST_WAIT, syncs), timing=replace(run.timing, work=work))


def no_host_pauses(run: Run, chosen: Array, notes: Notes) -> Run:
    """Return the run without the host's one-off pauses. Earlier changes have scaled each like the rest of its node."""
    job = run.job
    require_our_graphs(job, "--no-host-pauses")
    pauses = find_pauses(job, Waits(job))
    is_chosen = chosen[job.nodes.rank_index(pauses.row)]
    rows = pauses.row[is_chosen]
    notes.count("left out", "host_pauses_removed", "one-off pauses of the host, in all steps", len(rows))
    if not len(rows):
        notes.say("warning", "no_effect", "--no-host-pauses found no pause")
    work = run.timing.work.copy()
    work[rows] = rounded_ns(work[rows] * np.maximum(0, 1 - pauses.length[is_chosen] / job.nodes.duration[rows]))
    return replace(run, timing=replace(run.timing, work=work))


def without_edges(job: Job, kind: EdgeKind, targets: Array) -> Job:
    """Remove the edges of that kind into `targets`, which must be sorted."""
    edges = job.edges.of_kind(kind)
    kinds = job.edges.kind.copy()
    kinds[edges[positions_in(targets, job.edges.target[edges]) != NO_ROW]] = EdgeKind.REMOVED
    return job.with_edge_kinds(kinds)
