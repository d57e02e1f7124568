"""Time a loop's steps without the profiler, and with it."""

from __future__ import annotations

import time
from collections.abc import Callable


class Stopwatch:
    """The first skipped steps are cold, and the last warms the profiler up. Those between are timed."""

    def __init__(self, skip: int, wait_for_device: Callable[[], bool]) -> None:
        self.skip = skip
        self.wait_for_device = wait_for_device
        self.timed = range(max(1, skip // 4), skip - 1)
        self.plain: list[int] = []  # nanoseconds
        self.profiled: list[int] = []
        self.began = 0
        self.has_device = False

    def begin(self, step: int) -> None:
        if self.timed and step == self.timed[0]:
            self.wait_for_device()
        self.began = time.perf_counter_ns()

    def end(self, step: int) -> None:
        if self.timed and step == self.timed[-1]:
            self.has_device = self.wait_for_device()
        if step in self.timed:
            self.plain.append(time.perf_counter_ns() - self.began)
        elif step >= self.skip:
            self.profiled.append(time.perf_counter_ns() - self.began)

    def typical(self, times: list[int]) -> int:
        """Return the median; with a GPU the mean, since the host runs ahead of it and single steps say nothing."""
        if self.has_device:
            return sum(times) // len(times)
        ordered = sorted(times)  # `statistics` is slow to import, and every command imports this module
        return (ordered[(len(times) - 1) // 2] + ordered[len(times) // 2]) // 2
