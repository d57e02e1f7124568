"""Records that pass unchanged from a trace to a graph."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

EMPTY_LIST = b"[]"
MAX_WORLD = 1 << 22  # ranks
DeviceProperties = dict[str, int | str]  # one GPU, as Kineto describes it
WEIGHTS = "weights"
GRADIENTS = "gradients"
OPTIMIZER_STATE = "optimizer_state"
ACTIVATIONS = "activations"
MEMORY_PARTS = (WEIGHTS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS)
_CURVE_POINTS = 120
_WITH_WORKSPACES = 1.07  # an estimate of what workspaces and the allocator's gaps add to a count of tensors
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 60)]
_Time = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]  # since the epoch
Collections = tuple[tuple[_Time, _Count], ...]  # the start and length of Python's long garbage collections
_decode = msgspec.json.Decoder().decode


class Signature(msgspec.Struct, gc=False, eq=False):
    """What all calls of one operator on tensors of the same shapes and types share. Its lists are JSON text."""

    schema: str = ""
    scope: int = 0
    tid: int = 0
    fw_tid: int = 0
    input_shapes: bytes = EMPTY_LIST
    input_types: bytes = EMPTY_LIST
    output_shapes: bytes = EMPTY_LIST
    output_types: bytes = EMPTY_LIST
    input_strides: bytes = b""
    output_strides: bytes = b""
    extra: tuple[tuple[str, str, Any], ...] = ()  # further host attributes: name, type, value


class Operator(msgspec.Struct, gc=False):
    """One node of a host trace. With id 0 it holds only what Kineto recorded of an operator."""

    id: int
    name: str
    parent: int
    rf_id: int
    fw_parent: int
    seq_id: int
    inputs: bytes
    outputs: bytes
    signature: Signature


NO_OPERATOR = Operator(
    id=0,
    name="",
    parent=0,
    rf_id=0,
    fw_parent=0,
    seq_id=-1,
    inputs=EMPTY_LIST,
    outputs=EMPTY_LIST,
    signature=Signature(),
)


class Group(msgspec.Struct, omit_defaults=True):
    """A process group, as far as one rank's trace tells."""

    name: str  # PyTorch's name; "@..." stands for a pointer or a stream, which mean nothing to other ranks
    size: int = 0  # 0: unknown
    ranks: tuple[int, ...] = ()  # global ranks in the group's own order; empty: unknown
    description: str = ""
    position: int = -1  # this rank's place in the group, where only that is known
    pointer: int = 0


class Profiling(msgspec.Struct, omit_defaults=True, frozen=True):
    """What a rank's trace tells of the profiler's cost. Times are nanoseconds."""

    unprofiled_step: _Count | None = None  # as `capture` timed it
    frames: _Count = 0  # Python calls that it recorded in the window
    removed: bool = False  # the graph is a prediction without it
    collections: Collections = ()


class Site(msgspec.Struct, array_like=True):
    """Where in the user's program some operators were called."""

    module: str
    source: str
    at: list[_Count]  # indexes of events in a linked trace; ids of nodes in a graph


class Memory(msgspec.Struct, omit_defaults=True):
    """What a rank's tensors took on its GPU, or in a CPU job on its host. Figures are bytes."""

    found_by: Literal["kineto", "lifetimes", "dry_run"]
    peak: _Count
    curve: list[tuple[_Count, _Count]]  # an event or node, and the highest size from there to the next point
    parts: dict[str, _Count] = {}  # at the peak
    reserved: _Count | None = None
    is_partial: bool = False  # it lacks what was allocated before the profile
    is_upper_bound: bool = False  # after a change that saves memory which we cannot count

    def fits(self, capacity: int | None) -> bool | None:
        """Tell whether it fits, or return None where that is open. Every command goes by this rule."""
        if capacity is None:
            return None
        if self.peak > capacity:
            return None if self.is_upper_bound else False
        return None if self.is_partial or self.may_need > capacity else True

    @property
    def may_need(self) -> float:
        """The bytes with which it surely fits, allowing for workspaces and the allocator's gaps."""
        with_workspaces = self.peak if self.found_by == "kineto" else self.peak * _WITH_WORKSPACES
        if self.found_by == "dry_run":  # its allocator has given back all that it could before it went beyond
            return max(with_workspaces, self.reserved or 0)
        return with_workspaces


def as_upper_bound(memory: Memory | None) -> Memory | None:
    return memory and msgspec.structs.replace(memory, is_upper_bound=True)


def all_fit(memories: Iterable[Memory | None], capacities: Iterable[int | None]) -> bool | None:
    """Tell whether each rank's memory fits its GPU, or return None where that is open."""
    answers = {memory.fits(capacity) if memory else None for memory, capacity in zip(memories, capacities, strict=True)}
    if False in answers:
        return False
    return None if None in answers else True


def thinned(curve: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Reduce a memory curve to few points. Each keeps the highest size of its interval, so the peak stays."""
    stride = math.ceil(len(curve) / _CURVE_POINTS)
    points = []
    for first in range(0, len(curve), stride):
        stretch = curve[first : first + stride]
        points.append((stretch[0][0], max(size for _, size in stretch)))
    return points


def parse_json(text: bytes | str) -> Any:
    """Parse JSON that was only skimmed when it was read; None if it does not parse."""
    try:
        return _decode(text)
    except (msgspec.DecodeError, UnicodeError):
        try:
            return json.loads(text)  # also takes lone surrogates and numbers out of range
        except ValueError:
            return None


def parse_list(text: bytes | str) -> list[Any]:
    value = parse_json(text)
    return value if isinstance(value, list) else []


def integer(value: Any, default: int = 0) -> int:
    if isinstance(value, int):
        return value
    if value is None:
        return default
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        return default


def int_list(value: Any) -> tuple[int, ...]:
    """Return a list of natural numbers, which may be given as JSON text. One that Kineto shortened gives ()."""
    items = parse_list(value) if isinstance(value, str) else value
    if not isinstance(items, list):
        return ()
    for item in items:  # twice as fast as all() on lists this short
        if type(item) is not int or not 0 <= item < 1 << 62:
            return ()
    return tuple(items)


class Kernel(NamedTuple):
    """The description of a kernel or a copy. An empty field is unknown."""

    family: str = ""
    dtype: str = ""
    grid: tuple[int, ...] = ()


class OperatorCall(NamedTuple):
    """An operator on tensors of certain shapes and types. Both lists are text, as Python prints them."""

    name: str
    shapes: str
    types: str
