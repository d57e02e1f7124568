"""Everything that a report says, as data."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from chakra_tools.graph.model import ORDER
from chakra_tools.graph.simulation import Schedule
from chakra_tools.graph.structure import Structure
from chakra_tools.notes import merge_notes
from chakra_tools.replay.dispatch import without_delays
from chakra_tools.replay.player import durations
from chakra_tools.replay.settling import Run
from chakra_tools.report import hot_spots
from chakra_tools.report.breakdown import RankTime, share_out
from chakra_tools.report.communication import GroupCalls, Straggler, calls_by_group, stragglers
from chakra_tools.report.critical_path import PathShare, Step, by_operator
from chakra_tools.report.findings import Opportunity, find_opportunities
from chakra_tools.report.hot_spots import HotSpot


@dataclass
class Trust:
    worst_replay_error: float | None
    match_rate: float | None  # None without host traces
    recorded_edges: dict[str, int]
    inferred_edges: dict[str, int]
    changes: list[str]  # with any, the graphs are a prediction
    notes: list[str]


@dataclass
class Report:
    prefix: str
    findings: list[Opportunity]
    ranks: list[RankTime]
    critical_path: list[PathShare]
    stragglers: list[Straggler]
    collectives: list[GroupCalls]
    host_syncs: list[HotSpot]
    kernels: list[HotSpot]
    trust: Trust


def analyse(prefix: str, run: Run, schedule: Schedule, path: list[Step]) -> Report:
    structures = {rank: Structure(graph) for rank, graph in run.job.items()}
    times = [share_out(r, graph, schedule.start[r], schedule.end[r], run.offsets[r]) for r, graph in run.job.items()]
    late = stragglers(
        run, schedule, {t.rank: (t.overlapped_comm_us + t.exposed_comm_us) / (t.step_us or 1) for t in times}
    )
    syncs, kernels = hot_spots.host_syncs(structures, schedule), hot_spots.kernels(structures)
    changeable = without_delays(run, schedule)
    return Report(
        prefix,
        find_opportunities(changeable, prefix, times, late, syncs, kernels),
        times,
        by_operator(path, structures),
        late,
        calls_by_group(run, schedule),
        syncs,
        kernels,
        _trust(changeable, schedule),
    )


def _trust(run: Run, schedule: Schedule) -> Trust:
    infos = {rank: graph.info for rank, graph in run.job.items()}
    errors = [
        time / profiled - 1 for rank, time in durations(run, schedule).items() if (profiled := infos[rank].profiled)
    ]
    accounts = [info.account for info in infos.values() if info.account.match_method]
    operators = sum(account.operators for account in accounts)
    edges: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}
    for graph in run.job.values():
        for edge in (edge for node in graph.nodes for edge in node.edges if edge.kind != ORDER):
            edges[edge.inferred][edge.kind] += 1
    notes = merge_notes(
        {r: [note for note in info.account.notes if note.kind != "inferred"] for r, info in infos.items()}
    )
    return Trust(
        max(errors, key=abs, default=None),
        sum(account.matched for account in accounts) / operators if operators else None,
        dict(edges[False]),
        dict(edges[True]),
        next(iter(infos.values())).account.changes,
        [*map(str, run.notes), *notes],
    )
