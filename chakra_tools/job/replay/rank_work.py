"""Find each rank's own work in each step, the ranks that are slow, and the host's one-off pauses.

Step times cannot show a slow rank, since the others wait for it. Pauses are kept apart, so that they do not count as
the cost of the operator that they interrupted.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.hardware.profiler import IDLE_OPERATORS
from chakra_tools.job.job import Job
from chakra_tools.job.kinds import NO_ROW, Role
from chakra_tools.job.phases import Phases
from chakra_tools.job.ranks.placement import stages_of
from chakra_tools.job.replay.host_time import split_by_owner
from chakra_tools.job.replay.timing import Timing
from chakra_tools.job.structure import Waits
from chakra_tools.job.tables import is_any_of, positions_in, rows_where
from chakra_tools.text import rank_list, short

PAUSE = "[host pause]"
GARBAGE_COLLECTION = "[garbage collection]"
_SHORTEST_NS = 1_000_000
_SHORTEST_ON_BUSY_CORES_NS = 5_000_000  # in a CPU job, the scheduler takes a core away for up to 4 ms all the time
_TIMES_THE_USUAL = 20
_FEWEST_ALIKE = 5
_SAME_FOR_ALL_SHAPES = re.compile(r"Launch|^aten::empty|^record_param_comms$|^nccl:")

CLEARLY_SLOWER = 1.15  # ranks that do the same differ by less
_NEARLY_ALL = 0.8  # of the steps


# Pauses of the host


class Pauses(NamedTuple):
    """One-off pauses of the host, in order of `row`. Each is the part of one host node within one event."""

    row: Array  # the node
    owner: Array  # the event, or NO_ROW outside all events
    length: Array
    is_collection: Array  # `capture` recorded a garbage collection there
    part: Array  # where in its node it begins and ends, as shares of the node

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
    part = np.stack([pieces.start[longest], pieces.end[longest]], axis=1)
    return Pauses(*(column[is_pause] for column in (rows, owners, length, is_collection, part)))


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


# Each rank's own work


class RankWork(NamedTuple):
    """The time for which each rank works in each step: nanoseconds, by rank index and step."""

    device: Array
    host: Array  # without waiting for data, which is the loader's doing


@dataclass
class SlowRanks:
    """Ranks whose own work takes longer than the others', step after step."""

    ranks: list[int]
    part: str  # device or host
    slowdown: float  # how many times as long

    def in_words(self, stages: str = "") -> str:
        several = len(self.ranks) > 1
        listed = short(rank_list(self.ranks))
        if stages:
            who = f"Stage {stages} (ranks {listed}) takes" if several else f"Stage {stages} (rank {listed}) takes"
        else:
            who = f"Ranks {listed} take" if several else f"Rank {listed} takes"
        return f"{who} {self.slowdown:g} times as long on the {self.part} as the others"


def rank_work(job: Job, timing: Timing, pauses: Pauses | None = None) -> RankWork:
    """Sum each rank's work on the device and on the host in each step, leaving out `pauses`."""
    nodes = job.nodes
    count = len(job.steps)

    def by_step(rows: Array | slice, times: Array) -> Array:
        return np.bincount(job.steps.of_node[rows] + 1, times, count + 1)[1:]

    work = timing.work
    if pauses is not None and len(pauses.row):
        work = work.copy()
        work[pauses.row] = np.maximum(0, work[pauses.row] - pauses.length)
    device = [by_step(rows, work[rows]) for rows in nodes.split_by_rank(job.computing)]
    host = [
        by_step(rows, np.where(nodes.on_host[rows] & ~loading.holds(nodes.start[rows]), work[rows], 0))
        for rows, loading in zip(nodes.by_rank, Phases(job).spans("data"), strict=True)
    ]
    return RankWork(np.array(device, dtype=float), np.array(host, dtype=float))


def against_the_others(job: Job, times: Array) -> Array:
    """Divide each time by the median of the ranks in its pipeline stage.

    A rank that is alone in its stage is compared with all ranks.
    """
    stages = np.array(stages_of(job) or [0] * len(job.ranks))
    ratios = np.ones(times.shape)
    for stage in np.unique(stages):
        in_stage = stages == stage
        fellows = np.sort(times[in_stage] if in_stage.sum() > 1 else times, axis=0)
        usual = fellows[(len(fellows) - 1) // 2]  # the lower middle, so that of two ranks one is the measure
        ratios[in_stage] = np.where(usual > 0, times[in_stage] / np.maximum(usual, 1), 1)
    return ratios


def always_slower(job: Job, times: Array) -> tuple[Array, float]:
    """Return the indexes of the ranks that are slowest step after step, and how many times as long they take."""
    ratios = against_the_others(job, times)
    typical = np.where((ratios > CLEARLY_SLOWER).mean(axis=1) >= _NEARLY_ALL, np.median(ratios, axis=1), 1)
    worst = np.flatnonzero((typical > CLEARLY_SLOWER) & (typical >= (1 + typical.max()) / 2))
    return worst, float(f"{np.median(typical[worst]):.3g}") if len(worst) else 1.0


def helps_each_step(before: Array, after: Array) -> bool:
    """Tell whether nearly every step is shorter. The first holds the start, so it counts only if it is alone."""
    before = before.max(axis=0)[min(1, before.shape[1] - 1) :]
    after = after.max(axis=0)[min(1, after.shape[1] - 1) :]
    return bool((after < before * 0.998).mean() >= _NEARLY_ALL)
