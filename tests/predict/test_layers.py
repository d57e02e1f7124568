"""More and fewer layers, on programs of a few operators."""

from collections import Counter

import pytest
from msgspec.json import encode
from msgspec.structs import replace
from programs import Step, lines, spans, stages_of, waits_of

from chakra_tools import ChakraError
from chakra_tools.hardware.op_spec import OpSpec
from chakra_tools.job.kinds import STREAM_WAIT
from chakra_tools.predict.model.layer_finder import (
    LayerFinder,
    Repeat,
    TracedLayers,
    all_repeats,
    best_repeat,
    find_block,
    times_of_each_period,
)
from chakra_tools.predict.model.layers import change_layers, layers_of_chunks
from chakra_tools.predict.model.passes import PipelineShape
from chakra_tools.predict.program.program import Link, MemoryEffect
from chakra_tools.records import Site

LAYER = "mm x[4,8] w[8,8]\nrelu x[4,8]\n"
BACKWARD_LAYER = "mm x[8,4] d[4,8]\n@hook\n  gradient g[8,8]\n"
# Three layers of 64 parameters and a head of 128. With eight layers there are twice as many.
MODEL = f"{3 * LAYER}mm x[4,8] head[8,16]\nbackward:\n@hook\n  gradient g[8,16]\n{3 * BACKWARD_LAYER}"


def finder_of(step):
    return LayerFinder(step.program, stages_of(step.program.rank), PipelineShape(1, 1, 1))


def with_layers(step, layers):
    change_layers(finder_of(step), [layers], step.retimer, step.notes)
    return step


def spelled(letters, rank=0):
    """A capital is a matmul of its own shape, but `A` is attention. A small letter is any other operator."""

    def row(letter):
        name = "_scaled_dot_product_flash_attention" if letter == "A" else "mm" if letter.isupper() else "relu"
        return f"{name} x[{ord(letter)},2] w[2,2]"

    return Step("\n".join(map(row, letters)), rank=rank)


@pytest.mark.parametrize(
    ("letters", "like", "unlike", "description"),
    [
        ("e" + "BrC" * 3 + "H", 3, 0, "2 matmuls in forward"),
        ("e" + "BArC" * 2 + "Lm" * 5, 2, 0, "1 attention, 2 matmuls in forward"),  # the loss is computed in chunks
        ("BAD" + "BArCs" * 4 + "H", 4, 1, "1 attention, 2 matmuls in forward"),
        ("eBxyzC" + "BrCstu" * 4, 4, 1, "2 matmuls in forward"),
        ("e" + "Brst" * 4 + "vwxyzB", 4, 0, "1 matmul in forward"),  # the head has a layer's shape
        (
            "BrC" * 3 + "DsE" * 3 + "FGHIJKLMNOPQ",
            3,
            0,
            "2 matmuls in forward; a second block repeats as often, and changes with them",
        ),
        ("BCD" * 4 + "xEyE", 4, 0, "3 matmuls in forward"),
        ("Br" * 4 + "CDEFGH", 4, 0, "1 matmul in forward"),
    ],
)
def test_the_layers_are_counted_and_described(letters, like, unlike, description):
    assert find_block([finder_of(spelled(letters))]) == TracedLayers([like], [unlike], f", each with {description}")


@pytest.mark.parametrize(
    ("letters", "cause"),
    [
        ("Brsrsrs", "no block of operators that repeats"),
        ("Br" * 3 + "CDEFG", "repeats 3 times holds only 3 of its 8"),
        ("BCD" * 5 + "xEy" * 3, "one block repeats 5 times, and another 3"),
        (("vw" + "Br" * 3) * 2, "runs a block 3 times, and all that 2 times"),
    ],
)
def test_a_pass_without_one_clear_block_is_refused(letters, cause):
    with pytest.raises(ChakraError, match=cause):
        finder_of(spelled(letters))


def test_ranks_of_one_stage_must_have_as_many_layers():
    with pytest.raises(ChakraError, match="Rank 1 has 4 layers where another has 3"):
        find_block([finder_of(spelled("Br" * 3)), finder_of(spelled("Br" * 4, rank=1))])


def test_the_description_names_the_numbered_module_and_counts_comm_ops():
    step = Step((LAYER + "all_reduce x[4,8]\nall_gather x[4,8]\n") * 3)
    step.program.info.sites = [Site(module, "", []) for module in ("model.layers.1.mlp.2", "Norm_1", "model.head")]
    for call, site in zip(step.calls, [0, 1, 0, 2] * 3, strict=True):
        call.head.site = site
    assert finder_of(step).description() == ", named model.layers.N, each with 1 matmul, 2 comm ops in forward"


def test_a_backward_pass_that_skips_layers_is_refused():
    with pytest.raises(ChakraError, match="backward pass of rank 0 does not show the 3 like layers"):
        with_layers(Step(f"{3 * LAYER}backward:\n{BACKWARD_LAYER}"), 5)


