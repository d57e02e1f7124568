"""What Kineto measured, as small records. Times are nanoseconds from the trace's origin."""

from __future__ import annotations

from typing import Any

import msgspec

from chakra_tools.model import kinds
from chakra_tools.records import Operator

# What a host event is.
OPERATOR = kinds.OPERATOR
ANNOTATION = kinds.ANNOTATION
SPAN = kinds.SPAN
LAUNCH = kinds.LAUNCH_CALL
SYNC = kinds.SYNC_CALL
STREAM_WAIT = "stream_wait"
EVENT_RECORD = "event_record"
CALL_KINDS = frozenset({LAUNCH, SYNC, STREAM_WAIT, EVENT_RECORD})

TOKEN_COUNTS_WAIT = "[wait for token counts]"  # the name of a sync that no runtime call shows

# What device work is.
KERNEL = kinds.KERNEL
COPY = "gpu_memcpy"
MEMSET = "gpu_memset"

NONE = -1


class SyncRecord(msgspec.Struct, gc=False):
    """A `cuda_sync` record: what one runtime call waited for. NONE stands where it does not say."""

    device: int = 0
    stream: int = NONE
    on_stream: int = NONE
    on_record: int = NONE  # correlation id of the call that recorded the event


class HostEvent(msgspec.Struct, gc=False):
    name: str
    kind: str
    thread: int
    start: int
    end: int
    order: int = 0  # an operator's place in its thread; a runtime call's correlation id
    external_id: int = 0
    rf_id: int = 0
    sequence: int = NONE
    operator: Operator | None = None  # its record in the execution trace, or the shapes that Kineto recorded
    comm: dict[str, Any] | None = None  # Kineto's named communication arguments
    sync: SyncRecord | None = None
    parent: int = NONE  # index of the innermost operator around it
    exclusive: int = 0


class Frame(msgspec.Struct, gc=False):
    """A Python call."""

    start: int
    end: int
    thread: int
    name: str


class Allocation(msgspec.Struct, gc=False):
    """An allocation, or a free. NONE stands for totals that old traces lack."""

    time: int
    device: tuple[int, int]  # its type, of which 0 is the host, and its number
    growth: int
    allocated: int
    reserved: int


class DeviceOp(msgspec.Struct, gc=False):
    name: str
    kind: str
    device: int
    stream: int
    start: int
    end: int
    correlation: int = NONE
    external_id: int = 0
    bytes: int = 0
    comm: dict[str, Any] | None = None
    launch: int = NONE  # index of its launch call
    operator: int = NONE  # index of the operator that it belongs to
    inherited: bool = False  # launched before the window
    grid: tuple[int, ...] = ()
