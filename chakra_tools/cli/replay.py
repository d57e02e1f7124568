"""chakra replay"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from chakra_tools.cli.common import Command, groups_option, json_option, rank_set, step_option
from chakra_tools.cli.hardware_options import cluster_options, gpu_option, profiler_options, traced_gpu_option
from chakra_tools.cli.model_options import model_options
from chakra_tools.cli.terminal import say_all, say_json

if TYPE_CHECKING:
    from chakra_tools.predict.replay_figures import ReplayFigures


def group_speed(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    try:
        return name, float(number)
    except ValueError:
        raise click.BadParameter(f"{number!r} is not a number.") from None


def operator_speed(text: str) -> tuple[str, float]:
    if not text.rpartition("=")[0]:
        raise click.BadParameter(f"{text!r} is not of the form REGEX=X.")
    return group_speed(text)


@click.command("replay", cls=Command)
@click.argument("prefix")
@click.option("--slots", is_flag=True, help="As ASTRA-sim: one host, compute and communication node at a time.")
@profiler_options
@model_options
@gpu_option
@traced_gpu_option
@cluster_options()
@click.option("--gpu-speed", type=float, default=1.0, metavar="X", help="Device work is X times as fast.")
@click.option("--host-speed", type=float, default=1.0, metavar="X", help="Host work is X times as fast.")
@click.option(
    "--network-speed", type=group_speed, multiple=True, metavar="[GROUP=]X", help="Transfers are X times as fast."
)
@click.option(
    "--op-speed",
    type=operator_speed,
    multiple=True,
    metavar="REGEX=X",
    help="Matching operators and kernels are X times as fast.",
)
@click.option("--no-host-syncs", is_flag=False, flag_value=".", metavar="[REGEX]", help="The host does not block.")
@click.option(
    "--collectives-on-compute-stream", is_flag=True, help="Run collectives that are waited for at once there."
)
@click.option("--graph-launch", metavar="PHASES", help="Run phases as graphs, as in forward+backward,optimizer.")
@click.option(
    "--graph-mode",
    type=click.Choice(["replay", "lazy"]),
    default="replay",
    show_default=True,
    help="As CUDA graphs, or recorded lazily.",
)
@click.option("--ranks", type=rank_set, metavar="LIST", help="Change only these ranks, as in 0,2-5.")
@click.option("-o", "--output", metavar="PREFIX", help="Write the replayed run as graphs.")
@step_option
@groups_option
@json_option
def command(
    prefix: str,
    slots: bool,
    network_speed: tuple[tuple[str, float], ...],
    op_speed: tuple[tuple[str, float], ...],
    no_host_syncs: str | None,
    output: str | None,
    step: int | None,
    groups: str | None,
    as_json: bool,
    **changes: Any,
) -> None:
    """Replay all ranks together, as they ran or with changes."""
    from chakra_tools.api import replay_job
    from chakra_tools.predict.what_if import WhatIf

    group_speeds = dict(network_speed)
    what_if = WhatIf(
        network_speed=group_speeds.pop("", 1.0),
        group_speeds=group_speeds,
        op_speeds=dict(op_speed),
        no_host_syncs="" if no_host_syncs == "." else no_host_syncs,
        **changes,
    )
    show(replay_job(prefix, what_if, slots=slots, groups=groups, output=output, step=step), as_json, step)


def show(result: ReplayFigures, as_json: bool, step: int | None = None) -> None:
    from chakra_tools.render.replay import replay_lines

    if as_json:
        say_json(result)
    else:
        say_all(replay_lines(result, step))
