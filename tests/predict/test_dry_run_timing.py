"""How a dry run is timed, on recordings written by hand, so without PyTorch. Times are microseconds.

The GPU is made up. It attains 75 bfloat16 TFLOP/s, 37.5 in tf32 and 7.5 in float32, moves 1 TB/s, and has 100 SMs.
"""

import json
from math import prod

import pytest
from helpers import Trace, gpu_file, keys, loaded, plain, tensor

from chakra_tools import ChakraError, WhatIf
from chakra_tools.dryrun.launcher import Recording
from chakra_tools.dryrun.messages import Script
from chakra_tools.dryrun.prediction import DryRunPrediction, timer_for
from chakra_tools.dryrun.recorded import NO_EVENT, CollectiveCall, OperatorInfo, RecordedEvent, RecordedRank
from chakra_tools.hardware.operator_time import training_rates
from chakra_tools.notes import Notes
from chakra_tools.records import Group, Memory, Signature

pytestmark = pytest.mark.usefixtures("paper_network")
TYPES = {"bfloat16": "c10::BFloat16", "float32": "float", "float64": "double"}
RATES = {"bfloat16": 100, "tf32": 50, "float32": 10}


class Rank:
    """One step of a rank, which the recording holds twice."""

    def __init__(self, rank=0, groups=(), peak=1000):
        self.rank = rank
        self.groups = [Group(str(number), len(ranks), ranks) for number, ranks in enumerate(groups)]
        self.peak = peak
        self.infos = []
        self.events = []

    def op(self, name, *shapes, output=(1,), dtype="bfloat16", size=0, event=None, values=(), **facts):
        def encoded(value):
            return json.dumps(value, separators=(",", ":")).encode()

        kind = f"Tensor({TYPES[dtype]})"
        signature = Signature(
            input_shapes=encoded([*shapes, *([] for _ in values)]),
            input_types=encoded([kind] * len(shapes) + [plain(value)[2] for value in values]),
            output_shapes=encoded([output]),
            output_types=encoded([kind]),
        )
        facts = {"uses_tf32": False, "tensors": 3, "elements": 0, "is_strided": False} | facts
        self.infos.append(OperatorInfo(name, signature, bytes=size, dtype=dtype, **facts))
        inputs, outputs = ([[1, 1, 0, prod(shape), 2, "cuda:0"] for shape in side] for side in (shapes, [output]))
        fields = {"info_index": len(self.infos) - 1, "inputs": encoded([*inputs, *values]), "outputs": encoded(outputs)}
        self.events.append({"name": name, "stream": 0} | fields | (event or {}))
        return self

    def matmul(self, rows=6400, inner=1500, columns=6400, **facts):
        """By default it has 122.88 GFLOPs."""
        return self.op("aten::mm", (rows, inner), (inner, columns), output=(rows, columns), **facts)

    def streams(self, us, **event):
        return self.op("aten::add", (8,), size=us * 1_000_000, event=event)

    def collective(self, kind, size, group=0, stream=0, **more):
        return self.op(
            f"c10d::{kind}", (8,), event={"collective": CollectiveCall(kind, size, group, **more), "stream": stream}
        )

    def sync(self, awaited):
        self.events.append({"name": "aten::item", "awaits": (awaited,)})
        return self

    def program(self):
        events = []
        for step in range(2):
            first = len(events)
            events.append(RecordedEvent(f"ProfilerStep#{step}", NO_EVENT))
            for fields in self.events:
                links = {
                    key: tuple(first + 1 + at for at in fields[key]) for key in ("after", "awaits") if key in fields
                }
                events.append(RecordedEvent(parent=first, **fields | links))
        memory = Memory("dry_run", self.peak, [(0, self.peak)], {"weights": self.peak})
        return RecordedRank(self.rank, events, self.infos, [("", "")], self.groups, memory, [])


@pytest.fixture
def predict(tmp_path):
    def predict(*ranks, representatives=None, gpu=None, timings_from=None, **hardware):
        representatives = representatives or [rank.rank for rank in ranks]
        script = Script("train.py", (), len(representatives), 8, as_cuda=True)
        recording = Recording(script, {rank.rank: rank.program() for rank in ranks}, representatives, Notes(), {})
        if gpu is not None or timings_from is None:
            path = gpu_file(tmp_path, "paper", **(gpu or {}))
            path.write_text(json.dumps(json.loads(path.read_text()) | {"tflops": RATES}))
            hardware["gpu"] = path
        notes = Notes()
        return DryRunPrediction(recording, timer_for(WhatIf(**hardware), timings_from, notes), notes).figures

    return predict


