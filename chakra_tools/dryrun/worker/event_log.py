"""The events of the recorded steps: how they nest, where they come from, and what waits for what."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from chakra_tools.dryrun.program import NO_EVENT, Event
from chakra_tools.dryrun.worker.operators import OperatorTable
from chakra_tools.dryrun.worker.source_lines import current_line
from chakra_tools.dryrun.worker.storages import Storages
from chakra_tools.notes import Notes

_BACKWARD = "autograd::engine::evaluate_function: "
_MODULES_NAMED = 2


class Stream:
    def __init__(self, number: int, is_unseen: bool = False) -> None:
        self.number = number
        self.is_unseen = is_unseen  # the script cannot name it, so whatever uses its results waits for them
        self.tail: int | None = None
        self.awaited: dict[int, int] = {}  # by stream: the latest event there that its next work must follow
        self.followed: dict[int, int] = {}

    @property
    def content(self) -> list[int]:
        return [*self.awaited.values(), *([] if self.tail is None else [self.tail])]


class Log:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.storages = Storages(self.events)
        self.operator_infos = OperatorTable(self.storages)
        self.notes = Notes()
        self.is_on = False
        self.streams: list[Stream] = []
        self.current = self.new_stream()
        self.modules: list[str] = []
        self.sites: dict[tuple[str, str], int] = {("", ""): 0}
        self.free_operators = 0
        self.subclass_operators = 0
        self.loading = 0  # how many data loaders' annotations are open
        self._open: list[tuple[int, object]] = []  # annotations, each with its handle or its autograd node
        self._site_of_sequence: dict[int, int] = {}
        self._handles = itertools.count()

    def new_stream(self, is_unseen: bool = False) -> Stream:
        self.streams.append(Stream(len(self.streams), is_unseen))
        return self.streams[-1]

    def wait(self, stream: Stream, events: Iterable[int]) -> None:
        for event in events:
            source = self.events[event].stream or 0
            if source != stream.number and event > stream.followed.get(source, NO_EVENT):
                stream.awaited[source] = event
                stream.followed[source] = event

    def launch(self, event: Event, stream: Stream) -> int:
        """Put the latest event on a stream, and return its index."""
        event.stream = stream.number
        event.after = tuple(stream.awaited.values())
        stream.tail = len(self.events) - 1
        stream.awaited = {}
        return stream.tail

    def synchronise(self, name: str, events: Iterable[int]) -> None:
        if self.is_on:
            self._add(name).awaits = tuple(events)

    def operator(self, operator: Any, named: dict[str, Any], outputs: list[Any]) -> Event:
        info = self.operator_infos.index_of(operator, named, outputs)
        event = self._add(self.operator_infos.all[info].name)
        event.info_index = info
        event.inputs = self.operator_infos.values(list(named.values()))
        event.outputs = self.operator_infos.values(outputs)
        if (node := torch._C._current_autograd_node()) is not None:
            event.site = self._site_of_sequence.get(node._sequence_nr(), 0)
        else:
            event.site, event.sequence = self.note_site()
        return event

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

    def _add(self, name: str) -> Event:
        self._follow_autograd()
        event = Event(name, self._open[-1][0] if self._open else NO_EVENT)
        event.free_operators = self.free_operators
        event.subclass_operators = self.subclass_operators
        self.free_operators = 0
        self.subclass_operators = 0
        self.events.append(event)
        return event

    def _follow_autograd(self) -> None:
        """Each backward function gets a record around its operators, as the profiler gives it."""
        node = torch._C._current_autograd_node()
        key = node and (node.name(), node._sequence_nr())
        if self._open and isinstance(self._open[-1][1], tuple) and self._open[-1][1] != key:
            self._open.pop()
        if key and not any(isinstance(owner, tuple) for _, owner in self._open):
            sequence = key[1] if key[1] in self._site_of_sequence else -1
            parent = self._open[-1][0] if self._open else NO_EVENT
            self.events.append(Event(_BACKWARD + key[0], parent, sequence=sequence))
            self._open.append((len(self.events) - 1, key))
