"""Try the what-ifs that might help, and rank them by what they would take off the step."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from chakra_tools.analysis.breakdown import RankTime
from chakra_tools.analysis.communication import Straggler
from chakra_tools.analysis.hot_spots import HotSpot
from chakra_tools.progress import tracked
from chakra_tools.replay.run import Run
from chakra_tools.text import ms, rank_list, short
from chakra_tools.whatif.changes import apply
from chakra_tools.whatif.doubts import doubts_of, step_range, variants_of
from chakra_tools.whatif.options import WhatIf

_MOST = 5
_STRAGGLING = 1.5  # times the waiting that a rank causes on average
_WIDE = 0.2  # of a saving; a narrower range goes unsaid
WORTH_SAYING = 0.005  # of the step


@dataclass
class Opportunity:
    text: str
    saving_us: float
    share: float
    command: str
    saving_range_us: list[float]  # low and high


class Candidate(NamedTuple):
    topic: str  # of each topic only the best is reported
    text: str
    what_if: WhatIf
    flags: list[str]


def of_any_job(times: list[RankTime], late: list[Straggler], has_device: bool) -> Iterator[Candidate]:
    idle = max((time.idle_us["host"] + time.idle_us["after_host_sync"]) / (time.step_us or 1) for time in times)
    waits = f"The device waits for the host for up to {idle:.0%} of a rank's step."
    text = f"{waits if has_device else 'This job computes on the host.'} A host twice as fast"
    yield Candidate("host", text, WhatIf(host_speed=2), ["--host-speed", "2"])
    if exposed := fmean(time.exposed_comm_us for time in times) / _mean_step(times):
        text = f"Communication is exposed for {exposed:.0%} of the step, waiting included. A network twice as fast"
        yield Candidate("network", text, WhatIf(network_speed=2), ["--network-speed", "2"])
    usual_loss = fmean(one.others_lose_us for one in late) if late else 0
    if culprits := [one for one in late if one.others_lose_us > _STRAGGLING * usual_loss]:
        ranks, count = {one.rank for one in culprits}, sum(one.times_last for one in culprits)
        who = f"{'ranks' if len(ranks) > 1 else 'rank'} {rank_list(ranks)}"
        text = f"Stragglers keep the others waiting: {who} came last {count:,} times. Doubling the"
        for part, flag, what_if in (
            ("host's", "--host-speed", WhatIf(host_speed=2, ranks=ranks)),
            ("device's", "--gpu-speed", WhatIf(gpu_speed=2, ranks=ranks)),
        ):
            flags = [flag, "2", "--ranks", rank_list(ranks)]
            yield Candidate("stragglers", f"{text} {part} speed there alone", what_if, flags)


def of_a_device(times: list[RankTime], costliest: HotSpot) -> Iterator[Candidate]:
    computing = fmean(time.compute_us + time.overlapped_comm_us for time in times) / _mean_step(times)
    text = f"The device computes for {computing:.0%} of the step. One twice as fast"
    yield Candidate("device", text, WhatIf(gpu_speed=2), ["--gpu-speed", "2"])
    regex = "^" + re.escape(costliest.name[:48]).replace("\\ ", " ")
    text = f"The costliest kernel is {short(costliest.name, 48)}. Making it twice as fast"
    yield Candidate("kernel", text, WhatIf(op_speeds={regex: 2}), ["--op-speed", f"{regex}=2"])


def of_the_program(times: list[RankTime], syncs: list[HotSpot], phases: list[str]) -> Iterator[Candidate]:
    """These need the kinds of edge that only our own graphs have."""
    if syncs:
        text = f"The host blocks on the device, longest in {short(syncs[0].name, 48)}. Removing its syncs"
        yield Candidate("syncs", text, WhatIf(no_host_syncs=""), ["--no-host-syncs"])
    if any(time.exposed_comm_us for time in times):
        text = "Some collectives are waited for at once. Running them on the compute stream"
        yield Candidate("stream", text, WhatIf(collectives_on_compute_stream=True), ["--collectives-on-compute-stream"])
    if plan := ",".join(phases).replace("forward,backward", "forward+backward"):
        text = f"The host launches kernels one by one. Replaying {plan.replace(',', ' and ')} as CUDA graphs"
        yield Candidate("graphs", text, WhatIf(graph_launch=plan), ["--graph-launch", plan])


def _mean_step(times: list[RankTime]) -> float:
    return fmean(time.step_us for time in times) or 1


def try_out(run: Run, candidates: list[Candidate], command: list[str], place: int | None) -> list[Opportunity]:
    """`command` replays the run as it is."""
    before = run.periods(place).of_job
    best: dict[str, tuple[float, Candidate]] = {}
    for candidate in tracked(candidates, "Trying what-ifs"):
        saving = before - apply(run, candidate.what_if).run.periods(place).of_job
        if saving > max(WORTH_SAYING * before, best.get(candidate.topic, (0.0,))[0]):
            best[candidate.topic] = saving, candidate
    found = []
    for saving, (_, text, what_if, flags) in sorted(best.values(), key=lambda one: -one[0])[:_MOST]:
        doubts = doubts_of(variants_of(run, apply(run, what_if), what_if), before - saving, (1.0, 1.0), place)
        most, least = (before - step * 1000 for step in step_range((before - saving) / 1000, doubts))
        sentence = f"{text} would save {ms(saving)} ({saving / before:.1%})."
        if most - least > _WIDE * saving:
            sentence += f" It could be {ms(least)} to {ms(most)}, mainly from {doubts[0].text}."
        line = shlex.join([*command[:3], *flags, *command[3:]])
        found.append(Opportunity(sentence, saving / 1000, saving / before, line, [least / 1000, most / 1000]))
    return found
