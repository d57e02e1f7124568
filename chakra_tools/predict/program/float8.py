"""What each recipe for float8 adds to a linear layer. Plans and edits of a trace both follow these."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from chakra_tools.hardware.op_spec import OpSpec, op_spec
from chakra_tools.hardware.tensors import PACKED_FLOAT4, Tensor, item_size

CAST_KERNEL = "cast_transpose"
LAYOUTS = 2  # of each narrow operand: as it is for one of its products, and transposed for the other

# Megatron's own linear layer, and the namespace of Transformer Engine's kernels.
_OF_MEGATRON = ("LinearWithGradAccumulationAndAsyncCommunication", "transformer_engine::")


class Float8Recipe(NamedTuple):
    description: str
    prefix: str  # of the names of its kernels
    scans: bool  # each tensor for its maximum; otherwise it scales by the maxima of earlier steps
    keeps_weights: bool  # in float8 for the whole step; otherwise it casts them for each use
    replaces_weights: bool = False  # the 16-bit ones are gone
    dtype: str = "float8"  # of the operands
    casts_layouts_apart: bool = False  # since each has scales of its own, and no one kernel makes both
    gathers_narrow: bool = True  # tensor parallelism sends operands after the cast, since they have a single scale
    rescales_gradients: bool = False  # in a kernel after each of backward's products, which cannot apply its scales

    def casts(self, tensor: Tensor, storages: Iterable[int] = (0,) * LAYOUTS) -> list[OpSpec]:
        """Return the kernels that cast a tensor into a layout for each of those storages."""
        narrow = Tensor((-(-tensor.elements // 2),), PACKED_FLOAT4) if self.dtype == "float4" else tensor.to("float8")
        layouts = [narrow.stored_in(storage) for storage in storages]
        scan = [op_spec(f"{self.prefix}amax", [tensor], [])] if self.scans else []
        if self.casts_layouts_apart:
            return [
                kernel
                for layout in layouts
                for kernel in (*scan, op_spec(self.prefix + CAST_KERNEL, [tensor], [layout]))
            ]
        return [*scan, op_spec(self.prefix + CAST_KERNEL, [tensor], layouts)]

    def kept_bytes(self, weights: int, is_training: bool = True) -> int:
        """Return the memory that narrowing that many weights adds for the whole step. It is negative if it saves."""
        if self.replaces_weights:
            return weights * (item_size("float8") - item_size("bfloat16"))
        copies = (LAYOUTS if is_training else 1) if self.keeps_weights else 0
        return weights * copies * 9 // 16 if self.dtype == "float4" else weights * copies  # with a scale for each 16


TORCHAO = Float8Recipe("compiled torchao's, with one scale for each tensor", "triton_poi_fused_", True, False)
TRANSFORMER_ENGINE = Float8Recipe("Transformer Engine's, with delayed scaling", "transformer_engine::", False, True)
CURRENT_SCALING = TRANSFORMER_ENGINE._replace(description="Transformer Engine's, with current scaling", scans=True)
BLOCKWISE = TRANSFORMER_ENGINE._replace(
    description="Transformer Engine's, with a scale for each block", gathers_narrow=False
)
NVFP4 = CURRENT_SCALING._replace(description="Transformer Engine's NVFP4", dtype="float4")
TORCHAO_MX = TORCHAO._replace(
    description="torchao's MXFP8", scans=False, casts_layouts_apart=True, gathers_narrow=False
)
ROWWISE = TORCHAO_MX._replace(
    description="compiled torchao's, with a scale for each row", scans=True, rescales_gradients=True
)
INFERENCE = TORCHAO._replace(
    description="that of inference, with the weights stored in float8", keeps_weights=True, replaces_weights=True
)


def recipe_for(names: Iterable[str], infers_in_16_bits: bool) -> Float8Recipe:
    """Return the recipe that a job with these operators and kernels would use."""
    if any(sign in name for name in names for sign in _OF_MEGATRON):
        return TRANSFORMER_ENGINE
    return INFERENCE if infers_in_16_bits else TORCHAO
