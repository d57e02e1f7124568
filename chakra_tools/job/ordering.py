"""Chain each rank's collectives in one job-wide order, so that no bandwidth can deadlock ASTRA-sim.

ASTRA-sim holds a rank's one communication slot while a collective waits for its peers. So all ranks must
take collectives in one order, and first make any send that a peer needs in order to get there.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator

from chakra_tools.graph.model import ORDER, Edge, Node
from chakra_tools.graph.simulation import Key
from chakra_tools.job.matching import Matches
from chakra_tools.job.view import JobView, comm_of

Constraint = tuple[Key, Key]  # the first must come before the second


def needs_chain(matches: Matches) -> bool:
    """One group on one stream is in order already."""
    places = defaultdict(set)
    for party in matches.collectives:
        for rank, node in party.items():
            places[rank].add((comm_of(node).group, node.device, node.lane))
    return bool(places) and (bool(matches.transfers) or any(len(found) > 1 for found in places.values()))


def drop_order_edges(view: JobView) -> None:
    for one in view.values():
        for node in one.nodes:
            node.edges = tuple(edge for edge in node.edges if edge.kind != ORDER)


def constraints_from_times(rank: int, spans: dict[int, tuple[int, int]]) -> Iterator[Constraint]:
    """Whatever ended before a node started may be its source. Stated through a chain, it takes linear space."""
    by_end = sorted(spans, key=lambda node: (spans[node][1], spans[node][0], node))
    marks = [(spans[node][1], spans[node][0], node) for node in by_end]
    for place, node in enumerate(by_end):
        link = rank, -1 - place
        yield (rank, node), link
        if place:
            yield (rank, -place), link
        start = spans[node][0]
        if ended := bisect_left(marks, (start, start, node) if spans[node][1] == start else (start + 1,)):
            yield (rank, -ended), (rank, node)


def constraints_from_edges(rank: int, nodes: list[Node]) -> Iterator[Constraint]:
    return (((rank, source), (rank, node.id)) for node in nodes for source in node.sources())


def chain(matches: Matches, constraints: Iterable[Constraint], ends: dict[Key, int]) -> list[Key]:
    """Add ORDER edges, by `ends` where the constraints allow. If they allow no order, add none and return a cycle."""
    leader: dict[Key, Key] = {}
    parties, sends = {}, {}
    for party in matches.collectives:
        keys = [(rank, node.id) for rank, node in party.items()]
        leader.update(dict.fromkeys(keys, keys[0]))
        parties[keys[0]] = party
    followers: dict[Key, list[Key]] = defaultdict(list)
    waiting: dict[Key, int] = dict.fromkeys(parties, 0)
    priority = {key: min(ends[rank, node.id] for rank, node in party.items()) for key, party in parties.items()}

    def require(first: Key, second: Key) -> None:
        waiting.setdefault(leader.get(first, first), 0)
        followers[leader.get(first, first)].append(second)
        waiting[leader.get(second, second)] = waiting.get(leader.get(second, second), 0) + 1

    for party in matches.transfers:
        (source, send), (destination, receive) = party.items()
        sends[source, send.id], priority[source, send.id] = send, ends[source, send.id]
        require((source, send.id), (destination, receive.id))
    for first, second in constraints:
        require(first, second)

    first_of_all = min(priority.values(), default=0) - 1
    ready = [(priority.get(key, first_of_all), key) for key, count in waiting.items() if not count]
    heapq.heapify(ready)
    before: dict[int, list[Node]] = defaultdict(list)
    planned = []
    while ready:
        key = heapq.heappop(ready)[1]
        del waiting[key]
        if key in sends:
            before[key[0]].append(sends[key])
        for rank, node in parties.get(key, {}).items():
            planned.append((node, before[rank]))
            before[rank] = [node]
        for follower in followers.pop(key, ()):
            follower = leader.get(follower, follower)
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, (priority.get(follower, first_of_all), follower))
    if waiting:
        return _cycle(followers, leader)
    for node, sources in planned:
        present = set(node.sources())
        node.edges += tuple(Edge(source.id, ORDER) for source in sources if source.id not in present)
    return []


def _cycle(followers: dict[Key, list[Key]], leader: dict[Key, Key]) -> list[Key]:
    """Nodes that each wait for the next."""
    held_by = {leader.get(key, key): (key, source) for source, keys in followers.items() for key in keys}
    path: dict[Key, Key] = {}
    at = next(iter(held_by))
    while at not in path:
        path[at], following = held_by[at]
        at = following
    return list(path.values())[list(path).index(at) :]
