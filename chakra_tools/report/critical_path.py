"""The chain of nodes, across ranks, that ends a step or the window."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.job.job import Job
from chakra_tools.job.kinds import NO_ROW, STEP_RECORD, Role
from chakra_tools.job.replay.host_time import split_by_owner, times_of
from chakra_tools.job.replay.periods import CarriedWaits
from chakra_tools.job.replay.run import Run
from chakra_tools.job.replay.schedule import NEVER, Schedule
from chakra_tools.job.stalls import STALL_NAMES
from chakra_tools.job.step_times import step_ends
from chakra_tools.job.structure import operators_of
from chakra_tools.job.tables import positions_in
from chakra_tools.predict.modelled_collectives import LEVEL_NAMES, LEVELS, Links
from chakra_tools.predict.speeds import rounded_ns
from chakra_tools.report.typical_step import NodeRef, TypicalStep, node_ref_of
from chakra_tools.text import rough_ms

HOST_GAP = "[host gap]"
_Share = tuple[str, str, int, int, int]  # the operator, the kind, the rank index, the time and the row

_LEAST_SHARE_SAVED = 0.001  # of a step


class Path(NamedTuple):
    """The critical path, as columns. Each node starts where the one before it ends."""

    row: Array
    start: Array
    end: Array
    earlier_by: Array  # than in the schedule, for a node of an earlier turn of the step


@dataclass
class PathShare:
    operator: str
    kind: str  # host, compute, communication or stall
    time_us: float
    share: float
    ranks: list[int]
    place: NodeRef | None


class _Walker:
    def __init__(self, schedule: Schedule, carry: CarriedWaits | None) -> None:
        self.schedule = schedule
        self.nodes = schedule.graphs.nodes
        calls = schedule.graphs.comm_ops.node
        self.held_by = lru_cache(maxsize=64)(schedule.held_by)
        waited = np.flatnonzero(schedule.waited_for != NO_ROW)
        self.latecomers = dict(zip(calls[waited].tolist(), calls[schedule.waited_for[waited]].tolist(), strict=True))
        self.carried: dict[int, tuple[int, int]] = {}
        if carry is not None:
            held = schedule.start(schedule.release.nodes) == schedule.release.times
            holders = zip(carry.held_by[held].tolist(), carry.earlier_by[held].tolist(), strict=True)
            self.carried = dict(zip(schedule.release.nodes[held].tolist(), holders, strict=True))

    def before(self, row: int) -> tuple[int, int]:
        """Return the node that let this one start, and how much earlier its turn of the step was."""
        if row in self.carried:
            return self.carried[row]
        index = self.nodes.lanes.rank_index.item(self.nodes.lane.item(row))
        return self.held_by(index).item(row - self.nodes.first.item(index)), 0

    def walk(self, row: int, since: int) -> Path:
        """Follow the path back from a node to the time `since`. At a collective it moves to the rank that came last."""
        ends = self.schedule.end
        earlier_by = 0
        visited: dict[tuple[int, int], tuple[int, int]] = {}
        while row != NO_ROW and (row, earlier_by) not in visited and ends.item(row) - earlier_by > since:
            holder = self.latecomers.get(row, row)
            before, further = self.before(holder)
            start = self.schedule.start(np.array([holder])).item() if before == NO_ROW else ends.item(before) - further
            visited[row, earlier_by] = max(since, start - earlier_by), ends.item(row) - earlier_by
            row = before
            earlier_by = earlier_by + further
        columns = [(row, *times, earlier_by) for (row, earlier_by), times in reversed(visited.items())]
        return Path(*np.array(columns, dtype=np.int64).reshape(-1, 4).T)


def path_in_window(job: Job, schedule: Schedule, step_index: int | None) -> Path:
    """Return the critical path through the whole window, or through one of its steps."""
    walker = _Walker(schedule, None)
    if step_index is None:
        return walker.walk(int(schedule.end.argmax()), NEVER)
    ends = step_ends(job, job.steps, schedule.end[job.steps.tails], schedule.timing.work)
    index = int(ends[:, step_index].argmax())
    return walker.walk(
        _last_node(job, schedule, index, step_index), int(ends[index, step_index - 1]) if step_index else NEVER
    )


def holders_of(schedule: Schedule, awaited: Array, since: Array) -> Array:
    """Return, for each awaited node, the work on its device that took longest of what led up to it since then."""
    walker = _Walker(schedule, None)
    nodes = schedule.graphs.nodes
    holders = awaited.copy()
    for index, (row, start) in enumerate(zip(awaited.tolist(), since.tolist(), strict=True)):
        path = walker.walk(row, start)
        is_own = ~nodes.on_host[path.row] & (nodes.rank_index(path.row) == nodes.rank_index(np.array(row)))
        if is_own.any():
            holders[index] = path.row[is_own][(path.end - path.start)[is_own].argmax()]
    return holders


def _last_node(job: Job, schedule: Schedule, rank_index: int, step_index: int) -> int:
    steps = job.steps
    is_candidate = (
        steps.tail_ends_step
        & (steps.of_node[steps.tails] == step_index)
        & (job.nodes.rank_index(steps.tails) == rank_index)
    )
    rows = steps.tails[is_candidate]
    overhang = schedule.timing.work[rows] * (1 - steps.tail_inside[is_candidate])
    return int(rows[(schedule.end[rows] - overhang).argmax()]) if len(rows) else NO_ROW


def path_of(step: TypicalStep) -> Path:
    """Return the critical path through the slowest rank's step."""
    start, end = step.bounds(step.slowest)
    last_node = _last_node(step.job, step.schedule, step.slowest, step.index)
    path = _Walker(step.schedule, step.carry).walk(last_node, start)
    return path._replace(start=np.minimum(path.start, end), end=np.minimum(path.end, end))


