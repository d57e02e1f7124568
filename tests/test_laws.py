"""The eight laws of docs/timing-model.md, over the samples, seeded generated jobs and the public traces.

Times of hand-built traces are microseconds.
"""

import contextlib
import json
import os
import random
import shlex
import shutil
from functools import cache
from itertools import pairwise, permutations
from pathlib import Path

import pytest
from helpers import (
    A100,
    ROOT,
    SAMPLES,
    Trace,
    chakra,
    chakra_json,
    dry_run,
    foreign_job,
    foreign_node,
    loaded,
    public_jobs,
    read_job,
    saved,
    step,
    tensor,
)
from raw_counts import device_events_of_window, device_events_since_the_host_began

from chakra_tools import ChakraError, WhatIf, convert_job, load
from chakra_tools.api.plan import plan_figures
from chakra_tools.et.framing import messages
from chakra_tools.et.wire import varint
from sample_traces.generator import Hardware, Job, run, write_traces

PUBLIC = Path(os.environ["CHAKRA_PUBLIC_TRACES"]) if os.environ.get("CHAKRA_PUBLIC_TRACES") else None
SEEDS = range(3)
# These jobs get every pair of changes, and the others a seeded few. The first is small.
WITH_EVERY_PAIR = ("seed 0", "synthetic-gpu", "captured-gloo", "jobs/") if PUBLIC else ("seed 0",)
SAMPLED_PAIRS = 12
GPUS = ["v100-sxm2", "a100-sxm-40gb", "a100-sxm-80gb", "h100-sxm", "h200", "b200"]  # each outdoes the one before

OF_HARDWARE = {
    "gpu": {"gpu": "h100-sxm"},
    "network": {"gpus_per_node": 1, "inter_node_bandwidth": 20},
    "switches": {"gpus_per_node": 1, "inter_node_bandwidth": 20, "gpus_per_leaf": 2, "oversubscription": 4},
    "gpu speed": {"gpu_speed": 4},
    "host speed": {"host_speed": 0.1},
    "network speed": {"network_speed": 0.3},
}
CHANGES = OF_HARDWARE | {
    "profiler": {"without_profiler": True},
    "layers": {"layers": 8},
    "batch": {"batch": (4096, 8192)},
    "microbatches": {"microbatches": 3},
    "dtype": {"dtype": "float8"},
    "buckets": {"bucket_size": "100MB"},
    "pauses": {"no_host_pauses": True},
    "syncs": {"no_host_syncs": ""},
    "stream": {"collectives_on_compute_stream": True},
    "graphs": {"graph_launch": "forward"},
    "lazy graphs": {"graph_launch": "forward+backward", "graph_mode": "lazy"},
    "operator": {"op_speeds": {"mm": 2}},
}
# A later value of the same setting replaces the earlier one.
REVISIONS = [
    ({"gpu": "b200"}, {"gpu": "h100-sxm"}),
    ({"gpus_per_node": 1, "inter_node_bandwidth": 5}, {"inter_node_bandwidth": 50}),
    ({"intra_node_bandwidth": 20}, {"gpu": "h200"}),
    ({"bucket_size": "100MB"}, {"bucket_size": "0.1MB"}),
]
AT_ONCE_ADVICE = "on the traced graphs"


def sources():
    """Return the traces of each job, or the seed that generates them."""
    found = {name: SAMPLES / name for name in ("synthetic-gpu", "captured-gloo")}
    found |= {f"seed {seed}": seed for seed in SEEDS}
    return found | public_jobs()


SOURCES = sources()


def generate(seed, folder):
    pick = random.Random(seed).choice
    program = Job(
        tensor=1 + seed // 2,
        stages=(1, 2) if seed % 3 else (2,),
        microbatches=pick([1, 2]),
        steps=pick([1, 3, 4]),
        tokens=pick([64, 4096]),
        sharded=seed % 2 == 1,
        host_syncs=pick([False, True]),
    )
    write_traces(program, run(program, Hardware(jitter=pick([0.05, 0.4]), seed=seed)), folder)
    return folder


