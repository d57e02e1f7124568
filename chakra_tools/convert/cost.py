"""Give every device compute node `num_ops` and `tensor_size`, for ASTRA-sim's roofline mode."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import lru_cache

from chakra_tools.kernels.families import ARITHMETIC_FAMILIES
from chakra_tools.kernels.flops import count_flops, formula_for
from chakra_tools.kernels.sparse import is_sparse, touched
from chakra_tools.kernels.tensors import inputs_of, outputs_of
from chakra_tools.model.node import Node
from chakra_tools.notes import Notes
from chakra_tools.records import Operator
from chakra_tools.traces.events import OPERATOR

Cost = tuple[int, int]  # operations, bytes
LEAST = 1  # ASTRA-sim divides by both figures
_LEAST_AT_TIME_ZERO = 1 << 16  # bytes; ASTRA-sim aborts if a node that starts at time 0 takes under a nanosecond
_LARGEST = 1 << 62
_ONLY_WRITES_ITS_FIRST = re.compile(r"aten::(copy_|fill_|zero_|uniform_|normal_|_foreach_copy_|_foreach_zero_)$")
_FASTEST_MEMORY = 20_000  # bytes a nanosecond, beyond any cache


def operator_cost(name: str, op: Operator) -> Cost | None:
    inputs, outputs = inputs_of(op), outputs_of(op)
    read, written = ([t for arg in side for t in arg.tensors] for side in (inputs, outputs))
    if not any(tensor.bytes for tensor in read + written):
        return None
    largest = max(read + written, key=lambda tensor: tensor.bytes)
    bytes_read, bytes_written = sum(t.bytes for t in read), sum(t.bytes for t in written)
    if flops := count_flops(name, inputs, outputs):
        return flops[0], bytes_read + (bytes_written or flops[1] * largest.item_size)
    if formula_for(name):
        return None  # bytes alone would make a matmul look cheap
    if _ONLY_WRITES_ITS_FIRST.match(name):
        return largest.elements, bytes_read
    if is_sparse(name):
        return touched(name, inputs, outputs)
    return largest.elements, bytes_read + (bytes_written if op.id else largest.bytes)  # Kineto records no outputs


@lru_cache(maxsize=4096)
def _is_backend_of_family(name: str) -> bool:
    return not formula_for(name) and bool(re.search(r"conv(olution|_depthwise|_transpose|\dd)|attention", name))


def _costed_operator(nodes: list[Node], operator: Node) -> Node:
    """Backends such as cudnn_convolution order their arguments freely; the operator above them does not."""
    above = operator
    while above.parents and _is_backend_of_family(above.name):
        above = nodes[above.parents[0] - 1]
    return above if formula_for(above.name) else operator


def _multiplies(node: Node) -> bool:
    return node.kernel is not None and node.kernel.family in ARITHMETIC_FAMILIES


def assign_costs(computing: list[Node], nodes: list[Node], notes: Notes) -> float | None:
    """Returns the share of device compute time that got a real cost. Copies that know their size keep it."""
    by_operator = defaultdict(list)
    for node in computing:
        if node.tensor_size is None and node.parents:
            by_operator[_costed_operator(nodes, nodes[node.parents[0] - 1]).id].append(node)
    known: dict[object, Cost | None] = {}
    for operator_id, kernels in by_operator.items():
        operator = nodes[operator_id - 1]
        if not formula_for(operator.name) and any(map(_multiplies, kernels)):
            continue  # bytes alone would make it look cheap
        if operator.role is OPERATOR and isinstance(op := operator.payload, Operator):
            # Beside its shapes, a convolution's cost depends on its stride, padding and gradient mask.
            key = operator.name, op.signature, "conv" in operator.name and op.inputs
            if key not in known:
                known[key] = operator_cost(operator.name, op)
            cost, time = known[key], sum([node.inclusive + 1000 for node in kernels])
            if cost and cost[1] > _FASTEST_MEMORY * time:
                text = "operators too quick to have touched all of their tensors, whose cost is left unknown"
                notes.count("left out", "cost_implausible", text)
            elif cost:
                _share(cost, kernels)
    total = sum(node.inclusive for node in computing)
    return sum(node.inclusive for node in computing if node.tensor_size) / total if total else None


def give_least_cost(node: Node) -> None:
    least = LEAST if node.after or node.edges or node.parents else _LEAST_AT_TIME_ZERO
    node.num_ops, node.tensor_size = node.num_ops or LEAST, max(node.tensor_size or 0, least)


def _share(cost: Cost, nodes: list[Node]) -> None:
    """By measured time, so that the parts add up."""
    if len(nodes) == 1 and 0 < min(cost) <= max(cost) < _LARGEST:
        nodes[0].num_ops, nodes[0].tensor_size = cost
        return
    total, so_far, given = sum(node.inclusive + 1 for node in nodes), 0, (0, 0)
    for node in nodes:
        so_far += node.inclusive + 1
        due = cost[0] * so_far // total, cost[1] * so_far // total
        node.num_ops = min(max(due[0] - given[0], LEAST), _LARGEST)
        node.tensor_size = min(max(due[1] - given[1], LEAST), _LARGEST)
        given = due
