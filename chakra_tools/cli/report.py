"""chakra report"""

from __future__ import annotations

from typing import Any

import click

from chakra_tools.cli.common import Command, groups_option, json_option, page_option, rank_set, step_option
from chakra_tools.cli.hardware_options import traced_gpu_option
from chakra_tools.cli.terminal import say, say_all, say_json


@click.command("report", cls=Command)
@click.argument("prefix")
@page_option
@click.option("--ranks", type=rank_set, metavar="LIST", help="The ranks that the page's timeline draws, as in 0,2-5.")
@click.option("--brief", is_flag=True, help="Print only the verdict and the findings.")
@step_option
@traced_gpu_option
@groups_option
@json_option
def command(prefix: str, output: str | None, brief: bool, groups: str | None, as_json: bool, **options: Any) -> None:
    """Say where the step goes, and what would shorten it."""
    from chakra_tools.api import load
    from chakra_tools.render.report_text import as_text, summary

    report = load(prefix, groups=groups).report(page=output, **options)
    if as_json:
        say_json(report)
    else:
        say_all(summary(report) if brief else as_text(report))
        if output:
            say(f"\nThe page is {output}")
