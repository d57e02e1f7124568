"""Find all that would make ASTRA-sim abort, hang or skip part of a job: within a rank, and between ranks."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.et.astra.dimensions import analytical_faults, ns3_faults, ns3_warnings
from chakra_tools.et.astra.lowering import MIN_BYTES, MODELLED, TAG_LIMIT
from chakra_tools.et.astra.slots import COMPUTE_SLOT, NO_SLOT, AstraTrial, order_edges
from chakra_tools.files import PathLike
from chakra_tools.job import kinds
from chakra_tools.job.comm import Groups, SimulatedComm
from chakra_tools.job.defects import Finding, about
from chakra_tools.job.job import Graphs
from chakra_tools.job.kinds import (
    BATCH,
    BROADCAST,
    CHECKPOINT,
    COLLECTIVE,
    DEFAULT_GROUP,
    NO_ROW,
    RECV,
    SEND,
    STORAGE,
    collective_name,
)
from chakra_tools.job.tables import Collectives, is_any_of, positions_in
from chakra_tools.results import Result
from chakra_tools.text import ms, rank_list

Fault = tuple[str, str]  # its code and its text
_RUNNABLE = {*MODELLED.values(), kinds.BROADCAST}
_REQUIRED = {
    COLLECTIVE: ("comm_type", "comm_size"),
    SEND: ("comm_dst", "comm_size", "comm_tag"),
    RECV: ("comm_src", "comm_size", "comm_tag"),
}

ByRank = dict[int, list[int]]  # rows of `CommOps`
Route = tuple[int | None, int | None, int | None, int | None]  # source, destination, tag, size

_WIDE = 4000  # ready nodes; ASTRA-sim scans them all at every step


def about_row(graphs: Graphs, row: int, code: str, text: str) -> Finding:
    nodes = graphs.nodes
    return about(
        graphs.ranks[nodes.lanes.rank_index[nodes.lane[row]]], nodes.id_of(row), nodes.name_of(row), code, text
    )


def valid_group_name(name: str | None) -> bool:
    return not name or (bool(re.fullmatch(r"[0-9]{1,10}", name)) and int(name) < 1 << 31)


def rank_faults(graphs: Graphs) -> list[Finding]:
    by_row = [*_type_faults(graphs), *_call_faults(graphs), *_open_ends(graphs)]
    findings = [
        *graphs.defects,
        *(about_row(graphs, row, *fault) for row, fault in sorted(by_row, key=lambda row_and_fault: row_and_fault[0])),
    ]
    return sorted(findings, key=lambda finding: finding.rank or 0)


def _type_faults(graphs: Graphs) -> Iterator[tuple[int, Fault]]:
    types = graphs.nodes.type
    costs = graphs.costs
    for row in np.flatnonzero(types == kinds.METADATA).tolist():
        yield row, ("metadata_node", "is a METADATA_NODE, on which ASTRA-sim aborts")
    for row in np.flatnonzero((types == kinds.INVALID) | (types > kinds.CHECKPOINT)).tolist():
        yield row, ("invalid_node", "is an INVALID_NODE or of an unknown type, behind which ASTRA-sim stalls")
    memory = np.flatnonzero(is_any_of(types, kinds.MEM_LOAD, kinds.MEM_STORE))
    for row in memory[positions_in(costs.node[costs.bytes >= 0], memory) == NO_ROW].tolist():
        yield row, ("missing_attribute", "is a memory node with no tensor_size")


def _call_faults(graphs: Graphs) -> Iterator[tuple[int, Fault]]:
    rows = graphs.comm_ops.node
    nodes = graphs.nodes
    columns = (column.tolist() for column in (rows, nodes.rank_index(rows), nodes.on_host[rows]))
    for comm, row, index, on_host in zip(graphs.comm_ops.records, *columns, strict=True):
        simulated = comm.simulated
        if simulated.type not in _REQUIRED:
            continue
        if on_host:
            yield row, ("comm_on_host", "communicates but is marked is_cpu_op, on which ASTRA-sim throws")
        for name in _REQUIRED[simulated.type]:
            if getattr(simulated, name) is None:
                yield row, ("missing_attribute", f"has no integer {name}")
        for fault in (
            _collective_faults(simulated)
            if simulated.type == COLLECTIVE
            else _transfer_faults(graphs.ranks[index], simulated)
        ):
            yield row, fault


def _collective_faults(simulated: SimulatedComm) -> Iterator[Fault]:
    if simulated.comm_type is not None and simulated.comm_type not in _RUNNABLE:
        yield "unsupported_collective", f"is a {collective_name(simulated.comm_type)}, on which ASTRA-sim throws"
    if simulated.comm_size is not None and simulated.comm_size < MIN_BYTES:
        yield "too_small", f"has {simulated.comm_size} bytes; ASTRA-sim hangs on a collective of under {MIN_BYTES}"
    if not valid_group_name(simulated.pg_name):
        yield "bad_group_name", f"has the pg_name {simulated.pg_name!r}; ASTRA-sim needs a 32-bit number as a string"


def _transfer_faults(rank: int, simulated: SimulatedComm) -> Iterator[Fault]:
    if simulated.comm_size is not None and simulated.comm_size <= 0:
        yield "too_small", "is an empty transfer, on which ASTRA-sim aborts"
    if not 0 <= (simulated.comm_tag or 0) < TAG_LIMIT:
        yield "bad_tag", f"has the tag {simulated.comm_tag}; ASTRA-sim needs one under {TAG_LIMIT:,}"
    if (simulated.comm_src if simulated.type == SEND else simulated.comm_dst) not in (None, rank):
        yield "wrong_end", "names another rank as its own end, on which ASTRA-sim throws"


def _open_ends(graphs: Graphs) -> Iterator[tuple[int, Fault]]:
    nodes = graphs.nodes
    unfollowed = is_any_of(nodes.type, SEND, RECV)
    if not unfollowed.any():
        return
    for sources in (graphs.edges.source, nodes.parent, order_edges(graphs)[0]):
        unfollowed[sources[sources != NO_ROW]] = False
    with_a_host = set(nodes.lanes.rank_index[nodes.lanes.on_host].tolist())
    rows = np.flatnonzero(unfollowed)
    for row, index in zip(rows.tolist(), nodes.rank_index(rows).tolist(), strict=True):
        if index in with_a_host:
            yield row, ("ends_on_transfer", "is followed by nothing; ASTRA-sim aborts if a rank ends on it")


class Pairing:
    def __init__(self, graphs: Graphs, starts: Array, world: int) -> None:
        """Sort the comm ops by group and route, in the order of `starts`: when each rank alone reaches them."""
        self.graphs = graphs
        self.world = world
        self.present = set(graphs.ranks)
        self.simulated_ops = [comm.simulated for comm in graphs.comm_ops.records]
        self.in_group: dict[str, ByRank] = defaultdict(lambda: defaultdict(list))
        self.on_route: dict[Route, dict[int, list[int]]] = defaultdict(lambda: {SEND: [], RECV: []})
        self.broadcasts: list[int] = []
        rank_index = graphs.nodes.rank_index(graphs.comm_ops.node)
        order = np.lexsort((starts, rank_index))
        for comm, index in zip(order.tolist(), rank_index[order].tolist(), strict=True):
            self._add(graphs.ranks[index], comm)

    def _add(self, rank: int, comm: int) -> None:
        simulated = self.simulated_ops[comm]
        if simulated.type in (SEND, RECV):
            source, destination = (rank, simulated.comm_dst) if simulated.type == SEND else (simulated.comm_src, rank)
            self.on_route[source, destination, simulated.comm_tag, simulated.comm_size][simulated.type].append(comm)
        elif simulated.type == COLLECTIVE and simulated.comm_type == BROADCAST:
            self.broadcasts.append(comm)
        elif simulated.type == COLLECTIVE:
            self.in_group[simulated.pg_name or DEFAULT_GROUP][rank].append(comm)

    def collectives(self) -> Collectives:
        turns = [list(turn) for comm_ops in self.in_group.values() for turn in zip(*comm_ops.values(), strict=False)]
        pairs = [list(pair) for sides in self.on_route.values() for pair in zip(sides[SEND], sides[RECV], strict=False)]
        return Collectives.of(turns + pairs, [[len(turn)] * len(turn) for turn in turns] + [[1, 2]] * len(pairs))

    def faults(self) -> Iterator[Finding]:
        groups = self.graphs.groups
        for comm in self.broadcasts:
            name = self.simulated_ops[comm].pg_name or DEFAULT_GROUP
            if name != DEFAULT_GROUP and name not in groups:
                yield self._about(comm, "undefined_group", f"uses group {name}, which is not in the groups file")
        if DEFAULT_GROUP in self.in_group and len(self.in_group) > 1:
            text = "uses the default group beside listed groups, on which ASTRA-sim hangs: "
            first = next(iter(self.in_group[DEFAULT_GROUP].values()))[0]
            yield self._about(first, "default_group_mixed", text + "list the world under another number")
        for name, comm_ops in self.in_group.items():
            yield from self._group_faults(
                name, range(self.world) if name == DEFAULT_GROUP else groups.get(name), comm_ops
            )
        for route, sides in self.on_route.items():
            yield from self._route_faults(route, sides[SEND], sides[RECV])

    def _route_faults(self, route: Route, sends: list[int], receives: list[int]) -> Iterator[Finding]:
        source, destination, tag, size = route
        for comm in sends[len(receives) :] + receives[len(sends) :]:
            peer = destination if self.simulated_ops[comm].type == SEND else source
            if peer in self.present or peer is None or peer not in range(self.world):
                text = f"has no other side (from rank {source} to rank {destination}, tag {tag}, {size} bytes)"
                yield self._about(comm, "unmatched_transfer", text)

    def _group_faults(self, name: str, members: Sequence[int] | None, comm_ops: ByRank) -> Iterator[Finding]:
        first = next(iter(comm_ops.values()))[0]
        if members is None:
            yield self._about(first, "undefined_group", f"uses group {name}, which is not in the groups file")
            return
        if len(members) < 2:
            yield self._about(first, "group_of_one", f"uses group {name}, which has one member; ASTRA-sim hangs")
        for rank in comm_ops.keys() - set(members):
            yield self._about(comm_ops[rank][0], "not_a_member", f"uses group {name}, which lacks this rank")
        longest = max(comm_ops, key=lambda rank: len(comm_ops[rank]))
        for rank in members:
            if rank in self.present:
                yield from self._first_difference(name, rank, comm_ops.get(rank, []), longest, comm_ops[longest])

    def _first_difference(
        self, name: str, rank: int, rank_ops: list[int], other: int, other_ops: list[int]
    ) -> Iterator[Finding]:
        for turn, (comm, counterpart) in enumerate(zip(rank_ops, other_ops, strict=False), 1):
            here = self.simulated_ops[comm]
            there = self.simulated_ops[counterpart]
            if (here.comm_type, here.comm_size) != (there.comm_type, there.comm_size):
                differs = (
                    f"{self._told(counterpart)} on rank {other} (node {self.graphs.comm_ops.records[counterpart].node})"
                )
                text = f"is collective {turn} of group {name}: {self._told(comm)} here, but {differs}"
                yield self._about(comm, "collectives_disagree", f"{text}; ASTRA-sim deadlocks")
                return
        if len(rank_ops) < len(other_ops):
            count = len(rank_ops)
            text = f"is collective {count + 1} of group {name}; it waits forever, as rank {rank} has {count}"
            yield self._about(other_ops[len(rank_ops)], "unmatched_collective", text)

    def _told(self, comm: int) -> str:
        return f"{collective_name(self.simulated_ops[comm].comm_type)} of {self.simulated_ops[comm].comm_size} bytes"

    def _about(self, comm: int, code: str, text: str) -> Finding:
        return about_row(self.graphs, self.graphs.comm_ops.node[comm], code, text)


@dataclass(repr=False)
class CheckResult(Result):
    ok: bool
    ranks: int
    faults: list[Finding]
    warnings: list[Finding]


class SettingsFiles(NamedTuple):
    """The files that ASTRA-sim reads beside the graphs. Those that are None are not checked."""

    groups: Path
    network: PathLike | None = None
    system: PathLike | None = None
    ns3: Path | None = None  # a folder


def check_files(graphs: Graphs, unreadable: list[Finding], files: SettingsFiles) -> CheckResult:
    """Check the graphs, and also their files and those of ASTRA-sim's settings."""
    packed = [
        Finding("gzipped", f"{source.path} is gzipped; ASTRA-sim reads only plain files", rank)
        for rank, source in zip(graphs.ranks, graphs.sources, strict=True)
        if source.path and _is_gzipped(source.path)
    ]
    result = check_graphs(graphs, unreadable, files.ns3)
    result.faults[:0] = packed
    ranks = len(graphs.ranks) + len(unreadable)
    if not any(fault.code == "missing_ranks" for fault in result.faults):
        result.faults += analytical_faults(files.network, files.system, ranks) if files.network is not None else ()
        result.faults += ns3_faults(files.ns3, ranks) if files.ns3 else ()
    groups_file = files.groups
    if graphs.groups and "empty" in str(groups_file):  # a relative path can avoid a folder's name, but not the file's
        text = f'ASTRA-sim ignores a groups file whose path contains "empty": {groups_file}'
        (result.faults if "empty" in groups_file.name else result.warnings).append(Finding("groups_ignored", text))
    return CheckResult(not result.faults, ranks, result.faults, result.warnings)


