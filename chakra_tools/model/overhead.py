"""Estimate the profiler's cost from a rank's nodes, once, so that the column file can hold it."""

from __future__ import annotations

from collections import Counter

from chakra_tools.hardware.profiler import IDLE_OPERATORS, OUTER_WEIGHT, Overhead, Sample, overhead_from, weight_of
from chakra_tools.model.info import OperatorCall
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.model.node import Graph, Node

_MOST_SAMPLES = 500


def estimate_overhead(graph: Graph, operators: list[OperatorCall], of_node: list[int], costed: list[Node]) -> Overhead:
    """`of_node` has each node's place among `operators`."""
    info = graph.info
    if not info.profiled or info.profiling.removed:
        return Overhead()
    weights = [weight_of(call.types) for call in operators]
    idle = {place for place, call in enumerate(operators) if call.name in IDLE_OPERATORS}
    rows = [row for row, place in enumerate(of_node) if place in idle]
    nodes = ((graph.nodes[row], weights[of_node[row]]) for row in rows[:: 1 + len(rows) // _MOST_SAMPLES])
    cost = overhead_from([Sample(node.name, node.exclusive, weight) for node, weight in nodes])
    if info.profiling.unprofiled_step and info.steps:
        return cost._replace(share=max(0.0, 1 - info.profiling.unprofiled_step * len(info.steps) / info.profiled))
    kernels = [node.inclusive for node in costed if node.kernel]
    total = info.profiling.frames * cost.frame + len(kernels) * cost.event
    total += sum(
        n * (cost.event + cost.argument * (weights[at] + OUTER_WEIGHT))
        for at, n in Counter(of_node).items()
        if at != NO_ROW
    )
    # While the device computes, a slow host costs nothing.
    return cost._replace(share=max(0, min(total, info.profiled - sum(kernels))) / info.profiled)
