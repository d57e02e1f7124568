"""What the edits of precision share: the types of a step's arithmetic, and the casts between its calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import count

from chakra_tools.kernels.attention_backends import attention_named, default_order
from chakra_tools.kernels.catalogue import arithmetic_of
from chakra_tools.model.kinds import LAUNCH, STALL, STREAM_WAIT
from chakra_tools.model_edits.operands import Operand
from chakra_tools.model_edits.parameters import (
    calls_on_activations,
)
from chakra_tools.model_edits.retiming import Elementwise, Retimer, operator_with_the_cost
from chakra_tools.model_edits.step import FUSED, Call, Event, Link, RankStep, events_of, last_kernel, main_stream
from chakra_tools.notes import Notes
from chakra_tools.records import Operator

_FIRST_NEW_STORAGE = 1 << 40
_KNOWN_OPERATORS = ("aten::", "c10d::", "_c10d_functional::", FUSED)
CAST = "aten::_to_copy"


def arithmetic_dtypes(steps: Iterable[RankStep]) -> Counter[str]:
    """Return the time of matmuls, convolutions and attention by their type."""
    times: Counter[str] = Counter()
    for step in steps:
        for kernel in events_of(step.calls):
            if dtype := dtype_of(kernel):
                times["float32" if dtype == "tf32" else dtype] += round(kernel.work)
    return times


def dtype_of(kernel: Event) -> str | None:
    """Return None for all but a kernel that multiplies."""
    if not kernel.computes or kernel.kernel is None:
        return None
    arithmetic = arithmetic_of(kernel.name, kernel.kernel.family, kernel.kernel.dtype)
    return arithmetic.dtype if arithmetic else None


def key_of(operand: Operand) -> int:
    """Where a trace has no storages, a tensor is taken for the last one of its size."""
    return operand.storage or -operand.elements


class Caster:
    """Goes through a step's calls, rewrites their tensors, and puts casts between them."""

    def __init__(self, step: RankStep, retimer: Retimer, notes: Notes) -> None:
        self._step = step
        self._retimer = retimer
        self._notes = notes
        self._elementwise = Elementwise(step, retimer)
        self._new_storages = count(_FIRST_NEW_STORAGE)
        self._copies: dict[int, int] = {}  # by key: the storage of its cast, which backward uses again
        self._calls: list[Call] = []
        self._stream = main_stream(step.calls)

    def run(self) -> None:
        on_activations = set(calls_on_activations(self._step.calls))
        for call in self._step.calls:
            if call in on_activations and call.head.name.startswith(_KNOWN_OPERATORS):
                self._change(call)
            else:
                self._leave(call)
        self._step.calls = self._calls

    def _change(self, call: Call) -> None:
        raise NotImplementedError

    def _leave(self, call: Call) -> None:
        self._calls.append(call)
        if any(dtype_of(kernel) in ("float32", "tf32") for kernel in call.events) and call.phase != "optimizer":
            text = (
                "matmuls, convolutions and attentions of operators that autocast does not know, which keep their type"
            )
            self._notes.count("left out", "dtype_kept", text)

    def _add_before(self, call: Call, name: str, source: Operand, results: list[Operand]) -> None:
        """The first of them takes over what the call's kernels waited for."""
        kernels = [event for event in call.events if not event.on_host]
        stream = next((kernel for kernel in kernels if kernel.computes), None)
        if call.comm_events() and (stream := last_kernel(self._calls, self._stream)):
            added = self._elementwise.call(name, [source], results, call, stream)
            kernels[0].links += (Link(added.events[-1], STREAM_WAIT),)
            self._calls.append(added)
            return
        if stream is None:
            return
        added = self._elementwise.call(name, [source], results, call, stream)
        first = kernels[0]
        waits = tuple(link for link in first.links if link.kind != LAUNCH and link.source not in call.events)
        if first.role != STALL and first.lane == stream.lane:
            first.links = tuple(link for link in first.links if link not in waits)
        added.events[-1].links += waits
        self._calls.append(added)

    def _cast_before(self, call: Call, source: Operand, result: Operand) -> None:
        result = result._replace(storage=next(self._new_storages) if source.storage else 0)
        self._add_before(call, CAST, source, [result])
        self._copies[key_of(source)] = result.storage

    def _forget(self, outputs: list[Operand]) -> None:
        for output in outputs:
            self._copies.pop(key_of(output), None)

    def _run_in(self, call: Call, operators: dict[Event, Operator], dtype: str) -> None:
        """Give the call's events their new operators, and its arithmetic the new type."""
        others = Call([], call.phase)
        for event in call.events:
            owner = operator_with_the_cost(event.parent)
            if dtype_of(event) and owner and owner.operator:
                name = self._kernel_name(event, owner, dtype)
                self._retimer.change_arithmetic(event, owner, operators.get(owner, owner.operator), dtype, name)
            else:
                others.events.append(event)
        self._retimer.change_operators(self._step, [others], operators)

    def _kernel_name(self, kernel: Event, owner: Event, dtype: str) -> str:
        assert kernel.kernel
        name = owner.name.rpartition("::")[2]
        if kernel.kernel.family == "attention":  # in 16 bits, PyTorch has faster backends
            backend = default_order(self._retimer.gpu.capability)[0]
            name = f"{backend}_attention{'_backward' if attention_named(kernel.name).is_backward else ''}"
        return f"{name} ({dtype})"
