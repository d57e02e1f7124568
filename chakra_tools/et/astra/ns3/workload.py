"""Copy a job's graphs into a form that ns-3 runs without hanging, and turn its log back into one of the originals.

A rank of ASTRA-sim sends one message at a time, except within a custom collective, which is a small graph of its own.
So each collective and each send gets such a graph. Receives are posted at the very start, each with its own tag, since
ns-3 can abort on one whose message is already there. What followed a receive waits for what the receive waited for.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from chakra_tools.columns import Array
from chakra_tools.et import wire
from chakra_tools.et.astra.checking import Pairing
from chakra_tools.et.astra.ns3.files import MOST_MESSAGE_BYTES
from chakra_tools.et.astra.ns3.links import cables_between
from chakra_tools.et.astra.ns3.messages import NcclTraffic, Ns3Message, barrier_among, signal_to
from chakra_tools.et.astra.simulator import LoggedNode
from chakra_tools.et.astra.slots import AstraTrial
from chakra_tools.et.framing import messages
from chakra_tools.et.job_files import graph_path
from chakra_tools.et.schema import message
from chakra_tools.files import PathLike
from chakra_tools.hardware.collective_time import Network, switches_in
from chakra_tools.job.job import Graphs
from chakra_tools.job.kinds import ALL_REDUCE, COLLECTIVE, COMPUTE, RECV, SEND, collective_name
from chakra_tools.notes import Notes
from chakra_tools.progress import tracked

SIMULATED = -1
WORKLOAD = "job"  # the copies' prefix
ALGORITHMS = "algorithms.yml"  # it names the prefix of each node's custom collective
_ALGORITHM_FOLDER = "algorithms"
_FIRST_TRANSFER_TAG = 1 << 20  # the lower ones are the collectives'
_TOLD_BYTES = 1 << 20  # a custom collective ignores its size, as long as that makes one chunk
_OF_OTHER_STEPS = "collectives and sends of other steps, which keep our times in ns-3 unless --all-steps is given"

Tagged = list[tuple[int, Ns3Message]]


@dataclass
class Volume:
    """How much ns-3 has to simulate."""

    bytes: int = 0
    messages: int = 0
    byte_hops: int = 0  # each byte counts once for each cable that it crosses
    message_hops: int = 0

    def add(self, other: Volume, times: int = 1) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value * times)


def _byte_hops(volume: Volume) -> int:
    return volume.byte_hops


@dataclass
class _RankCopy:
    """How one rank's graph changes. The keys are the ids of its own nodes."""

    algorithms: dict[int, bytes] = field(default_factory=dict)  # the file of each collective and send
    receives: dict[int, Tagged] = field(default_factory=dict)
    own_sends: dict[int, int] = field(default_factory=dict)  # for the receives from the rank itself
    # These are known once the copy is written, and hold the copy's ids.
    new_ids: dict[int, int] = field(default_factory=dict)
    posted_after: dict[int, set[int]] = field(default_factory=dict)  # for each receive
    ends_after: dict[int, set[int]] = field(default_factory=dict)


