"""Replay a run."""

from __future__ import annotations

from chakra_tools.errors import ChakraError
from chakra_tools.graph.model import BROADCAST, COLLECTIVE, RECV, SEND
from chakra_tools.graph.simulation import Meeting, Schedule, simulate
from chakra_tools.job.view import comm_of
from chakra_tools.replay.settling import Run
from chakra_tools.text import rank_list


def play(run: Run, slots: bool = False) -> Schedule:
    meetings = _astra_meetings(run) if slots else run.meetings
    schedule = simulate(run.job, meetings, run.offsets, slots, lags=run.lags)
    if stuck := [rank for rank, graph in run.job.items() if len(schedule.end[rank]) < len(graph.nodes)]:
        raise ChakraError(
            f"The replay deadlocks on ranks {rank_list(stuck)}.", "`chakra check` shows who waits for whom."
        )
    return schedule


def _astra_meetings(run: Run) -> list[Meeting]:
    """There a send and a broadcast wait for no one. Holding the slot for a peer could deadlock."""
    nodes = {(rank, node.id): node for rank, graph in run.job.items() for node in graph.nodes if node.comm}
    meetings = []
    for meeting in run.meetings:
        members = [nodes[key] for key in meeting.members]
        if [node.type for node in members] == [SEND, RECV]:
            meetings.append(Meeting(meeting.members, [1, 2]))
        elif all(node.type == COLLECTIVE and comm_of(node).comm_type != BROADCAST for node in members):
            meetings.append(meeting)
    return meetings


def durations(run: Run, schedule: Schedule) -> dict[int, int]:
    """Each rank from its own start to its last node."""
    return {rank: max(schedule.end[rank].values()) - run.offsets[rank] for rank in run.job}
