"""All ranks in one Chrome trace, for Perfetto."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike, whole_file
from chakra_tools.graph.model import CPU_DEVICE, END, GAP, LAUNCH, STALL, Graph, Job, Node
from chakra_tools.graph.simulation import Schedule
from chakra_tools.replay.player import play
from chakra_tools.replay.retiming import retime
from chakra_tools.replay.settling import Run
from chakra_tools.report.astra_log import read_log
from chakra_tools.report.critical_path import Step, critical_path, kind_of

Event = dict[str, Any]
Times = dict[int, dict[int, tuple[int, int]]]  # by rank and node id: start and end
_PATH_TRACK = 0


def measured_events(run: Run) -> Iterator[Event]:
    return _events(run.job, _times_of(run.job, run.offsets), critical_path(run.job, play(run)))


def replayed_events(run: Run) -> Iterator[Event]:
    schedule = play(run)
    return _events(run.job, _times_of(retime(run, schedule), run.offsets), critical_path(run.job, schedule))


def logged_events(run: Run, log: PathLike) -> Iterator[Event]:
    known = {(rank, node.id) for rank, graph in run.job.items() for node in graph.nodes}
    schedule = Schedule({rank: {} for rank in run.job}, {rank: {} for rank in run.job})
    for node in read_log(log, run.notes):
        if (node.rank, node.id) not in known:
            raise ChakraError(
                f"{log} is not of these graphs: they have no node {node.id} on rank {node.rank}.", "Check the prefix."
            )
        schedule.start[node.rank][node.id], schedule.end[node.rank][node.id] = node.start, node.end
    run.notes.count("left out", "nodes that are not in the log", len(known) - sum(map(len, schedule.end.values())))
    for meeting in run.meetings:
        ran = [(rank, node) for rank, node in meeting.members if node in schedule.end[rank]]
        last = max(ran, key=lambda key: schedule.start[key[0]][key[1]], default=None)
        for rank, node_id in ran:
            if last and schedule.start[rank][node_id] < schedule.start[last[0]][last[1]] <= schedule.end[rank][node_id]:
                schedule.last_to_arrive[rank, node_id] = last
    times = {
        rank: {node: (schedule.start[rank][node], end) for node, end in ends.items()}
        for rank, ends in schedule.end.items()
    }
    return _events(run.job, times, critical_path(run.job, schedule))


def _times_of(job: Job, offsets: dict[int, int]) -> Times:
    times: Times = {}
    for rank, graph in job.items():
        own = times[rank] = {}
        shift = offsets[rank] - graph.time_zero()
        for node in graph.nodes:
            if node.role in (GAP, END):  # a gap belongs to no event, and would not nest
                continue
            start, end = node.start + shift, node.end + shift
            if node.on_host and node.role and node.parents and node.parents[0] in own:
                end = max(start, min(end, own[node.parents[0]][1]))  # rounding can leave a child past its parent
            own[node.id] = start, end
    return times


def _events(job: Job, times: Times, path: list[Step]) -> Iterator[Event]:
    critical, arrows = {(step.rank, step.node.id) for step in path if step.end > step.start}, itertools.count(1)
    for rank, graph in job.items():
        yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
        yield {"ph": "M", "name": "process_sort_index", "pid": rank, "args": {"sort_index": rank}}
        yield from _rank_events(rank, graph, times[rank], critical, arrows)
    for step in path:
        if step.end > step.start:
            yield {
                **_slice(step.node.name, "critical path", step.rank, _PATH_TRACK, step.start, step.end),
                "cname": "terrible",
            }


def _track_name(node: Node) -> str:
    if node.on_host:
        return f"thread {node.lane}"
    if node.comm and (node.comm.batch or node.device == CPU_DEVICE) and node.comm.peer >= 0:  # these run side by side
        return f"{node.comm.kind} with rank {node.comm.peer}"
    if not node.role:
        return kind_of(node)
    return f"worker {node.lane}" if node.device == CPU_DEVICE else f"device {node.device} stream {node.lane}"


def _rank_events(
    rank: int, graph: Graph, times: dict[int, tuple[int, int]], critical: set[tuple[int, int]], arrows: Iterator[int]
) -> Iterator[Event]:
    tracks, track_of = {"critical path": _PATH_TRACK}, {}
    stalled = {}
    for node in graph.nodes:
        if node.id not in times:
            continue
        track = track_of[node.id] = tracks.setdefault(_track_name(node), len(tracks))
        args: dict[str, Any] = {"id": node.id, "critical": (rank, node.id) in critical}
        if node.comm is not None:
            args |= {"call": node.comm.kind, "bytes": node.comm.bytes, "group": node.comm.group}
        yield {**_slice(node.name, node.role or kind_of(node), rank, track, *times[node.id]), "args": args}
        launches = [edge.source for edge in node.edges if edge.kind == LAUNCH and edge.source in times]
        if node.role == STALL:
            stalled[node.id] = launches
            continue
        for launch in launches + [one for source in node.after for one in stalled.get(source, ())]:
            arrow = {"name": "launch", "cat": "launch", "id": next(arrows), "pid": rank}
            yield {**arrow, "ph": "s", "tid": track_of[launch], "ts": times[launch][0] / 1000}
            yield {**arrow, "ph": "f", "bp": "e", "tid": track, "ts": times[node.id][0] / 1000}
    for name, track in tracks.items():
        yield {"ph": "M", "name": "thread_name", "pid": rank, "tid": track, "args": {"name": name}}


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


def write_chrome_trace(events: Iterable[Event], path: PathLike, header: dict[str, Any]) -> int:
    """Returns the number of events."""
    encode, count = msgspec.json.Encoder().encode, 0
    with whole_file(path) as stream:
        stream.write(encode(header)[:-1] + b',"traceEvents":[')
        for count, event in enumerate(events, 1):
            stream.write((b",\n" if count > 1 else b"\n") + encode(event))
        stream.write(b"\n]}\n")
    return count
