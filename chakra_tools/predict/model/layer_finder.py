"""Find the layers of a step: the block of calls that its passes repeat.

An anchor is an item that occurs once in each repeat. What lies from one anchor to the next is a period. It need not
begin where a layer does: a copy of any whole period gives the same sequence.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import cycle, islice, pairwise, takewhile
from operator import and_
from typing import NamedTuple

from chakra_tools.errors import ChakraError
from chakra_tools.predict.model.passes import FORWARD, OPTIMIZER, PipelineShape, Section, Stages
from chakra_tools.predict.program.program import Program, ops_of

_LEAST_SHARED = 0.6  # of a period's items must be in all periods
_NEARLY_AS_GOOD = 0.9  # of the best score; among such repeats, the one with the most periods wins

_LEAST_SHARE = 0.4  # of a forward pass's matmuls, convolutions and attention must be in its layers
_RIVAL_SHARE = 0.2  # of the block's; a second block that is so large makes "the layers" unclear
_INNER_SHARE = 0.7  # a period that is this much layers is a whole run of the model
_MOST_ATTENTIONS = 8  # in a period; with more, it too is a run of the model
_TRACE_MORE = (
    "Trace a model with at least two like layers on each stage, or use `chakra dry-run` on the changed script."
)


# Find a block that repeats within a sequence, such as a pass's calls or an optimizer's tensors.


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
        """Tell whether its items come in the same order each time.

        Two halves can hold the same items without repeating: [embedding, layer] and [layer, head] do.
        """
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
        """Return the indexes that all its repeats cover.

        Its periods hold one repeat too few. The parts of that one lie just before and after them.
        """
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
            distinct_periods = dict.fromkeys(tuple(sequence[start:stop]) for start, stop in pairwise(anchors))
            shared = reduce(and_, map(Counter, distinct_periods))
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
    """Yield each set of an item's occurrences that may be the anchors of a repeat.

    With the count known, an item that a repeat has several times will do too, as a layer's two norms will.
    """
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


# Find the layers of a step: the block of calls that its passes repeat.


@dataclass
class TracedLayers:
    """The layers of a job as it was traced."""

    counts: list[int]  # for each chunk of its pipeline
    unlike: list[int]  # further layers of each chunk, with the same attention or matmuls
    description: str

    @property
    def total(self) -> int:
        return sum(self.counts) + sum(self.unlike)


class LayerFinder:
    """Finds the runs of layers in one rank's step."""

    def __init__(self, program: Program, stages: Stages, schedule: PipelineShape) -> None:
        self.program = program
        self.sections = stages.sections_of(program)
        self.chunk_of = {section: one.chunk for section, one in stages.passes_of(program, schedule).items()}
        numbers: dict[Hashable, int] = {}
        self.sequence = [numbers.setdefault(call.signature(), len(numbers)) for call in program.calls]
        self._families: dict[Hashable, set[str]] = {}
        self._communicates = set()
        for number, call in zip(self.sequence, program.calls, strict=True):
            self._families[number] = call.arithmetic_families()
            if call.comm_ops():
                self._communicates.add(number)

        self.blocks: dict[int, Repeat] = {}  # by chunk
        self.unlike: dict[int, int] = {}
        self.has_twin_blocks = False  # a second block repeats as often, as a decoder's beside an encoder's
        for section, chunk in self.chunk_of.items():
            if section.kind == FORWARD and chunk not in self.blocks:
                self.blocks[chunk] = self._block_in(section.span)
                self.unlike[chunk] = self._unlike_layers(section.span, self.blocks[chunk])

    def _arithmetic_in(self, items: Counter[Hashable]) -> int:
        """Count the matmuls, convolutions and attentions."""
        return sum(count for item, count in items.items() if self._families[item])

    def _attends(self, items: Iterable[Hashable]) -> bool:
        return any("attention" in self._families[item] for item in items)

    def _is_a_layer(self, span: range, repeat: Repeat) -> bool:
        """Tell whether the repeat can be the model's layer.

        Where a pass has attention, each layer has. A loss that is computed in chunks is then no run of layers.
        """
        if self._attends(set(self.sequence[span.start : span.stop])):
            return self._attends(repeat.shared)
        return self._arithmetic_in(repeat.shared) > 0

    def _block_in(self, span: range) -> Repeat:
        is_a_layer = partial(self._is_a_layer, span)
        block = best_repeat(self.sequence, span, is_a_layer)
        where = f"The forward pass of rank {self.program.rank}"
        if block is None:
            raise ChakraError(f"{where} has no block of operators that repeats.", _TRACE_MORE)
        inner = best_repeat(self.sequence, block.periods[0], is_a_layer)
        if inner and inner.count > 2 and inner.score >= _INNER_SHARE * len(block.periods[0]):
            raise ChakraError(
                f"{where} runs a block {inner.count} times, and all that {block.count} times: either may be meant.",
                "Trace steps that run the model once, or use `chakra dry-run` on the changed script.",
            )

        attentions = sum(count for item, count in block.shared.items() if self._attends([item]))
        if attentions > _MOST_ATTENTIONS:
            raise ChakraError(
                f"{where} repeats a block of {attentions} attentions {block.count} times, which is no layer.",
                "Trace steps that run the model once, or use `chakra dry-run` on the changed script.",
            )

        in_layers = block.count * self._arithmetic_in(block.shared)
        extent = block.extent(self.sequence, span)
        in_twins = 0
        for rest in (range(span.start, extent.start), range(extent.stop, span.stop)):
            rival = best_repeat(self.sequence, rest, is_a_layer)
            in_rival = rival.count * self._arithmetic_in(rival.shared) if rival else 0
            if rival and rival.count == block.count:
                in_twins += in_rival
                self.has_twin_blocks = True
            elif rival and in_rival >= _RIVAL_SHARE * in_layers:
                cause = f"{where} has unlike layers: one block repeats {block.count} times, and another {rival.count}."
                raise ChakraError(cause, "Use `chakra dry-run` on the changed script.")
        in_all = self._arithmetic_in(Counter(self.sequence[span.start : span.stop]))
        if in_layers + in_twins < _LEAST_SHARE * in_all:
            raise ChakraError(
                f"{where} has unlike layers: the block that repeats {block.count} times holds only {in_layers} of its "
                f"{in_all} matmuls, convolutions and attentions.",
                _TRACE_MORE,
            )
        return block

    def _unlike_layers(self, span: range, block: Repeat) -> int:
        """Count the layers beside the block's, such as the dense ones in front of a mixture of experts."""
        marks = [item for item in block.shared if "attention" in self._families[item]]
        if not marks and self._arithmetic_in(block.shared) > 1:  # one matmul alone may be the head
            marks = [item for item in block.shared if self._families[item]]
        in_pass: Counter[Hashable] = Counter(self.sequence[span.start : span.stop])
        further = min((in_pass[item] // block.shared[item] for item in marks), default=0) - block.count
        return further if 0 < further < block.count else 0

    def communicates(self, repeat: Repeat) -> bool:
        return not self._communicates.isdisjoint(repeat.shared)

    def repeats_in(self, section: Section, count: int) -> list[Repeat]:
        span = section.span

        def is_of_parameters(repeat: Repeat) -> bool:
            """Tell whether the repeat goes through the parameters.

            Clipping and reductions go through the parameters as the optimizer does, but multiply no matrices.
            """
            may_be = section.kind == OPTIMIZER or not self._arithmetic_in(repeat.shared)
            return may_be and (self.communicates(repeat) or repeat.keeps_its_order(self.sequence))

        if not section.is_pass:
            return all_repeats(self.sequence, span, is_of_parameters, count)

        def is_of_layers(repeat: Repeat) -> bool:
            only_communicates = self.communicates(repeat) and not self._arithmetic_in(repeat.shared)
            return only_communicates or self._is_a_layer(span, repeat)

        repeats = all_repeats(self.sequence, span, is_of_layers, count)
        if not any(self._is_a_layer(span, repeat) for repeat in repeats):
            raise ChakraError(
                f"A {section.kind} pass of rank {self.program.rank} does not show the {count} like layers of its first "
                "forward pass, as when some are frozen or skipped.",
                "Use `chakra dry-run` on the changed script.",
            )
        return repeats

    def description(self) -> str:
        block = next(iter(self.blocks.values()))
        calls = [self.program.calls[index] for index in block.periods[len(block.periods) // 2]]
        families = Counter(family for call in calls for family in call.arithmetic_families())
        parts = [_counted(count, family) for family, count in sorted(families.items())]
        if collectives := sum(len(call.comm_ops()) for call in calls):
            parts.append(_counted(collectives, "comm op"))
        sites = self.program.info.sites
        modules = [sites[op.site].module for op in ops_of(calls) if op.site is not None]
        numbered = Counter(match[1] for module in modules if (match := re.match(r"(.*?[._])\d+(\.|$)", module)))
        name = f", named {numbered.most_common(1)[0][0]}N" if numbered else ""
        twin = "; a second block repeats as often, and changes with them" if self.has_twin_blocks else ""
        return f"{name}, each with {', '.join(parts)} in forward{twin}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def find_block(finders: Sequence[LayerFinder]) -> TracedLayers:
    counts: dict[int, int] = {}
    unlike: dict[int, int] = {}
    for finder in finders:
        unlike.update(finder.unlike)
        for chunk, block in finder.blocks.items():
            if counts.setdefault(chunk, block.count) != block.count:
                raise ChakraError(
                    f"Rank {finder.program.rank} has {block.count} layers where another has {counts[chunk]}.",
                    "Use `chakra dry-run` on the changed script.",
                )
    return TracedLayers(
        [counts[chunk] for chunk in sorted(counts)],
        [unlike[chunk] for chunk in sorted(counts)],
        finders[0].description(),
    )
