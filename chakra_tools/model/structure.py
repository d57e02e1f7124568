"""Questions about nesting, launches and waits, asked of many nodes at once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import NO_ROW, EdgeKind
from chakra_tools.model.tables import Array, Nodes, positions_in

Test = Callable[[Array], Array]  # from rows to a mask
_WAITS = EdgeKind.HOST_WAIT, EdgeKind.QUEUE_WAIT, EdgeKind.COMM_WAIT


def nearest(links: Array, rows: Array, test: Test) -> Array:
    """From each row, follow `links` to the first row that passes the test, which may be the row itself."""
    found = np.array(rows)
    open_places = np.flatnonzero(found != NO_ROW)
    while len(open_places := open_places[~test(found[open_places])]):
        found[open_places] = links[found[open_places]]
        open_places = open_places[found[open_places] != NO_ROW]
    return found


def outermost(nodes: Nodes, rows: Array, test: Test) -> Array:
    """The outermost operator around each row that passes the test; NO_ROW if none does."""
    found = np.full(len(rows), NO_ROW)
    places, around = np.arange(len(rows)), nodes.parent[rows]
    while (inside := around != NO_ROW).any():
        places, around = places[inside], around[inside]
        passing = test(around)
        found[places[passing]] = around[passing]
        around = nodes.parent[around]
    return found


def launchers(graphs: Graphs) -> Array:
    """For each of `nodes.off_host`, the host node that issued it. NO_ROW for work from before the window.

    Work with no launch record goes with the work ahead of it.
    """
    nodes, edges, rows = graphs.nodes, graphs.edges, graphs.nodes.off_host
    found = nodes.parent[rows].copy()
    launches = edges.of_kind(EdgeKind.LAUNCH)
    places = positions_in(rows, edges.target[launches])
    found[places[places != NO_ROW]] = edges.source[launches][places != NO_ROW]
    ahead = positions_in(rows, graphs.previous[rows])
    unknown = np.flatnonzero((found == NO_ROW) & (ahead != NO_ROW))
    while len(unknown):  # each round doubles the reach, so a long queue of such work takes few
        found[unknown], ahead[unknown] = found[ahead[unknown]], ahead[ahead[unknown]]
        unknown = unknown[(found[unknown] == NO_ROW) & (ahead[unknown] != NO_ROW)]
    return found


def host_syncs(graphs: Graphs) -> Array:
    """The rows of calls that block on the device."""
    return _distinct(graphs.edges.target[graphs.edges.of_kind(EdgeKind.HOST_WAIT)])


def _distinct(ordered: Array) -> Array:
    found: Array = ordered[np.diff(ordered, prepend=NO_ROW) != 0]
    return found


class Waits:
    """The host nodes that wait for work off the host, and when each was let go."""

    def __init__(self, graphs: Graphs) -> None:
        self.nodes, edges = graphs.nodes, graphs.edges
        waits = edges.of_kind(*_WAITS)
        targets = edges.target[waits]
        self.rows = _distinct(targets)
        self._blocks = np.zeros(len(self.nodes), dtype=bool)
        self._blocks[self.rows] = True
        self.woke = self.nodes.start[self.rows].copy()
        np.maximum.at(self.woke, np.searchsorted(self.rows, targets), self.nodes.end(edges.source[waits]))

    def blocks(self, rows: Array) -> Array:
        found: Array = self._blocks[rows]
        return found

    def busy_from(self, rows: Array) -> Array:
        """The measured time at which each host node's duration begins."""
        found: Array = self.nodes.start[rows]
        blocked = self._blocks[rows]
        found[blocked] = self.woke[np.searchsorted(self.rows, rows[blocked])]
        return found

    def part_before(self, rows: Array, duration: Array, time: Array) -> Array:
        """How much of each host node's duration lies before a measured time. What follows a wait counts whole."""
        return np.where(self.blocks(rows), duration, np.clip(time - self.nodes.start[rows], 0, duration))
