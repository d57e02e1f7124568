"""From a script's recorded ranks to its step time, its memory and its graphs."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from chakra_tools.dryrun.calibration import Calibration
from chakra_tools.dryrun.graph import graph_of
from chakra_tools.dryrun.launcher import Recording
from chakra_tools.dryrun.rank_map import RankMap
from chakra_tools.dryrun.timer import TimedProgram, Timer
from chakra_tools.dryrun.whole_job import TimedJob, time_job
from chakra_tools.edits.add_replicas import refuse_too_large
from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.hardware.gpu import usable_bytes
from chakra_tools.hardware.machine import Machine
from chakra_tools.model.job import Graphs
from chakra_tools.model.tables_builder import tables_of
from chakra_tools.notes import Note, Notes
from chakra_tools.predict.modelled_collectives import guessed_bandwidth_text, model_error
from chakra_tools.predict.predicted_graphs import predicted_graphs
from chakra_tools.predict.speeds import rounded_ns
from chakra_tools.predict.step_range import Alternative, Uncertainty, step_with_range
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.replay.run import baseline_of
from chakra_tools.storage.loading import load_job
from chakra_tools.text import plain_text

MOST_NODES = 6_000_000  # of a job whose ranks all get a graph without being asked to

# These are estimates. benchmarks/dry_runs.py shows how often the ranges that they give hold the measured step.
_KERNEL_ERRORS = {"measured": 0.03, "scaled": 0.15, "modelled": 0.2, "unknown": 1.0}  # of a step's kernels, by method
_HOST_ERROR = 1.0
_TRACED_HOST_ERROR = 0.3
_INTERFERENCE = 1.2  # times as long, at most
# A bandwidth between nodes that nobody gave may be twice the usual 400 Gb/s, or a quarter of it.
_TIMES_AT_GUESSED_BANDWIDTH = (0.5, 4)


@dataclass
class DryRunFigures:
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
    """A recording, timed for one machine. Only the representative ranks have graphs until `graphs` is called."""

    def __init__(self, recording: Recording, timer: Timer, notes: Notes) -> None:
        self._recording = recording
        self._timer = timer
        notes.extend(recording.notes)
        for program in recording.programs.values():
            notes.extend(program.notes)

        world = recording.script.ranks
        programs = [recording.programs[rank] for rank in sorted(set(recording.representatives))]
        timed_programs = timer.time(programs, notes)
        is_folded = len(programs) < world
        graphs = {timed.program.rank: graph_of(timed, timer, world, is_folded) for timed in timed_programs}
        self._folded_graphs = tables_of(graphs, groups={})
        self._rank_map = RankMap(recording.representatives, [group for program in programs for group in program.groups])
        self._job = time_job(self._folded_graphs, self._rank_map, timer, notes)
        if world > 1 and not len(self._job.run.job.comm_ops):
            text = f"the {world:,} ranks never communicate in a step, so each may be running the whole job alone"
            notes.say("warning", "no_communication", text)
        if self._job.crosses_nodes.any() and not timer.knows_inter:
            notes.say("guessed", "inter_node_bandwidth", guessed_bandwidth_text(timer.network))

        kernel_ns = timer.ns_by_method.total() or 1
        timed_by = {method: time_ns / kernel_ns for method, time_ns in timer.ns_by_method.items()}
        run = self._job.run
        factors = {"interference": (1.0, _INTERFERENCE)} if len(run.job.comm_ops) else {}
        self._estimate = step_with_range(run, _alternatives(self._job, timer, timed_by), factors=factors)

        memory = max((program.memory for program in recording.programs.values()), key=lambda memory: memory.peak)
        capacity = usable_bytes(timer.gpu) if timer.gpu else None
        self.figures = DryRunFigures(
            step_us=self._estimate.step_us,
            step_range_us=self._estimate.range_us,
            doubts=self._estimate.uncertainties,
            gpu=timer.gpu.name if timer.gpu else None,
            ranks=world,
            ranks_run=sorted(recording.programs),
            ranks_written=[],
            peak_bytes=memory.peak,
            memory_parts=memory.parts,
            capacity_bytes=capacity,
            fits=memory.fits(capacity),
            timed_by=timed_by,
            flops=_flops_per_step(timed_programs, recording.representatives, len(run.job.steps)),
            notes=list(notes),
            file_changes=recording.file_changes,
        )

    def graphs(self, all_ranks: bool) -> Graphs:
        """Return the predicted job. A very large one keeps only its representative ranks, unless `all_ranks` is set."""
        timer = self._timer
        notes = Notes(self.figures.notes)
        run = self._job.run
        if self._should_unfold(all_ranks, notes):
            run = time_job(self._rank_map.unfold(self._folded_graphs), self._rank_map, timer, Notes()).run

        where = f"on {timer.gpu.name}" if timer.gpu else "on the traced machine"
        description = plain_text(f"a dry run of {os.path.basename(self._recording.script.path)} {where}")
        cluster = timer.cluster if timer.knows_inter else replace(timer.cluster, inter_node_bandwidth=None)
        machines = [Machine(timer.gpu, cluster)] * len(run.job.ranks)
        graphs = predicted_graphs(
            run, [description], machines, layout=None, step_range=self._estimate.range_for_graphs()
        )
        for info in graphs.infos:
            info.account.notes = list(notes)
        return graphs

    def _should_unfold(self, is_asked: bool, notes: Notes) -> bool:
        graphs = self._folded_graphs
        representatives = self._recording.representatives
        if is_asked:
            refuse_too_large(graphs, len(representatives))
            return True
        node_count = int(np.diff(graphs.nodes.first)[np.searchsorted(graphs.ranks, representatives)].sum())
        ranks_without_graph = len(representatives) - len(graphs.ranks)
        if node_count <= MOST_NODES or not ranks_without_graph:
            return True
        text = (
            f"the graphs of {ranks_without_graph:,} ranks that are like those written, as all would have "
            f"{node_count:,} nodes; our commands do without them, and --write-all writes them for ASTRA-sim"
        )
        notes.say("left out", "folded", text)
        return False


def _flops_per_step(programs: list[TimedProgram], representatives: list[int], steps: int) -> dict[str, int]:
    ranks_like = Counter(representatives)
    flops: Counter[str] = Counter()
    for timed in programs:
        for _, kernel in timed.launches():
            flops[kernel.workload.dtype] += kernel.workload.flops * ranks_like[timed.program.rank]
    return {dtype: count // steps for dtype, count in flops.most_common() if count}


def _alternatives(job: TimedJob, timer: Timer, timed_by: dict[str, float]) -> Iterator[Alternative]:
    """Yield the run with its kernels, its host and its network each as quick and as slow as they may be."""
    run = job.run
    timing = run.timing
    on_host = run.job.nodes.on_host
    knows_host = timer.calibration and timer.calibration.knows_host
    host_factor = 1 + (_TRACED_HOST_ERROR if knows_host else _HOST_ERROR)
    if timer.on_host:  # the host's nodes then hold the computing too, which is known better
        host_factor **= 0.5
    kernel_factor = 1.0 + sum(_KERNEL_ERRORS[method] * share for method, share in timed_by.items())
    work_factors = {
        "kernel_model": np.where(on_host, 1, kernel_factor),
        "host_model": np.where(on_host, host_factor, 1),
    }
    # A CPU backend's collectives are known no better than those between nodes.
    network_factor = 1 + model_error(job.crosses_nodes | timer.on_host)
    has_guessed_link = job.crosses_nodes & (not timer.knows_inter)

    for exponent, bandwidth_factor in zip((-1, 1), _TIMES_AT_GUESSED_BANDWIDTH, strict=True):
        for cause, factor in work_factors.items():
            work = rounded_ns(timing.work * factor**exponent)
            yield cause, replace(run, timing=replace(timing, work=work))
        transfer_factors = {
            "network_model": network_factor**exponent,
            "bandwidth": np.where(has_guessed_link, bandwidth_factor, 1),
        }
        for cause, factor in transfer_factors.items():
            transfer = rounded_ns(timing.transfer * factor)
            yield cause, replace(run, timing=replace(timing, transfer=transfer))
