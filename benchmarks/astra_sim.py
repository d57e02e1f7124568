"""Our step beside ASTRA-sim's, on the same graphs and their starter files: python -m benchmarks.astra_sim PROGRAM"""

import sys
import tempfile
from itertools import product
from pathlib import Path

from chakra_tools import dry_run, plan, simulate

LLAMA = Path(__file__).parent.parent / "examples" / "llama.py"
FIXED = {"tp": 1, "pp": 1, "virtual_stages": 1, "cp": 1, "ep": 1, "microbatch": 1, "recompute": "none"}


def llama(flags: str, sequences_per_rank: float):
    def write(prefix: Path, ranks: int, **machine) -> list[str]:
        args = f"--model=8b --batch={round(ranks * sequences_per_rank)} {flags}".split()
        return [note.key for note in dry_run(LLAMA, args, ranks=ranks, output=prefix, **machine).notes]

    return write


def planned(model: str, **layout):
    def write(prefix: Path, ranks: int, **machine) -> list[str]:
        frame = plan(
            model, layers=4, ranks=ranks, batch=ranks, sequence=4096, output=prefix, **machine, **FIXED | layout
        )
        return [note["key"] for note in frame.attrs["notes"]]

    return write


JOBS = {
    "FSDP": llama("", 1),
    "TP 2 x FSDP": llama("--tp=2", 1 / 2),
    "TP 4 x PP 4": planned("llama3-70b", tp=4, pp=4),
    "TP 8 x PP 2": planned("llama3-70b", tp=8, pp=2),
    "EP 8, in Megatron": planned("mixtral-8x7b", ep=8),
    "EP 16 x FSDP": planned("deepseek-v2-lite", ep=16, framework="torchtitan"),
    "EP 8 x PP 2": planned("qwen3-30b-a3b", ep=8, pp=2),
}


def main(program: str, *chosen: str) -> None:
    """Further arguments choose the jobs by name."""
    jobs = {name: JOBS[name] for name in chosen or JOBS}
    print("| Job | Ranks | GB/s | Our step | Theirs | Their window | Warned | Largest cause |")
    for (name, write), ranks, bandwidth in product(jobs.items(), (16, 64), (50, 12.5)):
        with tempfile.TemporaryDirectory() as scratch:
            prefix = Path(scratch, "job")
            notes = write(prefix, ranks, gpu="h100-sxm", inter_node_bandwidth=bandwidth)
            result = simulate(prefix, astra_sim=program)
        is_warned = any(key.startswith("slow_link") for key in notes)
        cause = " ".join(cause.text for cause in result.causes[:1])
        in_window = result.astra_sim_window_us / result.window_us - 1
        figures = (
            f"{result.step_us / 1000:.1f} ms | {result.change:+.1%} | {in_window:+.1%} | {'yes' if is_warned else ''}"
        )
        print(f"| {name} | {ranks} | {bandwidth} | {figures} | {cause} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
