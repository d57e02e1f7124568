"""chakra balance"""

from __future__ import annotations

from typing import Any

import click

from chakra_tools.cli.common import Command, byte_size, finite, json_option, rank_set
from chakra_tools.cli.terminal import say_all, say_json
from chakra_tools.text import Table, ms, short, size


@click.command("balance", cls=Command)
@click.argument("prefix")
@click.option("--units", metavar="REGEX", required=True, help="The operators or annotated regions to place.")
@click.option("--ranks", type=click.IntRange(1, 100_000), required=True, help="The number of ranks to place them on.")
@click.option("--memory", type=byte_size, metavar="SIZE", help="Room on a rank, as in 80GB.")
@click.option("--weights-only", is_flag=True, help="Count no gradients, optimizer state or activations.")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    callback=finite,
    default=2.0,
    show_default=True,
    help="Percent of time that lower memory may cost.",
)
@click.option(
    "--from-ranks", type=rank_set, metavar="LIST", help="Take the units of these traced ranks.  [default: one replica]"
)
@json_option
def command(prefix: str, tolerance: float, as_json: bool, **options: Any) -> None:
    """Plan which rank should hold which part of the model."""
    from chakra_tools.planning.balance import balance_job
    from chakra_tools.storage.loading import load_job

    result = balance_job(load_job(prefix), tolerance=tolerance / 100, **options)
    if as_json:
        say_json(result)
        return
    lines: list[str | Table] = [
        *map(str, result.notes),
        f"{len(result.units):,} units, {result.greedy_runs} greedy runs",
    ]
    for title, plan in (("Greedy plan", result.greedy), (f"Lowest peak within {tolerance:g}%", result.balanced)):
        rows = [
            (
                load.rank,
                ms(load.time_us * 1000),
                size(load.bytes),
                size(load.memory_bytes),
                len(load.units),
                short(", ".join(load.units)),
            )
            for load in plan.ranks
        ]
        lines.append(f"\n{title}: busiest rank {ms(plan.busiest_us * 1000)}, peak {size(plan.peak_memory_bytes)}")
        lines.append(Table(("rank", "time", "weights", "memory", "units", ""), rows))
    say_all(lines)
