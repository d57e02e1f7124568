"""The messages with which a collective or a send loads the links as NCCL would.

ns-3 hashes each message onto a path, and NCCL keeps a connection on one. So all that a connection carries in a
collective is one message, and they all flow at once. Messages of one byte make the members start and end together.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, permutations
from typing import NamedTuple

from chakra_tools.errors import ChakraError
from chakra_tools.et.astra.ns3.files import MOST_MESSAGE_BYTES
from chakra_tools.hardware.collective_time import Network, Placement, bus_factor, collective_time, switches_in
from chakra_tools.hardware.flows import CONNECTIONS, Pattern, routes_of

_TREES = 2  # each carries half of the bytes
_SIGNAL_BYTES = 1
_MOST_PAIRS = 1 << 20  # of all the all-to-alls that differ in group or size


class Ns3Message(NamedTuple):
    source: int  # ranks
    target: int
    bytes: int
    after: tuple[int, ...] = ()  # the indexes of messages that the source must first have sent or received


Connection = tuple[int, int, float]  # its source, its target and its bytes


class NcclTraffic:
    """What the ranks of a job send each other on one cluster."""

    def __init__(self, network: Network, ranks: int) -> None:
        self._network = network
        self._ranks = ranks
        self._pairs = 0
        self._switches = switches_in(network, ranks)
        self._gpu = self._switches.position.tolist()
        self._rank_on = {gpu: rank for rank, gpu in enumerate(self._gpu)}

    def of_send(self, source: int, target: int, size: int) -> list[Ns3Message]:
        """Return a send's messages. One to the sender itself has none."""
        messages: list[Ns3Message] = []
        if source != target:
            for connection in self._connections(source, target, size):
                _add_connection(messages, connection, ())
        return messages

    def of_collective(self, kind: str, size: int, members: Sequence[int]) -> list[Ns3Message]:
        """Return a collective's messages, by the algorithm that NCCL chooses in our model."""
        nodes: dict[int, list[int]] = defaultdict(list)
        for rank in members:
            nodes[self._node_of(rank)].append(rank)
        ring = [rank for ranks in nodes.values() for rank in ranks]
        if kind == "all_to_all":
            self._pairs += len(ring) ** 2
            if self._pairs > _MOST_PAIRS:
                cause = f"The job's all-to-alls join over {_MOST_PAIRS:,} pairs of ranks, which is too many for ns-3."
                raise ChakraError(cause, "Simulate fewer ranks, or use `chakra replay`.")
            return _between_signals(ring, 0, list(self._all_to_all(ring, size / len(ring))))

        placement = Placement.together([members], self._network, self._ranks)
        pattern = collective_time(self._network, kind, size, placement).pattern
        is_tree = pattern == Pattern.TREE
        bus_bytes = size * (2 if is_tree else bus_factor(kind, len(ring)))
        connections: list[Connection] = []
        for ranks in nodes.values():
            share = 1 - 1 / len(ranks) if len(nodes) > 1 else 1  # each channel leaves the node in place of one hop
            connections += [(*hop, bus_bytes * share) for hop in pairwise([*ranks, ranks[0]]) if share]
        if len(nodes) > 1:
            connections += self._between_nodes(members, pattern, size / _TREES if is_tree else bus_bytes)
        return _between_signals(ring, 0 if is_tree else 2 if kind == "all_reduce" else 1, connections)

    def _between_nodes(self, members: Sequence[int], pattern: Pattern, edge_bytes: float) -> Iterator[Connection]:
        """Yield the connections of a ring or of the trees, whose channels share the bytes of each edge."""
        routes = routes_of(self._switches, [members])
        flows = routes.flows(pattern)
        for source, target, count in zip(flows.source, flows.target, flows.connections.tolist(), strict=True):
            size = edge_bytes / routes.ranks_per_node / count
            yield from [(self._rank_on[source], self._rank_on[target], size)] * count

    def _all_to_all(self, members: list[int], pair_bytes: float) -> Iterator[Connection]:
        """Yield a connection for each pair. On rails, a member on the receiver's rail passes the data on (PXN)."""
        per_node = self._network.gpus_per_node
        on_gpu = {self._gpu[rank]: rank for rank in members} if self._switches.topology.rails else {}
        within: Counter[tuple[int, int]] = Counter()
        for source, target in permutations(members, 2):
            node = self._node_of(source)
            if node == self._node_of(target):
                within[source, target] += 1
                continue
            sender = on_gpu.get(node * per_node + self._gpu[target] % per_node, source)
            if sender != source:
                within[source, sender] += 1
            yield from self._connections(sender, target, pair_bytes)
        yield from ((*pair, count * pair_bytes) for pair, count in within.items())

    def _connections(self, source: int, target: int, size: float) -> list[Connection]:
        count = 1 if self._node_of(source) == self._node_of(target) else CONNECTIONS
        return [(source, target, size / count)] * count

    def _node_of(self, rank: int) -> int:
        return int(self._gpu[rank] // self._network.gpus_per_node)


def signal_to(source: int, target: int) -> list[Ns3Message]:
    """Return what stands for a send whose bytes are not simulated."""
    return [Ns3Message(source, target, _SIGNAL_BYTES)] if source != target else []


def barrier_among(members: Sequence[int]) -> list[Ns3Message]:
    """Return what stands for a collective whose bytes are not simulated."""
    first, *others = members
    arrivals = [Ns3Message(rank, first, _SIGNAL_BYTES) for rank in others]
    return arrivals + [Ns3Message(first, rank, _SIGNAL_BYTES, tuple(range(len(others)))) for rank in others]


def _add_connection(messages: list[Ns3Message], connection: Connection, after: tuple[int, ...]) -> int:
    """Add a connection's bytes, in as few messages as ns-3 can carry. Return the index of the last."""
    source, target, size = connection
    whole = max(1, round(size))
    pieces = -(-whole // MOST_MESSAGE_BYTES)
    for piece in range(pieces):
        messages.append(Ns3Message(source, target, (whole + piece) // pieces, after))
        after = (len(messages) - 1,)
    return len(messages) - 1


def _between_signals(ring: list[int], laps: int, connections: list[Connection]) -> list[Ns3Message]:
    """Return the connections' messages, which start once all members have arrived. No member ends before they all do.

    The first member collects the signals. Its signal to start goes `laps` times round the ring, as a ring's first bytes
    do, or else straight to each member.
    """
    messages: list[Ns3Message] = []

    def signal(source: int, target: int, after: Sequence[int]) -> int:
        messages.append(Ns3Message(source, target, _SIGNAL_BYTES, tuple(after)))
        return len(messages) - 1

    first, *others = ring
    start = {first: [signal(rank, first, ()) for rank in others]}
    for source, target in pairwise(ring * laps) if laps else [(first, rank) for rank in others]:
        start[target] = [signal(source, target, start[source])]

    awaited = {rank: list(start[rank]) for rank in ring}
    for connection in connections:
        last = _add_connection(messages, connection, tuple(start[connection[0]]))
        for rank in connection[:2]:
            awaited[rank].append(last)

    all_done = awaited[first] + [signal(rank, first, awaited[rank]) for rank in others]
    for rank in others:
        signal(first, rank, all_done)
    return messages
