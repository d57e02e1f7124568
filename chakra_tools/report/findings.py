"""List the what-ifs that might shorten a step, try them, and rank them by what they would save."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from chakra_tools.job.kinds import JAX_LAUNCH, LOADER_RECORD, NO_ROW, launches_a_graph
from chakra_tools.job.ranks.placement import stages_of
from chakra_tools.job.replay.rank_work import (
    GARBAGE_COLLECTION,
    PAUSE,
    SlowRanks,
    always_slower,
    helps_each_step,
    rank_work,
)
from chakra_tools.job.replay.run import Run, window_of
from chakra_tools.job.replay.timing import Timing
from chakra_tools.job.structure import launchers
from chakra_tools.job.tables import positions_in
from chakra_tools.notes import Notes
from chakra_tools.predict.changes import apply_changes
from chakra_tools.predict.history import refusal_of
from chakra_tools.predict.step_range import StepEstimate, alternatives_to, step_with_range
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.progress import tracked
from chakra_tools.report.breakdown import RankTime
from chakra_tools.report.communication import GroupTraffic
from chakra_tools.report.critical_path import PathShare
from chakra_tools.report.hot_spots import HotSpot
from chakra_tools.report.typical_step import NodeRef, TypicalStep
from chakra_tools.text import ms, rank_list, short

_SHORTEST_PREFIX = 24
_AT_ONCE = 1000  # times as fast

_MOST_FINDINGS = 5
_WORTH_A_MENTION = 0.1  # of the step
_RANGE_WORTH_SAYING = 0.2  # of the saving
_SAME_BEFORE_AND_AFTER = ("steps", "prediction", "host_pace")  # these causes move both sides of a saving alike
WORTH_SAYING = 0.005  # of the step


class Candidate(NamedTuple):
    topic: str  # of each topic only the best is reported
    text: str
    what_if: WhatIf
    flags: list[str]
    place: NodeRef | None
    warnings: tuple[str, ...] = ()
    slow_ranks: SlowRanks | None = None
    cause_us: float = math.inf  # of what it shortens; no doubt lets it save more


def _mean_step(times: list[RankTime]) -> float:
    return fmean(time.step_us for time in times) or 1


def place_on_path(path: list[PathShare], *kinds: str) -> NodeRef | None:
    return _place_of(path, kinds) or (path[0].place if path else None)


def _place_of(path: list[PathShare], kinds: tuple[str, ...], operator: str | None = None) -> NodeRef | None:
    matching = (share for share in path if share.kind in kinds and operator in (None, share.operator))
    return next((share.place for share in matching), None)


def candidates_of_pauses(path: list[PathShare]) -> Iterator[Candidate]:
    if paused := [share for share in path if share.operator in (PAUSE, GARBAGE_COLLECTION)]:
        took = ms(sum(share.time_us for share in paused) * 1000)
        text = f"One-off pauses of the host take {took} of the critical path. A step without them"
        yield Candidate("pauses", text, WhatIf(no_host_pauses=True), ["--no-host-pauses"], paused[0].place)


def candidates_of_any_job(
    step: TypicalStep, times: list[RankTime], path: list[PathShare], collectives: list[GroupTraffic]
) -> Iterator[Candidate]:
    idle = max((time.idle_us["host"] + time.idle_us["after_host_sync"]) / (time.step_us or 1) for time in times)
    waits = f"The device waits for the host for up to {idle:.0%} of a rank's step."
    if (on_path := sum(share.share for share in path if share.kind == "host")) > idle + _WORTH_A_MENTION:
        waits = f"{waits[:-1]}, and the host has {on_path:.0%} of the critical path."  # other ranks wait for it too
    text = f"{waits if len(step.job.computing) else 'This job computes on the host.'} A host twice as fast"
    place = place_on_path(path, "host", *(() if len(step.job.computing) else ("compute",)))
    yield Candidate("host", text, WhatIf(host_speed=2), ["--host-speed", "2"], place)
    if exposed := fmean(time.exposed_comm_us for time in times) / _mean_step(times):
        text = f"Communication is exposed for {exposed:.0%} of the step, waiting included. A network twice as fast"
        caveat = "some peers have no graph, so part of this may be waiting, which no network shortens"
        warnings = () if all(traffic.waiting_known for traffic in collectives) else (caveat,)
        place = max(collectives, key=lambda traffic: traffic.transfer_us).place if collectives else place
        place = _place_of(path, ("communication",)) or place
        yield Candidate(
            topic="network",
            text=text,
            what_if=WhatIf(network_speed=2),
            flags=["--network-speed", "2"],
            place=place,
            warnings=warnings,
        )


def candidates_of_the_loader(step: TypicalStep, times: list[RankTime]) -> Iterator[Candidate]:
    loaders = step.within(step.job.nodes.named(LOADER_RECORD))
    if len(loaders):
        lengths = step.job.nodes.length[loaders]
        each_us = fmean(time.phases_us["data"] for time in times)
        took = f"takes {ms(each_us * 1000)} of a rank's step" if each_us else "runs beside the GPU's work"
        text = f"The data loader {took}. Having each batch ready, as with more workers,"
        flags = ["--op-speed", f"{LOADER_RECORD.pattern}={_AT_ONCE}"]
        yield Candidate(
            "loader", text, WhatIf(op_speeds={LOADER_RECORD.pattern: _AT_ONCE}), flags, step.longest(loaders, lengths)
        )


def candidates_of_slow_ranks(step: TypicalStep, timing: Timing) -> Iterator[Candidate]:
    job = step.job
    nodes = step.job.nodes

    if len(job.ranks) < 2:
        return
    stages = stages_of(job)
    for part, times in zip(("device", "host"), rank_work(job, timing, step.pauses), strict=True):
        indexes, speed = always_slower(job, times)
        if not len(indexes):
            continue
        ranks = [job.ranks[index] for index in indexes]
        rank_rows = nodes.by_rank[indexes[0]]
        slow = SlowRanks(ranks, part, speed)
        whole_stages = ""
        if stages and all(stages.count(stages[index]) == 1 for index in indexes):
            whole_stages = rank_list(stages[index] for index in indexes)
        text = f"{slow.in_words(whole_stages)}. Making that work like theirs"
        what_if = WhatIf(gpu_speed=speed, ranks=ranks) if part == "device" else WhatIf(host_speed=speed, ranks=ranks)
        flags = ["--gpu-speed" if part == "device" else "--host-speed", f"{speed:g}", "--ranks", rank_list(ranks)]
        rows = step.within(
            nodes.split_by_rank(job.computing)[indexes[0]]
            if part == "device"
            else np.arange(rank_rows.start, rank_rows.stop)
        )
        rows = rows[nodes.on_host[rows] == (part == "host")]
        may_be_chance = len(job.steps) == 1 and not job.changes
        warnings = ("only one step was traced, so it may have been chance",) if may_be_chance else ()
        yield Candidate(
            topic="stragglers",
            text=text,
            what_if=what_if,
            flags=flags,
            place=step.longest(rows, timing.work[rows]),
            slow_ranks=slow,
            warnings=warnings,
        )


def pattern_for(name: str, names: tuple[str, ...]) -> str:
    """Return a short regular expression that matches this name and none of the others."""
    length = _SHORTEST_PREFIX
    rivals = [other for other in names if other != name and other.startswith(name[:length])]
    while rivals and length <= len(name):
        length += 1
        rivals = [other for other in rivals if other.startswith(name[:length])]
    prefix = re.escape(name[:length]).replace("\\ ", " ")
    return f"^{prefix}$" if length > len(name) else f"^{prefix}"


def candidates_of_a_device(
    times: list[RankTime], path: list[PathShare], costliest: HotSpot, names: tuple[str, ...]
) -> Iterator[Candidate]:
    computing = fmean(time.compute_us + time.overlapped_comm_us for time in times) / _mean_step(times)
    text = f"The device computes for {computing:.0%} of the step. One twice as fast"
    yield Candidate(
        "device", text, WhatIf(gpu_speed=2), ["--gpu-speed", "2"], _place_of(path, ("compute",)) or costliest.place
    )
    regex = pattern_for(costliest.name, names)
    took = ms(costliest.time_us * 1000) + (" a rank on average" if len(times) > 1 else "")
    text = f"The costliest kernel is {short(costliest.name, 48)} ({took}). Making it twice as fast"
    place = _place_of(path, ("compute",), costliest.detail) or costliest.place
    flags = ["--op-speed", f"{regex}=2"]
    yield Candidate("kernel", text, WhatIf(op_speeds={regex: 2}), flags, place, cause_us=costliest.time_us)


def candidates_of_the_program(
    step: TypicalStep, path: list[PathShare], syncs: list[HotSpot], collectives: list[GroupTraffic]
) -> Iterator[Candidate]:
    """Yield the edits of the program. They need the kinds of edge that only our own graphs have."""
    if syncs:
        where = short(syncs[0].name, 48) + (f" at {short(syncs[0].source, 80)}" if syncs[0].source else "")
        text = f"The host blocks on the device, longest in {where}. Removing its syncs"
        yield Candidate("syncs", text, WhatIf(no_host_syncs=""), ["--no-host-syncs"], syncs[0].place)
    if collectives:
        text = "Some collectives are waited for at once. Running them on the compute stream"
        what_if = WhatIf(collectives_on_compute_stream=True)
        yield Candidate("stream", text, what_if, ["--collectives-on-compute-stream"], collectives[0].place)
    phases = [name for name in ("forward", "backward", "optimizer") if len(step.phases.spans(name)[0].start)]
    plan = ",".join(phases).replace("forward,backward", "forward+backward")
    if plan and not _runs_in_graphs(step):
        text = f"The host launches kernels one by one. Replaying {plan.replace(',', ' and ')} as CUDA graphs"
        launching = [
            share
            for share in path
            if share.operator not in (PAUSE, GARBAGE_COLLECTION) and not LOADER_RECORD.search(share.operator)
        ]
        place = place_on_path(launching, "host")
        yield Candidate("graphs", text, WhatIf(graph_launch=plan), ["--graph-launch", plan], place)


def _runs_in_graphs(step: TypicalStep) -> bool:
    """Tell whether most of the step's kernels and copies are already launched by CUDA graphs or XLA's programs."""
    nodes = step.job.nodes
    issuers = launchers(step.job)[positions_in(nodes.off_host, step.within(step.job.computing))]
    in_graphs = nodes.names_where(launches_a_graph)[nodes.name[issuers[issuers != NO_ROW]]]
    return JAX_LAUNCH in nodes.names or 2 * int(in_graphs.sum()) > len(issuers)


@dataclass
class Opportunity:
    text: str
    saving_us: float
    share: float
    command: str
    saving_range_us: list[float]  # low and high
    topic: str  # a stable key
    warnings: list[str]
    place: NodeRef | None
    slow_ranks: SlowRanks | None = None  # of the topic "stragglers"


def try_out(
    run: Run, candidates: list[Candidate], command: list[str], step_index: int | None, most_saved_share: float
) -> list[Opportunity]:
    """Return the best candidate of each topic, the largest saving first. `command` replays the run as it is."""
    before_ns = run.periods(step_index).of_job
    negligible_ns = WORTH_SAYING * before_ns
    best: dict[str, Opportunity] = {}
    candidates = [candidate for candidate in candidates if not refusal_of(run.job, candidate.what_if)]
    for candidate in tracked(candidates, "Trying what-ifs"):
        to_beat_ns = best[candidate.topic].saving_us * 1000 if candidate.topic in best else negligible_ns
        believable_ns = (to_beat_ns, most_saved_share * before_ns)
        if opportunity := _try_one(
            run=run,
            candidate=candidate,
            command=command,
            step_index=step_index,
            before_ns=before_ns,
            believable_ns=believable_ns,
        ):
            best[candidate.topic] = opportunity
    ranked = sorted(best.values(), key=lambda opportunity: -opportunity.saving_us)
    return ranked[:_MOST_FINDINGS] + [finding for finding in ranked[_MOST_FINDINGS:] if finding.slow_ranks]


def _try_one(
    run: Run,
    candidate: Candidate,
    command: list[str],
    step_index: int | None,
    before_ns: float,
    believable_ns: tuple[float, float],
) -> Opportunity | None:
    notes = Notes()
    changed = apply_changes(run, candidate.what_if, notes)
    periods = changed.run.periods(step_index)
    saving_ns = before_ns - periods.of_job
    least_ns, most_ns = believable_ns
    if not least_ns < saving_ns <= most_ns:
        return None
    if candidate.topic == "stragglers" and not _helps_each_step(run, changed.run):
        return None

    estimate = step_with_range(changed.run, alternatives_to(changed), step_index=step_index, periods=periods)
    estimate = estimate.without(_SAME_BEFORE_AND_AFTER)
    for uncertainty in estimate.uncertainties:
        if uncertainty.cause == "stalls" and before_ns - uncertainty.high_us * 1000 < WORTH_SAYING * before_ns:
            return None  # the saving may come from stalls alone

    least_us, most_us = saving_range_us(before_ns / 1000, estimate)
    most_us = min(most_us, round(max(saving_ns / 1000, candidate.cause_us), 3))
    text = f"{candidate.text} would save {ms(saving_ns)} ({saving_ns / before_ns:.1%})."
    if (most_us - least_us) * 1000 > _RANGE_WORTH_SAYING * saving_ns:
        text += (
            f" It could be {ms(least_us * 1000)} to {ms(most_us * 1000)}, mainly from {estimate.uncertainties[0].text}."
        )
    doubts = [note for note in notes if note.kind != "replaced" and candidate.topic != "pauses"]
    warnings = [str(note).removeprefix("warning: ") for note in doubts]
    return Opportunity(
        text=text,
        saving_us=round(before_ns / 1000 - estimate.step_us, 3),
        share=saving_ns / before_ns,
        command=shlex.join([*command[:3], *candidate.flags, *command[3:]]),
        saving_range_us=[least_us, most_us],
        topic=candidate.topic,
        warnings=[*candidate.warnings, *warnings],
        place=candidate.place,
        slow_ranks=candidate.slow_ranks,
    )


def saving_range_us(before_us: float, after: StepEstimate) -> list[float]:
    """Return the least and the most that a change saves, to the nanosecond."""
    low_us, high_us = after.range_us
    return [round(before_us - high_us, 3), round(before_us - low_us, 3)]


def _helps_each_step(run: Run, changed: Run) -> bool:
    if len(run.job.steps) == 1:
        return True
    before = window_of(run.job, run.schedule())
    after = window_of(changed.job, changed.schedule())
    return helps_each_step(before.steps, after.steps)
