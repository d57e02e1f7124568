"""Our replay beside ns-3, for five whole jobs on three networks: python -m benchmarks.ns3_jobs PROGRAM [JOB...]

PROGRAM is ASTRA-sim's ns-3 backend. The DDP job needs the public traces, in CHAKRA_PUBLIC_TRACES.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from benchmarks.astra_sim import FIXED
from chakra_tools import Cluster, WhatIf, load, plan

# ns-3 can only afford small models, so the cards are slow enough for their communication to show.
NODES = Cluster(gpus_per_node=4, intra_node_bandwidth=None, inter_node_bandwidth=25 / 8)
TREE = replace(NODES, gpus_per_leaf=8, routing="ecmp")
NETWORKS = {"1:1": TREE, "4:1": replace(TREE, oversubscription=4), "rails": replace(TREE, rails=True)}
TIE = 0.02  # steps that differ by less count as equal

DENSE = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "vocab_size": 4096,
}
EXPERTS = DENSE | {
    "model_type": "mixtral",
    "intermediate_size": 1024,
    "num_local_experts": 16,
    "num_experts_per_tok": 2,
}


def planned(config: dict, ranks: int, batch: int, sequence: int, **layout):
    def write(prefix: Path) -> None:
        model = prefix.with_name("config.json")
        model.write_text(json.dumps(config))
        job = {"ranks": ranks, "batch": batch, "sequence": sequence, "gpu": "h100-sxm", "cluster": NODES}
        plan(model, output=prefix, **job, **FIXED | layout)

    return write


def scaled(trace: str, ranks: int):
    def write(prefix: Path) -> None:
        job = load(Path(os.environ["CHAKRA_PUBLIC_TRACES"], trace))
        job.scale(ranks, WhatIf(cluster=NODES, without_profiler=True)).save(prefix)

    return write


JOBS = {
    "DDP": scaled("kineto-ddp", 16),
    "FSDP": planned(DENSE, 16, batch=16, sequence=2048, framework="torchtitan"),
    "TPxDP": planned(DENSE, 32, batch=16, sequence=1024, tp=2),
    "PPxDP": planned(DENSE | {"num_hidden_layers": 4}, 16, batch=16, sequence=2048, pp=4),
    "MoE": planned(EXPERTS, 16, batch=16, sequence=2048, ep=16),
}


def command(*words: object) -> tuple[dict, float]:
    """Return what a command prints with --json, and its seconds."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "chakra_tools", *map(str, words), "--json"], stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout), time.perf_counter() - began


def compare(prefix: Path, cluster: Cluster, program: str) -> dict:
    """Return both steps, and the seconds that each simulator takes. Ours include loading the job."""
    file = prefix.with_name("cluster.json")
    file.write_text(json.dumps(cluster.given()))
    began = time.perf_counter()
    load(prefix).replay(WhatIf(cluster=cluster))
    in_process_s = time.perf_counter() - began
    replayed, replay_s = command("replay", prefix, "--cluster", file)
    simulated, simulate_s = command("simulate", prefix, "--cluster", file, "--backend", "ns3", "--astra-sim", program)
    return simulated | {
        "ours_us": replayed["step_us"],
        "error": replayed["step_us"] / simulated["astra_sim_step_us"] - 1,
        "in_process": simulated["seconds"] / in_process_s,
        "by_command": simulate_s / replay_s,
    }


def order_of(steps: list[float]) -> list[int]:
    """Return, for each pair of networks, -1 if the first is faster, 1 if it is slower, and 0 for a tie."""
    return [(one > other * (1 + TIE)) - (other > one * (1 + TIE)) for one, other in combinations(steps, 2)]


def verdict(runs: list[dict]) -> str:
    ours, theirs = (order_of([run[key] for run in runs]) for key in ("ours_us", "astra_sim_step_us"))
    if ours == theirs:
        return "the same"
    return "reversed" if any(one * other < 0 for one, other in zip(ours, theirs, strict=True)) else "one has a tie"


def main(program: str, names: list[str]) -> None:
    print("| Job | Network | Ours, ms | ns-3, ms | Ours is | Traffic, GB | ns-3, s | Said | In process | By command |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    by_job: dict[str, list[dict]] = {}
    for name in names or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            JOBS[name](prefix := Path(folder, "job"))
            for network, cluster in NETWORKS.items():
                run = compare(prefix, cluster, program)
                by_job.setdefault(name, []).append(run)
                steps = f"{run['ours_us'] / 1000:.1f} | {run['astra_sim_step_us'] / 1000:.1f} | {run['error']:+.1%}"
                said = run["estimate"]
                cost = f"{said['traffic_bytes'] / 1e9:.1f} | {run['seconds']:.0f} | {said['seconds']:.0f}"
                speeds = f"{run['in_process']:.0f} | {run['by_command']:.0f}"
                print(f"| {name} | {network} | {steps} | {cost} | {speeds} |", flush=True)
                for cause in run["causes"][:2]:
                    print(f"    {cause['change_us'] / 1000:+.1f} ms: {cause['text']}", file=sys.stderr)

    print("\nThe networks' order:", ", ".join(f"{name}: {verdict(runs)}" for name, runs in by_job.items()))
    runs = [run for of_job in by_job.values() for run in of_job]
    errors = [abs(run["error"]) for run in runs]
    within = sum(error <= 0.15 for error in errors)
    print(f"Within 15%: {within} of {len(runs)}; median {statistics.median(errors):.1%}, worst {max(errors):.1%}")
    most_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    said_gb = max(run["estimate"]["memory_bytes"] for run in runs) / 1e9
    print(f"The largest run took {most_gb:.2f} GB, and {said_gb:.2f} were said")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
