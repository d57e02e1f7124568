"""The rules that every job's tables obey. A failure is a bug in the code that built them, and not bad input."""

from __future__ import annotations

import numpy as np

from chakra_tools.model.job import Graphs, Job
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.model.tables import Array


def validate(graphs: Graphs) -> None:
    broken = [rule for rule, holds in _rules(graphs).items() if not holds]
    if broken:
        raise AssertionError(f"The job's tables are inconsistent: {'; '.join(broken)}.")


def _rules(graphs: Graphs) -> dict[str, bool]:
    nodes = graphs.nodes
    edges = graphs.edges
    comm_ops = graphs.comm_ops
    columns = nodes.lane, nodes.role, nodes.type, nodes.operator, nodes.parent, nodes.start, nodes.length
    rules = {
        "a value for each node": all(len(column) == nodes.first[-1] for column in (*columns, nodes.duration)),
        "an id for each node": [len(ids) for ids in nodes.ids] == np.diff(nodes.first).tolist(),
        "metadata for each rank": len(graphs.ranks) == len(graphs.infos) == len(nodes.ids),
        "known names": _within(nodes.name, 0, len(nodes.names)),
        "known operators": _within(nodes.operator, NO_ROW, len(graphs.operators)),
        "known parents": _within(nodes.parent, NO_ROW, len(nodes)),
        "no negative time": _within(nodes.duration, 0, 1 << 63) and _within(nodes.length, 0, 1 << 63),
        "edges sorted by target": bool((edges.target[1:] >= edges.target[:-1]).all()),
        "edges within one rank": _stay_in_their_rank(graphs),
        "calls in order": len(comm_ops) == len(comm_ops.node) and bool((np.diff(comm_ops.node) > 0).all()),
    }
    if isinstance(graphs, Job):
        members = graphs.collectives.comm_op
        rules["a call in one collective at most"] = bool((np.bincount(members) <= 1).all())
        rules["a step for each node"] = len(graphs.steps.of_node) == len(nodes)
    return rules


def _within(column: Array, least: int, stop: int) -> bool:
    return not len(column) or bool(least <= column.min() and column.max() < stop)


def _stay_in_their_rank(graphs: Graphs) -> bool:
    edges = graphs.edges
    return all(_within(edges.source[edges.into(rows)], rows.start, rows.stop) for rows in graphs.nodes.by_rank)
