"""The commands that predict a traced job: replay, scale, sweep and gpus."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from chakra_tools.cli.common import MOST_RANKS, Command, groups_option, guard, json_option, rank_set, step_option
from chakra_tools.cli.options import (
    cluster_options,
    gpu_option,
    group_option,
    list_of,
    model_options,
    profiler_options,
    speed_options,
    traced_gpu_option,
    what_if_of,
)
from chakra_tools.cli.terminal import say, say_all, say_json
from chakra_tools.text import Table

if TYPE_CHECKING:
    from chakra_tools.predict.replay_figures import ReplayFigures


_DTYPES = "float64", "float32", "tf32", "float16", "bfloat16", "float8", "float4"
_on_ranks_option = click.option(
    "--on-ranks", type=rank_set, metavar="LIST", help="Change only these traced ranks and their copies, as in 0,2-5."
)


@click.command("replay", cls=Command)
@click.argument("prefix")
@click.option("--slots", is_flag=True, help="As ASTRA-sim: one host, compute and communication node at a time.")
@profiler_options
@model_options
@gpu_option
@traced_gpu_option
@cluster_options()
@speed_options
@click.option("--ranks", type=rank_set, metavar="LIST", help="Change only these ranks, as in 0,2-5.")
@click.option("-o", "--output", metavar="PREFIX", help="Write the replayed run as graphs.")
@step_option
@groups_option
@json_option
def replay_command(
    prefix: str, slots: bool, output: str | None, step: int | None, groups: str | None, as_json: bool, **changes: Any
) -> None:
    """Replay all ranks together, as they ran or with changes."""
    from chakra_tools.api.job import replay_job

    what_if = what_if_of(changes)
    show(replay_job(prefix, what_if, slots=slots, groups=groups, output=output, step=step), as_json, step)


def show(result: ReplayFigures, as_json: bool, step: int | None = None) -> None:
    from chakra_tools.report.render.text import replay_lines

    if as_json:
        say_json(result)
    else:
        say_all(replay_lines(result, step))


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
@speed_options
@_on_ranks_option
@step_option
@groups_option
@json_option
def scale_command(
    prefix: str, ranks: int, output: str | None, groups: str | None, as_json: bool, **options: Any
) -> None:
    """Add data-parallel replicas."""
    from chakra_tools.api.job import load

    settings = _take_settings(options)
    what_if = what_if_of(options)
    wider = load(prefix, groups=groups).scale(ranks, what_if, **settings)
    figures = wider.prediction if output is None else wider._of_all_ranks().saved(wider.save(output))
    show(figures, as_json, settings["step"])


def _take_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Take out what `scale` and `sweep` need beside the what-if. There, --ranks is the job's size."""
    options["ranks"] = options.pop("on_ranks")
    return {key: options.pop(key) for key in ("data_parallel_group", "step")}


@click.command("sweep", cls=Command)
@click.argument("prefix")
@click.option("--gpu", type=list_of(str), metavar="NAME|FILE,...", help="The GPUs to try.")
@click.option("--ranks", type=list_of(int), metavar="N,...", help="The numbers of ranks, with more replicas.")
@cluster_options(as_lists=True)
@traced_gpu_option
@group_option
@profiler_options
@model_options
@speed_options
@_on_ranks_option
@step_option
@click.option("-o", "--output", metavar="FILE", help="Also write it as .csv, or as an .html page with plots.")
@groups_option
@json_option
def sweep_command(prefix: str, output: str | None, groups: str | None, as_json: bool, **options: Any) -> None:
    """Predict the step for every combination of GPUs, sizes and networks."""
    from chakra_tools.api.job import load
    from chakra_tools.report.render.sweep import as_table, fixed_settings, writer_for
    from chakra_tools.report.sweep import AXES

    write = writer_for(output) if output else None
    axes = {name: values for name in AXES if (values := options.pop(name))}
    guard(
        [groups, options["cluster"], options["traced_gpu"], *axes.get("gpu", ()), *axes.get("placement", ())], [output]
    )
    settings = _take_settings(options)
    what_if = what_if_of(options)
    result = load(prefix, groups=groups).sweep(what_if, **settings, **axes)
    if write and output:
        write(result, output)
    if as_json:
        say_json(result)
    else:
        say_all([*map(str, result.notes), "", *filter(None, [fixed_settings(result)]), as_table(result)])
        if output:
            say(f"\nWritten to {output}")


@click.command("gpus", cls=Command)
@click.argument("name", required=False)
@json_option
def gpus_command(name: str | None, as_json: bool) -> None:
    """List the GPUs, or print one's file as a start for your own."""
    from chakra_tools.hardware.gpu import gpu_named, known_gpus

    if name is not None or as_json:
        say_json({"gpus": known_gpus()} if name is None else gpu_named(name))
        return
    rows = [
        (
            gpu.name,
            *(f"{gpu.tflops[dtype]:g}" if dtype in gpu.tflops else "-" for dtype in _DTYPES),
            *(f"{figure:g}" for figure in (gpu.memory_gb, gpu.memory_bandwidth, gpu.link)),
            "measured" if gpu.curves else "typical",
        )
        for gpu in known_gpus()
    ]
    header = "name", *_DTYPES, "GB", "GB/s", "link GB/s", "rates by size"
    say_all(
        [Table(header, rows), "\nRates are dense TFLOP/s. `chakra gpus NAME > mine.json` starts a GPU of your own."]
    )
