"""Each figure of a replay, how causes make up a range, and work that runs side by side. Times are microseconds."""

from dataclasses import astuple
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import Trace, gpu_file, loaded, tensor
from runs import run_of, work_of

from chakra_tools import WhatIf
from chakra_tools.predict.changes import apply_changes
from chakra_tools.predict.modelled_collectives import (
    Links,
    overlap_slowdown,
    slowdowns,
    slowest_gpu_factor,
    with_overlap_slowed,
)
from chakra_tools.predict.step_range import StepEstimate, Uncertainty, alternatives_to, step_with_range


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    """Rank 1 starts 40 later, and its steps are twice as long."""
    folder = tmp_path_factory.mktemp("steps")
    traces = [Trace(folder, rank, late=40 * rank) for rank in (0, 1)]
    for factor, trace in enumerate(traces, 1):
        for number, start, length in ((7, 0, 100), (8, 100, 300)):
            trace.op(f"ProfilerStep#{number}", factor * start, factor * length).op("aten::add", factor * start + 1, 5)
    return loaded(*traces)


def test_each_rank_has_its_window_its_steps_and_the_chosen_step(two_steps):
    result = two_steps.replay(WhatIf(host_speed=4), step=8)
    assert [astuple(rank) for rank in result.ranks] == [
        (0, 400, 100, 400, 0, -0.75, 0, 0, 75, 300, [(8, 300, 75, None)]),
        (1, 800, 200, 800, 0, -0.75, 40, 0, 150, 600, [(8, 600, 150, None)]),
    ]
    assert (result.step_us, result.baseline_step_us) == (150, 600)
    assert result.step_range_us == pytest.approx([150 / 1.1, 150 * 1.1], abs=0.001)  # by the CPU's pace
    assert (result.kinds, result.peak_bytes, result.unprofiled_step_us, result.graph_plans) == ([], None, None, {})
    assert [step.profiled_us for step in two_steps.replay(step=7).ranks[1].steps] == [200]


def test_causes_that_need_no_replay_are_multiples_of_the_step_and_the_widest_is_first(tmp_path):
    run = run_of(Trace(tmp_path, world=1).op("ProfilerStep#1", 0, 100).op("aten::add", 1, 5))
    factors = {"hashing": (1, 1.1), "bandwidth": (0.5, 1.25), "gradients": (1, 1), "neighbours": (0.8, 0.9)}
    found = [(one.cause, one.low_us, one.high_us) for one in step_with_range(run, [], factors=factors).uncertainties]
    assert found == [("bandwidth", 50, 125), ("neighbours", 80, 100), ("hashing", 100, pytest.approx(110))]


def test_an_edited_step_is_compared_with_the_traced_one(tmp_path):
    traces = [Trace(tmp_path, rank) for rank in (0, 1)]
    for factor, trace in enumerate(traces, 1):
        for number, start, length in ((7, 0, 100), (8, 100, 300)):
            trace.op(f"ProfilerStep#{number}", factor * start, factor * length)
            trace.op("aten::mm", factor * (start + 10), factor * (length - 10), tensor(4, 8), tensor(8, 8))
    result = loaded(*traces).replay(WhatIf(microbatches=2), step=8)
    figures = [
        (rank.profiled_us, rank.baseline_us, rank.simulated_us, rank.step_us, rank.error, rank.change)
        for rank in result.ranks
    ]
    assert figures == [
        pytest.approx((300 * factor, 300 * factor, 590 * factor, 590 * factor, 0, 290 / 300)) for factor in (1, 2)
    ]
    assert [astuple(step) for step in result.ranks[1].steps] == [(8, 600, 1180, None)]


def test_each_way_to_join_phases_has_the_slowest_rank_s_window(tmp_path):
    traces = [Trace(tmp_path, rank, late=40 * rank).op("ProfilerStep#1", 0, 1000 + rank) for rank in (0, 1)]
    for trace in traces:
        for name, at in (("one", 100), ("two", 300)):
            trace.op(name, at, 100).launch("kernel", at + 10, at + 15, 5)
    plans = loaded(*traces).replay(WhatIf(graph_launch="one,two")).graph_plans
    assert plans == {"one+two": 1001 - 300 + 2, "one,two": 1001 - 200 + 2 * 2}


def test_savings_compound_and_costs_add_up():
    causes = [
        Uncertainty("steps", "", 90, 130),
        Uncertainty("stalls", "", 50, 110),
        Uncertainty("graphs", "", 80, 100.12),
    ]
    estimate = StepEstimate(100, causes)
    assert estimate.range_us == pytest.approx([100 * 0.9 * 0.5 * 0.8, 100 + 30 + 10 + 0.12])
    assert estimate.range_for_graphs() == (0.5 * 0.8, 1.101)


def others(run, cause, **changes):
    return [other for key, other in alternatives_to(apply_changes(run, WhatIf(**changes))) if key == cause]


