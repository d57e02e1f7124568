"""Choose the events of a page's timeline, within a budget that keeps the page small."""

from __future__ import annotations

import numpy as np

from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW, Role
from chakra_tools.model.tables import Array, is_any_of
from chakra_tools.render.timeline import drawn_rows


def chosen_events(job: Job, drawn: list[int], needed: Array, place: int | None, budget: int) -> tuple[Array, int]:
    """The rows, in order, and how many events of the `drawn` rank indexes are left out.

    What tables lead to is always there, and so is one event of each name. Then come calls and syncs, and the longest.
    """
    nodes = job.nodes
    rows = np.concatenate([drawn_rows(job, index, place) for index in drawn])
    rows = rows[~_is_carried(job, rows) & ((nodes.length[rows] > 0) | job.is_comm[rows])]
    is_sought = job.is_comm[rows] | is_any_of(nodes.role[rows], Role.SYNC, Role.STALL, Role.ANNOTATION)
    by_worth = rows[np.lexsort((-nodes.length[rows], ~is_sought))]
    named = by_worth[np.sort(np.unique(nodes.name[by_worth], return_index=True)[1])]
    named = np.concatenate([named, _of_other_names(job, named, place)])[: budget // 4]
    kept = np.unique(np.concatenate([_with_ancestors(job, needed), named, by_worth[: budget - len(named)]]))
    return kept, int(np.isin(rows, kept, invert=True).sum())


def _is_carried(job: Job, rows: Array) -> Array:
    """A batch of transfers has one kernel, and gets one bar."""
    calls = job.comm_ops
    return np.isin(rows, calls.node[(calls.carrier != NO_ROW) & (calls.carrier != calls.node)])


def _of_other_names(job: Job, named: Array, place: int | None) -> Array:
    """An event of each name that only other ranks have."""
    nodes = job.nodes
    examples = np.full(len(job.nodes.names), NO_ROW)
    is_new = np.ones(len(nodes.names), dtype=bool)
    is_new[nodes.name[named]] = False
    rows = np.flatnonzero(is_new[nodes.name] & ~is_any_of(nodes.role, Role.GAP, Role.END))
    rows = rows if place is None else rows[job.steps.of_node[rows] == place]
    examples[nodes.name[rows[::-1]]] = rows[::-1]
    of_other_names: Array = examples[examples != NO_ROW]
    return of_other_names


def _with_ancestors(job: Job, rows: Array) -> Array:
    found = [rows]
    while len(rows := np.setdiff1d(job.nodes.parent[rows[job.nodes.role[rows] != Role.UNKNOWN]], [NO_ROW])):
        found.append(rows)
    return np.concatenate(found)
