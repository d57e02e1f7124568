"""`scale` of a job that has no data-parallel group, the what-ifs that it takes, and the host's pauses."""

import pytest

from chakra_tools import ChakraError, WhatIf, check_job, load
from tests.helpers import Trace, chakra_json, keys, loaded, step, tensor

BACKWARD = "autograd::engine::evaluate_function: "
LINKS = {"gpus_per_node": 1, "intra_node_bandwidth": 300, "inter_node_bandwidth": 10, "inter_node_latency": 0}
MIB = 1 << 20


def one_gpu(folder, gradients_mib, microbatches=1, then=None, updates=True):
    """Forward takes 1 ms, each gradient's kernel 10 ms, and the optimizer 1 ms. `then` has another pass's gradients."""
    trace = Trace(folder, world=1)
    at = 10
    busy_until = 15

    def kernel(name, length_us):
        nonlocal at, busy_until
        trace.op(name, at + 1, 6).launch(f"{name} kernel", at + 2, busy_until, length_us)
        at += 10
        busy_until += length_us

    for sizes in [gradients_mib, *([then] if then else [])] * microbatches:
        kernel("aten::mm", 1000)
        for size in sizes:
            trace.op(f"{BACKWARD}MmBackward0", at, 9)
            kernel("aten::mm", 10_000)
            trace.op(f"{BACKWARD}torch::autograd::AccumulateGrad", at, 9)
            trace.op("torch::autograd::AccumulateGrad", at + 1, 6, *([tensor(size * MIB // 4)] if size else []))
            at += 10
    if gradients_mib and updates:
        trace.op("Optimizer.step#SGD.step", at, 9)
        kernel("aten::add_", 1000)
    trace.call("cudaDeviceSynchronize", at, busy_until - at + 1)
    trace.op("ProfilerStep#1", 0, busy_until + 5)
    return loaded(trace)


def test_replicas_of_an_inference_job_are_independent(tmp_path):
    job = one_gpu(tmp_path, [])
    wider = job.scale(64, WhatIf(**LINKS))
    assert wider.prediction.step_us == step(job)
    assert "one_replica" in keys(wider.prediction.notes)
    assert wider.traffic().pairs == []


@pytest.mark.parametrize("microbatches", [1, 2])
def test_replicas_of_a_training_job_reduce_its_gradients_in_buckets(paper_network, tmp_path, microbatches):
    job = one_gpu(tmp_path, [30, 10, 20], microbatches)
    wider = job.scale(2, WhatIf(**LINKS))
    bucket_us = 30 * MIB / 9500
    # The first bucket is hidden behind backward. At worst it is not.
    assert wider.prediction.step_us - step(job) == pytest.approx(bucket_us, abs=60)
    hidden = next(doubt for doubt in wider.prediction.doubts if doubt.cause == "gradients")
    assert hidden.high_us - wider.prediction.step_us == pytest.approx(bucket_us, abs=60)

    wider.save(tmp_path / "wider")
    assert check_job(tmp_path / "wider").ok
    written = load(tmp_path / "wider")
    assert step(written) == pytest.approx(wider.prediction.step_us, 1e-4)
    assert [pair.bytes for pair in written.traffic().pairs] == [60 * MIB] * 2
    assert written.scale(4).prediction.step_us == pytest.approx(job.scale(4, WhatIf(**LINKS)).prediction.step_us, 1e-3)


@pytest.mark.parametrize(
    ("gradients", "options", "buckets"),
    [
        ([2, 10, 20, 3], {}, [2, 30, 3]),  # the first bucket is full at 1 MiB, and the others at 25
        ([2, 10, 20, 3], {"microbatches": 3}, [2, 30, 3]),
        ([2, 10, 20, 3], {"updates": False}, [2, 30, 3]),
        ([30, 30], {}, [30, 30]),
        ([2, 30], {"then": [40]}, [2, 30, 40]),
        ([2, 30], {"then": [40], "microbatches": 2}, [2, 30, 40]),
    ],
)
def test_each_gradient_is_reduced_once_in_ddps_buckets(paper_network, tmp_path, gradients, options, buckets):
    job = one_gpu(tmp_path, gradients, **options)
    wider = job.scale(2, WhatIf(**LINKS))
    assert [size / MIB for size in wider.collectives().query("rank == 0").bytes] == buckets
    assert "gradients_at_the_end" not in keys(wider.prediction.notes)
    if options.get("updates", True):
        assert wider.prediction.step_us - step(job) == pytest.approx(buckets[-1] * MIB / 9500, abs=60)


def test_a_bucket_is_reduced_once_its_last_gradient_is_computed(paper_network, tmp_path):
    job = one_gpu(tmp_path, [2, 10, 20, 3])
    job.scale(2, WhatIf(**LINKS)).save(tmp_path / "wider")
    nodes = load(tmp_path / "wider").nodes().query("rank == 0 and not on_host").sort_values("start_us")
    reductions, products = (nodes[nodes.name.str.contains(name)] for name in ("all_reduce", "aten::mm"))
    computed_us = (products.start_us + products.duration_us).tolist()
    assert reductions.start_us.tolist() == pytest.approx([computed_us[index] for index in (1, 3, 4)], abs=30)


def test_without_an_optimizer_the_next_step_waits_for_the_last_bucket(paper_network, tmp_path):
    job = one_gpu(tmp_path, [95], updates=False)
    assert job.scale(2, WhatIf(**LINKS)).prediction.step_us - step(job) == pytest.approx(95 * MIB / 9500, abs=60)


def test_gradients_of_unknown_size_cannot_be_reduced(tmp_path):
    with pytest.raises(ChakraError, match="neither its gradients nor its weights"):
        one_gpu(tmp_path, [None]).scale(2)


def test_a_sweep_adds_the_all_reduce_only_beyond_one_replica(paper_network, tmp_path):
    job = one_gpu(tmp_path, [95])
    one, two = job.sweep(WhatIf(**LINKS), ranks=[1, 2]).points
    assert one.step_us == step(job)
    assert two.scaling_efficiency == pytest.approx(one.step_us / (one.step_us + 95 * MIB / 9500), 5e-3)


def test_scale_and_sweep_take_the_what_ifs_of_replay(sample):
    flags = "--gpu-speed", 2, "--op-speed", "mm=3", "--network-speed", 0.5, "--no-host-syncs", "--host-speed", 2
    replayed = chakra_json("replay", sample, *flags, "--graph-launch", "forward")["step_us"]
    assert chakra_json("scale", sample, "--ranks", 8, *flags, "--graph-launch", "forward")["step_us"] == replayed
    assert chakra_json("sweep", sample, *flags, "--graph-launch", "forward")["points"][0]["step_us"] == replayed
    slow_rank = chakra_json("replay", sample, "--gpu-speed", 0.5, "--ranks", 3)["step_us"]
    assert chakra_json("scale", sample, "--ranks", 8, "--gpu-speed", 0.5, "--on-ranks", 3)["step_us"] == slow_rank


def test_a_one_off_pause_of_the_host_can_be_taken_out(tmp_path):
    trace = Trace(tmp_path, world=1).op("ProfilerStep#1", 0, 51_000)
    for number in range(40):
        trace.op("aten::empty", 10 + 20 * number, 10)
    job = loaded(trace.op("aten::empty", 900, 50_000))
    result = job.replay(WhatIf(no_host_pauses=True))
    assert (result.baseline_step_us, result.step_us) == pytest.approx((51_000, 1000))
    assert "no_effect" not in keys(result.notes)
    assert step(job, no_host_pauses=True, host_speed=2) == pytest.approx(500)


def test_the_profiler_goes_before_the_all_reduce_is_added(paper_network, tmp_path):
    job = one_gpu(tmp_path, [30, 10, 20])
    unprofiled = WhatIf(step_time_us=step(job) - 10, **LINKS)
    at_once = job.scale(2, unprofiled).prediction
    assert at_once.unprofiled_step_us == pytest.approx(step(job, step_time_us=step(job) - 10))
    assert at_once.step_us - at_once.unprofiled_step_us == pytest.approx(30 * MIB / 9500, abs=60)
