"""Add data-parallel replicas."""

from __future__ import annotations

from dataclasses import dataclass

from chakra_tools.errors import ChakraError
from chakra_tools.graph.model import Graph, Node
from chakra_tools.graph.simulation import Meeting, transfer_of
from chakra_tools.job.membership import Members
from chakra_tools.job.view import comm_of, view_of, world_size
from chakra_tools.notes import Note, Notes
from chakra_tools.records import Group
from chakra_tools.replay.retiming import copy_graph
from chakra_tools.replay.settling import Run
from chakra_tools.text import rank_list
from chakra_tools.whatif.common import require_our_graphs
from chakra_tools.whatif.replicas import data_parallel_peers, group_roles

_RING_KINDS = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")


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
    size = world // traced
    if ranks % size or ranks < world:
        fitting = max(world, ranks // size * size)
        raise ChakraError(
            f"{ranks} ranks do not fit: the job has {traced} replicas of {size} ranks, and replicas can only be added.",
            f"Choose a multiple of {size} from {world} up, such as {fitting} or {fitting + size}.",
        )
    layout = Layout({rank: own.index(rank) for rank, own in peers.items()}, {})
    layout.copies = {rank: {replica: rank} for rank, replica in layout.replica_of.items()}
    templates = [[rank for rank in sorted(peers) if layout.replica_of[rank] == replica] for replica in range(traced)]
    for replica in range(traced, ranks // size):
        for place, rank in enumerate(templates[replica % traced]):
            layout.copies[rank][replica] = replica * size + place
    return layout


def add_replicas(run: Run, ranks: int, data_parallel_group: str | None = None) -> tuple[Run, dict[int, int]]:
    """The wider run, and the traced rank that each of its ranks copies."""
    require_our_graphs(run, "chakra scale")
    if missing := set(range(world_size(view_of(run.job)))) - run.job.keys():
        raise ChakraError(f"Ranks {rank_list(missing)} were not traced.", "Scaling needs the graphs of a whole job.")
    peers = data_parallel_peers(run, data_parallel_group)
    layout = _lay_out(peers, ranks)
    widened = _widened_groups(run, peers, layout)
    sharded = {c.group for g in run.job.values() for n in g.nodes if (c := n.comm) and c.kind == "reduce_scatter"}
    wider = Run({}, [], dict(widened), {}, {}, Notes(run.notes))
    templates = {}
    for template, graph in run.job.items():
        for replica, rank in layout.copies[template].items():
            copy = wider.job[rank] = copy_graph(graph)
            templates[rank], wider.offsets[rank] = template, run.offsets[template]
            wider.clock_offsets[rank], wider.lags[rank] = run.clock_offsets[template], run.lags[template]
            copy.info.rank, copy.info.world_size = rank, ranks
            copy.info.account.changes.append(f"scaled from {len(peers)} to {ranks} ranks")
            if rank != template:
                copy.info.account.notes = [*graph.info.account.notes, Note("guessed", f"a copy of rank {template}")]
            _regroup(copy, run.members, wider.members, layout, replica, rank == template)
            for node in (node for node in copy.nodes if node.comm):
                comm = comm_of(node)
                if comm.peer >= 0:
                    comm.peer = layout.copies[comm.peer][replica]
                elif comm.group in widened:
                    _widen(node, len(run.members[comm.group]), len(widened[comm.group]), comm.group in sharded)
    wider.job = dict(sorted(wider.job.items()))
    for meeting in run.meetings:
        wider.meetings += _meetings(meeting, layout)
    wider.notes.say("guessed", f"widened groups: {', '.join(widened)}; their transfers follow a ring model")
    return wider, dict(sorted(templates.items()))


def _widened_groups(run: Run, peers: dict[int, tuple[int, ...]], layout: Layout) -> Members:
    advice = "Replicas must exchange data only through groups that hold all of them."
    for rank, graph in run.job.items():
        for comm in (node.comm for node in graph.nodes if node.comm and node.comm.peer >= 0):
            if comm.peer not in peers or layout.spans_replicas((rank, comm.peer)):
                raise ChakraError(
                    f"Rank {rank} exchanges data directly with rank {comm.peer} of another replica.", advice
                )
    widened, roles = {}, group_roles(run)
    for name, members in run.members.items():
        if not layout.spans_replicas(members):
            continue
        if name in roles and roles[name].is_tensor_parallel:
            raise ChakraError(f"Group {name} is tensor parallel and spans replicas; it is never widened.", advice)
        if not set(members).issuperset(peer for rank in members for peer in peers[rank]):
            raise ChakraError(f"Group {name} (ranks {rank_list(members)}) spans only some replicas.", advice)
        widened[name] = tuple(sorted(copy for rank in members for copy in layout.copies[rank].values()))
    return widened


def _regroup(graph: Graph, traced: Members, members: Members, layout: Layout, replica: int, is_original: bool) -> None:
    names, groups = {}, []
    for group in graph.info.groups:
        if group.name in traced:
            name = group.name
            if not layout.spans_replicas(traced[name]):
                name = name if is_original else f"{name} in replica {replica}"
                members[name] = layout.in_replica(traced[group.name], replica)
            names[group.name] = name
            groups.append(Group(name, len(members[name]), members[name], group.description))
    graph.info.groups = groups
    for node in graph.nodes:
        if node.comm is not None:
            node.comm.group = names.get(node.comm.group, node.comm.group)


def _widen(node: Node, before: int, after: int, sharded: bool) -> None:
    """In a ring of n, each rank moves (n - 1) / n of the whole buffer."""
    comm = comm_of(node)
    if comm.kind not in _RING_KINDS or before == after:
        return
    growth = (after - 1) / after * before / (before - 1)
    if comm.kind == "all_gather" and sharded and comm.bytes > 0:
        comm.bytes = -(-comm.bytes * before // after)  # the whole stays, so the shard shrinks
    elif comm.kind == "all_gather":
        growth = (after - 1) / (before - 1)
    comm.in_splits = comm.out_splits = ()
    transfer = transfer_of(node)
    comm.transfer = round(transfer * growth)
    node.duration += comm.transfer - transfer


def _meetings(meeting: Meeting, layout: Layout) -> list[Meeting]:
    ranks = tuple(rank for rank, _ in meeting.members)
    if layout.spans_replicas(ranks):
        members = [(copy, node) for rank, node in meeting.members for copy in layout.copies[rank].values()]
        reach = [0]
        for rank in ranks:
            reach.append(reach[-1] + len(layout.copies[rank]))
        needs = [reach[need] for rank, need in zip(ranks, meeting.needs, strict=True) for _ in layout.copies[rank]]
        return [Meeting(members, needs)]
    return [
        Meeting([(layout.copies[rank][replica], node) for rank, node in meeting.members], meeting.needs)
        for replica in layout.copies[ranks[0]]
    ]