class Ns3Workload:
    """The copy of a job that `check` finds no faults in."""

    def __init__(self, graphs: Graphs, network: Network, kept_ns: Array) -> None:
        """`kept_ns` has, for each comm op, the time that it is to take without its bytes being sent, or SIMULATED."""
        ranks = len(graphs.ranks)
        self.nodes = len(graphs.nodes)
        self.volume = Volume()
        self.busiest = Volume()  # at most this much is on its way at once
        self.notes = Notes()
        self._graphs = graphs
        self._records = graphs.comm_ops.records
        self._kept_ns = kept_ns.tolist()
        self._switches = switches_in(network, ranks)
        self._cables = cache(lambda source, target: cables_between(self._switches, source, target))
        self._traffic = NcclTraffic(network, ranks)
        self._copies = [_RankCopy() for _ in range(ranks)]
        pairing = Pairing(graphs, AstraTrial(graphs).alone.start[graphs.comm_ops.node], ranks)
        self._lower_collectives(pairing)
        self._lower_transfers(pairing)
        text = "broadcasts and their stand-ins, which send nothing in ns-3 and keep our times"
        self.notes.count("left out", "ns3_broadcasts", text, len(pairing.broadcasts))

    @property
    def open_files(self) -> int:
        """How many files ASTRA-sim opens. It never closes that of a custom collective."""
        return sum(1 + len(copy.algorithms) for copy in self._copies)

    def _lower_collectives(self, pairing: Pairing) -> None:
        for name, by_rank in tracked(pairing.in_group.items(), "Lowering collectives"):
            members = self._graphs.groups.get(name) or range(len(self._copies))
            alike: dict[tuple[str, int, int], list[tuple[int, ...]]] = defaultdict(list)
            for turn in zip(*by_rank.values(), strict=True):
                simulated = self._records[turn[0]].simulated
                alike[collective_name(simulated.comm_type), simulated.comm_size or 0, self._kept_us(turn)].append(turn)

            volumes = []
            for (kind, size, kept_us), turns in alike.items():
                if kept_us == SIMULATED:
                    sent = self._traffic.of_collective(kind, size, members)
                    text = "collectives that ns-3 runs on the connections of NCCL's algorithm, not by ASTRA-sim's own"
                    self.notes.count("replaced", "ns3_collectives", text, len(turns))
                else:
                    sent = barrier_among(members)
                    self.notes.count("replaced", "ns3_other_steps", _OF_OTHER_STEPS, len(turns))
                volumes.append(self._count(sent, len(turns)))
                algorithms = _algorithms(_with_tags(sent), members, max(0, kept_us))
                for turn in turns:
                    for rank, comm in zip(by_rank, turn, strict=True):
                        self._copies[rank].algorithms[self._records[comm].node] = algorithms[rank]
            self.busiest.add(max(volumes, key=_byte_hops))

    def _lower_transfers(self, pairing: Pairing) -> None:
        tag = _FIRST_TRANSFER_TAG
        largest: dict[int, Volume] = defaultdict(Volume)
        for (source, target, _, size), sides in pairing.on_route.items():
            assert source is not None and target is not None and size is not None
            for pair in zip(sides[SEND], sides[RECV], strict=True):
                send, receive = (self._records[comm].node for comm in pair)
                kept_us = self._kept_us(pair)
                is_simulated = kept_us == SIMULATED
                sent = self._traffic.of_send(source, target, size) if is_simulated else signal_to(source, target)
                largest[source] = max(largest[source], self._count(sent, 1), key=_byte_hops)
                tagged = list(enumerate(sent, tag))
                tag += len(sent)
                self._copies[source].algorithms[send] = _algorithms(tagged, [source], max(0, kept_us))[source]
                self._copies[target].receives[receive] = tagged
                if source == target:
                    self._copies[target].own_sends[receive] = send
                if not is_simulated:
                    self.notes.count("replaced", "ns3_other_steps", _OF_OTHER_STEPS)
                elif source == target:
                    self.notes.count("replaced", "ns3_own_sends", "sends to the sender itself, which take no time")
                else:
                    text = "sends that ns-3 runs on NCCL's connections, each with a tag of its own"
                    self.notes.count("replaced", "ns3_sends", text)
        for volume in largest.values():
            self.busiest.add(volume)

    def _kept_us(self, comm_ops: Iterable[int]) -> int:
        """Return the time that a collective or a transfer keeps. It is simulated if any of its comm ops is."""
        times_ns = [self._kept_ns[comm] for comm in comm_ops]
        return SIMULATED if SIMULATED in times_ns else round(max(times_ns) / 1000)

    def _count(self, sent: list[Ns3Message], times: int) -> Volume:
        """Add messages that are sent so many times to the job's volume, and return their own."""
        hops = [self._cables(one.source, one.target) for one in sent]
        byte_hops = sum(one.bytes * count for one, count in zip(sent, hops, strict=True))
        volume = Volume(sum(one.bytes for one in sent), len(sent), byte_hops, sum(hops))
        self.volume.add(volume, times)
        is_cut = any(
            one.after == (index,) and sent[index].bytes + one.bytes > MOST_MESSAGE_BYTES and sent[index][:2] == one[:2]
            for index, one in enumerate(sent[1:])
        )
        text = "collectives and sends that were cut, since ns-3 cannot carry a message of 2 GiB"
        self.notes.count("replaced", "ns3_messages_cut", text, times * is_cut)
        return volume

    def write(self, prefix: PathLike, folder: Path) -> None:
        """Write the copies of the graphs at `prefix`, and their custom collectives."""
        (folder / _ALGORITHM_FOLDER).mkdir()
        used = set()
        for rank in tracked(range(len(self._copies)), "Writing graphs for ns-3"):
            copy = self._copies[rank]
            _, *nodes = messages(graph_path(prefix, rank))
            graph_path(folder / WORKLOAD, rank).write_bytes(_graph_of(_copied_nodes(nodes, copy)))
            for node, algorithm in copy.algorithms.items():
                used.add(copy.new_ids[node])
                graph_path(folder / _ALGORITHM_FOLDER / str(copy.new_ids[node]), rank).write_bytes(algorithm)
        lines = [f"{node}: {_ALGORITHM_FOLDER}/{node}\n" for node in sorted(used)]
        (folder / ALGORITHMS).write_text("".join(lines) or "{}\n")

    def as_original(self, logged: list[LoggedNode]) -> list[LoggedNode]:
        """Return the log of the written copies, with the nodes of the graphs that they were made from."""
        by_rank: dict[int, dict[int, LoggedNode]] = defaultdict(dict)
        for node in logged:
            by_rank[node.rank][node.id] = node
        original = []
        for rank, copy in enumerate(self._copies):
            nodes = by_rank[rank]
            for old, new in copy.new_ids.items():
                if old in copy.receives and copy.ends_after[old] <= nodes.keys():
                    start = max((nodes[source].end for source in copy.posted_after[old]), default=0)
                    end = max(nodes[source].end for source in copy.ends_after[old])
                    original.append(LoggedNode(rank, old, "", RECV, start, end))
                elif new in nodes:
                    original.append(LoggedNode(rank, old, "", nodes[new].type, nodes[new].start, nodes[new].end))
        return original


