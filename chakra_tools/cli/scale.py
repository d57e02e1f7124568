"""chakra scale"""

from __future__ import annotations

from typing import Any

import click

from chakra_tools.cli.common import MOST_RANKS, Command, json_option
from chakra_tools.cli.hardware_options import (
    cluster_options,
    gpu_option,
    group_option,
    profiler_options,
    traced_gpu_option,
)
from chakra_tools.cli.model_options import model_options
from chakra_tools.cli.replay import show


@click.command("scale", cls=Command)
@click.argument("prefix")
@click.option("--ranks", type=click.IntRange(1, MOST_RANKS), required=True, help="The number of ranks in all.")
@click.option("-o", "--output", metavar="PREFIX", help="Write the wider job's graphs there. Without it, only predict.")
@group_option
@gpu_option
@traced_gpu_option
@cluster_options()
@profiler_options
@model_options
@json_option
def command(
    prefix: str, ranks: int, output: str | None, data_parallel_group: str | None, as_json: bool, **changes: Any
) -> None:
    """Add data-parallel replicas."""
    from chakra_tools.api import load
    from chakra_tools.predict.what_if import WhatIf

    what_if = WhatIf(**changes)
    wider = load(prefix).scale(ranks, what_if, data_parallel_group=data_parallel_group)
    figures = wider.prediction if output is None else wider._of_all_ranks().saved(wider.save(output))
    show(figures, as_json)
