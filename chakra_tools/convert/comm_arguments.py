"""Read what a communication call was asked to do, from whichever of its events recorded it."""

from __future__ import annotations

import re
from math import prod
from typing import Any

from msgspec import Struct

from chakra_tools.convert.comm_calls import CommCall
from chakra_tools.convert.splits import Splits
from chakra_tools.kernels.tensors import Argument, Tensor, inputs_of, item_size
from chakra_tools.model.kinds import TRANSFER_KINDS
from chakra_tools.records import int_list
from chakra_tools.text import plain_text
from chakra_tools.traces.distributed import rank_number
from chakra_tools.traces.events import NONE, HostEvent
from chakra_tools.traces.host import integer

_OUTPUTS_FIRST = ("all_gather", "reduce_scatter", "all_to_all", "gather")
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_LARGEST = 1 << 60
_NO_SPLITS = Splits()
_HOST_ATTRS = {
    "dtype": "dtype",
    "in_msg_nelems": "In msg nelems",
    "out_msg_nelems": "Out msg nelems",
    "pg_name": "Process Group Name",
    "pg_desc": "Process Group Description",
    "pg_size": "Group size",
}


class Arguments(Struct):
    """Each field is filled by the first source that knows it."""

    elements: int = NONE
    item_size: int = 0
    exact_bytes: int = NONE  # a list may mix dtypes
    sequence: int = NONE
    is_transfer: bool | None = None
    group_name: str = ""
    group_description: str = ""
    pointer: int | None = None
    group_size: int = 0
    group_ranks: tuple[int, ...] = ()
    local_rank: int = NONE  # the peer, the root, or the caller
    peer: int = NONE
    channel: int = 0
    in_splits: Splits = _NO_SPLITS
    out_splits: Splits = _NO_SPLITS
    out_elements: int = NONE
    row_elements: int = 0
    blocking: bool | None = None

    @property
    def bytes(self) -> int:
        size = self.exact_bytes
        if size < 0 and (self.elements == 0 or (self.elements > 0 and self.item_size)):
            size = self.elements * self.item_size
        return size if size < _LARGEST else NONE

    def take_tensors(self, tensors: list[Tensor]) -> None:
        if tensors and self.elements < 0:
            self.elements = sum(tensor.elements for tensor in tensors)
            if len(tensors) == 1 and tensors[0].shape:
                self.row_elements = prod(tensors[0].shape[1:])
            if all(tensor.item_size for tensor in tensors):
                self.exact_bytes = sum(tensor.bytes for tensor in tensors)
        self.item_size = self.item_size or next((tensor.item_size for tensor in tensors), 0)

    def take_stride(self, start: Any, stride: Any) -> None:
        first, step = rank_number(start), rank_number(stride)
        if not self.group_ranks and first is not None and (step or self.group_size == 1):
            self.group_ranks = tuple(first + place * (step or 0) for place in range(self.group_size))


def read_arguments(
    call: CommCall, kernel_args: dict[str, Any] | None = None, span: HostEvent | None = None
) -> Arguments:
    found = Arguments()
    if call.record is not None:
        _from_record(found, call.record)
        twin_attrs = call.record.operator.signature.extra if call.record.operator else ()
        _from_named(found, call.record.comm or {_HOST_ATTRS[n]: v for n, _, v in twin_attrs if n in _HOST_ATTRS})
    _from_named(found, kernel_args or {})
    if span is not None:
        _from_annotation(found, span)
    if call.operator is not None and (found.bytes < 0 or call.record is None or call.kind in TRANSFER_KINDS):
        _from_operator(found, call.kind, inputs_of(call.operator.operator), call.operator.name)
    if call.annotation is not None and (found.bytes < 0 or found.local_rank < 0):
        _from_annotation(found, call.annotation)
    return found


def _from_record(found: Arguments, record: HostEvent) -> None:
    args = inputs_of(record.operator)
    if record.operator and record.operator.id:
        name_at = next((place for place, arg in enumerate(args) if arg.type == "String"), 0)
    else:  # Kineto leaves strings out; the rank stands just before the name
        name_at = 4 if len(args) > 3 and args[3].type == "Scalar" else 3
    if name_at < 3 or len(args) < name_at + 3:
        return
    if name_at > 3:
        found.take_tensors(args[0].tensors)
    sequence, group, local_rank, _, in_splits, out_splits, *rest = (arg.value for arg in args[name_at - 3 :])
    if isinstance(sequence, list) and len(sequence) == 2:
        sequence, found.is_transfer = sequence[0], bool(sequence[1])
    found.sequence, found.local_rank = _natural(sequence), _natural(local_rank)
    found.in_splits, found.out_splits = Splits.of(in_splits), Splits.of(out_splits)
    if isinstance(group, list) and len(group) == 2:
        found.group_name, found.group_description = map(plain_text, group)
    elif isinstance(group, int):
        found.pointer = group % (1 << 63)
    if rest:
        found.group_size = rank_number(rest[2 if len(rest) >= 3 else 0]) or 0
    if len(rest) >= 3:
        found.take_stride(rest[0], rest[1])


