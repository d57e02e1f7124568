"""Tell which groups are data parallel, and so which ranks make up each replica."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from chakra_tools.errors import ChakraError
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW, TRANSFER_KINDS
from chakra_tools.model.phases import Phases
from chakra_tools.ranks.view import view_of
from chakra_tools.text import rank_list
from chakra_tools.whatif.common import groups_named

_DATA = re.compile(r"data|(?<![a-z])(fs)?d?dp(?![a-z])|replicate", re.IGNORECASE)
_TENSOR = re.compile(r"tensor|(?<![a-z])tp(?![a-z])", re.IGNORECASE)
_OTHER = re.compile(r"pipe|expert|embed|context|model|(?<![a-z])[pec]p(?![a-z])", re.IGNORECASE)
_LEAST_TENSOR = 256  # bytes; smaller reductions are losses and norms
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
    phases, calls = Phases(job), job.calls
    issued = job.nodes.start[np.where(calls.issuer == NO_ROW, calls.node, calls.issuer)]
    issued_by_rank = np.split(issued, np.searchsorted(calls.node, job.nodes.first[1:-1]))
    for index, one in enumerate(view_of(job).values()):
        trains = len(phases.spans("backward")[index].start) > 0
        in_forward = phases.spans("forward")[index].holds(issued_by_rank[index]).tolist()
        descriptions = {group.name: group.description for group in one.info.groups}
        for call, is_forward in zip(one.calls, in_forward, strict=True):
            if len(job.members.get(call.group, ())) < 2:
                continue
            role = roles[call.group]
            role.description = descriptions.get(call.group, "")
            role.exchanges |= call.kind in ("all_to_all", *TRANSFER_KINDS)
            if call.kind in ("all_reduce", "reduce_scatter") and not 0 <= call.bytes < _LEAST_TENSOR:
                role.reduces_in_forward += is_forward
                role.reduces_gradients |= trains and not is_forward
    return dict(roles)


def data_parallel_peers(job: Job, name: str | None = None) -> dict[int, tuple[int, ...]]:
    """For each rank, the ranks that hold the same part of the model, in the order of their replicas."""
    roles = group_roles(job)
    try:
        found = _data_parallel_groups(roles) if name is None else _named_groups(job, name, roles)
    except ChakraError as error:
        if not any(call.bytes < 0 and call.group in roles for call in job.calls.records):
            raise
        raise ChakraError(error.cause, "The calls' sizes would tell more: trace with record_shapes=True.") from error
    peers: dict[int, tuple[int, ...]] = {}
    for group in sorted(found):
        ranks = tuple(sorted(job.members[group]))
        for rank in ranks:
            if peers.setdefault(rank, ranks) is not ranks and peers[rank] != ranks:
                raise _in_doubt(
                    f"group {group} (ranks {rank_list(ranks)}) and ranks {rank_list(peers[rank])} both reduce gradients"
                )
    if peers.keys() != set(job.ranks) or len({len(ranks) for ranks in peers.values()}) > 1:
        raise _in_doubt(f"groups {', '.join(sorted(found)[:12])} do not share out all the ranks evenly")
    return peers


def _in_doubt(why: str) -> ChakraError:
    return ChakraError(f"Cannot tell which group is data parallel: {why}.", _NAME_IT)


def _usable(roles: dict[str, GroupRole]) -> dict[str, GroupRole]:
    return {group: role for group, role in roles.items() if not role.is_tensor_parallel}


def _data_parallel_groups(roles: dict[str, GroupRole]) -> set[str]:
    usable = _usable(roles)
    described = {group for group, role in usable.items() if _DATA.search(role.description)}
    if found := described or {group for group, role in usable.items() if role.only_reduces_gradients}:
        return found
    if any(role.reduces_gradients or role.exchanges for role in usable.values()):
        raise _in_doubt(
            f"each of {sorted(usable)[:12]} also exchanges data, or is named for another kind of parallelism"
        )
    why = "no group reduces gradients" + (", and a tensor-parallel one is never widened" if usable != roles else "")
    raise ChakraError(
        f"The job has no data-parallel group: {why}.", f"Trace a run with two or more replicas. {_NAME_IT}"
    )


def _named_groups(job: Job, name: str, roles: dict[str, GroupRole]) -> set[str]:
    found, usable = groups_named(job, name), _usable(roles)
    if unfit := sorted(found - usable.keys()):
        why = (
            "is tensor parallel, and is never widened"
            if unfit[0] in roles
            else "has one member, so it has no transfer to go by"
        )
        raise ChakraError(f"Group {unfit[0]} {why}.", "Trace a run with two or more replicas, and name their group.")
    return found | _counterparts(job, found, usable)


def _counterparts(job: Job, named: set[str], usable: dict[str, GroupRole]) -> set[str]:
    """Each other part of the model has a group of its own, with the same spacing between its ranks."""

    def spacing(group: str) -> list[int]:
        return sorted(rank - min(job.members[group]) for rank in job.members[group])

    model, covered = min(named), {rank for group in named for rank in job.members[group]}
    return {
        group
        for group, role in usable.items()
        if spacing(group) == spacing(model) and role.description == usable[model].description
        if covered.isdisjoint(job.members[group])
    }
