"""Mend device times that cannot be true.

Three things must hold: work starts after its launch, a stream runs its work in order, and a sync ends after the work
that it waits for. Where a shift of the device's clock explains what breaks them, no kernel is at fault.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from operator import attrgetter
from statistics import median_low
from typing import NamedTuple

from chakra_tools.notes import Notes
from chakra_tools.text import ms, short
from chakra_tools.traces.events import KERNEL, LAUNCH, NONE, SYNC, DeviceOp, HostEvent

_ROUNDING = 2_000  # nanoseconds; old traces have whole microseconds
_NOISE = 20_000  # between the two clocks
_BACK_TO_BACK = 10_000
_MOST_NAMED = 3
Launched = tuple[HostEvent, DeviceOp]


class _Sync(NamedTuple):
    call: HostEvent
    launched: int  # how many pieces of work were launched before it
    awaited: list[DeviceOp]  # the last work of each stream that it waited for
    certain: bool  # otherwise its stream is a guess

    @property
    def lateness(self) -> int:
        return max(op.end for op in self.awaited) - self.call.end


def mend_device_times(work: list[DeviceOp], calls: list[HostEvent], notes: Notes) -> None:
    launches = {call.order: call for call in calls if call.kind is LAUNCH}
    syncs = sorted(
        (call for call in calls if call.kind is SYNC and "Synchronize" in call.name), key=attrgetter("start")
    )
    by_device = defaultdict(list)
    for op in work:
        by_device[op.device].append(op)
    clipped: list[tuple[DeviceOp, int]] = []
    for device, device_work in by_device.items():
        launched = [(launches[op.correlation], op) for op in device_work if op.correlation in launches]
        launched.sort(key=lambda pair: (pair[0].start, pair[0].order, pair[1].start))
        device_syncs = [call for call in syncs if (call.sync.device == device if call.sync else len(by_device) == 1)]
        clipped += _clip_by_stream_order(device_work, launches)
        sync_waits = _awaiting(device_syncs, launched)
        if offset := _clock_offset(launched, sync_waits):
            _shift(device_work, offset)
            text = f"the clock of device {device} is {abs(offset) / 1000:,.1f} µs {'late' if offset > 0 else 'early'}"
            notes.say("repaired", "device_clock", f"{text}; this clock skew was taken out")
        clipped += _mend_between_syncs(launched, sync_waits, notes)
        _move_behind_launch(launched, notes)
    for op, claimed in clipped[:_MOST_NAMED]:
        text = f"{short(op.name, 40)!r} claims {ms(claimed)}, past work or a sync that followed it"
        notes.say("repaired", "work_overlong", f"{text}; clipped to {ms(op.end - op.start)}")
    notes.count("repaired", "work_overlong", "further overlong device events, clipped", len(clipped[_MOST_NAMED:]))


def _clip_by_stream_order(work: list[DeviceOp], launches: dict[int, HostEvent]) -> list[tuple[DeviceOp, int]]:
    """Clip a kernel that outlasts one launched behind it, unless work that starts at its end confirms that end."""
    by_stream = defaultdict(list)
    clipped = []
    for op in sorted(work, key=attrgetter("start", "correlation")):
        by_stream[op.stream].append(op)
    for ops in by_stream.values():
        starts = [op.start for op in ops]
        for index, op in enumerate(ops[:-1]):
            following = ops[index + 1]
            if following.end + _NOISE >= op.end or not _was_launched_behind(following, op, launches):
                continue
            after = bisect_left(starts, op.end - _ROUNDING)
            queued_behind = after < len(ops) and starts[after] <= op.end + _BACK_TO_BACK
            if not (queued_behind and ops[after - 1].end + _BACK_TO_BACK < op.end):
                clipped.append((op, op.end - op.start))
                op.end = following.start
    return clipped


def _was_launched_behind(following: DeviceOp, op: DeviceOp, launches: dict[int, HostEvent]) -> bool:
    """The kernels of one graph may run side by side, and so may a copy and a kernel on one hardware queue."""
    if following.correlation <= op.correlation or (following.kind is not KERNEL and op.kind is KERNEL):
        return False
    launch = launches.get(following.correlation)
    earlier = launches.get(op.correlation)
    too_early = launch and following.start < launch.start - _NOISE
    return not too_early or bool(earlier and op.start < earlier.start - _NOISE)


def _awaiting(calls: list[HostEvent], launched: list[Launched]) -> list[_Sync]:
    tails: dict[int, DeviceOp] = {}
    syncs = []
    count = 0
    for call in calls:
        while count < len(launched) and launched[count][0].end <= call.start:
            op = launched[count][1]
            if op.stream not in tails or op.start >= tails[op.stream].start:
                tails[op.stream] = op
            count += 1
        running = [op for op in tails.values() if op.end > call.start]
        if "Device" in call.name or "Ctx" in call.name:
            awaited = running
            certain = True
        elif "Stream" not in call.name:
            continue
        elif call.sync and call.sync.stream != NONE:
            awaited = [op for op in running if op.stream == call.sync.stream]
            certain = True
        elif call.end - call.start > _NOISE:
            awaited = sorted(running, key=lambda op: abs(op.end - call.end))[:1]
            certain = False
        else:
            continue
        if awaited:
            syncs.append(_Sync(call, count, awaited, certain))
    return syncs


def _clock_offset(launched: list[Launched], syncs: list[_Sync]) -> int:
    """Return how late the device's clock is. That is 0 unless one offset mends most of what is wrong, and breaks
    nothing.
    """
    if not launched:
        return 0
    leads = sorted(op.start - call.start for call, op in launched)
    lateness = [sync.lateness for sync in syncs]
    if early := leads[: bisect_left(leads, -_ROUNDING)]:
        offset = min(lead for lead in early if lead >= 2 * median_low(early[len(early) // 2 :]) - _NOISE)
        fits = all(late <= offset + _ROUNDING for late in lateness)
        return offset if fits and (len(early) > 1 or len(leads) == 1 or syncs) else 0
    explained = [late for late in lateness if _ROUNDING < late <= leads[0]]
    if 2 * len(explained) <= len(lateness):
        return 0
    # Midway between the least that the syncs demand, and the most that the launches allow.
    room = min(op.start - call.end for call, op in launched) - max(explained)
    return max(explained) + min(max(0, room), _BACK_TO_BACK) // 2


def _shift(work: list[DeviceOp], offset: int) -> None:
    for op in work:
        op.start = op.start - offset
        op.end = op.end - offset


def _mend_between_syncs(launched: list[Launched], syncs: list[_Sync], notes: Notes) -> list[tuple[DeviceOp, int]]:
    """Mend a drifting clock, whose offset changes at each sync that drains the device. Return what was clipped."""
    clipped = []
    first = 0
    reach = -(1 << 62)
    for sync in syncs:
        stretch = launched[first : sync.launched]
        if not sync.certain and sync.awaited[0] is not launched[sync.launched - 1][1]:
            continue
        first = sync.launched
        ops = [op for _, op in stretch]
        offset = _clock_offset(stretch, [sync]) if stretch else 0
        drained = ops and max(op.end for op in ops) <= max(op.end for op in sync.awaited)
        if abs(offset) > _NOISE and drained and min(op.start for op in ops) - offset >= reach:
            _shift(ops, offset)
            notes.count("repaired", "device_clock_drift", "device events shifted, as their clock drifts", len(ops))
        for op in sync.awaited if sync.certain else ():
            if op.start < sync.call.end < op.end - _NOISE:
                clipped.append((op, op.end - op.start))
                op.end = sync.call.end
        reach = max([reach, *(op.end for op in ops)])
    return clipped


def _move_behind_launch(launched: list[Launched], notes: Notes) -> None:
    """Move a single event that is far too early to where its stream has room for it."""
    if not any(op.start < call.start - _NOISE for call, op in launched):
        return
    by_stream = defaultdict(list)
    for call, op in launched:
        by_stream[op.stream].append((call, op))
    for stream_work in by_stream.values():
        for index, (call, op) in enumerate(stream_work):
            start = max(call.end, stream_work[index - 1][1].end) if index else call.end
            fits = (
                index + 1 == len(stream_work)
                or start + op.end - op.start <= stream_work[index + 1][1].start + _ROUNDING
            )
            if op.start < call.start - _NOISE and fits:
                _shift([op], op.start - start)
                notes.count("repaired", "work_before_launch", "device events timed before their launch, moved after it")
