"""How much jobs that share a cluster slow each other down.

Each job repeats its step at its own pace, from a common start. Its comm ops lose time wherever their flows meet
another job's, which lengthens its step and so shifts what meets, until that settles.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.flows import Luck
from chakra_tools.job.replay.run import Run
from chakra_tools.predict.shared_switches import Bursts, SharedSwitches, time_lost
from chakra_tools.predict.speeds import rounded_ns

_MOST_ROUNDS = 12
_SETTLED = 0.002  # of a step
_TURNS = 2, 32  # of the longest step: the least that are played, and the most
_USUAL_BURSTS = 10_000  # that are played, if the least turns have no more
_MOST_BURSTS = 2_000_000


class Tenant(NamedTuple):
    """A job as it runs when the others are idle."""

    run: Run
    step_index: int | None
    switches: SharedSwitches | None  # None if it sends nothing between leaves


class Crowded(NamedTuple):
    slowdown: Array  # for each comm op
    step_ns: float


class _Step(NamedTuple):
    """One step of a job. Its bursts count from its start."""

    period_ns: float
    leaders: Array  # the indexes of the bursts among those of all steps
    bursts: Bursts

    def repeated(self, horizon_ns: float, delay: float) -> tuple[Bursts, int]:
        """Return the bursts of the turns up to the horizon, with one more at each end, and the number of turns."""
        turns = math.ceil(horizon_ns / self.period_ns) + 2
        starts = (np.arange(turns)[:, np.newaxis] - 1 + delay) * self.period_ns
        traffic, start, end = self.bursts
        return Bursts(traffic * turns, (start + starts).ravel(), (end + starts).ravel()), turns


def slowed(run: Run, slowdown: Array) -> Run:
    return replace(run, timing=replace(run.timing, transfer=rounded_ns(run.timing.transfer * slowdown)))


def side_by_side(tenants: Sequence[Tenant], stagger: float = 0, luck: Luck = "mean") -> list[Crowded]:
    """Return what becomes of each job. Each starts `stagger` of a step after the one before it."""
    slowdowns = [np.ones(len(tenant.run.job.comm_ops)) for tenant in tenants]
    before_ns = None
    for round_number in range(_MOST_ROUNDS + 1):
        runs = [slowed(tenant.run, slowdown) for tenant, slowdown in zip(tenants, slowdowns, strict=True)]
        steps = [_step_of(tenant._replace(run=run)) for tenant, run in zip(tenants, runs, strict=True)]
        totals_ns = [(step.period_ns, run.timing.transfer.sum()) for step, run in zip(steps, runs, strict=True)]
        if round_number == _MOST_ROUNDS or (before_ns and np.allclose(totals_ns, before_ns, rtol=_SETTLED)):
            break
        before_ns = totals_ns
        for index, (with_all, alone) in enumerate(_time_lost(steps, stagger, luck)):
            if switches := tenants[index].switches:
                wanted = _slowdowns(switches, steps[index], runs[index].timing.transfer, with_all, alone)
                needs_damping = round_number >= _MOST_ROUNDS // 2  # two states may alternate
                slowdowns[index] = (wanted + slowdowns[index]) / 2 if needs_damping else wanted
    return [Crowded(slowdown, step.period_ns) for slowdown, step in zip(slowdowns, steps, strict=True)]


def _step_of(tenant: Tenant) -> _Step:
    run, step_index, switches = tenant
    job = run.job
    periods = run.periods(step_index)
    period_ns = max(1.0, periods.of_job)
    if switches is None:
        return _Step(period_ns, np.zeros(0, int), Bursts([], np.zeros(0), np.zeros(0)))
    end = periods.replayer.ends(periods.release, job.comm_ops.node) - float(periods.start.min())
    traffic, start, end = switches.bursts(end, run.timing.transfer)
    nodes = job.comm_ops.node[switches.demands.rows[switches.leaders]]
    leaders = np.flatnonzero(job.steps.of_node[nodes] == periods.step_index)
    return _Step(period_ns, leaders, Bursts([traffic[index] for index in leaders], start[leaders], end[leaders]))


def _time_lost(steps: list[_Step], stagger: float, luck: Luck) -> list[tuple[Array, Array]]:
    """Return what each job's bursts lose in a turn on average: to all jobs, and to their own job alone."""
    longest_ns = max((step.period_ns for step in steps if len(step.leaders)), default=1)
    per_turn = sum(len(step.leaders) * longest_ns / step.period_ns for step in steps)
    turns = int(np.clip(_USUAL_BURSTS // max(1, per_turn), *_TURNS))
    if turns * per_turn > _MOST_BURSTS:
        cause = (
            f"The jobs make {per_turn:,.0f} transfers in the longest step, and the limit is {_MOST_BURSTS // turns:,}."
        )
        raise ChakraError(cause, "Merge jobs whose steps are closer in length.")
    repeated = [step.repeated(turns * longest_ns, index * stagger % 1) for index, step in enumerate(steps)]
    traffic, start, end = zip(*(bursts for bursts, _ in repeated), strict=True)
    joined = Bursts([item for items in traffic for item in items], np.concatenate(start), np.concatenate(end))
    with_all = np.split(time_lost(joined, luck), np.cumsum(list(map(len, traffic)))[:-1])
    return [
        (lost.reshape(count, -1)[1:-1].mean(axis=0), time_lost(bursts, luck).reshape(count, -1)[1:-1].mean(axis=0))
        for lost, (bursts, count) in zip(with_all, repeated, strict=True)
    ]


def _slowdowns(switches: SharedSwitches, step: _Step, transfer: Array, with_all: Array, alone: Array) -> Array:
    """Return how many times as long the other jobs make each comm op. Those of other steps fare as their like do."""
    rows = switches.demands.rows
    whole_ns = np.maximum(transfer[rows[switches.leaders[step.leaders]]], 1)
    in_step = np.maximum(1, np.round((whole_ns - alone) / np.maximum(whole_ns - with_all, 1e-3), 6))
    like = np.unique([id(switches.demands.routes[leader]) for leader in switches.leaders], return_inverse=True)[1]
    totals = (
        np.bincount(like[step.leaders], weights, like.max() + 1) + 1 for weights in (whole_ns * in_step, whole_ns)
    )
    of_leaders = np.divide(*totals)[like]
    of_leaders[step.leaders] = in_step
    slowdown = np.ones(len(transfer))
    slowdown[rows] = of_leaders[switches.leader_of]
    return slowdown
