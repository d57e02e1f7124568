"""One rank's own replay: every node takes its duration as soon as its sources have ended."""

from __future__ import annotations

import heapq
from collections import defaultdict

from chakra_tools.model.kinds import ORDER
from chakra_tools.model.node import Node


def earliest_ends(nodes: list[Node]) -> dict[int, int]:
    """`nodes` must stand after their sources."""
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
    """The nodes after their sources, otherwise in their given order. Those in or behind a cycle are missing."""
    known = {node.id for node in nodes}
    followers = defaultdict(list)
    waiting = []
    for place, node in enumerate(nodes):
        sources = known.intersection(node.sources(with_order))
        waiting.append(len(sources))
        for source in sources:
            followers[source].append(place)
    ready = [place for place, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        node = nodes[heapq.heappop(ready)]
        ordered.append(node)
        for place in followers.pop(node.id, ()):
            waiting[place] -= 1
            if not waiting[place]:
                heapq.heappush(ready, place)
    return ordered
