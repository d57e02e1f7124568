"""Sets of times."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from chakra_tools.model.kinds import NO_ROW
from chakra_tools.model.tables import Array, Nodes


class Spans(NamedTuple):
    """In order, and none overlaps another."""

    start: Array
    end: Array

    @classmethod
    def union(cls, start: Array, end: Array, join_touching: bool = True) -> Spans:
        order = np.argsort(start, kind="stable")
        start, reach = start[order], np.maximum.accumulate(end[order])
        opens = np.ones(len(start), dtype=bool)
        opens[1:] = start[1:] > reach[:-1] if join_touching else start[1:] >= reach[:-1]
        return cls(start[opens], reach[np.roll(opens, -1)])

    @classmethod
    def of_events(cls, nodes: Nodes, rows: Array) -> Spans:
        """Events within others are left out; those that only touch stay apart."""
        return cls.union(nodes.start[rows], nodes.end(rows), join_touching=False) if len(rows) else NO_SPANS

    def around(self, times: Array) -> Array:
        """For each time, the place of the span that holds it, or NO_ROW."""
        if not len(self.start):
            return np.full(len(times), NO_ROW)
        places = np.searchsorted(self.start, times, side="right") - 1
        return np.where(times < self.end[places], places, NO_ROW)

    def holds(self, times: Array) -> Array:
        found: Array = self.around(times) != NO_ROW
        return found


NO_SPANS = Spans(np.zeros(0, np.int64), np.zeros(0, np.int64))
