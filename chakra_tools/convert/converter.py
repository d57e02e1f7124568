"""Convert one rank."""

from __future__ import annotations

from collections import Counter

from msgspec.structs import replace

from chakra_tools.astra.lowering import note_stand_ins
from chakra_tools.convert.comm_calls import find_calls
from chakra_tools.convert.communication import describe_communication
from chakra_tools.convert.cost import assign_costs, give_least_cost
from chakra_tools.convert.groups import GroupRegistry, lower_rank
from chakra_tools.convert.lifetimes import memory_of
from chakra_tools.convert.program import HostProgram
from chakra_tools.convert.thread import Builder
from chakra_tools.link.model import LinkedTrace
from chakra_tools.model.info import Account, Info
from chakra_tools.model.kinds import COLLECTIVE, COMPUTE, MARK, STALL
from chakra_tools.model.node import Graph, Node, step_numbers
from chakra_tools.notes import Notes
from chakra_tools.records import Memory, Site


def convert(trace: LinkedTrace, num_dims: int | None = None, comm_kernels: str | None = None) -> Graph:
    """Uses up the trace's events, so that memory never holds both them and their nodes."""
    notes = Notes(trace.notes)
    builder, registry = Builder(trace, notes), GroupRegistry(trace.placement, notes)
    calls, memory = find_calls(trace), memory_of(trace)
    program = HostProgram(trace, builder, calls, describe_communication(trace, calls, registry, comm_kernels))
    program.run()
    off_host = [node for node in builder.nodes if not node.on_host]
    lower_rank(off_host, registry)
    costed_share = assign_costs(program.streams.computing, builder.nodes, notes)
    for node in off_host:
        if node.type == COMPUTE:
            give_least_cost(node)
        elif node.type == COLLECTIVE and node.comm is not None and num_dims:
            node.comm.simulated.involved_dim = (True,) * num_dims
    _account_for(builder, off_host, notes)

    matching, placement, window = trace.matching, trace.placement, trace.window
    account = Account(matching.method, matching.operators, matching.matched, len(trace.work), costed_share)
    account.notes = note_stand_ins(notes, (node.comm for node in off_host if node.comm))
    info = Info(
        origin=trace.origin + window.start,
        profiled=window.end - window.start,
        rank=placement.rank,
        world_size=placement.world_size,
        host_name=placement.host_name,
        groups=list(registry.groups.values()),
        account=account,
        host_header=trace.host_header,
        devices=placement.devices,
        profiling=trace.profiling,
        sites=[Site(site.module, site.source, _node_ids(builder, site.at)) for site in trace.sites],
        memory=memory and _by_node(builder, memory),
        steps=step_numbers(builder.nodes),
    )
    return Graph(info, builder.nodes)


def _node_ids(builder: Builder, events: list[int]) -> list[int]:
    return [node for event in events if event < len(builder.refs) for node in builder.refs[event]]


def _by_node(builder: Builder, memory: Memory) -> Memory:
    return replace(memory, curve=[(node, size) for event, size in memory.curve for node in _node_ids(builder, [event])])


def _account_for(builder: Builder, off_host: list[Node], notes: Notes) -> None:
    inferred = Counter(edge.kind for node in builder.nodes if node.edges for edge in node.edges if edge.inferred)
    for kind, count in inferred.items():
        notes.count("inferred", "inferred_edges", f"{kind.replace('_', ' ')} edges", count)
    notes.count(
        "guessed",
        "stalls",
        "delays that no edge explains, kept as [stall] nodes",
        sum(n.role == STALL for n in off_host),
    )
    notes.count("guessed", "stall_time", "microseconds in those stalls", -(-builder.stalled // 1000))
    unseen = sum(
        node.role == MARK and not node.inclusive and bool(node.comm and node.comm.simulated.pg_name and node.comm.bytes)
        for node in off_host
    )
    notes.count(
        "warning", "calls_without_device_event", "communication calls with no device event, given no time", unseen
    )
