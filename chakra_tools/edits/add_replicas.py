"""The graphs of a job with more data-parallel replicas."""

from __future__ import annotations

import math

import numpy as np

from chakra_tools.edits.replica_layout import Layout
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.collective_time import RING_KINDS
from chakra_tools.memory import available_memory
from chakra_tools.model.comm import Members
from chakra_tools.model.copy_ranks import copy_ranks
from chakra_tools.model.job import Graphs
from chakra_tools.notes import Note
from chakra_tools.ranks.view import RankView, view_of
from chakra_tools.records import Group
from chakra_tools.text import rank_list, size

_NODE_BYTES, _CALL_BYTES, _RANK_BYTES = 150, 1500, 10_000  # at the peak of scaling and writing


def copied_ranks(traced: tuple[int, ...], layout: Layout) -> list[tuple[int, int]]:
    """For each rank of the wider job: the traced rank that it copies, and its replica."""
    present = set(traced)
    whole_replicas = set(layout.replica_of.values()) - {
        r for rank, r in layout.replica_of.items() if rank not in present
    }
    if not whole_replicas:
        missing = rank_list(rank for rank, replica in layout.replica_of.items() if not replica and rank not in present)
        raise ChakraError(
            f"Writing the wider job needs the graphs of one whole replica; the first lacks ranks {missing}.",
            "Trace them too, or leave -o out to predict from the ranks that you have.",
        )
    found = {}
    for rank, copies in layout.copies.items():
        model = rank if layout.replica_of[rank] in whole_replicas else layout.peers[rank][min(whole_replicas)]
        found.update({copy: (model, replica) for replica, copy in copies.items()})
    return [found[rank] for rank in range(layout.ranks)]


def add_replicas(graphs: Graphs, members: Members, layout: Layout) -> Graphs:
    """`graphs` have the wider job's times already. The calls of the result are yet to be agreed for ASTRA-sim."""
    refuse_too_large(graphs, layout.ranks)
    origins = copied_ranks(graphs.ranks, layout)
    wider = copy_ranks(graphs, np.searchsorted(graphs.ranks, [model for model, _ in origins]))
    playing = {(layout.peers[model][0], replica): rank for rank, (model, replica) in enumerate(origins)}
    for (rank, one), (model, replica) in zip(view_of(wider).items(), origins, strict=True):
        one.info.rank, one.info.world_size, one.info.host_name = rank, layout.ranks, ""
        if rank != model:
            note = Note("guessed", f"a copy of rank {model}", key="replica")
            one.info.account.notes = [*one.info.account.notes, note]
        here = {peer: playing[layout.peers[peer][0], replica] for peer in _neighbours(one, members, layout)}
        _regroup(one, members, layout, here, "" if rank == model else f" in replica {replica}")
    return wider


def refuse_too_large(graphs: Graphs, ranks: int) -> None:
    for_each = (_NODE_BYTES * len(graphs.nodes) + _CALL_BYTES * len(graphs.comm_ops)) // len(graphs.ranks) + _RANK_BYTES
    if ranks * for_each > (free := available_memory()):
        raise ChakraError(
            f"{ranks:,} graphs would need about {size(ranks * for_each)} of memory, and {size(free)} are free.",
            f"About {free // for_each:,} ranks fit. The prediction alone, without -o, has no such limit.",
        )


def _neighbours(one: RankView, members: Members, layout: Layout) -> set[int]:
    """The ranks of its own replica that it knows of."""
    groups = [members.get(group.name, ()) for group in one.info.groups if group.name not in layout.widened]
    return {comm.peer for comm in one.comm_ops if comm.peer >= 0}.union(*groups)


def _regroup(one: RankView, members: Members, layout: Layout, here: dict[int, int], suffix: str) -> None:
    """Groups within a replica, and peers, become those that are `here`."""
    names, groups = {}, []
    for group in one.info.groups:
        if group.name in members:
            name = names[group.name] = group.name + ("" if group.name in layout.widened else suffix)
            ranks = layout.widened.get(group.name) or tuple(here[rank] for rank in members[group.name])
            groups.append(Group(name, len(ranks), ranks, group.description))
    one.info.groups = groups
    for comm in one.comm_ops:
        before, after = len(members.get(comm.group, ())), len(layout.widened.get(comm.group, ()))
        if after > before and comm.kind in RING_KINDS:
            comm.in_splits = comm.out_splits = ()
            if comm.bytes > 0:
                comm.bytes = math.ceil(comm.bytes * layout.input_share(comm.kind, comm.group))
        comm.group, comm.peer = names.get(comm.group, comm.group), here.get(comm.peer, comm.peer)
