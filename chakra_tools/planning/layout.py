"""A training job, and one way to lay it out over its ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec

from chakra_tools.planning.architecture import Architecture

_Positive = Annotated[int, msgspec.Meta(gt=0)]  # checked when a written plan's settings are read
# What the layers' matmuls multiply in, for each dtype of a job.
OPERAND_DTYPES = {
    "bfloat16": "bfloat16",
    "float8": "float8",
    "float8-rowwise": "float8",
    "float8-blockwise": "float8",
    "mxfp8": "float8",
    "nvfp4": "float4",
}


@dataclass(frozen=True)
class Training:
    """All that is the same in every layout."""

    model: Architecture
    ranks: _Positive
    batch: _Positive  # sequences in a step
    sequence: _Positive
    framework: str
    dtype: str
    attention: str
    is_compiled: bool
    overlaps_dp: bool
    overlaps_tp: bool
    gpus_per_node: _Positive = 8
    has_fast_host_link: bool = False  # such as Grace's, over which activations can go to the host and back unseen
    document_length: _Positive | None = None  # tokens; attention then stays within each document of a sequence
    has_whole_logits: bool = False  # torchtitan's loss is neither taken in chunks nor compiled

    @property
    def operand_dtype(self) -> str:
        return OPERAND_DTYPES[self.dtype]


class Layout(NamedTuple):
    tp: _Positive
    pp: _Positive
    virtual_stages: _Positive
    cp: _Positive
    ep: _Positive
    microbatch: _Positive
    recompute: str
    dp: _Positive
    microbatches: _Positive  # that each replica runs in a step

    @property
    def stage_ranks(self) -> int:
        return self.tp * self.cp * self.dp


AXES = Layout._fields[:7]
