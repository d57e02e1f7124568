"""From the timed programs of a job's representative ranks to its step and its graphs. Dry runs and plans end here."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from chakra_tools.dryrun.graph import graph_of
from chakra_tools.dryrun.rank_map import RankMap
from chakra_tools.dryrun.timer import TimedProgram, Timer
from chakra_tools.dryrun.whole_job import time_job
from chakra_tools.edits.add_replicas import refuse_too_large
from chakra_tools.hardware.machine import Machine
from chakra_tools.model.job import Graphs
from chakra_tools.model.tables_builder import tables_of
from chakra_tools.notes import Notes
from chakra_tools.predict.modelled_collectives import guessed_bandwidth_text, model_error
from chakra_tools.predict.predicted_graphs import predicted_graphs
from chakra_tools.predict.speeds import rounded_ns
from chakra_tools.predict.step_range import Alternative, StepEstimate, step_with_range

MOST_NODES = 6_000_000  # of a job whose ranks all get a graph without being asked to

# These are estimates. The benchmarks show how often the ranges that they give hold the measured step.
_HOST_ERROR = 1.0
_TRACED_HOST_ERROR = 0.3
# Ranks that lag can add this share of the step beyond what is modelled, and the second for each doubling of the job.
_LAG = 0.05
_LAG_PER_DOUBLING = 0.01
# A bandwidth between nodes that nobody gave may be twice the usual 400 Gb/s, or a quarter of it.
_TIMES_AT_GUESSED_BANDWIDTH = (0.5, 4)


class JobPrediction:
    """Only the representative ranks have graphs until `graphs` is called."""

    def __init__(self, programs: list[TimedProgram], representatives: list[int], timer: Timer, notes: Notes) -> None:
        self._programs = programs
        self._representatives = representatives
        self._timer = timer
        world = len(representatives)
        is_folded = len(programs) < world
        graphs = {timed.program.rank: graph_of(timed, timer, world, is_folded) for timed in programs}
        self._folded_graphs = tables_of(graphs, groups={})
        self._rank_map = RankMap(representatives, [group for timed in programs for group in timed.program.groups])
        self.run, self._crosses_nodes = time_job(self._folded_graphs, self._rank_map, timer, notes)
        if self._crosses_nodes.any() and not timer.knows_inter:
            notes.say("guessed", "inter_node_bandwidth", guessed_bandwidth_text(timer.network))

    @cached_property
    def estimate(self) -> StepEstimate:
        most_lag = _LAG + _LAG_PER_DOUBLING * math.log2(len(self._representatives))
        factors = {"interference": (1.0, 1 + most_lag)} if len(self.run.job.comm_ops) else {}
        return step_with_range(self.run, self._alternatives(), factors=factors)

    def graphs(self, description: str, all_ranks: bool, notes: Notes) -> Graphs:
        """Return the predicted job. A very large one keeps only its representative ranks, unless `all_ranks` is set."""
        timer = self._timer
        run = self.run
        if self._should_unfold(all_ranks, notes):
            run = time_job(self._rank_map.unfold(self._folded_graphs), self._rank_map, timer, Notes()).run

        cluster = timer.cluster if timer.knows_inter else replace(timer.cluster, inter_node_bandwidth=None)
        machines = [Machine(timer.gpu, cluster)] * len(run.job.ranks)
        graphs = predicted_graphs(
            run, [description], machines, layout=None, step_range=self.estimate.range_for_graphs()
        )
        for info in graphs.infos:
            info.account.notes = list(notes)
        return graphs

    def _should_unfold(self, is_asked: bool, notes: Notes) -> bool:
        graphs = self._folded_graphs
        representatives = self._representatives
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

    def _kernel_error(self) -> float:
        kernels = [kernel for timed in self._programs for _, kernel in timed.launches()]
        return sum(kernel.error * kernel.ns for kernel in kernels) / max(1, sum(kernel.ns for kernel in kernels))

    def _alternatives(self) -> Iterator[Alternative]:
        """Yield the run with its kernels, its host and its network each as quick and as slow as they may be."""
        run = self.run
        timer = self._timer
        timing = run.timing
        on_host = run.job.nodes.on_host
        knows_host = timer.calibration and timer.calibration.knows_host
        host_factor = 1 + (_TRACED_HOST_ERROR if knows_host else _HOST_ERROR)
        if timer.on_host:  # the host's nodes then hold the computing too, which is known better
            host_factor **= 0.5
        work_factors = {
            "kernel_model": np.where(on_host, 1, 1 + self._kernel_error()),
            "host_model": np.where(on_host, host_factor, 1),
        }
        # A CPU backend's collectives are known no better than those between nodes.
        network_factor = 1 + model_error(self._crosses_nodes | timer.on_host)
        has_guessed_link = self._crosses_nodes & (not timer.knows_inter)

        for exponent, bandwidth_factor in zip((-1, 1), _TIMES_AT_GUESSED_BANDWIDTH, strict=True):
            for cause, factor in work_factors.items():
                work = rounded_ns(timing.work * factor**exponent)
                yield cause, replace(run, timing=replace(timing, work=work))
            transfer_factors = {"network_model": network_factor**exponent}
            if has_guessed_link.any():
                transfer_factors["bandwidth"] = np.where(has_guessed_link, bandwidth_factor, 1)
            for cause, factor in transfer_factors.items():
                transfer = rounded_ns(timing.transfer * factor)
                yield cause, replace(run, timing=replace(timing, transfer=transfer))
