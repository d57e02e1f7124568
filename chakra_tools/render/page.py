"""The report as one HTML page that loads nothing. Every name from a trace is escaped on its way in."""

from __future__ import annotations

import json
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

from chakra_tools.analysis.breakdown import RankTime
from chakra_tools.analysis.report import Report
from chakra_tools.files import PathLike, write_text
from chakra_tools.render.page_timeline import timeline_data
from chakra_tools.render.sections import NO_FINDINGS, PARTS, Section, parts_of, profiler_line, sections, trust_lines
from chakra_tools.replay.periods import place_of_step
from chakra_tools.replay.run import Run
from chakra_tools.text import is_number, ms, short

_MOST_BARS = 16


def write_page(report: Report, run: Run, step: int | None, path: PathLike) -> None:
    write_text(path, as_html(report, timeline_data(report, run, place_of_step(run.job, step))))


def as_html(report: Report, timeline: dict[str, Any]) -> str:
    assets = files("chakra_tools.render")
    tables = list(sections(report))
    shown, count = len(timeline["ranks"]), len(report.ranks)
    limits = (
        [f"It shows {shown} of {count:,} ranks: the slowest, the worst stragglers, and a spread."]
        if shown < count
        else []
    )
    limits += [f"{timeline['leftOut']:,} short or deeply nested events are left out."] if timeline["leftOut"] else []
    how = "a prediction" if report.trust.changes else "as profiled"
    return Template(assets.joinpath("page.html").read_text(encoding="utf-8")).substitute(
        title=escape(report.prefix),
        summary=f"{count:,} rank{'s' * (count > 1)} · step time {ms(report.step_us * 1000)} · {how}",
        findings=(f"<p>{escape(warning)}</p>" if (warning := profiler_line(report)) else "") + _findings(report),
        ranks=_section(tables[0], _legend() + _chart(report.ranks)),
        limits=" ".join([*limits, "<code>chakra timeline</code> writes them all."] if limits else []),
        sections="\n".join(map(_section, tables[1:])),
        trust="".join(f"<li>{escape(line)}</li>" for line in trust_lines(report.trust)),
        data=json.dumps(timeline, separators=(",", ":")).replace("<", "\\u003c"),
        style=assets.joinpath("page.css").read_text(encoding="utf-8"),
        script=assets.joinpath("page.js").read_text(encoding="utf-8"),
    )


def _findings(report: Report) -> str:
    items = (
        f'<li><span class="saving">&minus;{finding.share:.1%}</span>'
        f"<div><p>{escape(finding.text)}</p><code>{escape(finding.command)}</code></div></li>"
        for finding in report.findings
    )
    return f'<ol class="findings">{"".join(items)}</ol>' if report.findings else f"<p>{NO_FINDINGS}</p>"


def _legend() -> str:
    keys = (f'<span><i class="part{place}"></i>{name}</span>' for place, name in enumerate(PARTS))
    return f'<p class="legend">{"".join(keys)}</p>'


def _chart(times: list[RankTime]) -> str:
    """A bar for each rank; with many ranks, a column."""
    longest = max(time.step_us for time in times) or 1
    if len(times) <= _MOST_BARS:
        rows = []
        for time in times:
            parts = (
                f'<i class="part{place}" style="width:{part / longest:.3%}" '
                f'title="{PARTS[place]}: {ms(part * 1000)}"></i>'
                for place, part in enumerate(parts_of(time))
            )
            rows.append(f"<span>rank {time.rank}</span><div>{''.join(parts)}</div>")
        return f'<div class="bars">{"".join(rows)}</div>'
    columns = []
    for column, time in enumerate(times):
        top, shapes = 100.0, []
        for place, part in enumerate(parts_of(time)):
            height = 100 * part / longest
            top -= height
            shapes += [f'<rect class="part{place}" x="{column}" y="{top:.1f}" width="1" height="{height:.1f}"/>'] * (
                height > 0.05
            )
        columns.append(f"<g><title>rank {time.rank}: {ms(time.step_us * 1000)}</title>{''.join(shapes)}</g>")
    labels = "".join(f"<span>rank {times[(len(times) - 1) * place // 4].rank}</span>" for place in range(5))
    return (
        f'<svg class="columns" viewBox="0 0 {len(times)} 100" preserveAspectRatio="none" role="img" '
        f'aria-label="The step of each rank">{"".join(columns)}</svg><div class="axis">{labels}</div>'
    )


def _section(section: Section, chart: str = "") -> str:
    numeric = [all(map(is_number, column)) for column in zip(*section.rows, strict=True)]
    classes = [' class="number"' if right else "" for right in numeric]
    head = "".join(f"<th{style}>{escape(name)}</th>" for name, style in zip(section.header, classes, strict=True))
    heaviest, rows = max(section.weights, default=0) or 1, []
    for place, row in enumerate(section.rows):
        cells = [
            f'<td{style} title="{escape(short(cell, 2000))}">{escape(short(cell, 72))}</td>'
            if len(cell) > 72
            else f"<td{style}>{escape(cell)}</td>"
            for cell, style in zip(row, classes, strict=True)
        ]
        cells += [
            f'<td class="weight"><i style="width:{weight / heaviest:.1%}"></i></td>'
            for weight in section.weights[place : place + 1]
        ]
        rows.append(f"<tr>{''.join(cells)}</tr>")
    more = f'<p class="lead">And {section.left_out:,} more, in <code>--json</code>.</p>' if section.left_out else ""
    return (
        f'<section id="{section.key}"><h2>{escape(section.title)}</h2><p class="lead">{escape(section.lead)}</p>{chart}'
        f'<div class="scroll"><table><thead><tr>{head}{"<th></th>" * bool(section.weights)}</tr></thead>'
        f"<tbody>{''.join(rows)}</tbody></table></div>{more}</section>"
    )
