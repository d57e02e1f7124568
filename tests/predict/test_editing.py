"""Which edits of a model change a step, what they record, and what they say. A layer takes 10 us on the host."""

import pytest
from helpers import A100, Trace, loaded, tensor
from runs import run_of
from tables import counts

from chakra_tools import ChakraError, WhatIf
from chakra_tools.hardware.gpu import gpu_named
from chakra_tools.notes import Notes
from chakra_tools.predict.edited_model import must_move_first, start_of
from chakra_tools.predict.model import editing
from chakra_tools.predict.what_if import ModelEdits

FUNCTION = "autograd::engine::evaluate_function: MmBackward0"
TYPES = {
    "float32": ("float", 4, "sgemm"),
    "float16": ("c10::Half", 2, "fp16_gemm"),
    "bfloat16": ("c10::BFloat16", 2, "bf16_gemm"),
}


def model(folder, layers=3, passes="FB", dtype="float32", rank=0, world=1, steps=(1,), devices=(A100,)):
    trace = Trace(folder, rank, world, groups={"0": range(world)}, devices=devices)
    name, size, kernel = TYPES[dtype]
    at = 0
    for number in steps or [None]:
        if number:
            trace.op(f"ProfilerStep#{number}", at, 10 * layers * len(passes))
        for kind in passes:
            for layer in range(layers):
                if kind == "B":
                    trace.op(FUNCTION, at, 10)
                inputs = (
                    tensor(64, 128, dtype=name, size=size, storage=200 + at),
                    tensor(128, 128, dtype=name, size=size, storage=100 + layer),
                )
                trace.op("aten::mm", at, 8, *inputs).launch(kernel, at + 1, at + 6, 4)
                trace.op("aten::relu", at + 8, 2, inputs[0])
                at += 10
    return trace


def edit(*traces, **edits):
    notes, run = Notes(), run_of(*traces)
    gpus = [gpu_named("h100-sxm")] * len(traces)
    return editing.edit_model(run, 0, ModelEdits(**edits), gpus, Unused(), notes), notes


class Unused:
    def traits_of(self, rows):
        return None


def text_of(notes, key):
    return next((note.text for note in notes if note.key == key), None)


@pytest.mark.parametrize(
    ("dtype", "edits", "said"),
    [
        ("float32", {"layers": 3}, "the model has 3 layers already"),
        ("float32", {"batch": (64, 64)}, "the batch is 64 already"),
        ("float32", {"microbatches": 1}, "the step has that many microbatches already"),
        ("bfloat16", {"dtype": "bfloat16"}, "the job multiplies in bfloat16 already"),
        ("float16", {"dtype": "bfloat16"}, "the job multiplies in float16 already"),
    ],
)
def test_an_edit_to_what_the_model_has_builds_nothing(tmp_path, dtype, edits, said):
    built, notes = edit(model(tmp_path, dtype=dtype), **edits)
    assert (built, text_of(notes, "no_effect")) == (None, f"{said}, so that edit changes nothing")


@pytest.mark.parametrize(
    ("edits", "kernels", "kinds"),
    [
        ({"layers": 4}, 2 * 2 * 4, ("other_layers",)),
        ({"microbatches": 1}, 2 * 3, ("fewer_microbatches",)),
        ({"microbatches": 3}, 3 * 2 * 3, ()),
        ({"batch": (64, 128), "layers": 3}, 2 * 2 * 3, ()),
    ],
)
def test_an_edit_records_what_a_later_one_could_not_start_from(tmp_path, edits, kernels, kinds):
    built, _ = edit(model(tmp_path, passes="FBFB"), **edits)
    nodes = built.run.job.nodes
    assert nodes.names_where("sgemm".__eq__)[nodes.name].sum() == kernels
    assert built.run.job.infos[0].account.change_kinds == kinds


@pytest.mark.parametrize(("edits", "nodes"), [({"layers": 6}, 2), ({"microbatches": 6}, 3), ({"batch": (64, 128)}, 1)])
def test_a_step_that_would_have_too_many_nodes_on_all_ranks_is_refused(tmp_path, monkeypatch, edits, nodes):
    """A rank has its step's record, 6 functions, and 12 layers of two operators, a launch, a kernel and a gap."""
    traces = [model(tmp_path, passes="FBFB", rank=rank, world=2) for rank in (0, 1)]
    count = nodes * 2 * (1 + 12 * 5 + 6)
    monkeypatch.setattr(editing, "MOST_NODES", count - 1)
    with pytest.raises(ChakraError, match=f"would have about {count} nodes"):
        edit(*traces, **edits)


@pytest.mark.parametrize(("layers", "is_warned"), [(2, True), (3, False)])
def test_the_layers_and_microbatches_that_were_found_are_told(tmp_path, layers, is_warned):
    _, notes = edit(model(tmp_path, layers, "FBFB"), layers=5, microbatches=3)
    assert text_of(notes, "layers_found").startswith(f"the trace has {layers} layers, each")
    assert text_of(notes, "microbatches_found") == "the trace has 2 microbatches in a step"
    assert ("layers_few" in counts(notes)) == is_warned


