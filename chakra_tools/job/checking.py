"""Find all that would make ASTRA-sim abort, hang or skip part of a job."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.graph.checks import Finding, about, collective_name, rank_faults, valid_group_name
from chakra_tools.graph.lowering import DEFAULT_GROUP
from chakra_tools.graph.model import BROADCAST, COLLECTIVE, COMM_TYPES, SEND, Groups, Job, Node
from chakra_tools.graph.reader import read_graph
from chakra_tools.graph.simulation import Key, Meeting, Schedule, simulate, slot_of
from chakra_tools.job.store import find_graphs, groups_of, groups_path
from chakra_tools.job.view import comm_of
from chakra_tools.memory import collector_paused
from chakra_tools.text import ms, rank_list, short

_NETWORK_SLOWDOWNS = (1, 0.01, 100)
_WIDE = 4000  # ready nodes; ASTRA-sim scans them all at every step
_BLOCKING = ("no_nodes", "duplicate_id", "dangling_edge", "cycle", "unreadable")


@dataclass
class CheckResult:
    ok: bool
    ranks: int
    faults: list[Finding]
    warnings: list[Finding]


def check_job(prefix: PathLike, *, groups: PathLike | None = None) -> CheckResult:
    """Check PREFIX.<rank>.et, from any tool, against ASTRA-sim's rules."""
    job: Job = {}
    faults = []
    paths = find_graphs(prefix)
    with collector_paused():
        for rank, path in paths.items():
            try:
                job[rank] = read_graph(path, details=False)
            except ChakraError as error:
                faults.append(Finding("unreadable", str(error), rank))
                continue
            with open(path, "rb") as stream:
                if path.suffix == ".gz" or stream.read(2) == b"\x1f\x8b":
                    faults.append(Finding("gzipped", f"{path} is gzipped; ASTRA-sim reads only plain files", rank))
        listed = groups_of(prefix, groups)
        result = check_graphs(job, listed, faults)
    groups_file = Path(groups or groups_path(prefix))
    if listed and "empty" in str(groups_file):  # a relative path can avoid a folder's name, but not the file's
        ignored = Finding(
            "groups_ignored", f'ASTRA-sim ignores a groups file whose path contains "empty": {groups_file}'
        )
        (result.faults if "empty" in groups_file.name else result.warnings).append(ignored)
        result.ok = not result.faults
    result.ranks = len(paths)
    return result


def check_graphs(job: Job, groups: Groups, known: list[Finding] | None = None) -> CheckResult:
    faults = list(known or ())
    for rank, graph in job.items():
        faults += rank_faults(rank, graph)
    present = job.keys() | {fault.rank for fault in faults if fault.rank is not None}
    world = max([2, max(present) + 1, *(graph.info.world_size or 0 for graph in job.values())])
    if missing := set(range(world)) - present:
        faults.append(
            Finding("missing_ranks", f"no graph of rank {rank_list(missing)}; ASTRA-sim needs all, and at least two")
        )
    faults += _groups_file_faults(groups, world)
    warnings: list[Finding] = []
    if not any(fault.code in _BLOCKING for fault in faults):
        alone = simulate(job, [], slots=True, duration=_astra_duration)
        warnings += _slot_warnings(job, alone)
        across, meetings = _meet(job, groups, alone, world)
        faults += across or ([] if missing else _deadlocks(job, meetings))
    return CheckResult(not faults, len(job), faults, warnings)


def _astra_duration(node: Node) -> int:
    return max(1, node.duration)


def _groups_file_faults(groups: Groups, world: int) -> Iterator[Finding]:
    for name, ranks in groups.items():
        if not name or not valid_group_name(name):
            yield Finding("bad_group_name", f"the groups file has the name {name!r}; ASTRA-sim needs a 32-bit number")
        if max(ranks, default=0) >= world:
            yield Finding("bad_group", f"group {name} lists rank {max(ranks)}, and the job has {world} ranks")


def _slot_warnings(job: Job, slotted: Schedule) -> Iterator[Finding]:
    free = simulate(job, [], duration=_astra_duration)
    for rank, graph in job.items():
        with_slots, without = (max(schedule.end[rank].values()) for schedule in (slotted, free))
        if with_slots > without * 1.01:
            text = (
                f"ASTRA-sim runs one host, one compute and one communication node at a time; that serialises "
                f"{ms(with_slots - without)} of overlap ({with_slots / without - 1:+.1%})"
            )
            yield Finding("serialised_overlap", text, rank)
        if (widest := max(Counter(free.start[rank].values()).values())) > _WIDE:
            yield Finding("wide", f"{widest:,} nodes are ready at once, which takes ASTRA-sim quadratic time", rank)
        if lonely := [node for node in graph.nodes if slot_of(node) == "compute" and not node.tensor_size]:
            text = f"{len(lonely):,} device compute nodes have no tensor_size, so roofline mode would fail or skip them"
            yield Finding("no_roofline", text, rank, lonely[0].id)


