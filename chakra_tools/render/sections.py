"""A report's tables, for the terminal and the page alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from chakra_tools.analysis.breakdown import RankTime
from chakra_tools.analysis.findings import WORTH_SAYING
from chakra_tools.analysis.report import Report, Trust
from chakra_tools.text import Table, ms, percent, rank_list, short, size

PARTS = (
    "compute",
    "overlapped comm.",
    "exposed comm.",
    "idle: host",
    "idle: after a sync",
    "idle: dispatch",
    "idle: unexplained",
    "unrecorded graph",
)
_MOST_ROWS, _MOST_RANKS, _MOST_NOTES, _MOST_STEPS = 10, 16, 30, 20


@dataclass
class Section:
    key: str
    title: str
    lead: str
    header: Sequence[str]
    rows: list[Sequence[str]]
    weights: list[float] = field(default_factory=list)  # for a bar beside each row
    left_out: int = 0


def parts_of(time: RankTime) -> list[float]:
    return [time.compute_us, time.overlapped_comm_us, time.exposed_comm_us, *time.idle_us.values()]


def _us(time: float) -> str:
    return ms(time * 1000)


def _cut(section: Section) -> Section:
    section.left_out = max(0, len(section.rows) - _MOST_ROWS)
    section.rows, section.weights = section.rows[:_MOST_ROWS], section.weights[:_MOST_ROWS]
    return section


def _ranks_section(times: list[RankTime]) -> Section:
    shown = times
    if len(times) > _MOST_RANKS:  # the extremes say the most
        by_exposure = sorted(times, key=lambda time: time.exposed_comm_us)
        shown = sorted(by_exposure[:4] + by_exposure[-4:], key=lambda time: time.rank)
    rows: list[Sequence[str]] = [[str(t.rank), *map(_us, (t.step_us, *parts_of(t)))] for t in shown]
    if len(times) > 1:
        means = map(fmean, zip(*([t.step_us, *parts_of(t)] for t in times), strict=True))
        rows.append(["mean", *map(_us, means)])
    header = ["rank", "step", *PARTS]
    if not any(time.idle_us["unrecorded_graph"] for time in times):
        header, rows = header[:-1], [row[:-1] for row in rows]
    lead = "The parts add up to the step. Communication includes waiting for other ranks."
    lead += " Shown: the ranks with the least and the most exposed communication." if shown is not times else ""
    return Section("ranks", "Where each rank's step goes", lead, header, rows, [], len(times) - len(shown))


def _phases_section(report: Report) -> Section:
    lead = "The mean over ranks. Device work counts for the phase that launched it."
    if any(phase.phase == "bubble" for phase in report.phases):
        lead += " The pipeline's bubble is the time in which a rank only waits for another stage."
    if not report.has_backward:
        lead += " This trace has no backward pass."
    rows: list[Sequence[str]] = [(one.phase, _us(one.time_us), percent(one.share, False)) for one in report.phases]
    return Section("phases", "Phases", lead, ("phase", "time", "share"), rows, [one.time_us for one in report.phases])


def _steps_section(report: Report) -> Section:
    shown = report.steps[:_MOST_STEPS]
    rows: list[Sequence[str]] = [
        (str(one.step), "-" if one.profiled_us is None else _us(one.profiled_us), _us(one.simulated_us))
        for one in shown
    ]
    lead = "On the slowest rank, from the end of the step before. The first counts from its own start."
    weights = [one.simulated_us for one in shown]
    return Section(
        "steps", "Each step", lead, ("step", "profiled", "simulated"), rows, weights, len(report.steps) - len(shown)
    )


def headline(report: Report) -> str:
    which = (
        f"step {report.of_steps[0]}" if len(report.of_steps) == 1 else f"the mean of steps {rank_list(report.of_steps)}"
    )
    return f"Step time: {_us(report.step_us)} ({which}, of {len(report.steps):,} in the trace)"


def profiler_line(report: Report) -> str:
    if report.unprofiled_step_us is None:
        return ""
    return (
        f"Warning: the profiler slowed this run. Without it a step would take about {_us(report.unprofiled_step_us)}. "
        "The findings are of that step; the tables are as profiled."
    )


def sections(report: Report) -> Iterator[Section]:
    yield _ranks_section(report.ranks)
    yield _phases_section(report)
    yield _steps_section(report)
    path, kinds = report.critical_path, ("host", "compute", "communication", "stall")
    mix = ", ".join(f"{sum(p.share for p in path if p.kind == kind):.0%} {kind}" for kind in kinds)
    found = [
        Section(
            "path",
            "The critical path",
            f"Through the slowest rank's step: {mix}.",
            ("operator", "kind", "time", "share", "ranks"),
            [
                (p.operator, p.kind, _us(p.time_us), percent(p.share, False), short(rank_list(p.ranks), 24))
                for p in path
            ],
            [p.time_us for p in path],
        ),
        Section(
            "stragglers",
            "Stragglers",
            "Who arrives last at collectives and transfers, and what the others lose in all.",
            ("rank", "times last", "others lose", "waits itself", "step in communication"),
            [
                (
                    str(s.rank),
                    f"{s.times_last:,}",
                    _us(s.others_lose_us),
                    _us(s.waiting_us),
                    percent(s.in_communication, False),
                )
                for s in report.stragglers
            ],
            [s.others_lose_us for s in report.stragglers],
        ),
        Section(
            "collectives",
            "Collectives and transfers",
            "By group and type; figures are for one rank, on average.",
            ("group", "type", "ranks", "calls", "bytes", "waiting", "transfer", "bus bandwidth"),
            [
                (
                    f"{c.group} {c.description}".strip() or "unknown",
                    c.kind,
                    str(c.ranks or "-"),
                    f"{c.calls:,}",
                    "unknown" if c.bytes is None else size(c.bytes),
                    _us(c.waiting_us),
                    _us(c.transfer_us),
                    "-" if c.bus_bandwidth_gbs is None else f"{size(c.bus_bandwidth_gbs * 1e9)}/s",
                )
                for c in report.collectives
            ],
            [c.waiting_us + c.transfer_us for c in report.collectives],
        ),
    ]
    for key, title, header, spots in (
        ("syncs", "Blocking host syncs", ("operator", "call", "calls", "blocked"), report.host_syncs),
        ("kernels", "The costliest kernels", ("kernel", "operator", "calls", "time"), report.kernels),
    ):
        rows: list[Sequence[str]] = [(s.name, s.detail, f"{s.calls:,}", _us(s.time_us)) for s in spots]
        lead = "Calls on all ranks; time on one rank, on average."
        found.append(Section(key, title, lead, header, rows, [spot.time_us for spot in spots]))
    yield from (_cut(section) for section in found if section.rows)


def trust_lines(trust: Trust) -> list[str]:
    def edges(counts: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in counts.items()) or "none"

    if trust.changes:
        replay = f"These graphs are a prediction, not a measurement: {'; '.join(trust.changes)}."
    elif trust.worst_replay_error is None:
        replay = "Replay error: unknown; these graphs record no profiled duration."
    else:
        replay = f"Replay error: {percent(trust.worst_replay_error)}, which shows only that no time was lost."
    matched = "no host traces" if trust.match_rate is None else percent(trust.match_rate, False)
    more = [f"{len(trust.notes) - _MOST_NOTES:,} more notes are in --json."] if len(trust.notes) > _MOST_NOTES else []
    return [
        replay,
        f"Operators matched: {matched}.",
        f"Recorded edges: {edges(trust.recorded_edges)}.",
        f"Inferred edges: {edges(trust.inferred_edges)}.",
        *(trust.notes[:_MOST_NOTES] or ["Nothing was repaired."]),
        *more,
    ]


NO_FINDINGS = f"No what-if that was tried would save more than {WORTH_SAYING:.1%} of the step."


def as_text(report: Report) -> Iterator[str | Table]:
    yield from (headline(report), *filter(None, [profiler_line(report)]), "", "Findings (predictions)")
    for number, finding in enumerate(report.findings, 1):
        yield from (f"{number}. {finding.text}", f"     {finding.command}".replace("\n", "\\n"))
    if not report.findings:
        yield NO_FINDINGS
    for section in sections(report):
        yield from (
            "",
            section.title,
            section.lead,
            Table(section.header, [[*map(short, row)] for row in section.rows]),
        )
        if section.left_out:
            yield f"and {section.left_out:,} more, in --json"
    yield from ("", "How far to trust it", *trust_lines(report.trust))
