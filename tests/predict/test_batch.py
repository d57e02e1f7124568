"""Another batch, on programs of a few operators. A side in angle brackets holds the batch, and no other changes."""

import re

import pytest
from programs import STREAM, Step, lines, spans

from chakra_tools import ChakraError
from chakra_tools.job.kinds import LAUNCH, LAUNCH_CALL, STALL
from chakra_tools.predict.model.batch import change_batch, require_shapes
from chakra_tools.predict.model.parameters import (
    calls_on_activations,
    mark_reductions,
    parameter_shapes,
    storages_of_weights,
)
from chakra_tools.predict.program.program import Link, Op

LINEAR = "mm x[<4>,10] w[10,14] -> y[<4>,14]"


def traced(*texts, **options):
    return Step(re.sub(r"<(\d+)>", r"\1", "\n".join(row for text in texts for row in lines(text))), **options)


def edited(*texts, batch=4, factor=3, **options):
    """Multiply the batch, and check that just the marked sides have changed."""
    step = traced(*texts, **options)
    change_batch(step.program, batch, round(batch * factor), step.retimer, step.notes)
    wanted = [re.sub(r"<(\d+)>", lambda side: str(round(int(side[1]) * factor)), text) for text in texts]
    assert step.text() == traced(*wanted).text()
    return step