class Case:
    """A job, with the predictions that several laws ask for."""

    def __init__(self, name, folder):
        source = SOURCES[name]
        self.name = name
        self.folder = folder
        self.traces = generate(source, folder / "traces") if isinstance(source, int) else source
        self.prefix = folder / "job"
        assert convert_job(self.traces, self.prefix, jobs=1).ok
        self.job = load(self.prefix)
        self.has_kernels = not self.job.nodes().query("not on_host and role == 'kernel'").empty
        is_unnamed = self.has_kernels and not self.job.report().limits
        self.known = {"traced_gpu": "a100-sxm-80gb"} if is_unnamed else {}
        self.prediction = cache(self._prediction)

    def _prediction(self, change):
        """Return what is printed and what is written, or None if the job has nothing for this change."""
        try:
            printed = self.job.replay(WhatIf(**CHANGES[change], **self.known))
        except ChakraError as error:
            assert "impossible" not in error.cause
            return None
        return printed, saved(printed, self.folder)

    def predictions(self):
        found = {change: prediction for change in CHANGES if (prediction := self.prediction(change))}
        assert {"host speed", "profiler"} <= found.keys()
        return found


@pytest.fixture(scope="module", params=SOURCES)
def case(request, tmp_path_factory):
    pytest.importorskip("pandas")
    return Case(request.param, tmp_path_factory.mktemp("laws"))


def busiest_stream_us(job, number):
    """The kernels of one stream, counted once where they overlap."""
    kernels = job.nodes().query("role == 'kernel' and step == @number and family.notna()")
    longest = 0
    for _, on_stream in kernels.sort_values("start_us").groupby(["rank", "lane"]):
        reached = on_stream.end_us.cummax().shift(fill_value=0)
        longest = max(longest, (on_stream.end_us - on_stream.start_us.clip(lower=reached)).clip(lower=0).sum())
    return longest


def accepted(parsed, folder):
    """Return the prefix of a graph that was edited by hand."""
    (folder / "cut.0.et").write_bytes(b"".join(varint(part.ByteSize()) + part.SerializeToString() for part in parsed))
    chakra("repair", folder / "cut", "--accept-edits", "-o", folder / "accepted", status=1)  # ASTRA-sim needs two ranks
    return folder / "accepted"


def test_law_1_every_device_event_is_a_node(case):
    files = [case.traces] if case.traces.is_file() else sorted(case.traces.glob("device.*"))
    nodes = [node for graph in read_job(case.prefix).values() for node in graph.nodes]
    kept = sum(node.role in ("kernel", "gpu_memcpy", "gpu_memset") for node in nodes)
    if case.name == "linear":  # its execution trace chose one of many steps
        window = json.loads((case.traces / "case.json").read_text())["window"]
        assert kept == device_events_of_window(files[0], *window)
    else:
        assert kept == sum(map(device_events_since_the_host_began, files))


def test_law_2_no_step_is_shorter_than_its_busiest_stream(case):
    for change, job in {"none": case.job, **{name: job for name, (_, job) in case.predictions().items()}}.items():
        number = job.replay().ranks[0].steps[-1].step
        assert job.replay(step=number).step_us >= 0.999 * busiest_stream_us(job, number), change


@pytest.mark.parametrize("changes", [{}, {"gpu_speed": 1000, "host_speed": 1000, "network_speed": 1000}])
def test_law_2_no_rate_is_above_the_peak(case, changes):
    job = saved(case.job.replay(WhatIf(**changes)), case.folder) if changes else case.job
    report = job.report(**case.known)
    shares = [share for row in report.families for share in (row.share_of_peak_flops, row.share_of_peak_bandwidth)]
    if report.limits:
        shares += [report.limits.mfu, report.limits.hfu, report.limits.flop_utilisation]
    assert max(filter(None, shares), default=0) <= 1


