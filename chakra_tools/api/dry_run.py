"""`chakra_tools.dry_run`. It is apart from the rest of the API so that other commands need not import the dry run."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

from chakra_tools.api.job import LoadedJob
from chakra_tools.dryrun.launcher import record
from chakra_tools.dryrun.messages import Script
from chakra_tools.dryrun.prediction import DryRunFigures, DryRunPrediction, timer_for
from chakra_tools.errors import require
from chakra_tools.et.job_files import check_prefix, find_graphs
from chakra_tools.et.saving import Saved
from chakra_tools.files import PathLike
from chakra_tools.hardware.attention_backends import BACKENDS
from chakra_tools.hardware.cluster import Cluster, note_switches, require_switch_settings
from chakra_tools.memory import collector_paused
from chakra_tools.notes import Note, Notes
from chakra_tools.predict.program.rank_map import MOST_RANKS
from chakra_tools.predict.what_if import WhatIf


class DryRunResult(DryRunFigures):
    """The result of a dry run. Its dataclass fields are what `chakra dry-run --json` prints."""

    job: LoadedJob  # the predicted run, which can be reported on, replayed and scaled like any other

    def save(self, prefix: PathLike) -> Saved:
        """Write the predicted run as the graphs PREFIX.<rank>.et."""
        return self.job.save(prefix)


def dry_run(
    script: PathLike,
    args: Sequence[str] = (),
    *,
    ranks: int = 1,
    gpu: PathLike | None = None,
    gpus_per_node: int | None = None,
    intra_node_bandwidth: float | str | None = None,
    inter_node_bandwidth: float | str | None = None,
    inter_node_latency: float | None = None,
    cluster: Cluster | PathLike | None = None,
    timings_from: PathLike | None = None,
    traced_gpu: PathLike | None = None,
    module: bool = False,
    skip: int | None = None,
    steps: int | None = None,
    expert_imbalance: float = 1.0,
    attention: str | None = None,
    every_rank: bool = False,
    allow_writes: Sequence[PathLike] = (),
    allow_network: bool = False,
    unguarded: bool = False,
    output: PathLike | None = None,
    write_all: bool = False,
    on_warning: Callable[[Note], None] | None = None,
    **switches: Any,
) -> DryRunResult:
    """Predict the step and the memory of a torchrun script, without a GPU. The script runs in other processes.

    Args:
        script: The script's path, or with `module` a module's name.
        args: The script's own arguments.
        ranks: The number of ranks in all.
        gpu: A GPU's name or file.
        gpus_per_node: The GPUs in each node.
        intra_node_bandwidth: GB/s for each GPU within a node, or text such as "400Gb/s".
        inter_node_bandwidth: The same, between nodes.
        inter_node_latency: Microseconds for a hop between nodes.
        cluster: A Cluster or its JSON file. The settings given beside it override it.
        timings_from: The prefix of a real job, from which kernels, collectives and the host take their times.
        traced_gpu: That job's GPU, if its trace does not say.
        module: Run `script` as `python -m` does.
        skip: The steps to run before those that are recorded.
        steps: The steps to record. By default, the run stops once two steps are alike.
        expert_imbalance: The busiest expert's tokens, as a multiple of the mean.
        attention: "cudnn", "flash", "efficient" or "math", in place of the backend that PyTorch would choose.
        every_rank: Run each rank, and not only those that seem to differ.
        allow_writes: Folders that the script may really change.
        allow_network: Let the script reach the network and local servers, for writes too.
        unguarded: Guard no files, network or processes. The script's writes are then real.
        output: A prefix at which to write the graphs.
        write_all: Write each rank's graph, however large the job.
        on_warning: A function that is called with each warning's note while the script runs.
        **switches: A Cluster's further settings, such as `gpus_per_leaf`.
    """
    require(isinstance(script, str | os.PathLike), "script", script, "the path of a Python script")
    require(_is_list_of(args, str), "args", args, 'a list of strings, such as ["--steps", "3"]')
    require(_is_list_of(allow_writes, str, os.PathLike), "allow_writes", allow_writes, "a list of folders")
    require(isinstance(allow_network, bool), "allow_network", allow_network, "True or False")
    require(isinstance(unguarded, bool), "unguarded", unguarded, "True or False")
    is_rank_count = isinstance(ranks, Integral) and 0 < ranks <= MOST_RANKS
    require(is_rank_count, "ranks", ranks, f"the number of ranks in all, up to {MOST_RANKS:,}")
    require(skip is None or (isinstance(skip, Integral) and skip >= 0), "skip", skip, "a number of steps")
    require(steps is None or (isinstance(steps, Integral) and steps > 0), "steps", steps, "a positive number of steps")
    is_imbalance = isinstance(expert_imbalance, Real) and 1 <= float(expert_imbalance) < math.inf
    require(is_imbalance, "expert_imbalance", expert_imbalance, "1 or more: the busiest expert's tokens over the mean")
    require(attention is None or attention in BACKENDS, "attention", attention, f"one of {', '.join(BACKENDS)}")
    if output is not None:
        check_prefix(output)
    require_switch_settings("dry_run", switches)
    hardware = WhatIf(
        gpu=gpu,
        traced_gpu=traced_gpu,
        gpus_per_node=gpus_per_node,
        intra_node_bandwidth=intra_node_bandwidth,
        inter_node_bandwidth=inter_node_bandwidth,
        inter_node_latency=inter_node_latency,
        cluster=cluster,
        **switches,
    )

    notes = Notes()
    timer = timer_for(hardware, timings_from, notes)
    note_switches(timer.cluster, timer.network, int(ranks), notes)  # so that a bad link is refused before the run
    if timer.gpu:
        timer.gpu.require_cuda("A dry run")
    to_run = Script(
        path=os.fspath(script),
        args=tuple(args),
        ranks=int(ranks),
        gpus_per_node=timer.network.gpus_per_node,
        as_cuda=not timer.on_host,
        gpu=timer.gpu,
        is_module=module,
        skip=skip,
        steps=steps,
        expert_imbalance=float(expert_imbalance),
        attention=attention,
    )
    allowed_folders = tuple(os.fspath(folder) for folder in allow_writes)
    recording = record(to_run, every_rank, allowed_folders, on_warning or (lambda note: None), allow_network, unguarded)
    with collector_paused():
        prediction = DryRunPrediction(recording, timer, notes)

    inputs = [script, *hardware.files]
    if timings_from is not None:
        inputs += find_graphs(timings_from).values()
    result = DryRunResult(**vars(prediction.figures))
    result.job = LoadedJob(os.fspath(output or script), partial(prediction.graphs, all_ranks=write_all), inputs)
    if output is not None:
        saved = result.save(output)
        result.ranks_written = result.job.ranks
        result.astra_sim_command = saved.astra_sim_command
        result.notes = list(Notes([*result.job._graphs.infos[0].account.notes, *saved.notes]))
    return result


def _is_list_of(value: object, *item_types: type) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, item_types) for item in value)
