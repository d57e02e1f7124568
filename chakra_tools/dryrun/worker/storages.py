"""Follow each storage from its birth to its death, and tell a rank's memory from that."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from chakra_tools.records import ACTIVATIONS, MEMORY_PARTS, Memory, thinned

_BLOCK = 512  # CUDA's allocator rounds up to it


@dataclass(slots=True, eq=False)
class Life:
    number: int
    size: int = 0
    part: str = ACTIVATIONS
    is_known: bool = True  # whether it holds the values that a real run would
    stand_in: bool | int = 1
    pending: int | None = None  # the event that fills it on another stream, until something waits for that


class _Tag:
    """It hangs on a storage, and dies with it."""

    def __init__(self, storages: Storages, life: Life) -> None:
        self.storages = storages
        self.life = life

    def __del__(self) -> None:
        self.storages.resize(self.life, 0)


class Storages:
    def __init__(self, events: list[Any]) -> None:
        self.events = events
        self.numbers = itertools.count(1)
        self.total = 0
        self.alive: set[Life] = set()
        self.changes: list[tuple[int, Life, int]] | None = None  # while recording: the event, and the growth

    def life_of(self, tensor: torch.Tensor) -> Life:
        storage = tensor.untyped_storage()
        if (tag := vars(storage).get("dry_run")) is None:
            tag = _Tag(self, Life(next(self.numbers), is_known=storage.device.type != "meta"))
            storage.dry_run = tag
            is_host_scalar = tag.life.is_known and not tensor.dim()
            self.resize(tag.life, 0 if is_host_scalar else storage.nbytes())
        life: Life = tag.life
        return life

    def resized(self, storage: torch.UntypedStorage) -> None:
        if tag := vars(storage).get("dry_run"):
            self.resize(tag.life, storage.nbytes())

    def resize(self, life: Life, size: int) -> None:
        blocks = (size + _BLOCK - 1) // _BLOCK
        growth = blocks * _BLOCK - life.size
        life.size += growth
        if life.size:
            self.alive.add(life)
        else:
            self.alive.discard(life)
        if growth and self.changes is not None:
            self.changes.append((max(0, len(self.events) - 1), life, growth))

    def label(self, tensors: Iterable[Any], part: str) -> None:
        for tensor in _plain_tensors(tensors):
            self.life_of(tensor).part = part

    def begin(self) -> None:
        self.changes = [(0, life, life.size) for life in self.alive]

    def memory(self) -> Memory:
        changes = self.changes or [(0, Life(0), 0)]
        totals = list(itertools.accumulate(growth for _, _, growth in changes))
        parts = Counter[str]()
        curve = dict[int, int]()
        for _, life, growth in changes[: totals.index(max(totals)) + 1]:
            parts[life.part] += growth
        for (event, _, _), total in zip(changes, totals, strict=True):
            curve[event] = max(total, curve.get(event, 0))
        return Memory(
            "dry_run",
            max(totals),
            thinned(list(curve.items())),
            {part: parts[part] for part in MEMORY_PARTS if parts[part]},
        )


def _plain_tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """A DTensor and its like wrap others."""
    for value in values:
        if hasattr(value, "__tensor_flatten__"):
            yield from _plain_tensors(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, torch.Tensor) and not value.is_meta:
            yield value
