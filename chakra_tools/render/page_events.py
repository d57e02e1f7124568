"""Choose the events of a page's timeline, within a budget that keeps the page small."""

from __future__ import annotations

import numpy as np

from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW, Role
from chakra_tools.model.tables import Array, is_any_of
from chakra_tools.render.timeline import drawn_rows


def chosen_events(job: Job, drawn: list[int], needed: Array, step_index: int | None, budget: int) -> tuple[Array, int]:
    """Return the rows to draw, in order, and how many events of the `drawn` rank indexes are left out.

    The `needed` rows, which tables link to, are always drawn, and so is one event of each name. Then come communication
    and syncs, and then the longest events.
    """
    nodes = job.nodes
    rows = np.concatenate([drawn_rows(job, index, step_index) for index in drawn])
    rows = rows[~_is_carried(job, rows) & ((nodes.length[rows] > 0) | job.is_comm[rows])]
    is_important = job.is_comm[rows] | is_any_of(nodes.role[rows], Role.SYNC, Role.STALL, Role.ANNOTATION)
    by_importance = rows[np.lexsort((-nodes.length[rows], ~is_important))]
    named = by_importance[np.sort(np.unique(nodes.name[by_importance], return_index=True)[1])]
    named = np.concatenate([named, _of_other_names(job, named, step_index)])[: budget // 4]
    chosen = np.unique(np.concatenate([_with_ancestors(job, needed), named, by_importance[: budget - len(named)]]))
    return chosen, int(np.isin(rows, chosen, invert=True).sum())


def _is_carried(job: Job, rows: Array) -> Array:
    """A batch of transfers has one kernel, and gets one bar."""
    comm_ops = job.comm_ops
    return np.isin(rows, comm_ops.node[(comm_ops.carrier != NO_ROW) & (comm_ops.carrier != comm_ops.node)])


def _of_other_names(job: Job, named: Array, step_index: int | None) -> Array:
    """Return an event for each name that only other ranks have."""
    nodes = job.nodes
    examples = np.full(len(job.nodes.names), NO_ROW)
    is_new = np.ones(len(nodes.names), dtype=bool)
    is_new[nodes.name[named]] = False
    rows = np.flatnonzero(is_new[nodes.name] & ~is_any_of(nodes.role, Role.GAP, Role.END))
    rows = rows if step_index is None else rows[job.steps.of_node[rows] == step_index]
    examples[nodes.name[rows[::-1]]] = rows[::-1]
    of_other_names: Array = examples[examples != NO_ROW]
    return of_other_names


def _with_ancestors(job: Job, rows: Array) -> Array:
    generations = []
    while True:
        generations.append(rows)
        nested = rows[job.nodes.role[rows] != Role.UNKNOWN]
        rows = np.setdiff1d(job.nodes.parent[nested], [NO_ROW])
        if not len(rows):
            return np.concatenate(generations)
