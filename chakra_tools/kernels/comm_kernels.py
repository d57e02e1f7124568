"""Kernels that communicate without a c10d call. They are recognised by their names."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from chakra_tools.kernels.families import function_name


class CommKernel(NamedTuple):
    library: str
    kind: str
    function: str  # sought in the name, without its template and call arguments
    members: str = ""  # finds the group's size among the template arguments


_DEEP_EP = r"\b(deep_ep|internode|internode_ll|intranode)::(\w+::)*"  # its forks keep the inner namespaces
_KNOWN = (
    # vLLM's, which SGLang and AITER share
    CommKernel("custom all-reduce", "all_reduce", r"cross_device_reduce", r"<[^<>]+?, (\d{1,3})[,>]"),
    CommKernel("custom all-reduce", "reduce_scatter", r"reduce_scatter_cross_device"),
    CommKernel("custom all-reduce", "all_gather", r"aiter::allgather"),
    CommKernel("quick all-reduce", "all_reduce", r"allreduce_prototype_(one|two)shot"),
    CommKernel("symmetric memory", "all_reduce", r"(multimem|one_shot|two_shot)_all_reduce_kernel"),
    CommKernel("symmetric memory", "all_reduce", r"multimem_one_shot_reduce_kernel"),
    CommKernel("symmetric memory", "all_gather", r"multimem_all_gather_kernel"),
    CommKernel("symmetric memory", "barrier", r"symmetric_memory::barrier_kernel"),
    CommKernel("symmetric memory", "unknown", r"symmetric_memory::(put|wait)_signal_kernel"),
    # TensorRT-LLM's, which FlashInfer and SGLang share
    CommKernel("TensorRT-LLM", "all_reduce", r"(?i:(one|two)_?shot_?all_?reduce|allreduce_fusion_kernel)"),
    CommKernel("DeepEP", "all_to_all", _DEEP_EP + r"(dispatch|combine)(_impl)?$"),
    CommKernel("DeepEP", "barrier", _DEEP_EP + r"(notify_dispatch|cached_notify\w*|barrier|clean_low_latency\w*)$"),
    CommKernel("MORI", "all_to_all", r"Ep(Dispatch|Combine)(Intra|Inter)Node"),
    CommKernel("NVSHMEM", "all_to_all", r"allToAllV|exchangeSplitAndOffset|alltoall\w*_on_stream_kernel"),
    CommKernel("NVSHMEM", "barrier", r"(barrier|sync)\w*_on_stream_kernel"),
    CommKernel("NVSHMEM", "all_gather", r"fcollect_on_stream_kernel"),
    CommKernel("NVSHMEM", "all_reduce", r"rdxn_on_stream_kernel"),
    CommKernel("NVSHMEM", "unknown", r"nvshmem|rocshmem"),
    CommKernel("Userbuffers", "reduce_scatter", r"userbuffers_\w+_rs(_\w+)?$"),
    CommKernel("Userbuffers", "all_gather", r"userbuffers_\w+_ag$"),
    CommKernel("Userbuffers", "unknown", r"kuserbuffers_(push|pull)"),
)
_FUSED_BY_INDUCTOR = re.compile(r"triton_(poi|red|per|tem)_")  # named after neighbouring operators too


@lru_cache(maxsize=4096)
def comm_kernel_named(name: str) -> CommKernel | None:
    function = function_name(name)
    if _FUSED_BY_INDUCTOR.match(function):
        return None
    return next((known for known in _KNOWN if re.search(known.function, function)), None)


def members_named(known: CommKernel, name: str) -> int:
    """Return the group's size from the kernel's template arguments, or 0."""
    match = re.search(known.members, name) if known.members else None
    return int(match.group(1)) if match else 0
