"""Choose the runs and events of the page's timeline, and encode them compactly.

A run is shown as measured, as replayed, or without the profiler. A budget of events keeps the page small, and lists of
times hold differences, in ticks.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.job.job import Job
from chakra_tools.job.kinds import CPU_DEVICE, FILLERS, NO_ROW, EdgeKind, Role
from chakra_tools.job.replay.measured import is_traced, measured_schedule
from chakra_tools.job.replay.retiming import event_times
from chakra_tools.job.replay.run import Run, profiled_window, window_of
from chakra_tools.job.tables import is_any_of, positions_in
from chakra_tools.notes import Notes
from chakra_tools.predict.edits.profiler import without_profiler
from chakra_tools.report.breakdown import IDLE, Activity
from chakra_tools.report.critical_path import holders_of, path_in_window, path_of, with_ancestors
from chakra_tools.report.hot_spots import Sites
from chakra_tools.report.render.sections import tidy_shapes
from chakra_tools.report.render.timeline import drawn_rows
from chakra_tools.report.report import Report
from chakra_tools.report.typical_step import AnalysedReplay, NodeRef, TypicalStep
from chakra_tools.text import rank_list, short

_MOST_WAITS_FOLLOWED = 200
_MOST_LEGS = 400
_MOST_PAUSES = 2000

_MOST_EVENTS = 150_000
_FEWEST_EVENTS = 1000
_MOST_CHANGES = 60_000
_MOST_ARRIVALS = 240_000
_COARSE_STRIP = 150
_MOST_BYTES = 7_500_000
_TEXT_BUDGET = 1_200_000
_TICK = 100  # nanoseconds
_HOST = 0
_COMPUTE = 1
_COMM = 2
_SYNC = 3
_STALL = 4


# Choosing events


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
    chosen = np.unique(np.concatenate([with_ancestors(job, needed), named, by_importance[: budget - len(named)]]))
    return chosen, int(np.isin(rows, chosen, invert=True).sum())


def _is_carried(job: Job, rows: Array) -> Array:
    """Tell which rows are transfers that share another's kernel. Such a batch is drawn as one bar."""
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


# Runs


class Leg(NamedTuple):
    """A part of the critical path that stays on one thread or stream."""

    row: int  # its longest node
    nodes: int
    start: int
    end: int