def test_law_2_a_graph_that_lost_a_streams_order_gets_no_step(tmp_path):
    """Two kernels of 500 on one stream would run side by side."""
    trace = Trace(tmp_path, world=1).op("ProfilerStep#1", 0, 30).launch("one", 1, 5, 500).launch("two", 9, 505, 500)
    assert step(loaded(trace)) == pytest.approx(1000, abs=10)
    parsed = list(messages(tmp_path / "out" / "job.0.et"))
    first, second = (next(node for node in parsed[1:] if node.name == name) for name in ("one", "two"))
    second.data_deps.remove(first.id)
    prefix = accepted(parsed, tmp_path)
    for command in ("replay", "report"):
        assert "stream 7 of rank 0 computes for 1.00" in chakra(command, prefix, status=1)


def test_law_3_all_ranks_give_the_same_steps(case):
    for job in (case.job, *(written for _, written in case.predictions().values())):
        by_rank = job.steps().groupby("rank").step.apply(tuple)
        assert len(by_rank) == len(job.ranks) and by_rank.nunique() == 1


def test_law_3_steps_that_are_other_iterations_on_other_ranks_get_no_time(tmp_path):
    """Both ranks trace four all-reduces. Rank 1 counts its steps from one iteration earlier."""
    traces = [Trace(tmp_path, rank, groups={"0": (0, 1)}) for rank in (0, 1)]
    for trace in traces:
        for index in range(4):
            trace.op(f"ProfilerStep#{index + trace.rank}", 1000 * index, 1000)
            trace.collective("allreduce", 1000 * index + 10, 1000 * index + 20, 100, seq=index + 1)
    with pytest.raises(ChakraError, match="not the same iteration on all ranks"):
        loaded(*traces).replay()


