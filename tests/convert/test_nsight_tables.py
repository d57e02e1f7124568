"""What is read from an export of Nsight's, row by row, and which rank each process gets."""

from pathlib import Path

import pytest
from nsight_export import EPOCH_NS, NCCL_DOMAIN, Export, collective, membership, split, transfer
from tables import OPTIONS, counts, rows, shapes_of

from chakra_tools import ChakraError
from chakra_tools.convert import events as ev
from chakra_tools.convert.events import NamedArguments, SyncRecord
from chakra_tools.convert.job.nsight_ranks import exported_ranks
from chakra_tools.convert.read.nsight.payloads import Payload
from chakra_tools.convert.read.nsight.processes import (
    Communicator,
    Process,
    RankInExport,
    place_processes,
    processes_in,
    without_copies,
)
from chakra_tools.convert.read.nsight.reader import read_export
from chakra_tools.notes import Notes

TRIO = {"group_name": "nccl-000000000000000a", "group_size": 3, "group_ranks": [4, 5, 6]}


@pytest.fixture
def process(tmp_path):
    return Export(tmp_path / "report.sqlite").process(device=2)


@pytest.fixture
def notes():
    return Notes()


@pytest.fixture
def read(process, notes):
    """As rank 5, in the middle of communicator 10."""
    place = RankInExport(process.global_pid >> 24, 5, 8, {10: Communicator(3, (4, 5, 6))})
    return lambda: read_export(process.export.write(), place, OPTIONS, notes)


def test_each_table_of_work_keeps_its_own_columns(process, read, notes):
    process.export.rows["TARGET_INFO_GPU"] += [(1, "idle", 10, 20), (2, "used", 108, None)]
    process.export.process(pid=101).launch("another process's", 1, 2, 3)
    process.work("KERNEL", 1, 1, None, 1, 0, None).launch("<unnamed>::gemm", 10, 20, 5)
    process.call("cudaMemcpyAsync_ptsz", 30).work("MEMCPY", 31, 2, 64, 1, 1, 2, stream=8)
    process.work("MEMCPY", 34, 0, None, 99, None, 0).work("MEMSET", 35, 1, 16).work("MEMSET", 36, 1, None)
    process.work("GRAPH_TRACE", 40, 9, 3).kernel("backwards", 50, -1).kernel("at zero", 0, 0).kernel("open", 5, None)
    trace = read()
    assert rows(trace.work, "start", "end", "kind", "device", "stream", "correlation", "bytes") == [
        ("kernel", 1000, 2000, ev.KERNEL, 2, 7, -1, 0),
        ("(anonymous namespace)::gemm", 20_000, 25_000, ev.KERNEL, 2, 7, 1, 0),
        ("Memcpy HtoD (Pinned -> Device)", 31_000, 33_000, ev.COPY, 2, 8, 2, 64),
        ("Memcpy Unknown (Unknown -> Pageable)", 34_000, 34_000, ev.COPY, 2, 7, 2, 0),
        ("Memset (Device)", 35_000, 36_000, ev.MEMSET, 2, 7, 2, 16),
        ("Memset (Device)", 36_000, 37_000, ev.MEMSET, 2, 7, 2, 0),
        ("CUDA graph 3", 40_000, 49_000, ev.KERNEL, 2, 7, 2, 0),
    ]
    assert [trace.work.grids.distinct[code] for code in trace.work.grid[:3]] == [(1,), (4, 2, 1), ()]
    expected = [("cudaLaunchKernel", 10_000, 11_000, 1, 1), ("cudaMemcpyAsync", 30_000, 31_000, 1, 2)]
    assert rows(trace.calls, "start", "end", "thread", "order") == expected
    assert (trace.origin, trace.pids, trace.keeps_all_work) == (EPOCH_NS, {100}, True)
    assert trace.header["deviceProperties"] == [{"id": 2, "name": "used", "numSms": 108}]
    assert counts(notes) == {"bad_time": 3, "graphs_whole": 1, "no_nvtx_ranges": None}


