"""Lazy graphs: all of a graph's work is launched at its break, by a node that is added to the job."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chakra_tools.errors import ChakraError
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import COMPUTE, NO_ROW, EdgeKind, Role
from chakra_tools.model.steps import cut_into_steps
from chakra_tools.model.structure import Waits
from chakra_tools.model.tables import Array, Edges, Nodes, Steps, is_any_of, positions_in
from chakra_tools.model.validate import validate
from chakra_tools.replay.plan import make_plan
from chakra_tools.replay.run import Run


class Break(NamedTuple):
    rows: Array  # the graph's host nodes
    time: int  # as measured
    launch_cost: int


def launch_at_breaks(run: Run, breaks: list[Break]) -> Run:
    """Cut each graph's last host node at the break. The launch comes next, and then the rest of that node."""
    job = run.job
    timing = run.timing
    waits = Waits(run.job)
    breaks = sorted(breaks, key=lambda graph_break: int(graph_break.rows[-1]))
    last_rows = np.array([graph_break.rows[-1] for graph_break in breaks])
    times = np.array([graph_break.time for graph_break in breaks])
    new_row = np.arange(len(job.nodes) + 1, dtype=np.int32)
    new_row += 2 * np.searchsorted(last_rows, new_row).astype(np.int32)
    new_row[NO_ROW] = NO_ROW

    work = timing.work.copy()
    launched_by = np.full(len(job.nodes), NO_ROW, np.int32)
    for graph_break in breaks:
        work[graph_break.rows[job.nodes.role[graph_break.rows] == Role.LAUNCH]] = 0
        launched_by[graph_break.rows] = new_row[graph_break.rows[-1]] + 1
    inside = waits.part_before(last_rows, work[last_rows], times)
    added = np.array([graph_break.launch_cost for graph_break in breaks]), work[last_rows] - inside
    work[last_rows] = inside

    edges, order = _rewired(job, last_rows, new_row, launched_by)
    comm_ops = {name: new_row[getattr(job.comm_ops, name)] for name in ("node", "issuer", "waiter", "carrier")}
    job = replace(
        job,
        nodes=_with_launches(job.nodes, last_rows, new_row, waits, times),
        edges=edges,
        comm_ops=replace(job.comm_ops, **comm_ops),
        costs=replace(job.costs, node=new_row[job.costs.node]),
    )
    job = replace(job, steps=_with_the_same_steps(job))
    plan = make_plan(job, job.collectives)
    if len(plan.stuck):
        raise ChakraError("The host waits, within a lazy graph, for that graph's own work.", "Add --no-host-syncs.")

    validate(job)
    lag = np.append(timing.lag, np.zeros(2 * len(last_rows), np.int32))[order]
    return Run(job, replace(timing, work=_inserted(work, last_rows, *added), lag=lag), plan)


def _inserted(column: Array, last_rows: Array, launch: Array | int, rest: Array | int) -> Array:
    """Return the column with two items after each of `last_rows`: one for the launch, and one for the rest."""
    values = np.empty((len(last_rows), 2), column.dtype)
    values[:, 0] = launch
    values[:, 1] = rest
    return np.insert(column, np.repeat(last_rows + 1, 2), values.ravel())


def _with_launches(nodes: Nodes, last_rows: Array, new_row: Array, waits: Waits, times: Array) -> Nodes:
    inside = waits.part_before(last_rows, nodes.duration[last_rows], times)
    duration = nodes.duration.copy()
    duration[last_rows] = inside
    break_time = waits.busy_from(last_rows) + inside
    ids = []
    for rank_ids, first, rank_last_rows in zip(nodes.ids, nodes.first, nodes.split_by_rank(last_rows), strict=False):
        spare = rank_ids.max() + np.arange(1, 2 * len(rank_last_rows) + 1, dtype=np.uint64)
        ids.append(_inserted(rank_ids, rank_last_rows - first, spare[::2], spare[1::2]))
    return Nodes(
        first=nodes.first + 2 * np.searchsorted(last_rows, nodes.first).astype(np.int32),
        ids=tuple(ids),
        names=(*nodes.names, "[graph launch]", "[host gap]"),
        lanes=nodes.lanes,
        name=_inserted(nodes.name, last_rows, len(nodes.names), len(nodes.names) + 1),
        lane=_inserted(nodes.lane, last_rows, nodes.lane[last_rows], nodes.lane[last_rows]),
        role=_inserted(nodes.role, last_rows, Role.LAUNCH, Role.GAP),
        type=_inserted(nodes.type, last_rows, COMPUTE, COMPUTE),
        operator=_inserted(nodes.operator, last_rows, NO_ROW, NO_ROW),
        parent=_inserted(new_row[nodes.parent], last_rows, NO_ROW, NO_ROW),
        start=_inserted(nodes.start, last_rows, break_time, break_time),
        length=_inserted(nodes.length, last_rows, 0, 0),
        duration=_inserted(duration, last_rows, 0, nodes.duration[last_rows] - inside),
    )


def _rewired(job: Job, last_rows: Array, new_row: Array, launched_by: Array) -> tuple[Edges, Array]:
    """Return the new edges, and the index that each had in the list of old edges followed by the added ones."""
    edges = job.edges
    source = new_row[job.edges.source]
    resumes = job.nodes.on_host[edges.target] & is_any_of(edges.kind, EdgeKind.PLAIN, EdgeKind.HANDOVER)
    source[resumes & (positions_in(last_rows, edges.source) != NO_ROW)] += 2
    launches = edges.of_kind(EdgeKind.LAUNCH)
    launches = launches[positions_in(job.nodes.on_gpu, edges.target[launches]) != NO_ROW]
    launches = launches[launched_by[edges.source[launches]] != NO_ROW]
    source[launches] = launched_by[edges.source[launches]]
    added = np.concatenate([new_row[last_rows], new_row[last_rows] + 1])
    plain = np.zeros(2 * len(last_rows), np.uint8)
    target = np.concatenate([new_row[edges.target], added + 1])
    order = np.argsort(target, kind="stable")
    columns = target, np.append(source, added), np.append(edges.kind, plain), np.append(edges.inferred, plain)
    return Edges(*(column[order] for column in columns)), order


def _with_the_same_steps(job: Job) -> Steps:
    before = job.steps
    steps = cut_into_steps(job, before.marked_by, before.numbers, before.start, before.end)
    return replace(steps, typical=before.typical, spread=before.spread)
