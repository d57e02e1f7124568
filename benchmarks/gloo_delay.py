"""A real check of a prediction: capture a 2-rank Gloo run, then the same run with a known delay on one rank."""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from chakra_tools import WhatIf, convert_job, replay_job

TRAIN = Path(__file__).parent.parent / "sample_traces" / "train_on_gloo.py"
STEPS, LOAD_MS, DELAY_MS = 20, 10, 20


def capture(folder: Path, *load_ms: float) -> Path:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    training = [TRAIN, folder / "traces", "--mode=ddp", f"--steps={STEPS}", "--load-ms", *map(str, load_ms)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(
        [*launcher, f"--master-port={port}", *training], check=True, capture_output=True, env=os.environ | loopback
    )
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
