"""How far a predicted step time can be trusted: replay it again with each thing that we do not know at its extremes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from chakra_tools.edits.graph_launch import are_callables
from chakra_tools.edits.remove_profiler import scaled_removal
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW, EdgeKind, Role
from chakra_tools.model.stalls import IN_A_GRAPH, find_stalls
from chakra_tools.model.tables import Array, positions_in, rows_where
from chakra_tools.predict.changes import Changed, apply
from chakra_tools.predict.speeds import host_speed, rounded_ns
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.replay.run import Run

_NEGLIGIBLE = 0.001  # of the ranks' windows
_ESTIMATE_SCALES = 0.75, 3.0  # little of a larger one can be taken, as no event gives more than it has
TEXTS = {
    "steps": "how much the traced steps differ",
    "prediction": "the prediction that these graphs are",
    "stalls": "stalls, which may or may not change",
    "guessed_edges": "waits that were guessed from the timing",
    "untraced_peers": "waiting for peers that were not traced",
    "profiler": "the estimate of the profiler's cost",
    "graphs": "what a graph really saves",
    "network": "latency, which grows with a group",
    "gpu_model": "the model of kernels on another GPU",
    "kernel_model": "the model of kernels",
    "host_model": "the host's time for each operator",
    "interference": "ranks that lag, and calls that slow the kernels beside them",
    "network_model": "the model of calls on another network",
    "bandwidth": "the bandwidth between nodes, which was not given",
}
Variant = tuple[str, Run]
Spreads = dict[str, tuple[float, float]]  # by cause: multiples of the step time, which need no replay


@dataclass
class Uncertainty:
    cause: str  # a stable key
    text: str
    low_us: float  # the step time, with this alone at its extremes
    high_us: float


def doubts_of(variants: Iterable[Variant], step_ns: float, spreads: Spreads, place: int | None) -> list[Uncertainty]:
    """The widest first."""
    times = {cause: [step_ns * ratio for ratio in spread] for cause, spread in spreads.items()}
    for cause, run in variants:
        times.setdefault(cause, []).append(run.periods(place).of_job)
        del run  # a large job has room for one at a time
    found = [
        Uncertainty(cause, TEXTS[cause], min(step_ns, *own) / 1000, max(step_ns, *own) / 1000)
        for cause, own in times.items()
    ]
    return sorted((one for one in found if one.high_us > one.low_us), key=lambda one: one.low_us - one.high_us)


def step_range(step_us: float, doubts: list[Uncertainty]) -> list[float]:
    """All may err the same way. Savings compound, and costs add up."""
    low = step_us * np.prod([doubt.low_us / step_us for doubt in doubts])
    return [float(low), step_us + sum(doubt.high_us - step_us for doubt in doubts)]


def known_spreads(job: Job, steps: Array, place: int | None) -> Spreads:
    return {"prediction": job.infos[0].account.step_range} | ({"steps": _spread_of(steps)} if place is None else {})


def _spread_of(steps: Array) -> tuple[float, float]:
    """The first and the last decile of the steps' periods, over their median. The first step has no period."""
    periods = steps[:, 1:].max(axis=0)
    if len(periods) < 2 or not periods.min():
        return 1.0, 1.0
    low, middle, high = np.percentile(periods, (10, 50, 90)).tolist()
    return low / middle, high / middle


def variants_of(traced: Run, changed: Changed, what_if: WhatIf) -> Iterator[Variant]:
    if not changed.descriptions:
        return
    yield from _stalls(changed, what_if)
    yield from _untraced_peers(changed, what_if)
    rest = replace(what_if, without_profiler=False, step_time_us=None)
    again = partial(apply, what_if=rest, move=changed.move)
    for cause, move in changed.move.others if changed.move else ():
        yield cause, again(changed.unprofiled, move=move).run
    if (unguessed := _without_guesses(changed.unprofiled)) is not None:
        yield "guessed_edges", again(unguessed).run
    if changed.profiler_scale is not None:
        for scale in _ESTIMATE_SCALES:
            yield "profiler", again(scaled_removal(traced, changed.profiler_scale * scale)).run
    elif what_if.removes_profiler and len(changed.descriptions) > 1:  # the whole is known, but not where it lay
        speed = traced.periods().of_job / max(1.0, changed.unprofiled.periods().of_job)
        evenly = host_speed(traced.job, traced.timing, np.ones(len(traced.job.ranks), dtype=bool), speed)
        yield "profiler", again(replace(traced, timing=evenly)).run
    if what_if.graph_launch is not None and what_if.graph_mode == "replay":
        unprofiled = changed.unprofiled
        del changed  # a large job has room for one at a time
        yield "graphs", again(unprofiled, graph_savings="least").run
        if are_callables(what_if.graph_launch):
            yield "graphs", again(unprofiled, graph_savings="most").run


