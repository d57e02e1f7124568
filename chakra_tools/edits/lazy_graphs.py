"""A lazy graph's work is launched at its break, by a node that the trace does not have."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chakra_tools.errors import ChakraError
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import COMPUTE, NO_ROW, EdgeKind, Role
from chakra_tools.model.steps import cut_into_steps
from chakra_tools.model.structure import Waits
from chakra_tools.model.tables import Array, Edges, Nodes, is_any_of, positions_in
from chakra_tools.model.validate import validate
from chakra_tools.replay.plan import make_plan
from chakra_tools.replay.run import Run


class Break(NamedTuple):
    rows: Array  # the graph's host nodes
    time: int  # as measured
    launch_cost: int


def launch_at_breaks(run: Run, breaks: list[Break]) -> Run:
    """A graph's last node is cut at the break. The launch comes next, and then the rest of that node."""
    job, timing, waits = run.job, run.timing, Waits(run.job)
    breaks = sorted(breaks, key=lambda one: int(one.rows[-1]))
    lasts, times = np.array([one.rows[-1] for one in breaks]), np.array([one.time for one in breaks])
    new_row = np.arange(len(job.nodes) + 1, dtype=np.int32)
    new_row += 2 * np.searchsorted(lasts, new_row).astype(np.int32)
    new_row[NO_ROW] = NO_ROW

    work, launched_by = timing.work.copy(), np.full(len(job.nodes), NO_ROW, np.int32)
    for one in breaks:
        work[one.rows[job.nodes.role[one.rows] == Role.LAUNCH]] = 0
        launched_by[one.rows] = new_row[one.rows[-1]] + 1
    inside = waits.part_before(lasts, work[lasts], times)
    added = np.array([one.launch_cost for one in breaks]), work[lasts] - inside
    work[lasts] = inside

    edges, order = _rewired(job, lasts, new_row, launched_by)
    comm_ops = {name: new_row[getattr(job.comm_ops, name)] for name in ("node", "issuer", "waiter", "carrier")}
    job = replace(
        job,
        nodes=_with_launches(job.nodes, lasts, new_row, waits, times),
        edges=edges,
        comm_ops=replace(job.comm_ops, **comm_ops),
        costs=replace(job.costs, node=new_row[job.costs.node]),
    )
    plan = make_plan(job, job.collectives)
    if len(plan.stuck):
        raise ChakraError("The host waits, within a lazy graph, for that graph's own work.", "Add --no-host-syncs.")
    job = replace(
        job, steps=cut_into_steps(job, job.steps.marked_by, job.steps.numbers, job.steps.start, job.steps.end)
    )
    validate(job)
    lag = np.append(timing.lag, np.zeros(2 * len(lasts), np.int32))[order]
    return Run(job, replace(timing, work=_inserted(work, lasts, *added), lag=lag), plan)


def _inserted(column: Array, lasts: Array, launch: Array | int, rest: Array | int) -> Array:
    values = np.empty((len(lasts), 2), column.dtype)
    values[:, 0], values[:, 1] = launch, rest
    return np.insert(column, np.repeat(lasts + 1, 2), values.ravel())


def _with_launches(nodes: Nodes, lasts: Array, new_row: Array, waits: Waits, times: Array) -> Nodes:
    inside, duration = waits.part_before(lasts, nodes.duration[lasts], times), nodes.duration.copy()
    duration[lasts] = inside
    at, ids = waits.busy_from(lasts) + inside, []
    for own, first, own_lasts in zip(nodes.ids, nodes.first, nodes.split_by_rank(lasts), strict=False):
        spare = own.max() + np.arange(1, 2 * len(own_lasts) + 1, dtype=np.uint64)
        ids.append(_inserted(own, own_lasts - first, spare[::2], spare[1::2]))
    return Nodes(
        first=nodes.first + 2 * np.searchsorted(lasts, nodes.first).astype(np.int32),
        ids=tuple(ids),
        names=(*nodes.names, "[graph launch]", "[host gap]"),
        lanes=nodes.lanes,
        name=_inserted(nodes.name, lasts, len(nodes.names), len(nodes.names) + 1),
        lane=_inserted(nodes.lane, lasts, nodes.lane[lasts], nodes.lane[lasts]),
        role=_inserted(nodes.role, lasts, Role.LAUNCH, Role.GAP),
        type=_inserted(nodes.type, lasts, COMPUTE, COMPUTE),
        operator=_inserted(nodes.operator, lasts, NO_ROW, NO_ROW),
        parent=_inserted(new_row[nodes.parent], lasts, NO_ROW, NO_ROW),
        start=_inserted(nodes.start, lasts, at, at),
        length=_inserted(nodes.length, lasts, 0, 0),
        duration=_inserted(duration, lasts, 0, nodes.duration[lasts] - inside),
    )


def _rewired(job: Job, lasts: Array, new_row: Array, launched_by: Array) -> tuple[Edges, Array]:
    """The edges, and the place that each had among the old ones followed by the added ones."""
    edges, source = job.edges, new_row[job.edges.source]
    resumes = job.nodes.on_host[edges.target] & is_any_of(edges.kind, EdgeKind.PLAIN, EdgeKind.HANDOVER)
    source[resumes & (positions_in(lasts, edges.source) != NO_ROW)] += 2
    launches = edges.of_kind(EdgeKind.LAUNCH)
    launches = launches[positions_in(job.nodes.on_gpu, edges.target[launches]) != NO_ROW]
    launches = launches[launched_by[edges.source[launches]] != NO_ROW]
    source[launches] = launched_by[edges.source[launches]]
    added, plain = np.concatenate([new_row[lasts], new_row[lasts] + 1]), np.zeros(2 * len(lasts), np.uint8)
    target = np.concatenate([new_row[edges.target], added + 1])
    order = np.argsort(target, kind="stable")
    columns = target, np.append(source, added), np.append(edges.kind, plain), np.append(edges.inferred, plain)
    return Edges(*(column[order] for column in columns)), order
