"""One-off pauses of the host, which must not pass for the cost of the operator that they fell in."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from chakra_tools.hardware.profiler import IDLE_OPERATORS
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW, Role
from chakra_tools.model.structure import Waits
from chakra_tools.model.tables import Array, positions_in, rows_where
from chakra_tools.replay.host_time import split_by_owner

PAUSE = "[host pause]"
GARBAGE_COLLECTION = "[garbage collection]"
_SHORTEST_NS = 1_000_000
_TIMES_THE_USUAL = 20
_FEWEST_ALIKE = 5


class Pauses(NamedTuple):
    """Each is the stretch of one host node that lies within one event. They are in order of `row`."""

    row: Array  # the node
    owner: Array  # the event, or NO_ROW outside all events
    length: Array
    is_collection: Array  # `capture` recorded a garbage collection there

    def index_of(self, rows: Array, owners: Array) -> Array:
        """Return which pause each stretch is, or NO_ROW."""
        index = positions_in(self.row, rows)
        return np.where(np.append(self.owner, NO_ROW)[index] == owners, index, NO_ROW)

    def name_of(self, index: int) -> str:
        return GARBAGE_COLLECTION if self.is_collection[index] else PAUSE


def find_pauses(job: Job, waits: Waits) -> Pauses:
    nodes = job.nodes
    long_rows = rows_where(nodes.duration >= _SHORTEST_NS)
    long_rows = long_rows[nodes.on_host[long_rows] & job.is_ours[nodes.rank_index(long_rows)]]

    # Of each long node, only its longest stretch counts.
    pieces = split_by_owner(job, waits, long_rows)
    share = pieces.end - pieces.start
    order = np.lexsort((-share, pieces.place))
    longest = order[np.unique(pieces.place[order], return_index=True)[1]]
    rows = long_rows[pieces.place[longest]]
    owners = pieces.owner[longest]
    start = waits.busy_from(rows) + np.rint(nodes.duration[rows] * pieces.start[longest]).astype(np.int64)
    length = np.rint(nodes.duration[rows] * share[longest]).astype(np.int64)

    is_collection = 2 * _time_collecting(job, rows, start, start + length) > length
    is_pause = (length >= _SHORTEST_NS) & (is_collection | _stands_out(job, owners, length))
    return Pauses(rows[is_pause], owners[is_pause], length[is_pause], is_collection[is_pause])


def _time_collecting(job: Job, rows: Array, start: Array, end: Array) -> Array:
    """Return how much of each stretch lies within the garbage collections that `capture` recorded."""
    overlap = np.zeros(len(rows), np.int64)
    bounds = np.searchsorted(rows, job.nodes.first)
    for rank_index, info in enumerate(job.infos):
        of_rank = slice(bounds[rank_index], bounds[rank_index + 1])
        for since_epoch, length in info.profiling.collections:
            began = since_epoch - (info.origin or 0)
            inside = np.minimum(end[of_rank], began + length) - np.maximum(start[of_rank], began)
            overlap[of_rank] += np.maximum(0, inside)
    return overlap


def _stands_out(job: Job, owners: Array, length: Array) -> Array:
    """Tell for each stretch whether it is far longer than the calls of its operator on the same shapes.

    An operator that is as long in most steps of most ranks is really that slow, unless it does no work at all.
    """
    nodes = job.nodes
    stands_out = np.zeros(len(owners), dtype=bool)
    is_operator = (owners != NO_ROW) & (nodes.role[owners] == Role.OPERATOR)
    is_operator &= nodes.names_where(lambda name: name.startswith("aten::"))[nodes.name[owners]]
    for name in np.unique(nodes.name[owners[is_operator]]).tolist():
        with_name = rows_where(nodes.name == name)
        is_idle = nodes.names[name] in IDLE_OPERATORS
        candidates = np.flatnonzero(is_operator & (nodes.name[owners] == name))
        for operator in np.unique(nodes.operator[owners[candidates]]).tolist():
            alike = with_name if is_idle else with_name[nodes.operator[with_name] == operator]
            has_shapes = operator != NO_ROW and any(map(str.isdigit, job.operators[operator].shapes))
            if len(alike) < _FEWEST_ALIKE or not (is_idle or has_shapes):
                continue
            outliers = candidates[nodes.operator[owners[candidates]] == operator]
            outliers = outliers[length[outliers] > _TIMES_THE_USUAL * np.median(nodes.length[alike])]
            is_rare = 2 * len(outliers) <= max(2, len(job.ranks) * len(job.steps))
            stands_out[outliers] = is_idle or is_rare
    return stands_out
