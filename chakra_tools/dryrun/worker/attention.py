"""Choose attention's kernel as PyTorch does on CUDA. Its own choice needs a CUDA build and a GPU."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from chakra_tools.hardware.attention_backends import default_order
from chakra_tools.notes import Notes

_aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_HEAD = 256
_CUDNN_DROPOUT_STEPS = 16  # it would round any other probability to a sixteenth
_LITTLE_SHARED_MEMORY = ("8.6", "8.7", "8.9", "12.0", "12.1")  # too little for flash's backward on wide heads
_NUMBERS = {
    "cudnn": int(SDPBackend.CUDNN_ATTENTION),
    "flash": int(SDPBackend.FLASH_ATTENTION),
    "efficient": int(SDPBackend.EFFICIENT_ATTENTION),
    "math": int(SDPBackend.MATH),
}
_IS_ENABLED = {
    "cudnn": torch.backends.cuda.cudnn_sdp_enabled,
    "flash": torch.backends.cuda.flash_sdp_enabled,
    "efficient": torch.backends.cuda.mem_efficient_sdp_enabled,
    "math": torch.backends.cuda.math_sdp_enabled,
}


@dataclass
class _Chooser:
    """The rules are those of ATen's sdp_utils.cpp."""

    capability: str
    asked: str | None  # by --attention
    notes: Notes

    def backend_for(self, query: Any, key: Any, value: Any, mask: Any, dropout: float, is_causal: bool) -> str:
        able = self._able_backends(query, key, value, mask, is_causal)
        if self.asked in able:
            return self.asked
        if query.dim() > 2 and query.shape[-3] != key.shape[-3]:
            able.discard("efficient")  # it serves grouped queries only if the keys are repeated for it
        able -= self._avoided(query, key, value, dropout)
        order = torch._C._get_sdp_priority_order()
        usable = [backend for backend in able if _IS_ENABLED[backend]()]
        if not usable:
            raise RuntimeError("No available kernel. Aborting execution.")
        backend = min(usable, key=lambda backend: order.index(_NUMBERS[backend]))
        if self.asked:
            text = f"the {self.asked} attention cannot take the script's type, mask or shapes, so {backend} runs there"
            self.notes.say("warning", "attention_backend", text)
        return backend

    def _avoided(self, query: Any, key: Any, value: Any, dropout: float) -> set[str]:
        """Return the backends that PyTorch passes over for this dropout, these sizes or its deterministic mode."""
        if query.dim() != 4:
            return set()
        avoided = set()
        is_strict = (
            torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
        )
        is_single = key.shape[-2] == 1 or (dropout > 0 and query.shape[-2] == 1)
        if is_strict or is_single or (dropout * _CUDNN_DROPOUT_STEPS) % 1:
            avoided.add("cudnn")
        head = query.shape[-1]
        is_trained = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value))
        if is_trained and self.capability in _LITTLE_SHARED_MEMORY and head > 192 and (head <= 224 or dropout > 0):
            avoided.add("flash")
        return avoided

    def _able_backends(self, query: Any, key: Any, value: Any, mask: Any, is_causal: bool) -> set[str]:
        able = {"math"}
        if query.dim() != 4 or query.shape[0] != key.shape[0] or query.dtype == torch.float64:
            return able
        able.add("efficient")
        if query.dtype not in _HALVES or self.capability.startswith("7.") or query.shape[-1] > _WIDEST_HEAD:
            return able
        learns_its_mask = mask is not None and mask.requires_grad  # as T5's bias does
        if query.shape[-1] % 8 == 0 and value.shape[-1] % 8 == 0 and not learns_its_mask:
            able.add("cudnn")
        is_square = not is_causal or query.shape[-2] == key.shape[-2]
        if mask is None and value.shape[-1] == query.shape[-1] and is_square:
            able.add("flash")
        return able


_chooser: _Chooser | None = None  # without one, the CPU chooses for itself


def choose_as_cuda(
    library: torch.library.Library, device: str, capability: str, asked: str | None, notes: Notes
) -> None:
    """Make attention choose its backend as it would on a GPU of that capability.

    `device` is "CUDA", or "CPU" where the CPU's tensors stand for the GPU's.
    """
    global _chooser
    _chooser = _Chooser(capability, asked, notes)
    is_cudnn_last = os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") == "1"
    order = [_NUMBERS[backend] for backend in default_order("" if is_cudnn_last else capability)]
    others = [number for number in torch._C._get_sdp_priority_order() if number not in order]
    torch._C._set_sdp_priority_order(order + others)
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
    if _chooser is None:
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        return _aten.scaled_dot_product_attention.default._op_dk(
            composite, *arguments, scale=scale, enable_gqa=enable_gqa
        )

    backend = _chooser.backend_for(query, key, value, attn_mask, dropout_p, is_causal)
    if backend == "flash":
        return _aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -torch.inf))
    if backend == "math":
        unfused = _aten._scaled_dot_product_attention_math
        return unfused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]

    fused = _aten._scaled_dot_product_cudnn_attention
    if backend == "efficient":
        fused = _aten._scaled_dot_product_efficient_attention
        if (queries_per_key := query.shape[1] // key.shape[1]) > 1:
            key = key.repeat_interleave(queries_per_key, 1)
            value = value.repeat_interleave(queries_per_key, 1)
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value))
    bias = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], key.shape[-2])
    return fused(query, key, value, bias, needs_gradient, dropout_p, is_causal, scale=scale)[0]
