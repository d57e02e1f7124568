"""A rank's memory, from when the execution trace first and last shows each storage."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, compress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from chakra_tools.link.model import LinkedTrace
from chakra_tools.model.record_names import BACKWARD_PREFIX
from chakra_tools.records import (
    ACTIVATIONS,
    GRADIENTS,
    MEMORY_PARTS,
    OPTIMIZER_STATE,
    WEIGHTS,
    Memory,
    Operator,
    Signature,
    int_list,
    parse_list,
    thinned,
)
from chakra_tools.traces.events import HostEvent

_FORWARD = 1
_BACKWARD = 2
_OPTIMIZER = 4
_ACCUMULATION = 8
_HOLDS_GRADIENTS = 16  # within what adds to a parameter's .grad, or clears it
_TENSOR = rb'\[\d+, ?([1-9]\d{0,19}), ?(\d{1,14}, ?\d{1,14}, ?\d\d?), ?"%s'  # its storage and its extent
_ON_HOST = re.compile(_TENSOR % rb'cpu"')
_ON_DEVICE = re.compile(_TENSOR % rb'(?!cpu|meta|")')
# They touch no memory that their callers and users do not, and an expanded view would overcount it.
_VIEWS = re.compile(
    r"aten::(as_strided|_?(unsafe_)?view|_reshape_alias|t|transpose|permute|(un)?squeeze|expand|detach|select|slice|narrow"
    r"|expand_as|broadcast_to|broadcast_tensors)$"
)
_MAKES_STATE = {f"aten::{name}" for name in ("zeros", "zeros_like", "new_zeros", "full_like", "ones_like", "clone")}
_ZERO = re.compile(rb"\b0\b")
_LARGEST = (1 << 60) - 1
_BEFORE_THE_TRACE = -1


class _Lifetime(Struct, gc=False):
    born: int  # an event's index
    last: int = 0
    size: int = 0
    phases: int = 0  # in which it was used
    promised_until: int = 0  # an operator's children make its result before it returns it

    def part(self, phase_of_birth: int, is_kept: bool) -> str:
        """Tell which of the MEMORY_PARTS it is, from when it was made and used.

        What an optimizer makes is its state only if it `is_kept` for later steps.
        """
        if self.born == _BEFORE_THE_TRACE:
            if self.phases & _HOLDS_GRADIENTS:
                return GRADIENTS
            if self.phases & _FORWARD:
                return WEIGHTS
            return GRADIENTS if self.phases & _BACKWARD else OPTIMIZER_STATE
        if phase_of_birth & _OPTIMIZER:
            return OPTIMIZER_STATE if is_kept else ACTIVATIONS
        is_gradient = self.phases & _BACKWARD and self.phases & (_OPTIMIZER | _ACCUMULATION)
        return GRADIENTS if is_gradient else ACTIVATIONS


def memory_of(trace: LinkedTrace) -> Memory | None:
    """Prefer Kineto's memory events to the estimate. The estimate can still tell what the peak is made of."""
    recorded = trace.memory
    if not trace.matching.matched or (recorded and (recorded.parts or recorded.is_partial)):
        return recorded
    estimate = _estimate(trace.events, _ON_DEVICE if trace.work else _ON_HOST)
    if not (recorded and estimate):
        return recorded or estimate
    lasting = {part: size for part, size in estimate.parts.items() if part != ACTIVATIONS}
    rest = recorded.peak - sum(lasting.values())
    return replace(recorded, parts=lasting | {ACTIVATIONS: rest}) if rest >= 0 else recorded


def _estimate(events: list[HostEvent], tensor: re.Pattern[bytes]) -> Memory | None:
    phases = _phases(events)
    lifetimes = _lifetimes(events, phases, tensor)
    if not lifetimes:
        return None
    growth = [0] * (len(events) + 1)
    for lifetime in lifetimes:
        if lifetime.born == _BEFORE_THE_TRACE:  # it is taken to outlive the trace too
            lifetime.last = len(events) - 1
        growth[max(0, lifetime.born)] += lifetime.size
        growth[lifetime.last + 1] -= lifetime.size
    totals = list(accumulate(growth[:-1]))
    peak = max(totals)
    if peak > _LARGEST:
        return None

    peak_index = totals.index(peak)
    backward = [index for index, phase in enumerate(phases) if phase & _BACKWARD]
    parts: Counter[str] = Counter()
    for lifetime in lifetimes:
        if lifetime.born <= peak_index <= lifetime.last:
            spans_a_pass = bisect_left(backward, lifetime.born) < bisect_left(backward, lifetime.last)
            is_kept = spans_a_pass or events[lifetime.born].name in _MAKES_STATE
            parts[lifetime.part(phases[lifetime.born], is_kept)] += lifetime.size
    changes = list(compress(enumerate(totals), growth))
    curve = thinned(changes or [(0, peak)])
    return Memory("lifetimes", peak, curve, {part: parts[part] for part in MEMORY_PARTS if parts[part]})


def _phases(events: list[HostEvent]) -> list[int]:
    """Return each event's phase, as bits. An event with no phase of its own has its parent's."""
    phases = [_FORWARD] * (len(events) + 1)  # the last stands for no parent
    phase_of_name = {name: _phase_named(name) for name in {event.name for event in events}}
    backward_starts = [event.start for event in events if event.name.startswith(BACKWARD_PREFIX)]
    closure_ends = {}  # by the index of an optimizer's step that runs forward and backward first
    for index, event in enumerate(events):
        phase = phase_of_name[event.name]
        if phase == _OPTIMIZER and (passes := bisect_left(backward_starts, event.end)):
            closure_ends[index] = backward_starts[passes - 1]
        is_in_closure = event.parent in closure_ends and event.start < closure_ends[event.parent]
        phases[index] = phase or (_FORWARD if is_in_closure else phases[event.parent])
    return phases


def _phase_named(name: str) -> int:
    if name == "torch::autograd::AccumulateGrad":
        return _BACKWARD | _ACCUMULATION | _HOLDS_GRADIENTS
    if name.startswith("Optimizer.zero_grad"):
        return _OPTIMIZER | _HOLDS_GRADIENTS
    if "AccumulateGrad" in name:
        return _BACKWARD | _ACCUMULATION
    if name.startswith(BACKWARD_PREFIX):
        return _BACKWARD
    return _OPTIMIZER if name.startswith("Optimizer.") else 0


def _lifetimes(events: list[HostEvent], phases: list[int], tensor: re.Pattern[bytes]) -> list[_Lifetime]:
    """Storage ids are reused, so a result that is none of its operator's inputs starts a new lifetime."""
    current: dict[bytes, _Lifetime] = {}  # by storage id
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
                lifetime = _Lifetime(born=_BEFORE_THE_TRACE)
                current[storage] = lifetime
                lifetimes.append(lifetime)
            if lifetime.born == _BEFORE_THE_TRACE and (size := bytes_reached(storage, extent)) > lifetime.size:
                lifetime.size = size
            lifetime.last = index
            lifetime.phases |= phases[index]
        for storage, extent in tensor.findall(operator.outputs):
            lifetime = current.get(storage)
            if lifetime is None or (lifetime.last != index and lifetime.promised_until < event.end):
                if expanded and not _has_zero_stride(operator.signature):  # its storage id has a new owner
                    expanded.pop((storage, extent), None)
                lifetime = _Lifetime(index)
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
