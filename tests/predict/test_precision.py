"""Narrower types, on programs of a few operators: every cast and every tensor's type."""

import pytest
from programs import STREAM, Step, lines, spans, waits_of

from chakra_tools.job.kinds import STALL, STREAM_WAIT
from chakra_tools.predict.model.precision import arithmetic_dtypes, float8_share, to_bfloat16, to_float8
from chakra_tools.predict.program.float8 import INFERENCE, TORCHAO, TRANSFORMER_ENGINE, recipe_for
from chakra_tools.predict.program.program import Link, Op

LINEAR = "mm x[4,8] w[8,16] -> y[4,16]"
NARROW_LINEAR = ["_to_copy x[4,8] -> n1[4,8]h", "_to_copy w[8,16] -> n2[8,16]h", "mm n1[4,8]h n2[8,16]h -> y[4,16]h"]


def autocast(*rows):
    step = Step("\n".join(row for text in rows for row in lines(text)))
    to_bfloat16(step.program, step.retimer, step.notes)
    return step


def after_a_linear(text):
    """Return the lines that follow a product, whose result `y` is narrow."""
    edited = autocast(LINEAR, text).text()
    assert edited[:3] == NARROW_LINEAR
    return edited[3:]


def float8(text, recipe=TORCHAO):
    step = Step(text)
    to_float8(step.program, recipe, step.retimer, step.notes)
    return step


def test_casts_take_the_time_of_their_bytes_and_the_product_half_of_its_own():
    step = autocast(LINEAR, "relu y[4,16] -> z[4,16]")
    assert [op.name for op in step.kernels] == [*2 * ["_to_copy (float32)"], "mm (bfloat16)", "kernel"]
    assert [op.kernel.dtype for op in step.kernels] == ["float32", "float32", "bfloat16", "bfloat16"]
    # A cast reads 4 bytes and writes 2. Each is off by 15% of its time, and the relu by 15% of its change.
    assert spans(step.kernels) == [(32 * 6, 29, 29), (128 * 6, 115, 115), (500, 75, 75), (500, 75, 75)]
    assert step.noted == {}


@pytest.mark.parametrize(
    ("traced", "edited"),
    [
        ("relu y[4,16] -> z[4,16]", "relu y[4,16]h -> z[4,16]h"),
        ("relu_ y[4,16] -> y[4,16]", "relu_ y[4,16]h -> y[4,16]h"),
        ("add y[4,16] residual[4,16] -> z[4,16]", "add y[4,16]h residual[4,16] -> z[4,16]"),
        ("add y[4,16] bias[16] -> z[4,16]", "add y[4,16]h bias[16] -> z[4,16]"),
        ("mul y[4,16] scale[] -> z[4,16]", "mul y[4,16]h scale[] -> z[4,16]h"),
        ("max_pool y[4,16] -> z[4,8] at[4,8]i", "max_pool y[4,16]h -> z[4,8]h at[4,8]i"),
        ("chunk y[4,16] -> a[4,8] b[4,8]", "chunk y[4,16]h -> a[4,8]h b[4,8]h"),
        ("ones -> z[4,16]", "ones -> z[4,16]"),
        ("batch_norm y[4,16] g[16] -> z[4,16] mean[16]", "batch_norm y[4,16]h g[16] -> z[4,16]h mean[16]"),
        ("mine::relu y[4,16] -> z[4,16]", "relu y[4,16] -> z[4,16]"),
    ],
)
def test_a_result_is_narrow_if_all_that_decides_it_is(traced, edited):
    assert after_a_linear(traced) == [edited]


def test_a_narrow_result_needs_no_cast_for_the_next_product():
    assert after_a_linear("mm y[4,16] v[16,2] -> z[4,2]") == [
        "_to_copy v[16,2] -> n3[16,2]h",
        "mm y[4,16]h n3[16,2]h -> z[4,2]h",
    ]


