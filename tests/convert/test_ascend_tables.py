"""What is read from Ascend's trace_view.json, row by row. Times are microseconds."""

import pytest
from tables import OPTIONS, counts, json_file, rows, shapes_of

from chakra_tools.convert import events as ev
from chakra_tools.convert.events import SyncRecord
from chakra_tools.convert.read import ascend
from chakra_tools.convert.read.profilers import Source
from chakra_tools.notes import Notes

EPOCH = 1_700_000_000_000_000


class View:
    def __init__(self, folder):
        self.path = folder / "ASCEND_PROFILER_OUTPUT" / "trace_view.json"
        self.events, self.notes = [], Notes()
        self.op("ProfilerStep#1", 0, 100_000)

    def span(self, name, start, length, thread, cat="", **args):
        event = {"ph": "X", "cat": cat, "name": name, "tid": thread, "ts": f"{EPOCH + start}.000", "dur": length}
        self.events.append(event | {"args": args})
        return self.events[-1]

    def op(self, name, start, length, thread=1, **args):
        return self.span(name, start, length, thread, "cpu_op", **args)

    def task(self, name, start, length, number, stream=7, kind="AI_CORE"):
        return self.span(name, start, length, stream, connection_id=number, **{"Task Type": kind})

    def flow(self, at, start, thread=1, ph="s", cat="async_npu"):
        self.events.append(
            {"ph": ph, "cat": cat, "tid": thread, "ts": f"{EPOCH + at}.000", "id": (EPOCH + start) * 1000}
        )

    def launch(self, name, at, start, length, number, stream=7, thread=1):
        self.op(f"aclnn{name}", at, 2, thread)
        self.flow(at, start, thread)
        self.task(name, start, length, number, stream)

    def transfer(self, start, source, target, transport="HCCS"):
        self.span("Memcpy", start, 1, 3, **{"src rank": source, "dst rank": target, "transport type": transport})

    def read(self):
        trace = ascend.read(Source("ascend", json_file(self.path, self.events), 0), OPTIONS, self.notes)
        for table in (trace.operators, trace.calls, trace.work, trace.users_frames):
            table.start, table.end = (
                (times + trace.origin - EPOCH * 1000) / 1000 for times in (table.start, table.end)
            )
        return trace


@pytest.fixture
def view(tmp_path):
    return View(tmp_path)


def test_an_operator_has_a_namespace_a_sequence_number_or_typed_inputs(view):
    view.op("aten::relu", 10, 5.25)
    view.op("Function", 20, 0, 2, **{"Sequence number": 4})
    view.op("Typed", 30, 5, **{"Input Dims": "2,3;\r\n;4", "Input type": "float;\r\nScalar;int"})
    view.op("mine", 40, 5)
    view.span("train.py(3): step", 50, 6, 2, "python_function")
    view.span("torch/nn/module.py(3): call", 51, 2, 2, "python_function")
    view.task("Relu", 60, 1, 1)
    trace = view.read()
    assert rows(trace.operators, "start", "end", "kind", "thread", "sequence")[1:] == [
        ("aten::relu", 10, 15.25, ev.OPERATOR, 1, -1),
        ("Function", 20, 20, ev.OPERATOR, 2, 4),
        ("Typed", 30, 35, ev.OPERATOR, 1, -1),
        ("mine", 40, 45, ev.ANNOTATION, 1, -1),
    ]
    assert shapes_of(trace) == [None, None, None, ([[2, 3], [], [4]], ["float", "Scalar", "int"]), None]
    assert (trace.frames, rows(trace.users_frames, "start", "end", "thread")) == (2, [("train.py(3): step", 50, 56, 2)])


def test_times_are_exact_however_they_are_written(view):
    for stamp in (f"{EPOCH + 1}.125", f"{EPOCH + 2}.5", EPOCH + 3, f"{EPOCH + 4}", f"{EPOCH + 5}.0626"):
        view.task("Add", 0, 1, 1)["ts"] = stamp
    assert view.read().work.start.tolist() == [1.125, 2.5, 3, 4, 5.063]


