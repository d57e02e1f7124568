"""Time the collectives of a dry run or a plan with all its ranks in view, and predict its step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.hardware.cluster import Machine, note_switches
from chakra_tools.hardware.collective_time import Network, Placement
from chakra_tools.hardware.uncertainty import (
    GUESSED_BANDWIDTH_FACTORS,
    HOST_ERROR,
    RANK_LAG,
    RANK_LAG_PER_DOUBLING,
    TRACED_HOST_ERROR,
)
from chakra_tools.job.job import Graphs, Job
from chakra_tools.job.kinds import TRANSFER_KINDS
from chakra_tools.job.replay.run import Run
from chakra_tools.job.replay.timing import timing_of
from chakra_tools.notes import Notes
from chakra_tools.predict.edits.replicas import refuse_too_large
from chakra_tools.predict.modelled_collectives import (
    Message,
    guessed_bandwidth_text,
    model_collectives,
    model_error,
    other_hashes,
    overlap_slowdown,
    slowest_gpu_factor,
    with_overlap_slowed,
    with_shared_links,
)
from chakra_tools.predict.predicted_graphs import predicted_graphs
from chakra_tools.predict.program.building import build_job, run_of_copies
from chakra_tools.predict.program.program import Program
from chakra_tools.predict.program.rank_map import RankMap
from chakra_tools.predict.program.timer import Timer
from chakra_tools.predict.speeds import rounded_ns
from chakra_tools.predict.step_range import Alternative, StepEstimate, step_with_range

MOST_NODES = 6_000_000  # of a job whose ranks all get a graph without being asked to


class TimedJob(NamedTuple):
    run: Run
    crosses_nodes: Array  # for each comm op


def time_job(untimed: Run, messages: list[Message], ranks: int, timer: Timer) -> TimedJob:
    """Give the comm ops their times, and slow down what runs side by side."""
    job = untimed.job
    modelled = model_collectives(timer.network, messages)
    has_peers = np.array([message.placement.ranks > 1 for message in messages], dtype=bool)
    transfer_ns = modelled.total() * _traced_slowdowns(messages, timer)
    transfer_ns = np.where(has_peers, np.maximum(1.0, transfer_ns), 1.0)
    members = job.collectives.comm_op
    transfer_ns[members] = job.collectives.greatest(transfer_ns[members])

    work_ns = np.where(job.is_comm, 0, job.nodes.duration)
    gpu = None if timer.calibration else timer.gpu  # a trace's times hold what its job's ranks did to each other
    if gpu:
        slowest = slowest_gpu_factor(gpu, ranks)
        work_ns[job.computing] = rounded_ns(work_ns[job.computing] * slowest)
    run = replace(untimed, timing=timing_of(job, work_ns, rounded_ns(transfer_ns)))
    run = with_shared_links(run, modelled.links(job, has_peers), already_applied=np.ones(len(messages)))
    if gpu:
        # A send needs few channels, and mostly waits.
        is_collective = np.array([message.kind not in TRANSFER_KINDS for message in messages], dtype=bool)
        run = with_overlap_slowed(run, overlap_slowdown(gpu), has_peers & is_collective)
    return TimedJob(run, modelled.crosses_nodes)


def _messages(job: Job, rank_map: RankMap, network: Network, in_step: Collection[str]) -> list[Message]:
    """Return the kind, the size and the placement of each comm op.

    A graph's comm op stands for those of all the ranks that are like it, which run at the same time. So do all groups
    whose description is among `in_step`.
    """
    world = len(rank_map.representatives)
    represented = defaultdict(list)
    for rank, representative in enumerate(rank_map.representatives):
        represented[representative].append(rank)

    @cache
    def placement_of(rank: int, name: str, peer: int, is_receive: bool) -> Placement:
        others = represented[rank]
        if peer >= 0:
            pairs = [(other, peer + other - rank)[:: -1 if is_receive else 1] for other in others]
            return Placement.together(pairs, network, world)
        purpose = rank_map.groups[name].description
        if network.topology and purpose in in_step:
            names = [group.name for group in rank_map.groups.values() if group.description == purpose]
        else:
            names = [name if other == rank else rank_map.group_on(other, name).name for other in others]
        return Placement.together([rank_map.groups[like].ranks for like in dict.fromkeys(names)], network, world)

    return [
        Message(
            comm.kind,
            max(comm.bytes, sum(comm.out_splits)),
            placement_of(rank, comm.group, comm.peer, comm.kind == "recv"),
        )
        for comm, rank in zip(job.comm_ops.records, job.ranks_of(job.comm_ops.node), strict=True)
    ]


def _traced_slowdowns(messages: list[Message], timer: Timer) -> Array:
    if timer.calibration is None:
        return np.ones(len(messages))
    slowdown_of = cache(timer.calibration.collective_slowdown)
    return np.array([slowdown_of(kind, int(size), placement.crosses_nodes) for kind, size, placement in messages])


class JobPrediction:
    """Only the representative ranks have graphs until `graphs` is called."""

    def __init__(
        self,
        programs: list[Program],
        rank_map: RankMap,
        timer: Timer,
        notes: Notes,
        in_step: Collection[str] = (),
        ranks_per_process: int = 1,
    ) -> None:
        """Time the programs together.

        `in_step` has the descriptions of groups that are taken to load the switches on all stages at once. Ranks that
        share a process may have to take turns on its host, which the range allows for.
        """
        self._ranks_per_process = ranks_per_process
        self._representatives = rank_map.representatives
        self._rank_map = rank_map
        self._timer = timer
        for program in programs:
            program.info.world_size = len(rank_map.representatives)
            program.info.account.folded = len(programs) < len(rank_map.representatives)
        self._built = build_job(programs, notes)
        self._messages = _messages(self._built.run.job, rank_map, timer.network, in_step)
        self.run, self._crosses_nodes = time_job(self._built.run, self._messages, len(self._representatives), timer)
        note_switches(timer.cluster, timer.network, len(rank_map.representatives), notes)
        if self._crosses_nodes.any() and not timer.knows_inter:
            notes.say("guessed", "inter_node_bandwidth", guessed_bandwidth_text(timer.network))

    def _unfolded(self) -> Run:
        """Return the run of all ranks, each with the times of its representative."""
        job = self.run.job
        timing = self.run.timing
        copies = run_of_copies(self._rank_map.unfold(job.graphs()))
        work = np.split(timing.work, job.nodes.first[1:-1])
        transfer = np.split(timing.transfer, np.searchsorted(job.comm_ops.node, job.nodes.first[1:-1]))
        originals = np.searchsorted(job.ranks, self._representatives).tolist()
        times = (np.concatenate([by_rank[index] for index in originals]) for by_rank in (work, transfer))
        return replace(copies, timing=timing_of(copies.job, *times))

    @cached_property
    def estimate(self) -> StepEstimate:
        most_lag = RANK_LAG + RANK_LAG_PER_DOUBLING * math.log2(len(self._representatives))
        factors = {"interference": (1.0, 1 + most_lag)} if len(self.run.job.comm_ops) else {}
        return step_with_range(self.run, self._alternatives(), factors=factors)

    def graphs(self, changes: list[str], all_ranks: bool | None, notes: Notes) -> Graphs:
        """Return the predicted job. If `all_ranks` is None, only a very large one keeps just its representatives."""
        timer = self._timer
        run = self._unfolded() if self._should_unfold(all_ranks, notes) else self.run
        cluster = timer.cluster if timer.knows_inter else replace(timer.cluster, inter_node_bandwidth=None)
        machines = [Machine(timer.gpu, cluster)] * len(run.job.ranks)
        graphs = predicted_graphs(run, changes, machines, layout=None, step_range=self.estimate.range_for_graphs())
        for info in graphs.infos:
            info.account.notes = list(notes)
        return graphs

    def _should_unfold(self, is_asked: bool | None, notes: Notes) -> bool:
        graphs = self.run.job
        representatives = self._representatives
        if is_asked:
            refuse_too_large(graphs, len(representatives))
        if is_asked is not None:
            return is_asked
        node_count = int(np.diff(graphs.nodes.first)[np.searchsorted(graphs.ranks, representatives)].sum())
        ranks_without_graph = len(representatives) - len(graphs.ranks)
        if node_count <= MOST_NODES or not ranks_without_graph:
            return True
        text = (
            f"the graphs of {ranks_without_graph:,} ranks that are like those written, as all would have "
            f"{node_count:,} nodes; our commands do without them, and --write-all writes them for ASTRA-sim"
        )
        notes.say("left out", "folded", text)
        return False

    def _kernel_factors(self) -> tuple[float, float]:
        """Return how many times as long all kernels together take at least, and at most."""
        kernels = self.run.job.computing
        total_ns = max(1, self.run.job.nodes.duration[kernels].sum())
        shrink = self._built.may_shrink[kernels]
        grow = self._built.may_grow[kernels]
        either_way = np.minimum(shrink, grow)  # this part is a factor, by which they are slower or faster
        least = 1 / (1 + either_way.sum() / total_ns) - (shrink - either_way).sum() / total_ns
        return float(least), float(1 + grow.sum() / total_ns)

    def _alternatives(self) -> Iterator[Alternative]:
        """Yield the run with its kernels, its host and its network each as quick and as slow as they may be."""
        run = self.run
        timer = self._timer
        timing = run.timing
        on_host = run.job.nodes.on_host
        knows_host = timer.calibration and timer.calibration.knows_host
        host_factor = 1 + (TRACED_HOST_ERROR if knows_host else HOST_ERROR)
        if timer.on_host:  # the host's nodes then hold the computing too, which is known better
            host_factor **= 0.5
        # A CPU backend's collectives are known no better than those between nodes.
        network_factor = 1 + model_error(self._crosses_nodes | timer.on_host)
        has_guessed_link = self._crosses_nodes & (not timer.knows_inter)

        for network in other_hashes(timer.network):
            likely_ns, other_ns = (
                model_collectives(tried, self._messages).total() for tried in (timer.network, network)
            )
            yield (
                "hashing",
                replace(run, timing=replace(timing, transfer=rounded_ns(timing.transfer * other_ns / likely_ns))),
            )

        if self._ranks_per_process > 1:
            in_turns = np.where(on_host, host_factor * self._ranks_per_process, 1)
            yield "host_model", replace(run, timing=replace(timing, work=rounded_ns(timing.work * in_turns)))

        host_shifts = np.where(on_host, [-self._built.may_shrink, self._built.may_grow], 0)
        ends = zip((-1, 1), reversed(GUESSED_BANDWIDTH_FACTORS), host_shifts, self._kernel_factors(), strict=True)
        for exponent, bandwidth_factor, shift, kernel_factor in ends:
            works = {
                "kernel_model": timing.work * np.where(on_host, 1, kernel_factor),
                "host_model": np.maximum(0, timing.work * np.where(on_host, host_factor**exponent, 1) + shift),
            }
            for cause, work in works.items():
                yield cause, replace(run, timing=replace(timing, work=rounded_ns(work)))
            transfer_factors = {"network_model": network_factor**exponent}
            if has_guessed_link.any():
                transfer_factors["bandwidth"] = np.where(has_guessed_link, 1 / bandwidth_factor, 1)
            for cause, factor in transfer_factors.items():
                transfer = rounded_ns(timing.transfer * factor)
                yield cause, replace(run, timing=replace(timing, transfer=transfer))
