"""The data behind the page's timeline, kept within a budget so that the page stays small and quick."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from chakra_tools.graph.model import CPU_DEVICE, END, GAP, STALL, Node
from chakra_tools.graph.simulation import Schedule
from chakra_tools.replay.retiming import retime
from chakra_tools.replay.settling import Run
from chakra_tools.report.analysis import Report
from chakra_tools.report.critical_path import Step
from chakra_tools.text import short

_MOST_SPANS, _MOST_RANKS, _HOST_ROWS = 90_000, 12, 4
_NAME_BUDGET = 600_000  # characters
_TICK = 100  # nanoseconds
_HOST, _COMPUTE, _COMM, _IDLE = range(4)


def _chosen_ranks(report: Report) -> list[int]:
    """The worst stragglers, the slowest rank, and an even spread of the rest."""
    ranks = [time.rank for time in report.ranks]
    slowest = max(report.ranks, key=lambda time: time.step_us).rank
    wanted = [slowest, *(one.rank for one in report.stragglers[:3]), *ranks[:: max(1, len(ranks) // 8)], *ranks]
    return sorted(list(dict.fromkeys(wanted))[:_MOST_RANKS])


def _lane(node: Node) -> str:
    return (
        f"thread {node.lane}" if node.on_host else f"{'worker' if node.device == CPU_DEVICE else 'stream'} {node.lane}"
    )


def _colour(node: Node) -> int:
    if node.role == STALL or (node.on_host and node.is_filler):
        return _IDLE
    return _HOST if node.on_host else _COMM if node.comm else _COMPUTE


def timeline_data(report: Report, run: Run, schedule: Schedule, path: list[Step]) -> dict[str, Any]:
    ranks = _chosen_ranks(report)
    shown = Run({rank: run.job[rank] for rank in ranks}, [], {}, run.offsets, run.clock_offsets)
    replayed, critical = retime(shown, schedule), {(step.rank, step.node.id) for step in path}
    names: dict[str, int] = {}
    result, left_out = [], 0
    for rank in ranks:
        nodes, depths = run.job[rank].nodes, {0: -1}
        first = run.job[rank].time_zero()
        for node in nodes:
            depths[node.id] = depths.get(node.parents[0], -1) + 1 if node.parents and node.on_host and node.role else 0
        pairs = [
            (a, b) for a, b in zip(nodes, replayed[rank].nodes, strict=True) if a.role not in (GAP, END) and a.inclusive
        ]
        pairs = [(a, b) for a, b in pairs if not (a.comm and a.comm.batch not in (0, a.id))]  # one bar for a batch
        kept = [pair for pair in pairs if depths[pair[0].id] < _HOST_ROWS]
        kept = sorted(kept, key=lambda pair: -pair[0].inclusive)[: _MOST_SPANS // len(ranks)]
        left_out += len(pairs) - len(kept)
        lanes: dict[tuple[bool, int, str], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for a, b in sorted(kept, key=lambda pair: pair[0].start):
            start, length = (run.offsets[rank] + a.start - first) // _TICK, a.inclusive // _TICK
            name = f"{'batch of transfers' if a.comm.batch else a.comm.kind}: {a.name}" if a.comm else a.name
            lanes[not a.on_host, a.lane, _lane(a)][depths[a.id]] += [
                names.setdefault(name, len(names)), _colour(a) * 2 + ((rank, a.id) in critical), start, length,
                (run.offsets[rank] + b.start) // _TICK - start, b.inclusive // _TICK - length,
            ]  # fmt: skip
        rows = [
            {"label": key[2], "host": not key[0], "rows": [by_depth[d] for d in sorted(by_depth)]}
            for key, by_depth in sorted(lanes.items())
        ]
        result.append({"rank": rank, "lanes": rows})
    width = max(12, min(160, _NAME_BUDGET // max(1, len(names))))
    return {
        "tickUs": _TICK / 1000,
        "names": [short(name, width) for name in names],
        "ranks": result,
        "leftOut": left_out,
    }
