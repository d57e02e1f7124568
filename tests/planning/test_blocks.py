"""The operators of a tiny transformer's blocks, and the bytes that they keep.

Its sizes are all different, so a shape shows where it comes from. A microbatch has 2 sequences of 20 tokens.
"""

from collections import Counter
from dataclasses import replace

import pytest
from plans import DEEPSEEK, EXPERTS, GPT2, LLAMA, layout_of, training_of
from programs import lines

from chakra_tools.hardware.tensors import Tensor
from chakra_tools.planning.architecture import LinearAttention
from chakra_tools.planning.blocks import DENSE_LAYER, EMBEDDING, EXPERT_LAYER, HEAD, MTP_HEAD, MTP_INPUT, build_block
from chakra_tools.planning.frameworks import FRAMEWORKS
from chakra_tools.planning.operators import Collective

FUSED = {"framework": "megatron"}
BRIDGE = {"framework": "megatron-bridge"}
EAGER = {"framework": "torchtitan"}
COMPILED = {"framework": "torchtitan", "is_compiled": True}
X = Tensor((40, 24))
X_BYTES = 2 * 40 * 24


def word(tensor):
    letter = {"bfloat16": "", "float32": "f", "bool": "b"}.get(tensor.dtype, "q")
    return "x".join(map(str, tensor.shape)) + letter


def name_of(operator):
    if isinstance(operator, Collective):
        return "~" * operator.overlaps + operator.kind
    name = operator.name.rpartition("::")[2].removeprefix("triton_poi_fused_")
    return name.removeprefix("_scaled_dot_product_") + "*" * operator.is_strided


def text(operators):
    """A tilde marks a collective that overlaps, and a star a strided kernel. Types are bfloat16, or else f, q and b."""

    def row(operator):
        if isinstance(operator, Collective):
            return f"{name_of(operator)} {word(operator.tensor)} in {operator.purpose.partition('_')[0]}"
        return " ".join([name_of(operator), *map(word, operator.inputs), "->", *map(word, operator.outputs)])

    return list(map(row, operators))


def names(operators):
    return " ".join(map(name_of, operators))


def functions_of(settings, model=LLAMA, **axes):
    training = training_of(model, **settings)
    return FRAMEWORKS[training.framework].functions(training, layout_of(**axes))


def summary(function):
    return names(function.forward), names(function.backward), function.saved, function.scratch


@pytest.mark.parametrize(
    ("settings", "model", "part", "forward", "backward", "saved", "scratch"),
    [
        (FUSED, LLAMA, "norm", "rms_norm", "rms_norm_backward", 1, 2),
        (EAGER, LLAMA, "norm", "_fused_rms_norm", "_fused_rms_norm_backward", 1, 2),
        (EAGER, GPT2, "norm", "native_layer_norm", "native_layer_norm_backward", 1, 2),
        (FUSED, LLAMA, "residual", "add", "add", 0, 0),
        (FUSED, GPT2, "residual", "dropout_add", "native_dropout_backward add", 0.5, 0),
        (EAGER, GPT2, "residual", "native_dropout add", "native_dropout_backward add", 0.5, 0),
        (FUSED, GPT2, "activation", "gelu", "gelu_backward", 1, 2),
        (FUSED, LLAMA, "activation", "swiglu", "swiglu_backward", 2, 3),
        (EAGER, LLAMA, "activation", "silu mul", "mul mul silu_backward", 3, 3),
        (COMPILED, LLAMA, "rotate", "rope", "rope_backward", 0, 0),
        (EAGER, LLAMA, "rotate", "_to_copy mul _to_copy", "_to_copy mul _to_copy", 0, 4),
    ],
)
def test_an_elementwise_part_keeps_so_many_times_its_input(settings, model, part, forward, backward, saved, scratch):
    functions = functions_of(settings, model)
    getattr(functions, part)(X)
    assert list(map(summary, functions.all)) == [(forward, backward, saved * X_BYTES, scratch * X_BYTES)]


