"""A graph's groups as JSON. Long, evenly spaced lists of ranks are abbreviated, or n ranks would take n² bytes."""

from __future__ import annotations

from functools import lru_cache

import msgspec

from chakra_tools.records import Group
from chakra_tools.traces.distributed import MAX_WORLD

_LONGEST_LIST = 128


class _Written(Group, omit_defaults=True):
    first_rank: int = 0
    rank_stride: int = 0


@lru_cache(maxsize=1024)
def _spaced(first: int, stride: int, size: int) -> tuple[int, ...]:
    """One tuple serves all of a group's members."""
    if not (first >= 0 and stride > 0 and first + stride * (size - 1) <= MAX_WORLD):
        return ()
    return tuple(range(first, first + stride * size, stride))


def encode_groups(groups: list[Group]) -> str:
    written = [_Written(*msgspec.structs.astuple(group)) for group in groups]
    for group in written:
        ranks = group.ranks
        if len(ranks) == group.size > _LONGEST_LIST:
            spaced = _spaced(ranks[0], ranks[1] - ranks[0], len(ranks))
            if ranks is spaced or ranks == spaced:
                group.ranks, group.first_rank, group.rank_stride = (), ranks[0], ranks[1] - ranks[0]
    return msgspec.json.encode(written).decode()


def decode_groups(text: str) -> list[Group]:
    return [
        Group(
            name=group.name,
            size=group.size,
            ranks=group.ranks or _spaced(group.first_rank, group.rank_stride, group.size),
            description=group.description,
            position=group.position,
            pointer=group.pointer,
        )
        for group in msgspec.json.decode(text, type=list[_Written])
    ]
