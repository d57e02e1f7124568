"""Other GPUs and networks. The GPUs here are made up, with flat curves, so that times can be worked out on paper."""

import csv
import json

import pytest
from helpers import Trace, chakra, chakra_json, generated, gpu_file, keys, loaded, tensor, windows

from chakra_tools import ChakraError, Cluster, WhatIf, check_job, load
from chakra_tools.hardware.collective_time import Network, Placement, collective_time
from sample_traces.generator import Job

pytestmark = pytest.mark.usefixtures("paper_network")
A100 = {"id": 0, "name": "NVIDIA A100-SXM4-80GB", "numSms": 108, "computeMajor": 8, "computeMinor": 0}
MB = 250_000  # floats


def one_kernel(folder, name, *inputs, operator="aten::mm", cat="kernel", devices=(), **args):
    """It starts at 10, and takes 10,000."""
    trace = Trace(folder / "t", world=1, devices=devices).op(operator, 0, 10, *inputs)
    trace.work(name, 10, 10_000, trace.call("cudaLaunchKernel", 2, 2), cat=cat)["args"].update(args)
    return loaded(trace)


def square(dtype="c10::BFloat16"):
    return tensor(8192, 8192, dtype=dtype, size=2)


def kernel_after(job, folder, **new):
    (window,) = windows(job, traced_gpu=gpu_file(folder, "old"), gpu=gpu_file(folder, "new", **new))
    return window - 10


def test_a_large_matmul_goes_with_the_flops_of_its_type(tmp_path):
    job = one_kernel(tmp_path, "gemm", square(), square())
    assert kernel_after(job, tmp_path, tflops=400, bandwidth=4000) == pytest.approx(2500, abs=1)
    assert kernel_after(job, tmp_path, bandwidth=4000) == pytest.approx(10_000, rel=0.001)


def test_a_thin_matmul_and_an_addition_go_with_the_memory(tmp_path):
    thin = one_kernel(tmp_path / "a", "gemm", tensor(1, 8192, dtype="c10::BFloat16", size=2), square())
    addition = one_kernel(tmp_path / "b", "elementwise_kernel", square(), square(), operator="aten::add")
    for job in (thin, addition):
        assert kernel_after(job, tmp_path, bandwidth=2000) == pytest.approx(5000, rel=0.001)
        assert kernel_after(job, tmp_path, tflops=400) == pytest.approx(10_000, rel=0.001)


def test_without_shapes_the_name_and_the_grid_decide(tmp_path):
    faster = {"tflops": 400, "bandwidth": 2000}
    times = [
        kernel_after(one_kernel(tmp_path / name, name, operator="my::op", grid=[grid, 1, 1]), tmp_path, **faster)
        for name, grid in (("bf16_gemm", 500), ("mystery", 500), ("narrow", 99))
    ]
    assert times == pytest.approx([2500, 5000, 10_000], abs=1)


def test_only_a_host_copy_s_time_on_the_wire_changes(tmp_path):
    """At 80% of 31 GB/s, 124 MB take 5,000."""
    job = one_kernel(tmp_path, "Memcpy HtoD", operator="aten::copy_", cat="gpu_memcpy", bytes=124_000_000)
    assert kernel_after(job, tmp_path, bandwidth=9000, host_link=62) == pytest.approx(7500)


def test_the_ways_are_told_and_widen_the_range(tmp_path):
    old, new = gpu_file(tmp_path, "old"), gpu_file(tmp_path, "new", 200, 2000)
    costed, named = (
        one_kernel(tmp_path / name, "bf16_gemm", *inputs).replay(WhatIf(gpu=new, traced_gpu=old))
        for name, inputs in (("a", (square(), square())), ("b", ()))
    )
    assert (costed.modelled_by, named.modelled_by) == ({"flops": 1}, {"name": 1})
    assert named.step_range_us[0] < costed.step_range_us[0] < 5000 < costed.step_range_us[1] < named.step_range_us[1]


def test_the_traced_gpu_comes_from_the_trace_and_a_prediction_records_its_own(tmp_path):
    job = one_kernel(tmp_path, "gemm", square(), square(), devices=[A100])
    assert windows(job, gpu="a100-sxm-80gb") == [10_010]
    job.replay(WhatIf(gpu="NVIDIA H100 80GB HBM3")).save(tmp_path / "h100")
    assert 3000 < windows(load(tmp_path / "h100"))[0] < 4500
    assert windows(load(tmp_path / "h100"), gpu="a100-sxm-80gb") == pytest.approx([10_010], abs=1)
    assert json.loads((tmp_path / "h100.system.json").read_text())["local-mem-bw"] == 3350


