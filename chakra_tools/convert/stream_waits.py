"""Which stream waited for which: from `cuda_sync` records, else from the calls around a wait.

Without records a wait names neither stream. It is held until the next launch, and kept only if the
measured times allow it.
"""

from __future__ import annotations

from collections import deque

from msgspec import Struct

from chakra_tools.convert.communication import Communication, WaitRecord
from chakra_tools.convert.device import DEVICE_SLACK, Device, QueuedWork, Stream
from chakra_tools.model.comm import CommOp
from chakra_tools.traces.events import NONE, HostEvent

_PATIENCE = 16  # launches after which a wait that fitted no stream is given up
_OUTSTANDING = 512


class _Wait(Struct):
    serial: int  # only work placed up to here can be its source
    sources: list[QueuedWork] | None = None  # where its record names them
    record: WaitRecord | None = None
    node: int = 0
    tails: list[QueuedWork] = []
    on_fresh_event: bool = False  # as in wait_stream: the event was recorded just before
    refused: set[tuple[int, int]] = set()


class StreamWaits:
    def __init__(self, device: Device, communication: Communication, has_records: bool) -> None:
        self.device = device
        self.has_records = has_records
        self.held: list[_Wait] = []
        self.unawaited: deque[QueuedWork] = deque(maxlen=_OUTSTANDING)  # communication that nothing has waited for
        self._work_of: dict[int, QueuedWork] = {}  # by id() of a Comm
        self._promised = {
            id(described.comm) for wait in communication.waits.values() for described in wait.targets or ()
        }
        self._fresh_event = False
        self._settled: set[tuple[int, int]] = set()  # streams whose next work has a recorded wait

    def note_event_record(self) -> None:
        self._fresh_event = True

    def note_wait_call(self, call: HostEvent, in_comm_call: bool) -> None:
        record = call.sync
        device = self.device
        if record is not None and NONE not in (record.stream, record.on_stream):
            source = device.stream((record.device, record.on_stream))
            target = device.stream((record.device, record.stream))
            content = source.content_before(call.order if record.on_record == NONE else record.on_record)
            target.awaited += [work for work in content if work not in target.awaited]
            target.remember(call.order)
            if content or source.tail or source.kernels:
                self._settled.add(target.key)
                self._forget(content)
                return
        if not in_comm_call:
            # Where waits are recorded, only those by way of a stream that runs nothing are missing.
            tails = [] if self.has_records and (record is None or record.on_stream != NONE) else device.recent_tails()
            self.held.append(_Wait(device.placed, tails=tails, on_fresh_event=self._fresh_event))

    def note_wait_record(self, record: WaitRecord, node: int) -> None:
        sources = None
        if record.targets is not None:
            sources = [
                self._work_of[id(described.comm)] for described in record.targets if id(described.comm) in self._work_of
            ]
            for described in record.targets:
                described.comm.awaited_by = described.comm.awaited_by or node
                self._promised.discard(id(described.comm))
        if not record.has_sync_record and sources != []:
            self.held.append(_Wait(self.device.placed, sources, record, node))

    def note_work(self, work: QueuedWork) -> None:
        self._fresh_event = False
        if work.comms and not work.op.inherited:
            self.unawaited.append(work)
            self._work_of.update({id(described.comm): work for described in work.comms})

    def named_sources(self) -> list[QueuedWork]:
        return [work for wait in self.held for work in wait.sources or ()]

    def inferred_sources(self, work: QueuedWork, stream: Stream) -> list[QueuedWork]:
        """Return what `work` waited for on other streams, beside the recorded waits."""
        settled = stream.key in self._settled
        self._settled.discard(stream.key)
        if work.op.inherited or work.op.launch == NONE:
            return []
        awaited = []
        if work.comms and not settled and stream is not self.device.current:
            awaited += self._callers_work(work, stream)
        if self.held:
            awaited += self._held_sources(work, stream)
        return awaited

    def _callers_work(self, work: QueuedWork, stream: Stream) -> list[QueuedWork]:
        """A collective waits for what its caller's stream held at the call."""
        device = self.device
        callers = [device.current.tail] if device.current and device.current.tail else []
        callers += [tail for tail in device.recent_tails() if not tail.comms and tail.stream != stream.key]
        return [tail for tail in callers if _fits(tail, work)][:1]

    def _held_sources(self, work: QueuedWork, stream: Stream) -> list[QueuedWork]:
        # NCCL's own stream inherits its caller's waits, which still hold for the caller afterwards.
        passing = bool(work.comms) and not stream.kernels
        awaited: list[QueuedWork] = []
        still_held = []
        for wait in self.held:
            if passing and wait.record is None and wait.on_fresh_event:
                continue  # its caller is a side stream that waited for the current one
            sources = [] if stream.key in wait.refused else self._resolve(wait, work, stream, passing, awaited)
            awaited += sources
            if sources and not passing:
                self._forget(sources)
                for source in sources:
                    stream.seen[source.stream] = max(source.serial, stream.seen.get(source.stream, 0))
                    _note_waiter(source, wait.node)
                if stream.kernels or wait.record is None:
                    continue
            if not passing:
                wait.refused.add(stream.key)
            if self.device.placed - wait.serial < _PATIENCE:
                still_held.append(wait)
        self.held = still_held
        return awaited

    def _resolve(
        self, wait: _Wait, work: QueuedWork, stream: Stream, passing: bool, taken: list[QueuedWork]
    ) -> list[QueuedWork]:
        if wait.sources is not None:
            return [source for source in wait.sources if _fits(source, work)]
        spoken_for = set(taken)
        collectives = [
            other
            for other in self.unawaited
            if other.serial <= wait.serial and other not in spoken_for and _fits(other, work)
            if id(_comm(other)) not in self._promised
        ]
        if wait.record is not None:
            collectives = [other for other in collectives if wait.record.group in ("", _comm(other).group)]
            just_issued = [other for other in collectives if other.serial == wait.serial]
            return just_issued or collectives[:1]
        # Gathered weights are needed at once; gradients are waited for in order, at the end.
        collective = ([other for other in collectives if _comm(other).kind == "all_gather"] or collectives)[:1]
        if passing or (collective and not wait.on_fresh_event):
            return collective
        unseen = [tail for tail in wait.tails if _fits(tail, work) and tail.serial > stream.seen.get(tail.stream, 0)]
        computing = [tail for tail in unseen if not tail.comms]
        return computing + collective if stream is self.device.busiest else computing or collective

    def _forget(self, sources: list[QueuedWork]) -> None:
        for source in sources:
            if source.comms and source in self.unawaited:
                self.unawaited.remove(source)


def _fits(source: QueuedWork, work: QueuedWork) -> bool:
    return source.stream != work.stream and source.op.end <= work.op.start + DEVICE_SLACK


def _comm(work: QueuedWork) -> CommOp:
    assert work.comms
    return work.comms[0].comm


def _note_waiter(source: QueuedWork, node: int) -> None:
    for described in source.comms or ():
        described.comm.awaited_by = described.comm.awaited_by or node
