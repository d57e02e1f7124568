"""From a script's recorded ranks to its step time, its memory and its graphs."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass

from chakra_tools.dryrun.launcher import Recording
from chakra_tools.dryrun.messages import SHARED_HOST
from chakra_tools.dryrun.programs import TimedRank, program_of, time_ranks
from chakra_tools.dryrun.recorded import RecordedRank
from chakra_tools.errors import ChakraError
from chakra_tools.et.loading import load_job
from chakra_tools.files import PathLike
from chakra_tools.hardware.gpu import usable_bytes
from chakra_tools.hardware.utilisation import Utilisation, model_flops, utilisation_of
from chakra_tools.job.job import Graphs
from chakra_tools.job.kinds import BACKWARD_PREFIX
from chakra_tools.job.replay.laws import require_all_work_in_steps
from chakra_tools.job.replay.run import baseline_of
from chakra_tools.notes import Note, Notes
from chakra_tools.predict.program.memory import fullest
from chakra_tools.predict.program.rank_map import RankMap
from chakra_tools.predict.program.timer import Calibration, Timer
from chakra_tools.predict.program.whole_job import JobPrediction
from chakra_tools.predict.step_range import Uncertainty
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.results import Result
from chakra_tools.text import plain_text

_BYTES_OF_AN_ACTIVATION = (2, 4)


# What a step achieves: its FLOPs and its tokens.


def flops_by_dtype(programs: list[TimedRank], representatives: list[int]) -> Counter[str]:
    ranks_like = Counter(representatives)
    flops: Counter[str] = Counter()
    for timed in programs:
        for _, kernel in timed.launches():
            flops[kernel.workload.dtype] += kernel.workload.flops * ranks_like[timed.recorded.rank]
    return flops


def model_flops_of(programs: list[TimedRank], representatives: list[int]) -> float:
    ranks_like = Counter(representatives)
    return sum(
        model_flops(kernel.workload.flops, kernel.workload.attention) * ranks_like[timed.recorded.rank]
        for timed in programs
        for event, kernel in timed.launches()
        if not event.is_recomputed
    )


def tokens_of(programs: list[RecordedRank], representatives: list[int]) -> float:
    """Return how many tokens all ranks embed, or 0 if none can be seen."""
    ranks_like = Counter(representatives)
    return sum(_tokens_of_rank(program) * ranks_like[program.rank] for program in programs)


def _tokens_of_rank(program: RecordedRank) -> float:
    """Return the rank's share of the tokens that its program embeds.

    Tokens are what the table with the most rows is asked for. Ranks that sum their activations share them.
    """
    lookups = []  # the table's shape, and the number of indices
    for event in program.events:
        if event.name == "aten::embedding" and event.info_index >= 0 and not event.is_recomputed:
            table, indices = program.spec_of(event).inputs[:2]
            lookups.append((table.shape, indices.elements))
    if not lookups:
        return 0
    largest, per_call = max(lookups)
    tokens = sum(count for table, count in lookups if table == largest)
    activation_sizes = {per_call * largest[-1] * item_size for item_size in _BYTES_OF_AN_ACTIVATION}
    return tokens / _tensor_parallel_size(program, activation_sizes)


def _tensor_parallel_size(program: RecordedRank, activation_sizes: set[int]) -> int:
    """Look at the first forward pass alone, since gradients may have an activation's size by chance."""
    for event in program.events:
        if event.name.startswith(BACKWARD_PREFIX):
            break
        collective = event.collective
        if collective and collective.kind in ("all_reduce", "reduce_scatter") and collective.bytes in activation_sizes:
            return program.groups[collective.group].size
    return 1


# From a script's recorded ranks to its step time, its memory and its graphs.


@dataclass(repr=False)
class DryRunFigures(Result):
    """Its fields are what `chakra dry-run --json` prints."""

    step_us: float
    step_range_us: list[float]
    doubts: list[Uncertainty]
    gpu: str | None
    ranks: int
    ranks_run: list[int]
    ranks_written: list[int]
    peak_bytes: int  # of the fullest rank
    memory_parts: dict[str, int]
    capacity_bytes: int | None
    fits: bool | None
    timed_by: dict[str, float]  # the share of the kernels' time, by method
    flops: dict[str, int]  # of all ranks' matmuls, convolutions and attention in one step, by dtype
    mfu: float | None  # the model's FLOPs, with nothing recomputed, as a share of the GPUs' peak
    hfu: float | None  # the same with all FLOPs
    peak_dtype: str | None  # whose peak that is
    peak_tflops: float | None
    tokens_per_s_per_gpu: float | None  # where the tokens can be told
    reserved_bytes: int | None  # by PyTorch's allocator, on the fullest rank
    notes: list[Note]
    file_changes: dict[str, list[str]]  # the paths that the script would have overwritten, deleted and created
    astra_sim_command: str | None = None


