"""All ranks in one Chrome trace, for Perfetto."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from chakra_tools.analysis.critical_path import Path, path_in_window
from chakra_tools.model.comm import CommOp
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import CPU_DEVICE, NO_ROW, EdgeKind, Role
from chakra_tools.model.tables import Array, is_any_of, positions_in
from chakra_tools.progress import tracked
from chakra_tools.render.chrome_trace import Event
from chakra_tools.replay.retiming import event_times
from chakra_tools.replay.schedule import NEVER, Schedule

_PATH_TRACK = 0
_ROLES = [role.name.lower() for role in Role]


def measured_events(job: Job, schedule: Schedule, place: int | None) -> Iterator[Event]:
    return _nested(job, schedule, job.start_in_rank, job.nodes.length).events(place)


def replayed_events(job: Job, schedule: Schedule, place: int | None) -> Iterator[Event]:
    return _nested(job, schedule, *event_times(schedule, range(len(job.ranks)))).events(place)


def logged_events(job: Job, schedule: Schedule, place: int | None) -> Iterator[Event]:
    """Each node as ASTRA-sim ran it, gaps too."""
    return _Timeline(job, schedule, schedule.start(np.arange(len(job.nodes))), schedule.end, with_gaps=True).events(
        place
    )


def drawn_rows(job: Job, rank_index: int, place: int | None, with_gaps: bool = False) -> Array:
    """A gap belongs to no event, and would not nest."""
    own = job.nodes.by_rank[rank_index]
    drawn = ~is_any_of(job.nodes.role[own], Role.GAP, Role.END) | with_gaps
    if place is not None:
        drawn &= job.steps.of_node[own] == place
    drawn_rows: Array = own.start + np.flatnonzero(drawn)
    return drawn_rows


def _nested(job: Job, schedule: Schedule, start: Array, length: Array) -> _Timeline:
    """Rounding can leave a child past its parent's end."""
    nodes = job.nodes
    start = start + np.repeat(job.offsets, np.diff(nodes.first))
    end = start + length
    rows = np.flatnonzero(nodes.on_host & (nodes.role != Role.UNKNOWN) & (nodes.parent != NO_ROW))
    while len(late := rows[end[rows] > np.maximum(start[rows], end[nodes.parent[rows]])]):
        end[late] = np.maximum(start[late], end[nodes.parent[late]])
    return _Timeline(job, schedule, start, end)


