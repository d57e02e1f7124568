"""Make one job of its ranks' graphs: groups, collectives, the hosts' clocks, and who waits for whom."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from statistics import median
from typing import NamedTuple

import numpy as np

from chakra_tools.job.job import Graphs, Job, validate
from chakra_tools.job.ranks.matching import Match, Matches, kind_of
from chakra_tools.job.ranks.unrecorded import groups_and_matches
from chakra_tools.job.ranks.view import JobView, adopt_foreign, by_job, is_folded, view_of
from chakra_tools.job.stalls import note_stalls
from chakra_tools.job.steps import find_steps
from chakra_tools.job.tables import Collectives
from chakra_tools.notes import Notes

_NOISE = 20_000  # nanoseconds; a smaller offset cannot be told from a collective's own spread
_SAMPLES = 256
Clock = str | int  # a host's name, or a rank whose host is unknown

_ALL_WAIT = ("all_reduce", "all_gather", "reduce_scatter", "barrier")
_END_TOGETHER = (*_ALL_WAIT, "all_to_all")
Rendezvous = tuple[Match, list[int]]  # the members in order, and how many of them each waits for


def clock_offsets(view: JobView, collectives: list[Match], transfers: list[Match]) -> dict[int, int]:
    """Return what to subtract from each rank's times. In `collectives`, all members must end together."""
    clock_of: dict[int, Clock] = {rank: rank_view.info.host_name or rank for rank, rank_view in view.items()}
    by_collectives = _pairwise_offsets(view, clock_of, collectives, end_together=True)
    by_transfers = _pairwise_offsets(view, clock_of, transfers, end_together=False)

    # Walk from clock to clock. Transfers are used only to reach a clock that no collective links to.
    offsets: dict[Clock, int] = {}
    for root in clock_of.values():
        over_collectives = [(root, 0)]
        over_transfers: list[tuple[Clock, int]] = []
        while over_collectives or over_transfers:
            clock, offset = (over_collectives or over_transfers).pop()
            if clock not in offsets:
                offsets[clock] = offset
                over_collectives += [(other, offset + ahead) for other, ahead in by_collectives[clock].items()]
                over_transfers += [(other, offset + ahead) for other, ahead in by_transfers[clock].items()]
    return {rank: offsets[clock_of[rank]] for rank in view}


class _ClockSample(NamedTuple):
    """What one collective shows of how far a clock is ahead of another."""

    end_lag: int
    least: int  # the offsets between these two keep cause before effect
    most: int


def _pairwise_offsets(
    view: JobView, clock_of: dict[int, Clock], matches: list[Match], end_together: bool
) -> dict[Clock, dict[Clock, int]]:
    """Return, for each two clocks that share a match, how far the second is ahead of the first."""
    origin = {rank: rank_view.info.origin or 0 for rank, rank_view in view.items()}
    samples: dict[tuple[Clock, Clock], list[_ClockSample]] = defaultdict(list)
    for match in matches:
        (first_rank, first), *others = match.items()
        for rank, other in others:
            clocks = (clock_of[first_rank], clock_of[rank])
            if clocks[0] == clocks[1] or len(samples[clocks]) >= _SAMPLES:
                continue
            origins_apart = origin[rank] - origin[first_rank]
            sample = _ClockSample(
                end_lag=origins_apart + other.end - first.end,
                least=origins_apart + other.start - first.end if end_together else -(1 << 62),
                most=origins_apart + other.end - first.start,
            )
            samples[clocks].append(sample)

    offsets: dict[Clock, dict[Clock, int]] = defaultdict(dict)
    for (clock, other_clock), pair_samples in samples.items():
        offset = _offset(pair_samples, end_together)
        offsets[clock][other_clock] = offset
        offsets[other_clock][clock] = -offset
    return offsets


def _offset(samples: list[_ClockSample], end_together: bool) -> int:
    """Return one clock's offset. It is 0 unless the times are impossible, or the ends lag by a steady amount."""
    lags = [sample.end_lag for sample in samples]
    least = max(sample.least for sample in samples)
    most = min(sample.most for sample in samples)
    usual_lag = round(median(lags))
    scatter = median(abs(lag - usual_lag) for lag in lags)
    is_impossible = least > _NOISE or most < -_NOISE
    is_steady = end_together and len(lags) > 2 and abs(usual_lag) > _NOISE + 5 * scatter
    if not (is_impossible or is_steady):
        return 0
    return min(max(usual_lag, least), most) if least <= most else usual_lag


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
    offsets = {}
    for job in by_job(view):  # merged jobs start together
        first = min(starts[rank] for rank in job)
        offsets.update({rank: starts[rank] - first for rank in job})
    return {rank: offsets[rank] for rank in view}


def _as_measured(match: Match, offsets: dict[int, int]) -> tuple[Match, list[int]]:
    """Return the members in order of arrival, and how many each waits for. None waits past its own end."""
    kind = kind_of(match)
    if kind == "send":
        (sender, send), (receiver, receive) = match.items()
        buffered = offsets[sender] + send.end < offsets[receiver] + receive.start
        return match, [1 if buffered else 2, 2]
    members = sorted(match.items(), key=lambda member: offsets[member[0]] + member[1].start)
    if kind in _ALL_WAIT and not any(comm.is_inferred for comm in match.values()):
        return dict(members), [len(members)] * len(members)
    arrivals = [offsets[rank] + comm.start for rank, comm in members]
    came_in_time = (bisect_right(arrivals, offsets[rank] + comm.end) for rank, comm in members)
    return dict(members), [max(position, count) for position, count in enumerate(came_in_time, 1)]


def assemble(graphs: Graphs) -> Job:
    """Make a job of the graphs, by finding its groups, collectives, clock offsets and steps.

    The graphs' comm ops are changed in place, so that a group has the same name on all ranks.
    """
    view = view_of(graphs)
    notes = Notes()
    adopt_foreign(view, graphs.groups)
    members, matches = groups_and_matches(view, graphs.groups, notes)
    text = "collectives and transfers whose peers were not traced, whose time includes any waiting"
    notes.count("warning", "peers_untraced", text, len(matches.untraced))
    text = "collectives and transfers whose other side is not in the window, whose time includes any waiting"
    notes.count("warning", "calls_unmatched", text, len(matches.unmatched))

    waiting = find_waiting(view, matches, notes)
    steps = find_steps(graphs, notes)

    note_stalls(graphs, notes)
    job = Job.of_graphs(
        graphs,
        members=members,
        collectives=collectives_table(graphs, waiting.rendezvous),
        offsets=np.array(list(waiting.offsets.values()), dtype=np.int64),
        clock_offsets=np.array(list(waiting.clocks.values()), dtype=np.int64),
        steps=steps,
        notes=tuple(notes),
    )
    validate(job)
    return job


def collectives_table(graphs: Graphs, rendezvous: list[Rendezvous]) -> Collectives:
    row_of = {id(comm): row for row, comm in enumerate(graphs.comm_ops.records)}
    members = [[row_of[id(comm)] for comm in match.values()] for match, _ in rendezvous]
    return Collectives.of(members, [needs for _, needs in rendezvous])