def test_a_sync_names_the_stream_and_the_record_that_its_kind_has(process, read):
    process.launch("first", 1, 2, 3)
    process.device = 3
    process.launch("second", 2, 3, 3, stream=8).record(10, stream=8, sync_id=40).record(11, stream=7, sync_id=0)
    for kind, stream, sync_id in ((1, 7, 40), (2, 7, 40), (3, 8, 40), (4, 8, 40), (2, None, 0)):
        process.sync("cudaSync", 20, 1, kind, stream, sync_id)
    assert read().syncs == {
        5: SyncRecord(3, -1, 8, 3),
        6: SyncRecord(2, 7, 8, 3),
        7: SyncRecord(3, 8),
        8: SyncRecord(2),
        9: SyncRecord(2),
    }


def test_a_range_s_text_holds_an_operator_s_numbers_and_sizes(process, read, notes):
    process.launch("kernel", 1, 50, 10).call("cudaFree", 60, 10)
    process.range("aten::cat, seq = 4, op_id = 1, sizes = [[[2], [3]], [], [5]]", 1, 2)
    process.range("MmBackward0, stashed seq = 0, op_id = 0", 4, 0, kind=60)
    process.range(f"mine, seq = {'9' * 19}, op_id = x", 5, 1, kind=None)
    process.range("open", 6, None).range("opened last", 80, None)
    process.range("mark", 7, None, kind=34).range("domain", 7, None, kind=75).range("backwards", 8, -1)
    process.range("cut", 9, 1, payload=b"short")
    trace = read()
    assert rows(trace.operators, "start", "end", "kind", "thread", "sequence", "rf_id") == [
        ("aten::cat", 1000, 3000, ev.OPERATOR, 1, 4, 1),
        ("MmBackward0", 4000, 4000, ev.OPERATOR, 1, 0, 0),
        ("mine", 5000, 6000, ev.ANNOTATION, 1, -1, 0),
        ("open", 6000, 70_000, ev.ANNOTATION, 1, -1, 0),
        ("opened last", 80_000, 80_000, ev.ANNOTATION, 1, -1, 0),
        ("cut", 9000, 10_000, ev.ANNOTATION, 1, -1, 0),
    ]
    assert shapes_of(trace) == [([[[2], [3]], [], [5]], ["TensorList", "", ""]), *[None] * 5]
    assert counts(notes) == {"nvtx_marks": 1, "ranges_left_open": 2, "payloads_unreadable": 1, "bad_time": 1}


def test_a_matmul_takes_the_dtype_of_the_first_typed_kernel_that_it_launches(process, read, notes):
    for start in (10, 20, 30, 40):
        process.range("aten::mm, sizes = [[2, 3], []]", start, 5)
    process.range("aten::add, sizes = [[2, 3]]", 50, 5).range("aten::mm", 60, 5)
    process.launch("ampere_sgemm_128x64_nn", 25, 110, 1).launch("ampere_bf16_s16816gemm_bf16_128x64", 11, 100, 1)
    process.launch("copy_bf16", 10, 90, 1).launch("ampere_sgemm_128x64_nn", 12, 105, 1)
    for at in (36, 51, 61):
        process.launch("ampere_sgemm_128x64_nn", at, 100 + at, 1)
    types = [shapes and shapes[1] for shapes in shapes_of(read())]
    assert types == [["c10::BFloat16", ""], ["float", ""], ["", ""], ["", ""], [""], None]
    assert counts(notes) == {"dtype_from_kernel": 2}


