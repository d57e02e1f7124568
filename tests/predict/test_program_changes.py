"""Graphs, removed syncs, moved collectives and speeds, node by node. Times are microseconds.

In these traces a kernel starts 3 after its launch, or 1 after the kernel ahead of it.
"""

from dataclasses import replace

import numpy as np
import pytest
from helpers import Trace, tensor
from runs import ends_of, everyone, host_times, rows_named, run_of, work_of
from tables import counts

from chakra_tools import ChakraError, WhatIf
from chakra_tools.job.kinds import EdgeKind
from chakra_tools.notes import Notes
from chakra_tools.predict.changes import apply_changes
from chakra_tools.predict.edits.graph_launch import are_callables, graph_launch, parse_plan, regroupings
from chakra_tools.predict.hidden_waits import with_other_waits
from chakra_tools.predict.history import with_history
from chakra_tools.predict.step_range import alternatives_to

FUNCTION = "autograd::engine::evaluate_function: "


def step_of(folder, rank=0, world=1):
    return Trace(folder, rank, world, groups={"0": range(world)}).op("ProfilerStep#1", 0, 1000)


def changed(run, notes=None, **changes):
    return apply_changes(run, WhatIf(**changes), notes).run


def with_a_part(trace):
    trace.op("part", 100, 200).op("aten::mm", 110, 40).launch("a", 120, 125, 50)
    trace.op("aten::add", 200, 50).launch("b", 210, 215, 30)
    return trace.op("aten::relu", 400, 50).launch("c", 410, 415, 10)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    return run_of(*(with_a_part(step_of(folder, rank, 2)) for rank in (0, 1)))


@pytest.mark.parametrize(("savings", "gap"), [("likely", 0), ("least", 1)])
def test_a_replayed_graph_costs_one_launch_and_its_kernels_follow_at_once(parts, savings, gap):
    run = graph_launch(parts, np.array([False, True]), "part", "replay", savings, Notes())
    assert (host_times(run), work_of(run, "part")) == ([1000, 1000 - 200 + 2], [10, 2])
    assert ends_of(run, "a", "b", "c") == [175, 102 + 3 + 50, 245, 155 + gap + 30, 425, 425 - 198]


def test_a_lazy_graph_is_launched_at_its_end_and_the_host_then_goes_on(parts):
    run = changed(parts, graph_launch="part", graph_mode="lazy")
    assert host_times(run) == [1000 - 2 * 2 + 2] * 2
    assert ends_of(run, "[graph launch]", "a", "b", "c")[1::2] == [298, 298 + 3 + 50, 351 + 1 + 30, 425 - 2]
    nodes = run.job.nodes
    for rank_index, row in enumerate(rows_named(run, "[graph launch]")):
        around = slice(row - 1, row + 2)
        assert [nodes.name_of(one) for one in range(row - 1, row + 2)] == ["[host gap]", "[graph launch]", "[host gap]"]
        assert (nodes.start[around] / 1000).tolist() == [212, 300, 300]
        assert (nodes.duration[around] / 1000).tolist() == [88, 0, 100]
        assert nodes.length[row : row + 2].tolist() == [0, 0]
        assert sorted(nodes.ids[rank_index].tolist()) == list(range(1, 15 + 2 + 1))


def test_a_graph_s_launch_costs_what_the_trace_s_own_graphs_do(tmp_path):
    trace = with_a_part(step_of(tmp_path))
    trace.work("graph", 510, 10, trace.call("cudaGraphLaunch", 500, 7))
    assert work_of(changed(run_of(trace), graph_launch="part"), "part") == [7]


@pytest.mark.parametrize(
    ("plan", "saved", "launches"),
    [
        ("one", 100 + 100, 2),
        ("one,two", 100 + 100 + 100, 3),
        ("one+two", 300 + 100, 2),
        ("two+one", 100 + 300, 2),
        ("two,inner", 100, 1),
        ("idle", 0, 0),
    ],
)
def test_joined_phases_make_one_graph_only_where_they_follow_in_order(tmp_path, plan, saved, launches):
    trace = step_of(tmp_path).op("inner", 305, 20).op("idle", 700, 100)
    for name, at in (("one", 100), ("two", 300), ("one", 500)):
        trace.op(name, at, 100).launch("kernel", at + 10, at + 15, 5)
    assert host_times(changed(run_of(trace), graph_launch=plan)) == [1000 - saved + 2 * launches]


