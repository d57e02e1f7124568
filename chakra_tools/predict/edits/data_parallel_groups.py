"""Tell which groups are data parallel, and so which ranks make up each replica."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chakra_tools.errors import ChakraError
from chakra_tools.job.job import Job
from chakra_tools.job.kinds import ACCUMULATION_RECORD, NO_ROW, TRANSFER_KINDS
from chakra_tools.job.phases import Phases
from chakra_tools.job.ranks.view import view_of, world_size
from chakra_tools.job.structure import nearest
from chakra_tools.notes import Notes
from chakra_tools.predict.edits.selection import groups_named, require_our_graphs
from chakra_tools.text import rank_list

_DATA = re.compile(r"data|(?<![a-z])(fs)?d?dp(?![a-z])|replicate", re.IGNORECASE)
_TENSOR = re.compile(r"tensor|(?<![a-z])tp(?![a-z])", re.IGNORECASE)
_OTHER = re.compile(r"pipe|expert|embed|context|model|(?<![a-z])[pec]p(?![a-z])", re.IGNORECASE)
_WITHIN_A_REPLICA = re.compile(r"^(?!.*(data|dp)).*(context|expert|(?<![a-z])[ec]p(?![a-z]))", re.IGNORECASE)
_LEAST_TENSOR = 256  # bytes; smaller reductions are losses and norms
ADDED_GROUP = "data parallel, added for rank {}"  # the name of each group that `scale` adds
_NAME_IT = "If there is one, name it with --data-parallel-group NAME."


@dataclass
class GroupRole:
    description: str = ""
    reduces_in_forward: int = 0
    reduces_gradients: bool = False
    exchanges: bool = False

    @property
    def is_tensor_parallel(self) -> bool:
        named = bool(_TENSOR.search(self.description))
        return named or (self.reduces_in_forward > 0 and not _DATA.search(self.description))

    @property
    def only_reduces_gradients(self) -> bool:
        return self.reduces_gradients and not self.exchanges and not _OTHER.search(self.description)


def group_roles(job: Job) -> dict[str, GroupRole]:
    roles: dict[str, GroupRole] = defaultdict(GroupRole)
    phases = Phases(job)
    comm_ops = job.comm_ops
    issued = job.nodes.start[np.where(comm_ops.issuer == NO_ROW, comm_ops.node, comm_ops.issuer)]
    bounds = np.searchsorted(comm_ops.node, job.nodes.first[1:-1])
    issued_by_rank = np.split(issued, bounds)
    # Work from before the profile may run beside any phase.
    is_inherited = np.split((comm_ops.issuer == NO_ROW) & (job.steps.of_node[comm_ops.node] == NO_ROW), bounds)
    for index, rank_view in enumerate(view_of(job).values()):
        trains = len(phases.spans("backward")[index].start) > 0
        in_forward = (phases.spans("forward")[index].holds(issued_by_rank[index]) & ~is_inherited[index]).tolist()
        descriptions = {group.name: group.description for group in rank_view.info.groups}
        for comm, is_forward in zip(rank_view.comm_ops, in_forward, strict=True):
            if len(job.members.get(comm.group, ())) < 2:
                continue
            role = roles[comm.group]
            role.description = descriptions.get(comm.group, "")
            role.exchanges |= comm.kind in ("all_to_all", *TRANSFER_KINDS)
            if comm.kind in ("all_reduce", "reduce_scatter") and not 0 <= comm.bytes < _LEAST_TENSOR:
                if is_forward:
                    role.reduces_in_forward += 1
                elif trains:
                    role.reduces_gradients = True
    return dict(roles)


class Replicas(NamedTuple):
    peers: dict[int, tuple[int, ...]]  # for each rank: those that hold the same part of the model, by replica
    tensor_parallel: set[str]  # groups that must stay within a replica
    lacks_all_reduce: bool = False  # the job is one replica that trains, so further ones must reduce its gradients


def find_replicas(job: Job, name: str | None, notes: Notes) -> Replicas:
    require_our_graphs(job, "chakra scale")
    roles = group_roles(job)
    world = world_size(view_of(job))
    trains = Phases(job).exists("backward")
    if name is None and _is_one_replica(job, roles, world, trains):
        what = "gain an all-reduce of the gradients" if trains else "do not communicate, as it has no backward pass"
        notes.say(
            "inferred", "one_replica", f"the job has no data-parallel group, so it is one replica; replicas {what}"
        )
        return Replicas({rank: (rank,) for rank in range(world)}, set(), lacks_all_reduce=trains)
    try:
        data_parallel = _data_parallel_groups(roles) if name is None else _named_groups(job, name, roles, notes)
    except ChakraError as error:
        if not any(comm.bytes < 0 and comm.group in roles for comm in job.comm_ops.records):
            raise
        advice = f"{error.advice} The collectives' sizes would tell more: trace with record_shapes=True."
        raise ChakraError(error.cause, advice) from error
    inner = {group for group, role in roles.items() if _WITHIN_A_REPLICA.search(role.description)} - data_parallel
    peers: dict[int, tuple[int, ...]] = {}
    for group, ranks in _holding_the_same(job, data_parallel, inner, world):
        for rank in ranks:
            if peers.setdefault(rank, ranks) is not ranks and peers[rank] != ranks:
                why = (
                    f"group {group} (ranks {rank_list(ranks)}) and ranks {rank_list(peers[rank])} both reduce gradients"
                )
                raise _ambiguous(why, name)
    if len(job.ranks) < world:
        peers = _spaced_alike(next(iter(peers.values())), world) | peers
        text = "the ranks that were not traced are taken to be like the traced ones; a slower one would set the pace"
        notes.say("guessed", "ranks_alike", text)
    parts = set(peers.values())
    if peers.keys() != set(range(world)) or len(set(map(len, parts))) > 1 or sum(map(len, parts)) != world:
        raise _ambiguous(f"groups {', '.join(sorted(data_parallel)[:12])} do not share out all the ranks evenly", name)
    return Replicas(peers, {group for group, role in roles.items() if role.is_tensor_parallel} - data_parallel)


def _holding_the_same(
    job: Job, data_parallel: set[str], inner: set[str], world: int
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield each data-parallel group with the sets of its ranks that play the same part.

    Such a group also spans the ranks of a context- or expert-parallel one, which must stay in one replica.
    """
    meshes = {}
    for group in sorted(inner):
        ranks = tuple(sorted(job.members[group]))
        if (spacing := (ranks[1] - ranks[0], len(ranks))) not in meshes:
            meshes[spacing] = _spaced_alike(ranks, world)
        if meshes[spacing].get(ranks[0]) != ranks:
            raise _ambiguous(f"group {group} (ranks {rank_list(ranks)}) is no part of a regular mesh")
    block = math.lcm(*(stride * size for stride, size in meshes))  # of ranks that those groups join
    for group in sorted(data_parallel):
        by_part = defaultdict(list)
        for rank in sorted(job.members[group]):
            by_part[rank % block].append(rank)
        if any(len(ranks) == 1 for ranks in by_part.values()):
            cause = f"The job is one replica, whose context- or expert-parallel ranks fill data-parallel group {group}."
            raise ChakraError(cause, "Scale a job with two replicas or more, or give `chakra plan` the new --ranks.")
        yield from ((group, tuple(ranks)) for ranks in by_part.values())


