"""Share each operator's FLOPs and bytes out over its kernels, as `num_ops` and `tensor_size`."""

from __future__ import annotations

from collections import defaultdict

from chakra_tools.kernels.catalogue import (
    UNKNOWN_COST,
    OperatorCost,
    cost_depends_on_values,
    has_flop_formula,
    is_backend_operator,
    operator_cost,
)
from chakra_tools.kernels.families import ARITHMETIC_FAMILIES
from chakra_tools.model.builder import GraphBuilder
from chakra_tools.model.kinds import OPERATOR
from chakra_tools.model.node import Node
from chakra_tools.notes import Notes
from chakra_tools.records import Operator

_LARGEST = 1 << 62
_FASTEST_MEMORY = 20_000  # bytes a nanosecond; 2.5 times a B200's memory bandwidth, to allow for its cache
_ROUNDING_NS = 1000  # old traces have whole microseconds


def assign_costs(kernels: list[Node], builder: GraphBuilder, notes: Notes) -> float | None:
    """Return the share of the kernels' time that has a known cost. Copies that know their size keep it."""
    by_operator = defaultdict(list)
    for kernel in kernels:
        if kernel.tensor_size is None and kernel.parents:
            by_operator[_operator_with_the_cost(builder, kernel).id].append(kernel)

    costs: dict[object, OperatorCost | None] = {}
    for operator_id, launched in by_operator.items():
        node = builder.node(operator_id)
        operator = node.payload
        if node.role is not OPERATOR or not isinstance(operator, Operator):
            continue
        if not has_flop_formula(node.name) and any(map(_multiplies, launched)):
            continue  # bytes alone would make it look cheap
        key = (node.name, operator.signature, operator.inputs if cost_depends_on_values(node.name) else None)
        if key not in costs:
            costs[key] = operator_cost(node.name, operator)
        cost = costs[key]
        if cost is None:
            continue
        time_ns = sum([kernel.inclusive + _ROUNDING_NS for kernel in launched])
        if cost.bytes > _FASTEST_MEMORY * time_ns:
            text = "operators too quick to have touched all of their tensors, whose cost is left unknown"
            notes.count("left out", "cost_implausible", text)
        else:
            _share_by_time(cost, launched)

    total_ns = sum(kernel.inclusive for kernel in kernels)
    costed_ns = sum(kernel.inclusive for kernel in kernels if kernel.tensor_size)
    return costed_ns / total_ns if total_ns else None


def _operator_with_the_cost(builder: GraphBuilder, kernel: Node) -> Node:
    """Backends such as cudnn_convolution order their arguments freely. The operator around them does not."""
    launcher = builder.node(kernel.parents[0])
    outer = launcher
    while outer.parents and is_backend_operator(outer.name):
        outer = builder.node(outer.parents[0])
    return outer if has_flop_formula(outer.name) else launcher


def _multiplies(node: Node) -> bool:
    return node.kernel is not None and node.kernel.family in ARITHMETIC_FAMILIES


def _share_by_time(cost: OperatorCost, kernels: list[Node]) -> None:
    """Running totals are rounded, rather than each share, so that the shares add up."""
    operations = cost.flops or cost.elements
    total_ns = sum([kernel.inclusive + 1 for kernel in kernels])
    elapsed_ns = 0
    operations_given = 0
    bytes_given = 0
    for kernel in kernels:
        elapsed_ns += kernel.inclusive + 1
        operations_due = operations * elapsed_ns // total_ns
        bytes_due = cost.bytes * elapsed_ns // total_ns
        kernel.num_ops = min(max(operations_due - operations_given, UNKNOWN_COST), _LARGEST)
        kernel.tensor_size = min(max(bytes_due - bytes_given, UNKNOWN_COST), _LARGEST)
        operations_given = operations_due
        bytes_given = bytes_due
