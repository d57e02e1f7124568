"""Give a step more or fewer layers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

from chakra_tools.errors import ChakraError
from chakra_tools.model.kinds import STREAM_WAIT
from chakra_tools.model.pipeline_schedule import spread_layers
from chakra_tools.model_edits.all_parameters import AllParameters
from chakra_tools.model_edits.passes import BACKWARD, FORWARD, OPTIMIZER, TRANSFER, Schedule, Section, Stages
from chakra_tools.model_edits.rearranging import rearranged
from chakra_tools.model_edits.repeats import Repeat, all_repeats, best_repeat, repeated_order, times_of_each_period
from chakra_tools.model_edits.retiming import Retimer
from chakra_tools.model_edits.step import Call, RankStep, events_of, first_on_stream, unnumbered
from chakra_tools.notes import Notes
from chakra_tools.text import ms

_LEAST_SHARE = 0.4  # of a forward pass's matmuls, convolutions and attention must be in its layers
_RIVAL_SHARE = 0.2  # of the block's; a second block that is so large makes "the layers" unclear
_INNER_SHARE = 0.7  # a period that is this much layers is a whole run of the model
_UNLIKE = 1.25  # the slowest layer over the quickest, from which the user is told
_TRACE_MORE = (
    "Trace a model with at least two like layers on each stage, or use `chakra dry-run` on the changed script."
)


@dataclass
class Block:
    """The layers of a job as it was traced."""

    counts: list[int]  # for each chunk of its pipeline
    unlike: list[int]  # further layers of each chunk, with the same attention or matmuls
    description: str

    @property
    def total(self) -> int:
        return sum(self.counts) + sum(self.unlike)


class LayerFinder:
    """Finds the runs of layers in one rank's step."""

    def __init__(self, step: RankStep, stages: Stages, schedule: Schedule) -> None:
        self.step = step
        self.sections = stages.sections_of(step)
        self.chunk_of = {section: one.chunk for section, one in stages.passes_of(step, schedule).items()}
        numbers: dict[Hashable, int] = {}
        self.sequence = [numbers.setdefault(call.signature(), len(numbers)) for call in step.calls]
        self._families: dict[Hashable, set[str]] = {}
        self._communicates = set()
        for number, call in zip(self.sequence, step.calls, strict=True):
            self._families[number] = call.arithmetic_families()
            if call.comm_events():
                self._communicates.add(number)

        self.blocks: dict[int, Repeat] = {}  # by chunk
        self.unlike: dict[int, int] = {}
        for section, chunk in self.chunk_of.items():
            if section.kind == FORWARD and chunk not in self.blocks:
                self.blocks[chunk] = self._block_in(section.span)
                self.unlike[chunk] = self._unlike_layers(section.span, self.blocks[chunk])

    def _arithmetic_in(self, items: Counter[Hashable], family: str | None = None) -> int:
        return sum(
            count
            for item, count in items.items()
            if (family in self._families[item] if family else self._families[item])
        )

    def _is_a_layer(self, span: range, repeat: Repeat) -> bool:
        """Where a pass has attention, each layer has. A loss that is computed in chunks is then no run of layers."""
        family = (
            "attention" if self._arithmetic_in(Counter(self.sequence[span.start : span.stop]), "attention") else None
        )
        return self._arithmetic_in(repeat.shared, family) > 0

    def _block_in(self, span: range) -> Repeat:
        is_a_layer = partial(self._is_a_layer, span)
        block = best_repeat(self.sequence, span, is_a_layer)
        where = f"The forward pass of rank {self.step.rank}"
        if block is None:
            raise ChakraError(f"{where} has no block of operators that repeats.", _TRACE_MORE)
        inner = best_repeat(self.sequence, block.periods[0], is_a_layer)
        if inner and inner.count > 2 and inner.score >= _INNER_SHARE * len(block.periods[0]):
            raise ChakraError(
                f"{where} runs a block {inner.count} times, and all that {block.count} times: either may be meant.",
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
        if not section.is_pass:  # the optimizer, clipping and reductions go through the parameters
            is_optimizer = section.kind == OPTIMIZER
            return all_repeats(
                self.sequence, span, lambda repeat: is_optimizer or not self._arithmetic_in(repeat.shared), count
            )

        def is_of_layers(repeat: Repeat) -> bool:
            only_communicates = self.communicates(repeat) and not self._arithmetic_in(repeat.shared)
            return only_communicates or self._is_a_layer(span, repeat)

        repeats = all_repeats(self.sequence, span, is_of_layers, count)
        if not any(self._is_a_layer(span, repeat) for repeat in repeats):
            raise ChakraError(
                f"A {section.kind} pass of rank {self.step.rank} does not show the {count} like layers of its first "
                "forward pass, as when some are frozen or skipped.",
                "Use `chakra dry-run` on the changed script.",
            )
        return repeats

    def description(self) -> str:
        block = next(iter(self.blocks.values()))
        calls = [self.step.calls[index] for index in block.periods[len(block.periods) // 2]]
        families = Counter(family for call in calls for family in call.arithmetic_families())
        parts = [_counted(count, family) for family, count in sorted(families.items())]
        if collectives := sum(len(call.comm_events()) for call in calls):
            parts.append(_counted(collectives, "comm op"))
        sites = self.step.info.sites
        modules = [sites[event.site].module for event in events_of(calls) if event.site is not None]
        numbered = Counter(match[1] for module in modules if (match := re.match(r"(.*?)[._]\d+(\.|$)", module)))
        name = f" of {numbered.most_common(1)[0][0]}" if numbered else ""
        return f"{name}, each with {', '.join(parts)} in forward"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def find_block(finders: Sequence[LayerFinder]) -> Block:
    counts: dict[int, int] = {}
    unlike: dict[int, int] = {}
    for finder in finders:
        unlike.update(finder.unlike)
        for chunk, block in finder.blocks.items():
            if counts.setdefault(chunk, block.count) != block.count:
                raise ChakraError(
                    f"Rank {finder.step.rank} has {block.count} layers where another has {counts[chunk]}.",
                    "Use `chakra dry-run` on the changed script.",
                )
    return Block(
        [counts[chunk] for chunk in sorted(counts)],
        [unlike[chunk] for chunk in sorted(counts)],
        finders[0].description(),
    )


def layers_of_chunks(block: Block, layers: int) -> list[int]:
    """What is added or removed is spread evenly, so a stage that was spared a layer still is."""
    change = layers - block.total
    spread = spread_layers(abs(change), len(block.counts))
    counts = [count + (more if change > 0 else -more) for count, more in zip(block.counts, spread, strict=True)]
    if min(counts) < 1:
        cause = f"With {layers} layers, a stage would have none of the block that repeats."
        raise ChakraError(cause, "Ask for more layers.")
    return counts


def change_layers(finder: LayerFinder, wanted: list[int], retimer: Retimer, notes: Notes) -> None:
    """`wanted` has the new number of layers of each chunk."""
    step = finder.step
    of_chunks = [(block.count, wanted[chunk]) for chunk, block in finder.blocks.items()]
    of_rank = (sum(traced for traced, _ in of_chunks), sum(new for _, new in of_chunks))
    times_of: dict[range, int] = {}
    of_layers: set[int] = set()
    for section in finder.sections:
        if section.kind == TRANSFER:
            continue
        choices = [of_rank, *of_chunks]  # FSDP reduces one chunk's gradients at a time
        if section.is_pass:
            chunk = finder.chunk_of[section]
            choices = [(finder.blocks[chunk].count, wanted[chunk])]
        readings = [(finder.repeats_in(section, traced), new) for traced, new in dict.fromkeys(choices)]
        repeats, new = max(readings, key=lambda reading: (any(map(finder.communicates, reading[0])), bool(reading[0])))
        for repeat in repeats:
            times = times_of_each_period(repeat, _typical_periods(finder, section, repeat), new)
            times_of.update(zip(repeat.periods, times, strict=True))
            extent = repeat.extent(finder.sequence, section.span)
            of_layers.update(extent)
            if not times[0]:
                _hand_on_waits(
                    step.calls, extent, [period for period, runs in zip(repeat.periods, times, strict=True) if not runs]
                )
            if section.is_pass:
                _allow_for_unlike_layers(step.calls, repeat, new, notes)

    order = [step.calls[index] for index in repeated_order(len(step.calls), times_of)]
    first_backward = min(
        (part.span.start for part in finder.sections if part.kind == BACKWARD), default=len(step.calls)
    )
    others = [call for index, call in enumerate(step.calls) if index >= first_backward and index not in of_layers]
    AllParameters(step, order, of_rank, retimer, notes).resize(others)
    step.calls = rearranged(step.calls, order)


def _hand_on_waits(calls: list[Call], layers: range, removed: list[range]) -> None:
    """The first layer waits for what comes before all layers, such as a receive. If it goes, the next one must."""
    first = removed[0]
    gone = {index for period in removed for index in period}
    staying = [calls[index] for index in range(first.stop, len(calls)) if index not in gone]
    of_layers = set(events_of(calls[layers.start : layers.stop]))
    for event in events_of(calls[first.start : first.stop]):
        waits = tuple(link for link in event.links if link.kind == STREAM_WAIT and link.source not in of_layers)
        if waits and (heir := first_on_stream(staying, event.lane)):
            heir.links += waits


def _typical_periods(finder: LayerFinder, section: Section, repeat: Repeat) -> list[int]:
    """The first and the last may lack a prefetch, or wait for something else than the others do."""
    periods = repeat.periods
    calls = finder.step.calls

    def comm_ops(period: range) -> Counter[int]:
        return Counter(finder.sequence[index] for index in period if calls[index].comm_events())

    def waits(period: range) -> list[tuple[str, str]]:
        events = events_of(calls[index] for index in period)
        return [(link.kind, unnumbered(link.source.name)) for event in events for link in event.links]

    def is_like_the_middle(period: range, among: list[int]) -> bool:
        middle = periods[among[len(among) // 2]]
        return len(period) == len(middle) and waits(period) == waits(middle)

    # One that also holds another module's collective, or lacks a layer's, is no model for more.
    in_section = comm_ops(section.span)
    of_a_layer = +Counter({item: count // repeat.count for item, count in in_section.items()})
    usual = [index for index, period in enumerate(periods) if comm_ops(period) == of_a_layer]
    usual = usual or list(range(len(periods)))
    ends = (0, len(periods) - 1)
    return [index for index in usual if index not in ends or is_like_the_middle(periods[index], usual)]


def _allow_for_unlike_layers(calls: list[Call], repeat: Repeat, wanted: int, notes: Notes) -> None:
    """The layers that are added or removed may all be like the quickest of the traced ones, or like the slowest."""
    if wanted < 2:
        return
    changed_share = abs(wanted - repeat.count) / (wanted - 1)
    periods = [list(events_of(calls[period.start : period.stop])) for period in repeat.periods]
    kernels = [[event for event in period if event.computes] for period in periods]
    host_events = [[event for event in period if event.on_host] for period in periods]
    for working in (kernels, host_events):
        times = [sum(event.work for event in period) for period in working]
        mean = sum(times) / len(times)
        for event in chain.from_iterable(working) if mean else ():
            event.may_shrink += event.work * changed_share * (1 - min(times) / mean)
            event.may_grow += event.work * changed_share * (max(times) / mean - 1)
        is_told = any(note.key == "layers_unlike" for note in notes)
        if working is kernels and max(times) > _UNLIKE * min(times) and not is_told:
            text = f"the traced layers are unlike: one's kernels take {ms(min(times))} to {ms(max(times))} in a pass"
            notes.say("warning", "layers_unlike", f"{text}, and the range allows for that")
