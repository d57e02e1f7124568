"""A report's tables of what is computed, at what rates, and in how much memory."""

from __future__ import annotations

import re

from chakra_tools.analysis.memory import RankMemory
from chakra_tools.analysis.report import Report
from chakra_tools.analysis.roofline import Limits, RooflineRow
from chakra_tools.records import MEMORY_PARTS
from chakra_tools.render.section import NONE, Figure, Section, at_least, count_of, rate_of, share_of, size_of, time_of
from chakra_tools.text import size

_FOUND_BY = {
    "kineto": "as Kineto recorded it",
    "lifetimes": "estimated from the tensors' lifetimes, without workspaces",
    "dry_run": "from the dry run's tensors, without workspaces",
}
_NEARLY_ALL = 0.95


def _kernels(report: Report) -> Section:
    return Section(
        "kernels",
        "The costliest kernels",
        "Calls and time are for one rank, on average.",
        ("kernel", "operator", "calls", "time"),
        [(s.name, s.detail, count_of(s.calls_per_rank), time_of(s.time_us)) for s in report.kernels],
        [spot.place for spot in report.kernels],
        bar_column=3,
    )


def _limits_text(limits: Limits | None) -> str:
    if limits is None:
        return "No GPU is known, so there are no limits to hold them against; --traced-gpu names one."
    peaks = "".join(f"{rate:,g} {dtype} TFLOP/s, " for dtype, rate in limits.tflops.items())
    text = f"{limits.gpu} peaks at {peaks}{limits.tb_per_s:g} TB/s."
    if limits.flop_utilisation is None:
        return f"{text} Model FLOP utilisation is unknown: the trace lacks the shapes of its matmuls."
    bound = "at least " * ((limits.flops_known_share or 0) < _NEARLY_ALL)
    return f"{text} Model FLOP utilisation is {bound}{100 * limits.flop_utilisation:.3g}%, recomputation included."


def _rates(work: RooflineRow, has_limits: bool) -> list[Figure]:
    shares = [share for share in (work.share_of_peak_flops, work.share_of_peak_bandwidth) if share is not None]
    nearest = [share_of(max(shares, default=None))] * has_limits
    return [count_of(work.calls), time_of(work.time_us), rate_of(work.tflops), rate_of(work.tb_per_s), *nearest]


def tidy_shapes(shapes: str) -> str:
    """Such as 8x64, 64x32."""
    return ", ".join(sides.replace(" ", "").replace(",", "x") for sides in re.findall(r"\[(\d[\d, ]*)\]", shapes))


def _work(report: Report) -> list[Section]:
    has_limits = report.limits is not None
    rates = "calls", "time", "TFLOP/s", "TB/s", *["of the nearer limit"] * has_limits
    lead = "For one rank, on average. Rates are of the part whose shapes are known."
    families = Section(
        "families",
        "Work by family",
        f"{lead} {_limits_text(report.limits)}" if report.kernels else lead,
        ("family", *rates, "shapes known"),
        [(work.family, *_rates(work, has_limits), share_of(work.costed_share)) for work in report.families],
        [work.place for work in report.families],
        bar_column=2,
    )
    shapes = Section(
        "shapes",
        "Operators by shape",
        lead,
        ("operator", "family", "inputs", *rates),
        [(w.operator, w.family, f"{tidy_shapes(w.shapes)} {w.dtype}", *_rates(w, has_limits)) for w in report.shapes],
        [work.place for work in report.shapes],
        bar_column=4,
    )
    return [families, shapes]


def _modules(report: Report) -> Section:
    return Section(
        "modules",
        "Modules and source lines",
        "The innermost nn.Module and line of your own code around each operator; for one rank, on average.",
        ("module", "source", "operators", "host", "device"),
        [
            (s.module or "-", s.source or "-", count_of(s.operators), time_of(s.host_us), time_of(s.device_us))
            for s in report.modules
        ],
        [site.place for site in report.modules],
        bar_column=4 if report.kernels else 3,
    )


def fullest_first(memory: list[RankMemory]) -> list[RankMemory]:
    return sorted((one for one in memory if one.peak_bytes is not None), key=lambda one: -(one.peak_bytes or 0))


def memory_line(fullest: RankMemory) -> str:
    text = f"Rank {fullest.rank} needs the most, {at_least(size_of(fullest.peak_bytes), fullest.at_least)}"
    text += f", {_FOUND_BY[fullest.found_by or '']}."
    if fullest.fits is None or fullest.capacity_bytes is None:
        return text
    verb = "fits" if fullest.fits else "does not fit"
    return f"{text} It {verb} the {size(fullest.capacity_bytes)} that its GPU has for tensors."


def _memory(report: Report) -> Section:
    known = fullest_first(report.memory)
    parts = [part for part in MEMORY_PARTS if any(part in one.parts for one in known)]
    return Section(
        "memory",
        "Peak memory",
        memory_line(known[0]) if known else "",
        ("rank", "peak", *(part.replace("_", " ") for part in parts), "fits"),
        [
            (
                Figure(str(one.rank), one.rank),
                at_least(size_of(one.peak_bytes), one.at_least),
                *(size_of(one.parts[part]) if part in one.parts else NONE for part in parts),
                {True: "yes", False: "no", None: "unknown"}[one.fits],
            )
            for one in known
        ],
        [one.place or one.rank for one in known],
        bar_column=1,
    )


def work_sections(report: Report, most_ranks: int) -> list[Section]:
    return [_kernels(report), *_work(report), _modules(report), _memory(report).cut(most_ranks)]
