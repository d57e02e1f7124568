"""Read a Kineto trace. Things are recognised by their fields and ids, not by lists of names."""

from __future__ import annotations

import re
import zlib
from collections import Counter
from typing import Any

import msgspec
from msgspec import Raw, Struct

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.notes import Notes
from chakra_tools.records import EMPTY_LIST, Operator, Signature, parse_list
from chakra_tools.traces import events as ev
from chakra_tools.traces.distributed import whole_list
from chakra_tools.traces.document import Document, file_name
from chakra_tools.traces.events import NONE, DeviceOp, HostEvent, SyncRecord
from chakra_tools.traces.host import integer
from chakra_tools.traces.runtime_calls import Call, keep_calls
from chakra_tools.traces.source import ReadOptions

_CALL, _SYNC_RECORD, _NOT_WORK = "call", "sync record", "not work"
_CATEGORIES = {
    "cpu_op": ev.OPERATOR, "operator": ev.OPERATOR, "user_annotation": ev.ANNOTATION, "runtime": _CALL,
    "kernel": ev.KERNEL, "gpu_memcpy": ev.COPY, "memcpy": ev.COPY, "gpu_memset": ev.MEMSET, "memset": ev.MEMSET,
    "cuda_sync": _SYNC_RECORD, "xpu_sync": _SYNC_RECORD,
    **dict.fromkeys(("gpu_user_annotation", "cuda_event", "python_function", "trace", "overhead"), _NOT_WORK),
}  # fmt: skip
_DEVICE_KINDS = (ev.KERNEL, ev.COPY, ev.MEMSET)
_VENDORS_WAITS = ("event_wait", "event_record")
_SPAN_PREFIXES = ("gloo:", "mpi:")
_LATEST = 1 << 62  # nanoseconds; beyond it a time is garbage
_DAY = 86_400 * 10**9
_LONGEST = 1 << 43  # microseconds; beyond it a float no longer holds three decimals
_LONGEST_FLOAT = float(_LONGEST)
_EPOCH_FRACTION = re.compile(rb'"ts"\s*:\s*(\d{14,}\.|\d\.\d+[eE]\+?1[3-9])')
_BAD_TIME = "bad_time"
_ABSENT = Raw(b"")
COMM_ARGS = {
    "collective": "Collective name", "dtype": "dtype", "in_elements": "In msg nelems",
    "out_elements": "Out msg nelems",
    "in_splits": "In split size", "out_splits": "Out split size", "group_size": "Group size",
    "group_name": "Process Group Name", "group_id": "Process Group ID",
    "group_description": "Process Group Description", "group_ranks": "Process Group Ranks",
    "rank_start": "Global rank start", "rank_stride": "Global rank stride",
    "source": "Src Rank", "destination": "Dst Rank", "local_rank": "Rank", "comm_sequence": "Seq",
}  # fmt: skip
_OTHER_ARGS = {
    "external_id": "External id", "old_external_id": "external id", "rf_id": "Record function id", "index": "Ev Idx",
    "old_index": "Profiler Event Index", "sequence": "Sequence number", "fw_tid": "Fwd thread id",
    "dims": "Input Dims", "old_dims": "Input dims", "types": "Input type", "concrete": "Concrete Inputs",
    "on_stream": "wait_on_stream", "on_record": "wait_on_cuda_event_record_corr_id", "size": "bytes",
}  # fmt: skip


class _Args(msgspec.Struct, gc=False, rename=COMM_ARGS | _OTHER_ARGS):
    external_id: int | None = None
    rf_id: int | None = None
    correlation: int | None = None
    sequence: int | None = None
    fw_tid: int | None = None
    concrete: Raw = _ABSENT
    types: Raw = _ABSENT
    dims: Raw = _ABSENT
    index: int | None = None
    device: Any = None
    stream: Any = None
    size: Any = None
    grid: Any = None
    old_external_id: int | None = None
    old_index: int | None = None
    old_dims: Raw = _ABSENT
    on_stream: Any = None
    on_record: Any = None
    collective: Any = None
    dtype: Any = None
    in_elements: Any = None
    out_elements: Any = None
    in_splits: Any = None
    out_splits: Any = None
    group_size: Any = None
    group_name: Any = None
    group_id: Any = None
    group_description: Any = None
    group_ranks: Any = None
    rank_start: Any = None
    rank_stride: Any = None
    source: Any = None
    destination: Any = None
    local_rank: Any = None
    comm_sequence: Any = None


