"""Give a step more or fewer layers."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from chakra_tools.errors import ChakraError
from chakra_tools.hardware.profiler import IDLE_OPERATORS
from chakra_tools.hardware.tensors import Shape, Tensor
from chakra_tools.hardware.uncertainty import EDIT_ERROR_WITHOUT_COST
from chakra_tools.job.kinds import STREAM_WAIT
from chakra_tools.job.pipeline_schedule import spread_layers
from chakra_tools.notes import Notes
from chakra_tools.predict.model.layer_finder import (
    LayerFinder,
    Repeat,
    TracedLayers,
    all_repeats,
    repeated_order,
    times_of_each_period,
)
from chakra_tools.predict.model.parameters import (
    gradients_in,
    layout_free,
    optimized_shapes,
    weight_of,
)
from chakra_tools.predict.model.passes import BACKWARD, OPTIMIZER, TRANSFER, Section
from chakra_tools.predict.model.rearranging import rearranged
from chakra_tools.predict.model.retiming import Retimer, may_scale, scale_work
from chakra_tools.predict.program.program import Call, Program, first_on_stream, ops_of, unnumbered
from chakra_tools.text import ms

_LEAST_FLAT = 1 << 16  # elements of a buffer that may hold all parameters

_UNLIKE = 1.25  # the slowest layer over the quickest, from which the user is told


# For another number of layers, resize the calls that take all parameters at once: as a list, or as a flat buffer.


class AllParameters:
    def __init__(
        self, program: Program, new_calls: list[Call], layers: tuple[int, int], retimer: Retimer, notes: Notes
    ) -> None:
        """Work out how much the parameters grow. `layers` is the rank's number before and after."""
        self._program = program
        self._traced, self._wanted = layers
        self._retimer = retimer
        self._notes = notes
        before = _gradient_shapes(program.calls)
        after = _gradient_shapes(new_calls)
        if not before:
            before = optimized_shapes(program.calls)
            after = [before[index] for index in self._new_order(before)]
        if not before:  # inference
            before = _forward_weights(program.calls)
            after = _forward_weights(new_calls)
        self._shapes = set(map(layout_free, before))
        self._is_known = len(after) != len(before)
        self._growth = _elements(after) / _elements(before) if self._is_known else self._wanted / self._traced
        program.weight_growth *= self._growth

    def resize(self, calls: list[Call]) -> list[Call]:
        """Return those that it has resized."""
        resized = []
        for call in calls:
            if call.phase in ("forward", "backward") or call.is_within("FSDP::") or call.is_background:
                continue
            shapes = call.head.spec.longest_list() if call.head.spec else []
            if len(shapes) >= self._traced and not call.comm_ops():
                order = self._new_order(shapes)
                if len(order) != len(shapes):
                    self._resize_lists(call, shapes, order)
                    resized.append(call)
            elif call.head.name not in IDLE_OPERATORS and self._takes_a_flat_buffer(call):
                self._resize_flat(call)
                resized.append(call)
        return resized

    def allow_for_an_unchanged_optimizer(self) -> None:
        calls = [call for call in self._program.calls if call.phase == "optimizer"]
        if len(calls) < 2 or self._traced == self._wanted:  # its record alone does no work
            return
        for op in ops_of(calls):
            may_scale(op, self._growth)
        text = "the optimizer's work shows no layers, so it stays; the range allows that it follows the parameters"
        self._notes.say("warning", "optimizer_unchanged", text)

    def _new_order(self, shapes: list[Shape]) -> list[int]:
        times_of: dict[range, int] = {}
        for repeat in all_repeats(
            shapes, range(len(shapes)), lambda repeat: repeat.keeps_its_order(shapes), self._traced
        ):
            all_periods = list(range(len(repeat.periods)))
            times_of.update(zip(repeat.periods, times_of_each_period(repeat, all_periods, self._wanted), strict=True))
        return repeated_order(len(shapes), times_of)

    def _resize_lists(self, call: Call, shapes: list[Shape], order: list[int]) -> None:
        growth = _elements([shapes[index] for index in order]) / max(1, _elements(shapes))
        host_growth = growth if self._program.computes_on_host else len(order) / len(shapes)
        for op in call.ops:
            if op.computes:
                self._retimer.scale_kernel(op, growth, error=0)
            elif op.on_host:
                scale_work(op, host_growth, error=0)
            if op.spec:
                op.spec = op.spec.with_lists_reordered(len(shapes), order)
        call.memory = call.memory.scaled(growth)

    def _takes_a_flat_buffer(self, call: Call) -> bool:
        """Tell whether the call works on a buffer of all parameters.

        A fused optimizer's kernel counts too, where the trace does not show its list.
        """
        inputs = call.head.inputs
        if any(map(self._is_flat, inputs)):
            return True
        shows_nothing = not any(tensor.shape for tensor in inputs)
        return shows_nothing and call.phase == "optimizer" and any("multi_tensor" in op.name for op in call.ops)

    def _is_flat(self, tensor: Tensor) -> bool:
        is_large_vector = len(tensor.shape) == 1 and tensor.elements >= _LEAST_FLAT
        return is_large_vector and tensor.shape not in self._shapes

    def _resize_flat(self, call: Call) -> None:
        for op in call.ops:
            if op.comm:
                self._retimer.resize_comm(op, self._growth)
            elif op.computes:
                self._retimer.scale_kernel(op, self._growth)
            elif op.on_host and self._program.computes_on_host:
                scale_work(op, self._growth, EDIT_ERROR_WITHOUT_COST)
            if op.spec:
                op.spec = op.spec.with_tensors(self._grown(op.inputs), self._grown(op.outputs))
        call.memory = call.memory.scaled(self._growth)
        how = "the parameters do" if self._is_known else "the layers do, since the trace does not show the parameters"
        self._notes.count("guessed", "flat_buffers_grown", f"calls on all parameters at once, which grow as {how}")

    def _grown(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [
            tensor.reshaped((round(tensor.elements * self._growth),)) if self._is_flat(tensor) else tensor
            for tensor in tensors
        ]


def _gradient_shapes(calls: list[Call]) -> list[Shape]:
    return [gradient.shape for gradient in gradients_in(calls).values() if gradient]


def _forward_weights(calls: list[Call]) -> list[Shape]:
    forward = (call for call in calls if call.phase == "forward")
    weights = (next(filter(None, map(weight_of, call.ops)), None) for call in forward)
    return [weight.shape for weight in weights if weight]


def _elements(shapes: list[Shape]) -> int:
    return sum(map(math.prod, shapes))


# Give a step more or fewer layers.


class _Change(NamedTuple):
    traced: int  # layers
    wanted: int


def layers_of_chunks(block: TracedLayers, layers: int) -> list[int]:
    """Return each chunk's number of the repeated layers, when the model has `layers` in all.

    What is added or removed is spread evenly, so a stage that was spared a layer still is.
    """
    change = layers - block.total
    spread = spread_layers(abs(change), len(block.counts))
    counts = [count + (more if change > 0 else -more) for count, more in zip(block.counts, spread, strict=True)]
    if min(counts) < 1:
        cause = f"With {layers} layers, a stage would have none of the block that repeats."
        raise ChakraError(cause, "Ask for more layers.")
    return counts


def change_layers(finder: LayerFinder, wanted: list[int], retimer: Retimer, notes: Notes) -> None:
    """Give the rank's step other numbers of layers. `wanted` has the number for each chunk."""
    program = finder.program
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
                _hand_on_waits(program.calls, extent, removed)
            if section.is_pass:
                _allow_for_unlike_layers(program.calls, repeat, change.wanted, notes)

    order = [program.calls[index] for index in repeated_order(len(program.calls), times_of)]
    backward_starts = [section.span.start for section in finder.sections if section.kind == BACKWARD]
    after_forward = range(min(backward_starts, default=len(program.calls)), len(program.calls))
    parameters = AllParameters(program, order, of_rank, retimer, notes)
    resized = parameters.resize([program.calls[index] for index in after_forward if index not in of_layers])
    changed = [*resized, *(program.calls[index] for index in of_layers)]
    if not any(call.phase == OPTIMIZER for call in changed):
        parameters.allow_for_an_unchanged_optimizer()
    program.calls = rearranged(program.calls, order, notes)


def _likeliest_repeats(finder: LayerFinder, section: Section, changes: list[_Change]) -> tuple[list[Repeat], _Change]:
    """Take the first count at which the section's collectives repeat, or else the first at which anything does."""
    readings = [(finder.repeats_in(section, change.traced), change) for change in dict.fromkeys(changes)]
    with_collectives = [(repeats, change) for repeats, change in readings if any(map(finder.communicates, repeats))]
    with_anything = [(repeats, change) for repeats, change in readings if repeats]
    return (with_collectives or with_anything or readings)[0]


def _hand_on_waits(calls: list[Call], layers: range, removed: list[range]) -> None:
    """Move the waits of a removed first layer to the next one.

    The first layer waits for what comes before all layers, such as a receive. If it goes, the next one must.
    """
    first = removed[0]
    gone = {index for period in removed for index in period}
    staying = [calls[index] for index in range(first.stop, len(calls)) if index not in gone]
    of_layers = set(ops_of(calls[layers.start : layers.stop]))
    for op in ops_of(calls[first.start : first.stop]):
        waits = tuple(link for link in op.links if link.kind == STREAM_WAIT and link.source not in of_layers)
        if waits and (heir := first_on_stream(staying, op.lane)):
            heir.links += waits


def _typical_periods(finder: LayerFinder, section: Section, repeat: Repeat) -> list[int]:
    """Return the indexes of the periods that can be copied or removed.

    The first and the last may lack a prefetch, or wait for something else than the others do.
    """
    periods = repeat.periods
    calls = finder.program.calls

    def comm_ops(period: range) -> Counter[int]:
        return Counter(finder.sequence[index] for index in period if calls[index].comm_ops())

    def waits(period: range) -> list[tuple[str, str]]:
        ops = ops_of(calls[index] for index in period)
        return [(link.kind, unnumbered(link.source.name)) for op in ops for link in op.links]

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
    """Widen the range for the differences between the traced layers.

    The layers that are added or removed may all be like the quicker of the traced ones, or like the slower. Those are
    the quartiles, since a pause of the host in one layer says nothing of the others.
    """
    if wanted < 2:
        return
    changed_share = min(1.0, abs(wanted - repeat.count) / (wanted - 1))  # of the new periods
    periods = [list(ops_of(calls[period.start : period.stop])) for period in repeat.periods]
    kernels = [[op for op in period if op.computes] for period in periods]
    host_ops = [[op for op in period if op.on_host] for period in periods]
    for working in (kernels, host_ops):
        times = sorted(sum([op.work for op in period]) for period in working)
        quartile = (len(times) - 1) // 4
        if mean := sum(times) / len(times):
            below = changed_share * max(0.0, 1 - times[quartile] / mean)
            above = changed_share * max(0.0, times[-1 - quartile] / mean - 1)
            for op in chain.from_iterable(working):
                work = op.work
                op.may_shrink += work * below
                op.may_grow += work * above
        is_told = any(note.key == "layers_unlike" for note in notes)
        if working is kernels and max(times) > _UNLIKE * min(times) and not is_told:
            text = f"the traced layers are unlike: one's kernels take {ms(min(times))} to {ms(max(times))} in a pass"
            notes.say("warning", "layers_unlike", f"{text}, and the range allows for that")
