"""Where added data-parallel replicas go, and which groups grow with them."""

from __future__ import annotations

from dataclasses import dataclass, field
from fractions import Fraction

from chakra_tools.edits.data_parallel_groups import Replicas
from chakra_tools.errors import ChakraError
from chakra_tools.model.comm import Members
from chakra_tools.model.job import Job
from chakra_tools.ranks.view import view_of
from chakra_tools.text import rank_list


@dataclass
class Layout:
    """The job's ranks keep their numbers. New replicas copy its replicas in turn, and take the next numbers."""

    ranks: int
    peers: dict[int, tuple[int, ...]]  # for each of the job's ranks, traced or not: those that play its part
    replica_of: dict[int, int]
    copies: dict[int, dict[int, int]]  # by rank and replica: the rank that plays it there
    widened: Members = field(default_factory=dict)
    # The groups that shard weights, as FSDP does, with their sizes in the traced job.
    sharded: dict[str, int] = field(default_factory=dict)

    def input_share(self, kind: str, group: str) -> Fraction:
        """Return how much of its traced input a comm op keeps. Among more ranks, each shard of a weight is smaller."""
        if kind == "all_gather" and group in self.sharded:
            return Fraction(self.sharded[group], len(self.widened[group]))
        return Fraction(1)

    def in_replica(self, ranks: tuple[int, ...], replica: int) -> tuple[int, ...]:
        return tuple(self.copies[rank][replica] for rank in ranks)

    def spans_replicas(self, ranks: tuple[int, ...]) -> bool:
        return len({self.replica_of.get(rank) for rank in ranks}) > 1

    def groups_like(self, ranks: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Return what becomes of a group: one wider group, or a copy in each replica."""
        if not self.copies.keys() >= set(ranks):
            return [ranks]
        if self.spans_replicas(ranks):
            return [tuple(sorted(copy for rank in ranks for copy in self.copies[rank].values()))]
        return [self.in_replica(ranks, replica) for replica in self.copies[ranks[0]]]


def lay_out(job: Job, replicas: Replicas, ranks: int) -> Layout:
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
    layout = Layout(ranks, peers, replica_of, {rank: {replica_of[rank]: rank} for rank in peers})
    templates: list[list[int]] = [[] for _ in range(replica_count)]
    for rank in sorted(peers):
        templates[replica_of[rank]].append(rank)
    for replica in range(replica_count, ranks // ranks_per_replica):
        for position, rank in enumerate(templates[replica % replica_count]):
            layout.copies[rank][replica] = replica * ranks_per_replica + position
    layout.widened = _widened_groups(job, replicas, layout)
    scattering = {comm.group for comm in job.comm_ops.records if comm.kind == "reduce_scatter"}
    layout.sharded = {name: len(job.members[name]) for name in scattering & layout.widened.keys()}
    return layout


def _widened_groups(job: Job, replicas: Replicas, layout: Layout) -> Members:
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