def _meet(job: Job, groups: Groups, alone: Schedule, world: int) -> tuple[list[Finding], list[Meeting]]:
    """Match calls as ASTRA-sim does: by their turn in a group, and by route, tag and size."""
    in_group: dict[str, dict[int, list[Node]]] = defaultdict(lambda: defaultdict(list))
    on_route: dict[tuple[int | None, ...], dict[int, list[tuple[int, Node]]]] = defaultdict(lambda: defaultdict(list))
    faults, meetings = [], []
    for rank, graph in job.items():
        for node in sorted((n for n in graph.nodes if n.type in COMM_TYPES), key=lambda n: alone.start[rank][n.id]):
            comm = comm_of(node)
            if node.type != COLLECTIVE:
                ends = (rank, comm.comm_dst) if node.type == SEND else (comm.comm_src, rank)
                on_route[(*ends, comm.comm_tag, comm.comm_size)][node.type].append((rank, node))
            elif comm.comm_type != BROADCAST:
                in_group[comm.pg_name or DEFAULT_GROUP][rank].append(node)
            elif (comm.pg_name or DEFAULT_GROUP) not in (DEFAULT_GROUP, *groups):
                faults.append(
                    about(rank, node, "undefined_group", f"uses group {comm.pg_name}, which is not in the groups file")
                )
    if DEFAULT_GROUP in in_group and len(in_group) > 1:
        rank, nodes = next(iter(in_group[DEFAULT_GROUP].items()))
        text = (
            "uses the default group beside listed groups, on which ASTRA-sim hangs: list the world under another number"
        )
        faults.append(about(rank, nodes[0], "default_group_mixed", text))
    for name, calls in in_group.items():
        members = list(range(world)) if name == DEFAULT_GROUP else groups.get(name)
        faults += _collective_faults(name, members, calls, job)
        for turn in zip(*calls.values(), strict=False):
            meetings.append(
                Meeting([(rank, n.id) for rank, n in zip(calls, turn, strict=True)], [len(turn)] * len(turn))
            )
    for (source, destination, tag, size), sides in on_route.items():
        sends, receives = sides[SEND], sides[SEND + 1]
        meetings += [Meeting([(a, s.id), (b, r.id)], [1, 2]) for (a, s), (b, r) in zip(sends, receives, strict=False)]
        for rank, node in sends[len(receives) :] + receives[len(sends) :]:
            peer = destination if node.type == SEND else source
            if peer in job or peer is None or peer not in range(world):
                text = f"has no other side (from rank {source} to rank {destination}, tag {tag}, {size} bytes)"
                faults.append(about(rank, node, "unmatched_transfer", text))
    return faults, meetings


def _collective_faults(
    name: str, members: list[int] | None, calls: dict[int, list[Node]], job: Job
) -> Iterator[Finding]:
    first_rank, first = next((rank, nodes[0]) for rank, nodes in calls.items())
    if members is None:
        yield about(first_rank, first, "undefined_group", f"uses group {name}, which is not in the groups file")
        return
    if len(members) < 2:
        yield about(first_rank, first, "group_of_one", f"uses group {name}, which has one member; ASTRA-sim hangs")
    for rank in calls.keys() - set(members):
        yield about(rank, calls[rank][0], "not_a_member", f"uses group {name}, which lacks this rank")
    longest = max(calls, key=lambda rank: len(calls[rank]))
    for rank in (rank for rank in members if rank in job):
        own = calls.get(rank, [])
        for turn, (node, other) in enumerate(zip(own, calls[longest], strict=False), 1):
            if _call(node) != _call(other):
                theirs = f"{_call(other)} on rank {longest} (node {other.id})"
                text = f"is collective {turn} of group {name}: {_call(node)} here, but {theirs}"
                yield about(rank, node, "collectives_disagree", f"{text}; ASTRA-sim deadlocks")
                break
        else:
            if len(own) < len(calls[longest]):
                text = f"is collective {len(own) + 1} of group {name}; it waits forever, as rank {rank} has {len(own)}"
                yield about(longest, calls[longest][len(own)], "unmatched_collective", text)


def _call(node: Node) -> str:
    return f"{collective_name(comm_of(node).comm_type)} of {comm_of(node).comm_size} bytes"


def _deadlocks(job: Job, meetings: list[Meeting]) -> list[Finding]:
    """The order in which a rank reaches its calls can change with the bandwidth, so try three."""
    for slowdown in _NETWORK_SLOWDOWNS if meetings else ():

        def duration(node: Node, slowdown: float = slowdown) -> int:
            return max(1, round(node.duration * slowdown) if node.type in COMM_TYPES else node.duration)

        schedule = simulate(job, meetings, slots=True, duration=duration)
        if stuck := sum(len(graph.nodes) - len(schedule.end[rank]) for rank, graph in job.items()):
            (rank, node), story = _who_waits(job, meetings, schedule)
            when = "" if slowdown == 1 else f" when communication takes {slowdown} times as long"
            return [Finding("deadlock", f"deadlock{when}; {stuck:,} nodes never end:\n{story}", rank, node)]
    return []


def _who_waits(job: Job, meetings: list[Meeting], schedule: Schedule) -> tuple[Key, str]:
    nodes = {(rank, node.id): node for rank, graph in job.items() for node in graph.nodes}
    meeting_of = {key: meeting for meeting in meetings for key in meeting.members}
    held = [key for key in meeting_of if key[1] in schedule.start[key[0]] and key[1] not in schedule.end[key[0]]]
    in_slot = {key[0]: key for key in held if slot_of(nodes[key])}

    def blocker(key: Key) -> tuple[Key, str]:
        """The started call that keeps this node from starting."""
        rank, why = key[0], "the communication slot is held by"
        while key[1] not in schedule.start[rank]:
            source = next((s for s in nodes[key].sources(with_order=True) if s not in schedule.end[rank]), None)
            key, why = (
                (in_slot[rank], "the communication slot is held by")
                if source is None
                else ((rank, source), "it depends on")
            )
        return key, why

    lines: dict[Key, str] = {}
    key = held[0]
    while key not in lines:
        absent = next(other for other in meeting_of[key].members if other[1] not in schedule.start[other[0]])
        following, why = blocker(absent)
        lines[key] = (
            f"  rank {key[0]} node {key[1]} ({short(nodes[key].name, 30)!r}) waits for "
            f"rank {absent[0]} node {absent[1]}, which cannot start: {why} node {following[1]}"
        )
        key = following
    return key, "\n".join(list(lines.values())[list(lines).index(key) :])
