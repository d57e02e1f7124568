"""chakra report"""

from __future__ import annotations

import click

from chakra_tools.cli.common import groups_option, json_option, plain_errors, say, say_json


@click.command("report")
@click.argument("prefix")
@click.option("-o", "--output", metavar="FILE", help="Also write it as one self-contained HTML page.")
@groups_option
@json_option
@plain_errors
def command(prefix: str, output: str | None, groups: str | None, as_json: bool) -> None:
    """Say where the step goes, and what would shorten it."""
    from chakra_tools.files import refuse_overwrite, write_text
    from chakra_tools.job.store import job_files
    from chakra_tools.replay.player import play
    from chakra_tools.replay.settling import load_run
    from chakra_tools.report.analysis import analyse
    from chakra_tools.report.critical_path import critical_path
    from chakra_tools.report.page import as_html
    from chakra_tools.report.page_timeline import timeline_data
    from chakra_tools.report.sections import as_text

    if output:
        refuse_overwrite(output, job_files(prefix, groups))
    run = load_run(prefix, groups)
    schedule = play(run)
    path = critical_path(run.job, schedule)
    report = analyse(prefix, run, schedule, path)
    if output:
        write_text(output, as_html(report, timeline_data(report, run, schedule, path)))
    if as_json:
        say_json(report)
    else:
        say(as_text(report) + (f"\n\nThe page is {output}" if output else ""))
