"""What is read from a Kineto trace, row by row, and what its header says of the job."""

import json

import pytest
from tables import OPTIONS, counts, json_file, rows, shapes_of

from chakra_tools import ChakraError
from chakra_tools.byte_stream import ReadOptions
from chakra_tools.convert import events as ev
from chakra_tools.convert.events import NamedArguments, SyncRecord
from chakra_tools.convert.read.distributed import caller_rank, is_on_demand, rank_number
from chakra_tools.convert.read.identity import Identity, has_device_work, identify, steps_in
from chakra_tools.convert.read.kineto import innermost_of, is_users, nanoseconds, read_kineto_trace
from chakra_tools.convert.read.merged import split_merged_trace
from chakra_tools.convert.read.stages import join_stages
from chakra_tools.notes import Notes

NO_STREAM = 0xFFFFFFFF


def event(cat, name, ts, dur=1, pid=77, tid=1, ph="X", **args):
    args = {key.replace("_", " ") if key[0].isupper() else key: value for key, value in args.items()}
    return {"ph": ph, "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


FIRST = event("cpu_op", "aten::first", 1000)


@pytest.fixture
def write(tmp_path):
    return lambda *events, **header: json_file(
        tmp_path / f"{len(list(tmp_path.iterdir()))}.json", header | {"traceEvents": events}
    )


@pytest.fixture
def notes():
    return Notes()


@pytest.fixture
def read(write, notes):
    return lambda *events, **header: read_kineto_trace(write(*events, **header), OPTIONS, notes)


def test_operators_keep_their_ids_under_old_and_new_keys(read):
    new = {"External id": 5, "Ev Idx": 6, "Record function id": 7, "Sequence number": 8, "Fwd thread id": 1}
    new |= {"Input Dims": [[2]], "Input type": ["float"], "Concrete Inputs": ["1"]}
    old = {"external id": 15, "Profiler Event Index": 16, "Input dims": [[3]], "Input type": ["int"]}
    trace = read(
        event("cpu_op", "aten::new", 1000, 2.5, **new),
        event("Operator", "aten::old", 1010.25, tid="thread 4") | {"args": old},
        event("user_annotation", "mine", 990, 0) | {"args": None},
        event("user_annotation", "gloo:all_reduce", 1020, pid=78, tid=-3),
        event(None, "aten::oldest", 1030, pid="CPU functions", ph="i"),
        baseTimeNanoseconds=7,
    )
    assert rows(trace.operators, "start", "end", "kind", "thread", "external_id", "order", "rf_id", "sequence") == [
        ("aten::new", 0, 2500, ev.OPERATOR, 1, 5, 6, 7, 8),
        ("aten::old", 10_250, 11_250, ev.OPERATOR, 4, 15, 16, 0, -1),
        ("mine", -10_000, -10_000, ev.ANNOTATION, 1, 0, 0, 0, -1),
        ("gloo:all_reduce", 20_000, 21_000, ev.SPAN, -3, 0, 0, 0, -1),
    ]
    assert shapes_of(trace) == [([[2]], ["float"]), ([[3]], ["int"]), None, None]
    assert [shapes.signature.fw_tid for shapes in trace.shapes] == [1, 0]
    assert (trace.origin, trace.pids) == (1_000_007, {77, 78})


def test_the_oldest_traces_name_no_category(read, notes):
    trace = read(
        event(None, "add", 5, pid="CPU functions"), event(None, "other", 6), event("x", "y", 7, pid="CPU functions")
    )
    assert rows(trace.operators, "kind") == [("add", ev.OPERATOR)]
    assert [note.count for note in notes] == [1, 1]


def test_work_takes_its_device_and_stream_from_its_arguments_or_else_from_its_lane(read):
    trace = read(
        FIRST,
        event("kernel", "a", 1010, 5, 3, 9, device=1, stream=7, correlation=11, grid=[4, 2, 1], External_id=2),
        event("gpu_memcpy", "b", 1020, 5, 3, "stream 9", bytes=64, **{"graph node id": (5 << 32) + 6}),
        event("gpu_memset", "c", 1030, 5, "gpu", 9, stream=100, original_stream=8, bytes=-4, **{"graph node id": 1}),
        event("kernel", "d", 1040, 5, device=NO_STREAM, stream=1 << 62, tid=12),
    )
    columns = "start", "end", "kind", "device", "stream", "correlation", "external_id", "bytes", "graph_node"
    assert rows(trace.work, *columns) == [
        ("a", 10_000, 15_000, ev.KERNEL, 1, 7, 11, 2, 0, -1),
        ("b", 20_000, 25_000, ev.COPY, 3, 9, -1, 0, 64, 6),
        ("c", 30_000, 35_000, ev.MEMSET, 0, 8, -1, 0, 0, 1),
        ("d", 40_000, 45_000, ev.KERNEL, -1, 12, -1, 0, 0, -1),
    ]
    assert [trace.work.grids.distinct[code] for code in trace.work.grid] == [(4, 2, 1), (), (), ()]


def test_calls_and_their_sync_records_are_joined_by_correlation(read):
    waits = {"wait_on_stream": 8, "wait_on_cuda_event_record_corr_id": 4}
    trace = read(
        FIRST,
        event("cuda_driver", "cuLaunch", 1010, correlation=5, kernel="gemm", External_id=3),
        event("hip_runtime", "hipWait", 1020, tid=2),
        event("cuda_sync", "Wait", 1020, pid=3, tid=9, correlation=6, device=1, stream=7, **waits),
        event("cuda_sync", "Context", 1030, pid=3, tid=9, correlation=7, stream=NO_STREAM),
        event("cuda_sync", "Stream", 1040, pid="gpu", tid=9, correlation=8),
    )
    expected = [("cuLaunch", 10_000, 11_000, 1, 5, 3), ("hipWait", 20_000, 21_000, 2, -1, 0)]
    assert rows(trace.calls, "start", "end", "thread", "order", "external_id") == expected
    assert trace.launched_kernels == {5: "gemm"}
    assert trace.syncs == {6: SyncRecord(1, 7, 8, 4), 7: SyncRecord(3, -1, -1, -1), 8: SyncRecord(0, 9, -1, -1)}


def test_another_vendor_s_events_are_told_by_their_arguments(read, notes):
    trace = read(
        FIRST,
        event("npu", "kernel", 1010, stream=1, correlation=2),
        event("MTIA_ccp_events", "uncorrelated", 1020, stream=1),
        event("npu", "event_wait", 1030, stream=1, correlation=3, device=0),
        event("npu", "hold", 1030, stream=1, correlation=4, device=0, wait_on_stream=2),
        event("npu", "no stream", 1040, correlation=5),
        event("npu", "no correlation", 1050, stream=1),
        event("overhead", "known", 1060, stream=1, correlation=6),
    )
    assert rows(trace.work, "kind") == [("kernel", ev.KERNEL), ("uncorrelated", ev.KERNEL)]
    assert trace.syncs == {3: SyncRecord(0, 1), 4: SyncRecord(0, 1, 2)}
    assert counts(notes) == {"device_waits": 2, "unknown_category": 2}


@pytest.mark.parametrize(
    ("events", "words"),
    [
        ([event("x", "y", 5), event("z", "y", 5), event("cpu_op", "untimed", None)], r"torch.profiler \(2 events"),
        ([FIRST, event("x", "y", 5, stream=1), event("x", "y", 5, device=1), event("x", "y", 5)], r"\(2 device events"),
        ([event("cuda_runtime", "cudaFree", 5)], "never left its warm-up"),
        ([FIRST, event("cpu_op", "aten::other", 5, pid=78)], "operators of 2 processes"),
    ],
)
def test_a_trace_with_nothing_of_one_process_to_read_is_refused(read, events, words):
    with pytest.raises(ChakraError, match=words):
        read(*events)


def test_only_the_user_s_frames_are_kept_and_all_are_counted(read):
    stack = "torch/nn/linear.py(9): forward;model.py(5): forward;train.py(1): main"
    trace = read(
        FIRST,
        event("cpu_op", "aten::mm", 1020, 4, tid=2, Call_stack=stack),
        event("cpu_op", "aten::add", 1030, 4, Call_stack="torch/a.py(1): f"),
        event("python_function", "train.py(1): main", 1010, 50),
        event("python_function", "train.py(1): at zero", 0, 50),
        event("python_function", "train.py(1): untimed", 1010, None),
        event("python_function", "torch/a.py(1): f", 1010, 5),
    )
    expected = [("model.py(5): forward", 20_000, 24_000, 2), ("train.py(1): main", 10_000, 60_000, 1)]
    assert (trace.frames, rows(trace.users_frames, "start", "end", "thread")) == (4, expected)


def test_a_frame_is_the_user_s_unless_it_is_a_library_s():
    users = ["nn.Module: Linear_0", "train.py(3): f", "mytorch/a.py(3): f", "randoms.py(3): f"]
    others = ["<built-in method mm>", "random.py(3): f", "a/torch/b.py(3): f", "/lib/python3.12/x.py(3): f"]
    assert list(filter(is_users, users + others)) == users
    assert innermost_of(";".join(others)) is None


def test_memory_events_keep_their_totals(read):
    totals = {"Total_Allocated": 512, "Total_Reserved": 1024, "Bytes": -256, "Device_Type": 1, "Device_Id": 3}
    trace = read(
        event("cpu_instant_event", "[memory]", 1005, ph="i", **totals),
        FIRST,
        event("cpu_instant_event", "[memory]", 1006),
        event("cpu_instant_event", "[memory]", None),
    )
    columns = "time", "device_type", "device", "growth", "allocated", "reserved"
    assert rows(trace.allocations, *columns) == [(5000, 1, 3, -256, 512, 1024), (6000, 0, -1, 0, -1, -1)]


def test_a_collective_s_arguments_stay_with_its_own_record(read):
    named = {"Collective_name": "allreduce", "In_msg_nelems": 4}
    trace = read(
        FIRST,
        event("cpu_op", "record_param_comms", 1010, **named, Seq=1),
        event("cpu_op", "record_param_comms", 1020, **named, Seq=2, In_split_size=[1]),
    )
    assert trace.operators.comm.tolist() == [
        None,
        NamedArguments("allreduce", in_elements=4, comm_sequence=1),
        NamedArguments("allreduce", in_elements=4, in_splits=[1], comm_sequence=2),
    ]


def test_records_without_times_are_counted_by_side(write, notes):
    bad = [event("kernel", "k", 0), event("kernel", "k", 5, -1), event("cpu_op", "o", None)]
    bad += [event("cuda_runtime", "c", 5, 2.0**43), event("cuda_sync", "s", "soon")]
    path = write(*bad, event("cpu_op", "at zero", 0), event("kernel", "early", 0.001))
    trace = read_kineto_trace(path, OPTIONS, notes)
    assert (rows(trace.operators, "start"), rows(trace.work, "start")) == ([("at zero", 0)], [("early", 1)])
    assert [(note.text.split()[1], note.count) for note in notes] == [("device", 2), ("host", 3)]
    with pytest.raises(ChakraError, match="it has 2 device records"):
        read_kineto_trace(path, ReadOptions(True, None), notes)


def test_strict_reading_allows_unknown_categories(write, notes):
    assert len(read_kineto_trace(write(FIRST, event("x", "y", 5)), ReadOptions(True, None), notes).operators) == 1


@pytest.mark.parametrize(("later", "kept"), [(86_400_000_000, 2), (86_400_000_001, 1)])
@pytest.mark.parametrize("order", [1, -1])
def test_host_events_at_time_zero_go_if_others_are_over_a_day_later(read, notes, later, kept, order):
    events = [event("cpu_op", "a", later), event("cpu_op", "b", 0), event("cuda_runtime", "c", 0)]
    trace = read(*events[::order])
    assert (len(trace.operators), len(trace.calls)) == (kept, kept - 1)
    assert [note.count for note in notes] == ([1, 1] if kept == 1 else [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"12", 12_000),
        (b"-1.5", -1500),
        (b"1700000000000000.123", 1_700_000_000_000_000_123),
        (b"0.1236", 124),
        (b"1.5e3", 1_500_000),
        (b'"2.25"', 2250),
        (b"4611686018427387.903", (1 << 62) - 1),
        (b"4611686018427387.904", None),
        (b"-4611686018427387.904", None),
        (b"1e16", None),
        (b"nan", None),
        (b"soon", None),
    ],
)
def test_microseconds_are_converted_exactly(text, expected):
    assert nanoseconds(text) == expected