def _is_gzipped(path: Path) -> bool:
    with open(path, "rb") as stream:
        return path.suffix == ".gz" or stream.read(2) == b"\x1f\x8b"


def check_graphs(graphs: Graphs, unreadable: list[Finding] | None = None, ns3: Path | None = None) -> CheckResult:
    faults = [*(unreadable or ()), *rank_faults(graphs)]
    present = {*graphs.ranks, *(fault.rank or 0 for fault in unreadable or ())}
    world = max([2, max(present) + 1, *(info.world_size or 0 for info in graphs.infos)])
    if missing := set(range(world)) - present:
        text = f"no graph of rank {rank_list(missing)}; ASTRA-sim needs all, and at least two"
        if any(info.account.folded for info in graphs.infos):
            text += ". This dry run wrote only the ranks that differ; --write-all writes them all"
        faults.append(Finding("missing_ranks", text))
    faults += _groups_file_faults(graphs.groups, world)
    warnings = list(_storage_warnings(graphs))
    if not (unreadable or graphs.defects):
        trial = AstraTrial(graphs)
        warnings += _slot_warnings(graphs, trial)
        warnings += ns3_warnings(graphs, trial, ns3)
        pairing = Pairing(graphs, trial.alone.start[graphs.comm_ops.node], world)
        across = list(pairing.faults())
        faults += across if across or missing else trial.deadlocks(pairing.collectives())
    return CheckResult(not faults, len(graphs.ranks), faults, warnings)


