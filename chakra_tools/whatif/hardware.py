"""Other hardware: a faster or slower device, host, network or operator. A speed of 2 is twice as fast."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from chakra_tools.errors import ChakraError
from chakra_tools.graph.model import CPU_DEVICE, LAUNCH, Graph, Node
from chakra_tools.graph.simulation import transfer_of
from chakra_tools.graph.structure import Spans, Structure
from chakra_tools.replay.settling import Run
from chakra_tools.traces.events import ANNOTATION
from chakra_tools.whatif.common import Ranks, changed, chosen, pattern, share_before


def _speed_work(node: Node, speed: float) -> None:
    """A transfer is the network's work."""
    transfer = 0 if node.comm is None else transfer_of(node)
    node.duration = transfer + round((node.duration - transfer) / speed)
    if not node.on_host and node.comm is None:
        node.inclusive = round(node.inclusive / speed)


def _speed_transfer(node: Node, speed: float) -> None:
    if node.comm is not None:
        before = transfer_of(node)
        node.comm.transfer = round(before / speed)
        node.duration += node.comm.transfer - before


def gpu_speed(run: Run, speed: float, ranks: Ranks = None) -> Run:
    run = changed(run, f"device work {speed:g} times as fast")
    for _, graph in chosen(run, ranks):
        for node in graph.nodes:
            if not node.on_host and node.device != CPU_DEVICE:
                _speed_work(node, speed)
    return run


def host_speed(run: Run, speed: float, ranks: Ranks = None) -> Run:
    run = changed(run, f"host work {speed:g} times as fast")
    for _, graph in chosen(run, ranks):
        for node in graph.nodes:
            if node.on_host or node.device == CPU_DEVICE:
                _speed_work(node, speed)
    return run


def groups_named(run: Run, name: str) -> set[str]:
    """By PyTorch's name, else its description, else the number in the groups file."""
    groups = [group for graph in run.job.values() for group in graph.info.groups]
    comms = [node.comm for graph in run.job.values() for node in graph.nodes if node.comm]
    used = {comm.group for comm in comms}
    found = (
        {group.name for group in groups if group.name == name}
        or {group.name for group in groups if group.description.lower() == name.lower()}
        or {comm.group for comm in comms if comm.pg_name == name}
    )
    if not found & used:
        known = sorted({f"{g.name} ({g.description})" if g.description else g.name for g in groups if g.name in used})
        raise ChakraError(
            f"No communication uses a group named {name!r}.", f"The groups are: {', '.join(known[:40]) or 'none'}."
        )
    return found


def network_speed(run: Run, speed: float, ranks: Ranks = None, group: str | None = None) -> Run:
    names = None if group is None else groups_named(run, group)
    run = changed(run, f"transfers{'' if group is None else f' of group {group}'} {speed:g} times as fast")
    speeds = {}
    for meeting in run.meetings:  # a collective goes at the pace of its slowest link
        slowest = min(speed if ranks is None or rank in ranks else 1 for rank, _ in meeting.members)
        speeds.update(dict.fromkeys(meeting.members, slowest))
    for rank, graph in run.job.items():
        for node in graph.nodes:
            if node.comm is not None and (names is None or node.comm.group in names):
                _speed_transfer(node, speeds.get((rank, node.id), speed if ranks is None or rank in ranks else 1))
    return run


def op_speed(run: Run, speeds: Mapping[str, float], ranks: Ranks = None) -> Run:
    """Apply it before other what-ifs: it cuts nodes at the measured ends of their operators."""
    before, run = run, changed(run, ", ".join(f"{name} {speed:g} times as fast" for name, speed in speeds.items()))
    for text, speed in speeds.items():
        found, wanted = 0, pattern(text)
        for rank, graph in chosen(run, ranks):
            names = {name for name in {node.name for node in graph.nodes} if wanted.search(name)}
            found += len(names)
            _speed_named(graph, Structure(before.job[rank]), names, speed)
        if not found:
            raise ChakraError(f"No operator or kernel matches {text!r}.", "`chakra dump` lists the names.")
    return run


def _speed_named(graph: Graph, measured: Structure, names: set[str], speed: float) -> None:
    # An annotation also holds what other threads do meanwhile, as around backward.
    regions = defaultdict(list)
    for node in graph.nodes:
        if node.on_host and node.name in names:
            regions[None if node.role == ANNOTATION else node.lane].append((node.start, max(node.end, node.start + 1)))
    spans = {lane: Spans(regions[None] + regions.get(lane, [])) for lane in {n.lane for n in graph.nodes if n.on_host}}
    inside = set()
    for node in graph.nodes:
        if node.on_host:
            original = measured.by_id[node.id]
            if (region := spans[node.lane].around(node.start)) and original.duration:
                share = share_before(original, region[1]) / original.duration
                node.duration -= round(node.duration * share * (1 - 1 / speed))
            if region:
                inside.add(node.id)
        elif node.name in names or not inside.isdisjoint(
            [*node.parents, *(e.source for e in node.edges if e.kind == LAUNCH)]
        ):
            if node.comm is not None:
                _speed_transfer(node, speed)
            elif not node.is_filler:
                saved = node.inclusive - round(node.inclusive / speed)
                node.duration, node.inclusive = max(0, node.duration - saved), node.inclusive - saved
