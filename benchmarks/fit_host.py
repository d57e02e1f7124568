"""Fit the host's costs to real steps of tiny models on this CPU, and judge them on the other half of the models."""

import subprocess
import sys
from unittest.mock import patch

import numpy as np

from benchmarks.dry_runs import SCRIPTS, recording_on_cpu
from chakra_tools.dryrun.programs import host_ns
from chakra_tools.hardware import host_costs

SCRIPT = "tiny_on_cpu.py"
COSTS = "OPERATOR_NS", "SUBCLASS_NS", "RECOMPUTED_NS", "FSDP_HOOK_NS"
FITTED = [
    "llama:plain",
    "gpt2:plain",
    "bert:inference",
    "phi3:recompute",
    "qwen3:optimizer",
    "llama:fsdp",
    "llama:tensor",
]
HELD_OUT = [
    "gemma2:plain",
    "falcon:plain",
    "mistral:inference",
    "olmo2:recompute",
    "bert:optimizer",
    "qwen3:fsdp",
    "qwen2:tensor",
]


def stated_ns(case: str, costs: dict[str, float]) -> float:
    program = recording_on_cpu(SCRIPT, 2 if case.endswith(("fsdp", "tensor")) else 1, "dry", case).programs[0]
    with patch.multiple(host_costs, **costs):
        return sum(host_ns(program, event) for event in program.events)


def main() -> None:
    cases = FITTED + HELD_OUT
    printed = subprocess.check_output([sys.executable, SCRIPTS / SCRIPT, "real", *cases])
    real = np.array(printed.split(), float) * 1e6
    nothing = dict.fromkeys(COSTS, 0)
    rest = np.array([stated_ns(case, nothing) for case in cases])
    counts = np.array([[stated_ns(case, nothing | {cost: 1}) for cost in COSTS] for case in cases]) - rest[:, None]

    fitted = slice(len(FITTED))
    best = np.linalg.lstsq((counts / real[:, None])[fitted], (1 - rest / real)[fitted])[0]
    in_use = np.array([getattr(host_costs, cost) for cost in COSTS])
    for cost, here, ours in zip(COSTS, best, in_use, strict=True):
        print(f"{cost}: {here:,.0f} here, and {ours:,} in use")
    errors = (counts @ in_use + rest) / real - 1
    for case, time_ns, error in zip(cases, real, errors, strict=True):
        print(f"{case}{' (held out)' * (case in HELD_OUT)}: {time_ns / 1e6:.1f} ms; those in use give {error:+.0%}")
    held_out = errors[len(FITTED) :]
    print(f"Held out: median {np.median(abs(held_out)):.1%}; with their signs, {np.median(held_out):+.1%}")


if __name__ == "__main__":
    main()
