"""Pass quickly through an evaluation before training, which can call one compiled graph for hundreds of batches.

The graph's first calls are run. Later ones repeat the kernels and the allocations of those, so the peak is the same.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import _disable_current_modes

from chakra_tools.dryrun.recorded import RecordedEvent
from chakra_tools.dryrun.worker.event_log import Log
from chakra_tools.dryrun.worker.layouts import TensorLayout, blank
from chakra_tools.dryrun.worker.storages import Change, Life

Run = Callable[[list[Any]], Any]


class _Effects(NamedTuple):
    events: list[RecordedEvent]
    changes: list[Change]
    outputs: dict[Life, tuple[TensorLayout, torch.device]]


class RepeatedGraph:
    """A pure graph, which is repeated instead of run for as long as `awaits_training` holds."""

    def __init__(self, log: Log, run: Run, awaits_training: Callable[[], bool]) -> None:
        self._log = log
        self._run = run
        self._awaits_training = awaits_training
        self._effects: dict[object, _Effects | None] = {}  # by the inputs; None after the first call

    def __call__(self, inputs: list[Any]) -> Any:
        log = self._log
        if not self._awaits_training() or not log.is_on or log.is_capturing or log.is_muted or log.fusion:
            return self._run(inputs)
        key = (log.current.number, *map(self._describe, inputs))
        if effects := self._effects.get(key):
            inputs.clear()
            return self._repeat(effects)

        is_first = key not in self._effects  # it may also wait for what came before
        first_event = len(log.events)
        first_change = len(log.storages.changes or ())
        last_storage = log.storages.last_number
        outputs = self._run(inputs)
        changes = (log.storages.changes or [])[first_change:]
        effects = self._effects_of(log.events[first_event:], changes, outputs, last_storage)
        self._effects[key] = None if is_first else effects
        return outputs

    def _describe(self, value: Any) -> object:
        if not isinstance(value, torch.Tensor):
            return value
        life = self._log.storages.life_of(value)
        return value.shape, value.stride(), value.dtype, value.device, life.is_known, life.pending

    def _effects_of(
        self, events: list[RecordedEvent], changes: list[Change], outputs: Any, last_storage: int
    ) -> _Effects | None:
        """Return what a call did, or None if it did more than to launch kernels and to make unknown tensors."""
        stream = self._log.current.number
        if any(event.collective or event.after or event.stream != stream for event in events):
            return None
        if not all(type(output) is torch.Tensor and not output.storage_offset() for output in outputs):
            return None
        layouts = {
            self._log.storages.life_of(output): (
                TensorLayout(output.shape, output.stride(), output.dtype),
                output.device,
            )
            for output in outputs
        }
        lives = {change.life for change in changes}
        if len(layouts) < len(outputs) or any(life.is_known or life.is_flag or life.is_filled for life in layouts):
            return None
        if {life for life in lives if life.size} != set(layouts) or any(life.number <= last_storage for life in lives):
            return None
        return _Effects(events, changes, layouts)

    def _repeat(self, effects: _Effects) -> list[torch.Tensor]:
        log = self._log
        with _disable_current_modes():
            outputs = [blank(*output) for output in effects.outputs.values()]
        lives = {
            life: log.storages.new_life(output, is_known=False, takes_memory=False)
            for life, output in zip(effects.outputs, outputs, strict=True)
        }
        for event in effects.events:
            log.launch(log.add_copy(replace(event)), log.current)
        for change in effects.changes:
            life = lives.get(change.life) or lives.setdefault(change.life, Life(change.life.number))
            log.storages.resize(life, life.size + change.growth)
        return outputs