def test_times_that_a_float_would_round_are_read_from_their_text(write, notes):
    path = write(*(event("cpu_op", "a", f"<1700000000000000.{digits}>", 0.0015) for digits in ("001", "124")))
    path.write_text(path.read_text().replace('"<', "").replace('>"', ""))
    trace = read_kineto_trace(path, OPTIONS, notes)
    assert (trace.origin, trace.operators.start.tolist()) == (1_700_000_000_000_000_001, [0, 123])


@pytest.mark.parametrize(
    ("stamp", "expected"), [(0.5, 500), (-1.25, -1250), (4_503_599_627_370_497, 4_503_599_627_370_497_000)]
)
def test_negative_and_very_late_times_are_exact(read, stamp, expected):
    assert read(event("cpu_op", "a", stamp)).origin == expected


def test_threads_without_a_number_stay_apart_from_all_others(read):
    threads = read(*(event("cpu_op", "a", 5, tid=tid) for tid in ("main", "worker", "main"))).operators.thread
    assert threads[0] == threads[2] != threads[1]
    assert threads.min() >= 1 << 40


@pytest.mark.parametrize(
    ("arguments", "rank"),
    [
        ({"local_rank": 1, "group_ranks": "[4, 6]"}, 6),
        ({"local_rank": 2, "group_ranks": "[4, 6]", "rank_start": 4, "rank_stride": 3}, 10),
        ({"local_rank": 0, "rank_start": 0, "rank_stride": 1}, 0),
        ({"local_rank": 2, "rank_start": 4, "rank_stride": 0}, None),
        ({"local_rank": 2, "rank_stride": 3}, None),
        ({"group_ranks": "[4, 6]"}, None),
    ],
)
def test_a_collective_without_a_root_names_its_caller(arguments, rank):
    assert caller_rank(NamedArguments("allreduce", **arguments)) == rank
    assert caller_rank(NamedArguments("broadcast", **arguments)) is None


