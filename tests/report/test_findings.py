"""What a report concludes. Times are microseconds."""

import pytest
from helpers import A100, Trace, chakra, gpu_file, loaded, paused_job, tensor

from chakra_tools import load


def topics(report):
    return [finding.topic for finding in report.findings]


def synchronous(folder, lengths_of_ranks, loading=0):
    """Each step loads, computes for its length, and all-reduces for 50."""
    traces = [Trace(folder, rank) for rank in range(2)]
    at = 0
    for step, lengths in enumerate(zip(*lengths_of_ranks, strict=True), 1):
        work, end = at + loading, at + loading + max(lengths) + 53
        for trace, length in zip(traces, lengths, strict=True):
            trace.op(f"ProfilerStep#{step}", at, end + 7 - at)
            if loading:
                trace.op("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", at, loading)
            trace.op("aten::mm", work, 9).launch("gemm", work + 1, work + 3, length)
            trace.collective("allreduce", work + 10, work + 3 + length, end - work - 3 - length, seq=step)
            trace.wait(work + 20, seq=step).call("cudaStreamSynchronize", work + 31, end + 2 - work - 31)
        at = end + 7
    return loaded(*traces)


def test_a_rank_is_blamed_only_if_it_is_slow_step_after_step(tmp_path):
    steady = synchronous(tmp_path / "steady", [[400] * 5, [800] * 5]).report()
    (blame,) = [finding for finding in steady.findings if finding.topic == "stragglers"]
    assert (blame.saving_us, blame.place.rank, "--ranks 1" in blame.command) == (400, 1, True)
    by_turns = synchronous(tmp_path / "turns", [[400, 800] * 3, [800, 400] * 3]).report()
    assert "stragglers" not in topics(by_turns)


def test_a_slow_loader_is_the_verdict(tmp_path):
    report = synchronous(tmp_path, [[400] * 3, [400] * 3], loading=2000).report()
    assert (report.verdict.bound_by, topics(report)[0]) == ("loader", "loader")
    assert report.findings[0].saving_us == pytest.approx(2000, rel=0.01)
    assert report.verdict.text.startswith("A step takes 2.46 ms, and the data loader bounds it")


def test_a_stall_is_called_unexplained_and_promises_no_faster_device(trace):
    trace.op("step", 0, 10_000).launch("first", 1, 3, 100).launch("second", 5, 9803, 100).call(
        "cudaDeviceSynchronize", 9, 9900
    )
    report = loaded(trace).report()
    assert report.findings[0].text.startswith("97% of this step is unexplained")
    assert (report.verdict.bound_by, "device" in topics(report)) == ("unexplained", False)


def test_a_finding_keeps_its_range(trace):
    """Of two kernels of 1,000 and a stall of 400, the stall may or may not halve."""
    call = trace.op("step", 0, 2413).call("cudaLaunchKernel", 1, 2)
    for start in (3, 1413):
        trace.work(f"kernel{start}", start, 1000, call)
    trace.call("cudaDeviceSynchronize", 5, 2408)
    (device,) = [finding for finding in loaded(trace).report().findings if finding.topic == "device"]
    assert device.saving_range_us == pytest.approx([1000, 1200], abs=1)


def test_the_costliest_kernel_saves_only_its_own_time(trace):
    prefix = "void a_long_template<" + "x" * 60
    trace.op("step", 0, 1010).launch(f"{prefix}, 1>", 1, 3, 600).launch(f"{prefix}, 2>", 5, 603, 400)
    trace.call("cudaDeviceSynchronize", 9, 996)
    assert [one.saving_us for one in loaded(trace).report().findings if one.topic == "kernel"] == [300]


def test_waiting_for_peers_that_were_not_traced_is_unknown(trace):
    job = loaded(trace.op("step", 0, 300).named_call("allreduce", 10, 20, 200))
    assert job.report().collectives[0].waiting_known is False
    assert "unknown 0.200 ms at least 5.1 MB/s" in " ".join(chakra("report", job.prefix).split())


def test_rates_stand_against_the_gpus_limits(tmp_path):
    """2 x 4096^3 FLOPs in 1 ms are 137.4 TFLOP/s, of 312; the step is 2 ms."""
    trace, square = Trace(tmp_path, world=1, devices=[A100]), tensor(4096, 4096, dtype="c10::Half", size=2)
    trace.op("step", 0, 2000).op("aten::mm", 1, 9, square, square).launch("ampere_gemm", 2, 5, 1000)
    report = loaded(trace).report()
    (matmul,) = report.families
    assert (matmul.family, matmul.tflops) == ("matmul", pytest.approx(137.44, abs=0.01))
    assert (matmul.share_of_peak_flops, report.limits.flop_utilisation) == pytest.approx((0.4405, 0.2203), abs=1e-3)


