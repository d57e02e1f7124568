"""Find the script's steps while it runs, and stop it once the ones to record are over."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import torch
from msgspec.structs import replace

from chakra_tools.dryrun.messages import Script
from chakra_tools.dryrun.recorded import NO_EVENT, RecordedEvent
from chakra_tools.dryrun.worker.calls import Dispatch
from chakra_tools.dryrun.worker.event_log import Log
from chakra_tools.dryrun.worker.source_lines import current_line
from chakra_tools.dryrun.worker.storages import MemoryUse
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.operator_cost import has_flop_formula
from chakra_tools.job.kinds import STEP_PREFIX
from chakra_tools.records import Memory
from chakra_tools.text import size

_USUAL_STEPS = 2
_MOST_UNLIKE_STEPS = 10
_PATIENCE = 8  # updates, before an optimizer that does not step is given up on
_REPEATS_WITHOUT_OPTIMIZER = 5
_MOST_PASSES_UNSTEPPED = 1024
_HAND_OUT_WEIGHTS = {"scatter", "broadcast"}

_PEAK_WORTH_A_NOTE = 1.01  # times that of the steps


class Bound(NamedTuple):
    """The start of a step."""

    number: int  # of the steps before it
    event: int
    change: int  # of the memory


class _Recurrence:
    """Something that the script's outermost code does again and again."""

    def __init__(self) -> None:
        self.bounds: list[Bound] = []
        self.line = ""


