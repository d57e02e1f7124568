"""What streams and runtime calls wait for, in traces of a few kernels. Times are microseconds."""

import pytest
from helpers import comms, edges_into, named, tensor

COPY = "Memcpy HtoD (Pinned -> Device)"


@pytest.fixture
def trace(trace):
    return trace.op("step", 0, 5000)


def waits(trace):
    """Return each wait but a launch as `target<source`, with a question mark if it is inferred."""
    graph = trace.graph()
    return {
        f"{node.name}<{source}{'?' * inferred}"
        for node in graph.nodes
        if node.name != "[stall]"
        for source, kind, inferred in edges_into(graph, node)
        if kind.endswith("wait")
    }


def noted(trace):
    return {note.key: note.count for note in trace.graph().info.account.notes if note.key != "inferred_edges"}


def collective(trace, name, at, length=20, kind="allreduce", stream=20, start=None, **more):
    return trace.record(kind, at, tensor(256), **more).launch(name, at + 2, start or at + 5, length, stream)


def kernel(trace, name, at, length=10, stream=7):
    return trace.launch(name, at, at + 4, length, stream)


def wait_event(trace, at, is_fresh=False, **sync):
    if is_fresh:
        trace.call("cudaEventRecord", at - 2)
    trace.call("cudaStreamWaitEvent", at, sync=sync or None)
    return trace


def test_a_wait_without_a_record_is_for_the_other_streams_last_kernels_and_only_once(trace):
    kernel(kernel(kernel(trace, "old", 10), "a", 30), "late", 50, 2000, stream=9)
    kernel(wait_event(trace, 100, is_fresh=True), "side", 110, stream=8)
    kernel(wait_event(trace, 200, is_fresh=True), "again", 210, stream=8)
    assert waits(trace) == {"side<a?"}


@pytest.mark.parametrize(("launches", "expected"), [(16, {"side<a?"}), (17, set())])
def test_a_wait_is_given_up_after_sixteen_launches_on_the_stream_that_it_is_for(trace, launches, expected):
    wait_event(kernel(trace, "a", 10), 50, is_fresh=True)
    for number in range(launches):
        kernel(trace, "other", 100 + 20 * number)
    assert waits(kernel(trace, "side", 1000, stream=8)) == expected


@pytest.mark.parametrize(("end", "expected"), [(116, {"side<a?"}), (117, set())])
def test_a_source_must_have_ended_within_the_clocks_rounding(trace, end, expected):
    wait_event(kernel(trace, "a", 10, end - 14), 100, is_fresh=True)
    assert waits(kernel(trace, "side", 110, stream=8)) == expected


def test_bare_waits_take_gathered_weights_first_and_then_reductions_in_order(trace):
    collective(collective(trace, "first", 10), "second", 50, seq=2)
    collective(trace, "gather", 90, kind="all_gather", seq=3)
    for number in range(4):
        kernel(wait_event(trace, 200 + 100 * number), f"k{number}", 210 + 100 * number)
    assert waits(trace) == {"k0<gather?", "k1<first?", "k2<second?"}


def test_two_waits_in_a_row_take_two_collectives_but_none_that_was_issued_after_them(trace):
    collective(collective(trace, "first", 10), "second", 50, seq=2)
    wait_event(wait_event(wait_event(trace, 100), 102), 104)
    kernel(collective(trace, "third", 110, seq=3, stream=21), "k", 200)
    assert waits(trace) == {"third<first?", "third<second?", "k<first?", "k<second?"}


def test_a_collective_that_a_later_record_waits_for_is_left_to_that(trace):
    collective(collective(trace, "first", 10), "second", 50, seq=2)
    kernel(kernel(wait_event(trace, 100), "bare", 110).wait(200, seq=1), "recorded", 210)
    assert waits(trace) == {"bare<second?", "recorded<first?"}
    graph = trace.graph()
    assert [node.comm.awaited_by > named(graph, "bare").id for node in comms(graph)] == [True, False]


@pytest.mark.parametrize(
    ("group", "between", "source"), [("0", False, "last"), ("0", True, "first"), ("1", True, "other")]
)
def test_a_wait_record_without_a_number_is_for_its_groups_collective_just_issued_or_else_the_oldest(
    trace, group, between, source
):
    collective(collective(trace, "first", 10), "other", 50, group="1", stream=21)
    collective(trace, "last", 90, seq=2)
    if between:
        kernel(trace, "between", 150)
    assert waits(kernel(trace.wait(200, seq=-1, group=group), "k", 210)) == {f"k<{source}?"}
    graph = trace.graph()
    assert [node.name for node in comms(graph) if node.comm.awaited_by] == [source]


def test_a_wait_record_names_the_call_of_its_group_and_kind_and_one_from_before_the_window_none(trace):
    collective(collective(trace, "ours", 10, seq=5), "theirs", 50, seq=5, group="1", stream=21)
    collective(trace, "send", 90, kind="send", seq=5, local=1, stream=22)
    kernel(kernel(trace.wait(200, seq=4), "k0", 210).wait(300, seq=5), "k1", 310)
    assert waits(trace) == {"k1<ours?"}


