"""When each storage is made and last used, from the tensors that an execution trace records."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Protocol

from msgspec import Struct

from chakra_tools.model.record_names import ACCUMULATION_RECORD, BACKWARD_PREFIX, ZERO_GRAD_PREFIX
from chakra_tools.records import (
    ACTIVATIONS,
    GRADIENTS,
    OPTIMIZER_STATE,
    WEIGHTS,
    Operator,
    Signature,
    int_list,
    parse_list,
)

_FORWARD = 1
BACKWARD = 2
OPTIMIZER = 4
_ACCUMULATION = 8
_HOLDS_GRADIENTS = 16  # within what adds to a parameter's .grad, or clears it
_TENSOR = rb'\[\d+, ?([1-9]\d{0,19}), ?(\d{1,14}, ?\d{1,14}, ?\d\d?), ?"%s'  # its storage and its extent
ON_HOST = re.compile(_TENSOR % rb'cpu"')
ON_DEVICE = re.compile(_TENSOR % rb'(?!cpu|meta|")')
# They touch no memory that their callers and users do not, and an expanded view would overcount it.
_VIEWS = re.compile(
    r"aten::(as_strided|_?(unsafe_)?view|_reshape_alias|t|transpose|permute|(un)?squeeze|expand|detach|select|slice|narrow"
    r"|expand_as|broadcast_to|broadcast_tensors)$"
)
_ZERO = re.compile(rb"\b0\b")
BEFORE_THE_TRACE = -1


class RecordedEvent(Protocol):
    name: str
    start: int
    end: int
    parent: int  # an index, or -1
    operator: Operator | None


class Lifetime(Struct, gc=False):
    born: int  # an event's index
    first_read: int = 0  # this and its storage's id are set only for one from before the trace
    storage: int = 0
    last: int = 0
    size: int = 0
    phases: int = 0  # in which it was used
    promised_until: int = 0  # an operator's children make its result before it returns it

    def part(self, phase_of_birth: int, is_kept: bool) -> str:
        """Tell which of the MEMORY_PARTS it is, from when it was made and used.

        What an optimizer makes is its state only if it `is_kept` for later steps.
        """
        if self.born == BEFORE_THE_TRACE:
            if self.phases & _HOLDS_GRADIENTS:
                return GRADIENTS
            if self.phases & _FORWARD:
                return WEIGHTS
            return GRADIENTS if self.phases & BACKWARD else OPTIMIZER_STATE
        if phase_of_birth & OPTIMIZER:
            return OPTIMIZER_STATE if is_kept else ACTIVATIONS
        is_gradient = self.phases & BACKWARD and self.phases & (OPTIMIZER | _ACCUMULATION)
        return GRADIENTS if is_gradient else ACTIVATIONS


def phases_of(events: Sequence[RecordedEvent]) -> list[int]:
    """Return each event's phase, as bits. An event with no phase of its own has its parent's."""
    phases = [_FORWARD] * (len(events) + 1)  # the last stands for no parent
    phase_of_name = {name: _phase_named(name) for name in {event.name for event in events}}
    backward_starts = [event.start for event in events if event.name.startswith(BACKWARD_PREFIX)]
    closure_ends = {}  # by the index of an optimizer's step that runs forward and backward first
    for index, event in enumerate(events):
        phase = phase_of_name[event.name]
        if phase == OPTIMIZER and (passes := bisect_left(backward_starts, event.end)):
            closure_ends[index] = backward_starts[passes - 1]
        is_in_closure = event.parent in closure_ends and event.start < closure_ends[event.parent]
        phases[index] = phase or (_FORWARD if is_in_closure else phases[event.parent])
    return phases


def _phase_named(name: str) -> int:
    if name == ACCUMULATION_RECORD:
        return BACKWARD | _ACCUMULATION | _HOLDS_GRADIENTS
    if name.startswith(ZERO_GRAD_PREFIX):
        return OPTIMIZER | _HOLDS_GRADIENTS
    if "AccumulateGrad" in name:
        return BACKWARD | _ACCUMULATION
    if name.startswith(BACKWARD_PREFIX):
        return BACKWARD
    return OPTIMIZER if name.startswith("Optimizer.") else 0


def lifetimes_of(events: Sequence[RecordedEvent], phases: list[int], tensor: re.Pattern[bytes]) -> list[Lifetime]:
    """Storage ids are reused, so a result that is none of its operator's inputs starts a new lifetime."""
    current: dict[bytes, Lifetime] = {}  # by storage id
    lifetimes = []
    views = set(filter(_VIEWS.match, {event.name for event in events}))
    expanded: dict[tuple[bytes, bytes], int] = {}  # by storage id and extent: what such a view really reaches

    def bytes_reached(storage: bytes, extent: bytes) -> int:
        return expanded.get((storage, extent)) or _bytes_up_to(extent)

    for index, event in enumerate(events):
        operator = event.operator
        if operator is None or not operator.id:
            continue
        if event.name == "aten::expand" or _has_zero_stride(operator.signature):
            expanded.update(_expanded_views(operator, tensor))
        if event.name in views:
            continue
        for storage, extent in tensor.findall(operator.inputs):
            lifetime = current.get(storage)
            if lifetime is None:
                lifetime = Lifetime(born=BEFORE_THE_TRACE, first_read=index, storage=int(storage))
                current[storage] = lifetime
                lifetimes.append(lifetime)
            if lifetime.born == BEFORE_THE_TRACE and (size := bytes_reached(storage, extent)) > lifetime.size:
                lifetime.size = size
            lifetime.last = index
            lifetime.phases |= phases[index]
        for storage, extent in tensor.findall(operator.outputs):
            lifetime = current.get(storage)
            if lifetime is None or (lifetime.last != index and lifetime.promised_until < event.end):
                if expanded and not _has_zero_stride(operator.signature):  # its storage id has a new owner
                    expanded.pop((storage, extent), None)
                lifetime = Lifetime(index)
                lifetime.phases = phases[index]
                lifetime.promised_until = event.end
                current[storage] = lifetime
                lifetimes.append(lifetime)
            lifetime.last = index
            if (size := bytes_reached(storage, extent)) > lifetime.size:
                lifetime.size = size
    return lifetimes


