"""A plan as text, as a table, and as a page."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from chakra_tools.files import PathLike
from chakra_tools.planning.figures import LayoutFigures, PlanFigures
from chakra_tools.planning.search import TOO_CLOSE
from chakra_tools.report.render.html import Axis, Dot, Plot, Series, write_html
from chakra_tools.report.render.section import Figure, TableSection, count_of, size_of, time_of
from chakra_tools.text import Table, fit_verb, peak_text, rough_ms, short, size

_SHOWN_FOR_EACH_GPU = 5
_WORTH_A_HINT = 0.03  # of the step
PART_NAMES = {
    "compute": "compute",
    "recompute": "recomputation",
    "tensor_parallel": "tensor parallel",
    "context_parallel": "context parallel",
    "expert_parallel": "expert parallel",
    "data_parallel": "data parallel",
    "pipeline": "pipeline",
    "host": "host",
}

_MOST_BARS = 40  # for each GPU


def described(layout: LayoutFigures) -> str:
    """Return a layout as text, such as "tp 2, dp 32, microbatch 1". Most axes of size 1 are left out."""
    sizes = {"tp": layout.tp, "pp": layout.pp, "virtual": layout.virtual_stages, "cp": layout.cp, "ep": layout.ep}
    words = [f"{axis} {count}" for axis, count in sizes.items() if count > 1]
    words += [f"dp {layout.dp}", f"microbatch {layout.microbatch}"]
    if layout.recompute != "none":
        words.append(f"{layout.recompute} recompute")
    return ", ".join(words)


def heading(plan: PlanFigures) -> str:
    counts = " or ".join(f"{ranks:,}" for ranks in sorted({layout.ranks for layout in plan.layouts}))
    parameters = f"{plan.parameters / 1e9:,.3g}B" if plan.parameters < 999e9 else f"{plan.parameters / 1e12:,.3g}T"
    return (
        f"{short(plan.model)}, {parameters} parameters, on {counts} "
        f"{'rank' if counts == '1' else 'ranks'} in {plan.framework}: "
        f"{plan.batch:,} x {plan.sequence:,} tokens a step, in {plan.dtype}"
    )


def _by_offer(plan: PlanFigures) -> dict[str, list[LayoutFigures]]:
    """Return the layouts by a name for their GPU, and for their ranks and network if those vary."""
    gpus = list(plan.capacity_bytes)
    has_sizes = _has_sizes(plan)
    by_offer = defaultdict(list)
    for layout in sorted(plan.layouts, key=lambda layout: (gpus.index(layout.gpu), layout.ranks)):
        by_offer[_machine(layout, has_sizes)].append(layout)
    return by_offer


def _has_sizes(plan: PlanFigures) -> bool:
    return any(layout.ranks != plan.ranks for layout in plan.layouts)


def _machine(layout: LayoutFigures, has_sizes: bool) -> str:
    return ", ".join(filter(None, (layout.gpu, f"{layout.ranks:,} ranks" if has_sizes else "", layout.network)))


def _compares_clusters(plan: PlanFigures) -> bool:
    return len({(layout.ranks, layout.network) for layout in plan.layouts}) > 1


def section_of(layouts: list[LayoutFigures], with_gpu: bool) -> TableSection:
    header = ["GPU", "ranks", "network", "price", "layout", "step", "tokens/s/GPU", "MFU", "HFU", "memory"]
    header += ["days", "cost", "most lost to"]
    rows = [
        [
            layout.gpu,
            count_of(layout.ranks),
            layout.network,
            Figure(f"{layout.price or 0:,.6g}", layout.price),
            described(layout) + (" *" if layout.is_tied_with_best else ""),
            Figure(rough_ms(layout.step_us * 1000), layout.step_us),
            count_of(round(layout.tokens_per_s_per_gpu)),
            *(Figure("-" if share is None else f"{share:.1%}", share) for share in (layout.mfu, layout.hfu)),
            size_of(layout.reserved_bytes),
            Figure(f"{layout.days or 0:,.{1 if (layout.days or 0) >= 1 else 3}f}", layout.days),
            count_of(None if layout.cost is None else round(layout.cost)),
            _limit(layout) if layout.fits else fit_verb(layout.fits).upper(),
        ]
        for layout in layouts
    ]
    lead = f"Memory is what PyTorch reserves. A * marks those within {TOO_CLOSE - 1:.0%} of their GPU's best."
    lead += f" {_peaks(layouts)}"
    section = TableSection(key="layouts", title="Layouts", lead=lead, header=header, rows=list(rows))
    unknown = {"GPU": not with_gpu, "days": layouts[0].days is None, "cost": layouts[0].cost is None}
    unknown |= {key: len({getattr(layout, key) for layout in layouts}) == 1 for key in ("ranks", "network", "price")}
    for column in filter(unknown.get, unknown):
        section = section.without_column(column)
    return section


def _peaks(layouts: list[LayoutFigures]) -> str:
    peaks = dict.fromkeys(peak_text(layout.peak_dtype, layout.peak_tflops) for layout in layouts if layout.peak_dtype)
    of_mfu = f"MFU leaves recomputation out, and HFU counts it. Both are of {' or '.join(peaks)}. " if peaks else ""
    return f"{of_mfu}Memory is what the allocator reserves."


def _limit(layout: LayoutFigures) -> str:
    if layout.limited_by == "compute":
        return "nothing: compute bounds it"
    return f"{PART_NAMES[layout.limited_by]} ({layout.parts_us[layout.limited_by] / layout.step_us:.0%})"


def verdicts(plan: PlanFigures) -> Iterator[str]:
    for label, remedy in plan.would_fit.items():
        unfit = [layout for layout in plan.layouts if label in (layout.gpu, f"{layout.gpu} on {layout.ranks:,} ranks")]
        verb = "is sure to fit" if any(layout.fits is None for layout in unfit) else "fits"
        yield f"No layout {verb} the {size(plan.capacity_bytes[unfit[0].gpu])} of {label}. What would: {remedy}."
    fitting = [layout for layout in plan.layouts if layout.fits]
    if not fitting:
        return
    best = fitting[0]
    has_sizes = _has_sizes(plan)
    low_us, high_us = best.step_range_us
    yield (
        f"Fastest: {described(best)} on {_machine(best, has_sizes)}, at {rough_ms(best.step_us * 1000)} a step "
        f"(range {rough_ms(low_us * 1000)} to {rough_ms(high_us * 1000)})."
    )
    if len(fitting) > 1 and fitting[1].step_us > best.step_us:
        yield _why_faster(best, fitting[1])
    if tied := sum(layout.is_tied_with_best and layout.offer == best.offer for layout in fitting[1:]):
        yield f"{tied} other {'layout is' if tied == 1 else 'layouts are'} too close to it to tell apart (*)."
    cheapest = min(fitting, key=lambda layout: layout.cost or 0)
    if cheapest is not best:
        yield f"Cheapest: {described(cheapest)} on {_machine(cheapest, has_sizes)}."
    could_overlap = plan.framework == "megatron" and "--overlap-grad-reduce" not in best.flags
    if could_overlap and best.parts_us["data_parallel"] > _WORTH_A_HINT * best.step_us:
        yield "Megatron's default waits for its data-parallel collectives. Try --overlap-dp."


def _why_faster(best: LayoutFigures, second: LayoutFigures) -> str:
    extra_us = {part: second.parts_us[part] - best.parts_us[part] for part in PART_NAMES}
    lost = max(extra_us, key=extra_us.__getitem__)
    won = min(extra_us, key=extra_us.__getitem__)
    where = "" if second.offer == best.offer else " on the next cluster"
    text = f"The next, {described(second)}{where}, takes {rough_ms((second.step_us - best.step_us) * 1000)} longer: "
    text += f"{PART_NAMES[lost]} costs it {rough_ms(extra_us[lost] * 1000)} more"
    if -extra_us[won] > _WORTH_A_HINT * extra_us[lost]:
        text += f", and {PART_NAMES[won]} {rough_ms(-extra_us[won] * 1000)} less"
    return f"{text}."


def _parts_section(plan: PlanFigures) -> TableSection:
    by_offer = _by_offer(plan)
    rows: list[Sequence[str]] = [
        [f"{described(layout)} on {name}", *(time_of(layout.parts_us[part]) for part in PART_NAMES)]
        for name, layouts in by_offer.items()
        for layout in layouts[:_MOST_BARS]
    ]
    section = TableSection(key="parts", title="The parts", lead="", header=["layout", *PART_NAMES.values()], rows=rows)
    for part, name in PART_NAMES.items():
        if not any(layout.parts_us[part] for layout in plan.layouts):
            section = section.without_column(name)
    return section


def coverage(plan: PlanFigures) -> str:
    others = plan.not_replayed
    text = f"Layouts timed: {len(plan.layouts):,}."
    if any(others.values()):
        text += f" Of the others, {others['too_large']:,} need too much memory,"
        text += f" and {others['too_slow']:,} cannot be the fastest."
    return text


def plan_lines(plan: PlanFigures, output: str | None, page: str | None) -> Iterator[str | Table]:
    yield heading(plan)
    for gpu, capacity in plan.capacity_bytes.items():
        layouts = [layout for layout in plan.layouts if layout.gpu == gpu][:_SHOWN_FOR_EACH_GPU]
        if _compares_clusters(plan):
            layouts = [layouts[0] for layouts in _by_offer(plan).values() if layouts[0].gpu == gpu]
        section = section_of(layouts, with_gpu=False)
        yield f"\n{gpu}, with {plan.attention[gpu]} attention and {size(capacity)} for tensors:"
        yield Table(section.header, section.rows)
        yield _peaks(layouts)
    yield ""
    yield from verdicts(plan)
    yield coverage(plan)
    yield from map(str, plan.notes)
    if plan.layouts[0].fits:
        yield f"\nStart the fastest in {plan.framework} with:\n  {shlex.join(plan.layouts[0].flags)}"
        if variables := _variables(plan.layouts[0]):
            yield f"It needs {variables} in its environment."
        if plan.framework == "megatron":
            yield "These give the sizes and the layout. Add the config's other settings, such as those of RoPE."
    if page is not None:
        yield f"\nWrote the page to {page}"
    if output is not None:
        yield f"\nWrote the graphs of {described(plan.layouts[0])} to {output}"
    if plan.astra_sim_command:
        yield f"Run it in ASTRA-sim with:\n  {plan.astra_sim_command}"


def _variables(layout: LayoutFigures) -> str:
    return " ".join(f"{name}={value}" for name, value in layout.environment.items())


def write_plan_page(plan: PlanFigures, path: PathLike) -> None:
    by_gpu = _by_offer(plan)
    series = [Series(gpu, list(map(_dot, layouts))) for gpu, layouts in by_gpu.items()]
    speeds = [pick(layout.tokens_per_s_per_gpu for layout in plan.layouts) for pick in (min, max)]
    for gpu, capacity in plan.capacity_bytes.items():
        ends = [
            Dot(capacity / 1e9, speed * margin, radius=0) for speed, margin in zip(speeds, (0.98, 1.02), strict=True)
        ]
        series.append(Series(f"{gpu}'s room", ends, "dashed"))
    plot = Plot("Speed against memory", Axis("GB reserved on the fullest rank"), Axis("tokens/s on each GPU"), series)
    write_html(
        "plan.html",
        path,
        plan=plan,
        heading=heading(plan),
        verdicts=[*verdicts(plan), coverage(plan)],
        flags=shlex.join(plan.layouts[0].flags),
        variables=_variables(plan.layouts[0]),
        plot=plot,
        costs=_cost_plot([layouts[0] for layouts in by_gpu.values() if layouts[0].fits]),
        bars={gpu: list(map(_bar, layouts[:_MOST_BARS])) for gpu, layouts in by_gpu.items()},
        parts=PART_NAMES,
        parts_section=_parts_section(plan),
        section=section_of(plan.layouts, with_gpu=True),
    )


def _cost_plot(best: list[LayoutFigures]) -> Plot | None:
    """Plot the cost of each offer's fastest layout against its days. Without a price, GPU-hours stand for the cost."""
    lines = defaultdict(list)
    for layout in best:
        if layout.days is not None:
            cost = 24 * layout.days * layout.ranks if layout.cost is None else layout.cost
            low, high = (cost * end_us / layout.step_us for end_us in layout.step_range_us)
            title = f"{layout.ranks:,} ranks, {described(layout)}: {cost:,.0f} in {layout.days:,.3g} days"
            dot = Dot(layout.days, cost, title, y_range=(low, high))
            lines[", ".join(filter(None, (layout.gpu, layout.network)))].append(dot)
    if not lines:
        return None
    series = [Series(label, sorted(dots), "solid") for label, dots in lines.items()]
    unit = "GPU-hours" if best[0].cost is None else "cost"
    largest = max(dot.y for line in series for dot in line.dots)
    scale, suffix = (1e6, "M") if largest >= 1e6 else (1e3, "k") if largest >= 1e4 else (1, "")
    return Plot("Cost against days", Axis("days"), Axis(unit, write=lambda y: f"{y / scale:,.6g}{suffix}"), series)


def _dot(layout: LayoutFigures) -> Dot:
    title = f"{described(layout)}: {layout.tokens_per_s_per_gpu:,.0f} tokens/s"
    return Dot(layout.reserved_bytes / 1e9, layout.tokens_per_s_per_gpu, title, is_hollow=not layout.fits)


def _bar(layout: LayoutFigures) -> tuple[str, dict[str, float]]:
    return described(layout) + ("" if layout.fits else f" ({fit_verb(layout.fits)})"), layout.parts_us
