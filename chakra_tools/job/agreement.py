"""Make the ranks tell ASTRA-sim the same of each group, collective and transfer."""

from __future__ import annotations

import itertools
import re
from collections import Counter

from msgspec import Struct

from chakra_tools.graph import lowering
from chakra_tools.graph.lowering import DEFAULT_GROUP, MAX_GROUP_NUMBER, MIN_BYTES, MODELLED, TAG_LIMIT, lower
from chakra_tools.graph.model import COLLECTIVE, MARK, TRANSFER_KINDS, Groups
from chakra_tools.job.matching import Matches, Party, match_calls
from chakra_tools.job.membership import Members, resolve_groups
from chakra_tools.job.view import JobView, comm_of, world_size
from chakra_tools.notes import Notes


class Agreement(Struct):
    groups: Groups  # for the groups file
    members: Members
    matches: Matches  # only those that ASTRA-sim models


def agree(view: JobView, given: Groups, notes: Notes) -> Agreement:
    members = resolve_groups(view, given, notes)
    matches = match_calls(view, members)
    obstacles = {(rank, node.id): lowering.UNMATCHED for rank, node in matches.unmatched}
    for party in matches.collectives + matches.transfers:
        obstacles.update(dict.fromkeys(((rank, node.id) for rank, node in party.items()), _obstacle(party)))
    undecided: set[str] = set()
    whole = len(view) == world_size(view)
    for rank, one in view.items():
        for node, comm in one.calls():
            if comm.kind in MODELLED and comm.group not in members and not whole:
                undecided.add(comm.group)  # ASTRA-sim cannot run a part of a job, so a stand-in would gain nothing
            elif comm.kind in (*MODELLED, "broadcast") and comm.group not in members:
                obstacles[rank, node.id] = lowering.UNKNOWN_GROUP
            elif comm.kind in TRANSFER_KINDS and comm.peer == rank:
                obstacles[rank, node.id] = lowering.ALONE

    used = {
        comm.group
        for rank, one in view.items()
        for node, comm in one.calls()
        if comm.kind in MODELLED and len(members.get(comm.group, ())) > 1 and not obstacles.get((rank, node.id))
    }
    numbers, groups = _number({name: ranks for name, ranks in members.items() if name in used}, world_size(view))
    undefined = (number for number in map(str, itertools.count(1)) if number not in groups)
    numbers.update(zip(sorted(undecided), undefined, strict=False))
    for rank, one in view.items():
        for node, comm in one.calls():
            size, tag = len(members.get(comm.group, ())), comm.comm_tag
            lower(node, numbers.get(comm.group, DEFAULT_GROUP), size, obstacles.get((rank, node.id), ""))
            if comm.kind in TRANSFER_KINDS and node.type != COLLECTIVE:
                comm.comm_tag = tag
    matches.collectives = [party for party in matches.collectives if _is_modelled(party)]
    matches.transfers = [party for party in matches.transfers if not _obstacle(party)]
    for party in matches.collectives:
        _even_sizes(party)
    agree_on_transfers(matches.transfers)
    return Agreement(groups, members, matches)


def _obstacle(party: Party) -> str:
    """What keeps one member from being modelled keeps all."""
    comms = [comm_of(node) for node in party.values()]
    if any(comm.bytes < 0 and comm.kind != "barrier" for comm in comms):
        return lowering.UNKNOWN_SIZE
    idle = all(node.role == MARK and comm_of(node).bytes == 0 for node in party.values())
    return lowering.NO_DATA if idle and comms[0].kind not in ("barrier", *TRANSFER_KINDS) else ""


def _is_modelled(party: Party) -> bool:
    comm = comm_of(next(iter(party.values())))
    return comm.kind in MODELLED and comm.pg_name is not None


def _number(used: Members, world: int) -> tuple[dict[str, str], Groups]:
    """PyTorch's own names stay where ASTRA-sim can take them."""
    if len(used) == 1 and len(next(iter(used.values()))) == world:
        return dict.fromkeys(used, DEFAULT_GROUP), {}
    numbers = {name: name for name in used if re.fullmatch(r"[1-9][0-9]{0,3}", name) and int(name) < MAX_GROUP_NUMBER}
    taken = set(numbers)
    spare = (number for number in map(str, itertools.count(1)) if number not in taken)
    numbers.update({name: next(spare) for name in used if name not in taken})
    groups = {numbers[name]: sorted(ranks) for name, ranks in used.items()}
    if groups and all(len(ranks) < world for ranks in groups.values()):
        groups[next(spare)] = list(range(world))
    return numbers, dict(sorted(groups.items(), key=lambda item: int(item[0])))


def _even_sizes(party: Party) -> None:
    comms = [comm_of(node) for node in party.values()]
    if len({comm.comm_size for comm in comms}) > 1:
        mean = max(MIN_BYTES, sum(comm.bytes for comm in comms) // len(comms))  # keeps the bytes moved in all
        for comm in comms:
            comm.comm_size, comm.stand_in = mean, lowering.EVENED


def agree_on_transfers(transfers: list[Party]) -> None:
    """The sender's size, and one tag. Tags that already agree stay."""
    turns: Counter[tuple[object, ...]] = Counter()
    for party in transfers:
        send, receive = map(comm_of, party.values())
        receive.comm_size = send.comm_size
        route = *party, send.group, send.channel
        tag = -1 if send.comm_tag is None else send.comm_tag
        if send.comm_tag != receive.comm_tag or not 0 <= tag < TAG_LIMIT or turns[route, "retagged"]:
            send.comm_tag = receive.comm_tag = lowering.transfer_tag(send, turns[route])
            turns[route, "retagged"] = 1
        turns[route] += 1