def close(value):
    return pytest.approx(value, abs=0.05)


@pytest.mark.parametrize(
    ("facts", "us"),
    [
        ({}, 1638.4),
        ({"size": 1_228_800_000}, 2048),  # 1,638.4 of arithmetic and 1,228.8 of memory are as 4 to 3
        ({"dtype": "float32", "uses_tf32": True}, 3276.8),
        ({"dtype": "float32"}, 16_384 + 4.5 * 128),  # the ramp grows with the root of the time
        ({"dtype": "float64", "inner": 750}, 16_384 + 4.5 * 128),
        ({"dtype": "float32", "rows": 96, "inner": 75_000}, 16_384 + 4.5 * 128),  # 96 rows cost what 128 do
        ({"dtype": "float32", "rows": 16, "inner": 600_000}, 16_384 + 4.5 * 128),  # a thin one has no tiles
    ],
)
def test_a_matmul_runs_at_the_rate_of_its_type(predict, facts, us):
    assert predict(Rank().matmul(**facts)).step_us == close(us)


@pytest.mark.parametrize(("capability", "us"), [("8.0", 16_384 + 4.5 * 128), ("9.0", 4096 + 4.5 * 64)])
def test_batched_float32_matmuls_have_wider_tiles_on_ampere(predict, capability, us):
    """30.72 GFLOPs in results of 64 x 64, which fill a quarter of a tile of 128."""
    rank = Rank().op("aten::bmm", (2500, 64, 1500), (2500, 1500, 64), output=(2500, 64, 64), dtype="float32")
    assert predict(rank, gpu={"capability": capability}).step_us == close(us)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("capability", "backend", "architecture", "table", "factor"),
    [
        ("8.0", "flash", "ampere", "flash", 1),
        ("8.0", "cudnn", "ampere", "flash", 1),  # which has no table of cuDNN
        ("9.0", "cudnn", "hopper", "cudnn", 1),
        ("10.0", "flash", "blackwell", "flash", 1),
        ("10.0", "efficient", "blackwell", "flash", 0.5),
    ],
)
def test_attention_runs_at_its_backends_share(predict, capability, backend, architecture, table, factor, is_causal):
    """Each of 100,000 queries has two products of 2 x 128 FLOPs for each key that it sees, and for its start."""
    shape = (10, 10, 1000, 128)
    values = (0.0, is_causal) if backend == "flash" else (False, False, 0.0, is_causal)
    rank = Rank().op(f"aten::_scaled_dot_product_{backend}_attention", shape, shape, shape, values=values)
    figures = predict(rank, gpu={"capability": capability})
    keys_seen = 500 if is_causal else 1000
    rates = training_rates().forward
    flops_per_us = 75e6 * rates.shares[architecture][table] * factor
    assert figures.step_us == pytest.approx(100_000 * 512 * (keys_seen + rates.startup_keys) / flops_per_us, rel=2e-3)
    assert figures.flops == {"bfloat16": pytest.approx(100_000 * 512 * keys_seen, rel=2e-3)}


def test_training_sustains_less_than_a_benchmark(predict):
    assert predict(Rank().matmul(), gpu={"sustained": 0.8}).step_us == close(1638.4 / 0.8)
    assert predict(Rank().matmul(dtype="float32"), gpu={"sustained": 0.8}).step_us == close(16_384 + 4.5 * 128)


def test_a_job_keeps_the_pace_of_its_slowest_gpu(predict):
    """The greatest of 1,000 normal draws lies 3.24 deviations above the mean."""
    gpu = {"speed_spread": 0.01}
    assert predict(Rank().streams(1000), gpu=gpu).step_us == close(1000)
    assert predict(Rank().streams(1000), representatives=[0] * 1000, gpu=gpu).step_us == pytest.approx(1032.4, abs=0.2)


def test_mfu_of_mixed_types_is_held_against_the_faster_one(predict):
    """Most FLOPs are in float32, whose peak is 10 TFLOP/s. That of bfloat16 is 100."""
    result = predict(Rank().matmul(dtype="float32").matmul(dtype="float32").matmul())
    assert result.mfu == pytest.approx(3 * 122.88e9 / (result.step_us * 100e6))


def test_mfu_leaves_out_what_is_recomputed(predict):
    """The matmuls attain three quarters of the peak, and one of the three is run again."""
    assert predict(Rank().matmul().matmul().matmul(event={"is_recomputed": True})).mfu == pytest.approx(0.75 * 2 / 3)