def test_a_rank_is_a_small_number_that_is_not_negative():
    assert [rank_number(value) for value in (0, 7, -1, None, "x", 1 << 40)] == [0, 7, None, None, None, None]


def test_a_trace_taken_on_demand_lists_a_group_s_ranks_as_text():
    infos = {"pg_config": [5, {"ranks": "[0]"}]}, {"pg_config": [{"ranks": [0]}]}, {"pg_config": 5}, None
    assert [is_on_demand(info) for info in infos] == [True, False, False, False]


def called_by(rank, ts=1010, pid=77):
    named = {"Collective_name": "allreduce", "Rank": rank, "Process_Group_Ranks": "[0, 1, 2, 3]"}
    return event("cpu_op", "record_param_comms", ts, pid=pid, **named)


@pytest.mark.parametrize(
    ("before", "after", "calls", "rank"),
    [
        ({"rank": 1}, None, [called_by(2)], 1),
        ({"rank": 1, "pg_config": [{"ranks": "[0, 1]"}]}, None, [called_by(2)], 2),
        ({"rank": 1, "pg_config": [{"ranks": "[0, 1]"}]}, None, [], 1),
        (None, {"rank": 3}, [], 3),
        (None, {"rank": 3}, [called_by(2)], 2),
        (None, None, [called_by(2)], None),
    ],
)
def test_a_trace_s_rank_is_its_header_s_unless_it_was_taken_on_demand(tmp_path, before, after, calls, rank):
    content = ({"distributedInfo": before} if before else {}) | {"traceEvents": [FIRST, *calls]}
    path = json_file(tmp_path / "trace.json", content | ({"distributedInfo": after} if after else {}))
    assert identify(path, OPTIONS) == Identity(False, 77, rank)


