"""Predict each change to each synthetic job from one run, and compare with the run in which it was really made."""

import argparse
import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from chakra_tools import WhatIf, convert_job, replay_job
from sample_traces.generator import Hardware, Job, run, write_traces
from sample_traces.generator.jobs import JOBS

LATENCIES = ["3,1.5,8", "8,1,2", "5,0,0", "9,2,5"]
SPEEDS = [
    *({part: speed} for part, speed in (("gpu", 2), ("gpu", 0.5), ("host", 3), ("host", 0.3))),
    *({"network": speed} for speed in (4, 0.25)),
    {"gpu": 3, "host": 2, "network": 0.5},
    {"gpu": 4, "host": 8},
]
PLANS = ["forward+backward,optimizer", "forward+backward+optimizer", "forward,backward,optimizer"]


def changes(job: Job, hardware: Hardware) -> Iterator[tuple[str, WhatIf, Job, Hardware]]:
    for speeds in SPEEDS:
        what_if = WhatIf(**{f"{part}_speed": speed for part, speed in speeds.items()})
        yield "Device, host and network speed", what_if, job, replace(hardware, **speeds)
    yield "A straggler", WhatIf(gpu_speed=0.5, ranks=[1]), job, replace(hardware, slow_rank=1)
    moved = {"collectives_on_compute_stream": True}
    yield "Collectives on the compute stream", WhatIf(**moved), replace(job, **moved), hardware
    if job.host_syncs:
        yield "No host syncs", WhatIf(no_host_syncs=""), replace(job, host_syncs=False), hardware
        return
    for mode, plan in itertools.product(("replay", "lazy"), PLANS):
        graphed = replace(job, graphs=tuple(tuple(graph.split("+")) for graph in plan.split(",")), graph_mode=mode)
        yield f"Graph launch, {mode}", WhatIf(graph_launch=plan, graph_mode=mode), graphed, hardware


def outcomes(job: Job, latencies: str) -> list[tuple[str, float, float]]:
    """For each change: its kind, its size and the error, each on the rank where it is largest."""
    launch, queued, handover = (round(float(us) * 1000) for us in latencies.split(","))
    hardware = Hardware(launch_latency=launch, queued_gap=queued, stream_handover=handover)
    found = []
    with tempfile.TemporaryDirectory() as scratch:
        write_traces(job, run(job, hardware), Path(scratch, "traces"))
        convert_job(Path(scratch, "traces"), Path(scratch, "job"), jobs=1)
        for kind, what_if, *truth in changes(job, hardware):
            pairs = list(zip(replay_job(Path(scratch, "job"), what_if).ranks, run(*truth), strict=True))
            size = max((real.duration / 1000 / rank.baseline_us - 1 for rank, real in pairs), key=abs)
            found.append((kind, size, max(abs(rank.simulated_us * 1000 / real.duration - 1) for rank, real in pairs)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("latencies", nargs="*", default=LATENCIES, help="LAUNCH,QUEUED,HANDOVER in microseconds")
    runs = itertools.product(JOBS.values(), parser.parse_args().latencies)
    by_kind = defaultdict(list)
    with ProcessPoolExecutor() as pool:
        for kind, size, error in itertools.chain.from_iterable(pool.map(outcomes, *zip(*runs, strict=True))):
            by_kind[kind].append((size, error))
    for kind, cases in by_kind.items():
        sizes, errors = zip(*cases, strict=True)
        print(
            f"{kind}: {len(cases)} cases, changes of {min(sizes):+.0%} to {max(sizes):+.0%}, "
            f"worst error {max(errors):.1%}, {sum(error > 0.03 for error in errors)} over 3%"
        )


if __name__ == "__main__":
    main()