LINEAR_MAPS = {
    "Megatron's column gathers its input again": (
        FUSED,
        "column",
        "all_gather 20x24 in tensor; mm 40x24 24x28 -> 40x28",
        "~all_gather 20x24 in tensor; mm 40x28 28x24 -> 40x24; ~reduce_scatter 40x24 in tensor; "
        "addmm_ 28x24f 28x40 40x24 -> 28x24f",
        (2 * 20 * 24, 2 * X_BYTES + 2 * 40 * 28),
    ),
    "Megatron's row": (
        FUSED,
        "row",
        "mm 40x12 12x56 -> 40x56; reduce_scatter 40x56 in tensor",
        "all_gather 20x56 in tensor; mm 40x56 56x12 -> 40x12; addmm_ 56x12f 56x40 40x12 -> 56x12f",
        (2 * 40 * 12, 2 * 2 * 40 * 12 + 2 * 40 * 56),
    ),
    "torchtitan's column keeps all tokens": (
        EAGER,
        "column",
        "all_gather 20x24 in tensor; cat 40x24 -> 40x24; mm 40x24 24x28 -> 40x28",
        "mm 28x40 40x24 -> 28x24; mm 40x28 28x24 -> 40x24; cat 40x24 -> 40x24; reduce_scatter 40x24 in tensor",
        (X_BYTES, 2 * X_BYTES + 2 * 40 * 28),
    ),
    "an overlapped row starts its collectives first": (
        COMPILED | {"overlaps_tp": True},
        "row",
        "~reduce_scatter 40x56 in tensor; mm 40x12 12x56 -> 40x56; sum 40x56 -> 20x56",
        "~all_gather 20x56 in tensor; mm 40x56 56x12 -> 40x12; mm 56x40 40x12 -> 56x12",
        (2 * 40 * 12, 2 * 2 * 40 * 12 + 2 * 40 * 56),
    ),
    "one that is not split sees the rank's own tokens": (
        COMPILED | {"dtype": "float8"},
        None,
        "amax 20x24 ->; cast_transpose 20x24 -> 20x24q 20x24q; amax 24x56 ->; cast_transpose 24x56 -> 24x56q 24x56q; "
        "_scaled_mm 20x24q 24x56q -> 20x56",
        "amax 20x56 ->; cast_transpose 20x56 -> 20x56q 20x56q; _scaled_mm 20x56q 56x24q -> 20x24; "
        "_scaled_mm 56x20q 20x24q -> 56x24",
        (20 * 24, 2 * 2 * 20 * 24 + 2 * 20 * 56),
    ),
}


@pytest.mark.parametrize("case", LINEAR_MAPS)
def test_a_linear_map_over_two_ranks(case):
    settings, split, forward, backward, sizes = LINEAR_MAPS[case]
    functions = functions_of(settings, tp=2)
    functions.linear(24, 56, split)
    (function,) = functions.all
    assert (text(function.forward), text(function.backward)) == (forward.split("; "), backward.split("; "))
    assert (function.saved, function.scratch) == sizes
    assert functions.parameters == 24 * 56 // (2 if split else 1)


@pytest.mark.parametrize(
    ("settings", "forward", "backward"),
    [
        (EAGER, "mm", "mm mm add"),
        (COMPILED, "mm", "mm mm"),
        (FUSED | {"dtype": "float8"}, "_scaled_mm", "cast_transpose _scaled_mm addmm_"),
    ],
)
def test_a_second_map_of_one_input_gathers_casts_and_keeps_nothing(settings, forward, backward):
    functions = functions_of(settings, tp=2)
    functions.linear(24, 56, "column", shares_input=True)
    assert summary(functions.all[0])[:3] == (forward, backward, 0)


def attention(settings, model=LLAMA, **axes):
    functions = functions_of(settings, model, **axes)
    functions.attention()
    return functions.all


def is_causal(spec):
    return b"true" in spec.record.inputs


def test_attention_keeps_its_queries_keys_and_values():
    (function,) = attention(FUSED, tp=2)
    assert text(function.forward) == ["flash_attention 2x4x20x3 2x2x20x3 2x2x20x3 -> 2x4x20x3"]
    assert (function.saved, function.scratch) == (2 * (480 + 240 + 240), 4 * (480 + 240 + 240))
    assert is_causal(function.forward[0]) and is_causal(function.backward[0])


def test_megatron_swaps_heads_for_tokens_around_attention():
    query, key, value, core, output = attention(FUSED, cp=2)
    assert text(core.forward) == ["flash_attention 2x4x20x3 2x2x20x3 2x2x20x3 -> 2x4x20x3"]
    assert [text(swap.forward)[1] for swap in (query, key, value, output)] == [
        f"all_to_all 2x{heads}x20x3 in context" for heads in (4, 2, 2, 4)
    ]
    swap = "copy_ all_to_all copy_"
    assert [summary(key), summary(output)] == [(swap, swap, 0, 2 * 480), (swap, swap, 960, 2 * 960)]


