"""The times, costs and memory of edited calls, and the dependencies of their copies."""

import pytest
from programs import STREAM, THREAD, Step, paper_retimer, spans, waits_of

from chakra_tools.hardware.op_spec import op_spec
from chakra_tools.hardware.tensors import Tensor
from chakra_tools.job.comm import CommOp
from chakra_tools.job.kinds import COMM_WAIT, GAP, HOST_WAIT, KERNEL, LAUNCH, LAUNCH_CALL, STALL, STREAM_WAIT, WAIT
from chakra_tools.predict.model.peak_memory import Level, count_allocations, memory_after, peak_of
from chakra_tools.predict.model.rearranging import comm_like, rearranged, wait_for, without_launches
from chakra_tools.predict.model.retiming import Elementwise
from chakra_tools.predict.program.memory import fullest, memory_of
from chakra_tools.predict.program.program import Call, Comm, Link, MemoryEffect, Op, main_stream
from chakra_tools.records import Kernel, Memory


def retimed(before, after):
    """Return the kernel, which had 600 FLOPs and 6,000 bytes, once the operators have the other tensors."""
    step = Step(before)
    kernel = step.kernels[0]
    kernel.flops, kernel.bytes = 600, 6000
    specs = {op: new.spec for op, new in zip(step.ops, Step(after).ops, strict=True) if op.spec}
    step.retimer.change_operators(step.program, step.calls, specs)
    return *spans([kernel])[0], kernel.flops, kernel.bytes


@pytest.mark.parametrize(
    ("before", "after", "kernel"),
    [
        # Three times the FLOPs, and 12 elements in place of 6.
        ("mm a[1,1] b[1,4] -> c[1,1]", "mm a[3,1] b[1,4] -> c[5,1]", (3000, 300, 300, 1800, 12_000)),
        ("neg a[4] -> b[4]", "neg a[4]h -> b[4]h", (500, 75, 75, 300, 3000)),
        ("copy_ a[4] b[4] took=101 kernel=HtoD", "copy_ a[8] b[8]", (201, 30, 30, 1200, 12_000)),
        ("copy_ a[4] b[4] took=101 kernel=hipMemcpyPeer", "copy_ a[8] b[8]", (201, 30, 30, 1200, 12_000)),
        # With its cost unknown, it follows the tensor that changes most.
        ("my::sparse a[4] b[9] c[0] d[5] took=301", "my::sparse a[8] b[3] c[0] d[0]", (101, 60, 60, 200, 2000)),
        ("mm a[4] took=101", "mm a[8]", (201, 30, 30, 1200, 12_000)),
        (
            "mm a[1,1] b[1,4] -> c[1,1] kernel=splitKreduce",
            "mm a[3,1] b[1,4] -> c[5,1]",
            (2000, 150, 150, 1800, 12_000),
        ),
        (
            "scaled_dot_product_attention a[4]\n  my::attention b[4]",
            "scaled_dot_product_attention a[4]\n  my::attention b[8] took=1",
            (1999, 300, 300, 1200, 12_000),
        ),
        (
            "mm a[1,1] b[1,4] -> c[1,1]\n  cudnn_convolution b[4]",
            "mm a[3,1] b[1,4] -> c[5,1]\n  cudnn_convolution b[4]",
            (3000, 300, 300, 1800, 12_000),
        ),
    ],
)
def test_a_kernels_time_and_costs_follow_its_operators_tensors(before, after, kernel):
    assert retimed(before, after) == kernel


def test_an_unknown_cost_stays_unknown_and_a_known_one_known():
    unknown, known = (Op("k", KERNEL, False, STREAM, (101,), flops=cost, bytes=cost) for cost in (1, 4))
    paper_retimer().scale_kernel(unknown, 5)
    paper_retimer().scale_kernel(known, 0.1)
    assert [(op.flops, op.bytes) for op in (unknown, known)] == [(1, 1), (2, 2)]


def test_another_type_keeps_the_flops_and_halves_the_bytes():
    step, narrow = Step("mm a[2,4] b[4,2] -> c[2,2]"), Step("mm a[2,4]h b[4,2]h -> c[2,2]h")
    operator, kernel = step.ops
    kernel.flops, kernel.bytes = 32, 80
    step.retimer.change_arithmetic(kernel, operator, narrow.ops[0].spec, "bfloat16", "narrow")
    assert (kernel.name, kernel.kernel, kernel.flops, kernel.bytes) == ("narrow", Kernel("matmul", "bfloat16"), 32, 40)


