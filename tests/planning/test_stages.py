"""The step of a planned stage, and the search, with blocks of one kernel and round costs. Times are nanoseconds."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import gpu_file
from plans import EXPERTS, GPT2, LLAMA, layout_of, training_of
from programs import waits_of

from chakra_tools import ChakraError
from chakra_tools.hardware.cluster import Cluster
from chakra_tools.hardware.gpu import read_gpu
from chakra_tools.hardware.op_spec import op_spec
from chakra_tools.hardware.tensors import Tensor
from chakra_tools.notes import Notes
from chakra_tools.planning import bounds, groups, search
from chakra_tools.planning.blocks import EXPERT_LAYER, Block, build_block
from chakra_tools.planning.costs import Cost, CostModel
from chakra_tools.planning.figures import figures_of
from chakra_tools.planning.operators import Collective, matmul
from chakra_tools.planning.search import LayoutTime, Replayed
from chakra_tools.planning.sharded_model import PlacedBlock, ShardedModel
from chakra_tools.planning.stage_program import predict_layout
from chakra_tools.planning.writers import MergingWriter, OperatorWriter
from chakra_tools.predict.program.program import ops_of
from chakra_tools.predict.program.timer import TimedKernel, Timer
from chakra_tools.records import Memory

TITAN = {"framework": "torchtitan", "overlaps_dp": True}
MEMORY = Memory("dry_run", 0, [])


class PaperTimer(Timer):
    """A kernel takes a nanosecond for each byte, and may be a tenth off."""

    def modelled(self, workload, traced):
        return TimedKernel(workload, workload.bytes, "modelled", 0.1)


class PaperCosts(CostModel):
    def collective_ns(self, kind, size, purpose, layout, stage=0):
        return float(size)


@pytest.fixture
def timer(tmp_path):
    return PaperTimer(read_gpu(gpu_file(tmp_path, "paper")), Cluster(gpus_per_node=4), None)


def kernel(name, time_ns):
    return op_spec(f"my::{name}", [Tensor((time_ns,), "uint8")], [])


def collective(time_ns, purpose=groups.TENSOR, overlaps=False):
    return Collective("all_reduce", Tensor((time_ns,), "uint8"), purpose, overlaps)


def model_of(training, layout, forward=100, backward=200):
    """Each block has 8 parameters, and kernels that are named by its first letter: small in forward."""
    model = ShardedModel(training, layout)
    model.blocks = {
        kind: Block(kind, (kernel(kind[0], forward),), (), (kernel(kind[0].upper(), backward),), 0, 0, 8, 0)
        for kind in model.blocks
    }
    return model


def stages(timer, model=LLAMA, settings=None, **axes):
    """Return each stage's device work."""
    layout = layout_of(**axes)
    training = training_of(replace(model, layers=2), ranks=layout.stage_ranks * layout.pp, **settings or {})
    _, writers = predict_layout(model_of(training, layout), CostModel(training, timer), OperatorWriter, Notes())
    return [[op for op in ops_of(writer.finish(MEMORY).calls) if not op.on_host] for writer in writers]


def story(ops):
    """Name the blocks' kernels and the comm ops, each with the places of those on other streams that it waits for."""
    short = {"all_gather": "gather", "reduce_scatter": "scatter", "all_reduce": "sum"}
    shown = [op for op in ops if op.comm or len(op.name.partition(" ")[0]) == 1]
    words, awaited = [], []
    for op in ops:
        awaited += [shown.index(source) for source in waits_of(op) if source.comm and op.lane == 7]
        if op in shown:
            word = short.get(op.comm.record.kind, op.comm.record.kind) if op.comm else op.name[0]
            words.append(word + ("".join(f"<{place}" for place in sorted(awaited)) if op.lane == 7 else ""))
            awaited = awaited if op.lane != 7 else []
    return " ".join(words)


@pytest.mark.parametrize(
    ("settings", "axes", "expected"),
    [
        ({}, {}, "e l l h H L L E"),
        ({}, {"dp": 2}, "e l l h H L L E scatter sum<8 gather"),
        (
            {"overlaps_dp": True},
            {"dp": 2, "microbatches": 2},
            "gather gather e<0 gather l<1 gather l<3 h<5 H L L E e l l h "
            "H scatter L scatter L scatter E scatter sum<17<19<21<23",
        ),
        (
            TITAN,
            {"dp": 2},
            "gather gather e<0 gather l<1 gather l<3 h<5 gather gather H<8 scatter gather L<9 scatter gather L<11<12 "
            "scatter E<14<15 scatter sum<17<19",
        ),
    ],
)
def test_data_parallelism_gathers_a_block_ahead_and_reduces_behind(timer, settings, axes, expected):
    (ops,) = stages(timer, LLAMA, settings, **axes)
    assert story(ops) == expected


