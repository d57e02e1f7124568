"""A rank's memory after edits.

Each call is given what it allocates and frees, so that a copy of it does so too. The count of tensors gives only a
ratio. The peak that the graph has recorded stays the anchor.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from chakra_tools.columns import NONE, Array, Codes, integers
from chakra_tools.job.lifetimes import (
    BACKWARD,
    BEFORE_THE_TRACE,
    ON_DEVICE,
    ON_HOST,
    OPTIMIZER,
    lifetimes_of,
    phases_of,
)
from chakra_tools.job.operators import Operators
from chakra_tools.predict.model.parameters import storages_of_weights
from chakra_tools.predict.program.memory import memory_of
from chakra_tools.predict.program.program import MemoryEffect, Op, Program, ops_of
from chakra_tools.records import GRADIENTS, MEMORY_PARTS, NO_OPERATOR, OPTIMIZER_STATE, WEIGHTS, Memory


class Level(NamedTuple):
    """The bytes that the step has made so far and still holds."""

    total: float
    gradients: float


@dataclass
class _Records:
    """Events as columns, with their places in the step for their times."""

    names: Codes[str]
    name: Array
    start: Array
    end: Array
    parent: Array
    operator: Array


def count_allocations(program: Program) -> int:
    """Set each call's memory from the tensors that it has now. Return the bytes of those older than the step."""
    if program.info.memory is None:  # there is no peak to scale
        return 0
    ops = list(ops_of(program.calls))
    records = _records(ops)
    phases = phases_of(records)
    is_dry_run = program.info.memory.found_by == "dry_run"
    weights = storages_of_weights(program.calls) if is_dry_run and program.has_opaque_kernels() else None
    operators = Operators()
    operators.add_records([op.spec.record if op.spec else NO_OPERATOR for op in ops])
    lifetimes = lifetimes_of(records, operators, phases, ON_HOST if program.computes_on_host else ON_DEVICE)
    is_older = lifetimes.born == BEFORE_THE_TRACE
    is_for_optimizer = lifetimes.phases & OPTIMIZER != 0
    is_gradient = ~is_older & is_for_optimizer & (phases[lifetimes.first_use] & BACKWARD != 0)
    is_passing = ~is_older & ~is_gradient
    if is_dry_run:  # it does not show the making of a buffer that a reduce-scatter fills
        is_gradient |= is_older & is_for_optimizer & (lifetimes.parts(0, False) == MEMORY_PARTS.index(GRADIENTS))
    if weights is not None:  # nor that of a compiled kernel's results
        is_passing |= is_older & ~is_for_optimizer & ~np.isin(lifetimes.storage, np.array(list(weights), np.uint64))

    def bytes_at(op: Array, is_counted: Array) -> Array:
        totals = np.zeros(len(ops), np.int64)
        np.add.at(totals, op[is_counted], lifetimes.size[is_counted])
        return totals

    made = bytes_at(lifetimes.first_use, is_passing)
    freed = bytes_at(lifetimes.last, is_passing)
    made_as_gradients = bytes_at(lifetimes.first_use, is_gradient)

    op_counts = integers(len(call.ops) for call in program.calls)
    firsts = np.cumsum(op_counts) - op_counts
    growth = made + made_as_gradients - freed
    after = np.cumsum(growth)
    effects = (
        np.add.reduceat(made - freed, firsts),
        np.add.reduceat(made_as_gradients, firsts),
        np.maximum(0, np.maximum.reduceat(after + freed, firsts) - (after - growth)[firsts]),
    )
    for call, effect in zip(program.calls, map(MemoryEffect, *(column.tolist() for column in effects)), strict=True):
        call.memory = effect
    return int(lifetimes.size[is_older].sum())


def _records(ops: list[Op]) -> _Records:
    index_of = {op: index for index, op in enumerate(ops)}
    parents = [index_of.get(op.parent, NONE) if op.parent else NONE for op in ops]
    ends = list(range(1, len(ops) + 1))
    for index, parent in reversed(list(enumerate(parents))):
        if parent != NONE:
            ends[parent] = max(ends[parent], ends[index])
    names = Codes[str]()
    name = names.of(op.name if op.on_host else "" for op in ops)
    rows = np.arange(len(ops))
    return _Records(names, name, start=rows, end=integers(ends), parent=integers(parents), operator=rows)


def _levels_of(program: Program) -> tuple[Array, Array]:
    """Return the highest total during each call, and the gradients after it."""
    effects = np.fromiter(chain.from_iterable(call.memory for call in program.calls), float)
    activations, gradients, highest = effects.reshape(-1, len(MemoryEffect._fields)).T
    return np.cumsum(activations + gradients) - (activations + gradients) + highest, np.cumsum(gradients)


def peak_of(program: Program) -> Level:
    totals, gradients = _levels_of(program)
    return Level(float(totals.max()), float(gradients[totals == totals.max()].max()))


def memory_after(program: Program, traced_peak: Level) -> Memory | None:
    """Return the edited program's memory, or None if the graph has no peak or does not tell its tensors apart."""
    traced = program.info.memory
    if traced is None or traced_peak.total <= 0:
        return None
    lasting = {part: float(traced.parts.get(part, 0)) for part in (WEIGHTS, GRADIENTS, OPTIMIZER_STATE)}
    lasting[GRADIENTS] = max(0.0, lasting[GRADIENTS] - traced_peak.gradients)
    uncounted = (traced.peak - sum(lasting.values())) / traced_peak.total
    lasting[WEIGHTS] = max(0.0, lasting[WEIGHTS] + program.weight_copies)
    lasting = {part: size * program.weight_growth for part, size in lasting.items()}

    # A trace counts lasting buffers as weights. More layers may each have their own, and fewer may share them.
    buffers = program.buffer_growth if traced.parts and traced.found_by != "dry_run" else 0
    lasting[WEIGHTS] = max(0.0, lasting[WEIGHTS] + max(buffers, buffers * program.weight_growth))

    totals, _ = _levels_of(program)
    sizes = np.rint(sum(lasting.values()) + np.maximum(0, totals) * uncounted).astype(np.int64).tolist()
    parts = {part: round(size) for part, size in lasting.items()}
    parts[GRADIENTS] += round(peak_of(program).gradients * min(1.0, uncounted))
    reserved = round(traced.reserved * max(sizes) / traced.peak) if traced.reserved and traced.peak else None
    memory = memory_of(
        list(enumerate(sizes)), parts, reserved, "dry_run" if traced.found_by == "dry_run" else "lifetimes"
    )
    parts = memory.parts if traced.parts else {}
    return replace(memory, parts=parts, is_partial=traced.is_partial, is_upper_bound=traced.is_upper_bound)