class ShownRun:
    """A run that the timeline can show. Times count from the first rank's start."""

    def __init__(self, label: str, run: Run, step_index: int | None, is_measured: bool = False) -> None:
        self.label = label
        self.job = run.job
        self.step_index = step_index
        self.is_measured = is_measured
        self.schedule = measured_schedule(run.job) if is_measured else run.schedule()
        self._analysed = AnalysedReplay(run.job, self.schedule)
        self.activity = Activity(self._analysed)

    @cached_property
    def all_legs(self) -> list[Leg]:
        if self.is_measured and (self.step_index is not None or len(self.job.steps) == 1):
            path = path_of(TypicalStep.measured(self.job, self.step_index or 0))  # the tables' own
        else:
            path = path_in_window(self.job, self.schedule, self.step_index)
        takes_time = path.end > path.start
        rows = path.row[takes_time]
        start = path.start[takes_time]
        end = path.end[takes_time]
        lane_changes = np.flatnonzero(np.diff(self.job.nodes.lane[rows])) + 1
        legs = []
        for leg in np.split(np.arange(len(rows)), lane_changes):
            if len(leg):
                longest = leg[(end[leg] - start[leg]).argmax()]
                legs.append(
                    Leg(row=int(rows[longest]), nodes=len(leg), start=int(start[leg[0]]), end=int(end[leg[-1]]))
                )
        return legs

    @cached_property
    def legs(self) -> list[Leg]:
        longest_first = sorted(self.all_legs, key=lambda leg: leg.start - leg.end)
        return sorted(longest_first[:_MOST_LEGS], key=lambda leg: leg.start)

    @cached_property
    def step_bounds(self) -> Array:
        """By rank index and step: when it starts, and when it ends."""
        window = profiled_window(self.job) if self.is_measured else window_of(self.job, self.schedule)
        return window.bounds

    @cached_property
    def last_to_arrive(self) -> Array:
        """For each comm op: the index of the rank that came last, or NO_ROW where its peers were not traced."""
        job = self.job
        last_ranks = np.full(len(self.job.comm_ops), NO_ROW)
        members = job.collectives
        by_arrival = np.lexsort((self.schedule.arrival[members.comm_op], members.of_member))
        last = members.comm_op[by_arrival[members.first[1:] - 1]]
        last_ranks[members.comm_op] = job.nodes.rank_index(job.comm_ops.node[last])[members.of_member]
        return last_ranks

    def arrivals(self, collective: int) -> list[tuple[int, int]]:
        """Return each member's rank, and how long before the last member it arrived. The earliest comes first."""
        job = self.job
        members = job.collectives.comm_op[job.collectives.first[collective] : job.collectives.first[collective + 1]]
        arrival = self.schedule.arrival[members]
        by_rank = zip(job.ranks_of(job.comm_ops.node[members]), (arrival.max() - arrival).tolist(), strict=True)
        return sorted(by_rank, key=lambda member: -member[1])

    def awaited_by(self, syncs: Array) -> Array:
        """Return, for each sync, the device work that it waits for, or NO_ROW.

        For the longest waits that is the work which held them up, and for the others what ends last.
        """
        edges = self.job.edges
        waits = edges.of_kind(EdgeKind.HOST_WAIT)
        waits = waits[np.argsort(self.schedule.end[edges.source[waits]], kind="stable")]
        positions = positions_in(syncs, edges.target[waits])
        awaited = np.full(len(syncs), NO_ROW)
        awaited[positions[positions != NO_ROW]] = edges.source[waits[positions != NO_ROW]]
        before = self.job.previous[syncs]
        since = self.schedule.end[before]
        waited_ns = np.where((awaited != NO_ROW) & (before != NO_ROW), self.schedule.end[awaited] - since, 0)
        longest = np.argsort(-waited_ns)[: min(_MOST_WAITS_FOLLOWED, np.count_nonzero(waited_ns > 0))]
        awaited[longest] = holders_of(self.schedule, awaited[longest], since[longest])
        return awaited

    @cached_property
    def all_pauses(self) -> list[list[Any]]:
        """The host's pauses that are in view, the longest first: each one's rank, thread, start, end and cause."""
        job = self.job
        pauses = self._analysed.pauses
        rows = pauses.row
        times = self.schedule.start(rows)[:, None] + pauses.part * self.schedule.timing.work[rows, None]
        in_view = np.flatnonzero((job.steps.of_node[rows] == self.step_index) | (self.step_index is None))
        ranks = job.ranks_of(rows)
        threads = job.nodes.lanes.number[job.nodes.lane[rows]]
        return [
            [ranks[at], str(threads[at]), *_ticks(times[at].astype(np.int64)).tolist(), pauses.name_of(at).strip("[]")]
            for at in in_view[np.argsort(-pauses.length[in_view])].tolist()
        ]

    def event_times(self, rows: Array) -> tuple[Array, Array]:
        """Return the start and the end of each row."""
        indexes = self.job.nodes.rank_index(rows)
        if self.is_measured:
            start = self.job.nodes.start
            length = self.job.nodes.length
        else:
            start, length = event_times(self.schedule, np.unique(indexes).tolist())
        return start[rows] + self.job.offsets[indexes], (start + length)[rows] + self.job.offsets[indexes]

    def strip(self, index: int, most: int) -> tuple[Array, Array]:
        """Return the times at which a rank's activity changes, and the new activities: `most` at most, by sampling."""
        start = int(self.job.offsets[index])
        end = int(self.schedule.end[self.job.nodes.by_rank[index]].max())
        if self.step_index is not None:
            start, end = self.step_bounds[index, self.step_index].tolist()
        moments = self.activity.moments(index, start, max(end, start + 1))
        times = moments.start
        kinds = moments.kind
        if np.count_nonzero(np.diff(kinds)) > most:
            times = np.linspace(start, end, most, endpoint=False).astype(np.int64)
            kinds = kinds[np.searchsorted(moments.start, times + (end - start) // (2 * most), side="right") - 1]
        changes = np.append(True, np.diff(kinds) != 0)
        return np.append(times[changes], end), np.append(kinds[changes], IDLE)


# Encoding


class Timeline(NamedTuple):
    data: dict[str, Any]
    limits: list[str]


def timeline_of(
    report: Report, run: Run, step_index: int | None, drawn: list[int], link_targets: Sequence[NodeRef | int]
) -> Timeline:
    """Return the timeline of one step, or of the whole window. A rank that is only a link's target has just a strip."""
    job = run.job
    runs = [ShownRun("predicted" if job.changes else "replayed", run, step_index)]
    if is_traced(job):
        runs.insert(0, ShownRun("profiled", run, step_index, is_measured=True))
    if report.unprofiled_step_us is not None:
        runs.append(ShownRun("without the profiler", without_profiler(run, None, Notes()).run, step_index))
    index_of = {rank: index for index, rank in enumerate(job.ranks)}
    drawn_indexes = [index_of[rank] for rank in drawn]
    linked_ids: dict[int, list[int]] = {index: [] for index in drawn_indexes}
    for target in link_targets:
        if isinstance(target, NodeRef):
            linked_ids.setdefault(index_of[target.rank], []).append(target.node)
        else:
            linked_ids.setdefault(index_of[target], [])
    leg_rows = np.array([leg.row for shown in runs for leg in shown.legs], dtype=np.int64)
    linked_rows = [job.nodes.rows_of(index, ids) for index, ids in linked_ids.items()]
    needed = np.concatenate([leg_rows, *linked_rows])
    needed = needed[needed != NO_ROW]
    budget = _MOST_EVENTS
    while True:
        rows, left_out = chosen_events(job, drawn_indexes, needed, step_index, budget)
        awaited = np.concatenate([shown.awaited_by(rows) for shown in runs])
        rows = np.union1d(rows, awaited[awaited != NO_ROW])
        writer = _TimelineEncoder(report, job, runs, rows, room=budget / _MOST_EVENTS)
        data = writer.data(set(linked_ids), drawn_indexes)
        size = _size_of(data)
        if size <= _MOST_BYTES or budget < _FEWEST_EVENTS:
            return Timeline(data, _limits(len(drawn), len(job.ranks), left_out, runs[0]))
        budget = int(budget * min(0.9, _MOST_BYTES / size))


def leading_rank(report: Report) -> int:
    """Return the rank that the timeline opens on: one that is slow, or else the one with the longest step."""
    for finding in report.findings:
        if finding.slow_ranks:
            return finding.slow_ranks.ranks[0]
    return max(report.ranks, key=lambda time: time.step_us).rank


def _size_of(data: dict[str, Any]) -> int:
    """Return the size in the page, where each character that HTML could misread takes six."""
    text = json.dumps(data, separators=(",", ":"))
    return len(text) + 5 * sum(map(text.count, "<>&'"))


def _limits(drawn: int, ranks: int, events: int, run: ShownRun) -> list[str]:
    lines = []
    if drawn < ranks:
        lines.append(f"It draws {drawn} of {ranks:,} ranks, and others in outline where a link leads; --ranks chooses.")
    if events:
        lines.append(
            f"{events:,} short events are left out; --step or fewer --ranks make room, and chakra timeline has all."
        )
    if legs := len(run.all_legs) - len(run.legs):
        lines.append(f"The critical path skips its {legs:,} shortest legs.")
    if (pauses := len(run.all_pauses) - _MOST_PAUSES) > 0:
        lines.append(f"Of the host's pauses, the {pauses:,} shortest have no mark.")
    if ranks > 1 and not run.is_measured and (len(run.job.steps) == 1 or run.step_index == 0):
        lines.append(
            "Here each rank starts when it did. The tables play this step behind itself, without that skew, so their "
            "waiting and their critical path can lie on other ranks."
        )
    return lines


def _ticks(times: Array) -> Array:
    ticks: Array = (times + _TICK // 2) // _TICK
    return ticks


def _differences(values: Array) -> list[int]:
    return list(np.diff(values, prepend=0).tolist())


class _TimelineEncoder:
    def __init__(self, report: Report, job: Job, runs: list[ShownRun], rows: Array, room: float) -> None:
        self.report = report
        self.job = job
        self.runs = runs
        self.rows = rows
        self.room = room
        self.texts: dict[str, int] = {"": 0}
        self.times = [run.event_times(rows) for run in runs]
        self.bounds = np.searchsorted(rows, job.nodes.first).tolist()
        self.collective_of = np.full(len(job.comm_ops), NO_ROW)
        self.collective_of[job.collectives.comm_op] = job.collectives.of_member

    def data(self, linked: set[int], drawn: list[int]) -> dict[str, Any]:
        job = self.job
        nodes = self.job.nodes
        rows = self.rows
        indexes = sorted(linked.union(nodes.rank_index(rows).tolist()))
        most = int(self.room * _MOST_CHANGES) // len(drawn) + 1
        strips = [{i: run.strip(i, most if i in drawn else _COARSE_STRIP) for i in indexes} for run in self.runs]
        runs = [self._run(run, times, strip) for run, times, strip in zip(self.runs, self.times, strips, strict=True)]

        lanes, lane_of = np.unique(nodes.lane[rows], return_inverse=True)
        ids = [nodes.ids[index][rows[self._of_rank(index)] - nodes.first[index]] for index in indexes]
        data = {
            "tickUs": _TICK / 1000,
            "steps": job.steps.numbers,
            "shownStep": self.runs[0].step_index,
            "slowest": leading_rank(self.report),
            "ranks": [
                {"rank": job.ranks[i], "stage": self.report.ranks[i].stage, "whole": i in drawn} for i in indexes
            ],
            "lanes": [self._lane(lane) for lane in lanes.tolist()],
            "id": _differences(np.concatenate(ids).astype(np.int64) & ((1 << 52) - 1)),  # exact in JavaScript
            "lane": _differences(lane_of),
            "stepOf": _differences(job.steps.of_node[rows].astype(np.int64)),
            "name": self._numbered(nodes.name[rows], nodes.names.__getitem__),
            "kind": self._kinds().tolist(),
            "detail": self._details(),
            "calls": self._comm_ops(),
            "runs": runs,
        }
        width = max(24, min(600, int(self.room * _TEXT_BUDGET) // len(self.texts)))
        return data | {"texts": [short(text, width) for text in self.texts]}

    def _of_rank(self, index: int) -> slice:
        return slice(*self.bounds[index : index + 2])

    def _numbered(self, keys: Array, text_of: Callable[[int], str]) -> list[int]:
        distinct, positions = np.unique(keys, return_inverse=True)
        numbers = [self.texts.setdefault(text_of(key), len(self.texts)) for key in distinct.tolist()]
        return list(np.array(numbers, dtype=np.int64)[positions].tolist())

    def _lane(self, lane: int) -> dict[str, Any]:
        lanes = self.job.nodes.lanes
        kind = "stream"
        if lanes.on_host[lane]:
            kind = "thread"
        elif lanes.device[lane] == CPU_DEVICE:
            kind = "worker"
        return {"rank": self.job.ranks[lanes.rank_index[lane]], "kind": kind, "number": str(lanes.number[lane])}

    def _kinds(self) -> Array:
        on_host = self.job.nodes.on_host[self.rows]
        role = self.job.nodes.role[self.rows]
        tests = self.job.is_comm[self.rows], is_any_of(role, Role.SYNC, Role.WAIT), is_any_of(role, *FILLERS), on_host
        return np.select(tests, [_COMM, _SYNC, _STALL, _HOST], _COMPUTE)

    def _details(self) -> list[int]:
        """Return each event's text: its operator with the shapes, its module and its source line."""
        nodes = self.job.nodes
        sites = Sites(self.job)
        operators = self.job.operators
        has_operator = nodes.on_host[self.rows] | (nodes.parent[self.rows] == NO_ROW)
        operator = nodes.operator[np.where(has_operator, self.rows, nodes.parent[self.rows])].astype(np.int64)

        def text_of(key: int) -> str:
            operator_index, site = divmod(key, len(sites.names))
            shapes = "" if operator_index == NO_ROW else tidy_shapes(operators[operator_index].shapes)
            return "\t".join([shapes and f"{operators[operator_index].name}: {shapes}", *sites.names[site]]).rstrip()

        keys = operator * len(sites.names) + sites.of(self.rows) % len(sites.names)
        return self._numbered(keys, text_of)

    def _comm_ops(self) -> list[list[Any]]:
        job = self.job
        events = np.flatnonzero(self.job.is_comm[self.rows])
        comm_ops = np.searchsorted(job.comm_ops.node, self.rows[events])

        described = {group.name: group.description for info in job.infos for group in info.groups}
        groups = {
            name: f"{name} {described.get(name, '')}".strip()
            for name in {comm_op.group for comm_op in job.comm_ops.records}
        }
        groups |= {
            name: f"{groups[name]} (ranks {short(rank_list(job.members[name]))})"
            for name in groups.keys() & job.members
        }
        entries = []
        for event, comm_op in zip(events.tolist(), comm_ops.tolist(), strict=True):
            record = job.comm_ops.records[comm_op]
            kind = record.kind
            if record.peer >= 0:
                direction = "to" if record.kind == "send" else "from"
                kind += f" {direction} rank {record.peer}"
            texts = (self.texts.setdefault(text, len(self.texts)) for text in (kind, groups[record.group]))
            entries.append([event, *texts, record.bytes, int(self.collective_of[comm_op]), bool(record.batch)])
        return entries

    def _run(self, run: ShownRun, times: tuple[Array, Array], strips: dict[int, tuple[Array, Array]]) -> dict[str, Any]:
        job = self.job
        start = _ticks(times[0])
        end = _ticks(times[1])
        comm_ops = np.searchsorted(job.comm_ops.node, self.rows[job.is_comm[self.rows]])
        last = np.append(job.ranks, NO_ROW)[run.last_to_arrive[comm_ops]]
        leg_events = positions_in(self.rows, np.array([leg.row for leg in run.legs])).tolist()
        legs = [
            [event, leg.nodes, *_ticks(np.array([leg.start, leg.end])).tolist()]
            for leg, event in zip(run.legs, leg_events, strict=True)
        ]
        awaited = positions_in(self.rows, run.awaited_by(self.rows))
        return {
            "label": run.label,
            "start": _differences(start),
            "length": (end - start).tolist(),
            "waiting": _ticks(run.schedule.waiting[comm_ops]).tolist(),
            "transfer": _ticks(run.schedule.timing.transfer[comm_ops]).tolist(),
            "last": last.tolist(),
            "arrivals": self._arrivals(run, comm_ops),
            "awaited": {int(sync): int(awaited[sync]) for sync in np.flatnonzero(awaited != NO_ROW)},
            "legs": legs,
            "pauses": run.all_pauses[:_MOST_PAUSES],
            "strips": [[_differences(_ticks(at)), kinds.tolist()] for at, kinds in strips.values()],
            "steps": [_differences(_ticks(run.step_bounds[index].ravel())) for index in strips],
        }

    def _arrivals(self, run: ShownRun, comm_ops: Array) -> dict[int, list[int]]:
        """Return, by collective, its ranks and then how many ticks early each is.

        Where there is no room for all, those with the longest waits go first.
        """
        longest_waits_first = comm_ops[np.argsort(-run.schedule.waiting[comm_ops], kind="stable")]
        room = int(self.room * _MOST_ARRIVALS) // len(self.runs)
        by_collective = {}
        for collective in dict.fromkeys(self.collective_of[longest_waits_first].tolist()):
            if collective != NO_ROW and room > 0:
                ranks, early_ns = zip(*run.arrivals(collective), strict=True)
                by_collective[collective] = [*ranks, *_ticks(np.array(early_ns)).tolist()]
                room -= len(ranks)
        return by_collective
