"""Try the what-ifs that might help, and rank them by the time that they would save."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from chakra_tools.graph.structure import PHASES, Structure
from chakra_tools.replay.player import durations, play
from chakra_tools.replay.settling import Run
from chakra_tools.report.breakdown import RankTime
from chakra_tools.report.communication import Straggler
from chakra_tools.report.hot_spots import HotSpot
from chakra_tools.text import ms, rank_list, short
from chakra_tools.whatif.prediction import WhatIf, apply

_MOST = 5
_STRAGGLING = 1.5  # times the waiting that a rank causes on average
WORTH_SAYING = 0.005  # of the step


@dataclass
class Opportunity:
    text: str
    saving_us: float
    share: float
    command: str


Candidate = tuple[str, WhatIf, list[str]]  # what it says, the change, and its flags


def _candidates(
    run: Run, times: list[RankTime], late: list[Straggler], syncs: list[HotSpot], kernels: list[HotSpot]
) -> Iterator[list[Candidate]]:
    """Of each list only the best is reported."""
    step = fmean(time.step_us for time in times) or 1
    idle = max((time.idle_us["host"] + time.idle_us["after_host_sync"]) / (time.step_us or 1) for time in times)
    exposed = fmean(time.exposed_comm_us for time in times) / step
    computing = fmean(time.compute_us + time.overlapped_comm_us for time in times) / step
    host = (
        f"The device waits for the host for up to {idle:.0%} of a rank's step."
        if kernels
        else "This job computes on the host."
    )
    yield [(f"{host} A host twice as fast", WhatIf(host_speed=2), ["--host-speed", "2"])]
    if exposed:
        text = f"Communication is exposed for {exposed:.0%} of the step, waiting included. A network twice as fast"
        yield [(text, WhatIf(network_speed=2), ["--network-speed", "2"])]
    usual_loss = fmean(one.others_lose_us for one in late) if late else 0
    if culprits := [one for one in late if one.others_lose_us > _STRAGGLING * usual_loss]:
        ranks = {one.rank for one in culprits}
        count = sum(one.times_last for one in culprits)
        who = f"rank{'s' * (len(ranks) > 1)} {rank_list(ranks)}"
        text = f"Stragglers keep the others waiting: {who} came last {count:,} times."
        yield [
            (f"{text} Doubling the {name} speed there alone", what_if, [flag, "2", "--ranks", rank_list(ranks)])
            for name, flag, what_if in (
                ("host's", "--host-speed", WhatIf(host_speed=2, ranks=ranks)),
                ("device's", "--gpu-speed", WhatIf(gpu_speed=2, ranks=ranks)),
            )
        ]
    if not kernels:
        return
    yield [
        (
            f"The device computes for {computing:.0%} of the step. One twice as fast",
            WhatIf(gpu_speed=2),
            ["--gpu-speed", "2"],
        )
    ]
    regex = "^" + re.escape(kernels[0].name[:48]).replace("\\ ", " ")
    text = f"The costliest kernel is {short(kernels[0].name, 48)}. Making it twice as fast"
    yield [(text, WhatIf(op_speeds={regex: 2}), ["--op-speed", f"{regex}=2"])]
    if any(graph.info.origin is None for graph in run.job.values()):
        return
    if syncs:
        text = f"The host blocks on the device, longest in {short(syncs[0].name, 48)}. Removing its syncs"
        yield [(text, WhatIf(no_host_syncs=""), ["--no-host-syncs"])]
    text = "Some collectives are waited for at once. Running them on the compute stream"
    yield [(text, WhatIf(collectives_on_compute_stream=True), ["--collectives-on-compute-stream"])] if exposed else []
    structure = Structure(next(iter(run.job.values())))
    plan = ",".join(phase for phase in PHASES if structure.phase(phase)).replace("forward,backward", "forward+backward")
    if plan:
        text = f"The host launches kernels one by one. Replaying {plan.replace(',', ' and ')} as CUDA graphs"
        yield [(text, WhatIf(graph_launch=plan), ["--graph-launch", plan])]


def find_opportunities(
    run: Run, prefix: str, times: list[RankTime], late: list[Straggler], syncs: list[HotSpot], kernels: list[HotSpot]
) -> list[Opportunity]:
    before = max(time.step_us for time in times) * 1000
    found = []
    for rivals in _candidates(run, times, late, syncs, kernels):
        tried = []
        for text, what_if, flags in rivals:
            changed = apply(run, what_if)
            saving = before - max(durations(changed, play(changed)).values())
            if saving > WORTH_SAYING * before:
                sentence = f"{text} would save {ms(saving)} ({saving / before:.1%})."
                command = shlex.join(["chakra", "replay", prefix, *flags])
                tried.append(Opportunity(sentence, saving / 1000, saving / before, command))
        found += sorted(tried, key=lambda one: -one.saving_us)[:1]
    return sorted(found, key=lambda one: -one.saving_us)[:_MOST]
