"""Replay a job, as it ran or with changes."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.graph.simulation import Schedule
from chakra_tools.job.store import write_job
from chakra_tools.memory import collector_paused
from chakra_tools.notes import Note
from chakra_tools.replay.dispatch import with_delays, without_delays
from chakra_tools.replay.player import durations, play
from chakra_tools.replay.retiming import make_runnable, retime
from chakra_tools.replay.settling import Run, load_run
from chakra_tools.text import rank_list
from chakra_tools.whatif import hardware
from chakra_tools.whatif.compute_stream import collectives_on_compute_stream
from chakra_tools.whatif.graph_launch import GraphMode, graph_launch, regroupings
from chakra_tools.whatif.host_syncs import no_host_syncs
from chakra_tools.whatif.scale import add_replicas

SPEED_RANGE = 1e-6, 1e12


@dataclass(frozen=True, kw_only=True)
class WhatIf:
    """Changes to predict; they combine. A speed of 2 is twice as fast."""

    gpu_speed: float = 1
    host_speed: float = 1
    network_speed: float = 1
    group_speeds: Mapping[str, float] = field(default_factory=dict)  # by a group's name or description
    op_speeds: Mapping[str, float] = field(default_factory=dict)  # by regular expression
    no_host_syncs: str | None = None  # a regular expression; "" removes all
    collectives_on_compute_stream: bool = False
    graph_launch: str | None = None  # such as "forward+backward,optimizer"
    graph_mode: GraphMode = "replay"
    ranks: Collection[int] | None = None  # the ranks that change; None for all


@dataclass
class ReplayedRank:
    rank: int
    profiled_us: float | None  # None for other tools' graphs
    simulated_us: float  # with the what-ifs, if any
    baseline_us: float  # without them
    error: float | None  # of the baseline against the profile
    change: float
    start_us: float
    clock_offset_us: float


@dataclass
class ReplayResult:
    ranks: list[ReplayedRank]
    changes: list[str]  # with any, the result is a prediction
    notes: list[Note]
    graph_plans: dict[str, float] = field(
        default_factory=dict
    )  # the slowest rank's time for each way to join the phases


def apply(run: Run, what_if: WhatIf) -> Run:
    """`run` has its delays taken out. Changes of structure go first, since they read the measured times."""
    speeds = [what_if.gpu_speed, what_if.host_speed, what_if.network_speed]
    for speed in (*speeds, *what_if.group_speeds.values(), *what_if.op_speeds.values()):
        if not SPEED_RANGE[0] <= speed <= SPEED_RANGE[1]:
            raise ChakraError(f"A speed of {speed:g} is out of range.", "Give a positive number; 2 is twice as fast.")
    ranks = None if what_if.ranks is None else set(what_if.ranks)
    if absent := (ranks or set()) - run.job.keys():
        raise ChakraError(f"The job has no rank {rank_list(absent)}.", f"Its ranks are {rank_list(run.job)}.")
    if what_if.op_speeds:
        run = hardware.op_speed(run, what_if.op_speeds, ranks)
    if what_if.no_host_syncs is not None:
        run = no_host_syncs(run, what_if.no_host_syncs, ranks)
    if what_if.collectives_on_compute_stream:
        run = collectives_on_compute_stream(run, ranks)
    if what_if.graph_launch is not None:
        run = graph_launch(run, what_if.graph_launch, what_if.graph_mode, ranks)
    for change, speed in zip((hardware.gpu_speed, hardware.host_speed, hardware.network_speed), speeds, strict=True):
        if speed != 1:
            run = change(run, speed, ranks)
    for group, speed in what_if.group_speeds.items():
        run = hardware.network_speed(run, speed, ranks, group)
    return run


def replay_job(
    prefix: PathLike,
    what_if: WhatIf | None = None,
    *,
    slots: bool = False,
    groups: PathLike | None = None,
    output: PathLike | None = None,
) -> ReplayResult:
    """Replay all ranks of PREFIX.<rank>.et together. With `output`, write the replayed run as graphs there."""
    what_if = what_if or WhatIf()
    with collector_paused():
        before = load_run(prefix, groups, details=output is not None)
        baseline = play(before, slots)
        baselines, after, schedule = durations(before, baseline), before, baseline
        if what_if != WhatIf():
            before = without_delays(before, play(before) if slots else baseline)
            after = apply(before, what_if)
            schedule = _play_changed(after, slots)
        result = _result(after, schedule, baselines, {rank: rank for rank in before.job})
        if what_if.ranks is not None and result.changes:
            result.changes[-1] += f", on ranks {rank_list(what_if.ranks)}"
        for plan in regroupings(what_if.graph_launch) if what_if.graph_launch else ():
            other = apply(before, dataclasses.replace(what_if, graph_launch=plan))
            result.graph_plans[plan] = max(durations(other, _play_changed(other, slots)).values()) / 1000
        if output is not None:
            _write(after, play(after) if slots else schedule, output, prefix)
    return result


def scale_job(
    prefix: PathLike, ranks: int, output: PathLike, *, data_parallel_group: str | None = None
) -> ReplayResult:
    """Write the job with more replicas, `ranks` ranks in all. Each baseline is that of the rank copied."""
    with collector_paused():
        before = load_run(prefix, details=True)
        baseline = play(before)
        after, templates = add_replicas(without_delays(before, baseline), ranks, data_parallel_group)
        schedule = play(after)
        _write(after, schedule, output, prefix)
        return _result(after, schedule, durations(before, baseline), templates)


def _play_changed(run: Run, slots: bool) -> Schedule:
    if slots:  # the order that kept the measured run from deadlock may not suit the changed one
        run = with_delays(run, play(run))
        ordered = retime(run, play(run))
        make_runnable(ordered)
        for rank, graph in run.job.items():
            edges = {node.id: node.edges for node in ordered[rank].nodes if node.comm}
            for node in graph.nodes:
                node.edges = edges.get(node.id, node.edges)
    return play(run, slots)


def _write(run: Run, schedule: Schedule, output: PathLike, source: PathLike) -> None:
    if run.lags:
        run = with_delays(run, schedule)
        schedule = play(run)
    job = retime(run, schedule)
    write_job(job, make_runnable(job), output, source)


def _result(run: Run, schedule: Schedule, baselines: dict[int, int], templates: dict[int, int]) -> ReplayResult:
    ranks = []
    for rank, simulated in durations(run, schedule).items():
        profiled, baseline = run.job[rank].info.profiled, baselines[templates[rank]]
        ranks.append(
            ReplayedRank(
                rank,
                None if profiled is None else profiled / 1000,
                simulated / 1000,
                baseline / 1000,
                baseline / profiled - 1 if profiled else None,
                simulated / baseline - 1 if baseline else 0.0,
                run.offsets[rank] / 1000,
                run.clock_offsets[rank] / 1000,
            )
        )
    return ReplayResult(ranks, list(next(iter(run.job.values())).info.account.changes), list(run.notes))
