"""Split each communication node's measured time into waiting, which a replay lets arise, and transfer."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.graph.checks import rank_faults
from chakra_tools.graph.lowering import MODELLED
from chakra_tools.graph.model import MARK, Groups, Job, Node
from chakra_tools.graph.simulation import Key, Lags, Meeting
from chakra_tools.graph.timing import topological
from chakra_tools.job.matching import Party, match_calls
from chakra_tools.job.membership import Members, resolve_groups
from chakra_tools.job.store import groups_of, read_job
from chakra_tools.job.view import JobView, adopt_foreign, comm_of, view_of
from chakra_tools.notes import Notes
from chakra_tools.replay.clocks import clock_offsets

_ALL_WAIT = ("all_reduce", "all_gather", "reduce_scatter", "barrier")
_UNPLAYABLE = ("no_nodes", "duplicate_id", "dangling_edge", "cycle")


@dataclass
class Run:
    """A job's graphs with the waiting taken out of their communication. What-ifs map one to another."""

    job: Job
    meetings: list[Meeting]
    members: Members
    offsets: dict[int, int]  # when each rank starts, from the first
    clock_offsets: dict[int, int] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)
    lags: dict[int, dict[int, Lags]] = field(default_factory=dict)  # by rank and node, once delays are taken out


def load_run(prefix: PathLike, groups: PathLike | None = None, details: bool = False) -> Run:
    job = read_job(prefix, details)
    for rank, graph in job.items():
        if not _in_order(graph.nodes):
            if fault := next((f for f in rank_faults(rank, graph) if f.code in _UNPLAYABLE), None):
                raise ChakraError(f"{prefix} cannot be replayed: {fault}.", "Mend it with `chakra repair`.")
            graph.nodes = topological(graph.nodes)
    return settle(job, groups_of(prefix, groups))


def _in_order(nodes: list[Node]) -> bool:
    seen: set[int] = set()
    for node in nodes:
        if node.id in seen or not seen.issuperset(node.sources() if node.edges else node.after + node.parents):
            return False
        seen.add(node.id)
    return bool(nodes)


def settle(job: Job, groups: Groups) -> Run:
    view, notes = view_of(job), Notes()
    adopt_foreign(view, groups)
    members = resolve_groups(view, groups, notes)
    matches = match_calls(view, members)
    notes.count("warning", "calls whose peers were not traced, and keep their measured time", len(matches.untraced))
    notes.count(
        "warning", "calls whose other side is not in the window, and keep their measured time", len(matches.unmatched)
    )
    timed = all(graph.info.origin is not None for graph in job.values())
    parties = [{r: n for r, n in party.items() if n.role != MARK or n.inclusive} for party in matches.collectives]
    parties = [party for party in parties if len(party) > 1]
    run = Run(job, [], members, dict.fromkeys(job, 0), dict.fromkeys(job, 0), notes)
    if timed:
        run.clock_offsets = clock_offsets(
            view, [p for p in parties if _kind(p) in (*_ALL_WAIT, "all_to_all")], matches.transfers
        )
        starts = {rank: (graph.info.origin or 0) - run.clock_offsets[rank] for rank, graph in job.items()}
        first = min(starts.values())
        run.offsets = {rank: start - first for rank, start in starts.items()}
        notes.count(
            "repaired",
            "ranks whose clock was corrected from the collectives",
            sum(map(bool, run.clock_offsets.values())),
        )
        _take_out_waiting(run, view, parties + matches.transfers)
    else:
        notes.say(
            "guessed",
            "these graphs have no shared clock: ranks start together, and a transfer takes its quickest member's time",
        )
        _take_quickest(run, view, [party for party in parties if _kind(party) in MODELLED], matches.transfers)
    return run


def _kind(party: Party) -> str:
    return comm_of(next(iter(party.values()))).kind


def _take_out_waiting(run: Run, view: JobView, parties: list[Party]) -> None:
    last_arrival: dict[Key, int] = defaultdict(int)  # by batch, since its one kernel waits for all its peers
    for party in parties:
        kind = _kind(party)
        members = list(party.items())
        if kind != "send":
            members.sort(key=lambda member: run.offsets[member[0]] + member[1].start)
        arrivals = [run.offsets[rank] + node.start for rank, node in members]
        meeting = Meeting([(rank, node.id) for rank, node in members], [])
        for place, (rank, node) in enumerate(members):
            end = run.offsets[rank] + node.end
            if kind in _ALL_WAIT or comm_of(node).kind == "recv":
                needs = len(members)
            elif kind == "send":  # one that ended before its receiver came was buffered
                needs = 2 if arrivals[1] <= end else 1
            else:
                needs = max(place + 1, bisect_right(arrivals, end))
            meeting.needs.append(needs)
            key = rank, comm_of(node).batch or node.id
            last_arrival[key] = max(last_arrival[key], arrivals[needs - 1], arrivals[0])
        run.meetings.append(meeting)
    for rank, one in view.items():
        leads = {node.id: max(0, node.duration - node.inclusive) for node in one.nodes}
        for node, comm in one.calls():
            waited = last_arrival.get((rank, comm.batch or node.id), 0) - run.offsets[rank] - node.start
            measured = node.inclusive if comm.batch else min(node.inclusive, node.duration)
            comm.transfer = max(0, measured - max(0, waited))
            node.duration = leads.get(comm.batch or node.id, 0) + comm.transfer


def _take_quickest(run: Run, view: JobView, collectives: list[Party], transfers: list[Party]) -> None:
    for party in collectives + transfers:
        needs = [1, 2] if _kind(party) == "send" else [len(party)] * len(party)
        run.meetings.append(Meeting([(rank, node.id) for rank, node in party.items()], needs))
        quickest = min(node.duration for node in party.values())
        for node in party.values():
            node.duration = quickest
    for one in view.values():
        for node, comm in one.calls():
            comm.transfer = node.duration
