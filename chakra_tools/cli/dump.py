"""chakra dump"""

from __future__ import annotations

import sys

import click

from chakra_tools.cli.common import plain_errors


@click.command("dump")
@click.argument("file")
@click.option("--json", is_flag=True, expose_value=False, help="Changes nothing: the output is always JSON.")
@plain_errors
def command(file: str) -> None:
    """Print an .et file as JSON Lines: its metadata, then each node."""
    from chakra_tools.render.dump import json_lines

    sys.stdout.writelines(f"{line}\n" for line in json_lines(file))
    sys.stdout.flush()
