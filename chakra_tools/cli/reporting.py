"""The commands that show a job: report, diff, timeline, dump and draw."""

from __future__ import annotations

import sys
from typing import Any

import click

from chakra_tools.cli.common import (
    Command,
    finite,
    groups_option,
    guard,
    json_option,
    page_option,
    rank_set,
    step_option,
)
from chakra_tools.cli.options import take_cluster, traced_gpu_option, untimed_options
from chakra_tools.cli.terminal import printing, say, say_all, say_json
from chakra_tools.text import quantity_in


@click.command("report", cls=Command)
@click.argument("prefix")
@page_option
@click.option("--ranks", type=rank_set, metavar="LIST", help="The ranks that the page's timeline draws, as in 0,2-5.")
@click.option("--brief", is_flag=True, help="Print only the verdict and the findings.")
@step_option
@traced_gpu_option
@untimed_options
@groups_option
@json_option
def report_command(
    prefix: str, output: str | None, brief: bool, groups: str | None, as_json: bool, **options: Any
) -> None:
    """Say where the step goes, and what would shorten it."""
    from chakra_tools.api.job import load
    from chakra_tools.report.render.text import as_text, summary

    cluster = take_cluster(options)
    gpu = options.pop("gpu")
    job = load(prefix, groups=groups)
    report = (job._on(cluster) if gpu is None else job.timed(gpu, cluster)).report(page=output, **options)
    if as_json:
        say_json(report)
    else:
        say_all(summary(report) if brief else as_text(report))
        if output:
            say(f"\nThe page is {output}")


def _fraction(text: str) -> float:
    """Parse a share such as 5% or 0.05. A bare 5 could be 5% or 500%, so it is refused."""
    if (percent := quantity_in(text, {"%": 1})) is not None:
        return percent / 100
    fraction = quantity_in(text, {"": 1})
    if fraction is None or fraction >= 1:
        raise click.BadParameter(f"{text!r} is not a share such as 5% or 0.05.")
    return fraction


@click.command("diff", cls=Command)
@click.argument("a")
@click.argument("b", required=False, metavar="B")
@click.option("--fail-above", type=_fraction, metavar="5%", help="Exit 1 if B's step is that much slower than A's.")
@click.option(
    "--markdown", is_flag=False, flag_value="-", metavar="[FILE]", help="Print, or write, a summary for a pull request."
)
@click.option("--step", type=int, multiple=True, metavar="N", help="Compare this step. Give it twice for A's and B's.")
@page_option
@json_option
def diff_command(
    a: str,
    b: str | None,
    step: tuple[int, ...],
    fail_above: float | None,
    markdown: str | None,
    output: str | None,
    as_json: bool,
) -> None:
    """Compare the steps of two jobs, measured or predicted. A and B are prefixes, or folders of traces."""
    from chakra_tools.api.job import load
    from chakra_tools.report.render.diff import as_text

    if b is None and markdown not in (None, "-"):  # --markdown took A for its file
        b = a
        a = str(markdown)
        markdown = "-"
    if b is None:
        raise click.UsageError("Missing argument 'B'.")
    if markdown == "-" and as_json:
        raise click.UsageError("With --json, give --markdown a file.")

    file = None if markdown == "-" else markdown
    diff = load(a).diff(load(b), page=output, fail_above=fail_above, markdown=file, step=step or None)
    if as_json:
        say_json(diff)
    elif markdown == "-":
        from chakra_tools.report.render.diff import as_markdown

        say(as_markdown(diff).rstrip())
    else:
        say_all(as_text(diff))
        if output:
            say(f"\nThe page is {output}")
        if diff.regression:
            say(f"\n{'Passed' if diff.regression.ok else 'Failed'}: {diff.regression.text}")
    sys.exit(1 if diff.regression and not diff.regression.ok else 0)


