"""chakra diff"""

from __future__ import annotations

import click

from chakra_tools.cli.common import Command, json_option, page_option
from chakra_tools.cli.terminal import say, say_all, say_json


@click.command("diff", cls=Command)
@click.argument("a")
@click.argument("b")
@page_option
@json_option
def command(a: str, b: str, output: str | None, as_json: bool) -> None:
    """Compare the steps of two jobs, measured or predicted. A and B are prefixes."""
    from chakra_tools.api import load
    from chakra_tools.render.diff import as_text

    diff = load(a).diff(load(b), page=output)
    if as_json:
        say_json(diff)
    else:
        say_all(as_text(diff))
        if output:
            say(f"\nThe page is {output}")
