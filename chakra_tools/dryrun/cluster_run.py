"""Put the ranks' graphs in their places, join their calls, and time those."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import fields
from functools import cache
from typing import NamedTuple

import numpy as np

from chakra_tools.dryrun.timer import Timer
from chakra_tools.edits.copy_ranks import copy_ranks
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.collective_time import Placement
from chakra_tools.model.comm import Members
from chakra_tools.model.job import Graphs, Job
from chakra_tools.model.steps import find_steps
from chakra_tools.model.tables import Array, Collectives
from chakra_tools.notes import Notes
from chakra_tools.predict.link_sharing import Links, with_shared_links
from chakra_tools.predict.speeds import rounded_ns
from chakra_tools.ranks.view import view_of
from chakra_tools.records import Group
from chakra_tools.replay.plan import make_plan
from chakra_tools.replay.run import Run
from chakra_tools.replay.timing import timing_of

_SAME_ON_ALL = "all_reduce", "reduce_scatter", "broadcast", "reduce", "send", "recv"
_WOULD_HANG = "The real job would hang or fail. If ranks differ in a way that was not seen, try --every-rank."


class RankMap:
    """The nth group that holds a rank is to it what the nth group that holds its model is to that."""

    def __init__(self, models: list[int], groups: list[Group]) -> None:
        self.models, self.groups = models, {group.name: group for group in groups}
        self.of_rank: dict[int, list[str]] = defaultdict(list)
        for group in self.groups.values():
            for rank in group.ranks:
                self.of_rank[rank].append(group.name)

    def group(self, name: str, rank: int) -> Group:
        place, own = self.of_rank[self.models[rank]].index(name), self.of_rank[rank]
        if place >= len(own) or self.groups[own[place]].size != self.groups[name].size:
            raise ChakraError(
                f"Rank {rank} has no group like group {name} of rank {self.models[rank]}.", "Try --every-rank."
            )
        return self.groups[own[place]]

    def all_ranks(self, graphs: Graphs) -> Graphs:
        wider = copy_ranks(graphs, np.searchsorted(graphs.ranks, self.models))
        for rank, one in view_of(wider).items():
            own = {group.name: self.group(group.name, rank) for group in one.info.groups}
            one.info.rank, one.info.groups = rank, [Group(g.name, g.size, g.ranks, g.description) for g in own.values()]
            for call in one.comm_ops:
                call.group = own[call.group].name
                if call.peer >= 0:
                    call.peer += rank - self.models[rank]
                    call.local_peer = self.groups[call.group].ranks.index(call.peer)
        return wider


class ClusterRun(NamedTuple):
    run: Run
    crosses_nodes: Array  # for each call


def run_of(graphs: Graphs, rank_map: RankMap, timer: Timer, notes: Notes) -> ClusterRun:
    members: Members = {group.name: group.ranks for info in graphs.infos for group in info.groups}
    together = np.zeros(len(graphs.ranks), np.int64)
    job = Job(
        **{field.name: getattr(graphs, field.name) for field in fields(Graphs)},
        members=members,
        collectives=_collectives(graphs, members),
        offsets=together,
        clock_offsets=together,
        steps=find_steps(graphs, notes),
        notes=(),
    )
    plan = make_plan(job, job.collectives)
    if len(plan.stuck):
        rank = job.ranks[plan.rank_index[plan.stuck[0]]]
        raise ChakraError(f"The ranks wait for each other's calls in a circle, rank {rank} among them.", _WOULD_HANG)
    transfer, is_between, load, crosses = _call_times(job, rank_map, timer)
    transfer[job.collectives.comm_op] = -job.collectives.least(-transfer[job.collectives.comm_op])
    work = np.where(job.is_comm, 0, job.nodes.duration)
    run = Run(job, timing_of(job, work, rounded_ns(transfer)), plan)
    return ClusterRun(with_shared_links(run, Links(is_between > 0, load), np.ones(len(transfer))), crosses > 0)


def _collectives(graphs: Graphs, members: Members) -> Collectives:
    """The nth call of a group, or of a route, on each of its ranks that has a graph."""
    found: dict[tuple[object, int], list[int]] = defaultdict(list)
    turns, present, records = Counter[object](), set(graphs.ranks), graphs.comm_ops.records
    ranks = np.array(graphs.ranks)[graphs.nodes.rank_index(graphs.comm_ops.node)].tolist()
    for row, (call, rank) in enumerate(zip(records, ranks, strict=True)):
        ends = () if call.peer < 0 else (rank, call.peer) if call.kind == "send" else (call.peer, rank)
        turns[rank, call.group, ends] += 1
        found[(call.group, ends), turns[rank, call.group, ends]].append(row)
    sizes = {name: len(present.intersection(own)) for name, own in members.items()}
    for rows in found.values():
        rows.sort(key=lambda row: records[row].kind != "send")
        first, made = (
            records[rows[0]],
            {
                (records[row].kind.replace("recv", "send"), records[row].bytes * (records[row].kind in _SAME_ON_ALL))
                for row in rows
            },
        )
        if len(rows) != (2 if first.peer >= 0 else sizes[first.group]) or len(made) > 1:
            what = f"{first.kind} of {first.bytes:,} bytes in group {first.group}"
            raise ChakraError(f"Rank {ranks[rows[0]]}'s {what} is not met by the same call on its peers.", _WOULD_HANG)
    return Collectives.of(list(found.values()), [[len(rows)] * len(rows) for rows in found.values()])


def _call_times(job: Job, rank_map: RankMap, timer: Timer) -> Array:
    """By call: nanoseconds, whether the network between nodes bounds it, its load, and whether it crosses nodes."""
    per_node, stood_for = timer.network.gpus_per_node, defaultdict(list)
    for rank, model in enumerate(rank_map.models):
        stood_for[rank if len(job.ranks) == len(rank_map.models) else model].append(rank)

    @cache
    def spread_of(group: str) -> Placement:
        return Placement.of(rank_map.groups[group].ranks, per_node)

    @cache
    def worst_spread(rank: int, group: str, peer: int) -> Placement:
        """A graph that stands for several ranks has the slowest place among them."""
        spreads = (
            Placement.of((other, peer + other - rank), per_node)
            if peer >= 0
            else spread_of(group if other == rank else rank_map.group(group, other).name)
            for other in stood_for[rank]
        )
        return max(spreads, key=lambda spread: spread.nodes)

    @cache
    def figures(kind: str, size: int, spread: Placement) -> tuple[float, bool, float, bool]:
        (parts, factor), (empty, _) = timer.call(kind, size, spread), timer.call(kind, 0, spread)
        load = max(0.0, 1 - empty.total() / parts.total()) if parts.total() else 0.0
        return max(1.0, parts.total() * factor * 1000), parts.between > parts.within, load, spread.nodes > 1

    ranks = np.array(job.ranks)[job.nodes.rank_index(job.comm_ops.node)].tolist()
    found = [
        figures(c.kind, c.bytes, worst_spread(rank, c.group, c.peer))
        for c, rank in zip(job.comm_ops.records, ranks, strict=True)
    ]
    return np.array(found, dtype=float).reshape(-1, 4).T
