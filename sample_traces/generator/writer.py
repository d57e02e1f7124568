"""Write a machine's run as an execution trace and a Kineto trace."""

from __future__ import annotations

import gzip
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sample_traces.generator.machine import Event, Machine, Tensor
from sample_traces.generator.nccl import ITEM_SIZES
from sample_traces.generator.training import Job

BASE_TIME = 1_790_000_000_000_000_000
START = 5_000_000_000
_SCALAR_NAMES = {"c10::BFloat16": "BFloat16", "float": "Float"}
_SCHEMAS = {
    "aten::linear": "aten::linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor",
    "aten::mm": "aten::mm(Tensor self, Tensor mat2) -> Tensor",
}


@dataclass(frozen=True)
class Style:
    old: bool = False  # as torch 2.1 writes: flat nodes, no ids, whole microseconds, groups as pointers
    sync_records: bool = False
    host_trace: bool = True
    packed: bool = False
    ranks_per_host: int = 8
    clock_offset: int = 0  # each further host's clock is this much ahead


def _is_annotation(event: Event) -> bool:
    return "::" not in event.name and event.name not in ("record_param_comms", "MmBackward0")


def _describe(value: Any) -> tuple[Any, Any, str]:
    """An argument's value, shape and type."""
    if isinstance(value, Tensor):
        numbers = [value.storage + 1, value.storage, 0, math.prod(value.shape), ITEM_SIZES[value.dtype], "cuda:0"]
        return numbers, list(value.shape), f"Tensor({value.dtype})"
    if isinstance(value, list | tuple):
        values, shapes, types = _describe_all(value)
        return values, shapes, f"{'GenericList' if isinstance(value, list) else 'Tuple'}[{','.join(types)}]"
    return value, [], "Object" if value == "<Object>" else {bool: "Bool", int: "Int", str: "String"}[type(value)]


def _describe_all(values: Iterable[Any]) -> tuple[list[Any], list[Any], list[str]]:
    described = [_describe(value) for value in values]
    return tuple([one[part] for one in described] for part in range(3))