def _from_named(found: Arguments, named: dict[str, Any]) -> None:
    if not named:
        return
    # The count goes with the dtype beside it: a complex tensor is recorded as twice as many floats.
    if found.exact_bytes < 0 and (elements := _natural(named.get("In msg nelems"))) >= 0:
        found.row_elements *= elements // found.elements if found.elements > 0 else 1
        found.elements, found.item_size = elements, item_size(str(named.get("dtype"))) or found.item_size
    if found.out_elements < 0:
        found.out_elements = _natural(named.get("Out msg nelems"))
    if found.sequence < 0:
        found.sequence = _natural(named.get("Seq"))
    if found.local_rank < 0:
        found.local_rank = _natural(named.get("Rank"))
    if found.pointer is None and "Process Group ID" in named:
        found.pointer = integer(named["Process Group ID"]) % (1 << 63)
    found.item_size = found.item_size or item_size(str(named.get("dtype")))
    found.group_name = found.group_name or plain_text(named.get("Process Group Name"))
    found.group_description = found.group_description or plain_text(named.get("Process Group Description"))
    found.group_size = found.group_size or rank_number(named.get("Group size")) or 0
    ranks = int_list(named.get("Process Group Ranks"))
    found.group_ranks = found.group_ranks or (ranks if len(ranks) == found.group_size else ())
    found.take_stride(named.get("Global rank start"), named.get("Global rank stride"))
    found.in_splits = found.in_splits.or_else(Splits.of(named.get("In split size")))
    found.out_splits = found.out_splits.or_else(Splits.of(named.get("Out split size")))
    peer = rank_number(named.get("Dst Rank" if named.get("Collective name") == "send" else "Src Rank"))
    found.peer = found.peer if peer is None else peer


def _from_annotation(found: Arguments, event: HostEvent) -> None:
    found.take_tensors([tensor for arg in inputs_of(event.operator) for tensor in arg.tensors])
    if found.local_rank < 0 and (route := re.search(r"\d+(?:->|<-)(\d{1,7})$", event.name)):
        found.local_rank = int(route.group(1))


def _from_operator(found: Arguments, kind: str, args: list[Argument], name: str) -> None:
    values = [arg.value for arg in args] + [None] * 5
    data_at = 1 if kind in _OUTPUTS_FIRST else 0
    if kind != "barrier" and len(args) > data_at:
        found.take_tensors(args[data_at].tensors)
    found.blocking = next((not value for value in values[max(0, len(args) - 2) :] if isinstance(value, bool)), None)
    if "any_source" in name:
        found.channel = max(0, _natural(values[2]))
    elif kind in TRANSFER_KINDS:
        found.local_rank = found.local_rank if found.local_rank >= 0 else _natural(values[2])
        found.channel = max(0, _natural(values[3]))
    elif kind in _ROOTED and found.local_rank < 0:
        found.local_rank = _natural(values[2 if kind == "broadcast" else 3])
    elif kind == "all_to_all" and len(args) > 1:
        _splits_from_operator(found, args, is_single="base" in name)
    elif kind in ("all_gather", "reduce_scatter") and len(args) > 1 and not found.group_size:
        shard, whole = sorted(map(_elements, args[:2]))
        found.group_size = (rank_number(whole // shard) or 0) if shard and whole % shard == 0 else 0


def _splits_from_operator(found: Arguments, args: list[Argument], is_single: bool) -> None:
    if is_single:
        received, sent = (Splits.of(args[place].value if place < len(args) else None) for place in (3, 4))
    else:
        received, sent = (Splits(tuple(tensor.elements for tensor in arg.tensors)) for arg in args[:2])
        found.row_elements = 1
    found.out_splits, found.in_splits = found.out_splits.or_else(received), found.in_splits.or_else(sent)
    found.group_size = found.group_size or len(sent.first)


def _elements(arg: Argument) -> int:
    return sum(tensor.elements for tensor in arg.tensors)


def _natural(value: Any) -> int:
    number = integer(value, NONE)
    return number if 0 <= number < _LARGEST else NONE
