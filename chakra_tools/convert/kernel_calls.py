"""Communication that only a kernel's name shows."""

from __future__ import annotations

import re

from chakra_tools.convert.comm_calls import kind_named
from chakra_tools.convert.groups import GroupRegistry
from chakra_tools.kernels.comm_kernels import CommKernel, comm_kernel_named, members_named
from chakra_tools.kernels.families import function_name
from chakra_tools.kernels.tensors import inputs_of
from chakra_tools.model.comm import CommOp
from chakra_tools.patterns import pattern
from chakra_tools.traces.events import KERNEL, NONE, DeviceOp, HostEvent

_NAMED_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")


def kernel_calls(
    work: list[DeviceOp], events: list[HostEvent], registry: GroupRegistry, extra_regex: str | None
) -> list[tuple[DeviceOp, CommOp]]:
    """`extra_regex` is the user's pattern for kernels that we do not know."""
    wanted = None if extra_regex is None else pattern(extra_regex)
    known = {name: _known(name, wanted) for name in {op.name for op in work}}
    communicating = []
    for op in work:
        if op.kind is KERNEL and (kernel := known[op.name]):
            size = 0 if kernel.kind == "barrier" else _bytes(kernel.kind, op, events)
            group = "" if kernel.kind == "unknown" else registry.group_of_kernel(kernel, members_named(kernel, op.name))
            communicating.append((op, CommOp(kernel.kind, size, group)))
            registry.notes.count(
                "inferred", "comm_kernels", f"kernels that communicate, by their names ({kernel.library})"
            )
    if wanted and not any(wanted.search(op.name) for op, _ in communicating):
        registry.notes.say("warning", "no_effect", f"--comm-kernels {extra_regex!r} matches no further kernel")
    return communicating


def _known(name: str, wanted: re.Pattern[str] | None) -> CommKernel | None:
    known = comm_kernel_named(name)
    if known or not (wanted and wanted.search(name)):
        return known
    kind = kind_named(function_name(name))
    return CommKernel("--comm-kernels", kind if kind in _NAMED_KINDS else "custom", "")


def _bytes(kind: str, op: DeviceOp, events: list[HostEvent]) -> int:
    """An operator named for the collective has its input first. What an all-to-all sends depends on the data."""
    operator = None if op.operator == NONE else events[op.operator]
    if operator is None or kind not in ("all_reduce", "reduce_scatter") or kind_named(operator.name) != kind:
        return NONE
    sizes = [tensor.bytes for arg in inputs_of(operator.operator) for tensor in arg.tensors]
    return sizes[0] if sizes and 0 < sizes[0] < 1 << 60 else NONE
