"""The roofline, messages against the link, and memory over time."""

from __future__ import annotations

import math
from collections import defaultdict

from chakra_tools.analysis.memory import RankMemory
from chakra_tools.analysis.report import Report
from chakra_tools.analysis.typical_step import NodeRef
from chakra_tools.model.job import Job
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.render.plot import Axis, Dot, Plot, Series
from chakra_tools.render.section import rate_of, time_of
from chakra_tools.render.sections import group_of
from chakra_tools.render.work_sections import fullest_first, tidy_shapes
from chakra_tools.text import short, size

_MOST_DOTS = 150
_MOST_SERIES = 6
_MOST_CURVES = 4
_WORTH_SHOWING = 0.25  # of a GPU's memory


def plots_of(report: Report, job: Job | None) -> dict[str, Plot]:
    """Return the plots, by the key of the table that each goes with. That of memory needs the job."""
    plots = {"families": _roofline(report), "sizes": _messages(report), "memory": job and _memory(report, job)}
    return {key: plot for key, plot in plots.items() if plot}


def _radius(share: float) -> float:
    return 2.5 + 8 * math.sqrt(share)


def _roofline(report: Report) -> Plot | None:
    costed = [(work, work.tflops, work.tb_per_s) for work in report.shapes if work.tflops and work.tb_per_s]
    if not costed:
        return None
    longest_us = costed[0][0].time_us
    families: dict[str, list[Dot]] = defaultdict(list)
    for work, tflops, tb_per_s in costed[:_MOST_DOTS]:
        title = f"{short(work.operator)} {short(tidy_shapes(work.shapes))}: {time_of(work.time_us)}"
        title += f", {rate_of(tflops)} TFLOP/s, {rate_of(tb_per_s)} TB/s"
        family = work.family if work.family in families or len(families) < _MOST_SERIES else "the rest"
        radius = _radius(work.time_us / longest_us)
        families[family].append(Dot(x=tflops / tb_per_s, y=tflops, title=title, place=work.place, radius=radius))
    series = [Series(*item) for item in families.items()]
    x = Axis("FLOPs a byte", is_log=True)
    if limits := report.limits:
        ridges = {dtype: rate / limits.tb_per_s for dtype, rate in limits.tflops.items()}
        x.fit([*(dot.x for line in series for dot in line.dots), *ridges.values()])
        left = x.ticks[0]
        right = x.ticks[-1]
        for dtype, ridge in ridges.items() or [("memory", right)]:
            corners = (left, left), (ridge, ridge), (right, ridge)
            dots = [Dot(intensity, height * limits.tb_per_s, radius=0) for intensity, height in corners]
            series.append(Series(f"{dtype} limit", dots, "dashed"))
    title = f"Roofline: the {min(len(costed), _MOST_DOTS)} costliest shapes; a larger dot takes more time"
    return Plot(title, x, Axis("TFLOP/s", is_log=True), series)


def _messages(report: Report) -> Plot | None:
    kinds: dict[str, list[Dot]] = defaultdict(list)
    for traffic in report.message_sizes[:_MOST_DOTS]:
        if traffic.bytes and (rate := traffic.bus_bandwidth_gbs):
            message_bytes = traffic.bytes / traffic.calls
            bound = "" if traffic.waiting_known else "at least "
            title = f"{traffic.kind} in {short(group_of(traffic))}: {traffic.calls:,} of {size(message_bytes)}"
            title += f", {bound}{rate_of(rate)} GB/s"
            dot = Dot(x=message_bytes, y=rate, title=title, place=traffic.place, radius=4.5, is_hollow=bool(bound))
            kinds[traffic.kind].append(dot)
    if not kinds:
        return None
    series = [Series(*item) for item in kinds.items()]
    x = Axis("bytes a call", is_log=True, write=_round_size)
    x.fit([dot.x for line in series for dot in line.dots])
    links = (
        {"within a node": report.limits.link_gbs, "between nodes": report.limits.network_gbs} if report.limits else {}
    )
    for name, rate in links.items():
        if rate:
            series.append(Series(f"link {name}", [Dot(x.ticks[end], rate, radius=0) for end in (0, -1)], "dashed"))
    title = "Bus bandwidth by message size"
    if any(dot.is_hollow for line in series for dot in line.dots):
        title += "; a hollow dot is at least that"
    return Plot(title, x, Axis("GB/s", is_log=True), series)


def _round_size(count: float) -> str:
    return size(count).replace(".0 ", " ")


def _memory(report: Report, job: Job) -> Plot | None:
    """Plot the fullest ranks whose peaks differ."""
    by_peak = {f"{memory.peak_bytes:.2e}": memory for memory in reversed(fullest_first(report.memory))}
    shown = fullest_first(list(by_peak.values()))[:_MOST_CURVES]
    series = []
    for memory in shown:
        dots = _memory_curve(memory, job)
        if dots:
            series.append(Series(f"rank {memory.rank}", dots, "solid"))
    if not series:
        return None
    x = Axis("ms")
    x.fit([dot.x for line in series for dot in line.dots])
    capacity = shown[0].capacity_bytes
    if capacity and (shown[0].peak_bytes or 0) > _WORTH_SHOWING * capacity:
        series.append(Series("the GPU's room", [Dot(x.ticks[end], capacity, radius=0) for end in (0, -1)], "dashed"))
    return Plot("Memory over time", x, Axis("memory", write=_round_size), series)


def _memory_curve(memory: RankMemory, job: Job) -> list[Dot]:
    index = job.ranks.index(memory.rank)
    recorded = job.infos[index].memory
    curve = recorded.curve if recorded else []
    rows = job.nodes.rows_of(index, [node for node, _ in curve])
    points = []
    for row, (node, used) in zip(rows, curve, strict=True):
        if row != NO_ROW:
            points.append((job.start_in_rank[row] / 1e6, node, used))
    dots: list[Dot] = []
    for time_ms, node, used in sorted(points):
        if dots:
            dots.append(Dot(time_ms, dots[-1].y, radius=0))  # the corner of the stair
        if NodeRef(memory.rank, node) == memory.place:
            dots.append(Dot(time_ms, used, title=f"peak: {size(used)}", place=memory.place))
        else:
            dots.append(Dot(time_ms, used, radius=0))
    return dots
