"""When each phase of a step ran on the host, and which kernels run a part of forward again."""

from __future__ import annotations

import re
from functools import cached_property

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.job.job import Graphs
from chakra_tools.job.kinds import (
    BACKWARD_PREFIX,
    LOADER_RECORD,
    NO_ROW,
    RECOMPUTED_SUFFIX,
    STEP_PREFIX,
    STEP_RECORD,
    Role,
)
from chakra_tools.job.spans import NO_SPANS, Spans
from chakra_tools.job.structure import launchers, nearest
from chakra_tools.job.tables import is_any_of

PHASES = ("data", "forward", "backward", "optimizer", "other")
OTHER = PHASES.index("other")
OPTIMIZER_RECORD = re.compile(r"^Optimizer\.step")
_BACKWARD_RECORD = re.compile(f"^{BACKWARD_PREFIX}")
_OLD_BACKWARD_RECORD = re.compile(r"^\w+Backward\d*$|^torch::autograd::AccumulateGrad$")  # before PyTorch 1.10
_ENDS_A_BACKWARD_PASS = ("aten::", STEP_PREFIX, "Optimizer.")

# No backward function calls these for a gradient.
_ONLY_IN_FORWARD = re.compile(r"aten::(linear|conv(_transpose)?\dd|\w*attention(?!\w*backward)\w*)$")
# Nor do PyTorch's own, whose names end in a digit, call these.
_NOT_IN_BUILT_IN_BACKWARD = re.compile(r"aten::(matmul|einsum|addmm|baddbmm)$")


class Phases:
    """The phases of a job. Methods that take no rank return an item for each rank."""

    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs
        self.nodes = graphs.nodes
        self._known: dict[str, list[Spans]] = {}

    def spans(self, name: str) -> list[Spans]:
        if name not in self._known:
            self._known[name] = self._find(name)
        return self._known[name]

    def exists(self, name: str) -> bool:
        return any(len(spans.start) for spans in self.spans(name))

    def at(self, rank_index: int, times: Array) -> Array:
        """Return the index in PHASES of each measured time on that rank."""
        phases = np.full(len(times), OTHER, dtype=np.int8)
        for name in ("forward", "data", "backward", "optimizer"):  # the later wins, as forward is often a guess
            spans = self.spans(name)[rank_index]
            if len(spans.start):
                phases[spans.holds(times)] = PHASES.index(name)
        return phases

    @cached_property
    def off_host(self) -> Array:
        """For each of `nodes.off_host`, the phase that issued it."""
        issuers = launchers(self.graphs)
        rank_bounds = np.searchsorted(self.nodes.off_host, self.nodes.first)
        times_by_rank = np.split(self.nodes.start[issuers], rank_bounds[1:-1])
        phases = np.concatenate([self.at(index, times) for index, times in enumerate(times_by_rank)])
        return np.where(issuers == NO_ROW, OTHER, phases)

    def of_nodes(self) -> Array:
        nodes = self.nodes
        phases = np.concatenate([self.at(index, nodes.start[rows]) for index, rows in enumerate(nodes.by_rank)])
        phases[nodes.off_host] = self.off_host
        return phases

    def _find(self, name: str) -> list[Spans]:
        """Return each rank's spans of the phase with this name.

        An annotation of exactly that name is preferred. Otherwise PyTorch's records are used, or an annotation whose
        name contains it.
        """
        exact = self._annotated(re.compile(rf"^\W*{re.escape(name)}([\W_]+(step|pass|\d+))?\W*$", re.IGNORECASE))
        from_records = {
            "data": self._data,
            "forward": self._forward,
            "backward": self._backward,
            "optimizer": self._optimizer,
        }
        if name in from_records:
            by_rank = [spans if len(spans.start) else from_records[name](index) for index, spans in enumerate(exact)]
            if name == "optimizer":
                return list(map(_after_closures, by_rank, self.spans("backward")))
            return by_rank
        loose = self._annotated(re.compile(re.escape(name), re.IGNORECASE))
        return [spans if len(spans.start) else other for spans, other in zip(exact, loose, strict=True)]

    def _annotated(self, pattern: re.Pattern[str]) -> list[Spans]:
        rows = self._annotations[self.nodes.names_where(pattern.search)[self.nodes.name[self._annotations]]]
        return [Spans.of_events(self.nodes, rank_rows) for rank_rows in self.nodes.split_by_rank(rows)]

    @cached_property
    def _annotations(self) -> Array:
        return self.nodes.with_role(Role.ANNOTATION)

    def _records(self, pattern: re.Pattern[str]) -> list[Array]:
        rows = self.nodes.named(pattern)
        return self.nodes.split_by_rank(rows[self.nodes.on_host[rows]])

    @cached_property
    def _loaders(self) -> list[Array]:
        return self._records(LOADER_RECORD)

    @cached_property
    def optimizer_records(self) -> list[Array]:
        return self._records(OPTIMIZER_RECORD)

    @cached_property
    def _steps(self) -> list[Array]:
        return self._records(STEP_RECORD)

    @cached_property
    def backward_records(self) -> list[Array]:
        is_new = any(map(_BACKWARD_RECORD.search, self.nodes.names))
        return self._records(_BACKWARD_RECORD if is_new else _OLD_BACKWARD_RECORD)

    @cached_property
    def _ends_a_backward_pass(self) -> Array:
        return self.nodes.names_where(lambda name: name.startswith(_ENDS_A_BACKWARD_PASS))

    def _on_main_thread(self, index: int, *roles: Role) -> Array:
        nodes = self.nodes
        rows = self.nodes.by_rank[index]
        on_main_thread: Array = rows.start + np.flatnonzero(
            (nodes.lane[rows] == self.graphs.main_lanes[index]) & is_any_of(nodes.role[rows], *roles)
        )
        return on_main_thread

    def _data(self, index: int) -> Spans:
        return Spans.of_events(self.nodes, self._loaders[index])

    def _optimizer(self, index: int) -> Spans:
        return Spans.of_events(self.nodes, self.optimizer_records[index])

    def _backward(self, index: int) -> Spans:
        """Return a rank's backward passes. Autograd's records form one until the main thread does other work."""
        nodes = self.nodes
        rows = self.backward_records[index]
        if not len(rows):
            return NO_SPANS
        records = Spans.union(nodes.start[rows], nodes.end(rows))
        others = self._on_main_thread(index, Role.OPERATOR, Role.ANNOTATION)
        if (nodes.lane[rows] == self.graphs.main_lanes[index]).any():
            others = others[self._ends_a_backward_pass[nodes.name[others]]]
        times = np.sort(nodes.start[others])
        before_end = np.searchsorted(times, records.end[:-1], side="left")
        before_next = np.searchsorted(times, records.start[1:], side="left")
        opens_a_pass = np.concatenate([[True], before_next > before_end])
        return Spans(records.start[opens_a_pass], records.end[np.roll(opens_a_pass, -1)])

    def _forward(self, index: int) -> Spans:
        """Return a rank's forward passes.

        Each ends where a backward pass starts. It starts at the first operator after the last backward pass, optimizer
        step, data loading or start of a step.
        """
        nodes = self.nodes
        steps = self._steps[index]
        backward = self.spans("backward")[index]
        optimizer = self.spans("optimizer")[index]
        loader_ends = nodes.end(self._loaders[index])
        boundaries = np.sort(np.concatenate([[-1], backward.end, optimizer.end, nodes.start[steps], loader_ends]))

        ends = backward.start
        if not len(ends):  # inference ends with its step, or with the rank's last node
            last_node = nodes.first[index + 1 : index + 2] - 1
            whole_steps = steps[nodes.length[steps] > 0]  # a prediction gives no length to one that the trace cut off
            ends = nodes.end(whole_steps if len(whole_steps) else last_node) - 1
        boundary_before = boundaries[np.searchsorted(boundaries, ends, side="right") - 1]

        operator_starts = np.sort(nodes.start[self._on_main_thread(index, Role.OPERATOR)])
        operator_starts = np.append(operator_starts, np.iinfo(np.int64).max)
        starts = operator_starts[np.searchsorted(operator_starts, boundary_before)]
        return Spans(starts[starts < ends], ends[starts < ends])


