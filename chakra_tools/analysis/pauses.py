"""One-off pauses of the host, which must not pass for the cost of the operator that they fell in."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from chakra_tools.hardware.profiler import IDLE_OPERATORS
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW, Role
from chakra_tools.model.structure import Waits
from chakra_tools.model.tables import Array, is_any_of, positions_in, rows_where
from chakra_tools.replay.host_time import split_by_owner

PAUSE = "[host pause]"
GARBAGE_COLLECTION = "[garbage collection]"
_SHORTEST_NS = 1_000_000
_SHORTEST_ON_BUSY_CORES_NS = 5_000_000  # in a CPU job, the scheduler takes a core away for up to 4 ms all the time
_TIMES_THE_USUAL = 20
_FEWEST_ALIKE = 5
_SAME_FOR_ALL_SHAPES = re.compile(r"Launch|^aten::empty|^record_param_comms$|^nccl:")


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
    is_long = length >= np.where(job.computes_on_host[nodes.rank_index(rows)], _SHORTEST_ON_BUSY_CORES_NS, _SHORTEST_NS)
    is_pause = (is_collection & (length >= _SHORTEST_NS)) | (is_long & _stands_out(job, owners, length))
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
    """Tell for each stretch whether it is far longer than the like calls of its operator or launch."""
    nodes = job.nodes
    stands_out = np.zeros(len(owners), dtype=bool)
    is_call = (owners != NO_ROW) & is_any_of(nodes.role[owners], Role.OPERATOR, Role.ANNOTATION, Role.LAUNCH)
    for name in np.unique(nodes.name[owners[is_call]]).tolist():
        with_name = rows_where(nodes.name == name)
        candidates = np.flatnonzero(is_call & (nodes.name[owners] == name))
        is_idle = nodes.names[name] in IDLE_OPERATORS
        if is_idle or _SAME_FOR_ALL_SHAPES.search(nodes.names[name]):
            groups = [(with_name, candidates)]
        else:
            operators = nodes.operator[owners[candidates]]
            groups = [
                (with_name[nodes.operator[with_name] == operator], candidates[operators == operator])
                for operator in np.unique(operators).tolist()
                if operator != NO_ROW and any(map(str.isdigit, job.operators[operator].shapes))
            ]
        for alike, long_ones in groups:
            if len(alike) >= _FEWEST_ALIKE:
                outliers = long_ones[length[long_ones] > _TIMES_THE_USUAL * np.median(nodes.length[alike])]
                stands_out[outliers] = is_idle or ~_recurs(job, alike, owners[outliers])
    return stands_out


def _recurs(job: Job, alike: Array, outliers: Array) -> Array:
    """Tell for each outlier whether the same call is long in most steps of most ranks. It is then the program's own."""
    steps = len(job.steps) + 1
    rank_and_step = job.nodes.rank_index(alike).astype(np.int64) * steps + job.steps.of_node[alike] + 1
    order = np.argsort(rank_and_step, kind="stable")
    position_in_step = np.empty(len(alike), np.int64)
    position_in_step[order] = np.arange(len(alike)) - np.searchsorted(rank_and_step[order], rank_and_step[order])
    positions = position_in_step[np.searchsorted(alike, outliers)]
    times_long = np.bincount(positions)[positions]
    recurs: Array = (times_long > 1) & (2 * times_long > max(len(job.ranks), len(job.steps)))
    return recurs
