"""chakra sweep"""

from __future__ import annotations

from typing import Any

import click

from chakra_tools.cli.common import Command, groups_option, guard, json_option
from chakra_tools.cli.hardware_options import (
    cluster_options,
    group_option,
    list_of,
    profiler_options,
    traced_gpu_option,
)
from chakra_tools.cli.model_options import model_options
from chakra_tools.cli.terminal import say, say_all, say_json


@click.command("sweep", cls=Command)
@click.argument("prefix")
@click.option("--gpu", type=list_of(str), metavar="NAME|FILE,...", help="The GPUs to try.")
@click.option("--ranks", type=list_of(int), metavar="N,...", help="The numbers of ranks, with more replicas.")
@cluster_options(as_lists=True)
@traced_gpu_option
@group_option
@profiler_options
@model_options
@click.option("-o", "--output", metavar="FILE", help="Also write it as .csv, or as an .html page with plots.")
@groups_option
@json_option
def command(
    prefix: str, data_parallel_group: str | None, output: str | None, groups: str | None, as_json: bool, **options: Any
) -> None:
    """Predict the step for every combination of GPUs, sizes and networks."""
    from chakra_tools.analysis.sweep import AXES
    from chakra_tools.api import load
    from chakra_tools.predict.what_if import WhatIf
    from chakra_tools.render.sweep import as_table, fixed_settings, writer_for

    write = writer_for(output) if output else None
    axes = {name: values for name in AXES if (values := options.pop(name))}
    guard([groups, options["cluster"], options["traced_gpu"], *axes.get("gpu", ())], [output])
    result = load(prefix, groups=groups).sweep(WhatIf(**options), data_parallel_group=data_parallel_group, **axes)
    if write and output:
        write(result, output)
    if as_json:
        say_json(result)
    else:
        say_all([*map(str, result.notes), "", *filter(None, [fixed_settings(result)]), as_table(result)])
        if output:
            say(f"\nWritten to {output}")