def test_a_trace_s_process_is_that_of_most_of_its_operators_in_any_order_of_keys(write):
    operators = [event("cpu_op", "a", 5, pid=pid) for pid in (5, 6, 6)]
    for listed in (operators, [dict(reversed(one.items())) for one in operators]):
        assert identify(write(event("kernel", "k", 5, pid=0), *listed), OPTIONS).pid == 6
    assert identify(write(event("kernel", "k", 5, pid=0)), OPTIONS).pid is None


def test_what_lies_deep_in_a_long_file_is_found(tmp_path):
    filler = [event("overhead", "x" * 100_000, 5, pid=0)] * 30
    late = event("user_annotation", "ProfilerStep#12", 5, pid=31), event("kernel", "k", 5)
    path = json_file(tmp_path / "trace.json", {"traceEvents": [*filler, *late], "distributedInfo": {"rank": 14}})
    assert identify(path, OPTIONS) == Identity(False, 31, 14)
    assert (steps_in(path, OPTIONS), has_device_work(path, OPTIONS)) == ({12}, True)


def test_an_execution_trace_s_process_may_follow_its_nodes(tmp_path):
    nodes = [{"id": 1, "ctrl_deps": 1}]
    for content in ({"schema": "1", "pid": 9, "nodes": nodes}, {"schema": "1", "nodes": nodes, "pid": 9}):
        assert identify(json_file(tmp_path / "host.json", content), OPTIONS) == Identity(True, 9)
    for content in ({"schema": "1", "link": 1, "nodes": nodes}, {"schema": "1", "nodes": [{"dur": 1}]}):
        with pytest.raises(ChakraError, match="is a linked trace"):
            identify(json_file(tmp_path / "host.json", content), OPTIONS)


