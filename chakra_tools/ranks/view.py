"""A view of a job that has only its metadata and its comm ops, which is all that the passes across ranks need."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from chakra_tools.model.comm import CommOp, Groups
from chakra_tools.model.info import Info
from chakra_tools.model.kinds import COLLECTIVE, COLLECTIVE_NAMES, DEFAULT_GROUP, SEND, collective_name
from chakra_tools.records import Group

if TYPE_CHECKING:
    from chakra_tools.model.job import Graphs


class RankView(Struct):
    info: Info
    comm_ops: list[CommOp]  # in the order in which they were made


JobView = dict[int, RankView]


def view_of(graphs: Graphs) -> JobView:
    bounds = graphs.comm_ops.node.searchsorted(graphs.nodes.first).tolist()
    return {
        rank: RankView(graphs.infos[index], list(graphs.comm_ops.records[bounds[index] : bounds[index + 1]]))
        for index, rank in enumerate(graphs.ranks)
    }


def world_size(view: JobView) -> int:
    return max([max(view) + 1, *(rank.info.world_size or 0 for rank in view.values())])


def is_folded(view: JobView) -> bool:
    """Tell whether the graphs stand for the ranks that have none, so that nobody waits for those."""
    return next(iter(view.values())).info.account.folded


def adopt_foreign(view: JobView, groups: Groups) -> None:
    """Fill in the comm ops of another tool's graphs, which hold only what the simulator reads."""
    foreign = [rank for rank in view.values() if rank.info.origin is None]
    if not foreign:
        return
    world = tuple(range(world_size(view)))
    listed = {name: tuple(ranks) for name, ranks in groups.items()} | {DEFAULT_GROUP: world}
    for rank in foreign:
        for comm in rank.comm_ops:
            _adopt(comm, len(world))
        names = dict.fromkeys(comm.group for comm in rank.comm_ops)
        rank.info.groups = [Group(name, len(listed.get(name, ())), listed.get(name, ())) for name in names]


def _adopt(comm: CommOp, world: int) -> None:
    simulated = comm.simulated
    comm.bytes = -1 if simulated.comm_size is None else max(0, simulated.comm_size)
    if simulated.type == COLLECTIVE:
        name = collective_name(simulated.comm_type)
        comm.kind = name if name in COLLECTIVE_NAMES else "unknown"
        comm.group = simulated.pg_name or DEFAULT_GROUP
        return
    peer = simulated.comm_dst if simulated.type == SEND else simulated.comm_src
    comm.kind = "send" if simulated.type == SEND else "recv"
    comm.group = DEFAULT_GROUP
    comm.peer = peer if peer is not None and 0 <= peer < world else -1
    comm.channel = simulated.comm_tag or 0
