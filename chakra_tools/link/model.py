"""The linked trace: one rank's window, with each event in its place."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct, field

from chakra_tools.notes import Notes
from chakra_tools.records import Memory, Operator, Profiling, Site
from chakra_tools.traces.distributed import DistributedInfo
from chakra_tools.traces.events import DeviceOp, HostEvent


class Window(msgspec.Struct):
    """Nanoseconds from the trace's origin."""

    start: int
    host_end: int
    end: int  # of the last device work


class Matching(msgspec.Struct):
    method: str  # how the two traces' records were matched; "" without an execution trace
    operators: int  # in the window
    matched: int


class LinkedTrace(Struct):
    origin: int  # nanoseconds since the epoch
    window: Window
    placement: DistributedInfo
    matching: Matching
    events: list[HostEvent]  # in order of start; a parent stands before its children
    work: list[DeviceOp]  # in order of start
    host_header: dict[str, Any] = {}
    untimed: list[Operator] = []  # execution trace nodes of the window that Kineto has no record of
    notes: Notes = field(default_factory=Notes)
    profiling: Profiling = field(default_factory=Profiling)
    sites: list[Site] = []
    memory: Memory | None = None