def test_a_host_sync_cuts_a_graph_in_two(tmp_path):
    trace, notes = with_a_part(step_of(tmp_path)), Notes()
    trace.op("aten::item", 160, 20).call("cudaStreamSynchronize", 161, 15)
    run = changed(run_of(trace), notes, graph_launch="part")
    assert ends_of(run, "a", "b") == [102 + 3 + 50, 155 + 2 + 3 + 30]
    assert [str(note) for note in notes] == [
        "warning: host syncs that break a graph, in aten::item (cudaStreamSynchronize): 1"
    ]


def test_a_graph_loses_its_own_unexplained_stalls_and_no_others(tmp_path):
    trace = step_of(tmp_path).launch("first", 0, 5, 10).launch("second", 4, 16, 10).op("part", 100, 200)
    trace.launch("a", 110, 115, 50).launch("b", 120, 266, 50).launch("c", 130, 317, 50).launch(
        "d", 310, 367 + 10 + 100, 50
    )
    assert work_of(changed(run_of(trace), graph_launch="part"), "[stall]") == [0, 100]
    assert ends_of(changed(run_of(trace), graph_launch="part"), "a", "b", "c") == [155, 205, 255]


@pytest.mark.parametrize(("savings", "share"), [("least", 1.5), ("likely", 1), ("most", 0.5)])
def test_graphed_callables_keep_two_calls_of_forward_and_three_functions_of_backward(tmp_path, savings, share):
    trace = step_of(tmp_path).op("forward", 0, 400).op("backward", 400, 500).op("optimizer", 900, 100)
    for at in range(0, 400, 100):
        trace.op("aten::linear", at, 100).op("aten::mm", at + 5, 50)
    for at, name in zip(range(400, 900, 100), ("Loss", "Mm", "Mm", "Mm", "AccumulateGrad"), strict=True):
        trace.op(FUNCTION + name, at, 100)
    for at in (10, 510, 910):
        trace.launch("kernel", at, at + 5, 5)
    run = run_of(trace)
    run = graph_launch(run, everyone(run), "forward,backward,optimizer", "replay", savings, Notes())
    assert (work_of(run, "ProfilerStep#1"), work_of(run, "optimizer")) == ([2 + share * 200], [2])
    assert host_times(run) == [3 * 2 + share * (200 + 300)]


def test_a_plan_is_regrouped_in_every_way_if_it_has_two_to_four_phases():
    assert regroupings("a + b,c") == ["a+b+c", "a+b,c", "a,b+c", "a,b,c"]
    assert [len(regroupings(plan)) for plan in ("a", "a,b", "a,b,c,d", "a,b,c,d,e")] == [0, 2, 8, 0]
    plans = "backward,forward", "forward", "backward", "forward+backward"
    assert [are_callables(plan) for plan in plans] == [True, False, False, False]


@pytest.mark.parametrize("plan", ["a,", "a+a"])
def test_a_plan_with_an_empty_or_a_repeated_phase_is_refused(plan):
    with pytest.raises(ChakraError, match="distinct phases"):
        parse_plan(plan)


def test_a_phase_must_be_on_one_of_the_chosen_ranks(tmp_path):
    run = run_of(with_a_part(step_of(tmp_path, 0, 2)), step_of(tmp_path, 1, 2))
    assert host_times(changed(run, graph_launch="part")) == [802, 1000]
    with pytest.raises(ChakraError, match="no phase 'part'"):
        changed(run, graph_launch="part", ranks=[1])


def test_a_removed_sync_takes_its_wait_and_its_own_end_with_it(tmp_path):
    trace, notes = step_of(tmp_path).launch("a", 0, 5, 95).op("aten::item", 10, 100), Notes()
    trace.call("cudaStreamSynchronize", 20, 84)
    trace.launch("b", 200, 205, 95).call("cudaDeviceSynchronize", 210, 90)
    run = changed(run_of(trace), notes, no_host_syncs="item")
    assert (ends_of(run, "b"), counts(notes)) == ([300 - 84], {"host_syncs_removed": 1})


def reducing(trace, kind="allreduce", launches_between=False):
    """The collective's stream, and then the compute stream, each take 25 to notice the other's end."""
    trace.launch("a", 0, 5, 100).record(kind, 10, tensor(256), dur=40).op("nccl:all_reduce", 20, 20, twin=False)
    events = ("EventRecord", 11, 2), ("StreamWaitEvent", 14, 3), ("EventRecord", 21, 4), ("StreamWaitEvent", 26, 5)
    for name, at, length in (*events, ("EventRecord", 36, 1), ("EventRecord", 42, 6)):
        trace.call(f"cuda{name}", at, length)
    trace.launch("ncclKernel", 32, 130, 100, stream=20)
    if launches_between:
        trace.launch("between", 55, 106, 5)
    return trace.wait(60).launch("b", 70, 260, 100).launch("c", 80, 361, 10)