def test_a_softmax_widens_its_input_and_backward_uses_that_cast_again():
    text = """
        _softmax y[4,16] -> p[4,16]
        relu y[4,16] -> r[4,16]
        softplus y[4,16] -> s[4,16]
        backward:
        softplus_backward ds[4,16] y[4,16] -> dy[4,16]
        exp r[4,16] -> e[4,16]
    """
    assert after_a_linear(text) == lines("""
        _to_copy y[4,16]h -> n3[4,16]
        _softmax n3[4,16] -> p[4,16]
        relu y[4,16]h -> r[4,16]h
        _to_copy y[4,16]h -> n4[4,16]
        softplus n4[4,16] -> s[4,16]
        softplus_backward ds[4,16] n4[4,16] -> dy[4,16]
        _to_copy r[4,16]h -> n5[4,16]
        exp n5[4,16] -> e[4,16]
    """)


def test_logits_stay_wide_once_a_split_loss_has_taken_their_maximum():
    assert after_a_linear("amax y[4,16] -> m[4]\nneg y[4,16] -> z[4,16]") == [
        "_to_copy y[4,16]h -> n3[4,16]",
        "amax n3[4,16] -> m[4]",
        "neg y[4,16] -> z[4,16]",
    ]


def test_the_gradient_of_a_narrow_result_is_cast_to_its_type():
    text = """
        backward:
        gelu_backward dz[4,16] y[4,16] slope[16] -> dy[4,16]
        mul da[4,16] y[4,16] -> db[4,16]
        tanh_backward dc[4,16] c[4,16] -> dd[4,16]
    """
    assert after_a_linear(text) == lines("""
        _to_copy dz[4,16] -> n3[4,16]h
        gelu_backward n3[4,16]h y[4,16]h slope[16] -> dy[4,16]h
        mul da[4,16] y[4,16]h -> db[4,16]
        tanh_backward dc[4,16] c[4,16] -> dd[4,16]
    """)


def test_complex_numbers_have_no_narrow_type_so_a_rotation_widens_them():
    text = """
        mul y[4,8]c angles[4,8]c -> z[4,8]c
        neg z[4,16] -> u[4,16]
    """
    assert after_a_linear(text) == [
        "_to_copy y[4,8,2]h -> n3[4,8,2]",
        "mul y[4,8]c angles[4,8]c -> z[4,8]c",
        "neg z[4,16] -> u[4,16]",
    ]


def test_backward_uses_the_casts_of_forward_and_widens_what_forward_narrowed():
    text = """
        mm y[4,16] v[16,2] -> z[4,2]
        backward:
        mm dz[4,2] v[2,16] -> dy[4,16]
        mm y[16,4] dz[4,2] -> dv[16,2]
        mm dy[4,16] w[16,8] -> dx[4,8]
        neg dx[4,8] -> e[4,8]
        bmm da[2,4,2] b[2,2,4] -> dc[2,4,4]
    """
    assert after_a_linear(text)[2:] == lines("""
        _to_copy dz[4,2] -> n4[4,2]h
        mm n4[4,2]h n3[2,16]h -> dy[4,16]h
        mm y[16,4]h n4[4,2]h -> n5[16,2]h
        _to_copy n5[16,2]h -> dv[16,2]
        mm dy[4,16]h n2[16,8]h -> n6[4,8]h
        _to_copy n6[4,8]h -> dx[4,8]
        neg dx[4,8] -> e[4,8]
        _to_copy da[2,4,2] -> n7[2,4,2]h
        _to_copy b[2,2,4] -> n8[2,2,4]h
        bmm n7[2,4,2]h n8[2,2,4]h -> dc[2,4,4]h
    """)


def test_the_cast_of_a_bias_is_no_cast_of_the_input():
    text = """
        addmm bias[2] y[4,16] v[16,2] -> z[4,2]
        backward:
        mm z[4,2] v[2,16] -> dy[4,16]
    """
    assert after_a_linear(text)[-1] == "mm z[4,2]h n4[2,16]h -> dy[4,16]h"


def test_a_storage_that_is_written_again_is_cast_again():
    assert (
        after_a_linear("ones -> x[4,8]\nbackward:\nmm x[8,4] y[4,16] -> dw[8,16]")[1] == "_to_copy x[8,4] -> n3[8,4]h"
    )


