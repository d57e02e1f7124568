"""The step time, what bounds it, and how far to trust that, in a few sentences."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from chakra_tools.columns import Array
from chakra_tools.job.job import Job
from chakra_tools.job.kinds import NO_RUNTIME_CALLS
from chakra_tools.job.ranks.view import view_of, world_size
from chakra_tools.job.replay.laws import MISSING_GPU_ADVICE, missing_gpu_text
from chakra_tools.job.replay.rank_work import GARBAGE_COLLECTION, PAUSE
from chakra_tools.job.serving import DECODE, IDLE
from chakra_tools.predict.step_range import StepEstimate
from chakra_tools.report.breakdown import RankTime
from chakra_tools.report.critical_path import PathShare
from chakra_tools.report.findings import Opportunity, place_on_path, saving_range_us
from chakra_tools.report.kinds import KindOfStep
from chakra_tools.text import ms, rough_ms, short

DOMINATES = 1 / 3  # of the step
NEARLY_ALL = 0.95  # of the kernels' time; with less of it known, a share is only a lower bound
_MOST_KINDS = 3
_WORTH_NAMING = 0.1
_NEGLIGIBLE = 0.01
_SLOW_RANK_WORTH_NAMING = 0.02  # of the step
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
    """The figures of a step that a verdict needs."""

    step_us: float
    times: list[RankTime]
    path: list[PathShare]
    events_on_path: Array  # their rows

    @property
    def unexplained(self) -> float:
        return sum(share.share for share in self.path if share.kind == "stall")

    def bound(self) -> tuple[str, float]:
        shares: dict[str, float] = defaultdict(float)
        for part in self.path:
            shares["unexplained" if part.kind == "stall" else part.kind] += part.share
        return max(shares.items(), key=lambda item: item[1], default=("host", 0.0))


class Evidence(NamedTuple):
    """What a verdict rests on, beside the step itself."""

    steps_us: list[float]  # those of its kind
    unnamed_share: float  # of the GPUs' time, in kernels of no family
    number: int
    kind: str | None
    kinds: list[KindOfStep]
    earlier_work_us: float


def missing_gpu_verdict(job: Job, step_us: float) -> Verdict | None:
    """Return the verdict on a job that used a GPU, on ranks whose trace has none of its kernels."""
    ranks = job.ranks_without_kernels
    if not ranks:
        return None
    text = (
        f"{missing_gpu_text(job, ranks)} The host's step takes {rough_ms(step_us * 1000)}, "
        f"but nothing shows what bounds it. {MISSING_GPU_ADVICE}"
    )
    return Verdict(text, bound_by="unexplained", share=1.0, unexplained_share=1.0)


def blind_spots(
    job: Job, profiled: StepOutline, real: StepOutline, without_profiler: Callable[[], StepEstimate], command: list[str]
) -> list[Opportunity]:
    """Return findings for the profiler's cost and for unexplained time, if either dominates the step."""
    findings = []
    profiler_us = profiled.step_us - real.step_us
    if profiler_us > DOMINATES * profiled.step_us:
        findings.append(_profiler_dominates(profiled, without_profiler(), command))
    if profiled.unexplained > DOMINATES:
        is_larger = profiled.unexplained * profiled.step_us > profiler_us
        findings.insert(0 if is_larger else len(findings), _stalls_dominate(job, profiled, command))
    return findings


def _profiler_dominates(profiled: StepOutline, without_profiler: StepEstimate, command: list[str]) -> Opportunity:
    saving_us = round(profiled.step_us - without_profiler.step_us, 3)
    share = saving_us / profiled.step_us
    text = (
        f"The profiler dominates: about {share:.0%} of this step is its cost, {ms(saving_us * 1000)}. The findings "
        'below are of the step without it. Capture with detail="split", or give replay the real --step-time.'
    )
    return Opportunity(
        text=text,
        saving_us=saving_us,
        share=share,
        command=shlex.join([*command, "--without-profiler"]),
        saving_range_us=saving_range_us(profiled.step_us, without_profiler),
        topic="profiler",
        warnings=[],
        place=place_on_path(profiled.path, "host"),
    )


def _stalls_dominate(job: Job, profiled: StepOutline, command: list[str]) -> Opportunity:
    stall = next(share for share in profiled.path if share.kind == "stall")
    cause = "the device had work, and the trace shows nothing running"
    if any(info.account.has_note(NO_RUNTIME_CALLS) for info in job.infos):
        cause = "the device is idle, and the trace shows nothing of the host"
        hint = "Record the runtime's calls too, with rocprofv3's --hip-runtime-trace or Nsight's --trace=cuda."
    elif stall.operator == "[stall]":
        hint = "Another process, or a wait that was not recorded, may hold it up."
    else:
        hint = f"Most likely it is {stall.operator.strip('[]')}."
    text = f"{profiled.unexplained:.0%} of this step is unexplained: {cause}."
    return Opportunity(
        text=f"{text} {hint}",
        saving_us=0.0,
        share=0.0,
        command=shlex.join(command),
        saving_range_us=[0.0, 0.0],
        topic="unexplained",
        warnings=[],
        place=stall.place,
    )


