"""How much comm ops slow each other down where their flows meet on the links between switches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.hardware.flows import BY_LUCK, Luck, Pattern, Routes, fair_rates
from chakra_tools.job.job import Job

_RATE_STEP = 1.02  # rates are rounded to powers of this, so that comm ops of about one size are worked out once
_FULL = 1.001


class Demands(NamedTuple):
    """The comm ops that leave their nodes. Each field has an item for each."""

    rows: Array
    routes: list[Routes]
    pattern: Array
    rate: Array  # the share of a card that it would fill while its bytes move, if the switches were no limit
    latency: Array  # nanoseconds before they move
    latency_share: Array  # of its time


class Traffic(NamedTuple):
    """The flows of a comm op and of all those like it."""

    routes: Routes
    pattern: Pattern
    rate: float


class Bursts(NamedTuple):
    """The times in which some comm ops move their bytes."""

    traffic: list[Traffic]
    start: Array
    end: Array


class SharedSwitches:
    """The comm ops of a job that may meet. Of those that have the same routes, one rank's stand for all."""

    def __init__(self, job: Job, demands: Demands, luck: Luck) -> None:
        self.demands = demands
        self.luck = luck
        rank_index = job.nodes.rank_index(job.comm_ops.node[demands.rows]).tolist()
        by_caller: dict[tuple[Routes, int, bool], list[int]] = {}
        for index, (row, routes, rank) in enumerate(
            zip(demands.rows.tolist(), demands.routes, rank_index, strict=True)
        ):
            by_caller.setdefault((routes, rank, job.comm_ops.records[row].kind == "recv"), []).append(index)
        leaders: dict[Routes, list[int]] = {}
        leader = np.empty(len(rank_index), int)
        for (routes, _, _), calls in by_caller.items():
            leader[calls] = np.take(leaders.setdefault(routes, calls), range(len(calls)), mode="clip")
        self.leaders, self.leader_of = np.unique(leader, return_inverse=True)  # indexes into `demands`, and into those
        rates = _RATE_STEP ** np.round(np.log(demands.rate[self.leaders]) / np.log(_RATE_STEP))
        self._traffic = [
            Traffic(demands.routes[index], Pattern(demands.pattern[index]), rate)
            for index, rate in zip(self.leaders.tolist(), rates.tolist(), strict=True)
        ]

    def bursts(self, end: Array, transfer: Array) -> Bursts:
        """Return those of the leaders. Both arguments have an item for each comm op of the job."""
        demands = self.demands
        rows = demands.rows[self.leaders]
        latency = np.minimum(demands.latency[self.leaders], demands.latency_share[self.leaders] * transfer[rows])
        return Bursts(self._traffic, end[rows] - transfer[rows] + latency, end[rows])

    def slowdowns(self, end: Array, transfer: Array) -> Array:
        """Return how many times as long each comm op takes as it would alone."""
        bursts = self.bursts(end, transfer)
        return self.slowdowns_from(time_lost(bursts, self.luck), transfer)

    def slowdowns_from(self, lost_ns: Array, transfer: Array) -> Array:
        """Return each comm op's slowdown, given how much of its time each leader lost to others."""
        whole_ns = np.maximum(transfer[self.demands.rows[self.leaders]], 1)
        slowdown = np.ones(len(transfer))
        slowdown[self.demands.rows] = np.round(whole_ns / np.maximum(whole_ns - lost_ns, 1e-3), 6)[self.leader_of]
        return slowdown


def time_lost(bursts: Bursts, luck: Luck) -> Array:
    """Return how much of each burst's time goes to the others that run beside it."""
    number_of: dict[Traffic, int] = {}
    numbers = [number_of.setdefault(traffic, len(number_of)) for traffic in bursts.traffic]
    distinct = list(number_of)
    times = np.concatenate([bursts.start, bursts.end])
    order = np.argsort(times, kind="stable")
    lengths = np.diff(times[order], append=times.max(initial=0))

    count = len(numbers)
    lost = [0.0] * count
    lost_so_far = [0.0] * len(distinct)  # by any burst of that traffic that had run all along
    running = Counter[int]()
    known: dict[tuple[int, ...], dict[int, float]] = {}
    for event, length in zip(order.tolist(), lengths.tolist(), strict=True):
        number = numbers[event % count]
        sign = 1 if event < count else -1
        running[number] += sign
        lost[event % count] -= sign * lost_so_far[number]
        if not running[number]:
            del running[number]
        if length and running.total() > 1:
            state = tuple(sorted(running.elements()))
            if state not in known:
                shares = _shares_lost(tuple(distinct[number] for number in state), luck)
                known[state] = {number: share for number, share in zip(state, shares, strict=True) if share}
            for number, share in known[state].items():
                lost_so_far[number] += share * length
    return np.array(lost)


@lru_cache(maxsize=1 << 12)
def _shares_lost(running: Sequence[Traffic], luck: Luck) -> list[float]:
    """Return how much of its own pace each one loses while they all run.

    If only cards are shared the answer is none, since each rank's own two links are seen to apart.
    """
    busiest = np.array([traffic.routes.busiest(traffic.pattern).max(axis=1) for traffic in running])
    alone = 1 / np.maximum(busiest, [[1 / traffic.rate] for traffic in running])  # by traffic and hash
    weights = np.array([traffic.routes.connections(traffic.pattern) for traffic in running], float)
    first_switch_link = running[0].routes.switches.first_link["leaf_up"]
    all_loads = [traffic.routes.loads(traffic.pattern) for traffic in running]
    shared = alone.copy()
    for number in np.flatnonzero((alone * busiest).sum(axis=0) > _FULL).tolist():
        loads = np.array([by_hash[number] for by_hash in all_loads])
        links = np.flatnonzero(alone[:, number].astype(np.float32) @ loads > _FULL)
        if not len(links) or links[-1] < first_switch_link:
            continue
        loads = loads[:, links].astype(float)
        on_cards = fair_rates(loads[:, links < first_switch_link], alone[:, number], weights)
        if (on_cards @ loads).max() > _FULL:
            shared[:, number] = fair_rates(loads, alone[:, number], weights)
    slowdowns = BY_LUCK[luck](1 / shared, axis=1) / BY_LUCK[luck](1 / alone, axis=1)
    shares: list[float] = (1 - 1 / np.maximum(slowdowns, 1)).tolist()
    return shares
