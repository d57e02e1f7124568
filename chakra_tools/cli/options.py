"""The flags that several subcommands share: those for GPUs, networks, the profiler's cost and edits of the model."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any

import click

from chakra_tools.cli.common import Function, guard
from chakra_tools.hardware.attention_backends import BACKENDS
from chakra_tools.text import bandwidth_in, bucket_bytes_in, microseconds_in, ratio_in

_CLUSTER: dict[str, tuple[Callable[[str], Any], str, str]] = {
    "--gpus-per-node": (int, "N", "GPUs in each node."),
    "--intra-node-bandwidth": (bandwidth_in, "GB/S", "For each GPU, within a node.  [default: the GPU's]"),
    "--inter-node-bandwidth": (bandwidth_in, "GB/S", "For each GPU, between nodes, as in 50 or 400Gb/s."),
    "--inter-node-latency": (lambda text: microseconds_in(text, "us"), "TIME", "Of a hop between nodes, as in 5us."),
    "--gpus-per-leaf": (int, "N", "GPUs below each leaf switch of a fat tree."),
    "--oversubscription": (ratio_in, "RATIO", "Of a leaf's uplinks, as in 4 or 4:1.  [default: 1]"),
    "--gpus-per-pod": (int, "N", "GPUs below each set of spines. Cores join the pods."),
    "--pod-oversubscription": (ratio_in, "RATIO", "Of a spine's uplinks.  [default: 1]"),
    "--routing": (str, "HOW", "adaptive spreads a flow over all paths, and ecmp hashes it onto one."),
    "--placement": (str, "HOW|FILE", "ordered, scattered, scattered-nodes, or a file with each rank's GPU."),
}
_RAILS = "Each leaf holds the same GPU of several nodes."
_LINK_SPEED = "A slow or failed link, as in card5=0.5 or leaf1-spine0=0. Repeat it for more."


def list_of(parse: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: list(dict.fromkeys(parse(part.strip()) for part in text.split(",")))


def _yes_or_no(text: str) -> bool:
    is_on: bool = click.BOOL.convert(text, None, None)
    return is_on


def _speeds_to_try(text: str) -> list[str]:
    """Parse LINK=X,Y or LINK=X,OTHER=Y into a LINK=X for each value."""
    choices = []
    link = ""
    for part in text.split(","):
        name, _, speed = part.strip().rpartition("=")
        link = name or link
        choices.append(f"{link}={speed}")
    return choices


def _joined(_context: click.Context, _option: click.Parameter, speeds: tuple[str, ...]) -> str | None:
    return " ".join(speeds) or None


def _combined(_context: click.Context, _option: click.Parameter, speeds: tuple[str, ...]) -> list[str] | None:
    return [" ".join(choice) for choice in product(*map(_speeds_to_try, speeds))] if speeds else None


def cluster_options(as_lists: bool = False) -> Callable[[Function], Function]:
    """Return a decorator that adds the cluster's flags. With `as_lists`, each takes several values to try."""
    options = []
    for flag, (parse, metavar, text) in _CLUSTER.items():
        kind, metavar = (list_of(parse), f"{metavar},...") if as_lists else (parse, metavar)
        options.append(click.option(flag, type=kind, metavar=metavar, help=text))
    if as_lists:
        either = list_of(_yes_or_no)
        rails = click.option("--rails", is_flag=False, flag_value="yes", type=either, metavar="[no,yes]", help=_RAILS)
    else:
        rails = click.option("--rails/--no-rails", default=None, help=_RAILS)
    metavar, callback = ("LINK=X,...", _combined) if as_lists else ("LINK=X", _joined)
    link_speed = click.option("--link-speed", multiple=True, callback=callback, metavar=metavar, help=_LINK_SPEED)
    file = click.option("--cluster", metavar="FILE", help="The same settings, as JSON.")
    return _all_of(*options, rails, link_speed, file)