@click.command("timeline", cls=Command)
@click.argument("prefix")
@click.option("-o", "--output", metavar="FILE", required=True, help="The Chrome trace to write.")
@click.option("--replayed", is_flag=True, help="Show our replay rather than the measured times.")
@click.option("--astra-log", metavar="FILE", help="Show ASTRA-sim's run of these graphs, from its log.")
@click.option("--step", type=int, metavar="N", help="Show only this step.")
@groups_option
@json_option
def timeline_command(
    prefix: str, output: str, replayed: bool, astra_log: str | None, step: int | None, groups: str | None, as_json: bool
) -> None:
    """Write all ranks as one trace for Perfetto."""
    from chakra_tools.convert.cached_jobs import open_job
    from chakra_tools.et.astra.simulator import logged_schedule, parts_of_log
    from chakra_tools.job.replay.laws import require_times
    from chakra_tools.job.replay.measured import measured_schedule
    from chakra_tools.job.replay.periods import step_index_of
    from chakra_tools.job.replay.run import measured_run
    from chakra_tools.notes import Notes
    from chakra_tools.report.render import timeline
    from chakra_tools.report.render.timeline import write_chrome_trace

    if replayed and astra_log:
        raise click.UsageError("Give --replayed or --astra-log, not both.")
    job, inputs = open_job(prefix, groups)
    guard([*inputs, *(parts_of_log(astra_log) if astra_log else ())], [output])
    notes = Notes(job.notes)
    step_index = step_index_of(job, step)
    if not (replayed or astra_log or job.nodes.start.any()):
        replayed = True
        notes.say("warning", "no_start_times", "these graphs record no start times, so the replay is shown")
    if astra_log:
        source = "ASTRA-sim's"
        events = timeline.logged_events(job, logged_schedule(job, astra_log, notes), step_index)
    elif replayed:
        require_times(job)
        source = "replayed"
        events = timeline.replayed_events(job, measured_run(job).schedule(), step_index)
    else:
        source = "predicted" if job.changes else "measured"
        events = timeline.measured_events(job, measured_schedule(job), step_index)
    count = write_chrome_trace(events, output, {"chakra_tools": "timeline", "displayTimeUnit": "ms"})
    if as_json:
        say_json({"output": output, "ranks": len(job.ranks), "events": count, "notes": list(notes)})
    else:
        say_all([*map(str, notes), f"{output}: {count:,} events of {len(job.ranks):,} ranks, at {source} times"])


@click.command("dump", cls=Command)
@click.argument("file")
@click.option("--json", "as_json", is_flag=True, help="Give a failure as JSON too.")
def dump_command(file: str, as_json: bool) -> None:
    """Print an .et file as JSON Lines: its metadata, then each node."""
    from chakra_tools.et.dump import json_lines

    with printing(sys.stdout):
        sys.stdout.writelines(f"{line}\n" for line in json_lines(file))
        sys.stdout.flush()


@click.command("draw", cls=Command)
@click.argument("file")
@click.option("-o", "--output", metavar="FILE", required=True, help="An .svg, .pdf, .dot or .graphml file.")
@click.option("--around", type=int, multiple=True, metavar="ID", help="Start from this node.")
@click.option("--match", metavar="REGEX", help="Start from the nodes whose names match.")
@click.option(
    "--from-us", type=float, callback=finite, help="Only nodes that start this long after the rank does, or later."
)
@click.option("--to-us", type=float, callback=finite, help="Only nodes that start by then.")
@click.option("--hops", type=click.IntRange(min=0), help="Add all within so many edges.  [default: 3 around, 1 match]")
@json_option
def draw_command(file: str, output: str, as_json: bool, **region: Any) -> None:
    """Draw one rank's graph, or a region of it."""
    from chakra_tools.report.render.drawing import Region, draw

    drawing = draw(file, output, Region(**region))
    if as_json:
        say_json(drawing)
    else:
        say(f"{output}: {drawing.nodes:,} of {drawing.nodes + drawing.nodes_left_out:,} nodes")
