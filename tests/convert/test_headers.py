"""What the two traces' headers and attributes say, and which rank a file of several gives."""

import json
import os
import sys

import pytest
from helpers import A100, Trace, names_of, plain, tensor
from nsight_export import NCCL_DOMAIN, Export, membership
from tables import OPTIONS, counts, json_file

from chakra_tools import ChakraError
from chakra_tools.columns import objects
from chakra_tools.convert.events import CompiledOp, CompiledWork, NamedArguments
from chakra_tools.convert.link.linker import link_files
from chakra_tools.convert.link.nesting import thread_numbers
from chakra_tools.convert.read.distributed import read_distributed_info
from chakra_tools.convert.read.execution_trace import read_host_trace
from chakra_tools.convert.read.kineto import read_kineto_trace
from chakra_tools.convert.read.nsight.files import export_of
from chakra_tools.convert.read.one_rank import read_one_rank
from chakra_tools.convert.read.profilers import OtherProfiler, refuse_by_processes
from chakra_tools.convert.read.stages import join_stages
from chakra_tools.job.operators import Operators
from chakra_tools.notes import Notes


def test_the_two_traces_lists_of_groups_complete_each_other(trace):
    trace.info = {
        "rank": 1,
        "pg_config": [{"pg_name": "a", "pg_size": 2}, {"pg_name": "b", "ranks": [1, 3], "backend_id": -1}],
    }
    listed = [
        {"pg_name": "a", "ranks": [0, 1], "group_size": 2, "uid": 5},
        {"pg_name": "b", "ranks": [], "group_size": 2},
        {"pg_name": "of others", "ranks": [2, 3]},
        {"pg_name": "world", "ranks": [], "group_size": 4},
    ]
    placement = (
        trace.op("## process_group:init ##", 0, 1, plain(json.dumps(listed))).op("aten::mm", 5, 1).link().placement
    )
    assert [(group.name, group.size, group.ranks, group.pointer) for group in placement.groups] == [
        ("a", 2, (0, 1), 5),
        ("b", 2, (1, 3), (1 << 63) - 1),
        ("world", 4, (0, 1, 2, 3), 0),
    ]
    assert placement.world_size == 4


@pytest.mark.parametrize(("ranks", "caller", "rank"), [("[0, 1]", 1, 1), ("[0, 1]", 0, 0), ([0, 1], 1, 0)])
def test_only_a_trace_taken_on_demand_has_its_rank_corrected_by_its_calls(ranks, caller, rank):
    header = {"distributedInfo": {"rank": 0, "world_size": 8, "pg_config": [{"ranks": ranks}]}}
    calls = (
        NamedArguments("broadcast", local_rank=5),
        NamedArguments("allreduce", group_ranks="[0, 1]", local_rank=caller),
    )
    notes = Notes()
    placement = read_distributed_info(header, Operators(), calls, notes)
    assert (placement.rank, placement.world_size, list(counts(notes))) == (rank, 8, ["rank_from_calls"] * rank)


def test_a_device_s_properties_are_small_numbers_or_text():
    header = {"deviceProperties": [{"largest": (1 << 63) - 1, "huge": 1 << 63, "name": "GPU"}, 5]}
    (device,) = read_distributed_info(header, Operators(), (), Notes()).devices
    assert (device["largest"], type(device["huge"]), device["name"]) == ((1 << 63) - 1, str, "GPU")


def attrs(**values):
    return [{"name": name, "type": "uint64", "value": value} for name, value in values.items()]


