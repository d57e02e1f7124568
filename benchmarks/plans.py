"""Plans and dry runs against measured steps of modern training. Arguments choose the parts, and --rows lists each."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import msgspec
import pandas as pd

from benchmarks.hardware_tables import measured
from benchmarks.other_frameworks import nanotron_runs
from chakra_tools import ChakraError, dry_run, plan
from chakra_tools.hardware.gpu import gpu_named, usable_bytes
from chakra_tools.notes import Notes
from chakra_tools.planning.configs import architecture_named
from chakra_tools.planning.layout import Layout, Training
from chakra_tools.planning.sharded_model import ShardedModel

GIB = 2**30
TORCHTITAN_DTYPES = {"": "bfloat16", "tensorwise": "float8", "rowwise": "float8-rowwise"}
SCRATCH = tempfile.TemporaryDirectory()


def as_file(fields: dict) -> Path:
    text = json.dumps(fields)
    path = Path(SCRATCH.name, f"{hash(text)}.json")
    path.write_text(text)
    return path


def steps_of(name: str) -> pd.DataFrame:
    return pd.read_csv(measured() / "training" / f"{name}.csv")


def scored(step_us: float, range_us: list[float], real_ms: float) -> dict:
    low, high = range_us
    return {
        "real_ms": real_ms,
        "error": step_us / 1000 / real_ms - 1,
        "in_range": low <= real_ms * 1000 <= high,
        "range_width": (high - low) / step_us,
        "low": low / step_us,
        "high": high / step_us,
    }


def planned(model, real_ms: float, **settings) -> dict:
    fixed = {"tp": 1, "pp": 1, "virtual_stages": 1, "cp": 1, "ep": 1, "recompute": "none"}
    layout = next(plan(model, **fixed | settings).itertuples())
    memory = {
        "recompute": layout.recompute,
        "gib": layout.peak_bytes / GIB,
        "reserved_gib": layout.reserved_bytes / GIB,
        "fits": layout.fits,
    }
    return scored(layout.step_us, layout.step_range_us, real_ms) | memory


def summary(name: str, errors: pd.Series) -> None:
    size = errors.dropna().abs()
    print(f"{name}, {len(size)} rows: median {size.median():.1%}, p90 {size.quantile(0.9):.1%}", end="; ")
    print(f"with their signs, {errors.median():+.1%}")


def show(name: str, rows: list[dict]) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    if "--rows" in sys.argv and "real_ms" in table:
        print(table.round(3).to_string(index=False))
    summary(name, table.error)
    print(f"  The range holds {table.in_range.sum()}, and is {table.range_width.median():.0%} wide in the median")
    return table


def megatron_b200() -> pd.DataFrame:
    rows = []
    for row in steps_of("megatron-b200").fillna({"sequence": 4096}).itertuples():
        layout = {"tp": row.tp, "pp": row.pp, "cp": row.cp, "ep": row.ep, "microbatch": row.microbatch}
        batch = row.dp * row.microbatch * row.microbatches
        sizes = {"layers": row.layers, "batch": batch, "sequence": int(row.sequence)}
        figures = planned(row.model, row.step_ms, ranks=row.gpus, gpu="b200", **layout, **sizes)
        figures["simumax"] = row.simumax_ms / row.step_ms - 1
        figures["memory_error"] = figures["gib"] / row.allocated_gib - 1
        figures["reserved_error"] = figures["reserved_gib"] / row.reserved_gib - 1
        rows.append({"case": row.case} | figures)
    table = show("megatron-b200", rows)
    summary("  Allocated memory", table.memory_error)
    summary("  Reserved memory", table.reserved_error)
    summary("  SimuMax's own figures", table.simumax)
    return table


def megatron_bridge() -> pd.DataFrame:
    """The table leaves recomputation out, so each row gets the fastest kind that fits."""
    rows = []
    for row in steps_of("megatron-bridge").itertuples():
        layout = {key: getattr(row, key) for key in ("tp", "pp", "cp", "virtual_stages", "ep", "microbatch")}
        job = {"ranks": row.ranks, "gpu": row.gpu.replace("h100", "h100-sxm"), "batch": row.batch}
        job |= {"dtype": {"fp8": "float8", "bf16": "bfloat16"}.get(row.precision, row.precision)}
        real_ms = 1000 * row.batch * row.sequence / row.ranks / row.tokens_per_s_per_gpu
        settings = {"framework": "megatron-bridge", "sequence": row.sequence, "recompute": None}
        rows.append({"model": row.model} | job | planned(row.model, real_ms, **layout, **job, **settings))
    table = show("megatron-bridge", rows)
    print(f"  {table.fits.eq(True).sum()} fit, and {table.fits.eq(False).sum()} do not")
    return table


def torchtitan_gpu() -> Path:
    """An H100 with HBM2e, held to 500 W in place of 700. Power goes with the cube of the clock."""
    h100 = gpu_named("h100-sxm")
    changes = {"name": "h100-500w", "memory_gb": 96, "memory_bandwidth": 2400}
    return as_file(msgspec.to_builtins(h100) | changes | {"sustained": h100.sustained * (500 / 700) ** (1 / 3)})


def torchtitan() -> pd.DataFrame:
    rows = []
    for row in steps_of("torchtitan").fillna({"float8": ""}).itertuples():
        layout = {"tp": row.tp, "cp": row.cp, "microbatch": row.local_batch, "overlap_tp": row.async_tp}
        layout["recompute"] = "selective" if row.recompute == "op" else row.recompute
        job = {"ranks": row.gpus, "batch": row.fsdp * row.local_batch, "sequence": row.sequence}
        job |= {"framework": "older-torchtitan", "compile": row.compile, "dtype": TORCHTITAN_DTYPES[row.float8]}
        job |= {"whole_logits": True, "document_length": row.sequence}  # as the measured releases had it
        machine = {"gpu": torchtitan_gpu(), "inter_node_bandwidth": 50}
        figures = planned(f"llama3-{row.model}", row.step_s * 1000, **layout, **job, **machine)
        figures["reserved_error"] = figures["reserved_gib"] / row.reserved_gib - 1
        rows.append({"model": row.model, "ranks": row.gpus, "float8": row.float8} | layout | figures)
    table = show("torchtitan", rows)
    summary("  Reserved memory", table.reserved_error)
    return table


def gpt(width: int, heads: int, layers: int, vocabulary: int, dropout: float) -> Path:
    sizes = {"n_embd": width, "n_head": heads, "n_layer": layers, "vocab_size": vocabulary}
    return as_file({"model_type": "gpt2", "resid_pdrop": dropout} | sizes)


def mpt_fsdp() -> pd.DataFrame:
    """The A100s ran before FlashAttention-2 existed, so they get the memory-efficient attention."""
    rows = []
    table = steps_of("mpt-fsdp").query("batch_adds_up")
    for row in table.itertuples():
        is_h100 = row.gpu.startswith("h100")
        gpu = "h100-sxm" if is_h100 else f"a100-sxm-{row.gpu[-4:]}"
        is_float8 = row.precision == "amp_fp8"
        job = {"ranks": row.gpus, "batch": row.global_batch, "sequence": row.sequence, "microbatch": row.microbatch}
        job |= {"framework": "composer", "dtype": "float8" if is_float8 else "bfloat16"}
        job |= {"recompute": "full" if row.recompute else "none"}
        job |= {"attention": "flash" if is_h100 and row.attention != "triton" else "efficient"}
        model = gpt(row.width, row.heads, row.layers, row.vocabulary, dropout=0)
        figures = planned(model, row.step_s * 1000, gpu=gpu, inter_node_bandwidth=50 if is_h100 else 25, **job)
        rows.append({"model": row.model, "gpu": gpu} | job | figures)
    return show("mpt-fsdp", rows)


def nanotron() -> pd.DataFrame:
    rows = []
    refused = 0
    for row, config, settings in nanotron_runs(only_sound=True):
        try:
            figures = planned(as_file(config), row.step_s * 1000, **settings)
        except ChakraError:
            refused += 1
            continue
        rows.append({"billions": row.params_billions, "zero": row.zero_stage} | settings | figures)
    table = show("nanotron", rows)
    print(f"  {refused} rows have a layout that Megatron cannot run")
    return table


def nanotron_memory() -> None:
    """Only the memory is worked out, for all runs of the sweep."""
    answers = Counter()
    capacity = usable_bytes(gpu_named("h100-sxm"))
    for row, config, settings in nanotron_runs(only_sound=False):
        model = architecture_named(as_file(config), row.seq_len, Notes())
        job = (settings[key] for key in ("ranks", "batch", "sequence", "framework"))
        training = Training(model, *job, "bfloat16", "flash", False, False, False)
        layout = Layout(row.tp, row.pp, 1, 1, 1, row.microbatch_size, "none", row.dp, row.microbatches)
        is_valid = model.kv_heads % row.tp == 0 and row.pp <= model.layers
        answers[row.status, ShardedModel(training, layout).fullest.fits(capacity) if is_valid else "refused"] += 1
    for status, text in (("Success", "ran"), ("OOM", "ran out of memory")):
        fit, may, do_not, refused = (answers[status, answer] for answer in (True, None, False, "refused"))
        print(f"nanotron's runs that {text}: {fit} fit, {may} may fit, {do_not} do not, and {refused} are refused")


def megatron_a100() -> pd.DataFrame:
    rows = []
    for row in steps_of("megatron-a100").itertuples():
        model = gpt(row.hidden_size, row.attention_heads, row.layers, 50_257, dropout=0.1)
        layout = {"tp": row.tensor_parallelism, "pp": row.pipeline_parallelism, "microbatch": row.micro_batch}
        job = {"ranks": row.gpus, "batch": row.global_batch, "sequence": row.sequence_length}
        machine = {"gpu": "a100-sxm-80gb", "inter_node_bandwidth": 12.5}
        figures = planned(model, row.iteration_time_ms, recompute="full", attention="math", **layout, **job, **machine)
        rows.append({"billions": row.parameters_billion} | layout | figures)
    table = show("megatron-a100", rows)
    for billions, layouts in table.groupby("billions"):
        ours = layouts.real_ms * (1 + layouts.error)
        order = ours.rank().corr(layouts.real_ms.rank())
        chosen = layouts.real_ms[ours.idxmin()] / layouts.real_ms.min() - 1
        summary(f"  {billions}B", layouts.error)
        print(f"    rank correlation {order:.2f}; our first choice is {chosen:.1%} slower than the best")
    return table


def llama1b() -> pd.DataFrame:
    rows = []
    for row in steps_of("llama1b-h200").itertuples():
        backend = row.attention.partition("_")[0].lower()
        sizes = [str(row.batch), str(row.sequence)]
        result = dry_run(Path(__file__).with_name("scripts") / "llama1b.py", sizes, gpu="h200", attention=backend)
        case = {"attention": backend, "batch": row.batch, "sequence": row.sequence}
        rows.append(case | scored(result.step_us, result.step_range_us, row.step_ms))
    return show("llama1b-h200, by dry run", rows)


def speed() -> None:
    job = "llama3-70b --ranks 256 --batch 512 --sequence 8192 --json"
    one_layout = "--gpu h100-sxm --tp 4 --pp 8 --virtual-stages 5 --cp 1 --microbatch 1 --recompute none"
    for name, flags in (("One layout", one_layout), ("One GPU", "--gpu h100-sxm"), ("Two", "--gpu h100-sxm,b200")):
        start = time.perf_counter()
        command = [sys.executable, "-m", "chakra_tools", "plan", *job.split(), *flags.split()]
        figures = json.loads(subprocess.check_output(command))
        peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000
        counts = f"{len(figures['layouts'])} replayed, {sum(figures['not_replayed'].values())} pruned"
        print(f"{name}: {time.perf_counter() - start:.1f} s, {peak_mb:.0f} MB; {counts}")


SOURCES = {
    "megatron-b200": megatron_b200,
    "megatron-bridge": megatron_bridge,
    "torchtitan": torchtitan,
    "mpt-fsdp": mpt_fsdp,
    "nanotron": nanotron,
    "megatron-a100": megatron_a100,
}


def main() -> None:
    parts = SOURCES | {"nanotron-memory": nanotron_memory, "llama1b": llama1b, "speed": speed}
    chosen = [argument for argument in sys.argv[1:] if argument != "--rows"]
    tables = [table for part in chosen or parts if (table := parts[part]()) is not None]
    if len(tables) > 1:
        show("All steps", pd.concat(tables)[["error", "in_range", "range_width"]].to_dict("records"))


if __name__ == "__main__":
    main()