def test_with_too_few_heads_the_keys_and_values_go_round_a_ring_beside_the_attention():
    """Each of 5 ranks has 4 of the 20 tokens. A query meets 10 keys on average, so 2 in each step."""
    (core,) = attention(FUSED, tp=4, cp=5)
    step = ["flash_attention 2x2x4x3 2x1x2x3 2x1x2x3 -> 2x2x4x3", "merge_outputs 2x2x4x3 2x2x4x3 -> 2x2x4x3"]
    assert text(core.forward) == ["~all_gather 48 in context", *step * 5]
    assert text(core.backward)[:2] == ["~all_gather 48 in context", "~reduce_scatter 240 in context"]
    assert names(core.backward[2:]).split() == ["flash_attention_backward", "add_gradients"] * 5
    assert [core.forward[0].span, core.backward[1].span] == [8, 8]  # the last step has nothing to send
    assert core.saved == 2 * (48 + 24 + 24)  # no other rank's keys


@pytest.mark.parametrize(
    ("mixer", "window", "document", "keys"),
    [("full", 0, 8, 4), ("sliding", 4, 8, 3), ("sliding", 12, 8, 4), ("chunked", 4, 8, 2), ("full", 0, 20, 20)],
)
def test_a_query_meets_only_the_keys_of_its_document(mixer, window, document, keys):
    """With one document in the sequence, the kernel gets all keys and a causal mask."""
    training = training_of(replace(LLAMA, mixers=(mixer,), window=window), document_length=document)
    block = build_block(f"{mixer} {DENSE_LAYER}", training, layout_of())
    (core,) = (operator for operator in block.forward if "attention" in operator.name)
    assert (core.inputs[1].shape[2], is_causal(core)) == (keys, document == 20)


@pytest.mark.parametrize(
    ("dtype", "sent", "rescaled"), [("float8", "20x24q", []), ("float8-rowwise", "20x24", ["40x24", "24x28"])]
)
def test_one_scale_lets_ranks_gather_in_float8_and_a_scale_for_each_row_costs_two_kernels(dtype, sent, rescaled):
    functions = functions_of(COMPILED | {"dtype": dtype}, tp=2)
    functions.linear(24, 56, "column")
    (function,) = functions.all
    assert f"all_gather {sent} in tensor" in text(function.forward)
    assert "reduce_scatter 40x24 in tensor" in text(function.backward)
    assert [row.split()[1] for row in text(function.backward) if row.startswith("rescale")] == rescaled


def test_the_reduce_scatter_of_two_matmuls_gradients_is_not_overlapped():
    block = build_block(DENSE_LAYER, training_of(**COMPILED, overlaps_tp=True), layout_of(tp=2))
    scatters = [name for name in names(block.backward).split() if "reduce_scatter" in name]
    assert scatters == ["reduce_scatter", "~reduce_scatter"]  # the MLP's, and then attention's


def test_whole_logits_are_kept_in_float32_even_when_the_model_is_compiled():
    chunked, whole = (build_block(HEAD, training_of(**COMPILED, has_whole_logits=flag), layout_of()) for flag in (0, 1))
    logits = 40 * 301
    assert (whole.saved - chunked.saved, whole.scratch) == (4 * logits, (2 + 4 + 4) * logits)


def test_an_expert_s_bias_costs_kernels_of_its_own_under_megatron():
    models = EXPERTS, replace(EXPERTS, small_parts=frozenset({"experts"}))
    plain, biased = (build_block(EXPERT_LAYER, training_of(model), layout_of()) for model in models)
    added = Counter(text(biased.forward)) - Counter(text(plain.forward))
    assert list(added) == ["mul -> 120x24", "add 120x24 120x24 -> 120x24", "cat 120x24 -> 120x24"]
    assert len(biased.backward) - len(plain.backward) == 6


@pytest.mark.parametrize(("settings", "axes", "kv_heads"), [(EAGER, {}, 4), (FUSED, {"tp": 4}, 1)])
def test_otherwise_all_keys_are_gathered_and_half_the_queries_meet_half_of_them(settings, axes, kv_heads):
    key, value, core = attention(settings, replace(LLAMA, mixers=("sliding", "full"), window=4), cp=2, **axes)
    whole, part, query = f"2x{kv_heads}x20x3", f"2x{kv_heads}x10x3", f"2x{2 * kv_heads}x10x3"
    assert text(key.forward) == [f"all_gather {60 * kv_heads} in context", f"cat {whole} -> {whole}"]
    assert text(value.backward)[1] == f"reduce_scatter {whole} in context"
    assert text(core.forward) == [f"flash_attention {query} {part} {part} -> {query}"]
    assert not is_causal(core.forward[0])
    assert (key.saved, key.scratch, core.saved) == (0, 2 * 240 * kv_heads, 3 * 240 * kv_heads)


