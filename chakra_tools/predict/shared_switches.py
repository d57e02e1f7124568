"""How much comm ops slow each other down where their flows meet on the links between switches."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.hardware.flows import BY_LUCK, Luck, Pattern, Routes, fair_rates, mixed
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
    numbers = np.array([number_of.setdefault(traffic, len(number_of)) for traffic in bursts.traffic], int)
    distinct = list(number_of)
    times = np.concatenate([bursts.start, bursts.end])
    order = np.argsort(times, kind="stable")
    lengths = np.diff(times[order], append=times.max(initial=0))  # from each start or end to the next
    first, stop = np.argsort(order).reshape(2, -1)

    # The same traffic runs side by side again and again. A sum of hashes tells those states apart.
    codes = mixed(numbers)
    states = np.cumsum(np.concatenate([codes, -codes])[order])
    crowded = np.flatnonzero((np.cumsum(np.where(order < len(numbers), 1, -1)) > 1) & (lengths > 0))
    _, examples, state_of = np.unique(states[crowded], return_index=True, return_inverse=True)
    shares_by_number: dict[int, Array] = defaultdict(lambda: np.zeros(len(examples)))
    for state, at in enumerate(crowded[examples].tolist()):
        running = np.sort(numbers[(first <= at) & (at < stop)]).tolist()
        for rivals in _meeting(running, distinct):
            slowdowns = _slowdowns(tuple(distinct[number] for number in rivals))[luck]
            for number, slowdown in zip(rivals, slowdowns, strict=True):
                if slowdown > 1:
                    shares_by_number[number][state] = 1 - 1 / slowdown

    lost = np.zeros(len(numbers))
    for number, shares in shares_by_number.items():
        so_far = np.append(0, np.cumsum(lengths[crowded] * shares[state_of]))
        own = numbers == number
        lost[own] = so_far[np.searchsorted(crowded, stop[own])] - so_far[np.searchsorted(crowded, first[own])]
    return lost


def _meeting(running: list[int], distinct: list[Traffic]) -> list[list[int]]:
    """Return the sets of two or more that are joined by the switches' links which they use."""
    sets: list[tuple[int, list[int]]] = []
    for number in running:
        links = distinct[number].routes.switches_used(distinct[number].pattern)
        numbers = [number]
        for other in [other for other in sets if other[0] & links]:
            sets.remove(other)
            links |= other[0]
            numbers += other[1]
        sets.append((links, numbers))
    return [sorted(numbers) for _, numbers in sets if len(numbers) > 1]


@lru_cache(maxsize=1 << 14)
def _slowdowns(running: tuple[Traffic, ...]) -> dict[Luck, list[float]]:
    """Return how many times as slowly each one moves its bytes while they all run.

    Where they fill only cards it is 1, since each rank's own two links are seen to apart.
    """
    loads, is_card = _contested_links(tuple((traffic.routes, traffic.pattern) for traffic in running))
    busiest = np.array([traffic.routes.busiest(traffic.pattern).max(axis=1) for traffic in running]).T
    alone = 1 / np.maximum(busiest, [1 / traffic.rate for traffic in running])  # by hash and traffic
    weights = np.array([traffic.routes.connections(traffic.pattern) for traffic in running], float)
    on_cards = fair_rates(loads * is_card[:, np.newaxis], alone, weights) if is_card.any() else alone
    is_held_up = (on_cards[:, np.newaxis] @ loads).max(axis=(1, 2), initial=0) > _FULL
    shared = (
        np.where(is_held_up[:, np.newaxis], fair_rates(loads, alone, weights), alone) if is_held_up.any() else alone
    )
    return {luck: (pick(1 / shared, axis=0) / pick(1 / alone, axis=0)).tolist() for luck, pick in BY_LUCK.items()}


@lru_cache(maxsize=1 << 10)
def _contested_links(users: tuple[tuple[Routes, Pattern], ...]) -> tuple[Array, Array]:
    """Return the loads of the links that they may overfill, by hash, user and link, and which links are cards.

    Of links that all of them load alike, one stands for the others.
    """
    all_loads = [routes.loads(pattern) for routes, pattern in users]
    most = [1 / np.maximum(1, routes.busiest(pattern).max(axis=1, keepdims=True)) for routes, pattern in users]
    is_contested = sum(loads * rate.astype(np.float32) for loads, rate in zip(all_loads, most, strict=True)) > _FULL
    first_switch_link = users[0][0].switches.first_link["leaf_up"]
    factors = 1 + mixed(np.arange(len(users))) / 2.0**64
    kept = []
    for number, links in enumerate(map(np.flatnonzero, np.atleast_2d(is_contested))):
        loads = np.array([by_hash[number, links] for by_hash in all_loads], float)
        is_card = links < first_switch_link
        _, distinct = np.unique(np.where(is_card, -1, 1) * (factors @ loads), return_index=True)
        kept.append(np.vstack([loads[:, distinct], is_card[distinct]]))
    width = max(table.shape[1] for table in kept)
    padded = np.zeros((len(kept), len(users) + 1, width))
    for row, table in zip(padded, kept, strict=True):
        row[:, : table.shape[1]] = table
    return padded[:, :-1], padded[:, -1]
