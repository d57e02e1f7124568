"""Choose and lay out a network in which ASTRA-sim's collectives take as long as the job's.

ASTRA-sim charges a hop to the first dimension in which two ranks differ, whatever nodes they are on. It also sends a
subgroup's bytes round one flat ring, while NCCL spreads them over all of a node's network cards. So each stride of
ranks gets a dimension of its own, whose bandwidth and latency are fitted to the groups that use it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations, pairwise
from typing import NamedTuple

from chakra_tools.hardware.collective_time import Network, Placement, collective_time
from chakra_tools.job.comm import Groups
from chakra_tools.job.kinds import BROADCAST, COLLECTIVE, SEND, collective_name
from chakra_tools.job.ranks.view import JobView
from chakra_tools.notes import Notes

_LATENCY_WITHIN = 500.0  # nanoseconds

USUAL_CHUNKS = 4  # into which ASTRA-sim cuts a collective, so that its dimensions work side by side
_CLOSE_ENOUGH = 0.05  # of the window: with less error in all, the links keep their own figures
_WORTH_A_WARNING = 1.25
_LEAST_SHARE_WARNED_OF = 0.02  # of the window
_MOST_DIMENSIONS = 4  # ASTRA-sim's default for involved_dim has no more
_MOST_BOUNDARIES_TRIED = 8
_ROUNDS = 40
_BYTES_PER_US = 2**30 / 1e6  # at one of ASTRA-sim's GB/s
_HOPS_THROUGH_A_SWITCH = 2
_ACCESSES_TO_REDUCE = 3  # ASTRA-sim charges each reduced message two reads and a write of memory


class Dimension(NamedTuple):
    ranks: int
    bandwidth: float
    latency: float


class Traffic(NamedTuple):
    members: tuple[int, ...]
    calls: Counter[tuple[str, int]]  # by kind and size, as ASTRA-sim is told them; each rank's part counts
    is_world: bool  # such a collective goes dimension by dimension

    @property
    def comm_ops(self) -> int:
        return self.calls.total()

    @property
    def bytes(self) -> int:
        return sum(size * count for (_, size), count in self.calls.items())


def traffic_of(view: JobView, groups: Groups, world: int) -> list[Traffic]:
    calls: dict[str | tuple[int, int], Counter[tuple[str, int]]] = defaultdict(Counter)
    for rank, rank_view in view.items():
        for simulated in (comm.simulated for comm in rank_view.comm_ops):
            if simulated.type == SEND:
                calls[rank, simulated.comm_dst or 0]["send", simulated.comm_size or 0] += 1
            elif simulated.type == COLLECTIVE and simulated.comm_type != BROADCAST:
                calls[simulated.pg_name or ""][collective_name(simulated.comm_type), simulated.comm_size or 0] += 1
    traffic = []
    for route, of_route in calls.items():
        members = route if isinstance(route, tuple) else tuple(groups.get(route, range(world)))
        traffic.append(Traffic(members, of_route, isinstance(route, str) and len(members) == world))
    return traffic


def _is_misjudged(traffic: Traffic, first: int, per_node: int) -> bool:
    ranks = traffic.members
    if traffic.is_world:
        return first != per_node
    feels_it = any((rank - before) % first == 0 for before, rank in zip((ranks[-1], *ranks), ranks, strict=False))
    return feels_it != (len({rank // per_node for rank in ranks}) > 1)


def dimensions_for(ranks: int, network: Network, traffic: list[Traffic], notes: Notes) -> list[Dimension]:
    per_node = network.gpus_per_node
    if ranks <= per_node:
        return [Dimension(ranks, network.intra, _LATENCY_WITHIN)]
    if ranks % per_node:
        text = f"{ranks} ranks do not fill nodes of {per_node}, so the network file is only near to that cluster"
        notes.say("warning", "nodes_not_filled", text)
    misjudged = {
        first: [route for route in traffic if _is_misjudged(route, first, per_node)]
        for first in range(per_node, 0, -1)
        if per_node % first == 0 and ranks % first == 0
    }
    first = min(misjudged, key=lambda first: sum(route.bytes for route in misjudged[first]))
    crossing = [
        route
        for route in misjudged[first]
        if len({rank // per_node for rank in route.members}) > 1 and not route.is_world
    ]
    too_fast = sum(route.comm_ops for route in crossing)
    text = "collectives between nodes that will not feel --inter-node-bandwidth in ASTRA-sim's best layout"
    notes.count("warning", "slow_link_unfelt", text, too_fast)
    text = "collectives that ASTRA-sim will charge to the link between nodes for hops within a node"
    notes.count("warning", "slow_link_overfelt", text, sum(route.comm_ops for route in misjudged[first]) - too_fast)
    if 1 < first < per_node:
        text = f"the network's first dimension has {first} ranks, not {per_node}, so that subgroups feel the slow link"
        notes.say("replaced", "network_laid_out", text)
    slow = Dimension(ranks // first, network.inter, network.latency * 1000)
    return [Dimension(first, network.intra, _LATENCY_WITHIN), slow] if first > 1 else [slow]


def split_in_two(flat: Dimension, notes: Notes) -> list[Dimension]:
    """Split a flat network into two equal dimensions, since ASTRA-sim crashes on exit with subgroups in one."""
    factor = next((factor for factor in range(2, flat.ranks) if flat.ranks % factor == 0), None)
    if factor is None:
        text = "with subgroups on a flat network ASTRA-sim can crash as it exits, after its results"
        notes.say("warning", "flat_network_subgroups", text)
        return [flat]
    return [flat._replace(ranks=flat.ranks // factor), flat._replace(ranks=factor)]


class _Route(NamedTuple):
    """All that the time of a group's collectives depends on, in either model."""

    distances: tuple[tuple[int, int], ...]  # between neighbours on its ring, each with how many hops have it
    is_world: bool
    placement: Placement
    network: Network