@pytest.mark.parametrize(("size", "new_size"), [(40, 120), (-1, -1)])
def test_a_comm_op_grows_with_its_splits_even_if_its_size_is_unknown(size, new_size):
    record = CommOp("all_to_all", size, in_splits=(10, 30), out_splits=(5, 7))
    op = Op("nccl", KERNEL, False, 20, comm=Comm(record, 1000))
    paper_retimer().resize_comm(op, 3)
    assert op.comm.record == CommOp("all_to_all", new_size, in_splits=(30, 90), out_splits=(15, 21))
    assert spans([op]) == [(3000, 600, 600)]


CAST = op_spec("aten::_to_copy", [Tensor((100,), "float32")], [Tensor((100,), "bfloat16")])


def test_an_added_operator_has_the_median_host_time_and_lags_of_those_with_one_kernel():
    step = Step(
        "neg x[4] host=200\nrelu x[4] host=600\nabs x[4] host=9000\nmm a[2,2] b[2,2] host=1\nmy::op x[4] host=1"
    )
    for kernel, lag in zip(step.kernels, (10, 30, 90, 1, 1), strict=True):
        kernel.queue_lag, kernel.links, kernel.device = lag, (Link(kernel.parent, LAUNCH, lag=2 * lag),), 3
    call = Elementwise(step.program, step.retimer).call(CAST, step.calls[0], step.kernels[0])
    operator, launch, kernel = call.ops
    assert spans(call.ops) == [(300, 90, 90), (300, 0, 0), (600, 90, 90)]
    assert [(op.on_host, op.lane, op.parent) for op in call.ops] == [
        (True, THREAD, None),
        (True, THREAD, operator),
        (False, STREAM, operator),
    ]
    assert (kernel.links, kernel.lane_lag, kernel.queue_lag) == ((Link(launch, LAUNCH, lag=60),), 30, 30)
    assert (kernel.kernel, kernel.flops, kernel.bytes, kernel.device) == (Kernel("copy", "float32"), 100, 600, 3)
    assert b"cuda:3" in operator.spec.record.inputs


def test_with_no_such_operator_it_has_the_usual_host_time_and_in_a_cuda_graph_none():
    step = Step("mm a[2,2] b[2,2]")
    elementwise, (beside,) = Elementwise(step.program, step.retimer), step.kernels
    *on_host, kernel = elementwise.call(CAST, step.calls[0], beside).ops
    assert (sum(op.work for op in on_host), kernel.queue_lag, kernel.links[0].lag) == (6000 + 4000, 0, 0)
    beside.links, beside.queue_lag = (Link(Op("cudaGraphLaunch", LAUNCH_CALL, True, THREAD), LAUNCH),), 7
    operator, kernel = elementwise.call(CAST, step.calls[0], beside).ops
    assert (operator.work, kernel.links, kernel.queue_lag) == (0, beside.links, 7)


def test_on_a_cpu_it_runs_at_the_rate_of_the_steps_large_additions():
    step = Step(
        "add a[8192] -> b[8192] host=65536\nmul a[8192] -> b[8192] host=196608\nadd a[4] -> b[4]\nneg a[99999]", True
    )
    call = Elementwise(step.program, step.retimer).call(CAST, step.calls[0], None)
    assert spans(call.ops) == [(6000 + 2 * 600, 1800, 1800)]


def test_the_main_stream_is_the_one_that_computes_the_longest():
    kernels = [Op("k", KERNEL, False, lane, (took,)) for lane, took in ((7, 40), (8, 30), (8, 30), (9, 50))]
    assert (main_stream([Call(kernels)]), main_stream([])) == (8, None)


TRAINING = """
    mm x[10,2] w[2,5] -> h[10,5]
    gelu h[10,5] -> a[10,5]
      mul h[10,5] -> inner[25]
      add inner[25] -> a[10,5]
    backward:
    @backward
      mm x[2,10] a[10,5] -> g[2,5]
    optimizer:
    @Optimizer.step#SGD.step
      add_ w[2,5] g[2,5] -> w[2,5]
"""