def test_each_node_keeps_its_own_attributes_and_its_first_parent(tmp_path):
    tensors = {"values": [1], "shapes": [[]], "types": ["Int"]}
    nodes = [
        {
            "id": 3,
            "ctrl_deps": [2, 1],
            "inputs": tensors,
            "attrs": attrs(rf_id=4, fw_parent=5, seq_id=6, scope=7, tid=1),
        },
        {"id": 2, "ctrl_deps": [], "outputs": tensors, "attrs": attrs(rf_id=8, fw_parent=9, seq_id=10, scope=0, tid=2)},
        {"id": 4, "ctrl_deps": 3, "inputs": tensors, "attrs": attrs(rf_id=4, fw_parent=5, seq_id=6, scope=1, tid=1)},
    ]
    content = {
        "schema": "1.0.2-chakra.0.0.4",
        "pid": 0,
        "start_ts": 1 << 63,
        "finish_ts": (1 << 63) - 1,
        "nodes": nodes,
    }
    host = read_host_trace(json_file(tmp_path / "host.json", content), OPTIONS, Notes())
    columns = (getattr(host.operators, key).tolist() for key in ("id", "parent", "rf_id", "fw_parent", "seq_id"))
    assert list(zip(*columns, strict=True)) == [(2, 0, 8, 9, 10), (3, 2, 4, 5, 6), (4, 3, 4, 5, 6)]
    assert [host.operators.record(row).signature.scope for row in range(3)] == [0, 7, 1]
    assert host.header == {"schema": "1.0.2-chakra.0.0.4", "pid": 0, "finish_ts": (1 << 63) - 1}


def test_a_thread_has_the_execution_trace_s_number_if_that_is_free_and_else_the_next(trace):
    for at, (thread, number) in enumerate(((11, 5), (11, 6), (12, 5), (13, None), (14, 2), (15, 1 << 31))):
        trace.op("aten::mm", 10 * at, 5, tid=thread, twin=bool(number))
        if number:
            trace.nodes[-1]["attrs"][2]["value"] = number
    linked = trace.link()
    assert thread_numbers(linked.events, linked.operators) == {11: 5, 14: 2, 12: 6, 13: 7, 15: 8}


def test_operators_that_only_the_execution_trace_has_are_kept_between_matched_ones(trace):
    for at, is_timed in enumerate((False, True, False, True, True, False, False)):
        trace.op(f"aten::op{at}", 10 * at, 5, kineto=is_timed)
    trace.span("cuda_runtime", "cudaEventRecord", 12, 1, 9)
    trace.call("cudaLaunchKernel", 13)
    linked = trace.link()
    assert [linked.operators.record(row).name for row in linked.untimed] == ["aten::op2"]
    expected = {"operators_without_twin": 1, "host_operators_outside": 3, "background_calls": 1}
    assert counts(linked.notes) == expected | {"launch_without_kernel": 1}


