"""Make the ranks tell ASTRA-sim the same of each group, collective and transfer."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from copy import copy

from msgspec import Struct

from chakra_tools.astra import lowering
from chakra_tools.astra.lowering import MAX_GROUP_NUMBER, MIN_BYTES, MODELLED, TAG_LIMIT, lower
from chakra_tools.model.comm import Comm, Groups, Members
from chakra_tools.model.kinds import COLLECTIVE, DEFAULT_GROUP, TRANSFER_KINDS
from chakra_tools.notes import Notes
from chakra_tools.ranks.matching import Match, Matches, match_calls
from chakra_tools.ranks.membership import resolve_groups
from chakra_tools.ranks.view import JobView, world_size

Obstacles = dict[int, str]  # by id() of a call: why ASTRA-sim cannot model it


class Agreement(Struct):
    groups: Groups  # for the groups file
    members: Members
    matches: Matches  # only those that ASTRA-sim models
    all_matches: Matches


def agree(view: JobView, given: Groups, notes: Notes) -> Agreement:
    members = resolve_groups(view, given, notes)
    matches = match_calls(view, members)
    obstacles = _obstacles(view, members, matches)
    calls = [call for one in view.values() for call in one.calls]
    numbers, groups = _group_numbers(calls, members, obstacles, world_size(view))
    for call in calls:
        size, tag = len(members.get(call.group, ())), call.wire.comm_tag
        lower(call, numbers.get(call.group, DEFAULT_GROUP), size, obstacles.get(id(call), ""))
        if call.kind in TRANSFER_KINDS and call.wire.type != COLLECTIVE:
            call.wire.comm_tag = tag
    everything = copy(matches)
    matches.collectives = [match for match in matches.collectives if _is_modelled(match)]
    matches.transfers = [match for match in matches.transfers if not _obstacle(match)]
    for match in matches.collectives:
        _even_sizes(match)
    agree_on_transfers(matches.transfers)
    return Agreement(groups, members, matches, everything)


def _obstacles(view: JobView, members: Members, matches: Matches) -> Obstacles:
    obstacles = {id(call): lowering.UNMATCHED for call in matches.unmatched}
    for match in matches.collectives + matches.transfers:
        if obstacle := _obstacle(match):
            obstacles.update(dict.fromkeys(map(id, match.values()), obstacle))
    # ASTRA-sim cannot run a part of a job, so there a stand-in for a collective would gain nothing.
    needs_group = (*MODELLED, "broadcast") if len(view) == world_size(view) else ("broadcast",)
    for rank, one in view.items():
        for call in one.calls:
            if call.kind in needs_group and call.group not in members:
                obstacles[id(call)] = lowering.UNKNOWN_GROUP
            elif call.kind in TRANSFER_KINDS and call.peer == rank:
                obstacles[id(call)] = lowering.ALONE
    return obstacles


def _obstacle(match: Match) -> str:
    """What keeps one member from being modelled keeps all."""
    calls = list(match.values())
    if any(call.bytes < 0 and call.kind != "barrier" for call in calls):
        return lowering.UNKNOWN_SIZE
    idle = all(call.is_mark and call.bytes == 0 for call in calls)
    return lowering.NO_DATA if idle and calls[0].kind not in ("barrier", *TRANSFER_KINDS) else ""


def _is_modelled(match: Match) -> bool:
    call = next(iter(match.values()))
    return call.kind in MODELLED and call.wire.pg_name is not None


def _group_numbers(
    calls: list[Comm], members: Members, obstacles: Obstacles, world: int
) -> tuple[dict[str, str], Groups]:
    """Groups whose members are undecided get numbers that the groups file lacks."""
    used = {call.group for call in calls if call.kind in MODELLED and id(call) not in obstacles}
    numbers, groups = _number(
        {name: ranks for name, ranks in members.items() if name in used and len(ranks) > 1}, world
    )
    undefined = (number for number in map(str, itertools.count(1)) if number not in groups)
    numbers.update(zip(sorted(used - members.keys()), undefined, strict=False))
    return numbers, groups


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


def _even_sizes(match: Match) -> None:
    calls = match.values()
    if len({call.wire.comm_size for call in calls}) > 1:
        mean = max(MIN_BYTES, sum(call.bytes for call in calls) // len(calls))  # keeps the bytes moved in all
        for call in calls:
            call.wire.comm_size, call.wire.stand_in = mean, lowering.EVENED


def agree_on_transfers(transfers: list[Match]) -> None:
    """The sender's size, and one tag. Tags that already agree stay, up to the first on their route that does not."""
    turns: Counter[tuple[object, ...]] = Counter()
    retagged = set()
    for match in transfers:
        send, receive = match.values()
        receive.wire.comm_size = send.wire.comm_size
        route, tag = (*match, send.group, send.channel), send.wire.comm_tag
        if tag is None or tag != receive.wire.comm_tag or not 0 <= tag < TAG_LIMIT or route in retagged:
            send.wire.comm_tag = receive.wire.comm_tag = lowering.transfer_tag(send, turns[route])
            retagged.add(route)
        turns[route] += 1
