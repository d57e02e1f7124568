"""Find a rank's training iterations from its backward passes and its optimizers' steps."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import pairwise

import numpy as np

from chakra_tools.model.kinds import NO_ROW
from chakra_tools.model.phases import Phases
from chakra_tools.model.spans import Spans
from chakra_tools.model.tables import Array

_LONGEST_CYCLE = 16  # updates; a GAN's critic is often updated five times for each update of its generator


class Iterations:
    """An "update" is one or more backward passes, with the optimizer steps that follow them or lie within them."""

    def __init__(self, phases: Phases, rank_index: int) -> None:
        nodes = phases.nodes
        self._backward = phases.spans("backward")[rank_index]
        self._backward_records = np.sort(nodes.start[phases.backward_records[rank_index]])
        records = phases.optimizer_records[rank_index]
        self._optimizers = Spans.of_events(nodes, records)
        self._optimizer_ends = np.sort(nodes.end(records))
        if len(records) and not len(self._backward.start):  # then only the optimizers' names tell them apart
            self._optimizers = Spans.of_events(nodes, records[nodes.name[records] == nodes.name[records[-1]]])

    def ends(self) -> list[int]:
        """Return when each iteration ends on the host, or nothing if no optimizer ran."""
        update_ends = self._update_ends()
        updates_per_iteration = _period(self._signatures([0, *update_ends]))
        return update_ends[updates_per_iteration - 1 :: updates_per_iteration]

    def _update_ends(self) -> list[int]:
        ends = self._optimizers.end
        if not len(ends) or not len(self._backward.start):
            return list(ends.tolist())
        passes_begun = np.searchsorted(self._backward.start, ends)
        is_last_of_update = np.append(np.diff(passes_begun) > 0, True) & (passes_begun > 0)
        ends = ends[is_last_of_update]
        around = self._backward.around(ends - 1)  # an optimizer can step from within backward
        return list(np.where(around == NO_ROW, ends, self._backward.end[around]).tolist())

    def _signatures(self, bounds: list[int]) -> list[tuple[int, int]]:
        """Return the numbers of autograd's functions and of optimizer steps between each two bounds."""
        functions = _counts_between(self._backward_records, bounds)
        optimizer_steps = _counts_between(self._optimizer_ends - 1, bounds)
        return list(zip(functions, optimizer_steps, strict=True))

    def joined(self, bounds: list[int]) -> list[range]:
        """Return which of the profiler's steps, which lie between `bounds`, make up each whole iteration.

        A profiler may be stepped for each microbatch, or for each of several optimizers.
        """
        signatures = self._signatures(bounds)
        while len(signatures) > 1 and signatures[-1] == (0, 0):  # the profiler stopped just after a step
            signatures.pop()
        each_alone = [range(index, index + 1) for index in range(len(bounds) - 1)]
        if not all(functions for functions, _ in signatures):
            return each_alone
        updating = [index for index, (_, optimizer_steps) in enumerate(signatures) if optimizer_steps]
        if len(updating) == len(signatures):
            length = _period(signatures)
            stops = range(length, len(signatures) + 1, length)
        elif updating:
            length = updating[1] - updating[0] if len(updating) > 1 else updating[0] + 1
            stops = range(updating[0] + 1, len(signatures) + 1, length)
            if [stop - 1 for stop in stops] != updating or updating[0] >= length:
                return each_alone  # as when a GradScaler skips some steps
        else:
            return each_alone
        if length == 1:
            return each_alone
        return [range(stop - length, stop) for stop in stops if stop >= length]


def _counts_between(times: Array, bounds: list[int]) -> list[int]:
    positions = np.searchsorted(times, bounds).tolist()
    return [after - before for before, after in pairwise(positions)]


def _period(signatures: Sequence[Hashable]) -> int:
    """Return after how many updates they repeat, or 1 if they do not. The first may be cut short, or set things up."""
    for period in range(1, min(_LONGEST_CYCLE, len(signatures) // 2) + 1):
        if signatures[1 + period :] == signatures[1:-period]:
            return period
    return 1
