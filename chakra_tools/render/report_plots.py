"""The roofline, messages against the link, and memory over time."""

from __future__ import annotations

import math
from collections import defaultdict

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


def plots_of(report: Report, job: Job) -> dict[str, Plot]:
    """By the key of the table that each goes with."""
    found = {"families": _roofline(report), "sizes": _messages(report), "memory": _memory(report, job)}
    return {key: plot for key, plot in found.items() if plot}


def _radius(share: float) -> float:
    return 2.5 + 8 * math.sqrt(share)


def _roofline(report: Report) -> Plot | None:
    costed = [(work, work.tflops, work.tb_per_s) for work in report.shapes if work.tflops and work.tb_per_s]
    if not costed:
        return None
    families: dict[str, list[Dot]] = defaultdict(list)
    for work, tflops, tb_per_s in costed[:_MOST_DOTS]:
        title = f"{short(work.operator)} {short(tidy_shapes(work.shapes))}: {time_of(work.time_us)}"
        title += f", {rate_of(tflops)} TFLOP/s, {rate_of(tb_per_s)} TB/s"
        family = work.family if work.family in families or len(families) < _MOST_SERIES else "the rest"
        families[family].append(
            Dot(tflops / tb_per_s, tflops, title, work.place, _radius(work.time_us / costed[0][0].time_us))
        )
    series = [Series(*item) for item in families.items()]
    x = Axis("FLOPs a byte", is_log=True)
    if limits := report.limits:
        ridges = {dtype: rate / limits.tb_per_s for dtype, rate in limits.tflops.items()}
        x.fit([*(dot.x for one in series for dot in one.dots), *ridges.values()])
        left = x.ticks[0]
        right = x.ticks[-1]
        for dtype, ridge in ridges.items() or [("memory", right)]:
            corners = (left, left), (ridge, ridge), (right, ridge)
            dots = [Dot(at, height * limits.tb_per_s, radius=0) for at, height in corners]
            series.append(Series(f"{dtype} limit", dots, "dashed"))
    title = f"Roofline: the {min(len(costed), _MOST_DOTS)} costliest shapes; a larger dot takes more time"
    return Plot(title, x, Axis("TFLOP/s", is_log=True), series)


def _messages(report: Report) -> Plot | None:
    kinds: dict[str, list[Dot]] = defaultdict(list)
    for calls in report.message_sizes[:_MOST_DOTS]:
        if calls.bytes and (rate := calls.bus_bandwidth_gbs):
            each = calls.bytes / calls.calls
            bound = "at least " * (not calls.waiting_known)
            title = f"{calls.kind} in {short(group_of(calls))}: {calls.calls:,} of {size(each)}"
            title += f", {bound}{rate_of(rate)} GB/s"
            kinds[calls.kind].append(Dot(each, rate, title, calls.place, 4.5, is_hollow=bool(bound)))
    if not kinds:
        return None
    series = [Series(*item) for item in kinds.items()]
    x = Axis("bytes a call", is_log=True, write=_round_size)
    x.fit([dot.x for one in series for dot in one.dots])
    links = (
        {"within a node": report.limits.link_gbs, "between nodes": report.limits.network_gbs} if report.limits else {}
    )
    for name, rate in links.items():
        if rate:
            series.append(Series(f"link {name}", [Dot(x.ticks[end], rate, radius=0) for end in (0, -1)], "dashed"))
    is_bound = any(dot.is_hollow for one in series for dot in one.dots)
    title = "Bus bandwidth by message size" + "; a hollow dot is at least that" * is_bound
    return Plot(title, x, Axis("GB/s", is_log=True), series)


def _round_size(count: float) -> str:
    return size(count).replace(".0 ", " ")


def _memory(report: Report, job: Job) -> Plot | None:
    """Of the fullest ranks that differ."""
    unlike = {f"{one.peak_bytes:.2e}": one for one in reversed(fullest_first(report.memory))}
    shown = fullest_first(list(unlike.values()))[:_MOST_CURVES]
    series = []
    for one in shown:
        index = job.ranks.index(one.rank)
        curve = memory.curve if (memory := job.infos[index].memory) else []
        rows = job.nodes.rows_of(index, [node for node, _ in curve])
        dots = list[Dot]()
        points = [
            (job.start_in_rank[row] / 1e6, *point) for row, point in zip(rows, curve, strict=True) if row != NO_ROW
        ]
        for time, node, used in sorted(points):
            dots += [Dot(time, dots[-1].y, radius=0)] if dots else []
            is_peak = NodeRef(one.rank, node) == one.place
            dots.append(Dot(time, used, f"peak: {size(used)}", one.place) if is_peak else Dot(time, used, radius=0))
        series += [Series(f"rank {one.rank}", dots, "solid")] if dots else []
    if not series:
        return None
    x = Axis("ms")
    x.fit([dot.x for one in series for dot in one.dots])
    if (room := shown[0].capacity_bytes) and (shown[0].peak_bytes or 0) > _WORTH_SHOWING * room:
        series.append(Series("the GPU's room", [Dot(x.ticks[end], room, radius=0) for end in (0, -1)], "dashed"))
    return Plot("Memory over time", x, Axis("memory", write=_round_size), series)