def _with_tags(sent: list[Ns3Message]) -> Tagged:
    """Number the messages of each pair of ranks. The next collective can use the same tags, as it comes after all."""
    so_far: Counter[tuple[int, int]] = Counter()
    tagged = []
    for one in sent:
        tagged.append((so_far[one.source, one.target], one))
        so_far[one.source, one.target] += 1
    return tagged


def _algorithms(tagged: Tagged, ranks: Iterable[int], wait_us: int = 0) -> dict[int, bytes]:
    """Return the custom collective of each of these ranks, which sends nothing before it has waited.

    ASTRA-sim aborts if a receive that ends at once was issued along with other nodes, or was the last. So a node of one
    nanosecond stands before each receive, and another ends the graph.
    """
    wait = 2 * len(tagged)
    last = 2 * len(tagged) + 1
    nodes = {rank: [_node(wait, COMPUTE, [], duration_micros=wait_us)] for rank in ranks}
    ids = {rank: [wait] for rank in nodes}
    for index, (tag, one) in enumerate(tagged):
        gate, own = 2 * index, 2 * index + 1
        nodes[one.source].append(_transfer(own, SEND, tag, one, [2 * earlier + 1 for earlier in one.after] or [wait]))
        ids[one.source].append(own)
        if one.target in nodes:
            nodes[one.target] += [_node(gate, COMPUTE, []), _transfer(own, RECV, tag, one, [gate])]
            ids[one.target].append(own)
    return {rank: _graph_of([*nodes[rank], _node(last, COMPUTE, ids[rank])]) for rank in nodes}


def _node(node_id: int, kind: int, after: Iterable[int], **fields: object) -> bytes:
    encoded: bytes = message("Node")(id=node_id, type=kind, data_deps=after, **fields).SerializeToString()
    return encoded + wire.attr("is_cpu_op", "bool", False)


def _transfer(node_id: int, kind: int, tag: int, one: Ns3Message, after: Iterable[int]) -> bytes:
    peer = wire.attr("comm_dst", "int32", one.target) if kind == SEND else wire.attr("comm_src", "int32", one.source)
    size = wire.attr("comm_size", "int64", one.bytes)
    return _node(node_id, kind, after) + peer + size + wire.attr("comm_tag", "int32", tag)


def _graph_of(nodes: Iterable[bytes]) -> bytes:
    frames = message("GlobalMetadata")(version="1.0.0").SerializeToString(), *nodes
    return b"".join(wire.varint(len(frame)) + frame for frame in frames)


def _copied_nodes(nodes: list[Any], copy: _RankCopy) -> Iterator[bytes]:
    """Yield the copy's nodes. Their ids keep their order, which is their priority, and fit in 32 bits."""
    copy.new_ids = {old: new for new, old in enumerate(sorted(node.id for node in nodes))}
    sources = {node.id: {*node.ctrl_deps, *node.data_deps} for node in nodes}
    next_id = len(nodes)
    pieces = {}
    for receive, tagged in copy.receives.items():
        pieces[receive] = set(range(next_id, next_id + len(tagged)))
        yield from (_transfer(next_id + index, RECV, *piece, []) for index, piece in enumerate(tagged))
        next_id += len(tagged)

    def in_copy(old_ids: Iterable[int]) -> set[int]:
        """Return the ids of the nodes that have all ended just when these would have."""
        found = set()
        seen = set(old_ids)
        pending = list(seen)
        while pending:
            old = pending.pop()
            if old not in pieces:
                found.add(copy.new_ids[old])
                continue
            found |= pieces[old]
            further = {*sources[old], copy.own_sends.get(old, old)} - seen
            seen |= further
            pending += further
        return found

    for node in nodes:
        old = node.id
        after = in_copy(sources[old])
        if old in pieces:
            copy.posted_after[old] = after
            copy.ends_after[old] = in_copy([old])
        elif old in copy.algorithms:  # with no group, ASTRA-sim looks each node's algorithm up anew
            told = wire.attr("comm_type", "int64", ALL_REDUCE) + wire.attr("comm_size", "int64", _TOLD_BYTES)
            kept = {"name": node.name, "duration_micros": node.duration_micros}
            yield _node(copy.new_ids[old], COLLECTIVE, sorted(after), **kept) + told
        else:
            node.id = copy.new_ids[old]
            node.data_deps[:] = sorted(after)
            for name in ("ctrl_deps", "inputs", "outputs"):
                node.ClearField(name)
            for attribute in node.attr if node.type == COLLECTIVE else ():  # a broadcast needs no group
                if attribute.name == "pg_name":
                    attribute.string_val = ""
            yield node.SerializeToString()