def _is_one_replica(job: Job, roles: dict[str, GroupRole], world: int, trains: bool) -> bool:
    """Tell whether the job surely has no data-parallel group."""
    if any(_DATA.search(role.description) for role in roles.values()):
        return False
    if not trains:
        return True
    may_be_data_parallel = (
        role.reduces_gradients and not role.is_tensor_parallel and not _OTHER.search(role.description)
        for role in roles.values()
    )
    if any(may_be_data_parallel) or any(comm.group not in job.members for comm in job.comm_ops.records):
        return False
    in_a_hook = job.nodes.names_where(lambda name: ACCUMULATION_RECORD in name)
    issuers = np.where(job.comm_ops.issuer == NO_ROW, job.comm_ops.node, job.comm_ops.issuer)
    issuers = issuers[job.comm_ops.where(lambda comm: comm.group in roles)]
    if (nearest(job.nodes.parent, issuers, lambda rows: in_a_hook[job.nodes.name[rows]]) != NO_ROW).any():
        return False

    # Ranks that never talk to each other may be replicas in a step that only accumulates gradients.
    parties = [{rank, comm.peer} for rank, view in view_of(job).items() for comm in view.comm_ops if comm.peer >= 0]
    parties += [set(job.members[group]) for group in roles if not roles[group].exchanges or not parties]
    joined = {job.ranks[0]}
    while new := set().union(*(party for party in parties if party & joined)) - joined:
        joined |= new
    return job.infos[0].account.folded or len(joined) == world


