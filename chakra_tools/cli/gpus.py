"""chakra gpus"""

from __future__ import annotations

import click

from chakra_tools.cli.common import Command, json_option
from chakra_tools.cli.terminal import say_all, say_json
from chakra_tools.text import Table

_DTYPES = "float64", "float32", "tf32", "float16", "bfloat16", "float8", "float4"


@click.command("gpus", cls=Command)
@click.argument("name", required=False)
@json_option
def command(name: str | None, as_json: bool) -> None:
    """List the GPUs, or print one's file as a start for your own."""
    from chakra_tools.hardware.gpu import gpu_named, known_gpus

    if name is not None or as_json:
        say_json({"gpus": known_gpus()} if name is None else gpu_named(name))
        return
    rows = [
        (
            gpu.name,
            *(f"{gpu.tflops[dtype]:g}" if dtype in gpu.tflops else "-" for dtype in _DTYPES),
            *(f"{figure:g}" for figure in (gpu.memory_gb, gpu.memory_bandwidth, gpu.link)),
            "measured" if gpu.curves else "typical",
        )
        for gpu in known_gpus()
    ]
    header = "name", *_DTYPES, "GB", "GB/s", "link GB/s", "rates by size"
    say_all(
        [Table(header, rows), "\nRates are dense TFLOP/s. `chakra gpus NAME > mine.json` starts a GPU of your own."]
    )