def test_tokens_are_those_that_the_largest_table_is_asked_for(predict):
    rank = Rank().op("aten::embedding", (50_000, 64), (4, 500)).op("aten::embedding", (500, 64), (500,)).streams(1000)
    assert predict(rank).tokens_per_s_per_gpu == pytest.approx(2000 / 1e-3, rel=1e-3)
    assert predict(Rank().streams(1000)).tokens_per_s_per_gpu is None


def test_ranks_that_were_not_run_embed_as_many_tokens_as_their_representative(predict):
    rank = Rank().op("aten::embedding", (50_000, 64), (4, 500)).streams(1000)
    figures = predict(rank, representatives=[0, 0, 0, 0])
    assert figures.tokens_per_s_per_gpu == pytest.approx(2000 / 1e-3, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "facts", "us"),
    [
        ("aten::add", {"elements": 10**9}, 300),
        ("aten::add", {"elements": 4500 * 100 * 400, "is_strided": True}, 500),
        ("aten::_softmax", {"elements": 1700 * 100 * 400}, 500),
    ],
)
def test_other_kernels_are_bound_by_memory_or_by_their_sms(predict, name, facts, us):
    assert predict(Rank().op(name, (8,), size=300_000_000, **facts)).step_us == close(us)


def test_elementwise_kernels_reach_the_streaming_share_of_the_bandwidth(predict):
    assert predict(Rank().streams(400), gpu={"streaming": 0.8}).step_us == close(500)


def test_the_host_bounds_a_step_of_tiny_kernels(predict):
    """An annotation of 3, three operators of 6 with launches of 4, two views, a DTensor and ten more tensors."""
    rank = Rank().streams(0, free_operators=2).streams(0, subclass_operators=1).op("aten::cat", (8,), tensors=14)
    figures = predict(rank)
    assert figures.step_us == close(3 + 3 * 10 + 2 * 6 + 75 + 10 * 0.5)
    assert figures.step_range_us == close([62.5, 250])
    assert figures.doubts[0].cause == "host_model"


def test_a_sync_keeps_the_host_from_running_ahead(predict):
    """The annotation, the operator and its launch, the kernel, and the sync's 10 follow each other."""
    assert predict(Rank().streams(1000)).step_us == close(1000)
    assert predict(Rank().streams(1000).sync(0)).step_us == close(3 + 6 + 4 + 1000 + 10)


def test_streams_overlap_unless_one_waits_for_the_other(predict):
    assert predict(Rank().streams(1000).streams(600, stream=1).sync(0)).step_us == close(1023)
    assert predict(Rank().streams(1000).streams(600, stream=1, after=(0,)).sync(1)).step_us == close(1623)


def pair(step):
    return [step(Rank(rank, groups=[(0, 1), (0, 1)])) for rank in range(2)]


TWO_NODES = {"gpus_per_node": 1, "inter_node_bandwidth": 10}  # a card moves 9,500 bytes a microsecond


@pytest.mark.parametrize(
    ("kind", "us"),
    [("all_reduce", 10_000 + 2 * 14), ("all_gather", 10_000 + 14), ("reduce_scatter", 5000 + 14), ("all_to_all", 5007)],
)
def test_a_collective_between_nodes_takes_its_time_on_the_cards(predict, kind, us):
    assert predict(*pair(lambda rank: rank.collective(kind, 95_000_000)), **TWO_NODES).step_us == close(us)


def test_collectives_on_two_streams_share_the_link(predict):
    def step(rank):
        return rank.collective("all_reduce", 950_000_000).collective("all_reduce", 950_000_000, group=1, stream=1)

    assert predict(*pair(step), **TWO_NODES).step_us == pytest.approx(200_000, rel=0.005)


def test_a_collective_waits_for_its_slowest_member(predict):
    ranks = pair(lambda rank: rank.streams(1000 + 2000 * rank.rank).collective("all_reduce", 95_000_000))
    assert predict(*ranks, **TWO_NODES).step_us == close(3000 + 10_028)


def test_a_collective_and_a_kernel_slow_each_other_while_both_run(predict):
    """NCCL holds 16 of the 100 SMs. The kernel of 4,200 takes 5,000, and costs the collective the same 800."""
    ranks = pair(lambda rank: rank.collective("all_reduce", 95_000_000, stream=1).streams(4200).sync(0))
    assert predict(*ranks, **TWO_NODES).step_us == pytest.approx(3 + 34 + 10_028 + 800 + 10, abs=10)