def test_unfused_attention_keeps_its_scores_in_float32_under_torchtitan():
    (function,) = attention(EAGER | {"attention": "math"}, DEEPSEEK, tp=2)
    scores = "8x20x20f"
    assert text(function.forward) == lines(f"""
        bmm 8x20x7f 8x7x20f -> {scores}
        add {scores} -> {scores}
        _softmax {scores} -> {scores}
        bmm {scores} 8x20x9f -> 8x20x9f
        copy_* 8x20x9f -> 8x20x9f
    """)
    assert text(function.backward) == lines(f"""
        bmm 8x20x9f 8x9x20f -> {scores}
        bmm {scores} 8x20x9f -> 8x20x9f
        _softmax_backward_data {scores} {scores} -> {scores}
        bmm {scores} 8x20x7f -> 8x20x7f
        bmm {scores} 8x20x7f -> 8x20x7f
    """)
    assert (function.saved, function.scratch, function.kept) == (2 * 160 * (7 + 7 + 9) + 4 * 3200, 8 * 3200, 0)


def test_dropout_keeps_the_scores_again_and_a_mask():
    (function,) = attention(FUSED | {"attention": "math"}, GPT2)
    operands, scores = 3 * X_BYTES, 2 * 8 * 20 * 20
    assert summary(function) == (
        "bmm _softmax native_dropout bmm copy_*",
        "bmm bmm native_dropout_backward _softmax_backward_data bmm bmm",
        operands + (2 + 2 + 1) * scores,
        4 * scores,
    )
    assert (function.kept, function.recomputed) == (operands, function.forward)


ROUTED = Tensor((120, 24))


def test_tokens_are_routed_by_float32_scores_and_sent_to_their_experts():
    functions = functions_of(COMPILED, EXPERTS, ep=2)
    functions.route(X, 6, ROUTED)
    router, permute, exchange = functions.all
    assert text(router.forward)[0] == "mm 40x24f 24x6f -> 40x6f"
    assert text(router.backward)[1:] == ["mm 40x6f 6x24f -> 40x24f", "mm 6x40f 40x24f -> 6x24f"]
    assert (router.saved, functions.parameters, summary(permute)[2:]) == (2 * X_BYTES, 24 * 6, (0, 0))
    assert summary(exchange) == ("all_to_all sort_chunks", "sort_chunks all_to_all", 0, 9 * X_BYTES)
    assert (names(exchange.recomputed), exchange.kept) == ("sort_chunks", 3 * X_BYTES)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (FUSED, ("unpermute", "unpermute_backward", 3 * X_BYTES, 3 * X_BYTES)),
        (
            EAGER,
            ("_to_copy mul* _to_copy scatter_add", "gather _to_copy mul* mul sum _to_copy", 6 * X_BYTES, 18 * X_BYTES),
        ),
    ],
)
def test_the_experts_results_are_kept_for_the_gradient_of_their_weights(settings, expected):
    functions = functions_of(settings, EXPERTS)
    functions.combine(ROUTED, X)
    assert list(map(summary, functions.all)) == [expected]


def test_a_grouped_map_has_a_weight_for_each_expert():
    functions = functions_of(FUSED | {"dtype": "float8"}, EXPERTS)
    functions.grouped_linear(ROUTED, 10, experts=3)
    functions.grouped_linear(ROUTED, 10, experts=3, shares_input=True)
    first, second = functions.all
    assert text(first.forward)[1:] == text(second.forward) == ["_scaled_grouped_mm 120x24q 3x24x10q -> 120x10"]
    assert text(first.backward) == lines("""
        cast_transpose 120x10 -> 120x10q 120x10q
        _scaled_grouped_mm 120x10q 3x10x24q -> 120x24
        _scaled_grouped_mm 24x120q 120x10q 3x24x10f -> 3x24x10f
    """)
    assert (first.saved, second.saved, first.scratch) == (120 * 24, 0, 2 * 120 * (24 + 10))
    assert functions.expert_parameters == 2 * 3 * 24 * 10


def block_of(kind, settings, model=LLAMA, **axes):
    return build_block(kind, training_of(model, **settings), layout_of(**axes))


def test_megatron_pads_each_ranks_vocabulary_and_adds_to_a_float32_gradient():
    block = block_of(EMBEDDING, FUSED, GPT2, tp=2)
    assert text(block.forward) == ["index_select 40x24 -> 40x24", "reduce_scatter 40x24 in tensor"]
    assert text(block.backward) == lines("""
        all_gather 20x24 in tensor
        embedding_dense_backward 40x24 -> 256x24
        add_ 256x24f 256x24 -> 256x24f
    """)
    assert (block.parameters, block.saved, block.scratch) == ((256 + 20) * 24, 0, 2 * 256 * 24 + X_BYTES)


