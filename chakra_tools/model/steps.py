"""Cut a job into steps. A step holds its host work and all the device work launched in it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from statistics import median

import numpy as np

from chakra_tools.model.iterations import Iterations
from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import NO_ROW, EdgeKind, Role
from chakra_tools.model.phases import Phases
from chakra_tools.model.record_names import NUMBERED_STEP, STEP_PREFIX
from chakra_tools.model.repetition import repeats
from chakra_tools.model.spans import Spans
from chakra_tools.model.step_times import count_by_step, with_typical_step
from chakra_tools.model.structure import launchers
from chakra_tools.model.tables import Array, Steps, rows_where
from chakra_tools.notes import Notes

Marks = dict[int, tuple[int, int]]  # one rank's steps: by number, the start and the end on the host
_LEAST_OF_A_STEP = 0.25  # of the usual number of nodes
_LEAST_KERNELS = 0.9  # of the first step's
_USUAL_OPERATORS = 0.8
_FOREVER = 1 << 62


def find_steps(graphs: Graphs, notes: Notes) -> Steps:
    if graphs.is_ours.all():
        for method, find_marks, caveat in _METHODS:
            marks = find_marks(graphs)
            if not marks or not all(marks):
                continue
            if caveat:
                notes.say("guessed", "steps_guessed", caveat)
            marked_by = method
            if method == "profiler" and (iterations := _joined_into_iterations(graphs, marks, notes)):
                marks = iterations
                marked_by = "joined"
            numbers, times = _shared_steps(graphs, marks, notes)
            steps = cut_into_steps(graphs, marked_by, numbers, start=times[..., 0], end=times[..., 1])
            steps = _without_unrecorded(graphs, steps, notes)
            outside = np.count_nonzero(steps.of_node[graphs.computing] == NO_ROW)
            text = "kernels and copies that no whole step launched, from the step time"
            notes.count("left out", "work_outside_steps", text, int(outside))
            return with_typical_step(graphs, steps, notes)
    notes.say("guessed", "window_as_step", "nothing marks the steps, so the whole window is taken as one")
    shape = (len(graphs.ranks), 1)
    return cut_into_steps(graphs, "window", (1,), start=np.full(shape, -_FOREVER), end=np.full(shape, _FOREVER))


def _on_main_thread(graphs: Graphs, rows: Array) -> list[Array]:
    """Return, by rank index, those of the rows that are on the rank's main thread."""
    nodes = graphs.nodes
    return nodes.split_by_rank(rows[nodes.lane[rows] == graphs.main_lanes[nodes.rank_index(rows)]])


def _numbered(starts: list[int], ends: list[int], numbers: Iterable[int] | None = None) -> Marks:
    numbers = numbers or range(1, len(ends) + 1)
    return {number: (start, end) for number, start, end in zip(numbers, starts, ends, strict=False)}


def _by_profiler(graphs: Graphs) -> list[Marks]:
    """A step lasts until the next ProfilerStep starts."""
    nodes = graphs.nodes
    marks = []
    for records in _on_main_thread(graphs, nodes.named(NUMBERED_STEP)):
        records = records[~np.isin(nodes.parent[records], records)]  # torchtitan marks each step again within it
        numbers = [int(nodes.name_of(row).removeprefix(STEP_PREFIX)) for row in records.tolist()]
        starts = nodes.start[records].tolist()
        ends = starts[1:] + nodes.end(records[-1:]).tolist()
        has_repeats = len(set(numbers)) < len(numbers)  # a profiler that was started twice counts from 0 again
        marks.append(_numbered(starts, ends, None if has_repeats else numbers))
    return marks


