"""Dry runs against measured steps, on none of which a constant was fitted. Arguments choose the parts."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from itertools import permutations
from operator import itemgetter
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from benchmarks.hardware_tables import measured
from chakra_tools import ChakraError, WhatIf, convert_job, dry_run, load
from chakra_tools.dryrun.launcher import Recording, record
from chakra_tools.dryrun.messages import Script
from chakra_tools.dryrun.prediction import DryRunFigures, DryRunPrediction, timer_for
from chakra_tools.hardware.gpu import gpu_named
from chakra_tools.notes import Notes
from sample_traces.torchrun import train

SCRIPTS = Path(__file__).with_name("scripts")
GPT = {
    "gpt2_large": {"width": 1280, "layers": 36, "heads": 20},
    "gpt3_xl": {"width": 3072, "layers": 24, "heads": 24},
}
HIDDEN = {2048: 8192, 3072: 8192, 4096: 14_336, 8192: 28_672, 16_384: 53_248}  # by width
NETWORK_GB_S = 50  # for each GPU, by the cluster's data sheet
SEED = 1
RAN = 20
OUT_OF_MEMORY = 12


@cache
def recording_on_cpu(script: str, ranks: int, *args: str) -> Recording:
    return record(Script(str(SCRIPTS / script), args, ranks, 8, as_cuda=False))


def scored(result: DryRunFigures, real_ms: float) -> dict:
    low, high = result.step_range_us
    return {"real_ms": real_ms, "error": result.step_us / 1000 / real_ms - 1, "in_range": low <= real_ms * 1000 <= high}


def summary(name: str, errors: pd.Series) -> None:
    size = errors.abs()
    print(f"{name}, {len(size)} rows: median {size.median():.1%}, p90 {size.quantile(0.9):.1%}", end="; ")
    print(f"with their signs, {errors.median():+.1%}")


def show(rows: list[dict]) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    print(table.round(3).to_string(index=False))
    summary("Step time", table.error.dropna())
    print(f"The range holds {table.in_range.sum()} of them")
    return table


def is_listed(gpu: str) -> bool:
    try:
        return "AMD" not in gpu and bool(gpu_named(gpu))
    except ChakraError:
        return False


def moved(before: dict, after: dict) -> dict:
    """Return how `--gpu` does from one measured step to another. A dry run, at the measured speed, is the trace."""
    job = load(before["job"])
    result = job.replay(WhatIf(gpu=after["gpu"]))
    doubt = next(doubt for doubt in result.doubts if doubt.cause == "gpu_model")
    real_us = result.baseline_step_us * after["real_ms"] / before["real_ms"]
    return {"error": result.step_us / real_us - 1, "in_range": doubt.low_us <= real_us <= doubt.high_us}


def steps() -> None:
    rows = []
    scratch = tempfile.TemporaryDirectory()
    for row in pd.read_csv(measured() / "tables" / "model-steps-fp32.csv").itertuples():
        if is_listed(row.gpu):
            args = row.model, row.mode, str(row.seq), str(row.batch)
            job = Path(scratch.name, str(row.Index))
            result = dry_run(SCRIPTS / "hugging_face.py", args, gpu=row.gpu, output=job)
            rows.append({"gpu": result.gpu, "model": row.model, "mode": row.mode, "batch": row.batch, "job": job})
            rows[-1] |= scored(result, row.step_ms)
    show([{key: value for key, value in row.items() if key != "job"} for row in rows])

    same_job = itemgetter("model", "mode", "batch")
    moves = pd.DataFrame([moved(a, b) for a, b in permutations(rows, 2) if same_job(a) == same_job(b)])
    summary("From one of these GPUs to another", moves.error)
    print(f"The range holds {moves.in_range.sum()} of them")


def four_gpus() -> None:
    rows = []
    for row in pd.read_csv(measured() / "tables" / "model-steps-4gpu.csv").itertuples():
        layout = {"dp": 1, "tp": 1, "pp": 1, row.layout[:2]: 4}
        options = {"sequence": row.seq, "microbatch": row.batch // layout["dp"], "microbatches": 1, "dtype": "float32"}
        options |= {"vocabulary": 50_304, "tied": True, "zero": 0, "sequence_parallel": False}
        args = [json.dumps(GPT[row.model] | layout | options)]
        result = dry_run(SCRIPTS / "like_megatron.py", args, ranks=4, gpu=row.gpu)
        rows.append({"gpu": result.gpu, "model": row.model, "batch": row.batch, "layout": row.layout})
        rows[-1] |= scored(result, row.step_ms)
    show(rows)


def layout_row(row) -> dict:
    """A run that failed has no time, and its peak comes once the pipeline is full."""
    ran = row.status == "Success"
    ranks = row.dp * row.tp * row.pp
    layout = {"dp": row.dp, "tp": row.tp, "pp": row.pp, "zero": row.zero_stage, "microbatch": row.microbatch_size}
    layout["microbatches"] = row.microbatches if ran else min(row.microbatches, row.pp + 1)
    model = {"width": row.hidden_size, "layers": row.num_layers, "heads": row.num_heads, "sequence": row.seq_len}
    model |= {"kv_heads": row.num_heads if np.isnan(row.num_kv_heads) else int(row.num_kv_heads), "dtype": "bfloat16"}
    model |= {"hidden": HIDDEN[row.hidden_size], "vocabulary": row.vocab_size, "tied": row.hidden_size < 4096}
    options = json.dumps(layout | model | {"sequence_parallel": True})
    script = SCRIPTS / "like_nanotron.py"
    result = dry_run(script, [options], ranks=ranks, gpu="h100-sxm", inter_node_bandwidth=NETWORK_GB_S)
    figures = {"billions": row.params_billions, **layout, "ran": ran, "fits": result.fits}
    if ran:
        figures |= scored(result, row.step_s * 1000)
    return figures


def layouts() -> None:
    table = pd.read_csv(measured() / "tables" / "llama-layouts-h100.csv").query("after_pp_fix")
    sound = table.merge(pd.read_csv(measured() / "tables" / "llama-layouts-h100-sound-rows.csv"))
    ran = sound.drop_duplicates("job_id").sample(RAN, random_state=SEED)
    failed = table[table.status == "OOM"].sample(OUT_OF_MEMORY, random_state=SEED)
    results = show([layout_row(row) for row in pd.concat([ran, failed]).itertuples()])
    print(f"Whether it fits, by whether it ran:\n{results.groupby('ran').fits.value_counts(dropna=False)}")


def calibrated() -> None:
    """The first layout's trace predicts all. The machine's pace drifts, so each row is its median round."""
    cases = ["ddp 512 512", "ddp 512 2048", "ddp 768 512", "fsdp 512 512", "tensor 512 1024"]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        train(Path(scratch), 2, "7", *cases, script=SCRIPTS / "layouts_on_cpu.py")
        for number, truths in enumerate(json.loads(Path(scratch, "step_ms.json").read_text())):
            assert convert_job(Path(scratch, str(number)), Path(scratch, "job"), jobs=1).ok
            for case, real_ms in zip(cases, truths, strict=True):
                recorded = recording_on_cpu("layouts_on_cpu.py", 2, "unused", "1", case)
                result = DryRunPrediction(recorded, timer_for(WhatIf(), Path(scratch, "job"), Notes()), Notes()).figures
                rows.append({"layout": case} | scored(result, real_ms))
    rows.sort(key=lambda row: (row["layout"], row["error"]))
    show(rows[3::7])


def cost_of(chakra: Path, ranks: int, layout: str) -> str:
    """Memory is the most that all of the command's processes held at once, with shared pages counted once. On Linux."""
    script = SCRIPTS.parents[1] / "examples" / "llama.py"
    start = time.perf_counter()
    peak = 0
    arguments = chakra, "dry-run", f"--ranks={ranks}", "--gpu=h100-sxm", script, *layout.split()
    command = psutil.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while command.poll() is None:
        with suppress(psutil.NoSuchProcess):
            processes = command, *command.children(recursive=True)
            peak = max(peak, sum(process.memory_full_info().pss for process in processes))
        time.sleep(0.2)
    assert command.returncode == 0, arguments
    return f"{time.perf_counter() - start:.1f} s, {peak / 1e9:.2f} GB"


def speed() -> None:
    """The variable OTHER_CHAKRA names another version's command, which then runs the first two jobs as well."""
    jobs = [
        (16, "--model=8b --batch=64"),
        (64, "--model=70b --tp=4 --pp=4 --batch=128 --sequence=8192"),
        (1024, "--model=8b --batch=1024"),
        (16_384, "--model=8b --batch=16384"),
    ]
    for ranks, layout in jobs:
        print(f"{ranks} ranks, {layout}: {cost_of(Path(sys.executable).with_name('chakra'), ranks, layout)}")
        if ranks < 1024 and (other := os.environ.get("OTHER_CHAKRA")):
            print(f"  The other version: {cost_of(Path(other), ranks, layout)}", flush=True)


if __name__ == "__main__":
    parts = {
        "steps": steps,
        "four-gpus": four_gpus,
        "calibrated": calibrated,
        "speed": speed,
        "layouts": layouts,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