def _after_closures(optimizer: Spans, backward: Spans) -> Spans:
    """Return the optimizer's spans without the forward and backward passes that `step(closure)` runs first."""
    if not len(optimizer.start) or not len(backward.start):
        return optimizer
    last_pass = np.searchsorted(backward.end, optimizer.end, side="right") - 1
    has_closure = (last_pass >= 0) & (backward.start[last_pass] >= optimizer.start)
    return Spans(np.where(has_closure, backward.end[last_pass], optimizer.start), optimizer.end)


def is_recomputed(graphs: Graphs, kernels: Array) -> Array:
    """Tell which of these kernels are recomputed. Dry runs and plans mark theirs; in a trace the operators tell."""
    nodes = graphs.nodes

    def around(pattern: re.Pattern[str]) -> Array:
        matches = nodes.names_where(pattern.match)
        return nearest(nodes.parent, kernels, lambda rows: matches[nodes.name[rows]])

    function = around(re.compile(BACKWARD_PREFIX))
    is_built_in = nodes.names_where(re.compile(r"Backward\d$").search)[nodes.name[function]]
    # A reentrant checkpoint runs forward itself. The backward that it then starts has functions of its own.
    is_checkpoint = nodes.names_where(lambda name: "Checkpoint" in name)[nodes.name[function]]
    # A parent stands before its children, so a later row lies within the function.
    by_operator = (around(_ONLY_IN_FORWARD) > function) | (is_built_in & (around(_NOT_IN_BUILT_IN_BACKWARD) > function))
    is_marked = nodes.names_where(lambda name: name.endswith(RECOMPUTED_SUFFIX))[nodes.name[kernels]]
    recomputed: Array = is_marked | np.where(function == NO_ROW, False, is_checkpoint | by_operator)
    return recomputed
