"""What a plan says of its layouts. The fields are the keys of `--json`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from chakra_tools.hardware.op_spec import OpSpec
from chakra_tools.hardware.utilisation import Utilisation, model_flops, utilisation_of
from chakra_tools.notes import Note, Notes
from chakra_tools.planning.costs import CostModel
from chakra_tools.planning.search import Replayed
from chakra_tools.planning.sharded_model import ShardedModel

_US_PER_DAY = 86_400e6


@dataclass
class LayoutFigures:
    gpu: str
    tp: int
    pp: int
    virtual_stages: int
    cp: int
    ep: int
    microbatch: int
    recompute: str
    dp: int
    microbatches: int
    step_us: float
    step_range_us: list[float]
    tokens_per_s_per_gpu: float
    mfu: float | None
    hfu: float | None
    peak_dtype: str | None  # whose peak those two are shares of
    peak_tflops: float | None
    peak_bytes: int  # allocated, on the fullest rank
    reserved_bytes: int
    memory_parts: dict[str, int]
    fits: bool | None  # None where the tensors fit, but perhaps not with workspaces and the allocator's gaps
    days: float | None  # for the tokens that were given
    cost: float | None
    parts_us: dict[str, float]  # where the busiest stage's step goes
    limited_by: str  # the largest part but for compute
    is_tied_with_best: bool  # among the layouts that fit its GPU, ranks and network
    flags: list[str]
    environment: dict[str, str]  # the variables that it needs
    ranks: int
    network: str  # the settings in which it differs from the other networks that were tried, if any were
    price: float | None  # of a GPU-hour, with its share of the network

    @property
    def offer(self) -> tuple[str, int, str]:
        return self.gpu, self.ranks, self.network


@dataclass
class PlanFigures:
    model: str
    parameters: int
    ranks: int  # of the fastest layout
    batch: int
    sequence: int
    framework: str
    dtype: str
    attention: dict[str, str]  # the backend, by GPU
    capacity_bytes: dict[str, int]  # for tensors, by GPU
    layouts: list[LayoutFigures]  # the fastest first, and those that do not fit last
    not_replayed: dict[str, int]  # the other layouts: "too_large", and "too_slow" by their lower bound
    would_fit: dict[str, str]  # by each GPU that no layout fits, with its ranks if several numbers were tried
    notes: list[Note]
    astra_sim_command: str | None = None


def _utilisation(model: ShardedModel, costs: CostModel, step_us: float, notes: Notes) -> Utilisation:
    flops: dict[str, float] = defaultdict(float)
    of_model = 0.0
    for kind, block in model.blocks.items():
        runs = sum(counts[kind] for counts in model.stage_counts) * model.layout.microbatches * model.layout.stage_ranks
        for operators, is_recomputed in ((block.forward, False), (block.backward, False), (block.recomputed, True)):
            for operator in operators:
                if isinstance(operator, OpSpec):
                    workload = costs.timed(operator).kernel.workload
                    flops[workload.dtype] += runs * workload.flops
                    of_model += 0 if is_recomputed else runs * model_flops(workload.flops, workload.attention)
    return utilisation_of(costs.gpu, flops, of_model, step_us * model.training.ranks, notes)


def figures_of(
    replayed: Replayed, costs: CostModel, network: str, tokens: float | None, price: float | None, notes: Notes
) -> LayoutFigures:
    model, time, fits = replayed
    training = model.training
    tokens_per_step = training.batch * training.sequence
    days = None if tokens is None else tokens / tokens_per_step * time.step_us / _US_PER_DAY
    overheads = {part: time_us for part, time_us in time.parts_us.items() if part != "compute"}
    largest = max(overheads, key=lambda part: overheads[part])
    return LayoutFigures(
        gpu=costs.gpu.label,
        **model.layout._asdict(),
        step_us=time.step_us,
        step_range_us=time.range_us,
        tokens_per_s_per_gpu=tokens_per_step / training.ranks / time.step_us * 1e6,
        **_utilisation(model, costs, time.step_us, notes)._asdict(),
        peak_bytes=model.fullest.peak,
        reserved_bytes=model.fullest.reserved or 0,
        memory_parts=model.fullest.parts,
        fits=fits,
        days=days,
        cost=None if days is None or price is None else days * 24 * training.ranks * price,
        parts_us=time.parts_us,
        limited_by=largest if overheads[largest] > 0.01 * time.step_us else "compute",
        is_tied_with_best=False,
        flags=model.framework.launch_flags(training, model.layout),
        environment=model.framework.environment(training, model.layout),
        ranks=training.ranks,
        network=network,
        price=price,
    )