def test_a_convolution_widens_its_weights_gradient_and_its_inputs_only_if_that_was_cast():
    step = autocast("""
        convolution x[2,3,8,8] w[4,3,1,1] -> y[2,4,8,8]
        convolution y[2,4,8,8] v[5,4,1,1] -> z[2,5,8,8]
        backward:
        convolution_backward z[2,5,8,8] y[2,4,8,8] v[5,4,1,1] -> dy[2,4,8,8] dv[5,4,1,1]
        convolution_backward dy[2,4,8,8] x[2,3,8,8] w[4,3,1,1] -> dx[2,3,8,8] dw[4,3,1,1]
    """)
    assert step.text()[5:] == lines("""
        convolution_backward z[2,5,8,8]h y[2,4,8,8]h n3[5,4,1,1]h -> dy[2,4,8,8]h n4[5,4,1,1]h
        _to_copy n4[5,4,1,1]h -> dv[5,4,1,1]
        convolution_backward dy[2,4,8,8]h n1[2,3,8,8]h n2[4,3,1,1]h -> n5[2,3,8,8]h n6[4,3,1,1]h
        _to_copy n5[2,3,8,8]h -> dx[2,3,8,8]
        _to_copy n6[4,3,1,1]h -> dw[4,3,1,1]
    """)
    assert spans(step.kernels)[2] == (500, 150, 150)  # twice as uncertain as a matmul


def test_attention_gets_a_faster_backend_and_keeps_its_statistics_wide():
    name = "_scaled_dot_product_efficient_attention"
    step = autocast(f"""
        {name} q[1,2,8,2] k[1,2,8,2]h v[1,2,8,2]h -> o[1,2,8,2] lse[1,2,8] m[1,2,8,1] kernel=fmha_cutlassF
        backward:
        {name}_backward o[1,2,8,2] q[1,2,8,2] lse[1,2,8] m[1,2,8,1] -> dq[1,2,8,2] flat[96] kernel=fmha_bwd
    """)
    assert step.text() == [
        "_to_copy q[1,2,8,2] -> n1[1,2,8,2]h",
        f"{name} n1[1,2,8,2]h k[1,2,8,2]h v[1,2,8,2]h -> o[1,2,8,2]h lse[1,2,8] m[1,2,8,1]",
        f"{name}_backward o[1,2,8,2]h n1[1,2,8,2]h lse[1,2,8] m[1,2,8,1] -> dq[1,2,8,2]h flat[96]h",
    ]
    assert [op.name for op in step.kernels[1:]] == ["flash_attention (bfloat16)", "flash_attention_backward (bfloat16)"]


def test_tensors_within_an_operator_follow_its_result():
    text = """
        gelu y[4,16] -> z[4,16]
          mul y[4,16] -> inner[4,16]
        add y[4,16] r[4,16] -> s[4,16]
          mul y[4,16] -> other[4,16]
    """
    assert after_a_linear(text)[1::2] == ["mul y[4,16]h -> inner[4,16]h", "mul y[4,16]h -> other[4,16]"]


def test_a_compiled_kernel_writes_the_narrow_type_that_the_next_product_wants():
    step = autocast("""
        triton_norm a[4,8] -> x[4,8] mean[4] kernel=norm(float32)
        mm x[4,8] w[8,16] -> y[4,16]
        triton_gelu y[4,16] -> z[4,16]
    """)
    assert step.text() == lines("""
        triton_norm a[4,8] -> x[4,8]h mean[4]
        _to_copy w[8,16] -> n1[8,16]h
        mm x[4,8]h n1[8,16]h -> y[4,16]h
        triton_gelu y[4,16]h -> z[4,16]
    """)
    assert step.kernels[0].name == "norm(float32)"
    assert step.kernels[0].work == pytest.approx(1000 * (128 + 64 + 16) / (128 + 128 + 16))


def test_a_weight_is_cast_although_a_compiled_kernel_has_read_it():
    assert autocast("triton_norm x[4,8] w[8,16]", LINEAR).names == "triton_norm _to_copy mm"


def test_beside_compiled_kernels_without_tensors_a_matrix_from_nowhere_is_narrow():
    step = autocast("triton_norm took=1001", "addmm b[16] x[4,8] w[8,16] -> y[4,16]")
    assert step.text()[-1] == "addmm n1[16]h x[4,8]h n2[8,16]h -> y[4,16]h"
    assert spans(step.kernels)[0] == (601, 400, 400)
    assert step.noted == {"fused_narrowed": 1}


