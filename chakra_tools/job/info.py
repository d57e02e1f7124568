"""A rank's metadata."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec

from chakra_tools.hardware.cluster import Cluster, Machine
from chakra_tools.hardware.profiler import Overhead
from chakra_tools.notes import Note
from chakra_tools.records import DeviceProperties, Group, Memory, Profiling, Site

_Ratio = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
_Speed = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 60)]
_NOT_EMPTY = msgspec.Meta(min_length=1)
_Lag = Annotated[int, msgspec.Meta(ge=-(1 << 30), le=1 << 30)]
_NO_OVERHEAD = Overhead()
_NO_MACHINE = Machine()


# The values of `Account.change_kinds`.
GRAPH_LAUNCH = "graph_launch"
LAZY_LAUNCH = "lazy_launch"
OP_SPEED = "op_speed"
OTHER_GPU = "other_gpu"
GPU_SPEED = "gpu_speed"
HOST_SPEED = "host_speed"
OTHER_DTYPE = "other_dtype"
OTHER_LAYERS = "other_layers"
FEWER_MICROBATCHES = "fewer_microbatches"


class ProfilerCost(msgspec.Struct, frozen=True):
    """What the profiler cost a rank in the trace. A prediction records it, since its own times no longer show that."""

    overhead: tuple[_Count, _Count, bool]  # an Overhead
    frames_per_operator: _Ratio  # Python calls that it recorded
    fitted_scale: _Ratio | None = None  # of the estimate, where the unprofiled step was captured
    # What-ifs since: the pattern of the operators that they changed, or None for the whole host, and the speed.
    host_speeds: tuple[tuple[str | None, _Speed], ...] = ()


class TracedAllReduce(msgspec.Struct, frozen=True, array_like=True):
    lane: int
    launch_ns: _Ratio  # on the host
    delay_ns: _Ratio  # from then to its start
    transfer_ns: _Ratio
    # With a CPU backend: the calls in which the host waited for it, counted from that of the last gradient.
    awaited_in: tuple[_Count, ...] | None = None


class TracedBuckets(msgspec.Struct, frozen=True):
    """What a trace told of DDP's all-reduces. A prediction with other buckets records it for a further edit."""

    ends: tuple[int, ...]  # the index of each traced bucket's last gradient
    all_reduces: Annotated[tuple[TracedAllReduce, ...], _NOT_EMPTY]
    # By rising size: the bytes, and the nanoseconds that they take beside backward and alone.
    times: Annotated[tuple[tuple[_Ratio, _Ratio, _Ratio], ...], _NOT_EMPTY]
    limits: tuple[_Ratio, _Ratio]  # of the prediction's first bucket, and of its others


PLAN_OF = "a plan of"  # how the first of a plan's changes begins


class Planned(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a plan's graphs were made from, so that an edit of the model can plan again."""

    settings: str  # JSON, which only the planner reads
    changes: _Count  # how many of the account's changes the settings hold for
    scales_by_block: bool = False  # its matmuls are in mxfp8, which its kernels do not show


class Merged(msgspec.Struct, frozen=True):
    """Which of several merged jobs a rank belongs to."""

    name: str
    first_rank: _Count
    ranks: _Count
    own_planned: Cluster  # what its Machine had for that before the merge


class Account(msgspec.Struct):
    """How a graph was made: its match counts, its notes, and the what-ifs that were applied to it."""

    match_method: str = ""
    operators: int = 0
    matched: int = 0
    device_events: int = 0
    costed_share: float | None = None  # of device compute time
    notes: list[Note] = []
    changes: list[str] = []  # what-ifs; with any, the graph is a prediction
    step_range: tuple[_Ratio, _Ratio] = (1.0, 1.0)  # of that prediction, as multiples of its step time
    folded: bool = False  # the ranks that have no graph do as those that have one
    typical_step: int | None = None  # of a prediction: the number of the step that was chosen in the measured run
    typical_steps: tuple[int, ...] = ()  # the same for each kind of step, where there are several
    step_spread: tuple[_Ratio, _Ratio] | None = None  # of a prediction: how the measured run's steps differed
    profiler_cost: ProfilerCost | None = None  # of a prediction that still holds it
    traced_buckets: TracedBuckets | None = None
    plan: Planned | None = None
    usual_lags: tuple[_Lag, ...] = ()  # of a prediction: the traced ones, by the causes in replay/run.py
    change_kinds: tuple[str, ...] = ()  # of a prediction: those of its changes that limit which others can follow
    starts_idle: bool = False  # of a prediction: the traced rank waited for no work from before the profile
    # Of a graph with a single step: the ids of a node, and of one that it waits for in the step before.
    waits_for_step_before: list[tuple[int, int]] = []
    merged: Merged | None = None

    def has_note(self, *keys: str) -> bool:
        return any(note.key in keys for note in self.notes)


class Info(msgspec.Struct):
    """A graph's metadata. Without `origin` the graph is another tool's, and has only whole microseconds."""

    origin: int | None = None  # nanoseconds since the epoch
    profiled: int | None = None
    rank: int | None = None
    world_size: int | None = None
    host_name: str = ""
    groups: list[Group] = []
    account: Account = msgspec.field(default_factory=Account)
    host_header: dict[str, Any] = {}
    devices: list[DeviceProperties] = []
    steps: tuple[int, ...] = ()  # the numbers of its ProfilerSteps
    profiling: Profiling = msgspec.field(default_factory=Profiling)
    machine: Machine = _NO_MACHINE
    sites: list[Site] = []
    memory: Memory | None = None
    overhead: Overhead = _NO_OVERHEAD  # worked out from its nodes, and not in its file
    version: str = "0.0.4"
    other_attrs: list[bytes] = []
    other_fields: bytes = b""  # that a later schema adds

    def copy(self) -> Info:
        replace = msgspec.structs.replace
        return replace(self, groups=[replace(group) for group in self.groups], account=replace(self.account))