def _matters(job: Job, times: Array) -> bool:
    return bool(times.sum() > _NEGLIGIBLE * sum(info.profiled or 0 for info in job.infos))


def _extremes(speeds: Iterable[float]) -> set[float]:
    listed = list(speeds)
    return {min(listed), max(listed)}


def _gpu_gain(changed: Changed) -> float:
    """How many times as fast another GPU makes the kernels, in all."""
    if changed.move is None or changed.move.kernels is None:
        return 1.0
    lengths = changed.run.job.nodes.length[changed.run.job.computing] + 1
    return float(lengths.sum() / (lengths @ changed.move.kernels))


def _stalls(changed: Changed, what_if: WhatIf) -> Iterator[Variant]:
    """An unexplained one may go with anything, or with nothing. A graph's is its kernels, which may communicate."""
    run, stalls = changed.run, find_stalls(changed.run.job)
    unscaled = changed.unscaled.work[stalls.row]
    if not _matters(run.job, unscaled):
        return
    of_graphs = [
        what_if.gpu_speed,
        *what_if.op_speeds.values(),
        *(what_if.network_speeds if len(run.job.comm_ops) else ()),
    ]
    of_others = [1.0, what_if.host_speed, *of_graphs, _gpu_gain(changed) * what_if.gpu_speed]
    for extreme in (min, max):
        work = run.timing.work.copy()
        work[stalls.row] = rounded_ns(
            unscaled / np.where(stalls.cause == IN_A_GRAPH, extreme(of_graphs), extreme(of_others))
        )
        if (work[stalls.row] != run.timing.work[stalls.row]).any():
            yield "stalls", replace(run, timing=replace(run.timing, work=work))


def _untraced_peers(changed: Changed, what_if: WhatIf) -> Iterator[Variant]:
    """What such a call takes beyond the quickest of its like may be waiting, which goes with the peers' own pace."""
    run, job, measured = changed.run, changed.run.job, changed.unscaled.transfer
    alone = job.comm_ops.where(lambda comm: len(job.members.get(comm.group, ())) != 1)
    alone[job.collectives.comm_op] = False
    if not _matters(job, measured[alone]):
        return
    likes: dict[object, int] = {}
    rows = np.flatnonzero(alone)
    like = np.array(
        [likes.setdefault((c.kind, c.group, c.bytes), len(likes)) for c in map(job.comm_ops.records.__getitem__, rows)]
    )
    quickest = np.full(len(likes), np.iinfo(np.int64).max)
    np.minimum.at(quickest, like, measured[rows])
    sure = np.where(np.bincount(like) > 1, quickest, 0)[like]
    as_predicted = run.timing.transfer[rows] / np.maximum(measured[rows], 1)
    speeds = [what_if.gpu_speed, what_if.host_speed, _gpu_gain(changed), *what_if.op_speeds.values()]
    skew_may_go = what_if.removes_profiler or what_if.graph_launch is not None or what_if.no_host_syncs is not None
    for speed in _extremes([*speeds, np.inf] if skew_may_go else speeds):
        transfer = run.timing.transfer.copy()
        transfer[rows] = rounded_ns(sure * as_predicted + (measured[rows] - sure) / speed)
        if (transfer != run.timing.transfer).any():
            yield "untraced_peers", replace(run, timing=replace(run.timing, transfer=transfer))


def _without_guesses(run: Run) -> Run | None:
    """Each inferred wait between two streams' compute becomes the fixed delay that it explained."""
    job, nodes, edges = run.job, run.job.nodes, run.job.edges
    guesses = edges.of_kind(EdgeKind.STREAM_WAIT)
    guesses = guesses[edges.inferred[guesses].astype(bool) & ~job.is_comm[edges.source[guesses]]]
    work = edges.target[guesses] + (nodes.role[edges.target[guesses]] == Role.STALL)  # a stall stands just before
    guesses = guesses[~job.is_comm[work]]
    if not len(guesses):
        return None
    targets = np.unique(edges.target[guesses])
    into = rows_where(positions_in(targets, edges.target) != NO_ROW)
    sources, place = edges.source[into], np.searchsorted(targets, edges.target[into])
    ended = nodes.start[sources] + np.where(nodes.on_host[sources], nodes.duration[sources], nodes.length[sources])
    is_guess, latest = positions_in(guesses, into) != NO_ROW, np.zeros((2, len(targets)), np.int64)
    np.maximum.at(latest, (is_guess.astype(int), place), ended + run.timing.lag[into])
    delay = np.maximum(0, latest[1] - latest[0])
    if not _matters(job, delay):
        return None
    kinds, lag = edges.kind.copy(), run.timing.lag.copy()
    kinds[guesses] = EdgeKind.REMOVED
    lag[into] = np.minimum(lag[into] + delay[place], np.iinfo(np.int32).max)
    return replace(run, job=job.with_edge_kinds(kinds), timing=replace(run.timing, lag=lag))