def test_what_cannot_be_known_or_run_is_an_error(tmp_path):
    prefix = one_kernel(tmp_path, "gemm", square(), square()).prefix
    assert "--traced-gpu" in chakra("replay", prefix, "--gpu", "h200", status=1)
    assert "bfloat16 matrices, which t4" in chakra("replay", prefix, "--gpu", "t4", "--traced-gpu", "h200", status=1)
    assert "Did you mean h100-sxm" in chakra("replay", prefix, "--gpu", "h100-smx", status=1)
    (tmp_path / "bad.json").write_text('{"name": "x", "sms": 0}')
    assert "bad.json is no GPU file" in chakra("replay", prefix, "--gpu", tmp_path / "bad.json", status=1)


def test_a_printed_gpu_is_a_gpu_file(tmp_path):
    (tmp_path / "mine.json").write_text(chakra("gpus", "h100-sxm").replace("h100-sxm", "mine"))
    job = one_kernel(tmp_path, "gemm", square(), square(), devices=[A100])
    assert windows(job, gpu=tmp_path / "mine.json") == windows(job, gpu="h100-sxm")
    assert all(gpu["sources"] and gpu["name"] in chakra("gpus") for gpu in chakra_json("gpus")["gpus"])


@pytest.mark.parametrize(
    ("kind", "size", "placement", "wire_us", "hops"),
    [
        ("all_reduce", 8e9, Placement(16, 2, 8), 1e9 / 9500, 2 * 2.8),  # an eighth on each card; half goes each way
        ("all_gather", 1e9, Placement(4, 4, 1), 3e9 / 9500, 3 * 2.8),
        ("reduce_scatter", 4e9, Placement(4, 4, 1), 3e9 / 9500, 3 * 2.8),
        ("all_to_all", 1e9, Placement(4, 4, 1), 0.75e9 / 9500, 1 + 3 * 2 / 5),  # and 2 of 5 µs for each peer
        ("send", 1e9, Placement(2, 2, 1), 1e9 / 10_000 + 1e9 / 190_000, 1),  # it is staged, and then sent
    ],
)
def test_between_nodes_bandwidth_and_latency_count_apart(kind, size, placement, wire_us, hops):
    near, far = (
        collective_time(Network("a100", 8, 300, 10, latency), kind, size, placement).total() for latency in (0, 100)
    )
    assert near == pytest.approx(wire_us, rel=5e-4)
    assert far - near == pytest.approx(100 * hops, abs=0.5)


@pytest.mark.parametrize(
    ("kind", "size", "latency_us"),
    [
        ("reduce_scatter", 8, 15 * 2.7 + 112 * 0.6),  # a ring of 15 hops between nodes and 112 within them, by LL
        ("reduce_scatter", 5e7, 15 * 4 + 112 * 1.9),  # by LL128
        ("reduce_scatter", 5e9, 15 * 14 + 112 * 3.4),  # by the simple protocol
        ("all_reduce", 8, 2 * (4 * 5 + 7 * 0.6)),  # up and down a tree of 16 nodes, and a chain within each
    ],
)
def test_nccl_chooses_its_protocol_and_algorithm_by_size(kind, size, latency_us):
    time = collective_time(Network("h100", 8, 450, 50), kind, size, Placement(128, 16, 8))
    assert time.latency == pytest.approx(latency_us)


def test_a_ring_through_full_nodes_is_bound_by_the_links_within_them():
    time = collective_time(Network("h100", 8, 450, 100), "reduce_scatter", 16e9, Placement(16, 2, 8))
    assert time.total() == pytest.approx(15e9 / (450e3 * 0.75) + 14 + 14 * 3.4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attained": 68}, "is 68, but it is a share"),
        ({"sustained": 85}, "sustained is 85"),
        ({"tflops": {"bfloat": 100}}, "the key 'bfloat'"),
        ({"tflops": {"bf16": 100, "bfloat16": 200}}, "two figures for bfloat16"),
        ({"link": "3 furlongs"}, "furlongs"),
    ],
)
def test_a_gpu_file_that_would_give_a_wrong_step_is_refused(tmp_path, changes, cause):
    (tmp_path / "mine.json").write_text(json.dumps(json.loads(chakra("gpus", "h200")) | changes))
    message = chakra("gpus", tmp_path / "mine.json", status=1)
    assert cause in message and "mine.json" in message