FOLLOWED = {
    "tokens that are joined with the batch and split again": """
        embedding table[50,10] ids[<4>,7]i -> e[<4>,7,10]
        view e[<4>,7,10] -> e[<28>,10]
        addmm b[14] e[<28>,10] w[10,14] -> h[<28>,14]
        view h[<28>,14] -> h[<4>,7,2,7]
        permute h[<4>,7,2,7] -> h[7,<4>,2,7]
        clone h[7,<4>,2,7] -> c[7,<4>,2,7]
        view c[7,<4>,2,7] -> c[7,<8>,7]
        sum c[7,<8>,7] -> s[7,<8>]
        sum s[7,<8>] -> total[]
        backward:
        mm e[10,<28>] dh[<28>,14] -> dw[10,14]
        mm dh[<28>,14] w[14,10] -> de[<28>,10]
        embedding_dense_backward de[<4>,7,10] ids[<4>,7]i -> dtable[4,10]
    """,
    "a weight with a side as large as the batch": """
        mm x[<4>,10] w[10,4] -> y[<4>,4]
        mm y[<4>,4] v[4,6] -> z[<4>,6]
        backward:
        mm dz[<4>,6] v[6,4] -> dy[<4>,4]
        mm y[4,<4>] dz[<4>,6] -> dv[4,6]
        mm dy[4,<4>] x[<4>,10] -> dw[4,10]
        neg dw[4,10] -> u[4,10]
        optimizer:
        add_ w[10,4] dw[10,4] -> w[10,4]
    """,
    "a product with the batch on its right": f"""
        {LINEAR}
        backward:
        mm w[10,14] y[14,<4>] -> dx[10,<4>]
    """,
    "labels beside their scores": """
        mm x[<4>,10] w[10,14] -> y[<4>,14]
        view y[<4>,14] -> y[<56>]
        mse_loss y[<56>] labels[<56>] -> loss[]
        mul y[<56>] other[14] -> z[<56>]
    """,
    "the gradients of a norm's weights": f"""
        {LINEAR}
        backward:
        native_layer_norm_backward y[<4>,14] -> dy[<4>,14] dgamma[4]
        sum y[<4>,14] -> db[14]
    """,
    "a sum over the batch that has a weight's shape": """
        mm x[<4>,10] w[10,6] -> y[<4>,6]
        mm y[<4>,6] v[6,14] -> z[<4>,14]
        embedding table[4,14] ids[2]i -> e[2,14]
        backward:
        sum dz[<4>,3,14] -> dtable[4,14]
    """,
    "the tokens that an expert gets": f"""
        {LINEAR}
        index y[<4>,14] -> picked[<5>,14]
        mm picked[<5>,14] v[14,6] -> z[<5>,6]
        ones -> gate[<5>,1]
        index y[<4>,14] -> more[3,<12>,14]
        sum more[3,<12>,14] -> counts[<12>]
        sum more[3,<12>,14] -> one[1,1]
        sum more[3,<12>,14] -> other[3,7]
    """,
    "a buffer that is written in place": f"""
        {LINEAR}
        copy_ buffer[<56>] y[<56>] -> buffer[<56>]
        neg buffer[<56>] -> z[<56>]
    """,
    "a slice of a buffer that is older than the step": f"""
        slice cache[100] -> cache[<4>,9]
        neg cache[<4>,9] -> a[<4>,9]
        neg cache[100] -> b[100]
        {LINEAR}
    """,
    "a tensor that all samples share and that is expanded": f"""
        {LINEAR}
        neg positions[7,14] -> p[7,14]
        expand p[7,14] -> p[<4>,7,14]
        neg p[<4>,7,14] -> q[<4>,7,14]
        view p[7,14] -> p[14,7]
        neg six[2,6] -> same[4,3]
        cat p[7,14] -> flat[4]
        ones -> weights[<4>]
    """,
    "a storage that is used again for something else": f"""
        {LINEAR}
        ones -> y[9,5]
        neg y[9,5] -> z[9,5]
        relu x[<4>,10] -> r[<4>,10]
          ones -> r[5]
        neg r[<40>] -> s[<40>]
    """,
    "attention within each sequence": """
        linear x[<4>,7,10] w[6,10] -> q[<4>,7,6]
        view q[<4>,7,6] -> q[<4>,2,7,3]
        bmm q[<8>,7,3] q[<8>,3,7] -> s[<8>,7,7]
    """,
    "shapes without storages": """
        mm _[<4>,10] _[10,14] -> ?
        relu _[<4>,14] -> ?
        neg _[14,10] -> ?
        backward:
        mm _[10,<4>] _[<4>,14] -> ?
        mm _[<4>,14] _[14,10] -> ?
    """,
    "a weight without a storage that has a side as large as the batch": """
        mm _[<4>,10] _[10,6] -> ?
        backward:
        mm _[<4>,6] _[6,4] -> ?
    """,
    "the sizes that the batch has when it is joined with axes beside it, but not with features": """
        neg _[<4>,7,10] -> ?
        neg _[<4>,9]i -> ?
        neg _[2,<4>,5,3] -> ?
        mm _[<28>,4] _[4,13] -> ?
        backward:
        neg _[<36>,11] -> ?
        neg _[<20>,11] -> ?
        neg _[<8>,11] -> ?
        neg _[<40>,11] -> ?
        neg _[280,11] -> ?
        neg _[60,11] -> ?
        neg _[52,11] -> ?
    """,
    "a sum over the batch in forward, and one that is added to another": f"""
        {LINEAR}
        mm x[<4>,10] v[10,4] -> a[<4>,4]
        mm a[4,<4>] y[<4>,14] -> gram[4,14]
        backward:
        addmm sums[10,14] a[4,<4>] a[<4>,4] -> more[4,4]
    """,
    "a buffer that carries the batch once that is written into it": f"""
        {LINEAR}
        ones -> buffer[7,8]
        view y[<4>,14] -> y[1,7,<8>]
        copy_ buffer[7,8] y[7,<8>] -> buffer[7,<8>]
        neg buffer[<28>] -> z[<28>]
    """,
    "a result as large as one of several operands": f"""
        {LINEAR}
        gather y[<4>,14] x[<4>,10] -> z[7,<8>]
        mse_loss z[7,<8>] labels[7,<8>] -> loss[]
        add z[7,<8>] larger[7,9] -> a[7,<8>]
    """,
    "a linear layer that backward computes again": f"""
        {LINEAR}
        backward:
        linear y[<4>,14] other[4,14] -> z[<4>,4]
    """,
}


