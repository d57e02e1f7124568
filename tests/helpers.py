"""Build a trace of a few events, and look at what comes of it. Times are microseconds."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from textwrap import dedent, indent

from click.testing import CliRunner

from chakra_tools import WhatIf, convert_job, load
from chakra_tools.cli.main import main
from chakra_tools.convert.graph.converter import convert
from chakra_tools.convert.link.linker import link_files
from chakra_tools.et.astra import checking as astra_rules
from chakra_tools.et.job_files import find_graphs
from chakra_tools.et.reader import read_graph
from chakra_tools.et.schema import message
from chakra_tools.et.wire import varint
from chakra_tools.job.comm import CommOp, SimulatedComm
from chakra_tools.job.kinds import COLLECTIVE
from chakra_tools.job.node import Node, earliest_ends
from chakra_tools.job.tables_builder import tables_of
from sample_traces.generator import run, write_traces

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "sample_traces"
EPOCH = 1_700_000_000_000_000
PID = 77
A100 = {"id": 0, "name": "NVIDIA A100-SXM4-80GB"}
H100 = {"id": 0, "name": "NVIDIA H100 80GB HBM3"}
NASTY = '</script><img src=x onerror="document.title=1">\x1b[2J\\N&lt;$title{{7*7}}'


def tensor(*shape, dtype="float", size=4, storage=9):
    """An argument: its value, shape and type."""
    count = 1
    for side in shape:
        count *= side
    return [storage + 1, storage, 0, count, size, "cuda:0"], list(shape), f"Tensor({dtype})"


def tensors(*items):
    return [i[0] for i in items], [i[1] for i in items], f"GenericList[{','.join(i[2] for i in items)}]"


def plain(value):
    return value, [], {int: "Int", str: "String", bool: "Bool", list: "GenericList[]", float: "Double"}[type(value)]


class Trace:
    def __init__(self, folder, rank=0, world=2, groups=(), ids=True, late=0, devices=()):
        self.folder, self.rank, self.ids, self.late = Path(folder), rank, ids, late
        self.info = {"backend": "nccl", "rank": rank, "world_size": world}
        self.info["pg_config"] = [{"pg_name": n, "pg_size": len(r), "ranks": list(r)} for n, r in dict(groups).items()]
        self.events, self.nodes, self.correlation = [], [], 1000
        self.pid, self.devices = PID + rank, list(devices)

    def span(self, cat, name, start, dur, tid, **args):
        pid = 0 if cat in ("kernel", "gpu_memcpy", "gpu_memset", "cuda_sync") else self.pid
        event = {
            "ph": "X",
            "cat": cat,
            "name": name,
            "pid": pid,
            "tid": tid,
            "ts": EPOCH + self.late + start,
            "dur": dur,
        }
        self.events.append(event | {"args": args})
        return self.events[-1]

    def op(self, name, start, dur, *inputs, tid=1, seq=-1, twin=True, kineto=True, named=None):
        number = len(self.nodes) + len(self.events) + 10
        if kineto:
            args = {"Ev Idx": number, "Record function id": number * self.ids, **(named or {})}
            args |= {"Sequence number": seq} if seq >= 0 else {}
            self.span("cpu_op" if "::" in name or "param" in name else "user_annotation", name, start, dur, tid, **args)
        if twin:
            io = {key: [one[at] for one in inputs] for at, key in enumerate(("values", "shapes", "types"))}
            fields = {"rf_id": number, "seq_id": seq, "tid": tid, "op_schema": f"{name}()" * ("::" in name)}
            attrs = [{"name": key, "type": "int64", "value": value} for key, value in fields.items()]
            self.nodes.append({"id": number, "name": name, "ctrl_deps": 2, "inputs": io, "attrs": attrs})
        return self

    def call(self, name, start, dur=1, tid=1, sync=None):
        self.correlation += 1
        self.span("cuda_runtime", name, start, dur, tid, correlation=self.correlation)
        if sync:
            self.span("cuda_sync", "sync", start, dur, 0, correlation=self.correlation, device=0, **sync)
        return self.correlation

    def work(self, name, start, dur, correlation, stream=7, cat="kernel"):
        return self.span(cat, name, start, dur, stream, correlation=correlation, stream=stream, device=0)

    def launch(self, name, at, start, dur, stream=7, tid=1):
        self.work(name, start, dur, self.call("cudaLaunchKernel", at, 2, tid), stream)
        return self

    def record(self, name, at, data=None, seq=1, group="0", local=0, size=2, splits=((), ()), dur=8):
        rest = [[seq, name in ("send", "recv")], [group, ""], local, name, *map(list, splits), -1, -1, size]
        return self.op("record_param_comms", at, dur, *([data] if data else []), *map(plain, rest))

    def collective(self, name, at, start, dur, data=None, stream=20, **more):
        self.record(name, at, data or tensor(256), **more)
        return self.launch("ncclKernel_SendRecv", at + 2, start, dur, stream)

    def named_call(self, name, at, start, dur, *inputs, elements=256, local=None, group="0", **named):
        """As Kineto alone records it, from PyTorch 2.4 on."""
        size = self.info["world_size"]
        named = {"Collective name": name, "dtype": "Float", "In msg nelems": elements, "Group size": size} | named
        named |= {"Process Group Name": group, "Process Group Ranks": str(list(range(size)))}
        named["Rank"] = self.rank if local is None else local
        self.op(f"c10d::{name}", at, 10, *inputs).op("record_param_comms", at + 1, 8, twin=False, named=named)
        return self if start is None else self.launch("ncclKernel", at + 2, start, dur, 20)

    def wait(self, at, seq=1, group="0"):
        self.record("wait", at, seq=seq, group=group, dur=4).call("cudaStreamWaitEvent", at + 1)
        return self

    def kineto_text(self):
        devices = {"deviceProperties": self.devices} if self.devices else {}
        return json.dumps({"distributedInfo": self.info, **devices, "traceEvents": self.events})

    def host_text(self, schema="1.1.1-chakra.0.0.4"):
        return json.dumps({"schema": schema, "pid": self.pid, "nodes": self.nodes})

    def write(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        paths = self.folder / f"device.{self.rank}.json", self.folder / f"host.{self.rank}.json"
        for path, text in zip(paths, (self.kineto_text(), self.host_text()), strict=True):
            path.write_text(text)
        return paths

    def link(self, host=True, step=None):
        device_path, host_path = self.write()
        return link_files(device_path, host_path if host else None, step)

    def graph(self, host=True):
        return graph_of(self.link(host))


def graph_of(linked):
    """Convert a linked trace, and read its nodes back from the file."""
    with tempfile.TemporaryDirectory() as folder:
        convert(linked).write(Path(folder, "graph.et"))
        return read_graph(Path(folder, "graph.et"))


def names_of(events):
    return [events.name_of(row) for row in range(len(events))]


def read_job(prefix):
    return {rank: read_graph(path) for rank, path in find_graphs(prefix).items()}


def rank_faults(rank, graph):
    return astra_rules.rank_faults(tables_of({rank: graph}, {}))


def named(graph, name):
    (node,) = [node for node in graph.nodes if node.name == name]
    return node


def comms(graph):
    return [node for node in graph.nodes if node.comm]


def edges_into(graph, node):
    """The source's name, the kind, and whether it is inferred; a stall in front is looked through."""
    by_id = {one.id: one for one in graph.nodes}
    stalls = [by_id[source] for source in node.after if by_id[source].name == "[stall]"]
    return {(by_id[e.source].name, e.kind, e.inferred) for one in (node, *stalls) for e in one.edges}


