"""The run that a what-if starts from: the traced one, or its typical step with the model edited."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.collective_time import collective_time
from chakra_tools.hardware.gpu import Gpu, gpu_named
from chakra_tools.hardware.operator_time import dtype_on
from chakra_tools.job.job import Graphs, Job
from chakra_tools.job.ranks.assembly import assemble
from chakra_tools.job.ranks.placement import gpus_of
from chakra_tools.job.replay.run import Run, baseline_of
from chakra_tools.job.replay.timing import Timing
from chakra_tools.notes import Notes
from chakra_tools.predict.changes import Changed, apply_changes
from chakra_tools.predict.edits.selection import require_our_graphs
from chakra_tools.predict.history import is_unchanged_plan, refusal_of
from chakra_tools.predict.modelled_collectives import with_shared_links
from chakra_tools.predict.speeds import rounded_ns
from chakra_tools.predict.step_range import alternatives_to, step_with_range
from chakra_tools.predict.target_hardware import TargetHardware, TracedHardware, recorded_sharing
from chakra_tools.predict.traced_network import TracedNetwork
from chakra_tools.predict.what_if import ModelEdits, WhatIf

if TYPE_CHECKING:
    from chakra_tools.predict.program.program import Comm

# Takes a plan's job, the edits, the changes that the result lists, and notes. Returns None if nothing changes.
Replanner = Callable[[Job, ModelEdits, list[str], Notes], Graphs | None]

# The changes that come before any edit, each with its default.
_FIRST: dict[str, object] = {"without_profiler": False, "step_time_us": None, "no_host_pauses": False}
_TYPICAL_GPU = "a100-sxm-80gb"  # whose model gives the ratios of kernels where the traced GPU is unknown


class _EditedRun(NamedTuple):
    run: Run
    quickest: Timing  # with every guess of the edits at one extreme
    slowest: Timing


class Start(NamedTuple):
    original: Run
    run: Run
    step_index: int | None
    descriptions: list[str]  # of what has been changed already
    done: dict[str, object]  # the fields of the what-if that have been carried out, each with its default
    factors: dict[str, tuple[float, float]]  # how far those may be off, by cause
    other_timings: tuple[Timing, ...]  # with the edits' guesses at their extremes
    unprofiled: Run | None

    @property
    def is_edited(self) -> bool:
        return bool(self.other_timings)

    def rest_of(self, what_if: WhatIf) -> WhatIf:
        if not self.done:  # a new WhatIf would read its GPU and cluster files again
            return what_if
        return replace(what_if, **self.done)  # type: ignore[arg-type]

    def apply(self, what_if: WhatIf, notes: Notes, hardware: TargetHardware | None) -> Changed:
        """Make the changes that are left."""
        changed = apply_changes(self.run, self.rest_of(what_if), notes, hardware=hardware)
        descriptions = [*self.descriptions, *changed.descriptions]
        if "without the profiler" in changed.descriptions:
            descriptions.sort(key=lambda text: text != "without the profiler")
        return changed._replace(original=self.original, descriptions=descriptions, other_starts=self.other_timings)

    def with_gradient_all_reduces(self, notes: Notes) -> Start:
        """Return the step with the all-reduces that DDP would add to it."""
        from chakra_tools.predict.model.gradient_all_reduces import with_all_reduces

        steps = self.run.job.steps
        index = steps.typical if self.step_index is None else self.step_index
        if len(steps) > 1:
            notes.say(
                "inferred", "step_edited", f"step {steps.numbers[index]} is edited, and the result has that step alone"
            )
        run = with_all_reduces(self.run, index, notes)
        factors = dict(self.factors)
        if self.is_edited:  # those timings do not fit the new nodes
            others = (("model_edit", replace(self.run, timing=timing)) for timing in self.other_timings)
            estimate = step_with_range(self.run, others, step_index=index).without({"prediction"})
            factors["model_edit"] = estimate.range_for_graphs()
        step_index = None if self.step_index is None else 0
        return self._replace(run=run, step_index=step_index, factors=factors, other_timings=(run.timing,))


def start_of(
    traced: Run, what_if: WhatIf, step_index: int | None, notes: Notes, replan: Replanner, adds_calls: bool = False
) -> Start:
    """Return the run with the what-if's edits of the model made. `replan` makes them if the job is a plan.

    `adds_calls` says that the caller will edit the step further.
    """
    if refusal := refusal_of(traced.job, what_if):
        raise refusal
    if not what_if.edits_model:
        return _unedited(traced, what_if, step_index, notes, adds_calls)
    require_our_graphs(traced.job, "An edit of the model")
    if what_if.ranks is not None:
        raise ChakraError("A model is the whole job's, so --ranks cannot go with its edits.", "Leave --ranks out.")
    edits = ModelEdits(what_if.layers, what_if.batch_sizes, what_if.microbatches, what_if.dtype, what_if.bucket_bytes)

    early_notes = Notes()
    first = _first_changes(traced, what_if, early_notes)
    run = first.run
    done = dict(_FIRST)
    if first.hardware:
        from chakra_tools.predict.predicted_graphs import graphs_of_what_if

        changes = traced.job.changes + first.descriptions
        run = baseline_of(assemble(graphs_of_what_if(first, changes, None, traced.job.infos[0].account.step_range))).run
        done.update(gpu=None, traced_gpu=None)

    gpus = _gpus_for_ratios(run, replace(what_if, **done), notes)  # type: ignore[arg-type]
    chosen_step = traced.job.steps.typical if step_index is None else step_index
    descriptions = [*first.descriptions, *edits.descriptions()]
    if is_unchanged_plan(traced.job) and not edits.bucket_bytes:
        edited = _planned_again(run, edits, traced.job.changes + descriptions, replan, notes)
    else:
        edited = _edited_step(run, chosen_step, edits, gpus, what_if.source_gpu, notes)
    if edited is None:
        unedited = _unedited(traced, what_if, step_index, Notes(), adds_calls)
        return unedited._replace(descriptions=[*unedited.descriptions, *edits.descriptions()])

    notes.add(early_notes)
    if len(traced.job.steps) > 1:
        number = traced.job.steps.numbers[chosen_step]
        notes.say("inferred", "step_edited", f"step {number} is edited, and the result has that step alone")
    return Start(
        original=traced,
        run=edited.run,
        step_index=None if step_index is None else 0,
        descriptions=descriptions,
        done=done,
        factors=_factors_of(first, step_index),
        other_timings=(edited.quickest, edited.slowest),
        unprofiled=first.unprofiled if what_if.removes_profiler else None,
    )


def _unedited(traced: Run, what_if: WhatIf, step_index: int | None, notes: Notes, adds_calls: bool) -> Start:
    """Return the traced run. If calls will be added, it has the changes that must come before any edit."""
    if not (adds_calls and what_if.ranks is None and (what_if.removes_profiler or what_if.no_host_pauses)):
        return Start(traced, traced, step_index, [], {}, {}, (), None)
    first = _first_changes(traced, replace(what_if, dtype=None), notes)
    unprofiled = first.unprofiled if what_if.removes_profiler else None
    return Start(
        traced, first.run, step_index, first.descriptions, _FIRST, _factors_of(first, step_index), (), unprofiled
    )


def _planned_again(
    run: Run, edits: ModelEdits, changes: list[str], replan: Replanner, notes: Notes
) -> _EditedRun | None:
    """Return the plan of the edited model. It guesses nothing beyond what its graphs' own range allows for."""
    graphs = replan(run.job, edits, changes, notes)
    if graphs is None:
        return None
    planned = baseline_of(assemble(graphs)).run
    return _EditedRun(planned, planned.timing, planned.timing)