def effects(text, found_by):
    step = Step(text)
    step.program.info.memory = Memory(found_by, 1000, [])
    return count_allocations(step.program), [call.memory for call in step.calls if call.head.spec]


def test_the_highest_memory_of_a_call_includes_what_it_makes_and_frees_within():
    older, calls = effects(TRAINING, "lifetimes")
    assert (older, calls) == (80 + 40, [(200, 0, 200), (0, 0, 200 + 100), (-200, 40, 40), (0, 0, 0)])


def test_in_a_dry_run_what_a_compiled_kernel_makes_unseen_is_no_buffer():
    text = "triton_norm\nmm x[10,2] w[2,5] -> h[10,5]\nneg x[10,2]"
    assert effects(text, "dry_run")[1] == [(0, 0, 0), (80, 0, 280), (-80, 0, 0)]
    assert effects(text, "lifetimes")[1] == [(0, 0, 0), (0, 0, 200), (0, 0, 0)]


def program_with(memory, *calls):
    step = Step("neg x[4]\n" * len(calls))
    step.program.info.memory = memory
    for call, effect in zip(step.calls, calls, strict=True):
        call.memory = MemoryEffect(*effect)
    return step.program


CALLS = (100, 0, 150), (50, 30, 100), (-150, 20, 10)  # they reach 150, 200 and 190
PARTS = {"weights": 1000, "gradients": 130, "optimizer_state": 2000, "activations": 370}


def test_the_peak_is_the_highest_level_with_the_gradients_made_by_then():
    assert peak_of(program_with(None, *CALLS)) == Level(200, 30)


@pytest.mark.parametrize(
    ("found_by", "buffers", "weights"),
    [("kineto", 10, 3 * (1000 + 200 + 10)), ("kineto", -10, 3 * 1200 - 10), ("dry_run", 10, 3 * 1200)],
)
def test_what_lasts_grows_with_the_parameters_and_the_rest_as_the_counted_tensors_do(found_by, buffers, weights):
    """Of the traced 3,500 bytes 3,100 last. The other 400 were counted as 100, of which 30 were gradients."""
    program = program_with(Memory(found_by, 3500, [], PARTS, reserved=7000, is_partial=True), *CALLS)
    program.weight_growth, program.weight_copies, program.buffer_growth = 3, 200, buffers
    lasting = weights + 3 * 100 + 3 * 2000
    assert memory_after(program, Level(100, 30)) == Memory(
        "dry_run" if found_by == "dry_run" else "lifetimes",
        lasting + 4 * 200,
        [(0, lasting + 4 * 150), (1, lasting + 4 * 200), (2, lasting + 4 * 190)],
        {"weights": weights, "gradients": 300 + 30, "optimizer_state": 6000, "activations": 800 - 30},
        reserved=2 * (lasting + 800),
        is_partial=True,
    )


def test_a_peak_without_parts_is_scaled_as_a_whole():
    program = program_with(Memory("kineto", 500, []), (-50, 0, 0), (0, 0, 0), (0, 0, 250))
    program.buffer_growth = 77
    assert memory_after(program, Level(100, 0)) == Memory("lifetimes", 1000, [(0, 0), (1, 0), (2, 1000)])
    assert memory_after(program, Level(0, 0)) is None


def test_the_fullest_memory_has_the_highest_peak_and_the_most_that_any_reserves():
    low, high = memory_of([(0, 5)], {"weights": 9}, 50), memory_of([(0, 20)], {"weights": 9}, None)
    assert low.parts == {"weights": 9}
    assert fullest([low, high]) == Memory("dry_run", 20, [(0, 20)], {"weights": 9, "activations": 11}, 50)
    assert fullest([high]).reserved is None


def test_a_copy_waits_for_the_copy_at_the_same_distance_or_else_the_first():
    step = Step("all_gather w[4]\nall_gather w[4]\nall_gather w[4]\nneg x[4]")
    step.kernels[0].links += (Link(step.comm_ops[1], STREAM_WAIT, inferred=True, lag=5),)
    gather, *_, neg = step.calls
    step.program.calls = rearranged(step.calls, [gather, neg, gather, gather, neg, gather, neg], step.notes)
    assert [op.links[1:] for op in step.kernels] == [(Link(op, STREAM_WAIT, True, 5),) for op in step.comm_ops[:3]]
    assert all(op.comm.issuer is op.parent is op.links[0].source for op in step.comm_ops)


