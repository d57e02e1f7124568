"""The commands that make graphs for ASTRA-sim and run it: convert, check, repair and simulate."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from chakra_tools import progress
from chakra_tools.cli.common import (
    POSITIVE,
    Command,
    comm_kernels_option,
    groups_option,
    json_option,
    reading_options,
)
from chakra_tools.cli.options import cluster_options, network_file_option, take_cluster, untimed_options
from chakra_tools.cli.terminal import say, say_all, say_json
from chakra_tools.text import rank_list

if TYPE_CHECKING:
    from chakra_tools.job.defects import Finding


_MOST_ALIKE = 10
_system_file_option = click.option(
    "--system", metavar="FILE", help="ASTRA-sim's system file.  [default: PREFIX.system.json]"
)


@click.command("convert", cls=Command)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("-o", "--output", "prefix", metavar="PREFIX", required=True, help="Write PREFIX.<rank>.et.")
@click.option(
    "-j", "--jobs", type=POSITIVE, help="Processes to use; one large rank takes several.  [default: as many as fit]"
)
@click.option("--scheduler", metavar="ADDRESS", help="Convert on this Dask cluster.")
@click.option("--step", type=int, help="Convert only this ProfilerStep.")
@click.option("--groups", metavar="FILE", help='Groups that the traces do not name, as {"1": [0, 1]}.')
@click.option(
    "--all-to-all",
    type=click.Choice(["collective", "transfers"]),
    default="collective",
    show_default=True,
    help="Keep it a collective of one size, or lower it to sends and receives.",
)
@cluster_options()
@comm_kernels_option
@click.option("--ignore-clocks", is_flag=True, help="Take the ranks for one run, however far apart their clocks are.")
@reading_options
@json_option
def convert_command(as_json: bool, **options: Any) -> None:
    """Turn a job's traces into graphs. Folders are searched. The cluster's flags go into ASTRA-sim's network file."""
    from chakra_tools.api.summaries import conversion_lines
    from chakra_tools.convert.job.conversion import convert_job

    planned = take_cluster(options)
    listener = progress.listener.get()
    on_progress = partial(listener, "Converting") if listener else None
    result = convert_job(cluster=planned, progress=on_progress, **options)
    if as_json:
        say_json(result)
    else:
        say_all(conversion_lines(result))
    failed: dict[str, list[int]] = defaultdict(list)
    for failure in result.failures:
        ranks = failed[failure.message]
        if failure.rank is not None:
            ranks.append(failure.rank)
    for message, ranks in failed.items():
        say(f"Error: rank {rank_list(ranks)}: {message}" if ranks else f"Error: {message}", err=True)
    sys.exit(0 if result.ok else 1)


