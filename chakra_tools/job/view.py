"""A job's communication alone: all that the steps across ranks may hold."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec import Struct

from chakra_tools.graph.checks import collective_name
from chakra_tools.graph.lowering import DEFAULT_GROUP
from chakra_tools.graph.model import COLLECTIVE, COLLECTIVE_NAMES, SEND, Comm, Groups, Info, Job, Node
from chakra_tools.records import Group


class RankView(Struct):
    info: Info
    nodes: list[Node]  # those that communicate, in the order of their calls

    def calls(self) -> Iterator[tuple[Node, Comm]]:
        return ((node, node.comm) for node in self.nodes if node.comm is not None)


JobView = dict[int, RankView]


def comm_of(node: Node) -> Comm:
    assert node.comm is not None
    return node.comm


def view_of(job: Job) -> JobView:
    return {rank: RankView(graph.info, [node for node in graph.nodes if node.comm]) for rank, graph in job.items()}


def world_size(view: JobView) -> int:
    return max([max(view) + 1, *(rank.info.world_size or 0 for rank in view.values())])


def adopt_foreign(view: JobView, groups: Groups) -> None:
    """Another tool's graph says only what the simulator reads. Take that for what was called."""
    world = tuple(range(world_size(view)))
    listed = {name: tuple(ranks) for name, ranks in groups.items()} | {DEFAULT_GROUP: world}
    for rank in view.values():
        if rank.info.origin is not None:
            continue
        for node, comm in rank.calls():
            comm.bytes = -1 if comm.comm_size is None else max(0, comm.comm_size)
            comm.group = DEFAULT_GROUP
            if node.type == COLLECTIVE:
                name = collective_name(comm.comm_type)
                comm.kind, comm.group = name if name in COLLECTIVE_NAMES else "unknown", comm.pg_name or DEFAULT_GROUP
            else:
                comm.kind, peer = ("send", comm.comm_dst) if node.type == SEND else ("recv", comm.comm_src)
                comm.peer = peer if peer is not None and 0 <= peer < len(world) else -1
                comm.channel = comm.comm_tag or 0
        names = dict.fromkeys(comm.group for _, comm in rank.calls())
        rank.info.groups = [Group(name, len(listed.get(name, ())), listed.get(name, ())) for name in names]
