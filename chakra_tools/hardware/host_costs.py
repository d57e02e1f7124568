"""What the host spends on operators that nobody measured, in nanoseconds.

The first four are fitted to real steps on a server's CPU by benchmarks/fit_host.py, and the rest are estimates.
--timings-from scales them all to a user's own host.
"""

from __future__ import annotations

from typing import Literal

Launcher = Literal["eager", "compiled", "graph"]

OPERATOR_NS = 6_000  # with its share of Python and autograd; a view or an allocation too
SUBCLASS_NS = 75_000  # more, through DTensor or its like
RECOMPUTED_NS = 30_000  # more, for a checkpoint's hooks on what it saves
FSDP_HOOK_NS = 115_000  # for each of FSDP's annotations, of which a layer has four for each of its collectives

LAUNCH_NS = 4_000
SYNC_NS = 10_000
COLLECTIVE_NS = 30_000
ANNOTATION_NS = 3_000
_COMPILED_OPERATOR_NS = 3_000
_EXTRA_TENSOR_NS = 500  # for each tensor of an operator that takes lists of them
_USUAL_TENSORS = 4
# One rank's share of a two-socket server with eight GPUs.
_FLOPS_PER_NS = 500
_BYTES_PER_NS = 40


def operator_ns(launcher: Launcher, tensors: int, communicates: bool = False) -> int:
    """Return the time of an operator on that many tensors, without its launch."""
    if launcher == "graph":
        return 0
    if communicates:
        return COLLECTIVE_NS
    if launcher == "compiled":
        return _COMPILED_OPERATOR_NS
    return OPERATOR_NS + _EXTRA_TENSOR_NS * max(0, tensors - _USUAL_TENSORS)


def launch_ns(launcher: Launcher) -> int:
    return 0 if launcher == "graph" else LAUNCH_NS


def computing_ns(flops: int, size: int) -> int:
    """Return the time of an operator on CPU tensors in a GPU job, as of an offloaded optimizer."""
    return round(max(flops / _FLOPS_PER_NS, size / _BYTES_PER_NS))