def test_a_matmul_of_an_unknown_operator_has_no_rate(tmp_path):
    trace, square = Trace(tmp_path, world=1, devices=[A100]), tensor(4096, 4096)
    trace.op("step", 0, 2000).op("my::linear", 1, 9, square, square).launch("ampere_sgemm", 2, 5, 1000)
    report = loaded(trace).report()
    assert (report.families[0].tflops, report.limits.flop_utilisation) == (None, None)


def test_stacks_give_the_module_and_the_line(trace):
    trace.op("step", 0, 500).op("aten::mm", 20, 10).launch("gemm", 22, 30, 300)
    for name, start, length in (("nn.Module: Mlp_0", 10, 100), ("model.py(12): forward", 11, 90)):
        trace.span("python_function", name, start, length, 1)
    (site,) = [site for site in loaded(trace).report().modules if site.device_us]
    assert (site.module, site.source, site.device_us) == ("Mlp", "model.py(12): forward", 300)


@pytest.mark.parametrize(("gigabytes", "fits"), [(84, True), (84.7, False)])
def test_recorded_memory_is_held_against_the_gpu(tmp_path, gigabytes, fits):
    trace = (
        Trace(tmp_path, world=1, devices=[A100]).op("step", 0, 500).op("aten::mm", 20, 10).launch("gemm", 22, 30, 300)
    )
    for at, total in ((21, round(gigabytes * 10**9)), (400, 10**9)):
        figures = {"Total Allocated": total, "Total Reserved": 85 * 10**9, "Device Type": 1, "Device Id": 0, "Bytes": 1}
        trace.span("cpu_instant_event", "[memory]", at, 0, 1, **figures).update(ph="i")
    job = loaded(trace)
    (memory,) = job.report().memory
    assert (memory.peak_bytes, memory.found_by, memory.fits) == (round(gigabytes * 10**9), "kineto", fits)
    assert [point.fits for point in job.sweep(gpu=["t4", "b200"]).points] == [False, True]


@pytest.mark.parametrize(
    ("function", "outer", "is_recomputed"),
    [
        ("MmBackward0", None, False),
        ("MulBackward0", "aten::linear", True),
        ("MulBackward0", "aten::matmul", True),
        ("OwnLinearBackward", "aten::matmul", False),
        ("CheckpointFunctionBackward", None, True),
    ],
)
def test_a_traces_mfu_leaves_out_what_a_checkpoint_runs_again(tmp_path, function, outer, is_recomputed):
    """Two matmuls of 2e9 FLOPs in a step of 100 us, on a GPU of 100 TFLOP/s. The second runs during backward."""
    operand = tensor(1000, 1000, dtype="c10::BFloat16", size=2)
    trace = Trace(tmp_path / "t", world=1).op("ProfilerStep#1", 0, 100)
    trace.op("aten::mm", 1, 5, operand, operand).launch("gemm", 2, 5, 30)
    trace.op(f"autograd::engine::evaluate_function: {function}", 40, 20)
    if outer:
        trace.op(outer, 41, 10)
    trace.op("aten::mm", 42, 5, operand, operand).launch("gemm", 43, 50, 30)
    limits = loaded(trace).report(traced_gpu=gpu_file(tmp_path, "paper")).limits
    assert (limits.mfu, limits.hfu) == pytest.approx((0.2 if is_recomputed else 0.4, 0.4))
    assert (limits.peak_dtype, limits.peak_tflops) == ("bfloat16", 100)


def test_a_pause_on_the_critical_path_is_a_finding_that_links_to_it(tmp_path):
    report = paused_job(tmp_path).report(step=1)
    finding = next(finding for finding in report.findings if finding.topic == "pauses")
    assert finding.saving_us == pytest.approx(50_000, abs=200) and not finding.warnings
    assert finding.place == report.host_pauses[0].place == report.critical_path[0].place


def test_a_diff_takes_each_jobs_step_and_names_the_main_cause(tmp_path):
    job = paused_job(tmp_path)
    assert job.diff(job, step=1).change_us == 0
    job.save(tmp_path / "saved")
    lines = chakra("diff", tmp_path / "saved", tmp_path / "saved", "--step", 2, "--step", 1)
    assert "The main change is in idle: host (+50.000 ms a rank), most of all [host pause]" in lines


@pytest.mark.parametrize("name", ["megatron-tp8", "dlrm-8gpu"])
def test_findings_quote_the_tables_and_link_to_the_critical_path(public, name):
    report = load(public / name).report()
    on_path = {share.place for share in report.critical_path}
    by_topic = {finding.topic: finding for finding in report.findings}
    idle = max((time.idle_us["host"] + time.idle_us["after_host_sync"]) / time.step_us for time in report.ranks)
    assert f"up to {idle:.0%} of" in by_topic["host"].text
    assert {by_topic[topic].place for topic in by_topic.keys() & {"host", "graphs", "pauses"}} <= on_path


def test_a_diff_says_why_its_tables_differ_by_more_than_its_steps(public):
    job = load(public / "kineto-mi300-rccl")
    assert "not_steady" in {note.key for note in job.diff(job, step=(16, 15)).notes}
    assert "not_steady" not in {note.key for note in job.diff(job, step=15).notes}
