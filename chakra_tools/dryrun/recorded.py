"""What a worker sends back of one rank: its events in order, as a profiler has them but with no times."""

from __future__ import annotations

import builtins
from typing import Literal

from msgspec import Struct

from chakra_tools.hardware.host_costs import Launcher
from chakra_tools.hardware.op_spec import OpSpec
from chakra_tools.notes import Note
from chakra_tools.records import EMPTY_LIST, NO_OPERATOR, Group, Memory, Operator, Signature

NO_EVENT = -1
Place = Literal["gpu", "host", "HtoD", "DtoH"]  # where an operator works, or which way it copies


class OperatorInfo(Struct):
    """What all calls of one operator on tensors of the same shapes and types have in common."""

    name: str
    signature: Signature
    bytes: int  # read and written
    dtype: str  # of its first floating-point operand
    uses_tf32: bool

    tensors: int
    elements: int  # of the largest
    is_strided: bool  # it works element by element on tensors that are laid out differently
    place: Place = "gpu"
    settings: builtins.bytes = b""  # the scalars that its FLOPs may depend on
    most_flops: int = 0  # if it multiplies its largest matrices, for all that we know
    is_deterministic: bool = False  # the script asks for such kernels


class CollectiveCall(Struct):
    kind: str
    bytes: int  # of this rank's input
    group: int  # a place in `RecordedRank.groups`
    peer: int = -1  # a global rank
    local_peer: int = -1  # the peer, or the root, in the group's own numbering
    tag: int = 0
    in_splits: tuple[int, ...] = ()
    out_splits: tuple[int, ...] = ()


class RecordedEvent(Struct, array_like=True, gc=False):
    """An operator, or an annotation if it has no `info_index`. Events name each other by their index."""

    name: str
    parent: int
    info_index: int = -1  # into `RecordedRank.operator_infos`
    inputs: bytes = b"[]"
    outputs: bytes = b"[]"
    sequence: int = -1  # autograd's
    site: int = 0  # a place in `RecordedRank.sites`
    free_operators: int = 0  # views and allocations since the event before, which launch nothing
    subclass_operators: int = 0  # operators that went through DTensor or its like since then
    stream: int | None = None  # None if it launches nothing
    after: tuple[int, ...] = ()  # what its work waits for on other streams
    collective: CollectiveCall | None = None
    awaits: tuple[int, ...] | None = None  # what the host waits for; None if it does not
    launcher: Launcher = "eager"
    is_recomputed: bool = False  # a forward operator that a checkpoint runs again during backward
    streams_before: tuple[int, ...] = ()  # whose last work before the recording it waits for


class RecordedRank(Struct):
    rank: int
    events: list[RecordedEvent]
    operator_infos: list[OperatorInfo]
    sites: list[tuple[str, str]]
    groups: list[Group]  # all that the script made, in order, with this rank or without
    memory: Memory
    notes: list[Note]

    def info_of(self, event: RecordedEvent) -> OperatorInfo | None:
        """Return None for an annotation."""
        return self.operator_infos[event.info_index] if event.info_index >= 0 else None

    def spec_of(self, event: RecordedEvent) -> OpSpec:
        info = self.info_of(event)
        record = Operator(
            id=1,
            name=info.name if info else event.name,
            parent=0,
            rf_id=0,
            fw_parent=0,
            seq_id=event.sequence,
            inputs=event.inputs if info else EMPTY_LIST,
            outputs=event.outputs if info else EMPTY_LIST,
            signature=info.signature if info else NO_OPERATOR.signature,
        )
        return OpSpec(record, is_strided=bool(info and info.is_strided))
