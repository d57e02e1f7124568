import itertools
import json
from dataclasses import replace

import pytest
from helpers import chakra, chakra_json, comms, generated, read_job
from hypothesis import given, settings
from hypothesis import strategies as st

from chakra_tools import ChakraError, WhatIf, check_job, convert_job, load
from chakra_tools.planning.balance import balance
from chakra_tools.planning.units import Unit
from sample_traces.generator import Hardware, Job, Style, run, write_traces

STEADY = Hardware(jitter=0)


@pytest.mark.parametrize("sharded", [False, True])
def test_more_replicas_predict_the_wider_run(tmp_path, sharded):
    job = Job(stages=(2, 1), microbatches=1, tokens=2048, sharded=sharded)
    prefix, wider = generated(tmp_path, job, STEADY), replace(job, data=8)
    ranks = chakra_json("scale", prefix, "--ranks", 32, "-o", tmp_path / "wide")["ranks"]
    assert max(r["simulated_us"] for r in ranks) == pytest.approx(
        max(m.duration for m in run(wider, STEADY)) / 1000, rel=0.008
    )
    assert max(r["change"] for r in ranks) > 0.04
    assert check_job(tmp_path / "wide").ok
    assert sorted(map(len, json.loads((tmp_path / "wide.groups.json").read_text()).values())) == [2] * 16 + [8] * 4 + [
        32
    ]
    before, after = read_job(prefix)[0], read_job(tmp_path / "wide")
    gathered = [
        [n.comm.simulated.comm_size for n in comms(g) if n.comm.kind == "all_gather"] for g in (before, after[0])
    ]
    assert [size // 4 for size in gathered[0]] == gathered[1] and bool(gathered[0]) == sharded
    assert {node.comm.peer for node in comms(after[8])} == {-1, 10}


def without_descriptions(folder, job):
    write_traces(job, run(job), folder / "t")
    for path in (folder / "t").iterdir():
        text = path.read_text()
        for kind in ("TENSOR", "DATA", "PIPELINE"):
            text = text.replace(f"{kind}_PARALLEL_GROUP", "undefined")
        path.write_text(text)
    convert_job(folder / "t", folder / "job")
    return folder / "job"


def test_groups_are_told_by_their_calls_and_a_name_settles_the_rest(tmp_path):
    plain = without_descriptions(tmp_path / "a", Job(stages=(1,), microbatches=1))
    assert "those named 5, 0, 6" in chakra("scale", plain, "--ranks", 8, "-o", tmp_path / "w1")
    experts = without_descriptions(tmp_path / "b", Job(stages=(1,), microbatches=1, experts=True))
    args = "scale", experts, "--ranks", 8, "-o", tmp_path / "w2"
    assert "--data-parallel-group" in chakra(*args, status=1)
    assert "tensor parallel" in chakra(*args[:4], "--data-parallel-group", "1")
    chakra(*args, "--data-parallel-group", "5")
    assert check_job(tmp_path / "w2").ok


def test_scale_refuses_with_the_reason(sample, tmp_path):
    assert "multiple of 4" in chakra("scale", sample, "--ranks", 10, "-o", tmp_path / "w", status=1)
    only_tensor = without_descriptions(tmp_path, Job(tensor=4, data=1, stages=(1,), microbatches=1))
    assert "traced GPU is unknown" in chakra("scale", only_tensor, "--ranks", 8, "-o", tmp_path / "w", status=1)
    assert not list(tmp_path.glob("w*"))


@pytest.mark.parametrize("style", [Style(), Style(host_trace=False)], ids=["both", "kineto"])
def test_a_unit_has_its_forward_and_backward_time_and_its_weights_once(tmp_path, style):
    job = Job(tensor=1, data=2, stages=(3,), microbatches=2)
    prefix = generated(tmp_path, job, STEADY, style)
    result = chakra_json("balance", prefix, "--units", r"^layer \d", "--ranks", 2)
    computing = [w for w in run(job, STEADY)[0].work if w.name == "gemm_bf16"]
    matmul_us = sum(work.length for work in computing) / 3 / 1000
    assert [(unit["name"], unit["bytes"]) for unit in result["units"]] == [
        (f"layer {n}", 2 * 2 * 2048 * 8192) for n in range(3)
    ]
    assert all(matmul_us < unit["time_us"] < 1.2 * matmul_us for unit in result["units"])
    assert "greedy runs" in chakra("balance", prefix, "--units", "aten::linear", "--ranks", 2)
    assert "'layer 0' fits nowhere" in chakra(
        "balance", prefix, "--units", "^layer", "--ranks", 9, "--memory", "50MB", status=1
    )


def test_the_search_lowers_the_peak_at_no_cost_in_time():
    units = [Unit("a", 10, 100), Unit("b", 10.1, 1), Unit("c", 5.05, 100), Unit("d", 5, 1)]
    result = balance(units, 2, None, 0.02)
    assert (result.greedy.peak_bytes, result.balanced.peak_bytes) == (200, 101)
    assert 1 < result.greedy_runs <= 8


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), min_size=1, max_size=6),
    st.integers(1, 3),
    st.integers(1, 50),
)
def test_balance_agrees_with_brute_force_or_says_that_greedy_may_miss(sizes, ranks, memory):
    units = [Unit(str(place), time, size) for place, (time, size) in enumerate(sizes)]
    feasible = any(
        all(sum(u.bytes for u, at in zip(units, places, strict=True) if at == rank) <= memory for rank in range(ranks))
        for places in itertools.product(range(ranks), repeat=len(units))
    )
    try:
        result = balance(units, ranks, memory, 0.02)
    except ChakraError as error:
        assert not feasible or "greedy may miss" in str(error)
        return
    assert feasible
    assert result.balanced.peak_bytes <= result.greedy.peak_bytes <= memory
    assert result.balanced.busiest_us <= result.greedy.busiest_us * 1.02
    assert sorted(name for rank in result.balanced.ranks for name in rank.units) == [unit.name for unit in units]


@pytest.mark.parametrize(("gpu", "ranks"), [("h100-sxm", 512), ("b200", 512), ("a100-sxm-80gb", 16)])
def test_more_bandwidth_between_nodes_is_never_slower(sample, gpu, ranks):
    """Past 100 GB/s the links within a node bound the gradients' all-reduce, which runs beside tensor parallelism."""
    known = WhatIf(gpu=gpu, traced_gpu="a100-sxm-80gb")
    points = load(sample).sweep(known, ranks=[ranks], inter_node_bandwidth=[50, 70, 100, 150, 400, 1000]).points
    steps_us = [point.step_us for point in points]
    assert steps_us == sorted(steps_us, reverse=True)
