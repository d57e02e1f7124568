"""The graphs of a job with more data-parallel replicas."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from chakra_tools.errors import ChakraError
from chakra_tools.hardware.collective_time import RING_KINDS
from chakra_tools.job.comm import Members
from chakra_tools.job.job import Graphs, Job
from chakra_tools.job.ranks.view import RankView, view_of
from chakra_tools.job.tables_builder import copy_ranks
from chakra_tools.memory import available_memory
from chakra_tools.notes import Note
from chakra_tools.predict.edits.data_parallel_groups import ADDED_GROUP, Replicas
from chakra_tools.records import Group, Memory, as_upper_bound
from chakra_tools.text import rank_list, size

# Measured at the peak of scaling and writing.
_NODE_BYTES = 150
_CALL_BYTES = 1500
_RANK_BYTES = 10_000


# Where added data-parallel replicas go, and which groups grow with them.


@dataclass
class ReplicaLayout:
    """The job's ranks keep their numbers. New replicas copy its replicas in turn, and take the next numbers."""

    ranks: int
    peers: dict[int, tuple[int, ...]]  # for each of the job's ranks, traced or not: those that play its part
    replica_of: dict[int, int]
    copies: dict[int, dict[int, int]]  # by rank and replica: the rank that plays it there
    widened: Members = field(default_factory=dict)
    # The groups that shard weights, as FSDP does, with their sizes in the traced job.
    sharded: dict[str, int] = field(default_factory=dict)
    added: frozenset[str] = frozenset()  # the groups that reduce the gradients of a job that had none for that

    def input_share(self, kind: str, group: str) -> Fraction:
        """Return how much of its traced input a comm op keeps. Among more ranks, each shard of a weight is smaller."""
        if kind == "all_gather" and group in self.sharded:
            return Fraction(self.sharded[group], len(self.widened[group]))
        return Fraction(1)

    @property
    def shard_share(self) -> float:
        """How much of its traced shard of the optimizer a rank keeps. It is 1 where nothing is sharded."""
        return float(min((self.input_share("all_gather", group) for group in self.sharded), default=1))

    def memory_of(self, traced: Memory | None) -> Memory | None:
        """Return a rank's memory in the wider job. A trace does not show which of its tensors are shards."""
        return as_upper_bound(traced) if self.shard_share < 1 else traced

    def in_replica(self, ranks: tuple[int, ...], replica: int) -> tuple[int, ...]:
        return tuple(self.copies[rank][replica] for rank in ranks)

    def spans_replicas(self, ranks: tuple[int, ...]) -> bool:
        return len({self.replica_of.get(rank) for rank in ranks}) > 1

    def groups_like(self, ranks: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Return what becomes of a group: one wider group, or a copy in each replica."""
        if not self.copies.keys() >= set(ranks):
            return [ranks]
        if self.spans_replicas(ranks) or (self.added and len(ranks) == 1):
            return [tuple(sorted(copy for rank in ranks for copy in self.copies[rank].values()))]
        return [self.in_replica(ranks, replica) for replica in self.copies[ranks[0]]]


def lay_out(job: Job, replicas: Replicas, ranks: int) -> ReplicaLayout:
    peers = replicas.peers
    world = len(peers)
    replica_count = len(peers[0])
    ranks_per_replica = world // replica_count
    if ranks % ranks_per_replica or ranks < world:
        fitting = max(world, ranks // ranks_per_replica * ranks_per_replica)
        raise ChakraError(
            f"{ranks} ranks do not fit: the job has {replica_count} replicas of {ranks_per_replica} ranks, "
            "and replicas can only be added.",
            f"Choose a multiple of {ranks_per_replica} from {world} up, "
            f"such as {fitting} or {fitting + ranks_per_replica}.",
        )
    replica_of = {rank: replica for same_part in set(peers.values()) for replica, rank in enumerate(same_part)}
    layout = ReplicaLayout(ranks, peers, replica_of, {rank: {replica_of[rank]: rank} for rank in peers})
    templates: list[list[int]] = [[] for _ in range(replica_count)]
    for rank in sorted(peers):
        templates[replica_of[rank]].append(rank)
    for replica in range(replica_count, ranks // ranks_per_replica):
        for position, rank in enumerate(templates[replica % replica_count]):
            layout.copies[rank][replica] = replica * ranks_per_replica + position
    layout.widened = _widened_groups(job, replicas, layout)
    if replicas.lacks_all_reduce and ranks > world:
        added = {ADDED_GROUP.format(rank): tuple(copies.values()) for rank, copies in layout.copies.items()}
        layout.widened |= added
        layout.added = frozenset(added)
    scattering = {comm.group for comm in job.comm_ops.records if comm.kind == "reduce_scatter"}
    layout.sharded = {name: len(job.members[name]) for name in scattering & layout.widened.keys()}
    return layout


def _widened_groups(job: Job, replicas: Replicas, layout: ReplicaLayout) -> Members:
    advice = "Replicas must exchange data only through groups that hold all of them."
    peers = replicas.peers
    for rank, rank_view in view_of(job).items():
        for peer in {comm.peer for comm in rank_view.comm_ops if comm.peer >= 0}:
            if peer not in peers or layout.spans_replicas((rank, peer)):
                raise ChakraError(f"Rank {rank} exchanges data directly with rank {peer} of another replica.", advice)
    widened = {}
    for name, members in job.members.items():
        if not layout.spans_replicas(members):
            continue
        if name in replicas.tensor_parallel:
            raise ChakraError(f"Group {name} is tensor parallel and spans replicas; it is never widened.", advice)
        if not all(map(set(members).issuperset, {peers.get(rank, (-1,)) for rank in members})):
            raise ChakraError(f"Group {name} (ranks {rank_list(members)}) spans only some replicas.", advice)
        (widened[name],) = layout.groups_like(members)
    return widened


# The graphs of a job with more data-parallel replicas.


def copied_ranks(traced: tuple[int, ...], layout: ReplicaLayout) -> list[tuple[int, int]]:
    """Return, for each rank of the wider job, the traced rank that it copies and its replica."""
    present = set(traced)
    whole_replicas = set(layout.replica_of.values()) - {
        its_replica for rank, its_replica in layout.replica_of.items() if rank not in present
    }
    if not whole_replicas:
        missing = rank_list(rank for rank, replica in layout.replica_of.items() if not replica and rank not in present)
        raise ChakraError(
            f"Writing the wider job needs the graphs of one whole replica; the first lacks ranks {missing}.",
            "Trace them too, or leave -o out to predict from the ranks that you have.",
        )
    copies_of = {}
    for rank, copies in layout.copies.items():
        original = rank if layout.replica_of[rank] in whole_replicas else layout.peers[rank][min(whole_replicas)]
        copies_of.update({copy: (original, replica) for replica, copy in copies.items()})
    return [copies_of[rank] for rank in range(layout.ranks)]


def add_replicas(graphs: Graphs, members: Members, layout: ReplicaLayout) -> Graphs:
    """Return the graphs of all ranks of the wider job.

    `graphs` must have the wider job's times already. The result is not yet agreed for ASTRA-sim.
    """
    refuse_too_large(graphs, layout.ranks)
    origins = copied_ranks(graphs.ranks, layout)
    wider = copy_ranks(graphs, np.searchsorted(graphs.ranks, [original for original, _ in origins]))
    rank_playing = {(layout.peers[original][0], replica): rank for rank, (original, replica) in enumerate(origins)}
    for (rank, rank_view), (original, replica) in zip(view_of(wider).items(), origins, strict=True):
        rank_view.info.rank = rank
        rank_view.info.world_size = layout.ranks
        rank_view.info.host_name = ""
        rank_view.info.memory = layout.memory_of(rank_view.info.memory)
        if rank != original:
            note = Note("guessed", f"a copy of rank {original}", key="replica")
            rank_view.info.account.notes = [*rank_view.info.account.notes, note]
        in_this_replica = {
            peer: rank_playing[layout.peers[peer][0], replica] for peer in _neighbours(rank_view, members, layout)
        }
        _regroup(rank_view, members, layout, in_this_replica, "" if rank == original else f" in replica {replica}")
    return wider


def refuse_too_large(graphs: Graphs, ranks: int) -> None:
    for_each = (_NODE_BYTES * len(graphs.nodes) + _CALL_BYTES * len(graphs.comm_ops)) // len(graphs.ranks) + _RANK_BYTES
    if ranks * for_each > (free := available_memory()):
        raise ChakraError(
            f"{ranks:,} graphs would need about {size(ranks * for_each)} of memory, and {size(free)} are free.",
            f"About {free // for_each:,} ranks fit. The prediction alone, without -o, has no such limit.",
        )


def _neighbours(rank_view: RankView, members: Members, layout: ReplicaLayout) -> set[int]:
    """Return the ranks of its own replica that a rank communicates with."""
    groups = [members.get(group.name, ()) for group in rank_view.info.groups if group.name not in layout.widened]
    return {comm.peer for comm in rank_view.comm_ops if comm.peer >= 0}.union(*groups)


def _regroup(
    rank_view: RankView, members: Members, layout: ReplicaLayout, in_this_replica: dict[int, int], suffix: str
) -> None:
    """Give a copied rank the groups and the peers of its own replica."""
    names = {}
    groups = []
    for group in rank_view.info.groups:
        if group.name in members:
            name = group.name + ("" if group.name in layout.widened else suffix)
            names[group.name] = name
            ranks = layout.widened.get(group.name) or tuple(in_this_replica[rank] for rank in members[group.name])
            groups.append(Group(name, len(ranks), ranks, group.description))
    rank_view.info.groups = groups
    for comm in rank_view.comm_ops:
        before = len(members.get(comm.group, ()))
        after = len(layout.widened.get(comm.group, ()))
        if after > before and comm.kind in RING_KINDS:
            comm.in_splits = ()
            comm.out_splits = ()
            if comm.bytes > 0:
                comm.bytes = math.ceil(comm.bytes * layout.input_share(comm.kind, comm.group))
        comm.group = names.get(comm.group, comm.group)
        comm.peer = in_this_replica.get(comm.peer, comm.peer)
