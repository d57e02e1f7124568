"""One rank's host threads and device streams. Times are nanoseconds."""

from __future__ import annotations

import random
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

MAIN = 1
AUTOGRAD = 2
COMPUTE_STREAM = 7
LAUNCH_CALL = 5_000
EVENT_CALL = 2_000
WAKE_UP = 3_000
Blocked = Iterator[None]  # a host program yields while it waits for the device


@dataclass(frozen=True)
class Hardware:
    gpu: float = 1.0
    host: float = 1.0
    network: float = 1.0
    slow_rank: int | None = None  # its device runs at half the speed
    jitter: float = 0.05
    seed: int = 0
    # Before work starts, on any device: after its launch, the work ahead of it, and work on another stream.
    launch_latency: int = 3_000
    queued_gap: int = 1_500
    stream_handover: int = 8_000


@dataclass(frozen=True)
class Tensor:
    storage: int
    shape: tuple[int, ...]
    dtype: str = "c10::BFloat16"


@dataclass(eq=False)
class Event:
    """An operator or annotation, or with `correlation` a runtime call."""

    name: str
    thread: int
    start: int
    end: int = 0
    parent: Event | None = None
    inputs: tuple[Any, ...] = ()
    outputs: tuple[Any, ...] = ()
    sequence: int = -1
    correlation: int = 0
    comm: dict[str, Any] | None = None
    sync: dict[str, Any] | None = None
    number: int = 0


@dataclass(eq=False)
class Work:
    name: str
    stream: int
    length: int
    waits: list[Work]
    meetings: list[tuple[list[Work], int]] = field(default_factory=list)  # who has come so far, and how many must
    category: str = "kernel"
    call: Event | None = None
    graph: Event | None = None  # the launch of the graph that it is replayed in
    start: int | None = None
    end: int | None = None


class Machine:
    def __init__(self, rank: int, hardware: Hardware) -> None:
        self.rank = rank
        self.hardware = hardware
        self.gpu = hardware.gpu / (2 if rank == hardware.slow_rank else 1)
        self.random = random.Random(hardware.seed * 100_003 + rank)
        self.began = self.now = self.random.randrange(200_000)
        self.thread = MAIN
        self.events: list[Event] = []
        self.work: list[Work] = []
        self.host_waits: list[tuple[Event, Work]] = []
        self.graph_mode: str | None = None
        self._graph: list[Work] = []
        self._open: dict[int, list[Event]] = defaultdict(list)
        self._tails: dict[int, Work] = {}
        self._last_started: dict[int, Work] = {}
        self._awaited: dict[int, list[Work]] = defaultdict(list)
        self._queues: dict[int, deque[Work]] = defaultdict(deque)
        self._free_at: dict[int, int] = defaultdict(int)

    def jittered(self, length: float) -> float:
        return length * self.random.uniform(1 - self.hardware.jitter, 1 + self.hardware.jitter)

    def spend(self, length: float) -> None:
        if self.graph_mode != "replay":
            self.now += round(length / self.hardware.host)

    def _begin(self, name: str, **fields: Any) -> Event:
        stack = self._open[self.thread]
        event = Event(name, self.thread, self.now, parent=stack[-1] if stack else None, **fields)
        if self.graph_mode != "replay":
            self.events.append(event)
            event.number = len(self.events)
        return event

    @contextmanager
    def op(self, name: str, *inputs: Any, cost: int = 8_000, **fields: Any) -> Iterator[Event]:
        event = self._begin(name, inputs=inputs, **fields)
        self._open[self.thread].append(event)
        self.spend(self.jittered(cost))
        yield event
        self.spend(2_000)
        event.end = self.now
        self._open[self.thread].pop()
        self.spend(2_000)

    def call(self, name: str, cost: int) -> Event:
        event = self._begin(name)
        event.correlation = event.number
        self.spend(cost)
        event.end = self.now
        return event

    def launch(self, name: str, length: float, stream: int = COMPUTE_STREAM, call: str = "cudaLaunchKernel") -> Work:
        work = Work(name, stream, round(length), self._awaited.pop(stream, []))
        if self.graph_mode is None:
            work.call = self.call(call, LAUNCH_CALL)
        else:
            self._graph.append(work)
        self.work.append(work)
        self._queues[stream].append(work)
        self._tails[stream] = work
        return work

    def kernel(self, name: str, length: float, call: str = "cudaLaunchKernel") -> Work:
        return self.launch(name, self.jittered(length) / self.gpu, call=call)

    @contextmanager
    def graph(self, mode: str | None) -> Iterator[None]:
        self.graph_mode = mode
        yield
        self.graph_mode = None
        if self._graph:
            call = self.call("cudaGraphLaunch", 2 * LAUNCH_CALL)
            for work in self._graph:
                work.call = call
                work.graph = call if mode == "replay" else None
            self._graph = []

    def record_event(self, stream: int) -> tuple[int, int, list[Work]]:
        held = [self._tails[stream]] if stream in self._tails else []
        return stream, self.call("cudaEventRecord", EVENT_CALL).correlation, held + self._awaited[stream]

    def wait_event(self, stream: int, event: tuple[int, int, list[Work]]) -> None:
        on_stream, record, held = event
        call = self.call("cudaStreamWaitEvent", EVENT_CALL)
        call.sync = {"cuda_sync_kind": "Stream Wait Event", "stream": stream, "wait_on_stream": on_stream}
        call.sync["wait_on_cuda_event_record_corr_id"] = record
        self._awaited[stream] += [work for work in held if work.stream != stream]

    def synchronize(self) -> Blocked:
        call = self.call("cudaStreamSynchronize", 0)
        last = self._tails[COMPUTE_STREAM]
        call.sync = {"cuda_sync_kind": "Stream Sync", "stream": COMPUTE_STREAM}
        while last.end is None:
            yield
        self.now = max(self.now, last.end)
        self.spend(WAKE_UP)
        call.end = self.now
        self.host_waits.append((call, last))

    def _gap_before(self, work: Work) -> int:
        before = self._last_started.get(work.stream)
        self._last_started[work.stream] = work
        in_one_graph = before is not None and work.graph is not None and before.graph is work.graph
        return 0 if in_one_graph else self.hardware.queued_gap

    def advance_device(self) -> bool:
        """Run what can run. Says whether anything did."""
        moved = False
        for stream, queue in self._queues.items():
            while queue:
                work = queue[0]
                if work.start is None:
                    if work.call is None or any(other.end is None for other in work.waits):
                        break
                    work.start = max(
                        work.call.end + self.hardware.launch_latency,
                        self._free_at[stream] + self._gap_before(work),
                        *(other.end + self.hardware.stream_handover for other in work.waits),
                    )
                    moved = True
                    for present, _ in work.meetings:
                        present.append(work)
                if any(len(present) < size for present, size in work.meetings):
                    break
                last_arrival = max([work.start, *(other.start for present, _ in work.meetings for other in present)])
                work.end = self._free_at[stream] = last_arrival + work.length
                queue.popleft()
                moved = True
        return moved

    @property
    def duration(self) -> int:
        return max(*(event.end for event in self.events), *(work.end for work in self.work)) - self.began