def host_of(pid, *correlations):
    launches = [event("cuda_runtime", f"launch of {pid}", 5, pid=pid, correlation=one) for one in correlations]
    return [event("cpu_op", f"operator of {pid}", 5, pid=pid), *launches]


def device_of(pid, *correlations):
    return [event("kernel", f"kernel on {pid}", 5, pid=pid, correlation=one, stream=7) for one in correlations]


@pytest.fixture
def split(write, tmp_path, notes):
    def processes_and_devices(*events, **header):
        parts = split_merged_trace(write(*events, **header), tmp_path, OPTIONS, notes)
        traces = {rank: json.loads(path.read_text()) for rank, path in parts.items()}
        assert all(trace["distributedInfo"]["rank"] == rank for rank, trace in traces.items())
        return {rank: {one["pid"] for one in trace["traceEvents"][1:]} for rank, trace in traces.items()}

    return processes_and_devices


def test_traces_that_follow_each_other_are_numbered_from_the_header_s_rank(split, notes):
    events = *host_of(90, 1), *device_of(0, 1), *host_of(80, 1), *device_of(0, 1), *host_of(70)
    assert split(*events, distributedInfo={"rank": 4}) == {4: {90, 0}, 5: {80, 0}, 6: {70}}
    assert [note.kind for note in notes] == ["guessed"]
    assert split(*host_of(90, 1), *device_of(0, 1)) == {}


def test_mixed_traces_are_told_apart_by_what_each_process_launched(split, notes):
    hosts = *host_of(100, *range(9)), *host_of(99, 20), *host_of(100)
    assert split(*hosts, *device_of(0, *range(10)), *device_of(1, 20)) == {0: {99, 1}, 1: {100, 0}}
    assert "merged_devices" not in counts(notes)


