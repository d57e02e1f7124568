"""The flags that edit the model in a trace."""

from __future__ import annotations

import click

from chakra_tools.cli.common import Function
from chakra_tools.text import bucket_bytes_in


def batch_sizes(text: str) -> tuple[int, int]:
    traced, _, wanted = text.partition(":")
    if not (traced.strip().isdecimal() and wanted.strip().isdecimal()):
        raise ValueError(f"{text!r} is not of the form FROM:TO, such as 8:16.")
    return int(traced), int(wanted)


_OPTIONS = (
    click.option("--layers", type=int, metavar="N", help="The model has N layers, over all stages."),
    click.option("--batch", type=batch_sizes, metavar="FROM:TO", help="A microbatch's size, as traced and as wanted."),
    click.option("--microbatches", type=int, metavar="N", help="A step runs forward and backward N times."),
    click.option(
        "--dtype", type=click.Choice(["bfloat16", "float8"]), help="Multiply in this type, as under autocast."
    ),
    click.option("--bucket-size", type=bucket_bytes_in, metavar="SIZE", help="Of DDP's buckets, as in 100MB."),
)


def model_options(command: Function) -> Function:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
