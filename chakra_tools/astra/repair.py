"""Mend a job's graphs, from any tool, so that ASTRA-sim runs them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from chakra_tools.astra.agreement import Agreement, agree
from chakra_tools.astra.checking import check_graphs
from chakra_tools.astra.lowering import note_stand_ins
from chakra_tools.astra.ordering import Key, chain, constraints_from_edges, drop_order_edges, needs_chain
from chakra_tools.astra.repair_rank import close_graph, drop_sources, repair_rank
from chakra_tools.astra.trial import AstraTrial
from chakra_tools.model.comm import Groups, SimulatedComm
from chakra_tools.model.finding import Finding, about
from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import COLLECTIVE, COMM_TYPES, DEFAULT_GROUP, SEND, collective_name
from chakra_tools.model.node import Graph, comm_ops_of, update_comm_nodes
from chakra_tools.model.node_order import topological
from chakra_tools.model.tables_builder import tables_of
from chakra_tools.notes import Note, Notes
from chakra_tools.ranks.view import JobView, RankView, adopt_foreign, world_size
from chakra_tools.results import Result
from chakra_tools.text import rank_list

_MOST_SWAPS = 1000
Files = dict[int, Graph]  # by rank


@dataclass(repr=False)
class RepairResult(Result):
    ok: bool
    changes: list[Finding]
    faults: list[Finding]  # those that could not be mended
    notes: list[Note]


def repair_graphs(files: Files, groups: Groups, notes: Notes) -> tuple[list[Finding], Groups]:
    defined = dict(groups)
    world = world_size(view_of_files(files))
    changes = [change for rank, graph in files.items() for change in repair_rank(rank, graph, defined, world)]
    changes += [change for rank, graph in files.items() for change in close_graph(rank, graph)]
    tables = tables_of(files, groups)
    if check_graphs(tables).ok or tables.defects:
        return changes, groups

    view = view_of_files(files)
    ends = _sort_comm_ops(view, tables)
    before = {
        (rank, comm.node): comm.copy().simulated for rank, rank_view in view.items() for comm in rank_view.comm_ops
    }
    adopt_foreign(view, defined)
    agreement = agree(view, defined, notes)
    _update_comm_nodes(files)
    if len(view) == world and (
        needs_chain(agreement.matches) or not check_graphs(tables_of(files, agreement.groups)).ok
    ):
        changes += _put_in_order(files, view, agreement, ends)
    for name, ranks in agreement.groups.items():
        if groups.get(name) != ranks:
            changes.append(Finding("group", f"group {name} is listed in the groups file as ranks {rank_list(ranks)}"))
    for rank, rank_view in view.items():
        changes += _changed_comm_ops(rank, files[rank], before)
        rank_view.info.account.notes = note_stand_ins(rank_view.info.account.notes, rank_view.comm_ops)
    return changes, agreement.groups


def view_of_files(files: Files) -> JobView:
    return {rank: RankView(graph.info, comm_ops_of(graph.nodes)) for rank, graph in files.items()}


def _update_comm_nodes(files: Files) -> None:
    for graph in files.values():
        update_comm_nodes(graph.nodes)


def _sort_comm_ops(view: JobView, tables: Graphs) -> dict[Key, int]:
    """Sort another tool's comm ops into the order in which ASTRA-sim reaches them. Return when each would end."""
    alone = AstraTrial(tables).alone
    rows = tables.comm_ops.node
    ranks = [tables.ranks[index] for index in tables.nodes.rank_index(rows).tolist()]
    keys: list[Key] = [(rank, comm.node) for rank, comm in zip(ranks, tables.comm_ops.records, strict=True)]
    starts = dict(zip(keys, alone.start[rows].tolist(), strict=True))
    for rank, rank_view in view.items():
        if rank_view.info.origin is None:
            reached = {comm.node: starts[rank, comm.node] for comm in rank_view.comm_ops}
            rank_view.comm_ops.sort(key=lambda comm, reached=reached: reached[comm.node])  # type: ignore[misc]
    return {key: (view[key[0]].info.origin or 0) + end for key, end in zip(keys, alone.end[rows].tolist(), strict=True)}


def _changed_comm_ops(rank: int, graph: Graph, before: dict[tuple[int, int], SimulatedComm]) -> Iterator[Finding]:
    for node in graph.nodes:
        if node.comm is None:
            continue
        old = before[rank, node.id]
        new = node.comm.simulated
        if _described(new) != _described(old):
            why = f" ({new.stand_in})" if new.stand_in else ""
            yield about(
                rank, node.id, node.name, "communication", f"was {_described(old)} and is now {_described(new)}{why}"
            )
        if added := sorted(set(new.follows) - set(old.follows)):
            yield about(rank, node.id, node.name, "order", f"now follows nodes {added}, in the job-wide order")


def _described(simulated: SimulatedComm) -> str:
    if simulated.type == COLLECTIVE:
        group = simulated.pg_name or DEFAULT_GROUP
        return f"{collective_name(simulated.comm_type)} of {simulated.comm_size} bytes in group {group}"
    if simulated.type not in COMM_TYPES:
        return "a compute node"
    kind, peer = ("send", simulated.comm_dst) if simulated.type == SEND else ("recv", simulated.comm_src)
    return f"{kind} of {simulated.comm_size} bytes with tag {simulated.comm_tag}, rank {peer}"


def _put_in_order(files: Files, view: JobView, agreement: Agreement, ends: dict[Key, int]) -> list[Finding]:
    drop_order_edges(view)
    swaps: list[Finding] = []
    while len(swaps) < _MOST_SWAPS:
        constraints = (
            constraint for rank, graph in files.items() for constraint in constraints_from_edges(rank, graph.nodes)
        )
        swap = _unchain(files, chain(agreement.matches, constraints, ends))
        if swap is None:
            break
        swaps.append(swap)
    _update_comm_nodes(files)
    return swaps


def _unchain(files: Files, cycle: list[Key]) -> Finding | None:
    """Where one comm op follows another directly and that closes a cycle across ranks, make the two siblings."""
    for rank, node_id in cycle:
        by_id = {node.id: node for node in files[rank].nodes}
        node = by_id[node_id]
        comm_ops = [by_id[source] for source in node.sources() if by_id[source].type in COMM_TYPES]
        if node.type in COMM_TYPES and comm_ops:
            before = comm_ops[0]
            drop_sources(node, {before.id})
            node.after = tuple(dict.fromkeys((*node.after, *before.sources())))
            for follower in files[rank].nodes:
                sources = set(follower.sources())
                if node.id in sources and before.id not in sources:
                    follower.after += (before.id,)
            files[rank].nodes = topological(files[rank].nodes)
            text = f"no longer waits for node {before.id}: other ranks need it first"
            return about(rank, node.id, node.name, "crossed_order", text)
    return None
