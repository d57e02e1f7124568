"""Which launch of a capture each kernel of a replay has, and what a served attention costs. Times are microseconds."""

import pytest
from helpers import named
from test_cuda_graphs import ADD, ALL_REDUCE, GEMM, NORM, captured, layer, one_rank, replayed, shaped


def joined(trace):
    """Return the operator of each piece of replayed work, and the notes on graphs."""
    linked = trace.link(host=False)
    work, events = linked.work, linked.events
    operators = [None if row < 0 else events.name_of(row).rpartition("::")[2] for row in work.operator.tolist()]
    return operators, {note.key: note.count for note in linked.notes if note.key.startswith("graph")}


def capture_of(folder, *operators, with_names=False):
    return captured(one_rank(folder), 0, [(name, [(8, 8)], name) for name in operators], with_names)


@pytest.mark.parametrize(
    ("operator", "kernel", "fits"),
    [
        ("aten::mm", "unheard_of", True),
        ("aten::mm", ADD, False),
        ("aten::mm", ALL_REDUCE, False),
        ("aten::add", GEMM, False),
        ("aten::add", ALL_REDUCE, False),
        ("aten::lstm", GEMM, True),
        ("my::op", ALL_REDUCE, True),
        ("c10d::other", GEMM, False),
        ("c10d::other", ADD, True),
        ("triton_poi_fused_0", "triton_poi_fused_0_0d1d", True),
        ("triton_poi_fused_0", "triton_", True),
        ("triton_poi_fused_0", "triton_poi_fused_1", False),
    ],
)
def test_a_kernel_must_be_of_a_kind_that_its_operator_launches(tmp_path, operator, kernel, fits):
    trace = capture_of(tmp_path, operator)
    trace.events[1]["cat"] = "cpu_op"
    assert joined(replayed(trace, 1000, [kernel]))[1] == {"graph_linked" if fits else "graph_unlinked": 1}


@pytest.mark.parametrize(
    ("kernels", "operators"),
    [
        ([(NORM, 7, 0), (ADD, 7, 100), (GEMM, 8, 200)], ["mul", "add", "mm"]),
        ([(GEMM, 8, 0), (NORM, 7, 100), (ADD, 7, 200)], ["mm", "mul", "add"]),
        ([(NORM, 8, 0), (GEMM, 7, 100), (ADD, 9, 200)], ["mul", "mm", "add"]),
        ([(NORM, 7, 0), (GEMM, 7, 100), (ADD, 8, 99)], [None, None, "mm"]),
        ([(ADD, 7, 0), (GEMM, 7, 100), (ADD, 8, 99)], ["mul", "add", "mm"]),  # swapping like kernels changes nothing
    ],
)
def test_a_side_streams_kernel_takes_the_launch_that_suits_it(tmp_path, kernels, operators):
    found, notes = joined(replayed(capture_of(tmp_path, "aten::mul", "aten::mm", "aten::add"), 1000, kernels))
    assert found == operators
    assert notes == ({"graph_linked": 1, "graph_unlinked": 2} if None in operators else {"graph_linked": 3})


@pytest.mark.parametrize(("stream", "operators"), [(8, ["b", "a"]), (7, [None, None])])
def test_named_launches_are_joined_by_name_but_no_stream_runs_out_of_order(tmp_path, stream, operators):
    trace = capture_of(tmp_path, "my::a", "my::b", with_names=True)
    assert joined(replayed(trace, 1000, [("my::b", stream, 0), ("my::a", 7, 100)]))[0] == operators


@pytest.mark.parametrize(
    ("count", "lost", "notes"),
    [
        (101, 100, {"graph_kernel_lost": 1, "graph_linked": 100}),
        (101, 50, {"graph_unlinked": 100}),
        (100, 99, {"graph_unlinked": 99}),
    ],
)
def test_a_long_replay_may_lack_its_last_kernel(tmp_path, count, lost, notes):
    names = [f"my::op{number}" for number in range(count)]
    trace = capture_of(tmp_path, *names, with_names=True)
    assert joined(replayed(trace, 5000, names[:lost] + names[lost + 1 :]))[1] == notes


@pytest.mark.parametrize(("copies", "operators"), [(1, ["add", "copy_"]), (2, ["add", None, None])])
def test_a_drivers_call_within_a_launch_is_none_of_its_own_and_copies_are_joined_if_they_are_as_many(
    tmp_path, copies, operators
):
    trace = one_rank(tmp_path)
    trace.call("cudaStreamBeginCapture", 0)
    trace.op("aten::copy_", 2, 8).call("cudaMemcpyAsync", 4)
    trace.op("aten::add", 12, 8).call("cudaLaunchKernel", 13, 5), trace.call("cuLaunchKernel", 14, 2)
    trace.call("cudaStreamEndCapture", 30)
    assert joined(replayed(trace, 1000, [ADD, *["memcpy32_post"] * copies]))[0] == operators


