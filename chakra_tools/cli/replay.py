"""chakra replay"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from chakra_tools.cli.common import groups_option, json_option, plain_errors, rank_set, say, say_json
from chakra_tools.text import ms, percent, table

if TYPE_CHECKING:
    from chakra_tools.whatif.prediction import ReplayResult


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


@click.command("replay")
@click.argument("prefix")
@click.option("--slots", is_flag=True, help="As ASTRA-sim: one host, compute and communication node at a time.")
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
@groups_option
@json_option
@plain_errors
def command(
    prefix: str, slots: bool, network_speed: tuple[tuple[str, float], ...], op_speed: tuple[tuple[str, float], ...],
    no_host_syncs: str | None, output: str | None, groups: str | None, as_json: bool, **changes: Any,
) -> None:  # fmt: skip
    """Replay all ranks together, as they ran or with changes."""
    from chakra_tools.whatif.prediction import WhatIf, replay_job

    group_speeds = dict(network_speed)
    what_if = WhatIf(
        network_speed=group_speeds.pop("", 1.0), group_speeds=group_speeds, op_speeds=dict(op_speed),
        no_host_syncs="" if no_host_syncs == "." else no_host_syncs, **changes,
    )  # fmt: skip
    show(replay_job(prefix, what_if, slots=slots, groups=groups, output=output), as_json)


def show(result: ReplayResult, as_json: bool) -> None:
    if as_json:
        say_json(result)
        return
    lines = [*map(str, result.notes), *([f"Predicted for: {'; '.join(result.changes)}"] if result.changes else [])]
    header = ["rank", "profiled", "simulated", "error"]
    rows = [
        [r.rank, "-" if r.profiled_us is None else ms(r.profiled_us * 1000), ms(r.baseline_us * 1000), percent(r.error)]
        for r in result.ranks
    ]
    if result.changes:
        header = ["rank", "profiled", "before", "error", "after", "change"]
        rows = [[*row, ms(r.simulated_us * 1000), percent(r.change)] for row, r in zip(rows, result.ranks, strict=True)]
    lines.append(table(header, rows))
    if result.graph_plans:
        plans = sorted(result.graph_plans.items(), key=lambda plan: plan[1])
        lines += [
            "",
            table(("other ways to break the phases", "slowest rank"), [(p, ms(us * 1000)) for p, us in plans]),
        ]
    say("\n".join(lines))
