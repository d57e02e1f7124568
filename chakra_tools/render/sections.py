"""A report's tables of where the step's time goes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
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


def parts_of(time: RankTime) -> dict[str, float]:
    bubble = time.phases_us.get("bubble", 0)
    transfer = time.exposed_comm_us - time.waiting_us
    busy = time.compute_us, time.overlapped_comm_us, transfer, time.waiting_us - bubble, bubble
    return dict(zip(PARTS, (*busy, *time.idle_us.values()), strict=True))


def parts_in(report: Report) -> dict[str, str]:
    """The labels of those that take any time."""
    totals: Counter[str] = Counter()
    for time in report.ranks:
        totals.update(parts_of(time))
    labels = {part: label for part, label in PARTS.items() if totals[part] > 0 or part == "compute"}
    if "transfer" in labels and not all(calls.waiting_known for calls in report.collectives):
        labels["transfer"] = "exposed comm."
    return labels


def extremes(times: list[RankTime], most: int) -> list[RankTime]:
    by_exposure = sorted(times, key=lambda time: time.exposed_comm_us)
    kept = by_exposure[: most // 2] + by_exposure[-most // 2 :]
    return times if len(times) <= most else sorted(kept, key=lambda time: time.rank)


def _ranks(report: Report, most: int) -> Section:
    times = report.ranks
    labels = parts_in(report)
    shown = extremes(times, most)
    has_stages = times[0].stage is not None

    def figures(time: RankTime) -> list[float]:
        return [time.step_us, *map(parts_of(time).__getitem__, labels)]

    lead = "The parts add up to the step."
    if not all(calls.waiting_known for calls in report.collectives):
        lead += " Some peers were not traced, so communication includes an unknown time of waiting for them."
    if shown is not times:
        lead += " Shown: the ranks with the least and the most exposed communication."
    means = map(fmean, zip(*map(figures, times), strict=True))
    return Section(
        "ranks",
        "Where each rank's step goes",
        lead,
        ["rank", *["stage"] * has_stages, "step", *labels.values()],
        [[Figure(str(t.rank), t.rank), *[count_of(t.stage)] * has_stages, *map(time_of, figures(t))] for t in shown],
        [time.rank for time in shown],
        left_out=len(times) - len(shown),
        footer=["mean", *[NONE] * has_stages, *map(time_of, means)] if len(times) > 1 else (),
    )


def _phases(report: Report) -> Section:
    lead = "The mean over ranks. Device work counts for the phase that launched it."
    if any(phase.phase == "bubble" for phase in report.phases):
        lead += " The pipeline's bubble is the time in which a rank only waits for another stage."
    if not report.has_backward:
        lead += " This trace has no backward pass."
    return Section(
        "phases",
        "Phases",
        lead,
        ("phase", "time", "share"),
        [(one.phase, time_of(one.time_us), share_of(one.share)) for one in report.phases],
        [one.place for one in report.phases],
        bar_column=1,
    )


def _steps(report: Report) -> Section:
    return Section(
        "steps",
        "Each step",
        "On the slowest rank, from the end of the step before. The first counts from its own start.",
        ("step", "profiled", "simulated"),
        [
            (Figure(str(one.step), one.step), time_of(one.profiled_us), time_of(one.simulated_us))
            for one in report.steps
        ],
        bar_column=2,
    )


def _path(report: Report) -> Section:
    path = report.critical_path
    kinds = ("host", "compute", "communication", "stall")
    mix = ", ".join(f"{sum(p.share for p in path if p.kind == kind):.0%} {kind}" for kind in kinds)
    return Section(
        "path",
        "The critical path",
        f"Through the slowest rank's step: {mix}.",
        ("operator", "kind", "time", "share", "ranks"),
        [(p.operator, p.kind, time_of(p.time_us), share_of(p.share), short(rank_list(p.ranks), 24)) for p in path],
        [share.place for share in path],
        bar_column=2,
    )


def _stragglers(report: Report) -> Section:
    return Section(
        "stragglers",
        "Who arrives last",
        "At collectives and transfers, and what the others lose in all. A late rank is not always a slow one.",
        ("rank", "times last", "others lose", "waits itself", "step in communication"),
        [
            (
                Figure(str(one.rank), one.rank),
                count_of(one.times_last),
                time_of(one.others_lose_us),
                time_of(one.waiting_us),
                share_of(one.in_communication),
            )
            for one in report.stragglers
        ],
        [one.place or one.rank for one in report.stragglers],
        bar_column=2,
    )


def group_of(calls: GroupTraffic) -> str:
    return f"{calls.group} {calls.description}".strip() or "unknown"


def _costs(calls: GroupTraffic) -> list[Figure]:
    rate = calls.bus_bandwidth_gbs
    bandwidth = NONE if rate is None else Figure(f"{size(rate * 1e9)}/s", rate)
    waiting = time_of(calls.waiting_us) if calls.waiting_known else UNKNOWN
    return [waiting, time_of(calls.transfer_us), at_least(bandwidth, not calls.waiting_known)]


def _collectives(report: Report) -> Iterator[Section]:
    lead = "By group and type; figures are for one rank, on average."
    if not all(calls.waiting_known for calls in report.collectives):
        lead += " Where peers were not traced, the transfer includes waiting for them."
    costs = "waiting", "transfer", "bus bandwidth"
    yield Section(
        "collectives",
        "Collectives and transfers",
        lead,
        ("group", "type", "ranks", "calls", "bytes", *costs),
        [
            (group_of(c), c.kind, count_of(c.ranks or None), count_of(c.calls), size_of(c.bytes), *_costs(c))
            for c in report.collectives
        ],
        [calls.place for calls in report.collectives],
        bar_column=6,
    )
    sized = [calls for calls in report.message_sizes if calls.bytes is not None]
    link = f" The link within a node carries {report.limits.link_gbs:,.0f} GB/s." if report.limits else ""
    yield Section(
        "sizes",
        "Messages by size",
        f"Small messages are bound by latency, and large ones by the link.{link}",
        ("group", "type", "bytes a call", "calls", *costs),
        [(group_of(c), c.kind, size_of((c.bytes or 0) / c.calls), count_of(c.calls), *_costs(c)) for c in sized],
        [calls.place for calls in sized],
        bar_column=5,
    )


def _syncs(report: Report) -> Section:
    has_source = any(spot.source for spot in report.host_syncs)
    return Section(
        "syncs",
        "Blocking host syncs",
        "Calls and time are for one rank, on average.",
        ("operator", "call", *["source"] * has_source, "calls", "blocked"),
        [
            (s.name, s.detail, *[s.source] * has_source, count_of(s.calls_per_rank), time_of(s.time_us))
            for s in report.host_syncs
        ],
        [spot.place for spot in report.host_syncs],
        bar_column=3 + has_source,
    )


def sections(report: Report, most_ranks: int) -> list[Section]:
    found = [_ranks(report, most_ranks), _phases(report), _steps(report), _path(report)]
    found += [_stragglers(report).cut(most_ranks), *_collectives(report), _syncs(report)]
    return [section for section in (*found, *work_sections(report, most_ranks)) if section.rows]