def _groups_file_faults(groups: Groups, world: int) -> Iterator[Finding]:
    for name, ranks in groups.items():
        if not name or not valid_group_name(name):
            yield Finding("bad_group_name", f"the groups file has the name {name!r}; ASTRA-sim needs a 32-bit number")
        if max(ranks, default=0) >= world:
            yield Finding("bad_group", f"group {name} lists rank {max(ranks)}, and the job has {world} ranks")


def _storage_warnings(graphs: Graphs) -> Iterator[Finding]:
    """Warn of storage, batch and checkpoint nodes. They are valid and cannot be replaced, so are no fault."""
    rows = np.flatnonzero(is_any_of(graphs.nodes.type, STORAGE, BATCH, CHECKPOINT))
    if len(rows):
        text = (
            f"{len(rows):,} storage, batch and checkpoint nodes, on which ASTRA-sim exits "
            'unless its system file has "replay-only": 1'
        )
        yield Finding("storage_nodes", text)


def _slot_warnings(graphs: Graphs, trial: AstraTrial) -> Iterator[Finding]:
    sizeless = (trial.slots != NO_SLOT) & (trial.slots % 3 == COMPUTE_SLOT)
    sizeless[graphs.costs.node[graphs.costs.bytes > 0]] = False
    for rank, rows in zip(graphs.ranks, graphs.nodes.by_rank, strict=True):
        with_slots = int(trial.alone.end[rows].max())
        without = int(trial.without_slots.end[rows].max())
        if with_slots > without * 1.01 and graphs.nodes.duration[rows].any():
            text = (
                f"ASTRA-sim runs one host, one compute and one communication node at a time; that serialises "
                f"{ms(with_slots - without)} of overlap ({with_slots / without - 1:+.1%})"
            )
            yield Finding("serialised_overlap", text, rank)
        starts = trial.without_slots.start[rows]
        if len(starts) > _WIDE and (widest := int(np.unique(starts, return_counts=True)[1].max())) > _WIDE:
            yield Finding("wide", f"{widest:,} nodes are ready at once, which takes ASTRA-sim quadratic time", rank)
        if len(lacking := np.flatnonzero(sizeless[rows])):
            text = (
                f"{len(lacking):,} device compute nodes have no tensor_size, so roofline mode would fail or skip them"
            )
            yield Finding("no_roofline", text, rank, graphs.nodes.id_of(rows.start + int(lacking[0])))
