"""Make one job of its ranks' graphs: groups, collectives, clocks and steps."""

from __future__ import annotations

import numpy as np

from chakra_tools.model.job import Graphs, Job
from chakra_tools.model.stalls import note_stalls
from chakra_tools.model.steps import find_steps
from chakra_tools.model.tables import Collectives
from chakra_tools.model.validate import validate
from chakra_tools.notes import Notes
from chakra_tools.ranks.matching import match_collectives
from chakra_tools.ranks.membership import resolve_groups
from chakra_tools.ranks.view import adopt_foreign, view_of
from chakra_tools.ranks.waiting import Rendezvous, find_waiting


def assemble(graphs: Graphs) -> Job:
    """The graphs are changed: their comm ops get the names that their groups have on all ranks."""
    view = view_of(graphs)
    notes = Notes()
    adopt_foreign(view, graphs.groups)
    members = resolve_groups(view, graphs.groups, notes)
    matches = match_collectives(view, members)
    text = "collectives and transfers whose peers were not traced, which keep their measured time"
    notes.count("warning", "peers_untraced", text, len(matches.untraced))
    text = "collectives and transfers whose other side is not in the window, which keep their measured time"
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
