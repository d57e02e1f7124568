"""What else may be true of a what-if: the same run, with each thing that we do not know at its extremes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from chakra_tools.edits.graph_launch import are_callables
from chakra_tools.edits.remove_profiler import scaled_removal
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW, EdgeKind, Role
from chakra_tools.model.stalls import IN_A_GRAPH, find_stalls
from chakra_tools.model.tables import Array, positions_in, rows_where
from chakra_tools.predict.changes import Changed, apply_changes
from chakra_tools.predict.speeds import host_speed, rounded_ns
from chakra_tools.predict.step_range import Alternative
from chakra_tools.replay.run import Run

_NEGLIGIBLE_SHARE = 0.001  # of the ranks' windows
# The profiler's real cost, as multiples of our estimate. The upper end removes far less than three times as much,
# since an event never becomes shorter than zero.
_PROFILER_COST_SCALES = (0.75, 3.0)


def alternatives_to(changed: Changed) -> Iterator[Alternative]:
    if not changed.descriptions:
        return
    yield from _stalls(changed)
    yield from _untraced_peers(changed)

    what_if = changed.what_if
    unprofiled = changed.unprofiled
    after_profiler = replace(what_if, without_profiler=False, step_time_us=None)
    change_again = partial(apply_changes, what_if=after_profiler, hardware=changed.hardware)
    if changed.hardware:
        for cause, hardware in changed.hardware.alternatives:
            yield cause, change_again(unprofiled, hardware=hardware).run
    for timing in changed.other_starts:
        yield "model_edit", change_again(replace(unprofiled, timing=timing)).run
    if (without_guesses := _without_guessed_waits(unprofiled)) is not None:
        yield "guessed_edges", change_again(without_guesses).run
    for run in _other_profiler_removals(changed):
        yield "profiler", change_again(run).run
    if what_if.graph_launch is not None and what_if.graph_mode == "replay":
        del changed  # a large job has room for only one run at a time
        yield "graphs", change_again(unprofiled, graph_savings="least").run
        if are_callables(what_if.graph_launch):
            yield "graphs", change_again(unprofiled, graph_savings="most").run


def _other_profiler_removals(changed: Changed) -> Iterator[Run]:
    traced = changed.traced
    if changed.profiler_scale is not None:
        for scale in _PROFILER_COST_SCALES:
            yield scaled_removal(traced, changed.profiler_scale * scale)
    elif changed.what_if.removes_profiler and len(changed.descriptions) > 1:
        # The profiler's total cost is known, but not where it lay. It may have slowed all host work alike.
        speed = traced.periods().of_job / max(1.0, changed.unprofiled.periods().of_job)
        all_ranks = np.ones(len(traced.job.ranks), dtype=bool)
        yield replace(traced, timing=host_speed(traced.job, traced.timing, all_ranks, speed))


def _matters(job: Job, times_ns: Array) -> bool:
    windows_ns = sum(info.profiled or 0 for info in job.infos)
    return bool(times_ns.sum() > _NEGLIGIBLE_SHARE * windows_ns)


def _speedup_from_gpu(changed: Changed) -> float:
    """Return how many times as fast another GPU makes all the kernels together."""
    if changed.hardware is None or changed.hardware.kernel_ratios is None:
        return 1.0
    job = changed.run.job
    lengths = job.nodes.length[job.computing] + 1
    return float(lengths.sum() / (lengths @ changed.hardware.kernel_ratios))


def _stalls(changed: Changed) -> Iterator[Alternative]:
    """A stall in a CUDA graph is its kernels, which may communicate. Any other may change with anything, or not."""
    run = changed.run
    what_if = changed.what_if
    stalls = find_stalls(run.job)
    stall_ns = changed.before_speeds.work[stalls.row]
    if not _matters(run.job, stall_ns):
        return

    graph_speeds = [what_if.gpu_speed, *what_if.op_speeds.values()]
    if len(run.job.comm_ops):
        graph_speeds += what_if.network_speeds
    any_speeds = [1.0, what_if.host_speed, *graph_speeds, _speedup_from_gpu(changed) * what_if.gpu_speed]
    for extreme in (min, max):
        speed = np.where(stalls.cause == IN_A_GRAPH, extreme(graph_speeds), extreme(any_speeds))
        work = run.timing.work.copy()
        work[stalls.row] = rounded_ns(stall_ns / speed)
        if (work[stalls.row] != run.timing.work[stalls.row]).any():
            yield "stalls", replace(run, timing=replace(run.timing, work=work))


def _untraced_peers(changed: Changed) -> Iterator[Alternative]:
    """What such a comm op takes beyond the quickest of its kind may be waiting, which changes with the peers' pace."""
    run = changed.run
    job = run.job
    what_if = changed.what_if
    is_unmatched = job.comm_ops.where(lambda comm: len(job.members.get(comm.group, ())) != 1)
    is_unmatched[job.collectives.comm_op] = False
    rows = np.flatnonzero(is_unmatched)
    measured_ns = changed.before_speeds.transfer[rows]
    if not _matters(job, measured_ns):
        return

    surely_moving_ns = _quickest_of_their_kind(job, rows, measured_ns)
    maybe_waiting_ns = measured_ns - surely_moving_ns
    predicted_ratio = run.timing.transfer[rows] / np.maximum(measured_ns, 1)
    peer_speeds = [what_if.gpu_speed, what_if.host_speed, _speedup_from_gpu(changed), *what_if.op_speeds.values()]
    if what_if.removes_profiler or what_if.graph_launch is not None or what_if.no_host_syncs is not None:
        peer_speeds.append(np.inf)  # the ranks may no longer drift apart at all
    for speed in {min(peer_speeds), max(peer_speeds)}:
        transfer = run.timing.transfer.copy()
        transfer[rows] = rounded_ns(surely_moving_ns * predicted_ratio + maybe_waiting_ns / speed)
        if (transfer != run.timing.transfer).any():
            yield "untraced_peers", replace(run, timing=replace(run.timing, transfer=transfer))