class _Calls(NamedTuple):
    """The collectives of one kind and about one size on a route. The figures are sums over all ranks."""

    route: _Route
    kind: str
    number: int
    bytes: int
    modelled_us: float


class _Load(NamedTuple):
    """What ASTRA-sim does for some calls."""

    bytes: list[float]  # by dimension
    messages: list[float]
    reduced_bytes: list[float]


class NetworkFit:
    def __init__(
        self,
        ranks: int,
        network: Network,
        traffic: list[Traffic],
        memory_bandwidth: float,
        own_networks: Mapping[int, Network] = {},
    ) -> None:
        """`own_networks` has, by rank, the network of a merged job, whose GPU may have other links."""
        self._ranks = ranks
        self._network = network
        self._us_per_reduced_byte = _ACCESSES_TO_REDUCE / (memory_bandwidth * 1e3)
        self._calls = _calls_of(traffic, network, ranks, own_networks)

    def is_close(self, dimensions: list[Dimension], window_us: float) -> bool:
        return self._error_us(dimensions, USUAL_CHUNKS) <= _CLOSE_ENOUGH * window_us * self._ranks

    def best(self, needs_two_dimensions: bool) -> list[Dimension]:
        """Return dimensions for collectives that are not cut into chunks. Of those that are as good, the fewest."""
        candidates = [self._fitted(sizes) for sizes in self._shapes() if len(sizes) > 1 or not needs_two_dimensions]
        total_us = sum(calls.modelled_us for calls in self._calls)
        candidates = candidates or [self._fitted([self._ranks])]
        return min(candidates, key=lambda fitted: self._error_us(fitted, 1) + 0.005 * total_us * len(fitted))

    def note_errors(self, dimensions: list[Dimension], window_us: float, notes: Notes) -> None:
        ours: dict[tuple[str, int, Network], float] = defaultdict(float)
        theirs: dict[tuple[str, int, Network], float] = defaultdict(float)
        counts: Counter[tuple[str, int, Network]] = Counter()
        for calls in self._calls:
            key = calls.kind, calls.route.placement.ranks, calls.route.network
            ours[key] += calls.modelled_us
            theirs[key] += self._astra_us(calls, dimensions, 1)
            counts[key] += calls.number
        for key, count in counts.items():
            kind, members, _ = key
            our_us = ours[key]
            their_us = theirs[key]
            factor = their_us / our_us
            matters = abs(their_us - our_us) > _LEAST_SHARE_WARNED_OF * window_us * self._ranks
            if matters and max(factor, 1 / factor) > _WORTH_A_WARNING:
                text = (
                    f"calls of {kind} among {members} ranks that will take about {factor:.2g} times as long in "
                    "ASTRA-sim as in our model, since no network file gives each group its own bandwidth"
                )
                notes.count("warning", "slow_link_overfelt" if factor > 1 else "slow_link_unfelt", text, count)

    def _shapes(self) -> Iterator[list[int]]:
        """Yield the candidate sizes of the network's dimensions.

        A hop belongs to the last dimension whose stride divides its distance, so dimensions begin at the strides.
        """
        weights: dict[int, float] = defaultdict(float)
        for calls in self._calls:
            stride = max(calls.route.distances, key=lambda pair: (pair[1], -pair[0]))[0]
            # A dimension that no subgroup starts in is the world's alone.
            for boundary in (stride, 2 * stride, self._network.gpus_per_node, _least_factor(self._ranks)):
                if 1 < boundary < self._ranks and self._ranks % boundary == 0:
                    weights[boundary] += calls.modelled_us
        boundaries = sorted(sorted(weights, key=lambda boundary: -weights[boundary])[:_MOST_BOUNDARIES_TRIED])
        for count in range(_MOST_DIMENSIONS):
            for chosen in combinations(boundaries, count):
                strides = [1, *chosen, self._ranks]
                if all(wider % narrower == 0 for narrower, wider in pairwise(strides)):
                    yield [wider // narrower for narrower, wider in pairwise(strides)]

    def _fitted(self, sizes: list[int]) -> list[Dimension]:
        """Fit each dimension's bandwidth and latency, so that the collectives take their modelled times.

        The fit starts from the real links. Each round scales a cost by the ratio of modelled to simulated time in the
        calls that pay it.
        """
        network = self._network
        crosses = [stride * size > network.gpus_per_node for stride, size in zip(_strides(sizes), sizes, strict=True)]
        costs = [1 / (_BYTES_PER_US * (network.inter if is_slow else network.intra)) for is_slow in crosses]
        costs += [max(1.0, network.latency if is_slow else 0) for is_slow in crosses]
        least_costs = [cost / 1000 for cost in costs]
        loads = [_load_of(calls, sizes) for calls in self._calls]
        amounts = [[*load.bytes, *load.messages] for load in loads]
        fixed_us = [sum(load.reduced_bytes) * self._us_per_reduced_byte for load in loads]
        totals = [sum(column) for column in zip(*amounts, strict=True)]

        for _ in range(_ROUNDS):
            weighted = [0.0] * len(costs)
            for calls, amount, fixed in zip(self._calls, amounts, fixed_us, strict=True):
                ratio = calls.modelled_us / (fixed + sum(map(float.__mul__, amount, costs)))
                weighted = [so_far + ratio * part for so_far, part in zip(weighted, amount, strict=True)]
            for index, total in enumerate(totals):
                if total:
                    costs[index] = max(least_costs[index], costs[index] * weighted[index] / total)
        return [
            Dimension(
                size, _rounded(1 / (_BYTES_PER_US * per_byte)), _rounded(1000 * per_message / _HOPS_THROUGH_A_SWITCH)
            )
            for size, per_byte, per_message in zip(sizes, costs, costs[len(sizes) :], strict=False)
        ]

    def _error_us(self, dimensions: list[Dimension], chunks: int) -> float:
        return sum(abs(self._astra_us(calls, dimensions, chunks) - calls.modelled_us) for calls in self._calls)

    def _astra_us(self, calls: _Calls, dimensions: list[Dimension], chunks: int) -> float:
        load = _load_of(calls, [dimension.ranks for dimension in dimensions])
        chunks = 1 if calls.kind == "send" else chunks
        times_us = [
            size / (_BYTES_PER_US * dimension.bandwidth)
            + chunks * messages * _HOPS_THROUGH_A_SWITCH * dimension.latency / 1000
            + reduced * self._us_per_reduced_byte
            for dimension, size, messages, reduced in zip(dimensions, *load, strict=True)
        ]
        if not calls.route.is_world:
            return sum(times_us)
        return max(times_us) + (sum(times_us) - max(times_us)) / chunks


def _placements(traffic: list[Traffic], network: Network, world: int) -> list[Placement]:
    """Return where each route's ranks are. Routes with the same calls are taken to load the switches together."""
    if network.topology is None:
        return [Placement.of(used.members, network.gpus_per_node) for used in traffic]
    keys = [(len(used.members), used.members[-1] - used.members[0], frozenset(used.calls.items())) for used in traffic]
    alike = defaultdict(set)
    for key, used in zip(keys, traffic, strict=True):
        alike[key].add(used.members)
    placements = {key: Placement.together(sorted(groups), network, world) for key, groups in alike.items()}
    return [placements[key] for key in keys]


def _calls_of(
    traffic: list[Traffic], network: Network, world: int, own_networks: Mapping[int, Network]
) -> list[_Calls]:
    traffic = [used for used in traffic if len(set(used.members)) > 1 and max(used.members) < world]
    by_route: dict[_Route, Counter[tuple[str, int]]] = defaultdict(Counter)
    for used, placement in zip(traffic, _placements(traffic, network, world), strict=True):
        members = used.members
        distances = Counter(abs(rank - before) for before, rank in pairwise((members[-1], *members)))
        by_route[
            _Route(tuple(sorted(distances.items())), used.is_world, placement, own_networks.get(members[0], network))
        ].update(used.calls)

    sums: dict[tuple[_Route, str, int], tuple[int, int, float]] = defaultdict(lambda: (0, 0, 0.0))
    for route, calls in by_route.items():
        for (kind, size), count in calls.items():
            key = route, kind, size.bit_length() // 4
            time_us = collective_time(route.network, kind, size, route.placement).total()
            so_far = sums[key]
            sums[key] = so_far[0] + count, so_far[1] + count * size, so_far[2] + count * time_us
    return [_Calls(route, kind, *figures) for (route, kind, _), figures in sums.items()]


def _load_of(calls: _Calls, sizes: list[int]) -> _Load:
    load = _Load([0.0] * len(sizes), [0.0] * len(sizes), [0.0] * len(sizes))

    def add(dimension: int, steps: float, reducing_steps: float, message_bytes: float) -> None:
        load.bytes[dimension] += steps * message_bytes
        load.messages[dimension] += steps * calls.number
        load.reduced_bytes[dimension] += reducing_steps * message_bytes

    kind = calls.kind
    passes = 2 if kind == "all_reduce" else 1
    reduces = kind in ("all_reduce", "reduce_scatter")
    strides = _strides(sizes)
    if calls.route.is_world:  # dimension by dimension; the farther ones carry only shards
        world = strides[-1] * sizes[-1]
        whole = calls.bytes * world if kind == "all_gather" else calls.bytes
        for dimension, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
            message_bytes = whole / size if kind == "all_to_all" else whole / (size * stride)
            add(dimension, passes * (size - 1), size - 1 if reduces else 0, message_bytes)
        return load

    members = calls.route.placement.ranks
    steps = passes * (members - 1)
    if kind == "all_to_all" and len(sizes) > 1:  # its parts then travel round the ring
        steps = members * (members - 1) // 2
    message_bytes = calls.bytes if kind in ("all_gather", "send") else calls.bytes / members
    for distance, hops in calls.route.distances:
        dimension = max(index for index, stride in enumerate(strides) if distance % stride == 0)
        share = hops / members
        add(dimension, steps * share, (members - 1) * share if reduces else 0, message_bytes)
    return load


def _strides(sizes: list[int]) -> list[int]:
    strides = [1]
    for size in sizes[:-1]:
        strides.append(strides[-1] * size)
    return strides


def _least_factor(number: int) -> int:
    return next(factor for factor in range(2, number + 1) if number % factor == 0)


def _rounded(number: float) -> float:
    return float(f"{number:.4g}")
