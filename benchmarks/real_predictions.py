"""Predictions against real runs: of CPU jobs made here, and of public GPU runs where CHAKRA_PUBLIC_TRACES is set."""

import argparse
import gzip
import json
import os
import tempfile
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from chakra_tools import WhatIf, convert_job, load
from sample_traces.torchrun import train

SCRIPT = Path(__file__).with_name("real_jobs.py")
RANKS = {"small transformer": 1, "wide transformer": 1, "RNN": 1, "DDP": 2}
PAIRS = {  # the change, and the real run's step in microseconds
    "cuda-graph-whole": (WhatIf(graph_launch="forward+backward+optimizer"), 903),
    "cuda-graph-callables": (WhatIf(graph_launch="forward,backward"), 1339),
    "data-loader": (WhatIf(op_speeds={"DataLoader": 1000}), 128_000),
}


class Case(NamedTuple):
    name: str
    profiled: float
    predicted: float
    low: float
    high: float
    truth: float

    def __str__(self) -> str:
        return (
            f"{self.name}: profiled {self.profiled / 1000:.2f} ms, predicted {self.predicted / 1000:.2f}, "
            f"real {self.truth / 1000:.2f}: {self.predicted / self.truth - 1:+.1%}; "
            f"range {self.low / self.truth - 1:+.0%} to {self.high / self.truth - 1:+.0%}"
        )


def predicted(name: str, traces: Path, scratch: Path, what_if: WhatIf, truth: float) -> Case:
    prefix = Path(tempfile.mkdtemp(dir=scratch), "job")
    assert convert_job(traces, prefix, jobs=1).ok
    result = load(prefix).replay(what_if)
    return Case(name, result.baseline_step_us, result.step_us, *result.step_range_us, truth)


def typical(rounds: list[Case]) -> Case:
    """The round with the median error; each round has a truth of its own, as the machine's pace drifts."""
    return sorted(rounds, key=lambda case: case.predicted / case.truth)[len(rounds) // 2]


def on_the_cpu(model: str, rounds: int, scratch: Path) -> Iterator[list[Case]]:
    folder = scratch / model
    ranks = RANKS.get(model, 1)
    train(folder, ranks, model, str(rounds), script=SCRIPT)
    truths = json.loads((folder / "truths.json").read_text())
    slower = WhatIf(without_profiler=True, op_speeds={"^augment$": 1 / 3}, ranks=[ranks - 1])
    for name, detail, what_if, kind in (
        ("split", "split", WhatIf(without_profiler=True), "plain"),
        ("full", "full", WhatIf(without_profiler=True), "plain"),
        ("split, then a change", "split", slower, "changed"),
    ):
        yield [
            predicted(f"{model}, {name}", folder / f"{detail}{number}", scratch, what_if, median(truth[kind]))
            for number, truth in enumerate(truths)
        ]


def on_gpus(traces: Path, scratch: Path) -> Iterator[list[Case]]:
    for name, (what_if, truth) in PAIRS.items():
        yield [predicted(name, traces.parent / "measured" / name / "before", scratch, what_if, truth)]
    events = json.loads(gzip.decompress((traces / "linear" / "device.0.json.gz").read_bytes()))["traceEvents"]
    ends = sorted(e["ts"] + e["dur"] for e in events if e.get("ph") == "X" and e["name"].startswith("Optimizer.step"))
    unobserved = median(after - before for before, after in pairwise(ends))
    yield [predicted("linear", traces / "linear", scratch, WhatIf(without_profiler=True), unobserved)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(RANKS))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    public = os.environ.get("CHAKRA_PUBLIC_TRACES")
    everything = []
    with tempfile.TemporaryDirectory() as scratch:
        sources = [on_the_cpu(model, options.rounds, Path(scratch)) for model in options.models]
        for source in [*sources, *([on_gpus(Path(public), Path(scratch))] if public else [])]:
            for rounds in source:
                case = typical(rounds)
                errors = [one.predicted / one.truth - 1 for one in rounds]
                removed = (case.profiled - case.predicted) / (case.profiled - case.truth)
                more = f"; {removed:.0%} of the excess removed" if case.name.endswith(("full", "linear")) else ""
                print(f"{case}{more}; rounds {min(errors):+.0%} to {max(errors):+.0%}", flush=True)
                everything.append(rounds)
    for name, cases in (("median rounds", list(map(typical, everything))), ("all rounds", list(chain(*everything)))):
        inside = sum(case.low <= case.truth <= case.high for case in cases)
        width = median((case.high - case.low) / case.predicted for case in cases)
        print(f"Of {name}, {inside} of {len(cases)} ranges hold the truth; the median range is {width:.0%} wide")


if __name__ == "__main__":
    main()
