"""The data behind the page's timeline. Lists of times hold differences, in ticks, to stay short."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from chakra_tools.analysis.report import Report
from chakra_tools.analysis.sites import Sites
from chakra_tools.analysis.typical_step import NodeRef
from chakra_tools.edits.remove_profiler import without_profiler
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import CPU_DEVICE, FILLERS, NO_ROW, Role
from chakra_tools.model.tables import Array, is_any_of, positions_in
from chakra_tools.notes import Notes
from chakra_tools.render.page_events import chosen_events
from chakra_tools.render.page_runs import ShownRun, as_profiled
from chakra_tools.render.work_sections import tidy_shapes
from chakra_tools.replay.run import Run
from chakra_tools.text import rank_list, short

_MOST_EVENTS = 150_000
_FEWEST_EVENTS = 1000
_MOST_CHANGES = 60_000
_COARSE_STRIP = 150
_MOST_BYTES = 7_500_000
_TEXT_BUDGET = 1_200_000
_TICK = 100  # nanoseconds
_HOST = 0
_COMPUTE = 1
_COMM = 2
_SYNC = 3
_STALL = 4


class Timeline(NamedTuple):
    data: dict[str, Any]
    limits: list[str]


def timeline_of(
    report: Report, run: Run, place: int | None, drawn: list[int], wanted: Sequence[NodeRef | int]
) -> Timeline:
    """Of the whole window, or of the step at `place`. A rank that is only `wanted` has just its outline."""
    job = run.job
    runs = [ShownRun("replayed", run, place)]
    if report.unprofiled_step_us is not None:
        runs.append(ShownRun("without the profiler", without_profiler(run, None, Notes()).run, place))
    index_of = {rank: index for index, rank in enumerate(job.ranks)}
    ids: dict[int, list[int]] = {index_of[rank]: [] for rank in drawn}
    for one in wanted:
        rank, nodes = (one.rank, [one.node]) if isinstance(one, NodeRef) else (one, [])
        ids.setdefault(index_of[rank], []).extend(nodes)
    legs = np.array([leg.row for one in runs for leg in one.legs], dtype=np.int64)
    needed = np.concatenate([legs, *(job.nodes.rows_of(index, own) for index, own in ids.items())])
    budget = _MOST_EVENTS
    whole = [index_of[rank] for rank in drawn]
    while True:
        rows, left_out = chosen_events(job, whole, needed[needed != NO_ROW], place, budget)
        data = _Writer(report, job, runs, rows, budget / _MOST_EVENTS).data(set(ids), whole)
        if (size := _size_of(data)) <= _MOST_BYTES or budget < _FEWEST_EVENTS:
            return Timeline(data, _limits(len(drawn), len(job.ranks), left_out, runs[0]))
        budget = int(budget * min(0.9, _MOST_BYTES / size))


def _size_of(data: dict[str, Any]) -> int:
    """As the page holds it: with what HTML could misread escaped."""
    text = json.dumps(data, separators=(",", ":"))
    return len(text) + 5 * sum(map(text.count, "<>&'"))


def _limits(drawn: int, ranks: int, events: int, run: ShownRun) -> list[str]:
    found = []
    if drawn < ranks:
        found.append(f"It draws {drawn} of {ranks:,} ranks, and others in outline where a link leads; --ranks chooses.")
    if events:
        found.append(
            f"{events:,} short events are left out; --step or fewer --ranks make room, and chakra timeline has all."
        )
    if legs := len(run.all_legs) - len(run.legs):
        found.append(f"The critical path skips its {legs:,} shortest legs.")
    if ranks > 1 and (len(run.job.steps) == 1 or run.place == 0):
        found.append(
            "Here each rank starts when it did. The tables play this step behind itself, without that skew, so their "
            "waiting and their critical path can lie on other ranks."
        )
    return found


def _ticks(times: Array) -> Array:
    ticks: Array = (times + _TICK // 2) // _TICK
    return ticks


def _differences(values: Array) -> list[int]:
    return list(np.diff(values, prepend=0).tolist())


class _Writer:
    def __init__(self, report: Report, job: Job, runs: list[ShownRun], rows: Array, room: float) -> None:
        self.report = report
        self.job = job
        self.runs = runs
        self.rows = rows
        self.room = room
        self.texts: dict[str, int] = {"": 0}
        self.times = [run.event_times(rows) for run in runs]
        self.bounds = np.searchsorted(rows, job.nodes.first).tolist()
        self.measured = job.start_in_rank[rows] + job.offsets[job.nodes.rank_index(rows)]

    def data(self, wanted: set[int], whole: list[int]) -> dict[str, Any]:
        job = self.job
        nodes = self.job.nodes
        rows = self.rows
        indexes = sorted(wanted.union(nodes.rank_index(rows).tolist()))
        most = int(self.room * _MOST_CHANGES) // len(whole) + 1
        strips = [{i: run.strip(i, most if i in whole else _COARSE_STRIP) for i in indexes} for run in self.runs]
        runs = [self._run(*one) for one in zip(self.runs, self.times, strips, strict=True)]
        if job.changes:
            runs[0]["label"] = "predicted"
        elif job.is_ours.all():
            times = self.measured, self.measured + nodes.length[rows]
            runs.insert(0, self._run(self.runs[0], times, strips[0], is_measured=True) | {"label": "profiled"})
        lanes, lane_of = np.unique(nodes.lane[rows], return_inverse=True)
        ids = [nodes.ids[index][rows[self._own(index)] - nodes.first[index]] for index in indexes]
        data = {
            "tickUs": _TICK / 1000,
            "steps": job.steps.numbers,
            "shownStep": self.runs[0].place,
            "slowest": max(self.report.ranks, key=lambda time: time.step_us).rank,
            "ranks": [
                {"rank": job.ranks[i], "stage": self.report.ranks[i].stage, "whole": i in whole} for i in indexes
            ],
            "lanes": [self._lane(lane) for lane in lanes.tolist()],
            "id": _differences(np.concatenate(ids).astype(np.int64) & ((1 << 52) - 1)),  # exact in JavaScript
            "lane": _differences(lane_of),
            "name": self._numbered(nodes.name[rows], nodes.names.__getitem__),
            "kind": self._kinds().tolist(),
            "detail": self._details(),
            "calls": self._calls(),
            "runs": runs,
        }
        width = max(24, min(600, int(self.room * _TEXT_BUDGET) // len(self.texts)))
        return data | {"texts": [short(text, width) for text in self.texts]}

    def _own(self, index: int) -> slice:
        return slice(*self.bounds[index : index + 2])

    def _numbered(self, keys: Array, text_of: Callable[[int], str]) -> list[int]:
        distinct, places = np.unique(keys, return_inverse=True)
        numbers = [self.texts.setdefault(text_of(key), len(self.texts)) for key in distinct.tolist()]
        return list(np.array(numbers, dtype=np.int64)[places].tolist())

    def _lane(self, lane: int) -> dict[str, Any]:
        lanes = self.job.nodes.lanes
        kind = "thread" if lanes.on_host[lane] else "worker" if lanes.device[lane] == CPU_DEVICE else "stream"
        return {"rank": self.job.ranks[lanes.rank_index[lane]], "kind": kind, "number": str(lanes.number[lane])}

    def _kinds(self) -> Array:
        on_host = self.job.nodes.on_host[self.rows]
        role = self.job.nodes.role[self.rows]
        tests = self.job.is_comm[self.rows], is_any_of(role, Role.SYNC, Role.WAIT), is_any_of(role, *FILLERS), on_host
        return np.select(tests, [_COMM, _SYNC, _STALL, _HOST], _COMPUTE)

    def _details(self) -> list[int]:
        """Its operator, with the shapes, the module and the source line."""
        nodes = self.job.nodes
        sites = Sites(self.job)
        operators = self.job.operators
        is_own = nodes.on_host[self.rows] | (nodes.parent[self.rows] == NO_ROW)
        operator = nodes.operator[np.where(is_own, self.rows, nodes.parent[self.rows])].astype(np.int64)

        def text_of(key: int) -> str:
            place, site = divmod(key, len(sites.names))
            shapes = "" if place == NO_ROW else tidy_shapes(operators[place].shapes)
            return "\t".join([shapes and f"{operators[place].name}: {shapes}", *sites.names[site]]).rstrip()

        keys = operator * len(sites.names) + sites.of(self.rows) % len(sites.names)
        return self._numbered(keys, text_of)

    def _calls(self) -> list[list[Any]]:
        job = self.job
        events = np.flatnonzero(self.job.is_comm[self.rows])
        calls = np.searchsorted(job.comm_ops.node, self.rows[events])
        collective = np.full(len(job.comm_ops), NO_ROW)
        collective[job.collectives.comm_op] = job.collectives.of_member
        described = {group.name: group.description for info in job.infos for group in info.groups}
        groups = {
            name: f"{name} {described.get(name, '')}".strip() for name in {call.group for call in job.comm_ops.records}
        }
        groups |= {
            name: f"{groups[name]} (ranks {short(rank_list(job.members[name]))})"
            for name in groups.keys() & job.members
        }
        found = []
        for event, call in zip(events.tolist(), calls.tolist(), strict=True):
            record = job.comm_ops.records[call]
            kind = record.kind + (
                f" {'to' if record.kind == 'send' else 'from'} rank {record.peer}" * (record.peer >= 0)
            )
            texts = (self.texts.setdefault(text, len(self.texts)) for text in (kind, groups[record.group]))
            found.append([event, *texts, record.bytes, int(collective[call]), bool(record.batch)])
        return found

    def _run(
        self,
        run: ShownRun,
        times: tuple[Array, Array],
        strips: dict[int, tuple[Array, Array]],
        is_measured: bool = False,
    ) -> dict[str, Any]:
        """The profiled run borrows its outlines, its waiting and its critical path from the replay."""
        job = self.job
        (start, end) = map(_ticks, times)

        def shown(index: int, replayed: Array) -> Array:
            if not is_measured:
                return _ticks(replayed)
            own = self._own(index)
            is_event = ~is_any_of(job.nodes.role[self.rows[own]], *FILLERS)
            return _ticks(as_profiled(replayed, self.times[0][0][own][is_event], self.measured[own][is_event]))

        calls = np.searchsorted(job.comm_ops.node, self.rows[job.is_comm[self.rows]])
        last = np.append(job.ranks, NO_ROW)[run.last_to_arrive[calls]]
        legs = [
            [event, leg.nodes, *shown(int(job.nodes.rank_index(np.array(leg.row))), np.array(leg[2:])).tolist()]
            for leg, event in zip(
                run.legs, positions_in(self.rows, np.array([leg.row for leg in run.legs])).tolist(), strict=True
            )
        ]
        return {
            "label": run.label,
            "start": _differences(start),
            "length": (end - start).tolist(),
            "waiting": _ticks(run.schedule.waiting[calls]).tolist(),
            "transfer": _ticks(run.schedule.timing.transfer[calls]).tolist(),
            "last": last.tolist(),
            "legs": legs,
            "strips": [[_differences(shown(index, at)), kinds.tolist()] for index, (at, kinds) in strips.items()],
            "steps": [_differences(shown(index, run.step_bounds[index])) for index in strips],
        }