def test_processes_that_launched_the_same_ids_are_paired_with_devices_in_order(split, notes):
    events = *host_of(100, 1), called_by(0, pid=100), *host_of(99, 1), called_by(3, pid=99)
    assert split(*events, *device_of(10, 1), *device_of(9, 1)) == {0: {100, 10}, 3: {99, 9}}
    assert [(note.key, note.kind) for note in notes] == [("merged_devices", "guessed"), ("merged_trace", "inferred")]


@pytest.mark.parametrize(
    "devices",
    [
        device_of(0, 1),
        [*device_of(0, 1), *device_of(1, 5)],
        [*device_of(0, 2), *device_of(1, 2)],
        [*device_of(0, 2), *device_of(1, 3), *device_of(2, 1)],
    ],
)
def test_a_merged_trace_whose_kernels_have_no_clear_owner_is_refused(split, devices):
    with pytest.raises(ChakraError, match="nothing tells whose each kernel is"):
        split(*host_of(80, 1, 2), *host_of(90, 1, 3), *devices)


def stage_at(ts, name, kernel_ends=30):
    return [
        event("cpu_op", f"aten::{name}", ts, 10, External_id=3, Input_Dims=[[len(name)]], Input_type=["float"]),
        event("user_annotation", "step[DECODE bs=1]", ts, 20, tid=5),
        event("cuda_runtime", "launch", ts + 1, correlation=8, External_id=3, kernel=name),
        event("cuda_runtime", "uncorrelated", ts + 3),
        event("kernel", name, ts + 5, kernel_ends - 5, correlation=8, External_id=8, grid=[len(name)]),
        event("kernel", "lone", ts + 6, External_id=3),
        event("cuda_sync", "wait", ts + 2, pid=0, correlation=7, stream=1, wait_on_cuda_event_record_corr_id=6),
        event("cuda_sync", "sync", ts + 2, pid=0, correlation=5, stream=1),
        event("python_function", f"{name}.py(1): f", ts + 1, 2),
        event("cpu_instant_event", "[memory]", ts + 4),
    ]


def test_a_later_profile_of_a_process_follows_at_its_own_time_with_new_ids(read):
    trace = join_stages([read(*stage_at(1100, "decode")), read(*stage_at(1000, "prefill"))])
    assert rows(trace.operators, "start", "end", "thread", "external_id")[2:] == [
        ("[profiler off]", 30_000, 100_000, 5, 0),
        ("aten::decode", 100_000, 110_000, 1, 3 + 4),
        ("step[DECODE bs=1]", 100_000, 120_000, 5, 0),
    ]
    assert shapes_of(trace) == [([[7]], ["float"]), None, None, ([[6]], ["float"]), None]
    assert rows(trace.calls, "start", "order", "external_id")[2:] == [
        ("launch", 101_000, 8 + 9, 3 + 4),
        ("uncorrelated", 103_000, -1, 0),
    ]
    assert rows(trace.work, "end", "correlation", "external_id")[2:] == [
        ("decode", 130_000, 17, 17),
        ("lone", 107_000, -1, 7),
    ]
    assert [trace.work.grids.distinct[code] for code in trace.work.grid] == [(7,), (), (6,), ()]
    assert {number: sync.on_record for number, sync in trace.syncs.items()} == {7: 6, 5: -1, 16: 15, 14: -1}
    assert trace.launched_kernels == {8: "prefill", 17: "decode"}
    assert rows(trace.users_frames, "start") == [("prefill.py(1): f", 1000), ("decode.py(1): f", 101_000)]
    assert (trace.frames, trace.allocations.time.tolist()) == (2, [4000, 104_000])


def test_only_the_device_may_still_be_at_work_when_the_next_profile_starts(read):
    trace = join_stages([read(*stage_at(1000, "prefill")), read(*stage_at(1020, "decode"))])
    assert rows(trace.operators, "start", "end")[2] == ("[profiler off]", 20_000, 20_000)
    with pytest.raises(ChakraError, match="overlap in time"):
        join_stages([read(*stage_at(1000, "prefill")), read(*stage_at(1019, "decode"))])
