"""An edited dry run against the dry run of the changed script."""

from collections import Counter

import pytest
from helpers import ROOT, dry_run, gpu_file, keys, read_job

from chakra_tools import WhatIf, check_job, load

pytestmark = pytest.mark.slow

pytest.importorskip("torch")

LLAMA = ROOT / "benchmarks" / "scripts" / "changed_llama.py"
SIZES = "--model=1b --layers=6 --vocabulary=32000 --sequence=2048 --microbatch=2"


def totals(prefix):
    """Return each rank's collectives, and the FLOPs of all."""
    graphs = read_job(prefix)
    nodes = [(rank, node) for rank, graph in graphs.items() for node in graph.nodes]
    collectives = Counter((rank, node.comm.kind, node.comm.bytes) for rank, node in nodes if node.comm)
    flops = sum(node.num_ops for _, node in nodes if node.kernel and node.kernel.family in ("matmul", "attention"))
    return collectives, flops


@pytest.mark.parametrize(
    ("ranks", "traced", "edits", "changed"),
    [
        (4, "--tp=2 --batch=4", {"layers": 9, "batch": (2, 3)}, "--layers=9 --microbatch=3 --batch=6"),
        (4, "--pp=2 --batch=8", {"layers": 8, "microbatches": 5}, "--layers=8 --batch=20"),
        (
            2,
            "--bucket-mb=25 --dtype=float32 --batch=4",
            {"dtype": "bfloat16", "bucket_size": "90MB", "microbatches": 2},
            "--autocast --bucket-mb=90 --batch=8",
        ),
    ],
)
def test_the_same_collectives_flops_step_and_memory(tmp_path, ranks, traced, edits, changed):
    command = [f"--ranks={ranks}", "--gpu=h100-sxm", "-o"]
    dry_run(*command, tmp_path / "traced", LLAMA, *f"{SIZES} {traced}".split())
    truth = dry_run(*command, tmp_path / "changed", LLAMA, *f"{SIZES} {traced} {changed}".split())
    result = load(tmp_path / "traced").replay(WhatIf(**edits))
    result.save(tmp_path / "edited")

    assert check_job(tmp_path / "edited").faults == []
    assert totals(tmp_path / "edited") == totals(tmp_path / "changed")
    assert result.step_us == pytest.approx(truth["step_us"], rel=0.03)
    assert result.peak_bytes == pytest.approx(truth["peak_bytes"], rel=0.1)


@pytest.mark.parametrize("flags", [(), ("--compile",)])
def test_only_a_compiled_models_peak_in_another_type_is_an_upper_bound(tmp_path, flags):
    sizes = "--model=1b", "--layers=2", "--vocabulary=32000", "--sequence=256", "--dtype=float32"
    dry_run("--ranks=2", "--gpu=h100-sxm", "-o", tmp_path / "traced", LLAMA, *sizes, *flags)
    result = load(tmp_path / "traced").replay(WhatIf(dtype="bfloat16"))
    assert ("memory_of_compiled" in keys(result.notes)) == bool(flags)
    small = gpu_file(tmp_path, "small", memory_gb=0.6)
    assert load(tmp_path / "traced").replay(WhatIf(dtype="bfloat16", gpu=small)).fits is (None if flags else False)