def with_ancestors(job: Job, rows: Array) -> Array:
    """Return the rows, and the events that they lie within or were launched by."""
    generations = []
    while True:
        generations.append(rows)
        nested = rows[job.nodes.role[rows] != Role.UNKNOWN]
        rows = np.setdiff1d(job.nodes.parent[nested], [NO_ROW])
        if not len(rows):
            return np.concatenate(generations)


def events_on(job: Job, path: Path) -> Array:
    """Return the rows of the path's nodes, and of the events that those on a host lie within."""
    on_host = job.nodes.on_host[path.row]
    return np.union1d(path.row[~on_host], with_ancestors(job, path.row[on_host]))


def namesake_among(job: Job, rows: Array, place: NodeRef | None) -> NodeRef | None:
    """Return the longest of the rows with `place`'s name. Return `place` if it is among them, or if none has it."""
    if place is None:
        return None
    (row,) = job.nodes.rows_of(job.ranks.index(place.rank), [place.node])
    namesakes = rows[job.nodes.name[rows] == job.nodes.name[row]]
    if row in namesakes or not len(namesakes):
        return place
    return node_ref_of(job, int(namesakes[job.nodes.length[namesakes].argmax()]))


def by_network_level(run: Run, step_index: int | None, step_ns: float, links: Links | None) -> dict[str, float]:
    """Return how many microseconds shorter the step would be if a level of the network took no time, most first."""
    if links is None or not len(run.job.comm_ops):
        return {}
    saved_us = {}
    for level, shares in zip(LEVELS, links.shares_in(run).T, strict=True):
        if (shares * run.timing.transfer).any():
            timing = replace(run.timing, transfer=rounded_ns(run.timing.transfer * (1 - shares)))
            saved_us[level] = (step_ns - replace(run, timing=timing).periods(step_index).of_job) / 1000
    ranked = sorted(saved_us.items(), key=lambda item: -item[1])
    return {level: time_us for level, time_us in ranked if time_us * 1000 > _LEAST_SHARE_SAVED * step_ns}