@pytest.mark.parametrize(
    "damage",
    [{"dur": -1}, {"dur": 1e12}, {"ts": ""}, {"ts": "17000000000000xx.000"}, {"ts": "9700000000000000.000"}],
)
def test_a_record_without_a_usable_time_is_counted(view, damage):
    view.task("Add", 10, 1, 1)
    view.task("Damaged", 20, 1, 2).update(damage)
    assert rows(view.read().work, "start") == [("Add", 10)]
    assert counts(view.notes) == {"bad_time": 1}


def test_only_kernels_and_copies_are_work(view):
    tasks = [
        ("MEMCPY_ASYNC", "SDMA_SQE"),
        ("wait", "EVENT_WAIT_SQE"),
        ("EVENT_WAIT", ""),
        ("record", "EVENT_RECORD_SQE"),
        ("EVENT_RECORD", ""),
        ("holder", "PLACE_HOLDER_SQE"),
        ("PROFILING_ENABLE", ""),
        ("Add", "AI_CORE"),
        ("Notify", "NOTIFY_WAIT_SQE"),  # with no span of its collective
    ]
    for number, (name, kind) in enumerate(tasks, 1):
        view.task(name, 10 * number, 5, number, kind=kind)
    expected = [("MEMCPY_ASYNC", 10, 15, ev.COPY), ("Add", 80, 85, ev.KERNEL), ("Notify", 90, 95, ev.KERNEL)]
    assert rows(view.read().work, "start", "end", "kind") == expected
    assert counts(view.notes) == {"device_waits": 6}


def test_a_collective_s_span_replaces_its_tasks_and_takes_their_stream(view):
    view.span("hcom_allReduce__12_3_1", 300, 50, 4)
    view.span("hcom_allReduce__12_2_1", 100, 50, 4, connection_id=1)
    view.task("Add", 200, 5, 2)
    view.task("Plain", 101, 5, 1, stream=9)
    view.task("EVENT_WAIT", 107, 1, 1, stream=9)
    view.task("EVENT_RECORD", 108, 1, 1, stream=9)
    view.task("Notify", 301, 5, 5, stream=9, kind="NOTIFY_WAIT_SQE")
    view.task("hcom_allReduce_", 310, 5, 6, stream=9)
    view.task("Unnumbered", 400, 5, -1)
    assert rows(view.read().work, "start", "end", "stream") == [
        ("hcom_allReduce", 100, 150, 9),
        ("Add", 200, 205, 7),
        ("hcom_allReduce", 300, 350, 1004),
        ("Unnumbered", 400, 405, 7),
    ]
    assert counts(view.notes) == {"collective_tasks": 3, "device_waits": 2}


@pytest.mark.parametrize(
    ("name", "data_type", "expected"),
    [
        ("allReduce", "FP32", ("allreduce", "float", 10)),
        ("allGather", "BFP16", ("allgather", "bfloat16", 10)),
        ("reduceScatter", "INT8", ("reducescatter", "int8", 4 * 10)),
        ("receive", "FP16", ("recv", "half", 10)),
        ("alltoallv", "FP64", ("alltoallv", "double", None)),
    ],
)
def test_a_span_tells_its_kind_its_input_and_its_group(view, name, data_type, expected):
    view.span(f"hcom_{name}__512_7_1", 100, 50, 4, count=10, data_type=data_type, rank_size=4)
    trace = view.read()
    (comm,) = trace.work.comm
    assert (comm.collective, comm.dtype, comm.in_elements) == expected
    assert (comm.group_size, comm.group_name, comm.comm_sequence) == (4, "hccl512", 7)
    assert trace.header["distributedInfo"] == {"backend": "hccl", "rank": 0, "world_size": 4}


