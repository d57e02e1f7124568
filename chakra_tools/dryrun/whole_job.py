"""Join a dry run's ranks into one job, and give its collectives their times."""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np

from chakra_tools.dryrun.rank_map import RankMap
from chakra_tools.dryrun.timer import Timer
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.collective_time import Placement
from chakra_tools.model.comm import Members
from chakra_tools.model.job import Graphs, Job
from chakra_tools.model.kinds import TRANSFER_KINDS
from chakra_tools.model.steps import find_steps
from chakra_tools.model.tables import Array
from chakra_tools.notes import Notes
from chakra_tools.predict.interference import overlap_slowdown, slowest_gpu_factor, with_overlap_slowed
from chakra_tools.predict.link_sharing import with_shared_links
from chakra_tools.predict.modelled_collectives import Message, model_collectives
from chakra_tools.predict.speeds import rounded_ns
from chakra_tools.ranks.assembly import collectives_table
from chakra_tools.ranks.matching import Match, match_collectives, signature_of
from chakra_tools.ranks.view import view_of
from chakra_tools.replay.plan import make_plan
from chakra_tools.replay.run import Run
from chakra_tools.replay.timing import timing_of

_WOULD_HANG = "The real job would hang or fail. If ranks differ in a way that was not seen, try --every-rank."


class TimedJob(NamedTuple):
    run: Run
    crosses_nodes: Array  # for each comm op


def time_job(graphs: Graphs, rank_map: RankMap, timer: Timer, notes: Notes) -> TimedJob:
    job = _job_of(graphs, notes)
    plan = make_plan(job, job.collectives)
    if len(plan.stuck):
        rank = job.ranks[plan.rank_index[plan.stuck[0]]]
        raise ChakraError(
            f"The ranks wait for each other's collectives in a circle, rank {rank} among them.", _WOULD_HANG
        )

    messages = _messages(job, rank_map, timer.network.gpus_per_node)
    modelled = model_collectives(timer.network, messages)
    has_peers = np.array([message.placement.ranks > 1 for message in messages], dtype=bool)
    transfer_ns = modelled.total() * _traced_slowdowns(messages, timer)
    transfer_ns = np.where(has_peers, np.maximum(1.0, transfer_ns), 1.0)
    members = job.collectives.comm_op
    transfer_ns[members] = job.collectives.greatest(transfer_ns[members])

    work_ns = np.where(job.is_comm, 0, job.nodes.duration)
    gpu = None if timer.calibration else timer.gpu  # a trace's times hold what its job's ranks did to each other
    if gpu:
        slowest = slowest_gpu_factor(gpu, len(rank_map.representatives))
        work_ns[job.computing] = rounded_ns(work_ns[job.computing] * slowest)
    run = Run(job, timing_of(job, work_ns, rounded_ns(transfer_ns)), plan)
    run = with_shared_links(run, modelled.links(has_peers), already_applied=np.ones(len(messages)))
    if gpu:
        # A send needs few channels, and mostly waits.
        is_collective = np.array([message.kind not in TRANSFER_KINDS for message in messages], dtype=bool)
        run = with_overlap_slowed(run, overlap_slowdown(gpu), has_peers & is_collective)
    return TimedJob(run, modelled.crosses_nodes)


def _job_of(graphs: Graphs, notes: Notes) -> Job:
    """All ranks start together, and each member of a collective waits for all the others."""
    members: Members = {group.name: group.ranks for info in graphs.infos for group in info.groups}
    matches = _checked_matches(graphs, members)
    together = np.zeros(len(graphs.ranks), np.int64)
    return Job.of_graphs(
        graphs,
        members=members,
        collectives=collectives_table(graphs, [(match, [len(match)] * len(match)) for match in matches]),
        offsets=together,
        clock_offsets=together,
        steps=find_steps(graphs, notes),
        notes=(),
    )


def _checked_matches(graphs: Graphs, members: Members) -> list[Match]:
    """A trace's window may cut collectives off. A dry run has whole steps, so one without its peers is an error."""
    matches = match_collectives(view_of(graphs), members)
    unmet = matches.unmatched + matches.untraced
    for match in matches.collectives + matches.transfers:
        comm = next(iter(match.values()))
        lacks_other_end = comm.kind in TRANSFER_KINDS and len(match) != 2
        if lacks_other_end or len({signature_of(member) for member in match.values()}) > 1:
            unmet.append(comm)
    if unmet:
        unmet_ids = set(map(id, unmet))
        ranks = graphs.ranks_of(graphs.comm_ops.node)
        rank, comm = next(pair for pair in zip(ranks, graphs.comm_ops.records, strict=True) if id(pair[1]) in unmet_ids)
        what = f"{comm.kind} of {comm.bytes:,} bytes in group {comm.group}"
        raise ChakraError(f"Rank {rank}'s {what} is not met by the same call on its peers.", _WOULD_HANG)
    return matches.collectives + matches.transfers


def _messages(job: Job, rank_map: RankMap, gpus_per_node: int) -> list[Message]:
    """A graph that stands for several ranks gets the placement of the one whose peers are on the most nodes."""
    is_folded = len(job.ranks) < len(rank_map.representatives)
    represented = defaultdict(list)
    for rank, representative in enumerate(rank_map.representatives):
        represented[representative if is_folded else rank].append(rank)

    @cache
    def placement_of_group(name: str) -> Placement:
        return Placement.of(rank_map.groups[name].ranks, gpus_per_node)

    @cache
    def worst_placement(rank: int, group: str, peer: int) -> Placement:
        placements = []
        for other in represented[rank]:
            if peer >= 0:
                placements.append(Placement.of((other, peer + other - rank), gpus_per_node))
            else:
                placements.append(placement_of_group(group if other == rank else rank_map.group_on(other, group).name))
        return max(placements, key=lambda placement: placement.nodes)

    return [
        Message(comm.kind, max(comm.bytes, sum(comm.out_splits)), worst_placement(rank, comm.group, comm.peer))
        for comm, rank in zip(job.comm_ops.records, job.ranks_of(job.comm_ops.node), strict=True)
    ]


def _traced_slowdowns(messages: list[Message], timer: Timer) -> Array:
    if timer.calibration is None:
        return np.ones(len(messages))
    slowdown_of = cache(timer.calibration.collective_slowdown)
    return np.array([slowdown_of(kind, int(size), placement.crosses_nodes) for kind, size, placement in messages])
