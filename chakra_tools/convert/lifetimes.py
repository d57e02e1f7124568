"""A rank's memory, from when the execution trace first and last shows each storage."""

from __future__ import annotations

import re
from collections import Counter
from functools import lru_cache
from itertools import accumulate, compress

from msgspec import Struct
from msgspec.structs import replace

from chakra_tools.link.model import LinkedTrace
from chakra_tools.model.record_names import BACKWARD_PREFIX
from chakra_tools.records import ACTIVATIONS, GRADIENTS, MEMORY_PARTS, OPTIMIZER_STATE, WEIGHTS, Memory, thinned
from chakra_tools.traces.events import HostEvent

_FORWARD = 1
_BACKWARD = 2
_OPTIMIZER = 4
_ACCUMULATION = 8
_TENSOR = rb'\[\d+, ?([1-9]\d{0,19}), ?(\d{1,14}, ?\d{1,14}, ?\d\d?), ?"%s'  # its storage and its extent
_ON_HOST = re.compile(_TENSOR % rb'cpu"')
_ON_DEVICE = re.compile(_TENSOR % rb'(?!cpu|meta|")')
# They touch no memory that their callers and users do not, and an expanded view would overcount it.
_VIEWS = re.compile(
    r"aten::(as_strided|_?(unsafe_)?view|_reshape_alias|t|transpose|permute|(un)?squeeze|expand|detach|select|slice|narrow)$"
)
_LARGEST = (1 << 60) - 1
_BEFORE_THE_TRACE = -1


class _Lifetime(Struct, gc=False):
    born: int  # an event's index
    last: int = 0
    size: int = 0
    phases: int = 0  # in which it was used
    promised_until: int = 0  # an operator's children make its result before it returns it

    def part(self, phase_of_birth: int) -> str:
        """Tell which of the MEMORY_PARTS it is, from when it was made and used."""
        if self.born == _BEFORE_THE_TRACE:
            if self.phases & _FORWARD:
                return WEIGHTS
            return GRADIENTS if self.phases & _BACKWARD else OPTIMIZER_STATE
        if phase_of_birth & _OPTIMIZER:
            return OPTIMIZER_STATE
        is_gradient = self.phases & _BACKWARD and self.phases & (_OPTIMIZER | _ACCUMULATION)
        return GRADIENTS if is_gradient else ACTIVATIONS


def memory_of(trace: LinkedTrace) -> Memory | None:
    """Prefer Kineto's memory events to the estimate. The estimate can still tell what the peak is made of."""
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
    lifetimes = _lifetimes(events, phases, tensor)
    if not lifetimes:
        return None
    growth = [0] * (len(events) + 1)
    for lifetime in lifetimes:
        if lifetime.born == _BEFORE_THE_TRACE:  # it is taken to outlive the trace too
            lifetime.last = len(events) - 1
        growth[max(0, lifetime.born)] += lifetime.size
        growth[lifetime.last + 1] -= lifetime.size
    totals = list(accumulate(growth[:-1]))
    peak = max(totals)
    if peak > _LARGEST:
        return None

    peak_index = totals.index(peak)
    parts: Counter[str] = Counter()
    for lifetime in lifetimes:
        if lifetime.born <= peak_index <= lifetime.last:
            parts[lifetime.part(phases[lifetime.born])] += lifetime.size
    changes = list(compress(enumerate(totals), growth))
    curve = thinned(changes or [(0, peak)])
    return Memory("lifetimes", peak, curve, {part: parts[part] for part in MEMORY_PARTS if parts[part]})


def _phases(events: list[HostEvent]) -> list[int]:
    """Return each event's phase, as bits. An event with no phase of its own has its parent's."""
    phases = [_FORWARD] * (len(events) + 1)  # the last stands for no parent
    phase_of_name = {name: _phase_named(name) for name in {event.name for event in events}}
    for index, event in enumerate(events):
        phases[index] = phase_of_name[event.name] or phases[event.parent]
    return phases


def _phase_named(name: str) -> int:
    if "AccumulateGrad" in name:
        return _BACKWARD | _ACCUMULATION
    if name.startswith(BACKWARD_PREFIX):
        return _BACKWARD
    return _OPTIMIZER if name.startswith("Optimizer.") else 0


def _lifetimes(events: list[HostEvent], phases: list[int], tensor: re.Pattern[bytes]) -> list[_Lifetime]:
    """Storage ids are reused, so a result that is none of its operator's inputs starts a new lifetime."""
    current: dict[bytes, _Lifetime] = {}  # by storage id
    lifetimes = []
    views = set(filter(_VIEWS.match, {event.name for event in events}))
    for index, event in enumerate(events):
        operator = event.operator
        if operator is None or not operator.id or event.name in views:
            continue
        for storage, extent in tensor.findall(operator.inputs):
            lifetime = current.get(storage)
            if lifetime is None:
                lifetime = _Lifetime(born=_BEFORE_THE_TRACE)
                current[storage] = lifetime
                lifetimes.append(lifetime)
            if lifetime.born == _BEFORE_THE_TRACE and (size := _bytes_up_to(extent)) > lifetime.size:
                lifetime.size = size
            lifetime.last = index
            lifetime.phases |= phases[index]
        for storage, extent in tensor.findall(operator.outputs):
            lifetime = current.get(storage)
            if lifetime is None or (lifetime.last != index and lifetime.promised_until < event.end):
                lifetime = _Lifetime(index)
                lifetime.phases = phases[index]
                lifetime.promised_until = event.end
                current[storage] = lifetime
                lifetimes.append(lifetime)
            lifetime.last = index
            if (size := _bytes_up_to(extent)) > lifetime.size:
                lifetime.size = size
    return lifetimes


@lru_cache(maxsize=1 << 14)
def _bytes_up_to(extent: bytes) -> int:
    offset, elements, item_size = map(int, extent.split(b","))
    return (offset + elements) * item_size
