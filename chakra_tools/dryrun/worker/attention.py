"""Choose attention's kernel as PyTorch does on CUDA. Its own choice needs a CUDA build and a GPU."""

from __future__ import annotations

from typing import Any

import torch

_aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_HEAD = 256
_choices = {"is_as_cuda": False, "has_flash": True}


def choose_as_cuda(library: torch.library.Library, device: str, capability: str) -> None:
    """`device` is "CUDA", or "CPU" where the CPU's tensors stand for the GPU's."""
    _choices.update(is_as_cuda=True, has_flash=not capability.startswith("7."))
    library.impl("scaled_dot_product_attention", scaled_dot_product_attention, f"Autograd{device}")


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The rules are those of ATen's sdp_utils.cpp, without cuDNN's precedence on the newest GPUs."""
    if not _choices["is_as_cuda"]:
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        return _aten.scaled_dot_product_attention.default._op_dk(
            composite, *arguments, scale=scale, enable_gqa=enable_gqa
        )

    enabled = torch.backends.cuda
    is_fusible = query.dim() == 4 and query.shape[0] == key.shape[0] and query.dtype != torch.float64
    is_half = is_fusible and query.dtype in _HALVES and _choices["has_flash"] and query.shape[-1] <= _WIDEST_HEAD
    is_square = not is_causal or query.shape[-2] == key.shape[-2]
    if (
        enabled.flash_sdp_enabled()
        and is_half
        and attn_mask is None
        and value.shape[-1] == query.shape[-1]
        and is_square
    ):
        return _aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]

    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -torch.inf))
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value))
    fused = None
    if enabled.mem_efficient_sdp_enabled() and is_fusible and query.shape[1] == key.shape[1]:
        fused = _aten._scaled_dot_product_efficient_attention
    elif enabled.cudnn_sdp_enabled() and is_half:
        fused = _aten._scaled_dot_product_cudnn_attention
    if fused is not None:
        bias = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], key.shape[-2])
        return fused(query, key, value, bias, needs_gradient, dropout_p, is_causal, scale=scale)[0]

    if not enabled.math_sdp_enabled():
        raise RuntimeError("No available kernel. Aborting execution.")
    unfused = _aten._scaled_dot_product_attention_math
    return unfused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
