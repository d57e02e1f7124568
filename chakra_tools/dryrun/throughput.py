"""What a step achieves: its FLOPs, its share of the GPUs' peak, and its tokens."""

from __future__ import annotations

import json
from collections import Counter
from math import prod

from chakra_tools.dryrun.program import Program
from chakra_tools.dryrun.timer import TimedProgram
from chakra_tools.hardware.arithmetic import dtype_on
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.operator_time import Workload
from chakra_tools.model.record_names import BACKWARD_PREFIX

_BYTES_OF_AN_ACTIVATION = (2, 4)
_MAIN_SHARE = 0.1  # of the FLOPs


def model_flops(workload: Workload) -> float:
    """Attention's backward computes the scores again, as one of its five products. MFU counts no recomputation."""
    is_attention_backward = workload.attention is not None and workload.attention.is_backward
    return workload.flops * 4 / 5 if is_attention_backward else workload.flops


def mfu(flops: float, step_us: float, ranks: int, gpu: Gpu, dtype: str) -> float:
    """By custom, training in a type narrower than 16 bits is held against the peak of 16 bits."""
    if dtype not in ("float64", "float32", "tf32", "float16", "bfloat16"):
        dtype = "bfloat16" if "bfloat16" in gpu.tflops else "float16"
    return flops / (step_us * ranks * gpu.tflops[dtype_on(gpu, dtype)] * 1e6)


def main_dtypes_of(flops: dict[str, int]) -> list[str]:
    """MFU is held against the fastest of these. Against a slower one's peak it could pass 100%."""
    return [dtype for dtype, count in flops.items() if count >= _MAIN_SHARE * sum(flops.values())]


def flops_by_dtype(programs: list[TimedProgram], representatives: list[int]) -> Counter[str]:
    ranks_like = Counter(representatives)
    flops: Counter[str] = Counter()
    for timed in programs:
        for _, kernel in timed.launches():
            flops[kernel.workload.dtype] += kernel.workload.flops * ranks_like[timed.program.rank]
    return flops


def model_flops_of(programs: list[TimedProgram], representatives: list[int]) -> float:
    ranks_like = Counter(representatives)
    return sum(
        model_flops(kernel.workload) * ranks_like[timed.program.rank]
        for timed in programs
        for event, kernel in timed.launches()
        if not event.is_recomputed
    )


def tokens_of(programs: list[Program], representatives: list[int]) -> float:
    """Return how many tokens all ranks embed, or 0 if none can be seen."""
    ranks_like = Counter(representatives)
    return sum(_tokens_of_rank(program) * ranks_like[program.rank] for program in programs)


def _tokens_of_rank(program: Program) -> float:
    """Tokens are what the table with the most rows is asked for. Ranks that sum their activations share them."""
    lookups = []  # the table's shape, and the number of indices
    for event in program.events:
        info = program.info_of(event)
        if info and info.name == "aten::embedding" and not event.is_recomputed:
            table, indices = json.loads(info.signature.input_shapes)[:2]
            lookups.append((tuple(table), prod(indices)))
    if not lookups:
        return 0
    largest, per_call = max(lookups)
    tokens = sum(count for table, count in lookups if table == largest)
    activation_sizes = {per_call * largest[-1] * item_size for item_size in _BYTES_OF_AN_ACTIVATION}
    return tokens / _tensor_parallel_size(program, activation_sizes)


def _tensor_parallel_size(program: Program, activation_sizes: set[int]) -> int:
    """Look at the first forward pass alone, since gradients may have an activation's size by chance."""
    for event in program.events:
        if event.name.startswith(BACKWARD_PREFIX):
            break
        collective = event.collective
        if collective and collective.kind in ("all_reduce", "reduce_scatter") and collective.bytes in activation_sizes:
            return program.groups[collective.group].size
    return 1
