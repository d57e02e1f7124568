"""What a stall most likely is."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import NO_ROW, EdgeKind, Role
from chakra_tools.model.tables import Array, positions_in
from chakra_tools.notes import NoteKind, Notes

UNEXPLAINED, IN_A_GRAPH, EARLIER_WORK = range(3)
STALL_NAMES = "[stall]", "[unrecorded work of a graph]", "[work from before the profile]"
_WORTH_A_NOTE = 0.02  # of the window
_NOTES: tuple[tuple[NoteKind, str, str], ...] = (
    ("warning", "stalls_unexplained", "are unexplained; the replay only repeats them"),
    ("guessed", "stalls_in_graphs", "lie within or beside graph launches, and are taken for their unrecorded kernels"),
    ("guessed", "stalls_at_start", "come before the first kernel, and are taken for work from before the profile"),
)


class Stalls(NamedTuple):
    row: Array
    cause: Array


def find_stalls(graphs: Graphs) -> Stalls:
    """CUPTI may record only some of a graph's kernels, and none that was launched before it began."""
    nodes, edges = graphs.nodes, graphs.edges
    rows = nodes.on_gpu[nodes.role[nodes.on_gpu] == Role.STALL]
    if not len(rows):
        return Stalls(rows, rows)
    launches = edges.of_kind(EdgeKind.LAUNCH)
    by_a_graph = edges.target[
        launches[nodes.names_where(lambda name: "Graph" in name)[nodes.name[edges.source[launches]]]]
    ]
    before = graphs.previous[rows]
    beside = (positions_in(by_a_graph, rows) != NO_ROW) | (
        positions_in(by_a_graph, graphs.stall_before(before)) != NO_ROW
    )
    work = nodes.on_gpu[nodes.role[nodes.on_gpu] != Role.STALL]
    first_work = np.full(len(graphs.ranks), np.iinfo(np.int64).max)
    np.minimum.at(first_work, nodes.rank_index(work), nodes.start[work])
    leads = nodes.end(rows) <= first_work[nodes.rank_index(rows)]
    return Stalls(rows, np.select([leads, beside & (before != NO_ROW)], [EARLIER_WORK, IN_A_GRAPH], UNEXPLAINED))


def note_stalls(graphs: Graphs, notes: Notes) -> None:
    stalls, windows = find_stalls(graphs), sum(info.profiled or 0 for info in graphs.infos)
    shares = np.bincount(stalls.cause, graphs.nodes.duration[stalls.row], 3) / max(1, windows)
    for (kind, key, text), share in zip(_NOTES, shares.tolist(), strict=True):
        if share > _WORTH_A_NOTE:
            notes.say(kind, key, f"stalls of {share:.0%} of the window {text}")
