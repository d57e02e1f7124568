"""What each event of a dry run costs the host, in nanoseconds.

These are round figures for eager PyTorch on a server's CPU. benchmarks/dry_runs.py holds them against real steps,
and --timings-from scales them to a user's own host.
"""

from __future__ import annotations

from chakra_tools.dryrun.program import Event, Program

LAUNCH_NS = 4_000
SYNC_NS = 10_000
_OPERATOR_NS = 6_000
_COLLECTIVE_NS = 30_000
_ANNOTATION_NS = 3_000
_FREE_OPERATOR_NS = 1_500  # a view or an allocation
_SUBCLASS_OPERATOR_NS = 20_000  # the dispatch through DTensor or its like
_EXTRA_TENSOR_NS = 500  # for each tensor of an operator that takes lists of them
_USUAL_TENSORS = 4


def host_ns(program: Program, event: Event) -> int:
    """Return the event's time, with that of the operators before it that launch nothing. Its launch is not included."""
    time_ns = _FREE_OPERATOR_NS * event.free_operators + _SUBCLASS_OPERATOR_NS * event.subclass_operators
    info = program.info_of(event)
    if info is None:
        return time_ns + _ANNOTATION_NS
    time_ns += _COLLECTIVE_NS if event.collective else _OPERATOR_NS
    return time_ns + _EXTRA_TENSOR_NS * max(0, info.tensors - _USUAL_TENSORS)