def test_without_storages_and_results_tensors_are_followed_by_their_sizes():
    step = autocast("""
        mm _[4,8] _[8,16] -> ?
        relu _[4,16] -> ?
        add _[16] _[2,2,16] -> ?
        mm _[4,16] _[16,3] -> ?
        neg _[1,16,3] -> ?
        neg _[4,3] -> ?
    """)
    assert step.text() == lines("""
        _to_copy _[4,8] -> _[4,8]h
        _to_copy _[8,16] -> _[8,16]h
        mm _[4,8]h _[8,16]h
        relu _[4,16]h
        add _[16] _[2,2,16]h
        _to_copy _[4,16] -> _[4,16]h
        _to_copy _[16,3] -> _[16,3]h
        mm _[4,16]h _[16,3]h
        neg _[1,16,3]
        neg _[4,3]h
    """)


@pytest.mark.parametrize(
    ("kind", "result"), [("all_gather", "16,16"), ("reduce_scatter", "1,16"), ("all_reduce", "4,16")]
)
def test_a_collective_of_a_narrow_tensor_is_halved_and_its_result_is_narrow(kind, result):
    step = autocast(LINEAR, f"{kind} y[4,16]", f"neg r[{result}] -> s[{result}]", f"neg t[{result}] -> u[{result}]")
    assert step.text()[3:] == [
        f"{kind} y[4,16]h",
        f"neg r[{result}]h -> s[{result}]h",
        f"neg t[{result}] -> u[{result}]",
    ]
    assert [(op.comm.record.bytes, op.time) for op in step.comm_ops] == [(128, 128)]


def test_the_buffer_that_a_collective_fills_becomes_narrow():
    assert after_a_linear("all_gather all[256] y[4,16] -> out[256]\nneg all[256] -> z[256]") == [
        "all_gather all[256]h y[4,16]h -> out[256]h",
        "neg all[256]h -> z[256]h",
    ]


@pytest.mark.parametrize("row", ["send y[4,16]", "all_reduce other[4,16]"])
def test_a_send_and_a_collective_of_a_wide_tensor_keep_their_size(row):
    step = autocast(LINEAR, row)
    assert (step.text()[3:], step.comm_ops[0].comm.record.bytes) == ([row], 256)


def test_a_gradient_is_gathered_in_the_type_in_which_forward_scattered():
    step = autocast(f"""
        reduce_scatter embedded[4,4]
        {LINEAR}
        reduce_scatter y[4,16]
        all_gather normed[3,16]
        backward:
        norm_backward a[2,16] -> d[2,16]
        neg d[2,16] -> e[2,16]
        reduce_scatter f[4,8]
        all_gather all[8,16] e[2,16]
        all_gather d[2,16]
    """)
    assert step.text()[-3:] == [
        "_to_copy e[2,16] -> n3[2,16]h",
        "all_gather all[8,16]h n3[2,16]h",
        "all_gather d[2,16]",
    ]
    assert [op.comm.record.bytes for op in step.comm_ops] == [64, 128, 192, 128, 64, 128]
    assert waits_of(step.comm_ops[-2]) == [step.kernels[-1]]


def test_a_storage_that_held_a_gradient_may_hold_an_activation_later():
    text = """
        reduce_scatter y[4,16]
        backward:
        norm_backward a[2,16] -> d[2,16]
        ones -> d[2,16]
        all_gather d[2,16]
    """
    assert after_a_linear(text)[-1] == "all_gather d[2,16]"


def test_a_product_of_an_unknown_operator_is_counted_and_one_of_the_optimizer_is_not():
    step = autocast("mine::gemm a[4,4] b[4,4]\nmm\nbackward:\nneg a[4,4]\noptimizer:\nmm g[4,4] g[4,4] -> u[4,4]")
    assert (step.names, step.noted) == ("gemm mm neg mm", {"dtype_kept": 2})