class StepMarker:
    """`capture` marks the steps if the script uses it. Otherwise the optimizers do, or else what repeats."""

    def __init__(
        self,
        log: Log,
        script: Script,
        waits_for_capture: bool,
        finish: Callable[[list[Bound]], NoReturn],
        on_step: Callable[[], None],
        on_unsettled: Callable[[int], None],
        on_cpu_only: Callable[[], None],
    ) -> None:
        self.log = log
        self.skip = script.skip
        self.count = script.steps
        self.number = 0  # of the step that is running
        self._finish = finish
        self._on_step = on_step
        self._on_unsettled = on_unsettled
        self._earliest = script.earliest_step
        self._on_cpu_only = on_cpu_only
        self._waits_for_capture = waits_for_capture
        self._captured: list[Bound] | None = None

        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stepped: dict[int, int] = {}  # by id: how often each optimizer has stepped since the last bound
        self._ever_stepped: set[int] = set()
        self._has_new_pass = False
        self._updates: list[Bound] = []
        self.first_pass: Bound | None = None
        self._backward_passes = 0
        self._was_in_backward = False
        self._autograd_nodes = 0  # that had been made at the last optimizer step
        self.stepped_in_graph: list[Any] | None = None  # while a CUDA graph is captured

        self._recurrences: dict[Hashable, _Recurrence] = defaultdict(_Recurrence)
        self._last_storage_at: dict[Hashable, int] = {}
        log.is_on = True
        log.storages.begin()

    def _bound(self, number: int) -> Bound:
        return Bound(number, len(self.log.events), len(self.log.storages.changes or ()))

    # By `capture`

    def begin_capture(self, skip: int, count: int | None) -> None:
        self.skip = skip if self.skip is None else self.skip
        self.count = self.count or count
        self._waits_for_capture = True
        self._captured = [self._bound(0)]
        self._updates.clear()
        self._ever_stepped.clear()
        self.number = 0
        self._record_if_needed()
        self._on_step()

    def _record_if_needed(self) -> None:
        """Turn recording on, unless this step is surely skipped.

        Without a count, the optimizers may yet mark other steps than `capture` does.
        """
        self.log.switch(self.count is None or self.number >= (self.skip or 0))

    def end_captured_step(self) -> None:
        assert self._captured is not None and self.skip is not None
        self.number += 1
        self._record_if_needed()
        self._captured.append(self._bound(self.number))
        self._on_step()
        if not self._waits_for_capture or self.number != self.skip + (self.count or _USUAL_STEPS):
            return
        recorded = self._captured[self.skip :]
        steps_with_update = sum(bound.event > recorded[0].event for bound in self._updates)
        if self.count is None and self._optimizers and steps_with_update < _USUAL_STEPS:
            self._waits_for_capture = False  # it accumulates gradients, so its optimizers mark the steps
            return
        if self.count is None:
            text = f"steps after the first {_USUAL_STEPS}; capture's `steps` chooses"
            self.log.notes.say("left out", "later_steps", text)
        self._end(recorded)

    def end_capture(self) -> NoReturn:
        assert self._captured is not None and self.skip is not None
        if not self._waits_for_capture and self._updates:
            self.end_script()
        recorded = self._captured[self.skip :]
        if recorded and self._computes(recorded[-1], self._bound(0)):  # the block ended within a step
            recorded.append(self._bound(self.number + 1))
        if len(recorded) < 2 or not self._computes(recorded[0], recorded[-1]):
            raise ChakraError(
                f"nothing was computed after capture's {self.skip} skipped steps", "Run more steps, or skip fewer."
            )
        self._end(recorded)

    # By the optimizers

    def note_optimizer(self, optimizer: Any) -> None:
        self._optimizers[id(optimizer)] = optimizer

    def awaits_training(self) -> bool:
        """Tell whether the script has an optimizer and has not begun to train, and no step so early is asked for."""
        has_begun = self._backward_passes or self._ever_stepped or self._captured is not None
        return bool(self._optimizers) and not has_begun and self.skip != 0

    def after_optimizer_step(self, optimizer: Any) -> None:
        """Count an optimizer's step, and end the training step once each optimizer has stepped."""
        if self.stepped_in_graph is not None:
            self.stepped_in_graph.append(optimizer)
            return
        self._ever_stepped.add(id(optimizer))
        if (autograd_nodes := torch.autograd._get_sequence_nr()) != self._autograd_nodes:
            self._autograd_nodes = autograd_nodes
            self._note_pass(is_backward=False)  # which may have had neither a module nor a matmul
        if not self._has_new_pass and not self._stepped:  # it steps again, for other parameters
            return
        self._stepped[id(optimizer)] = self._stepped.get(id(optimizer), 0) + (1 if self._has_new_pass else 0)
        self._has_new_pass = False
        has_waited = max(self._stepped.values()) >= _PATIENCE
        if has_waited:
            self._give_up_on_idle_optimizers()
        if any(key not in self._stepped for key in self._optimizers):
            return
        self._stepped.clear()
        self._updates.append(self._bound(len(self._updates) + 1))
        if self._captured is None:
            self.number = len(self._updates)
            self._on_step()
        if not self._waits_for_capture:
            self._end_if_enough(self._updates)

    def _give_up_on_idle_optimizers(self) -> None:
        for key, optimizer in list(self._optimizers.items()):
            if key not in self._stepped:
                del self._optimizers[key]
                self._warn_never_ran(optimizer)

    def _warn_never_ran(self, optimizer: Any) -> None:
        text = f"the script's {type(optimizer).__name__} never stepped, so its time and its state are missing"
        self.log.notes.say("warning", "optimizer_never_ran", text)

    def _end_if_enough(self, bounds: list[Bound]) -> None:
        """End the run if enough steps are recorded. `bounds` are the ends of the steps so far."""
        if self._captured is None and (self.skip is not None or self.count is not None):
            skip = 1 if self.skip is None else self.skip
            if self.first_pass and bounds[-1].number == skip + (self.count or _USUAL_STEPS):
                self._end([self.first_pass, *bounds][skip:])
            return
        if len(bounds) < 3 or bounds[-3].number < self._earliest:
            return
        first, second = (self._outline(*pair) for pair in pairwise(bounds[-3:]))
        if first == second:
            self._end(bounds[-3:])
        if [name for name, *_ in first] == [name for name, *_ in second] and len(bounds) > 3:
            self.log.notes.say(
                "warning", "shapes_vary", "the shapes differ from step to step; --skip and --steps choose others"
            )
            self._end(bounds[-3:])
        if len(bounds) > _MOST_UNLIKE_STEPS:
            text = f"no two of the first {len(bounds)} steps are alike; --skip and --steps choose others"
            self.log.notes.say("warning", "steps_unlike", text)
            self._end(bounds[-3:])
        self._on_unsettled(bounds[-2].number)

    # By what repeats

    def before_outermost_module(self, module: Any) -> None:
        if torch._C._current_autograd_node() is None:
            self._note_pass(is_backward=False)
            self._recur(id(module))

    def before_operator(self, call: Dispatch) -> None:
        """Call it for matmuls and their like, and for collectives."""
        is_backward = torch._C._current_autograd_node() is not None
        if is_backward and not self.log.storages.cpu_is_gpu and not self.log.storages.peak:
            self._on_cpu_only()
        if is_backward or (call.traits.is_arithmetic and not self.log.modules):
            self._note_pass(is_backward)
        if is_backward or self.log.modules or self._updates or not call.inputs:
            return
        # A loop over layers has the same line each time, but other weights.
        line = (current_line(), call.traits.name)
        oldest = min(self.log.storages.life_of(tensor).number for tensor in call.inputs)
        is_fresh = oldest > self._last_storage_at.get(line, oldest)
        self._last_storage_at[line] = self.log.storages.last_number
        self._recur((line, None if is_fresh else oldest))

    def _note_pass(self, is_backward: bool) -> None:
        self.first_pass = self.first_pass or self._bound(0)
        self._has_new_pass = True
        if is_backward and not self._was_in_backward:
            self._backward_passes += 1
        self._was_in_backward = is_backward

    def _recur(self, key: Hashable) -> None:
        if self._updates or self._captured is not None or self.log.is_capturing:
            return
        recurrence = self._recurrences[key]
        bounds = recurrence.bounds
        bounds.append(self._bound(len(bounds)))
        recurrence.line = recurrence.line or current_line()
        expects_optimizer = self._optimizers and self._backward_passes < _MOST_PASSES_UNSTEPPED
        if expects_optimizer or self._waits_for_capture:
            return
        if self.skip is not None or self.count is not None:
            skip = 1 if self.skip is None else self.skip
            if len(bounds) > skip + (self.count or _USUAL_STEPS) and self._computes_matmuls(bounds[-2]):
                self._end_loop(recurrence, bounds[skip:])
        elif len(bounds) > _REPEATS_WITHOUT_OPTIMIZER and self._computes_matmuls(bounds[-2]):
            first, second = ([name for name, *_ in self._outline(*pair)] for pair in pairwise(bounds[-3:]))
            if bounds[-3].number < self._earliest:
                return
            if first == second:
                self._end_loop(recurrence, bounds[-3:])
            if self._earliest > _MOST_UNLIKE_STEPS:
                text = "no two steps are alike on all ranks; --skip and --steps choose others"
                self.log.notes.say("warning", "steps_unlike", text)
                self._end_loop(recurrence, bounds[-3:])

    def _end_loop(self, recurrence: _Recurrence, bounds: list[Bound]) -> NoReturn:
        text = f"no optimizer stepped, so a step is one round of the loop around {recurrence.line}"
        self.log.notes.say("warning", "no_optimizer", text)
        self._end(bounds)

    # The end

    def end_script(self) -> NoReturn:
        """End the recording with the last whole step, when the script ends before two steps were alike."""
        bounds = [self.first_pass, *self._updates] if self.first_pass else []
        if len(bounds) > 1:
            if self.skip is not None and self._captured is None:
                if len(bounds) < self.skip + 2:
                    raise ChakraError(f"it ran only {len(bounds) - 1} steps, and --skip is {self.skip}", "Skip fewer.")
                self._end(bounds[self.skip :])
            text = f"the script ended after {len(bounds) - 1} steps, before two were alike; its last one is recorded"
            self.log.notes.say("warning", "few_steps", text)
            self._end(bounds[-2:])
        loops = [
            loop for loop in self._recurrences.values() if len(loop.bounds) > 1 and self._computes(*loop.bounds[-2:])
        ]
        if not loops:
            advice = "Let it run three steps or more, or mark them with chakra_tools.capture."
            if self.first_pass is None:
                advice += " If it only starts another program, as a launcher does, name that program's script instead."
            raise ChakraError("it ended with no optimizer step, and nothing in it repeats", advice)
        longest = max(loops, key=lambda loop: loop.bounds[-1].event - loop.bounds[0].event)
        self._end_loop(longest, longest.bounds[-2:])

    def _end(self, bounds: list[Bound]) -> NoReturn:
        if not bounds[0].number:
            text = "the first step, in which optimizers and buckets are set up, is recorded; skip one"
            self.log.notes.say("warning", "first_step_recorded", text)
        for key, optimizer in self._optimizers.items():
            if key not in self._ever_stepped:
                self._warn_never_ran(optimizer)
        self._finish(bounds)

    def _outline(self, start: Bound, end: Bound) -> list[tuple[str, int, int]]:
        events = self.log.events[start.event : end.event]
        return [
            (event.name, event.info_index, event.collective.bytes if event.collective else 0)
            for event in events
            if event.stream is not None
        ]

    def _computes(self, start: Bound, end: Bound) -> bool:
        return any(event.info_index >= 0 for event in self.log.events[start.event : end.event])

    def _computes_matmuls(self, since: Bound) -> bool:
        """Tell whether any matmul has run since then.

        Collectives count too, but for those with which DTensor and DDP hand out the weights, one after another.
        """
        events = self.log.events[since.event :]
        kinds = {event.collective.kind for event in events if event.collective}
        return bool(kinds - _HAND_OUT_WEIGHTS) or any(has_flop_formula(event.name) for event in events)


