"""When Python's garbage collector held the program up. The profiler does not record that by itself."""

from __future__ import annotations

import gc
import time

_SHORTEST_NS = 500_000
_MOST = 1000


class GarbageCollections:
    def __init__(self) -> None:
        self.spans: list[tuple[int, int]] = []  # start and length, on Kineto's clock: nanoseconds since the epoch
        self._began = 0

    def start(self) -> None:
        gc.callbacks.append(self._on_collection)

    def stop(self) -> None:
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, _: dict[str, int]) -> None:
        now = time.time_ns()
        if phase == "start":
            self._began = now
        elif self._began and now - self._began >= _SHORTEST_NS and len(self.spans) < _MOST:
            self.spans.append((self._began, now - self._began))