@pytest.mark.parametrize("is_stalled", [False, True])
def test_the_first_cast_waits_for_what_the_product_waited_for(is_stalled):
    step = Step(f"all_gather w[8,16]\n{LINEAR}")
    (gather,), (first,) = step.comm_ops, step.kernels
    if is_stalled:
        step.calls[1].ops.insert(1, first := Op("[stall]", STALL, False, STREAM))
    first.links += (Link(gather, STREAM_WAIT),)
    to_bfloat16(step.program, step.retimer, step.notes)
    assert (waits_of(step.kernels[0]), waits_of(first)) == ([gather], [gather] * is_stalled)
    assert [[link.source in call.ops for link in call.ops[-1].links].count(True) for call in step.calls] == [1] * 4


def test_the_time_of_arithmetic_is_summed_by_type():
    step = Step("""
        mm a[4,4] b[4,4] took=10
        mm a[4,4] b[4,4] took=20 kernel=tf32gemm
        mm a[4,4]h b[4,4]h took=70
        _scaled_mm a[4,4]q b[4,4]q took=300
        _scaled_dot_product_flash_attention a[4,4]q took=5000
        _scaled_dot_product_flash_attention a[4,4]h took=7000
        relu a[4,4]
    """)
    assert arithmetic_dtypes([step.program]) == {"float32": 30, "bfloat16": 7070, "float8": 300}
    assert float8_share([step.program]) == 300 / 400


TRAINING = """
    mm x[16,32]h w[32,48]h -> y[16,48]h
    t w[32,48]h -> w[48,32]h
    backward:
    mm dy[16,48]h w[48,32]h -> dx[16,32]h
    mm dy[48,16]h x[16,32]h -> dw[48,32]h
"""


def test_torchao_scans_and_casts_each_operand_once_into_both_layouts():
    step = float8(TRAINING)
    assert step.text() == lines("""
        triton_poi_fused_amax x[16,32]h
        triton_poi_fused_cast_transpose x[16,32]h -> n1[16,32]q n2[16,32]q
        triton_poi_fused_amax w[32,48]h
        triton_poi_fused_cast_transpose w[32,48]h -> n3[32,48]q n4[32,48]q
        mm n1[16,32]q n3[32,48]q -> y[16,48]h
        t w[32,48]h -> w[48,32]h
        triton_poi_fused_amax dy[16,48]h
        triton_poi_fused_cast_transpose dy[16,48]h -> n5[16,48]q n6[16,48]q
        mm n5[16,48]q n4[48,32]q -> dx[16,32]h
        mm n6[48,16]q n2[16,32]q -> dw[48,32]h
    """)
    assert [op.work for op in step.kernels if op.name == "mm (float8)"] == [500] * 3
    assert (step.program.weight_copies, step.noted) == (0, {"float8_recipe": None})


def test_transformer_engine_keeps_two_layouts_of_each_weight_and_scans_nothing():
    step = float8(TRAINING, TRANSFORMER_ENGINE)
    assert step.text() == lines("""
        cast_transpose x[16,32]h -> n1[16,32]q n2[16,32]q
        mm n1[16,32]q w[32,48]q -> y[16,48]h
        t w[32,48]h -> w[48,32]h
        cast_transpose dy[16,48]h -> n3[16,48]q n4[16,48]q
        mm n3[16,48]q w[48,32]q -> dx[16,32]h
        mm n4[48,16]q n2[16,32]q -> dw[48,32]h
    """)
    assert step.program.weight_copies == 2 * 32 * 48


@pytest.mark.parametrize(("recipe", "added"), [(INFERENCE, -32 * 48), (TRANSFORMER_ENGINE, 32 * 48)])
def test_inference_needs_one_layout_and_counts_a_shared_weight_once(recipe, added):
    step = float8("addmm b[16,48]h x[16,32]h w[32,48]h -> y[16,48]h\nmm x[16,32]h w[32,48]h -> z[16,48]h", recipe)
    assert [row.removeprefix("triton_poi_fused_") for row in step.text() if "amax" not in row] == lines("""
        cast_transpose x[16,32]h -> n1[16,32]q
        addmm b[16,48]h n1[16,32]q w[32,48]q -> y[16,48]h
        cast_transpose x[16,32]h -> n2[16,32]q
        mm n2[16,32]q w[32,48]q -> z[16,48]h
    """)
    assert step.program.weight_copies == added