def replayed_us(graph, keep=lambda node: True):
    """With nodes that fail `keep` taking no time."""
    saved = [node.duration for node in graph.nodes]
    for node in graph.nodes:
        node.duration *= bool(keep(node))
    end = max(earliest_ends(graph.nodes).values())
    for node, duration in zip(graph.nodes, saved, strict=True):
        node.duration = duration
    return end / 1000


def ancestry(graph):
    """For each id, a bit for every node that it follows, itself included."""
    reach = {}
    for node in graph.nodes:
        reach[node.id] = 1 << node.id
        for source in node.sources():
            reach[node.id] |= reach[source]
    return reach


def said(notes, words):
    return [note for note in notes if words in str(note)]


def generated(folder, job, hardware=None, style=None, **options):
    write_traces(job, run(job, hardware), folder / "traces", style)
    result = convert_job(folder / "traces", folder / "job", jobs=1, **options)
    assert result.ok, result.failures
    return folder / "job"


def loaded(*traces, **options):
    """The job of these traces, whose graphs lie in their folder's `out`."""
    for trace in traces:
        trace.write()
    prefix = traces[0].folder / "out" / "job"
    result = convert_job(traces[0].folder, prefix, jobs=1, **options)
    assert result.ok, result.failures
    return load(prefix)


def windows(job, **changes):
    return [rank.simulated_us for rank in job.replay(WhatIf(**changes)).ranks]


def step(job, **changes):
    return job.replay(WhatIf(**changes)).step_us


def saved(result, folder):
    """The prediction, written to a new place in the folder and read back."""
    prefix = folder / f"prediction{len(list(folder.glob('prediction*')))}" / "job"
    result.save(prefix)
    return load(prefix)


def keys(notes):
    return {note.key for note in notes}


