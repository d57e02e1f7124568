"""Make one job of its ranks' graphs: groups, collectives, clocks and steps."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import fields

import numpy as np

from chakra_tools.model.job import Graphs, Job
from chakra_tools.model.steps import find_steps
from chakra_tools.model.tables import Collectives
from chakra_tools.model.validate import validate
from chakra_tools.notes import Notes
from chakra_tools.ranks.clocks import clock_offsets
from chakra_tools.ranks.matching import Match, kind_of, match_calls
from chakra_tools.ranks.membership import resolve_groups
from chakra_tools.ranks.view import JobView, adopt_foreign, view_of

_ALL_WAIT = ("all_reduce", "all_gather", "reduce_scatter", "barrier")
_END_TOGETHER = (*_ALL_WAIT, "all_to_all")


def assemble(graphs: Graphs) -> Job:
    """Takes the graphs over: their calls get the names that their groups have on all ranks."""
    view, notes = view_of(graphs), Notes()
    adopt_foreign(view, graphs.groups)
    members = resolve_groups(view, graphs.groups, notes)
    matches = match_calls(view, members)
    kept = "and keep their measured time"
    notes.count("warning", "peers_untraced", f"calls whose peers were not traced, {kept}", len(matches.untraced))
    text = f"calls whose other side is not in the window, {kept}"
    notes.count("warning", "calls_unmatched", text, len(matches.unmatched))

    ran = [{r: c for r, c in match.items() if not c.is_mark or c.end > c.start} for match in matches.collectives]
    ran = [match for match in ran if len(match) > 1]
    together = [match for match in ran if kind_of(match) in _END_TOGETHER]
    if graphs.is_ours.all():
        clocks = clock_offsets(view, together, matches.transfers)
        text = "ranks whose clock was corrected from the collectives"
        notes.count("repaired", "clocks_corrected", text, sum(map(bool, clocks.values())))
        offsets = _start_offsets(view, clocks)
        meetings = [_as_measured(match, offsets) for match in ran + matches.transfers]
    else:
        text = (
            "these graphs have no shared clock: ranks start together, and a transfer takes its quickest member's time"
        )
        notes.say("guessed", "no_shared_clock", text)
        clocks = offsets = dict.fromkeys(view, 0)
        meetings = [(match, [len(match)] * len(match)) for match in together]
        meetings += [(match, [1, 2]) for match in matches.transfers]

    rows = {id(call): row for row, call in enumerate(graphs.calls.records)}
    calls = [[rows[id(call)] for call in match.values()] for match, _ in meetings]
    steps = find_steps(graphs, notes)
    job = Job(
        **{field.name: getattr(graphs, field.name) for field in fields(Graphs)},
        members=members,
        collectives=Collectives.of(calls, [needs for _, needs in meetings]),
        offsets=np.array(list(offsets.values()), dtype=np.int64),
        clock_offsets=np.array(list(clocks.values()), dtype=np.int64),
        steps=steps,
        notes=tuple(notes),
    )
    validate(job)
    return job


def _start_offsets(view: JobView, clocks: dict[int, int]) -> dict[int, int]:
    starts = {rank: (one.info.origin or 0) - clocks[rank] for rank, one in view.items()}
    first = min(starts.values())
    return {rank: start - first for rank, start in starts.items()}


def _as_measured(match: Match, offsets: dict[int, int]) -> tuple[Match, list[int]]:
    """The members in order of arrival, and how many of them each waits for: not those that came after it ended."""
    kind = kind_of(match)
    if kind == "send":
        (sender, send), (receiver, receive) = match.items()
        buffered = offsets[sender] + send.end < offsets[receiver] + receive.start
        return match, [1 if buffered else 2, 2]
    members = sorted(match.items(), key=lambda member: offsets[member[0]] + member[1].start)
    if kind in _ALL_WAIT:
        return dict(members), [len(members)] * len(members)
    arrivals = [offsets[rank] + call.start for rank, call in members]
    came_in_time = (bisect_right(arrivals, offsets[rank] + call.end) for rank, call in members)
    return dict(members), [max(place, count) for place, count in enumerate(came_in_time, 1)]
