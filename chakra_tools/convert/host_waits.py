"""What a runtime call waited for: a synchronisation, a copy that blocks, or room in the launch queue."""

from __future__ import annotations

from bisect import bisect_right
from functools import cached_property

from chakra_tools.convert.device import CLOCK_SLACK, Device, QueuedWork
from chakra_tools.convert.stream_waits import StreamWaits
from chakra_tools.convert.thread import MICROSECOND
from chakra_tools.model.kinds import HOST_WAIT, MAX_DISPATCH, QUEUE_WAIT
from chakra_tools.traces.events import COPY, LAUNCH, NONE, TOKEN_COUNTS_WAIT, HostEvent

_LONG_CALL = 50 * MICROSECOND
_SURELY_FULL = 512  # launches in flight; CUDA blocks at about a thousand
_LEAST_FULL = 16
Awaited = tuple[QueuedWork, str, bool]  # the work, the kind of edge, and whether it is inferred


class HostWaits:
    def __init__(self, device: Device, waits: StreamWaits, events: list[HostEvent]) -> None:
        self.device = device
        self.waits = waits
        self._launch_times = sorted(
            -(1 << 62) if queued.op.launch == NONE else events[queued.op.launch].end for queued in device.work
        )
        lengths = sorted(event.end - event.start for event in events if event.kind is LAUNCH)
        self.usual_launch = lengths[len(lengths) // 4] if lengths else 0
        self._at_last_record: list[list[QueuedWork]] = []

    def note_event_record(self) -> None:
        current = self.device.current
        self._at_last_record = [*self._at_last_record[-7:], current.content if current else []]

    def of_sync(self, call: HostEvent) -> list[Awaited]:
        if call.name == TOKEN_COUNTS_WAIT and self.device.current:  # it follows the launch of the kernel that counts
            return [(work, HOST_WAIT, True) for work in self.device.current.content]
        sources, inferred = self._named_by(call)
        awaited = [(work, HOST_WAIT, inferred) for work in sources if work.op.end <= call.end + CLOCK_SLACK]
        if inferred or len(awaited) < len(sources):
            explained = max([call.start, *(work.op.end + MAX_DISPATCH for work, _, _ in awaited)])
            if last := self.device.last_to_end(explained, call.end):
                awaited.append((last, HOST_WAIT, True))
        return awaited

    def _named_by(self, call: HostEvent) -> tuple[list[QueuedWork], bool]:
        """Return the work that a sync waited for, going by its record or its name, and whether that is inferred."""
        device = self.device
        record = call.sync
        if record is not None and record.on_stream != NONE:
            stream = device.stream((record.device, record.on_stream))
            return stream.content_before(call.order if record.on_record == NONE else record.on_record), False
        if record is not None and record.stream != NONE:
            return device.stream((record.device, record.stream)).content, False
        if "Query" in call.name:
            return self.waits.named_sources(), True
        if "Stream" in call.name or "Queue" in call.name:
            tails = [tail for tail in device.recent_tails() if not tail.comms or device.stream(tail.stream).kernels]
            return [tail_work for tail_work in tails if tail_work.op.end <= call.end + CLOCK_SLACK][
                :1
            ] + self.waits.named_sources(), True
        if "Event" in call.name:
            done = [
                works
                for works in self._at_last_record
                if all(queued.op.end <= call.end + CLOCK_SLACK for queued in works)
            ]
            return done[-1] if done else [], True
        return [stream.tail for stream in device.streams.values() if stream.tail], "Synchronize" not in call.name

    def before_launch(self, call: HostEvent, work: list[QueuedWork]) -> Awaited | None:
        """What the call had to wait for before it could queue its work."""
        if call.end - call.start <= max(2 * self.usual_launch, MAX_DISPATCH):
            return None
        freed = self.device.last_to_end(call.start, call.end)
        if freed is None:
            return None
        if self._backlog(call.start) >= self._full_backlog:
            return freed, QUEUE_WAIT, True
        if work and work[0].op.kind is COPY and freed.op.end - call.start > _LONG_CALL:
            return freed, HOST_WAIT, True
        return None

    def on_own_copy(self, call: HostEvent, work: list[QueuedWork]) -> Awaited | None:
        if not work or work[-1].op.kind is not COPY or work[-1].op.end > call.end + CLOCK_SLACK or "Graph" in call.name:
            return None
        copy = work[-1].op
        must_block = "-> Pageable" in copy.name or not ("Async" in call.name or "DtoD" in copy.name or "[" in call.name)
        if must_block or (copy.end <= call.end and copy.end - call.start > _LONG_CALL):
            return work[-1], HOST_WAIT, not must_block
        return None

    def _backlog(self, time: int) -> int:
        return bisect_right(self._launch_times, time) - bisect_right(self.device.ends, time)

    @cached_property
    def _full_backlog(self) -> float:
        """The number of launches in flight at which the queue counts as full. Queues differ in depth."""
        deepest = max(map(self._backlog, self._launch_times), default=0)
        return min(_SURELY_FULL, max(_LEAST_FULL, 0.9 * deepest))