def verdict_of(
    job: Job, profiled: StepOutline, real: StepOutline, findings: list[Opportunity], evidence: Evidence
) -> Verdict:
    """Write the verdict: the step time, its bottleneck and its caveats.

    `real` is the step without the profiler where that matters, and otherwise `profiled` itself.
    """
    bound, share = real.bound()
    measure = "critical path" if real is profiled else "critical path without the profiler"
    for finding in findings:
        if finding.topic == "loader" and finding.share > DOMINATES:
            bound = "loader"
            share = finding.share
            measure = "step"
    is_cpu_compute = bound == "compute" and not len(job.computing)
    limit = "the host's operators bound it" if is_cpu_compute else _BOUNDS[bound]
    limit += f" ({share:.0%} of the {measure})"
    bubble = fmean(time.phases_us.get("bubble", 0) / (time.step_us or 1) for time in real.times)
    if bubble > _WORTH_NAMING:
        limit += f", with a pipeline bubble of {bubble:.0%}"

    verb = "would take" if job.changes else "takes"
    step = f"{_a_step(job, evidence.kind)} {verb} {rough_ms(profiled.step_us * 1000)}"
    if real.step_us > (1 - _NEGLIGIBLE) * profiled.step_us:
        summary = f"{step}, and {limit}."
    else:
        summary = f"{step} under the profiler and about {rough_ms(real.step_us * 1000)} without it, where {limit}."
    sentences = [summary, *_of_kinds(job, evidence, verb), _trust(job, profiled, real, evidence)]
    if evidence.earlier_work_us > _WORTH_NAMING * profiled.step_us:
        sentences.append(
            f"The trace begins with an unexplained wait of {rough_ms(evidence.earlier_work_us * 1000)}, most likely "
            "for work from before the profile, which is no part of a step."
        )
    if bound != "loader":
        sentences = _slow_ranks(findings) + sentences
    paused = sum(part.share for part in profiled.path if part.operator in (PAUSE, GARBAGE_COLLECTION))
    if paused > _WORTH_NAMING:
        sentences.append(f"One-off pauses of the host take {paused:.0%} of the critical path.")
    if evidence.unnamed_share > _WORTH_NAMING:
        sentences.append(
            f"{evidence.unnamed_share:.0%} of the GPU's time is in kernels that we cannot name; if some of them "
            "communicate, convert the traces again with --comm-kernels."
        )
    return Verdict(" ".join(sentences), bound, share, profiled.unexplained)


def _a_step(job: Job, kind: str | None) -> str:
    """Return the words that begin a sentence on a step of this kind."""
    if kind is None:
        return "A step"
    if job.steps.batches:
        return f"{'An' if kind[0] in 'aeiou' else 'A'} {kind} step"
    return f"A step with {short(kind)}"


def _of_kinds(job: Job, evidence: Evidence, verb: str) -> Iterator[str]:
    """Yield sentences on the step's tokens, and on the other kinds of step."""
    for kind in evidence.kinds:
        if kind.step == evidence.number and kind.tokens and kind.tokens_per_s:
            text = f"It has {kind.tokens:,} {'token' if kind.tokens == 1 else 'tokens'}"
            text += f", which makes {kind.tokens_per_s:,.0f} a second"
            if kind.kind == DECODE and kind.memory_bandwidth_share is not None:
                bound = "at least " if (kind.bytes_known_share or 0) < NEARLY_ALL else ""
                text += f", and uses {bound}{kind.memory_bandwidth_share:.0%} of the memory bandwidth"
            yield f"{text}."
    others = [kind for kind in evidence.kinds if kind.kind not in (evidence.kind, IDLE)]
    for kind in others[:_MOST_KINDS]:
        tokens = f" for {kind.tokens:,} tokens" if kind.tokens else ""
        yield f"{_a_step(job, kind.kind)} {verb} {rough_ms(kind.step_us * 1000)}{tokens}."


def _slow_ranks(findings: list[Opportunity]) -> list[str]:
    return [
        f"{finding.slow_ranks.in_words()}, which costs {finding.share:.0%} of the step."
        for finding in findings
        if finding.slow_ranks and finding.share >= _SLOW_RANK_WORTH_NAMING
    ]


def _trust(job: Job, profiled: StepOutline, real: StepOutline, evidence: Evidence) -> str:
    steps_us = evidence.steps_us
    kind = f"{short(evidence.kind)} " if evidence.kind and len(evidence.kinds) > 1 else ""
    caveats = []
    is_rough = profiled.unexplained > DOMINATES
    info = job.infos[0]
    if job.changes:
        low, high = (rough_ms(ratio * profiled.step_us * 1000) for ratio in info.account.step_range)
        span = "" if low == high else f", from {low} to {high}"
        caveats.append(f"it is a prediction ({short('; '.join(job.changes), 120)}){span}")
    if profiled.unexplained > _WORTH_NAMING:
        caveats.append(f"{profiled.unexplained:.0%} of this step is unexplained")
    if real is not profiled and not info.profiling.unprofiled_step:
        caveats.append("the profiler's cost is only estimated")
        if real.step_us < (1 - DOMINATES) * profiled.step_us:
            is_rough = True
    world = world_size(view_of(job))
    if len(job.comm_ops) and not info.account.folded and len(job.ranks) < world:
        verb = "was" if len(job.ranks) == 1 else "were"
        source = "modelled" if job.changes else "traced"
        caveats.append(f"only {len(job.ranks):,} of {world:,} ranks {verb} {source}")
    periods = steps_us[1:] if job.steps.kind_at(0) == evidence.kind else steps_us
    if len(steps_us) == 1 and not job.changes:
        caveats.append(f"only one {kind}step was traced")
    elif periods and max(periods) > (1 + _WORTH_NAMING) * min(periods):
        caveats.append(f"its {kind}steps run from {rough_ms(min(periods) * 1000)} to {rough_ms(max(periods) * 1000)}")

    if not caveats:
        return f"That rests on {len(steps_us):,} traced {kind}steps, of which little is unexplained."
    listed = caveats[0] if len(caveats) == 1 else f"{', '.join(caveats[:-1])}, and {caveats[-1]}"
    if is_rough:
        return f"Trust that only roughly: {listed}."
    return f"Keep in mind that {listed}."
