"""A real check of a prediction: capture a 2-rank Gloo run, then the same run with a known delay on one rank."""

import argparse
import tempfile
from pathlib import Path

from chakra_tools import WhatIf, convert_job, replay_job
from sample_traces.torchrun import train

STEPS, LOAD_MS, DELAY_MS = 20, 10, 20


def capture(folder: Path, *load_ms: float) -> Path:
    train(folder / "traces", 2, "--mode=ddp", f"--steps={STEPS}", "--load-ms", *map(str, load_ms))
    convert_job(folder / "traces", folder / "job")
    return folder / "job"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    slower = WhatIf(op_speeds={"^load batch$": LOAD_MS / (LOAD_MS + DELAY_MS)}, ranks=[1])
    print(f"{STEPS} steps; on rank 1, 'load batch' goes from {LOAD_MS} to {LOAD_MS + DELAY_MS} ms")
    for _ in range(parser.parse_args().runs):
        with tempfile.TemporaryDirectory() as scratch:
            predicted = replay_job(capture(Path(scratch, "before"), LOAD_MS), slower)
            measured = replay_job(capture(Path(scratch, "after"), LOAD_MS, LOAD_MS + DELAY_MS))
        print(
            "; ".join(
                f"rank {a.rank}: {a.profiled_us / 1000:.0f} ms, predicted {a.simulated_us / 1000:.0f}, "
                f"measured {b.profiled_us / 1000:.0f} ({a.simulated_us / b.profiled_us - 1:+.1%})"
                for a, b in zip(predicted.ranks, measured.ranks, strict=True)
            )
        )


if __name__ == "__main__":
    main()