def test_a_collective_on_the_compute_stream_follows_like_any_kernel_and_needs_no_events(tmp_path):
    notes = Notes()
    run = changed(run_of(reducing(step_of(tmp_path, 0, 2))), notes, collectives_on_compute_stream=True)
    assert ends_of(run, "ncclKernel", "b") == [105 + 1 + 100, 206 + 1 + 100]
    assert host_times(run) == [1000 - (2 + 3 + 1 + 6) - 4]  # PyTorch's events and its wait; NCCL's own two stay
    lanes = {run.job.nodes.lane.item(row) for name in ("a", "ncclKernel", "[stall]") for row in rows_named(run, name)}
    assert (len(lanes), counts(notes)) == (1, {"collectives_moved": 1})


@pytest.mark.parametrize("options", [{"kind": "send"}, {"launches_between": True}])
def test_a_transfer_and_a_collective_that_overlaps_stay_on_their_stream(tmp_path, options):
    notes = Notes()
    run = changed(run_of(reducing(step_of(tmp_path, 0, 2), **options)), notes, collectives_on_compute_stream=True)
    assert (ends_of(run, "b"), counts(notes)) == ([360], {"no_effect": None})


def test_changes_are_described_in_the_order_in_which_they_are_made(parts):
    notes = Notes()
    speeds = {"gpu_speed": 2, "host_speed": 4, "network_speed": 3, "op_speeds": {"mm": 1}}
    what_if = WhatIf(without_profiler=True, graph_launch="part", ranks=[1], **speeds)
    assert apply_changes(parts, what_if, notes).descriptions == [
        "without the profiler",
        "part launched as graphs (replay)",
        "mm 1 times as fast",
        "device work 2 times as fast",
        "host work 4 times as fast",
        "transfers 3 times as fast, on ranks 1",
    ]
    assert [note.text[:18] for note in notes if note.key == "no_effect"] == ["making transfers 3"]


@pytest.mark.parametrize(
    ("changes", "kinds", "host_speeds"),
    [
        ({"host_speed": 2}, ("host_speed",), ((None, 2),)),
        ({"gpu_speed": 2, "op_speeds": {"mm": 3}}, ("op_speed", "gpu_speed"), (("mm", 3),)),
        ({"graph_launch": "part"}, ("graph_launch",), ()),
        ({"graph_launch": "part", "graph_mode": "lazy"}, ("graph_launch", "lazy_launch"), ()),
    ],
)
def test_only_the_changed_ranks_record_what_was_changed(parts, changes, kinds, host_speeds):
    accounts = [info.account for info in with_history(apply_changes(parts, WhatIf(ranks=[1], **changes))).infos]
    assert [account.change_kinds for account in accounts] == [(), kinds]
    assert [account.profiler_cost.host_speeds for account in accounts] == [(), host_speeds]
    assert [(account.usual_lags[0], account.starts_idle) for account in accounts] == [(3000, True)] * 2


def test_an_annotation_s_speed_reaches_a_thread_that_takes_turns_with_it_and_not_one_beside_it(tmp_path):
    trace = step_of(tmp_path).op("region", 100, 800).op("aten::main", 100, 100).launch("kernel", 110, 115, 5)
    trace.op(FUNCTION + "Turn", 300, 500, tid=2).launch("kernel", 790, 795, 5, tid=2).op("aten::beside", 120, 60, tid=3)
    for at in range(125, 180, 10):
        trace.op("aten::busy", at, 9)
    run = changed(run_of(trace), op_speeds={"region": 2})
    assert (work_of(run, FUNCTION + "Turn"), work_of(run, "aten::beside")) == ([490 / 2], [60])


def alternatives(run, cause, **changes):
    return [other for key, other in alternatives_to(apply_changes(run, WhatIf(**changes))) if key == cause]


@pytest.mark.parametrize(
    ("launch", "changes", "stalls"),
    [
        ("cudaLaunchKernel", {"host_speed": 4, "gpu_speed": 2}, [800, 200]),
        ("cudaLaunchKernel", {"op_speeds": {"first": 0.5}}, [1600]),
        ("cudaLaunchKernel", {"gpu_speed": 2, "network_speed": 8}, [800]),
        ("cudaGraphLaunch", {"host_speed": 4, "gpu_speed": 2, "op_speeds": {"first": 8}}, [100]),
    ],
)
def test_a_stall_may_change_with_any_speed_or_in_a_graph_with_that_of_its_kernels(tmp_path, launch, changes, stalls):
    trace = step_of(tmp_path).launch("early", 0, 5, 10).launch("queued", 3, 16, 10)
    call = trace.call(launch, 10, 2)
    trace.work("first", 27, 23, call), trace.work("second", 50 + 10 + 800, 100, call)
    others = alternatives(run_of(trace), "stalls", **changes)
    assert [time for other in others for time in work_of(other, "[stall]")] == stalls


