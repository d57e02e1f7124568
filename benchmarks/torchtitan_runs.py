"""Dry-run torchtitan itself with the flags that a plan prints, and hold it against the plan and against real steps.

It needs the environment of `make test-frameworks`. Arguments choose the parts.
"""

import json
import sys
from pathlib import Path

import pandas as pd

from benchmarks.plans import SCRATCH, scored, show, steps_of, summary, torchtitan_gpu
from chakra_tools import dry_run, plan

FIXED = {"tp": 1, "pp": 1, "virtual_stages": 1, "cp": 1, "ep": 1, "microbatch": 1, "recompute": "selective"}
LAYOUTS = [
    ("llama3-8b", {"ranks": 8, "batch": 8}),
    ("llama3-8b", {"ranks": 8, "batch": 8, "compile": False}),
    ("llama3-8b", {"ranks": 64, "batch": 128, "recompute": "none"}),
    ("llama3-8b", {"ranks": 16, "batch": 16, "tp": 4, "microbatch": 4, "recompute": "full"}),
    ("llama3-8b", {"ranks": 8, "batch": 2, "cp": 4, "sequence": 32_768}),
    ("llama3-8b", {"ranks": 16, "batch": 32, "pp": 4}),
    ("llama3-8b", {"ranks": 16, "batch": 16, "pp": 2, "tp": 2, "virtual_stages": 2, "compile": False}),
    ("llama3-70b", {"ranks": 128, "batch": 64, "tp": 8, "microbatch": 4, "recompute": "full"}),
    ("deepseek-v2-lite", {"ranks": 8, "batch": 16, "ep": 8, "microbatch": 2, "sequence": 4096, "compile": False}),
    ("llama3-8b", {"ranks": 8, "batch": 16, "pp": 2, "virtual_stages": 3, "recompute": "none", "sequence": 4096}),
    # The plan's operators were written down from dry runs of the layouts above, and from none of those below.
    ("llama3-8b", {"ranks": 32, "batch": 64, "tp": 2, "microbatch": 2}),
    ("llama3-70b", {"ranks": 64, "batch": 16, "tp": 4, "recompute": "full", "compile": False}),
    ("qwen3-14b", {"ranks": 16, "batch": 32, "microbatch": 2, "sequence": 4096}),
]


def data_flags(sequence: int) -> list[str]:
    """A tokenizer of one word, and documents that each fill a sequence."""
    folder = Path(SCRATCH.name, f"data-{sequence}")
    (folder / "text").mkdir(parents=True, exist_ok=True)
    model = {"type": "BPE", "merges": [], "vocab": {"<s>": 0, "</s>": 1, "a": 2}}
    (folder / "tokenizer.json").write_text(json.dumps({"pre_tokenizer": {"type": "Whitespace"}, "model": model}))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    (folder / "text" / "data.json").write_text((json.dumps({"text": "a " * (sequence - 2)}) + "\n") * 600)
    return [f"--hf_assets_path={folder}", "--dataloader.dataset=c4_test", f"--dataloader.dataset_path={folder}/text"]


def plan_and_dry_run(model: str, gpu, **settings):
    settings = FIXED | {"sequence": 8192} | settings
    (layout,) = plan(model, framework="torchtitan", gpu=gpu, inter_node_bandwidth=50, **settings).itertuples()
    *flags, subcommand = layout.flags
    args = [*flags, *data_flags(settings["sequence"]), subcommand]
    result = dry_run("torchtitan.train", args, module=True, ranks=settings["ranks"], gpu=gpu, inter_node_bandwidth=50)
    return layout, result


def against_plans() -> None:
    rows = []
    for model, settings in LAYOUTS:
        layout, result = plan_and_dry_run(model, "h100-sxm", **settings)
        errors = {"step": layout.step_us / result.step_us - 1, "memory": layout.peak_bytes / result.peak_bytes - 1}
        errors["reserved"] = layout.reserved_bytes / result.reserved_bytes - 1
        print(model, settings, ", ".join(f"{name} {error:+.1%}" for name, error in errors.items()), flush=True)
        rows.append(errors)
    for name, errors in pd.DataFrame(rows).items():
        summary(f"Plans against dry runs, {name}", errors)


def against_steps() -> None:
    """The rows that torchtitan's flags can start: those in bfloat16 with no overlap of tensor parallelism."""
    rows = []
    for row in steps_of("torchtitan").query("float8.isna() and not async_tp").itertuples():
        layout = {"tp": row.tp, "microbatch": row.local_batch, "compile": row.compile}
        layout["recompute"] = "selective" if row.recompute == "op" else row.recompute
        job = {"ranks": row.gpus, "batch": row.fsdp * row.local_batch}
        _, result = plan_and_dry_run(f"llama3-{row.model}", torchtitan_gpu(), **job, **layout)
        figures = scored(result.step_us, result.step_range_us, row.step_s * 1000)
        figures["reserved_error"] = result.reserved_bytes / 2**30 / row.reserved_gib - 1
        rows.append({"model": row.model} | job | layout | figures)
    summary("  Reserved memory", show("torchtitan, by dry run", rows).reserved_error)


if __name__ == "__main__":
    parts = {"plans": against_plans, "steps": against_steps}
    for part in [argument for argument in sys.argv[1:] if argument != "--rows"] or parts:
        parts[part]()
