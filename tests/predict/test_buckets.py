"""DDP's buckets, on programs of a few gradients. An all-reduce takes a nanosecond for each byte unless it is told."""

import pytest
from programs import Step, spans, waits_of

from chakra_tools import ChakraError
from chakra_tools.job.kinds import COMM_WAIT, WAIT
from chakra_tools.predict.model.buckets import Buckets, Limits, OtherReductions
from chakra_tools.predict.program.program import Call, Link, Op

MB = 1 << 20


def backward(*buckets, shapes=True, wire="", options=()):
    """Each bucket is the bytes of its gradients."""
    rows = ["backward:"]
    for number, sizes in enumerate(buckets):
        for size in sizes:
            rows += ["neg x[4]", "@hook", f"  gradient g[{size // 4}]" if shapes else "  gradient", "  mul g[4]"]
        rows.append(f"  all_reduce b[{sum(sizes) // 4}]{wire} {options[number] if options else ''}".rstrip())
    return rows


def ddp(*buckets, passes=1, copies=True, on_cpu=False, **options):
    copies_back = ["copy_ g[4]"] * sum(map(len, buckets)) * copies
    one_pass = ["forward:", "relu x[4]", *backward(*buckets, **options), "reduction:", "view b[4]", *copies_back]
    return Step("\n".join([*one_pass * passes, "optimizer:", "copy_ w[4]"]), on_cpu)


def rebucket(step, size):
    buckets = Buckets(step.program)
    buckets.take_out()
    buckets.put_in(Limits(size, size), step.retimer, step.notes)
    return step


def sizes_of(step):
    return [op.comm.record.bytes for op in step.comm_ops]


def test_a_bucket_ends_with_the_gradient_that_fills_it():
    assert Limits(first=10, others=30).bucket_ends([4, 6, 10, 19, 1, 40, 29, 1, 2]) == [1, 4, 5, 7, 8]


@pytest.mark.parametrize(
    ("megabytes", "limits"),
    [
        ([[1], [20, 10], [3]], (1, 25)),
        ([[2, 3, 4]], ((1 << 60) / MB,) * 2),
        ([[9, 3], [8, 8], [1]], (10, 10)),
        ([[6, 1.5], [4, 4], [1]], (7, 7)),
        ([[2, 0.5], [2, 1], [1]], (2.5, 2.5)),
        ([[0.25, 0.25], [0.75], [0.25]], (0.5, 0.5)),
        ([[2], [4, 4], [4, 3], [9, 1]], (2, 7)),
        ([[2], [40, 40]], (2, 80)),
    ],
)
def test_the_traced_limit_is_the_default_or_the_roundest_that_gives_those_buckets(megabytes, limits):
    step = ddp(*([int(size * MB) for size in bucket] for bucket in megabytes))
    assert Buckets(step.program).traced_limits() == tuple(limit * MB for limit in limits)


