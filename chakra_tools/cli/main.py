"""The chakra command, which gathers the subcommands."""

from __future__ import annotations

import click

from chakra_tools.cli import converting, networks, planning, predicting, reporting
from chakra_tools.cli.common import HELP


@click.group(context_settings=HELP)
@click.version_option(package_name="chakra-tools")
def main() -> None:
    """From PyTorch traces to Chakra graphs, replays and predictions. PREFIX stands for PREFIX.<rank>.et.

    `chakra convert` takes a whole job. For one rank there are two commands of their own: trace_link joins its two
    traces, and et_converter turns the result into a graph.
    """


for command in (
    converting.convert_command,
    planning.dry_run_command,
    planning.plan_command,
    converting.check_command,
    converting.repair_command,
    converting.simulate_command,
    converting.anonymize_command,
    predicting.replay_command,
    predicting.scale_command,
    predicting.sweep_command,
    networks.traffic_command,
    networks.merge_command,
    predicting.gpus_command,
    planning.balance_command,
    reporting.report_command,
    reporting.diff_command,
    reporting.timeline_command,
    reporting.dump_command,
    reporting.draw_command,
):
    main.add_command(command)
