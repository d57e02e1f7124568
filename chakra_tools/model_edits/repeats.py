"""Find a block that repeats within a sequence, such as a pass's calls or an optimizer's tensors.

An anchor is an item that occurs once in each repeat. What lies from one anchor to the next is a period. It need not
begin where a layer does: a copy of any whole period gives the same sequence.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import reduce
from itertools import cycle, islice, pairwise, takewhile
from operator import and_
from typing import NamedTuple

_LEAST_SHARED = 0.6  # of a period's items must be in all periods
_NEARLY_AS_GOOD = 0.9  # of the best score; among such repeats, the one with the most periods wins


class Repeat(NamedTuple):
    anchors: tuple[int, ...]
    shared: Counter[Hashable]  # what each repeat has

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.anchors)

    @property
    def periods(self) -> list[range]:
        return [range(start, stop) for start, stop in pairwise(self.anchors)]

    @property
    def score(self) -> int:
        """The items that it explains, less those within its periods that it does not."""
        unexplained = self.anchors[-1] - self.anchors[0] - (self.count - 1) * self.shared.total()
        return self.count * self.shared.total() - unexplained

    def keeps_its_order(self, sequence: Sequence[Hashable]) -> bool:
        """Two halves can hold the same items without repeating: [embedding, layer] and [layer, head] do."""
        if self.count > 2:
            return True
        first, second = self.anchors
        pairs_ahead = zip(sequence[first:second], sequence[second:], strict=False)
        pairs_behind = zip(reversed(sequence[:first]), reversed(sequence[first:second]), strict=False)
        matches = [
            len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) for pairs in (pairs_ahead, pairs_behind)
        ]
        return sum(matches) >= _LEAST_SHARED * (second - first)

    def extent(self, sequence: Sequence[Hashable], within: range) -> range:
        """Its periods hold one repeat too few. The parts of that one lie just before and after them."""
        left = Counter(self.shared)
        start = self.anchors[0]
        stop = self.anchors[-1]
        while stop < within.stop and left[sequence[stop]]:
            left[sequence[stop]] -= 1
            stop += 1
        while start > within.start and left[sequence[start - 1]]:
            left[sequence[start - 1]] -= 1
            start -= 1
        return range(start, stop)


Test = Callable[[Repeat], bool]


def best_repeat(sequence: Sequence[Hashable], within: range, accepts: Test, count: int | None = None) -> Repeat | None:
    """Return the repeat that explains the most, of those with `count` repeats if that is given."""
    positions = defaultdict(list)
    for index in within:
        positions[sequence[index]].append(index)
    candidates = []
    for occurrences in positions.values():
        for anchors in _choices_of_anchors(occurrences, count):
            periods = (Counter(sequence[start:stop]) for start, stop in pairwise(anchors))
            shared = reduce(and_, periods)
            shared &= Counter({item: len(positions[item]) // len(anchors) for item in shared})
            repeat = Repeat(anchors, shared)
            mean_length = (anchors[-1] - anchors[0]) / (len(anchors) - 1)
            if shared.total() >= _LEAST_SHARED * mean_length and accepts(repeat):
                candidates.append(repeat)
    if not candidates:
        return None
    least_score = _NEARLY_AS_GOOD * max(repeat.score for repeat in candidates)
    good = [repeat for repeat in candidates if repeat.score >= least_score] or candidates
    return max(good, key=lambda repeat: (repeat.count, repeat.score))


def _choices_of_anchors(occurrences: list[int], count: int | None) -> Iterator[tuple[int, ...]]:
    """With the count known, an item that a repeat has several times will do too, as a layer's two norms will."""
    if count is None:
        if len(occurrences) > 1:
            yield tuple(occurrences)
    elif stride := len(occurrences) // count:
        for first in sorted({0, len(occurrences) % count}):
            yield tuple(occurrences[first::stride][:count])


def all_repeats(sequence: Sequence[Hashable], within: range, accepts: Test, count: int) -> list[Repeat]:
    """Return every run of `count` repeats, such as an optimizer has for each group of parameters."""
    repeats = []
    remaining = [within]
    while remaining:
        span = remaining.pop()
        if repeat := best_repeat(sequence, span, accepts, count):
            repeats.append(repeat)
            extent = repeat.extent(sequence, span)
            remaining += [range(span.start, extent.start), range(extent.stop, span.stop)]
    return repeats


def times_of_each_period(repeat: Repeat, typical: list[int], wanted: int) -> list[int]:
    """Return how often each period runs, for `wanted` repeats. The periods at the indexes `typical` change first."""
    times = [1] * len(repeat.periods)
    middle_first = sorted(typical, key=lambda index: abs(2 * index - len(times) + 1))
    if wanted >= repeat.count:
        for index in islice(cycle(middle_first), wanted - repeat.count):
            times[index] += 1
    else:
        others = [index for index in range(len(times)) if index not in typical]
        for index in [*middle_first, *others][: repeat.count - wanted]:
            times[index] = 0
    return times


def repeated_order(length: int, times_of: dict[range, int]) -> list[int]:
    """Return the indexes of a sequence, with each of these periods as often as it is to run."""
    order: list[int] = []
    done = 0
    for period in sorted(times_of, key=lambda period: period.start):
        order += range(done, period.start)
        order += list(period) * times_of[period]
        done = period.stop
    return [*order, *range(done, length)]
