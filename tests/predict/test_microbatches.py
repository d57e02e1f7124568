"""Other numbers of microbatches, on programs of a few operators. A kernel's time tells which traced pass it is from."""

import pytest
from programs import Step, spans, stages_of, waits_of

from chakra_tools import ChakraError
from chakra_tools.job.kinds import STREAM_WAIT
from chakra_tools.predict.model.microbatches import change_microbatches, runs_all_forward_first
from chakra_tools.predict.model.passes import PipelineShape
from chakra_tools.predict.program.program import Link, MemoryEffect


def forward(took):
    return f"forward:\nmm x[4,8] w[8,8] took={took}\n"


def backward(took):
    return f"backward:\nbmm x[1,8,4] d[1,4,8] took={took}\n"


def repeat(step, wanted, stages=(0,), schedule=None, all_forward_first=False):
    stages = stages_of(*stages)
    schedule = schedule or stages.schedule_of([step.program])
    options = {"all_forward_first": all_forward_first, "retimer": step.retimer, "notes": step.notes}
    change_microbatches(step.program, stages, schedule, wanted, **options)
    return step


@pytest.mark.parametrize(
    ("traced", "wanted", "forwards", "backwards"),
    [
        (1, 3, "000", "000"),
        (2, 4, "0111", "0001"),
        (3, 1, "0", "2"),
        (3, 2, "02", "02"),
        (4, 7, "0121213", "0121213"),
        (5, 7, "0123124", "0123124"),
    ],
)
def test_the_first_and_the_last_microbatch_are_the_traced_ones_and_others_take_turns(
    traced, wanted, forwards, backwards
):
    step = repeat(Step("".join(forward(number) + backward(number) for number in range(traced))), wanted)
    times = "".join(str(op.work) for op in step.kernels)
    assert (times[::2], times[1::2]) == (forwards, backwards)


def test_what_lies_between_two_passes_is_cut_after_the_last_reduction():
    gaps = (f"reduction:\n@first{number}\n@last{number}\nother:\n@next{number}\n" for number in range(3))
    step = Step("other:\n@once\ndata:\n@load\n@move\n" + "".join(forward(1) + backward(1) + gap for gap in gaps))
    expected = "once load move mm bmm first0 last0 next1 mm bmm first2 last2 next2"
    assert repeat(step, 2).names == expected


def test_the_data_in_front_of_the_only_pass_is_loaded_for_each_microbatch():
    step = Step("other:\n@once\ndata:\n@load\n@move\n" + forward(1) + backward(1))
    assert repeat(step, 2).names == "once load move mm bmm load move mm bmm"


def test_a_record_around_one_pass_of_several_goes_with_that_pass():
    rows = (f"other:\n@around{number}\nforward:\n  mm x[4,8] w[8,8]\n{backward(1)}" for number in range(3))
    assert repeat(Step("".join(rows)), 2).names == "around0 mm bmm around2 mm bmm"


def test_a_microbatch_has_its_data_its_records_and_its_reductions_but_not_the_optimizer():
    step = Step("""
        other:
        @ProfilerStep#1
          zero_ g[8]
          @train
            @microbatch
              fill_ t[1]
        data:
              copy_ x[4,8]
        forward:
              mm x[4,8] w[8,8]
        backward:
            neg x[4,8]
            @hook
              gradient g[8,8]
        reduction:
            view g[8,8]
        optimizer:
            lerp w[8,8]
    """)
    one = "microbatch fill_ copy_ mm neg @hook gradient"
    assert repeat(step, 2).names == f"ProfilerStep#1 zero_ train {one} view {one} add_ view lerp"
    assert step.text()[-3] == "add_ g[8,8] g[8,8] -> g[8,8]"
    assert spans(step.calls[-3].ops)[-1] == (3 * 256, 115, 115)


def test_between_two_passes_a_reduction_goes_with_backward_and_the_data_with_the_next_forward():
    one = f"data:\ncopy_ x[4]\n{forward(1)}other:\nneg loss[1]\n{backward(1)}reduction:\nview g[8]\n"
    assert repeat(Step(2 * one), 3).names.split() == ["copy_", "mm", "neg", "bmm", "view"] * 3