def _edited_step(
    run: Run, step_index: int, edits: ModelEdits, gpus: list[Gpu], named_gpu: Gpu | None, notes: Notes
) -> _EditedRun | None:
    """Return the step with its calls edited. Where links were shared, that is worked out anew."""
    from chakra_tools.predict.model.editing import edit_model

    was_moved = any(comm.anchor for comm in run.job.comm_ops.records)
    if sharing := recorded_sharing(run) if was_moved else None:  # other comm ops will overlap after the edit
        run = replace(run, timing=_with_transfers(run.timing, 1 / sharing.slowdown))
    built = edit_model(run, step_index, edits, gpus, _TracedCommModel(run, named_gpu), notes)
    if built is None:
        return None
    edited = _EditedRun(built.run, _shifted(built.run, -built.may_shrink), _shifted(built.run, built.may_grow))
    if sharing and (sharing := recorded_sharing(edited.run)):
        shared = with_shared_links(edited.run, sharing.links, already_applied=np.ones_like(sharing.slowdown))
        slowdown = np.maximum(shared.timing.transfer, 1) / np.maximum(edited.run.timing.transfer, 1)
        return _EditedRun(shared, *(_with_transfers(timing, slowdown) for timing in (edited.quickest, edited.slowest)))
    return edited


def _shifted(run: Run, change: Array) -> Timing:
    timing = run.timing
    work = np.maximum(0, timing.work + np.where(run.job.is_comm, 0, change))
    return replace(timing, work=work, transfer=np.maximum(0, timing.transfer + change[run.job.comm_ops.node]))


