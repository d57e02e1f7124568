"""Share out one rank's step: compute, communication, and idle time by cause. The parts add up to the step."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass

from chakra_tools.graph.model import CPU_DEVICE, STALL, Graph, Node
from chakra_tools.graph.simulation import lead_of
from chakra_tools.graph.structure import Span, Spans
from chakra_tools.traces.events import ANNOTATION
from chakra_tools.whatif.host_syncs import is_host_sync


@dataclass
class RankTime:
    rank: int
    step_us: float
    compute_us: float  # with no communication beside it
    overlapped_comm_us: float
    exposed_comm_us: float
    idle_us: dict[str, float]  # host, after_host_sync, dispatch, unexplained


def is_device_compute(node: Node) -> bool:
    return not (node.on_host or node.comm or node.is_filler or node.device == CPU_DEVICE)


def share_out(rank: int, graph: Graph, starts: dict[int, int], ends: dict[int, int], offset: int) -> RankTime:
    has_device = any(map(is_device_compute, graph.nodes))
    spans: dict[str, list[Span]] = defaultdict(list)
    for node in graph.nodes:
        start, end = starts[node.id], ends[node.id]
        if node.on_host:
            if not has_device and not node.is_filler and node.role != ANNOTATION:  # a CPU job computes on the host
                spans["compute"].append((start, min(end, start + node.inclusive)))
        elif node.role == STALL:
            spans["unexplained"].append((start, end))
        else:
            began = start + lead_of(node)
            spans["dispatch"].append((start, began))
            spans["comm" if node.comm else "compute"].append((began, end))
    compute, comm = Spans(spans["compute"]), Spans(spans["comm"])
    busy = compute.union(comm)
    dispatching = busy.union(Spans(spans["dispatch"]))
    occupied = dispatching.union(Spans(spans["unexplained"]))
    last = max(ends.values())

    # The device had nothing to run. If a sync had just let the host go, that sync had drained it.
    wakes = sorted(starts[node.id] for node in graph.nodes if node.edges and is_host_sync(node))
    drained = 0
    for (_, since), (until, _) in zip([(0, offset), *occupied.items], [*occupied.items, (last, 0)], strict=True):
        place = bisect_left(wakes, since)
        if place < len(wakes) and wakes[place] == since:
            drained += until - since
    overlapped = compute.total() + comm.total() - busy.total()
    idle = {
        "host": last - offset - occupied.total() - drained,
        "after_host_sync": drained,
        "dispatch": dispatching.total() - busy.total(),
        "unexplained": occupied.total() - dispatching.total(),
    }
    return RankTime(
        rank, (last - offset) / 1000, (compute.total() - overlapped) / 1000, overlapped / 1000,
        (comm.total() - overlapped) / 1000, {cause: time / 1000 for cause, time in idle.items()},
    )  # fmt: skip
