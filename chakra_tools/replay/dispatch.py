"""The delay from ready to started depends on what the work waited for, and a what-if can change that.

So the delay is taken out of each device node before a what-if, and arises anew in the replay.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from statistics import median_low
from typing import NamedTuple

from chakra_tools.graph.model import CPU_DEVICE, MAX_DISPATCH, STALL, Graph, Node
from chakra_tools.graph.simulation import Lags, Schedule, delay_of, last_ends, lead_of
from chakra_tools.replay.retiming import copy_run
from chakra_tools.replay.settling import Run

_CAUSES = "its launch", "the one ahead of it", "work on another stream"  # in the order of Lags
_UNSEEN_LAG = 1000  # nanoseconds, for a cause that held nothing up on any rank
_LONGEST_LAG = 3 * MAX_DISPATCH  # a longer delay is a stall, however usual
_NOISE = 1000  # old traces have whole microseconds
Slacks = dict[int, int]  # by cause: from the end of its last source to the start of the work


class _Delay(NamedTuple):
    head: Node
    work: list[Node]
    slacks: Slacks


def without_delays(run: Run, baseline: Schedule) -> Run:
    """A copy whose work still ends as in `baseline`."""
    run = copy_run(run)
    measured = {
        rank: list(_measure(graph, baseline.start[rank], baseline.end[rank])) for rank, graph in run.job.items()
    }
    usual = {rank: _usual_lags([one.slacks for one in delays]) for rank, delays in measured.items()}
    fallback = []
    for cause, words in enumerate(_CAUSES):
        seen = [lags[cause] for lags in usual.values() if cause in lags]
        fallback.append(median_low(seen) if seen else _UNSEEN_LAG)
        if not seen and any(cause in one.slacks for delays in measured.values() for one in delays):
            run.notes.say("guessed", f"the trace does not show how soon a kernel starts after {words}; taken as 1 µs")
    lags = {}
    for rank, delays in measured.items():
        own = Lags(*(usual[rank].get(cause, lag) for cause, lag in enumerate(fallback)))
        lags[rank] = {one.head.id: _take_out(one, own) for one in delays}
    return dataclasses.replace(run, lags=lags)


def with_delays(run: Run, schedule: Schedule) -> Run:
    """A copy with the delays of `schedule` back in the durations, as ASTRA-sim needs them."""
    run = copy_run(run)
    for rank, lags in run.lags.items():
        for head, work in _delayed(run.job[rank]):
            if head.id in lags:
                delay = delay_of(head, lags[head.id], schedule.start[rank][head.id], schedule.end[rank])
                in_stall = max(0, delay - MAX_DISPATCH) if head.role == STALL else 0
                head.duration += in_stall
                for node in work:
                    node.duration += delay - in_stall
                if head.role == STALL:
                    head.inclusive = head.duration
    return dataclasses.replace(run, lags={})


def _delayed(graph: Graph) -> Iterator[tuple[Node, list[Node]]]:
    """Each node that holds the edges of device work, and that work: itself, or what follows a stall."""
    stalls: dict[int, tuple[Node, list[Node]]] = {}
    for node in graph.nodes:
        if node.on_host or node.device == CPU_DEVICE:
            continue
        if node.role == STALL:
            stalls[node.id] = node, []
        elif node.after and node.after[0] in stalls:
            stalls[node.after[0]][1].append(node)
        elif not node.is_filler or (node.comm and node.comm.batch):
            yield node, [node]
    yield from (stalled for stalled in stalls.values() if stalled[1])


def _measure(graph: Graph, starts: dict[int, int], ends: dict[int, int]) -> Iterator[_Delay]:
    for head, work in _delayed(graph) if graph.info.origin is not None else ():
        start = starts[work[0].id] + lead_of(work[0])
        if slacks := {cause: start - end for cause, end in enumerate(last_ends(head, ends)) if end is not None}:
            yield _Delay(head, work, slacks)


def _take_out(delay: _Delay, usual: Lags) -> Lags:
    """The cause that held the work up keeps its measured lag. What exceeds the usual one in a stall stays there."""
    head, work, slacks = delay
    held_by = min(slacks, key=lambda cause: slacks[cause] - usual[cause])
    stalled = 0
    if head.role == STALL:
        stalled = head.duration = max(0, min(head.duration, slacks[held_by] - usual[held_by]))
    for node in work:
        node.duration -= lead_of(node)
    own = list(usual)
    for cause, slack in slacks.items():
        own[cause] = slack - stalled if cause == held_by else min(usual[cause], slack - stalled)
    return Lags(*own)


def _usual_lags(measured: list[Slacks]) -> dict[int, int]:
    """For each cause, the median delay of the work that no other cause can have held up."""
    known: dict[int, int] = {}
    for _ in range(2):  # the first round tells the second how long ago is long enough
        for cause in range(len(_CAUSES)):
            clear = [
                slacks[cause]
                for slacks in measured
                if cause in slacks and slacks[cause] <= _LONGEST_LAG
                if all(
                    slack > (known[other] + _NOISE if other in known else slacks[cause] + MAX_DISPATCH)
                    for other, slack in slacks.items()
                    if other != cause
                )
            ]
            if clear:
                known[cause] = median_low(clear)
    return known
