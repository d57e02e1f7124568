"""The units of a traced model, and how they are placed on ranks. Times are microseconds."""

import re

import pytest
from helpers import Trace, keys, loaded, tensor

from chakra_tools import ChakraError
from chakra_tools.planning.balance import RankLoad, balance, balance_job, place_greedily
from chakra_tools.planning.units import Allocation, Unit, find_units, peak_saved_bytes
from chakra_tools.records import Memory

BACKWARD = "autograd::engine::evaluate_function: MmBackward0"


def call(trace, name, at, *inputs, result=None, kernel_us=0, length=8, schema=None, seq=-1):
    trace.op(name, at, length, *inputs, seq=seq)
    if result:
        trace.nodes[-1]["outputs"] = {"values": [result[0]], "shapes": [result[1]], "types": [result[2]]}
    if schema:
        trace.nodes[-1]["attrs"][-1]["value"] = schema
    return trace.launch("kernel", at + 1, 100 * at, kernel_us) if kernel_us else trace


def units_of(trace, pattern, memory=None, host=True):
    graph = trace.graph(host)
    graph.info.memory = memory
    return [(unit.name, unit.time_us, unit.bytes, unit.other_bytes) for unit in find_units(graph, re.compile(pattern))]


def test_a_unit_has_its_backward_its_gradients_their_state_and_what_backward_reads(trace):
    weight, hidden = tensor(8, 16, storage=1), tensor(4, 16, storage=11)
    trace.op("block", 0, 30)
    call(trace, "aten::mm", 1, tensor(4, 8, storage=10), weight, result=hidden, kernel_us=50, seq=0)
    call(trace, "aten::relu_", 10, hidden, result=hidden, kernel_us=7)
    call(trace, "aten::mm", 20, hidden, hidden, result=tensor(4, 4, storage=12), kernel_us=3)
    trace.op("frozen block", 40, 10)
    call(trace, "aten::addmm", 41, tensor(2, storage=2), hidden, tensor(16, 2, storage=3), kernel_us=20, seq=6)
    trace.op(BACKWARD, 60, 30, seq=0).op("block again", 61, 20)
    call(trace, "aten::mm", 62, hidden, weight, kernel_us=100, seq=6)
    trace.collective("allreduce", 71, 9000, 500)
    parts = {"weights": 1000, "optimizer_state": 2000}
    assert units_of(trace, "block", Memory("lifetimes", 3000, [], parts)) == [
        ("block", 160, 512, {"gradients": 512, "optimizer_state": 1024, "activations": 256}),
        ("frozen block", 20, 8 + 128, {}),
    ]
    assert units_of(trace, "^block")[0][3] == {"gradients": 512, "activations": 256}


def test_weights_are_named_by_the_schema_or_by_their_place_and_counted_once(trace):
    operands = [tensor(size, storage=size) for size in (1, 2, 4, 8, 16)]
    schema = (
        "my::op(Tensor[2] x, Tensor dev_weights, *, Tensor? per_sample_weights=None, Tensor bias, Tensor y) -> Tensor"
    )
    call(trace, "my::op", 0, *operands, schema=schema)
    call(trace, "aten::layer_norm", 10, *operands[:3])
    call(trace, "aten::nll_loss", 20, *operands, schema="aten::nll_loss(Tensor x, Tensor weight) -> Tensor")
    call(trace, "aten::linear", 30, *operands[:2])
    call(trace, "aten::t", 31, operands[1], length=5)
    call(trace, "aten::mm", 32, operands[0], operands[4], length=2)
    assert [(name, size) for name, _, size, _ in units_of(trace, "::")] == [
        ("my::op", 4 * (2 + 8)),
        ("aten::layer_norm", 4 * 4),
        ("aten::nll_loss", 0),
        ("aten::linear", 4 * 2),
    ]


def test_calls_with_the_same_weights_are_one_unit_and_on_a_cpu_the_operators_own_time_counts(trace):
    for at, storage in ((0, 1), (10, 2), (20, 1)):
        call(trace, "aten::linear", at, tensor(4, 8, storage=9), tensor(8, 8, storage=storage))
    call(trace, "aten::relu", 30, tensor(4))
    call(trace, "aten::relu", 40, tensor(4))
    trace.op("region", 50, 5).op("region", 60, 5)
    assert [unit[:3] for unit in units_of(trace, "aten|region")] == [
        ("aten::linear #1", 16, 256),
        ("aten::linear #2", 8, 256),
        ("aten::relu #1", 8, 0),
        ("aten::relu #2", 8, 0),
        ("region", 0, 0),
    ]


def test_without_storages_a_matrix_on_the_right_is_a_weight_and_each_call_a_unit(trace):
    for at, shape in ((0, [8, 8]), (10, [8, 8]), (20, [2, 8, 8])):
        trace.op("aten::matmul", at, 8, named={"Input Dims": [[4, 8], shape], "Input type": ["float", "float"]})
    assert [size for _, _, size, _ in units_of(trace, "matmul", host=False)] == [256, 256, 0]