def test_a_gpu_file_takes_the_usual_names_and_units(tmp_path):
    fields = {"name": "mine", "sms": 1, "memory_gb": 8, "memory_bandwidth": "3TB/s", "link": "800Gb/s"}
    (tmp_path / "mine.json").write_text(json.dumps(fields | {"tflops": {"BF16": 10, "fp8": 20}, "attained": 0.5}))
    gpu = json.loads(chakra("gpus", tmp_path / "mine.json"))
    assert (gpu["memory_bandwidth"], gpu["link"]) == (3000, 100)
    assert (gpu["tflops"], gpu["attained"]) == ({"bfloat16": 10, "float8": 20}, {"bfloat16": 0.5, "float8": 0.5})


def reducing(folder, ranks=(0, 1), world=2, groups=("0",), took=5000, devices=(A100,)):
    """Each group's all-reduce of 950 MB starts at 100, on a stream of its own."""
    members = dict.fromkeys(groups, range(world))
    traces = [Trace(folder / "t", rank, world, members, devices=devices) for rank in ranks]
    for trace in traces:
        trace.op("autograd::engine::evaluate_function: Sum", 0, 90).launch("mul", 1, 10, 80)
        for place, group in enumerate(groups):
            trace.collective(
                "allreduce", 10 + 20 * place, 100, took, tensor(950 * MB), 20 + place, group=group, size=world
            )
    return loaded(*traces)


def test_a_call_that_leaves_its_node_takes_the_time_on_the_wire(tmp_path):
    job = reducing(tmp_path)
    assert windows(job, gpus_per_node=1, inter_node_bandwidth="80Gb/s", inter_node_latency=10) == [100 + 100_056] * 2
    assert windows(job, inter_node_bandwidth=10) == [5100] * 2
    assert "no_effect" in keys(job.replay(WhatIf(inter_node_bandwidth=10)).notes)
    assert windows(job, intra_node_bandwidth=150) == pytest.approx([100 + 10_000] * 2, rel=0.02)


def test_calls_on_one_link_share_it(tmp_path):
    job = reducing(tmp_path, groups=("1", "2"), took=10_000)
    assert windows(job, intra_node_bandwidth=300) == [10_100] * 2
    assert windows(job, gpus_per_node=1, inter_node_bandwidth=10) == pytest.approx([200_100] * 2, rel=0.003)


def test_a_traced_network_between_nodes_is_read_off_its_calls(tmp_path):
    """Sixteen ranks put 950 MB / 8 on each card, so 12,500 and the hops' 76 show 10 GB/s."""
    job = reducing(tmp_path, ranks=(0,), world=16, took=12_576)
    assert windows(job, inter_node_bandwidth=5) == pytest.approx([100 + 25_076], rel=0.002)


def test_a_cluster_file_gives_what_flags_do_and_flags_outrank_it(tmp_path):
    prefix, file = reducing(tmp_path).prefix, tmp_path / "cluster.json"
    file.write_text('{"gpus_per_node": 1, "inter_node_bandwidth": "40Gb/s", "inter_node_latency": 10}', "utf-8-sig")
    assert chakra_json("replay", prefix, "--cluster", file)["ranks"][0]["simulated_us"] == 200_156
    result = chakra_json("replay", prefix, "--cluster", file, "--inter-node-bandwidth", 10)
    assert result["ranks"][0]["simulated_us"] == 100_156
    file.write_text('{"gpus_per_nod": 1}')
    assert "cluster.json is no cluster file" in chakra("replay", prefix, "--cluster", file, status=1)
    with pytest.raises(ChakraError, match="--ranks"):
        load(prefix).replay(WhatIf(gpus_per_node=1, ranks=[0]))


def test_rank_zero_alone_scales_with_or_without_graphs(tmp_path):
    """2,048 nodes: a card carries 2 x 2047/2048 x 950 MB / 8, and a tree has 11 levels, up and down."""
    job, flags = reducing(tmp_path, ranks=(0,)), ("--inter-node-bandwidth", 10)
    (rank,) = chakra_json("scale", job.prefix, "--ranks", 16_384, *flags)["ranks"]
    assert rank["simulated_us"] == pytest.approx(100 + 25_000 * 2047 / 2048 + 2 * (11 * 14 + 7 * 3.4), abs=0.1)
    result = chakra_json("scale", job.prefix, "--ranks", 16, *flags, "-o", tmp_path / "wide")
    assert [rank["simulated_us"] for rank in result["ranks"]] == windows(load(tmp_path / "wide")) == [12_675.6] * 16
    assert check_job(tmp_path / "wide").ok and "wide.network.yml" in result["astra_sim_command"]
    assert "npus_count: [ 8, 2 ]\nbandwidth: [ 300.0, 10.0 ]" in (tmp_path / "wide.network.yml").read_text()