def test_megatrons_head_keeps_its_probabilities_and_shares_a_tied_weight_only_without_a_pipeline():
    block = block_of(HEAD, FUSED | {"dtype": "float8"}, GPT2, tp=2)
    assert text(block.forward) == lines("""
        layer_norm 20x24 -> 20x24
        all_gather 20x24 in tensor
        mm 40x24 24x256 -> 40x256
        logits_max 40x256 -> 40x256f
        logits_exp 40x256f -> 40x256f
        all_reduce 40f in tensor
        all_reduce 40f in tensor
        probabilities 40x256f -> 40x256f
    """)
    assert (block.saved, block.scratch) == (X_BYTES + 4 * 40 * 256, 2 * X_BYTES + 2 * 40 * 256)
    assert (block.parameters, block_of(HEAD, FUSED, GPT2, tp=2, pp=2).parameters) == (48, 48 + 24 * 256)


@pytest.mark.parametrize(
    ("settings", "tp", "forward", "backward", "bytes_of_a_logit"),
    [
        (EAGER, 1, "_to_copy _log_softmax", "fill_ _log_softmax_backward_data _to_copy", 12),
        (COMPILED, 1, "loss", "loss_backward", 4),
        (EAGER, 2, "exp exp exp exp exp all_reduce all_reduce", "mul mul mul mul mul", 12),
        (COMPILED, 2, "exp exp all_reduce all_reduce", "mul mul", 4),
    ],
)
def test_torchtitans_loss_runs_in_eight_chunks(settings, tp, forward, backward, bytes_of_a_logit):
    block = block_of(HEAD, settings, tp=tp)
    words = {1: 301, 2: 151}[tp]
    assert names(block.forward).endswith(f" mm {forward}")
    assert names(block.backward).startswith(backward + 7 * " add_" + " mm mm")
    assert block.scratch == bytes_of_a_logit * 40 * words // 8 + 4 * 24 * words
    assert block.parameters == 24 + 24 * words


def test_an_eager_layer_from_norm_to_residual():
    block = block_of(DENSE_LAYER, EAGER, replace(LLAMA, normalises_heads=True, has_qkv_bias=True), tp=2)
    rows = [row.partition(" ->")[0] for row in text(block.forward) if not row.startswith(("_to_copy", "cat 40x24"))]
    assert rows[:2] + rows[3:] == lines("""
        _fused_rms_norm 20x24
        all_gather 20x24 in tensor
        _fused_rms_norm 40x4x3
        mul 40x4x3f
        _fused_rms_norm 40x2x3
        mul 40x2x3f
        flash_attention 2x4x20x3 2x2x20x3 2x2x20x3
        mm 40x12 12x24
        reduce_scatter 40x24 in tensor
        add 20x24 20x24
        _fused_rms_norm 20x24
        all_gather 20x24 in tensor
        mm 40x24 24x28
        mm 40x24 24x28
        silu 40x28
        mul 40x28 40x28
        mm 40x28 28x24
        reduce_scatter 40x24 in tensor
        add 20x24 20x24
    """)
    assert text(block.forward)[3:5] == ["mm 40x24 24x24 -> 40x24", "cat 40x24 -> 40x24"]
    assert block.parameters == 2 * 24 + 2 * 3 + 24 + (24 + 12 + 3 * 28) * 24


def test_gpt2_has_a_bias_in_each_map_and_no_rotation():
    block = block_of(DENSE_LAYER, EAGER, GPT2)
    assert names(block.forward) == (
        "native_layer_norm mm flash_attention mm native_dropout add native_layer_norm mm gelu mm native_dropout add"
    )
    assert [row for row in text(block.backward) if row.startswith("sum")] == [
        f"sum 40x{width} -> {width}" for width in (24, 96, 24, 72)
    ]
    assert block.parameters == 12 * 24 * 24 + 13 * 24


def test_latent_attention_compresses_on_each_ranks_own_tokens():
    block = block_of(DENSE_LAYER, FUSED, DEEPSEEK, tp=2)
    assert [row.partition(" ->")[0] for row in text(block.forward)[:14]] == lines("""
        rms_norm 20x24
        mm 20x24 24x11
        rms_norm 20x11
        all_gather 20x11 in tensor
        mm 40x11 11x28
        mm 20x24 24x15
        rms_norm 20x13
        all_gather 20x13 in tensor
        mm 40x13 13x56
        rope 40x5x2
        cat 40x4x7
        cat 40x4x7
        cat 40x4x9
        flash_attention 2x4x20x7 2x4x20x7 2x4x20x9
    """)
    before_attention = 20 * (24 + 24 + 11 + 11 + 13 + 13)  # the second map of the input keeps none of its own
    from_attention_on = 160 * (7 + 7 + 9) + 40 * 36 + 20 * (24 + 24) + 3 * 40 * 28
    assert block.saved == 2 * (before_attention + from_attention_on)


