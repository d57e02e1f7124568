"""A graph's groups as JSON. Long, regular lists of ranks are abbreviated, or n ranks would take n² bytes."""

from __future__ import annotations

from functools import lru_cache

import msgspec

from chakra_tools.records import MAX_WORLD, Group

_LONGEST_LIST = 128
Ranks = tuple[int, ...]


class _Pattern(msgspec.Struct, frozen=True):
    """After the first ranks, each is `stride` more than the one `period` places before it."""

    first: Ranks
    period: int
    stride: int


class _Written(Group, omit_defaults=True):
    pattern: _Pattern | None = None


@lru_cache(maxsize=1024)
def _expanded(pattern: _Pattern, size: int) -> Ranks:
    """Return the pattern's ranks, or nothing if it is invalid. The cache lets all members share one tuple."""
    if not (0 < pattern.period <= len(pattern.first) <= size <= MAX_WORLD):
        return ()
    ranks = list(pattern.first)
    while len(ranks) < size:
        ranks.append(ranks[-pattern.period] + pattern.stride)
    return tuple(ranks) if min(ranks) >= 0 and max(ranks) <= MAX_WORLD else ()


def _pattern_of(ranks: Ranks) -> _Pattern | None:
    first = ranks[:_LONGEST_LIST]
    sample = range(_LONGEST_LIST, min(len(ranks), 2 * _LONGEST_LIST))
    for period in range(1, _LONGEST_LIST // 2 + 1):
        pattern = _Pattern(first, period, ranks[-1] - ranks[-1 - period])
        if all(ranks[index] - ranks[index - period] == pattern.stride for index in sample):
            expanded = _expanded(pattern, len(ranks))
            if expanded is ranks or expanded == ranks:
                return pattern
    return None


def encode_groups(groups: list[Group]) -> str:
    written = [_Written(*msgspec.structs.astuple(group)) for group in groups]
    for group in written:
        if len(group.ranks) == group.size > _LONGEST_LIST and (pattern := _pattern_of(group.ranks)):
            group.ranks = ()
            group.pattern = pattern
    return msgspec.json.encode(written).decode()


def decode_groups(text: str) -> list[Group]:
    return [
        Group(
            name=group.name,
            size=group.size,
            ranks=_expanded(group.pattern, group.size) if group.pattern else group.ranks,
            description=group.description,
            position=group.position,
            pointer=group.pointer,
        )
        for group in msgspec.json.decode(text, type=list[_Written])
    ]
