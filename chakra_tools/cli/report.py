"""chakra report"""

from __future__ import annotations

import click

from chakra_tools.cli.common import Command, groups_option, json_option, step_option
from chakra_tools.cli.terminal import say_all, say_json


@click.command("report", cls=Command)
@click.argument("prefix")
@click.option("-o", "--output", metavar="FILE", help="Also write it as one self-contained HTML page.")
@step_option
@groups_option
@json_option
def command(prefix: str, output: str | None, step: int | None, groups: str | None, as_json: bool) -> None:
    """Say where the step goes, and what would shorten it."""
    from chakra_tools.api import load
    from chakra_tools.render.sections import as_text

    job = load(prefix, groups=groups)
    report = job.report(step=step, page=output)
    if as_json:
        say_json(report)
    else:
        say_all([*as_text(report), *([f"\nThe page is {output}"] if output else [])])
