"""Sort DDP's gradients into other buckets. A bucket's all-reduce starts when its last gradient is ready."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from itertools import accumulate, cycle, groupby
from statistics import fmean
from typing import NamedTuple

import msgspec
import numpy as np

from chakra_tools.errors import ChakraError
from chakra_tools.hardware.uncertainty import EDIT_ERROR_WITHOUT_COST
from chakra_tools.job.info import TracedAllReduce, TracedBuckets
from chakra_tools.job.kinds import COMM_WAIT, CPU_DEVICE, WAIT
from chakra_tools.notes import Notes
from chakra_tools.predict.model.parameters import ACCUMULATION, gradients_in
from chakra_tools.predict.model.rearranging import comm_like, wait_for, without_launches
from chakra_tools.predict.model.retiming import Retimer, widen_range
from chakra_tools.predict.program.program import (
    REDUCTION,
    Call,
    Comm,
    Link,
    Op,
    Program,
    last_kernel,
    main_stream,
    ops_of,
)
from chakra_tools.predict.what_if import MEBIBYTE

# From DistributedDataParallel: with its default size, the first bucket is smaller, so that it can start early.
_DEFAULT_LIMIT = 25 * MEBIBYTE
_DEFAULT_FIRST_LIMIT = MEBIBYTE
_NO_LIMIT = 1 << 60
_TABULATED_SIZES = np.geomspace(1 << 6, 1 << 40, 69).tolist()  # two for each doubling
_QUICKER = 0.1  # the share of the traced bytes that went at least as fast as an all-reduce alone does
_SAME_SIZE = 0.02  # how far two totals of bytes may differ
_WIRE_SHARES = (1, 0.5)  # of the gradients' bytes; a hook may send them in 16 bits


class Limits(NamedTuple):
    """A bucket is full once it holds that many bytes."""

    first: float
    others: float

    def bucket_ends(self, sizes: Sequence[float]) -> list[int]:
        """Return the index of each bucket's last gradient."""
        ends: list[int] = []
        held = 0.0
        for index, size in enumerate(sizes):
            held += size
            if held >= (self.others if ends else self.first) or index == len(sizes) - 1:
                ends.append(index)
                held = 0
        return ends


DEFAULT_LIMITS = Limits(_DEFAULT_FIRST_LIMIT, _DEFAULT_LIMIT)