@pytest.mark.parametrize(
    ("ranges", "steps"),
    [
        ([("iteration 7", 10, 10), ("step 1", 12, 2), ("iteration 9", 20, 10)], [(7, 10, 20), (9, 20, 30)]),
        ([("step 4", 20, 5), ("step 4", 10, 5), ("batch 8", 20, 9)], [(4, 10, 15), (8, 20, 29)]),
        ([("step 4", 20, 5), ("step 4", 10, 5)], [(0, 10, 15), (1, 20, 25)]),
        ([("train_step", 10, 5), ("iter 3", 20, 5), ("step", 30, 5)], [(0, 10, 15), (1, 20, 25)]),
        ([("ProfilerStep#2", 10, 5), ("iteration 7", 20, 5)], [(2, 10, 15)]),
    ],
)
def test_the_outermost_ranges_of_iterations_become_the_steps(process, read, ranges, steps):
    process.launch("kernel", 1, 50, 10)
    for one in ranges:
        process.range(*one)
    marks = [row for row in rows(read().operators, "start", "end", "thread") if row[0].startswith("ProfilerStep#")]
    assert marks == [(f"ProfilerStep#{number}", start * 1000, end * 1000, 1) for number, start, end in steps]


def described(table):
    return [(name, comm) for name, comm in rows(table, "comm") if comm]


def bytes_of(kind, size, **more):
    return NamedArguments(kind, "Byte", size, **TRIO, **more)


@pytest.mark.parametrize(
    ("function", "kind", "size"),
    [
        ("AllReduce", "all_reduce", 100),
        ("AllGather", "all_gather", 100),
        ("ReduceScatter", "reduce_scatter", 3 * 100),
        ("AlltoAll", "all_to_all", 3 * 100),
        ("Scatter", "scatter", 3 * 100),
    ],
)
def test_a_collective_s_input_has_a_part_for_each_rank_where_it_is_scattered(
    process, read, notes, function, kind, size
):
    process.nccl(10, [(function, collective(10, 100))], function)
    trace = read()
    assert (described(trace.operators), described(trace.work)) == ([(f"nccl{function}", bytes_of(kind, size))], [])
    assert counts(notes) == {}


def test_a_pipeline_s_sends_and_receives_stay_apart(process, read):
    process.nccl(10, [("ncclSend", transfer(10, 8, 0)), ("ncclRecv", transfer(10, 0, 2))], "SendRecv")
    expected = [("ncclSend", bytes_of("send", 8, local_rank=0)), ("ncclRecv", bytes_of("recv", 0, local_rank=2))]
    assert described(read().operators) == expected


@pytest.mark.parametrize("sign", ["a transfer to itself", "a count of the ranks", "PyTorch's record"])
def test_sends_and_receives_make_an_all_to_all(process, read, sign):
    peer = 1 if sign == "a transfer to itself" else 2
    calls = [("ncclSend", 8, 0), ("ncclSend", 1, 0), ("ncclRecv", 16, 0), ("ncclSend", 32, peer), ("ncclRecv", 64, 2)]
    if sign == "a count of the ranks":
        process.range("ncclCommCount", 8, 1, domain=NCCL_DOMAIN)
        process.range("ncclGroupStart", 10.6, 0.1).range("ncclGroupEnd", 10.8, 0.1)
    elif sign == "PyTorch's record":
        process.range("record_param_comms", 1, 2).range("record_param_comms", 11, 4.5)
    process.nccl(10, [(name, transfer(10, size, to)) for name, size, to in calls], "SendRecv")
    sent = [9, 32, 0] if peer == 1 else [9, 0, 32]
    name = "record_param_comms" if sign == "PyTorch's record" else "ncclSend"
    expected = bytes_of("all_to_all", 41, in_splits=sent, out_splits=[16, 0, 64], out_elements=80)
    assert described(read().operators) == [(name, expected)]


def test_a_count_of_the_ranks_tells_only_of_the_next_group_and_only_if_it_both_sends_and_receives(process, read):
    sends = [("ncclSend", transfer(10, 8, 0)), ("ncclSend", transfer(10, 8, 1))]
    process.range("ncclCommCount", 8, 1).nccl(10, sends, "SendRecv")
    process.nccl(110, [sends[0], ("ncclRecv", transfer(10, 8, 0))], "SendRecv")
    assert [comm.collective for _, comm in described(read().operators)] == ["send", "send", "send", "recv"]


