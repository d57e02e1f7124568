"""Break each rank's step down, by activity and by phase. Either way the parts add up to the step."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from chakra_tools.analysis.activity import (
    BUBBLE,
    COMMUNICATION,
    COMPUTE,
    DISPATCH,
    GRAPH_STALL,
    IDLE,
    STALL,
    WAITING,
    Activity,
    Moments,
)
from chakra_tools.analysis.typical_step import Replayed, TypicalStep
from chakra_tools.model.phases import PHASES
from chakra_tools.progress import tracked
from chakra_tools.ranks.stages import stages_of

_IDLE_CAUSES = "host", "after_host_sync", "dispatch", "unexplained", "unrecorded_graph"


@dataclass
class RankTime:
    rank: int
    step_us: float
    compute_us: float  # with no communication beside it
    overlapped_comm_us: float
    exposed_comm_us: float
    idle_us: dict[str, float]  # by cause
    phases_us: dict[str, float]  # by phase; a pipeline has "bubble" too
    waiting_us: float  # the part of the exposed communication that waits for other ranks
    stage: int | None  # in a pipeline


def break_down(step: TypicalStep) -> list[RankTime]:
    breakdown = Breakdown(step)
    return [breakdown.of(index, *step.bounds(index)) for index in tracked(range(len(step.job.ranks)), "Analysing")]


class Breakdown:
    def __init__(self, replayed: Replayed) -> None:
        self.job = replayed.job
        self.activity = Activity(replayed)
        self.stages = stages_of(replayed.job)
        self.phases = [*PHASES, "bubble"] if self.activity.in_pipeline.any() else PHASES

    def of(self, index: int, start: int, end: int) -> RankTime:
        times = _times(self.activity.moments(index, start, end))
        us = {part: time / 1000 for part, time in times.items()}
        return RankTime(
            rank=self.job.ranks[index],
            step_us=us["step"],
            compute_us=us["compute"],
            overlapped_comm_us=us["overlapped"],
            exposed_comm_us=us["exposed"],
            idle_us={cause: us[cause] for cause in _IDLE_CAUSES},
            phases_us={phase: us[phase] for phase in self.phases},
            waiting_us=us["waiting"],
            stage=self.stages[index] if self.stages else None,
        )


def _times(moments: Moments) -> dict[str, int]:
    kind = moments.kind
    idle = moments.kind == IDLE
    # The device had nothing to run. If a sync had just let the host go, that sync had drained it.
    begins_a_pause = idle & ~np.append(False, idle[:-1])
    drained = idle & moments.host_wakes[np.maximum.accumulate(np.where(begins_a_pause, np.arange(len(idle)), 0))]
    parts = {
        "compute": (kind == COMPUTE) & ~moments.communicates,
        "overlapped": (kind == COMPUTE) & moments.communicates,
        "exposed": (kind == COMMUNICATION) | (kind == WAITING) | (kind == BUBBLE),
        "waiting": (kind == WAITING) | (kind == BUBBLE),
        "host": idle & ~drained,
        "after_host_sync": drained,
        "dispatch": kind == DISPATCH,
        "unexplained": kind == STALL,
        "unrecorded_graph": kind == GRAPH_STALL,
        "bubble": kind == BUBBLE,
        **{name: (moments.phase == index) & (kind != BUBBLE) for index, name in enumerate(PHASES)},
    }
    return {"step": int(moments.length.sum())} | {part: int(moments.length[mask].sum()) for part, mask in parts.items()}
