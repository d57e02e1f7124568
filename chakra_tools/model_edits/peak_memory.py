"""A rank's memory after edits.

Each call is given what it allocates and frees, so that a copy of it does so too. The count of tensors gives only a
ratio. The peak that the graph has recorded stays the anchor.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from chakra_tools.model.lifetimes import (
    BACKWARD,
    BEFORE_THE_TRACE,
    ON_DEVICE,
    ON_HOST,
    OPTIMIZER,
    lifetimes_of,
    phases_of,
)
from chakra_tools.model_edits.parameters import storages_of_weights
from chakra_tools.model_edits.step import Event, MemoryEffect, RankStep, events_of
from chakra_tools.records import ACTIVATIONS, GRADIENTS, OPTIMIZER_STATE, WEIGHTS, Memory, Operator


class MemoryCurve(NamedTuple):
    memory: Memory
    sizes: list[int]  # the most in use during each call


class Level(NamedTuple):
    """The bytes that the step has made so far and still holds."""

    total: float
    gradients: float


@dataclass
class _Record:
    """An event, with its place in the step for its time."""

    name: str
    start: int
    end: int
    parent: int
    operator: Operator | None


def count_allocations(step: RankStep) -> None:
    """Set each call's memory from the tensors that it has now."""
    events = list(events_of(step.calls))
    records = _records(events)
    phases = phases_of(records)
    is_dry_run = step.info.memory is not None and step.info.memory.found_by == "dry_run"
    weights = storages_of_weights(step.calls) if is_dry_run and step.has_opaque_kernels() else None
    made = [0] * len(events)
    freed = [0] * len(events)
    made_as_gradients = [0] * len(events)
    for lifetime in lifetimes_of(records, phases, ON_HOST if step.computes_on_host else ON_DEVICE):
        is_for_optimizer = bool(lifetime.phases & OPTIMIZER)
        if lifetime.born == BEFORE_THE_TRACE:
            # A dry run does not show the making of a buffer that a reduce-scatter fills.
            if is_dry_run and is_for_optimizer and lifetime.part(0, is_kept=False) == GRADIENTS:
                made_as_gradients[lifetime.first_read] += lifetime.size
            elif weights is not None and not is_for_optimizer and lifetime.storage not in weights:
                made[lifetime.first_read] += lifetime.size  # by a compiled kernel
                freed[lifetime.last] += lifetime.size
        elif is_for_optimizer and phases[lifetime.born] & BACKWARD:
            made_as_gradients[lifetime.born] += lifetime.size
        else:
            made[lifetime.born] += lifetime.size
            freed[lifetime.last] += lifetime.size

    first = 0
    for call in step.calls:
        activations = 0
        gradients = 0
        highest = 0
        for index in range(first, first + len(call.events)):
            activations += made[index]
            gradients += made_as_gradients[index]
            highest = max(highest, activations + gradients)
            activations -= freed[index]
        call.memory = MemoryEffect(activations, gradients, highest)
        first += len(call.events)


def _records(events: list[Event]) -> list[_Record]:
    index_of = {event: index for index, event in enumerate(events)}
    records = []
    for index, event in enumerate(events):
        parent = index_of.get(event.parent, -1) if event.parent else -1
        records.append(_Record(event.name if event.on_host else "", index, index + 1, parent, event.operator))
    for record in reversed(records):
        if record.parent >= 0:
            records[record.parent].end = max(records[record.parent].end, record.end)
    return records


def levels_of(step: RankStep) -> list[Level]:
    """Return the highest level during each call."""
    levels = []
    activations = 0.0
    gradients = 0.0
    for call in step.calls:
        levels.append(Level(activations + gradients + call.memory.highest, gradients + call.memory.gradients))
        activations += call.memory.activations
        gradients += call.memory.gradients
    return levels


def memory_after(step: RankStep, traced_peak: Level) -> MemoryCurve | None:
    """Return None if the graph has no peak, or does not tell its tensors apart."""
    traced = step.info.memory
    if traced is None or traced_peak.total <= 0:
        return None
    lasting = {part: float(traced.parts.get(part, 0)) for part in (WEIGHTS, GRADIENTS, OPTIMIZER_STATE)}
    lasting[GRADIENTS] = max(0.0, lasting[GRADIENTS] - traced_peak.gradients)
    uncounted = (traced.peak - sum(lasting.values())) / traced_peak.total
    lasting = {part: size * step.weight_growth for part, size in lasting.items()}

    levels = levels_of(step)
    sizes = [round(sum(lasting.values()) + max(0.0, level.total) * uncounted) for level in levels]
    peak = max(sizes)
    parts = {part: round(size) for part, size in lasting.items()}
    parts[GRADIENTS] += round(max(levels).gradients * min(1.0, uncounted))
    parts[ACTIVATIONS] = max(0, peak - sum(parts.values()))
    memory = Memory(
        found_by=traced.found_by if traced.found_by == "dry_run" else "lifetimes",
        peak=peak,
        curve=[],
        parts={part: size for part, size in parts.items() if size} if traced.parts else {},
        reserved=round(traced.reserved * peak / traced.peak) if traced.reserved and traced.peak else None,
        is_partial=traced.is_partial,
    )
    return MemoryCurve(memory, sizes)