def timer_for(hardware: WhatIf, timings_from: PathLike | None, notes: Notes) -> Timer:
    if hardware.gpu is None and timings_from is None:
        raise ChakraError("A dry run needs a GPU to time its kernels on.", "Give --gpu NAME, or --timings-from PREFIX.")
    calibration = None
    if timings_from is not None:
        baseline = baseline_of(load_job(timings_from))
        calibration = Calibration(os.fspath(timings_from), baseline, hardware.source_gpu, notes)
    return Timer(hardware.target_gpu, hardware.target_cluster, calibration)


class DryRunPrediction:
    """A recording, timed for one machine."""

    def __init__(self, recording: Recording, timer: Timer, notes: Notes) -> None:
        notes.extend(recording.notes)
        for program in recording.programs.values():
            notes.extend(program.notes)
        where = f"on {timer.gpu.name}" if timer.gpu else "on the traced machine"
        self._description = plain_text(f"a dry run of {os.path.basename(recording.script.path)} {where}")

        world = recording.script.ranks
        representatives = recording.representatives
        programs = [recording.programs[rank] for rank in sorted(set(representatives))]
        timed_ranks = time_ranks(programs, timer, notes)
        rank_map = RankMap(representatives, [group for program in programs for group in program.groups])
        shares_host = any(note.key == SHARED_HOST for note in notes)
        timed_programs = [program_of(timed, timer) for timed in timed_ranks]
        self._prediction = JobPrediction(
            timed_programs, rank_map, timer, notes, ranks_per_process=world if shares_host else 1
        )
        job = self._prediction.run.job
        require_all_work_in_steps(job)
        if world > 1 and not len(job.comm_ops):
            text = f"the {world:,} ranks never communicate in a step, so each may be running the whole job alone"
            notes.say("warning", "no_communication", text)

        estimate = self._prediction.estimate
        steps = len(job.steps)
        flops = flops_by_dtype(timed_ranks, representatives).most_common()
        flops_per_step = {dtype: count // steps for dtype, count in flops if count}
        utilisation = Utilisation()
        if timer.gpu and flops_per_step:
            useful = model_flops_of(timed_ranks, representatives) / steps
            utilisation = utilisation_of(timer.gpu, flops_per_step, useful, estimate.step_us * world, notes)
        tokens = tokens_of(programs, representatives) / steps

        memory = fullest(program.memory for program in recording.programs.values())
        capacity = usable_bytes(timer.gpu) if timer.gpu else None
        self.figures = DryRunFigures(
            step_us=estimate.step_us,
            step_range_us=estimate.range_us,
            doubts=estimate.uncertainties,
            gpu=timer.gpu.name if timer.gpu else None,
            ranks=world,
            ranks_run=sorted(recording.programs),
            ranks_written=[],
            peak_bytes=memory.peak,
            memory_parts=memory.parts,
            capacity_bytes=capacity,
            fits=memory.fits(capacity),
            timed_by=_shares_by_method(timed_ranks),
            flops=flops_per_step,
            **utilisation._asdict(),
            tokens_per_s_per_gpu=tokens / world / estimate.step_us * 1e6 if tokens else None,
            reserved_bytes=memory.reserved,
            notes=list(notes),
            file_changes=recording.file_changes,
        )

    def graphs(self, all_ranks: bool) -> Graphs:
        return self._prediction.graphs([self._description], all_ranks or None, Notes(self.figures.notes))


def _shares_by_method(programs: list[TimedRank]) -> dict[str, float]:
    ns_by_method: Counter[str] = Counter()
    for timed in programs:
        for _, kernel in timed.launches():
            ns_by_method[kernel.method] += kernel.ns
    return {method: time_ns / (ns_by_method.total() or 1) for method, time_ns in ns_by_method.items()}
