"""What stays on the host when forward and backward are graphs of their own, as make_graphed_callables makes them."""

from __future__ import annotations

import numpy as np

from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import NO_ROW, Role
from chakra_tools.model.record_names import BACKWARD_PREFIX
from chakra_tools.model.spans import Spans
from chakra_tools.model.tables import Array

_CALLS_IN_FORWARD = 2  # one copies the inputs in, and one is the autograd function that launches the graph


def left_of_forward(job: Graphs, rows: Array, saved: Array) -> Array:
    """Return the part of each node's `saved` time that stays on the host. Each remaining call costs what a traced one
    did.
    """
    nodes = job.nodes
    left = np.zeros_like(saved)
    parents = nodes.parent[rows]
    outermost = (nodes.role[rows] == Role.OPERATOR) & ((parents == NO_ROW) | (nodes.role[parents] != Role.OPERATOR))
    left[0] = saved.sum() * _CALLS_IN_FORWARD // max(_CALLS_IN_FORWARD, outermost.sum())
    return left


def left_of_backward(job: Graphs, rows: Array, saved: Array) -> Array:
    """Return the same for backward. Autograd still runs the loss's function, one for the graph, and one for each
    gradient.
    """
    nodes = job.nodes
    is_function = nodes.names_where(lambda name: name.startswith(BACKWARD_PREFIX) and "AccumulateGrad" not in name)
    functions = rows[is_function[nodes.name[rows]]][1:]
    if not len(functions):
        return np.zeros_like(saved)
    graphed = Spans.of_events(nodes, functions).holds(nodes.start[rows])
    left = np.where(graphed, 0, saved)
    left[graphed.argmax()] = saved[graphed].sum() // len(functions)
    return left
