"""The commands that are about the network alone: traffic and merge."""

from __future__ import annotations

from typing import Any

import click

from chakra_tools.cli.common import Command, groups_option, json_option, step_option
from chakra_tools.cli.options import cluster_options, take_cluster, untimed_options
from chakra_tools.cli.terminal import say, say_all, say_json
from chakra_tools.text import Table


@click.command("traffic", cls=Command)
@click.argument("prefix")
@click.option("-o", "--output", metavar="FILE", help="Write it as .csv, or as an .html page.  [default: print the CSV]")
@step_option
@untimed_options
@groups_option
@json_option
def traffic_command(
    prefix: str, output: str | None, step: int | None, groups: str | None, as_json: bool, **options: Any
) -> None:
    """Count the bytes of a step between each pair of ranks, and on each level of the network."""
    from chakra_tools.api.job import load
    from chakra_tools.report.render.traffic import csv_text, levels_section, summary

    cluster = take_cluster(options)
    job = load(prefix, groups=groups)
    if options["gpu"] is None:
        traffic = job.traffic(cluster, step=step, output=output)
    else:
        traffic = job.timed(options["gpu"], cluster).traffic(step=step, output=output)
    if as_json:
        say_json(traffic)
    elif output is None:
        for note in traffic.notes:
            say(str(note), err=True)
        for piece in csv_text(traffic):
            say(piece.removesuffix("\n"))
    else:
        levels = levels_section(traffic)
        table: list[str | Table] = ["", Table(levels.header, levels.rows)] if levels.rows else []
        say_all([summary(traffic), *map(str, traffic.notes), *table, f"\nWritten to {output}"])


@click.command("merge", cls=Command)
@click.argument("prefixes", metavar="PREFIX PREFIX...", nargs=-1, required=True)
@click.option("-o", "--output", metavar="PREFIX", required=True, help="Write the graphs of all jobs there.")
@cluster_options()
@json_option
def merge_command(prefixes: tuple[str, ...], output: str, as_json: bool, **options: Any) -> None:
    """Put several jobs on one cluster. `chakra replay` then says how much each slows the others."""
    from chakra_tools.api.merged import merge

    if len(prefixes) < 2:
        raise click.UsageError("Give two or more jobs. The same one may come twice.")
    merged = merge(*prefixes, cluster=take_cluster(options))
    saved = merged.save(output)
    records = dict.fromkeys(info.account.merged for info in merged._graphs.infos)
    jobs = [{"name": job.name, "first_rank": job.first_rank, "ranks": job.ranks} for job in records if job]
    if as_json:
        say_json({"jobs": jobs, "notes": saved.notes, "astra_sim_command": saved.astra_sim_command})
        return
    rows = [(job.name, f"{job.first_rank}-{job.first_rank + job.ranks - 1}") for job in records if job]
    say_all([Table(("job", "ranks"), rows), *map(str, saved.notes), f"\nWritten to {output}"])
    if saved.astra_sim_command:
        say(f"Run it in ASTRA-sim with:\n  {saved.astra_sim_command}")