def invoke(command, *args, status=0):
    result = CliRunner().invoke(command, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def chakra(*args, status=0):
    return invoke(main, *args, status=status).output


def chakra_json(*args, status=0):
    return json.loads(invoke(main, *args, "--json", status=status).stdout)


def training_script(folder, step, before=""):
    loop = "with chakra_tools.capture(sys.argv[0] + '.traces', skip=1, steps=2) as recorder:\n    for _ in range(3):"
    lines = "import sys, torch, chakra_tools", dedent(before), loop, indent(dedent(step) + "\nrecorder.step()", " " * 8)
    (folder / "train.py").write_text("\n".join(lines))
    return folder / "train.py"


def dry_run(*args, status=0):
    """In a process of its own, since it forks."""
    command = [sys.executable, "-m", "chakra_tools", "dry-run", "--json", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


def gpu_file(folder, name, tflops=100, bandwidth=1000, other_types=None, **more):
    curves = {"floor_us": 0.001, "matmul": [1] * 7, "memory": [1] * 7}
    gpu = {"name": name, "sms": 100, "memory_gb": 80, "memory_bandwidth": bandwidth, "link": 300, "curves": curves}
    path = folder / f"{len(list(folder.glob('*.gpu')))}.gpu"
    path.write_text(json.dumps(gpu | {"tflops": {"bfloat16": tflops, "float32": 10} | (other_types or {})} | more))
    return path


def foreign_node(node_id, kind=4, after=(), us=10, host=False, name="node", **comm):
    """A node as another tool writes it."""
    if kind == COLLECTIVE:
        comm = {"comm_type": 0, "comm_size": 64} | comm
    made = Node(node_id, name, on_host=host, duration=us * 1000, after=tuple(after), type=kind)
    made.comm = CommOp(simulated=SimulatedComm(**comm)) if kind > 4 else None
    return made


def foreign_job(prefix, *ranks, groups=None):
    """Written with the protobuf library, since our own writer cannot produce a broken graph."""
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    for rank, nodes in enumerate(ranks):
        messages = [message("GlobalMetadata")(version="0.0.4"), *map(_as_message, nodes)]
        frames = [one.SerializeToString() for one in messages]
        Path(f"{prefix}.{rank}.et").write_bytes(b"".join(varint(len(frame)) + frame for frame in frames))
    Path(f"{prefix}.groups.json").write_text(json.dumps(groups or {}))
    return prefix


def _as_message(node):
    made = message("Node")(id=node.id, name=node.name, type=node.type, ctrl_deps=node.parents, data_deps=node.after)
    made.start_time_micros = node.start // 1000
    made.duration_micros = node.duration // 1000
    made.attr.add(name="is_cpu_op", bool_val=node.on_host)
    if node.payload:
        made.inputs.MergeFromString(node.payload.inputs)
    fields = {"num_ops": ("int64", node.num_ops), "tensor_size": ("uint64", node.tensor_size)}
    if node.comm:
        kinds = {"comm_type": "int64", "comm_size": "int64", "pg_name": "string"}
        kinds |= dict.fromkeys(("comm_src", "comm_dst", "comm_tag"), "int32")
        fields |= {name: (kind, getattr(node.comm.simulated, name)) for name, kind in kinds.items()}
    for name, (kind, value) in fields.items():
        if value is not None:
            made.attr.add(name=name, **{f"{kind}_val": value})
    return made


def collective_bytes(prefix, rank=0):
    """What the rank hands to its collectives and sends in one step, by kind."""
    nodes = read_job(prefix)[rank].nodes
    steps = sum(node.name.startswith("ProfilerStep#") for node in nodes)
    sizes = Counter()
    for node in nodes:
        if node.comm:
            sizes[node.comm.kind] += node.comm.bytes / steps
    return dict(sizes)


def public_jobs():
    """Return the traces of each public job by its name, or nothing where CHAKRA_PUBLIC_TRACES is not set."""
    if not os.environ.get("CHAKRA_PUBLIC_TRACES"):
        return {}
    traces = Path(os.environ["CHAKRA_PUBLIC_TRACES"])
    found = {path.parent.name: path.parent for path in sorted(traces.glob("*/device.0.json.gz"))}
    for folder in sorted(filter(Path.is_dir, (traces.parent / "jobs").iterdir())):
        files = sorted(folder.glob("*.json.gz"))
        found[f"jobs/{folder.name}"] = files[0] if len(files) == 1 else folder
    return found


def paused_job(folder):
    """Three steps of ten small operators. In the second, one of them stops for 50 ms."""
    trace = Trace(folder, world=1)
    at = 0
    for number in range(3):
        began = at
        for index in range(10):
            length = 50_100 if (number, index) == (1, 5) else 100
            trace.op("aten::mul", at + 1, length, tensor(64)).launch("mul kernel", at + length - 20, at + length, 10)
            at += length + 20
        trace.op(f"ProfilerStep#{number}", began, at - began)
    return loaded(trace)