def test_a_repeats_score_is_what_it_explains_less_the_strays_between():
    assert Repeat((2, 6, 9), Counter("abc")).score == 3 * 3 - 1  # as in "..abcxabcabc"


@pytest.mark.parametrize(
    ("sequence", "anchors", "is_kept"),
    [
        ("abcdeabcxy", (0, 5), True),
        ("abcdeabxyz", (0, 5), False),
        ("deabcdeaxy", (2, 7), True),
        ("xeabcdeaxy", (2, 7), False),
    ],
)
def test_two_repeats_must_have_three_fifths_of_their_items_in_one_order(sequence, anchors, is_kept):
    assert Repeat(anchors, Counter("abcde")).keeps_its_order(sequence) == is_kept


def test_with_a_known_count_an_item_may_occur_twice_in_a_repeat_and_once_outside():
    repeat = best_repeat("nxy" + "nn" * 3, range(9), lambda _: True, count=3)
    assert repeat == ((3, 5, 7), {"n": 2})
    repeats = all_repeats("ababab" + "x" + "cdecdecde" + "ff" + "ggg", range(21), lambda _: True, count=3)
    assert sorted(repeat.anchors for repeat in repeats) == [(0, 2, 4), (7, 10, 13), (18, 19, 20)]


@pytest.mark.parametrize(
    ("typical", "wanted", "times"),
    [
        ([0, 1, 2, 3, 4], 7, [1, 1, 2, 1, 1]),
        ([0, 1, 2, 3, 4], 9, [1, 2, 2, 2, 1]),
        ([1, 2], 9, [1, 2, 3, 1, 1]),
        ([0, 1, 2, 3, 4], 5, [1, 1, 0, 1, 1]),
        ([3, 4], 3, [0, 1, 1, 0, 0]),
    ],
)
def test_typical_layers_in_the_middle_are_copied_or_removed_first(typical, wanted, times):
    assert times_of_each_period(Repeat(tuple(range(6)), Counter("a")), typical, wanted) == times


def test_a_change_is_spread_over_the_stages_and_leaves_each_a_layer():
    block = TracedLayers([3, 4, 2], [1, 0, 0], "")
    assert [layers_of_chunks(block, layers) for layers in (14, 11, 7)] == [[4, 6, 3], [3, 5, 2], [2, 3, 1]]
    with pytest.raises(ChakraError, match="a stage would have none"):
        layers_of_chunks(block, 4)


def test_an_optimizers_lists_and_flat_buffers_grow_with_the_parameters():
    step = Step(
        f"{MODEL}other:\nview flat[65536]\nnorm small[65535]\nnorm wide[2,65536]\nall_reduce flat[65536]\n"
        "optimizer:\nlerp flat[65536] one[1] -> out[65536] took=1001\n_fused_adam took=101 kernel=multi_tensor_apply\n"
        "_fused_adam small[4] kernel=multi_tensor_apply\nzero_"
    )
    step.calls[-4].memory = MemoryEffect(10, 20, 30)
    with_layers(step, 8)
    assert step.text()[-8:-3] == lines("""
        view flat[65536]
        norm small[65535]
        norm wide[2,65536]
        all_reduce flat[131072]
        lerp flat[131072] one[1] -> out[131072]
    """)
    assert spans(step.kernels[-4:]) == [(2001, 300, 300), (201, 30, 30), (1000, 0, 0), (1000, 0, 0)]
    assert (step.calls[-4].memory, step.calls[-4].head.work) == ((20, 40, 60), 100)
    assert [op.comm.record.bytes for op in step.comm_ops] == [4 * 131072]
    assert (step.program.weight_growth, step.noted) == (2, {"flat_buffers_grown": 3})


def with_a_list(step, shapes):
    """Give the last operator one argument: a list of tensors."""
    head = step.calls[-1].head
    types = f"GenericList[{','.join(['Tensor(float)'] * len(shapes))}]"
    signature = replace(head.spec.record.signature, input_shapes=encode([shapes]), input_types=encode([types]))
    values = [[9, 9, 0, rows * columns, 4, "cuda:0"] for rows, columns in shapes]
    head.spec = OpSpec(replace(head.spec.record, inputs=encode([values]), signature=signature))
    return step


@pytest.mark.parametrize("model", [MODEL, f"{3 * LAYER}backward:\n{3 * LAYER}"], ids=["gradients", "only the list"])
@pytest.mark.parametrize("on_cpu", [False, True])
def test_a_list_of_all_parameters_gets_the_new_layers_tensors(model, on_cpu):
    step = with_a_list(Step(f"{model}optimizer:\n_foreach_add_ took=1001", on_cpu), [(8, 8)] * 3 + [(8, 16)])
    step.calls[-1].memory = MemoryEffect(10, 20, 30)
    update = with_layers(step, 8).calls[-1]
    assert [tensor.shape for tensor in update.head.inputs] == [(8, 8)] * 8 + [(8, 16)]
    # Beside a GPU the host's time follows the number of tensors.
    assert spans(update.ops) == ([(200, 0, 0)] if on_cpu else [(100 * 9 / 4, 0, 0), (2001, 0, 0)])
    assert (update.memory, step.program.weight_growth, step.noted) == ((20, 40, 60), 2, {})


