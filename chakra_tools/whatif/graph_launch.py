"""Phases of a step run as whole graphs: replayed like CUDA graphs, or recorded lazily and launched at a break."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Iterator
from statistics import median
from typing import Literal

from chakra_tools.errors import ChakraError
from chakra_tools.graph.model import CPU_DEVICE, END, GAP, HANDOVER, LAUNCH, QUEUE_WAIT, Edge, Graph, Node
from chakra_tools.graph.structure import Span, Structure
from chakra_tools.graph.timing import topological
from chakra_tools.replay.settling import Run
from chakra_tools.traces import events as ev
from chakra_tools.whatif.common import Ranks, changed, chosen, require_our_graphs, share_before
from chakra_tools.whatif.host_syncs import is_host_sync

GraphMode = Literal["replay", "lazy"]
_MOST_PHASES_COMPARED = 4


def parse_plan(plan: str) -> list[list[str]]:
    graphs = [[phase.strip() for phase in graph.split("+")] for graph in plan.split(",")]
    phases = [phase for graph in graphs for phase in graph]
    if not all(phases) or len(set(phases)) < len(phases):
        raise ChakraError(f"{plan!r} is not a list of distinct phases.", "Write it like forward+backward,optimizer.")
    return graphs


def regroupings(plan: str) -> list[str]:
    """Every way to join or break the same phases."""
    phases = [phase for graph in parse_plan(plan) for phase in graph]
    if not 1 < len(phases) <= _MOST_PHASES_COMPARED:
        return []
    joints = itertools.product("+,", repeat=len(phases) - 1)
    return ["".join(a + b for a, b in zip(phases, (*joint, ""), strict=True)) for joint in joints]


def graph_launch(run: Run, plan: str, mode: GraphMode = "replay", ranks: Ranks = None) -> Run:
    require_our_graphs(run, "--graph-launch")
    graphs, run = parse_plan(plan), changed(run, f"{plan} launched as graphs ({mode})")
    unseen = {phase for graph in graphs for phase in graph}
    for _, graph in chosen(run, ranks):
        structure = Structure(graph)
        phases = {phase: structure.phase(phase) for joined in graphs for phase in joined}
        unseen -= {phase for phase, spans in phases.items() if spans}
        pieces = _pieces(structure, list(_instances(graphs, phases)), run)
        (_replay if mode == "replay" else _defer)(graph, pieces)
    if unseen:
        raise ChakraError(
            f"The graphs have no phase {min(unseen)!r}.",
            "Phases are forward, backward and optimizer where PyTorch recorded them, or the name of an annotation.",
        )
    return run


def _instances(graphs: list[list[str]], phases: dict[str, list[Span]]) -> Iterator[Span]:
    """Phases joined by + make one graph, with all that runs between them, where they follow each other."""
    place_of = {phase: (number, place) for number, joined in enumerate(graphs) for place, phase in enumerate(joined)}
    current: Span | None = None
    last = -1, -1
    for (start, end), place in sorted((span, place_of[phase]) for phase, spans in phases.items() for span in spans):
        if current and (start < current[1] or (place[0] == last[0] and place[1] > last[1])):
            current = current[0], max(end, current[1])
        else:
            if current:
                yield current
            current = start, end
        last = place
    if current:
        yield current


Piece = tuple[list[Node], int]  # the host nodes of one graph, and the measured time of its break


def _pieces(structure: Structure, instances: list[Span], run: Run) -> list[Piece]:
    """A host sync needs its result, so it breaks the graph that it stands in."""
    open_pieces: dict[int, Piece] = {}
    pieces = []
    for node in structure.nodes:
        place = bisect_right(instances, (node.start, 1 << 63)) - 1
        if not node.on_host or node.role == END or place < 0 or node.start >= instances[place][1]:
            continue
        if is_host_sync(node):
            name = structure.outermost_operator(node)
            run.notes.count("warning", f"host syncs that break a graph, in {name} ({node.name})")
            open_pieces.pop(place, None)
        if place not in open_pieces:
            open_pieces[place] = [], instances[place][1]
            pieces.append(open_pieces[place])
        open_pieces[place][0].append(node)
        node.edges = tuple(
            edge for edge in node.edges if edge.kind != QUEUE_WAIT
        )  # a graph takes one place in the queue
    return pieces


def _launch_cost(graph: Graph) -> int:
    launches = [node for node in graph.nodes if node.role == ev.LAUNCH]
    graph_launches = [node for node in launches if "Graph" in node.name]
    return round(median(node.duration for node in graph_launches or launches)) if launches else 0


def _launches(piece: Piece) -> bool:
    return any(node.role == ev.LAUNCH for node in piece[0])


def _replay(graph: Graph, pieces: list[Piece]) -> None:
    cost = _launch_cost(graph)
    for nodes, end in filter(_launches, pieces):
        for node in nodes:
            node.duration -= share_before(node, end)
        nodes[0].duration += cost


def _defer(graph: Graph, pieces: list[Piece]) -> None:
    cost, spare = _launch_cost(graph), itertools.count(max(node.id for node in graph.nodes) + 1)
    launched_by, resumes_at, added = {}, {}, {}
    for nodes, end in filter(_launches, pieces):
        for node in nodes:
            if node.role == ev.LAUNCH:
                node.duration = 0
        last = nodes[-1]
        inside = share_before(last, end)
        at = last.start + inside
        launch = Node(next(spare), "[graph launch]", ev.LAUNCH, True, last.lane, at, cost, after=(last.id,))
        rest = Node(next(spare), "[host gap]", GAP, True, last.lane, at, last.duration - inside, after=(launch.id,))
        last.duration, resumes_at[last.id], added[last.id] = inside, rest.id, [launch, rest]
        launched_by.update(dict.fromkeys((node.id for node in nodes), launch.id))
    rewired = []
    for node in graph.nodes:
        if node.on_host:
            node.after = tuple(resumes_at.get(source, source) for source in node.after)
            node.edges = tuple(_moved(edge, HANDOVER, resumes_at) for edge in node.edges)
        elif node.device != CPU_DEVICE:
            node.edges = tuple(dict.fromkeys(_moved(edge, LAUNCH, launched_by) for edge in node.edges))
        rewired += [node, *added.get(node.id, ())]
    graph.nodes = topological(rewired)
    if len(graph.nodes) < len(rewired):
        raise ChakraError("The host waits, within a lazy graph, for that graph's own work.", "Add --no-host-syncs.")


def _moved(edge: Edge, kind: str, sources: dict[int, int]) -> Edge:
    return Edge(sources[edge.source], kind, edge.inferred) if edge.kind == kind and edge.source in sources else edge
