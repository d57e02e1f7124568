"""What each group's calls cost, and who keeps the others waiting."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from chakra_tools.graph.model import Node
from chakra_tools.graph.simulation import Key, Schedule, transfer_of
from chakra_tools.job.view import comm_of
from chakra_tools.replay.settling import Run

_ALONE = "(groups of one)"


@dataclass
class Straggler:
    rank: int
    times_last: int
    others_lose_us: float  # summed over the ranks that wait for it
    waiting_us: float  # what it loses itself
    in_communication: float  # share of its step


@dataclass
class GroupCalls:
    group: str
    description: str
    kind: str
    ranks: int
    calls: int  # this and the next three are means over the ranks that make such calls
    bytes: int
    waiting_us: float
    transfer_us: float
    bus_bandwidth_gbs: float | None


def _waiting(node: Node, rank: int, schedule: Schedule) -> int:
    return schedule.end[rank][node.id] - schedule.start[rank][node.id] - node.duration


def stragglers(run: Run, schedule: Schedule, shares: dict[int, float]) -> list[Straggler]:
    waits: dict[Key, int] = {
        (rank, node.id): _waiting(node, rank, schedule)
        for rank, graph in run.job.items()
        for node in graph.nodes
        if node.comm
    }
    caused: Counter[int] = Counter()
    suffered: Counter[int] = Counter()
    for key, holder in schedule.last_to_arrive.items():
        caused[holder[0]] += waits[key]
        suffered[key[0]] += waits[key]
    last = Counter(rank for rank, _ in set(schedule.last_to_arrive.values()))
    found = [Straggler(rank, last[rank], caused[rank] / 1000, suffered[rank] / 1000, shares[rank]) for rank in run.job]
    return sorted(found, key=lambda one: -one.others_lose_us) if run.meetings else []


def _bus_factor(kind: str, members: int) -> float:
    """Bytes on each link for each byte of a rank's input, as NCCL's benchmarks count them."""
    part = (members - 1) / members if members else 0
    return {"all_reduce": 2 * part, "all_gather": members * part, "reduce_scatter": part, "all_to_all": part}.get(
        kind, 1
    )


def calls_by_group(run: Run, schedule: Schedule) -> list[GroupCalls]:
    found: dict[tuple[str, str], list[tuple[int, Node]]] = defaultdict(list)
    descriptions = {group.name: group.description for graph in run.job.values() for group in graph.info.groups}
    for rank, graph in run.job.items():
        for node in graph.nodes:
            if node.comm is not None:
                alone = len(run.members.get(node.comm.group, ())) == 1
                found[_ALONE if alone else node.comm.group, node.comm.kind].append((rank, node))
    rows = []
    for (group, kind), calls in found.items():
        ranks, members = len({rank for rank, _ in calls}), len(run.members.get(group, ())) or int(group == _ALONE)
        size, transfer = sum(max(0, comm_of(n).bytes) for _, n in calls), sum(transfer_of(n) for _, n in calls)
        waiting = sum(_waiting(node, rank, schedule) for rank, node in calls)
        bandwidth = size * _bus_factor(kind, members) / transfer if transfer and size and members > 1 else None
        rows.append(
            GroupCalls(
                group, descriptions.get(group, ""), kind, members, round(len(calls) / ranks), size // ranks,
                waiting / ranks / 1000, transfer / ranks / 1000, bandwidth,
            )
        )  # fmt: skip
    return sorted(rows, key=lambda row: -row.waiting_us - row.transfer_us)
