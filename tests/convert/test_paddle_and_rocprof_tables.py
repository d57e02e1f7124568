"""What is read from PaddlePaddle's and rocprofv3's files, row by row."""

import pytest
from tables import OPTIONS, counts, json_file, rows

from chakra_tools import ChakraError
from chakra_tools.convert import events as ev
from chakra_tools.convert.read import paddle, rocprof
from chakra_tools.convert.read.profilers import Source
from chakra_tools.notes import Notes

EPOCH = 1_700_000_000_000_000


@pytest.fixture
def notes():
    return Notes()


def span(cat, name, start, end, pid=7, tid="5(C++)", **args):
    args |= {"start_time": f"{start} us", "end_time": f"{end} us"}
    ts = EPOCH + start if isinstance(start, int) else 0
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "args": args}


def paddle_file(path, *events):
    return json_file(path, {"schemaVersion": "1", "span_index": 0, "traceEvents": events})


def test_paddle_s_events_go_to_their_tables_with_times_from_the_first(tmp_path, notes):
    memory = {"increase_bytes": -8, "current_allocated": 16, "current_reserved": 32}
    path = paddle_file(
        tmp_path / "host_node7pid_7_time_1.json",
        span("ProfileStep", "ProfileStep#3[90.000 us]", 10, 100, tid="5(Python)"),
        span("Operator", "matmul dygraph[1.5 ms]", 20, 21.5),
        span("Operator", "x[0]", 22, 22, tid=6),
        span("CudaRuntime", "cudaLaunchKernel[1 us]", 20, 21, **{"correlation id": 4}),
        span("Kernel", "gemm", 30, 40, device=2, stream=7, grid=[4, 1], **{"correlation id": 4}),
        span("Memcpy", "copy", 41, 42, pid=3, tid=9, bytes=64),
        span("Memset", "set", 43, 44, pid=3, tid=9, device=0, bytes=-1),
        span("Other", "on a stream", 45, 46, stream=1),
        span("Operator", "backwards", 50, 49),
        span("Operator", "untimed", "soon", "later"),
        {"ph": "i", "name": "[memory]", "ts": EPOCH + 25, "args": {"place": "Place(gpu:3)"} | memory},
        {"ph": "i", "name": "[memory]", "ts": EPOCH + 26, "args": {"place": "Place(cpu)"}},
    )
    trace = paddle.read(Source("paddle", path, 2), OPTIONS, notes)
    assert rows(trace.operators, "start", "end", "kind", "thread") == [
        ("ProfilerStep#3", 0, 90_000, ev.ANNOTATION, 5),
        ("matmul", 10_000, 11_500, ev.OPERATOR, 5),
        ("x[0]", 12_000, 12_000, ev.OPERATOR, 6),
    ]
    assert rows(trace.calls, "start", "end", "thread", "order") == [("cudaLaunchKernel", 10_000, 11_000, 5, 4)]
    assert rows(trace.work, "start", "kind", "device", "stream", "correlation", "bytes") == [
        ("gemm", 20_000, ev.KERNEL, 2, 7, 4, 0),
        ("copy", 31_000, ev.COPY, 3, 9, -1, 64),
        ("set", 33_000, ev.MEMSET, 0, 9, -1, 0),
    ]
    columns = "time", "device_type", "device", "growth", "allocated", "reserved"
    assert rows(trace.allocations, *columns) == [(15_000, 1, 3, -8, 16, 32), (16_000, 0, -1, 0, -1, -1)]
    assert (trace.origin, trace.header["host_name"]) == ((EPOCH + 10) * 1000, "node7")
    assert counts(notes) == {"bad_time": 2, "unknown_category": 1}


