"""Convert exports of up to a million kernels, and Kineto traces of the same events: python -m benchmarks.nsight"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import BIN, measure
from tests.nsight_export import Export

KERNEL = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>(int)"


def write_export(kernels: int, path: Path) -> None:
    """Each kernel has its launch and its operator, so there are three rows for each."""
    process = Export(path).process()
    for number in range(kernels):
        start = 20 * number
        process.range(f"aten::add, seq = {number}, op_id = {number + 1}, sizes = [[64, 64], [64, 64], []]", start, 10)
        process.launch(KERNEL, start + 2, start + 6, 8)
    process.export.write()


def write_kineto(kernels: int, path: Path) -> None:
    """It has only the arguments that the export has too, and no indentation, so it is leaner than a real one."""
    shapes = {"Input Dims": [[64, 64], [64, 64], []], "Input type": ["", "", ""]}
    with open(path, "w") as stream:
        stream.write('{"traceEvents": [{"ph": "M"}')
        for number in range(kernels):
            start = 1000 + 20 * number
            on_host = {"ph": "X", "pid": 100, "tid": 1}
            ids = {"correlation": number + 1}
            numbers = {"Sequence number": number, "Record function id": number + 1}
            events = [
                on_host | {"cat": "cpu_op", "name": "aten::add", "ts": start, "dur": 10, "args": numbers | shapes},
                on_host | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": start + 2, "dur": 1, "args": ids},
                {"ph": "X", "pid": 0, "tid": 7, "cat": "kernel", "name": KERNEL, "ts": start + 6, "dur": 8},
            ]
            events[2]["args"] = ids | {"device": 0, "stream": 7, "grid": [4, 2, 1]}
            stream.writelines(f",\n{json.dumps(event)}" for event in events)
        stream.write("]}")


WRITERS = {"export.sqlite": write_export, "kineto.json": write_kineto}


def main() -> None:
    for kernels in (100_000, 1_000_000):
        for name in WRITERS:
            with tempfile.TemporaryDirectory() as scratch:
                path = Path(scratch, name)
                measure([sys.executable, "-m", "benchmarks.nsight", kernels, path], Path.cwd())
                cost = measure([BIN / "chakra", "convert", path, "-o", "job", "--jobs=1"], Path(scratch))
            each_us = cost.cpu / (3 * kernels) * 1e6
            print(f"{kernels:,} kernels, {name}: {cost.cpu:.1f} s, {each_us:.1f} us an event, {cost.megabytes:,.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:]:  # in a process of its own, since a child's peak memory starts at its parent's
        WRITERS[Path(sys.argv[2]).name](int(sys.argv[1]), Path(sys.argv[2]))
    else:
        main()
