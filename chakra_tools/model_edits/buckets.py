"""Sort DDP's gradients into other buckets. A bucket's all-reduce starts when its last gradient is ready."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import msgspec
import numpy as np

from chakra_tools.errors import ChakraError
from chakra_tools.model_edits.exchanges import exchange_like, wait_for, without_launches
from chakra_tools.model_edits.operands import operands_of, with_operands
from chakra_tools.model_edits.parameters import ACCUMULATION, gradients_in
from chakra_tools.model_edits.retiming import ERROR_WITHOUT_COST, Retimer, add_doubt
from chakra_tools.model_edits.step import REDUCTION, Call, Event, RankStep, last_kernel, main_stream
from chakra_tools.notes import Notes

MEBIBYTE = 1 << 20
# From DistributedDataParallel: with its default size, the first bucket is smaller, so that it can start early.
_DEFAULT_LIMIT = 25 * MEBIBYTE
_DEFAULT_FIRST_LIMIT = MEBIBYTE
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


class Buckets:
    """The all-reduces that a rank's backward passes launch from their gradients' hooks."""

    def __init__(self, step: RankStep) -> None:
        self._step = step
        self._all_reduces: list[Event] = []
        self._sizes: list[float] = []  # of the gradients of one pass
        self._ends: list[int] = []
        self._wire_share = 1.0
        self._host_ns = 0.0
        self.knows_gradients = True
        passes = (step.calls[span.start : span.stop] for span in _backward_passes(step.calls))
        self.exist = all(map(self._read_pass, passes)) and bool(self._all_reduces)

    def _read_pass(self, calls: list[Call]) -> bool:
        """Return whether its all-reduces, if it has any, carry its gradients."""
        gradients = gradients_in(calls)
        all_reduces = {index: event for index, call in enumerate(calls) for event in _gradient_all_reduces(call)}
        if not all_reduces:
            return True
        places = list(gradients)
        ends = [sum(place < index for place in places) - 1 for index in all_reduces]
        wire_bytes = [event.exchange.comm.bytes for event in all_reduces.values() if event.exchange]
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
        """Tell whether the traced buckets are those that DDP makes for that size."""
        if self.knows_gradients:
            choices = Limits(size, size), Limits(_DEFAULT_FIRST_LIMIT, size)
            return any(limits.bucket_ends(self._sizes) == self._ends for limits in choices)
        return self.traced_limits().others == size

    def traced_limits(self) -> Limits:
        """The default if it fits, or else the roundest size that is as much as every full bucket holds."""
        totals = [0.0, *accumulate(self._sizes)]
        held = [totals[end + 1] - totals[start + 1] for start, end in zip([-1, *self._ends], self._ends, strict=False)]
        default = Limits(_DEFAULT_FIRST_LIMIT, _DEFAULT_LIMIT)
        if not self.knows_gradients:
            least = min(held[1:-1], default=_DEFAULT_LIMIT)
            is_default = _DEFAULT_LIMIT <= least < 2 * _DEFAULT_LIMIT
            return default if is_default else Limits(held[0], least)
        if default.bucket_ends(self._sizes) == self._ends:
            return default
        if len(held) == 1:
            return Limits(float("inf"), float("inf"))
        least = min(held[:-1])
        for size in (least // (5 * MEBIBYTE) * 5 * MEBIBYTE, least // MEBIBYTE * MEBIBYTE, least):
            if size and Limits(size, size).bucket_ends(self._sizes) == self._ends:
                return Limits(size, size)
        return Limits(held[0], min(held[1:-1], default=max(held)))

    def take_out(self) -> None:
        """The buckets do not line up with the layers, so those are found and copied without them."""
        self._step.calls, host_ns = without_launches(self._step.calls, self._all_reduces)
        self._host_ns = host_ns / len(self._all_reduces)

    def put_in(self, limits: Limits, retimer: Retimer, notes: Notes) -> None:
        calls = self._step.calls
        stream = main_stream(calls)
        before: dict[int, list[Call]] = defaultdict(list)  # what goes in front of the call at each index
        lanes = sorted({event.lane for event in self._all_reduces})
        for span in _backward_passes(calls):
            places = [index for index in span if calls[index].gradient_bytes]
            sizes = [calls[index].gradient_bytes for index in places]
            copies = _copies_back(calls, span.stop)
            first = 0
            for number, last in enumerate(limits.bucket_ends(sizes)):
                ready = places[last]
                records = (calls[ready].head, *calls[ready].head.ancestors())
                hook = next(record for record in records if record.name.startswith(ACCUMULATION))
                kernel = last_kernel(calls[span.start : ready + 1], stream)
                call = exchange_like(self._all_reduces[-1], self._host_ns, hook, hook, kernel)
                call.phase = "backward"
                size = round(sum(sizes[first : last + 1]) * self._wire_share)
                self._resize(call, size, last == len(sizes) - 1, retimer)
                all_reduce = call.events[-1]
                all_reduce.lane = lanes[number % len(lanes)]
                before[ready + 1].append(call)

                needed_at = copies[first] if len(copies) == len(places) else span.stop
                for wait in wait_for(all_reduce, calls[needed_at:], stream):
                    wait.phase = REDUCTION
                    before[needed_at].append(wait)
                first = last + 1
        new_calls = []
        for index in range(len(calls) + 1):
            new_calls += sorted(before[index], key=lambda call: call.phase == REDUCTION)
            new_calls += calls[index : index + 1]
        self._step.calls = new_calls
        if not self.knows_gradients:
            text = "the trace has no shapes, so the gradients in each of DDP's buckets are taken to be equally large"
            notes.say("guessed", "gradient_sizes", text)

    def _resize(self, call: Call, size: int, is_last: bool, retimer: Retimer) -> None:
        """Its time follows from those of the traced all-reduces, the larger ones counting for more.

        Backward slowed most of those. The last one has nothing beside it, and runs as the quicker ones did.
        """
        operator, all_reduce = call.events
        traced = [event.exchange for event in self._all_reduces if event.exchange]
        times_ns = np.array([retimer.comm_model(exchange, size) for exchange in traced])
        weights = np.array([exchange.comm.bytes + 1.0 for exchange in traced])
        beside_backward_ns = float(np.average(times_ns, weights=weights))
        order = np.argsort(times_ns)
        alone_ns = float(times_ns[order[np.searchsorted(np.cumsum(weights[order]), _QUICKER * weights.sum())]])
        exchange = all_reduce.exchange
        assert exchange
        if operator.operator:
            inputs, outputs = operands_of(operator.operator)
            factor = size / max(1, exchange.comm.bytes)
            resized = (
                [item._replace(shape=(round(item.elements * factor),)) for item in side] for side in (inputs, outputs)
            )
            operator.operator = with_operands(operator.operator, *resized)
        exchange.comm = msgspec.structs.replace(exchange.comm, bytes=size)
        exchange.transfer = min(alone_ns, beside_backward_ns) if is_last else beside_backward_ns
        add_doubt(all_reduce, exchange.transfer * ERROR_WITHOUT_COST)
        all_reduce.may_grow += beside_backward_ns - exchange.transfer


class OtherReductions:
    """The all-reduces from gradients' hooks that cannot be read as buckets, since their sizes are unknown or unlike."""

    def __init__(self, step: RankStep) -> None:
        self._step = step
        self._traced_size = _total_size(self._all_reduces())

    def follow_the_parameters(self, retimer: Retimer, notes: Notes) -> None:
        """Call it after the layers have changed. Where each layer has its own, the copies are right as they are."""
        all_reduces = self._all_reduces()
        size = _total_size(all_reduces)
        wanted_size = self._traced_size * self._step.weight_growth
        if abs(size - wanted_size) <= _SAME_SIZE * wanted_size:
            return
        if not all_reduces:
            raise ChakraError(
                "The gradients' all-reduces cannot be read as DDP's buckets, and would go with the removed layers.",
                "Profile with record_shapes=True, or use `chakra dry-run` on the changed script.",
            )
        for all_reduce in all_reduces:
            retimer.resize_exchange(all_reduce, wanted_size / size)
        text = "all-reduces of gradients that cannot be read as DDP's buckets, and grow as the parameters do"
        notes.count("guessed", "buckets_unknown", text, len(all_reduces))

    def _all_reduces(self) -> list[Event]:
        return [event for call in self._step.calls for event in _gradient_all_reduces(call)]


