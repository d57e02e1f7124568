"""After a what-if: redo the agreement and the order that ASTRA-sim needs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from chakra_tools.astra.agreement import agree
from chakra_tools.astra.ordering import Spans, order_by_times
from chakra_tools.astra.slots import SlotPlayer, astra_collectives
from chakra_tools.model.job import Graphs, Job
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.notes import Notes
from chakra_tools.ranks.view import view_of
from chakra_tools.replay.retiming import as_measured
from chakra_tools.replay.run import Run
from chakra_tools.replay.timing import Timing


def runnable_graphs(run: Run, changes: list[str], notes: Notes) -> Graphs:
    """The run as graphs of its own."""
    return agreed(as_measured(run.job, run.lagless().schedule(), changes), notes)


def agreed(graphs: Graphs, notes: Notes) -> Graphs:
    view, nodes, calls = view_of(graphs), graphs.nodes, graphs.calls
    agreement = agree(view, {}, Notes())
    timed = np.where(calls.carrier == NO_ROW, calls.node, calls.carrier)
    times = iter(zip((nodes.end(timed) - nodes.duration[timed]).tolist(), nodes.end(timed).tolist(), strict=True))
    spans: dict[int, Spans] = {rank: {call.node: next(times) for call in one.calls} for rank, one in view.items()}
    order_by_times(view, agreement.matches, spans, notes)
    types = nodes.type.copy()
    types[calls.node] = [call.wire.type for call in calls.records]
    return replace(graphs, groups=agreement.groups, nodes=replace(nodes, type=types))


def with_slots(run: Run, changed: bool) -> Run:
    """The order that kept the measured run from deadlock may not suit a changed one."""
    run = run.lagless()
    if changed:
        records = runnable_graphs(run, [], Notes()).calls.records
        run = replace(run, job=replace(run.job, calls=replace(run.job.calls, records=records)))
    return replace(run, rules=_slot_player)


def _slot_player(job: Job, timing: Timing) -> SlotPlayer:
    return SlotPlayer(job, astra_collectives(job), timing)