def network_limit_text(levels_us: dict[str, float]) -> str:
    """Say which level of the network limits the step."""
    if not levels_us:
        return ""
    level, time_us = next(iter(levels_us.items()))
    text = f"The network's limit is {LEVEL_NAMES[level]}, which adds {rough_ms(time_us * 1000)} to the step."
    return f"{text} More bandwidth would not shorten that part." if level == "latency" else text


def by_operator(step: TypicalStep, path: Path | None = None) -> list[PathShare]:
    """Return the critical path through the slowest rank's step, summed by operator."""
    job = step.job
    path = path or path_of(step)
    times: dict[tuple[str, str], float] = defaultdict(float)
    longest: dict[tuple[str, str], tuple[int, int]] = defaultdict(lambda: (0, NO_ROW))
    ranks = defaultdict(set)
    for operator, kind, rank_index, time, row in (*_on_the_host(step, path), *_elsewhere(step, path)):
        if time:
            times[operator, kind] += time
            ranks[operator, kind].add(job.ranks[rank_index])
            longest[operator, kind] = max(longest[operator, kind], (time, row))
    total = sum(times.values())
    ordered = sorted(times, key=lambda key: -times[key])
    return [
        PathShare(*key, times[key] / 1000, times[key] / total, sorted(ranks[key]), node_ref_of(job, longest[key][1]))
        for key in ordered
    ]


def _on_the_host(step: TypicalStep, path: Path) -> Iterator[_Share]:
    job = step.job
    nodes = step.job.nodes
    path = Path(*(column[nodes.on_host[path.row]] for column in path))
    pieces = split_by_owner(job, step.waits, path.row)
    start = path.start[pieces.place]
    end = path.end[pieces.place]
    earlier_by = path.earlier_by[pieces.place]
    piece_start, piece_end = times_of(step.schedule, path.row, pieces)
    began = np.clip(piece_start - earlier_by, start, end)
    ended = np.clip(piece_end - earlier_by, start, end)
    rank_index = nodes.rank_index(path.row[pieces.place])
    is_gap = (pieces.owner == NO_ROW) | nodes.names_where(STEP_RECORD.search)[nodes.name[pieces.owner]]
    computes = ~is_gap & (nodes.role[pieces.owner] == Role.OPERATOR) & job.computes_on_host[rank_index]
    names = [nodes.names[name] for name in operators_of(nodes, pieces.owner).tolist()]
    pauses = step.pauses.index_of(path.row[pieces.place], pieces.owner)
    rows = np.where(is_gap, path.row[pieces.place], pieces.owner)
    columns = [column.tolist() for column in (is_gap, computes, pauses, rank_index, ended - began, rows)]
    for name, gap, compute, pause, index, time, row in zip(names, *columns, strict=True):
        if pause != NO_ROW:
            yield step.pauses.name_of(pause), "host", index, time, row
        else:
            yield HOST_GAP if gap else name, "compute" if compute else "host", index, time, row


def _elsewhere(step: TypicalStep, path: Path) -> Iterator[_Share]:
    job = step.job
    nodes = step.job.nodes
    path = Path(*(column[~nodes.on_host[path.row]] for column in path))
    calls = np.where(job.is_comm[path.row], np.searchsorted(job.comm_ops.node, path.row), NO_ROW)
    stalls = np.append(step.stalls.cause, NO_ROW)[positions_in(step.stalls.row, path.row)]
    columns = operators_of(nodes, path.row), calls, stalls, nodes.rank_index(path.row), path.end - path.start, path.row
    for name, comm, stall, index, time, row in zip(*(column.tolist() for column in columns), strict=True):
        if stall != NO_ROW:
            yield STALL_NAMES[stall], "stall", index, time, row
        elif comm == NO_ROW:
            yield nodes.names[name], "compute", index, time, row
        else:
            yield job.comm_ops.records[comm].kind, "communication", index, time, row
