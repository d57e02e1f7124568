"""Which of a step's tensors are its parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence

from chakra_tools.hardware.profiler import IDLE_OPERATORS
from chakra_tools.model.kinds import GAP, WAIT
from chakra_tools.model.record_names import ACCUMULATION_RECORD, BACKWARD_PREFIX
from chakra_tools.model_edits.operands import Operand, longest_list, operands_of
from chakra_tools.model_edits.step import REDUCTION, Call, events_of

ACCUMULATION = f"{BACKWARD_PREFIX}: {ACCUMULATION_RECORD}"
_FINISHES_BACKWARD = ("torch.distributed.ddp.reducer", "FSDP::root_post_backward", "FSDP::post_backward")
_WEIGHT_ARGUMENT = {
    "aten::embedding": 0,
    "aten::linear": 1,
    "aten::mm": 1,
    "aten::addmm": 2,
    "aten::_scaled_mm": 1,
    "aten::_grouped_mm": 1,
    "aten::_scaled_grouped_mm": 1,
    "aten::convolution": 1,
}


def gradients_in(calls: Sequence[Call]) -> dict[int, Operand | None]:
    """Return, by the index of its call, each gradient that backward hands to a parameter, if its shape is known.

    A dry run has no record for each. It shows only DDP's copy of each into its bucket.
    """
    indexes = [index for index, call in enumerate(calls) if call.head.name == ACCUMULATION_RECORD]
    if not indexes:
        copies = ("aten::mul", "aten::div", "aten::div_", "aten::copy_")
        indexes = [
            index for index, call in enumerate(calls) if call.head.name in copies and call.is_within(ACCUMULATION)
        ]
    return {index: _first_input(calls[index]) for index in indexes}


def _first_input(call: Call) -> Operand | None:
    inputs = operands_of(call.head.operator)[0]
    return inputs[0] if inputs else None


def optimized_shapes(calls: Sequence[Call]) -> list[tuple[int, ...]]:
    """Return the shapes in the optimizer's largest list of tensors, which has one for each parameter."""
    events = events_of(call for call in calls if call.phase == "optimizer")
    lists = (longest_list(event.operator) for event in events if event.operator)
    return max(lists, key=lambda shapes: sum(map(math.prod, shapes)), default=[])


def mark_reductions(calls: Sequence[Call]) -> None:
    """Give their own phase to the calls that finish a backward pass. They follow its last record."""
    gradient_shapes = {gradient.shape for gradient in gradients_in(calls).values() if gradient}
    phase_before = ""
    for call in calls:
        first_input = _first_input(call) if call.head.name == "aten::copy_" else None
        copies_a_gradient = first_input is not None and first_input.shape in gradient_shapes
        is_part = copies_a_gradient or call.head.name in IDLE_OPERATORS or call.head.role in (GAP, WAIT)
        is_open = phase_before in ("backward", REDUCTION) and call.phase in ("forward", "other")
        if (is_open and is_part) or (call.phase != "backward" and call.is_within(_FINISHES_BACKWARD)):
            call.phase = REDUCTION
        phase_before = call.phase


def calls_on_activations(calls: Sequence[Call]) -> list[Call]:
    """Return the calls that may work on activations, and not only on weights and their gradients.

    After the last backward pass, only a pipeline's send does. The rest clips and applies the gradients.
    """
    last_backward = max((index for index, call in enumerate(calls) if call.phase == "backward"), default=len(calls))
    of_weights = (ACCUMULATION, "FSDP::all_gather", "FSDP::post_backward")
    on_activations = []
    for index, call in enumerate(calls):
        sends = any(event.exchange and event.exchange.comm.kind == "send" for event in call.events)
        is_of_weights = call.phase in ("optimizer", REDUCTION) or call.is_within(of_weights)
        if sends or (index <= last_backward and not is_of_weights):
            on_activations.append(call)
    return on_activations


def layout_free(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return what a shape shares with its transposes."""
    return tuple(sorted(side for side in shape if side != 1))


def parameter_shapes(calls: list[Call]) -> set[tuple[int, ...]]:
    """Return the layout-free shapes of gradients, of the optimizer's tensors, and of the weights that forward uses."""
    shapes = {gradient.shape for gradient in gradients_in(calls).values() if gradient}
    for call in calls:
        for event in call.events if call.phase in ("forward", "optimizer") else ():
            inputs = operands_of(event.operator)[0]
            if call.phase == "optimizer":
                shapes.update(operand.shape for operand in inputs)
            elif weight := weight_among(event.name, inputs):
                shapes.add(weight.shape)
    return set(map(layout_free, shapes))


def storages_of_weights(calls: list[Call]) -> set[int]:
    """Return the storages that the step does not make, and that the optimizer updates or forward uses as weights."""
    weights = set()
    cast_from: dict[int, int] = {}  # by the storage of each tensor that the step has made: that of its source, or 0
    for call in calls:
        for event in call.events:
            inputs, outputs = operands_of(event.operator)
            read = {operand.storage for operand in inputs}
            if call.phase == "optimizer":
                weights |= read - cast_from.keys()
            elif call.phase == "forward" and (weight := weight_among(event.name, inputs)):
                weights.add(cast_from.get(weight.storage, weight.storage))
            is_cast = len(inputs) == 1 and call.head.name in ("aten::to", "aten::_to_copy")
            source = cast_from.get(inputs[0].storage, inputs[0].storage) if is_cast else 0
            if inputs or event is call.head:
                cast_from.update((output.storage, source) for output in outputs if output.storage not in read)
    return weights - {0}


def weight_among(name: str, inputs: list[Operand]) -> Operand | None:
    """Return the operand that is a weight, when forward calls the operator."""
    if name == "aten::matmul":  # between two stacks of matrices, both are activations
        return inputs[1] if len(inputs) > 1 and len(inputs[1].shape) == 2 else None
    return next((operand for operand in inputs if operand.argument == _WEIGHT_ARGUMENT.get(name)), None)
