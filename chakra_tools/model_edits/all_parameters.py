"""For another number of layers, resize the calls that take all parameters at once: as a list, or as a flat buffer."""

from __future__ import annotations

import math

from chakra_tools.hardware.profiler import IDLE_OPERATORS
from chakra_tools.model_edits.operands import Operand, longest_list, operands_of, with_lists_reordered, with_operands
from chakra_tools.model_edits.parameters import gradients_in, layout_free, optimized_shapes, weight_among
from chakra_tools.model_edits.repeats import all_repeats, repeated_order, times_of_each_period
from chakra_tools.model_edits.retiming import ERROR_WITHOUT_COST, Retimer, may_scale, scale_work
from chakra_tools.model_edits.step import Call, RankStep, events_of
from chakra_tools.notes import Notes

_LEAST_FLAT = 1 << 16  # elements of a buffer that may hold all parameters

Shape = tuple[int, ...]


class AllParameters:
    def __init__(
        self, step: RankStep, new_calls: list[Call], layers: tuple[int, int], retimer: Retimer, notes: Notes
    ) -> None:
        """`layers` is the rank's number before and after."""
        self._step = step
        self._traced, self._wanted = layers
        self._retimer = retimer
        self._notes = notes
        before = _gradient_shapes(step.calls)
        after = _gradient_shapes(new_calls)
        if not before:
            before = optimized_shapes(step.calls)
            after = [before[index] for index in self._new_order(before)]
        if not before:  # inference
            before = _forward_weights(step.calls)
            after = _forward_weights(new_calls)
        self._shapes = set(map(layout_free, before))
        self._is_known = len(after) != len(before)
        self._growth = _elements(after) / _elements(before) if self._is_known else self._wanted / self._traced
        step.weight_growth *= self._growth

    def resize(self, calls: list[Call]) -> list[Call]:
        """Return those that it has resized."""
        resized = []
        for call in calls:
            if call.phase in ("forward", "backward") or call.is_within("FSDP::") or call.is_background:
                continue
            shapes = longest_list(call.head.operator) if call.head.operator else []
            if len(shapes) >= self._traced and not call.comm_events():
                order = self._new_order(shapes)
                if len(order) != len(shapes):
                    self._resize_lists(call, shapes, order)
                    resized.append(call)
            elif call.head.name not in IDLE_OPERATORS and self._takes_a_flat_buffer(call):
                self._resize_flat(call)
                resized.append(call)
        return resized

    def allow_for_an_unchanged_optimizer(self) -> None:
        calls = [call for call in self._step.calls if call.phase == "optimizer"]
        if len(calls) < 2 or self._traced == self._wanted:  # its record alone does no work
            return
        for event in events_of(calls):
            may_scale(event, self._growth)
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
        host_growth = growth if self._step.computes_on_host else len(order) / len(shapes)
        for event in call.events:
            if event.computes:
                self._retimer.scale_kernel(event, growth, error=0)
            elif event.on_host:
                scale_work(event, host_growth, error=0)
            if event.operator:
                event.operator = with_lists_reordered(event.operator, len(shapes), order)
        call.memory = call.memory.scaled(growth)

    def _takes_a_flat_buffer(self, call: Call) -> bool:
        """A fused optimizer's kernel counts too, where the trace does not show its list."""
        inputs = operands_of(call.head.operator)[0]
        if any(map(self._is_flat, inputs)):
            return True
        shows_nothing = not any(operand.shape for operand in inputs)
        return (
            shows_nothing and call.phase == "optimizer" and any("multi_tensor" in event.name for event in call.events)
        )

    def _is_flat(self, operand: Operand) -> bool:
        is_large_vector = len(operand.shape) == 1 and operand.elements >= _LEAST_FLAT
        return is_large_vector and operand.shape not in self._shapes

    def _resize_flat(self, call: Call) -> None:
        for event in call.events:
            if event.exchange:
                self._retimer.resize_exchange(event, self._growth)
            elif event.computes:
                self._retimer.scale_kernel(event, self._growth)
            elif event.on_host and self._step.computes_on_host:
                scale_work(event, self._growth, ERROR_WITHOUT_COST)
            if event.operator:
                inputs, outputs = operands_of(event.operator)
                event.operator = with_operands(event.operator, self._grown(inputs), self._grown(outputs))
        call.memory = call.memory.scaled(self._growth)
        how = "the parameters do" if self._is_known else "the layers do, since the trace does not show the parameters"
        self._notes.count("guessed", "flat_buffers_grown", f"calls on all parameters at once, which grow as {how}")

    def _grown(self, operands: list[Operand]) -> list[Operand]:
        return [
            operand._replace(shape=(round(operand.elements * self._growth),)) if self._is_flat(operand) else operand
            for operand in operands
        ]


def _gradient_shapes(calls: list[Call]) -> list[Shape]:
    return [gradient.shape for gradient in gradients_in(calls).values() if gradient]


def _forward_weights(calls: list[Call]) -> list[Shape]:
    shapes = []
    for call in calls:
        operators = [event.operator for event in call.events if event.operator and call.phase == "forward"]
        weights = [weight_among(operator.name, operands_of(operator)[0]) for operator in operators]
        shapes += [weight.shape for weight in weights if weight][:1]
    return shapes


def _elements(shapes: list[Shape]) -> int:
    return sum(map(math.prod, shapes))
