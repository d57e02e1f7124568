"""chakra draw"""

from __future__ import annotations

from typing import Any

import click

from chakra_tools.cli.common import Command, finite, json_option
from chakra_tools.cli.terminal import say, say_json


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
def command(file: str, output: str, as_json: bool, **region: Any) -> None:
    """Draw one rank's graph, or a region of it."""
    from chakra_tools.render.drawing import Region, draw

    drawing = draw(file, output, Region(**region))
    if as_json:
        say_json(drawing)
    else:
        say(f"{output}: {drawing.nodes:,} of {drawing.nodes + drawing.nodes_left_out:,} nodes")