def test_the_metadata_beside_the_view_names_a_group_s_members(view, tmp_path):
    groups = {"first": {"group_name": "tp", "global_ranks": [2, 6]}, "second": 5}
    json_file(tmp_path / "profiler_metadata.json", {"parallel_group_info": groups})
    for thread, kind, name in ((4, "thread_name", "first"), (5, "thread_name", "second"), (5, "process_name", "first")):
        view.events.append({"ph": "M", "name": kind, "tid": thread, "args": {"name": f"Group {name} Communication"}})
    view.span("hcom_allReduce__1_0_1", 100, 50, 4, rank_size=3)
    view.span("hcom_allReduce__2_0_1", 200, 50, 5)
    trace = view.read()
    described = [(comm.group_description, comm.group_ranks, comm.group_size) for comm in trace.work.comm]
    assert described == [("tp", "[2, 6]", 2), (None, "[]", None)]
    assert trace.header["distributedInfo"]["world_size"] == 7


@pytest.mark.parametrize(
    ("transfers", "size"),
    [
        ([(0, 1)], 2),
        ([(1, 0), (1, 2), (1, 0xFFFFFFFF), (None, 2)], 3),
        ([(0, 0)], None),
        ([(0, 2)], None),
        ([(0, 1), (0, 2, "RDMA")], None),
    ],
)
def test_transfers_to_all_members_within_a_node_tell_a_group_s_size(view, transfers, size):
    view.span("hcom_allReduce__1_0_1", 100, 50, 4)
    view.span("hcom_allReduce__2_0_1", 200, 50, 4)
    view.span("hcom_allReduce__3_0_1", 300, 50, 4)
    view.span("hcom_allReduce__2_1_1", 400, 50, 4)
    for transfer in transfers:
        view.transfer(200, *transfer)
    trace = view.read()
    assert [comm.group_size for comm in trace.work.comm] == [None, size, None, size]
    assert trace.header["distributedInfo"].get("world_size") == size


def test_the_call_that_a_flow_starts_at_becomes_the_launch(view):
    view.op("aten::add", 8, 10)
    view.launch("Add", 10, 100, 5, number=1)
    view.flow(10, 110)
    view.task("Cast", 110, 5, 12)
    view.launch("Mul", 20, 120, 5, number=13, thread=2)
    view.op("aten::copy_", 30, 10)
    view.flow(30, 130)
    view.task("MEMCPY_ASYNC", 130, 5, 14)
    view.task("Orphan", 140, 5, 15)
    view.flow(30, 140, ph="f")
    view.flow(30, 140, cat="fwdbwd")
    view.span("AscendCL@aclrtSynchronizeStream", 50, 100, 1)
    view.span("AscendCL@aclrtGetDevice", 160, 1, 1)
    view.span("Runtime@StreamSynchronize", 51, 90, 1)
    trace = view.read()
    assert rows(trace.operators, "start") == [("ProfilerStep#1", 0), ("aten::add", 8), ("aten::copy_", 30)]
    assert sorted(rows(trace.calls, "start", "end", "thread", "order")) == [
        ("aclnnAdd", 10, 12, 1, 1),
        ("aclnnMul", 20, 22, 2, 13),
        ("aclrtLaunch", 30, 30, 1, 14),
        ("aclrtSynchronizeStream", 50, 150, 1, -1),
    ]
    assert trace.work.correlation.tolist() == [1, 1, 13, 14, -1]


