"""The delay from ready to started depends on what the work waited for, and a what-if can change that.

So the delay is taken out of each device node and put on its edges, where it arises anew in each replay.
"""

from __future__ import annotations

from dataclasses import replace
from statistics import median_low

import numpy as np

from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import FILLERS, MAX_DISPATCH, NO_ROW, EdgeKind, Role
from chakra_tools.model.tables import Array, is_any_of, places_in, rows_where
from chakra_tools.notes import Notes
from chakra_tools.replay.schedule import NEVER, Schedule
from chakra_tools.replay.timing import Timing

_CAUSES = "its launch", "the one ahead of it", "work on another stream"
_LAUNCH, _QUEUE, _OTHER_STREAM = range(3)
_UNSEEN_LAG = 1000  # nanoseconds, for a cause that held nothing up on any rank
_LONGEST_LAG = 3 * MAX_DISPATCH  # a longer delay is a stall, however usual
_NOISE = 1000  # old traces have whole microseconds
_ABSENT = 1 << 61  # the slack of a cause that the work does not have
_UNKNOWN = -1


def with_lags(measured: Schedule, notes: Notes) -> Timing:
    """A timing whose work still ends as in `measured`."""
    graphs, timing = measured.graphs, measured.timing
    nodes = graphs.nodes
    work_rows, heads_of_work = _delayed(graphs)
    heads, first_work = np.unique(heads_of_work, return_index=True)
    edges, head_of_edge, cause = _edges_into(graphs, heads)

    # By cause and head: from the end of its last source to the start of the work.
    last_end = np.full(3 * len(heads), NEVER)
    np.maximum.at(last_end, cause * len(heads) + head_of_edge, measured.end[graphs.edges.source[edges]])
    began = measured.busy_from[np.searchsorted(nodes.off_host, work_rows[first_work])]
    by_cause = last_end.reshape(3, len(heads))
    slack = np.where(by_cause == NEVER, _ABSENT, began - by_cause)
    usual = _usual_lags(slack, nodes.rank_index(heads), len(graphs.ranks), notes)

    # The cause that held the work up keeps its measured lag. What exceeds the usual one in a stall stays there.
    has_source = (slack != _ABSENT).any(axis=0)
    held_by, columns = np.argmin(slack - usual, axis=0), np.arange(len(heads))
    is_stall = (nodes.role[heads] == Role.STALL) & has_source
    stalled = np.where(is_stall, np.clip((slack - usual)[held_by, columns], 0, timing.work[heads]), 0)
    lags = np.minimum(usual, slack - stalled)
    lags[held_by, columns] = np.where(has_source, slack[held_by, columns] - stalled, 0)

    work, lead, queue_lag = timing.work.copy(), timing.lead.copy(), np.zeros_like(timing.lead)
    work[heads[is_stall]] = stalled[is_stall]
    rows = work_rows[has_source[np.searchsorted(heads, heads_of_work)]]
    places = np.searchsorted(nodes.off_host, rows)
    work[rows] = np.where(graphs.is_call[rows], 0, np.maximum(0, work[rows] - lead[places]))
    lead[places] = 0
    queue_lag[np.searchsorted(nodes.off_host, heads)] = lags[_QUEUE]
    lag = np.zeros(len(graphs.edges), np.int32)
    lag[edges] = np.minimum(lags[cause, head_of_edge], np.iinfo(np.int32).max)
    return Timing(work, timing.transfer, lag, lead, queue_lag)


def without_lags(schedule: Schedule) -> Timing:
    """A timing with the delays of `schedule` back in the work, as ASTRA-sim needs them."""
    graphs, timing = schedule.graphs, schedule.timing
    off_host = graphs.nodes.off_host
    work_rows, heads = _delayed(graphs)
    delay = (schedule.start(off_host) - schedule.ready)[np.searchsorted(off_host, heads)]
    in_stall = np.where(heads != work_rows, np.maximum(0, delay - MAX_DISPATCH), 0)
    work, lead = timing.work.copy(), timing.lead.copy()
    work[heads] = timing.work[heads] + in_stall
    work[work_rows] += delay - in_stall
    lead[np.searchsorted(off_host, work_rows)] += delay - in_stall
    return replace(timing, work=work, lead=lead, lag=np.zeros_like(timing.lag), queue_lag=np.zeros_like(lead))


def _delayed(graphs: Graphs) -> tuple[Array, Array]:
    """Each piece of device work, and the node that holds its edges: itself, or a stall in front of it."""
    nodes, calls = graphs.nodes, graphs.calls
    rows = nodes.on_gpu[graphs.is_ours[nodes.rank_index(nodes.on_gpu)]]
    rows = rows[nodes.role[rows] != Role.STALL]
    heads = graphs.stall_before(rows)
    in_a_batch = places_in(calls.node[calls.carrier != NO_ROW], rows) != NO_ROW
    is_work = (heads != rows) | in_a_batch | ~is_any_of(nodes.role[rows], *FILLERS)
    return rows[is_work], heads[is_work]


def _edges_into(graphs: Graphs, heads: Array) -> tuple[Array, Array, Array]:
    """The edges, the place of each one's target among `heads`, and each one's cause."""
    edges = graphs.edges
    found = rows_where(~graphs.nodes.on_host[edges.target] & (edges.kind < int(EdgeKind.ORDER)))
    places = places_in(heads, edges.target[found])
    found, places = found[places != NO_ROW], places[places != NO_ROW]
    causes = np.full(len(EdgeKind), _LAUNCH)
    causes[[EdgeKind.PLAIN, EdgeKind.STREAM_WAIT]] = _QUEUE, _OTHER_STREAM
    return found, places, causes[edges.kind[found]]


def _usual_lags(slack: Array, rank_index: Array, ranks: int, notes: Notes) -> Array:
    """By cause and head: its rank's median delay, over the work that no other cause can have held up."""
    known = np.full((3, ranks), _UNKNOWN)
    for _ in range(2):  # the first round tells the second how long ago is long enough
        for cause in range(3):
            clear = np.flatnonzero(slack[cause] <= _LONGEST_LAG)
            for other in {0, 1, 2} - {cause}:
                usual = known[other][rank_index[clear]]
                long_ago = np.where(usual == _UNKNOWN, slack[cause][clear] + MAX_DISPATCH, usual + _NOISE)
                clear = clear[slack[other][clear] > long_ago]
            having, medians = _low_medians(rank_index[clear], slack[cause][clear])
            known[cause, having] = medians
    for cause, words in enumerate(_CAUSES):
        seen = known[cause][known[cause] != _UNKNOWN].tolist()
        known[cause][known[cause] == _UNKNOWN] = median_low(seen) if seen else _UNSEEN_LAG
        if not seen and (slack[cause] != _ABSENT).any():
            text = f"the trace does not show how soon a kernel starts after {words}; taken as 1 µs"
            notes.say("guessed", "lag_unseen", text)
    return known[:, rank_index]


def _low_medians(groups: Array, lags: Array) -> tuple[Array, Array]:
    """The groups that have any lag, and the median of each."""
    counts = np.bincount(groups)
    having = np.flatnonzero(counts)
    ordered = np.sort(groups.astype(np.int64) * (_LONGEST_LAG + 1) + lags) % (_LONGEST_LAG + 1)
    return having, ordered[(np.cumsum(counts) - counts + (counts - 1) // 2)[having]]