@pytest.mark.parametrize(("stream", "expected"), [(7, {"k<side?", "k<reduction?"}), (9, {"k<side?", "k<b?"})])
def test_after_a_fresh_event_only_the_busiest_stream_also_waits_for_a_collective(trace, stream, expected):
    kernel(kernel(collective(trace, "reduction", 10), "a", 50), "b", 70)
    kernel(wait_event(kernel(trace, "side", 90, stream=8), 200, is_fresh=True), "k", 210, stream=stream)
    assert waits(trace) == expected


def test_a_collective_waits_for_its_callers_stream_or_else_the_last_other_that_has_ended(trace):
    kernel(kernel(trace, "oldest", 10, stream=9), "older", 30, stream=8)
    collective(kernel(trace, "done", 50), "first", 100)
    collective(kernel(trace, "running", 200, 1000), "second", 300, seq=2, stream=21)
    assert waits(trace) == {"first<done?", "second<older?"}


def test_a_recorded_wait_passes_through_a_stream_that_runs_nothing_and_one_that_times_contradict_is_dropped(trace):
    kernel(kernel(trace, "a", 10), "slow", 30, 191, stream=6)
    for at, (stream, source) in enumerate([(8, 7), (9, 8), (9, 6), (5, 6)]):
        wait_event(trace, 100 + 2 * at, stream=stream, wait_on_stream=source)
    kernel(kernel(trace, "early", 210, stream=9), "in time", 213, stream=5)
    assert (waits(trace), noted(trace)) == ({"early<a", "in time<slow"}, {"waits_contradicted": 1})


def test_a_collective_with_a_recorded_wait_gets_no_guessed_one_and_the_next_does(trace):
    kernel(kernel(trace, "a", 10, stream=8), "b", 30)
    collective(wait_event(trace, 90, stream=20, wait_on_stream=8), "first", 100)
    assert waits(collective(trace, "second", 200, seq=2)) == {"first<a", "second<b?"}


@pytest.mark.parametrize(
    ("name", "sync", "expected"),
    [
        ("cudaStreamSynchronize", {"stream": 8}, {"a"}),
        ("cudaStreamSynchronize", None, {"c?"}),
        ("cudaEventSynchronize", None, {"b?"}),
        ("cudaEventSynchronize", {"wait_on_stream": 7, "wait_on_cuda_event_record_corr_id": 1003}, {"b"}),
        ("cudaEventSynchronize", {"wait_on_stream": 7}, {"c"}),
        ("cudaDeviceSynchronize", None, {"a", "c", "reduction"}),
    ],
)
def test_a_sync_waits_for_what_its_record_or_its_name_says(trace, name, sync, expected):
    kernel(kernel(trace, "a", 10, stream=8), "b", 30).call("cudaEventRecord", 50)
    collective(kernel(trace, "c", 60), "reduction", 100).call(name, 200, 5, sync=sync)
    assert waits(trace) == {"reduction<c?", *(f"{name}<{source}" for source in expected)}


def test_an_event_sync_is_for_the_latest_record_whose_work_had_ended(trace):
    for at, name, length in ((10, "a", 10), (30, "b", 10), (50, "running", 2000)):
        kernel(trace, name, at, length).call("cudaEventRecord", at + 5)
    trace.call("cudaEventSynchronize", 200, 5)
    assert waits(trace) == {"cudaEventSynchronize<b?"}


@pytest.mark.parametrize(("other_ends", "expected"), [(110, ["a?"]), (111, ["a?", "other?"])])
def test_a_sync_that_lasts_beyond_its_streams_work_also_waits_for_what_ended_last(trace, other_ends, expected):
    kernel(kernel(trace, "other", 10, other_ends - 14, stream=8), "a", 20, 76).call("cudaStreamSynchronize", 50, 100)
    assert waits(trace) == {f"cudaStreamSynchronize<{source}" for source in expected}


@pytest.mark.parametrize(
    ("call", "name", "end", "expected"),
    [
        ("cudaMemcpyAsync", COPY, 151, "?"),
        ("cudaMemcpyAsync", COPY, 150, None),
        ("cudaMemcpyAsync", COPY, 201, None),
        ("cudaMemcpy", COPY, 201, ""),
        ("cudaMemcpy", COPY, 900, None),
        ("cudaMemcpy", "Memcpy DtoD (Device -> Device)", 120, None),
        ("cudaGraphLaunch", "Memcpy DtoH (Device -> Pageable)", 190, None),
    ],
)
def test_a_call_waits_for_its_own_copy_if_it_must_or_if_it_lasts_as_long(trace, call, name, end, expected):
    trace.work(name, 105, end - 105, trace.call(call, 100, 100), cat="gpu_memcpy")
    assert waits(trace) == (set() if expected is None else {f"{call}<{name}{expected}"})


