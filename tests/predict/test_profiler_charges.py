"""What each host event is charged for the profiler, with its cost set by hand. Times are microseconds."""

import pytest
from helpers import Trace, tensor
from runs import host_times, run_of, work_of

from chakra_tools import ChakraError
from chakra_tools.hardware.profiler import Overhead
from chakra_tools.job.info import GRAPH_LAUNCH, ProfilerCost
from chakra_tools.notes import Notes
from chakra_tools.predict.edits import profiler
from chakra_tools.records import Profiling

NAMES = "aten::mm", "aten::view", "cudaLaunchKernel", "aten::tiny", "[host gap]"


def traced(folder, ranks=1):
    """Each event lasts until the next begins, but for the 300 outside all events at the end."""
    traces = [Trace(folder, rank, ranks) for rank in range(ranks)]
    for trace in traces:
        trace.op("mine", 0, 100).op("aten::mm", 100, 400, tensor(4), tensor(4)).op("aten::view", 500, 100, tensor(4))
        trace.work("kernel", 699, 1, trace.call("cudaLaunchKernel", 600, 99))
        trace.op("aten::tiny", 699, 1).op("aten::last", 1000, 0)
    return run_of(*traces)


def with_cost(run, *overheads, frames=0, **profiling):
    for info, overhead in zip(run.job.infos, overheads, strict=True):
        info.overhead, info.profiling = overhead, Profiling(frames=frames, **profiling)
    return run


def own_times(run):
    return [work_of(run, name) for name in ("mine", *NAMES)]


@pytest.mark.parametrize("block", [1, 30_000])
def test_an_event_pays_half_an_event_and_its_arguments_and_the_one_around_it_the_rest(tmp_path, monkeypatch, block):
    """Two tensors weigh 5, and none weighs 2. One weighs 3, which counts 2.5 times in an operator that does nothing."""
    monkeypatch.setattr(profiler, "_BLOCK", block)
    run = with_cost(traced(tmp_path, 3), Overhead(), Overhead(8000, 1000), Overhead(4000, 0))
    run = profiler.scaled_removal(run, 1)
    expected = [
        [100, 100 - 4 - 2, 100 - 2],
        [400, 400 - 4 - 5, 400 - 2],
        [100, 100 - 4 - 7.5, 100 - 2],
        [99, 99 - 8, 99 - 4],
        [1, 0.2, 0.2],
        [300, 300 - 5 * (4 + 1), 300 - 5 * 2],
    ]
    assert own_times(run) == [pytest.approx(times, abs=0.0011) for times in expected]
    assert [(info.profiling.removed, info.overhead) for info in run.job.infos] == [(True, Overhead())] * 3


def test_python_s_frames_are_paid_by_annotations_and_the_time_between_events(tmp_path):
    run = with_cost(traced(tmp_path, 2), Overhead(2000), Overhead(4000), frames=40)
    times = own_times(profiler.scaled_removal(run, 1))
    assert times[0] == pytest.approx([100 - 1 - 40 / 4, 100 - 2 - 80 / 4], abs=0.0011)
    assert times[1] == pytest.approx([400 - 1, 400 - 2], abs=0.0011)
    assert times[5] == pytest.approx([300 - 5 - 40 * 3 / 4, 300 - 10 - 80 * 3 / 4], abs=0.0011)


@pytest.mark.parametrize(("scale", "kept"), [(4, 1), (4.5, 0.75), (5, 0.5)])
def test_beyond_four_times_the_estimate_up_to_half_of_the_operators_work_goes(tmp_path, scale, kept):
    times = own_times(profiler.scaled_removal(with_cost(traced(tmp_path), Overhead(2000)), scale))
    assert [time for (time,) in times[:4]] == pytest.approx([96, 396 * kept, 96 * kept, 91], abs=0.0011)


@pytest.mark.parametrize("block", [1, 30_000])
def test_the_cost_follows_the_speeds_that_earlier_predictions_gave(tmp_path, monkeypatch, block):
    monkeypatch.setattr(profiler, "_BLOCK", block)
    run = traced(tmp_path, 3)
    for info, speeds in zip(run.job.infos, ((), ((None, 2.0),), (("mm", 4.0), ("none", 9.0))), strict=True):
        info.account.profiler_cost = ProfilerCost(Overhead(8000), 0, host_speeds=speeds)
    times = own_times(profiler.scaled_removal(run, 1))
    expected = [[96, 98, 96], [396, 398, 399], [280, 290, 280]]
    assert [times[0], times[1], times[5]] == [pytest.approx(row, abs=0.0011) for row in expected]