def test_a_pipeline_of_fsdp_gathers_once_and_reduces_a_chunk_after_its_last_pass(timer):
    first, last = stages(timer, LLAMA, TITAN, dp=2, pp=2, microbatches=2)
    assert story(first) == "gather gather e<0 l<1 send e l send recv L<8 E recv L<11 E scatter scatter sum<14<15"
    assert story(last) == (
        "recv gather gather l<0<1 h<2 gather H<5 scatter L send "
        "recv gather l<10 h<11 gather H<14 scatter L<7 scatter send sum<16<18"
    )
    lanes = {(op.comm.record.kind, op.lane) for op in first + last if op.comm}
    assert lanes == {("all_reduce", 7), ("all_gather", 10), ("reduce_scatter", 11)} | {
        (kind, lane) for kind, lanes in (("recv", (12, 14)), ("send", (13, 15))) for lane in lanes
    }


def test_a_receive_is_posted_a_pass_ahead_and_the_ends_of_a_pipeline_sum_a_tied_embedding(timer):
    first, middle, last = stages(timer, GPT2, tp=2, cp=2, pp=3, microbatches=3)
    receives = [op for op in last if op.name == "nccl:recv"]
    kernels = [op for op in last if op.computes]
    assert [waits_of(op) for op in receives] == [[], [kernels[0]], [kernels[2]]]  # each has a backward beside it
    assert {(op.comm.record.bytes, op.comm.record.peer, op.comm.record.local_peer) for op in receives} == {(480, 4, 1)}
    sums = [[op.comm.record.bytes for op in ops if op.name == "nccl:all_reduce"] for ops in (first, middle, last)]
    assert sums == [[4 * 256 * 24, 4], [4], [4 * 256 * 24, 4]]


def writer_of(kind, timer, **settings):
    layout = layout_of(tp=2)
    costs = PaperCosts(training_of(framework="torchtitan", is_compiled=True, **settings), timer)
    return kind(0, layout, groups.groups_of(layout, [groups.TENSOR]), costs)


def test_an_overlapped_collective_runs_beside_one_kernel_and_the_next_waits_for_it(timer):
    writer = writer_of(OperatorWriter, timer)
    operators = kernel("a", 10), collective(5, overlaps=True), kernel("b", 10), kernel("c", 10), collective(5)
    block = Block("expert layer", operators, (kernel("again", 10),), (kernel("d", 10),), 0, 0, 0, 0)
    writer.forward(PlacedBlock("layers.0", block))
    writer.backward(PlacedBlock("layers.0", block))
    program = writer.finish(MEMORY)
    a, beside, b, c, blocking, again, d = work = [op for op in ops_of(program.calls) if not op.on_host]
    assert [(op.lane, waits_of(op)) for op in work] == [(7, []), (8, [a]), (7, []), (7, [beside]), *[(7, [])] * 3]
    assert (again.name, d.name) == ("again (uint8) [recomputed]", "d (uint8)")
    assert (beside.comm.record.peer, beside.comm.record.local_peer, b.parent.site, blocking.parent.site) == (
        -1,
        -1,
        0,
        0,
    )
    assert [(op.name[-19:], op.role) for op in d.parent.ancestors()] == [
        ("ExpertLayerBackward", "operator"),
        ("ProfilerStep#1", "annotation"),
    ]
    assert set(waits_of(program.calls[-1].ops[-1])) == {d, beside} and c.may_grow == 1


def test_a_runs_cost_has_how_late_the_stream_must_start_for_a_usual_a_quick_and_a_slow_host(timer):
    """A compiled kernel takes the host 7,000, and a collective 34,000."""
    costs = PaperCosts(training_of(framework="torchtitan", is_compiled=True), timer)
    operators = kernel("a", 20_000), collective(1000, groups.CONTEXT), kernel("b", 50_000)
    lags = (48_000 - 21_000, 7000 / 2, 96_000 - 21_000)
    expected = Cost(70_000, 0, 0, 1000, 0, host=48_000, error=7000 + 150, lags=lags)
    assert costs.of(operators, layout_of(cp=2)) == expected
    assert costs.of(operators[:1], layout_of(cp=2)).plus(costs.of(operators[1:], layout_of(cp=2))) == expected
    assert Cost(1, 2, 4, 8, 16, 32).on_stream == 31
    eager = PaperCosts(training_of(), timer)
    assert (eager.timed(operators[0]).host_ns, eager.collective_host_ns(operators[1])) == (110_000 + 3 * 6000, 140_000)
    assert costs.collective_host_ns(collective(1000, groups.DATA)) == 30_000 + 4 * 115_000  # with FSDP's hooks