def test_the_range_adds_up_what_each_cause_can_cost(predict):
    """Kernels of 6,000 may be 7% off, a collective of 10,028 35%, and the whole step of 16,028 another 6%."""
    figures = predict(*pair(lambda rank: rank.streams(6000).collective("all_reduce", 95_000_000)), **TWO_NODES)
    extremes = {doubt.cause: [doubt.low_us, doubt.high_us] for doubt in figures.doubts}
    assert list(extremes) == ["network_model", "interference", "kernel_model"]
    assert extremes["kernel_model"] == close([15_635.48, 16_448])
    assert extremes["network_model"] == close([13_428.15, 19_537.8])
    assert extremes["interference"] == close([16_028, 16_989.68])
    assert figures.step_range_us == close([15_635.48 * 13_428.15 / 16_028, 16_028 + 420 + 3509.8 + 961.68])


def test_a_bandwidth_that_nobody_gave_may_be_a_quarter_or_twice(predict):
    """At the guess of 50 GB/s, 95 MB take 2,000."""
    figures = predict(*pair(lambda rank: rank.collective("all_reduce", 95_000_000)), gpus_per_node=1)
    assert "inter_node_bandwidth" in keys(figures.notes)
    assert (figures.doubts[0].cause, figures.doubts[0].low_us, figures.doubts[0].high_us) == ("bandwidth", 1014, 8112)


def test_a_rank_stands_for_the_one_whose_group_spans_the_most_nodes(predict):
    """In nodes of three, ranks 0 and 1 share a node, and ranks 2 and 3 do not."""
    rank = Rank(groups=[(0, 1), (2, 3)]).matmul().collective("all_reduce", 95_000_000)
    figures = predict(rank, representatives=[0] * 4, gpus_per_node=3, inter_node_bandwidth=10)
    assert figures.step_us == close(1638.4 + 10_028)
    assert figures.flops == {"bfloat16": 4 * 122.88e9}


def test_a_send_crosses_nodes_if_any_pipeline_s_does(predict):
    """Ranks 0 and 1 stand for 2 and 3, which nodes of three part."""
    world = [(0, 1, 2, 3)]
    sender = Rank(0, world).collective("send", 95_000_000, peer=1, local_peer=1)
    receiver = Rank(1, world).collective("recv", 95_000_000, peer=0, local_peer=0)
    figures = predict(sender, receiver, representatives=[0, 1, 0, 1], gpus_per_node=3, inter_node_bandwidth=10)
    assert figures.step_us == close(9500 + 500 + 5)


def test_a_group_of_one_sends_nothing(predict):
    assert predict(Rank(groups=[(0,)]).streams(1000).collective("all_reduce", 10**9)).step_us == close(1000)


def test_ranks_whose_collectives_differ_would_hang(predict):
    with pytest.raises(ChakraError, match="not met by the same call"):
        predict(*pair(lambda rank: rank.collective("all_reduce", 1000 + rank.rank)))


def test_the_fullest_rank_must_fit_with_room_for_workspaces(predict):
    capacity = 78_490_527_334  # 92% of 80 GiB, less 512 MiB
    for peak, fits in ((73 * 10**9, True), (74 * 10**9, None), (capacity + 1, False)):
        figures = predict(Rank(0).streams(10), Rank(1, peak=peak).streams(10))
        assert (figures.peak_bytes, figures.capacity_bytes, figures.fits) == (peak, capacity, fits)


def test_an_operator_with_unknown_flops_is_warned_of_and_widens_the_range(predict):
    figures = predict(Rank().streams(3000).op("mine::fused", (8,), size=10**9))
    assert "flops_unknown" in keys(figures.notes)
    assert figures.timed_by == pytest.approx({"modelled": 0.75, "unknown": 0.25}, abs=1e-4)
    assert figures.step_range_us[1] == close(4000 * (1 + 0.75 * 0.07 + 0.25))


@pytest.fixture
def traced(tmp_path):
    """A real job in which the default matmul took 5,002, and the host 400 for it."""
    trace = Trace(tmp_path / "t", world=1).op("ProfilerStep#1", 0, 400)
    operands = (tensor(*shape, dtype="c10::BFloat16", size=2) for shape in ((6400, 1500), (1500, 6400)))
    job = loaded(trace.op("aten::mm", 0, 400, *operands).launch("gemm", 10, 12, 5002))
    return job.prefix