def test_a_job_that_adds_to_its_gradients_already_gets_no_further_sums_and_one_microbatch_needs_none():
    hook = "@hook\n  gradient g[8,8]\n"
    adding = f"{forward(1)}{backward(1)}{hook}  add_ g[8,8]\nadd_ other[4]\n"
    assert repeat(Step(adding), 3).names.count("add_") == 6
    step = Step(f"{forward(1)}{backward(1)}{hook}{adding}")
    step.calls[1].memory = MemoryEffect(gradients=400)
    assert repeat(step, 1).names == "mm bmm @hook gradient add_"
    assert [call.memory.gradients for call in step.calls] == [0, 100, 100, 100, 100]


def test_a_further_microbatch_leaves_nothing_in_memory():
    step = Step(f"{forward(1)}{backward(1)}neg x[4]")
    for call, effect in zip(step.calls, [(100, 0, 100), (-30, 50, 50), (-30, 0, 0)], strict=True):
        call.memory = MemoryEffect(*effect)
    assert [call.memory for call in repeat(step, 2).calls] == [
        *[(100, 0, 100), (-30, 50, 50), (-30, 0, 0)],
        *[(100, 0, 100), (-30 - 20, 0, 50), (-30 - 20, 0, 0)],
    ]


def test_one_traced_reduction_is_repeated_and_awaited_and_all_but_one_may_not_happen():
    hook = "all_gather x[4]\n@FSDP::post_backward\n  reduce_scatter g[100]\n"
    step = Step(f"{forward(1)}{backward(2)}{hook}optimizer:\nlerp w[8]")
    step.kernels[-1].links += (Link(step.comm_ops[1], STREAM_WAIT),)
    repeat(step, 3)
    reductions = step.comm_ops[1::2]
    assert spans(step.comm_ops) == [(16, 0, 0), (400, 0, 0), *[(16, 0, 0), (400, 400, 0)] * 2]
    assert [waits_of(op) for op in step.kernels[::2]] == [[], *([op] for op in reductions)]
    assert step.noted == {"reduced_each_microbatch": None}


def test_two_traced_microbatches_show_when_gradients_are_reduced():
    hook = "@FSDP::post_backward\n  reduce_scatter g[100]\n"
    step = repeat(Step(2 * f"{forward(1)}{backward(2)}{hook}"), 3)
    assert (spans(step.comm_ops), step.noted) == ([(400, 0, 0)] * 3, {})


def test_an_optimizer_between_two_passes_is_refused():
    with pytest.raises(ChakraError, match="An optimizer steps between two passes"):
        repeat(Step(2 * f"{forward(1)}{backward(1)}optimizer:\nlerp w[8]\n"), 3)


def stage(order, rank, ranks=3, chunks=1):
    """A stage's passes, each between its receive and its send. The first and the last chunk lack one of those."""
    rows = []
    for number, letter in enumerate(order):
        onwards = 1 if letter in "Ff" else -1
        chunk = rank + ranks * letter.islower()
        size = "x[10]" if onwards == 1 else "d[20]"
        before, after = (
            f"other:\n{kind} {size} peer={peer % ranks} took={100 * number} host={host}\n"
            * (0 <= peer < ranks * chunks)
            for kind, peer, host in (("recv", chunk - onwards, 10), ("send", chunk + onwards, 30))
        )
        rows += [before, forward(1) + "other:\nneg loss[1]\n" if onwards == 1 else backward(1), after]
    return Step("".join(rows), rank=rank)


def messages(step):
    return [(op.comm.record.kind, op.comm.record.peer, op.comm.record.bytes, op.lane) for op in step.comm_ops]


def test_a_middle_stage_receives_before_each_pass_and_sends_after_it_on_four_streams():
    step = repeat(stage("FFBFBB", rank=1), 4, (0, 1, 2), PipelineShape(3, 1, 3))
    names = {"F": "recv mm neg send", "B": "recv bmm send"}
    sent = {"F": [("recv", 0, 40, 21), ("send", 2, 40, 22)], "B": [("recv", 2, 80, 23), ("send", 0, 80, 24)]}
    assert step.names == " ".join(names[letter] for letter in "FFBFBFBB")
    assert messages(step) == [message for letter in "FFBFBFBB" for message in sent[letter]]
    # The medians of 0, 100 and 300, and of 200, 400 and 500. The host takes the mean of 10 and 30.
    assert {(op.comm.record.bytes, op.time, op.parent.work) for op in step.comm_ops} == {(40, 100, 20), (80, 400, 20)}
    assert {(op.comm.record.channel, op.comm.is_buffered) for op in step.comm_ops} == {(0, False)}
    kernels, comm_ops = step.kernels, step.comm_ops
    assert [waits_of(op) for op in comm_ops[:4]] == [[], [kernels[1]], [kernels[1]], [kernels[3]]]
    assert [waits_of(op) for op in kernels[:5]] == [[comm_ops[0]], [], [comm_ops[2]], [], [comm_ops[4]]]