def test_a_bandwidth_that_was_not_given_is_a_doubt(tmp_path):
    prediction = reducing(tmp_path).scale(64).prediction
    assert "inter_node_bandwidth" in keys(prediction.notes) and prediction.doubts[0].cause == "bandwidth"


def test_a_part_of_a_replica_is_predicted_and_not_written(tmp_path):
    prefix = generated(tmp_path, Job(stages=(1,), microbatches=1))
    whole = chakra_json("scale", prefix, "--ranks", 16)["step_us"]
    for rank in (1, 2, 3):
        prefix.with_name(f"job.{rank}.et").unlink()
    assert chakra_json("scale", prefix, "--ranks", 16)["step_us"] == pytest.approx(whole, rel=0.03)
    assert "lacks ranks 1" in chakra("scale", prefix, "--ranks", 16, "-o", tmp_path / "wide", status=1)


def test_check_catches_a_network_file_of_another_size(tmp_path):
    job = reducing(tmp_path)
    job.scale(16).save(tmp_path / "wide")
    (fault,) = check_job(tmp_path / "wide", network=f"{job.prefix}.network.yml").faults
    assert fault.code == "network_size" and "has 2 ranks and the job has 16" in fault.text
    (tmp_path / "wide.network.yml").write_text("npus_count:\n  - 4  # of 9\n  - 2\n")
    assert "has 8 ranks" in chakra("check", tmp_path / "wide", status=1)


def test_the_network_file_lets_subgroups_feel_the_slow_link(tmp_path):
    """Ranks 0, 2, 4, 6 differ in the first dimension of 4 x 2, and agree in that of 2 x 4."""
    prefix = generated(tmp_path, Job(data=4, stages=(1,), microbatches=1), cluster=Cluster(4, 300, 10))
    assert "npus_count: [ 2, 4 ]" in prefix.with_name("job.network.yml").read_text()
    assert json.loads(prefix.with_name("job.system.json").read_text())["all-to-all-implementation"] == ["direct1"] * 2


def test_calls_that_cannot_feel_it_are_counted(tmp_path):
    """No first dimension keeps rank 0 to 1 fast, and makes rank 1 to 2 slow."""
    traces = [Trace(tmp_path, rank, 4, {"1": (0, 1), "2": (1, 2)}) for rank in range(4)]
    for rank, group, size in ((0, "1", 9000), (1, "1", 9000), (1, "2", 10), (2, "2", 10)):
        traces[rank].collective("allreduce", 20 * int(group), 100 * int(group), 50, tensor(size), group=group)
    for trace in traces:
        trace.op("aten::empty", 0, 5).write()
    notes = chakra_json("convert", tmp_path, "-o", tmp_path / "o" / "job", "--gpus-per-node", 2)["notes"]
    assert [note["count"] for note in notes if note["key"] == "slow_link_unfelt"] == [2]


def test_a_sweep_gives_what_single_predictions_give(tmp_path):
    job, formula = reducing(tmp_path), gpu_file(tmp_path, "=2+2")
    flags = "--gpu", f"h200,{formula}", "--ranks", "2,16", "--inter-node-bandwidth", "5,80Gb/s"
    points = chakra_json("sweep", job.prefix, *flags, "-o", tmp_path / "sweep.csv")["points"]
    single = job.scale(16, WhatIf(gpu="h200", inter_node_bandwidth=10)).prediction
    assert (points[3]["step_us"], points[3]["step_range_us"]) == (single.step_us, single.step_range_us)
    assert points[3]["scaling_efficiency"] == pytest.approx(points[1]["step_us"] / single.step_us)
    assert points[2]["step_us"] - points[3]["step_us"] == pytest.approx(12_500)
    assert {point["limited_by"] for point in points} == {"communication"}
    rows = list(csv.DictReader((tmp_path / "sweep.csv").open()))
    assert [row["gpu"] for row in rows] == ["h200"] * 4 + ["'=2+2"] * 4
    frame = job.sweep(gpu=["h200"], ranks=[2, 16], inter_node_bandwidth=[5, 10]).frame()
    assert list(frame.step_us) == [float(row["step_us"]) for row in rows[:4]]


def test_a_latency_of_zero_still_crosses_nodes(tmp_path):
    changes = WhatIf(gpus_per_node=1, inter_node_bandwidth=10, inter_node_latency=0)
    result = reducing(tmp_path).replay(changes)
    assert [rank.simulated_us for rank in result.ranks] == [100 + 100_000] * 2
    assert "no_effect" not in keys(result.notes)


