"""A host node lasts until its thread's next event. Whose time is that, and when is it in a replay?"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import NO_ROW, Role
from chakra_tools.model.structure import Waits, nearest
from chakra_tools.model.tables import Array, is_any_of
from chakra_tools.replay.schedule import Schedule


class Pieces(NamedTuple):
    """Stretches of host nodes, each within one innermost event."""

    place: Array  # among the nodes that were split
    owner: Array  # that event's row; NO_ROW outside all events
    start: Array  # as shares of the node's duration
    end: Array


def split_by_owner(graphs: Graphs, waits: Waits, rows: Array) -> Pieces:
    """An operator's time after or between its children is its own, whichever node carries it."""
    nodes = graphs.nodes
    owner = nearest(graphs.previous, rows, lambda at: ~is_any_of(nodes.role[at], Role.GAP, Role.WAIT))
    first, length = waits.busy_from(rows), np.maximum(nodes.duration[rows], 1)
    last = np.where(nodes.duration[rows] == 0, first, first + length)  # a node of no measured time is all its own
    place, cursor = np.arange(len(rows)), first
    pieces: list[list[Array]] = []
    while len(place) or not pieces:
        is_last = (owner == NO_ROW) | (nodes.end(owner) >= last[place]) | (nodes.role[owner] == Role.UNKNOWN)
        stop = np.where(is_last, first[place] + length[place], np.maximum(cursor, nodes.end(owner)))
        shares = ((time - first[place]) / length[place] for time in (cursor, stop))
        pieces.append([column[stop > cursor] for column in (place, owner, *shares)])
        place, cursor, owner = place[~is_last], stop[~is_last], nodes.parent[owner[~is_last]]
    return Pieces(*map(np.concatenate, zip(*pieces, strict=True)))


def times_of(schedule: Schedule, rows: Array, pieces: Pieces) -> tuple[Array, Array]:
    """When each piece of these nodes starts and ends."""
    work, end = schedule.timing.work[rows[pieces.place]], schedule.end[rows[pieces.place]]
    start, stop = (end - work + np.rint(work * share).astype(np.int64) for share in (pieces.start, pieces.end))
    return start, stop


def replayed_time(schedule: Schedule, waits: Waits, holders: Array, times: Array) -> Array:
    """Measured times in a replay: each stays at its share of the host node that holds it."""
    duration = schedule.graphs.nodes.duration[holders]
    left = np.clip(waits.busy_from(holders) + duration - times, 0, duration) / np.maximum(duration, 1)
    found: Array = schedule.end[holders] - np.rint(schedule.timing.work[holders] * left).astype(np.int64)
    return found
