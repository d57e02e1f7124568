"""A collective that is waited for at once runs on its caller's stream."""

from __future__ import annotations

from collections import defaultdict

from chakra_tools.graph.model import CPU_DEVICE, STALL, STREAM_WAIT, TRANSFER_KINDS, Graph, Node
from chakra_tools.graph.structure import Structure
from chakra_tools.replay.settling import Run
from chakra_tools.traces import events as ev
from chakra_tools.whatif.common import Ranks, changed, chosen, require_our_graphs, share_before


def collectives_on_compute_stream(run: Run, ranks: Ranks = None) -> Run:
    require_our_graphs(run, "--collectives-on-compute-stream")
    run = changed(run, "collectives on the compute stream")
    moved = sum(_move_collectives(graph) for _, graph in chosen(run, ranks))
    run.notes.count("replaced", "collectives that are waited for at once, moved to their caller's stream", moved)
    if not moved:
        run.notes.say("warning", "no collective runs on a stream of its own and is waited for at once")
    return run


def _move_collectives(graph: Graph) -> int:
    structure, nodes = Structure(graph), graph.nodes
    places = {node.id: place for place, node in enumerate(nodes)}
    followers, children = defaultdict(list), defaultdict(list)
    for node in nodes:
        for edge in node.edges:
            if edge.kind == STREAM_WAIT:
                followers[edge.source].append(node)
        for parent in node.parents if node.on_host else ():
            children[parent].append(node)
    moved = 0
    for place, node in enumerate(nodes):
        comm = node.comm
        if comm is None or node.is_filler or node.device == CPU_DEVICE or comm.kind in TRANSFER_KINDS:
            continue
        wait = places.get(comm.wait, -1)
        if wait < place or comm.call not in places or any(not nodes[at].on_host for at in range(place + 1, wait)):
            continue
        head = next((s for s in map(structure.by_id.__getitem__, node.after) if s.role == STALL), node)
        callers = [structure.by_id[edge.source] for edge in head.edges if edge.kind == STREAM_WAIT]
        if not callers and not followers[node.id]:
            continue
        _drop_host_calls(structure.by_id[comm.call], nodes[wait], children)
        _drop_hand_over(head, structure)
        for follower in followers[node.id]:
            _drop_hand_over(follower, structure)
        node.lane = head.lane = (callers or followers[node.id])[0].lane
        comm.wait = 0
        moved += 1
    return moved


def _drop_hand_over(head: Node, structure: Structure) -> None:
    """`head` is device work, or the stall that holds its edges."""
    awaited = [edge.source for edge in head.edges if edge.kind == STREAM_WAIT]
    if head.role == STALL:
        latest = max(head.sources(), key=lambda source: _released(structure.by_id[source]), default=None)
        if latest in awaited:
            head.duration = head.inclusive = 0
    head.after += tuple(awaited)
    head.edges = tuple(edge for edge in head.edges if edge.kind != STREAM_WAIT)


def _released(node: Node) -> int:
    return node.start + node.duration if node.on_host else node.end


def _drop_host_calls(call: Node, wait: Node, children: dict[int, list[Node]]) -> None:
    for node in [wait, *children[wait.id]]:
        node.duration -= share_before(node, wait.end)
    inside = [call]
    for around in inside:
        own = children[around.id]
        inside += own
        for place, node in enumerate(own):
            pair = [
                n.role
                for n in (
                    own[place : place + 2] if node.role == ev.EVENT_RECORD else own[max(0, place - 1) : place + 1]
                )
            ]
            nccls_own = around.role == ev.ANNOTATION and pair == [ev.EVENT_RECORD, ev.STREAM_WAIT]
            if node.role in (ev.EVENT_RECORD, ev.STREAM_WAIT) and not nccls_own:
                node.duration -= share_before(node, node.end)