@pytest.mark.parametrize(("stored", "kept"), [(1, 1), (None, None), ((1 << 60) - 1, (1 << 60) - 1), (1 << 60, None)])
def test_a_step_has_its_share_of_the_frames_and_the_time_that_capture_stored(trace, stored, kept):
    trace.op("ProfilerStep#1", 0, 10).op("ProfilerStep#2", 10, 10).op("aten::a", 11, 1).op("aten::b", 13, 1)
    for _ in range(8):
        trace.span("python_function", "f", 1, 1, 1)
    device, _ = trace.write()
    json_file(device, json.loads(device.read_text()) | {"chakra_tools_capture": {"unprofiled_step_ns": stored}})
    profiling = link_files(device, None, 2).profiling
    assert (profiling.frames, profiling.unprofiled_step) == (8 * 3 // 4, kept)


@pytest.mark.parametrize(
    ("inputs", "has_kernel", "is_warned"), [([tensor(4)], False, True), ([tensor(4)], True, False), ([], False, False)]
)
def test_tensors_on_a_gpu_with_no_kernel_recorded_are_warned_of(tmp_path, inputs, has_kernel, is_warned):
    trace = Trace(tmp_path, devices=[A100]).op("aten::mm", 0, 10, *inputs).op("aten::empty", 20, 1)
    linked = (trace.launch("gemm", 1, 5, 1) if has_kernel else trace).link()
    assert ("no_device_work" in counts(linked.notes)) == is_warned


@pytest.mark.parametrize(
    ("processes", "header", "has_work", "reader"),
    [
        (["Ascend Hardware"], [], True, "ascend"),
        (["HCCL"], [], True, "ascend"),
        (["python", "/host:CPU"], [], False, "xla"),
        (["/host:CPU"], ["span_index"], True, None),
        ([], ["schemaVersion"], False, None),
        ([], ["span_index", "schemaVersion"], True, "paddle"),
    ],
)
def test_processes_and_late_keys_show_another_profiler(processes, header, has_work, reader):
    found = None
    try:
        refuse_by_processes("trace.json", processes, dict.fromkeys(header), has_work)
    except OtherProfiler as error:
        found = error.reader
    assert found == reader


def export_of_processes(folder, *pids):
    export = Export(folder / "report.sqlite")
    return export, [export.process(pid, device).launch(f"of {pid}", 1, 2, 3) for device, pid in enumerate(pids)]


@pytest.mark.parametrize(
    ("rank", "pid", "kernel"),
    [(1, 7, "of 8"), (None, 8, "of 8"), (None, 7, "of 7"), (2, 7, None), (None, 9, None), (None, None, None)],
)
def test_among_several_processes_the_rank_decides_or_else_the_process_id(tmp_path, rank, pid, kernel):
    path = export_of_processes(tmp_path, 7, 8)[0].write()
    if kernel:
        assert names_of(read_one_rank(path, rank, pid, OPTIONS, Notes()).work) == [kernel]
    else:
        with pytest.raises(ChakraError, match="holds ranks 0"):
            read_one_rank(path, rank, pid, OPTIONS, Notes())


@pytest.mark.parametrize(("place", "rank"), [((4, 3), 3), (None, None)])
def test_a_lone_process_has_a_rank_only_if_nccl_tells_it(tmp_path, place, rank):
    export, (process,) = export_of_processes(tmp_path, 7)
    if place:
        process.range("ncclCommInitRank", 5, 1, membership(1, *place), NCCL_DOMAIN)
    assert read_one_rank(export.write(), None, None, OPTIONS, Notes()).header["distributedInfo"]["rank"] == rank


def test_an_execution_trace_chooses_its_process_in_a_merged_trace(tmp_path):
    first, second = (Trace(tmp_path, rank).op(f"aten::of{rank}", 0, 10) for rank in (0, 1))
    first.events += second.events
    assert names_of(link_files(first.write()[0], second.write()[1]).events) == ["aten::of1"]
    with pytest.raises(ChakraError, match="as a merged trace does"):
        link_files(first.write()[0], None)


@pytest.mark.parametrize(("written_at", "notes"), [(100, ["export_older"]), (200, [])])
def test_an_export_that_is_older_than_its_report_is_warned_of(tmp_path, written_at, notes):
    for name, time in (("run.nsys-rep", 200), ("run.sqlite", written_at)):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time, time))
    said = Notes()
    assert (export_of(tmp_path / "run.nsys-rep", said), list(counts(said))) == (tmp_path / "run.sqlite", notes)


@pytest.mark.parametrize(
    "script", ["print('first\\nlast')", "open(sys.argv[-2][9:], 'w'); print('other'); sys.exit('last')"]
)
def test_an_export_that_fails_is_reported_with_the_last_line_of_nsys(tmp_path, monkeypatch, script):
    (tmp_path / "run.nsys-rep").touch()
    (tmp_path / "nsys").write_text(f"#!{sys.executable} -S\nimport sys\n{script}")
    (tmp_path / "nsys").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ChakraError, match=r"run\.nsys-rep: last\n"):
        export_of(tmp_path / "run.nsys-rep", Notes())
    assert not (tmp_path / "run.sqlite").exists()


def test_a_later_profile_s_ids_follow_the_highest_of_any_table(tmp_path):
    stages = []
    for late in (100, 0):
        trace = Trace(tmp_path / str(late), late=late).op("aten::last", 50, 1, named={"External id": 2})
        trace.op("aten::first", 0, 10, named={"External id": 9}).launch("a", 1, 5, 1).launch("b", 3, 7, 1)
        trace.work("unlaunched", 9, 1, 1005)
        stages.append(read_kineto_trace(trace.write()[0], OPTIONS, Notes()))
        stages[-1].work = CompiledWork(
            **vars(stages[-1].work), compiled=objects([CompiledOp(4), CompiledOp(2, (4,)), CompiledOp(0)])
        )
    joined = join_stages(stages)
    assert joined.calls.order.tolist() == [1001, 1002, 1001 + 1006, 1002 + 1006]
    assert joined.operators.external_id.tolist() == [2, 9, 0, 2 + 10, 9 + 10]
    assert [(op.id, op.after) for op in joined.work.compiled[3:]] == [(4 + 5, ()), (2 + 5, (4 + 5,)), (5, ())]
    assert (joined.operators.start[2], joined.operators.end[2]) == (1000, 50_000)