@pytest.mark.parametrize("steps", [(), (4,)])
def test_the_edited_step_lies_within_one_record(tmp_path, steps):
    built, _ = edit(model(tmp_path, steps=steps), microbatches=2)
    nodes = built.run.job.nodes
    outermost = [row for row in range(len(nodes)) if nodes.on_host[row] and nodes.parent[row] < 0]
    names = [name for name in map(nodes.name_of, outermost) if not name.startswith("[")]
    assert (names, outermost[0], nodes.length[0]) == ([f"ProfilerStep#{built.run.job.steps.numbers[0]}"], 0, 120_000)


def start(*traces, step_index=None, **changes):
    notes = Notes()
    return start_of(run_of(*traces), WhatIf(**changes), step_index, notes, None), notes


@pytest.mark.parametrize(
    ("steps", "asked", "index", "said"), [((1,), None, None, None), ((1, 2), 1, 0, "step 2 is edited")]
)
def test_of_several_steps_only_the_edited_one_is_left(tmp_path, steps, asked, index, said):
    begun, notes = start(model(tmp_path, steps=steps), step_index=asked, layers=4)
    assert (len(begun.run.job.steps), begun.step_index, begun.factors) == (1, index, {})
    assert text_of(notes, "step_edited") == (said and f"{said}, and the result has that step alone")


def test_the_profiler_goes_before_an_edit_and_its_doubt_stays_as_factors(tmp_path):
    begun, _ = start(model(tmp_path), layers=4, without_profiler=True)
    what_if = WhatIf(layers=4, without_profiler=True, host_speed=2)
    assert begun.apply(what_if, Notes(), None).descriptions == [
        "without the profiler",
        "4 layers",
        "host work 2 times as fast",
    ]
    ((cause, (low, high)),) = begun.factors.items()
    assert cause == "profiler" and 0.3 < low < 1 < high < 1.5


def test_an_edit_that_changes_nothing_still_follows_the_profiler_s_removal(tmp_path):
    begun, _ = start(model(tmp_path), layers=3, without_profiler=True)
    assert begun.apply(WhatIf(without_profiler=True), Notes(), None).descriptions == [
        "without the profiler",
        "3 layers",
    ]


def test_a_job_moves_first_only_if_one_of_its_gpus_lacks_the_new_type(tmp_path):
    run = run_of(model(tmp_path, rank=0, world=2), model(tmp_path, rank=1, world=2, devices=()))
    changes = [
        {"dtype": "float8", "gpu": "h100-sxm"},
        {"dtype": "bfloat16", "gpu": "h100-sxm"},
        {"dtype": "float8"},
        {"gpu": "h100-sxm"},
    ]
    assert [must_move_first(run, WhatIf(**one)) for one in changes] == [True, False, False, False]


@pytest.mark.parametrize(
    ("devices", "edits", "is_noted"),
    [((), {"batch": (64, 128)}, True), ((), {"layers": 4}, False), ((A100,), {"batch": (64, 128)}, False)],
)
def test_an_unknown_gpu_matters_only_to_new_sizes_and_types(tmp_path, devices, edits, is_noted):
    traces = model(tmp_path, rank=0, world=2), model(tmp_path, rank=1, world=2, devices=devices)
    assert any("kernels grow as on an" in note.text for note in start(*traces, **edits)[1]) == is_noted


def test_a_comm_op_s_range_is_in_its_transfer_and_what_it_waited_for_stays(tmp_path):
    """The second all-reduce waited 1,000 for an untraced peer. Large ones take time in proportion to their size."""
    trace = Trace(tmp_path, groups={"0": (0, 1)}, devices=[A100]).op("ProfilerStep#1", 0, 100)
    activations = tensor(64, 1 << 24, storage=1)
    trace.op("aten::mm", 0, 10, activations, tensor(1 << 24, 8, storage=2)).launch("sgemm", 1, 6, 4)
    trace.collective("allreduce", 10, 20, 20_000, activations).collective(
        "allreduce", 20, 20_021, 21_000, activations, seq=2
    )
    begun, _ = start(trace, batch=(64, 128))
    timings = begun.other_timings[0], begun.run.timing, begun.other_timings[1]
    expected = [[40_000 + change, 41_000 + change] for change in (-0.3 * 20_000, 0, 0.3 * 20_000)]
    assert [(timing.transfer / 1000).tolist() for timing in timings] == [
        pytest.approx(one, rel=0.002) for one in expected
    ]
    assert not any(timing.work[begun.run.job.is_comm].any() for timing in timings)


@pytest.mark.parametrize(
    ("edits", "descriptions"),
    [
        ({"layers": 1, "microbatches": 1}, ["1 layer", "1 microbatch"]),
        ({"layers": 2, "microbatches": 2}, ["2 layers", "2 microbatches"]),
        ({"batch": (4, 8), "bucket_bytes": 3 << 19}, ["a batch of 8 in place of 4", "gradient buckets of 1.5 MB"]),
    ],
)
def test_edits_are_described_in_words(edits, descriptions):
    assert list(ModelEdits(**edits).descriptions()) == descriptions