def _total_size(all_reduces: list[Event]) -> int:
    """Those of unknown size count as one each."""
    return sum(max(1, event.exchange.comm.bytes) for event in all_reduces if event.exchange)


def _backward_passes(calls: Sequence[Call]) -> list[range]:
    spans = []
    start = 0
    for is_backward, group in groupby(calls, lambda call: call.phase == "backward"):
        stop = start + len(list(group))
        if is_backward:
            spans.append(range(start, stop))
        start = stop
    return spans


def _gradient_all_reduces(call: Call) -> list[Event]:
    """With find_unused_parameters, DDP also reduces a map of integers."""
    if not call.comm_events() or not call.is_within(ACCUMULATION):
        return []
    types = call.head.operator.signature.input_types if call.head.operator else b""
    if b"Tensor(int)" in types:
        return []
    return [event for event in call.comm_events() if event.exchange and event.exchange.comm.kind == "all_reduce"]


def _last_call_of_gradient(calls: Sequence[Call], place: int, gradients: Container[int]) -> int:
    """It is ready once it has been copied into its bucket."""
    last = place
    while last + 1 < len(calls) and last + 1 not in gradients:
        following = calls[last + 1]
        is_in_hook = any(around.name.startswith(ACCUMULATION) for around in following.head.ancestors())
        if not is_in_hook or following.comm_events() or calls[place].head.name.startswith("aten::"):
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