class _Rank:
    def __init__(self, job: Job, machine: Machine, style: Style) -> None:
        self.job = job
        self.machine = machine
        self.style = style
        self.host = machine.rank // style.ranks_per_host
        self.pid = 4000 + machine.rank
        self.operators = [event for event in machine.events if not event.correlation]

    def inputs(self, event: Event) -> list[Any]:
        if event.comm is None:
            return list(event.inputs)
        c = event.comm
        group = event.comm["group"]
        waits = event.comm["name"] == "wait"
        data = [] if waits else [[c["tensor"]]]
        middle = [c["local"], c["name"], list(c["splits"][0]), list(c["splits"][1])]
        if self.style.old:
            pointer = 0 if waits else 93_000_000_000_000 + self.pid * 4096 + group.stream
            return [*data, c["sequence"], pointer, *middle, 1 if waits else len(group.ranks)]
        layout = [-1, -1, 1] if waits else [group.ranks[0], group.ranks[1] - group.ranks[0], len(group.ranks)]
        return [*data, (c["sequence"], c["is_transfer"]), (group.name, group.description), *middle, *layout]

    def node(self, number: int, name: str, parent: int, event: Event | None, thread: int) -> dict[str, Any]:
        inputs, outputs = (_describe_all(side) for side in ((self.inputs(event), event.outputs) if event else ((), ())))
        fields = {
            "rf_id": event.number if event else 0,
            "fw_parent": 0,
            "seq_id": event.sequence if event and not name.startswith("autograd::engine") else -1,
            "scope": 7 if event is None or _is_annotation(event) else int(name == "MmBackward0"),
            "tid": thread,
            "fw_tid": 0,
            "op_schema": _SCHEMAS.get(name, ""),
        }
        if self.style.old:
            lists = zip(
                ("inputs", "input_shapes", "input_types", "outputs", "output_shapes", "output_types"),
                inputs + outputs,
                strict=True,
            )
            return {"name": name, "id": number, "parent": parent, **fields, **dict(lists)}
        types = {"op_schema": "string", "seq_id": "int64"}
        attrs = [{"name": key, "type": types.get(key, "uint64"), "value": value} for key, value in fields.items()]
        io = [dict(zip(("values", "shapes", "types"), side, strict=True)) for side in (inputs, outputs)]
        return {"id": number, "name": name, "ctrl_deps": parent, "inputs": io[0], "outputs": io[1], "attrs": attrs}

    def nodes(self) -> Iterator[str]:
        for thread in (1, 2):
            yield json.dumps(self.node(1 + thread, "[pytorch|profiler|execution_trace|thread]", 1, None, thread))
        for event in sorted(self.operators, key=lambda event: event.end):  # PyTorch writes a node when it ends
            parent = event.parent.number + 10 if event.parent else 1 + event.thread
            yield json.dumps(self.node(event.number + 10, event.name, parent, event, event.thread))
        yield json.dumps(self.node(1, "[pytorch|profiler|execution_trace|process]", 1, None, 0))

    def span(self, category: str, name: str, place: tuple[int, int], start: int, end: int, args: dict[str, Any]) -> str:
        shift = START + self.host * self.style.clock_offset
        start = start + shift
        end = end + shift
        if self.style.old:
            times = f'"ts": {(BASE_TIME + start) // 1000}, "dur": {end // 1000 - start // 1000}'
        else:
            times = f'"ts": {start // 1000}.{start % 1000:03}, "dur": {(end - start) / 1000:.3f}'
        head = f'"ph": "X", "cat": "{category}", "name": {json.dumps(name)}, "pid": {place[0]}, "tid": {place[1]}'
        return f'{{\n    {head},\n    {times},\n    "args": {json.dumps(args)}\n  }}'

    def operator_args(self, event: Event) -> dict[str, Any]:
        args: dict[str, Any] = {"External id": event.number, "Ev Idx": event.number}
        if not self.style.old:
            args["Record function id"] = event.number if self.style.host_trace else 0
        if event.sequence >= 0:
            args |= {"Sequence number": event.sequence, "Fwd thread id": event.thread - 1}
        if inputs := self.inputs(event):
            described = [_as_kineto(value) for value in inputs]
            args |= {
                key: [one[part] for one in described]
                for part, key in enumerate(("Concrete Inputs", "Input type", "Input Dims"))
            }
        if event.comm and not self.style.old:
            group = event.comm["group"]
            tensor = event.comm["tensor"]
            args |= {
                "Collective name": event.comm["name"],
                "dtype": _SCALAR_NAMES[tensor.dtype] if tensor else "Byte",
                "In msg nelems": math.prod(tensor.shape) if tensor else 0,
                "Group size": len(group.ranks) if tensor else 1,
                "Process Group Name": group.name,
                "Process Group Description": group.description,
            }
        return args

    def events(self) -> Iterator[str]:
        for event in self.machine.events:
            place = (self.pid, self.pid + 100_000 * (event.thread - 1))
            times = (event.start, event.end)
            if not event.correlation:
                category = "user_annotation" if _is_annotation(event) else "cpu_op"
                yield self.span(category, event.name, place, *times, self.operator_args(event))
                continue
            args = {"External id": event.parent.number if event.parent else 0, "correlation": event.correlation}
            yield self.span("cuda_runtime", event.name, place, *times, args)
            if event.sync and self.style.sync_records:
                name = event.sync["cuda_sync_kind"]
                stream = event.sync["stream"]
                yield self.span("cuda_sync", name, (0, stream), *times, args | event.sync | {"device": 0})
        for work in self.machine.work:
            args = {"device": 0, "stream": work.stream, "correlation": work.call.correlation}
            yield self.span(work.category, work.name, (0, work.stream), work.start, work.end, args)
            flow = {"ph": "f", "id": work.call.correlation, "pid": 0, "tid": work.stream, "cat": "ac2g", "name": "ac2g"}
            yield json.dumps(flow | {"ts": (START + work.start) // 1000, "bp": "e"})

    def kineto_header(self) -> dict[str, Any]:
        info: dict[str, Any] = {"backend": "nccl", "rank": self.machine.rank, "world_size": self.job.world}
        if self.style.old:
            return {"schemaVersion": 1, "synthetic": True, "distributedInfo": info}
        info["pg_config"] = [
            {"pg_name": group.name, "pg_desc": group.description, "pg_size": len(group.ranks), "ranks": group.ranks}
            for group in self.job.groups_of(self.machine.rank).values()
        ]
        host = {"host_name": f"synthetic-{self.host}", "baseTimeNanoseconds": BASE_TIME}
        return {"schemaVersion": 1, "synthetic": True, "distributedInfo": info, **host}


def _as_kineto(value: Any) -> tuple[str, str, list[Any]]:
    if isinstance(value, Tensor):
        return "", value.dtype, list(value.shape)
    if isinstance(value, list):
        tensors = [list(item.shape) for item in value if isinstance(item, Tensor)]
        return ("", "TensorList", tensors) if tensors else (str(value), "ScalarList", [])
    return (str(value), "Scalar", []) if isinstance(value, int) else ("", "", [])


def _write(path: Path, header: dict[str, Any], key: str, records: Iterator[str], packed: bool) -> None:
    with gzip.GzipFile(f"{path}.gz", "wb", mtime=0) if packed else path.open("wb") as stream:
        stream.write(f'{json.dumps(header)[:-1]},\n"{key}": [\n  {next(records)}'.encode())
        for record in records:
            stream.write(f",\n  {record}".encode())
        stream.write(b"\n]}\n")


def write_traces(job: Job, machines: Iterable[Machine], folder: Path, style: Style | None = None) -> None:
    style = style or Style()
    folder.mkdir(parents=True, exist_ok=True)
    for machine in machines:
        rank = _Rank(job, machine, style)
        _write(folder / f"device.{machine.rank}.json", rank.kineto_header(), "traceEvents", rank.events(), style.packed)
        if style.host_trace:
            header = {"schema": "1.0.1" if style.old else "1.1.1-chakra.0.0.4", "pid": rank.pid, "time": "synthetic"}
            _write(folder / f"host.{machine.rank}.json", header | {"start_ts": 0}, "nodes", rank.nodes(), style.packed)
