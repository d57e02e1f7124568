"""chakra simulate"""

from __future__ import annotations

from typing import Any

import click

from chakra_tools.cli.common import Command, groups_option, json_option
from chakra_tools.cli.terminal import say, say_all, say_json


@click.command("simulate", cls=Command)
@click.argument("prefix")
@click.option("--astra-sim", metavar="PROGRAM", help="ASTRA-sim's analytical backend.  [default: from the PATH]")
@click.option("--system", metavar="FILE", help="Its system file.  [default: PREFIX.system.json]")
@click.option("--network", metavar="FILE", help="Its network file.  [default: PREFIX.network.yml]")
@click.option("-o", "--output", metavar="PREFIX", help="Write its run there, as a job for report and diff.")
@groups_option
@json_option
def command(prefix: str, as_json: bool, **options: Any) -> None:
    """Run ASTRA-sim on the graphs, and say why its step differs from ours."""
    from chakra_tools.render.simulation import simulation_lines
    from chakra_tools.simulate_api import simulate

    result = simulate(prefix, **options)
    if as_json:
        say_json(result)
        return
    say_all(simulation_lines(result))
    if options["output"] is not None:
        say(f"\nWrote ASTRA-sim's run to {options['output']}")
