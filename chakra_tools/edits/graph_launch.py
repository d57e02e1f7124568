"""Phases of a step run as whole graphs: replayed like CUDA graphs, or recorded lazily and launched at a break."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Literal

import numpy as np

from chakra_tools.edits.graphed_callables import left_of_backward, left_of_forward
from chakra_tools.edits.host_syncs import without_edges
from chakra_tools.edits.lazy_graphs import Break, launch_at_breaks
from chakra_tools.edits.selection import require_our_graphs
from chakra_tools.errors import ChakraError
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW, EdgeKind, Role
from chakra_tools.model.naming import outermost_operators
from chakra_tools.model.phases import Phases
from chakra_tools.model.spans import NO_SPANS, Spans
from chakra_tools.model.stalls import UNEXPLAINED, find_stalls
from chakra_tools.model.structure import Waits, host_syncs
from chakra_tools.model.tables import Array, positions_in, rows_where
from chakra_tools.notes import Notes
from chakra_tools.replay.run import Run

GraphMode = Literal["replay", "lazy"]
Piece = tuple[Array, int]  # the host nodes of one graph, and the measured time of its break
Savings = Literal["least", "likely", "most"]  # the ends are for a prediction's range
# Multiples of the estimated work that stays on the host.
_HOST_LEFT = {"least": 1.5, "likely": 1.0, "most": 0.5}
_MOST_PHASES_COMPARED = 4


def parse_plan(plan: str) -> list[list[str]]:
    graphs = [[phase.strip() for phase in graph.split("+")] for graph in plan.split(",")]
    phases = [phase for graph in graphs for phase in graph]
    if not all(phases) or len(set(phases)) < len(phases):
        raise ChakraError(f"{plan!r} is not a list of distinct phases.", "Write it like forward+backward,optimizer.")
    return graphs


def are_callables(plan: str) -> bool:
    """Tell whether forward and backward are separate graphs, as make_graphed_callables makes them."""
    return ["forward"] in parse_plan(plan) and ["backward"] in parse_plan(plan)


def regroupings(plan: str) -> list[str]:
    """Return every way to join or separate the plan's phases."""
    phases = [phase for graph in parse_plan(plan) for phase in graph]
    if not 1 < len(phases) <= _MOST_PHASES_COMPARED:
        return []
    plans = []
    for separators in itertools.product("+,", repeat=len(phases) - 1):
        rest = (separator + phase for separator, phase in zip(separators, phases[1:], strict=True))
        plans.append(phases[0] + "".join(rest))
    return plans


def graph_launch(run: Run, chosen: Array, plan: str, mode: GraphMode, savings: Savings, notes: Notes) -> Run:
    require_our_graphs(run.job, "--graph-launch")
    phases = Phases(run.job)
    graphs = parse_plan(plan)
    instances = _instances_by_rank(phases, chosen, graphs)
    queued = run.job.edges.target[run.job.edges.of_kind(EdgeKind.QUEUE_WAIT)]
    job = without_edges(run.job, EdgeKind.QUEUE_WAIT, _inside(run.job, instances, queued))  # a graph takes one place
    syncs = _inside(job, instances, host_syncs(job))
    _name_syncs(job, syncs, notes)

    work = run.timing.work.copy()
    waits = Waits(job)
    breaks = []
    graph_of = np.full(len(job.nodes), NO_ROW, np.int32)
    is_graph_launch = job.nodes.names_where(lambda name: "Graph" in name)
    leaves_host_work = are_callables(plan)
    for index, rank_syncs in enumerate(job.nodes.split_by_rank(syncs)):
        cost = _launch_cost(job, work, index, is_graph_launch)
        for rows, end in _pieces(job, index, instances[index], rank_syncs):
            if mode == "lazy":
                breaks.append(Break(rows, end, cost))
                continue
            saved = waits.part_before(rows, work[rows], np.array(end))
            left = _left_on_the_host(phases, index, rows, saved) if leaves_host_work else np.zeros_like(saved)
            work[rows] += np.rint(left * _HOST_LEFT[savings]).astype(np.int64) - saved
            work[rows[0]] += cost
            graph_of[rows] = rows[0]
    lag = run.timing.lag if savings == "least" or breaks else _back_to_back(job, graph_of, work, run.timing.lag)
    run = replace(run, job=job, timing=replace(run.timing, work=work, lag=lag))
    return launch_at_breaks(run, breaks) if breaks else run


def _left_on_the_host(phases: Phases, rank_index: int, rows: Array, saved: Array) -> Array:
    start = phases.nodes.start[rows[:1]]
    for phase, left_of in (("forward", left_of_forward), ("backward", left_of_backward)):
        if phases.spans(phase)[rank_index].holds(start)[0]:
            return left_of(phases.graphs, rows, saved)
    return np.zeros_like(saved)


