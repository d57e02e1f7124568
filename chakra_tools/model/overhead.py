"""Estimate what the profiler cost one rank. It is done once, so that the column file can hold the result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from chakra_tools.hardware.profiler import IDLE_OPERATORS, OUTER_WEIGHT, Overhead, Sample, overhead_from, weight_of
from chakra_tools.model.info import Info
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.records import OperatorCall

_MOST_SAMPLES = 500


def estimate_overhead(
    info: Info,
    operators: Sequence[OperatorCall],
    operator_column: Sequence[int],
    *,
    exclusive_ns: Sequence[int],
    kernel_ns: Sequence[int],
) -> Overhead:
    """`operator_column` and `exclusive_ns` have an item for each node, and `kernel_ns` one for each kernel."""
    if not info.profiled or info.profiling.removed:
        return Overhead()

    weights = [weight_of(operator.types) for operator in operators]
    idle = {index for index, operator in enumerate(operators) if operator.name in IDLE_OPERATORS}
    idle_rows = [row for row, index in enumerate(operator_column) if index in idle]
    samples = []
    for row in idle_rows[:: 1 + len(idle_rows) // _MOST_SAMPLES]:
        index = operator_column[row]
        samples.append(Sample(operators[index].name, exclusive_ns[row], weights[index]))
    overhead = overhead_from(samples)

    if info.profiling.unprofiled_step and info.steps:
        unprofiled_ns = info.profiling.unprofiled_step * len(info.steps)
        return overhead._replace(share=max(0.0, 1 - unprofiled_ns / info.profiled))

    total_ns = info.profiling.frames * overhead.frame + len(kernel_ns) * overhead.event
    for index, count in Counter(operator_column).items():
        if index != NO_ROW:
            total_ns += count * (overhead.event + overhead.argument * (weights[index] + OUTER_WEIGHT))
    # While the device computes, a slow host costs nothing.
    device_idle_ns = info.profiled - sum(kernel_ns)
    return overhead._replace(share=max(0, min(total_ns, device_idle_ns)) / info.profiled)