@dataclass
class _Timeline:
    job: Job
    schedule: Schedule
    start: Array
    end: Array  # NEVER for a node that did not run
    with_gaps: bool = False

    def events(self, place: int | None) -> Iterator[Event]:
        job = self.job
        path = path_in_window(self.job, self.schedule, place)
        path = Path(*(column[path.end > path.start] for column in path))
        is_critical = np.zeros(len(job.nodes), dtype=bool)
        arrows = itertools.count(1)
        is_critical[path.row] = True
        for index, rank in enumerate(tracked(job.ranks, "Writing")):
            rows = drawn_rows(job, index, place, self.with_gaps)
            rows = rows[self.end[rows] != NEVER]
            tracks = {"critical path": _PATH_TRACK}
            track_of = [tracks.setdefault(name, len(tracks)) for name in self._track_names(rows)]
            yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
            yield {"ph": "M", "name": "process_sort_index", "pid": rank, "args": {"sort_index": rank}}
            for name, track in tracks.items():
                yield {"ph": "M", "name": "thread_name", "pid": rank, "tid": track, "args": {"name": name}}
            yield from self._slices(index, rows, track_of, is_critical[rows])
            yield from self._arrows(index, rows, track_of, arrows)
        columns = job.nodes.name[path.row], job.nodes.rank_index(path.row), path.start, path.end
        for name, index, start, end in zip(*(column.tolist() for column in columns), strict=True):
            event = _slice(job.nodes.names[name], "critical path", job.ranks[index], _PATH_TRACK, start, end)
            yield event | {"cname": "terrible"}

    def _calls(self, rows: Array) -> Iterator[tuple[int, CommOp]]:
        """The place among `rows` of each call, and its record."""
        places = np.flatnonzero(self.job.is_comm[rows])
        records = [
            self.job.comm_ops.records[call] for call in np.searchsorted(self.job.comm_ops.node, rows[places]).tolist()
        ]
        return zip(places.tolist(), records, strict=True)

    def _kind(self, row: int) -> str:
        return "host" if self.job.nodes.on_host[row] else "communication" if self.job.is_comm[row] else "compute"

    def _track_names(self, rows: Array) -> list[str]:
        nodes = self.job.nodes
        lanes = nodes.lane[rows].tolist()
        of_lane = {lane: self._lane_name(lane) for lane in set(lanes)}
        names = [of_lane[lane] for lane in lanes]
        for place in np.flatnonzero(~nodes.on_host[rows] & (nodes.role[rows] == Role.UNKNOWN)).tolist():
            names[place] = self._kind(rows[place])
        for place, call in self._calls(rows):
            side_by_side = call.batch or nodes.lanes.device[lanes[place]] == CPU_DEVICE
            if side_by_side and call.peer >= 0 and not nodes.on_host[rows[place]]:
                names[place] = f"{call.kind} with rank {call.peer}"
        return names

    def _lane_name(self, lane: int) -> str:
        lanes = self.job.nodes.lanes
        device = lanes.device[lane]
        number = lanes.number[lane]
        if lanes.on_host[lane]:
            return f"thread {number}"
        return f"worker {number}" if device == CPU_DEVICE else f"device {device} stream {number}"

    def _slices(self, index: int, rows: Array, track_of: list[int], is_critical: Array) -> list[Event]:
        nodes = self.job.nodes
        rank = self.job.ranks[index]
        events = []
        ids = nodes.ids[index][rows - nodes.first[index]]
        columns = rows, ids, nodes.name[rows], nodes.role[rows], self.start[rows], self.end[rows], is_critical
        for track, row, node_id, name, role, start, end, critical in zip(
            track_of, *(column.tolist() for column in columns), strict=True
        ):
            event = _slice(nodes.names[name], _ROLES[role] if role else self._kind(row), rank, track, start, end)
            event["args"] = {"id": node_id, "critical": critical}
            events.append(event)
        for place, call in self._calls(rows):
            events[place]["args"] |= {
                "call": call.kind,
                "bytes": call.bytes if call.bytes >= 0 else None,
                "group": call.group,
            }
        return events

    def _arrows(self, index: int, rows: Array, track_of: list[int], numbers: Iterator[int]) -> Iterator[Event]:
        """From each launch to its work, past any stall in front of that."""
        job = self.job
        own = self.job.edges.into(self.job.nodes.by_rank[index])
        is_launch = job.edges.kind[own] == int(EdgeKind.LAUNCH)
        work = rows[~job.nodes.on_host[rows] & (job.nodes.role[rows] != Role.STALL)]
        launch = positions_in(job.edges.target[own][is_launch], job.stall_before(work))
        sources = positions_in(rows, job.edges.source[own][is_launch][launch[launch != NO_ROW]])
        starts = (self.start[rows] / 1000).tolist()
        targets = np.searchsorted(rows, work[launch != NO_ROW])
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            if source != NO_ROW:
                arrow = {"name": "launch", "cat": "launch", "id": next(numbers), "pid": job.ranks[index]}
                yield {**arrow, "ph": "s", "tid": track_of[source], "ts": starts[source]}
                yield {**arrow, "ph": "f", "bp": "e", "tid": track_of[target], "ts": starts[target]}


def _slice(name: str, category: str, rank: int, track: int, start: int, end: int) -> Event:
    return {
        "ph": "X",
        "name": name,
        "cat": category,
        "pid": rank,
        "tid": track,
        "ts": start / 1000,
        "dur": (end - start) / 1000,
    }