def _quickest_of_their_kind(job: Job, rows: Array, times_ns: Array) -> Array:
    """Return the least time among the comm ops of the same kind, group and size. One that has no others gets 0."""
    index_of: dict[object, int] = {}
    records = (job.comm_ops.records[row] for row in rows)
    class_index = np.array(
        [index_of.setdefault((comm.kind, comm.group, comm.bytes), len(index_of)) for comm in records]
    )
    quickest = np.full(len(index_of), np.iinfo(np.int64).max)
    np.minimum.at(quickest, class_index, times_ns)
    quickest[np.bincount(class_index) == 1] = 0
    by_comm_op: Array = quickest[class_index]
    return by_comm_op


def _without_guessed_waits(run: Run) -> Run | None:
    """Turn each inferred wait between two compute streams into the fixed delay that it explained."""
    job = run.job
    edges = job.edges
    guesses = edges.of_kind(EdgeKind.STREAM_WAIT)
    guesses = guesses[edges.inferred[guesses].astype(bool) & ~job.is_comm[edges.source[guesses]]]
    waiting = edges.target[guesses]
    waiting_work = np.where(job.nodes.role[waiting] == Role.STALL, waiting + 1, waiting)  # work follows its stall
    guesses = guesses[~job.is_comm[waiting_work]]
    if not len(guesses):
        return None

    targets = np.unique(edges.target[guesses])
    incoming = rows_where(positions_in(targets, edges.target) != NO_ROW)
    target_index = np.searchsorted(targets, edges.target[incoming])
    released = job.nodes.release_time(edges.source[incoming]) + run.timing.lag[incoming]
    is_guess = positions_in(guesses, incoming) != NO_ROW
    last_guessed = np.zeros(len(targets), np.int64)
    last_certain = np.zeros(len(targets), np.int64)
    np.maximum.at(last_guessed, target_index[is_guess], released[is_guess])
    np.maximum.at(last_certain, target_index[~is_guess], released[~is_guess])
    delay = np.maximum(0, last_guessed - last_certain)
    if not _matters(job, delay):
        return None

    kinds = edges.kind.copy()
    kinds[guesses] = EdgeKind.REMOVED
    lag = run.timing.lag.copy()
    lag[incoming] = np.minimum(lag[incoming] + delay[target_index], np.iinfo(np.int32).max)
    return replace(run, job=job.with_edge_kinds(kinds), timing=replace(run.timing, lag=lag))
