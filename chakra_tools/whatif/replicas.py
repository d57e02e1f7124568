"""Tell which groups are data parallel, and so which ranks make up each replica."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass

from chakra_tools.errors import ChakraError
from chakra_tools.graph.model import TRANSFER_KINDS
from chakra_tools.graph.structure import Spans, Structure
from chakra_tools.replay.settling import Run
from chakra_tools.text import rank_list
from chakra_tools.whatif.hardware import groups_named

_DATA = re.compile(r"data|(?<![a-z])(fs)?d?dp(?![a-z])|replicate", re.IGNORECASE)
_TENSOR = re.compile(r"tensor|(?<![a-z])tp(?![a-z])", re.IGNORECASE)
_OTHER = re.compile(r"pipe|expert|embed|context|model|(?<![a-z])[pec]p(?![a-z])", re.IGNORECASE)
_LEAST_TENSOR = 256  # bytes; smaller reductions are losses and norms
_NAME_IT = "If there is one, name it with --data-parallel-group NAME."


@dataclass
class Role:
    description: str = ""
    reduces_in_forward: int = 0
    reduces_gradients: bool = False
    exchanges: bool = False

    @property
    def is_tensor_parallel(self) -> bool:
        named = bool(_TENSOR.search(self.description))
        return named or (self.reduces_in_forward > 0 and not _DATA.search(self.description))


def group_roles(run: Run) -> dict[str, Role]:
    roles: dict[str, Role] = defaultdict(Role)
    for graph in run.job.values():
        structure = Structure(graph)
        forward, trains = Spans(structure.phase("forward")), bool(structure.phase("backward"))
        descriptions = {group.name: group.description for group in graph.info.groups}
        for node in graph.nodes:
            comm = node.comm
            if comm is None or len(run.members.get(comm.group, ())) < 2:
                continue
            role, call = roles[comm.group], structure.by_id.get(comm.call, node)
            role.description = descriptions.get(comm.group, "")
            role.exchanges |= comm.kind in ("all_to_all", *TRANSFER_KINDS)
            if comm.kind in ("all_reduce", "reduce_scatter") and comm.bytes >= _LEAST_TENSOR:
                role.reduces_in_forward += forward.around(call.start) is not None
                role.reduces_gradients |= trains and forward.around(call.start) is None
    return dict(roles)


def data_parallel_peers(run: Run, name: str | None = None) -> dict[int, tuple[int, ...]]:
    """For each rank, the ranks that hold the same part of the model, in the order of their replicas."""
    roles = group_roles(run)
    usable = {group: role for group, role in roles.items() if not role.is_tensor_parallel}
    if name is None:
        found = {group for group, role in usable.items() if _DATA.search(role.description)} or {
            group
            for group, role in usable.items()
            if role.reduces_gradients and not role.exchanges and not _OTHER.search(role.description)
        }
    else:
        found = groups_named(run, name)
        if unfit := sorted(found - usable.keys()):
            why = (
                "is tensor parallel, and is never widened"
                if unfit[0] in roles
                else "has one member, so it has no transfer to go by"
            )
            raise ChakraError(
                f"Group {unfit[0]} {why}.", "Trace a run with two or more replicas, and name their group."
            )
        found |= _counterparts(run, found, usable)
    if not found and not any(role.reduces_gradients or role.exchanges for role in usable.values()):
        why = "no group reduces gradients" + ", and a tensor-parallel one is never widened" * (usable != roles)
        raise ChakraError(
            f"The job has no data-parallel group: {why}.", f"Trace a run with two or more replicas. {_NAME_IT}"
        )
    if not found:
        why = f"each of {sorted(usable)[:12]} also exchanges data, or is named for another kind of parallelism"
        raise ChakraError(f"Cannot tell which group is data parallel: {why}.", _NAME_IT)
    peers: dict[int, tuple[int, ...]] = {}
    for group in sorted(found):
        ranks = tuple(sorted(run.members[group]))
        for rank in ranks:
            if peers.setdefault(rank, ranks) != ranks:
                why = (
                    f"group {group} (ranks {rank_list(ranks)}) and ranks {rank_list(peers[rank])} both reduce gradients"
                )
                raise ChakraError(f"Cannot tell which group is data parallel: {why}.", _NAME_IT)
    if peers.keys() != run.job.keys() or len({len(ranks) for ranks in peers.values()}) > 1:
        why = f"groups {', '.join(sorted(found)[:12])} do not share out all the ranks evenly"
        raise ChakraError(f"Cannot tell which group is data parallel: {why}.", _NAME_IT)
    return peers


def _counterparts(run: Run, named: set[str], usable: dict[str, Role]) -> set[str]:
    """Each other part of the model has a group of its own, with the same spacing between its ranks."""

    def spacing(group: str) -> list[int]:
        return sorted(rank - min(run.members[group]) for rank in run.members[group])

    model, covered = min(named), {rank for group in named for rank in run.members[group]}
    return {
        group
        for group, role in usable.items()
        if spacing(group) == spacing(model) and role.description == usable[model].description
        if covered.isdisjoint(run.members[group])
    }
