"""Cut a job into steps.

Steps are found from the marks of a serving engine or of the profiler, from backward passes, or from the repetition of
operators. A step holds its host work and all the device work launched in it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import median

import numpy as np

from chakra_tools.columns import Array, distinct
from chakra_tools.job.job import Graphs
from chakra_tools.job.kinds import FILLERS, NO_ROW, NUMBERED_STEP, STEP_PREFIX, EdgeKind, Role
from chakra_tools.job.phases import Phases
from chakra_tools.job.serving import (
    ENGINE_STEP,
    IDLE,
    PREFILL,
    PROFILER_OFF,
    EngineStep,
    engine_step,
    is_draft,
    of_all_ranks,
)
from chakra_tools.job.spans import Spans
from chakra_tools.job.stalls import is_device_sync, waits_for_earlier_work
from chakra_tools.job.step_kinds import kind_of_each_step, with_typical_steps
from chakra_tools.job.step_times import count_by_step
from chakra_tools.job.structure import launchers
from chakra_tools.job.tables import Steps, is_any_of, rows_where
from chakra_tools.notes import Notes

_LEAST_DISTINCT = 3  # operators in a step; fewer are a loop within one
_LEAST_ALIKE = 0.8  # of the operators before the first whole step

_LONGEST_CYCLE = 16  # updates; a GAN's critic is often updated five times for each update of its generator

Marks = dict[int, tuple[int, int]]  # one rank's steps: by number, the start and the end on the host
_LEAST_OF_A_STEP = 0.25  # of the usual number of nodes
_LEAST_KERNELS = 0.9  # of the first step's
_USUAL_OPERATORS = 0.8
_FOREVER = 1 << 62
_LEAST_IDLE = 5_000_000  # nanoseconds; a scheduler needs less to prepare a batch
_IDLE_FACTOR = 4  # times the usual pause between two steps


# Steps from repeating operators


def repeats(sequence: list[int]) -> list[int]:
    """Return where each repeat starts, or nothing if the sequence is not a run of two or more steps.

    The repeats must reach its end, and what precedes them must look like another step. So the equal layers of one
    pass, which have an embedding before them or a head after, are not taken for steps.
    """
    tail_length, period = _repeating_tail(sequence)
    in_a_step = set(sequence[len(sequence) - period :])
    before = sequence[: len(sequence) - tail_length]
    if len(in_a_step) < _LEAST_DISTINCT or 2 * tail_length < len(sequence):
        return []
    first = 0
    if before:
        familiar = [name for name in before if name in in_a_step]
        if not in_a_step.issubset(before) or len(familiar) < _LEAST_ALIKE * len(before):
            return []
        first = len(sequence) - tail_length // period * period
    return list(range(first, len(sequence) - period + 1, period))


def _repeating_tail(sequence: list[int]) -> tuple[int, int]:
    """Return the length and the period of the longest tail that repeats, by Knuth, Morris and Pratt's borders."""
    backwards = sequence[::-1]
    borders = [0]
    best = (0, 0)
    for length, name in enumerate(backwards[1:], 2):
        border = borders[-1]
        while border and backwards[border] != name:
            border = borders[border - 1]
        if backwards[border] == name:
            border += 1
        borders.append(border)
        if 2 * border >= length:
            best = (length, length - border)
    return best


# Steps from backward passes and optimizers


class Iterations:
    """A rank's training iterations, found from its backward passes and optimizer steps.

    An "update" is one or more backward passes, with the optimizer steps that follow them or lie within them. Updates
    whose backward passes differ in turn train different networks, and make one iteration together.
    """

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
        updates_per_iteration = _period([functions for functions, _ in self._signatures([0, *update_ends])])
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
            length = _period([functions for functions, _ in signatures])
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


# Cutting a job into steps


def find_steps(graphs: Graphs, notes: Notes) -> Steps:
    if graphs.is_ours.all() and not graphs.infos[0].account.merged:  # each merged job has its own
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
            if method != "engine":  # its steps are whole, and a decode in a CUDA graph has few nodes
                numbers, times = _whole_steps(graphs, numbers, times, notes)
            steps = cut_into_steps(graphs, marked_by, numbers, start=times[..., 0], end=times[..., 1])
            if method == "engine":
                steps = _without_idling(graphs, _with_batches(graphs, steps), notes)
            steps = _without_earlier_work(graphs, _without_unrecorded(graphs, steps, notes))
            outside = np.count_nonzero(steps.of_node[graphs.computing] == NO_ROW)
            text = "kernels and copies that no whole step launched, from the step time"
            notes.count("left out", "work_outside_steps", text, int(outside))
            return with_typical_steps(graphs, steps, notes)
    why = "merged jobs have no common steps" if graphs.infos[0].account.merged else "nothing marks the steps"
    notes.say("guessed", "window_as_step", f"{why}, so the whole window is taken as one")
    shape = (len(graphs.ranks), 1)
    window = cut_into_steps(graphs, "window", (1,), start=np.full(shape, -_FOREVER), end=np.full(shape, _FOREVER))
    return _without_earlier_work(graphs, window)