def finding_lines(label: str, findings: list[Finding]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for finding in findings:
        seen[finding.code] += 1
        if seen[finding.code] <= _MOST_ALIKE:
            yield f"{label}: {finding}"
    for code, count in seen.items():
        if count > _MOST_ALIKE:
            yield f"{label}: {count - _MOST_ALIKE:,} more of the kind {code}; --json lists them all"


@click.command("check", cls=Command)
@click.argument("prefix")
@groups_option
@network_file_option
@_system_file_option
@click.option("--ns3", metavar="FOLDER", help="The files for ASTRA-sim's ns-3 backend.  [default: PREFIX.ns3]")
@json_option
def check_command(prefix: str, as_json: bool, **files: str | None) -> None:
    """Find what would make ASTRA-sim abort, hang or skip. Exits 1 on a fault."""
    from chakra_tools.et.check_and_repair import check_job

    result = check_job(prefix, **files)
    if as_json:
        say_json(result)
    else:
        verdict = "no faults" if result.ok else f"{len(result.faults):,} faults; `chakra repair` mends what it can"
        lines = [*finding_lines("warning", result.warnings), *finding_lines("fault", result.faults)]
        say("\n".join([*lines, f"{result.ranks:,} ranks, {verdict}"]))
    sys.exit(0 if result.ok else 1)


@click.command("repair", cls=Command)
@click.argument("prefix")
@click.option("-o", "--output", metavar="PREFIX", required=True, help="Where to write the mended graphs.")
@click.option("--accept-edits", is_flag=True, help="Take graphs whose checksum is wrong as edited on purpose.")
@groups_option
@json_option
def repair_command(prefix: str, output: str, accept_edits: bool, groups: str | None, as_json: bool) -> None:
    """Write mended copies of a job's graphs. Exits 1 if a fault is left."""
    from chakra_tools.et.check_and_repair import repair_job

    result = repair_job(prefix, output, groups=groups, accept_edits=accept_edits)
    if as_json:
        say_json(result)
    else:
        lines = [*map(str, result.notes), *(f"changed: {change}" for change in result.changes)]
        lines += finding_lines("fault", result.faults)
        say("\n".join([*lines, f"{output}: {len(result.changes):,} changes, {len(result.faults) or 'no'} faults left"]))
    sys.exit(0 if result.ok else 1)


@click.command("simulate", cls=Command)
@click.argument("prefix")
@click.option(
    "--backend",
    type=click.Choice(["analytical", "ns3"]),
    default="analytical",
    show_default=True,
    help="ns3 simulates each packet on the cluster's real links.",
)
@click.option("--astra-sim", metavar="PROGRAM", help="That backend's program.  [default: from the PATH]")
@_system_file_option
@click.option("--network", metavar="FILE", help="ASTRA-sim's network file, or ns-3's config.  [default: the job's]")
@click.option("-o", "--output", metavar="PREFIX", help="Write its run there, as a job for report and diff.")
@click.option("--all-steps", is_flag=True, help="Let ns-3 simulate every step's traffic, not only the typical one's.")
@click.option("--write", metavar="FOLDER", help="Write what ns-3 would run into this new folder, and do not run it.")
@groups_option
@untimed_options
@json_option
def simulate_command(prefix: str, as_json: bool, write: str | None, **options: Any) -> None:
    """Run ASTRA-sim on the graphs, and say why its step differs from ours.

    With the cluster's flags, the job is first predicted for that cluster.
    """
    from chakra_tools.api.simulate import simulate, write_for_ns3
    from chakra_tools.report.render.text import simulation_lines

    cluster = take_cluster(options)
    if write is not None:
        if (options.pop("backend"), options.pop("astra_sim"), options.pop("output")) != ("ns3", None, None):
            raise click.UsageError("--write runs nothing. It goes with --backend ns3, and without --astra-sim or -o.")
        written = write_for_ns3(prefix, write, cluster=cluster, **options)
        if as_json:
            say_json(written)
        else:
            say_all([*map(str, written.notes), str(written.estimate), f"Run it with:\n  {written.command}"])
        return

    result = simulate(prefix, cluster=cluster, announce=partial(say, err=True), **options)
    if as_json:
        say_json(result)
        return
    say_all(simulation_lines(result))
    if options["output"] is not None:
        say(f"\nWrote ASTRA-sim's run to {options['output']}")


@click.command("anonymize", cls=Command)
@click.argument("prefix")
@click.option("-o", "--output", metavar="PREFIX", required=True, help="The prefix of the copies.")
@click.option("--shapes/--no-shapes", default=False, help="Keep the tensors' shapes and types.  [default: no]")
@click.option("--step", type=int, help="Keep only this step.")
@click.option("--compact", is_flag=True, help="Merge runs of host nodes.")
@click.option("--map", metavar="FILE", help="Write the original of each new name there, for the owner alone.")
@groups_option
@json_option
def anonymize_command(prefix: str, output: str, as_json: bool, **options: Any) -> None:
    """Write copies of the graphs that can be passed on: they keep no name that is not public."""
    from chakra_tools.api.anonymize import anonymize
    from chakra_tools.text import ms, size

    result = anonymize(prefix, output, **options)
    if as_json:
        say_json(result)
        return
    say_all(map(str, result.notes))
    say(f"Wrote {output}.<rank>.et, with {result.renamed:,} names replaced.")
    say(f"Nodes: {result.original_nodes:,} before, {result.nodes:,} after")
    say(f"Size: {size(result.original_bytes)} before, {size(result.bytes)} after")
    if result.step_us and result.original_step_us:
        say(f"Step time: {ms(round(result.original_step_us * 1000))} before, {ms(round(result.step_us * 1000))} after")
