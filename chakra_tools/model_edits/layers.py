"""Give a step more or fewer layers."""

from __future__ import annotations

from collections import Counter
from itertools import chain
from typing import NamedTuple

from chakra_tools.errors import ChakraError
from chakra_tools.model.kinds import STREAM_WAIT
from chakra_tools.model.pipeline_schedule import spread_layers
from chakra_tools.model_edits.all_parameters import AllParameters
from chakra_tools.model_edits.layer_finder import Block, LayerFinder
from chakra_tools.model_edits.passes import BACKWARD, OPTIMIZER, TRANSFER, Section
from chakra_tools.model_edits.rearranging import rearranged
from chakra_tools.model_edits.repeats import Repeat, repeated_order, times_of_each_period
from chakra_tools.model_edits.retiming import Retimer
from chakra_tools.model_edits.step import Call, events_of, first_on_stream, unnumbered
from chakra_tools.notes import Notes
from chakra_tools.text import ms

_UNLIKE = 1.25  # the slowest layer over the quickest, from which the user is told


class _Change(NamedTuple):
    traced: int  # layers
    wanted: int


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
    of_chunks = {chunk: _Change(block.count, wanted[chunk]) for chunk, block in finder.blocks.items()}
    of_rank = _Change(*map(sum, zip(*of_chunks.values(), strict=True)))
    times_of: dict[range, int] = {}
    of_layers: set[int] = set()
    for section in finder.sections:
        if section.kind == TRANSFER:
            continue
        # Outside the passes, a run may be of all the rank's layers. FSDP reduces one chunk's at a time.
        changes = [of_chunks[finder.chunk_of[section]]] if section.is_pass else [of_rank, *of_chunks.values()]
        repeats, change = _likeliest_repeats(finder, section, changes)
        for repeat in repeats:
            times = times_of_each_period(repeat, _typical_periods(finder, section, repeat), change.wanted)
            times_of.update(zip(repeat.periods, times, strict=True))
            extent = repeat.extent(finder.sequence, section.span)
            of_layers.update(extent)
            if not times[0]:
                removed = [period for period in repeat.periods if not times_of[period]]
                _hand_on_waits(step.calls, extent, removed)
            if section.is_pass:
                _allow_for_unlike_layers(step.calls, repeat, change.wanted, notes)

    order = [step.calls[index] for index in repeated_order(len(step.calls), times_of)]
    backward_starts = [section.span.start for section in finder.sections if section.kind == BACKWARD]
    after_forward = range(min(backward_starts, default=len(step.calls)), len(step.calls))
    parameters = AllParameters(step, order, of_rank, retimer, notes)
    resized = parameters.resize([step.calls[index] for index in after_forward if index not in of_layers])
    changed = [*resized, *(step.calls[index] for index in of_layers)]
    if not any(call.phase == OPTIMIZER for call in changed):
        parameters.allow_for_an_unchanged_optimizer()
    step.calls = rearranged(step.calls, order, notes)


def _likeliest_repeats(finder: LayerFinder, section: Section, changes: list[_Change]) -> tuple[list[Repeat], _Change]:
    """Take the first count at which the section's collectives repeat, or else the first at which anything does."""
    readings = [(finder.repeats_in(section, change.traced), change) for change in dict.fromkeys(changes)]
    with_collectives = [(repeats, change) for repeats, change in readings if any(map(finder.communicates, repeats))]
    with_anything = [(repeats, change) for repeats, change in readings if repeats]
    return (with_collectives or with_anything or readings)[0]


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