@pytest.mark.parametrize(
    ("changes", "times"),
    [
        ({}, [1000 - 0.75, (1000 - 4) * 0.75]),
        ({"step_time_us": 500}, []),
        ({"step_time_us": 500, "gpu_speed": 2}, [500]),
    ],
)
def test_an_estimated_profiler_may_cost_less_or_more_and_a_fitted_one_may_lie_anywhere(tmp_path, changes, times):
    """Half of Kineto's usual 2 lies within the operator. On a CPU, a quarter of its real work may go too."""
    run = run_of(Trace(tmp_path, world=1).op("aten::mm", 0, 1000))
    found = [work_of(other, "aten::mm")[0] for other in others(run, "profiler", without_profiler=True, **changes)]
    assert found == pytest.approx(times, rel=0.005 if changes else 1e-6)


@pytest.mark.parametrize(("traced", "is_in_doubt"), [((0,), True), ((0, 1), False)])
def test_only_a_collective_whose_peer_was_not_traced_may_have_been_waiting(tmp_path, traced, is_in_doubt):
    traces = [Trace(tmp_path, rank, groups={"0": (0, 1)}).collective("allreduce", 0, 7, 1000) for rank in traced]
    for trace in traces:
        trace.collective("allreduce", 20, 1010, 3000, seq=2)
    assert bool(others(run_of(*traces), "untraced_peers", gpu_speed=2)) == is_in_doubt


def test_on_another_gpu_the_work_that_a_graph_hides_changes_as_the_kernels_do(tmp_path):
    trace = Trace(tmp_path / "t", world=1).op("ProfilerStep#1", 0, 2000).launch("elementwise", 0, 5, 100)
    call = trace.call("cudaGraphLaunch", 10, 2)
    trace.work("elementwise", 106, 100, call), trace.work("elementwise", 206 + 10 + 800, 100, call)
    trace.call("cudaDeviceSynchronize", 20, 1096)
    gpus = {"traced_gpu": gpu_file(tmp_path, "old"), "gpu": gpu_file(tmp_path, "new", bandwidth=4000)}
    result = loaded(trace).replay(WhatIf(**gpus))
    assert result.step_us == pytest.approx(2000 - (300 + 800) * 3 / 4, abs=0.1)
    (doubt,) = (doubt for doubt in result.doubts if doubt.cause == "gpu_model")
    assert [doubt.low_us, doubt.high_us] == pytest.approx([900 + 275 / 1.3, 900 + 275 * 1.3], abs=0.1)
    assert result.modelled_by == {"name": 1}


def test_the_slowest_gpu_of_many_lies_further_from_the_mean():
    """The expected maxima of 1, 5 and 100 normal samples are 0, 1.163 and 2.508 deviations."""
    factors = [slowest_gpu_factor(SimpleNamespace(speed_spread=0.1), ranks) for ranks in (1, 5, 100)]
    assert factors == pytest.approx([1, 1.1163, 1.2508], abs=0.002)


def test_a_collective_takes_sixteen_sms_but_never_more_than_half():
    assert [overlap_slowdown(SimpleNamespace(sms=sms)) for sms in (80, 20)] == [80 / 64, 2]


def test_work_loses_a_share_of_the_time_that_it_runs_beside_a_collective_on_its_own_rank(tmp_path):
    """Rank 0's short kernel lies within the all-reduce, and so takes 100 + 50 + 25 + 12.5 after three rounds."""
    traces = [Trace(tmp_path, rank, groups={"0": (0, 1)}).collective("allreduce", 0, 7, 1000) for rank in (0, 1)]
    traces[0].launch("beside", 100, 105, 100)
    traces[1].launch("after", 3000, 3005, 100)
    run = run_of(*traces)
    slowed = with_overlap_slowed(run, 2, np.ones(2, bool))
    assert (work_of(slowed, "beside"), work_of(slowed, "after")) == ([187.5], [100])
    assert (slowed.timing.transfer / 1000).tolist() == [1087.5] * 2
    assert with_overlap_slowed(run, 2, np.zeros(2, bool)) is run


def overlapping(folder, *calls):
    """A call is its kind, its start and its length. Each has a stream of its own, and its peer was not traced."""
    trace = Trace(folder, groups={"0": (0, 1)})
    for number, (kind, start, length) in enumerate(calls, 1):
        trace.collective(
            kind, 10 * number, start, length, stream=20 + number, seq=number, local=int(kind != "allreduce")
        )
    return run_of(trace)


@pytest.mark.parametrize(
    ("kinds", "crosses_nodes", "loads", "expected"),
    [
        (("allreduce", "allreduce"), [False, False], [1, 1], [100 / (50 + 50 / 2), 200 / (50 / 2 + 150)]),
        (("allreduce", "allreduce"), [True, True], [1, 0.25], [100 / (50 + 50 / 1.25), 200 / (50 / 1.25 + 150)]),
        (("allreduce", "allreduce"), [False, False], [0.5, 0.5], [1, 1]),
        (("allreduce", "allreduce"), [False, True], [1, 1], [1, 1]),
        (("send", "recv"), [False, False], [1, 1], [1, 1]),
        (("allreduce", "recv"), [False, False], [1, 1], [100 / 75, 200 / 175]),
    ],
)
def test_comm_ops_that_overload_one_link_in_one_direction_share_it(tmp_path, kinds, crosses_nodes, loads, expected):
    """They run side by side for 50."""
    run = overlapping(tmp_path, (kinds[0], 100, 100), (kinds[1], 150, 200))
    links = Links(np.array(crosses_nodes), np.array(loads), shares=None)
    assert slowdowns(run, links).tolist() == pytest.approx(expected, rel=1e-5)
