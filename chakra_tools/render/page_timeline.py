"""The data behind the page's timeline, kept within a budget so that the page stays small and quick."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from chakra_tools.analysis.critical_path import path_in_window
from chakra_tools.analysis.report import Report
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import CPU_DEVICE, FILLERS, NO_ROW, Role
from chakra_tools.model.tables import Array, Nodes, is_any_of
from chakra_tools.render.timeline import drawn_rows
from chakra_tools.replay.retiming import event_times
from chakra_tools.replay.run import Run
from chakra_tools.text import short

_MOST_SPANS, _MOST_RANKS, _HOST_ROWS = 90_000, 12, 4
_NAME_BUDGET = 600_000  # characters
_TICK = 100  # nanoseconds
_HOST, _COMPUTE, _COMM, _IDLE = range(4)


def timeline_data(report: Report, run: Run, place: int | None) -> dict[str, Any]:
    """Of the whole window, or of the step at `place`."""
    job, nodes, schedule = run.job, run.job.nodes, run.schedule()
    indexes = [job.ranks.index(rank) for rank in _chosen_ranks(report)]
    replayed_start, replayed_length = event_times(schedule, indexes)
    critical = path_in_window(job, schedule, place).row
    zero = 0 if place is None else max(0, int((job.offsets + job.steps.start[:, place]).min()))
    names: dict[str, int] = {}
    ranks, left_out = [], 0
    for index in indexes:
        rows = _with_a_bar(job, drawn_rows(job, index, place))
        kept = rows[_depths(nodes, rows) < _HOST_ROWS]
        kept = np.sort(kept[np.argsort(-nodes.length[kept], kind="stable")[: _MOST_SPANS // len(indexes)]])
        kept = kept[np.argsort(nodes.start[kept], kind="stable")]
        left_out += len(rows) - len(kept)
        start, length = (job.offsets[index] + job.start_in_rank[kept] - zero) // _TICK, nodes.length[kept] // _TICK
        spans = (
            [names.setdefault(name, len(names)) for name in _labels(job, kept)],
            _colours(job, kept) * 2 + np.isin(kept, critical),
            start,
            length,
            (job.offsets[index] + replayed_start[kept] - zero) // _TICK - start,
            replayed_length[kept] // _TICK - length,
        )
        ranks.append({"rank": job.ranks[index], "lanes": _lanes(nodes, kept, np.stack(spans, axis=1))})
    width = max(12, min(160, _NAME_BUDGET // max(1, len(names))))
    shortened = [short(name, width) for name in names]
    return {"tickUs": _TICK / 1000, "names": shortened, "ranks": ranks, "leftOut": left_out}


def _chosen_ranks(report: Report) -> list[int]:
    """The worst stragglers, the slowest rank, and an even spread of the rest."""
    ranks = [time.rank for time in report.ranks]
    slowest = max(report.ranks, key=lambda time: time.step_us).rank
    wanted = [slowest, *(one.rank for one in report.stragglers[:3]), *ranks[:: max(1, len(ranks) // 8)], *ranks]
    return sorted(list(dict.fromkeys(wanted))[:_MOST_RANKS])


def _with_a_bar(job: Job, rows: Array) -> Array:
    """A batch of transfers gets one."""
    calls = job.calls
    carried = calls.node[(calls.carrier != NO_ROW) & (calls.carrier != calls.node)]
    found: Array = rows[(job.nodes.length[rows] > 0) & ~np.isin(rows, carried)]
    return found


def _depths(nodes: Nodes, rows: Array) -> Array:
    depths = np.zeros(len(rows), np.int64)
    around = np.where(nodes.on_host[rows] & (nodes.role[rows] != Role.UNKNOWN), nodes.parent[rows], NO_ROW)
    for _ in range(_HOST_ROWS):
        depths += around != NO_ROW
        around = np.where(around == NO_ROW, NO_ROW, nodes.parent[around])
    return depths


def _labels(job: Job, rows: Array) -> list[str]:
    labels = [job.nodes.names[name] for name in job.nodes.name[rows].tolist()]
    for place in np.flatnonzero(job.is_call[rows]).tolist():
        call = job.calls.records[np.searchsorted(job.calls.node, rows[place])]
        labels[place] = f"{'batch of transfers' if call.batch else call.kind}: {labels[place]}"
    return labels


def _colours(job: Job, rows: Array) -> Array:
    on_host, role = job.nodes.on_host[rows], job.nodes.role[rows]
    is_idle = (role == Role.STALL) | (on_host & is_any_of(role, *FILLERS))
    return np.select([is_idle, on_host, job.is_call[rows]], [_IDLE, _HOST, _COMM], _COMPUTE)


def _lanes(nodes: Nodes, rows: Array, spans: Array) -> list[dict[str, Any]]:
    found: dict[tuple[bool, int, str], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    lanes = nodes.lane[rows]
    columns = nodes.lanes.on_host[lanes], nodes.lanes.device[lanes], nodes.lanes.number[lanes], _depths(nodes, rows)
    for span, on_host, device, number, depth in zip(*(column.tolist() for column in (spans, *columns)), strict=True):
        kind = "thread" if on_host else "worker" if device == CPU_DEVICE else "stream"
        found[not on_host, number, kind][depth] += span
    return [
        {"label": f"{kind} {number}", "host": not off_host, "rows": [by_depth[depth] for depth in sorted(by_depth)]}
        for (off_host, number, kind), by_depth in sorted(found.items())
    ]
