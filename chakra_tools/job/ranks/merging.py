"""Put several jobs into one set of graphs, with their ranks and groups numbered apart, and take them apart again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count, groupby

import msgspec
import numpy as np

from chakra_tools.columns import Array
from chakra_tools.hardware.cluster import Cluster
from chakra_tools.job.comm import Groups, Members
from chakra_tools.job.info import Merged
from chakra_tools.job.job import Graphs
from chakra_tools.job.kinds import COLLECTIVE, DEFAULT_GROUP
from chakra_tools.job.ranks.view import RankView, view_of, world_size
from chakra_tools.job.tables_builder import copy_ranks
from chakra_tools.records import Group


def renumbered(jobs: Sequence[tuple[str, Graphs, Members]], cluster: Cluster) -> tuple[list[Graphs], Groups]:
    """Return a copy of each named job that is ready to be joined, and the groups file of them all."""
    sizes = [world_size(view_of(graphs)) for _, graphs, _ in jobs]
    numbers = map(str, count(1))
    groups: Groups = {}
    copies = []
    first = 0
    for index, ((name, graphs, members), size) in enumerate(zip(jobs, sizes, strict=True)):
        copy = _shifted(graphs, np.arange(len(graphs.ranks)), first, sum(sizes))

        # ASTRA-sim's default group would now be all jobs, so each job's own world gets a number too.
        listed = graphs.groups | {DEFAULT_GROUP: list(range(size))}
        number_of: dict[str, str] = {}
        for view in view_of(copy).values():
            info = view.info
            info.account.merged = Merged(name, first, size, info.machine.planned)
            info.machine = info.machine.but(planned=cluster)
            _regroup(view, members, first, lambda group: f"{group}{_suffix(index)}")  # noqa: B023
            for simulated in (comm.simulated for comm in view.comm_ops):
                if simulated.type == COLLECTIVE and simulated.pg_name is not None and size > 1:
                    if simulated.pg_name not in number_of:
                        number_of[simulated.pg_name] = next(numbers)
                    simulated.pg_name = number_of[simulated.pg_name]
        groups |= {new: [first + rank for rank in listed[old]] for old, new in number_of.items() if old in listed}
        copies.append(copy)
        first += size
    return copies, groups


def jobs_in(graphs: Graphs) -> list[tuple[Merged, Graphs]]:
    """Return each of the merged jobs on its own, with its ranks counted from 0."""
    jobs = []
    by_job = groupby(range(len(graphs.ranks)), lambda index: graphs.infos[index].account.merged)
    for number, (merged, indexes) in enumerate(by_job):
        assert merged
        job = replace(_shifted(graphs, np.array(list(indexes)), -merged.first_rank, merged.ranks), groups={})
        for view in view_of(job).values():
            view.info.account.merged = None
            view.info.machine = view.info.machine.but(planned=merged.own_planned)
            _regroup(view, {}, -merged.first_rank, lambda group: group.removesuffix(_suffix(number)))  # noqa: B023
        jobs.append((merged, job))
    return jobs


def _suffix(index: int) -> str:
    return f" of job {index + 1}"


def _shifted(graphs: Graphs, indexes: Array, by: int, world: int) -> Graphs:
    """Return a copy of the ranks at these indexes, with their numbers and their peers' moved."""
    ranks = tuple(graphs.ranks[index] + by for index in indexes.tolist())
    copy = replace(copy_ranks(graphs, indexes), ranks=ranks)
    for rank, info in zip(ranks, copy.infos, strict=True):
        info.rank = rank
        info.world_size = world
    for comm in copy.comm_ops.records:
        comm.peer += by if comm.peer >= 0 else 0
        for end in ("comm_src", "comm_dst"):
            if (peer := getattr(comm.simulated, end)) is not None and peer >= 0:
                setattr(comm.simulated, end, peer + by)
    return copy


def _regroup(view: RankView, members: Members, by: int, renamed: Callable[[str], str]) -> None:
    def moved(group: Group) -> Group:
        ranks = tuple(rank + by for rank in members.get(group.name, group.ranks))
        return msgspec.structs.replace(group, name=renamed(group.name), ranks=ranks)

    view.info.groups = list(map(moved, view.info.groups))
    for comm in view.comm_ops:
        comm.group = comm.group and renamed(comm.group)
