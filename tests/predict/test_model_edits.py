"""Edits of the model in a trace: against sums on paper, and against the generator's run of the changed job."""

from collections import Counter
from dataclasses import replace

import pytest
from helpers import A100, SAMPLES, Trace, chakra, chakra_json, generated, keys, loaded, named, read_job, said, tensor

from chakra_tools import ChakraError, WhatIf, check_job, convert_job, load
from chakra_tools.et.reader import stored_lists
from chakra_tools.job.kinds import KERNEL, STREAM_WAIT
from chakra_tools.job.replay.run import baseline_of
from chakra_tools.notes import Notes
from chakra_tools.predict.model.layer_finder import Repeat, best_repeat
from chakra_tools.predict.model.like_ranks import first_of_like_ranks
from chakra_tools.predict.model.reading import read_programs
from chakra_tools.predict.model.rearranging import rearranged
from chakra_tools.predict.program.building import TracedStep, build_job
from chakra_tools.predict.program.program import Call, Link, Op
from chakra_tools.python_lists import python_literal_list
from chakra_tools.records import Memory
from sample_traces.generator.training import Job

WIDTH = 2048
WEIGHT_BYTES = 4 * WIDTH * WIDTH  # 16 of DDP's megabytes
BACKWARD = "autograd::engine::evaluate_function: "
# The microseconds of each kernel. The host is always far ahead, so a step is their sum.
MM, RELU, HEAD, UPDATE, ALL_REDUCE = 1000, 100, 500, 200, 300
LAYER = MM + RELU + RELU + 2 * MM + UPDATE
OUTSIDE = HEAD + 2 * HEAD


