"""Follow each storage from its birth to its death, and tell a rank's memory from that."""

from __future__ import annotations

import ctypes
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from chakra_tools.hardware.allocator import SETTINGS_VARIABLES, AllocatorSettings, CachingAllocator, MemoryBlock
from chakra_tools.predict.program.memory import memory_of
from chakra_tools.records import ACTIVATIONS, Memory

_BLOCK = 512  # CUDA's allocator rounds up to it


@dataclass(slots=True, eq=False)
class Life:
    number: int
    size: int = 0  # on the GPU
    part: str = ACTIVATIONS
    is_on_gpu: bool = True
    is_known: bool = True  # whether it holds the values that a real run would
    stand_in: float = 1
    is_flag: bool = False  # it comes from a comparison, so its stand-in is worked out and may decide what runs
    is_filled: bool = False  # all its elements really are `stand_in`, though it is too large to hold them
    is_pinned: bool = False
    device: int = -1  # the GPU's number, as the script gave it
    stream: int = 0  # whose pool of the allocator holds it
    pending: int | None = None  # the event that fills it on another stream, until something waits for that


class Change(NamedTuple):
    event: int
    life: Life
    growth: int
    stream: int = 0


class MemoryUse(NamedTuple):
    memory: Memory
    step_peak: int  # the most bytes during the recorded steps
    is_peak_early: bool  # the run's peak comes before that


class _Tag:
    """It hangs on a storage, and dies with it."""

    __slots__ = ("life", "storages")

    def __init__(self, storages: Storages, life: Life) -> None:
        self.storages = storages
        self.life = life

    def __del__(self) -> None:
        self.storages.resize(self.life, 0)


class Storages:
    def __init__(self, events: list[Any], current_stream: ctypes.c_int64, cpu_is_gpu: bool) -> None:
        self._current_stream = current_stream
        self.events = events
        self.cpu_is_gpu = cpu_is_gpu
        self.is_elsewhere = False  # new tensors lie on another rank's GPU
        self.last_number = 0
        self.total = 0
        self.peak = 0
        self.alive: set[Life] = set()
        self.changes: list[Change] | None = None  # while recording
        self.settings: dict[int, AllocatorSettings] = {}  # by the first change that they hold for

    def life_of(self, tensor: torch.Tensor) -> Life:
        """Return the record of the tensor's storage.

        A storage that we have not seen was made outside the dispatcher, as from NumPy, and has real values.
        """
        storage = tensor.untyped_storage()
        try:
            life: Life = storage.dry_run.life
        except AttributeError:
            life = self.new_life(tensor, is_known=not tensor.is_meta)
        return life

    def new_life(self, tensor: torch.Tensor, is_known: bool, takes_memory: bool = True) -> Life:
        storage = tensor.untyped_storage()
        is_host_scalar = is_known and not tensor.dim()  # such as an optimizer's count of steps
        is_on_gpu = tensor.is_cpu and not is_host_scalar if self.cpu_is_gpu else tensor.is_cuda
        is_on_gpu = is_on_gpu and not self.is_elsewhere
        self.last_number += 1
        life = Life(self.last_number, is_on_gpu=is_on_gpu, is_known=is_known, device=tensor.get_device())
        storage.dry_run = _Tag(self, life)
        if takes_memory:
            self.resize(life, storage.nbytes())
        return life

    def resized(self, storage: torch.UntypedStorage) -> None:
        if tag := vars(storage).get("dry_run"):
            self.resize(tag.life, storage.nbytes())

    def resize(self, life: Life, size: int) -> None:
        blocks = (size + _BLOCK - 1) // _BLOCK
        growth = blocks * _BLOCK - life.size
        if not growth or not life.is_on_gpu:
            return
        if not self.settings:
            self._read_settings()
        if not life.size:
            life.stream = self._current_stream.value
        life.size += growth
        self.total += growth
        if self.total > self.peak:
            self.peak = self.total
        if life.size:
            self.alive.add(life)
        else:
            self.alive.discard(life)
        if self.changes is not None:
            self.changes.append(Change(len(self.events) - 1, life, growth, life.stream))

    def forget_all(self) -> None:
        """Take all tensors so far to lie on another rank's GPU."""
        for life in self.alive.copy():
            self.resize(life, 0)
            life.is_on_gpu = False

    def configure(self, text: str) -> None:
        """Change the allocator's settings from here on, as PyTorch's _set_allocator_settings does."""
        if not self.settings:
            self._read_settings()
        self.settings[len(self.changes or ())] = self.settings[max(self.settings)].updated(text)

    def _read_settings(self) -> None:
        """Read the environment at the allocator's first use, as PyTorch does."""
        text = next((os.environ[name] for name in SETTINGS_VARIABLES if name in os.environ), "")
        self.settings[0] = AllocatorSettings().updated(text)

    def label(self, tensors: Iterable[Any], part: str) -> None:
        for tensor in plain_tensors(tensors):
            self.life_of(tensor).part = part

    def begin(self) -> None:
        oldest_first = sorted(self.alive.copy(), key=lambda life: life.number)
        self.changes = [Change(-1, life, life.size, life.stream) for life in oldest_first]

    def memory(self, steps: range, since: int, event_of: Callable[[int], int], capacity: int | None) -> MemoryUse:
        """Return the peak from the change `since` on, and the curve during the changes of the `steps`.

        `event_of` gives an event's index in the program. A peak outside the steps is drawn at their nearer end.
        """
        changes = list(self.changes or [Change(-1, Life(0), 0)])
        totals = list(itertools.accumulate(change.growth for change in changes))
        during = range(max(0, steps.start - 1), max(1, steps.stop))
        step_peak = max(during, key=totals.__getitem__)
        peak = max((step_peak, *range(max(0, since - 1), len(changes))), key=totals.__getitem__)
        parts = Counter[str]()
        for change in changes[: peak + 1]:
            parts[change.life.part] += change.growth
        curve = dict[int, int]()
        for index in sorted({peak, *during}):
            event = event_of(changes[index].event)
            curve[event] = max(totals[index], curve.get(event, 0))
        reserved = None if capacity is None else _reserved_bytes(changes, self.settings, capacity)
        memory = memory_of(list(curve.items()), parts, reserved)
        return MemoryUse(memory, totals[step_peak], is_peak_early=peak < step_peak)


def _reserved_bytes(changes: list[Change], settings: dict[int, AllocatorSettings], capacity: int) -> int:
    allocator = CachingAllocator(capacity)
    blocks: dict[Life, MemoryBlock] = {}
    sizes = Counter[Life]()
    for index, change in enumerate(changes):
        allocator.settings = settings.get(index, allocator.settings)
        if block := blocks.pop(change.life, None):
            allocator.free(block)
        sizes[change.life] += change.growth
        if sizes[change.life] > 0:
            blocks[change.life] = allocator.allocate(sizes[change.life], change.stream)
    return allocator.peak_reserved


def plain_tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Yield the real tensors among the values, with a DTensor and its like unwrapped."""
    for value in values:
        if hasattr(value, "__tensor_flatten__"):
            yield from plain_tensors(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, torch.Tensor) and not value.is_meta and not isinstance(value, FakeTensor):
            yield value
