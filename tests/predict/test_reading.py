"""How a traced step is cut into calls, and which ranks are edited as one. Times are microseconds."""

import pytest
from helpers import Trace, tensor
from runs import run_of

from chakra_tools.job.kinds import COMM_WAIT, HOST_WAIT, LAUNCH, STREAM_WAIT
from chakra_tools.predict.model.like_ranks import first_of_like_ranks
from chakra_tools.predict.model.passes import Stages
from chakra_tools.predict.model.reading import read_programs
from chakra_tools.predict.program.program import ops_of

FUNCTION = "autograd::engine::evaluate_function: "
SHORT = {
    "ncclKernel_SendRecv": "ncclKernel",
    "cudaLaunchKernel": "launch",
    "[host gap]": "gap",
    "ProfilerStep#1": "step",
    FUNCTION + "Mm": "backward",
}


def step_of(folder, rank=0, world=1, length=1000):
    return Trace(folder, rank, world, groups={"0": range(world)}).op("ProfilerStep#1", 0, length)


def programs_of(*traces, step_index=0):
    return read_programs(run_of(*traces), step_index, range(len(traces)))


def short(op):
    return op and SHORT.get(op.name, op.name.removeprefix("aten::"))


def calls_of(program):
    return [" ".join(map(short, call.ops)) for call in program.calls]


def by_name(program):
    return {short(op): op for op in ops_of(program.calls)}


def test_a_call_is_one_of_aten_s_operators_with_all_in_it_or_else_the_opening_of_a_record(tmp_path):
    trace = step_of(tmp_path, length=102).op("aten::linear", 0, 20).op("aten::mm", 0, 20).launch("a", 18, 23, 5)
    trace.op("mine::layer", 20, 40).op("aten::relu", 20, 20).launch("b", 38, 43, 5).launch("c", 40, 49, 5)
    trace.op("annotation", 60, 10).launch("d", 60, 65, 5).launch("e", 100, 105, 5)
    (program,) = programs_of(trace)
    assert calls_of(program) == [
        "step",
        "linear mm launch a",
        "mine::layer",
        "relu launch b launch c gap",
        "annotation",
        "launch d gap",
        "launch e",
    ]


def test_a_node_s_time_is_split_among_the_records_that_are_open_during_it(tmp_path):
    trace = step_of(tmp_path, length=100).op("aten::outer", 0, 7).op("aten::inner", 1, 4).op("aten::next", 9, 91)
    ops = by_name(programs_of(trace)[0])
    pieces = {name: [(short(owner), round(time)) for owner, time in op.pieces() if time] for name, op in ops.items()}
    assert pieces == {
        "step": [],
        "outer": [("outer", 1000)],
        "inner": [("inner", 4000), ("outer", 2000), ("step", 2000)],
        "next": [("next", 91_000)],
    }


def test_a_kernel_keeps_its_lags_its_cost_and_its_waits_on_every_rank(tmp_path):
    traces = [step_of(tmp_path, rank, 2) for rank in (0, 1)]
    for trace in traces:
        side = 8 << trace.rank
        trace.op("aten::mm", 0, 5, tensor(2, side), tensor(side, 4)).launch("gemm", 0, 5, 100).launch(
            "next", 6, 106, 10
        )
        trace.collective("allreduce", 10, 120, 50).wait(20).launch("last", 30, 174, 10)
        trace.call("cudaStreamSynchronize", 40, 144)
        trace.op("aten::copy_", 200, 10, tensor(4), tensor(4)).launch("copy", 201, 206, 1)
    ops = by_name(programs_of(*traces)[1])
    links = {name: [(short(link.source), link.kind, link.lag) for link in ops[name].links] for name in ops}
    assert (links["gemm"], ops["next"].lane_lag) == ([("launch", LAUNCH, 3000)], 1000)
    assert links["ncclKernel"][1:] == [("next", STREAM_WAIT, 4000)]
    assert links["last"][1:] == [("ncclKernel", STREAM_WAIT, 4000)]
    assert [link[:2] for link in links["cudaStreamSynchronize"]] == [("last", HOST_WAIT)]
    costs = [(ops[name].flops, ops[name].bytes) for name in ("gemm", "next")]
    assert costs == [(2 * 2 * 16 * 4, 4 * (2 * 16 + 16 * 4 + 2 * 4)), (1, 1)]  # ones stand for unknown
    assert ops["mm"].inputs[0].shape == (2, 16)
    comm = ops["ncclKernel"].comm
    assert (comm.transfer, comm.traced_row, comm.meets_peers, comm.is_buffered) == (50_000, 1, True, False)


