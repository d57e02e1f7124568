"""A job's communication alone: all that the steps across ranks may hold."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct

from chakra_tools.model.comm import Comm, Groups
from chakra_tools.model.info import Info
from chakra_tools.model.kinds import COLLECTIVE, COLLECTIVE_NAMES, DEFAULT_GROUP, SEND, collective_name
from chakra_tools.records import Group

if TYPE_CHECKING:
    from chakra_tools.model.job import Graphs


class RankView(Struct):
    info: Info
    calls: list[Comm]  # in the order in which they were made


JobView = dict[int, RankView]


def view_of(graphs: Graphs) -> JobView:
    bounds = graphs.calls.node.searchsorted(graphs.nodes.first).tolist()
    return {
        rank: RankView(graphs.infos[index], list(graphs.calls.records[bounds[index] : bounds[index + 1]]))
        for index, rank in enumerate(graphs.ranks)
    }


def world_size(view: JobView) -> int:
    return max([max(view) + 1, *(rank.info.world_size or 0 for rank in view.values())])


def is_folded(view: JobView) -> bool:
    """Whether its graphs stand for the ranks that have none, so that nobody waits for those."""
    return next(iter(view.values())).info.account.folded


def adopt_foreign(view: JobView, groups: Groups) -> None:
    """Another tool's graph says only what the simulator reads. Take that for what was called."""
    foreign = [rank for rank in view.values() if rank.info.origin is None]
    if not foreign:
        return
    world = tuple(range(world_size(view)))
    listed = {name: tuple(ranks) for name, ranks in groups.items()} | {DEFAULT_GROUP: world}
    for rank in foreign:
        for call in rank.calls:
            _adopt(call, len(world))
        names = dict.fromkeys(call.group for call in rank.calls)
        rank.info.groups = [Group(name, len(listed.get(name, ())), listed.get(name, ())) for name in names]


def _adopt(call: Comm, world: int) -> None:
    wire = call.wire
    call.bytes = -1 if wire.comm_size is None else max(0, wire.comm_size)
    call.group = DEFAULT_GROUP
    if wire.type == COLLECTIVE:
        name = collective_name(wire.comm_type)
        call.kind, call.group = name if name in COLLECTIVE_NAMES else "unknown", wire.pg_name or DEFAULT_GROUP
    else:
        call.kind, peer = ("send", wire.comm_dst) if wire.type == SEND else ("recv", wire.comm_src)
        call.peer = peer if peer is not None and 0 <= peer < world else -1
        call.channel = wire.comm_tag or 0
