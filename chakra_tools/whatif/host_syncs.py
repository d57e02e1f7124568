"""The host no longer blocks on the device."""

from __future__ import annotations

from chakra_tools.graph.model import HOST_WAIT, Node
from chakra_tools.graph.structure import Structure
from chakra_tools.replay.settling import Run
from chakra_tools.whatif.common import Ranks, changed, chosen, pattern, require_our_graphs


def is_host_sync(node: Node) -> bool:
    return any(edge.kind == HOST_WAIT for edge in node.edges)


def no_host_syncs(run: Run, only: str = "", ranks: Ranks = None) -> Run:
    """`only` is searched for in the name of the blocking call and of each operator around it."""
    require_our_graphs(run, "--no-host-syncs")
    run, wanted = changed(run, f"no host syncs{f' in {only}' if only else ''}"), pattern(only)
    removed = 0
    for _, graph in chosen(run, ranks):
        structure = Structure(graph)
        for node in filter(is_host_sync, graph.nodes):
            if wanted.search(node.name) or any(wanted.search(around.name) for around in structure.ancestors(node)):
                # The call's own time after the wait goes too; what follows the call stays.
                woke = max(node.start, *(structure.by_id[edge.source].end for edge in node.edges))
                node.duration -= max(0, min(node.duration, node.end - woke))
                node.edges = tuple(edge for edge in node.edges if edge.kind != HOST_WAIT)
                removed += 1
    run.notes.count("replaced", "host syncs, by calls that do not block", removed)
    if not removed:
        run.notes.say("warning", f"--no-host-syncs found no host sync{f' that matches {only!r}' if only else ''}")
    return run
