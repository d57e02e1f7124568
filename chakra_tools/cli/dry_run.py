"""chakra dry-run"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from chakra_tools.cli.common import POSITIVE, Command, json_option
from chakra_tools.cli.hardware_options import attention_option, cluster_options, gpu_option, traced_gpu_option
from chakra_tools.cli.terminal import say, say_all, say_json
from chakra_tools.text import ms, rank_list, short, size

if TYPE_CHECKING:
    from chakra_tools.dryrun.prediction import DryRunFigures

_METHOD_TEXTS = {
    "measured": "measured in the trace",
    "scaled": "scaled from similar kernels in the trace",
    "modelled": "estimated from FLOPs and bytes",
    "unknown": "guessed from bytes alone",
}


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
@click.option("--write-all", is_flag=True, help="Write each rank's graph, however large the job.")
@click.option(
    "--allow-writes",
    metavar="DIR",
    multiple=True,
    help="Let the script really change this folder, such as a download cache. Repeat it for more.",
)
@json_option
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def command(script: str, args: tuple[str, ...], output: str | None, as_json: bool, **options: Any) -> None:
    """Predict the step and the memory of a torchrun SCRIPT, with no GPU. Our flags go before it, and its ARGS after."""
    from chakra_tools.dry_run_api import dry_run

    result = dry_run(script, args, output=output, on_warning=lambda note: say(str(note), err=True), **options)
    if as_json:
        say_json(result)
    else:
        say_all(_lines(result, output))


def _lines(result: DryRunFigures, output: str | None) -> Iterator[str]:
    low_us, high_us = result.step_range_us
    ranks = f"{result.ranks:,} {'rank' if result.ranks == 1 else 'ranks'}"
    yield f"Predicted step time: {ms(result.step_us * 1000)}, on {ranks} of {result.gpu or 'the traced machine'}"
    yield f"Range: {ms(low_us * 1000)} to {ms(high_us * 1000)}" + (
        f", mainly from {result.doubts[0].text}" if result.doubts else ""
    )
    parts = ", ".join(f"{size(count)} of {part.replace('_', ' ')}" for part, count in result.memory_parts.items())
    yield f"Peak memory: {size(result.peak_bytes)} ({parts})"
    if result.reserved_bytes:
        yield f"PyTorch's allocator reserves {size(result.reserved_bytes)} for that."
    if result.capacity_bytes is not None:
        verb = {True: "fits", False: "DOES NOT FIT", None: "MAY NOT FIT, with its workspaces,"}[result.fits]
        yield f"It {verb} the {size(result.capacity_bytes)} that the GPU has for tensors."
    if result.flops:
        yield "A step takes " + ", ".join(f"{count:.3g} FLOPs in {dtype}" for dtype, count in result.flops.items())
    if result.mfu is not None:
        tokens = result.tokens_per_s_per_gpu
        yield f"MFU: {result.mfu:.1%}" + (f", at {tokens:,.0f} tokens a second on each GPU" if tokens else "")
    if result.timed_by:
        shares = [f"{share:.0%} is {_METHOD_TEXTS[method]}" for method, share in result.timed_by.items()]
        caveat = "" if {"measured", "scaled"} & result.timed_by.keys() else "; no kernel was measured"
        yield f"Of the kernel time, {', and '.join(shares)}{caveat}."
    yield from map(str, result.notes)
    if output is not None:
        yield f"\nWrote ranks {short(rank_list(result.ranks_written))} to {output}"
    if result.astra_sim_command:
        yield f"Run it in ASTRA-sim with:\n  {result.astra_sim_command}"
