"""Make graphs of a replay, as if it had been measured: waiting is back in each collective, and starts are new."""

from __future__ import annotations

import dataclasses
from bisect import bisect_right
from collections import defaultdict

import msgspec

from chakra_tools.graph.model import END, HANDOVER, Graph, Groups, Job, Node
from chakra_tools.graph.simulation import Schedule, lead_of
from chakra_tools.job.agreement import agree
from chakra_tools.job.ordering import chain, constraints_from_edges, drop_order_edges, needs_chain
from chakra_tools.job.view import view_of, world_size
from chakra_tools.notes import Notes
from chakra_tools.replay.settling import Run


def copy_graph(graph: Graph) -> Graph:
    copy = msgspec.structs.replace
    info = graph.info
    account = copy(info.account, changes=list(info.account.changes))
    info = dataclasses.replace(info, groups=[copy(group) for group in info.groups], account=account)
    return Graph(info, [copy(node) if node.comm is None else copy(node, comm=copy(node.comm)) for node in graph.nodes])


def copy_run(run: Run) -> Run:
    job = {rank: copy_graph(graph) for rank, graph in run.job.items()}
    return dataclasses.replace(run, job=job, notes=Notes(run.notes))


def retime(run: Run, schedule: Schedule) -> Job:
    zero = min((graph.info.origin or 0) - run.clock_offsets.get(rank, 0) for rank, graph in run.job.items())
    job = {}
    for rank, graph in run.job.items():
        offset = run.offsets[rank]
        starts, ends = (
            {node: time - offset for node, time in side[rank].items()} for side in (schedule.start, schedule.end)
        )
        job[rank] = new = copy_graph(graph)
        _retime_device(new.nodes, starts, ends)
        _retime_host([node for node in new.nodes if node.on_host], starts, ends)
        if new.info.origin is not None:
            new.info.origin, new.info.profiled = zero + offset, max(ends.values())
    return job


def _retime_device(nodes: list[Node], starts: dict[int, int], ends: dict[int, int]) -> None:
    batch_ends: dict[int, int] = defaultdict(int)
    for node in nodes:
        if node.comm is not None and node.comm.batch:
            batch_ends[node.comm.batch] = max(batch_ends[node.comm.batch], ends[node.id])
    for node in nodes:
        if node.on_host:
            continue
        comm = node.comm
        end = batch_ends[comm.batch] if comm and comm.batch else ends[node.id]
        node.start = starts[node.id] + lead_of(node)
        node.inclusive = node.exclusive = end - node.start
        node.duration = 0 if comm and comm.batch not in (0, node.id) else end - starts[node.id]
        if comm is not None:
            comm.transfer = None


def _retime_host(nodes: list[Node], starts: dict[int, int], ends: dict[int, int]) -> None:
    """An event ends within some later node of its thread, and stays at the same share of that node."""
    lanes = defaultdict(list)
    for node in nodes:
        lanes[node.lane].append(node)
    for lane in lanes.values():
        measured = [node.start for node in lane]
        for place, node in enumerate(lane):
            blocks = place and any(edge.kind != HANDOVER for edge in node.edges)
            start = ends[lane[place - 1].id] if blocks else starts[node.id]
            at = max(place, bisect_right(measured, node.end - 1) - 1)
            holder = lane[at]
            length = measured[at + 1] - measured[at] if at + 1 < len(lane) else 0
            left = max(0, measured[at] + length - node.end)
            end = ends[holder.id] - (holder.duration * left // length if length else 0)
            inclusive = max(0, end - start) if node.inclusive else 0
            node.exclusive = node.exclusive * inclusive // node.inclusive if node.inclusive else 0
            node.start, node.inclusive = start, inclusive


def make_runnable(job: Job) -> Groups:
    """After a what-if: close each graph again, and redo the agreement and order that ASTRA-sim needs."""
    for graph in job.values():
        if end := next((node for node in reversed(graph.nodes) if node.role == END), None):
            others = [node for node in graph.nodes if node is not end]
            followed = {source for node in others for source in node.sources()}
            end.after = tuple(node.id for node in others if node.id not in followed)
            graph.nodes = [*others, end]
    view = view_of(job)
    agreement = agree(view, {}, Notes())
    if len(view) == world_size(view):
        drop_order_edges(view)
        if needs_chain(agreement.matches):
            ends = {(r, node.id): (one.info.origin or 0) + node.end for r, one in view.items() for node in one.nodes}
            chain(
                agreement.matches, (c for r, graph in job.items() for c in constraints_from_edges(r, graph.nodes)), ends
            )
    return agreement.groups
