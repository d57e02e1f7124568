"""Mend a job's graphs, from any tool, so that ASTRA-sim runs them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from chakra_tools.files import PathLike, refuse_overwrite
from chakra_tools.graph.checks import Finding, about, collective_name
from chakra_tools.graph.lowering import DEFAULT_GROUP, note_stand_ins
from chakra_tools.graph.model import COLLECTIVE, COMM_TYPES, ORDER, SEND, Groups, Job, Node
from chakra_tools.graph.simulation import Key, simulate
from chakra_tools.graph.timing import topological
from chakra_tools.job.agreement import Agreement, agree
from chakra_tools.job.checking import check_graphs
from chakra_tools.job.ordering import chain, constraints_from_edges, drop_order_edges, needs_chain
from chakra_tools.job.repair_rank import close_graph, drop_sources, repair_rank
from chakra_tools.job.store import groups_of, groups_path, read_job, write_job
from chakra_tools.job.view import JobView, adopt_foreign, comm_of, view_of, world_size
from chakra_tools.memory import collector_paused
from chakra_tools.notes import Note, Notes
from chakra_tools.text import rank_list

_MOST_SWAPS = 1000


@dataclass
class RepairResult:
    ok: bool
    changes: list[Finding]
    faults: list[Finding]  # those that could not be mended
    notes: list[Note]


def repair_job(prefix: PathLike, output: PathLike, *, groups: PathLike | None = None) -> RepairResult:
    """Write mended copies of PREFIX.<rank>.et, and a groups file, at `output`. The input is never touched."""
    with collector_paused():
        job, listed, notes = read_job(prefix), groups_of(prefix, groups), Notes()
        refuse_overwrite(groups_path(output), [groups, groups_path(prefix)])
        changes, listed = repair_graphs(job, listed, notes)
        write_job(job, listed, output, prefix)
        faults = check_graphs(job, listed).faults
    return RepairResult(not faults, changes, faults, list(notes))


def repair_graphs(job: Job, groups: Groups, notes: Notes) -> tuple[list[Finding], Groups]:
    defined, world = dict(groups), world_size(view_of(job))
    changes = [change for rank, graph in job.items() for change in repair_rank(rank, graph, defined, world)]
    changes += [change for rank, graph in job.items() for change in close_graph(rank, graph)]
    if check_graphs(job, groups).ok:
        return changes, groups

    view = view_of(job)
    alone = simulate(job, [], slots=True, duration=lambda node: max(1, node.duration))
    for rank, one in view.items():
        if one.info.origin is None:  # the order of its calls is the order in which ASTRA-sim would reach them
            one.nodes.sort(key=lambda node, starts=alone.start[rank]: starts[node.id])  # type: ignore[misc]
    before = {(rank, node.id): (_told(node), _order(node)) for rank, one in view.items() for node in one.nodes}
    adopt_foreign(view, defined)
    agreement = agree(view, defined, notes)
    ends = {(r, n.id): (one.info.origin or 0) + alone.end[r][n.id] for r, one in view.items() for n in one.nodes}
    if len(view) == world and (needs_chain(agreement.matches) or not check_graphs(job, agreement.groups).ok):
        changes += _put_in_order(job, view, agreement, ends)

    for name, ranks in agreement.groups.items():
        if groups.get(name) != ranks:
            changes.append(Finding("group", f"group {name} is listed in the groups file as ranks {rank_list(ranks)}"))
    for rank, one in view.items():
        for node in one.nodes:
            told, order = before[rank, node.id]
            if _told(node) != told:
                why = f" ({comm_of(node).stand_in})" if comm_of(node).stand_in else ""
                changes.append(about(rank, node, "communication", f"was {told} and is now {_told(node)}{why}"))
            if added := sorted(_order(node) - order):
                changes.append(about(rank, node, "order", f"now follows nodes {added}, in the job-wide order"))
        one.info.account.notes = note_stand_ins(one.info.account.notes, (comm for _, comm in one.calls()))
    return changes, agreement.groups


def _told(node: Node) -> str:
    comm = comm_of(node)
    if node.type == COLLECTIVE:
        return f"{collective_name(comm.comm_type)} of {comm.comm_size} bytes in group {comm.pg_name or DEFAULT_GROUP}"
    if node.type not in COMM_TYPES:
        return "a compute node"
    return f"{'send' if node.type == SEND else 'recv'} of {comm.comm_size} bytes with tag {comm.comm_tag}, rank " + (
        f"{comm.comm_dst}" if node.type == SEND else f"{comm.comm_src}"
    )


def _order(node: Node) -> set[int]:
    return {edge.source for edge in node.edges if edge.kind == ORDER}


def _put_in_order(job: Job, view: JobView, agreement: Agreement, ends: dict[Key, int]) -> Iterator[Finding]:
    drop_order_edges(view)
    for _ in range(_MOST_SWAPS):
        constraints = (one for rank, graph in job.items() for one in constraints_from_edges(rank, graph.nodes))
        swap = _unchain(job, chain(agreement.matches, constraints, ends))
        if swap is None:
            return
        yield swap


def _unchain(job: Job, cycle: list[Key]) -> Finding | None:
    """Where one call follows another directly and that closes a cycle across ranks, make the two siblings."""
    for rank, node_id in cycle:
        by_id = {node.id: node for node in job[rank].nodes}
        node = by_id[node_id]
        calls = [by_id[source] for source in node.sources() if by_id[source].type in COMM_TYPES]
        if node.type in COMM_TYPES and calls:
            before = calls[0]
            drop_sources(node, {before.id})
            node.after = tuple(dict.fromkeys((*node.after, *before.sources())))
            for follower in job[rank].nodes:
                sources = set(follower.sources())
                if node.id in sources and before.id not in sources:
                    follower.after += (before.id,)
            job[rank].nodes = topological(job[rank].nodes)
            return about(
                rank, node, "crossed_order", f"no longer waits for node {before.id}: other ranks need it first"
            )
    return None