def _spaced_alike(group: tuple[int, ...], world: int) -> dict[int, tuple[int, ...]]:
    """Return the group of each rank in a regular mesh, given one of its groups."""
    stride = group[1] - group[0]
    span = stride * len(group)
    groups = (tuple(range(first, first + span, stride)) for first in range(world) if first % span < stride)
    return {rank: ranks for ranks in groups for rank in ranks}


def _ambiguous(why: str, named: str | None = None) -> ChakraError:
    advice = _NAME_IT if named is None else "Name a group that has one rank of each replica."
    return ChakraError(f"Cannot tell which group is data parallel: {why}.", advice)


def _usable(roles: dict[str, GroupRole]) -> dict[str, GroupRole]:
    return {group: role for group, role in roles.items() if not role.is_tensor_parallel}


def _data_parallel_groups(roles: dict[str, GroupRole]) -> set[str]:
    usable = _usable(roles)
    described = {group for group, role in usable.items() if _DATA.search(role.description)}
    if data_parallel := described or {group for group, role in usable.items() if role.only_reduces_gradients}:
        return data_parallel
    if any(role.reduces_gradients or role.exchanges for role in usable.values()):
        raise _ambiguous(
            f"each of {sorted(usable)[:12]} also exchanges data, or is named for another kind of parallelism"
        )
    why = "no group reduces gradients" + (
        f", and group {min(roles.keys() - usable.keys())} looks tensor parallel" if usable != roles else ""
    )
    advice = "Trace a run with two or more replicas." + (f" {_NAME_IT}" if roles else "")
    raise ChakraError(f"The job has no data-parallel group: {why}.", advice)


def _named_groups(job: Job, name: str, roles: dict[str, GroupRole], notes: Notes) -> set[str]:
    """Return the named groups and their counterparts. The user is believed, even against the evidence."""
    named = groups_named(job, name)
    if unfit := sorted(named - roles.keys()):
        why = "has one member, so it has no transfer to go by" if unfit[0] in job.members else "has unknown members"
        raise ChakraError(f"Group {unfit[0]} {why}.", "Trace a run with two or more replicas, and name their group.")
    for group in sorted(named):
        if roles[group].is_tensor_parallel:
            text = (
                f"group {group} looks tensor parallel; if it is, more members would share its work, and this is wrong"
            )
            notes.say("warning", "looks_tensor_parallel", text)
    is_tensor_parallel = roles[min(named)].is_tensor_parallel
    return named | _counterparts(
        job,
        named,
        {name_of_group: role for name_of_group, role in roles.items() if role.is_tensor_parallel == is_tensor_parallel},
    )


def _counterparts(job: Job, named: set[str], usable: dict[str, GroupRole]) -> set[str]:
    """Return the same group for each other part of the model: it has the same spacing between its ranks."""

    def spacing(group: str) -> list[int]:
        return sorted(rank - min(job.members[group]) for rank in job.members[group])

    example = min(named)
    covered = {rank for group in named for rank in job.members[group]}
    return {
        group
        for group, role in usable.items()
        if spacing(group) == spacing(example) and role.description == usable[example].description
        if covered.isdisjoint(job.members[group])
    }