class Buckets:
    """The all-reduces that a rank's backward passes launch from their gradients' hooks."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._all_reduces: list[Op] = []
        self._sizes: list[float] = []  # of the gradients of one pass
        self._ends: list[int] = []
        self._wire_share = 1.0
        self._taken_out: list[TracedAllReduce] = []
        self._recorded = program.info.account.traced_buckets  # by an earlier edit, whose buckets the step now has
        self.knows_gradients = True
        passes = (program.calls[span.start : span.stop] for span in _backward_passes(program.calls))
        self.exist = all(map(self._read_pass, passes)) and bool(self._all_reduces)

    def _read_pass(self, calls: list[Call]) -> bool:
        """Return whether its all-reduces, if it has any, carry its gradients."""
        gradients = gradients_in(calls)
        all_reduces = {index: op for index, call in enumerate(calls) for op in _gradient_all_reduces(call)}
        if not all_reduces:
            return True
        places = list(gradients)
        ends = [sum(place < index for place in places) - 1 for index in all_reduces]
        wire_bytes = [op.comm.record.bytes for op in all_reduces.values() if op.comm]
        if not places or min(wire_bytes) < 0 or ends[-1] != len(places) - 1:
            return False

        sizes = [float(gradient.bytes) if gradient else 0.0 for gradient in gradients.values()]
        if any(gradients.values()):
            self._wire_share = sum(wire_bytes) / max(1.0, sum(sizes))
            if self._wire_share not in _WIRE_SHARES:
                return False
        else:
            self.knows_gradients = False
            for start, end, of_bucket in zip([-1, *ends], ends, wire_bytes, strict=False):
                sizes[start + 1 : end + 1] = [of_bucket / max(1, end - start)] * (end - start)
        for place, size in zip(places, sizes, strict=True):
            calls[_last_call_of_gradient(calls, place, gradients)].gradient_bytes = size
        self._all_reduces += all_reduces.values()
        self._sizes = sizes
        self._ends = ends
        return True

    def has_limit(self, size: int) -> bool:
        """Tell whether the step's buckets are those that DDP makes for that size."""
        if not self.knows_gradients:
            return self.traced_limits().others == size
        if self._recorded and not self._is_restored_by(Limits(size, size)):
            return Limits(size, size).bucket_ends(self._sizes) == self._ends
        if self._recorded:
            return tuple(self._ends) == self._recorded.ends
        return self._makes(size, self._ends)

    def _makes(self, size: float, ends: Sequence[int]) -> bool:
        choices = Limits(size, size), Limits(min(size, _DEFAULT_FIRST_LIMIT), size)
        return any(limits.bucket_ends(self._sizes) == list(ends) for limits in choices)

    def require_gradient_sizes(self) -> None:
        if self._recorded and not self.knows_gradients:
            raise ChakraError(
                "These graphs have edited buckets, and without shapes only the traced ones tell the gradients' sizes.",
                "Give this size on the traced graphs.",
            )

    def traced_limits(self) -> Limits:
        """Return the limits of the step's buckets.

        Those of a trace are the default if it fits, or else the roundest size that every full bucket holds.
        """
        if self._recorded:
            return Limits(*self._recorded.limits)
        totals = [0.0, *accumulate(self._sizes)]
        held = [totals[end + 1] - totals[start + 1] for start, end in zip([-1, *self._ends], self._ends, strict=False)]
        default = DEFAULT_LIMITS
        if not self.knows_gradients:
            least = min(held[1:-1], default=_DEFAULT_LIMIT)
            is_default = _DEFAULT_LIMIT <= least < 2 * _DEFAULT_LIMIT
            return default if is_default else Limits(held[0], least)
        if default.bucket_ends(self._sizes) == self._ends:
            return default
        if len(held) == 1:
            return Limits(_NO_LIMIT, _NO_LIMIT)
        least = min(held[:-1])
        for size in (least // (5 * MEBIBYTE) * 5 * MEBIBYTE, least // MEBIBYTE * MEBIBYTE, least):
            if size and Limits(size, size).bucket_ends(self._sizes) == self._ends:
                return Limits(size, size)
        return Limits(held[0], min(held[1:-1], default=max(held)))

    def take_out(self) -> None:
        """Remove the all-reduces from the step, and remember their times.

        The buckets do not line up with the layers, so those are found and copied without them.
        """
        until_start_ns: dict[Op, float] = {}  # from the start of its call
        waiters = defaultdict(list)
        for call in self._program.calls:
            until_start_ns.update(zip(call.ops, accumulate(op.work for op in call.ops), strict=True))
            for op in call.ops:
                for link in op.links if op.role == WAIT else ():
                    waiters[link.source].append(op)
        self._program.calls, launches_ns = without_launches(self._program.calls, self._all_reduces)
        if len(launches_ns) != len(self._all_reduces):
            launches_ns = [sum(launches_ns) / len(self._all_reduces)] * len(self._all_reduces)

        calls_since_gradient = {}
        last_gradient = 0
        for index, call in enumerate(self._program.calls):
            last_gradient = index if call.gradient_bytes else last_gradient
            calls_since_gradient.update(dict.fromkeys(call.ops, index - last_gradient))
        for op, launch_ns in zip(self._all_reduces, launches_ns, strict=True):
            waits = tuple(calls_since_gradient[wait] for wait in waiters[op] if wait in calls_since_gradient)
            delay_ns = max(op.work, until_start_ns[op] - launch_ns)
            awaited_in = waits if op.device == CPU_DEVICE else None
            self._taken_out.append(TracedAllReduce(op.lane, launch_ns, delay_ns, op.time, awaited_in))

    def put_in(self, limits: Limits, retimer: Retimer, notes: Notes) -> None:
        calls = self._program.calls
        stream = main_stream(calls)
        before: dict[int, list[Call]] = defaultdict(list)  # what goes in front of the call at each index
        traced = self._as_traced(limits, retimer)
        self._program.info.account.traced_buckets = traced
        lanes = sorted({all_reduce.lane for all_reduce in traced.all_reduces})
        launch_ns = fmean(all_reduce.launch_ns for all_reduce in traced.all_reduces)
        as_traced = cycle(traced.all_reduces)
        for span in _backward_passes(calls):
            places = [index for index in span if calls[index].gradient_bytes]
            sizes = [calls[index].gradient_bytes for index in places]
            copies = _copies_back(calls, span.stop)
            first = 0
            is_restored = len(sizes) == len(self._sizes) and self._is_restored_by(limits)
            for number, last in enumerate(traced.ends if is_restored else limits.bucket_ends(sizes)):
                size = round(sum(sizes[first : last + 1]) * self._wire_share)
                beside_backward_ns, alone_ns = _times_at(traced, size)
                transfer_ns = alone_ns if last == len(sizes) - 1 else beside_backward_ns  # backward has ended by then
                like = TracedAllReduce(lanes[number % len(lanes)], launch_ns, self._all_reduces[-1].work, transfer_ns)
                if is_restored:
                    like = next(as_traced)

                ready = places[last]
                records = (calls[ready].head, *calls[ready].head.ancestors())
                hook = next(record for record in records if record.name.startswith(ACCUMULATION))
                kernel = last_kernel(calls[span.start : ready + 1], stream)
                call = comm_like(self._all_reduces[-1], like.launch_ns, hook, hook, kernel)
                call.phase = "backward"
                _resize(call, size, like.transfer_ns, max(like.transfer_ns, beside_backward_ns))
                all_reduce = call.ops[-1]
                all_reduce.lane = like.lane
                all_reduce.times = (like.delay_ns,)
                before[ready + 1].append(call)

                if not _wait_as_traced(all_reduce, like, calls[places[-1] :]):
                    knows_copies = len(copies) == len(places)
                    needed_at = copies[first] if knows_copies else span.stop
                    earlier = calls[copies[first - 1] if first and knows_copies else places[-1] + 1 : needed_at]
                    for wait in wait_for(all_reduce, calls[needed_at:], stream, earlier):
                        wait.phase = REDUCTION
                        before[needed_at].append(wait)
                first = last + 1
        new_calls = []
        for index in range(len(calls) + 1):
            new_calls += sorted(before[index], key=lambda call: call.phase == REDUCTION)
            new_calls += calls[index : index + 1]
        self._program.calls = new_calls
        if not self.knows_gradients:
            text = "the trace has no shapes, so the gradients in each of DDP's buckets are taken to be equally large"
            notes.say("guessed", "gradient_sizes", text)

    def _is_restored_by(self, limits: Limits) -> bool:
        """Tell whether they undo an earlier edit, since they would have left the trace as it was."""
        return self._recorded is not None and self._makes(limits.others, self._recorded.ends)

    def _as_traced(self, limits: Limits, retimer: Retimer) -> TracedBuckets:
        """Return the traced all-reduces and what they tell of other sizes, at the speeds that the job has now."""
        comms = [op.comm for op in self._all_reduces if op.comm]
        recorded = self._recorded
        if recorded is None:
            return TracedBuckets(
                ends=tuple(self._ends),
                all_reduces=tuple(self._taken_out),
                times=tuple((size, *_times_like(comms, round(size), retimer)) for size in _TABULATED_SIZES),
                limits=limits,
            )

        # What-ifs since the earlier edit show in how the step's times differ from those that it was given.
        if tuple(self._ends) == recorded.ends:
            given_ns = fmean(traced.transfer_ns for traced in recorded.all_reduces)
        else:
            of_a_pass = [_times_at(recorded, comm.record.bytes) for comm in comms[-len(self._ends) :]]
            given_ns = fmean([*(beside_ns for beside_ns, _ in of_a_pass[:-1]), of_a_pass[-1][1]])
        network = fmean(comm.transfer for comm in comms) / max(1.0, given_ns)
        launch_ns = fmean(all_reduce.launch_ns for all_reduce in self._taken_out)
        host = launch_ns / max(1.0, fmean(traced.launch_ns for traced in recorded.all_reduces))
        return TracedBuckets(
            ends=recorded.ends,
            all_reduces=tuple(_sped_up(traced, host, network) for traced in recorded.all_reduces),
            times=tuple((size, beside * network, alone * network) for size, beside, alone in recorded.times),
            limits=limits,
        )


def _sped_up(traced: TracedAllReduce, host: float, network: float) -> TracedAllReduce:
    """Return it with its times on the host and on the network multiplied by those factors."""
    times_ns = traced.launch_ns * host, traced.delay_ns * host, traced.transfer_ns * network
    return TracedAllReduce(traced.lane, *times_ns, traced.awaited_in)


def _wait_as_traced(all_reduce: Op, traced: TracedAllReduce, calls: Sequence[Call]) -> bool:
    """Make the host wait where it did in the trace, and return whether it could. `calls` start at the last gradient."""
    if traced.awaited_in is None:
        return False
    waits = [
        next((op for op in ops_of(calls[index : index + 1]) if op.role == WAIT), None) for index in traced.awaited_in
    ]
    if not all(waits):
        return False
    for wait in filter(None, waits):
        wait.links += (Link(all_reduce, COMM_WAIT),)
        wait.awaits += (all_reduce,)
    return True


def _times_like(traced: list[Comm], size: int, retimer: Retimer) -> tuple[float, float]:
    """Return an all-reduce's time beside backward and alone, from the traced ones. The larger of those count for more.

    Backward slowed most of them. With nothing beside it, it runs as the quicker ones did.
    """
    times_ns = np.array([retimer.comm_model(comm, size) for comm in traced])
    weights = np.array([comm.record.bytes + 1.0 for comm in traced])
    beside_backward_ns = float(np.average(times_ns, weights=weights))
    order = np.argsort(times_ns)
    alone_ns = float(times_ns[order[np.searchsorted(np.cumsum(weights[order]), _QUICKER * weights.sum())]])
    return beside_backward_ns, min(alone_ns, beside_backward_ns)


def _times_at(traced: TracedBuckets, size: int) -> tuple[float, float]:
    sizes, beside_backward_ns, alone_ns = np.array(traced.times).T
    return float(np.interp(size, sizes, beside_backward_ns)), float(np.interp(size, sizes, alone_ns))


def _resize(call: Call, size: int, transfer_ns: float, at_most_ns: float) -> None:
    """Give a bucket's all-reduce its size and its time."""
    operator, all_reduce = call.ops
    comm = all_reduce.comm
    assert comm
    if operator.spec:
        inputs = operator.inputs
        outputs = operator.outputs
        factor = size / max(1, comm.record.bytes)
        resized = ([item.reshaped((round(item.elements * factor),)) for item in side] for side in (inputs, outputs))
        operator.spec = operator.spec.with_tensors(*resized)
    comm.record = msgspec.structs.replace(comm.record, bytes=size)
    comm.transfer = transfer_ns
    widen_range(all_reduce, comm.transfer * EDIT_ERROR_WITHOUT_COST)
    all_reduce.may_grow += at_most_ns - transfer_ns


class OtherReductions:
    """The all-reduces from gradients' hooks that cannot be read as buckets, since their sizes are unknown or unlike."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._traced_size = _total_size(self._all_reduces())

    def follow_the_parameters(self, retimer: Retimer, notes: Notes) -> None:
        """Call it after the layers have changed. Where each layer has its own, the copies are right as they are."""
        all_reduces = self._all_reduces()
        size = _total_size(all_reduces)
        wanted_size = self._traced_size * self._program.weight_growth
        if abs(size - wanted_size) <= _SAME_SIZE * wanted_size:
            return
        if not all_reduces:
            raise ChakraError(
                "The gradients' all-reduces cannot be read as DDP's buckets, and would go with the removed layers.",
                "Profile with record_shapes=True, or use `chakra dry-run` on the changed script.",
            )
        for all_reduce in all_reduces:
            retimer.resize_comm(all_reduce, wanted_size / size)
        text = "all-reduces of gradients that cannot be read as DDP's buckets, and grow as the parameters do"
        notes.count("guessed", "buckets_unknown", text, len(all_reduces))

    def _all_reduces(self) -> list[Op]:
        return [op for call in self._program.calls for op in _gradient_all_reduces(call)]


def _total_size(all_reduces: list[Op]) -> int:
    """Return their bytes. Those of unknown size count as one each."""
    return sum(max(1, op.comm.record.bytes) for op in all_reduces if op.comm)


def _backward_passes(calls: Sequence[Call]) -> list[range]:
    spans = []
    start = 0
    for is_backward, group in groupby(calls, lambda call: call.phase == "backward"):
        stop = start + len(list(group))
        if is_backward:
            spans.append(range(start, stop))
        start = stop
    return spans


def _gradient_all_reduces(call: Call) -> list[Op]:
    """Return the call's all-reduces of gradients.

    With find_unused_parameters, DDP also reduces a map of integers.
    """
    if not call.comm_ops() or not call.is_within(ACCUMULATION):
        return []
    if any(tensor.dtype == "int32" for tensor in call.head.inputs):
        return []
    return [op for op in call.comm_ops() if op.comm and op.comm.record.kind == "all_reduce"]


def _last_call_of_gradient(calls: Sequence[Call], place: int, gradients: Container[int]) -> int:
    """Return the index of the call after which a gradient is ready: the one that copies it into its bucket."""
    last = place
    while last + 1 < len(calls) and last + 1 not in gradients:
        following = calls[last + 1]
        is_in_hook = any(around.name.startswith(ACCUMULATION) for around in following.head.ancestors())
        # The operator that issues the all-reduce can be a call of its own, and goes when the buckets are taken out.
        communicates = following.comm_ops() or following.is_within("c10d::")
        if not is_in_hook or communicates or calls[place].head.name.startswith("aten::"):
            break
        last += 1
    return last


def _copies_back(calls: Sequence[Call], start: int) -> list[int]:
    """Return the indexes of the calls that copy each gradient back out of its bucket."""
    copies = []
    for index in range(start, len(calls)):
        if calls[index].phase != REDUCTION:
            break
        if calls[index].head.name == "aten::copy_":
            copies.append(index)
    return copies
