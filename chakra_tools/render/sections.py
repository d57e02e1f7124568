"""A report's tables of where the step's time goes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from chakra_tools.analysis.breakdown import RankTime
from chakra_tools.analysis.communication import GroupTraffic
from chakra_tools.analysis.report import Report
from chakra_tools.render.section import (
    NONE,
    UNKNOWN,
    Figure,
    Section,
    at_least,
    count_of,
    share_of,
    size_of,
    time_of,
)
from chakra_tools.render.work_sections import work_sections
from chakra_tools.text import rank_list, short, size

PARTS = {
    "compute": "compute",
    "overlapped": "overlapped comm.",
    "transfer": "exposed transfer",
    "waiting": "waiting for ranks",
    "bubble": "pipeline bubble",
    "host": "idle: host",
    "after_host_sync": "idle: after a sync",
    "dispatch": "idle: dispatch",
    "unexplained": "idle: unexplained",
    "unrecorded_graph": "unrecorded graph",
}


_COST_COLUMNS = "waiting", "transfer", "bus bandwidth"


def parts_of(time: RankTime) -> dict[str, float]:
    bubble = time.phases_us.get("bubble", 0)
    transfer = time.exposed_comm_us - time.waiting_us
    busy = [time.compute_us, time.overlapped_comm_us, transfer, time.waiting_us - bubble, bubble]
    return dict(zip(PARTS, [*busy, *time.idle_us.values()], strict=True))


def parts_in(report: Report) -> dict[str, str]:
    """Return the labels of the parts that take any time."""
    totals: Counter[str] = Counter()
    for time in report.ranks:
        totals.update(parts_of(time))
    labels = {part: label for part, label in PARTS.items() if totals[part] > 0 or part == "compute"}
    if "transfer" in labels and not all(traffic.waiting_known for traffic in report.collectives):
        labels["transfer"] = "exposed comm."
    return labels


def extremes(times: list[RankTime], most: int) -> list[RankTime]:
    """Return the ranks with the least and the most exposed communication, `most` in all."""
    if len(times) <= most:
        return times
    by_exposure = sorted(times, key=lambda time: time.exposed_comm_us)
    both_ends = by_exposure[: most // 2] + by_exposure[-most // 2 :]
    return sorted(both_ends, key=lambda time: time.rank)


def _ranks(report: Report, most: int) -> Section:
    times = report.ranks
    labels = parts_in(report)
    shown = extremes(times, most)

    def figures(time: RankTime) -> list[float]:
        parts = parts_of(time)
        return [time.step_us, *(parts[part] for part in labels)]

    lead = "The parts add up to the step."
    if not all(traffic.waiting_known for traffic in report.collectives):
        lead += " Some peers have no graph, so communication includes an unknown time of waiting for them."
    if len(shown) < len(times):
        lead += " Shown: the ranks with the least and the most exposed communication."
    means = [fmean(column) for column in zip(*map(figures, times), strict=True)]
    section = Section(
        key="ranks",
        title="Where each rank's step goes",
        lead=lead,
        header=["rank", "stage", "step", *labels.values()],
        rows=[
            [Figure(str(time.rank), time.rank), count_of(time.stage), *map(time_of, figures(time))] for time in shown
        ],
        places=[time.rank for time in shown],
        left_out=len(times) - len(shown),
        footer=["mean", NONE, *map(time_of, means)] if len(times) > 1 else (),
    )
    return section.without_column("stage") if times[0].stage is None else section


def _phases(report: Report) -> Section:
    lead = "The mean over ranks. Device work counts for the phase that launched it."
    if any(phase.phase == "bubble" for phase in report.phases):
        lead += " The pipeline's bubble is the time in which a rank only waits for another stage."
    if not report.has_backward:
        lead += " This job has no backward pass."
    return Section(
        key="phases",
        title="Phases",
        lead=lead,
        header=("phase", "time", "share"),
        rows=[(phase.phase, time_of(phase.time_us), share_of(phase.share)) for phase in report.phases],
        places=[phase.place for phase in report.phases],
        bar_column=1,
    )


def _steps(report: Report) -> Section:
    section = Section(
        key="steps",
        title="Each step",
        lead="On the slowest rank, from the end of the step before. The first counts from its own start.",
        header=("step", "profiled", "predicted" if report.trust.changes else "simulated"),
        rows=[
            (Figure(str(step.step), step.step), time_of(step.profiled_us), time_of(step.simulated_us))
            for step in report.steps
        ],
        bar_column=2,
    )
    return section.without_column("profiled") if report.trust.changes else section


def _path(report: Report) -> Section:
    path = report.critical_path
    kinds = ("host", "compute", "communication", "stall")
    mix = ", ".join(f"{sum(part.share for part in path if part.kind == kind):.0%} {kind}" for kind in kinds)
    lead = f"Through the slowest rank's step: {mix}."
    before_us = (report.measured_step_us or 0) - sum(part.time_us for part in path)
    if before_us > 0.01 * report.step_us:
        lead += f" It begins {time_of(before_us)} into that step, where its first rank's trace does."
    return Section(
        key="path",
        title="The critical path",
        lead=lead,
        header=("operator", "kind", "time", "share", "ranks"),
        rows=[
            (part.operator, part.kind, time_of(part.time_us), share_of(part.share), short(rank_list(part.ranks), 24))
            for part in path
        ],
        places=[part.place for part in path],
        bar_column=2,
    )


def _stragglers(report: Report) -> Section:
    return Section(
        key="stragglers",
        title="Who arrives last",
        lead="At collectives and transfers, and what the others lose in all. A late rank is not always a slow one.",
        header=("rank", "times last", "others lose", "waits itself", "step in communication"),
        rows=[
            (
                Figure(str(straggler.rank), straggler.rank),
                count_of(straggler.times_last),
                time_of(straggler.others_lose_us),
                time_of(straggler.waiting_us),
                share_of(straggler.in_communication),
            )
            for straggler in report.stragglers
        ],
        places=[straggler.place or straggler.rank for straggler in report.stragglers],
        bar_column=2,
    )


def group_of(traffic: GroupTraffic) -> str:
    return f"{traffic.group} {traffic.description}".strip() or "unknown"


def _costs(traffic: GroupTraffic) -> list[Figure]:
    rate = traffic.bus_bandwidth_gbs
    bandwidth = NONE if rate is None else Figure(f"{size(rate * 1e9)}/s", rate)
    waiting = time_of(traffic.waiting_us) if traffic.waiting_known else UNKNOWN
    return [waiting, time_of(traffic.transfer_us), at_least(bandwidth, not traffic.waiting_known)]


def _collectives(report: Report) -> Section:
    lead = "By group and type; figures are for one rank, on average."
    if not all(traffic.waiting_known for traffic in report.collectives):
        lead += " Where peers have no graph, the transfer includes waiting for them."
    rows: list[Sequence[str]] = []
    for traffic in report.collectives:
        amounts = [count_of(traffic.ranks or None), count_of(traffic.calls), size_of(traffic.bytes)]
        rows.append([group_of(traffic), traffic.kind, *amounts, *_costs(traffic)])
    return Section(
        key="collectives",
        title="Collectives and transfers",
        lead=lead,
        header=("group", "type", "ranks", "calls", "bytes", *_COST_COLUMNS),
        rows=rows,
        places=[traffic.place for traffic in report.collectives],
        bar_column=6,
    )


def _message_sizes(report: Report) -> Section:
    lead = "Small messages are bound by latency, and large ones by the link."
    if report.limits:
        lead += f" The link within a node carries {report.limits.link_gbs:,.0f} GB/s."
    sized = [traffic for traffic in report.message_sizes if traffic.bytes is not None]
    rows: list[Sequence[str]] = []
    for traffic in sized:
        message_size = size_of((traffic.bytes or 0) / traffic.calls)
        rows.append([group_of(traffic), traffic.kind, message_size, count_of(traffic.calls), *_costs(traffic)])
    return Section(
        key="sizes",
        title="Messages by size",
        lead=lead,
        header=("group", "type", "bytes a call", "calls", *_COST_COLUMNS),
        rows=rows,
        places=[traffic.place for traffic in sized],
        bar_column=5,
    )


def _syncs(report: Report) -> Section:
    syncs = report.host_syncs
    section = Section(
        key="syncs",
        title="Blocking host syncs",
        lead="Calls and time are for one rank, on average.",
        header=("operator", "call", "source", "calls", "blocked"),
        rows=[
            (sync.name, sync.detail, sync.source, count_of(sync.calls_per_rank), time_of(sync.time_us))
            for sync in syncs
        ],
        places=[sync.place for sync in syncs],
        bar_column=4,
    )
    return section if any(sync.source for sync in syncs) else section.without_column("source")


def _pauses(report: Report) -> Section:
    return Section(
        key="pauses",
        title="Host pauses",
        lead="One-off stops, in any step. They are not the cost of the event that they fell in. "
        "Python's garbage collector is the usual cause; `capture` records when it runs.",
        header=("within", "rank", "step", "cause", "time"),
        rows=[
            (
                pause.within or "no event",
                Figure(str(pause.rank), pause.rank),
                NONE if pause.step is None else Figure(str(pause.step), pause.step),
                pause.cause,
                time_of(pause.time_us),
            )
            for pause in report.host_pauses
        ],
        places=[pause.place or pause.rank for pause in report.host_pauses],
        bar_column=4,
    )


def sections(report: Report, most_ranks: int) -> list[Section]:
    all_sections = [
        _ranks(report, most_ranks),
        _phases(report),
        _steps(report),
        _path(report),
        _stragglers(report).cut(most_ranks),
        _collectives(report),
        _message_sizes(report),
        _syncs(report),
        _pauses(report),
        *work_sections(report, most_ranks),
    ]
    return [section for section in all_sections if section.rows]
