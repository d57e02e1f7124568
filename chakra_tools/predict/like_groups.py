"""Find the groups that run the same collectives at the same time, since they load the switches together.

One of them then stands for all, which keeps a large job cheap. Groups of ranks that were not traced join their like.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.job.job import Job

_MOST_APART = 0.25  # of their transfers' time; groups that are further apart share links only while they overlap


class Party(NamedTuple):
    """The ranks of a collective, or the sender and the receiver of a transfer."""

    ranks: tuple[int, ...]
    is_transfer: bool

    @property
    def senders(self) -> tuple[int, ...]:
        return self.ranks[:1] if self.is_transfer else self.ranks


class LikeGroups(NamedTuple):
    traced: list[Party]
    groups: list[tuple[int, ...]]  # the ranks of those, and of the ones that were not traced
    rows: Array  # the comm ops of the first one, on one of its ranks


class _Cluster(NamedTuple):
    """Like parties, while they are being gathered."""

    parties: list[Party]
    senders: set[int]
    rows: Array  # the first one's comm ops


def like_groups(job: Job, parties: list[Party], class_index: Array, transfer: Array, world: int) -> list[LikeGroups]:
    """Return the parties in sets of like ones. `parties` has one for each class of comm ops."""
    records = job.comm_ops.records
    rank_index = job.nodes.rank_index(job.comm_ops.node)
    ends = job.offsets[rank_index] + job.nodes.end(job.comm_ops.node)
    number_of: dict[Party, int] = {}
    party_number = np.array([number_of.setdefault(party, len(number_of)) for party in parties], int)[class_index]
    order = np.argsort(party_number, kind="stable")
    rows_by_party = np.split(order, np.flatnonzero(np.diff(party_number[order])) + 1)

    by_program: dict[object, list[_Cluster]] = defaultdict(list)
    for party, rows in zip(number_of, rows_by_party, strict=False):
        rows = rows[rank_index[rows] == rank_index[rows[0]]]
        program = len(party.ranks), tuple((records[row].kind, records[row].bytes) for row in rows.tolist())
        for cluster in by_program[program]:
            lengths = transfer[cluster.rows]
            apart = np.minimum(np.abs(ends[rows] - ends[cluster.rows]), lengths)
            if apart.sum() <= _MOST_APART * lengths.sum() and cluster.senders.isdisjoint(party.senders):
                cluster.parties.append(party)
                cluster.senders.update(party.senders)
                break
        else:
            by_program[program].append(_Cluster([party], set(party.senders), rows))

    copies = _untraced_copies(job.ranks, list(number_of), world)
    return [
        LikeGroups(
            cluster.parties,
            [group for party in cluster.parties for group in (party.ranks, *copies[party])],
            cluster.rows,
        )
        for clusters in by_program.values()
        for cluster in clusters
    ]


def _untraced_copies(traced: tuple[int, ...], parties: list[Party], world: int) -> dict[Party, list[tuple[int, ...]]]:
    """Return the groups that each party stands for. A rank without a graph does as the last one before it that has."""
    copies: dict[Party, list[tuple[int, ...]]] = defaultdict(list)
    if len(traced) == world:
        return copies
    next_traced = dict(zip(traced, (*traced[1:], world), strict=True))
    taken: dict[object, set[int]] = defaultdict(set)
    shapes = [(party.is_transfer, tuple(rank - party.ranks[0] for rank in party.ranks)) for party in parties]
    for party, shape in zip(parties, shapes, strict=True):
        taken[shape].update(party.senders)
    for party, shape in zip(parties, shapes, strict=True):
        own = next((rank for rank in party.ranks if rank in next_traced), None)
        if own is None:
            continue
        senders = taken[shape]
        backwards = range(-1, -min(own, *party.ranks) - 1, -1) if own == traced[0] else ()
        for shift in (*range(1, min(next_traced[own] - own, world - max(party.ranks))), *backwards):
            if senders.isdisjoint(rank + shift for rank in party.senders):
                senders.update(rank + shift for rank in party.senders)
                copies[party].append(tuple(rank + shift for rank in party.ranks))
    return copies