def _joined_into_iterations(graphs: Graphs, marks: list[Marks], notes: Notes) -> list[Marks] | None:
    """Return None if each of the profiler's steps is an iteration. An iteration has the number of its first."""
    if len(marks[0]) == 1:
        return None
    phases = Phases(graphs)
    joined = []
    for rank_index, rank_marks in enumerate(marks):
        numbers = list(rank_marks)
        bounds = [start for start, _ in rank_marks.values()] + [rank_marks[numbers[-1]][1]]
        iterations = Iterations(phases, rank_index).joined(bounds)
        if not iterations or len(iterations[0]) == 1:
            return None
        joined.append({numbers[part.start]: (bounds[part.start], bounds[part.stop]) for part in iterations})
    text = f"a training iteration holds {len(iterations[0])} ProfilerSteps, so each such run of them is one step"
    notes.say("inferred", "steps_joined", text)
    return joined


def _by_optimizer(graphs: Graphs) -> list[Marks]:
    phases = Phases(graphs)
    marks = []
    for rank_index in range(len(graphs.ranks)):
        ends = Iterations(phases, rank_index).ends()
        if not ends:
            return []
        if len(ends) == 1:  # nothing shows that what follows it belongs to another step
            ends = [_FOREVER]
        marks.append(_numbered([0, *ends], ends))
    return marks


def _by_repetition(graphs: Graphs) -> list[Marks]:
    nodes = graphs.nodes
    marks = []
    repeats_of: dict[bytes, list[int]] = {}  # most ranks run the same sequence
    for operators in _on_main_thread(graphs, nodes.with_role(Role.OPERATOR)):
        parents = nodes.parent[operators]
        outermost = operators[(parents == NO_ROW) | (nodes.role[parents] != Role.OPERATOR)]
        names = nodes.name[outermost]
        if names.tobytes() not in repeats_of:
            repeats_of[names.tobytes()] = repeats(names.tolist())
        firsts = repeats_of[names.tobytes()]
        if not firsts:
            return []
        starts = nodes.start[outermost[firsts]].tolist()
        period = firsts[-1] - firsts[-2]
        after_last = firsts[-1] + period
        last_end = int(nodes.start[outermost[after_last]]) if after_last < len(outermost) else _FOREVER
        marks.append(_numbered(starts, [*starts[1:], last_end]))
    return marks


# The ways to find steps, the best first: the value of `Steps.marked_by`, the function, and a caveat.
_METHODS: list[tuple[str, Callable[[Graphs], list[Marks]], str]] = [
    ("profiler", _by_profiler, ""),
    ("optimizer", _by_optimizer, "there is no ProfilerStep, so each step ends with its last optimizer step"),
    ("repetition", _by_repetition, "there is no ProfilerStep, so steps are told by the order of operators"),
]


def _shared_steps(graphs: Graphs, marks: list[Marks], notes: Notes) -> tuple[tuple[int, ...], Array]:
    """Return the numbers of the whole steps that all ranks have, and their starts and ends by rank index and step."""
    on_all_ranks = set(marks[0]).intersection(*marks)
    numbers = [number for number in marks[0] if number in on_all_ranks]
    if not numbers:
        notes.say("warning", "steps_differ", "the ranks have no step number in common; steps are paired in order")
        numbers = list(marks[0])[: min(map(len, marks))]
        marks = [dict(zip(numbers, rank_marks.values(), strict=False)) for rank_marks in marks]
    on_some_ranks = len(set().union(*marks)) - len(numbers)
    notes.count("left out", "steps_on_some_ranks", "steps that only some ranks have, from the step time", on_some_ranks)
    times = np.array([[rank_marks[number] for number in numbers] for rank_marks in marks], dtype=np.int64)

    nodes = graphs.nodes
    first_rank = nodes.by_rank[0]
    host_starts = np.sort(nodes.start[first_rank][nodes.on_host[first_rank]])
    node_counts = np.diff(np.searchsorted(host_starts, times[0]))[:, 0].tolist()
    first = 1 if _is_cut_short(node_counts[0], node_counts[1:]) else 0
    stop = len(numbers) - 1 if _is_cut_short(node_counts[-1], node_counts[:-1]) else len(numbers)
    whole_steps = tuple(numbers[first:stop])
    text = "steps that the window cuts short, from the step time"
    notes.count("left out", "partial_steps", text, len(numbers) - len(whole_steps))
    return whole_steps, times[:, first:stop]


