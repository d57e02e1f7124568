"""chakra plan"""

from __future__ import annotations

from typing import Any

import click

from chakra_tools.cli.common import POSITIVE, Command, json_option
from chakra_tools.cli.hardware_options import attention_option, cluster_options, list_of
from chakra_tools.cli.terminal import say_all, say_json


def _separated(text: str) -> list[float]:
    """Two GPUs may cost the same, so repeats stay."""
    return [float(part) for part in text.split(",")]


@click.command("plan", cls=Command)
@click.argument("model")
@click.option("--ranks", type=POSITIVE, required=True, help="The number of GPUs.")
@click.option("--gpu", type=list_of(str), required=True, metavar="NAME|FILE,...", help="The GPUs to compare.")
@click.option("--batch", type=POSITIVE, required=True, help="Sequences in a step, on all ranks together.")
@click.option("--sequence", type=POSITIVE, required=True, help="Tokens in a sequence.")
@click.option("--tokens", metavar="N", help="Tokens to train on, as in 1T; for days and cost.")
@click.option("--price", type=_separated, metavar="X,...", help="Of a GPU-hour, for each GPU named.")
@click.option("--layers", type=POSITIVE, metavar="N", help="Cut the model to N layers.")
@click.option("--framework", type=click.Choice(["megatron", "torchtitan"]), default="megatron", show_default=True)
@click.option("--dtype", type=click.Choice(["bfloat16", "float8"]), default="bfloat16", show_default=True)
@attention_option
@click.option("--compile/--no-compile", default=None, help="For torchtitan.  [default: compile]")
@click.option("--overlap-dp", is_flag=True, help="Let Megatron reduce and gather beside computing, as FSDP does.")
@click.option("--overlap-tp", is_flag=True, help="Run tensor parallelism's collectives beside their matmuls.")
@click.option("--tp", type=list_of(int), metavar="N,...", help="Tensor parallelism. An axis left out is searched.")
@click.option("--pp", type=list_of(int), metavar="N,...", help="Pipeline stages.")
@click.option("--virtual-stages", type=list_of(int), metavar="N,...", help="Chunks of the model on each stage.")
@click.option("--cp", type=list_of(int), metavar="N,...", help="Context parallelism.")
@click.option("--ep", type=list_of(int), metavar="N,...", help="Expert parallelism.")
@click.option("--microbatch", type=list_of(int), metavar="N,...", help="Sequences in a microbatch.")
@click.option("--recompute", type=list_of(str), metavar="HOW,...", help="Among none, selective and full.")
@cluster_options()
@click.option("--replay-all", is_flag=True, help="Also time the layouts that are too large or too slow to win.")
@click.option("-o", "--output", metavar="PREFIX", help="Write the winner's graphs there.")
@click.option("--write-all", is_flag=True, help="Write each rank's graph, however large the job.")
@click.option("--page", metavar="FILE", help="Plot speed against memory, and where each step goes, as HTML.")
@json_option
def command(model: str, as_json: bool, **options: Any) -> None:
    """Find the best layout of MODEL, a config.json or a name such as llama3-70b, with its speed and its cost."""
    from chakra_tools.plan_api import plan_figures
    from chakra_tools.render.plan import plan_lines

    figures = plan_figures(model, **options)
    if as_json:
        say_json(figures)
    else:
        say_all(plan_lines(figures, options["output"], options["page"]))