def test_collectives_within_one_record_add_up(process, read):
    process.range("record_param_comms", 9, 30).nccl(
        10, [("ncclAllReduce", collective(10, size)) for size in (8, 4)], "X"
    )
    assert described(read().operators) == [("record_param_comms", bytes_of("all_reduce", 12))]


def test_calls_without_payloads_are_grouped_by_their_kernel_s_stream(process, read, notes):
    process.range("NCCL", 0, None, domain=NCCL_DOMAIN, kind=75).range("mine", 0, None, domain=2, kind=75)
    process.range("record_param_comms", 1, 3).range("ncclBcast", 2, 1)  # before any kernel
    process.nccl(10, [("AllReduce", None)], "AllReduce", stream=21).range("ncclGroupEnd", 50, 1)
    process.range("ncclAllGather", 100, 5).launch("ncclKernel_AllGather_RING", 100, 120, 5, stream=22)
    process.range("ncclReduce", 200, 5).range("AllReduce", 210, 5, domain=2)  # with no kernel
    process.range("record_param_comms", 220, 5).range("ncclGather", 221, 1)
    process.launch("ncclDevKernel_ReduceScatter_Sum", 300, 320, 5).launch("ncclDevKernel_SendRecv", 310, 330, 5)
    process.launch("not_a_kernel_of_ncclKernel_AllReduce", 320, 340, 5)
    trace = read()
    assert described(trace.operators) == [
        ("record_param_comms", NamedArguments("broadcast", group_id=21)),
        ("ncclAllReduce", NamedArguments("all_reduce", group_id=21)),
        ("ncclAllGather", NamedArguments("all_gather", group_id=22)),
        ("record_param_comms", NamedArguments("gather", group_id=22)),
    ]
    assert described(trace.work) == [("ncclDevKernel_ReduceScatter_Sum", NamedArguments("reduce_scatter"))]
    assert counts(notes) == {"nccl_payloads_missing": 4}


def test_a_scatter_in_a_communicator_of_unknown_size_has_no_size(process, read):
    process.nccl(10, [("ncclReduceScatter", collective(11, 100))], "ReduceScatter")
    ((_, comm),) = described(read().operators)
    assert (comm.in_elements, comm.group_size, comm.group_ranks) == (None, 0, [])


def test_a_process_s_communicators_come_from_its_payloads(process, notes):
    export = process.export
    export.process(pid=101).call("cudaMemset", 1).work("MEMSET", 2, 1, 4).range("Init", 1, 1, membership(9, 2, 1))
    process.launch("kernel", 1, 2, 3)
    payloads = collective(1, 8), membership(2, 4, 0), membership(3, 4, 4), membership(4, 4, -1), split(5, 6, 8, 7, 1, 0)
    for payload in (*payloads, b"short"):
        process.range("nccl", 1, 1, payload)
    (found,) = processes_in(export.write(), OPTIONS, notes)
    assert (found.pid, found.device, found.host_name, found.session_start) == (100, 2, "node0", EPOCH_NS)
    known = {number: (payload.rank, payload.ranks) for number, payload in found.communicators.items()}
    assert known == {1: (-1, 0), 2: (0, 4), 3: (-1, 0), 4: (-1, 0), 5: (-1, 0), 6: (7, 8)}
    assert (list(found.splits), counts(notes)) == ([5], {"processes_without_kernels": 1})


@pytest.mark.parametrize(("kept", "words"), [(-1, "is cut short"), (50, "it has 50 of its")])
def test_an_export_that_lacks_even_a_byte_is_refused(process, notes, kept, words):
    path = process.launch("kernel", 1, 2, 3).export.write()
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ChakraError, match=words):
        processes_in(path, OPTIONS, notes)


def member(pid=1, file="a", host="node0", device=0, start=None, splits=(), **communicators):
    """A communicator is named c1, c2 and so on. It is the process's place in it and its size, or () if unknown."""
    payloads = {
        int(name[1:]): Payload(rank=place[0], ranks=place[1]) if place else Payload()
        for name, place in communicators.items()
    }
    return Process(Path(file), pid, host, start, device, payloads, dict(splits))


