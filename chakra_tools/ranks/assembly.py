"""Make one job of its ranks' graphs: groups, collectives, clocks and steps."""

from __future__ import annotations

from dataclasses import fields

import numpy as np

from chakra_tools.model.job import Graphs, Job
from chakra_tools.model.stalls import note_stalls
from chakra_tools.model.steps import find_steps
from chakra_tools.model.tables import Collectives
from chakra_tools.model.validate import validate
from chakra_tools.notes import Notes
from chakra_tools.ranks.matching import match_collectives
from chakra_tools.ranks.membership import resolve_groups
from chakra_tools.ranks.profiler_share import warn_of_profiler
from chakra_tools.ranks.view import adopt_foreign, view_of
from chakra_tools.ranks.waiting import find_waiting


def assemble(graphs: Graphs) -> Job:
    """Takes the graphs over: their calls get the names that their groups have on all ranks."""
    view, notes = view_of(graphs), Notes()
    adopt_foreign(view, graphs.groups)
    members = resolve_groups(view, graphs.groups, notes)
    matches = match_collectives(view, members)
    kept = "and keep their measured time"
    notes.count("warning", "peers_untraced", f"calls whose peers were not traced, {kept}", len(matches.untraced))
    text = f"calls whose other side is not in the window, {kept}"
    notes.count("warning", "calls_unmatched", text, len(matches.unmatched))

    meetings, offsets, clocks = find_waiting(view, matches, notes)
    rows = {id(comm): row for row, comm in enumerate(graphs.comm_ops.records)}
    comm_ops = [[rows[id(comm)] for comm in match.values()] for match, _ in meetings]
    steps = find_steps(graphs, notes)
    warn_of_profiler(graphs.infos, notes)
    note_stalls(graphs, notes)
    job = Job(
        **{field.name: getattr(graphs, field.name) for field in fields(Graphs)},
        members=members,
        collectives=Collectives.of(comm_ops, [needs for _, needs in meetings]),
        offsets=np.array(list(offsets.values()), dtype=np.int64),
        clock_offsets=np.array(list(clocks.values()), dtype=np.int64),
        steps=steps,
        notes=tuple(notes),
    )
    validate(job)
    return job
