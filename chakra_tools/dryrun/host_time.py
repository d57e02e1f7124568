"""What each event of a dry run costs the host, in nanoseconds.

These are round figures for eager PyTorch on a server's CPU. benchmarks/dry_runs.py holds them against real steps,
and --timings-from scales them to a user's own host.
"""

from __future__ import annotations

from chakra_tools.dryrun.program import Event, OperatorInfo, Program

LAUNCH_NS = 4_000
SYNC_NS = 10_000
_OPERATOR_NS = 6_000
_COMPILED_OPERATOR_NS = 3_000
COLLECTIVE_NS = 30_000
_ANNOTATION_NS = 3_000
_FREE_OPERATOR_NS = 1_500  # a view or an allocation
_SUBCLASS_OPERATOR_NS = 20_000  # the dispatch through DTensor or its like
_EXTRA_TENSOR_NS = 500  # for each tensor of an operator that takes lists of them
_USUAL_TENSORS = 4
# One rank's share of a two-socket server with eight GPUs.
_HOST_FLOPS_PER_NS = 500
_HOST_BYTES_PER_NS = 40


def host_ns(program: Program, event: Event) -> int:
    """Return the event's time, with that of the operators before it that launch nothing. Its launch is not included."""
    return host_ns_of(event, program.info_of(event))


def host_ns_of(event: Event, info: OperatorInfo | None) -> int:
    time_ns = _FREE_OPERATOR_NS * event.free_operators + _SUBCLASS_OPERATOR_NS * event.subclass_operators
    time_ns += event.python_ns
    if info is None:
        return time_ns + _ANNOTATION_NS
    if event.launcher == "graph":
        return time_ns
    if event.collective:
        return time_ns + COLLECTIVE_NS
    if event.launcher == "compiled":
        return time_ns + _COMPILED_OPERATOR_NS
    return time_ns + _OPERATOR_NS + _EXTRA_TENSOR_NS * max(0, info.tensors - _USUAL_TENSORS)


def launch_ns(event: Event) -> int:
    return 0 if event.launcher == "graph" else LAUNCH_NS


def host_compute_ns(flops: int, size: int) -> int:
    """Return the time of an operator on CPU tensors in a GPU job, as of an offloaded optimizer."""
    return round(max(flops / _HOST_FLOPS_PER_NS, size / _HOST_BYTES_PER_NS))