# Cut the recorded steps out of a rank's log.


def cut_out(log: Log, bounds: list[Bound], since: int, capacity: int | None) -> tuple[list[RecordedEvent], Memory]:
    """Return the events between the bounds, each step's under a ProfilerStep, and the memory from change `since` on."""
    first = bounds[0].event
    events: list[RecordedEvent] = []
    new_index: list[int] = []  # for each event from the first on

    tails = {event.stream: index for index, event in enumerate(log.events[:first]) if event.stream is not None}
    stream_of_tail = {index: stream for stream, index in tails.items()}

    def renumbered(indexes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple([new_index[index - first] for index in indexes if index >= first])

    for start, end in pairwise(bounds):
        step = len(events)
        events.append(RecordedEvent(f"{STEP_PREFIX}{start.number}", NO_EVENT))
        for event in log.events[start.event : end.event]:
            new_index.append(len(events))
            parent = new_index[event.parent - first] if event.parent >= start.event else step
            awaits = None if event.awaits is None else renumbered(event.awaits)
            events.append(replace(event, parent=parent, after=renumbered(event.after), awaits=awaits))
            if len(bounds) == 2 and (event.after or event.awaits):  # a later step would show these waits itself
                awaited = (*event.after, *(event.awaits or ()))
                events[-1].streams_before = tuple(stream_of_tail[index] for index in awaited if index in stream_of_tail)

    def event_of(logged: int) -> int:
        return new_index[min(max(0, logged - first), len(new_index) - 1)] if new_index else 0

    use = log.storages.memory(range(bounds[0].change, bounds[-1].change), since, event_of, capacity)
    _note_memory(log, use)
    return events, use.memory


def _note_memory(log: Log, use: MemoryUse) -> None:
    if use.memory.peak > _PEAK_WORTH_A_NOTE * use.step_peak:
        when = "before" if use.is_peak_early else "after"
        text = f"a peak of {size(use.memory.peak)} comes {when} the recorded steps, which take {size(use.step_peak)}"
        log.notes.say("inferred", "peak_outside_steps", text)
    options = dict.fromkeys(option for settings in log.storages.settings.values() for option in settings.not_modelled)
    if options and use.memory.reserved is not None:
        text = f"the allocator's {', '.join(options)}, from the memory that it reserves"
        log.notes.say("left out", "allocator_settings", text)