def test_a_storage_that_is_written_again_is_cast_to_float8_again():
    step = float8(TRAINING.replace("t w[32,48]h -> w[48,32]h", "ones -> x[16,32]h"), TRANSFORMER_ENGINE)
    assert step.names == "cast_transpose mm ones cast_transpose mm cast_transpose mm"


def test_odd_shapes_batches_and_unknown_operators_stay_in_16_bits():
    step = float8("""
        mm x[16,32]h w[32,40]h
        bmm a[16,16,16]h b[16,16,16]h
        mm x[16,32]h
        mm c[16,16] d[16,16]
        mine::gemm x[16,32]h w[32,48]h
        backward:
        relu x[16,32]h
        optimizer:
        mm g[16,16]h g[16,16]h
    """)
    assert step.names == "mm bmm mm mm gemm relu mm"
    assert step.noted == {"float8_kept": 4, "float8_unknown": 1, "float8_recipe": None}


@pytest.mark.parametrize(
    ("weights", "narrowed"),
    [
        (["32,32", "32,32", "32,64"], [True, True, False]),
        (["32,32", "32,64"], [True, True]),  # half of the products
        (["32,32", "64,32", "32,64"], [True, True, True]),  # a layer has that width
    ],
)
def test_the_last_product_is_the_head_if_it_is_rare_and_has_a_width_of_its_own(weights, narrowed):
    step = float8("\n".join(f"mm x[16,{sides[:2]}]h w{index}[{sides}]h" for index, sides in enumerate(weights)))
    assert [op.kernel.dtype == "float8" for op in step.kernels if op.kernel.family == "matmul"] == narrowed


def test_the_recipe_follows_the_framework():
    assert recipe_for(["aten::mm", "transformer_engine::gelu"], infers_in_16_bits=True) is TRANSFORMER_ENGINE
    assert [recipe_for(["aten::mm"], infers) for infers in (True, False)] == [INFERENCE, TORCHAO]


FUSED = "_scaled_dot_product_flash_attention"
# Two sequences of 5 queries and 7 keys. Six heads share three keys of width 4 and three values of width 8.
UNFUSED = """
    neg a[2,6,5,4] -> q[2,6,5,4]
    neg b[2,3,7,4] -> k[2,3,7,4]
    mul q[2,6,5,4] scale[] -> qs[2,6,5,4]
    clone k[2,3,2,7,4] -> kr[2,3,2,7,4]
    clone v[2,3,2,7,8] -> vr[2,3,2,7,8]
    tril mask[5,7] -> lower[5,7]
    view qs[2,6,5,4] -> qs[12,5,4]
    bmm qs[12,5,4] kr[12,4,7] -> s[12,5,7]
    add s[2,6,5,7] lower[5,7] -> m[2,6,5,7]
    _safe_softmax m[2,6,5,7] -> p[2,6,5,7]
    bmm p[12,5,7] vr[12,7,8] -> o[12,5,8]
    relu o[2,6,5,8] -> r[2,6,5,8]
"""
UNFUSED_BACKWARD = """
    backward:
    clone dr[2,6,5,8] -> do[2,6,5,8]
    bmm p[12,7,5] do[12,5,8] -> dvr[12,7,8]
    bmm do[12,5,8] vr[12,8,7] -> dp[12,5,7]
    _softmax_backward_data dp[2,6,5,7] p[2,6,5,7] -> ds[2,6,5,7]
    bmm qs[12,4,5] ds[12,5,7] -> dkr[12,4,7]
    bmm ds[12,5,7] kr[12,7,4] -> dqs[12,5,4]
    mul dqs[2,6,5,4] scale[] -> dq[2,6,5,4]
    view dkr[12,4,7] -> dkr[2,3,2,7,4]
    sum dkr[2,3,2,7,4] -> dk[2,3,7,4]
    sum dvr[2,3,2,7,8] -> dv[2,3,7,8]
    add dq[2,6,5,4] e[2,6,5,4] -> f[2,6,5,4]
"""


