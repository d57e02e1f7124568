"""Match records where the execution trace is of another step, as `capture` records it with detail="split"."""

from __future__ import annotations

from bisect import bisect_left
from functools import cache
from itertools import count
from operator import attrgetter

import msgspec

from chakra_tools.link.matching_records import BOOKKEEPING, MatchedRecords, by_alignment, refuse_other_process
from chakra_tools.model.record_names import STEP_PREFIX
from chakra_tools.notes import Notes
from chakra_tools.records import Signature, parse_list
from chakra_tools.traces.distributed import GROUPS_NODE
from chakra_tools.traces.events import HostEvent
from chakra_tools.traces.host import HostTrace
from chakra_tools.traces.kineto import KinetoTrace


def match_in_each_step(host: HostTrace, kineto: KinetoTrace, notes: Notes) -> MatchedRecords:
    """Give each step its own copies of the execution trace's operators. They replace the originals in `host`."""
    refuse_other_process(host, kineto)
    bookkeeping = [op for op in host.operators if op.name.startswith(BOOKKEEPING) or op.name == GROUPS_NODE]
    originals = [op for op in host.operators if not op.name.startswith((BOOKKEEPING, STEP_PREFIX, GROUPS_NODE))]
    events = kineto.operators
    ids = count(max((op.id for op in host.operators), default=0) + 1)
    starts = [
        bisect_left(events, candidate.start, key=attrgetter("start"))
        for candidate in events
        if candidate.name.startswith(STEP_PREFIX)
    ]
    agree = cache(_shapes_agree)
    matches = []
    differing = 0
    for first, stop in zip([0, *starts[1:]], [*starts[1:], len(events)], strict=True):
        for op, event in by_alignment(originals, events[first:stop], numbered=False)[0] if originals else ():
            if event.operator is not None and not agree(op.signature, event.operator.signature):
                differing += 1
            elif not _has_its_own_steps_arguments(event):
                matches.append((msgspec.structs.replace(op, id=next(ids), rf_id=0, seq_id=event.sequence), event))
    notes.count("left out", "twins_differ", "operators that have other shapes in the execution trace's step", differing)
    host.operators = bookkeeping + [op for op, _ in matches]
    return matches


def _has_its_own_steps_arguments(event: HostEvent) -> bool:
    """A collective's sequence number and splits change from step to step."""
    return event.comm is not None or "alltoall" in event.name


def _shapes_agree(host: Signature, kineto: Signature) -> bool:
    """Kineto leaves out the shapes of all but tensors."""
    pairs = zip(parse_list(host.input_shapes), parse_list(kineto.input_shapes), strict=False)
    return all(theirs == ours for theirs, ours in pairs if ours)