def test_an_overlapped_collective_costs_what_it_outlasts_and_slows(timer):
    """NCCL holds 16 of the 100 SMs."""
    costs = PaperCosts(training_of(), timer)
    exposed = [
        costs.of(
            [kernel("a", 5), collective(time_ns, overlaps=True), kernel("b", 8400), kernel("c", 5)], layout_of(tp=2)
        )
        for time_ns in (4200, 10_000)
    ]
    assert [cost.tensor_parallel for cost in exposed] == pytest.approx([800, 1600 + 1600])


@pytest.mark.parametrize(
    ("model", "overlaps", "axes", "sharing"),
    [
        (LLAMA, True, {"tp": 2, "dp": 2}, {groups.TENSOR}),
        (LLAMA, False, {"tp": 2, "dp": 2}, set()),
        (LLAMA, True, {"tp": 2}, set()),
        (LLAMA, True, {"tp": 4, "cp": 2}, {groups.CONTEXT}),
        (EXPERTS, True, {"tp": 4, "ep": 2}, {groups.TENSOR, groups.EXPERT}),
    ],
)
def test_collectives_compete_with_data_parallelism_on_the_same_kind_of_link(timer, model, overlaps, axes, sharing):
    assert CostModel(training_of(model, overlaps_dp=overlaps), timer).sharing_a_link(layout_of(**axes)) == sharing


def test_a_block_is_cut_at_the_blocking_collectives_that_compete(timer):
    costs = PaperCosts(training_of(), timer)
    cut = collective(7)
    forward = cut, kernel("a", 10), collective(3, groups.CONTEXT), cut, kernel("b", 20)
    block = Block("layer", forward, (kernel("a", 10),), (collective(84, overlaps=True), kernel("c", 300)), 0, 0, 0, 0)
    pieces = costs.pieces_of(block, layout_of(tp=2, cp=2), frozenset([groups.TENSOR]))
    assert [[piece if piece is cut else piece[:4] for piece in side] for side in pieces] == [
        [cut, (10, 0, 0, 3), cut, (20, 0, 0, 0)],
        [(0, 10, 0, 0), pytest.approx((300, 0, 16, 0))],
    ]


def test_a_merged_run_is_launched_when_its_last_kernel_would_be_waiting_for_the_host(timer):
    writer = writer_of(MergingWriter, timer)
    writer.run([kernel("a", 1000)] * 3)
    writer.run([kernel("b", 90_000), kernel("a", 1000), kernel("a", 1000)])
    writer.wait_for([])
    writer.blocking(collective(5))
    writer.run([kernel("a", 1000)])
    launches = [op for op in ops_of(writer.finish(MEMORY).calls) if op.role == "launch"]
    # The fourth kernel is launched after 28,000, and has 3,000 before it. The host's 42,000 scale, and those do not.
    assert [(op.work, op.may_shrink, op.may_grow) for op in launches] == [
        (25_000, 12_500 - 11_000, 53_000 - 50_000),
        (42_000 - 25_000 + 34_000, -1500, -3000),
        (10_000, 0, 0),
    ]
    assert writer.total()[:7] == pytest.approx((96_000, 0, 0, 0, 0, 49_000, 9600))


def bound_us(timer, settings=None, times=(1e6, 2e6), **axes):
    training = training_of(**settings or {})
    model = model_of(training, layout_of(**axes), *map(int, times))
    return search.lower_bound_us(model, PaperCosts(training, timer))


