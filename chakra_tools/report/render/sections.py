"""A report's tables: where the step's time goes, and what is computed at what rates and in how much memory."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from chakra_tools.predict.modelled_collectives import LEVEL_NAMES
from chakra_tools.records import MEMORY_PARTS
from chakra_tools.report.breakdown import RankTime
from chakra_tools.report.communication import GroupTraffic
from chakra_tools.report.kinds import KindOfStep
from chakra_tools.report.render.section import (
    NONE,
    UNKNOWN,
    Figure,
    TableSection,
    at_least,
    count_of,
    rate_of,
    share_of,
    size_of,
    time_of,
)
from chakra_tools.report.report import RankMemory, Report
from chakra_tools.report.roofline import GpuLimits, RooflineRow
from chakra_tools.report.verdict import NEARLY_ALL
from chakra_tools.text import fit_verb, peak_text, rank_list, short, size

_FOUND_BY = {
    "kineto": "as Kineto recorded it",
    "lifetimes": "estimated from the tensors' lifetimes, without workspaces",
    "dry_run": "from the predicted tensors, without workspaces",
}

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


def _kernels(report: Report) -> TableSection:
    return TableSection(
        key="kernels",
        title="The costliest kernels",
        lead="Calls and time are for one rank, on average.",
        header=("kernel", "operator", "calls", "time"),
        rows=[
            (kernel.name, kernel.detail, count_of(kernel.calls_per_rank), time_of(kernel.time_us))
            for kernel in report.kernels
        ],
        places=[kernel.place for kernel in report.kernels],
        bar_column=3,
    )


def _limits_text(limits: GpuLimits | None) -> str:
    if limits is None:
        return "No GPU is known, so there are no limits to hold them against; --traced-gpu names one."
    peaks = "".join(f"{rate:,g} {dtype} TFLOP/s, " for dtype, rate in limits.tflops.items())
    text = f"{limits.gpu} peaks at {peaks}{limits.tb_per_s:g} TB/s."
    if limits.mfu is None or limits.hfu is None:
        return f"{text} MFU is unknown, because most of the matmuls have no known FLOPs."
    bound = "at least " if (limits.flops_known_share or 0) < NEARLY_ALL else ""
    shares = f"MFU is {bound}{100 * limits.mfu:.3g}%, and HFU, with recomputation, {bound}{100 * limits.hfu:.3g}%"
    return f"{text} {shares}, of {peak_text(limits.peak_dtype, limits.peak_tflops)}."


def _rates(work: RooflineRow) -> list[Figure]:
    shares = [share for share in (work.share_of_peak_flops, work.share_of_peak_bandwidth) if share is not None]
    nearer_limit = share_of(max(shares, default=None))
    return [count_of(work.calls), time_of(work.time_us), rate_of(work.tflops), rate_of(work.tb_per_s), nearer_limit]


def tidy_shapes(shapes: str) -> str:
    """Return shapes in the form "8x64, 64x32"."""
    return ", ".join(sides.replace(" ", "").replace(",", "x") for sides in re.findall(r"\[(\d[\d, ]*)\]", shapes))


def _work(report: Report) -> list[TableSection]:
    rates = "calls", "time", "TFLOP/s", "TB/s", "of the nearer limit"
    lead = "For one rank, on average. Rates are of the part whose shapes are known."
    families = TableSection(
        key="families",
        title="Work by family",
        lead=f"{lead} {_limits_text(report.limits)}" if report.kernels else lead,
        header=("family", *rates, "shapes known"),
        rows=[(work.family, *_rates(work), share_of(work.costed_share)) for work in report.families],
        places=[work.place for work in report.families],
        bar_column=2,
    )
    shapes = TableSection(
        key="shapes",
        title="Operators by shape",
        lead=lead,
        header=("operator", "family", "inputs", *rates),
        rows=[
            (work.operator, work.family, f"{tidy_shapes(work.shapes)} {work.dtype}", *_rates(work))
            for work in report.shapes
        ],
        places=[work.place for work in report.shapes],
        bar_column=4,
    )
    if report.limits is None:
        return [section.without_column("of the nearer limit") for section in (families, shapes)]
    return [families, shapes]


def _modules(report: Report) -> TableSection:
    return TableSection(
        key="modules",
        title="Modules and source lines",
        lead="The innermost nn.Module and line of your own code around each operator; for one rank, on average.",
        header=("module", "source", "operators", "host", "device"),
        rows=[
            (
                site.module or "-",
                site.source or "-",
                count_of(site.operators),
                time_of(site.host_us),
                time_of(site.device_us),
            )
            for site in report.modules
        ],
        places=[site.place for site in report.modules],
        bar_column=4 if report.kernels else 3,
    )


def fullest_first(ranks: list[RankMemory]) -> list[RankMemory]:
    known = [memory for memory in ranks if memory.peak_bytes is not None]
    return sorted(known, key=lambda memory: -(memory.peak_bytes or 0))


def memory_line(fullest: RankMemory) -> str:
    text = f"Rank {fullest.rank} needs the most, {at_least(size_of(fullest.peak_bytes), fullest.at_least)}"
    text += f", {_FOUND_BY[fullest.found_by or '']}."
    if fullest.capacity_bytes is None:
        return text
    return f"{text} It {fit_verb(fullest.fits)} the {size(fullest.capacity_bytes)} that its GPU has for tensors."


def _memory(report: Report) -> TableSection:
    known = fullest_first(report.memory)
    parts = [part for part in MEMORY_PARTS if any(part in memory.parts for memory in known)]
    return TableSection(
        key="memory",
        title="Peak memory",
        lead=memory_line(known[0]) if known else "",
        header=("rank", "peak", *(part.replace("_", " ") for part in parts), "fits"),
        rows=[
            (
                Figure(str(memory.rank), memory.rank),
                at_least(size_of(memory.peak_bytes), memory.at_least),
                *(size_of(memory.parts[part]) if part in memory.parts else NONE for part in parts),
                {True: "yes", False: "no", None: "unknown"}[memory.fits],
            )
            for memory in known
        ],
        places=[memory.place or memory.rank for memory in known],
        bar_column=1,
    )


def work_sections(report: Report, most_ranks: int) -> list[TableSection]:
    return [_kernels(report), *_work(report), _modules(report), _memory(report).cut(most_ranks)]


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


def _ranks(report: Report, most: int) -> TableSection:
    times = report.ranks
    labels = parts_in(report)
    shown = extremes(times, most)

    def figures(time: RankTime) -> list[float]:
        parts = parts_of(time)
        return [time.step_us, *(parts[part] for part in labels)]

    lead = "The parts add up to the step."
    if not all(traffic.waiting_known for traffic in report.collectives):
        lead += " Some calls were not found on all their peers, so communication includes an unknown time of waiting."
    if len(shown) < len(times):
        lead += " Shown: the ranks with the least and the most exposed communication."
    means = [fmean(column) for column in zip(*map(figures, times), strict=True)]
    section = TableSection(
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


def _phases(report: Report) -> TableSection:
    lead = "The mean over ranks. Device work counts for the phase that launched it."
    if any(phase.phase == "bubble" for phase in report.phases):
        lead += " The pipeline's bubble is the time in which a rank only waits for another stage."
    if not report.has_backward:
        lead += " This job has no backward pass."
    return TableSection(
        key="phases",
        title="Phases",
        lead=lead,
        header=("phase", "time", "share"),
        rows=[(phase.phase, time_of(phase.time_us), share_of(phase.share)) for phase in report.phases],
        places=[phase.place for phase in report.phases],
        bar_column=1,
    )


def _bandwidth(kind: KindOfStep) -> Figure:
    if kind.memory_bandwidth_share is None:
        return UNKNOWN
    return at_least(share_of(kind.memory_bandwidth_share), (kind.bytes_known_share or 0) < NEARLY_ALL)


def _kinds(report: Report) -> TableSection:
    serves = any(kind.requests is not None for kind in report.kinds)
    lead = f"Each kind's typical step, in a steady run. The other tables are of step {report.of_steps[0]}"
    lead += "; --step picks another."
    if serves and len(report.ranks) > 1:
        lead += " Requests and tokens are those of the rank that has the most."
    if serves and any(kind.memory_bandwidth_share is None for kind in report.kinds):
        lead += " The share of the memory bandwidth needs a known GPU, and the shapes of most kernels."
    of_serving = "requests", "tokens", "tokens/s", "µs a token", "memory bandwidth"
    rows: list[Sequence[str]] = []
    for kind in report.kinds:
        times = [count_of(kind.steps), Figure(str(kind.step), kind.step), time_of(kind.step_us)]
        tokens = [count_of(kind.requests), count_of(kind.tokens), *map(rate_of, (kind.tokens_per_s, kind.us_per_token))]
        bound = f"{kind.bound_by} ({kind.bound_share:.0%})"
        rows.append([kind.kind, *times, bound, *([*tokens, _bandwidth(kind)] if serves else ())])
    return TableSection(
        key="kinds",
        title="Kinds of step",
        lead=lead,
        header=("kind", "steps", "typical", "time", "bound by", *(of_serving if serves else ())),
        rows=rows,
        bar_column=3,
    )


def _steps(report: Report) -> TableSection:
    section = TableSection(
        key="steps",
        title="Each step",
        lead="On the slowest rank, from the end of the step before. The first counts from its own start.",
        header=("step", "kind", "profiled", "predicted" if report.trust.changes else "simulated"),
        rows=[
            (Figure(str(step.step), step.step), step.kind or "", time_of(step.profiled_us), time_of(step.simulated_us))
            for step in report.steps
        ],
        bar_column=3,
    )
    if report.kind is None:
        section = section.without_column("kind")
    return section.without_column("profiled") if report.trust.changes else section


def _path(report: Report) -> TableSection:
    path = report.critical_path
    kinds = ("host", "compute", "communication", "stall")
    mix = ", ".join(f"{sum(part.share for part in path if part.kind == kind):.0%} {kind}" for kind in kinds)
    lead = f"Through the slowest rank's step: {mix}."
    before_us = (report.measured_step_us or 0) - sum(part.time_us for part in path)
    if before_us > 0.01 * report.step_us:
        lead += f" It begins {time_of(before_us)} into that step, where its first rank's trace does."
    return TableSection(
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


def _network_levels(report: Report) -> TableSection:
    return TableSection(
        key="network",
        title="What limits the network",
        lead="How much shorter the step would be if the transfers that a level of the network holds up took no time.",
        header=("level", "time", "share of the step"),
        rows=[
            (LEVEL_NAMES[level], time_of(time_us), share_of(time_us / report.step_us))
            for level, time_us in report.network_levels_us.items()
        ],
        bar_column=1,
    )


def _stragglers(report: Report) -> TableSection:
    return TableSection(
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


def _collectives(report: Report) -> TableSection:
    lead = "By group and type; figures are for one rank, on average."
    if not all(traffic.waiting_known for traffic in report.collectives):
        lead += " Where peers have no graph, the transfer includes waiting for them."
    rows: list[Sequence[str]] = []
    for traffic in report.collectives:
        moved = f"{size(traffic.estimated_bytes)}, estimated" if traffic.estimated_bytes else size_of(traffic.bytes)
        amounts = [count_of(traffic.ranks or None), count_of(traffic.calls), moved]
        rows.append([group_of(traffic), traffic.kind, *amounts, *_costs(traffic)])
    return TableSection(
        key="collectives",
        title="Collectives and transfers",
        lead=lead,
        header=("group", "type", "ranks", "calls", "bytes", *_COST_COLUMNS),
        rows=rows,
        places=[traffic.place for traffic in report.collectives],
        bar_column=6,
    )


def _message_sizes(report: Report) -> TableSection:
    lead = "Small messages are bound by latency, and large ones by the link."
    if report.limits:
        lead += f" The link within a node carries {report.limits.link_gbs:,.0f} GB/s."
    sized = [traffic for traffic in report.message_sizes if traffic.bytes is not None]
    rows: list[Sequence[str]] = []
    for traffic in sized:
        message_size = size_of((traffic.bytes or 0) / traffic.calls)
        rows.append([group_of(traffic), traffic.kind, message_size, count_of(traffic.calls), *_costs(traffic)])
    return TableSection(
        key="sizes",
        title="Messages by size",
        lead=lead,
        header=("group", "type", "bytes a call", "calls", *_COST_COLUMNS),
        rows=rows,
        places=[traffic.place for traffic in sized],
        bar_column=5,
    )


def _syncs(report: Report) -> TableSection:
    syncs = report.host_syncs
    section = TableSection(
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


def _pauses(report: Report) -> TableSection:
    return TableSection(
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


def sections(report: Report, most_ranks: int) -> list[TableSection]:
    all_sections = [
        _kinds(report),
        _ranks(report, most_ranks),
        _phases(report),
        _steps(report),
        _path(report),
        _network_levels(report),
        _stragglers(report).cut(most_ranks),
        _collectives(report),
        _message_sizes(report),
        _syncs(report),
        _pauses(report),
        *work_sections(report, most_ranks),
    ]
    return [section for section in all_sections if section.rows]