@pytest.mark.parametrize(("settings", "widths"), [(FUSED, [20]), (COMPILED, [10, 10])])
def test_a_layer_of_experts_has_its_share_of_them_and_a_shared_one(settings, widths):
    block = block_of(EXPERT_LAYER, settings, EXPERTS, ep=2)
    assert [row for row in text(block.forward) if "grouped" in row] == [
        *(f"_grouped_mm 120x24 3x24x{width} -> 120x{width}" for width in widths),
        "_grouped_mm 120x10 3x10x24 -> 120x24",
    ]
    assert names(block.forward).endswith("unpermute " + "mm " * len(widths) + "swiglu mm add add")
    assert block.expert_parameters == 3 * 3 * 24 * 10
    router, routed = 40 * 24 * (2 if settings is FUSED else 4), 2 * 120 * (24 + 2 * 10 + 10 + 24)
    assert block.saved == 5 * X_BYTES + 2 * 40 * 48 + router + routed + 2 * 3 * 40 * 14


# In elements for each token: four of the width, queries with keys and values, the attention's result, and the MLP's.
SAVED = 2 * 40 * (4 * 24 + 48 + 24 + 3 * 56)
SCRATCH = 2 * 40 * 3 * 56  # of the activation
ATTENTION = "rms_norm mm rope rope flash_attention mm add rms_norm"


@pytest.mark.parametrize(
    ("settings", "recompute", "recomputed", "saved", "made_again"),
    [
        (COMPILED, "none", "", SAVED, 0),
        (FUSED, "full", f"{ATTENTION} mm swiglu mm add", X_BYTES, SAVED - X_BYTES),
        (COMPILED, "full", f"{ATTENTION} mm mm swiglu", X_BYTES, SAVED - X_BYTES),
        (FUSED, "selective", "flash_attention", SAVED, 0),
        # It keeps the layer's input, the results of the first and the third matmul, and that of attention.
        (
            COMPILED,
            "selective",
            "rms_norm rope rope mm add rms_norm mm swiglu",
            80 * (24 + 48 + 56 + 24),
            80 * (4 * 24 + 2 * 56 + 32),
        ),
    ],
)
def test_what_a_layer_does_not_keep_it_makes_again(settings, recompute, recomputed, saved, made_again):
    block = block_of(DENSE_LAYER, settings, recompute=recompute)
    # Megatron's one map for the gate and the other branch has a result of twice their width.
    scratch = 2 * 40 * (2 * 24 + 2 * 56) if settings is FUSED else 0
    assert (names(block.recomputed), block.saved, block.scratch) == (
        recomputed,
        saved,
        made_again + max(scratch, SCRATCH),
    )
    assert block_of(HEAD, settings, recompute=recompute).recomputed == ()


def test_selective_recomputation_keeps_a_compiled_reduce_scatter_and_gathers_again_without_overlap():
    functions = functions_of(COMPILED | {"overlaps_tp": True}, tp=2)
    functions.linear(24, 56, "column")
    functions.linear(56, 24, "row")
    assert [(names(part.recomputed), part.kept) for part in functions.all] == [("all_gather", 80 * 28), ("", 40 * 24)]


@pytest.mark.parametrize(
    ("parts", "more"),
    [
        ({"norm": "layer"}, 2 * 24),
        ({"norm": "layer_without_bias"}, 0),
        ({"norm": "layer_without_weights"}, -2 * 24),
        ({"norms_per_layer": 1}, -24),
        ({"norms_per_layer": 4}, 2 * 24),
        ({"mlp_has_gate": False}, -24 * 28),
        ({"normalises_all_heads_at_once": True}, (4 + 2) * 3),
        ({"gates_attention": True}, 24 * 4 * 3),
        ({"small_parts": frozenset({"sinks"})}, 4),
        ({"small_parts": frozenset({"output"})}, 24),
        ({"small_parts": frozenset({"mlp"})}, 2 * 28 + 24),
    ],
)
@pytest.mark.parametrize("settings", [FUSED, EAGER])
def test_each_part_of_a_layer_adds_its_parameters_on_one_of_two_ranks(settings, parts, more):
    plain = 2 * 24 + (24 + 12 + 3 * 28) * 24
    assert block_of(DENSE_LAYER, settings, replace(LLAMA, **parts), tp=2).parameters == plain + more


