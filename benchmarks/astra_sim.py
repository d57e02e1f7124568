"""Our prediction beside ASTRA-sim's, on the same graphs and cluster: python -m benchmarks.astra_sim PROGRAM"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from chakra_tools import WhatIf, convert_job, load

JOBS = {
    "synthetic TP x PP x DP": (Path(__file__).parent.parent / "sample_traces" / "synthetic-gpu", False),
    "kineto-ddp": (Path(os.environ["CHAKRA_PUBLIC_TRACES"], "kineto-ddp"), True),
}


def astra_ms(program: str, command: str, ranks: int, folder: str) -> float:
    printed = subprocess.run([program, *shlex.split(command)[1:]], capture_output=True, text=True, cwd=folder).stdout
    ends = re.findall(r"sys\[\d+\] finished, (\d+) cycles", printed)
    if len(ends) != ranks:
        sys.exit(f"Only {len(ends)} of {ranks} ranks finished.")
    return max(map(int, ends)) / 1e6


def window_ms(result) -> float:
    return max(rank.simulated_us for rank in result.ranks) / 1000


def main(program: str) -> None:
    print("| Job | Ranks | GB/s | Ours, ms | With `--slots` | ASTRA-sim | Difference |\n|---|--:|--:|--:|--:|--:|--:|")
    for (name, (traces, unprofiled)), ranks, bandwidth in product(JOBS.items(), (8, 64), (2, 12.5, 50)):
        with tempfile.TemporaryDirectory() as scratch:
            convert_job(traces, Path(scratch, "traced"))
            what_if = WhatIf(gpus_per_node=4, inter_node_bandwidth=bandwidth, without_profiler=unprofiled)
            wider = load(Path(scratch, "traced")).scale(ranks, what_if)
            theirs = astra_ms(program, wider.save(Path(scratch, "job")).astra_sim_command, ranks, scratch)
            ours = window_ms(wider.prediction)
            slots = window_ms(wider.replay(slots=True))
        print(
            f"| {name} | {ranks} | {bandwidth} | {ours:.1f} | {slots:.1f} | {theirs:.1f} | {theirs / ours - 1:+.0%} |"
        )


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]))