def test_a_sweep_s_point_has_the_range_that_replay_gives(tmp_path):
    """The trace has an unexplained stall and a peer that was not traced, and each widens the range."""
    trace = Trace(tmp_path, devices=[A100]).op("ProfilerStep#1", 0, 1700)
    launch = trace.call("cudaLaunchKernel", 1, 2)
    trace.work("first", 3, 100, launch)
    trace.work("second", 913, 100, launch)
    trace.collective("allreduce", 10, 1015, 100).collective("allreduce", 20, 1115, 500, seq=2)
    trace.call("cudaDeviceSynchronize", 40, 1600)
    job = loaded(trace)
    (point,) = job.sweep(gpu=["b200"]).points
    replayed = job.replay(WhatIf(gpu="b200"))
    assert {"stalls", "untraced_peers"} <= {doubt.cause for doubt in replayed.doubts}
    assert point.step_range_us == replayed.step_range_us


def test_a_float32_kernel_that_is_named_for_tf32_goes_with_that_rate(tmp_path):
    def with_tf32(name, rate):
        path = gpu_file(tmp_path, name)
        path.write_text(json.dumps(json.loads(path.read_text()) | {"tflops": {"float32": 10, "tf32": rate}}))
        return path

    gpus = {"traced_gpu": with_tf32("old", 50), "gpu": with_tf32("new", 200)}
    for name, time in (("sm80_xmma_gemm_f32f32_tf32f32_f32", 2500), ("ampere_sgemm_128x64_nn", 10_000)):
        job = one_kernel(tmp_path / name, name, tensor(8192, 8192), tensor(8192, 8192))
        assert windows(job, **gpus) == pytest.approx([10 + time], rel=0.02)


def test_more_ranks_gather_smaller_shards(tmp_path):
    """Among two ranks each shard has 475 MB. Among four it has half, and a card carries three of them."""
    traces = [Trace(tmp_path, rank, 2, {"0": (0, 1)}, devices=[A100]) for rank in range(2)]
    for trace in traces:
        trace.op("autograd::engine::evaluate_function: Sum", 0, 90).launch("mul", 1, 10, 80)
        trace.collective("_allgather_base", 10, 100, 3000, tensor(475 * MB))
        trace.collective("_reduce_scatter_base", 30, 3100, 3000, tensor(950 * MB), seq=2)
    wider = loaded(*traces).scale(4, WhatIf(gpus_per_node=1, inter_node_bandwidth=10, inter_node_latency=0))
    rank_0 = wider.collectives().query("rank == 0").set_index("kind")
    assert rank_0.bytes.to_dict() == {"all_gather": 237_500_000, "reduce_scatter": 950_000_000}
    assert rank_0.transfer_us.to_dict() == {"all_gather": 75_000, "reduce_scatter": 75_000}


@pytest.mark.parametrize(
    ("kind", "size", "time_us"),
    [
        ("reduce_scatter", 6.4e6, 63e2 / (47.5 * 0.75) + 6 * 14 / 3.5 + 64 * 2.8),  # by PAT
        ("reduce_scatter", 6.4e9, 63e5 / 47.5 + 63 * 14),  # by a ring, which has all the bandwidth
        ("broadcast", 8, 63 * 5),  # a ring with the tree's latency, which no hop within a node hides
    ],
)
def test_one_rank_on_each_node_has_pat_and_longer_hops(kind, size, time_us):
    time = collective_time(Network("h100", 8, 450, 50), kind, size, Placement(64, 64, 1))
    assert time.between + time.latency == pytest.approx(time_us, abs=0.01)


def test_a_host_bound_job_on_another_gpu_has_the_range_of_its_host(tmp_path):
    trace = Trace(tmp_path / "t", world=1, devices=[A100]).op("aten::mul", 0, 1100).launch("mul kernel", 1, 4, 2)
    result = loaded(trace).replay(WhatIf(gpu="h100-sxm"))
    assert result.step_range_us == pytest.approx([1000, 1210], abs=0.01) and result.doubts[0].cause == "host_pace"


@pytest.mark.parametrize(("gb_per_s", "level"), [(50, "node"), (0.05, "cards")])
def test_cards_limit_a_collective_that_was_slow_in_its_node_once_faster_ones_would_help(tmp_path, gb_per_s, level):
    result = reducing(tmp_path, took=200_000).replay(
        WhatIf(traced_gpu="a100-sxm-80gb", gpus_per_node=1, inter_node_bandwidth=gb_per_s)
    )
    assert next(iter(result.network_levels_us)) == level