def test_an_operator_of_a_data_loader_pays_one_event_at_most_at_any_scale(tmp_path):
    trace = Trace(tmp_path, world=1).op("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 200)
    run = with_cost(
        run_of(trace.op("aten::few", 0, 100).op("aten::many", 100, 100, *[tensor(4)] * 5)), Overhead(8000, 1000)
    )
    times = [work_of(profiler.scaled_removal(run, 5), name)[0] for name in ("aten::few", "aten::many")]
    assert times == pytest.approx([100 - 4 - 2, 100 - 8], abs=0.0011)


def one_operator(folder, ranks=1):
    """The estimate takes 100 of the operator's 1,000."""
    run = run_of(*(Trace(folder, rank, ranks).op("aten::mm", 0, 1000) for rank in range(ranks)))
    return with_cost(run, *[Overhead(200_000)] * ranks)


@pytest.mark.parametrize(
    ("wanted", "reached", "scale", "missed"),
    [
        (None, 900, 1, None),
        (904, 900, 1, None),
        (950, 950, 0.5, None),
        (700, 700, 3, None),
        (450, 450, 4.5, None),
        (290, 300, 5, None),
        (280, 300, 5, "the rest is not the host's to give"),
        (1100, 1000, 0, "the profiled step is no longer"),
    ],
)
def test_the_estimate_is_scaled_to_meet_a_step_time(tmp_path, wanted, reached, scale, missed):
    notes = Notes()
    removal = profiler.without_profiler(one_operator(tmp_path), wanted, notes)
    assert host_times(removal.run) == pytest.approx([reached], rel=0.005)
    assert removal.scale == (1 if scale == 1 else pytest.approx(scale, abs=0.04))
    assert removal.is_fitted == bool(wanted and not missed)
    assert [note.text.split(": ")[1] for note in notes if note.kind == "warning"] == ([missed] if missed else [])


def test_a_prediction_records_the_scale_that_fits_the_captured_step_and_reuses_it(tmp_path):
    run = one_operator(tmp_path, 2)
    assert [cost.fitted_scale for cost in profiler.profiler_costs(run)] == [None, None]
    run.job.infos[1].profiling = Profiling(unprofiled_step=700_000)
    costs = profiler.profiler_costs(run)
    assert [cost.fitted_scale for cost in costs] == [3, 3]
    run.job.infos[1].profiling, run.job.infos[0].account.profiler_cost = Profiling(), costs[0]
    removal = profiler.without_profiler(run, None, Notes())
    assert (host_times(removal.run), removal.is_fitted) == (pytest.approx([700, 700], abs=0.002), True)


def test_frames_are_recorded_for_each_operator(tmp_path):
    assert profiler.profiler_costs(with_cost(traced(tmp_path), Overhead(), frames=10))[0].frames_per_operator == 10 / 4
    run = with_cost(run_of(Trace(tmp_path / "other", world=1).op("mine", 0, 10)), Overhead(), frames=10)
    assert profiler.profiler_costs(run)[0].frames_per_operator == 10


@pytest.mark.parametrize(
    ("is_measured", "words"), [(True, "from operators that do no work"), (False, "Kineto's usual")]
)
def test_the_note_says_where_the_estimate_is_from(tmp_path, is_measured, words):
    notes = Notes()
    profiler.without_profiler(with_cost(traced(tmp_path, 2), Overhead(1), Overhead(1, 0, is_measured)), None, notes)
    assert [words in note.text for note in notes] == [True]


def test_one_rank_without_the_profiler_or_with_graphs_rules_its_removal_out(tmp_path):
    run = one_operator(tmp_path, 2)
    assert profiler.profiler_share(run) == pytest.approx(0.1, abs=1e-5)
    assert profiler.profiler_share(run, step_ns=1_800_000) == pytest.approx(0.5, abs=1e-5)
    assert (profiler.profiler_share(run, step_ns=800_000), profiler.lasting_profiler_warnings(run.job)) == (0, [])
    run.job.infos[1].account.change_kinds = (GRAPH_LAUNCH,)
    assert (profiler.profiler_share(run), len(profiler.lasting_profiler_warnings(run.job))) == (0, 1)
    run.job.infos[1].profiling = Profiling(removed=True)
    assert profiler.lasting_profiler_warnings(run.job) == []
    run.job.infos[1].account.change_kinds = ()
    assert not profiler.has_profiler(run.job) and not profiler.may_be_worth_a_warning(run.job)
    with pytest.raises(ChakraError, match="already been taken out"):
        profiler.without_profiler(run, None, Notes())


@pytest.mark.parametrize(
    ("overhead", "profiling", "expected"),
    [
        (Overhead(2000, 500), {"frames": 36}, False),
        (Overhead(2000, 500), {"frames": 37}, True),
        (Overhead(), {"unprofiled_step": 1}, True),
    ],
)
def test_a_generous_count_of_over_a_twentieth_of_the_step_may_be_worth_a_warning(
    tmp_path, overhead, profiling, expected
):
    """Rank 1's two nodes cost 2 + 10 x 0.5 each, and a frame costs 1. The longer step takes 1,000."""
    traces = [
        Trace(tmp_path, rank).op("aten::a", 0, 100).op("aten::b", 100, length) for rank, length in enumerate((900, 100))
    ]
    job = run_of(*traces).job
    job.infos[0].overhead, job.infos[1].overhead, job.infos[1].profiling = Overhead(), overhead, Profiling(**profiling)
    assert profiler.may_be_worth_a_warning(job) == expected
