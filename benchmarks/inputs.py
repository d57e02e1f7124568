"""Write one benchmark input: python -m benchmarks.inputs KIND SIZE FOLDER"""

import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

from sample_traces.generator import Hardware, Job, Style, run, write_traces
from sample_traces.generator.machine import Machine


def one_rank(steps: int, folder: Path, style: Style) -> None:
    job = Job(tensor=2, data=1, stages=(12,), microbatches=4, steps=steps)
    write_traces(job, run(job)[:1], folder, style)


def long_host(steps: int, folder: Path) -> None:
    """A host trace of many steps beside a device trace of one, with no ids."""
    one_rank(steps, folder / "long", Style(old=True))
    one_rank(1, folder, Style(old=True))
    (folder / "long" / "host.0.json").replace(folder / "host.0.json")
    shutil.rmtree(folder / "long")


def deep(depth: int, folder: Path) -> None:
    machine = Machine(0, Hardware())
    with ExitStack() as stack:
        for _ in range(depth):
            stack.enter_context(machine.op("aten::nested"))
            machine.kernel("kernel", 5_000)
    machine.advance_device()
    write_traces(Job(tensor=1, data=1, stages=(1,)), [machine], folder, Style(old=True))


def many_ranks(ranks: int, folder: Path, norms: int = 1) -> None:
    job = Job(tensor=2, data=ranks // 4, stages=(2, 2), microbatches=2, norms=norms)
    write_traces(job, run(job), folder)


KINDS = {
    "steps": lambda size, folder: one_rank(size, folder, Style()),
    "steps-without-ids": lambda size, folder: one_rank(size, folder, Style(old=True)),
    "long-host": long_host,
    "depth": deep,
    "ranks": many_ranks,
    "norms-on-1024-ranks": lambda size, folder: many_ranks(1024, folder, size),
}

if __name__ == "__main__":
    KINDS[sys.argv[1]](int(sys.argv[2]), Path(sys.argv[3]))
