"""The chain of nodes, across ranks, that ends the job."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from chakra_tools.graph.model import Job, Node
from chakra_tools.graph.simulation import Schedule
from chakra_tools.graph.structure import Structure


@dataclass
class Step:
    rank: int
    node: Node
    start: int
    end: int


@dataclass
class PathShare:
    operator: str
    kind: str  # host, compute or communication
    time_us: float
    share: float
    ranks: list[int]


def kind_of(node: Node) -> str:
    return "host" if node.on_host else "communication" if node.comm else "compute"


def critical_path(job: Job, schedule: Schedule) -> list[Step]:
    """Steps touch end to start. A collective's step begins when its last member came, on whose rank it goes on."""
    nodes = {rank: {node.id: node for node in graph.nodes} for rank, graph in job.items()}
    _, rank, at = max((end, rank, node) for rank, ends in schedule.end.items() for node, end in ends.items())
    steps, seen = [], set()
    while (rank, at) not in seen:
        seen.add((rank, at))
        holder = schedule.last_to_arrive.get((rank, at), (rank, at))
        steps.append(Step(rank, nodes[rank][at], schedule.start[holder[0]][holder[1]], schedule.end[rank][at]))
        rank, ends = holder[0], schedule.end[holder[0]]
        at = max(filter(ends.__contains__, nodes[rank][holder[1]].sources()), key=ends.__getitem__, default=-1)
        if at < 0:
            break
    return steps[::-1]


def by_operator(steps: list[Step], structures: dict[int, Structure]) -> list[PathShare]:
    times: dict[tuple[str, str], int] = defaultdict(int)
    ranks = defaultdict(set)
    for step in steps:
        node = step.node
        key = node.comm.kind if node.comm else structures[step.rank].operator_name(node), kind_of(node)
        times[key] += step.end - step.start
        ranks[key].add(step.rank)
    total = sum(times.values()) or 1
    ordered = sorted((key for key in times if times[key]), key=lambda key: -times[key])
    return [PathShare(*key, times[key] / 1000, times[key] / total, sorted(ranks[key])) for key in ordered]