def test_a_wait_for_the_step_before_is_counted_from_the_end_of_the_new_step():
    step = Step("neg x[4]\nall_gather w[4]\nall_gather w[4]")
    step.kernels[0].links += (Link(step.comm_ops[0], "", reaches_back=True),)
    neg, gather, _ = traced = step.calls
    step.program.calls = rearranged(traced, [neg, *[gather] * 5], step.notes)
    assert (step.kernels[0].links[1:], step.noted) == ((Link(step.comm_ops[3], "", reaches_back=True),), {})
    step.program.calls = rearranged(traced, [neg], step.notes)
    assert (waits_of(step.kernels[0]), step.noted) == ([], {"dependencies_removed": 1})


def test_a_stall_that_happens_once_takes_no_time_in_later_copies():
    step = Step("neg x[4]")
    stall = step.kernels[0]
    stall.happens_once, stall.may_shrink = True, 1000
    step.program.calls = rearranged(step.calls, step.calls * 2, step.notes)
    assert spans(step.kernels) == [(1000, 1000, 0), (0, 0, 0)]


def test_a_removed_launch_takes_its_operator_and_its_stall_and_leaves_what_follows():
    step = Step("@record\n  neg x[4]\n  all_reduce x[4] host=30\n    view x[4] host=5")
    record, neg, kernel, issuer, reduction, _ = step.ops
    stall, other_stall = (Op("[stall]", STALL, False, 20) for _ in range(2))
    gap = Op("[gap]", GAP, True, THREAD, (1, 2), owners=(issuer, record), awaits=(reduction,))
    gap.links = (Link(reduction, COMM_WAIT), Link(issuer, HOST_WAIT))
    later = Op("later", KERNEL, False, STREAM, parent=issuer)
    step.calls[2].ops.insert(1, stall)
    step.calls[2].ops += [gap, other_stall, later]
    calls, host_ns = without_launches(step.calls, [reduction])
    assert ([call.ops for call in calls], host_ns) == ([[record], [neg, kernel], [gap, other_stall, later]], [35])
    assert (gap.links, gap.awaits, gap.owners, later.parent) == ((Link(neg, HOST_WAIT),), (), (None, record), record)


@pytest.mark.parametrize(("on_cpu", "role"), [(False, "kernel"), (True, "span")])
def test_a_copy_of_a_comm_op_has_an_operator_of_its_own_and_the_traced_lags(on_cpu, role):
    step = Step("@record\nall_reduce x[4]", on_cpu)
    record, issuer, traced = step.ops
    issuer.name, traced.follows_lane = "c10d::allreduce_", False
    after = Op("k", KERNEL, False, STREAM)
    assert comm_like(traced, 70, record, record, after).ops[1].links[1:] == (Link(after, STREAM_WAIT),)
    traced.links = (Link(issuer, LAUNCH, lag=3), Link(after, STREAM_WAIT, lag=4))
    operator, copy = comm_like(traced, 70, record, record, after).ops
    assert (operator.name, operator.spec, operator.work, operator.parent) == (issuer.name, issuer.spec, 70, record)
    assert (operator.on_host, copy.role, copy.follows_lane, copy.comm.issuer) == (True, role, True, operator)
    assert copy.links == (Link(operator, LAUNCH, lag=3), Link(after, STREAM_WAIT, lag=4))


def test_a_cpu_waits_on_the_thread_and_within_the_record_of_the_call_that_needs_the_result():
    step = Step("all_reduce x[4]\n@record\n  neg x[4]\nabs x[4]", on_cpu=True)
    step.calls[2].head.lane = 2
    ((wait,),) = (call.ops for call in wait_for(step.comm_ops[0], step.calls[2:], None))
    assert (wait.role, wait.on_host, wait.lane, wait.owners) == (WAIT, True, 2, (step.calls[1].head,))
    assert waits_of(wait) == list(wait.awaits) == step.comm_ops
