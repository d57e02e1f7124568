"""chakra scale"""

from __future__ import annotations

import click

from chakra_tools.cli.common import MOST_RANKS, Command, json_option
from chakra_tools.cli.replay import show


@click.command("scale", cls=Command)
@click.argument("prefix")
@click.option("--ranks", type=click.IntRange(1, MOST_RANKS), required=True, help="The number of ranks in all.")
@click.option("-o", "--output", metavar="PREFIX", required=True, help="Where to write the wider job.")
@click.option("--data-parallel-group", metavar="NAME", help="PyTorch's name for one such group.")
@json_option
def command(prefix: str, ranks: int, output: str, data_parallel_group: str | None, as_json: bool) -> None:
    """Add data-parallel replicas."""
    from chakra_tools.api import load

    wider = load(prefix).scale(ranks, data_parallel_group=data_parallel_group)
    wider.save(output)
    show(wider.prediction, as_json)
