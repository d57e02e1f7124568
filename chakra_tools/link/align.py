"""Align two sequences that mostly agree, in near-linear time.

Runs that occur once in each sequence are anchors. Matches grow outward from them, skipping short
stretches that only one side has.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence

from msgspec import Struct

Pair = tuple[int, int]
_RUN = 8  # length of an anchor where no single item is unique
_REACH = 48  # the most items skipped at one disagreement
_CONFIRM = 3  # items that must agree after a skip
_SEED_TRIES = 16


class Alignment(Struct):
    pairs: list[Pair]
    ambiguous: bool = False  # the shorter sequence repeats in the longer, and nothing tells the copies apart


def align(left: Sequence[Hashable], right: Sequence[Hashable]) -> Alignment:
    if left == right:
        return Alignment([(position, position) for position in range(len(left))])
    if pairs := _contained(left, right):
        return Alignment(pairs)
    codes: dict[Hashable, int] = {}
    a = [codes.setdefault(item, len(codes)) for item in left]
    b = [codes.setdefault(item, len(codes)) for item in right]
    anchors = _increasing(_unique_pairs(a, b)) or _increasing(_unique_pairs(_runs(a), _runs(b)))
    ambiguous = False
    if not anchors:
        anchors = _seed(a, b)
        ambiguous = bool(anchors) and max(len(a), len(b)) >= 1.5 * min(len(a), len(b))
    if not anchors:
        return Alignment([])
    pairs = [*reversed(list(_grow(a, b, anchors[0], (-1, -1), -1)))]
    for anchor, following in zip(anchors, [*anchors[1:], (len(a), len(b))], strict=True):
        pairs.append(anchor)
        pairs += _grow(a, b, anchor, following, 1)
        if following[0] < len(a):
            pairs += reversed(list(_grow(a, b, following, pairs[-1], -1)))
    return Alignment(pairs, ambiguous)


def _contained(left: Sequence[Hashable], right: Sequence[Hashable]) -> list[Pair]:
    """Handle the usual case, in which the right has the same items and a few more at its edges."""
    spare = len(right) - len(left)
    if 0 < spare < min(_REACH, len(left) // 4):
        for shift in range(spare + 1):
            if right[shift] == left[0] and right[shift : shift + len(left)] == left:
                return list(zip(range(len(left)), range(shift, len(right)), strict=False))
    return []


def _runs(items: list[int]) -> list[int]:
    return list(map(hash, zip(*(items[skip:] for skip in range(_RUN)), strict=False)))


def _unique_pairs(a: list[int], b: list[int]) -> list[Pair]:
    in_a = _sole_places(a)
    in_b = _sole_places(b)
    return [(i, in_b[item]) for item, i in in_a.items() if i >= 0 and in_b.get(item, -1) >= 0]


def _sole_places(items: list[int]) -> dict[int, int]:
    places: dict[int, int] = {}
    for position, item in enumerate(items):
        places[item] = -1 if item in places else position
    return places


def _increasing(pairs: list[Pair]) -> list[Pair]:
    """Return the longest subsequence of pairs that rises on both sides."""
    tails: list[int] = []
    last_of_length: list[int] = []
    previous: list[int] = []
    for position, (_, j) in enumerate(pairs):
        length = bisect_left(tails, j)
        tails[length : length + 1] = [j]
        last_of_length[length : length + 1] = [position]
        previous.append(last_of_length[length - 1] if length else -1)
    chain = []
    position = last_of_length[-1] if pairs else -1
    while position >= 0:
        chain.append(pairs[position])
        position = previous[position]
    return chain[::-1]


def _seed(a: list[int], b: list[int]) -> list[Pair]:
    """Return the first place where the start of the shorter sequence occurs in the longer. It serves if nothing is
    unique.
    """
    short, long = (a, b) if len(a) <= len(b) else (b, a)
    width = min(_RUN, len(short))
    for skip in range(min(_SEED_TRIES, len(short) - width + 1) if width else 0):
        wanted = short[skip : skip + width]
        for position, item in enumerate(long):
            if item == wanted[0] and long[position : position + width] == wanted:
                return [(skip, position) if short is a else (position, skip)]
    return []


def _grow(a: list[int], b: list[int], origin: Pair, limit: Pair, step: int) -> Iterator[Pair]:
    """Matches strictly between `origin` and `limit`, walking in the direction of `step`."""
    i = origin[0] + step
    j = origin[1] + step
    while i != limit[0] and j != limit[1]:
        if a[i] != b[j]:
            room = abs(limit[0] - i), abs(limit[1] - j)
            skip = _resume(a, b, (i, j), room, step)
            if skip is None:
                return
            i = i + skip[0] * step
            j = j + skip[1] * step
        yield i, j
        i = i + step
        j = j + step


def _resume(a: list[int], b: list[int], at: Pair, room: Pair, step: int) -> Pair | None:
    """The shortest skip after which the two agree again."""
    for total in range(1, min(_REACH, room[0] + room[1] - 2) + 1):
        for di in range(max(0, total - room[1] + 1), min(total, room[0] - 1) + 1):
            dj = total - di
            i = at[0] + di * step
            j = at[1] + dj * step
            if a[i] == b[j]:
                width = min(_CONFIRM, room[0] - di, room[1] - dj)
                if all(a[i + k * step] == b[j + k * step] for k in range(1, width)):
                    return di, dj
    return None
