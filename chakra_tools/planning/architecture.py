"""A transformer, as the parts that it is made of."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import msgspec

MOST_LAYERS = 1024
MOST_MTP_LAYERS = 16
Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 24)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 24)]
Layers = Annotated[int, msgspec.Meta(gt=0, le=MOST_LAYERS)]
Mixer = Literal["full", "sliding", "chunked", "linear"]  # a layer's kind of attention
Norm = Literal["rms", "layer", "layer_without_bias", "layer_without_weights"]
Bias = Literal["output", "mlp", "head", "router", "experts", "sinks", "shared_gate"]


class Experts(NamedTuple):
    total: Size
    per_token: Size
    hidden: Size
    shared_hidden: Count  # of the experts that every token passes; 0 for none
    dense_layers: frozenset[int]  # that have an ordinary MLP instead


class LatentAttention(NamedTuple):
    query_rank: Count  # 0 if the queries are not compressed
    key_value_rank: Size
    rotary_size: Count  # the part of a head that carries positions


class LinearAttention(NamedTuple):
    """Gated DeltaNet, as in Qwen3-Next."""

    key_heads: Size
    key_size: Size
    value_heads: Size
    value_size: Size
    convolution: Size  # its width in tokens


@dataclass(frozen=True)
class Architecture:
    name: str
    layers: Layers
    width: Size
    heads: Size
    kv_heads: Size
    head_size: Size
    value_size: Size
    hidden: Size
    vocabulary: Size
    is_tied: bool
    is_gpt2: bool = False  # it has learned positions, and whatever the next fields say, LayerNorm, GELU and all biases
    dropout: float = 0.0
    normalises_heads: bool = False
    has_qkv_bias: bool = False
    experts: Experts | None = None
    latent: LatentAttention | None = None
    norm: Norm = "rms"
    norms_per_layer: Literal[1, 2, 4] = 2  # 1: attention and the MLP read the same one; 4: each is followed by one too
    mlp_has_gate: bool = True
    normalises_all_heads_at_once: bool = False
    gates_attention: bool = False  # the queries' projection also gives a gate for the output
    small_parts: frozenset[Bias] = frozenset()  # further biases and other vectors
    mixers: Annotated[tuple[Mixer, ...], msgspec.Meta(min_length=1)] = ("full",)  # of the layers, over and over
    window: Count = 0  # the tokens of a sliding window or a chunk
    linear: LinearAttention | None = None
    mtp_layers: Count = 0  # for multi-token prediction; each is a further layer with a head and a loss

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer not in self.experts.dense_layers

    def mixer_of(self, layer: int) -> Mixer:
        return self.mixers[layer % len(self.mixers)]

    def has(self, part: Bias) -> bool:
        return part in self.small_parts or (self.is_gpt2 and part in ("output", "mlp"))

    @property
    def is_gated(self) -> bool:
        return self.mlp_has_gate and not self.is_gpt2

    @property
    def kind_of_norm(self) -> Norm:
        return "layer" if self.is_gpt2 else self.norm
