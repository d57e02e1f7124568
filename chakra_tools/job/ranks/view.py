"""A job's metadata and comm ops without its nodes, and the check that its ranks are of one run.

The passes across ranks need no more than this view. Ranks of different runs are refused, since their collectives would
pair up and give a meaningless replay.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from msgspec import Struct

from chakra_tools.errors import ChakraError
from chakra_tools.job.comm import CommOp, Groups
from chakra_tools.job.info import Info
from chakra_tools.job.kinds import COLLECTIVE, COLLECTIVE_NAMES, DEFAULT_GROUP, SEND, collective_name
from chakra_tools.records import Group
from chakra_tools.text import ms, rank_list

if TYPE_CHECKING:
    from chakra_tools.job.job import Graphs


CLOCKS_IGNORED = "clocks_ignored"  # the key of the note that lifts the test of times
_MOST_CLOCK_ERROR = 10 * 10**9  # nanoseconds, between hosts
_ADVICE = "Keep the files of one job together, and move the others away."


class RankView(Struct):
    info: Info
    comm_ops: list[CommOp]  # in the order in which they were made


JobView = dict[int, RankView]


def view_of(graphs: Graphs) -> JobView:
    bounds = graphs.comm_ops.node.searchsorted(graphs.nodes.first).tolist()
    return {
        rank: RankView(graphs.infos[index], list(graphs.comm_ops.records[bounds[index] : bounds[index + 1]]))
        for index, rank in enumerate(graphs.ranks)
    }


def world_size(view: JobView) -> int:
    return max([max(view) + 1, *(rank.info.world_size or 0 for rank in view.values())])


def is_folded(view: JobView) -> bool:
    """Tell whether the graphs stand for the ranks that have none, so that nobody waits for those."""
    return next(iter(view.values())).info.account.folded


def adopt_foreign(view: JobView, groups: Groups) -> None:
    """Fill in the comm ops of another tool's graphs, which hold only what the simulator reads."""
    foreign = [rank for rank in view.values() if rank.info.origin is None]
    if not foreign:
        return
    world = tuple(range(world_size(view)))
    listed = {name: tuple(ranks) for name, ranks in groups.items()} | {DEFAULT_GROUP: world}
    for rank in foreign:
        for comm in rank.comm_ops:
            _adopt(comm, len(world))
        names = dict.fromkeys(comm.group for comm in rank.comm_ops)
        rank.info.groups = [Group(name, len(listed.get(name, ())), listed.get(name, ())) for name in names]


def _adopt(comm: CommOp, world: int) -> None:
    simulated = comm.simulated
    comm.bytes = -1 if simulated.comm_size is None else max(0, simulated.comm_size)
    if simulated.type == COLLECTIVE:
        name = collective_name(simulated.comm_type)
        comm.kind = name if name in COLLECTIVE_NAMES else "unknown"
        comm.group = simulated.pg_name or DEFAULT_GROUP
        return
    peer = simulated.comm_dst if simulated.type == SEND else simulated.comm_src
    comm.kind = "send" if simulated.type == SEND else "recv"
    comm.group = DEFAULT_GROUP
    comm.peer = peer if peer is not None and 0 <= peer < world else -1
    comm.channel = simulated.comm_tag or 0


# The check that the ranks are of one run


def refuse_mixed_ranks(view: JobView, where: str) -> None:
    for job in by_job(view):
        if cause := _differing(job) or _apart(job) or _misplaced(job, len(job) < len(view)):
            raise ChakraError(f"The ranks in {where} are not of one job: {cause[0]}.", cause[1])


def by_job(view: JobView) -> list[JobView]:
    """Return the view of each of the jobs that were merged, or else of the only one."""
    jobs: dict[object, JobView] = defaultdict(dict)
    for rank, rank_view in view.items():
        jobs[rank_view.info.account.merged][rank] = rank_view
    return list(jobs.values())


def _misplaced(job: JobView, has_others: bool) -> tuple[str, str] | None:
    merged = next(iter(job.values())).info.account.merged
    if merged is None:
        return (f"rank {rank_list(job)} was not merged with the others", _ADVICE) if has_others else None
    if not merged.first_rank <= min(job) <= max(job) < merged.first_rank + merged.ranks:
        return f"rank {rank_list(job)} is not where `chakra merge` put its job", _ADVICE
    return None


def _differing(view: JobView) -> tuple[str, str] | None:
    descriptions: list[Callable[[Info], Hashable]] = [
        lambda info: "another tool's" if info.origin is None else "written by chakra-tools",
        lambda info: info.world_size and f"of a job of {info.world_size} ranks",
        lambda info: f"predicted for {'; '.join(info.account.changes)}" if info.account.changes else "as measured",
    ]
    for describe in descriptions:
        ranks = defaultdict(list)
        for rank, rank_view in view.items():
            if description := describe(rank_view.info):
                ranks[description].append(rank)
        if len(ranks) > 1:
            return ", and ".join(f"rank {rank_list(same)} is {what}" for what, same in list(ranks.items())[:3]), _ADVICE
    return None


def _apart(view: JobView) -> tuple[str, str] | None:
    """Return a cause and advice if the ranks ran at different times.

    Different step numbers alone prove nothing, since a profiler counts from whenever it was started.
    """
    infos = {rank: rank_view.info for rank, rank_view in view.items()}
    starts = {rank: info.origin for rank, info in infos.items() if info.origin is not None}
    ends = {rank: start + (infos[rank].profiled or 0) for rank, start in starts.items()}
    if len(starts) < 2 or any(info.account.has_note(CLOCKS_IGNORED) for info in infos.values()):
        return None

    early_rank = min(ends, key=ends.__getitem__)
    late_rank = max(starts, key=starts.__getitem__)
    early = infos[early_rank]
    late = infos[late_rank]
    gap = starts[late_rank] - ends[early_rank]
    shorter_window = min(early.profiled or 0, late.profiled or 0)
    barely_overlap = -gap < shorter_window / 2
    if early.steps and late.steps and set(early.steps).isdisjoint(late.steps) and barely_overlap:
        cause = (
            f"rank {early_rank} has step {rank_list(early.steps)}, and rank {late_rank} step {rank_list(late.steps)}"
        )
        return cause, "Give each rank's trace of the same steps."

    share_a_host = bool(early.host_name) and early.host_name == late.host_name
    must_overlap = share_a_host and view[early_rank].comm_ops and view[late_rank].comm_ops
    if gap > (0 if must_overlap else _MOST_CLOCK_ERROR):
        cause = f"they are of different runs, as rank {late_rank} starts {ms(gap)} after rank {early_rank} ends"
        return cause, f"{_ADVICE} If only their clocks differ, convert with --ignore-clocks."
    return None