def _without_unrecorded(graphs: Graphs, steps: Steps, notes: Notes) -> Steps:
    """Drop the last steps if they have the usual operators, and some rank lacks most of its kernels in them."""
    kernels = count_by_step(graphs, steps, graphs.computing)
    operators = count_by_step(graphs, steps, graphs.nodes.with_role(Role.OPERATOR))
    lacks_kernels = kernels < _LEAST_KERNELS * kernels[:, :1]
    has_usual_operators = operators >= _USUAL_OPERATORS * operators[:, :1]
    is_unrecorded = (lacks_kernels & has_usual_operators).any(axis=0)
    count = int(np.flatnonzero(~is_unrecorded)[-1]) + 1
    if count == len(steps) or kernels[:, -1].all():
        return steps
    text = (
        f"the GPU's side of the trace ends early, as when CUPTI's buffer fills; steps from {steps.numbers[count]} on "
        "are left out of the step time. Trace fewer steps"
    )
    notes.say("warning", "device_trace_ends_early", text)
    return cut_into_steps(graphs, steps.marked_by, steps.numbers[:count], steps.start[:, :count], steps.end[:, :count])


def _is_cut_short(size: int, others: list[int]) -> bool:
    """A profiler that stops just after step() leaves a last step with next to nothing in it."""
    return bool(others) and size < _LEAST_OF_A_STEP * median(others)


def cut_into_steps(graphs: Graphs, marked_by: str, numbers: tuple[int, ...], start: Array, end: Array) -> Steps:
    """`start` and `end` are the steps' times on the host, by rank index and step."""
    nodes = graphs.nodes
    of_node = _step_of_each_node(graphs, start, end)
    tails = _last_of_their_lanes(graphs, of_node)
    tail_rank = nodes.rank_index(tails)
    is_background_thread = nodes.on_host[tails] & (nodes.lane[tails] != graphs.main_lanes[tail_rank])
    time_to_step_end = end[tail_rank, of_node[tails]] - nodes.start[tails]
    duration = nodes.duration[tails]
    outlasts_step = nodes.on_host[tails] & (duration > time_to_step_end)
    return Steps(
        marked_by=marked_by,
        numbers=numbers,
        start=start,
        end=end,
        of_node=of_node,
        tails=tails,
        tail_ends_step=~is_background_thread | (marked_by == "window"),
        tail_inside=np.where(outlasts_step, time_to_step_end / np.maximum(duration, 1), 1.0),
    )


def _step_of_each_node(graphs: Graphs, start: Array, end: Array) -> Array:
    nodes = graphs.nodes
    step_count = start.shape[1]
    of_node = np.empty(len(nodes), dtype=np.min_scalar_type(-2 * step_count))
    for index, rows in enumerate(nodes.by_rank):
        of_node[rows] = Spans(start[index], end[index]).around(nodes.start[rows])

    # Device work belongs to the step that launched it, on every rank whose launches are known.
    issuers = launchers(graphs)
    launches_by_rank = np.bincount(nodes.rank_index(nodes.off_host[issuers != NO_ROW]), minlength=len(graphs.ranks))
    goes_by_launch = (graphs.is_ours & (launches_by_rank > 0))[nodes.rank_index(nodes.off_host)]
    step_of_launch = np.where(issuers == NO_ROW, NO_ROW, of_node[issuers])
    of_node[nodes.off_host[goes_by_launch]] = step_of_launch[goes_by_launch]

    end_nodes = nodes.with_role(Role.END)
    has_other_nodes = np.diff(nodes.first)[nodes.rank_index(end_nodes)] > 1
    of_node[end_nodes[has_other_nodes]] = NO_ROW
    return of_node


def _last_of_their_lanes(graphs: Graphs, of_node: Array) -> Array:
    edges = graphs.edges
    within_a_step = (edges.kind == int(EdgeKind.PLAIN)) & (of_node[edges.source] == of_node[edges.target])
    last = of_node != NO_ROW
    last[edges.source[within_a_step]] = False
    return rows_where(last)