def test_captured_operators_keep_their_nesting_within_the_record_around_the_launch(tmp_path):
    trace = one_rank(tmp_path).op("my::capture", 0, 100)
    trace.call("cudaStreamBeginCapture", 1)
    trace.op("aten::linear", 2, 20).op("region", 3, 15).op("aten::mm", 4, 8).call("cudaLaunchKernel", 5)
    trace.call("cudaLaunchKernel", 25), trace.call("cudaStreamEndCapture", 30)
    for at in (1000, 2000):
        replayed(trace.op("step", at - 10, 500), at, [GEMM, ADD])
    linked = trace.link(host=False)
    assert (linked.events.parent[4:].tolist(), linked.work.operator.tolist()) == (
        [-1, 4, 5, 4, -1, 8, 9, 8],
        [6, 4, 10, 8],
    )
    assert linked.work.launch.tolist() == [7, 7, 11, 11]


@pytest.mark.parametrize(("grids", "rows"), [([16, 16, 16], 16), ([16, 16, 8], None), ([16, 5, 5], 16)])
def test_the_grids_must_show_one_captures_batch_over_twice_as_often_as_anothers(tmp_path, grids, rows):
    trace = captured(captured(one_rank(tmp_path), 0, layer(16)), 100, layer(8))
    graph = replayed(trace, 1000, [NORM, GEMM, ADD], [[side, 1, 1] for side in grids]).graph(host=False)
    assert named(graph, GEMM).num_ops == (2 * rows * 256 * 512 if rows else 1)


def test_an_eager_step_with_the_replays_grids_chooses_among_captures(tmp_path):
    trace = captured(captured(one_rank(tmp_path), 0, layer(16)), 100, layer(8))
    for index, (name, shapes, kernel) in enumerate([*layer(16), *layer(8)]):
        at = 200 + 20 * index
        shaped(trace, name, at, *shapes).launch(kernel, at + 2, at + 5, 10).events[-1]["args"]["grid"] = [index, 1, 1]
    graph = replayed(trace, 1000, [NORM, GEMM, ADD], [[index, 1, 1] for index in (3, 4, 5)]).graph(host=False)
    assert [node.num_ops for node in graph.nodes if node.name == GEMM] == [2 * rows * 256 * 512 for rows in (16, 8, 8)]


MIXED = "execute_7_context_1(sq3sk5sqsq9sqsk15)_generation_4(sq4sk100sqsq4sqsk100)"
CACHE = (90, 16, 2, 64)
ATTENTION = "paged_attention_v1_kernel"


def served(folder, *calls):
    trace = one_rank(folder).op(MIXED, 0, 1000)
    for index, (name, *shapes) in enumerate(calls):
        shaped(trace, name, 10 + 150 * index, *shapes).launch(ATTENTION, 12 + 150 * index, 15 + 150 * index, 100)
    return [(node.num_ops, node.tensor_size) for node in trace.graph(host=False).nodes if node.name == ATTENTION]


def cost(scores, queries, keys, key_heads=2):
    """Eight heads of 64. Queries and results, and keys and values, have two bytes."""
    return scores * 8 * 4 * 64, 4 * 64 * (8 * queries + key_heads * keys)


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(7, 8, 64), CACHE], cost(12 + 100, 7, 105)),
        ([(5, 5), (16, 8, 64), (16, 8, 64), (9, 9, 9), (2, 9, 9, 4, 64), CACHE], cost(12 + 100, 7, 105)),  # padded
        ([(3, 8, 64), (3, 2, 64)], cost(12, 3, 5)),
        ([(4, 8, 64)] * 3, cost(100, 4, 100, key_heads=8)),
        ([(4, 8, 64)] * 2, (1, 1)),  # the second is its result
        ([(5, 8, 64), CACHE], (1, 1)),
        ([(4, 8, 64), (90, 16, 3, 64)], (1, 1)),
        ([(4, 8, 64), (90, 16, 0, 64)], (1, 1)),
        ([(1, 4, 8, 64), CACHE], (1, 1)),
        ([(4, 512)], (1, 1)),
    ],
)
def test_a_call_serves_the_requests_that_its_queries_count(tmp_path, shapes, expected):
    assert served(tmp_path, ("_C::paged_attention", *shapes)) == [expected]


def test_two_operators_for_the_same_requests_and_latent_attention_have_no_cost(tmp_path):
    prefill, decode = [(3, 8, 64), CACHE], [(4, 8, 64), CACHE]
    calls = [("_C::new", *prefill), ("_C::cached", *prefill), ("_C::decode", *decode), ("_C::mla_decode", *decode)]
    assert served(tmp_path, *calls) == [(1, 1), (1, 1), cost(100, 4, 100), (1, 1)]