@pytest.mark.parametrize(
    ("megabytes", "limits"),
    [([2, 30, 26, 3], (1, 25)), ([2, 3], (1, 25)), ([2, 24, 30, 3], (2, 24)), ([2, 70, 50, 3], (2, 50))],
)
def test_without_shapes_the_limit_is_the_smallest_bucket_between_the_first_and_the_last(megabytes, limits):
    buckets = Buckets(ddp(*([size * MB // 2] * 2 for size in megabytes), shapes=False).program)
    assert buckets.traced_limits() == tuple(limit * MB for limit in limits)
    assert [buckets.has_limit(size * MB) for size in (limits[1], 7)] == [True, False]


def test_a_limit_fits_with_and_without_a_smaller_first_bucket():
    assert Buckets(ddp([MB], [4 * MB, 4 * MB]).program).has_limit(6 * MB)
    buckets = Buckets(ddp([4 * MB] * 2, [4 * MB]).program)
    assert [buckets.has_limit(size * MB) for size in (4, 6, 9)] == [False, True, False]


def test_new_buckets_start_after_their_last_gradient_and_the_first_copy_back_of_each_waits():
    step = rebucket(ddp([400], [800, 1200, 1600], options=["host=100", "host=300 lane=21"]), 1200)
    gradient = "neg @hook gradient mul"
    assert step.names == f"relu {gradient} {gradient} all_reduce {gradient} all_reduce {gradient} all_reduce view" + (
        " copy_" * 5
    )
    assert sizes_of(step) == [1200, 1200, 1600]
    assert spans(step.comm_ops) == [(1200, 360, 360), (1200, 360, 360), (1600, 480, 480)]
    assert [op.lane for op in step.comm_ops] == [20, 21, 20]
    assert [(op.parent.work, op.parent.inputs[0].shape) for op in step.comm_ops] == [(200, (300,))] * 2 + [
        (200, (400,))
    ]
    assert [waits_of(op) for op in step.comm_ops] == [[step.kernels[index]] for index in (4, 6, 8)]
    first, second, third = step.comm_ops
    assert [waits_of(op) for op in step.kernels[9:]] == [[first], [], [second], [third], []]
    assert step.noted == {}


def test_without_the_copies_back_the_first_kernel_after_backward_waits_for_all():
    step = rebucket(ddp([400, 800], copies=False), 400)
    assert (sizes_of(step), waits_of(step.kernels[-1])) == ([400, 800], step.comm_ops)


def test_each_backward_pass_gets_its_own_buckets():
    step = rebucket(ddp([400, 800], passes=2), 400)
    assert sizes_of(step) == [400, 800] * 2
    assert [waits_of(op) for op in step.comm_ops] == [[step.kernels[index]] for index in (2, 4, 9, 11)]


def test_a_pass_that_reduces_nothing_stays_so():
    step = Step("\n".join([*backward([400, 800])[:-1], "forward:", "relu x[4]", *backward([400, 800])]))
    assert sizes_of(rebucket(step, 400)) == [400, 800]


def test_gradients_that_travel_in_16_bits_still_do():
    assert sizes_of(rebucket(ddp([400, 800], wire="h"), 400)) == [200, 400]


def test_without_shapes_the_gradients_of_a_bucket_are_equally_large():
    step = rebucket(ddp([100, 500], [400, 400, 400], [200], shapes=False), 4)
    assert (sizes_of(step), step.noted) == ([300, 300, 400, 400, 400, 200], {"gradient_sizes": None})
    with pytest.raises(ChakraError, match="only the traced ones tell"):
        Buckets(step.program).require_gradient_sizes()


SLOWED = ["took=16000", "took=12000 host=300"]  # 4 and 1 nanoseconds for a byte


def test_a_bucket_is_as_slow_as_the_traced_bytes_were_and_the_last_as_quick_as_the_quicker_ones():
    step = rebucket(ddp([4000], [4000, 8000], options=SLOWED), 8000)
    beside, alone = (16_000 + 12_000) / 16_000 * 8000, 8000
    expected = [(beside, 0.3 * beside, 0.3 * beside), (alone, 0.3 * alone, 0.3 * alone + beside - alone)]
    assert spans(step.comm_ops) == [pytest.approx(span, abs=3) for span in expected]


def test_the_traced_size_brings_the_traced_all_reduces_back_at_the_present_speeds():
    step = rebucket(ddp([4000], [2000, 10_000], options=SLOWED), 2000)
    edited = Buckets(step.program)
    assert [edited.has_limit(size) for size in (1000, 4000, 6000)] == [True, False, False]
    assert edited.traced_limits() == (2000, 2000)
    edited.require_gradient_sizes()
    for op in step.comm_ops:
        op.comm.transfer *= 3
        op.parent.times = (op.parent.work * 2,)
    rebucket(step, 4000)
    assert [(op.time, op.parent.work) for op in step.comm_ops] == [pytest.approx((48_000, 200)), (36_000, 600)]
    assert Buckets(step.program).has_limit(4000)
    for op in step.comm_ops:
        op.comm.transfer /= 6
    assert [op.time for op in rebucket(step, MB).comm_ops] == [pytest.approx(16_000 / 2, abs=2)]


def on_a_cpu():
    """The host waits for each bucket just before it copies its first gradient back."""
    step = ddp([800], [400, 1200], on_cpu=True)
    for all_reduce, call, delay in zip(step.comm_ops, step.calls[-5:-3], (30, 50), strict=True):
        all_reduce.times = (delay,)
        call.ops.append(Op("[wait]", WAIT, True, 1, links=(Link(all_reduce, COMM_WAIT),), awaits=(all_reduce,)))
    return step


def awaited_sizes(step):
    """For each call after backward, the bytes that it waits for."""
    calls = [call for call in step.calls if call.phase == "reduction"]
    assert all(list(op.awaits) == waits_of(op) for call in calls for op in call.ops)
    return [[source.comm.record.bytes for op in call.ops for source in op.awaits] for call in calls]


def test_on_a_cpu_the_traced_waits_serve_the_new_buckets_and_further_ones_are_added():
    step = rebucket(on_a_cpu(), 4)
    assert step.names.endswith("all_reduce view copy_ copy_ [wait] copy_ copy_")
    assert awaited_sizes(step) == [[800], [400], [], [1200], []]
    assert [op.work for op in step.comm_ops] == [50] * 3


def test_on_a_cpu_the_traced_buckets_come_back_with_their_waits_and_delays():
    step = rebucket(rebucket(on_a_cpu(), 4000), 800)
    assert awaited_sizes(step) == [[800], [1600], [], []]
    assert [op.work for op in step.comm_ops] == [30, 50]


@pytest.mark.parametrize(
    "rows",
    [
        ["@hook", "  all_reduce b[4]"],
        ["@hook", "  gradient g[4]", "  all_reduce b[4] bytes=-1"],
        ["@hook", "  gradient", "  all_reduce b[4] bytes=-1"],
        ["@hook", "  gradient g[4]", "  all_reduce b[5]"],
        ["@hook", "  gradient g[4]", "  all_reduce b[8]", "@hook", "  gradient g[4]"],
        ["@hook", "  gradient g[4]", "all_reduce b[4]"],
        ["@hook", "  gradient g[4]", "  reduce_scatter b[4]"],
        ["@hook", "  gradient g[4]", "  all_reduce used[4]j"],
    ],
)
def test_all_reduces_that_do_not_carry_the_gradients_are_no_buckets(rows):
    assert not Buckets(Step("\n".join(["backward:", *rows])).program).exist


def test_a_gradient_is_ready_with_the_last_call_of_its_hook_or_in_a_dry_run_with_its_copy():
    traced = Step("backward:\n@hook\n  gradient g[4]\n  mul g[4]\n  view g[4]\n  c10d::other\n  all_reduce b[4]")
    dry = Step("backward:\nmul x[9]\n@hook\n  mul g[4]\n  view g[4]\n  div g[2]\n  all_reduce b[6]")
    assert Buckets(traced.program).exist and Buckets(dry.program).exist
    assert [call.gradient_bytes for call in traced.calls] == [0, 0, 0, 16, 0, 0]
    assert [call.gradient_bytes for call in dry.calls] == [0, 0, 16, 0, 8, 0]


def test_an_issuer_that_is_a_call_of_its_own_goes_too_and_its_time_counts():
    step = ddp([400, 800])
    call = step.calls[9]
    issuer, all_reduce = call.ops
    step.calls[9:10] = [
        Call([issuer], "backward"),
        Call([Op("launch", "launch", True, 1, (40,), issuer), all_reduce], "backward"),
    ]
    assert [op.parent.work for op in rebucket(step, 400).comm_ops] == [140, 140]


@pytest.mark.parametrize(("growth", "sizes"), [(1.01, [400, 1200]), (1.5, [600, 1800])])
def test_other_all_reduces_follow_the_parameters_unless_they_do_already(growth, sizes):
    step = ddp([400], [1200])
    reductions = OtherReductions(step.program)
    step.program.weight_growth = growth
    reductions.follow_the_parameters(step.retimer, step.notes)
    assert (sizes_of(step), step.noted) == (sizes, {"buckets_unknown": 2} if growth == 1.5 else {})
    step.program.calls = step.calls[:1]
    with pytest.raises(ChakraError, match="would go with the removed layers"):
        reductions.follow_the_parameters(step.retimer, step.notes)
