"""The step time, what bounds it, and how far to trust that, in two sentences."""

from __future__ import annotations

import shlex
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from chakra_tools.analysis.breakdown import RankTime
from chakra_tools.analysis.candidates import place_on_path
from chakra_tools.analysis.critical_path import PathShare
from chakra_tools.analysis.findings import Opportunity
from chakra_tools.model.job import Job
from chakra_tools.ranks.view import view_of, world_size
from chakra_tools.text import ms, rough_ms, short

DOMINATES = 1 / 3  # of the step
_WORTH_NAMING, _NEGLIGIBLE = 0.1, 0.01
_BOUNDS = {
    "compute": "the GPU's kernels bound it",
    "host": "the host bounds it",
    "communication": "communication bounds it",
    "unexplained": "unexplained stalls bound it",
    "loader": "the data loader bounds it",
}


@dataclass
class Verdict:
    text: str
    bound_by: str  # compute, host, communication, loader or unexplained; without the profiler, where that matters
    share: float
    unexplained_share: float


class StepOutline(NamedTuple):
    """A step in outline."""

    step_us: float
    times: list[RankTime]
    path: list[PathShare]

    @property
    def unexplained(self) -> float:
        return sum(share.share for share in self.path if share.kind == "stall")

    def bound(self) -> tuple[str, float]:
        shares: dict[str, float] = defaultdict(float)
        for one in self.path:
            shares["unexplained" if one.kind == "stall" else one.kind] += one.share
        return max(shares.items(), key=lambda item: item[1], default=("host", 0.0))


def blind_spots(profiled: StepOutline, real: StepOutline, command: list[str]) -> list[Opportunity]:
    """Where the profiler or unexplained time dominates, that is the first thing to know."""
    found, saving = [], profiled.step_us - real.step_us
    if saving > DOMINATES * profiled.step_us:
        share = saving / profiled.step_us
        text = (
            f"The profiler dominates: about {share:.0%} of this step is its cost, {ms(saving * 1000)}. The findings "
            'below are of the step without it. Capture with detail="split", or give replay the real --step-time.'
        )
        line, place = shlex.join([*command, "--without-profiler"]), place_on_path(profiled.path, "host")
        found.append(Opportunity(text, saving, share, line, [saving, saving], "profiler", [], place))
    if (share := profiled.unexplained) > DOMINATES:
        stall = next(one for one in profiled.path if one.kind == "stall")
        hint = {"[stall]": "Another process, or a wait that was not recorded, may hold it up."}.get(
            stall.operator, f"Most likely it is {stall.operator.strip('[]')}."
        )
        text = (
            f"{share:.0%} of this step is unexplained: the device had work, and the trace shows nothing running. {hint}"
        )
        found.append(Opportunity(text, 0.0, 0.0, shlex.join(command), [0.0, 0.0], "unexplained", [], stall.place))
    return found[:: -1 if profiled.unexplained * profiled.step_us > saving else 1]


def verdict_of(
    job: Job, profiled: StepOutline, real: StepOutline, findings: list[Opportunity], steps_us: list[float]
) -> Verdict:
    bound, share = real.bound()
    if loader := next((one for one in findings if one.topic == "loader" and one.share > DOMINATES), None):
        bound, share = "loader", loader.share
    what = "the host's operators bound it" if bound == "compute" and not len(job.computing) else _BOUNDS[bound]
    what += f" ({share:.0%} of the {'step' if loader else 'critical path'})"
    bubble = fmean(time.phases_us.get("bubble", 0) / (time.step_us or 1) for time in real.times)
    if bubble > _WORTH_NAMING:
        what += f", with a pipeline bubble of {bubble:.0%}"
    step = f"A step {'would take' if job.changes else 'takes'} {rough_ms(profiled.step_us * 1000)}"
    if real.step_us > (1 - _NEGLIGIBLE) * profiled.step_us:
        first = f"{step}, and {what}."
    else:
        first = f"{step} under the profiler and about {rough_ms(real.step_us * 1000)} without it, where {what}."
    return Verdict(f"{first} {_trust(job, profiled, real, steps_us)}", bound, share, profiled.unexplained)


def _trust(job: Job, profiled: StepOutline, real: StepOutline, steps_us: list[float]) -> str:
    doubts, is_rough = [], profiled.unexplained > DOMINATES
    if job.changes:
        low, high = (rough_ms(ratio * profiled.step_us * 1000) for ratio in job.infos[0].account.step_range)
        span = "" if low == high else f", from {low} to {high}"
        doubts.append(f"it is a prediction ({short('; '.join(job.changes), 120)}){span}")
    if profiled.unexplained > _WORTH_NAMING:
        doubts.append(f"{profiled.unexplained:.0%} of this step is unexplained")
    if real is not profiled and not job.infos[0].profiling.unprofiled_step:
        doubts.append("the profiler's cost is only estimated")
        is_rough |= real.step_us < (1 - DOMINATES) * profiled.step_us
    if len(job.comm_ops) and not job.infos[0].account.folded and len(job.ranks) < (world := world_size(view_of(job))):
        doubts.append(f"only {len(job.ranks):,} of {world:,} ranks {'was' if len(job.ranks) == 1 else 'were'} traced")
    periods = steps_us[1:]
    if len(steps_us) == 1 and not job.changes:
        doubts.append("only one step was traced")
    elif periods and max(periods) > (1 + _WORTH_NAMING) * min(periods):
        doubts.append(f"its steps run from {rough_ms(min(periods) * 1000)} to {rough_ms(max(periods) * 1000)}")
    if not doubts:
        return f"That rests on {len(steps_us):,} traced steps, of which little is unexplained."
    listed = doubts[0] if len(doubts) == 1 else f"{', '.join(doubts[:-1])}, and {doubts[-1]}"
    return f"{'Trust that only roughly' if is_rough else 'Keep in mind that'}{':' * is_rough} {listed}."
