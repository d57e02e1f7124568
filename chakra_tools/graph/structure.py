"""Questions about one graph's nesting and phases."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from chakra_tools.graph.model import Graph, Node
from chakra_tools.traces.events import ANNOTATION, BACKWARD_PREFIX, OPERATOR, STEP_PREFIX

Span = tuple[int, int]
PHASES = ("forward", "backward", "optimizer")


class Spans:
    """A set of times."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self.items: list[Span] = []
        for start, end in sorted(spans):
            if self.items and start <= self.items[-1][1]:
                self.items[-1] = self.items[-1][0], max(end, self.items[-1][1])
            elif end > start:
                self.items.append((start, end))

    def around(self, time: int) -> Span | None:
        place = bisect_right(self.items, (time, 1 << 63))
        return self.items[place - 1] if place and time < self.items[place - 1][1] else None

    def total(self) -> int:
        return sum(end - start for start, end in self.items)

    def union(self, other: Spans) -> Spans:
        return Spans(self.items + other.items)


class Structure:
    def __init__(self, graph: Graph) -> None:
        self.nodes = graph.nodes
        self.by_id = {node.id: node for node in graph.nodes}

    def parent(self, node: Node) -> Node | None:
        return self.by_id.get(node.parents[0]) if node.parents else None

    def ancestors(self, node: Node) -> Iterator[Node]:
        while (parent := self.parent(node)) is not None:
            yield (node := parent)

    def operator_name(self, node: Node) -> str:
        """What to call a node in a summary: device work and runtime calls go by their operator."""
        parent = None if node.role in (OPERATOR, ANNOTATION, "") else self.parent(node)
        return parent.name if parent and not parent.name.startswith(STEP_PREFIX) else re.sub(r"#\d+$", "", node.name)

    def outermost_operator(self, node: Node) -> str:
        """Such as aten::item, for the copy deep inside it."""
        names = [around.name for around in self.ancestors(node) if around.name.startswith("aten::")]
        return names[-1] if names else self.operator_name(node)

    def phase(self, name: str) -> list[Span]:
        """When a phase ran: by an annotation of that name, else by autograd's and the optimizer's own records."""
        annotations = [node for node in self.nodes if node.role == ANNOTATION]
        exact = re.compile(rf"\W*{re.escape(name)}([\W_]+(step|pass|\d+))?\W*", re.IGNORECASE)
        named = [node for node in annotations if exact.fullmatch(node.name)]
        if not named and name not in PHASES:
            named = [node for node in annotations if name.lower() in node.name.lower()]
        if named or name not in PHASES:
            return _outermost(named)
        return {"forward": self._forward, "backward": self._backward, "optimizer": self._optimizer}[name]()

    def _optimizer(self) -> list[Span]:
        return _outermost([node for node in self.nodes if node.on_host and node.name.startswith("Optimizer.step")])

    def _backward(self) -> list[Span]:
        records = Spans((n.start, n.end) for n in self.nodes if n.on_host and n.name.startswith(BACKWARD_PREFIX))
        lanes = {node.lane for node in self.nodes if node.on_host and node.name.startswith(BACKWARD_PREFIX)}
        main = self.nodes[-1].lane
        others = sorted(
            node.start
            for node in self.nodes
            if node.role in (OPERATOR, ANNOTATION) and node.lane == main and not records.around(node.start)
            if node.name.startswith(("aten::", STEP_PREFIX, "Optimizer.")) or main not in lanes
        )
        passes: list[Span] = []
        for start, end in records.items:
            if passes and bisect_right(others, passes[-1][1] - 1) == bisect_right(others, start):
                passes[-1] = passes[-1][0], end
            else:
                passes.append((start, end))
        return passes

    def _forward(self) -> list[Span]:
        """From the first operator after a boundary to the backward pass that follows it."""
        backward, main = self.phase("backward"), self.nodes[-1].lane
        boundaries = [end for _, end in backward + self.phase("optimizer")]
        boundaries += [node.start for node in self.nodes if node.name.startswith(STEP_PREFIX)]
        boundaries += [node.end for node in self.nodes if node.role == ANNOTATION and "DataLoader" in node.name]
        boundaries.sort()
        starts = sorted(node.start for node in self.nodes if node.role == OPERATOR and node.lane == main)
        passes = []
        steps = [node.end for node in self.nodes if node.name.startswith(STEP_PREFIX)] or [self.nodes[-1].end]
        for end in [start for start, _ in backward] or [end - 1 for end in steps]:  # inference has only steps
            place = bisect_right(boundaries, end)
            first = bisect_right(starts, boundaries[place - 1] - 1) if place else 0
            if first < len(starts) and starts[first] < end:
                passes.append((starts[first], end))
        return passes


def _outermost(nodes: list[Node]) -> list[Span]:
    spans: list[Span] = []
    for start, end in sorted((node.start, node.end) for node in nodes):
        if not spans or start >= spans[-1][1]:
            spans.append((start, end))
    return spans
