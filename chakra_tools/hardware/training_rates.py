"""How training's operators compare with a large plain matmul. benchmarks/fit_training.py fits these to tables."""

from __future__ import annotations

from functools import cache
from pathlib import Path

import msgspec

from chakra_tools.hardware.gpu import Gpu
from chakra_tools.kernels.attention_backends import Attention

FILE = Path(__file__).with_name("training_rates.json")
USUAL_HEAD = 128

# No table has these two. The FlashAttention-2 paper (arXiv 2307.08691) reports about twice the speed of the
# memory-efficient kernel, and about nine tenths of its own for heads of 64.
_EFFICIENT_OVER_FLASH = 0.5
_FLASH_WITH_NARROW_HEADS = 0.9


class AttentionRates(msgspec.Struct):
    """Of one direction, forward or backward."""

    shares: dict[str, dict[str, float]]  # of the sustained matmul rate, by architecture and backend
    startup_keys: float  # each query costs as much as this many keys more
    narrow_heads: float  # the speed of cuDNN with heads of 64, against those of 128
    wide_heads: float  # and of any backend with wider ones


class TrainingRates(msgspec.Struct):
    forward: AttentionRates
    backward: AttentionRates
    accumulating: float  # the speed of a matmul that adds to a float32 result, as a weight's gradient does
    grouped: float  # and of a grouped one
    group_us: float  # what each of its groups adds
    rms_norm_elements_per_us: dict[str, float]  # on one SM, of PyTorch's kernels, by direction
    sources: list[str]


@cache
def training_rates() -> TrainingRates:
    return msgspec.json.decode(FILE.read_bytes(), type=TrainingRates)


def architecture_of(gpu: Gpu) -> str:
    """Return the measured architecture whose attention this GPU's resembles."""
    major = gpu.capability.partition(".")[0]
    if major in ("10", "11"):
        return "blackwell"
    return "ampere" if major in ("7", "8", "12") else "hopper"


def attention_share(gpu: Gpu, attention: Attention) -> float:
    """Return the kernel's rate as a share of what the GPU sustains in large matmuls."""
    rates = training_rates().backward if attention.is_backward else training_rates().forward
    by_backend = rates.shares[architecture_of(gpu)]
    is_cudnn = attention.backend == "cudnn" and "cudnn" in by_backend and not gpu.is_amd
    share = by_backend["cudnn" if is_cudnn else "flash"]
    if attention.backend == "efficient":
        share *= _EFFICIENT_OVER_FLASH

    if attention.head_size > USUAL_HEAD:
        share *= rates.wide_heads
    elif attention.head_size < USUAL_HEAD:
        at_64 = rates.narrow_heads if is_cudnn else _FLASH_WITH_NARROW_HEADS
        slowness = 1 + (1 / at_64 - 1) * (USUAL_HEAD / attention.head_size - 1)  # softmax costs the same for any head
        share /= slowness
    return share / (1 + rates.startup_keys / attention.keys_per_query)
