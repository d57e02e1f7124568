"""Read one process of an export."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.formats.byte_stream import ReadOptions
from chakra_tools.notes import Notes
from chakra_tools.traces import events as ev
from chakra_tools.traces.document import file_name
from chakra_tools.traces.events import NONE, DeviceOp, SyncRecord
from chakra_tools.traces.kineto import KinetoTrace
from chakra_tools.traces.nsight import database
from chakra_tools.traces.nsight.database import ID_MASK, Export
from chakra_tools.traces.nsight.nccl_calls import describe_nccl_calls
from chakra_tools.traces.nsight.processes import RankInExport, host_name_in, session_start_in
from chakra_tools.traces.nsight.ranges import add_matmul_types, read_ranges, step_marks
from chakra_tools.traces.runtime_calls import RuntimeCall, keep_calls

# CUPTI's numbers, with the words that Kineto has for them.
_DIRECTIONS = dict(enumerate(("HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"), 1))
_DIRECTIONS |= {11: "HtoD", 12: "DtoH", 13: "DtoD"}  # of unified memory
_MEMORIES = dict(enumerate(("Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static")))
_EVENT_SYNC = 1
_STREAM_WAIT = 2
_STREAM_SYNC = 3
_API_VERSION = re.compile(r"(_ptsz|_ptds|_v\d{4,5})+$")


def read_export(path: PathLike, place: RankInExport, options: ReadOptions, notes: Notes) -> KinetoTrace:
    with database.opened(path, options) as export:
        reader = _Reader(export, place.key)
        work = [*reader.kernels(), *reader.copies(), *reader.memsets()]
        graphs = list(reader.whole_graphs())
        work += graphs
        calls = list(reader.calls())
        syncs = reader.syncs({op.stream: op.device for op in work})
        last_time = max(max((op.end for op in work), default=0), max((call.end for call in calls), default=0))
        ranges = read_ranges(export, place.key, last_time, notes)
        devices = {op.device for op in work if op.kind is ev.KERNEL}
        header = {
            "distributedInfo": {"backend": "nccl", "rank": place.rank, "world_size": place.world_size},
            "host_name": host_name_in(export),
            "deviceProperties": _device_properties(export, devices),
        }
        origin = session_start_in(export)

    if untimed := reader.untimed + ranges.untimed:
        what = "records with no time or a negative duration"
        if options.strict:
            raise ChakraError(
                f"{path} is damaged: it has {untimed} {what}.", "Leave --strict out to go on without them."
            )
        notes.count("left out", "bad_time", f"{file_name(path)}: {what}", untimed)
    if not work:
        raise ChakraError(f"In {path}, no kernel of process {place.key & ID_MASK} has a time.", "Profile it again.")
    _note_what_is_missing(len(graphs), bool(calls), bool(ranges.events), devices, notes)

    trace = KinetoTrace(path, header, origin or 0, pids={place.key & ID_MASK}, work=work, keeps_all_work=True)
    trace.operators = step_marks(ranges.events, notes) + ranges.events
    trace.calls = keep_calls(calls, work, trace.operators, syncs, notes)
    describe_nccl_calls(ranges, trace.calls, work, place, notes)
    add_matmul_types(ranges.events, trace.calls, work, notes)
    return trace


class _Reader:
    def __init__(self, export: Export, process: int) -> None:
        self.untimed = 0
        self._export = export
        self._process = process

    def _timed_rows(self, table: str, *columns: str) -> Iterator[tuple[Any, ...]]:
        """Each row begins with its start and its end. CUPTI writes zeros where it has no times."""
        for row in self._export.rows(table, ("start", "end", *columns), self._process):
            if row[0] is not None and row[1] and -database.LATEST < row[0] <= row[1] < database.LATEST:
                yield row
            else:
                self.untimed += 1

    def _device_rows(self, table: str, kind: str, *columns: str) -> Iterator[tuple[DeviceOp, tuple[Any, ...]]]:
        for row in self._timed_rows(table, "deviceId", "streamId", "correlationId", *columns):
            yield DeviceOp("", kind, row[2] or 0, row[3] or 0, row[0], row[1], row[4] or NONE), row[5:]

    def kernels(self) -> Iterator[DeviceOp]:
        @cache
        def name_and_grid(*row: int | None) -> tuple[str, tuple[int, ...]]:
            name = self._export.string(row[0]) or self._export.string(row[1]) or "kernel"
            grid = tuple(side for side in row[2:] if side and side > 0)
            return name.replace("<unnamed>", "(anonymous namespace)"), grid  # as Kineto spells it

        columns = "demangledName", "shortName", "gridX", "gridY", "gridZ"
        for op, row in self._device_rows(database.KERNELS, ev.KERNEL, *columns):
            op.name, op.grid = name_and_grid(*row)
            yield op

    def copies(self) -> Iterator[DeviceOp]:
        for op, (size, *kinds) in self._device_rows(
            database.COPIES, ev.COPY, "bytes", "copyKind", "srcKind", "dstKind"
        ):
            op.name = _copy_name(*kinds)
            op.bytes = max(0, size or 0)
            yield op

    def memsets(self) -> Iterator[DeviceOp]:
        for op, (size,) in self._device_rows(database.MEMSETS, ev.MEMSET, "bytes"):
            op.name = "Memset (Device)"
            op.bytes = max(0, size or 0)
            yield op

    def whole_graphs(self) -> Iterator[DeviceOp]:
        for op, (graph,) in self._device_rows(database.GRAPHS, ev.KERNEL, "graphId"):
            op.name = f"CUDA graph {graph or 0}"
            yield op

    def calls(self) -> Iterator[RuntimeCall]:
        @cache
        def name_of(number: int | None) -> str:
            return _API_VERSION.sub("", self._export.string(number))

        rows = self._timed_rows(database.CALLS, "globalTid", "correlationId", "nameId")
        for start, end, thread, correlation, name in rows:
            yield RuntimeCall(name_of(name), (thread or 0) & ID_MASK, start, end, correlation, external_id=0)

    def syncs(self, device_of_stream: dict[int, int]) -> dict[int | None, SyncRecord]:
        """Return what each call waited for, by its correlation id. A real export had device 0 in all these rows."""
        usual_device = next(iter(device_of_stream.values()), 0)
        rows = self._export.rows(database.EVENT_RECORDS, ("eventSyncId", "streamId", "correlationId"), self._process)
        recorded = {sync_id: (stream, record) for sync_id, stream, record in rows if sync_id and stream and record}
        syncs = {}
        columns = "correlationId", "syncType", "streamId", "eventSyncId"
        for correlation, kind, stream, sync_id in self._export.rows(database.SYNCS, columns, self._process):
            record = SyncRecord()
            if kind in (_STREAM_WAIT, _STREAM_SYNC) and stream is not None:
                record.stream = stream
            if kind in (_STREAM_WAIT, _EVENT_SYNC):
                record.on_stream, record.on_record = recorded.get(sync_id, (NONE, NONE))
            record.device = device_of_stream.get(record.stream, device_of_stream.get(record.on_stream, usual_device))
            syncs[correlation] = record
        return syncs


@cache
def _copy_name(direction: int, source: int, target: int) -> str:
    memories = f"{_MEMORIES.get(source, 'Unknown')} -> {_MEMORIES.get(target, 'Unknown')}"
    return f"Memcpy {_DIRECTIONS.get(direction, 'Unknown')} ({memories})"


def _device_properties(export: Export, used: set[int]) -> list[dict[str, Any]]:
    keys = {"id": "id", "name": "name", "smCount": "numSms", "totalMemory": "totalGlobalMem"}
    keys |= {"computeMajor": "computeMajor", "computeMinor": "computeMinor"}
    gpus = [
        {key: value for key, value in zip(keys.values(), row, strict=True) if value is not None}
        for row in export.rows("TARGET_INFO_GPU", tuple(keys))
    ]
    return [gpu for gpu in gpus if gpu.get("id") in used] or gpus


def _note_what_is_missing(graphs: int, has_calls: bool, has_ranges: bool, devices: set[int], notes: Notes) -> None:
    text = (
        "CUDA graphs that were recorded whole, kept as one kernel each; --cuda-graph-trace=node records their kernels"
    )
    notes.count("warning", "graphs_whole", text, graphs)
    if not has_calls:
        notes.say(
            "warning", "no_runtime_calls", f"the export has no launches in {database.CALLS}, so the host is unknown"
        )
    if not has_ranges:
        text = "the export has no NVTX ranges, so no operators; profile with --trace=cuda,nvtx, within emit_nvtx()"
        notes.say("warning", "no_nvtx_ranges", text)
    if len(devices) > 1:
        text = f"the process drives {len(devices)} GPUs, and they all become one rank; start a process for each GPU"
        notes.say("warning", "several_gpus", text)