class _Event(msgspec.Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Any = None
    dur: int | float | None = None
    args: _Args | None = None


class _EpochEvent(_Event, gc=False):
    """For fractional times counted from the epoch, which a float would round."""

    ts: Raw = _ABSENT


class KinetoTrace(Struct):
    path: PathLike
    header: dict[str, Any] = {}
    origin: int = 0  # nanoseconds since the epoch at time 0
    frames: int = 0  # Python calls
    pids: set[int | str | None] = set()
    operators: list[HostEvent] = []
    calls: list[HostEvent] = []  # those that launch, record or wait
    work: list[DeviceOp] = []


def nanoseconds(microseconds: bytes) -> int | None:
    """A JSON number of microseconds, exactly; None if it is no usable time."""
    try:
        whole, _, fraction = microseconds.partition(b".")
        if len(fraction) <= 3:
            value = int(whole + fraction.ljust(3, b"0"))
            return value if -_LATEST < value < _LATEST else None
    except ValueError:
        pass
    from decimal import Decimal

    try:
        exact = Decimal(microseconds.decode().strip('"')) * 1000
        return round(exact) if abs(exact) < _LATEST else None
    except (ArithmeticError, ValueError):
        return None


class _Reader:
    def __init__(self, path: PathLike) -> None:
        self.trace = KinetoTrace(path)
        self.origin: int | None = None
        self.kinds: dict[str | None, str] = {}
        self.names: dict[str | None, tuple[str, bool]] = {}  # one copy of each, and whether it names a span
        self.threads: dict[int | str | None, int] = {}
        self.shapes: dict[tuple[bytes, int | None], Operator] = {}
        self.calls: list[Call] = []
        self.processes: set[int | str | None] = set()  # that ran operators, not only annotations
        self.syncs: dict[int | None, SyncRecord] = {}
        self.skipped: Counter[tuple[str, str]] = Counter()  # by the key and the text of a note

    def read(self, batch: list[Any], exact: bool) -> None:
        kinds, names, threads, shapes, no_args = self.kinds, self.names, self.threads, self.shapes, _Args()
        operators, calls, pids, origin = self.trace.operators, self.calls, self.trace.pids, self.origin
        processes = self.processes
        for e in batch:
            if e.ph != "X":
                continue
            args = e.args or no_args
            kind = kinds.get(e.cat) or self.classify(e.cat, args)
            if kind is _NOT_WORK:
                self.trace.frames += e.cat == "python_function"
                continue
            ts, duration = e.ts, e.dur
            if type(ts) is int:
                start: int | None = ts * 1000
            elif type(ts) is float and 0.0 <= ts < _LONGEST_FLOAT:
                start = int(ts) * 1000 + round(ts % 1 * 1000)
            else:
                start = nanoseconds(bytes(ts) if exact else ascii(ts).strip("'").encode())
            if start is None or duration is None or not 0 <= duration < _LONGEST:
                self.skip_bad(kind)
                continue
            if not 0 < start < _LATEST and (kind in _DEVICE_KINDS or abs(start) >= _LATEST):
                self.skip_bad(kind)
                continue
            if origin is None:
                origin = self.origin = start
            start -= origin
            end = start + (duration * 1000 if type(duration) is int else round(duration * 1000))
            name, is_span = names.get(e.name) or self.name(e.name)
            thread = threads.get(e.tid) or self.thread(e.tid)
            external_id = args.external_id or args.old_external_id or 0
            if kind is _CALL:
                calls.append((name, thread, start, end, args.correlation, external_id))
            elif kind is ev.OPERATOR or kind is ev.ANNOTATION:
                (processes if kind is ev.OPERATOR else pids).add(e.pid)
                recorded = None
                if args.types:
                    key = b"\0".join((args.dims or args.old_dims, args.types, args.concrete)), args.fw_tid
                    recorded = shapes.get(key) or self.recorded_shapes(key)
                operators.append(
                    HostEvent(
                        name, ev.SPAN if is_span else kind, thread, start, end, args.index or args.old_index or 0,
                        external_id, args.rf_id or 0, NONE if args.sequence is None else args.sequence, recorded,
                        None if args.collective is None else _comm_args(args),
                    )
                )  # fmt: skip
            else:
                self.device_record(e, args, DeviceOp(name, kind, 0, 0, start, end, NONE, external_id))

    def name(self, name: str | None) -> tuple[str, bool]:
        self.names[name] = name or "", (name or "").startswith(_SPAN_PREFIXES)
        return self.names[name]

    def classify(self, category: str | None, args: _Args) -> str:
        lower = (category or "").lower()
        kind = _CATEGORIES.get(lower) or (_CALL if lower.endswith(("_runtime", "_driver")) else None)
        if kind is not None:
            self.kinds[category] = kind
            return kind
        if args.stream is not None and (args.correlation is not None or lower.startswith("mtia_")):
            return ev.KERNEL if args.on_stream is None else _SYNC_RECORD  # another vendor's device work, or its wait
        self.skipped["unknown_category", f"events of the unknown category {category!r}"] += 1
        return _NOT_WORK

    def skip_bad(self, kind: str) -> None:
        side = "device records with time 0," if kind in _DEVICE_KINDS else "host records with"
        self.skipped[_BAD_TIME, f"{side} no time or a negative duration"] += 1

    def thread(self, tid: int | str | None) -> int:
        if tid not in self.threads:
            digits = re.fullmatch(r"(?:\D* )?(-?\d{1,18})", ascii(tid).strip("'"))  # old traces say "stream 7"
            self.threads[tid] = int(digits.group(1)) if digits else (1 << 40) + zlib.crc32(ascii(tid).encode())
        return self.threads[tid]

    def recorded_shapes(self, key: tuple[bytes, int | None]) -> Operator:
        (dims, types, concrete), fw_tid = key[0].split(b"\0"), key[1]
        signature = Signature(fw_tid=fw_tid or 0, input_shapes=dims or EMPTY_LIST, input_types=types)
        self.shapes[key] = Operator(0, "", 0, 0, 0, NONE, concrete or EMPTY_LIST, EMPTY_LIST, signature)
        return self.shapes[key]

    def device_record(self, event: _Event, args: _Args, op: DeviceOp) -> None:
        op.device = _small(event.pid if args.device is None else args.device, 0)
        op.stream = _small(args.stream, self.threads[event.tid])
        if event.cat not in self.kinds and (op.kind is _SYNC_RECORD or op.name in _VENDORS_WAITS):
            op.kind = _SYNC_RECORD
            self.skipped[
                "device_waits", "a device's own waits and event records, from its work (they become edges)"
            ] += 1
        if op.kind is _SYNC_RECORD:
            record = SyncRecord(op.device, op.stream, _small(args.on_stream, NONE), _small(args.on_record, NONE))
            self.syncs[args.correlation] = record
            return
        op.correlation = NONE if args.correlation is None else args.correlation
        op.bytes = max(0, _small(args.size, 0)) if args.size else 0
        op.comm = None if args.collective is None else _comm_args(args)
        op.grid = whole_list(args.grid) if args.grid else ()
        self.trace.work.append(op)

    def drop_untimed_operators(self) -> None:
        """Time 0 among times of days later is no time; kept, it would stretch the window over those days."""
        operators, zero = self.trace.operators, -(self.origin or 0)
        if operators and max(operators[0].start, operators[-1].start) - zero > _DAY:
            self.trace.operators = [event for event in operators if event.start > zero]
            self.skipped[_BAD_TIME, "operators with time 0"] += len(operators) - len(self.trace.operators)


def _small(value: Any, default: int) -> int:
    number = integer(value, default)
    return NONE if number == 0xFFFFFFFF else number if abs(number) < _LATEST else default


def _comm_args(args: _Args) -> dict[str, Any]:
    return {key: value for name, key in COMM_ARGS.items() if (value := getattr(args, name)) is not None}


def recorded_values(operator: Operator) -> list[Any]:
    """Kineto's `Concrete Inputs` are strings; this gives them as a host trace would."""
    values = []
    for text in parse_list(operator.inputs):
        parsed = parse_list(f"[{text.lower()}]") if isinstance(text, str) else [text]
        values.append(parsed[0] if parsed else None)
    return values


def read_kineto_trace(path: PathLike, options: ReadOptions, notes: Notes) -> KinetoTrace:
    document = Document(path, options, notes)
    if document.key != "traceEvents":
        document.close()
        raise ChakraError(
            f'{path} is an execution trace (it has "nodes"), not a Kineto trace.',
            "Swap the two files if they are mixed up. A Kineto trace comes from torch.profiler's export_chrome_trace.",
        )
    reader = _Reader(path)
    exact = bool(_EPOCH_FRACTION.search(document.head))
    for batch in document.batches(_EpochEvent if exact else _Event):
        reader.read(batch, exact)
    reader.drop_untimed_operators()
    trace = reader.trace
    if len(reader.processes) > 1:
        raise ChakraError(
            f"{path} holds the operators of {len(reader.processes)} processes, as a merged trace does.",
            "Give each rank's own file, as its profiler wrote it.",
        )
    trace.calls = keep_calls(reader.calls, trace.work, trace.operators, reader.syncs, notes)
    if not trace.operators and not trace.work:
        raise ChakraError(
            f"{path} holds no operators and no device work; most likely the profiler never left its warm-up.",
            "Call step() at least wait + warmup + active times, or drop the schedule, and record it again.",
        )
    for (key, what), count in sorted(reader.skipped.items()):
        if options.strict and count and key == _BAD_TIME:
            raise ChakraError(f"{path} is damaged: it has {count} {what}.", "Leave --strict out to go on without them.")
        notes.count("left out", key, f"{file_name(path)}: {what}", count)
    trace.header, trace.pids = document.header, trace.pids | reader.processes
    trace.origin = _small(document.header.get("baseTimeNanoseconds"), 0) + (reader.origin or 0)
    return trace