def _all_of(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


def untimed_options(command: Function) -> Function:
    text = "Time graphs that have no durations on this GPU."
    return click.option("--gpu", metavar="NAME|FILE", help=text)(cluster_options()(command))


def take_cluster(options: dict[str, Any]) -> Any:
    """Take the cluster's flags out of a command's options, and return the cluster that they describe."""
    from chakra_tools.hardware.cluster import CLUSTER_KEYS, cluster_given

    guard([options["cluster"], options["placement"]], [])
    return cluster_given(options.pop("cluster"), {key: options.pop(key) for key in CLUSTER_KEYS})


def profiler_options(command: Function) -> Function:
    without = click.option(
        "--without-profiler", is_flag=True, help="Take the profiler's own cost out, before any other change."
    )
    fitted = click.option(
        "--step-time",
        "step_time_us",
        type=microseconds_in,
        metavar="TIME",
        help="The same, fitted to this unprofiled step, as in 117ms.",
    )
    return without(fitted(command))


gpu_option = click.option("--gpu", metavar="NAME|FILE", help="Run on this GPU; `chakra gpus` lists them.")
traced_gpu_option = click.option("--traced-gpu", metavar="NAME|FILE", help="The GPU of the trace, if it does not say.")
network_file_option = click.option(
    "--network", metavar="FILE", help="ASTRA-sim's network file.  [default: PREFIX.network.yml]"
)
group_option = click.option("--data-parallel-group", metavar="NAME", help="PyTorch's name for one such group.")


attention_option = click.option(
    "--attention", type=click.Choice(BACKENDS), help="The backend of attention, in place of the one that would run."
)


def batch_sizes(text: str) -> tuple[int, int]:
    traced, _, wanted = text.partition(":")
    if not (traced.strip().isdecimal() and wanted.strip().isdecimal()):
        raise ValueError(f"{text!r} is not of the form FROM:TO, such as 8:16.")
    return int(traced), int(wanted)


model_options = _all_of(
    click.option("--layers", type=int, metavar="N", help="The model has N layers, over all stages."),
    click.option("--batch", type=batch_sizes, metavar="FROM:TO", help="A microbatch's size, as traced and as wanted."),
    click.option("--microbatches", type=int, metavar="N", help="A step runs forward and backward N times."),
    click.option(
        "--dtype", type=click.Choice(["bfloat16", "float8"]), help="Multiply in this type, as under autocast."
    ),
    click.option("--bucket-size", type=bucket_bytes_in, metavar="SIZE", help="Of DDP's buckets, as in 100MB."),
)


def _group_speed(text: str) -> tuple[str, float]:
    name, _, number = text.rpartition("=")
    try:
        return name, float(number)
    except ValueError:
        raise click.BadParameter(f"{number!r} is not a number.") from None


def _operator_speed(text: str) -> tuple[str, float]:
    if not text.rpartition("=")[0]:
        raise click.BadParameter(f"{text!r} is not of the form REGEX=X.")
    return _group_speed(text)


speed_options = _all_of(
    click.option("--gpu-speed", type=float, default=1.0, metavar="X", help="Device work is X times as fast."),
    click.option("--host-speed", type=float, default=1.0, metavar="X", help="Host work is X times as fast."),
    click.option(
        "--network-speed", type=_group_speed, multiple=True, metavar="[GROUP=]X", help="Transfers are X times as fast."
    ),
    click.option(
        "--op-speed",
        type=_operator_speed,
        multiple=True,
        metavar="REGEX=X",
        help="Matching operators and kernels are X times as fast.",
    ),
    click.option("--no-host-syncs", is_flag=False, flag_value=".", metavar="[REGEX]", help="The host does not block."),
    click.option("--no-host-pauses", is_flag=True, help="Remove the host's one-off pauses."),
    click.option(
        "--collectives-on-compute-stream", is_flag=True, help="Run collectives that are waited for at once there."
    ),
    click.option("--graph-launch", metavar="PHASES", help="Run phases as graphs, as in forward+backward,optimizer."),
    click.option(
        "--graph-mode",
        type=click.Choice(["replay", "lazy"]),
        default="replay",
        show_default=True,
        help="As CUDA graphs, or recorded lazily.",
    ),
)


def what_if_of(options: dict[str, Any]) -> Any:
    """Return the WhatIf that a command's flags ask for. They include those of `speed_options`."""
    from chakra_tools.predict.what_if import WhatIf

    group_speeds = dict(options.pop("network_speed"))
    if options["no_host_syncs"] == ".":
        options["no_host_syncs"] = ""
    op_speeds = dict(options.pop("op_speed"))
    return WhatIf(network_speed=group_speeds.pop("", 1.0), group_speeds=group_speeds, op_speeds=op_speeds, **options)