def test_gpipe_stays_gpipe_and_inference_has_no_backward():
    step = repeat(stage("FFBB", rank=1), 3, (0, 1, 2), PipelineShape(3, 1, 2), all_forward_first=True)
    assert step.names.split() == ("recv mm neg send " * 3 + "recv bmm send " * 3).split()
    step = repeat(
        Step(2 * f"recv x[4] peer=0\n{forward(1)}send x[4] peer=2\n", rank=1), 3, (0, 1, 2), PipelineShape(3, 1, 2)
    )
    assert step.names.split() == ["recv", "mm", "send"] * 3


def test_an_interleaved_stage_tells_its_chunks_by_its_sends_and_tags_its_gradients():
    step = stage("FFffbbBB", rank=0, ranks=2, chunks=2)
    assert stages_of(0, 1).schedule_of([step.program]) == PipelineShape(2, 2, 2)
    with pytest.raises(ChakraError, match="cannot run 3 microbatches"):
        repeat(step, 3, (0, 1))
    repeat(step, 4, (0, 1))
    kinds = [(op.comm.record.kind, op.comm.record.bytes, op.comm.record.channel) for op in step.comm_ops]
    counts = {("send", 40, 0): 8, ("recv", 40, 0): 4, ("send", 80, 1): 4, ("recv", 80, 1): 8}
    assert {kind: kinds.count(kind) for kind in kinds} == counts


@pytest.mark.parametrize(("order", "is_gpipe"), [("FFBFBB", False), ("FFFBBB", True), ("FFF", False)])
def test_the_traced_order_is_1f1b_or_gpipe(order, is_gpipe):
    programs = [stage(order, rank=0, ranks=2).program]
    assert stages_of(0, 1).schedule_of(programs) == PipelineShape(2, 1, 3)
    assert runs_all_forward_first(programs, stages_of(0, 1), PipelineShape(2, 1, 3)) == is_gpipe


def test_an_order_that_only_some_stages_follow_is_refused():
    programs = [stage("FFBFBB", 0, ranks=2).program, stage("FFFBBB", 1, ranks=2).program]
    with pytest.raises(ChakraError, match=r"neither GPipe nor 1F1B. Rank 1 runs FFFBBB"):
        runs_all_forward_first(programs, stages_of(0, 1), PipelineShape(2, 1, 3))


@pytest.mark.parametrize(("order", "cause"), [("FFB", "2 forward and 1 backward"), ("FBB", "1 forward and 2 backward")])
def test_a_stage_with_too_few_passes_is_refused(order, cause):
    with pytest.raises(ChakraError, match=cause):
        repeat(stage(order, rank=1), 3, (0, 1, 2), PipelineShape(3, 1, 2))


def test_a_send_that_belongs_to_no_pass_is_refused():
    step = stage("FFBB", rank=1)
    step.calls.extend(Step("other:\nsend loss[1] peer=2").calls)
    with pytest.raises(ChakraError, match="3 send calls for 2 passes"):
        repeat(step, 3, (0, 1, 2), PipelineShape(3, 1, 2))


def test_calls_that_multiply_nothing_are_no_pass_and_transfers_within_a_stage_cut_none():
    step = Step(f"relu x[4]\ndata:\nneg x[4]\n{forward(1)}send k[4] peer=0\n{forward(1)}send x[4] peer=1\nrelu x[4]")
    sections = [(section.kind, section.span) for section in stages_of(0, 1).sections_of(step.program)]
    assert sections == [
        ("other", range(2)),
        ("forward", range(2, 5)),
        ("transfer", range(5, 6)),
        ("other", range(6, 7)),
    ]
    with pytest.raises(ChakraError, match="has no forward pass"):
        stages_of(0).schedule_of([Step("relu x[4]").program])
