"""A step time with its range, which comes from replaying the run with each uncertain figure at its bounds."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.hardware.uncertainty import HOST_PACE_ERROR
from chakra_tools.job.job import Job
from chakra_tools.job.kinds import JAX_WAIT, NO_ROW, TRANSFER_KINDS, EdgeKind, Role
from chakra_tools.job.replay.periods import Periods
from chakra_tools.job.replay.run import Run
from chakra_tools.job.stalls import IN_A_GRAPH, find_stalls
from chakra_tools.job.tables import positions_in, rows_where
from chakra_tools.predict.changes import Changed, apply_changes
from chakra_tools.predict.edits.data_parallel_groups import ADDED_GROUP
from chakra_tools.predict.edits.graph_launch import are_callables
from chakra_tools.predict.edits.profiler import scaled_removal
from chakra_tools.predict.hidden_waits import with_other_waits
from chakra_tools.predict.speeds import host_speed, rounded_ns

# The causes of uncertainty, by their stable keys.
CAUSES = {
    "steps": "how much the traced steps differ",
    "prediction": "the earlier prediction in these graphs",
    "stalls": "stalls, which may or may not change",
    "guessed_edges": "waits that were guessed from the timing",
    "graph_waits": "waits within CUDA graphs, which the trace does not show",
    "other_devices": "the host's waits for its other devices",
    "untraced_peers": "waiting for peers that were not traced",
    "profiler": "the estimate of the profiler's cost",
    "host_pace": "the host's pace, which differs from run to run",
    "graphs": "what a graph really saves",
    "network": "latency, which grows with a group",
    "gpu_model": "the model of kernels on another GPU",
    "model_edit": "the times of what the edit of the model adds or resizes",
    "kernel_model": "the model of kernels",
    "host_model": "the host's time for each operator",
    "interference": "ranks that lag, and collectives that slow the kernels beside them",
    "network_model": "the model of collectives on another network",
    "hashing": "which flows ECMP hashes onto the same link",
    "neighbours": "when the other jobs on the cluster communicate",
    "shards": "the optimizer's step, which smaller shards may shorten",
    "gradients": "the added all-reduce of gradients, which may or may not overlap backward",
    "bandwidth": "the bandwidth between nodes, which was not given",
}

Alternative = tuple[str, Run]  # a cause, and the run with that one unknown at an extreme

_NEGLIGIBLE_SHARE = 0.001  # of the ranks' windows
_MOST_IMBALANCE = 4  # a peer's time in some operators, over this rank's
# The profiler's real cost, as multiples of our estimate. The upper end removes far less than three times as much,
# since an event never becomes shorter than zero.
_PROFILER_COST_SCALES = (0.75, 3.0)
_PROFILER_COST_SCALES_ON_A_CPU = (0.75, 4.5)  # beyond 4, the operators' real work is taken to be slowed too


# A step time with its range. Every command that prints a range gets it from `step_with_range`.


@dataclass
class Uncertainty:
    cause: str  # a key of CAUSES
    text: str
    low_us: float  # the step time, with this alone at its extremes
    high_us: float


class StepEstimate(NamedTuple):
    step_us: float
    uncertainties: list[Uncertainty]  # the widest first

    @property
    def range_us(self) -> list[float]:
        """Return the low and the high end, for which all causes err the same way. Savings compound; costs add up."""
        low_ratio = math.prod(uncertainty.low_us / self.step_us for uncertainty in self.uncertainties)
        added_us = sum(uncertainty.high_us - self.step_us for uncertainty in self.uncertainties)
        return [self.step_us * low_ratio, self.step_us + added_us]

    def without(self, causes: Collection[str]) -> StepEstimate:
        remaining = [uncertainty for uncertainty in self.uncertainties if uncertainty.cause not in causes]
        return StepEstimate(self.step_us, remaining)

    def range_for_graphs(self) -> tuple[float, float]:
        """Return the range as multiples of the step time. Written graphs record apart how their steps differ."""
        if not self.step_us:
            return 1.0, 1.0
        low_us, high_us = self.without({"steps"}).range_us
        return float(f"{low_us / self.step_us:.4g}"), float(f"{high_us / self.step_us:.4g}")


def step_with_range(
    run: Run,
    alternatives: Iterable[Alternative],
    *,
    step_index: int | None = None,
    factors: Mapping[str, tuple[float, float]] | None = None,
    periods: Periods | None = None,
) -> StepEstimate:
    """Return the time of the run's typical step, or of the one at `step_index`, and how far each unknown moves it.

    `factors` has the causes that need no replay, as multiples of the step time. `periods` spares a caller that has
    already timed the run's steps a second replay.
    """
    periods = periods or run.periods(step_index)
    step_ns = periods.of_job
    all_factors = {"prediction": run.job.infos[0].account.step_range}
    if step_index is None:
        all_factors["steps"] = run.job.steps.spread
    all_factors.update(factors or {})
    del run, periods  # a large job has room for only one run at a time

    extremes_ns = {cause: [step_ns * low, step_ns * high] for cause, (low, high) in all_factors.items()}
    for cause, alternative in alternatives:
        extremes_ns.setdefault(cause, []).append(alternative.periods(step_index).of_job)
        del alternative

    uncertainties = []
    for cause, times_ns in extremes_ns.items():
        low_us = min(step_ns, *times_ns) / 1000
        high_us = max(step_ns, *times_ns) / 1000
        if high_us > low_us:
            uncertainties.append(Uncertainty(cause, CAUSES[cause], low_us, high_us))
    uncertainties.sort(key=lambda uncertainty: uncertainty.low_us - uncertainty.high_us)
    return StepEstimate(step_ns / 1000, uncertainties)


# What else may be true of a what-if: the same run, with each thing that we do not know at its extremes.


def alternatives_to(changed: Changed) -> Iterator[Alternative]:
    if not changed.descriptions:
        return
    yield from _stalls(changed)
    yield from _other_devices(changed)
    yield from _untraced_peers(changed)
    yield from _added_all_reduces(changed.run)
    yield from _other_paces(changed)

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
    for run in with_other_waits(unprofiled):
        yield "graph_waits", change_again(run).run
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
        for scale in _PROFILER_COST_SCALES_ON_A_CPU if _runs_on_cpus(traced.job) else _PROFILER_COST_SCALES:
            yield scaled_removal(traced, changed.profiler_scale * scale)
    elif changed.what_if.removes_profiler and len(changed.descriptions) > 1:
        # The profiler's total cost is known, but not where it lay. It may have slowed all host work alike.
        speed = traced.periods().of_job / max(1.0, changed.unprofiled.periods().of_job)
        all_ranks = np.ones(len(traced.job.ranks), dtype=bool)
        yield replace(traced, timing=host_speed(traced.job, traced.timing, all_ranks, speed))


def _runs_on_cpus(job: Job) -> bool:
    return bool(job.computes_on_host.all() and (job.nodes.role != Role.LAUNCH).all())


def _other_paces(changed: Changed) -> Iterator[Alternative]:
    """Yield the run with its hosts at their quickest and slowest, in a CPU job or on other hardware.

    An earlier prediction has its own range for that.
    """
    run = changed.run
    is_elsewhere = bool(changed.hardware and changed.hardware.descriptions)
    if (is_elsewhere or _runs_on_cpus(run.job)) and not changed.traced.job.changes:
        everywhere = np.ones(len(run.job.ranks), dtype=bool)
        for speed in (1 + HOST_PACE_ERROR, 1 / (1 + HOST_PACE_ERROR)):
            yield "host_pace", replace(run, timing=host_speed(run.job, run.timing, everywhere, speed))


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
    """Yield the run with its stalls as short and as long as they may become.

    A stall in a CUDA graph is its kernels, which may communicate. Any other may change with anything, or not.
    """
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


def _other_devices(changed: Changed) -> Iterator[Alternative]:
    """Yield the run with what JAX's waits last beyond this rank's own work as short and as long as it may become.

    One process drives several devices, so that time may be another device's work.
    """
    run = changed.run
    nodes = run.job.nodes
    is_wait = nodes.names_where(lambda name: name.startswith(JAX_WAIT))
    if not is_wait.any():
        return
    rows = np.flatnonzero(is_wait[nodes.name])
    beyond_ns = changed.before_speeds.work[rows]
    if not _matters(run.job, beyond_ns):
        return
    what_if = changed.what_if
    speeds = [1.0, _speedup_from_gpu(changed) * what_if.gpu_speed, *what_if.op_speeds.values(), *what_if.network_speeds]
    for speed in {min(speeds), max(speeds)} - {what_if.host_speed}:
        work = run.timing.work.copy()
        work[rows] = rounded_ns(beyond_ns / speed)
        yield "other_devices", replace(run, timing=replace(run.timing, work=work))


def _untraced_peers(changed: Changed) -> Iterator[Alternative]:
    """Yield the run with the comm ops whose peers were not traced as short and as long as they may become.

    What such a comm op takes beyond the quickest of its kind may be waiting, which changes with the peers' pace.
    """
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
    peer_speeds = [what_if.gpu_speed, what_if.host_speed, _speedup_from_gpu(changed)]
    peer_speeds += _speeds_through_operators(changed, rows, float(maybe_waiting_ns.sum()))
    if what_if.removes_profiler or what_if.graph_launch is not None or what_if.no_host_syncs is not None:
        peer_speeds.append(np.inf)  # the ranks may no longer drift apart at all
    for speed in {min(peer_speeds), max(peer_speeds)}:
        transfer = run.timing.transfer.copy()
        transfer[rows] = rounded_ns(surely_moving_ns * predicted_ratio + maybe_waiting_ns / speed)
        if (transfer != run.timing.transfer).any():
            yield "untraced_peers", replace(run, timing=replace(run.timing, transfer=transfer))


def _added_all_reduces(run: Run) -> Iterator[Alternative]:
    """Yield the run with the all-reduces that `scale` added all at the end of backward, where none is hidden."""
    job = run.job
    is_added = job.comm_ops.where(lambda comm: comm.group.startswith(ADDED_GROUP.format("")))
    rows = np.flatnonzero(is_added & job.comm_ops.where(lambda comm: len(job.members.get(comm.group, ())) == 1))
    if len(rows):
        rank_index = job.nodes.rank_index(job.comm_ops.node[rows])
        is_last = np.diff(rank_index, append=-1) != 0
        transfer = run.timing.transfer.copy()
        transfer[rows] = is_last * np.bincount(rank_index, transfer[rows])[rank_index]
        yield "gradients", replace(run, timing=replace(run.timing, transfer=transfer))


def _speeds_through_operators(changed: Changed, rows: Array, waiting_ns: float) -> list[float]:
    """Return how many times as fast each `--op-speed` may make the waiting in these comm ops.

    A collective's peers run this rank's program, so their time changes by a few times as much as its own at most.
    The peer of a send or a receive may run any other.
    """
    speeds = list(changed.what_if.op_speeds.values())
    records = changed.run.job.comm_ops.records
    if not speeds or any(records[row].kind in TRANSFER_KINDS for row in rows):
        return speeds
    own_ns = float(np.abs(changed.run.timing.work - changed.before_speeds.work).sum())
    most = _MOST_IMBALANCE * own_ns / max(waiting_ns, 1)
    return [1 / (1 + max(-most, min(1 / speed - 1, most))) for speed in speeds]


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
