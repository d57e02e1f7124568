"""Edits of a model against the model really changed: in real CPU jobs, in dry runs, and in Megatron's public trace."""

import argparse
import json
import os
import tempfile
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from chakra_tools import WhatIf, check_job, convert_job, dry_run, load, simulate
from sample_traces.torchrun import train

REAL_JOBS = Path(__file__).with_name("edited_jobs.py")
RANKS = {"transformer": 1, "convolutional": 1, "DDP": 2, "pipeline": 2}
LLAMA = Path(__file__).with_name("scripts") / "changed_llama.py"
SIZES = {"model": "1b", "layers": 8, "sequence": 2048, "microbatch": 2}
# The ranks, the data-parallel replicas among them, the microbatches, and the script's flags.
LAYOUTS = {
    "TP": (2, 1, 1, {"tp": 2}),
    "FSDP": (4, 4, 1, {}),
    "TP x FSDP": (4, 2, 2, {"tp": 2, "sequence-parallel": None, "recompute": None}),
    "PP": (2, 1, 4, {"pp": 2}),
    "PP x FSDP": (8, 2, 4, {"pp": 4}),
    "GPipe": (2, 1, 2, {"pp": 2, "schedule": "gpipe"}),
    "interleaved": (4, 2, 4, {"pp": 2, "schedule": "interleaved"}),
    "DDP": (4, 4, 1, {"bucket-mb": 25, "dtype": "float32", "autocast": None}),
}


def edit_between(traced: dict, changed: dict) -> WhatIf:
    edits = {"layers": changed["layers"], "batch": (traced["batch"], changed["batch"])}
    edits |= {"microbatches": changed["microbatches"], "bucket_mb": changed["bucket_mb"]}
    edits = {name: value for name, value in edits.items() if changed[name] != traced[name]}
    if "bucket_mb" in edits:
        edits["bucket_size"] = f"{edits.pop('bucket_mb')}MB"
    return WhatIf(without_profiler=True, **edits)


def real_job(model: str, rounds: int, scratch: Path) -> None:
    """Each round has its own capture and its own truth, since a machine's pace drifts."""
    folder = scratch / model
    if not folder.exists():
        train(folder, RANKS[model], model, str(rounds), script=REAL_JOBS)
    truths = [json.loads(path.read_text()) for path in sorted(folder.glob("truths.*.json"))]
    jobs = []
    for number in range(rounds):
        assert convert_job(folder / f"round{number}", folder / f"job{number}" / "job", jobs=1).ok
        jobs.append(load(folder / f"job{number}" / "job"))
    for label, truth in truths[0].items():
        what_if = edit_between(truths[0]["traced"]["settings"], truth["settings"])
        errors = []
        inside = 0
        for job, steps_us in zip(jobs, truth["steps_us"], strict=False):
            result = job.replay(what_if)
            low, high = result.step_range_us
            errors.append(result.step_us / median(steps_us) - 1)
            inside += low <= median(steps_us) <= high
        peak = result.peak_bytes or max(rank.peak_bytes for rank in job.report().memory)
        real_peak = max(of_rank[label]["peak_bytes"] for of_rank in truths)
        print(
            f"{model}, {label}: step {median(errors):+.1%} (rounds {min(errors):+.0%} to {max(errors):+.0%}, "
            f"{inside} of {len(errors)} in range); memory {peak / real_peak - 1:+.1%}",
            flush=True,
        )


def dry(layout: str, scratch: Path, microbatches: int | None = None, **changes):
    ranks, replicas, usual_microbatches, flags = LAYOUTS[layout]
    flags = SIZES | flags | changes
    flags["batch"] = replicas * flags["microbatch"] * (microbatches or usual_microbatches)
    args = [
        f"--{name}" if value is None else f"--{name}={value}" for name, value in flags.items() if value is not False
    ]
    prefix = scratch / "".join([str(ranks), *args]) / "job"
    if not prefix.parent.exists():
        dry_run(LLAMA, args, ranks=ranks, gpu="h100-sxm", output=prefix)
    return load(prefix)


