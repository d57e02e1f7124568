"""Read one step of a run as a program for each rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.et.loading import read_payloads
from chakra_tools.et.reader import stored_operator
from chakra_tools.hardware.op_spec import OpSpec
from chakra_tools.job.kinds import (
    ANNOTATION,
    BACKWARD_PREFIX,
    CPU_DEVICE,
    GAP,
    LAUNCH_CALL,
    MARK,
    NO_ROW,
    OPERATOR,
    STEP_PREFIX,
    WAIT,
    ZERO_GRAD_PREFIX,
    EdgeKind,
    Role,
    launches_a_graph,
)
from chakra_tools.job.phases import PHASES, Phases
from chakra_tools.job.replay.host_time import split_by_owner
from chakra_tools.job.replay.periods import is_leading_stall, waits_for_earlier_steps
from chakra_tools.job.replay.run import Run
from chakra_tools.job.structure import Waits, launchers
from chakra_tools.predict.model.like_ranks import needs_of_comm_ops
from chakra_tools.predict.model.parameters import mark_reductions
from chakra_tools.predict.program.program import PLAIN, Call, Comm, Link, Op, Program, graph_launch_of
from chakra_tools.records import Operator

# What these call is part of them. Any other record may hold whole layers, as a compiled region does.
_WHOLE_OPERATORS = ("aten::", "c10d::", "_c10d_functional::")
_SAME_STEP = 0.01  # of its time
_ROLE_NAMES = {int(role): role.name.lower() for role in Role}
_LINK_KINDS = {
    int(kind): PLAIN if kind == EdgeKind.PLAIN else kind.name.lower() for kind in EdgeKind if kind < EdgeKind.ORDER
}

_OpOf = dict[int, Op]  # by row


def read_programs(run: Run, step_index: int, first_like: Sequence[int]) -> list[Program]:
    """Return the program of each rank that is the first of its like. `first_like` has that index for every rank."""
    reader = _Reader(run, step_index)
    programs = {index: reader.program_of(index) for index in dict.fromkeys(first_like)}
    for rank, index in zip(run.job.ranks, first_like, strict=True):
        programs[index].like_ranks.append(rank)
    return list(programs.values())


class _Reader:
    def __init__(self, run: Run, step_index: int) -> None:
        job = run.job
        self._job = job
        self._timing = run.timing
        self._is_in_step = (job.steps.of_node == step_index) & (job.nodes.role != Role.END)
        self._phases = Phases(job).of_nodes()
        self._waits = Waits(job)
        self._earlier_waits = waits_for_earlier_steps(job, run.timing, step_index)

        self._work = run.timing.work.astype(float)
        self._work[job.steps.tails] *= job.steps.tail_inside
        self._work[job.steps.earlier_waits] = 0
        stalls = np.setdiff1d(job.nodes.with_role(Role.STALL), job.steps.earlier_waits)
        stalls = stalls[self._is_in_step[stalls] & is_leading_stall(job, stalls, step_index)]
        self._lasting_stalls: list[int] = []
        if _are_the_step_before(run, step_index, stalls):
            self._work[stalls] = 0  # the edited step before takes their place
        else:
            self._lasting_stalls = stalls.tolist()
        off_host = job.nodes.off_host
        self._launcher = np.full(len(job.nodes), NO_ROW)
        self._launcher[off_host] = launchers(job)
        self._launcher[off_host] = self._launcher[job.stall_before(off_host)]
        self._needs = needs_of_comm_ops(job)

    def program_of(self, index: int) -> Program:
        job = self._job
        rank_rows = job.nodes.by_rank[index]
        rows = rank_rows.start + np.flatnonzero(self._is_in_step[rank_rows])
        ops = self._ops(index, rows)
        self._add_times(ops)
        self._add_links(ops, rank_rows)
        self._add_device_facts(ops)
        self._add_comms(ops)
        for stall in filter(None, map(ops.get, self._lasting_stalls)):
            stall.happens_once = True
            stall.may_shrink = stall.work
        for number, site in enumerate(job.infos[index].sites):
            for row in job.nodes.rows_of(index, site.at).tolist():
                if row in ops:
                    ops[row].site = number

        main_lane = int(job.nodes.lanes.number[job.main_lanes[index]])
        calls = self._calls(ops, main_lane)
        mark_reductions(calls)
        return Program(job.ranks[index], job.infos[index].copy(), calls, main_lane, bool(job.computes_on_host[index]))

    def _ops(self, index: int, rows: Array) -> _OpOf:
        nodes = self._job.nodes
        lanes = nodes.lanes
        names = nodes.names
        payloads = read_payloads(self._job.sources[index])
        lane = nodes.lane[rows]
        columns = (
            rows,
            nodes.ids[index][rows - nodes.first[index]],
            *(column[rows] for column in (nodes.name, nodes.role, nodes.type, nodes.parent, self._work)),
            *(column[lane] for column in (lanes.on_host, lanes.number, lanes.device)),
        )
        ops: _OpOf = {}
        for row, node_id, name, role, node_type, parent, work, on_host, number, device in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            op = Op(
                names[name], _ROLE_NAMES[role], on_host, number, (work,), ops.get(parent), None, None, device, node_type
            )
            payload = payloads.get(node_id)
            if isinstance(payload, Operator):
                op.spec = OpSpec(payload)
            elif payload:
                op.stored = payload
                if op.role == OPERATOR:
                    op.spec = op.stored_as = OpSpec(stored_operator(op.name, payload))
            ops[row] = op
        return ops

    def _add_times(self, ops: _OpOf) -> None:
        host_rows = np.array([row for row, op in ops.items() if op.on_host], dtype=np.int64)
        pieces = split_by_owner(self._job, self._waits, host_rows)
        rows = host_rows[pieces.place]
        lengths = (pieces.end - pieces.start) * self._work[rows]
        order = np.argsort(rows, kind="stable")
        owners = tuple(map(ops.get, pieces.owner[order].tolist()))
        times = tuple(lengths[order].tolist())
        bounds = (np.searchsorted(rows[order], host_rows, side).tolist() for side in ("left", "right"))
        for op, first, stop in zip(map(ops.__getitem__, host_rows.tolist()), *bounds, strict=True):
            if first == stop:
                op.owners = (None,)
            elif stop - first > 1 or owners[first] is not op:
                op.owners = owners[first:stop]
                op.times = times[first:stop]
            else:
                op.times = (times[first],)

    def _add_links(self, ops: _OpOf, rank_rows: slice) -> None:
        edges = self._job.edges
        ahead_on_lane = {}
        last_on_lane: dict[tuple[bool, int, int], int] = {}
        for row, op in ops.items():
            lane = (op.on_host, op.device, op.lane)
            ahead_on_lane[row] = last_on_lane.get(lane)
            last_on_lane[lane] = row
            op.follows_lane = op.device != CPU_DEVICE and op.role != MARK

        incoming = edges.into(rank_rows)
        columns = edges.target, edges.source, edges.kind, edges.inferred, self._timing.lag
        for target, source, kind, inferred, lag in zip(*(column[incoming].tolist() for column in columns), strict=True):
            if target not in ops or kind not in _LINK_KINDS:
                continue
            op = ops[target]
            if _LINK_KINDS[kind] == PLAIN and (source == ahead_on_lane[target] or source not in ops):
                op.follows_lane = True
                op.lane_lag = lag
            elif source in ops:
                op.links += (Link(ops[source], _LINK_KINDS[kind], bool(inferred), lag),)

        earlier = self._earlier_waits
        for target, source in zip(earlier.target.tolist(), earlier.source.tolist(), strict=True):
            if target in ops and source in ops:
                ops[target].links += (Link(ops[source], PLAIN, reaches_back=True),)

    def _add_device_facts(self, ops: _OpOf) -> None:
        job = self._job
        rows = np.array([row for row, op in ops.items() if not op.on_host], dtype=np.int64)
        positions = np.searchsorted(job.nodes.off_host, rows)
        costs = job.costs.of_rows(rows)
        timing = self._timing
        columns = rows, timing.lead[positions], timing.queue_lag[positions], costs.kernel, costs.flops, costs.bytes
        for row, lead, queue_lag, kernel, flops, size in zip(*(column.tolist() for column in columns), strict=True):
            op = ops[row]
            op.lead = lead
            op.queue_lag = queue_lag
            op.kernel = costs.kernels[kernel] if any(costs.kernels[kernel]) else None
            op.flops = flops if flops >= 0 else None
            op.bytes = size if size >= 0 else None

    def _add_comms(self, ops: _OpOf) -> None:
        comm_ops = self._job.comm_ops
        first, stop = np.searchsorted(comm_ops.node, [min(ops, default=0), max(ops, default=0) + 1]).tolist()
        for index in range(first, stop):
            op = ops.get(int(comm_ops.node[index]))
            if op is None:
                continue
            record = comm_ops.records[index]
            op.comm = Comm(
                record=record,
                traced_row=index,
                transfer=float(self._timing.transfer[index]),
                issuer=ops.get(int(comm_ops.issuer[index])),
                carrier=ops.get(int(comm_ops.carrier[index])),
                meets_peers=bool(self._needs[index]),
                is_buffered=record.kind == "send" and self._needs[index] == 1,
            )
            if waiter := ops.get(int(comm_ops.waiter[index])):
                waiter.awaits += (op,)

    def _calls(self, ops: _OpOf, main_lane: int) -> list[Call]:
        """Group the ops into calls.

        The calls of background threads come first, so that they stand in no layer and no microbatch.
        """
        model_lanes = _lanes_of_the_model(ops, self._launcher) | {main_lane}
        background: list[Op] = []
        calls: list[Call] = []
        index_of: dict[Op, int] = {}
        before_next_call: list[Op] = []
        last_on_stream: dict[tuple[int, int], int] = {}
        has_graphs = any(map(launches_a_graph, self._job.nodes.names))
        for row, op in (_with_launches_before_captures(ops) if has_graphs else ops).items():
            if op.on_host and op.lane not in model_lanes:
                background.append(op)
            elif not op.on_host and calls:
                # Device work joins the call that launched it, unless it follows work of a later call.
                launcher = ops.get(int(self._launcher[row]))
                indexes = [index_of.get(launcher, len(calls) - 1) if launcher else len(calls) - 1]
                indexes += [index_of.get(link.source, 0) for link in op.links if not link.reaches_back]
                if has_graphs and op.parent and graph_launch_of(op):
                    indexes.append(index_of.get(op.parent, 0))
                index = max(*indexes, last_on_stream.get((op.device, op.lane), 0))
                last_on_stream[op.device, op.lane] = index
                index_of[op] = index
                calls[index].ops.append(op)
            elif op.role in (GAP, WAIT) and calls and op.lane not in (main_lane, calls[-1].head.lane):
                before_next_call.append(op)  # the backward thread is being woken
            else:
                if not calls or before_next_call or _opens_a_call(op):
                    calls.append(Call([], self._phase_of(row, op)))
                if before_next_call:
                    index_of.update(dict.fromkeys(before_next_call, len(calls) - 1))
                    calls[-1].ops += before_next_call
                    calls.append(Call([], calls[-1].phase))
                    before_next_call = []
                index_of[op] = len(calls) - 1
                calls[-1].ops.append(op)
        if before_next_call:
            calls.append(Call(before_next_call, "other"))
        if background:
            calls.insert(0, Call(background, "other", is_background=True))
        return calls

    def _phase_of(self, row: int, op: Op) -> str:
        if op.is_within(ZERO_GRAD_PREFIX) or op.name.startswith(STEP_PREFIX):  # it may start with forward
            return "other"
        return PHASES[int(self._phases[row])]


def _with_launches_before_captures(ops: _OpOf) -> _OpOf:
    """Move each launch of a CUDA graph in front of its captured operators, which take no time.

    Each kernel of the graph can then be in the call of its own operator, as an eager one is.
    """
    row_of = {op: row for row, op in ops.items()}
    first_captured: dict[Op, int] = {}  # by launch
    for op in ops.values():
        if link := graph_launch_of(op):
            launch = link.source
            around_both = set(launch.ancestors())
            for operator in op.ancestors():
                if operator not in around_both and not operator.work and operator.lane == launch.lane:
                    first_captured[launch] = min(row_of[operator], first_captured.get(launch, row_of[launch]))

    place: dict[int, float] = {}
    for launch, row in first_captured.items():
        first = ops[row]
        place[row_of[launch]] = row - 0.5
        if first is not launch:  # the launch now has to wait for what that operator waited for
            launch.links += first.links
            launch.follows_lane = first.follows_lane
            first.links = ()
            first.follows_lane = True
    return {row: ops[row] for row in sorted(ops, key=lambda row: place.get(row, row))}


def _are_the_step_before(run: Run, step_index: int, stalls: Array) -> bool:
    """Tell whether the step, played again and again, takes as long without these stalls."""
    if not len(stalls):
        return True
    work = run.timing.work.copy()
    work[stalls] = 0
    without = replace(run, timing=replace(run.timing, work=work))
    return without.periods(step_index).of_job >= (1 - _SAME_STEP) * run.periods(step_index).of_job


def _lanes_of_the_model(ops: _OpOf, launcher: Array) -> set[int]:
    """Return the threads that run backward or launch kernels."""
    lanes = {op.lane for op in ops.values() if op.on_host and op.name.startswith(BACKWARD_PREFIX)}
    for row, op in ops.items():
        if not op.on_host and int(launcher[row]) in ops:
            lanes.add(ops[int(launcher[row])].lane)
    return lanes


def _opens_a_call(op: Op) -> bool:
    if op.role == LAUNCH_CALL:  # without an operator around it, a kernel stands for itself
        return op.parent is None or op.parent.role == ANNOTATION
    if op.role not in (OPERATOR, ANNOTATION):
        return False
    return op.parent is None or not op.parent.is_within(_WHOLE_OPERATORS)