def test_a_blocking_copy_is_queued_in_the_time_of_a_usual_launch(trace):
    for number, length in enumerate((3, 4, 5, 6, 7, 8, 9)):
        trace.work("k", 20 * number + 12, 1, trace.call("cudaLaunchKernel", 20 * number + 1, length))
    trace.work(COPY, 209, 81, trace.call("cudaMemcpy", 200, 100), cat="gpu_memcpy")
    graph = trace.graph()
    assert [(named(graph, name).role, named(graph, name).duration) for name in ("[launch]", COPY, "cudaMemcpy")] == [
        ("launch", 5000),  # the lower quartile of eight
        ("gpu_memcpy", 85_000),
        ("sync", 10_000),
    ]


@pytest.mark.parametrize(("end", "expected"), [(151, {"cudaMemcpyAsync<a?"}), (150, set())])
def test_a_slow_launch_of_a_copy_waits_for_the_work_that_ends_well_within_it(trace, end, expected):
    kernel(trace, "a", 10, end - 14).work(COPY, 155, 900, trace.call("cudaMemcpyAsync", 100, 60), cat="gpu_memcpy")
    assert waits(trace) == expected


@pytest.mark.parametrize(
    ("earlier", "in_flight", "is_full"), [(0, 16, True), (0, 15, False), (30, 27, True), (30, 26, False)]
)
def test_a_queue_is_full_at_nine_tenths_of_the_most_in_flight_and_at_least_sixteen(trace, earlier, in_flight, is_full):
    for number in range(earlier):
        trace.launch("earlier", 3 * number, 5 if number == 0 else 100 + number, 1 if number else 96)
    for number in range(in_flight):
        trace.launch(f"k{number}", 1000 + 3 * number, 1005 + 200 * number, 200)
    trace.work("last", 1005 + 200 * in_flight, 10, trace.call("cudaLaunchKernel", 1100, 110))
    assert waits(trace) == ({"cudaLaunchKernel<k0?"} if is_full else set())


@pytest.mark.parametrize(("overlap", "expected"), [(2, {}), (3, {"work_overlaps": 1})])
def test_work_that_overlaps_the_one_before_keeps_only_its_rest(trace, overlap, expected):
    trace.launch("a", 1, 5, 100).work("b", 105 - overlap, 50, trace.call("cudaMemsetAsync", 10), cat="gpu_memset")
    assert (named(trace.graph(), "b").duration, noted(trace)) == ((50 - overlap) * 1000, expected)


def test_the_kernels_of_one_launch_each_last_from_the_end_of_the_one_before(trace):
    launch = trace.call("cudaGraphLaunch", 10, 5)
    for name, start, length, stream in [
        *[("a", 20, 10, 7), ("b", 33, 20, 7), ("c", 52, 30, 7), ("d", 92, 5, 7)],
        *[("e", 120, 5, 7), ("f", 126, 4, 7), ("g", 131, 9, 8)],
    ]:
        trace.work(name, start, length, launch, stream)
    graph = trace.graph()
    durations = [(node.name, node.duration // 1000) for node in graph.nodes if not node.on_host]
    assert durations == [("a", 15), ("b", 23), ("c", 29), ("d", 15), ("[stall]", 13), ("e", 15), ("f", 5), ("g", 10)]
    assert all(("cudaGraphLaunch", "launch", False) in edges_into(graph, named(graph, name)) for name in "abcdefg")
    assert waits(trace) == {"g<f?"}
    assert noted(trace) == {"graph_unlinked": 7, "waits_by_timing": 1, "stalls": 1, "stall_time": 13}


def test_work_without_a_launch_record_is_launched_by_the_host_unless_it_is_queued(trace):
    trace.launch("a", 1, 5, 100).op("aten::a", 400, 50).op("aten::b", 600, 50)
    for name, start in (("queued", 115), ("idle", 420)):
        trace.work(name, start, 10, 9000 + start)
    graph = trace.launch("z", 900, 904, 5).graph()
    assert [edges_into(graph, named(graph, name)) for name in ("queued", "idle")] == [
        set(),
        {("aten::a", "launch", True)},
    ]
    assert [named(graph, name).duration for name in ("queued", "idle", "aten::a")] == [20_000, 10_000, 20_000]


def test_an_operators_cost_is_shared_out_over_its_kernels_by_their_time(trace):
    trace.op("aten::mm", 10, 20, tensor(10, 20), tensor(20, 30)).launch("gemm", 11, 15, 100).launch(
        "gemm", 15, 115, 300
    )
    trace.op("aten::relu", 40, 10, tensor(2 * 10**9)).launch("too quick", 41, 415, 398)
    trace.op("aten::relu", 60, 10, tensor(2 * 10**9)).launch("just right", 61, 813, 399).launch("bare", 90, 1212, 803)
    graph = trace.graph()
    costs = [(node.num_ops, node.tensor_size) for node in graph.nodes if node.role == "kernel"]
    # Memory moves at most 20,000 bytes a nanosecond, and a kernel's time may be rounded by a microsecond.
    assert costs == [(3000, 1100), (9000, 3300), (1, 1), (2 * 10**9, 8 * 10**9), (1, 1)]
    assert (graph.info.account.costed_share, noted(trace)) == (799 / 2000, {"cost_implausible": 1})
