"""The events of the recorded steps: how they nest, where they come from, and what waits for what."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterable
from typing import Any

import torch

from chakra_tools.dryrun.recorded import NO_EVENT, RecordedEvent
from chakra_tools.dryrun.worker.calls import Dispatch
from chakra_tools.dryrun.worker.fusion import FusedKernel
from chakra_tools.dryrun.worker.operators import OperatorTable
from chakra_tools.dryrun.worker.source_lines import current_line
from chakra_tools.dryrun.worker.storages import Storages
from chakra_tools.hardware.host_costs import Launcher
from chakra_tools.notes import Notes

_BACKWARD = "autograd::engine::evaluate_function: "
_MODULES_NAMED = 2


class LoggedStream:
    def __init__(self, number: int, is_unseen: bool = False) -> None:
        self.number = number
        self.is_unseen = is_unseen  # the script cannot name it, so whatever uses its results waits for them
        self.tail: int | None = None
        self.awaited: dict[int, int] = {}  # by stream: the latest event there that its next work must follow
        self.followed: dict[int, int] = {}

    def forget_since(self, first: int) -> None:
        """Forget the events from this one on, which were only captured into a CUDA graph."""
        if self.tail is not None and self.tail >= first:
            self.tail = None
        self.awaited = {source: event for source, event in self.awaited.items() if event < first}

    @property
    def content(self) -> list[int]:
        return [*self.awaited.values(), *([] if self.tail is None else [self.tail])]


class Log:
    def __init__(self, shim: ctypes.PyDLL | None) -> None:
        """Start an empty log.

        The pretend GPU's shim switches streams and counts views too. Without it, the CPU stands for the GPU.
        """
        self.events: list[RecordedEvent] = []
        self._current_stream = ctypes.c_int64.in_dll(shim, "current_stream") if shim else ctypes.c_int64()
        self.storages = Storages(self.events, self._current_stream, cpu_is_gpu=shim is None)
        self.operator_infos = OperatorTable(self.storages)
        self.notes = Notes()
        self.is_on = False
        self.is_muted = False  # the operators that run now are not this GPU's work
        self.is_capturing = False  # a CUDA graph
        self.streams: list[LoggedStream] = []
        self._views_made = ctypes.c_int64.in_dll(shim, "views_made") if shim else ctypes.c_int64()
        self.new_stream()
        self.launcher: Launcher = "eager"
        self.fusion: FusedKernel | None = None  # within compiled code, the kernel that is being made
        self.runs_forward_node = False  # of a compiled graph
        self.modules: list[str] = []
        self.sites: dict[tuple[str, str], int] = {("", ""): 0}
        self.free_operators = 0
        self.subclass_operators = 0
        self.loading = 0  # how many data loaders' annotations are open
        self._open: list[tuple[int, object]] = []  # annotations, each with its handle or its autograd node
        self._site_of_sequence: dict[int, int] = {}
        self._handles = itertools.count()

    @property
    def current(self) -> LoggedStream:
        return self.streams[self._current_stream.value]

    @current.setter
    def current(self, stream: LoggedStream) -> None:
        self._current_stream.value = stream.number

    def switch(self, is_on: bool) -> None:
        """Turn recording on or off.

        An event stands for the unrecorded work on each stream, so that waits for it are seen.
        """
        if is_on and not self.is_on:
            for stream in self.streams:
                self.events.append(RecordedEvent("unrecorded", NO_EVENT, stream=stream.number))
                stream.tail = len(self.events) - 1
            self.count_views()
            self.free_operators = 0  # those of the skipped steps
            self.subclass_operators = 0
        self.is_on = is_on

    def count_views(self) -> None:
        """Call it before the launcher changes. Compiled code makes its views at no cost."""
        if self.launcher == "eager":
            self.free_operators += self._views_made.value
        self._views_made.value = 0

    def new_stream(self, is_unseen: bool = False) -> LoggedStream:
        self.streams.append(LoggedStream(len(self.streams), is_unseen))
        return self.streams[-1]

    def wait(self, stream: LoggedStream, events: Iterable[int]) -> None:
        for event in events:
            source = self.events[event].stream
            if source is not None and source != stream.number and event > stream.followed.get(source, NO_EVENT):
                stream.awaited[source] = event
                stream.followed[source] = event

    def launch(self, event: RecordedEvent, stream: LoggedStream) -> int:
        """Put the latest event on a stream, and return its index."""
        event.stream = stream.number
        event.after = tuple(stream.awaited.values())
        stream.tail = len(self.events) - 1
        stream.awaited = {}
        return stream.tail

    def synchronise(self, name: str, *streams: LoggedStream, events: Iterable[int] = ()) -> None:
        """Record that the host waits for all that is on these streams, and for these events."""
        self.end_fused_kernel()
        if self.is_on:
            self._add(name).awaits = (*events, *(event for stream in streams for event in stream.content))

    def operator(self, call: Dispatch, outputs: list[Any]) -> RecordedEvent:
        event = self.event_of(self.operator_infos.index_of(call, outputs))
        event.inputs = self.operator_infos.values(call.arguments())
        event.outputs = self.operator_infos.values(outputs)
        return event

    def event_of(self, info_index: int) -> RecordedEvent:
        event = self._add(self.operator_infos.all[info_index].name)
        event.info_index = info_index
        event.launcher = self.launcher
        if (node := torch._C._current_autograd_node()) is not None:
            event.site = self._site_of_sequence.get(node._sequence_nr(), 0)
            event.is_recomputed = self.runs_forward_node or torch.is_grad_enabled()  # backward itself runs without
        else:
            event.site, event.sequence = self.note_site()
        return event

    def add_copy(self, event: RecordedEvent) -> RecordedEvent:
        self._follow_autograd()
        event.parent = self._open[-1][0] if self._open else NO_EVENT
        event.sequence = -1
        self.events.append(event)
        return event

    def wait_for_inputs(self, tensors: list[torch.Tensor]) -> None:
        """Work waits for the collectives that fill its inputs."""
        for tensor in tensors:
            if (pending := self.storages.life_of(tensor).pending) is not None:
                self.wait(self.current, [pending])

    def end_fused_kernel_before(self, call: Dispatch) -> None:
        """End the open fused kernel, unless the call is a matmul that does not depend on it.

        The compiler moves a matmul ahead of the operators that it does not depend on.
        """
        if self.fusion is not None and (not call.traits.is_arithmetic or self.fusion.feeds(call)):
            self.end_fused_kernel()

    def end_fused_kernel(self) -> None:
        fused = self.fusion
        if fused is None or not fused.names:
            return
        self.fusion = FusedKernel(self.storages)
        info = fused.finish()
        if self.is_on and info.bytes:
            self.wait_for_inputs(fused.inputs)
            self.launch(self.event_of(self.operator_infos.add(info)), self.current)

    def note_site(self) -> tuple[int, int]:
        """Return the operator's site, and autograd's sequence number or -1. Its backward gets the same site."""
        site = self.sites.setdefault((" > ".join(self.modules[-_MODULES_NAMED:]), current_line()), len(self.sites))
        sequence = torch.autograd._get_sequence_nr() - 1
        if sequence in self._site_of_sequence:
            return site, -1
        self._site_of_sequence[sequence] = site
        return site, sequence

    def open(self, name: str) -> int:
        self._add(name)
        handle = next(self._handles)
        self._open.append((len(self.events) - 1, handle))
        return handle

    def close(self, handle: int) -> None:
        """Close an annotation, and all that was opened within it."""
        handles = [owner for _, owner in self._open]
        if handle in handles:
            del self._open[handles.index(handle) :]

    def _add(self, name: str) -> RecordedEvent:
        self._follow_autograd()
        event = RecordedEvent(name, self._open[-1][0] if self._open else NO_EVENT)
        self.count_views()
        event.free_operators = self.free_operators
        event.subclass_operators = self.subclass_operators
        self.free_operators = 0
        self.subclass_operators = 0
        self.events.append(event)
        return event

    def _follow_autograd(self) -> None:
        """Open a record around the operators of each backward function, as the profiler does."""
        node = torch._C._current_autograd_node()
        key = node and (node.name(), node._sequence_nr())
        if self._open and isinstance(self._open[-1][1], tuple) and self._open[-1][1] != key:
            self._open.pop()
        if key and not any(isinstance(owner, tuple) for _, owner in self._open):
            sequence = key[1] if key[1] in self._site_of_sequence else -1
            parent = self._open[-1][0] if self._open else NO_EVENT
            self.events.append(RecordedEvent(_BACKWARD + key[0], parent, sequence=sequence))
            self._open.append((len(self.events) - 1, key))
