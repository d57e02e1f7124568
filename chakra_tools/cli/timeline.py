"""chakra timeline"""

from __future__ import annotations

import click

from chakra_tools.cli.common import groups_option, json_option, plain_errors, say, say_json


@click.command("timeline")
@click.argument("prefix")
@click.option("-o", "--output", metavar="FILE", required=True, help="The Chrome trace to write.")
@click.option("--replayed", is_flag=True, help="Show our replay rather than the measured times.")
@click.option("--astra-log", metavar="FILE", help="Show ASTRA-sim's run of these graphs, from its log.")
@groups_option
@json_option
@plain_errors
def command(prefix: str, output: str, replayed: bool, astra_log: str | None, groups: str | None, as_json: bool) -> None:
    """Write all ranks as one trace for Perfetto."""
    from chakra_tools.files import refuse_overwrite
    from chakra_tools.job.store import job_files
    from chakra_tools.replay.settling import load_run
    from chakra_tools.report import timeline

    if replayed and astra_log:
        raise click.UsageError("Give --replayed or --astra-log, not both.")
    refuse_overwrite(output, [*job_files(prefix, groups), astra_log])
    run = load_run(prefix, groups)
    if not (replayed or astra_log or any(node.start for graph in run.job.values() for node in graph.nodes)):
        replayed = True
        run.notes.say("warning", "these graphs record no start times, so the replay is shown")
    if astra_log:
        source, events = "ASTRA-sim's", timeline.logged_events(run, astra_log)
    else:
        source, events = (
            ("replayed", timeline.replayed_events(run)) if replayed else ("measured", timeline.measured_events(run))
        )
    count = timeline.write_chrome_trace(events, output, {"chakra_tools": "timeline", "displayTimeUnit": "ms"})
    if as_json:
        say_json({"output": output, "ranks": len(run.job), "events": count, "notes": list(run.notes)})
    else:
        say(
            "\n".join(
                [*map(str, run.notes), f"{output}: {count:,} events of {len(run.job):,} ranks, at {source} times"]
            )
        )