def test_only_the_outermost_of_paddle_s_layers_marks_the_forward_pass(tmp_path, notes):
    layers = [("Inner", 10, 20), ("Model", 10, 50), ("Middle", 25, 30), ("Last", 40, 50), ("Loss", 60, 70)]
    events = [span("Forward", *layer) for layer in layers] + [span("Backward", "run", 30, 40, tid=6)]
    trace = paddle.read(Source("paddle", paddle_file(tmp_path / "a.json", *events), 0), OPTIONS, notes)
    phases = [row for row in rows(trace.operators, "start", "end") if row[0].endswith("ward")]
    assert phases == [("forward", 0, 40_000), ("forward", 50_000, 60_000), ("backward", 20_000, 30_000)]
    assert [name for name, *_ in rows(trace.users_frames, "start")] == [f"nn.Module: {name}" for name, *_ in layers]


def test_of_a_paddle_process_s_files_the_latest_is_taken(tmp_path, notes):
    files = [("b", 7, 2), ("b", 7, 1), ("a", 9, 1), ("a", 8, 1)]
    paths = [
        paddle_file(tmp_path / f"host_{host}pid_{pid}_time_{time}.json", span("Operator", "x", 1, 2, pid))
        for host, pid, time in files
    ]
    named = dict(zip(paths, (10, 11, 12, 13), strict=True))
    sources = paddle.ranks_in(paths, named, OPTIONS, notes)
    assert [(paths.index(source.path), source.rank) for source in sources] == [(3, 0), (2, 1), (0, 2)]
    assert counts(notes) == {"other_cycles": 1, "rank_from_order": None}
    assert [source.rank for source in paddle.ranks_in(paths[2:], named, OPTIONS, notes)] == [13, 12]


CPU, GPU0, GPU1 = ({"handle": number} for number in (10, 20, 30))
AGENTS = [
    {"id": CPU, "type": 1},
    *({"id": gpu, "type": 2, "product_name": "MI", "cu_count": 4} for gpu in (GPU0, GPU1)),
]
KINDS = [
    {"operations": ["hipLaunchKernel", "ncclAllReduce"]},
    {"operations": ["MEMORY_COPY_HOST_TO_DEVICE", "MEMORY_COPY_DEVICE_TO_DEVICE"]},
]


def record(start, end, number, **more):
    return {
        "start_timestamp": start,
        "end_timestamp": end,
        "correlation_id": {"internal": number},
        "thread_id": 5,
    } | more


def dispatch(start, number, agent=GPU0, kernel=1, **info):
    return record(start, start + 10, number, dispatch_info={"agent_id": agent, "kernel_id": kernel} | info)


def rocprof_file(path, host="node", pid=1, **arrays):
    process = {"metadata": {"hostname": host, "pid": pid}, "agents": AGENTS, "buffer_records": KINDS}
    return json_file(path, {"rocprofiler-sdk-tool": [process | arrays | {"last": []}]})