def test_backward_s_thread_takes_part_and_other_threads_come_first(tmp_path):
    trace = step_of(tmp_path).op("aten::mm", 0, 100).op(FUNCTION + "Mm", 150, 100, tid=2).op("aten::add_", 300, 700)
    for at in range(10, 100, 10):
        trace.op("aten::view", at, 9)
    trace.op("aten::pin_memory", 5, 90, tid=3)
    (program,) = programs_of(trace)
    assert [(call.phase, call.is_background, {op.lane for op in call.ops}) for call in program.calls] == [
        ("other", True, {3}),
        ("other", False, {1}),
        ("forward", False, {1}),
        ("backward", False, {2, 1}),
        ("other", False, {1}),
    ]


def test_gloo_s_transfers_follow_no_lane_and_the_host_names_them(tmp_path):
    traces = [step_of(tmp_path, rank, 2) for rank in (0, 1)]
    for trace in traces:
        trace.op("c10d::allreduce_", 10, 10, tensor(256)).op("gloo:all_reduce", 25, 700, tensor(256), tid=2)
        trace.op("aten::add_", 730, 270)
    program, _ = programs_of(*traces)
    (span,) = (op for op in ops_of(program.calls) if op.comm)
    (waiter,) = (op for op in ops_of(program.calls) if op.awaits)
    assert (span.follows_lane, waiter.follows_lane, waiter.awaits) == (False, True, (span,))
    assert [(link.source, link.kind) for link in waiter.links] == [(span, COMM_WAIT)]


def test_only_the_chosen_step_is_read_with_its_own_comm_ops(tmp_path):
    traces = [Trace(tmp_path, rank, groups={"0": (0, 1)}) for rank in (0, 1)]
    for trace in traces:
        for number in (1, 2, 3):
            at = 1000 * number
            trace.op(f"ProfilerStep#{number}", at, 990).collective(
                "allreduce", at + 1, at + 10, 100 * number, seq=number
            )
    program, _ = programs_of(*traces, step_index=1)
    assert [op.comm.transfer for op in ops_of(program.calls) if op.comm] == [200_000]
    assert sum(op.work for op in ops_of(program.calls) if op.on_host) == pytest.approx(1_000_000, abs=10_000)


def pipeline(folder, peers):
    traces = [step_of(folder, rank, len(peers)) for rank in range(len(peers))]
    for trace, peer in zip(traces, peers, strict=True):
        trace.op("aten::mm", 0, 5).launch("gemm", 0, 5, 10)
        trace.collective("send" if peer > trace.rank else "recv", 10, 20, 50, local=peer, size=len(peers))
    return run_of(*traces)


def test_ranks_are_alike_if_they_differ_only_in_their_peers(tmp_path):
    run, asked = pipeline(tmp_path, (2, 3, 0, 1)), []
    assert first_of_like_ranks(run, lambda index: 0) == [0, 0, 2, 2]
    assert first_of_like_ranks(run, lambda index: asked.append(index) or index == 3) == [0, 0, 2, 3]
    stages = Stages(run.job, read_programs(run, 0, [0, 0, 2, 2]))
    assert (stages.count, stages.of_rank) == (2, {0: 0, 1: 0, 2: 1, 3: 1})


def test_only_ranks_with_a_twin_are_asked_for_further_traits(tmp_path):
    traces = [step_of(tmp_path, rank, 3).op("aten::mm", 10, length) for rank, length in enumerate((5, 6, 5))]
    asked = []
    assert (first_of_like_ranks(run_of(*traces), asked.append), asked) == ([0, 1, 0], [0, 2])


def test_a_kernel_joins_the_call_of_the_latest_work_that_it_follows(tmp_path):
    trace = step_of(tmp_path, length=40).op("aten::first", 0, 10).launch("second", 8, 31, 5)
    trace.op("aten::other", 10, 10).launch("ahead", 18, 25, 5).op("aten::last", 20, 20)
    (program,) = programs_of(trace)
    assert calls_of(program) == ["step", "first launch", "other launch ahead second", "last"]


def test_a_thread_that_launches_kernels_takes_part_in_the_model(tmp_path):
    trace = step_of(tmp_path).op("aten::mm", 0, 100).op("aten::copy_", 5, 90, tid=3).launch("copy", 10, 15, 5, tid=3)
    for at in range(10, 100, 10):
        trace.op("aten::view", at, 9)
    assert not any(call.is_background for call in programs_of(trace)[0].calls)


def test_an_operator_keeps_its_place_in_the_source(tmp_path):
    trace = step_of(tmp_path).op("aten::mm", 10, 10).op("aten::add", 30, 10).op("aten::relu", 50, 10)
    for name, at in (("a.py(1): f", 9), ("b.py(2): g", 49)):
        trace.span("python_function", name, at, 12, 1)
    (program,) = programs_of(trace)
    sites = {name: program.info.sites[op.site].source for name, op in by_name(program).items() if op.site is not None}
    assert sites == {"mm": "a.py(1): f", "relu": "b.py(2): g"}