def _with_transfers(timing: Timing, factor: Array) -> Timing:
    return replace(timing, transfer=rounded_ns(timing.transfer * factor))


def must_move_first(traced: Run, what_if: WhatIf) -> bool:
    """Tell whether only the new GPU has the new type, so that the job cannot be edited on the traced one."""
    if not what_if.dtype or what_if.gpu is None:
        return False
    return any(gpu and what_if.dtype not in gpu.tflops for gpu in gpus_of(traced.job, Notes(), what_if.source_gpu))


def _first_changes(traced: Run, what_if: WhatIf, notes: Notes) -> Changed:
    """Make the changes that must come before an edit of the model.

    The profiler's cost is fitted to the traced model's step, so it is taken out before any edit. So are pauses,
    which an edit would copy.
    """
    first = WhatIf(
        without_profiler=what_if.without_profiler,
        step_time_us=what_if.step_time_us,
        no_host_pauses=what_if.no_host_pauses,
    )
    hardware = None
    if must_move_first(traced, what_if):
        first = replace(first, gpu=what_if.gpu, traced_gpu=what_if.traced_gpu)
        all_ranks = np.ones(len(traced.job.ranks), dtype=bool)
        hardware = TracedHardware(traced, what_if.source_gpu).target(first, all_ranks, None, notes)
    return apply_changes(traced, first, notes, hardware=hardware)


def _factors_of(first: Changed, step_index: int | None) -> dict[str, tuple[float, float]]:
    if not first.descriptions:
        return {}
    followed = first._replace(descriptions=[*first.descriptions, "the edits"])
    estimate = step_with_range(first.run, alternatives_to(followed), step_index=step_index)
    return {
        doubt.cause: (doubt.low_us / estimate.step_us, doubt.high_us / estimate.step_us)
        for doubt in estimate.uncertainties
        if doubt.cause in ("profiler", "gpu_model", "network_model")
    }


def _gpus_for_ratios(run: Run, what_if: WhatIf, notes: Notes) -> list[Gpu]:
    gpus = gpus_of(run.job, notes, what_if.source_gpu)
    is_unknown = any(gpu is None and not on_host for gpu, on_host in zip(gpus, run.job.computes_on_host, strict=True))
    if is_unknown and what_if.dtype:
        raise ChakraError("--dtype needs the traced GPU's rates, and it is unknown.", "Name it with --traced-gpu.")
    if is_unknown and what_if.batch:
        text = f"the traced GPU is unknown, so kernels grow as on an {_TYPICAL_GPU}; --traced-gpu names it"
        notes.say("guessed", "traced_gpu", text)
    for gpu in filter(None, gpus):
        if what_if.dtype:
            dtype_on(gpu, what_if.dtype)  # refuses a type that the GPU lacks
    return [gpu or gpu_named(_TYPICAL_GPU) for gpu in gpus]


class _TracedCommModel:
    """Times a traced comm op at another size. What it spent waiting for peers that were not traced stays."""

    def __init__(self, run: Run, named_gpu: Gpu | None) -> None:
        self._run = run
        self._named_gpu = named_gpu
        self._time_of = cache(collective_time)

    @cached_property
    def _traced(self) -> TracedNetwork:
        job = self._run.job
        return TracedNetwork(self._run, job.infos[0].machine.network_gpu or gpus_of(job, Notes(), self._named_gpu)[0])

    def traits_of(self, rows: slice) -> Hashable:
        if rows.start == rows.stop:
            return None
        traced = self._traced
        placements = [traced.placements[index] for index in traced.collectives.class_index[rows].tolist()]
        return tuple(placements), traced.waiting[rows].tobytes()

    def __call__(self, comm: Comm, size: int) -> float:
        traced = self._traced
        class_index = traced.collectives.class_index[comm.traced_row]
        kind = traced.collectives.classes[class_index].kind
        placement = traced.placements[class_index]
        before = self._time_of(traced.network, kind, comm.record.bytes, placement).total()
        after = self._time_of(traced.network, kind, size, placement).total()
        waiting = min(comm.transfer, float(traced.waiting[comm.traced_row]))
        return waiting + (comm.transfer - waiting) * (after / before if before else 1)
