"""What must hold of every prediction: nothing faster gives a slower step, and changes compose."""

import contextlib
import os
from itertools import pairwise
from pathlib import Path

import pytest
from helpers import A100, Trace, generated, gpu_file, keys, loaded, tensor
from hypothesis import given, settings
from hypothesis import strategies as st

from chakra_tools import ChakraError, WhatIf, convert_job, load
from sample_traces.generator import Hardware, Job

FOLDER = os.environ.get("CHAKRA_PUBLIC_TRACES")
CASES = sorted(path.parent.name for path in Path(FOLDER).glob("*/device.0.json.gz")) if FOLDER else ["all"]
GPUS = ["v100-sxm2", "a100-sxm-40gb", "a100-sxm-80gb", "h100-sxm", "h200", "b200"]  # each outdoes the one before
JOBS = st.builds(
    Job,
    tensor=st.integers(1, 2),
    stages=st.sampled_from([(1,), (2,), (1, 2)]),
    microbatches=st.integers(1, 2),
    steps=st.integers(1, 4),
    tokens=st.sampled_from([64, 4096]),
    sharded=st.booleans(),
    host_syncs=st.booleans(),
)
MACHINES = st.builds(Hardware, jitter=st.sampled_from([0.05, 0.4]), seed=st.integers(0, 99))


def step(job, **changes):
    return job.replay(WhatIf(**changes)).step_us


def assert_never_slower(steps_us):
    for slow, fast in pairwise(steps_us):
        assert fast <= slow + 0.05, steps_us


def assert_faster_is_never_slower(job, **known):
    for part in ("gpu_speed", "host_speed", "network_speed"):
        assert_never_slower([step(job, **{part: speed}) for speed in (0.5, 1, 3, 1000)])
    on_gpus = []
    for gpu in GPUS:
        with contextlib.suppress(ChakraError):  # an old GPU may lack the job's dtype
            on_gpus.append(step(job, gpu=gpu, **known))
    assert len(on_gpus) >= 3
    assert_never_slower(on_gpus)
    assert_never_slower([step(job, gpus_per_node=1, inter_node_bandwidth=gbs, **known) for gbs in (1, 12.5, 100)])
    assert_never_slower([step(job, intra_node_bandwidth=gbs, **known) for gbs in (10, 300, 900)])


def saved(result, folder):
    prefix = folder / f"prediction{len(list(folder.glob('prediction*')))}" / "job"
    result.save(prefix)
    return load(prefix)


def assert_changes_compose(job, folder, **known):
    for first, second in (
        ({"gpu_speed": 2}, {"host_speed": 3, "network_speed": 0.5}),
        ({"gpu": "b200"}, {"gpu": "h100-sxm"}),
        ({"gpus_per_node": 1, "inter_node_bandwidth": 5}, {"inter_node_bandwidth": 50}),
        ({"network_speed": 3}, {"gpus_per_node": 1, "inter_node_bandwidth": 5}),
        ({"intra_node_bandwidth": 20}, {"gpu": "h200"}),
    ):
        between = saved(job.replay(WhatIf(**first, **known)), folder)
        assert step(between, **second, **known) == pytest.approx(step(job, **first | second, **known), rel=0.01)


@settings(max_examples=12)
@given(JOBS, MACHINES)
def test_the_laws_hold_for_generated_jobs(tmp_path_factory, program, machine):
    folder = tmp_path_factory.mktemp("physics")
    job = load(generated(folder, program, machine))
    assert_faster_is_never_slower(job, traced_gpu="a100-sxm-80gb")
    assert_changes_compose(job, folder, traced_gpu="a100-sxm-80gb")


@pytest.mark.parametrize("case", CASES)
def test_the_laws_hold_for_public_traces(public, tmp_path, case):
    assert convert_job(public / case, tmp_path / "job", jobs=1).ok
    job = load(tmp_path / "job")
    known = {} if job.report().limits else {"traced_gpu": "a100-sxm-80gb"}
    assert_faster_is_never_slower(job, **known)
    assert_changes_compose(job, tmp_path, **known)


def slow_all_reduce(folder):
    """Two of two ranks reduce 4 MB in 5,000 us, which is about a hundred times what their link needs."""
    traces = [Trace(folder / "t", rank, groups={"0": (0, 1)}, devices=[A100]) for rank in (0, 1)]
    for trace in traces:
        trace.op("autograd::engine::evaluate_function: Sum", 0, 90).launch("mul", 1, 10, 80)
        trace.collective("allreduce", 10, 100, 5000, tensor(1_000_000))
    return loaded(*traces)


def test_a_slow_collective_does_not_speed_up_by_leaving_its_node(tmp_path):
    job = slow_all_reduce(tmp_path)
    assert step(job, gpus_per_node=1, inter_node_bandwidth=12.5) == pytest.approx(step(job), abs=0.01)


def test_scaling_twice_is_scaling_once(tmp_path):
    job = slow_all_reduce(tmp_path)
    slow = WhatIf(inter_node_bandwidth=0.05)
    twice = saved(job.scale(16, slow), tmp_path).scale(32).prediction
    assert twice.step_us == pytest.approx(job.scale(32, slow).prediction.step_us, rel=0.001)


def test_ranks_that_were_moved_are_not_moved_again(sample, tmp_path):
    job = load(sample)
    known = {"traced_gpu": "a100-sxm-80gb"}
    between = saved(job.replay(WhatIf(gpu="h100-sxm", ranks=range(7), **known)), tmp_path)
    assert step(between, gpu="h100-sxm") == pytest.approx(step(job, gpu="h100-sxm", **known), rel=0.002)
    assert "traced_gpu_recorded" in keys(between.replay(WhatIf(gpu="h100-sxm", **known)).notes)


def test_a_gpu_file_with_its_own_efficiency_is_taken_at_its_word(tmp_path):
    """It has twice an H100's peak, and attains a tenth of it: 200 TFLOP/s, against the traced GPU's 75."""
    operand = tensor(16384, 16384, dtype="c10::BFloat16", size=2)
    job = loaded(Trace(tmp_path / "t", world=1).op("aten::mm", 0, 5, operand, operand).launch("gemm", 1, 3, 120_000))
    capped = gpu_file(tmp_path, "capped", tflops=2000, bandwidth=9000, attained={"bfloat16": 0.1})
    assert step(job, traced_gpu=gpu_file(tmp_path, "old"), gpu=capped) == pytest.approx(45_000, rel=0.001)
