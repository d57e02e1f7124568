"""The what-ifs that might shorten a step."""

from __future__ import annotations

import re
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np

from chakra_tools.analysis.breakdown import RankTime
from chakra_tools.analysis.communication import GroupTraffic
from chakra_tools.analysis.critical_path import PathShare
from chakra_tools.analysis.hot_spots import HotSpot
from chakra_tools.analysis.rank_work import SlowRanks, always_slower, rank_work
from chakra_tools.analysis.typical_step import NodeRef, TypicalStep
from chakra_tools.model.record_names import LOADER_RECORD
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.ranks.stages import stages_of
from chakra_tools.replay.timing import Timing
from chakra_tools.text import ms, rank_list, short

_SHORTEST_PREFIX = 24
_AT_ONCE = 1000  # times as fast


class Candidate(NamedTuple):
    topic: str  # of each topic only the best is reported
    text: str
    what_if: WhatIf
    flags: list[str]
    place: NodeRef | None
    warnings: tuple[str, ...] = ()
    slow_ranks: SlowRanks | None = None


def _mean_step(times: list[RankTime]) -> float:
    return fmean(time.step_us for time in times) or 1


def place_on_path(path: list[PathShare], *kinds: str) -> NodeRef | None:
    return next((share.place for share in path if share.kind in kinds), path[0].place if path else None)


def of_any_job(
    step: TypicalStep, times: list[RankTime], path: list[PathShare], collectives: list[GroupTraffic]
) -> Iterator[Candidate]:
    idle = max((time.idle_us["host"] + time.idle_us["after_host_sync"]) / (time.step_us or 1) for time in times)
    waits = f"The device waits for the host for up to {idle:.0%} of a rank's step."
    text = f"{waits if len(step.job.computing) else 'This job computes on the host.'} A host twice as fast"
    place = place_on_path(path, "host", *(() if len(step.job.computing) else ("compute",)))
    yield Candidate("host", text, WhatIf(host_speed=2), ["--host-speed", "2"], place)
    if exposed := fmean(time.exposed_comm_us for time in times) / _mean_step(times):
        text = f"Communication is exposed for {exposed:.0%} of the step, waiting included. A network twice as fast"
        caveat = "some peers have no graph, so part of this may be waiting, which no network shortens"
        warnings = () if all(traffic.waiting_known for traffic in collectives) else (caveat,)
        place = max(collectives, key=lambda traffic: traffic.transfer_us).place if collectives else place
        yield Candidate(
            topic="network",
            text=text,
            what_if=WhatIf(network_speed=2),
            flags=["--network-speed", "2"],
            place=place,
            warnings=warnings,
        )


def of_the_loader(step: TypicalStep) -> Iterator[Candidate]:
    loaders = step.within(step.job.nodes.named(LOADER_RECORD))
    if len(loaders):
        lengths = step.job.nodes.length[loaders]
        each = float(lengths.sum()) / len(step.job.ranks)
        text = f"The data loader takes {ms(each)} of a rank's step. Having each batch ready, as with more workers,"
        flags = ["--op-speed", f"{LOADER_RECORD.pattern}={_AT_ONCE}"]
        yield Candidate(
            "loader", text, WhatIf(op_speeds={LOADER_RECORD.pattern: _AT_ONCE}), flags, step.longest(loaders, lengths)
        )


def of_slow_ranks(step: TypicalStep, timing: Timing) -> Iterator[Candidate]:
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


def of_a_device(times: list[RankTime], costliest: HotSpot, names: tuple[str, ...]) -> Iterator[Candidate]:
    computing = fmean(time.compute_us + time.overlapped_comm_us for time in times) / _mean_step(times)
    text = f"The device computes for {computing:.0%} of the step. One twice as fast"
    yield Candidate("device", text, WhatIf(gpu_speed=2), ["--gpu-speed", "2"], costliest.place)
    regex = pattern_for(costliest.name, names)
    took = ms(costliest.time_us * 1000)
    text = f"The costliest kernel is {short(costliest.name, 48)} ({took}). Making it twice as fast"
    yield Candidate("kernel", text, WhatIf(op_speeds={regex: 2}), ["--op-speed", f"{regex}=2"], costliest.place)


def of_the_program(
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
    if plan := ",".join(phases).replace("forward,backward", "forward+backward"):
        text = f"The host launches kernels one by one. Replaying {plan.replace(',', ' and ')} as CUDA graphs"
        yield Candidate(
            "graphs", text, WhatIf(graph_launch=plan), ["--graph-launch", plan], place_on_path(path, "host")
        )
