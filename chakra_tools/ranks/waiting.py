"""Who waits for whom in each collective and transfer, and when each rank starts."""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple

from chakra_tools.notes import Notes
from chakra_tools.ranks.clocks import clock_offsets
from chakra_tools.ranks.matching import Match, Matches, kind_of
from chakra_tools.ranks.view import JobView, is_folded

_ALL_WAIT = ("all_reduce", "all_gather", "reduce_scatter", "barrier")
_END_TOGETHER = (*_ALL_WAIT, "all_to_all")
Rendezvous = tuple[Match, list[int]]  # the members in order, and how many of them each waits for


class Waiting(NamedTuple):
    rendezvous: list[Rendezvous]
    offsets: dict[int, int]  # when each rank starts, from the first one's start
    clocks: dict[int, int]


def find_waiting(view: JobView, matches: Matches, notes: Notes) -> Waiting:
    collectives = []
    for match in matches.collectives:
        took_part = {rank: comm for rank, comm in match.items() if not comm.is_mark or comm.end > comm.start}
        if len(took_part) > 1 or is_folded(view):
            collectives.append(took_part)
    ending_together = [match for match in collectives if kind_of(match) in _END_TOGETHER]

    if any(rank_view.info.origin is None for rank_view in view.values()):
        text = (
            "these graphs have no shared clock: ranks start together, and a transfer takes its quickest member's time"
        )
        notes.say("guessed", "no_shared_clock", text)
        rendezvous = [(match, [len(match)] * len(match)) for match in ending_together]
        rendezvous += [(match, [1, 2]) for match in matches.transfers]
        return Waiting(rendezvous, offsets=dict.fromkeys(view, 0), clocks=dict.fromkeys(view, 0))

    clocks = clock_offsets(view, ending_together, matches.transfers)
    corrected = [rank for rank, offset in clocks.items() if offset]
    notes.count("repaired", "clocks_corrected", "ranks whose clock was corrected from the collectives", len(corrected))
    offsets = _start_offsets(view, clocks)
    return Waiting([_as_measured(match, offsets) for match in collectives + matches.transfers], offsets, clocks)


def _start_offsets(view: JobView, clocks: dict[int, int]) -> dict[int, int]:
    starts = {rank: (rank_view.info.origin or 0) - clocks[rank] for rank, rank_view in view.items()}
    first = min(starts.values())
    return {rank: start - first for rank, start in starts.items()}


def _as_measured(match: Match, offsets: dict[int, int]) -> tuple[Match, list[int]]:
    """Return the members in order of arrival, and how many each waits for. None waits past its own end."""
    kind = kind_of(match)
    if kind == "send":
        (sender, send), (receiver, receive) = match.items()
        buffered = offsets[sender] + send.end < offsets[receiver] + receive.start
        return match, [1 if buffered else 2, 2]
    members = sorted(match.items(), key=lambda member: offsets[member[0]] + member[1].start)
    if kind in _ALL_WAIT:
        return dict(members), [len(members)] * len(members)
    arrivals = [offsets[rank] + comm.start for rank, comm in members]
    came_in_time = (bisect_right(arrivals, offsets[rank] + comm.end) for rank, comm in members)
    return dict(members), [max(position, count) for position, count in enumerate(came_in_time, 1)]