@pytest.mark.parametrize(
    ("changes", "kind", "expected"),
    [
        ({"gpu_speed": 2}, "allreduce", [[100, 100 + 200, 100]]),
        ({"host_speed": 0.5, "network_speed": 2}, "allreduce", [[50, 50 + 400, 200], [50, 50 + 800, 400]]),
        ({"no_host_syncs": ""}, "allreduce", [[100, 100, 0]]),
        ({"op_speeds": {"gemm": 2}}, "allreduce", [[100, 100 + 400 * 0.8, 200 * 0.8]]),  # 4 x 30 of the 600
        ({"op_speeds": {"gemm": 0.5}}, "allreduce", [[100, 100 + 400 * 1.4, 200 * 1.4]]),  # 4 x 60 of the 600
        ({"op_speeds": {"gemm": 2}}, "send", [[100, 100 + 200, 100]]),
    ],
)
def test_what_a_call_takes_beyond_the_quickest_of_its_kind_may_follow_its_peers_pace(tmp_path, changes, kind, expected):
    trace = step_of(tmp_path, 0, 2).launch("gemm", 0, 5, 60)
    for number, (size, start, took) in enumerate(((256, 70, 100), (256, 171, 500), (8, 672, 200)), 1):
        trace.collective(kind, 10 * number, start, took, tensor(size), seq=number, local=int(kind == "send"))
    others = alternatives(run_of(trace), "untraced_peers", **changes)
    assert sorted((other.timing.transfer / 1000).tolist() for other in others) == expected


def graph_of_kernels(folder, *launches):
    """A kernel is its name, its stream, and its start and end from its graph's launch."""
    trace = Trace(folder, world=1).op("ProfilerStep#1", 0, 3000)
    for number, kernels in enumerate(launches):
        call = trace.call("cudaGraphLaunch", 1000 * number, 2)
        for name, stream, start, end in kernels:
            trace.work(name, 1000 * number + 5 + start, end - start, call, stream)
    return run_of(trace)


def waits_in(run):
    edges, nodes = run.job.edges, run.job.nodes
    rows = edges.of_kind(EdgeKind.STREAM_WAIT)
    names = (
        (nodes.name_of(one), nodes.name_of(other + (nodes.name_of(other) == "[stall]")))
        for one, other in zip(edges.source[rows], edges.target[rows], strict=True)
    )
    return {f"{source}>{target}" for source, target in names}


def test_at_most_a_graph_s_kernel_waits_for_all_that_ended_just_before_it_on_other_streams(tmp_path):
    first = [
        ("a", 7, 0, 100),
        ("b", 8, 0, 50),
        ("c", 8, 50, 300),
        ("d", 7, 100, 200),
        ("e", 7, 200, 400),
        ("f", 8, 450, 460),
    ]
    run = graph_of_kernels(tmp_path, first, [("g", 7, 0, 20), ("h", 8, 0, 10), ("i", 7, 20, 30)])
    (most,) = with_other_waits(run)
    assert waits_in(most) - waits_in(run) == {"b>d", "e>f", "h>i"} - waits_in(run)
    assert ends_of(most, *"abcdefghi") == ends_of(run, *"abcdefghi")


@pytest.mark.parametrize(("other_ends", "is_doubted"), [(95, True), (80, False)])
def test_at_the_least_a_kernel_waits_only_for_the_kernel_that_ended_with_its_stream_s_collective(
    tmp_path, other_ends, is_doubted
):
    kernels = [
        ("ncclKernel_AllReduce", 7, 0, 100),
        ("other", 8, 0, other_ends),
        ("next", 7, 101, 200),
        ("last", 8, 200, 210),
    ]
    _, *fewest = with_other_waits(graph_of_kernels(tmp_path, kernels))
    assert len(fewest) == is_doubted
    for run in fewest:
        slower = replace(run.timing, transfer=10 * run.timing.transfer)
        assert ends_of(replace(run, timing=slower), "next") == [5 + other_ends + 99]


def test_a_graph_on_one_stream_hides_no_waits(tmp_path):
    assert not list(with_other_waits(graph_of_kernels(tmp_path, [("a", 7, 0, 10), ("b", 7, 10, 20)])))