def commands_with_a_time(prefix):
    return [
        ("replay", prefix),
        ("diff", prefix, prefix),
        ("sweep", prefix, "--ranks=2"),
        ("scale", prefix, "--ranks=4"),
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_law_4_graphs_without_durations_get_no_time_and_no_verdict(tmp_path, seed):
    count = random.Random(seed).randint(1, 9)
    nodes = [foreign_node(number + 1, after=[number] * bool(number), us=0) for number in range(count)]
    for node in nodes:
        node.num_ops = 10**9
    prefix = foreign_job(tmp_path / "job", nodes, [foreign_node(1, us=10)] if seed % 2 else nodes)
    timeline = ("timeline", prefix, "--replayed", "-o", tmp_path / "timeline.json")
    for command in (*commands_with_a_time(prefix), ("report", prefix), timeline):
        assert "have no durations" in chakra(*command, status=1)
    assert " ms" not in chakra("check", prefix)


def test_law_4_the_graphs_of_stage_are_refused(public, tmp_path):
    prefix = shutil.copytree(public.parent / "hard-cases" / "untimed-graphs", tmp_path / "stage") / "job"
    for command in (*commands_with_a_time(prefix), ("report", prefix)):
        assert "have no durations" in chakra(*command, status=1)


def test_law_4_launches_without_their_kernels_get_no_time(tmp_path):
    trace = Trace(tmp_path, world=1, devices=[A100]).op("ProfilerStep#1", 0, 30).op("aten::mm", 1, 20, tensor(8, 8))
    trace.call("cudaLaunchKernel", 5)
    loaded(trace)
    for command in commands_with_a_time(tmp_path / "out" / "job"):
        assert "The GPU's side of this trace is missing" in chakra(*command, status=1)


def test_law_4_steps_that_hold_none_of_the_kernels_get_no_time(tmp_path):
    trace = Trace(tmp_path, world=1).op("aten::mm", 0, 20).launch("gemm", 5, 10, 900).op("ProfilerStep#1", 50, 30)
    with pytest.raises(ChakraError, match="was launched within a step"):
        loaded(trace).report()


def test_law_4_graphs_that_lost_the_recorded_kernels_get_no_time(tmp_path):
    loaded(Trace(tmp_path, world=1).op("ProfilerStep#1", 0, 30))
    parsed = list(messages(tmp_path / "out" / "job.0.et"))
    (account,) = (attr for attr in parsed[0].attr if attr.name == "account")
    account.string_val = account.string_val.replace('"device_events":0', '"device_events":7')
    prefix = accepted(parsed, tmp_path)
    assert "The profiler recorded device work" in chakra("report", prefix, status=1)


def test_law_5_a_written_job_gives_what_was_printed(case):
    for change, (printed, written) in case.predictions().items():
        again = written.replay()
        assert again.step_us == pytest.approx(printed.step_us, rel=0.003, abs=2), change
        assert again.step_range_us == pytest.approx(printed.step_range_us, rel=0.004, abs=2), change
        if printed.peak_bytes:
            (point,) = written.sweep().points
            assert (point.peak_bytes, point.fits) == (printed.peak_bytes, printed.fits), change


def test_law_5_so_does_a_job_with_more_replicas(case):
    try:
        wider = case.job.scale(2 * len(case.job.ranks), WhatIf(gpus_per_node=2, inter_node_bandwidth=20, **case.known))
        written = saved(wider, case.folder)
    except ChakraError as error:
        pytest.skip(error.cause)
    assert step(written) == pytest.approx(wider.prediction.step_us, rel=0.003)


@pytest.mark.parametrize("recomputes", [False, True])
def test_law_5_a_written_dry_run_gives_what_was_printed(tmp_path, recomputes):
    pytest.importorskip("torch")
    script = [ROOT / "examples" / "llama.py", "--model=tiny", *["--recompute"] * recomputes]
    printed = dry_run("--gpu=h100-sxm", "-o", tmp_path / "job", *script)
    report = chakra_json("report", tmp_path / "job")
    for key in ("mfu", "hfu", "peak_tflops"):
        assert report["limits"][key] == pytest.approx(printed[key], rel=0.003)
    for key in ("peak_bytes", "reserved_bytes", "fits"):
        assert report["memory"][0][key] == printed[key]
    assert chakra_json("replay", tmp_path / "job")["step_range_us"] == pytest.approx(
        printed["step_range_us"], rel=0.003
    )
    assert (printed["hfu"] > 1.15 * printed["mfu"]) == recomputes


def step_in_turn(written, changes):
    """Return None where the product says that it would not equal the step of all changes at once."""
    try:
        return step(written, **changes)
    except ChakraError as error:
        assert AT_ONCE_ADVICE in error.advice, error
        return None


def test_law_6_changes_in_turn_equal_changes_at_once(case):
    predictions = case.predictions()
    pairs = list(permutations(predictions, 2))
    if not case.name.startswith(WITH_EVERY_PAIR):
        pairs = random.Random(case.name).sample(pairs, min(len(pairs), SAMPLED_PAIRS))

    @cache
    def at_once(names):
        return step(case.job, **{key: value for name in names for key, value in CHANGES[name].items()}, **case.known)

    wrong = {}
    for first, second in pairs:
        in_turn = step_in_turn(predictions[first][1], CHANGES[second] | case.known)
        are_of_hardware = {first, second} <= OF_HARDWARE.keys()
        assert in_turn or not are_of_hardware or (first, second) == ("gpu speed", "gpu")
        if in_turn and in_turn != pytest.approx(
            at_once(frozenset((first, second))), rel=0.01 if are_of_hardware else 0.02, abs=2
        ):
            wrong[first, second] = in_turn / at_once(frozenset((first, second)))
    assert wrong == {}


@pytest.mark.parametrize(("first", "second"), REVISIONS, ids=lambda changes: "+".join(changes))
def test_law_6_a_setting_that_is_changed_again_counts_once(case, first, second):
    try:
        printed = case.job.replay(WhatIf(**first, **case.known))
        at_once = step(case.job, **first | second, **case.known)
    except ChakraError as error:
        pytest.skip(error.cause)
    if in_turn := step_in_turn(saved(printed, case.folder), second | case.known):
        assert in_turn == pytest.approx(at_once, rel=0.01)


@pytest.mark.parametrize("trace", ["vit/h100", "vit/mi300x", "bert-small/h100"])
def test_law_6_holds_where_a_change_moves_the_bound_from_the_host_to_the_gpu(public, tmp_path, trace):
    changes = [{"gpu": "b200"}, {"gpu_speed": 0.3}, {"host_speed": 20}, {"without_profiler": True}]
    changes += [{"layers": 2}, {"batch": (1, 32)}, {"dtype": "float8"}]
    assert convert_job(public.parent / "measured" / "h100-mi300x" / trace, tmp_path / "job", jobs=1).ok
    job = load(tmp_path / "job")
    for first in changes:
        written = saved(job.replay(WhatIf(**first)), tmp_path)
        for second in changes:
            if second != first and (in_turn := step_in_turn(written, second)):
                assert in_turn == pytest.approx(step(job, **first, **second), rel=0.02), (first, second)


def assert_never_slower(steps_us):
    for slow, fast in pairwise(steps_us):
        assert fast <= slow + 0.05, steps_us


def test_law_7_nothing_faster_gives_a_slower_step(case):
    job = case.job
    pick = random.Random(case.name)
    nodes = {"gpus_per_node": pick.choice([1, 2]), "inter_node_bandwidth": pick.choice([5, 50])}
    for machine in (case.known, case.known | nodes):
        for setting, low, high in (
            ("gpu_speed", -1, 3),
            ("host_speed", -1, 3),
            ("network_speed", -1, 3),
            ("intra_node_bandwidth", 1, 3.5),
            ("inter_node_bandwidth", 0, 3.5),
        ):
            values = sorted(10 ** pick.uniform(low, high) for _ in range(4))
            assert_never_slower([step(job, **machine | {setting: value}) for value in values])
    on_gpus = []
    for gpu in GPUS:
        with contextlib.suppress(ChakraError):  # an old GPU may lack the job's dtype
            on_gpus.append(step(job, gpu=gpu, **case.known))
    assert len(on_gpus) >= 3 or not case.has_kernels
    assert_never_slower(on_gpus)


@pytest.mark.parametrize("seed", SEEDS)
def test_law_7_no_plan_is_slower_on_a_faster_network(seed):
    pick = random.Random(seed)
    job = {"ranks": 16, "batch": 16, "sequence": 2048, "layers": 4, "gpu": "h100-sxm", "overlap_dp": True}
    layout = {"tp": pick.choice([1, 2]), "pp": pick.choice([1, 2]), "virtual_stages": 1, "cp": 1, "microbatch": 1}
    layout |= {"recompute": "none", "framework": pick.choice(["megatron", "torchtitan"])}
    for setting in ("inter_node_bandwidth", "intra_node_bandwidth"):
        values = sorted(10 ** pick.uniform(1, 3) for _ in range(4))
        plans = [plan_figures("llama3-8b", **job, **layout, **{setting: value}) for value in values]
        assert_never_slower([plan.layouts[0].step_us for plan in plans])


def test_law_8_every_command_gives_the_same_step(case):
    replayed = chakra_json("replay", case.prefix)
    report = chakra_json("report", case.prefix)
    (point,) = chakra_json("sweep", case.prefix, f"--gpus-per-node={len(case.job.ranks)}")["points"]
    assert report["step_us"] == chakra_json("diff", case.prefix, case.prefix)["a"]["step_us"] == replayed["step_us"]
    assert point["step_us"] == step(case.job, gpus_per_node=len(case.job.ranks))
    for finding in report["findings"]:
        after = chakra_json(*shlex.split(finding["command"])[1:])
        before_us = (finding["topic"] != "profiler" and after["unprofiled_step_us"]) or after["baseline_step_us"]
        assert before_us - after["step_us"] == pytest.approx(finding["saving_us"], abs=0.01), finding["topic"]


def test_law_8_a_sweep_and_a_replay_agree_on_every_change(case):
    for change, (printed, _) in case.predictions().items():
        (point,) = case.job.sweep(WhatIf(**CHANGES[change], **case.known)).points
        assert (point.step_us, point.step_range_us) == (printed.step_us, printed.step_range_us), change
        assert not printed.peak_bytes or (point.peak_bytes, point.fits) == (printed.peak_bytes, printed.fits), change