@pytest.mark.parametrize(
    ("part", "dense", "expert"), [("router", 6, 0), ("shared_gate", 24, 0), ("experts", 0, 3 * (10 + 10 + 24))]
)
def test_the_small_parts_of_a_layer_of_experts(part, dense, expert):
    block = block_of(EXPERT_LAYER, FUSED, replace(EXPERTS, small_parts=frozenset({part})), ep=2)
    assert block.all_parameters == (24 * (2 + 48 + 24 + 6 + 3 * 14) + dense, 3 * 3 * 24 * 10 + expert)


@pytest.mark.parametrize(
    ("mixer", "window", "keys"),
    [("sliding", 12, 8), ("sliding", 4, 4), ("chunked", 10, 5), ("chunked", 12, 5), ("chunked", 14, 6)],
)
def test_a_query_meets_the_mean_number_of_keys_in_its_window(mixer, window, keys):
    """Of 20 by 20 scores, the windows keep 168 and 72. The chunks' triangles have 50 + 50, 72 + 32 and 98 + 18."""
    block = block_of(f"{mixer} layer", FUSED, replace(LLAMA, mixers=(mixer,), window=window))
    (core,) = (operator for operator in block.forward if name_of(operator) == "flash_attention")
    assert text([core]) == [f"flash_attention 2x8x20x3 2x4x{keys}x3 2x4x{keys}x3 -> 2x8x20x3"]
    assert not is_causal(core) and block.saved == SAVED


def test_gated_attention_multiplies_each_ranks_heads():
    block = block_of(DENSE_LAYER, FUSED, replace(LLAMA, gates_attention=True), tp=2)
    assert "gate 40x12 40x12 -> 40x12" in text(block.forward)


def test_a_gate_keeps_both_factors_and_a_convolution_its_input():
    functions = functions_of(FUSED)
    functions.gate(X)
    functions.convolution(X, 4)
    assert list(map(summary, functions.all)) == [
        ("gate", "gate_backward", 2 * X_BYTES, 3 * X_BYTES),
        ("mix_tokens", "mix_tokens_backward", X_BYTES, 2 * X_BYTES),
    ]


def test_gated_delta_net_on_one_of_two_ranks():
    """The rank has 2 heads of keys of 5, and 3 heads of values of 7."""
    model = replace(LLAMA, mixers=("linear",), linear=LinearAttention(4, 5, 6, 7, convolution=4))
    block = block_of("linear layer", FUSED, model, tp=2)
    assert [row.partition(" ->")[0] for row in text(block.forward)[2:13]] == lines("""
        mm 40x24 24x68
        mix_tokens 40x41
        bmm 3x64x5 3x5x64
        bmm 3x64x64 3x64x5
        bmm 3x64x64 3x64x7
        bmm 3x5x64 3x64x7
        bmm 3x64x5 3x5x7
        bmm 3x64x64 3x64x7
        rms_norm 40x3x7
        gate 40x21 40x21
        mm 40x21 21x24
    """)
    assert block.parameters == 24 * 68 + 41 * 4 + 2 * 3 + 7 + 21 * 24 + 2 * 24 + 3 * 28 * 24


def test_the_delta_rule_works_on_chunks_of_64_tokens():
    functions = functions_of(FUSED | {"sequence": 128})
    functions.delta_rule(3, 5, 7)
    (function,) = functions.all
    chunks = 3 * 4
    assert (len(function.backward), function.saved) == (3 + 2 * 6, 2 * chunks * 64 * (5 + 5 + 7 + 64))
    assert function.scratch - function.saved == 2 * 2 * chunks * 5 * 7