@lru_cache(maxsize=1 << 12)
def _has_zero_stride(signature: Signature) -> bool:
    return bool(_ZERO.search(signature.input_strides) or _ZERO.search(signature.output_strides))


def _expanded_views(operator: Operator, tensor: re.Pattern[bytes]) -> Iterator[tuple[tuple[bytes, bytes], int]]:
    """Yield the operator's tensors that repeat their elements, with the bytes that they really reach."""
    signature = operator.signature
    if not signature.input_strides:  # older traces have none, and show only that aten::expand made the view
        for (_, before), view in zip(tensor.findall(operator.inputs), tensor.findall(operator.outputs), strict=False):
            yield view, _bytes_up_to(before)
        return
    for values, shapes, strides in (
        (operator.inputs, signature.input_shapes, signature.input_strides),
        (operator.outputs, signature.output_shapes, signature.output_strides),
    ):
        for value, shape, steps in _strided_tensors(parse_list(values), parse_list(shapes), parse_list(strides)):
            _, storage_id, offset, elements, item_size = value
            reach = 1 + sum(max(0, side - 1) * step for side, step in zip(shape, steps, strict=False))
            for storage, extent in tensor.findall(values) if reach < elements else ():
                if int(storage) == storage_id and _bytes_up_to(extent) == (offset + elements) * item_size:
                    yield (storage, extent), (offset + reach) * item_size


def _strided_tensors(values: list[Any], shapes: list[Any], strides: list[Any]) -> Iterator[list[tuple[int, ...]]]:
    """Yield the first five numbers, the shape and the strides of each tensor. An argument can be a list of tensors."""
    for argument in zip(values, shapes, strides, strict=False):
        if not all(isinstance(part, list) for part in argument):
            continue
        is_list = all(isinstance(item, list) for part in argument for item in part)
        for value, shape, steps in zip(*argument, strict=False) if is_list else [argument]:
            if len(int_list(value[:5])) == 5 and int_list(shape) and int_list(steps):
                yield [int_list(value[:5]), int_list(shape), int_list(steps)]


@lru_cache(maxsize=1 << 14)
def _bytes_up_to(extent: bytes) -> int:
    offset, elements, item_size = map(int, extent.split(b","))
    return (offset + elements) * item_size