def _on_main_thread(graphs: Graphs, rows: Array) -> list[Array]:
    """Return, by rank index, those of the rows that are on the rank's main thread."""
    nodes = graphs.nodes
    return nodes.split_by_rank(rows[nodes.lane[rows] == graphs.main_lanes[nodes.rank_index(rows)]])


def _numbered(starts: list[int], ends: list[int], numbers: Iterable[int] | None = None) -> Marks:
    numbers = numbers or range(1, len(ends) + 1)
    return {number: (start, end) for number, start, end in zip(numbers, starts, ends, strict=False)}


def _engine_marks(graphs: Graphs) -> list[Array]:
    """Return each rank's annotations of serving steps. Of two that are nested, the outer one marks the step.

    In speculative decoding, a step runs from one verification to the next, and holds the draft model's passes.
    """
    nodes = graphs.nodes
    rows = nodes.named(ENGINE_STEP)
    kinds = {step.kind for code in distinct(nodes.name[rows]).tolist() if (step := engine_step(nodes.names[code]))}
    if len(rows):
        rows = rows[~nodes.names_where(lambda name: is_draft(name, kinds))[nodes.name[rows]]]
    outermost = []
    for marks in _on_main_thread(graphs, rows):
        reach = np.maximum.accumulate(nodes.end(marks))
        outermost.append(marks[nodes.start[marks] >= np.append(0, reach[:-1])[: len(marks)]])
    return outermost


def _by_engine(graphs: Graphs) -> list[Marks]:
    """Return each rank's steps by a serving engine's annotations.

    An annotation may cover only the model's pass, so a step lasts until the next one, or until the profiler stops.
    """
    nodes = graphs.nodes
    by_rank = _engine_marks(graphs)
    if not all(map(len, by_rank)):
        return []
    pauses = nodes.split_by_rank(nodes.named(re.compile(re.escape(PROFILER_OFF))))
    marks = []
    for rows, rank_pauses in zip(by_rank, pauses, strict=True):
        starts = nodes.start[rows]
        stops = np.sort(np.concatenate([starts, nodes.start[rank_pauses], [_FOREVER]]))
        marks.append(_numbered(starts.tolist(), stops[stops.searchsorted(starts, "right")].tolist()))
    return marks


def _with_batches(graphs: Graphs, steps: Steps) -> Steps:
    """Add what the engine says of each step."""
    of_step: list[set[EngineStep | None]] = [set() for _ in steps.numbers]
    for row in np.concatenate(_engine_marks(graphs)).tolist():
        if steps.of_node[row] != NO_ROW:
            of_step[steps.of_node[row]].add(engine_step(graphs.nodes.name_of(row)))
    return replace(steps, batches=tuple(of_all_ranks(filter(None, batches)) for batches in of_step))


def _without_idling(graphs: Graphs, steps: Steps, notes: Notes) -> Steps:
    """End a step with its work, if no request goes on after it and the engine then does nothing for long."""
    nodes = graphs.nodes
    if graphs.computes_on_host.any():
        return steps

    def last_end(rows: Array) -> Array:
        rows = rows[steps.of_node[rows] != NO_ROW]
        latest: Array = steps.start.copy()
        np.maximum.at(latest, (nodes.rank_index(rows), steps.of_node[rows]), nodes.end(rows))
        return latest

    on_device = last_end(nodes.on_gpu)
    calls = nodes.with_role(Role.LAUNCH, Role.SYNC)
    calls = calls[nodes.start[calls] <= on_device[nodes.rank_index(calls), steps.of_node[calls]]]
    on_host = last_end(np.concatenate([calls, *_engine_marks(graphs)]))
    window_end = nodes.start[nodes.first[1:] - 1]
    quiet = (np.minimum(steps.end, window_end[:, None]) - np.maximum(on_host, on_device)).min(axis=0).clip(0)
    continues = np.array([batch.kind not in (PREFILL, IDLE) for batch in steps.batches])
    goes_on = np.append((continues & steps.follows_another.all(axis=0))[1:], False)
    usual = int(np.median(quiet[goes_on])) if goes_on.any() else 0
    idles = ~goes_on & (quiet > max(_LEAST_IDLE, _IDLE_FACTOR * usual))
    if not idles.any():
        return steps
    text = "microseconds in which the engine seems to wait for requests, from the step time"
    notes.count("left out", "engine_idle", text, int((quiet[idles] - usual).sum()) // 1000)
    return _cut_again(graphs, steps, np.where(idles, on_host + usual, steps.end))


def _by_profiler(graphs: Graphs) -> list[Marks]:
    """Return each rank's steps by its ProfilerStep records. A step lasts until the next record starts."""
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
    """Return the profiler's steps joined into iterations, or None if each is a whole iteration.

    An iteration has the number of its first step.
    """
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
    ("engine", _by_engine, ""),
    ("profiler", _by_profiler, ""),
    ("optimizer", _by_optimizer, "there is no ProfilerStep, so each step ends with its last optimizer step"),
    ("repetition", _by_repetition, "there is no ProfilerStep, so steps are told by the order of operators"),
]