def test_a_step_is_bound_by_its_busiest_stage_its_host_or_its_gathers(timer):
    """A block takes 3,000 us, and each of its two kernels takes Megatron's host 132."""
    assert bound_us(timer, microbatches=5) == 5 * 6 * 3000
    assert bound_us(timer, pp=4, microbatches=5) == (2 + 1 + 1) * 3000 + 5 * 2 * 3000
    assert bound_us(timer, pp=2, microbatches=5) == 3 * 3000 + 5 * 3 * 3000
    assert bound_us(timer, dp=2) == pytest.approx(6 * 3000 + (48 + 4 * 48) / 1000, abs=1e-6)
    assert bound_us(timer, times=(1, 1), pp=2, microbatches=5) == pytest.approx(5 * 3 * 264 / 1.001)
    training = training_of(**TITAN)
    model = model_of(training, layout_of(dp=2, microbatches=5))
    model.blocks = {kind: replace(block, parameters=10**6) for kind, block in model.blocks.items()}
    assert search.lower_bound_us(model, PaperCosts(training, timer)) == 5 * 2 * 6000


@pytest.mark.parametrize(
    ("us_per_byte", "axes", "expected"),
    [
        (1, {"pp": 2}, 18_000 + 2 * 1920),
        (1, {"pp": 2, "tp": 2, "cp": 2}, 18_000 + 2 * 480),
        (1, {"pp": 4}, 18_000 + 6 * 1920),
        (1, {"pp": 2, "microbatches": 2}, 27_000 + 2 * 1920),
        # The second microbatch's receive is posted only when the first one's forward has ended.
        (10, {"pp": 2, "microbatches": 2}, 3 * 3000 + 2 * 6000 + 3 * 19_200),
        (1, {"pp": 2, "virtual_stages": 2, "microbatches": 12_502}, 0),  # too many passes to go through
    ],
)
def test_a_closer_bound_has_the_transfers_between_stages(timer, monkeypatch, us_per_byte, axes, expected):
    """A block takes 1,000 us in forward and 2,000 in backward. A microbatch's activations have 1,920 bytes."""
    monkeypatch.setattr(
        bounds, "collective_time", lambda _, kind, size, placement: SimpleNamespace(total=lambda: size * us_per_byte)
    )
    model = model_of(training_of(), layout_of(**axes), 10**6, 2 * 10**6)
    bound = bounds.bound_with_transfers_us(model, PaperCosts(training_of(), timer))
    assert bound * 1.001 == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize(
    ("settings", "microbatches", "expected_ms"),
    [
        ({}, 1, 18 + 60 + 240),
        ({"overlaps_dp": True}, 1, 60 + 240),
        ({"overlaps_dp": True}, 3, 60 + 12 + 18 + 6 + 240),  # the first pass gathers, and the last one reduces
        ({"framework": "megatron-bridge", "overlaps_dp": True}, 1, 60 + 120),
        (TITAN, 1, 60 + 240),
    ],
)
def test_a_closer_bound_has_the_gathers_and_the_reductions(timer, settings, microbatches, expected_ms):
    """The six blocks take 6 ms in forward, 12 in backward, 60 to gather, and 240 to reduce in float32."""
    training = training_of(**settings)
    model = model_of(training, layout_of(dp=2, microbatches=microbatches), 10**6, 2 * 10**6)
    model.blocks = {kind: replace(block, parameters=10**7) for kind, block in model.blocks.items()}
    bound = bounds.bound_with_transfers_us(model, PaperCosts(training, timer))
    assert bound * 1.001 == pytest.approx(1000 * expected_ms, rel=1e-9)


@pytest.mark.parametrize(
    ("framework", "dtype", "is_sustained"),
    [("megatron-bridge", "float8", True), ("megatron-bridge", "bfloat16", False), ("megatron", "float8", False)],
)
def test_only_bridge_sustains_the_rate_of_narrow_matmuls(timer, framework, dtype, is_sustained):
    costs = CostModel(training_of(framework=framework), timer)
    timer.gpu = SimpleNamespace(sustained=0.5)
    kernel = costs.timed(matmul(Tensor((40, 24), dtype), Tensor((24, 56), dtype))).kernel
    assert kernel.ns == kernel.workload.bytes * (0.5 if is_sustained else 1)


def test_two_short_steps_stand_for_one_that_is_longer_than_both():
    counts = [search.microbatches_replayed(layout_of(pp=4, microbatches=count)) for count in (20, 21)]
    assert counts == [[20], [8, 12]]


