"""Share out each rank's step, by what went on and by phase. Either way the parts add up to the step."""

from __future__ import annotations

from collections import Counter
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
    Activity,
    Moments,
)
from chakra_tools.analysis.typical_step import TypicalStep
from chakra_tools.model.phases import PHASES
from chakra_tools.progress import tracked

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


def share_out(step: TypicalStep) -> list[RankTime]:
    activity, found = Activity(step), []
    phases = [*PHASES, "bubble"] if activity.in_pipeline.any() else PHASES
    for index, rank in enumerate(tracked(step.job.ranks, "Analysing")):
        bounds = step.bounds(index)
        times: Counter[str] = Counter()
        for _, start, end in bounds:
            times.update(_times(activity.moments(index, start, end)))
        us = {part: time / len(bounds) / 1000 for part, time in times.items()}
        found.append(
            RankTime(
                rank=rank,
                step_us=us["step"],
                compute_us=us["compute"],
                overlapped_comm_us=us["overlapped"],
                exposed_comm_us=us["exposed"],
                idle_us={cause: us[cause] for cause in _IDLE_CAUSES},
                phases_us={phase: us[phase] for phase in phases},
            )
        )
    return found


def _times(moments: Moments) -> dict[str, int]:
    kind, idle = moments.kind, moments.kind == IDLE
    # The device had nothing to run. If a sync had just let the host go, that sync had drained it.
    begins_a_pause = idle & ~np.append(False, idle[:-1])
    drained = idle & moments.host_wakes[np.maximum.accumulate(np.arange(len(idle)) * begins_a_pause)]
    parts = {
        "compute": (kind == COMPUTE) & ~moments.communicates,
        "overlapped": (kind == COMPUTE) & moments.communicates,
        "exposed": (kind == COMMUNICATION) | (kind == BUBBLE),
        "host": idle & ~drained,
        "after_host_sync": drained,
        "dispatch": kind == DISPATCH,
        "unexplained": kind == STALL,
        "unrecorded_graph": kind == GRAPH_STALL,
        "bubble": kind == BUBBLE,
        **{name: (moments.phase == place) & (kind != BUBBLE) for place, name in enumerate(PHASES)},
    }
    return {"step": int(moments.length.sum())} | {part: int(moments.length @ mask) for part, mask in parts.items()}