class Mlp:
    """Writes one rank's trace of a step: like layers, and a narrow head."""

    def __init__(
        self, folder, layers=4, batch=4096, bucket=0, rank=0, widths=None, gpu="NVIDIA A100-SXM4-80GB", classes=10
    ):
        world = 2 if bucket else 1
        devices = [{"id": 0, "name": gpu}]
        self.trace = Trace(folder, rank, world, groups={"0": range(world)}, devices=devices)
        self.host = 1
        self.device = 50
        self.network = 0
        self.storages = iter(range(1000, 9000))
        widths = widths or [WIDTH] * layers
        weights = [tensor(width, width, storage=100 + number) for number, width in enumerate(widths)]
        head = tensor(WIDTH, classes, storage=99)

        for weight, width in zip(weights, widths, strict=True):
            self.run("aten::mm", "sgemm", MM, self.new(batch, width), weight)
            self.run("aten::relu", "elementwise_kernel", RELU, self.new(batch, width))
        self.run("aten::mm", "sgemm", HEAD, self.new(batch, WIDTH), head)
        self.backward(HEAD, batch, WIDTH, classes, head)
        for done, (weight, width) in enumerate(reversed(list(zip(weights, widths, strict=True))), 1):
            with self.record(BACKWARD + "ReluBackward0"):
                self.run("aten::threshold_backward", "elementwise_kernel", RELU, self.new(batch, width))
            self.backward(MM, batch, width, width, weight)
            with self.record(BACKWARD + "torch::autograd::AccumulateGrad"):
                self.trace.op("torch::autograd::AccumulateGrad", self.tick(), 1, self.new(width, width))
                if bucket and done % bucket == 0:
                    self.all_reduce(bucket, done // bucket)
        self.device = max(self.device, self.network)
        with self.record("Optimizer.step#SGD.step"):
            for number in range(layers * bool(bucket) // max(1, bucket)):
                self.trace.wait(self.tick(6), seq=number + 1)
            for weight, width in zip(weights, widths, strict=True):
                self.run("aten::add_", "elementwise_kernel", UPDATE, weight, self.new(width, width))
        self.trace.op("ProfilerStep#1", 0, self.tick())

    def new(self, *shape):
        return tensor(*shape, storage=next(self.storages))

    def tick(self, length=2):
        self.host += length
        return self.host - length

    def record(self, name):
        mlp = self

        class Record:
            def __enter__(self):
                self.start = mlp.tick(1)

            def __exit__(self, *_):
                mlp.trace.op(name, self.start, mlp.tick(1) - self.start)

        return Record()

    def run(self, operator, kernel, length, *inputs):
        at = self.tick(5)
        self.trace.op(operator, at, 4, *inputs).launch(kernel, at + 1, self.device, length)
        if operator == "aten::mm":
            product = self.new(inputs[0][1][0], inputs[1][1][1])
            self.trace.nodes[-1]["outputs"] = {"values": [product[0]], "shapes": [product[1]], "types": [product[2]]}
        self.device += length

    def backward(self, length, batch, rows, columns, weight):
        with self.record(BACKWARD + "MmBackward0"):
            transposed = (weight[0], [columns, rows], weight[2])
            self.run("aten::mm", "sgemm", length, self.new(batch, columns), transposed)
            self.run("aten::mm", "sgemm", length, self.new(rows, batch), self.new(batch, columns))

    def all_reduce(self, layers, number):
        start = max(self.device, self.network)
        self.network = start + layers * ALL_REDUCE
        data = tensor(layers * WIDTH * WIDTH, storage=number)
        self.trace.call("cudaEventRecord", self.tick())
        self.trace.call("cudaStreamWaitEvent", self.tick())
        self.trace.collective("allreduce", self.tick(10), start, layers * ALL_REDUCE, data, seq=number)


def mlp(folder, **options):
    return loaded(Mlp(folder, **options).trace)


def ddp(folder, bucket=2):
    return loaded(*(Mlp(folder, bucket=bucket, rank=rank).trace for rank in range(2)))


def written(result, folder):
    """Return rank 0's graph, once the job has passed `check` and gives the same step again."""
    result.save(folder / "edited")
    assert {fault.code for fault in check_job(folder / "edited").faults} <= {"missing_ranks"}  # of a single rank
    assert load(folder / "edited").replay().step_us == pytest.approx(result.step_us, rel=0.002)
    return read_job(folder / "edited")[0]


def flops_of(graph):
    return sum(node.num_ops for node in graph.nodes if node.kernel and node.kernel.family == "matmul")


def bucket_sizes(graph):
    return [node.comm.bytes for node in graph.nodes if node.comm]


@pytest.mark.parametrize("layers", [1, 3, 5, 11])
def test_each_layer_adds_its_forward_its_backward_and_its_update(tmp_path, layers):
    result = mlp(tmp_path).replay(WhatIf(layers=layers))
    assert result.baseline_step_us == pytest.approx(4 * LAYER + OUTSIDE, abs=20)
    assert result.step_us == pytest.approx(layers * LAYER + OUTSIDE, abs=20)
    assert said(result.notes, "the trace has 4 layers, each with 1 matmul in forward")
    graph = written(result, tmp_path)
    assert flops_of(graph) == 6 * 4096 * WIDTH * (layers * WIDTH + 10)
    assert Counter(node.name for node in graph.nodes)["aten::add_"] == layers


def test_weights_and_optimizer_state_grow_with_the_layers(tmp_path):
    job = mlp(tmp_path)
    head_bytes = 4 * WIDTH * 10
    parts = {"weights": 4 * WEIGHT_BYTES + head_bytes, "optimizer_state": 8 * WEIGHT_BYTES, "activations": 1 << 30}
    job._job.infos[0].memory = Memory("lifetimes", sum(parts.values()), [], parts)
    grown = written(job.replay(WhatIf(layers=10)), tmp_path).info.memory.parts
    assert grown["weights"] == pytest.approx(10 * WEIGHT_BYTES + head_bytes, rel=0.01)
    assert grown["optimizer_state"] == pytest.approx(20 * WEIGHT_BYTES, rel=0.01)


def test_a_larger_batch_resizes_activations_and_leaves_the_weights(tmp_path):
    result = mlp(tmp_path).replay(WhatIf(batch=(4096, 12288)))
    updates = 4 * UPDATE
    assert result.step_us == pytest.approx(3 * (4 * LAYER + OUTSIDE - updates) + updates, rel=0.1)
    low, high = result.step_range_us
    assert low < result.step_us < high
    graph = written(result, tmp_path)
    assert flops_of(graph) == pytest.approx(6 * 12288 * WIDTH * (4 * WIDTH + 10))
    shapes = {str(stored_lists(node.payload.inputs)[1]) for node in graph.nodes if node.name == "aten::mm"}
    assert {"[[12288, 2048], [2048, 2048]]", "[[2048, 12288], [12288, 2048]]"} <= shapes
    assert [node.inclusive for node in graph.nodes if node.kernel][-4:] == [UPDATE * 1000] * 4


def test_a_batch_as_large_as_a_layer_is_wide_still_scales_the_flops(tmp_path):
    result = mlp(tmp_path, batch=WIDTH).replay(WhatIf(batch=(WIDTH, 2 * WIDTH)))
    assert "batch_ambiguous" in keys(result.notes)
    assert flops_of(written(result, tmp_path)) == pytest.approx(6 * 2 * WIDTH * WIDTH * (4 * WIDTH + 10), rel=0.002)


@pytest.mark.parametrize("batch", [1, 2])
def test_only_a_traced_batch_of_one_is_told_as_a_guess(tmp_path, batch):
    result = mlp(tmp_path, batch=batch).replay(WhatIf(batch=(batch, 8)))
    assert ("batch_of_one" in keys(result.notes)) == (batch == 1)


def test_further_microbatches_add_to_the_gradients_and_the_optimizer_steps_once(tmp_path):
    result = mlp(tmp_path).replay(WhatIf(microbatches=3))
    graph = written(result, tmp_path)
    assert flops_of(graph) == 3 * 6 * 4096 * WIDTH * (4 * WIDTH + 10)
    assert sum(node.name.startswith("Optimizer.step") for node in graph.nodes) == 1
    sums = [node.inclusive / 1000 for node in graph.nodes if node.name == "add_ (float32)"]
    assert sums == pytest.approx([3 * WEIGHT_BYTES / 1.6e6] * 8, rel=0.25)  # at about 1.6 TB/s
    assert result.step_us == pytest.approx(3 * (4 * LAYER + OUTSIDE) - 8 * UPDATE + sum(sums), abs=40)


def test_a_further_microbatch_waits_for_the_reduction_of_the_one_before(tmp_path):
    graph = written(ddp(tmp_path).replay(WhatIf(microbatches=2)), tmp_path)
    _, last_of_the_first, *_ = [node for node in graph.nodes if node.comm]
    matmuls = [node for node in graph.nodes if node.name == "sgemm"]
    assert matmuls[len(matmuls) // 2].start >= last_of_the_first.start + last_of_the_first.inclusive


def test_an_added_cast_costs_the_host_what_the_steps_own_small_operators_do(trace):
    trace.op("aten::relu", 10, 300, tensor(64, 64)).launch("elementwise_kernel", 11, 14, 5)
    trace.op("aten::mm", 400, 5, tensor(64, 64), tensor(64, 64, storage=3)).launch("sgemm", 401, 404, 5)
    trace.devices = [A100]
    result = loaded(trace.op("ProfilerStep#1", 0, 500)).replay(WhatIf(dtype="bfloat16"))
    assert result.step_us == pytest.approx(500 + 2 * 300, abs=2)  # the host bounds it, and casts both operands


@pytest.mark.parametrize("is_marked", [True, False])
def test_microbatches_need_a_mark_or_a_backward_pass_and_stay_one_step_when_written(trace, is_marked):
    trace.op("aten::mm", 10, 5, tensor(64, 64), tensor(64, 64, storage=3)).launch("sgemm", 11, 14, MM)
    if is_marked:
        trace.op("ProfilerStep#1", 0, 30)
    else:
        with pytest.raises(ChakraError, match="no backward pass and nothing that marks a step"):
            loaded(trace).replay(WhatIf(microbatches=3))
        trace.op(BACKWARD + "MmBackward0", 20, 5)
    result = loaded(trace).replay(WhatIf(microbatches=3))
    assert result.step_us == pytest.approx(3 * MM, abs=20)
    assert flops_of(written(result, trace.folder)) == 3 * 2 * 64**3


def stalled(trace, stall):
    """The host waits for a small kernel that starts late, and then launches a matmul."""
    trace.op("aten::fill_", 10, 5, tensor(64)).launch("fill_kernel", 11, 14 + stall, 5)
    trace.call("cudaDeviceSynchronize", 16, stall + 5)
    at = stall + 30
    trace.op("aten::mm", at, 5, tensor(64, 64), tensor(64, 64, storage=3)).launch("sgemm", at + 1, at + 4, MM)
    return loaded(trace.op("ProfilerStep#1", 0, at + 10))


def test_a_wait_for_work_from_before_the_profile_is_no_part_of_an_edited_step(trace):
    assert stalled(trace, 50 * MM).replay(WhatIf(microbatches=3)).step_us == pytest.approx(3 * MM, abs=100)


def test_a_first_stall_that_the_step_before_does_not_explain_stays_once(trace):
    trace.call("cudaDeviceSynchronize", 1, 2)
    result = stalled(trace, 50 * MM).replay(WhatIf(microbatches=3))
    assert result.step_us == pytest.approx(50 * MM + 2 * MM, abs=100)  # the last matmul runs beside the next stall
    assert result.step_range_us[0] == pytest.approx(3 * MM, abs=100)
    assert "stall_stays_once" in keys(result.notes)


def test_a_first_stall_that_is_the_step_before_at_work_shrinks_with_it(trace):
    operands = tensor(4096, WIDTH), tensor(WIDTH, WIDTH, storage=3)
    trace.op("aten::mm", 10, 5, *operands).launch("sgemm", 11, MM - 50, MM).op("ProfilerStep#1", 0, 30)
    result = loaded(trace).replay(WhatIf(batch=(4096, 1024)))
    assert result.step_us == pytest.approx(MM / 4, rel=0.2)
    assert "stall_stays_once" not in keys(result.notes)


def test_bfloat16_casts_both_operands_and_multiplies_faster(tmp_path):
    result = mlp(tmp_path).replay(WhatIf(dtype="bfloat16"))
    graph = written(result, tmp_path)
    matmuls = [node for node in graph.nodes if node.kernel and node.kernel.family == "matmul"]
    assert {node.kernel.dtype for node in matmuls} == {"bfloat16"}
    assert matmuls[0].inclusive < MM * 1000 / 8  # an A100 has 312 TFLOP/s in place of 19.5
    operators = [node.name for node in graph.nodes if node.name.startswith("aten::")]
    assert operators[:3] == ["aten::_to_copy", "aten::_to_copy", "aten::mm"]


def test_a_gradient_is_cast_back_only_where_forward_cast_its_input(trace):
    def multiply(at, left, right, product):
        trace.op("aten::mm", at, 5, left, right).launch("sgemm", at + 1, 10 * at - 85, MM // 10)
        trace.nodes[-1]["outputs"] = {"values": [product[0]], "shapes": [product[1]], "types": [product[2]]}

    hidden = tensor(32, 128, storage=11)
    of_hidden = tensor(32, 128, storage=14)
    multiply(10, tensor(32, 64, storage=10), tensor(64, 128, storage=1), hidden)
    multiply(20, hidden, tensor(128, 256, storage=2), tensor(32, 256, storage=12))
    trace.op(BACKWARD + "MmBackward0", 29, 20)
    multiply(30, tensor(32, 256, storage=13), tensor(256, 128, storage=2), of_hidden)
    multiply(40, of_hidden, tensor(128, 64, storage=1), tensor(32, 64, storage=15))
    trace.devices = [A100]
    graph = written(loaded(trace.op("ProfilerStep#1", 0, 60)).replay(WhatIf(dtype="bfloat16")), trace.folder)
    results = [stored_lists(node.payload.outputs) for node in graph.nodes if node.name == "aten::_to_copy"]
    assert [shapes for _, shapes, types in results if types == ["Tensor(float)"]] == [[[32, 64]]]


def types_in_bfloat16(trace, name):
    """Edit a matmul followed by an operator with two results and an inner one. Return their results' types."""

    def returning(*results):
        trace.nodes[-1]["outputs"] = dict(zip(("values", "shapes", "types"), zip(*results, strict=True), strict=True))

    hidden = tensor(32, 128, storage=11)
    trace.op("aten::mm", 10, 5, tensor(32, 64, storage=10), tensor(64, 128, storage=1)).launch("sgemm", 11, 14, 100)
    returning(hidden)
    trace.op(name, 20, 10, hidden).events[-1]["cat"] = "cpu_op"
    trace.launch("elementwise_kernel", 27, 114, 100)
    returning(tensor(32, 128, storage=12), tensor(128, storage=13))
    trace.op("aten::empty_like", 21, 2, hidden)
    returning(tensor(32, 128, storage=14))
    trace.devices = [A100]
    loaded(trace.op("ProfilerStep#1", 0, 40)).replay(WhatIf(dtype="bfloat16")).save(trace.folder / "edited")
    graph = read_job(trace.folder / "edited")[0]
    return [stored_lists(named(graph, operator).payload.outputs)[2] for operator in (name, "aten::empty_like")]


def test_a_batch_norm_works_in_16_bits_and_keeps_its_statistics_in_float32(trace):
    narrow, wide = "Tensor(c10::BFloat16)", "Tensor(float)"
    assert types_in_bfloat16(trace, "aten::native_batch_norm") == [[narrow, wide], [narrow]]


def test_a_layer_norm_stays_in_float32_with_all_that_it_makes(trace):
    assert types_in_bfloat16(trace, "aten::native_layer_norm") == [["Tensor(float)"] * 2, ["Tensor(float)"]]


def test_a_compiled_kernel_that_feeds_no_matmul_still_makes_float32(trace):
    assert types_in_bfloat16(trace, "triton_poi_fused_add")[0] == ["Tensor(float)"] * 2


def test_a_compiled_kernel_with_unknown_tensors_shrinks_in_16_bits_and_may_as_well_stay(trace):
    trace.op("triton_poi_fused_add", 10, 5).launch("triton_poi_fused_add", 11, 14, 1000)
    trace.events[0]["cat"] = "cpu_op"
    operands = tensor(4096, WIDTH), tensor(WIDTH, WIDTH, storage=3)
    trace.op("aten::mm", 20, 5, *operands).launch("sgemm", 21, 1014, 2000)
    trace.devices = [A100]
    result = loaded(trace.op("ProfilerStep#1", 0, 30)).replay(WhatIf(dtype="bfloat16"))
    fused = next(node.inclusive / 1000 for node in written(result, trace.folder).nodes if node.kernel)
    assert fused == pytest.approx(600, abs=5)
    assert result.step_range_us[1] - result.step_us == pytest.approx(400, abs=50)  # the rest is the matmul's


@pytest.mark.parametrize(("head_us", "is_edited"), [(500, True), (2000, False)])
def test_a_job_is_in_float8_already_only_if_much_of_its_time_is(trace, head_us, is_edited):
    def operands(dtype, storage):
        return tensor(4096, WIDTH, storage=storage, dtype=dtype), tensor(WIDTH, WIDTH, storage=storage + 1, dtype=dtype)

    for layer in range(3):
        at = 10 + 10 * layer
        trace.op("aten::mm", at, 5, *operands("c10::BFloat16", at)).launch("gemm", at + 1, 15 + MM * layer, MM)
    trace.op("aten::_scaled_mm", 50, 5, *operands("c10::Float8_e4m3fn", 50)).launch("gemm", 51, 15 + 3 * MM, head_us)
    result = loaded(trace.op("ProfilerStep#1", 0, 60)).replay(WhatIf(dtype="float8", traced_gpu="h100-sxm"))
    assert (result.step_us < result.baseline_step_us, "no_effect" in keys(result.notes)) == (is_edited, not is_edited)
    with pytest.raises(ChakraError, match="The job multiplies in float8"):
        load(trace.folder / "out" / "job").replay(WhatIf(dtype="bfloat16", traced_gpu="h100-sxm"))


def attention(trace):
    """Four sequences of 64 tokens, with two heads. The scores go into a buffer that is older than the step."""
    steps = [
        ("aten::linear", [tensor(64, 4, 16, storage=1), tensor(32, 16, storage=2)], tensor(64, 4, 32, storage=3)),
        (
            "aten::baddbmm",
            [tensor(8, 64, 64, storage=4), tensor(8, 64, 16, storage=3), tensor(8, 16, 64, storage=3)],
            tensor(8, 64, 64, storage=5),
        ),
    ]
    for index, (name, inputs, output) in enumerate(steps):
        trace.op(name, 10 + 10 * index, 5, *inputs).launch("sgemm", 11 + 10 * index, 20 + 100 * index, 100)
        trace.nodes[-1]["outputs"] = {"values": [output[0]], "shapes": [output[1]], "types": [output[2]]}
    trace.op("aten::view", 30, 1, tensor(64, 4, 32, storage=3))
    trace.op("aten::view", 32, 1, tensor(4, 2, 64, 64, storage=5))
    trace.devices = [A100]
    return loaded(trace.op("ProfilerStep#1", 0, 40))


def test_a_lasting_buffer_grows_with_the_batch(trace):
    of_four = 4 * (64 * 4 * 16 + 64 * 4 * 32 + 2 * 8 * 64 * 64)
    assert attention(trace).replay(WhatIf(batch=(4, 400))).peak_bytes == 100 * of_four + 4 * 32 * 16


def test_a_sequence_is_not_taken_for_the_batch(trace):
    with pytest.raises(ChakraError, match="as attention does with a sequence"):
        attention(trace).replay(WhatIf(batch=(64, 128)))


def test_edited_layers_are_not_edited_again(tmp_path):
    with pytest.raises(ChakraError, match="already have edited layers"):
        mlp(tmp_path).replay(WhatIf(layers=8)).job.replay(WhatIf(layers=4))


def test_a_type_that_only_the_new_gpu_has_is_edited_there(tmp_path):
    job = mlp(tmp_path)
    with pytest.raises(ChakraError, match="float8 matrices, which a100-sxm-80gb cannot"):
        job.replay(WhatIf(dtype="float8"))
    graph = written(job.replay(WhatIf(dtype="float8", gpu="h100-sxm")), tmp_path)
    dtypes = Counter(node.kernel.dtype for node in graph.nodes if node.kernel and node.kernel.family == "matmul")
    assert dtypes == {"float8": 12, "bfloat16": 3}  # the head stays


def test_the_head_stays_in_16_bits_although_its_shape_would_suit_float8(tmp_path):
    graph = written(mlp(tmp_path, classes=32_000).replay(WhatIf(dtype="float8", gpu="h100-sxm")), tmp_path)
    dtypes = [node.kernel.dtype for node in graph.nodes if node.kernel and node.kernel.family == "matmul"]
    assert dtypes == 4 * ["float8"] + 3 * ["bfloat16"] + 8 * ["float8"]


@pytest.mark.parametrize(("size", "layers_in_each"), [("16MB", [1, 1, 1, 1]), ("40", [3, 1]), (1 << 30, [4])])
def test_a_bucket_starts_with_its_last_gradient_and_the_optimizer_waits_for_all(tmp_path, size, layers_in_each):
    result = ddp(tmp_path).replay(WhatIf(bucket_size=size))
    assert bucket_sizes(written(result, tmp_path)) == [layers * WEIGHT_BYTES for layers in layers_in_each]
    exposed = result.step_us - (4 * LAYER + OUTSIDE)  # only the last all-reduce has nothing beside it
    assert exposed == pytest.approx(layers_in_each[-1] * ALL_REDUCE, rel=0.2)


def test_more_layers_fill_more_buckets_of_the_traced_size(tmp_path):
    result = ddp(tmp_path).replay(WhatIf(layers=7))
    assert bucket_sizes(written(result, tmp_path)) == [2 * WEIGHT_BYTES] * 3 + [WEIGHT_BYTES]


def test_all_reduces_that_are_not_the_gradients_buckets_grow_as_the_parameters_do(tmp_path):
    assert "buckets_unknown" not in keys(ddp(tmp_path / "whole").replay(WhatIf(layers=7)).notes)
    result = ddp(tmp_path / "partial", bucket=3).replay(WhatIf(layers=7))  # the fourth gradient is in no all-reduce
    assert sum(bucket_sizes(written(result, tmp_path))) == pytest.approx(3 * WEIGHT_BYTES * 7 / 4, rel=0.001)
    assert "buckets_unknown" in keys(result.notes)


def test_a_wait_for_work_that_is_removed_is_counted():
    first, second = (Op(name, KERNEL, on_host=False, lane=lane) for name, lane in [("gather", 20), ("gemm", 7)])
    second.links = (Link(first, STREAM_WAIT),)
    calls = [Call([first], "forward"), Call([second], "forward")]
    notes = Notes()
    rearranged(calls, calls * 2, notes)
    assert list(notes) == []
    rearranged(calls, [calls[1]] * 3, notes)
    assert [(note.key, note.count) for note in notes] == [("dependencies_removed", 3)]


def rebuilt_and_traced_step(prefix):
    """Take the typical step apart and join it again, with no edit in between."""
    run = baseline_of(load(prefix)._job).run
    step_index = run.job.steps.typical
    programs = read_programs(run, step_index, range(len(run.job.ranks)))
    notes = Notes()
    rebuilt = build_job(programs, notes, TracedStep(run.job, run.job.steps.numbers[step_index]))
    assert list(notes) == []
    return rebuilt.run.periods().of_job, run.periods(step_index).of_job


@pytest.mark.parametrize("name", ["synthetic-gpu", "captured-gloo"])
def test_a_sample_that_is_rebuilt_without_an_edit_has_its_step(tmp_path, name):
    assert convert_job(SAMPLES / name, tmp_path / "job", jobs=1).ok
    rebuilt, traced = rebuilt_and_traced_step(tmp_path / "job")
    assert rebuilt == pytest.approx(traced, rel=0.002)


def test_a_rebuilt_send_still_waits_for_its_receive(tmp_path):
    sender, receiver = (Trace(tmp_path, rank, groups={"0": range(2)}) for rank in range(2))
    sender.collective("send", 10, 20, 1000, local=1, stream=7).launch("after", 30, 1020, 500)
    receiver.launch("before", 1, 5, 900).collective("recv", 10, 905, 115, local=0, stream=7)
    loaded(sender.op("ProfilerStep#1", 0, 100), receiver.op("ProfilerStep#1", 0, 100))
    run = baseline_of(load(tmp_path / "out" / "job")._job).run
    rebuilt = build_job(read_programs(run, 0, range(2)), Notes(), TracedStep(run.job, 1)).run
    assert rebuilt.schedule().end.max() == pytest.approx(1520_000, abs=20_000)


@pytest.mark.parametrize("name", ["kineto-ddp", "kineto-cuda-graphs", "kineto-full-queue", "kineto-mi300-rccl"])
def test_a_public_trace_that_is_rebuilt_without_an_edit_has_its_step(public, tmp_path, name):
    convert_job(public / name, tmp_path / "job", jobs=1)
    rebuilt, traced = rebuilt_and_traced_step(tmp_path / "job")
    assert rebuilt == pytest.approx(traced, rel=0.002)


@pytest.mark.parametrize("edit", [{"layers": 4}, {"batch": (8, 8)}, {"microbatches": 1}, {"bucket_size": "25MB"}])
def test_an_edit_to_the_traced_value_changes_nothing(tmp_path, edit):
    result = ddp(tmp_path).replay(WhatIf(**edit))
    assert result.step_us == result.baseline_step_us
    assert "no_effect" in keys(result.notes)


@pytest.mark.parametrize(
    ("options", "edit", "cause"),
    [
        ({"layers": 1}, {"layers": 8}, "no block of operators that repeats"),
        ({"layers": 7, "widths": [512] * 3 + [WIDTH] * 4}, {"layers": 8}, "one block repeats 4 times, and another 3"),
        ({}, {"batch": (7, 14)}, r"batch of 7 cannot be followed.*\[4096, 2048\]"),
        ({}, {"bucket_size": 100}, "needs DDP's all-reduces"),
        ({}, {"layers": 8, "ranks": [0]}, "--ranks cannot go with"),
        ({"gpu": "a prototype"}, {"dtype": "bfloat16"}, "--traced-gpu"),
        ({}, {"layers": 10_000, "microbatches": 10_000}, "the limit is 5,000,000"),
    ],
)
def test_a_model_that_cannot_be_edited_is_refused_with_the_cause(tmp_path, options, edit, cause):
    with pytest.raises(ChakraError, match=cause):
        mlp(tmp_path, **options).replay(WhatIf(**edit))


def test_without_shapes_layers_are_found_and_a_batch_is_refused(tmp_path):
    Mlp(tmp_path / "traces").trace.write()[1].unlink()
    assert convert_job(tmp_path / "traces", tmp_path / "job", jobs=1).ok
    job = load(tmp_path / "job")
    with pytest.raises(ChakraError, match="record_shapes=True"):
        job.replay(WhatIf(batch=(4096, 8192)))
    result = job.replay(WhatIf(layers=6))
    assert result.step_us == pytest.approx(6 * LAYER + OUTSIDE, abs=20)
    assert result.peak_bytes is None and "memory_unknown" in keys(result.notes)


@pytest.mark.parametrize(
    "edit",
    [
        {"ranks": [0, "1"]},
        {"layers": 0},
        {"layers": True},
        {"microbatches": 1.5},
        {"batch": 8},
        {"dtype": "int4"},
        {"bucket_size": "big"},
    ],
)
def test_a_bad_value_names_its_field(edit):
    with pytest.raises(ChakraError, match=next(iter(edit))):
        WhatIf(**edit)


@pytest.mark.parametrize(
    ("sequence", "count"),
    [("e" + "nanm" * 5 + "nh", 5), ("e" + "cbrcbar" * 4 + "h", 4), ("abcdef", None), ("abcdeabfghab", None)],
)
def test_the_block_is_the_whole_layer_and_no_half_of_it(sequence, count):
    repeat = best_repeat(sequence, range(len(sequence)), lambda _: True)
    assert (repeat and repeat.count) == count


@pytest.mark.parametrize(
    ("traced", "edit", "changed"),
    [
        (Job(stages=(3, 3)), {"layers": 10}, {"stages": (5, 5)}),
        (Job(stages=(5,), sharded=True, microbatches=2), {"layers": 9}, {"stages": (9,)}),
        (Job(stages=(3, 3)), {"microbatches": 9}, {"microbatches": 9}),
        (Job(stages=(2, 2, 2), data=1), {"microbatches": 2}, {"microbatches": 2}),
    ],
)
def test_an_edit_gives_the_generators_run_of_the_changed_job(tmp_path, traced, edit, changed):
    result = load(generated(tmp_path / "traced", traced)).replay(WhatIf(**edit))
    truth = generated(tmp_path / "changed", replace(traced, **changed))
    assert result.step_us == pytest.approx(load(truth).replay().step_us, rel=0.04)
    kinds = [
        Counter(node.comm.kind for node in graph.nodes if node.comm)
        for graph in (written(result, tmp_path), read_job(truth)[0])
    ]
    assert kinds[0] == kinds[1]


def test_an_embedding_and_a_head_of_one_shape_are_no_part_of_two_layers():
    parameters = "E" + "qkvoabc" * 2 + "E"
    layers = best_repeat(parameters, range(16), lambda repeat: repeat.keeps_its_order(parameters), count=2)
    assert sorted(layers.shared) == sorted("qkvoabc")
    assert not Repeat((0, 8), Counter("Eqkvoabc")).keeps_its_order(parameters)


@pytest.mark.parametrize(
    ("sequence", "anchors", "extent"),
    [
        ("EEabcabcabcH", (4, 7, 10), range(2, 11)),
        ("EabcabcabcHH", (1, 4, 7), range(1, 10)),
        ("aabcabcH", (3, 6), range(1, 7)),
    ],
)
def test_a_repeat_reaches_as_far_as_the_items_of_its_first_and_last_turn(sequence, anchors, extent):
    assert Repeat(anchors, Counter("abc")).extent(sequence, range(len(sequence))) == extent


def test_only_ranks_with_the_same_times_are_edited_as_one(tmp_path):
    ranks = [Mlp(tmp_path, bucket=2, rank=rank) for rank in range(2)]
    assert first_of_like_ranks(loaded(*(mlp.trace for mlp in ranks))._baseline.run, lambda _: None) == [0, 0]
    last_kernel = [event for event in ranks[1].trace.events if event["cat"] == "kernel"][-1]
    last_kernel["dur"] += 1000
    job = loaded(*(mlp.trace for mlp in ranks))
    assert first_of_like_ranks(job._baseline.run, lambda _: None) == [0, 1]
    quick, slow = job.replay(WhatIf(layers=6)).ranks
    assert slow.simulated_us - quick.simulated_us == pytest.approx(1000, abs=20)


def test_replicas_that_are_edited_as_one_keep_their_own_groups_and_peers(tmp_path):
    def partners(prefix):
        return {
            rank: (graph.info.rank, {(node.comm.group, node.comm.peer) for node in graph.nodes if node.comm})
            for rank, graph in read_job(prefix).items()
        }

    assert convert_job(SAMPLES / "synthetic-gpu", tmp_path / "job", jobs=1).ok
    load(tmp_path / "job").scale(24).save(tmp_path / "wide")
    wide = load(tmp_path / "wide")
    assert len(set(first_of_like_ranks(wide._baseline.run, lambda _: None))) == 8  # as were traced
    wide.replay(WhatIf(layers=9, microbatches=6)).save(tmp_path / "edited")
    assert check_job(tmp_path / "edited").faults == []
    assert partners(tmp_path / "edited") == partners(tmp_path / "wide")


def test_scale_and_sweep_take_the_same_edits(tmp_path):
    ddp(tmp_path)
    prefix = tmp_path / "out" / "job"
    flags = "--layers=8", "--bucket-size=100MB", "--gpu=h100-sxm"
    scaled = chakra_json("scale", prefix, "--ranks=8", *flags)
    assert chakra_json("sweep", prefix, "--ranks=8", *flags)["points"][0]["step_us"] == scaled["step_us"]
    assert scaled["changes"][:2] == ["8 layers", "gradient buckets of 100 MB"]
    assert "FROM:TO" in chakra("replay", prefix, "--batch=8", status=2)


def test_megatrons_forty_layers_become_eighty(public, tmp_path):
    assert convert_job(public / "megatron-tp8", tmp_path / "job").ok
    graph = written(load(tmp_path / "job").replay(WhatIf(layers=80)), tmp_path)
    assert sum(node.name.startswith("ncclDevKernel_AllReduce") for node in graph.nodes) == 84 + 2 * 40


@pytest.mark.parametrize("size", ["0.1MB", "0.01MB"])
def test_buckets_edited_twice_are_buckets_edited_once(tmp_path, size):
    """The sample was traced with buckets of 0.1 MB, so that size must give the measured step back."""
    assert convert_job(SAMPLES / "captured-gloo", tmp_path / "job", jobs=1).ok
    job = load(tmp_path / "job")
    job.replay(WhatIf(bucket_size="100MB")).save(tmp_path / "large" / "job")
    in_turn = load(tmp_path / "large" / "job").replay(WhatIf(bucket_size=size))
    assert in_turn.step_us == pytest.approx(job.replay(WhatIf(bucket_size=size)).step_us, rel=0.002)


def test_new_buckets_of_a_real_job_carry_all_its_gradients(public, tmp_path):
    """ResNet-50 has 25,557,032 parameters in float32. Its all-reduces are launched outside any operator of c10d."""
    assert convert_job(public / "kineto-ddp", tmp_path / "job", jobs=1).ok
    graph = written(load(tmp_path / "job").replay(WhatIf(bucket_size="100MB")), tmp_path)
    assert max(bucket_sizes(graph)) == 4 * 25_557_032


@pytest.mark.parametrize(
    "value",
    [
        [],
        [True, None, "<None>", "True"],
        [[1, 2], "Tensor(float)", -1e-8, 1 << 70],
        ["it's", 'a "b"', "\n", "é", (1, 2)],
    ],
)
def test_an_operators_arguments_are_read_as_python_wrote_them(value):
    assert python_literal_list(repr(value)) == value


def test_runs_of_a_whole_model_are_not_taken_for_its_layers(tmp_path):
    """A diffusion model of five and five unlike blocks runs four times."""
    trace = Trace(tmp_path, world=1)
    for index, heads in enumerate(4 * ([8] * 5 + [16] * 5)):
        at = 100 * index + 10
        if index % 10 == 0:  # each run starts with its time step's embedding
            trace.op("aten::embedding", at - 8, 4)
        inputs = [tensor(1, heads, 128, 64, storage=storage) for storage in (1, 2, 3)]
        trace.op("aten::_scaled_dot_product_flash_attention", at, 10, *inputs).launch("flash_fwd", at + 2, at + 9, 50)
        trace.op("aten::mm", at + 20, 10, tensor(128, heads), tensor(heads, 64)).launch("sgemm", at + 22, at + 60, 30)
    trace.op("ProfilerStep#1", 0, 4100)
    with pytest.raises(ChakraError, match="block of 10 attentions 4 times"):
        loaded(trace).replay(WhatIf(layers=20))
