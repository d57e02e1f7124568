"""A dry run, from the script to the job."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from chakra_tools.dryrun.calibration import Calibration
from chakra_tools.dryrun.cluster_run import ClusterRun, RankMap, run_of
from chakra_tools.dryrun.graph import graph_of
from chakra_tools.dryrun.launcher import Recording
from chakra_tools.dryrun.program import Script
from chakra_tools.dryrun.timer import ERRORS, Timed, Timer
from chakra_tools.edits.add_replicas import refuse_too_large
from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.formats.job_files import graph_path
from chakra_tools.formats.writer import write_graph
from chakra_tools.hardware.gpu import usable_bytes
from chakra_tools.hardware.machine import Machine
from chakra_tools.model.job import Graphs
from chakra_tools.notes import Note, Notes
from chakra_tools.predict.alternatives import Uncertainty, doubts_of, step_range
from chakra_tools.predict.predicted_graphs import predicted_graphs
from chakra_tools.predict.speeds import rounded_ns
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.replay.run import Run, baseline_of
from chakra_tools.storage.loading import load_graphs, load_job
from chakra_tools.storage.writing import Saved, write_graphs
from chakra_tools.text import size

MOST_NODES = 6_000_000  # of a job that is written whole without being asked
_HOST_ERROR, _TRACED_HOST_ERROR, _ERROR_WITHIN, _ERROR_BETWEEN = 1.0, 0.3, 0.15, 0.35
_GUESSED_BANDWIDTH, _INTERFERENCE = (0.5, 4), 1.2  # times as long


@dataclass
class DryRun:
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
    timed_by: dict[str, float]  # each way's share of the kernels' time
    flops: dict[str, int]  # of all ranks' matmuls, convolutions and attention in one step, by the type that they use
    notes: list[Note]
    file_changes: dict[str, list[str]]  # the paths that the script would have overwritten, deleted and created
    astra_sim_command: str | None = None


def timer_for(hardware: WhatIf, timings_from: PathLike | None, notes: Notes) -> Timer:
    if hardware.gpu is None and timings_from is None:
        raise ChakraError("A dry run needs a GPU to time its kernels on.", "Give --gpu NAME, or --timings-from PREFIX.")
    calibration = None
    if timings_from is not None:
        calibration = Calibration(
            os.fspath(timings_from), baseline_of(load_job(timings_from)), hardware.source_gpu, notes
        )
    return Timer(hardware.target_gpu, hardware.target_cluster, calibration)


def predict(
    recording: Recording,
    timer: Timer,
    notes: Notes,
    output: PathLike | None = None,
    all_ranks: bool = False,
    inputs: tuple[PathLike, ...] = (),
) -> DryRun:
    script, programs = recording.script, [recording.programs[rank] for rank in sorted(set(recording.models))]
    for note in (*recording.notes, *(note for program in recording.programs.values() for note in program.notes)):
        notes.say(note.kind, note.key, note.text)
    timed = timer.time(programs, notes)
    rank_map = RankMap(recording.models, [group for program in programs for group in program.groups])
    with tempfile.TemporaryDirectory() as scratch:
        for one in timed:
            write_graph(graph_of(one, timer, script.ranks), graph_path(Path(scratch, "job"), one.program.rank))
        graphs = load_graphs(Path(scratch, "job"))
        folded = run_of(graphs, rank_map, timer, notes)
        result = _result(recording, timed, timer, folded, notes)
        if output is not None:
            run = (
                run_of(rank_map.all_ranks(graphs), rank_map, timer, Notes()).run
                if _is_written_whole(graphs, recording.models, all_ranks, notes)
                else folded.run
            )
            saved = _write(run, script, timer, result, notes, output, [script.path, *inputs])
            result.ranks_written, result.astra_sim_command = list(run.job.ranks), saved.astra_sim_command
            notes = Notes([*notes, *saved.notes])
    result.notes = list(notes)
    return result


def _is_written_whole(graphs: Graphs, models: list[int], asked: bool, notes: Notes) -> bool:
    count = int(np.diff(graphs.nodes.first)[np.searchsorted(graphs.ranks, models)].sum())
    if asked:
        refuse_too_large(graphs, len(models))
    elif count > MOST_NODES and len(graphs.ranks) < len(models):
        on_disk = sum(source.path.stat().st_size for source in graphs.sources) * count / len(graphs.nodes)
        text = (
            f"the graphs of {len(models) - len(graphs.ranks):,} ranks that are like those written, as all would take "
            f"{size(on_disk)}; our commands do without them, and --write-all writes them for ASTRA-sim"
        )
        notes.say("left out", "folded", text)
        return False
    return True


def _write(
    run: Run, script: Script, timer: Timer, result: DryRun, notes: Notes, output: PathLike, inputs: list[PathLike]
) -> Saved:
    where = f"on {timer.gpu.name}" if timer.gpu else "on the traced machine"
    changes = [f"a dry run of {os.path.basename(script.path)} {where}".encode(errors="replace").decode()]
    cluster = timer.cluster if timer.knows_inter else replace(timer.cluster, inter_node_bandwidth=None)
    low, high = (float(f"{time / result.step_us:.4g}") for time in result.step_range_us)
    for info in run.job.infos:
        info.account.notes, info.account.folded = list(notes), len(run.job.ranks) < script.ranks
    return write_graphs(predicted_graphs(run, changes, Machine(timer.gpu, cluster), None, (low, high)), output, inputs)


def _result(recording: Recording, timed: list[Timed], timer: Timer, played: ClusterRun, notes: Notes) -> DryRun:
    step, total = played.run.periods().of_job, timer.ways.total() or 1
    ways = {way: time / total for way, time in timer.ways.items()}
    if played.crosses_nodes.any() and not timer.knows_inter:
        text = f"{timer.network.inter:g} GB/s a GPU between nodes; give yours with --inter-node-bandwidth"
        notes.say("guessed", "inter_node_bandwidth", text)
    spreads = {"interference": (1.0, _INTERFERENCE)} if len(played.run.job.comm_ops) else {}
    doubts = doubts_of(_variants(played, timer, ways), step, spreads, None)
    memory = max((program.memory for program in recording.programs.values()), key=lambda memory: memory.peak)
    capacity, copies, flops = usable_bytes(timer.gpu) if timer.gpu else None, Counter(recording.models), Counter[str]()
    for one in timed:
        for cost in (one.work[event.form].cost for event in one.program.events if event.form in one.work):
            flops[cost.dtype] += cost.flops * copies[one.program.rank]
    return DryRun(
        step_us=step / 1000,
        step_range_us=step_range(step / 1000, doubts),
        doubts=doubts,
        gpu=timer.gpu.name if timer.gpu else None,
        ranks=recording.script.ranks,
        ranks_run=sorted(recording.programs),
        ranks_written=[],
        peak_bytes=memory.peak,
        memory_parts=memory.parts,
        capacity_bytes=capacity,
        fits=None if capacity is None else memory.peak <= capacity,
        timed_by=ways,
        flops={dtype: count // len(played.run.job.steps) for dtype, count in flops.most_common() if count},
        notes=[],
        file_changes=recording.file_changes,
    )


def _variants(played: ClusterRun, timer: Timer, ways: dict[str, float]) -> Iterator[tuple[str, Run]]:
    run, timing, crosses = played.run, played.run.timing, played.crosses_nodes
    host = 1 + (_TRACED_HOST_ERROR if timer.calibration and timer.calibration.knows_host else _HOST_ERROR)
    kernels, computes = 1.0 + sum(ERRORS[way] * share for way, share in ways.items()), ~run.job.nodes.on_host
    host = host**0.5 if timer.on_host else host  # there it stands for the operators too, which the profiler slows less
    calls = 1 + np.where(crosses | timer.on_host, _ERROR_BETWEEN, _ERROR_WITHIN)
    for power, slower in zip((-1, 1), _GUESSED_BANDWIDTH, strict=True):
        works = {"kernel_model": np.where(computes, kernels, 1), "host_model": np.where(computes, 1, host)}
        transfers = {"network_model": calls**power, "bandwidth": np.where(crosses & (not timer.knows_inter), slower, 1)}
        for cause, ratio in works.items():
            yield cause, replace(run, timing=replace(timing, work=rounded_ns(timing.work * ratio**power)))
        for cause, ratio in transfers.items():
            yield cause, replace(run, timing=replace(timing, transfer=rounded_ns(timing.transfer * ratio)))
