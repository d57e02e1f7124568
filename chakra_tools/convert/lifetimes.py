"""A rank's memory, from when the execution trace first and last shows each storage."""

from __future__ import annotations

import re
from collections import Counter
from functools import lru_cache
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from chakra_tools.link.model import LinkedTrace
from chakra_tools.model.record_names import BACKWARD_PREFIX
from chakra_tools.records import ACTIVATIONS, GRADIENTS, MEMORY_PARTS, OPTIMIZER_STATE, WEIGHTS, Memory, thinned
from chakra_tools.traces.events import HostEvent

_FORWARD, _BACKWARD, _OPTIMIZER, _ACCUMULATION = 1, 2, 4, 8
_TENSOR = rb'\[\d+, ?([1-9]\d{0,19}), ?(\d{1,14}, ?\d{1,14}, ?\d\d?), ?"%s'  # its storage and its extent
_ON_HOST, _ON_DEVICE = re.compile(_TENSOR % rb'cpu"'), re.compile(_TENSOR % rb'(?!cpu|meta|")')
# They touch no memory that their callers and users do not, and an expanded view would overcount it.
_VIEWS = re.compile(
    r"aten::(as_strided|_?(unsafe_)?view|_reshape_alias|t|transpose|permute|(un)?squeeze|expand|detach|select|slice|narrow)$"
)
_LARGEST = (1 << 60) - 1


class _Life(Struct, gc=False):
    born: int  # an event's index; -1 for a storage from before the trace
    last: int
    size: int
    phases: int
    promised_until: int  # an operator's children make its result before it returns it

    def part(self, born_in: int) -> str:
        if self.born >= 0:
            is_gradient = self.phases & _BACKWARD and self.phases & (_OPTIMIZER | _ACCUMULATION)
            return OPTIMIZER_STATE if born_in & _OPTIMIZER else GRADIENTS if is_gradient else ACTIVATIONS
        if self.phases & _FORWARD:
            return WEIGHTS
        return GRADIENTS if self.phases & _BACKWARD else OPTIMIZER_STATE


def memory_of(trace: LinkedTrace) -> Memory | None:
    """What was recorded outranks the estimate, which can still tell its parts."""
    recorded = trace.memory
    if not trace.matching.matched or (recorded and (recorded.parts or recorded.is_partial)):
        return recorded
    estimate = _estimate(trace.events, _ON_DEVICE if trace.work else _ON_HOST)
    if not (recorded and estimate):
        return recorded or estimate
    lasting = {part: size for part, size in estimate.parts.items() if part != ACTIVATIONS}
    rest = recorded.peak - sum(lasting.values())
    return replace(recorded, parts=lasting | {ACTIVATIONS: rest}) if rest >= 0 else recorded


def _estimate(events: list[HostEvent], tensor: re.Pattern[bytes]) -> Memory | None:
    phases = _phases(events)
    lives = _lives(events, phases, tensor)
    if not lives:
        return None
    growth = [0] * (len(events) + 1)
    for life in lives:
        if life.born < 0:
            life.last = len(events) - 1
        growth[max(0, life.born)] += life.size
        growth[life.last + 1] -= life.size
    totals = list(accumulate(growth[:-1]))
    if (peak := max(totals)) > _LARGEST:
        return None
    at, parts = totals.index(peak), Counter[str]()
    for life in lives:
        if life.born <= at <= life.last:
            parts[life.part(phases[life.born])] += life.size
    curve = thinned([(index, total) for index, total in enumerate(totals) if growth[index]] or [(0, peak)])
    return Memory("lifetimes", peak, curve, {part: parts[part] for part in MEMORY_PARTS if parts[part]})


def _phases(events: list[HostEvent]) -> list[int]:
    found = [_FORWARD] * (len(events) + 1)  # the last stands for no parent
    own = {name: _phase_named(name) for name in {event.name for event in events}}
    for index, event in enumerate(events):
        found[index] = own[event.name] or found[event.parent]
    return found


def _phase_named(name: str) -> int:
    if "AccumulateGrad" in name:
        return _BACKWARD | _ACCUMULATION
    return _BACKWARD if name.startswith(BACKWARD_PREFIX) else _OPTIMIZER if name.startswith("Optimizer.") else 0


def _lives(events: list[HostEvent], phases: list[int], tensor: re.Pattern[bytes]) -> list[_Life]:
    """Ids are reused, so a result that is none of its operator's inputs starts a new life."""
    current: dict[bytes, _Life] = {}
    lives, skipped, find = [], set(filter(_VIEWS.match, {event.name for event in events})), tensor.findall
    for index, event in enumerate(events):
        if (operator := event.operator) is None or not operator.id or event.name in skipped:
            continue
        for storage, extent in find(operator.inputs):
            if (life := current.get(storage)) is None:
                life = current[storage] = _Life(-1, index, 0, 0, 0)
                lives.append(life)
            if life.born < 0 and (size := _bytes_up_to(extent)) > life.size:
                life.size = size
            life.last = index
            life.phases |= phases[index]
        for storage, extent in find(operator.outputs):
            life = current.get(storage)
            if life is None or (life.last != index and life.promised_until < event.end):
                life = current[storage] = _Life(index, index, 0, phases[index], event.end)
                lives.append(life)
            life.last = index
            if (size := _bytes_up_to(extent)) > life.size:
                life.size = size
    return lives


@lru_cache(maxsize=1 << 14)
def _bytes_up_to(extent: bytes) -> int:
    offset, elements, item_size = map(int, extent.split(b","))
    return (offset + elements) * item_size