def test_rocprof_s_work_is_named_and_placed_by_its_agents(tmp_path, notes):
    sizes = {"grid_size": {"x": 130, "y": 4}, "workgroup_size": {"x": 64, "z": 0}}
    copies = [(0, CPU, GPU1), (1, GPU1, GPU0), (1, GPU0, GPU0), (2, GPU1, CPU), (-1, CPU, CPU)]
    path = rocprof_file(
        tmp_path / "a.json",
        kernel_dispatch=[
            dispatch(100, 1, GPU1, queue_id={"handle": 3}, **sizes),
            dispatch(110, 2, kernel=2, queue_id={"handle": 3}) | {"stream_id": {"handle": 4}},
            dispatch(120, 3, kernel=3),
            dispatch(0, 4),
            record(130, 129, 5),
            record(130, None, 6),
        ],
        kernel_symbols=[
            {"kernel_id": 1, "kernel_name": "_Z4gemm", "formatted_kernel_name": "gemm"},
            {"kernel_id": 2, "kernel_name": "_Z3add"},
        ],
        memory_copy=[
            record(
                200, 200, 7, kind=1, operation=operation, src_agent_id=source, dst_agent_id=target, bytes=8 * operation
            )
            for operation, source, target in copies
        ],
    )
    trace = rocprof.read(Source("rocprof", path, 0), OPTIONS, notes)
    assert rows(trace.work, "start", "end", "kind", "device", "stream", "correlation", "bytes") == [
        ("gemm", 0, 10, ev.KERNEL, 1, 3, 1, 0),
        ("_Z3add", 10, 20, ev.KERNEL, 0, 4, 2, 0),
        ("kernel 3", 20, 30, ev.KERNEL, 0, 0, 3, 0),
        ("Memcpy HtoD (Host -> Device)", 100, 100, ev.COPY, 1, -1, 7, 0),
        ("Memcpy PtoP (Device -> Device)", 100, 100, ev.COPY, 1, -1, 7, 8),
        ("Memcpy DtoD (Device -> Device)", 100, 100, ev.COPY, 0, -1, 7, 8),
        ("operation 2 of kind 1", 100, 100, ev.COPY, 1, -1, 7, 16),
        ("operation -1 of kind 1", 100, 100, ev.COPY, 0, -1, 7, 0),
    ]
    assert [trace.work.grids.distinct[code] for code in trace.work.grid[:4]] == [(3, 4, 1), (1, 1, 1), (1, 1, 1), ()]
    assert trace.header["deviceProperties"] == [{"id": number, "name": "MI", "numSms": 4} for number in (0, 1)]
    assert (trace.origin, trace.keeps_all_work, trace.header["host_name"]) == (100, True, "node")
    assert counts(notes) == {"bad_time": 3, "no_runtime_calls": None}


def test_rccl_s_call_is_the_launch_only_where_no_call_of_hip_is(tmp_path, notes):
    path = rocprof_file(
        tmp_path / "a.json",
        kernel_dispatch=[dispatch(200, 1), dispatch(210, 2)],
        hip_api=[record(101, 102, 1), record(140, 141, 6, kind=2)],
        rccl_api=[record(100 + 10 * number, 105 + 10 * number, number + 1, operation=1) for number in range(3)],
        marker_api=[
            {"key": 4, "value": "mine"},
            {"key": 3, "value": "not a marker"},
            record(150, 160, 4),
            record(170, 180, 5),
        ],
    )
    trace = rocprof.read(Source("rocprof", path, 0), OPTIONS, notes)
    assert rows(trace.calls, "start", "kind", "thread", "order") == [
        ("hipLaunchKernel", 1, ev.CALL, 5, 1),
        ("operation 0 of kind 2", 40, ev.CALL, 5, 6),
        ("ncclAllReduce", 10, ev.CALL, 5, 2),
    ]
    operators = [("ncclAllReduce", start, ev.OPERATOR, 0) for start in (0, 10, 20)]
    assert rows(trace.operators, "start", "kind", "order") == [*operators, ("mine", 50, ev.ANNOTATION, 0)]
    assert counts(notes) == {}


def test_rocprof_s_processes_that_ran_a_kernel_are_ranked_by_host_gpu_and_id(tmp_path, notes):
    processes = [("b", 1, GPU0), ("a", 2, GPU1), ("a", 4, GPU0), ("a", 3, GPU0), ("a", 5, None)]
    paths = [
        rocprof_file(
            tmp_path / f"{number}.json",
            host,
            pid,
            kernel_dispatch=[dispatch(1, 1, gpu), dispatch(2, 2), dispatch(3, 3)] if gpu else [],
        )
        for number, (host, pid, gpu) in enumerate(processes)
    ]
    named = {path: 10 + number for number, path in enumerate(paths)}
    assert [source.path for source in rocprof.ranks_in(paths, named, OPTIONS, notes)] == paths[3::-1]
    assert counts(notes) == {"processes_without_kernels": 1, "rank_from_order": None}
    assert [source.rank for source in rocprof.ranks_in(paths[:2], named, OPTIONS, notes)] == [10, 11]
    with pytest.raises(ChakraError, match=r"4\.json holds no kernel"):
        rocprof.ranks_in(paths[4:], named, OPTIONS, notes)
