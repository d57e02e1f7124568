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

# Measured at the peak of scaling and writing.
_NODE_BYTES = 150
_CALL_BYTES = 1500
_RANK_BYTES = 10_000


def copied_ranks(traced: tuple[int, ...], layout: Layout) -> list[tuple[int, int]]:
    """Return, for each rank of the wider job, the traced rank that it copies and its replica."""
    present = set(traced)
    whole_replicas = set(layout.replica_of.values()) - {
        its_replica for rank, its_replica in layout.replica_of.items() if rank not in present
    }
    if not whole_replicas:
        missing = rank_list(rank for rank, replica in layout.replica_of.items() if not replica and rank not in present)
        raise ChakraError(
            f"Writing the wider job needs the graphs of one whole replica; the first lacks ranks {missing}.",
            "Trace them too, or leave -o out to predict from the ranks that you have.",
        )
    copies_of = {}
    for rank, copies in layout.copies.items():
        original = rank if layout.replica_of[rank] in whole_replicas else layout.peers[rank][min(whole_replicas)]
        copies_of.update({copy: (original, replica) for replica, copy in copies.items()})
    return [copies_of[rank] for rank in range(layout.ranks)]


def add_replicas(graphs: Graphs, members: Members, layout: Layout) -> Graphs:
    """`graphs` must have the wider job's times already. The result is not yet agreed for ASTRA-sim."""
    refuse_too_large(graphs, layout.ranks)
    origins = copied_ranks(graphs.ranks, layout)
    wider = copy_ranks(graphs, np.searchsorted(graphs.ranks, [original for original, _ in origins]))
    rank_playing = {(layout.peers[original][0], replica): rank for rank, (original, replica) in enumerate(origins)}
    for (rank, rank_view), (original, replica) in zip(view_of(wider).items(), origins, strict=True):
        rank_view.info.rank = rank
        rank_view.info.world_size = layout.ranks
        rank_view.info.host_name = ""
        if rank != original:
            note = Note("guessed", f"a copy of rank {original}", key="replica")
            rank_view.info.account.notes = [*rank_view.info.account.notes, note]
        in_this_replica = {
            peer: rank_playing[layout.peers[peer][0], replica] for peer in _neighbours(rank_view, members, layout)
        }
        _regroup(rank_view, members, layout, in_this_replica, "" if rank == original else f" in replica {replica}")
    return wider


def refuse_too_large(graphs: Graphs, ranks: int) -> None:
    for_each = (_NODE_BYTES * len(graphs.nodes) + _CALL_BYTES * len(graphs.comm_ops)) // len(graphs.ranks) + _RANK_BYTES
    if ranks * for_each > (free := available_memory()):
        raise ChakraError(
            f"{ranks:,} graphs would need about {size(ranks * for_each)} of memory, and {size(free)} are free.",
            f"About {free // for_each:,} ranks fit. The prediction alone, without -o, has no such limit.",
        )


def _neighbours(rank_view: RankView, members: Members, layout: Layout) -> set[int]:
    """Return the ranks of its own replica that a rank communicates with."""
    groups = [members.get(group.name, ()) for group in rank_view.info.groups if group.name not in layout.widened]
    return {comm.peer for comm in rank_view.comm_ops if comm.peer >= 0}.union(*groups)


def _regroup(
    rank_view: RankView, members: Members, layout: Layout, in_this_replica: dict[int, int], suffix: str
) -> None:
    """Give a copied rank the groups and the peers of its own replica."""
    names = {}
    groups = []
    for group in rank_view.info.groups:
        if group.name in members:
            name = group.name + ("" if group.name in layout.widened else suffix)
            names[group.name] = name
            ranks = layout.widened.get(group.name) or tuple(in_this_replica[rank] for rank in members[group.name])
            groups.append(Group(name, len(ranks), ranks, group.description))
    rank_view.info.groups = groups
    for comm in rank_view.comm_ops:
        before = len(members.get(comm.group, ()))
        after = len(layout.widened.get(comm.group, ()))
        if after > before and comm.kind in RING_KINDS:
            comm.in_splits = ()
            comm.out_splits = ()
            if comm.bytes > 0:
                comm.bytes = math.ceil(comm.bytes * layout.input_share(comm.kind, comm.group))
        comm.group = names.get(comm.group, comm.group)
        comm.peer = in_this_replica.get(comm.peer, comm.peer)
