"""Cut a job into steps. A step holds its host work and all the device work launched in it."""

from __future__ import annotations

from collections.abc import Callable
from statistics import median

import numpy as np

from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import NO_ROW, EdgeKind, Role
from chakra_tools.model.phases import OPTIMIZER_RECORD
from chakra_tools.model.record_names import NUMBERED_STEP, STEP_PREFIX
from chakra_tools.model.repetition import repeats
from chakra_tools.model.spans import Spans
from chakra_tools.model.structure import launchers
from chakra_tools.model.tables import Array, Steps, rows_where
from chakra_tools.notes import Notes

Marks = dict[int, tuple[int, int]]  # one rank's steps: by number, the start and the end on the host
_LEAST_OF_A_STEP = 0.25  # of the usual number of nodes
_ALWAYS = -(1 << 62), 1 << 62


def find_steps(graphs: Graphs, notes: Notes) -> Steps:
    ways: list[tuple[str, Callable[[Graphs], list[Marks]], str]] = [
        ("profiler", _by_profiler, ""),
        ("optimizer", _by_optimizer, "there is no ProfilerStep, so each step ends with the optimizer's"),
        ("repetition", _by_repetition, "there is no ProfilerStep, so steps are told by the order of operators"),
    ]
    for marked_by, find, guess in ways if graphs.is_ours.all() else ():
        marks = find(graphs)
        if marks and all(marks):
            if guess:
                notes.say("guessed", "steps_guessed", guess)
            numbers, times = _shared_steps(graphs, marks, notes)
            steps = cut_into_steps(graphs, marked_by, numbers, times[..., 0], times[..., 1])
            outside = int((steps.of_node[graphs.computing] == NO_ROW).sum())
            text = "kernels and copies that no whole step launched, from the step time"
            notes.count("left out", "work_outside_steps", text, outside)
            return steps
    notes.say("guessed", "window_as_step", "nothing marks the steps, so the whole window is taken as one")
    start, end = (np.full((len(graphs.ranks), 1), time) for time in _ALWAYS)
    return cut_into_steps(graphs, "window", (1,), start, end)


def _by_profiler(graphs: Graphs) -> list[Marks]:
    """A step lasts until the next one starts."""
    nodes, found = graphs.nodes, []
    rows = nodes.named(NUMBERED_STEP)
    for index, own in enumerate(nodes.split_by_rank(rows)):
        own = own[nodes.lane[own] == graphs.main_lanes[index]]
        numbers = [int(nodes.name_of(row).removeprefix(STEP_PREFIX)) for row in own.tolist()]
        starts = nodes.start[own].tolist()
        ends = starts[1:] + nodes.end(own[-1:]).tolist()
        if len(set(numbers)) < len(numbers):  # a profiler that was started twice counts from 0 again
            numbers = list(range(1, len(numbers) + 1))
        found.append(dict(zip(numbers, zip(starts, ends, strict=True), strict=True)))
    return found


def _by_optimizer(graphs: Graphs) -> list[Marks]:
    """Of several optimizers, the one that runs last ends the step."""
    nodes, found = graphs.nodes, []
    for index, own in enumerate(nodes.split_by_rank(nodes.named(OPTIMIZER_RECORD))):
        own = own[nodes.lane[own] == graphs.main_lanes[index]]
        if not len(own):
            return []
        ends = Spans.of_events(nodes, own[nodes.name[own] == nodes.name[own[-1]]]).end.tolist()
        if len(ends) == 1:  # nothing shows that what follows it is another step's
            ends = [_ALWAYS[1]]
        found.append(dict(enumerate(zip([0, *ends], ends, strict=False), 1)))
    return found