@pytest.mark.parametrize("case", FOLLOWED)
def test_the_batch_is_followed_through(case):
    assert "batch_unseen" not in edited(FOLLOWED[case]).noted


def test_a_side_never_shrinks_below_one():
    step = traced(LINEAR, "index y[4,14] -> few[2,14]")
    change_batch(step.program, 4, 1, step.retimer, step.notes)
    assert step.text() == ["mm x[1,10] w[10,14] -> y[1,14]", "index y[1,14] -> few[1,14]"]


def test_a_batch_of_one_is_not_seen_in_a_scalar_or_a_table_of_positions():
    step = edited(
        """
        linear x[<1>,6,10] w[6,10] -> y[<1>,6,6]
        add y[<1>,6,6] positions[1,1,6] -> z[<1>,6,6]
        gather_nd y[<1>,6,6] ids[<1>,5]i -> g[<1>,5,6]
        neg scale[1] -> s[1]
        neg like_w[1,6,10,1] -> t[1,6,10,1]
        """,
        batch=1,
    )
    assert step.noted == {"batch_of_one": None}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("mm y[4,14] y[14,4] -> s[4,4]", "as a contrastive loss does"),
        ("mm x[4,10] v[10,4] -> a[4,4]\nmm a[4,4] a[4,4] -> s[4,4]", "as a contrastive loss does"),
        ("bmm y[2,4,7] y[2,7,4] -> s[2,4,4]", "as attention does with a sequence"),
    ],
)
def test_a_product_of_the_batch_with_itself_is_refused(row, cause):
    with pytest.raises(ChakraError, match=cause):
        edited(LINEAR, row)


def test_kernels_and_collectives_of_activations_grow_and_those_of_gradients_do_not():
    step = edited(
        LINEAR,
        "all_reduce y[<4>,14]\nbackward:\nneg y[<4>,14] -> d[<4>,14]",
        "@hook\n  all_reduce g[4,14]\nother:\nsend d[<4>,14]\nneg g[4,14]",
    )
    assert spans(step.kernels) == [(3000, 300, 300), (3000, 300, 300), (1000, 0, 0)]
    assert [op.comm.record.bytes for op in step.comm_ops] == [3 * 224, 224, 3 * 224]
    assert step.noted == {}


@pytest.mark.parametrize(("factor", "span"), [(3, (301, 200, 60)), (0.5, (51, 15, 50))])
def test_a_kernel_without_shapes_follows_the_batch_and_may_as_well_stay(factor, span):
    step = edited(LINEAR, "mine::norm took=101\nzero_ kernel=Memset\ndata:\nmine::load took=10", factor=factor)
    assert spans(step.kernels[1:]) == [span, (1000, 0, 0), (10, 0, 0)]
    assert step.noted == {"batch_unseen": 1}


def test_work_on_a_shape_of_both_weights_and_activations_may_as_well_stay():
    step = edited("mm _[<4>,10] _[10,4] -> ?\nrelu _[<4>,10] -> ?\nrelu _[<4>,6] -> ?")
    assert spans(step.kernels) == [(3000, 300, 300), (3000, 2000, 300), (3000, 300, 300)]
    assert step.noted == {"batch_ambiguous": 1}


@pytest.mark.parametrize(("took", "noted"), [(500, {"batch_unfollowed": 2}), (10, {})])
def test_work_in_which_no_batch_is_found_stays_and_may_grow(took, noted):
    step = edited(
        LINEAR,
        f"sort ragged[37]i small[1] took={took}\nall_to_all ragged[37]i took=20",
        "neg w[14,10] small[3]\nneg scalar[1]\n@FSDP::pre_forward\n  neg flat[999]",
    )
    assert spans(step.kernels[1:]) == [(took, 0, 2 * took), *[(1000, 0, 0)] * 3]
    assert (spans(step.comm_ops), step.noted) == ([(20, 0, 40)], noted)


