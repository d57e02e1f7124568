"""chakra diff"""

from __future__ import annotations

import re
import sys

import click

from chakra_tools.cli.common import Command, json_option, page_option
from chakra_tools.cli.terminal import say, say_all, say_json


def _fraction(text: str) -> float:
    """A bare 5 could be 5% or 500%, so it is refused."""
    match = re.fullmatch(r"(\d{1,6}\.?\d*|\.\d+)\s*(%?)", text.strip())
    if not match or (not match.group(2) and float(match.group(1)) >= 1):
        raise click.BadParameter(f"{text!r} is not a share such as 5% or 0.05.")
    return float(match.group(1)) / (100 if match.group(2) else 1)


@click.command("diff", cls=Command)
@click.argument("a")
@click.argument("b", required=False, metavar="B")
@click.option("--fail-above", type=_fraction, metavar="5%", help="Exit 1 if B's step is that much slower than A's.")
@click.option(
    "--markdown", is_flag=False, flag_value="-", metavar="[FILE]", help="Print, or write, a summary for a pull request."
)
@page_option
@json_option
def command(
    a: str, b: str | None, fail_above: float | None, markdown: str | None, output: str | None, as_json: bool
) -> None:
    """Compare the steps of two jobs, measured or predicted. A and B are prefixes, or folders of traces."""
    from chakra_tools.api import load
    from chakra_tools.render.diff import as_text

    if b is None and markdown not in (None, "-"):  # --markdown took A for its file
        b = a
        a = str(markdown)
        markdown = "-"
    if b is None:
        raise click.UsageError("Missing argument 'B'.")
    if markdown == "-" and as_json:
        raise click.UsageError("With --json, give --markdown a file.")

    file = None if markdown == "-" else markdown
    diff = load(a).diff(load(b), page=output, fail_above=fail_above, markdown=file)
    if as_json:
        say_json(diff)
    elif markdown == "-":
        from chakra_tools.render.diff_markdown import as_markdown

        say(as_markdown(diff).rstrip())
    else:
        say_all(as_text(diff))
        if output:
            say(f"\nThe page is {output}")
        if diff.regression:
            say(f"\n{'Passed' if diff.regression.ok else 'Failed'}: {diff.regression.text}")
    sys.exit(1 if diff.regression and not diff.regression.ok else 0)