def test_of_a_call_that_is_recorded_twice_the_outer_record_is_the_launch(view):
    view.events.clear()
    view.op("HcclAllreduce", 10, 10)
    view.op("HcclAllreduce", 12, 8)
    view.flow(12, 100)
    view.task("First", 100, 5, -1)
    view.op("HcclAllreduce", 30, 4)
    view.flow(30, 110)
    view.task("Second", 110, 5, 9)
    trace = view.read()
    assert rows(trace.calls, "start", "end", "order") == [("HcclAllreduce", 10, 20, 1), ("HcclAllreduce", 30, 34, 2)]
    assert trace.work.correlation.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("resumes", "sync_ends"), [(3100, 3000), (3000, 2999.999), (3597, 3000), (3599, None), (2999, None)]
)
def test_a_silence_that_ends_with_the_launched_work_is_a_sync(view, resumes, sync_ends):
    """The wait lasts 2,978, so the thread may take 300 + 297.8 to wake."""
    view.launch("Long", 10, 100, 2900, number=1)
    view.launch("Short", 20, 200, 10, number=2, stream=8)
    view.launch("Later", resumes, 5000, 10, number=3)
    syncs = [call for call in rows(view.read().calls, "start", "end", "thread") if "Sync" in call[0]]
    assert syncs == ([("aclrtSynchronizeDevice", 22.001, sync_ends, 1)] if sync_ends else [])
    assert counts(view.notes) == ({"silent_waits": 1} if sync_ends else {})


def test_no_sync_is_inferred_where_syncs_are_recorded(view):
    view.launch("Long", 10, 100, 2900, number=1)
    view.launch("Later", 3100, 5000, 10, number=3)
    view.span("AscendCL@aclrtSynchronizeStream", 3200, 1810, 1)
    assert len(view.read().calls) == 3


@pytest.mark.parametrize(
    ("records", "awaited"),
    [
        ([(150, 2, 7)], (7, 2)),
        ([(150, 2, 7), (140, 3, 8)], (7, 2)),
        ([(140, 2, 7), (202, 3, 8)], (8, 3)),  # the wait's end is rounded
        ([(140, 2, 7), (203, 3, 8)], (7, 2)),
        ([(140, 2, 7), (150, 3, 9)], (7, 2)),  # on its own stream
        ([(140, 2, 7), (150, 30, 8)], (7, 2)),  # issued after the wait
        ([(140, 2, 7), *((150, 30, 8) for _ in range(63))], (7, 2)),
        ([(140, 2, 7), *((150, 30, 8) for _ in range(64))], None),
        ([(300, 2, 7)], None),
    ],
)
def test_a_wait_is_for_the_last_event_that_another_stream_recorded_by_its_end(view, records, awaited):
    view.launch("Before", 10, 100, 5, number=1, stream=9)
    view.launch("Other", 15, 110, 5, number=11, stream=7)
    view.launch("After", 20, 210, 5, number=12, stream=9, thread=2)
    view.task("EVENT_WAIT", 120, 80, 10, stream=9)
    view.task("EVENT_WAIT", 400, 1, 40, stream=9)  # that nothing follows
    for start, number, stream in records:
        view.task("EVENT_RECORD", start, 0, number, stream)
    trace = view.read()
    assert trace.syncs == ({10: SyncRecord(0, 9, *awaited)} if awaited else {})
    waits = [("aclrtStreamWaitEvent", 20, 20, 2, 10)] if awaited else []
    assert rows(trace.calls, "start", "end", "thread", "order")[3:] == waits
    assert counts(view.notes).get("event_waits") == (awaited and 1)


def test_a_view_s_rank_is_in_the_name_of_the_file_beside_its_folder(tmp_path):
    beside = {"a": [5], "b": [1, 2], "c": []}
    views = [json_file(tmp_path / folder / "out" / "trace_view.json", []) for folder in beside]
    for folder, ranks in beside.items():
        for rank in ranks:
            json_file(tmp_path / folder / f"profiler_info_{rank}.json", {})
    part, notes = tmp_path / "a" / "out" / "msprof_1.json", Notes()
    sources = ascend.ranks_in([part, *views], {views[0]: 0, views[1]: 3, views[2]: 4}, OPTIONS, notes)
    assert [(source.path, source.rank) for source in sources] == list(zip(views, (5, 3, 4), strict=True))
    assert counts(notes) == {"not_traces": 1}
    assert ascend.ranks_in([part], {}, OPTIONS, notes) == [Source("ascend", part, 5)]
