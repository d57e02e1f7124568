"""Order one rank's nodes by their dependencies, and replay them without the other ranks."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable

from chakra_tools.model.kinds import ORDER
from chakra_tools.model.node import Node


def earliest_ends(nodes: list[Node]) -> dict[int, int]:
    """Return when each node ends, by id, if it starts as soon as its sources have ended. `nodes` must be in order."""
    ends: dict[int, int] = {}
    for node in nodes:
        ready = 0
        for source in node.after:
            if (end := ends[source]) > ready:
                ready = end
        for source in node.parents:
            if (end := ends[source]) > ready:
                ready = end
        for edge in node.edges:
            if edge.kind != ORDER and ends[edge.source] > ready:
                ready = ends[edge.source]
        ends[node.id] = ready + node.duration
    return ends


def topological(nodes: list[Node], with_order: bool = False) -> list[Node]:
    """Sort the nodes so that each comes after its sources. Nodes in or behind a cycle are left out."""
    row_of = {node.id: row for row, node in enumerate(nodes)}
    edges = [
        (row_of[source], row)
        for row, node in enumerate(nodes)
        for source in node.sources(with_order)
        if source in row_of
    ]
    return [nodes[row] for row in topological_rows(len(nodes), edges)]


def topological_rows(count: int, edges: Iterable[tuple[int, int]]) -> list[int]:
    """Sort rows by edges from source to target. Rows keep their order where the edges allow it."""
    followers = defaultdict(list)
    sources_missing = [0] * count
    for source, target in edges:
        followers[source].append(target)
        sources_missing[target] += 1

    ready = [row for row in range(count) if not sources_missing[row]]
    order = []
    while ready:
        row = heapq.heappop(ready)
        order.append(row)
        for follower in followers.pop(row, ()):
            sources_missing[follower] -= 1
            if not sources_missing[follower]:
                heapq.heappush(ready, follower)
    return order