def test_attention_that_is_written_out_becomes_one_kernel_in_each_pass():
    step = autocast(UNFUSED, UNFUSED_BACKWARD)
    operands = "n1[2,6,5,4]h n2[2,3,7,4]h n3[2,3,7,8]h"
    assert step.text() == lines(f"""
        neg a[2,6,5,4] -> q[2,6,5,4]
        neg b[2,3,7,4] -> k[2,3,7,4]
        view qs[2,6,5,4] -> qs[12,5,4]
        _to_copy q[2,6,5,4] -> n1[2,6,5,4]h
        _to_copy k[2,3,7,4] -> n2[2,3,7,4]h
        _to_copy v[2,3,7,8] -> n3[2,3,7,8]h
        {FUSED} {operands} -> o[2,6,5,8]h
        relu o[2,6,5,8]h -> r[2,6,5,8]h
        _to_copy dr[2,6,5,8] -> n4[2,6,5,8]h
        {FUSED}_backward n4[2,6,5,8]h {operands} o[2,6,5,8]h -> dq[2,6,5,4]h dk[2,3,7,4]h dv[2,3,7,8]h
        view dkr[12,4,7] -> dkr[2,3,2,7,4]
        add dq[2,6,5,4]h e[2,6,5,4] -> f[2,6,5,4]
    """)
    assert step.noted == {"attention_fused": 1}


def test_a_fused_attention_without_a_mask_computes_all_scores_and_waits_as_its_parts_did():
    step = Step("\n".join(["all_gather k[8]", *(row for row in lines(UNFUSED) if "tril" not in row)]))
    step.kernels[3].links += (Link(step.comm_ops[0], STREAM_WAIT),)
    to_bfloat16(step.program, step.retimer, step.notes)
    fused = step.kernels[-2]
    flops = 2 * (2 * 6 * 5 * 7) * (4 + 8)
    assert (fused.flops, fused.work) == (flops, 2 * flops)
    assert waits_of(step.kernels[2]) == step.comm_ops  # the first cast has taken it over
    assert autocast(UNFUSED).kernels[-2].flops < flops


def test_an_operator_around_the_parts_of_attention_tells_its_operands():
    step = autocast("""
        scaled_dot_product_attention q[2,6,5,4] k[2,3,7,4] v[2,3,7,8] mask[5,7] -> o[2,6,5,8]
          bmm q[12,5,4] kr[12,4,7] -> s[12,5,7]
          _safe_softmax s[2,6,5,7] -> p[2,6,5,7]
          bmm p[12,5,7] vr[12,7,8] -> o[12,5,8]
    """)
    assert step.text()[3:] == [f"{FUSED} n1[2,6,5,4]h n2[2,3,7,4]h n3[2,3,7,8]h -> o[2,6,5,8]h"]


def test_keys_that_are_not_repeated_have_a_head_for_each_query():
    step = autocast("""
        bmm q[12,5,4] k[12,4,7] -> s[12,5,7]
        _safe_softmax s[2,6,5,7] -> p[2,6,5,7]
        bmm p[12,5,7] v[12,7,8] -> o[12,5,8]
        neg other[12,5,7] -> more[12,5,7]
    """)
    assert step.text()[3:] == [
        f"{FUSED} n1[2,6,5,4]h n2[2,6,7,4]h n3[2,6,7,8]h -> o[2,6,5,8]h",
        "neg other[12,5,7] -> more[12,5,7]",
    ]


@pytest.mark.parametrize(
    "text",
    [
        "_safe_softmax s[12,5,7] -> p[12,5,7]",
        "_safe_softmax s[2,6,5,7]",
        "_safe_softmax s[2,6,5,7] -> p[2,6,5,7]",
        "softmax s[2,6,5,7]\n  _safe_softmax s[2,6,5,7] -> p[2,6,5,7]",
    ],
)
def test_attention_that_cannot_be_followed_stays_and_may_take_no_time(text):
    step = autocast(text, "neg x[4] -> y[4]")
    assert (spans(step.kernels), step.noted) == ([(1000, 1000, 0), (1000, 0, 0)], {"attention_unfused": None})


def test_attention_stays_if_only_its_forward_can_be_followed():
    step = autocast(UNFUSED, "backward:", "_softmax_backward_data dp[2,6,5,7] p[2,6,5,7] -> ds[2,6,5,7]")
    assert "_safe_softmax" in step.names and step.noted == {"attention_unfused": None}
