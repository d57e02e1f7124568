"""What each rank does itself in each step. Step times cannot show a slow rank, as the others wait for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chakra_tools.analysis.pauses import Pauses
from chakra_tools.model.job import Job
from chakra_tools.model.phases import Phases
from chakra_tools.model.tables import Array
from chakra_tools.ranks.stages import stages_of
from chakra_tools.replay.timing import Timing
from chakra_tools.text import rank_list, short

CLEARLY_SLOWER = 1.15  # ranks that do the same differ by less
_NEARLY_ALL = 0.8  # of the steps


class RankWork(NamedTuple):
    """Nanoseconds, by rank index and step."""

    device: Array
    host: Array  # without waiting for data, which is the loader's doing


@dataclass
class SlowRanks:
    """Ranks whose own work takes longer than the others', step after step."""

    ranks: list[int]
    part: str  # device or host
    slowdown: float  # how many times as long

    def in_words(self, stages: str = "") -> str:
        several = len(self.ranks) > 1
        listed = short(rank_list(self.ranks))
        if stages:
            who = f"Stage {stages} (ranks {listed}) takes" if several else f"Stage {stages} (rank {listed}) takes"
        else:
            who = f"Ranks {listed} take" if several else f"Rank {listed} takes"
        return f"{who} {self.slowdown:g} times as long on the {self.part} as the others"


def rank_work(job: Job, timing: Timing, pauses: Pauses | None = None) -> RankWork:
    """With `pauses`, the host's work leaves those out."""
    nodes = job.nodes
    count = len(job.steps)

    def by_step(rows: Array | slice, times: Array) -> Array:
        return np.bincount(job.steps.of_node[rows] + 1, times, count + 1)[1:]

    work = timing.work
    if pauses is not None and len(pauses.row):
        work = work.copy()
        work[pauses.row] = np.maximum(0, work[pauses.row] - pauses.length)
    device = [by_step(rows, work[rows]) for rows in nodes.split_by_rank(job.computing)]
    host = [
        by_step(rows, np.where(nodes.on_host[rows] & ~loading.holds(nodes.start[rows]), work[rows], 0))
        for rows, loading in zip(nodes.by_rank, Phases(job).spans("data"), strict=True)
    ]
    return RankWork(np.array(device, dtype=float), np.array(host, dtype=float))


def against_the_others(job: Job, times: Array) -> Array:
    """Divide each time by the median of the ranks in its pipeline stage. A rank that is alone there is compared with
    all.
    """
    stages = np.array(stages_of(job) or [0] * len(job.ranks))
    ratios = np.ones(times.shape)
    for stage in np.unique(stages):
        in_stage = stages == stage
        fellows = np.sort(times[in_stage] if in_stage.sum() > 1 else times, axis=0)
        usual = fellows[(len(fellows) - 1) // 2]  # the lower middle, so that of two ranks one is the measure
        ratios[in_stage] = np.where(usual > 0, times[in_stage] / np.maximum(usual, 1), 1)
    return ratios


def always_slower(job: Job, times: Array) -> tuple[Array, float]:
    """Return the indexes of the ranks that are slowest step after step, and how many times as long they take."""
    ratios = against_the_others(job, times)
    typical = np.where((ratios > CLEARLY_SLOWER).mean(axis=1) >= _NEARLY_ALL, np.median(ratios, axis=1), 1)
    worst = np.flatnonzero((typical > CLEARLY_SLOWER) & (typical >= (1 + typical.max()) / 2))
    return worst, float(f"{np.median(typical[worst]):.3g}") if len(worst) else 1.0


def helps_each_step(before: Array, after: Array) -> bool:
    """Tell whether nearly every step is shorter. The first holds the start, so it counts only if it is alone."""
    before = before.max(axis=0)[min(1, before.shape[1] - 1) :]
    after = after.max(axis=0)[min(1, after.shape[1] - 1) :]
    return bool((after < before * 0.998).mean() >= _NEARLY_ALL)
