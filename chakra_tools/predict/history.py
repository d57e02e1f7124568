"""Let changes made one after another, through written graphs, come out as if they had been made at once.

Changes that are made at once have an order: the profiler's removal, the model, the program, and then hardware and
speeds. A prediction records what a later change of an earlier kind needs. Where no record can do that, it is refused.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import msgspec

from chakra_tools.errors import ChakraError
from chakra_tools.job.info import (
    FEWER_MICROBATCHES,
    GPU_SPEED,
    GRAPH_LAUNCH,
    HOST_SPEED,
    LAZY_LAUNCH,
    OP_SPEED,
    OTHER_DTYPE,
    OTHER_GPU,
    OTHER_LAYERS,
)
from chakra_tools.job.job import Job
from chakra_tools.job.replay.run import usual_lags
from chakra_tools.predict.changes import Changed
from chakra_tools.predict.edits.profiler import AT_ONCE, profiler_costs
from chakra_tools.predict.edits.selection import chosen_ranks
from chakra_tools.predict.what_if import WhatIf


def with_history(changed: Changed) -> Job:
    """Return the changed job, with its profiler's cost, its lags and its kinds of change in each rank's account."""
    job = changed.run.job
    if not changed.descriptions or not job.is_ours.all():
        return job
    what_if = changed.what_if
    infos = tuple(info.copy() for info in job.infos)
    host_speeds = [*what_if.op_speeds.items(), *([(None, what_if.host_speed)] if what_if.host_speed != 1 else [])]
    has_profiler = not any(info.profiling.removed for info in infos)
    costs = profiler_costs(changed.original) if has_profiler else [None] * len(infos)
    for info, cost, lags, is_chosen in zip(
        infos, costs, usual_lags(changed.original.job), chosen_ranks(job, what_if.ranks), strict=True
    ):
        if cost and is_chosen:
            speeds = (*cost.host_speeds, *((regex, float(speed)) for regex, speed in host_speeds))
            cost = msgspec.structs.replace(cost, host_speeds=speeds)
        info.account.profiler_cost = cost
        info.account.usual_lags = lags
        if is_chosen:
            info.account.change_kinds += tuple(_kinds_of(what_if))
    waiting = set(job.nodes.rank_index(job.steps.earlier_waits).tolist())
    for index, info in enumerate(infos):
        info.account.starts_idle = index not in waiting
    return replace(job, infos=infos)


def _kinds_of(what_if: WhatIf) -> Iterator[str]:
    if what_if.graph_launch is not None:
        yield GRAPH_LAUNCH
        if what_if.graph_mode == "lazy":
            yield LAZY_LAUNCH
    if what_if.op_speeds:
        yield OP_SPEED
    if what_if.gpu is not None:
        yield OTHER_GPU
    if what_if.gpu_speed != 1:
        yield GPU_SPEED
    if what_if.host_speed != 1:
        yield HOST_SPEED


def is_unchanged_plan(job: Job) -> bool:
    """Tell whether the job is all that the planner wrote for the settings that it records."""
    info = job.infos[0]
    plan = info.account.plan
    has_its_ranks = info.account.folded or len(job.ranks) == info.world_size
    return plan is not None and plan.changes == len(job.changes) and has_its_ranks


def refusal_of(job: Job, what_if: WhatIf) -> ChakraError | None:
    """Return the error for a change that cannot follow those which made the job, or None if all of them can."""
    changed_infos = compress(job.infos, chosen_ranks(job, what_if.ranks))
    made = {kind for info in changed_infos for kind in info.account.change_kinds}
    conflicts = [
        (GRAPH_LAUNCH, what_if.graph_launch, "a --graph-launch, and what a graph saves depends on those beside it"),
        (GRAPH_LAUNCH, what_if.edits_model, "a --graph-launch, so they lack the host's times that an edit starts from"),
        (GRAPH_LAUNCH, what_if.no_host_syncs is not None, "a --graph-launch, whose breaks at host syncs would stay"),
        (LAZY_LAUNCH, what_if.collectives_on_compute_stream, "a lazy --graph-launch, which moved the collectives"),
        (OP_SPEED, what_if.edits_model, "an --op-speed, which would not reach the work that an edit adds"),
        (OTHER_GPU, what_if.batch, "another --gpu, and a kernel of a new size is worked out from the measured one"),
        (GPU_SPEED, what_if.gpu, "a --gpu-speed, and what bounds a kernel is told from its measured time"),
        (GPU_SPEED, what_if.batch, "a --gpu-speed, which hides the part of a kernel that does not grow with its size"),
        (GPU_SPEED, what_if.microbatches, "a --gpu-speed, and new microbatches take their delays from measured times"),
        (HOST_SPEED, what_if.no_host_pauses, "a --host-speed, and a pause is told by its measured length"),
        (OP_SPEED, what_if.no_host_pauses, "an --op-speed, and a pause is told by its measured length"),
        (OTHER_DTYPE, what_if.batch, "another --dtype, and which matmuls can take it depends on their sizes"),
        (OTHER_LAYERS, what_if.dtype, "edited layers, and the host's time for casts is taken from the traced ones"),
        (OTHER_LAYERS, what_if.layers, "edited layers, and no longer show which ones were traced"),
        (FEWER_MICROBATCHES, what_if.microbatches, "fewer microbatches than were traced, and lack the others' times"),
    ]
    needs_planning = what_if.batch or what_if.dtype or what_if.layers or what_if.microbatches
    if job.infos[0].account.plan and not is_unchanged_plan(job) and needs_planning:
        return ChakraError("These graphs are of a plan with further changes, so it cannot be planned again.", AT_ONCE)
    plan = job.infos[0].account.plan
    gpu = what_if.target_gpu
    if plan and plan.scales_by_block and gpu and "float4" not in gpu.tflops and not what_if.dtype:
        return ChakraError(f"{gpu.name} cannot multiply mxfp8 matrices.", "Plan again with --dtype float8-blockwise.")
    causes = (cause for kind, is_asked, cause in conflicts if is_asked and kind in made)
    return next((ChakraError(f"These graphs already have {cause}.", AT_ONCE) for cause in causes), None)