def _shared_steps(graphs: Graphs, marks: list[Marks], notes: Notes) -> tuple[tuple[int, ...], Array]:
    """Return the numbers of the steps that all ranks have, and their starts and ends by rank index and step."""
    on_all_ranks = set(marks[0]).intersection(*marks)
    numbers = [number for number in marks[0] if number in on_all_ranks]
    if not numbers:
        notes.say("warning", "steps_differ", "the ranks have no step number in common; steps are paired in order")
        numbers = list(marks[0])[: min(map(len, marks))]
        marks = [dict(zip(numbers, rank_marks.values(), strict=False)) for rank_marks in marks]
    on_some_ranks = len(set().union(*marks)) - len(numbers)
    notes.count("left out", "steps_on_some_ranks", "steps that only some ranks have, from the step time", on_some_ranks)
    return tuple(numbers), np.array([[rank_marks[number] for number in numbers] for rank_marks in marks], np.int64)


def _whole_steps(graphs: Graphs, numbers: tuple[int, ...], times: Array, notes: Notes) -> tuple[tuple[int, ...], Array]:
    """Drop a first or a last step that the window cuts short."""
    nodes = graphs.nodes
    first_rank = nodes.by_rank[0]
    host_starts = np.sort(nodes.start[first_rank][nodes.on_host[first_rank]])
    node_counts = np.diff(np.searchsorted(host_starts, times[0]))[:, 0].tolist()
    first = 1 if _is_cut_short(node_counts[0], node_counts[1:]) else 0
    stop = len(numbers) - 1 if _is_cut_short(node_counts[-1], node_counts[:-1]) else len(numbers)
    whole_steps = numbers[first:stop]
    text = "steps that the window cuts short, from the step time"
    notes.count("left out", "partial_steps", text, len(numbers) - len(whole_steps))
    return whole_steps, times[:, first:stop]


def _without_unrecorded(graphs: Graphs, steps: Steps, notes: Notes) -> Steps:
    """Drop the last steps if they have the usual operators, and some rank lacks most of its kernels in them."""
    kernels = count_by_step(graphs, steps, graphs.computing)
    operators = count_by_step(graphs, steps, graphs.nodes.with_role(Role.OPERATOR))
    if kernels[:, -1].all():
        return steps
    kinds = kind_of_each_step(graphs, steps)
    first_alike = [kinds.index(kind) for kind in kinds]
    lacks_kernels = kernels < _LEAST_KERNELS * kernels[:, first_alike]
    has_usual_operators = operators >= _USUAL_OPERATORS * operators[:, first_alike]
    if steps.batches:  # whatever its kind, a step that has requests runs kernels
        lacks_kernels |= (kernels == 0) & (kernels[:, :1] > 0) & (np.array(kinds) != IDLE)
    is_unrecorded = (lacks_kernels & has_usual_operators).any(axis=0)
    count = int(np.flatnonzero(~is_unrecorded)[-1]) + 1
    if count == len(steps):
        return steps
    text = (
        f"the GPU's side of the trace ends early, as when CUPTI's buffer fills; steps from {steps.numbers[count]} on "
        "are left out of the step time. Trace fewer steps"
    )
    notes.say("warning", "device_trace_ends_early", text)
    return _cut_again(graphs, steps, steps.end[:, :count])


def _without_earlier_work(graphs: Graphs, steps: Steps) -> Steps:
    """Record the waits for work from before the profile, which are no part of a step.

    They also show that the step before did not drain the device. So a device sync that ends the only step belongs to
    the end of the profile.
    """
    waits = waits_for_earlier_work(graphs)
    if len(waits) and len(steps) == 1:
        nodes = graphs.nodes
        end = steps.end.copy()
        events = rows_where(nodes.on_host & (steps.of_node == 0) & ~is_any_of(nodes.role, *FILLERS))
        for index, rows in enumerate(_on_main_thread(graphs, events)):
            if len(rows) and is_device_sync(nodes.name_of(rows[-1])):
                end[index] = nodes.start[rows[-1]]
        steps = _cut_again(graphs, steps, end)
    return replace(steps, earlier_waits=waits)


def _cut_again(graphs: Graphs, steps: Steps, end: Array) -> Steps:
    """Return the first steps with other ends. `end` has a column for each that stays."""
    count = end.shape[1]
    shorter = cut_into_steps(graphs, steps.marked_by, steps.numbers[:count], steps.start[:, :count], end)
    return replace(shorter, batches=steps.batches[:count])


def _is_cut_short(size: int, others: list[int]) -> bool:
    """Tell whether a last step is nearly empty, as when the profiler stops just after step()."""
    return bool(others) and size < _LEAST_OF_A_STEP * median(others)


def cut_into_steps(graphs: Graphs, marked_by: str, numbers: tuple[int, ...], start: Array, end: Array) -> Steps:
    """Assign each node to its step. `start` and `end` are the steps' times on the host, by rank index and step."""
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