def test_a_what_if_takes_its_smallest_and_largest_values():
    what_if = WhatIf(layers=10_000, microbatches=1, batch=[1, 1 << 31], bucket_size=1 << 60, step_time_us=0.5)
    assert (what_if.batch_sizes, what_if.removes_profiler) == ((1, 1 << 31), True)
    assert WhatIf(network_speed=2, group_speeds={"a": 3}).network_speeds == [2, 6]


@pytest.mark.parametrize(
    "changes",
    [
        {"layers": 10_001},
        {"layers": True},
        {"microbatches": 0},
        {"batch": (1, (1 << 31) + 1)},
        {"batch": (1, 2, 3)},
        {"bucket_size": (1 << 60) + 1},
        {"step_time_us": 0},
        {"step_time_us": 1e15},
        {"ranks": [0, "1"]},
        {"op_speeds": {"a": 2, 3: 2}},
        {"without_profiler": "yes"},
    ],
)
def test_a_what_if_refuses_a_value_beyond_those(changes):
    with pytest.raises(ChakraError, match=next(iter(changes))):
        WhatIf(**changes)


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"graph_launch": "forward"}, {"no_host_syncs": ""}, "whose breaks at host syncs"),
        ({"gpu": "h100-sxm"}, {"batch": (64, 128)}, "another --gpu"),
        ({"gpu_speed": 2}, {"gpu": "h100-sxm"}, "a --gpu-speed"),
    ],
)
def test_a_change_that_cannot_follow_an_earlier_one_is_refused(tmp_path, first, second, words):
    predicted = loaded(model(tmp_path)).replay(WhatIf(**first)).job
    assert predicted.replay(WhatIf(host_speed=2)).step_us > 0
    with pytest.raises(ChakraError, match=words):
        predicted.replay(WhatIf(**second))


def pipeline(folder, layers, order):
    """Two stages. A pass is 100 apart from the next, and the second stage runs it 40 later."""
    traces = [
        Trace(folder, rank, groups={"0": (0, 1)}, devices=[A100]).op("ProfilerStep#1", 0, 1000) for rank in (0, 1)
    ]
    for trace, count, passes in zip(traces, layers, order, strict=True):
        for number, (kind, start) in enumerate(passes):
            is_sender = (kind == "F") == (trace.rank == 0)
            for layer in range(count):
                at = start + 10 * layer + 10 * (not is_sender)
                if kind == "B":
                    trace.op(FUNCTION, at, 10)
                inputs = tensor(64, 128, storage=200 + at), tensor(128, 128, storage=100 + layer)
                trace.op("aten::mm", at, 8, *inputs).launch("sgemm", at + 1, at + 6, 2).op(
                    "aten::relu", at + 8, 2, inputs[0]
                )
            at = start + 10 * count * is_sender
            trace.collective("send" if is_sender else "recv", at, at + 5, 2, seq=number, local=1 - trace.rank)
    return traces


ONE_BY_ONE = [("F", 10), ("F", 110), ("B", 310), ("B", 610)], [("F", 100), ("B", 200), ("F", 400), ("B", 500)]
ALL_FORWARD = [("F", 10), ("F", 110), ("B", 510), ("B", 610)], [("F", 100), ("F", 200), ("B", 400), ("B", 500)]


@pytest.mark.parametrize(("order", "name"), [(ONE_BY_ONE, "1F1B"), (ALL_FORWARD, "GPipe")])
def test_a_pipeline_s_stages_and_its_order_are_told(tmp_path, order, name):
    _, notes = edit(*pipeline(tmp_path, (3, 2), order), layers=5, microbatches=2)
    assert text_of(notes, "layers_found").startswith("the trace has 5 layers (3 + 2 on its stages)")
    assert (
        text_of(notes, "microbatches_found") == f"the trace has 2 microbatches in a step, in {name}'s order on 2 stages"
    )


def test_two_layers_on_any_stage_are_few(tmp_path):
    assert "layers_few" in counts(edit(*pipeline(tmp_path, (3, 2), ONE_BY_ONE), layers=8)[1])


def test_a_stage_whose_peer_was_not_traced_is_refused(tmp_path):
    with pytest.raises(ChakraError, match="exchanges data with an untraced rank"):
        edit(pipeline(tmp_path, (3, 2), ONE_BY_ONE)[0], microbatches=4)


@pytest.mark.parametrize(
    ("dtype", "passes", "is_stored"), [("bfloat16", "F", True), ("bfloat16", "FB", False), ("float32", "F", False)]
)
def test_only_a_job_that_infers_in_16_bits_stores_its_weights_in_float8(tmp_path, dtype, passes, is_stored):
    _, notes = edit(model(tmp_path, passes=passes, dtype=dtype), dtype="float8")
    assert any("with the weights stored in float8" in note.text for note in notes) == is_stored
    assert "memory_of_compiled" not in counts(notes)