def test_on_a_cpu_an_operator_grows_beyond_its_dispatch_and_a_view_does_not():
    step = edited(f"{LINEAR} host=16000\nview y[<4>,14] -> y[<56>] host=9000", on_cpu=True)
    assert spans(step.ops) == [(6000 + 3 * 10_000, 5000, 5000), (9000, 0, 0)]


def test_a_batch_that_misses_over_a_tenth_of_the_flops_is_refused_with_its_share():
    edited(LINEAR, "mm a[1,5] b[5,11] -> c[1,11]")  # 55 beside 560 multiplications
    with pytest.raises(
        ChakraError, match=r"reaches 80% of the FLOPs.* are \[4, 10\], \[10, 14\], \[2, 5\], \[5, 14\]\."
    ):
        edited("neg v[9]", LINEAR, "mm a[2,5] b[5,14] -> c[2,14]\nneg d[3,3]")


def test_a_stall_in_a_cuda_graph_counts_as_kernels_without_shapes():
    step = traced(LINEAR, "all_reduce y[4,14]")
    for launch, took in (("cudaGraphLaunch", 3000), ("cudaLaunchKernel", 9000)):
        require_shapes(step.calls[:1] if took == 3000 else [step.calls[1]], "--batch")
        links = (Link(Op(launch, LAUNCH_CALL, True, 1), LAUNCH),)
        step.calls[0].ops.append(Op("[stall]", STALL, False, STREAM, (took,), links=links))
    with pytest.raises(ChakraError, match="75% of the kernels' time has none"):
        require_shapes(step.calls, "--batch")


def test_weights_are_what_forward_multiplies_by_and_what_the_optimizer_has_from_before():
    step = Step("""
        _to_copy master[8,6] -> cast[8,6]h
        mm x[4,8]h cast[8,6]h -> y[4,6]h
        neg source[6,5] -> made[6,5]
        matmul y[4,6] made[6,5] -> z[4,5]
        matmul z[4,5] plain[5,3] -> a[4,3]
        matmul a[2,2,3] stack[2,3,2] -> b[2,2,2]
        matmul a[4,3]
        backward:
        mm y[6,4] other[4,7] -> dw[6,7]
        @hook
          gradient db[1,9]
        optimizer:
        add_ bias[11] dw[6,7] _[2] -> bias[11]
    """)
    assert storages_of_weights(step.calls) == {step.storages[name] for name in ("master", "plain", "bias")}
    assert parameter_shapes(step.calls) == {(6, 8), (5, 6), (3, 5), (9,), (11,), (6, 7), (2,)}


def test_only_a_send_works_on_activations_after_the_last_backward_pass():
    step = Step("""
        @FSDP::all_gather
          all_gather w[8]
        relu x[4]
        optimizer:
        lerp w[8]
        backward:
        @hook
          add_ g[8]
        neg x[4]
        other:
        norm g[8]
        send x[4]
        recv x[4]
    """)
    assert [call.head.name for call in calls_on_activations(step.calls)] == ["aten::relu", "aten::neg", "c10d::send"]


def test_the_copies_out_of_the_buckets_finish_a_backward_pass():
    step = Step("""
        copy_ g[8] bucket[8]
        backward:
        @hook
          gradient g[8]
        @FSDP::post_backward
        forward:
        view bucket[8]
        copy_ g[8] bucket[8]
        copy_ x[4] data[4]
        view x[4]
        @FSDP::root_post_backward
          neg g[8]
        optimizer:
        view g[8]
    """)
    mark_reductions(step.calls)
    phases = ["forward", *3 * ["backward"], *2 * ["reduction"], *2 * ["forward"], *2 * ["reduction"], "optimizer"]
    assert [call.phase for call in step.calls] == phases