def placed(processes, names=None):
    notes = Notes()
    places = place_processes(processes, {Path(file): rank for file, rank in (names or {}).items()}, notes)
    return [places[one].rank for one in processes], places[processes[0]].world_size, counts(notes)


BY_ORDER = {"rank_from_order": None}


@pytest.mark.parametrize(
    ("processes", "names", "expected"),
    [
        ([member(c1=(0, 2), c2=(3, 4)), member(c1=(1, 2), c2=(0, 4))], {"a": 7}, ([3, 0], 4, {})),
        ([member(c1=(1, 2)), member(c1=(0, 2))], None, ([1, 0], 2, {})),
        ([member(c1=(1, 2)), member(2, c1=(1, 2))], None, ([0, 1], 2, BY_ORDER)),
        ([member(c1=(1, 4)), member(2)], None, ([0, 1], 4, BY_ORDER)),
        ([member(c1=(0, 1))], {"a": 3}, ([3], 4, {"rank_from_name": 1})),
        ([member()], None, ([0], None, {})),
        ([member(2), member(1)], {"a": 3}, ([1, 0], 2, BY_ORDER)),
        ([member(host="node10"), member(host="node9", device=1), member(host="node9")], None, ([2, 1, 0], 3, BY_ORDER)),
        ([member(file="a", device=1), member(file="b")], None, ([1, 0], 2, BY_ORDER)),
        ([member(file="a", device=1), member(file="b"), member(file="b", device=1)], None, ([0, 1, 2], 3, BY_ORDER)),
    ],
)
def test_ranks_come_from_the_largest_communicator_or_else_names_or_else_order(processes, names, expected):
    assert placed(processes, names) == expected


def split_of(rank, key, ranks=3):
    return {"splits": {1: Payload(parent=2, rank=rank, ranks=ranks, key=key)}, "c1": (), "c2": (rank, ranks)}


@pytest.mark.parametrize(
    ("users", "expected"),
    [
        ([{"c1": (1, 2)}, {}, {"c1": (0, 2)}], (2, (2, 0))),
        ([{"c1": (1, 2)}, {}, {"c1": ()}], (2, (0, 2))),
        ([{"c1": (1, 3)}, {}, {"c1": (0, 3)}], (3, ())),
        ([{"c1": ()}, {"c1": ()}], (2, (0, 1))),
        ([{"c1": ()}, {}], (0, ())),
        ([split_of(0, key=1), split_of(1, key=0), {"c2": (2, 3)}], (2, (1, 0))),
        ([split_of(0, key=0), {"c2": (1, 3)}, {"c2": (2, 3)}], (1, (0,))),
        ([split_of(0, key=1), split_of(1, key=0)], (0, ())),
    ],
)
def test_a_communicator_s_members_are_known_once_all_of_them_are_seen(users, expected):
    processes = [member(pid, **communicators) for pid, communicators in enumerate(users)]
    assert place_processes(processes, {}, Notes())[processes[0]].communicators[1] == expected


def test_a_process_is_a_copy_if_its_host_its_id_and_its_session_repeat(notes):
    processes = [member(start=5), member(file="b", start=5), member(start=6), member(file="c"), member(file="d")]
    assert without_copies(processes, notes) == [processes[0], *processes[2:]]
    assert counts(notes) == {"exported_twice": 1}


def test_an_execution_trace_joins_its_process_and_where_ids_repeat_its_name_decides(notes):
    processes = [member(pid, device=device) for device, pid in enumerate((7, 7, 8, 9, 10))]
    pids = {"one": 7, "two": 8, "three": 9, "again": 9}
    ranks = exported_ranks(processes, pids, {"one": 1, "two": 0, "three": 3}, notes)
    assert {rank: one.host for rank, one in ranks.items()} == {0: None, 1: "one", 2: "two", 3: "three", 4: None}
