"""Give every device compute node `num_ops` and `tensor_size`, for ASTRA-sim's roofline mode."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import lru_cache

from chakra_tools.convert.device import Work
from chakra_tools.convert.flops import count_flops, formula_for
from chakra_tools.graph.model import Node
from chakra_tools.records import Operator
from chakra_tools.traces.events import KERNEL, NONE, OPERATOR, HostEvent
from chakra_tools.traces.tensors import inputs_of, outputs_of

Cost = tuple[int, int]  # operations, bytes
LEAST = 1  # ASTRA-sim divides by both figures
_LEAST_AT_TIME_ZERO = 1 << 16  # bytes; ASTRA-sim aborts if a node that starts at time 0 takes under a nanosecond
_LARGEST = 1 << 62
_ONLY_WRITES_ITS_FIRST = re.compile(r"aten::(copy_|fill_|zero_|uniform_|normal_|_foreach_copy_|_foreach_zero_)$")
_READS_WHAT_IT_WRITES = re.compile(r"aten::(embedding|index_select|gather|index|take)$")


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
    if _READS_WHAT_IT_WRITES.match(name) and written:
        return written[0].elements, min(bytes_read, bytes_written) + bytes_written
    return largest.elements, bytes_read + (bytes_written if op.id else largest.bytes)  # Kineto records no outputs


@lru_cache(maxsize=4096)
def _is_backend_of_family(name: str) -> bool:
    return not formula_for(name) and bool(re.search(r"conv(olution|_depthwise|_transpose|\dd)|attention", name))


def _costed_operator(events: list[HostEvent], index: int) -> int:
    """Backends such as cudnn_convolution order their arguments freely; the operator above them does not."""
    place = index
    while place != NONE and _is_backend_of_family(events[place].name):
        place = events[place].parent
    return place if place != NONE and formula_for(events[place].name) else index


def assign_costs(computing: list[tuple[Work, Node]], events: list[HostEvent]) -> float | None:
    """Returns the share of device compute time that got a real cost."""
    by_operator = defaultdict(list)
    costed = 0
    for work, node in computing:
        if work.op.kind is not KERNEL and work.op.bytes:
            node.num_ops, node.tensor_size = LEAST, work.op.bytes
            costed += node.inclusive
        elif work.op.operator != NONE:
            by_operator[_costed_operator(events, work.op.operator)].append(node)
    known: dict[object, Cost | None] = {}
    for index, nodes in by_operator.items():
        event = events[index]
        if event.operator is None or event.kind is not OPERATOR:
            continue
        key = (
            event.name,
            event.operator.signature,
            "conv" in event.name and not event.operator.id and event.operator.inputs,
        )
        if "convolution_backward" in event.name:
            key = (*key[:2], event.operator.inputs)  # its mask says which gradients it computes
        if key not in known:
            known[key] = operator_cost(event.name, event.operator)
        if cost := known[key]:
            _share(cost, nodes)
            costed += sum(node.inclusive for node in nodes)
    total = sum(node.inclusive for _, node in computing)
    return costed / total if total else None


def give_least_cost(node: Node) -> None:
    least = LEAST if node.after or node.edges or node.parents else _LEAST_AT_TIME_ZERO
    node.num_ops, node.tensor_size = node.num_ops or LEAST, max(node.tensor_size or 0, least)


def _share(cost: Cost, nodes: list[Node]) -> None:
    """By measured time, so that the parts add up."""
    total, so_far, given = sum(node.inclusive + 1 for node in nodes), 0, (0, 0)
    for node in nodes:
        so_far += node.inclusive + 1
        due = cost[0] * so_far // total, cost[1] * so_far // total
        node.num_ops = min(max(due[0] - given[0], LEAST), _LARGEST)
        node.tensor_size = min(max(due[1] - given[1], LEAST), _LARGEST)
        given = due