def collectives_of(job) -> Counter:
    return Counter(job.collectives()[["rank", "kind", "bytes"]].itertuples(index=False, name=None))


def flops_of(job) -> int:
    return int(job.nodes().query("family in ['matmul', 'convolution', 'attention']").flops.sum())


def dry_runs(layout: str, scratch: Path) -> None:
    microbatches = LAYOUTS[layout][2]
    in_float32 = {"dtype": "float32", "autocast": False}
    cases = [
        ("twice the layers", WhatIf(layers=16), {}, {"layers": 16}),
        ("half the layers", WhatIf(layers=8), {"layers": 16}, {}),
        ("twice the batch", WhatIf(batch=(2, 4)), {}, {"microbatch": 4}),
        ("three times the microbatches", WhatIf(microbatches=3 * microbatches), {}, {"microbatches": 3 * microbatches}),
        ("a third of the microbatches", WhatIf(microbatches=microbatches), {"microbatches": 3 * microbatches}, {}),
        ("bfloat16", WhatIf(dtype="bfloat16"), in_float32, in_float32 | {"autocast": None}),
    ]
    if layout == "DDP":
        cases += [(f"{size} MB", WhatIf(bucket_size=f"{size}MB"), {}, {"bucket-mb": size}) for size in (5, 200)]
    if layout == "FSDP" and find_spec("torchao"):
        compiled = {"model": "8b", "compile": None}
        cases.append(("float8", WhatIf(dtype="float8"), compiled, compiled | {"float8": None}))
    for label, what_if, traced, changed in cases:
        edited = dry(layout, scratch, **traced).replay(what_if)
        truth = dry(layout, scratch, **changed)
        real = truth.report()
        real_peak = max(rank.peak_bytes for rank in real.memory)
        same = "the same" if collectives_of(edited.job) == collectives_of(truth) else "OTHER"
        print(
            f"{layout}, {label}: step {edited.step_us / truth.replay().step_us - 1:+.1%}, {same} collectives, "
            f"FLOPs {flops_of(edited.job) / flops_of(truth) - 1:+.3%}, memory {edited.peak_bytes / real_peak - 1:+.1%}",
            flush=True,
        )


def megatron(traces: Path, scratch: Path) -> None:
    prefix = scratch / "megatron" / "job"
    longer = scratch / "megatron80" / "job"
    assert convert_job(traces / "megatron-tp8", prefix).ok
    job = load(prefix)
    result = job.replay(WhatIf(layers=80))
    result.save(longer)
    # The trace also has one all-reduce among a single rank, which launches nothing.
    all_reduces = load(longer).collectives().query("kind == 'all_reduce' and ranks > 1").groupby("rank").size()
    print(f"Megatron, 80 layers: {sorted(set(all_reduces))} all-reduces a rank; check passes: {check_job(longer).ok}")
    print(f"Megatron, 40 layers: {job.replay(WhatIf(layers=40)).step_us / result.baseline_step_us - 1:+.2%}")
    if program := os.environ.get("ASTRA_SIM"):
        print(f"Megatron, 80 layers: {result.step_us / 1000:.0f} ms; {simulate(longer, astra_sim=program)}")


def main() -> None:
    everything = [*RANKS, *(f"dry {layout}" for layout in LAYOUTS), "megatron"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=everything, help=f"of: {', '.join(everything)}")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the runs for the next time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = options.keep or Path(temporary)
        for part in options.parts:
            if part in RANKS:
                real_job(part, options.rounds, scratch)
            elif part.startswith("dry "):
                dry_runs(part.removeprefix("dry "), scratch)
            elif public := os.environ.get("CHAKRA_PUBLIC_TRACES"):
                megatron(Path(public), scratch)


if __name__ == "__main__":
    main()
