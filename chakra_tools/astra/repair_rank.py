"""Mend what is wrong within one rank's graph."""

from __future__ import annotations

from collections.abc import Iterator

from chakra_tools.formats.reader import stored_lists
from chakra_tools.model import kinds
from chakra_tools.model.comm import Groups
from chakra_tools.model.defects import find_cycle
from chakra_tools.model.finding import Finding, about
from chakra_tools.model.node import Graph, Node, Stored
from chakra_tools.model.node_order import topological
from chakra_tools.records import int_list, parse_list


def repair_rank(rank: int, graph: Graph, groups: Groups, world: int) -> Iterator[Finding]:
    """Groups that metadata nodes define are added to `groups`. The nodes end up after their sources."""
    yield from _unique_ids(rank, graph)
    known = {node.id for node in graph.nodes}
    for node in graph.nodes:
        if dangling := {source for source in node.sources(with_order=True) if source not in known}:
            drop_sources(node, dangling)
            yield about(
                rank, node.id, node.name, "dangling_edge", f"no longer depends on the missing ids {sorted(dangling)}"
            )
        yield from _mend_type(rank, node, groups, world)
    while cycle := find_cycle(graph.nodes):
        # Ids mostly rise with time, so the edge that points furthest ahead is the likeliest mistake.
        node, source = max(zip(cycle, [*cycle[1:], cycle[0]], strict=True), key=lambda pair: pair[1].id - pair[0].id)
        drop_sources(node, {source.id})
        yield about(
            rank, node.id, node.name, "cycle", f"no longer depends on node {source.id}, which closed a cycle (a guess)"
        )
    graph.nodes = topological(graph.nodes)


def _mend_type(rank: int, node: Node, groups: Groups, world: int) -> Iterator[Finding]:
    if node.type == kinds.METADATA:
        defined = _defined_groups(node, world)
        groups.update({name: ranks for name, ranks in defined.items() if name not in groups})
        moved = f"; its groups {', '.join(defined)} are in the groups file if used" if defined else ""
        text = f"was a METADATA_NODE and is now a host node of no length{moved}"
        yield about(rank, node.id, node.name, "metadata_node", text)
        node.type = kinds.COMPUTE
        node.on_host = True
        node.duration = 0
    elif not kinds.METADATA < node.type <= kinds.CHECKPOINT:
        node.type = kinds.COMPUTE
        yield about(rank, node.id, node.name, "invalid_node", "was of no valid type and is now a compute node")
    elif node.type in kinds.COMM_TYPES and node.on_host:
        node.on_host = False
        yield about(rank, node.id, node.name, "comm_on_host", "is no longer marked is_cpu_op")


def drop_sources(node: Node, sources: set[int]) -> None:
    node.parents = tuple(source for source in node.parents if source not in sources)
    node.after = tuple(source for source in node.after if source not in sources)
    node.edges = tuple(edge for edge in node.edges if edge.source not in sources)


def _unique_ids(rank: int, graph: Graph) -> Iterator[Finding]:
    seen = set()
    spare = max((node.id for node in graph.nodes), default=0)
    for node in graph.nodes:
        if node.id in seen:
            spare += 1
            yield about(
                rank,
                node.id,
                node.name,
                "duplicate_id",
                f"shared its id and now has {spare}; edges keep to the first (a guess)",
            )
            node.id = spare
        seen.add(node.id)


def _defined_groups(node: Node, world: int) -> Groups:
    values = stored_lists(node.payload.inputs)[0] if isinstance(node.payload, Stored) else []
    entries = [entry for text in values if isinstance(text, str) for entry in parse_list(text)]
    return {
        str(entry["pg_name"]): list(int_list(entry.get("ranks")) or range(world))
        for entry in entries
        if isinstance(entry, dict) and "pg_name" in entry
    }


def close_graph(rank: int, graph: Graph) -> Iterator[Finding]:
    followed = {source for node in graph.nodes for source in node.sources(with_order=True)}
    last = [node for node in graph.nodes if node.id not in followed]
    if any(node.type in (kinds.SEND, kinds.RECV) for node in last) and any(node.on_host for node in graph.nodes):
        end = Node(
            max(node.id for node in graph.nodes) + 1,
            "[end]",
            kinds.END,
            True,
            after=tuple(last_node.id for last_node in last),
        )
        end.start = max(node.end for node in last)
        graph.nodes.append(end)
        yield about(
            rank, end.id, end.name, "ends_on_transfer", "was added, so that the rank does not end on a transfer"
        )
