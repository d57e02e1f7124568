"""Add data-parallel replicas."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from chakra_tools.errors import ChakraError
from chakra_tools.hardware.network import RING_KINDS, bus_factor
from chakra_tools.memory import available_memory
from chakra_tools.model.comm import Comm, Members
from chakra_tools.model.job import Job
from chakra_tools.model.tables import Array, Collectives
from chakra_tools.model.validate import validate
from chakra_tools.notes import Note, Notes
from chakra_tools.ranks.view import RankView, view_of, world_size
from chakra_tools.records import Group
from chakra_tools.replay.plan import make_plan
from chakra_tools.replay.run import Run
from chakra_tools.text import rank_list, size
from chakra_tools.whatif.common import require_our_graphs
from chakra_tools.whatif.copies import copy_ranks
from chakra_tools.whatif.replicas import data_parallel_peers, group_roles
from chakra_tools.whatif.speeds import whole

_NODE_BYTES, _CALL_BYTES, _RANK_BYTES = 150, 1500, 10_000  # at the peak of scaling and writing


@dataclass
class Layout:
    """Traced ranks keep their numbers. New replicas copy the traced ones in turn, and take the next numbers."""

    replica_of: dict[int, int]  # of a traced rank
    copies: dict[int, dict[int, int]]  # by traced rank and replica: the rank that plays it there

    def in_replica(self, ranks: tuple[int, ...], replica: int) -> tuple[int, ...]:
        return tuple(self.copies[rank][replica] for rank in ranks)

    def spans_replicas(self, ranks: tuple[int, ...]) -> bool:
        return len({self.replica_of[rank] for rank in ranks}) > 1


def _lay_out(peers: dict[int, tuple[int, ...]], ranks: int) -> Layout:
    world, traced = len(peers), len(peers[0])
    each = world // traced
    if ranks % each or ranks < world:
        fitting = max(world, ranks // each * each)
        raise ChakraError(
            f"{ranks} ranks do not fit: the job has {traced} replicas of {each} ranks, and replicas can only be added.",
            f"Choose a multiple of {each} from {world} up, such as {fitting} or {fitting + each}.",
        )
    layout = Layout({rank: own.index(rank) for rank, own in peers.items()}, {})
    layout.copies = {rank: {replica: rank} for rank, replica in layout.replica_of.items()}
    templates = [[rank for rank in sorted(peers) if layout.replica_of[rank] == replica] for replica in range(traced)]
    for replica in range(traced, ranks // each):
        for place, rank in enumerate(templates[replica % traced]):
            layout.copies[rank][replica] = replica * each + place
    return layout


def add_replicas(run: Run, ranks: int, data_parallel_group: str | None, notes: Notes) -> tuple[Run, Array]:
    """The wider run, and the traced rank that each of its ranks copies."""
    job = run.job
    require_our_graphs(job, "chakra scale")
    if missing := set(range(world_size(view_of(job)))).difference(job.ranks):
        raise ChakraError(f"Ranks {rank_list(missing)} were not traced.", "Scaling needs the graphs of a whole job.")
    _refuse_too_large(job, ranks)
    return replicate(run, ranks, data_parallel_peers(job, data_parallel_group), notes)


def bound_by_latency(traced: Run, wider: Run) -> Run:
    """The wider run if each widened call's time grew as a tree's depth does."""

    def growth(call: Comm) -> float:
        before, after = (len(run.job.members.get(call.group, ())) for run in (traced, wider))
        if not 1 < before < after:
            return 1.0
        return max(1.0, math.log(after, before) * bus_factor(call.kind, before) / bus_factor(call.kind, after))

    transfer = whole(wider.timing.transfer * np.array(list(map(growth, wider.job.calls.records))))
    return replace(wider, timing=replace(wider.timing, transfer=transfer))


def _refuse_too_large(job: Job, ranks: int) -> None:
    for_each_rank = (_NODE_BYTES * len(job.nodes) + _CALL_BYTES * len(job.calls)) // len(job.ranks) + _RANK_BYTES
    if ranks * for_each_rank > (free := available_memory()):
        raise ChakraError(
            f"{ranks:,} ranks would need about {size(ranks * for_each_rank)} of memory, and {size(free)} are free.",
            f"About {free // for_each_rank:,} ranks fit.",
        )


def replicate(run: Run, ranks: int, peers: dict[int, tuple[int, ...]], notes: Notes) -> tuple[Run, Array]:
    """`peers` has, for each rank, those that play its part in all replicas."""
    job, layout = run.job, _lay_out(peers, ranks)
    widened = _widened_groups(job, peers, layout)
    origins = sorted((rank, traced, replica) for traced, own in layout.copies.items() for replica, rank in own.items())
    copied = np.array([traced for _, traced, _ in origins])
    wider, timing, call_shift = copy_ranks(job, run.timing, copied)

    members = dict(widened)
    for (rank, traced, replica), one in zip(origins, view_of(wider).values(), strict=True):
        one.info.rank, one.info.world_size = rank, ranks
        if rank != traced:
            one.info.account.notes = [
                *one.info.account.notes,
                Note("guessed", f"a copy of rank {traced}", key="replica"),
            ]
        _regroup(one, job.members, members, layout, replica, "" if rank == traced else f" in replica {replica}")
    sharded = {call.group for call in job.calls.records if call.kind == "reduce_scatter"}
    growth = [
        _widen(call, len(job.members[call.group]), len(widened[call.group]), call.group in sharded)
        if call.group in widened
        else 1.0
        for call in wider.calls.records
    ]
    wider = replace(wider, members=members, collectives=_collectives(job, layout, call_shift.tolist()))
    validate(wider)
    notes.say("guessed", "groups_widened", f"widened groups: {', '.join(widened)}; their transfers follow a ring model")
    timing = replace(timing, transfer=whole(timing.transfer * np.array(growth)))
    return Run(wider, timing, make_plan(wider, wider.collectives)), copied


def _widened_groups(job: Job, peers: dict[int, tuple[int, ...]], layout: Layout) -> Members:
    advice = "Replicas must exchange data only through groups that hold all of them."
    for rank, one in view_of(job).items():
        for peer in {call.peer for call in one.calls if call.peer >= 0}:
            if peer not in peers or layout.spans_replicas((rank, peer)):
                raise ChakraError(f"Rank {rank} exchanges data directly with rank {peer} of another replica.", advice)
    widened, roles = {}, group_roles(job)
    for name, members in job.members.items():
        if not layout.spans_replicas(members):
            continue
        if name in roles and roles[name].is_tensor_parallel:
            raise ChakraError(f"Group {name} is tensor parallel and spans replicas; it is never widened.", advice)
        if not set(members).issuperset(peer for rank in members for peer in peers[rank]):
            raise ChakraError(f"Group {name} (ranks {rank_list(members)}) spans only some replicas.", advice)
        widened[name] = tuple(sorted(copy for rank in members for copy in layout.copies[rank].values()))
    return widened


def _regroup(one: RankView, traced: Members, members: Members, layout: Layout, replica: int, suffix: str) -> None:
    """Groups within a replica, and peers, become those of this replica."""
    names, groups = {}, []
    for group in one.info.groups:
        if group.name in traced:
            name = group.name
            if not layout.spans_replicas(traced[name]):
                name += suffix
                members[name] = layout.in_replica(traced[group.name], replica)
            names[group.name] = name
            groups.append(Group(name, len(members[name]), members[name], group.description))
    one.info.groups = groups
    for call in one.calls:
        call.group = names.get(call.group, call.group)
        if call.peer >= 0:
            call.peer = layout.copies[call.peer][replica]


def _widen(call: Comm, before: int, after: int, sharded: bool) -> float:
    """Returns how many times as long its transfer takes: as many as the bytes on each link."""
    if call.kind not in RING_KINDS or before == after:
        return 1.0
    call.in_splits = call.out_splits = ()
    growth = bus_factor(call.kind, after) / bus_factor(call.kind, before)
    if call.kind == "all_gather" and sharded and call.bytes > 0:
        call.bytes = -(-call.bytes * before // after)  # the whole stays, so the shard shrinks
        return growth * before / after
    return growth


def _collectives(job: Job, layout: Layout, call_shift: list[int]) -> Collectives:
    """One that spans replicas gains their members. Any other is repeated in each replica."""
    old, members, needs = job.collectives, [], []
    columns = job.nodes.rank_index(job.calls.node[old.call]), old.call, old.needs
    for first, stop in zip(old.first[:-1], old.first[1:], strict=True):
        ranks, calls, own_needs = (column[first:stop].tolist() for column in columns)
        copies = [layout.copies[rank] for rank in ranks]
        if layout.spans_replicas(tuple(ranks)):
            reach = np.cumsum([len(own) for own in copies]).tolist()
            members.append(
                [call + call_shift[r] for call, own in zip(calls, copies, strict=True) for r in own.values()]
            )
            needs.append([reach[need - 1] for need, own in zip(own_needs, copies, strict=True) for _ in own])
        else:
            for replica in copies[0]:
                members.append([call + call_shift[own[replica]] for call, own in zip(calls, copies, strict=True)])
                needs.append(own_needs)
    return Collectives.of(members, needs)
