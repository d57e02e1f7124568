"""Estimate what the profiler cost one rank. It is done once, so that the column file can hold the result."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

from chakra_tools.hardware.profiler import IDLE_OPERATORS, Overhead, Sample, overhead_from, weight_of
from chakra_tools.model.info import Info
from chakra_tools.model.record_names import LOADER_RECORD
from chakra_tools.records import OperatorCall

_MOST_SAMPLES = 500


class EventTimes(NamedTuple):
    start: int
    inclusive: int
    exclusive: int


def estimate_overhead(
    info: Info, operators: Sequence[OperatorCall], operator_column: Sequence[int], times_of: Callable[[int], EventTimes]
) -> Overhead:
    """`operator_column` has an item for each node, and `times_of` takes a node's row."""
    if not info.profiled or info.profiling.removed:
        return Overhead()
    idle = {index for index, operator in enumerate(operators) if operator.name in IDLE_OPERATORS}
    loaders = {index for index, operator in enumerate(operators) if LOADER_RECORD.search(operator.name)}
    idle_rows = [row for row, index in enumerate(operator_column) if index in idle]
    loads = sorted(times_of(row) for row, index in enumerate(operator_column) if index in loaders) if loaders else []

    # Between a loader's decodings the caches are cold, so there even an idle operator is slow in earnest.
    samples = []
    for row in idle_rows[:: 1 + len(idle_rows) // _MOST_SAMPLES]:
        times = times_of(row)
        loads_begun = bisect_right(loads, times.start, key=lambda load: load.start)
        if loads_begun and times.start < loads[loads_begun - 1].start + loads[loads_begun - 1].inclusive:
            continue
        operator = operators[operator_column[row]]
        samples.append(Sample(operator.name, times.exclusive, weight_of(operator.types)))
    return overhead_from(samples)