@pytest.mark.parametrize(("pp", "table"), [(1, 0), (2, 384 * 24 // 2)])
def test_multi_token_prediction_shares_the_head_and_has_an_embedding_only_in_a_pipeline(pp, table):
    model = replace(LLAMA, mtp_layers=2, small_parts=frozenset({"head"}))
    joining = block_of(MTP_INPUT, FUSED, model, pp=pp)
    assert text(joining.forward)[-2:] == ["cat 40x48 -> 40x48", "mm 40x48 48x24 -> 40x24"]
    assert joining.parameters == table + 2 * 24 + 48 * 24
    assert [block_of(kind, FUSED, model, pp=pp).parameters for kind in (MTP_HEAD, HEAD)] == [24, 24 + 25 * 384]


def test_offloading_keeps_every_other_layer_and_holds_two_in_backward():
    block = block_of(DENSE_LAYER, BRIDGE, recompute="offload")
    assert (block.recomputed, block.saved, block.scratch) == ((), SAVED // 2, 2 * SAVED + SCRATCH)
    assert block_of(HEAD, BRIDGE, recompute="offload").saved == 2 * X_BYTES + 2 * 40 * 384


@pytest.mark.parametrize(
    ("kind", "model", "settings", "recomputed", "freed"),
    [
        (DENSE_LAYER, LLAMA, {}, "rms_norm rms_norm swiglu", 40 * (24 + 24 + 56)),
        (DENSE_LAYER, LLAMA, {"attention": "math"}, "rms_norm bmm _softmax bmm copy_* rms_norm swiglu", 4160 + 6400),
        (EXPERT_LAYER, EXPERTS, {}, "rms_norm swiglu swiglu", 40 * (24 + 14) + 120 * 10),
    ],
)
def test_bridge_makes_the_results_of_norms_and_activations_again(kind, model, settings, recomputed, freed):
    whole, block = (block_of(kind, BRIDGE | settings, model, recompute=way) for way in ("none", "selective"))
    assert (names(block.recomputed), whole.saved - block.saved) == (recomputed, 2 * freed)


def test_bridge_widens_latent_attentions_inputs_again():
    functions = functions_of(BRIDGE, DEEPSEEK, tp=2)
    functions.norm(X)
    functions.linear(24, 11, None)
    functions.linear(11, 32, "column")
    functions.attention()
    assert (text(functions.all[-1].recomputed), functions.all[-1].kept) == (["mm 40x11 11x16 -> 40x16"], 0)


@pytest.mark.parametrize(
    ("gpus_per_node", "axes", "tokens", "forward", "backward"),
    [
        # Three experts lie on 1.75 of two places, and on 19/9 of three.
        (8, {"ep": 2}, 70, "--", "--"),
        (8, {"ep": 3}, 84, "--", "--"),
        (8, {"ep": 2, "pp": 2, "virtual_stages": 2}, 70, "~", "~~~"),
        (2, {"ep": 3}, 70, "~", "~~~"),
        (2, {"ep": 6, "pp": 2}, 84, "--", "--"),
        (2, {"ep": 3, "recompute": "full"}, 70, "--", "--"),
        (8, {"pp": 2, "virtual_stages": 2}, 0, "", ""),
    ],
)
def test_bridge_sends_a_token_once_to_each_place_and_may_hide_that(gpus_per_node, axes, tokens, forward, backward):
    settings = BRIDGE | {"gpus_per_node": gpus_per_node}
    block = block_of(EXPERT_LAYER, settings, EXPERTS, **axes)
    for operators, marks in ((block.forward, forward), (block.backward, backward)):
        exchanges = [operator for operator in operators if isinstance(operator, Collective)]
        assert text(exchanges) == [f"{mark.strip('-')}all_to_all {tokens}x24 in expert" for mark in marks]
        assert all(exchange.span == len(operators) - len(marks) for exchange in exchanges if exchange.overlaps)
    assert "all_to_all" not in names(block_of(DENSE_LAYER, settings, EXPERTS, **axes).forward)


def test_bridge_keeps_nothing_to_combine_the_experts_results():
    functions = functions_of(BRIDGE, EXPERTS, ep=2)
    functions.combine(ROUTED, X)
    exchange, combination = functions.all
    assert (exchange.scratch, combination.saved, combination.kept) == (2 * 3 * X_BYTES, 0, 0)


def test_a_layer_of_full_attention_stays_one_in_a_model_with_linear_attention():
    model = replace(LLAMA, mixers=("linear", "full"), linear=LinearAttention(4, 5, 6, 7, convolution=4))
    assert block_of(DENSE_LAYER, FUSED, model).forward == block_of(DENSE_LAYER, FUSED).forward


def test_float4_packs_two_values_of_the_inner_dimension_into_a_byte():
    functions = functions_of(FUSED | {"dtype": "nvfp4"})
    functions.linear(24, 56, None)
    functions.grouped_linear(ROUTED, 10, experts=3)
    plain, grouped = functions.all
    assert text(plain.forward + grouped.forward) == lines("""
        amax 40x24 ->
        cast_transpose 40x24 -> 480q 480q
        _scaled_mm 40x12q 12x56q -> 40x56
        amax 120x24 ->
        cast_transpose 120x24 -> 1440q 1440q
        _scaled_grouped_mm 120x12q 3x12x10q -> 120x10
    """)
    assert (plain.saved, grouped.saved) == (480, 1440)
    assert functions.recipe.kept_bytes(1600) == 2 * (800 + 100)  # two layouts, with a scale for each 16 values


def test_scales_by_row_need_a_cast_for_each_layout():
    functions = functions_of(COMPILED | {"dtype": "float8-rowwise"})
    functions.linear(24, 56, None)
    assert text(functions.all[0].forward)[:4] == ["amax 40x24 ->", "cast_transpose 40x24 -> 40x24q"] * 2
    assert functions.recipe.kept_bytes(1600) == 0