def test_a_traced_operator_keeps_its_time_and_a_like_one_is_scaled_from_it(predict, traced):
    same = predict(Rank().matmul(), timings_from=traced)
    twice = predict(Rank().matmul(inner=3000), timings_from=traced)
    assert (same.step_us, same.timed_by) == (5002, {"measured": 1})
    assert (twice.step_us, twice.timed_by) == (2 + 2 * 5000, {"scaled": 1})  # a floor of 2 does not grow
    assert same.step_range_us[1] == close(5002 * 1.03)
    assert twice.step_range_us[1] == close(10_002 * 1.15)


@pytest.mark.parametrize("us", [20_000, 50_000])
def test_a_traced_collective_keeps_its_time(predict, tmp_path, us):
    """The model alone would give it a few milliseconds at most."""
    traces = [Trace(tmp_path / "t", rank, groups={"0": (0, 1)}).op("ProfilerStep#1", 0, 400) for rank in range(2)]
    for trace in traces:
        trace.op("aten::mm", 0, 20, tensor(8, 8), tensor(8, 8)).launch("gemm", 10, 12, 5)
        trace.collective("allreduce", 30, 40, us, tensor(10_000_000), seq=1)
    ranks = pair(lambda rank: rank.collective("all_reduce", 40_000_000))
    assert predict(*ranks, timings_from=loaded(*traces).prefix).step_us == pytest.approx(us, rel=0.001)


def test_the_traced_host_sets_the_pace_of_small_operators(predict, traced):
    """It took 400 for one operator, of which a few are the profiler's."""
    assert predict(Rank().matmul(inner=1), timings_from=traced).step_us == pytest.approx(396, abs=3.9)


def test_a_traced_time_moves_to_another_gpu_by_the_models_ratio(predict, traced, tmp_path):
    slower = gpu_file(tmp_path, "slower", tflops=50)
    figures = predict(Rank().matmul(), timings_from=traced, traced_gpu=slower, gpu={})
    assert (figures.step_us, figures.timed_by) == (close(2501), {"scaled": 1})
    with pytest.raises(ChakraError, match="an unknown GPU"):
        predict(Rank().matmul(), timings_from=traced, gpu={})


def test_without_a_gpu_an_operator_that_was_not_traced_goes_at_the_rate_of_those_that_were(predict, traced):
    """The batched matmul has twice the FLOPs of the traced one."""
    rank = Rank().matmul(size=1000).op("aten::bmm", (2, 6400, 1500), (2, 1500, 6400), output=(2, 6400, 6400), size=7)
    assert predict(rank, timings_from=traced).step_us == close(3 * 5002)


def test_a_traced_operator_takes_the_mean_of_its_calls(predict, tmp_path):
    trace = Trace(tmp_path / "t", world=1).op("ProfilerStep#1", 0, 400)
    operands = [tensor(*shape, dtype="c10::BFloat16", size=2) for shape in ((6400, 1500), (1500, 6400))]
    trace.op("aten::mm", 0, 200, *operands).launch("gemm", 10, 12, 4000)
    trace.op("aten::mm", 200, 200, *operands).launch("gemm", 210, 4012, 6000)
    assert predict(Rank().matmul(), timings_from=loaded(trace).prefix).step_us == close(5000)


def test_the_range_allows_for_an_unknown_operator_being_a_matmul(predict):
    """Its bytes take 100, and 750 GFLOPs would take 10,000."""
    figures = predict(Rank().op("mine::fused", (8,), size=10**8, dtype="bfloat16", most_flops=750 * 10**9))
    assert (figures.step_us, figures.step_range_us[1]) == pytest.approx((100, 10_000), rel=0.002, abs=1)


@pytest.mark.parametrize(
    ("is_on", "name", "low", "high"),
    [
        (True, "aten::index_add_", 1 / 1.07, 50.07),
        (True, "aten::add", 1 / 1.07, 1.07),
        (False, "aten::index_add_", 1 / 1.07, 1.07),
    ],
)
def test_deterministic_kernels_may_take_much_longer(predict, is_on, name, low, high):
    figures = predict(Rank().op(name, (8,), size=10**9, is_deterministic=is_on))
    assert ("deterministic" in keys(figures.notes)) == (high > 2)
    assert figures.step_range_us == pytest.approx([low * figures.step_us, high * figures.step_us], rel=1e-3)


def test_fsdp_s_hooks_and_a_checkpoint_s_operators_cost_the_host_more(predict):
    plain, busy = Rank().streams(0), Rank().streams(0, is_recomputed=True)
    plain.events.append({"name": "forward"})
    busy.events.append({"name": "FSDP::pre_forward (layers.0)"})
    assert predict(busy).step_us - predict(plain).step_us == pytest.approx(30 + 115 - 3)