def test_a_table_that_updates_itself_has_no_gradient(trace):
    name = "fbgemm::split_embedding_codegen_lookup_sgd_function"
    call(trace, name, 0, tensor(100, storage=1), schema=f"{name}(Tensor dev_weights) -> Tensor", seq=1)
    trace.op(BACKWARD, 20, 10, seq=1)
    assert units_of(trace, "fbgemm") == [(name, 18, 400, {})]


def test_saved_tensors_count_only_while_they_are_in_flight_together():
    allocations = [Allocation(1, 100, 4), Allocation(2, 30, 6), Allocation(5, 60, 7), Allocation(3, 999)]
    assert (peak_saved_bytes(allocations), peak_saved_bytes([])) == (130, 0)


UNITS = [Unit("a", 10, 60, {"gradients": 40}), Unit("b", 11, 1), Unit("c", 5.5, 100), Unit("d", 5, 2)]


def test_the_slowest_unit_goes_first_to_the_least_busy_rank_with_room():
    plan = place_greedily(UNITS, 2, None)
    assert plan.ranks == [RankLoad(0, 16, 3, ["b", "d"], 3), RankLoad(1, 15.5, 160, ["a", "c"], 200)]
    assert (plan.busiest_us, plan.peak_bytes, plan.peak_memory_bytes) == (16, 160, 200)
    assert [load.units for load in place_greedily(UNITS, 2, 102).ranks] == [["b", "c"], ["a", "d"]]
    assert place_greedily(UNITS, 2, 101) is None


@pytest.mark.parametrize(("tolerance", "peak"), [(0.04, 102), (0.03, 200)])
def test_less_memory_is_taken_only_within_the_tolerance(tolerance, peak):
    """The lean plan takes 16.5 in place of 16."""
    assert balance(UNITS, 2, None, tolerance).balanced.peak_memory_bytes == peak


def test_ranks_without_a_unit_are_listed_and_need_no_search():
    result = balance(UNITS[:1], 2, None, 0)
    assert (result.balanced.ranks[1:], result.greedy_runs) == ([RankLoad(1, 0, 0, [])], 1)


@pytest.mark.parametrize(
    ("memory", "ranks", "cause"), [(99, 9, "'a' fits nowhere"), (101, 2, "do not fit"), (203, 1, None), (100, 3, None)]
)
def test_units_that_cannot_fit_are_refused(memory, ranks, cause):
    if cause is None:
        assert balance(UNITS, ranks, memory, 0).greedy.peak_memory_bytes == memory
    else:
        with pytest.raises(ChakraError, match=cause):
            balance(UNITS, ranks, memory, 0)


def test_of_two_replicas_the_first_gives_the_model(tmp_path):
    traces = [Trace(tmp_path, rank) for rank in range(2)]
    for trace, kernel_us in zip(traces, (30, 50), strict=True):
        call(trace, "aten::linear", 1, tensor(4, 8), tensor(8, 8, storage=1), kernel_us=kernel_us)
        trace.op(BACKWARD, 15, 20).collective("allreduce", 20, 200, 10)
    result = balance_job(loaded(*traces)._job, "aten::linear", 1, None, 0, None, weights_only=False)
    assert [(unit.name, unit.time_us) for unit in result.units] == [("aten::linear", 30)]


@pytest.mark.parametrize(("widths", "names"), [((8, 8), ["", ""]), ((8, 16), [" (rank 0)"] * 2 + [" (rank 1)"] * 2)])
def test_like_ranks_are_one_model_and_unlike_ones_parts_of_it(tmp_path, widths, names):
    traces = [Trace(tmp_path, rank) for rank in range(2)]
    for trace, width in zip(traces, widths, strict=True):
        call(trace, "aten::linear", 0, tensor(4, 8), tensor(width, 8, storage=1)).op("aten::relu", 10, 5)
    job = loaded(*traces)._job
    result = balance_job(job, "aten", 2, None, 0, None, weights_only=False)
    assert [unit.name.removeprefix("aten::linear").removeprefix("aten::relu") for unit in result.units] == names
    assert {note.key: note.count for note in result.notes} == {
        "model_ranks": None,
        "units_without_weights": len(names) // 2,
        "memory_parts": None,
    }
    assert result.notes[-1].text.startswith("gradients, optimizer state, activations:")
    assert keys(balance_job(job, "linear", 2, None, 0, [1], weights_only=True).notes) == set()


def test_the_busiest_and_the_fullest_rank_are_those_of_an_assignment():
    plan = place_greedily([Unit("slow", 9, 1), Unit("large", 2, 5, {"gradients": 5})], 2, None)
    assert (plan.busiest_us, plan.peak_bytes, plan.peak_memory_bytes) == (9, 5, 10)