def _by_repetition(graphs: Graphs) -> list[Marks]:
    nodes, found = graphs.nodes, []
    known: dict[bytes, list[int]] = {}
    for index, rows in enumerate(nodes.by_rank):
        own = rows.start + np.flatnonzero(nodes.role[rows] == Role.OPERATOR)
        own = own[nodes.lane[own] == graphs.main_lanes[index]]
        own = own[(nodes.parent[own] == NO_ROW) | (nodes.role[nodes.parent[own]] != Role.OPERATOR)]
        sequence = nodes.name[own]
        if sequence.tobytes() not in known:
            known[sequence.tobytes()] = repeats(sequence.tolist())
        places = known[sequence.tobytes()]
        if not places:
            return []
        starts = nodes.start[own[places]].tolist()
        following = 2 * places[-1] - places[-2]
        last = int(nodes.start[own[following]]) if following < len(own) else _ALWAYS[1]
        found.append(dict(enumerate(zip(starts, [*starts[1:], last], strict=True), 1)))
    return found


def _shared_steps(graphs: Graphs, marks: list[Marks], notes: Notes) -> tuple[tuple[int, ...], Array]:
    """The whole steps that all ranks have, and their times by rank index and step."""
    everywhere = set(marks[0]).intersection(*marks)
    numbers = [number for number in marks[0] if number in everywhere]
    if not numbers:
        notes.say("warning", "steps_differ", "the ranks have no step number in common; steps are paired in order")
        numbers = list(marks[0])[: min(map(len, marks))]
        marks = [dict(zip(numbers, own.values(), strict=False)) for own in marks]
    lacking = len(set().union(*marks)) - len(numbers)
    notes.count("left out", "steps_on_some_ranks", "steps that only some ranks have, from the step time", lacking)
    times = np.array([[own[number] for number in numbers] for own in marks], dtype=np.int64)

    nodes, rows = graphs.nodes, graphs.nodes.by_rank[0]
    sizes = np.diff(np.searchsorted(np.sort(nodes.start[rows][nodes.on_host[rows]]), times[0]))[:, 0].tolist()
    kept = slice(int(_is_cut_short(sizes[0], sizes[1:])), len(sizes) - _is_cut_short(sizes[-1], sizes[:-1]))
    cut = len(numbers) - len(numbers[kept])
    notes.count("left out", "partial_steps", "steps that the window cuts short, from the step time", cut)
    return tuple(numbers[kept]), times[:, kept]


def _is_cut_short(size: int, others: list[int]) -> bool:
    """A profiler that stops just after step() leaves a last step with next to nothing in it."""
    return bool(others) and size < _LEAST_OF_A_STEP * median(others)


def cut_into_steps(graphs: Graphs, marked_by: str, numbers: tuple[int, ...], start: Array, end: Array) -> Steps:
    nodes = graphs.nodes
    of_node = np.empty(len(nodes), dtype=np.min_scalar_type(-2 * len(numbers)))
    for index, rows in enumerate(nodes.by_rank):
        of_node[rows] = Spans(start[index], end[index]).around(nodes.start[rows])
    issuers = launchers(graphs)
    launches = np.bincount(nodes.rank_index(nodes.off_host[issuers != NO_ROW]), minlength=len(graphs.ranks))
    by_launch = (graphs.is_ours & (launches > 0))[nodes.rank_index(nodes.off_host)]
    of_node[nodes.off_host[by_launch]] = np.where(issuers == NO_ROW, NO_ROW, of_node[issuers])[by_launch]
    closing = nodes.with_role(Role.END)
    of_node[closing[np.diff(nodes.first)[nodes.rank_index(closing)] > 1]] = NO_ROW

    tails = _last_of_their_lanes(graphs, of_node)
    of_tail = nodes.rank_index(tails)
    ends_step = ~nodes.on_host[tails] | (nodes.lane[tails] == graphs.main_lanes[of_tail]) | (marked_by == "window")
    room, duration = end[of_tail, of_node[tails]] - nodes.start[tails], nodes.duration[tails]
    inside = np.where(nodes.on_host[tails] & (duration > room), room / np.maximum(duration, 1), 1.0)
    return Steps(marked_by, numbers, start, end, of_node, tails, ends_step, inside)


def _last_of_their_lanes(graphs: Graphs, of_node: Array) -> Array:
    edges = graphs.edges
    within_a_step = (edges.kind == int(EdgeKind.PLAIN)) & (of_node[edges.source] == of_node[edges.target])
    last = of_node != NO_ROW
    last[edges.source[within_a_step]] = False
    return rows_where(last)