def test_the_parts_of_a_pipelines_step_are_its_compute_and_its_bubble(timer, monkeypatch):
    """Two stages of three blocks, of 3 seconds each. The host and the network are too quick to count."""
    monkeypatch.setattr(search, "ShardedModel", lambda training, layout: model_of(training, layout, 10**9, 2 * 10**9))
    training = training_of(ranks=2)
    time = search.time_layout(
        ShardedModel(training, layout_of(pp=2, microbatches=100)), CostModel(training, timer), Notes()
    )
    assert time.step_us == pytest.approx(101 * 9e6, rel=1e-4)
    assert time.range_us == pytest.approx([101 * 9e6 / 1.1, 101 * 9e6 * (1 + 0.1 + 0.06)], rel=1e-3)
    parts = dict.fromkeys(search.PARTS, 0) | {"compute": 900e6, "pipeline": 9e6}
    assert time.parts_us == pytest.approx(parts, abs=5000)


@pytest.mark.parametrize(("pipeline_us", "limited_by"), [(9, "compute"), (11, "pipeline")])
def test_a_layout_is_limited_by_its_largest_overhead_of_over_a_hundredth(timer, pipeline_us, limited_by):
    time = LayoutTime(1000, [900, 1100], {"compute": 980, "host": 5, "pipeline": pipeline_us})
    replayed = Replayed(ShardedModel(training_of(), layout_of()), time, fits=True)
    figures = figures_of(replayed, CostModel(training_of(), timer), "paper", None, 3, Notes())
    assert (figures.limited_by, figures.days, figures.cost, figures.is_tied_with_best) == (
        limited_by,
        None,
        None,
        False,
    )
    assert figures.tokens_per_s_per_gpu == pytest.approx(16 * 20 / 8 / 1e-3)


def searched(timer, monkeypatch, fitting, unfit=0, passes=1, step_us=lambda number: number + 0.5, replays_all=False):
    """Layouts are numbered by their bounds. Those that do not fit come last, and the later need less memory."""

    def model(_, number):
        fullest = SimpleNamespace(fits=lambda _: number < fitting, may_need=-number)
        return SimpleNamespace(number=number, fullest=fullest)

    monkeypatch.setattr(search, "layouts_of", lambda *_: reversed(range(fitting + unfit)))
    monkeypatch.setattr(search, "ShardedModel", model)
    monkeypatch.setattr(search, "lower_bound_us", lambda model, _: model.number)
    monkeypatch.setattr(search, "time_layout", lambda model, *_: LayoutTime(step_us(model.number), [], {}))
    monkeypatch.setattr(search, "_passes_replayed", lambda *_: passes)
    found = search.search(training_of(), timer, {}, replays_all, Notes())
    assert [one.fits for one in found.replayed] == [one.model.number < fitting for one in found.replayed]
    return [one.model.number for one in found.replayed], found.too_slow, found.too_large


@pytest.mark.parametrize(
    ("options", "replayed", "too_slow", "too_large"),
    [
        ({"fitting": 29, "unfit": 3, "passes": 10**6}, [*range(29), 31, 30, 29], 0, 0),
        ({"fitting": 40, "unfit": 3, "replays_all": True}, [*range(40), 42, 41, 40], 0, 0),
        ({"fitting": 40, "unfit": 3}, [*range(32), 42, 41], 8, 1),
        ({"fitting": 40, "passes": 1200}, [*range(10)], 30, 0),
        ({"fitting": 40, "passes": 1199.95}, [*range(11)], 29, 0),
        ({"fitting": 40, "unfit": 3, "passes": 10**6}, [*range(5)], 35, 3),
        ({"fitting": 40, "passes": 10**6, "step_us": lambda number: 7 if number == 2 else 99}, [*range(8)], 32, 0),
        ({"fitting": 0, "unfit": 40, "passes": 10**6}, [39, 38], 0, 38),
    ],
)
def test_the_search_replays_what_may_win_and_some_more(timer, monkeypatch, options, replayed, too_slow, too_large):
    assert searched(timer, monkeypatch, **options) == (replayed, too_slow, too_large)


def test_too_many_layouts_are_refused(timer, monkeypatch):
    monkeypatch.setattr(search, "MOST_LAYOUTS", 3)
    with pytest.raises(ChakraError, match="over 3 layouts"):
        search.search(training_of(), timer, {}, False, Notes())


def test_each_pass_through_megatron_s_experts_has_an_overhead(timer):
    for framework, passes in (("megatron", 2), ("megatron-bridge", 2), ("torchtitan", 0)):
        training = training_of(EXPERTS, framework=framework)
        block = build_block(EXPERT_LAYER, training, layout_of())
        cost = CostModel(training, timer).of(
            [op for op in block.forward + block.backward if "overhead" in op.name], None
        )
        assert (cost.compute, cost.error) == (passes * 800_002, passes * 800_002)