def test_on_a_cpu_the_work_on_a_flat_buffer_is_the_hosts():
    step = with_layers(Step(f"{MODEL}optimizer:\nlerp flat[65536]", on_cpu=True), 8)
    assert spans(step.calls[-1].ops) == [(200, 30, 30)]


@pytest.mark.parametrize(("layers", "span"), [(8, (1000, 0, 1000)), (1, (1000, 400, 0))])
def test_an_optimizer_that_shows_no_layers_stays_and_may_follow_the_parameters(layers, span):
    step = with_layers(Step(f"{MODEL}optimizer:\n@Optimizer.step\n  mine::update"), layers)
    assert (spans(step.kernels)[-1], step.noted) == (span, {"optimizer_unchanged": None})
    assert with_layers(Step(f"{MODEL}optimizer:\n@Optimizer.step"), layers).noted == {}


def test_in_inference_the_parameters_are_the_weights_of_forward_and_without_shapes_the_layers():
    assert with_layers(Step(f"{3 * LAYER}mm x[4,8] head[8,16]"), 8).program.weight_growth == 2
    assert with_layers(Step(3 * "mm\nrelu\n"), 12).program.weight_growth == 4


def test_what_is_done_for_each_layer_after_backward_is_repeated_but_no_product_there():
    step = Step(
        MODEL
        + "other:\n"
        + 3 * "norm g[8,8]\n"
        + "neg x[1]\n"
        + 3 * "bmm a[2,2,2] b[2,2,2]\n"
        + "optimizer:\n"
        + 3 * "baddbmm g[8,8]\nadd_ g[8,8]\n"
    )
    counts = Counter(with_layers(step, 5).names.split())
    assert [counts[name] for name in ("norm", "neg", "bmm", "baddbmm", "add_")] == [5, 1, 3, 5, 5]
    assert step.noted == {}


def prefetching(layers):
    """Each layer starts the gather of the next one's weights, and waits for its own."""
    step = Step("all_gather w[8]\n" + (layers - 1) * f"all_gather w[8]\n{LAYER}" + LAYER)
    for matmul, gather in zip(step.kernels[::2], step.comm_ops, strict=True):
        matmul.links += (Link(gather, STREAM_WAIT),)
    return step


@pytest.mark.parametrize("layers", [3, 7])
def test_each_layer_still_waits_for_its_own_prefetch(layers):
    step = with_layers(prefetching(5), layers)
    assert step.names == prefetching(layers).names
    assert [waits_of(matmul) for matmul in step.kernels[::2]] == [[gather] for gather in step.comm_ops]


@pytest.mark.parametrize("layers", [1, 5])
def test_only_the_first_layer_waits_for_what_came_before_all(layers):
    step = Step(f"broadcast x[4,8]\n{3 * LAYER}")
    step.kernels[0].links += (Link(step.comm_ops[0], STREAM_WAIT),)
    with_layers(step, layers)
    assert [waits_of(op) for op in step.kernels] == [step.comm_ops] + [[]] * (2 * layers - 1)


def test_a_layer_with_another_modules_collective_gets_no_copies():
    layer = f"{LAYER}neg x[4]\n"
    step = with_layers(Step(f"{2 * layer}all_reduce x[4]\n{2 * layer}"), 9)
    assert (step.names.count("mm"), len(step.comm_ops)) == (9, 1)


@pytest.mark.parametrize(
    ("times", "layers", "below", "above"),
    [
        ([600, 1000, 1400], 7, 0.4 / 2, 0.4 / 2),  # half of the layers are new
        ([600, 1000, 1400], 2, 0.4, 0.4),
        ([600, 1000, 1400], 1, 0, 0),
        ([100, 800, 1000, 1100, 2000], 11, 0.2 / 2, 0.1 / 2),
        ([500, 500, 500, 500, 3000], 11, 0.5 / 2, 0),
        ([0, 1250, 1250, 1250, 1250], 11, 0, 0.25 / 2),
    ],
)
def test_changed_layers_may_all_be_like_a_quartile_of_the_traced_ones(times, layers, below, above):
    """The times are those from one layer's start to the next one's, and have a mean of 1,000."""
    step = with_layers(Step("".join(f"mm x[4,8] w[8,8] took={took} host={took}\n" for took in [*times, 1000])), layers)
    for op in step.ops[:-2]:
        assert (op.may_shrink, op.may_grow) == pytest.approx((below * op.work, above * op.work))
    assert step.noted == ({"layers_unlike": None} if layers > 1 else {})


def test_layers_whose_kernels_differ_by_less_than_a_quarter_are_alike():
    step = Step("".join(f"mm x[4,8] w[8,8] took={took} host={took % 900}\n" for took in (1000, 1200, 1000)))
    assert with_layers(step, 5).noted == {}
