"""The device's streams, as far as the host's program has filled them."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter

import msgspec

from chakra_tools.convert.communication import Communication, DescribedComm
from chakra_tools.convert.thread import MICROSECOND
from chakra_tools.model.node import NodeIds
from chakra_tools.traces.events import KERNEL, DeviceOp

DEVICE_SLACK = 2 * MICROSECOND  # rounding between two device times
CLOCK_SLACK = 20 * MICROSECOND  # between a device time and a host time
_STREAMS_IN_VIEW = 8


class QueuedWork(msgspec.Struct, eq=False, gc=False):
    """A kernel, a copy or a memset, in its stream's queue."""

    op: DeviceOp
    stream: tuple[int, int]
    comms: list[DescribedComm] | None
    ids: NodeIds = ()  # its nodes, once it is placed
    end: int = 0  # in the replay
    serial: int = 0  # its place in the order of placing


class Stream:
    def __init__(self, key: tuple[int, int]) -> None:
        self.key = key
        self.tail: QueuedWork | None = None
        self.kernels = 0  # other than communication, in the whole window
        self.awaited: list[QueuedWork] = []  # recorded waits since its tail
        self.seen: dict[tuple[int, int], int] = {}  # for other streams, the serial up to which it has waited
        self._correlations: list[int] = []
        self._contents: list[list[QueuedWork]] = []

    @property
    def content(self) -> list[QueuedWork]:
        """The work that a CUDA event recorded now would wait for."""
        return [self.tail, *self.awaited] if self.tail else list(self.awaited)

    def remember(self, correlation: int) -> None:
        self._correlations.append(max(correlation, self._correlations[-1]) if self._correlations else correlation)
        self._contents.append(self.content)

    def content_before(self, correlation: int) -> list[QueuedWork]:
        index = bisect_left(self._correlations, correlation)
        return self._contents[index - 1] if index else []


class Device:
    def __init__(self, ops: list[DeviceOp], communication: Communication) -> None:
        keys: dict[tuple[int, int], tuple[int, int]] = {}
        self.work = [
            QueuedWork(op, keys.setdefault(key := (op.device, op.stream), key), communication.kernels.get(id(op)))
            for op in ops
        ]
        self.streams = {key: Stream(key) for key in keys}  # the most recently used last
        for key, count in Counter(
            queued.stream for queued in self.work if queued.op.kind is KERNEL and not queued.comms
        ).items():
            self.streams[key].kernels = count
        self.busiest = max(self.streams.values(), key=lambda stream: stream.kernels, default=None)
        self.current: Stream | None = None  # the best guess at the caller's stream
        self.placed = 0
        self._by_end = sorted(self.work, key=lambda work: work.op.end)
        self.ends = [work.op.end for work in self._by_end]

    def stream(self, key: tuple[int, int]) -> Stream:
        return self.streams.get(key) or self.streams.setdefault(key, Stream(key))

    def append(self, work: QueuedWork, stream: Stream) -> None:
        self.placed += 1
        work.serial = self.placed
        stream.tail = work
        stream.awaited = []
        if stream is not self.current:
            self.streams[stream.key] = self.streams.pop(stream.key)
            if stream.kernels and not work.op.inherited:
                self.current = stream

    def recent_tails(self) -> list[QueuedWork]:
        """The last work of each stream, the newest first."""
        tails = [stream.tail for stream in self.streams.values() if stream.tail]
        return sorted(tails, key=lambda work: -work.serial)[:_STREAMS_IN_VIEW]

    def last_to_end(self, after: int, until: int, skip: tuple[int, int] | None = None) -> QueuedWork | None:
        """Return the work that ended last in (after, until], of that which has been placed."""
        last = bisect_right(self.ends, until)
        for index in range(last - 1, max(last - 65, -1), -1):
            work = self._by_end[index]
            if work.op.end <= after:
                break
            if work.ids and work.stream != skip:
                return work
        return None