def _back_to_back(job: Job, graph_of: Array, work: Array, lag: Array) -> Array:
    """In a graph, a kernel follows the one before it at once. Return the new lags, and take stalls out of `work`."""
    edges = job.edges
    launches = job.edges.of_kind(EdgeKind.LAUNCH)
    launches = launches[
        (graph_of[edges.source[launches]] != NO_ROW)
        & (positions_in(job.nodes.on_gpu, edges.target[launches]) != NO_ROW)
    ]
    heads = edges.target[launches]
    lag = lag.copy()
    graph_of[heads] = graph_of[edges.source[launches]]
    stalled = heads[job.nodes.role[heads] == Role.STALL]
    graph_of[stalled + 1] = graph_of[stalled]  # its work stands right behind a stall
    stalls = find_stalls(job)
    work[stalls.row[(stalls.cause == UNEXPLAINED) & (graph_of[stalls.row] != NO_ROW)]] = 0
    queued = rows_where((edges.kind == int(EdgeKind.PLAIN)) & (lag > 0))
    source_graph = graph_of[edges.source[queued]]
    target_graph = graph_of[edges.target[queued]]
    lag[queued[(source_graph == target_graph) & (source_graph != NO_ROW)]] = 0
    return lag


def _instances_by_rank(phases: Phases, chosen: Array, graphs: list[list[str]]) -> list[Spans]:
    spans = {phase: phases.spans(phase) for joined in graphs for phase in joined}
    for phase in sorted(spans):
        if not any(len(phase_spans.start) for phase_spans in itertools.compress(spans[phase], chosen)):
            advice = (
                "Phases are forward, backward and optimizer where PyTorch recorded them, or the name of an annotation."
            )
            raise ChakraError(f"The graphs have no phase {phase!r}.", advice)
    return [
        _instances(graphs, {phase: phase_spans[index] for phase, phase_spans in spans.items()}) if wanted else NO_SPANS
        for index, wanted in enumerate(chosen)
    ]


def _instances(graphs: list[list[str]], phases: dict[str, Spans]) -> Spans:
    """Return when each graph ran. Phases joined by + make one graph, with all between them, if they follow in order."""
    runs = []
    for graph_index, joined in enumerate(graphs):
        for position, phase in enumerate(joined):
            for start, end in zip(phases[phase].start.tolist(), phases[phase].end.tolist(), strict=True):
                runs.append((start, end, graph_index, position))

    starts: list[int] = []
    ends: list[int] = []
    previous_graph = None
    previous_position = 0
    for start, end, graph_index, position in sorted(runs):
        overlaps = bool(ends) and start < ends[-1]
        continues = graph_index == previous_graph and position > previous_position
        if overlaps or continues:
            ends[-1] = max(end, ends[-1])
        else:
            starts.append(start)
            ends.append(end)
        previous_graph = graph_index
        previous_position = position
    return Spans(np.array(starts, dtype=np.int64), np.array(ends, dtype=np.int64))


def _inside(job: Job, instances: list[Spans], rows: Array) -> Array:
    by_rank = zip(instances, job.nodes.split_by_rank(rows), strict=True)
    return np.concatenate(
        [
            rows[:0],
            *(rank_rows[spans.holds(job.nodes.start[rank_rows])] for spans, rank_rows in by_rank if len(rank_rows)),
        ]
    )


def _name_syncs(job: Job, syncs: Array, notes: Notes) -> None:
    names = job.nodes.names
    pairs = zip(outermost_operators(job.nodes, syncs).tolist(), job.nodes.name[syncs].tolist(), strict=True)
    for (operator, call), count in Counter(pairs).items():
        text = f"host syncs that break a graph, in {names[operator]} ({names[call]})"
        notes.count("warning", "syncs_break_graph", text, count)


def _pieces(job: Job, rank_index: int, instances: Spans, syncs: Array) -> Iterator[Piece]:
    """Yield the rank's graphs, cut at each host sync, which needs its result. A piece that launches nothing is no
    graph.
    """
    nodes = job.nodes
    rank_rows = job.nodes.by_rank[rank_index]
    instance = instances.around(nodes.start[rank_rows])
    rows = np.flatnonzero((instance != NO_ROW) & nodes.on_host[rank_rows] & (nodes.role[rank_rows] != int(Role.END)))
    rows = rows[np.argsort(instance[rows], kind="stable")]
    is_sync = np.zeros(len(instance), dtype=bool)
    is_sync[syncs - rank_rows.start] = True
    cuts = np.flatnonzero((np.diff(instance[rows]) != 0) | is_sync[rows[1:]]) + 1
    for piece in np.split(rows, cuts):
        if (nodes.role[rank_rows][piece] == int(Role.LAUNCH)).any():
            yield piece + rank_rows.start, int(instances.end[instance[piece[0]]])


def _launch_cost(job: Job, work: Array, rank_index: int, is_graph_launch: Array) -> int:
    """Return the host's median time for launching a CUDA graph on this rank, or else a kernel."""
    rank_rows = job.nodes.by_rank[rank_index]
    launches = rank_rows.start + np.flatnonzero(job.nodes.role[rank_rows] == int(Role.LAUNCH))
    of_graphs = launches[is_graph_launch[job.nodes.name[launches]]]
    return round(median(work[of_graphs if len(of_graphs) else launches].tolist())) if len(launches) else 0
