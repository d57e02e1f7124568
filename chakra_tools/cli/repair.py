"""chakra repair"""

from __future__ import annotations

import sys

import click

from chakra_tools.cli.check import finding_lines
from chakra_tools.cli.common import Command, groups_option, json_option
from chakra_tools.cli.terminal import say, say_json


@click.command("repair", cls=Command)
@click.argument("prefix")
@click.option("-o", "--output", metavar="PREFIX", required=True, help="Where to write the mended graphs.")
@click.option("--accept-edits", is_flag=True, help="Take graphs whose checksum is wrong as edited on purpose.")
@groups_option
@json_option
def command(prefix: str, output: str, accept_edits: bool, groups: str | None, as_json: bool) -> None:
    """Write mended copies of a job's graphs. Exits 1 if a fault is left."""
    from chakra_tools.storage.check_and_repair import repair_job

    result = repair_job(prefix, output, groups=groups, accept_edits=accept_edits)
    if as_json:
        say_json(result)
    else:
        lines = [*map(str, result.notes), *(f"changed: {change}" for change in result.changes)]
        lines += finding_lines("fault", result.faults)
        say("\n".join([*lines, f"{output}: {len(result.changes):,} changes, {len(result.faults) or 'no'} faults left"]))
    sys.exit(0 if result.ok else 1)
