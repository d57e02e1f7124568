"""The commands that need no run on GPUs: dry-run, plan and balance."""

from __future__ import annotations

from typing import Any

import click

from chakra_tools.cli.common import POSITIVE, Command, finite, json_option, rank_set
from chakra_tools.cli.options import attention_option, cluster_options, gpu_option, list_of, traced_gpu_option
from chakra_tools.cli.terminal import say, say_all, say_json
from chakra_tools.text import Table, bytes_in, ms, short, size

_write_all_option = click.option("--write-all", is_flag=True, help="Write each rank's graph, however large the job.")


@click.command("dry-run", cls=Command, context_settings={"allow_interspersed_args": False})
@click.option("--ranks", type=POSITIVE, default=1, show_default=True, help="The number of ranks in all.")
@gpu_option
@cluster_options()
@click.option("-o", "--output", metavar="PREFIX", help="Write the job's graphs there. Without it, only predict.")
@click.option(
    "--timings-from", metavar="PREFIX", help="Take the times of kernels, collectives and the host from this job."
)
@traced_gpu_option
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module's name, as with python -m.")
@click.option("--skip", type=click.IntRange(min=0), metavar="N", help="Run N steps before those that are recorded.")
@click.option("--steps", type=POSITIVE, metavar="N", help="Record N steps.  [default: the first two that are alike]")
@click.option(
    "--expert-imbalance",
    type=float,
    default=1.0,
    metavar="X",
    help="The busiest expert gets X times the mean of tokens.",
)
@attention_option
@click.option("--every-rank", is_flag=True, help="Run each rank, not only those that seem to differ.")
@_write_all_option
@click.option(
    "--allow-writes",
    metavar="DIR",
    multiple=True,
    help="Let the script really change this folder, such as a download cache. Repeat it for more.",
)
@click.option(
    "--allow-network", is_flag=True, help="Let the script reach the network and local servers, for writes too."
)
@click.option("--unguarded", is_flag=True, help="Guard no files, network or processes, as where the system cannot.")
@json_option
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def dry_run_command(script: str, args: tuple[str, ...], output: str | None, as_json: bool, **options: Any) -> None:
    """Predict the step and the memory of a torchrun SCRIPT, with no GPU. Our flags go before it, and its ARGS after."""
    from chakra_tools.api.dry_run import dry_run
    from chakra_tools.api.summaries import dry_run_lines

    if args[:1] == ("--",):  # torchrun drops this one, and passes any later one on
        args = args[1:]
    result = dry_run(script, args, output=output, on_warning=lambda note: say(str(note), err=True), **options)
    if as_json:
        say_json(result)
    else:
        say_all(dry_run_lines(result, output))


def _separated(text: str) -> list[float]:
    """Parse numbers with commas between them. Repeats stay, since two GPUs may cost the same."""
    return [float(part) for part in text.split(",")]


@click.command("plan", cls=Command)
@click.argument("model")
@click.option("--ranks", type=list_of(int), required=True, metavar="N,...", help="The numbers of GPUs to compare.")
@click.option("--gpu", type=list_of(str), required=True, metavar="NAME|FILE,...", help="The GPUs to compare.")
@click.option("--batch", type=POSITIVE, required=True, help="Sequences in a step, on all ranks together.")
@click.option("--sequence", type=POSITIVE, required=True, help="Tokens in a sequence.")
@click.option("--document-length", type=POSITIVE, metavar="N", help="Mask attention by documents of N tokens.")
@click.option("--tokens", metavar="N", help="Tokens to train on, as in 1T; for days and cost.")
@click.option("--price", type=_separated, metavar="X,...", help="Of a GPU-hour, for each GPU named.")
@click.option("--layers", type=POSITIVE, metavar="N", help="Cut the model to N layers.")
@click.option(
    "--mtp-layers", type=click.IntRange(min=0), metavar="N", help="For multi-token prediction.  [default: the config's]"
)
@click.option(
    "--framework",
    type=click.Choice(["megatron", "megatron-bridge", "torchtitan"]),
    default="megatron",
    show_default=True,
)
@click.option(
    "--dtype",
    type=click.Choice(["bfloat16", "float8", "float8-rowwise", "float8-blockwise", "mxfp8", "nvfp4"]),
    default="bfloat16",
    show_default=True,
)
@attention_option
@click.option("--compile/--no-compile", default=None, help="For torchtitan.  [default: compile]")
@click.option("--whole-logits", is_flag=True, help="For a torchtitan that does not take its loss in chunks.")
@click.option("--overlap-dp", is_flag=True, help="Let Megatron reduce and gather beside computing, as FSDP does.")
@click.option("--overlap-tp", is_flag=True, help="Run tensor parallelism's collectives beside their matmuls.")
@click.option("--tp", type=list_of(int), metavar="N,...", help="Tensor parallelism. An axis left out is searched.")
@click.option("--pp", type=list_of(int), metavar="N,...", help="Pipeline stages.")
@click.option("--virtual-stages", type=list_of(int), metavar="N,...", help="Chunks of the model on each stage.")
@click.option("--cp", type=list_of(int), metavar="N,...", help="Context parallelism.")
@click.option("--ep", type=list_of(int), metavar="N,...", help="Expert parallelism.")
@click.option("--microbatch", type=list_of(int), metavar="N,...", help="Sequences in a microbatch.")
@click.option("--recompute", type=list_of(str), metavar="HOW,...", help="Among none, selective, full and offload.")
@cluster_options(as_lists=True)
@click.option("--network-price", type=_separated, metavar="X,...", help="What each network adds to a GPU-hour.")
@click.option("--replay-all", is_flag=True, help="Also time the layouts that are too large or too slow to win.")
@click.option("-o", "--output", metavar="PREFIX", help="Write the winner's graphs there.")
@_write_all_option
@click.option("--page", metavar="FILE", help="Plot speed against memory, and where each step goes, as HTML.")
@json_option
def plan_command(model: str, as_json: bool, **options: Any) -> None:
    """Find the best layout of MODEL, a config.json or a name such as llama3-70b, with its speed and its cost."""
    from chakra_tools.api.plan import plan_figures
    from chakra_tools.api.plan_text import plan_lines

    figures = plan_figures(model, **options)
    if as_json:
        say_json(figures)
    else:
        say_all(plan_lines(figures, options["output"], options["page"]))


@click.command("balance", cls=Command)
@click.argument("prefix")
@click.option("--units", metavar="REGEX", required=True, help="The operators or annotated regions to place.")
@click.option("--ranks", type=click.IntRange(1, 100_000), required=True, help="The number of ranks to place them on.")
@click.option("--memory", type=bytes_in, metavar="SIZE", help="Room on a rank, as in 80GB.")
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
def balance_command(prefix: str, tolerance: float, as_json: bool, **options: Any) -> None:
    """Plan which rank should hold which part of the model."""
    from chakra_tools.et.loading import load_job
    from chakra_tools.planning.balance import balance_job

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
