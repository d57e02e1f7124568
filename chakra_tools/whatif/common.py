"""What the what-ifs share."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from chakra_tools.errors import ChakraError
from chakra_tools.graph.model import HANDOVER, Graph, Node
from chakra_tools.replay.retiming import copy_run
from chakra_tools.replay.settling import Run

Ranks = Collection[int] | None  # None: all


def changed(run: Run, description: str) -> Run:
    """A copy to change, which says of itself that it is a prediction."""
    run = copy_run(run)
    for graph in run.job.values():
        graph.info.account.changes.append(description)
    return run


def chosen(run: Run, ranks: Ranks) -> Iterator[tuple[int, Graph]]:
    return ((rank, graph) for rank, graph in run.job.items() if ranks is None or rank in ranks)


def require_our_graphs(run: Run, what: str) -> None:
    if any(graph.info.origin is None for graph in run.job.values()):
        raise ChakraError(
            f"{what} needs the kinds of edges and the nesting, which only graphs from chakra-tools have.",
            "Convert the traces with `chakra convert`.",
        )


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ChakraError(f"{text!r} is not a regular expression: {error}.", "Escape its brackets with \\.") from error


def share_before(node: Node, time: int) -> int:
    """How much of a host node's duration lies before a measured time. What follows a wait counts whole."""
    if any(edge.kind != HANDOVER for edge in node.edges):
        return node.duration
    return max(0, min(node.duration, time - node.start))
