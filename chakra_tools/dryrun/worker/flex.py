"""flex_attention: its block mask keeps real values, and its kernels cost only the blocks that the mask leaves."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.attention import flex_attention as flex

from chakra_tools.dryrun.guard.patching import Function, wrap_everywhere
from chakra_tools.dryrun.messages import MASK_UNKNOWN
from chakra_tools.dryrun.worker.layouts import on_cpu
from chakra_tools.dryrun.worker.values import Values

_SAMPLES = 4  # along each side of a block
_DEFAULT_BLOCK = 128

_library = torch.library.Library("dry_run", "DEF")
_library.define("flex_attention(Tensor query, Tensor key, Tensor value, float density) -> (Tensor, Tensor, Tensor)")
_library.define(
    "flex_attention_backward(Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, float density)"
    " -> (Tensor, Tensor, Tensor)"
)


def _forward_shapes(query: Any, key: Any, value: Any, density: float) -> tuple[Any, ...]:
    rows = query.shape[:-1]
    dimensions_by_stride = sorted(range(query.dim()), key=lambda dimension: -query.stride(dimension))
    out = torch.empty_permuted((*rows, value.shape[-1]), dimensions_by_stride, dtype=query.dtype, device=query.device)
    return out, query.new_empty(rows, dtype=torch.float32), query.new_empty(rows, dtype=torch.float32)


def _backward_shapes(grad_out: Any, query: Any, key: Any, value: Any, out: Any, density: float) -> tuple[Any, ...]:
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)


_library.impl("flex_attention", _forward_shapes, "Meta")
_library.impl("flex_attention_backward", _backward_shapes, "Meta")


def forward(values: Values, query: Any, key: Any, value: Any, score_mod: Any, block_mask: Any, *_: Any) -> Any:
    return torch.ops.dry_run.flex_attention(query, key, value, _density(values, block_mask, query, key))


def backward(values: Values, query: Any, key: Any, value: Any, out: Any, *rest: Any) -> Any:
    _, grad_out, _, _, _, block_mask, _, _, score_buffers, *_ = rest
    density = _density(values, block_mask, query, key)
    gradients = torch.ops.dry_run.flex_attention_backward(grad_out, query, key, value, out, density)
    of_buffers = [torch.empty_like(buffer) if isinstance(buffer, torch.Tensor) else None for buffer in score_buffers]
    return *gradients, tuple(of_buffers)


def _density(values: Values, block_mask: tuple[Any, ...], query: Any, key: Any) -> float:
    """Return the share of the scores that lie in the mask's blocks, whole or partial."""
    _, _, partial_blocks, _, full_blocks, *_ = block_mask
    counts = [blocks for blocks in (partial_blocks, full_blocks) if blocks is not None]
    if not values.are_known(counts):
        text = "flex_attention's mask depends on data, and is taken to leave all scores; the range's low end has none"
        values.log.notes.say("warning", MASK_UNKNOWN, text)
        return 1.0
    key_block = block_mask[-2]
    with torch.utils._python_dispatch._disable_current_modes():
        blocks_in_a_row = sum(float(on_cpu(blocks).float().mean()) for blocks in counts)
    return float(min(1.0, blocks_in_a_row * key_block / key.shape[-2]))


def sample_block_masks() -> None:
    """Make flex attention build its block masks from samples.

    A whole mask is too large to keep its values. A few points of each block, its corners among them, tell enough.
    """
    wrap_everywhere({flex.create_block_mask: torch.compiler.disable(_sampled_block_mask)})
    compile_function = torch.compile

    def compiled(model: Any = None, **options: Any) -> Any:
        return model if model is flex.create_block_mask else compile_function(model, **options)

    torch.compile = compiled
    # The CPU's tensors may stand for the GPU's.
    flex._validate_device = torch._dynamo.dont_skip_tracing(lambda *_: None)


def _sampled_block_mask(
    create: Function,
    mask_mod: Any,
    B: Any,
    H: Any,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: Any = _DEFAULT_BLOCK,
    *_: Any,
    **options: Any,
) -> Any:
    query_block, key_block = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE

    def position(sample: Any, block: int, length: int) -> Any:
        within_block = sample % _SAMPLES * (block - 1) // (_SAMPLES - 1)
        return (sample // _SAMPLES * block + within_block).clamp(max=length - 1)

    def at_samples(batch: Any, head: Any, query: Any, key: Any) -> Any:
        return mask_mod(batch, head, position(query, query_block, Q_LEN), position(key, key_block, KV_LEN))

    query_samples = -(-Q_LEN // query_block) * _SAMPLES
    key_samples = -(-KV_LEN // key_block) * _SAMPLES
    options.pop("_compile", None)
    sampled = create(at_samples, B, H, query_samples, key_samples, device=device, BLOCK_SIZE=_SAMPLES, **options)
    return flex.BlockMask.from_kv_blocks(
        sampled.kv_num_blocks,
        sampled.kv_indices,
        sampled.full_kv_num_blocks,
        sampled.full_kv_indices,
        BLOCK_SIZE=(query_block, key_block),
        mask_mod=mask_mod,
        seq_lengths=(Q_LEN, KV_LEN),
    )
