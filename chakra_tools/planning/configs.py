"""Read a transformer's parts from a Hugging Face config.json, or find them by a known name.

Most parts have keys of their own. Some follow from the `model_type` alone, and families.json lists those, with the
values that Transformers takes for keys that are left out. A config of any other type is read as a Llama's with further
parts, and refused if it has a key that might describe a part which we do not know.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.notes import Notes
from chakra_tools.planning.architecture import (
    MOST_LAYERS,
    MOST_MTP_LAYERS,
    Architecture,
    Bias,
    Count,
    Experts,
    LatentAttention,
    Layers,
    LinearAttention,
    Mixer,
    Norm,
    Size,
)

_KNOWN = Path(__file__).with_name("models.json")  # the sizes in each model's own config.json
_FAMILIES = Path(__file__).with_name("families.json")
_LARGEST_FILE = 1 << 25  # a quantized model's lists each of its modules
# Keys that Transformers takes for another, in one family or more.
_KEY_OF_ALIAS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "moe_num_experts": "num_experts",
    "moe_k": "num_experts_per_tok",
    "experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "moe_num_shared_experts": "n_shared_experts",
    "moe_layer_start_index": "first_k_dense_replace",
    "interleave_moe_layer_step": "decoder_sparse_step",
    "moe_layer_interval": "decoder_sparse_step",
    "num_mtp_layers": "num_nextn_predict_layers",
    "mtp_num_hidden_layers": "num_nextn_predict_layers",
    "_sliding_window_pattern": "sliding_window_pattern",
    "no_rope_layer_interval": "full_attention_interval",
    "hidden_activation": "hidden_act",
    "qk_layernorm": "use_qk_norm",
    "use_qkv_bias": "attention_bias",
}
_MIXERS: dict[str, Mixer] = {f"{name}_attention": name for name in ("full", "sliding", "chunked", "linear")}
# Keys that change no tensor's size, and no kernel's cost worth counting.
_HARMLESS = re.compile(
    r"^_|token_ids?$|_token_index$|(^|_)eps(ilon)?$|rope|rotary|position_embeddings$|^initializer|^init_|_std$|dropout$|pdrop$"
    r"|_multiplier$|scal(e|ing|ar|ing_factor)$|_coef$|_noise$|loss|cache|dtype$|_version$|^output_|^return_|label|^auto_map$"
    r"|^(architectures|model_type|problem_type|pretraining_tp|quantization_config|chunk_size_feed_forward|ep_size)$"
    r"|^(n_group|topk_group|topk_method|norm_topk_prob|scoring_func|seq_aux|qk_head_dim|clip_qkv|swiglu_limit|is_decoder)$"
    r"|^(max_length|max_seq_len|model_max_length|initial_context_length|attn_implementation|moe_norm_min)$"
)
# A key that shows a part for which there is no model, whatever the family.
_UNMODELLED = re.compile(
    r"^index_|mamba(?!.*dtype$)|^ssm_|altup|per_layer_input|kv_shared|bidirectional|^is_encoder_decoder$|^alibi$"
)


class _Family(msgspec.Struct, forbid_unknown_fields=True):
    """What a model_type implies."""

    defaults: dict[str, Any] = {}
    norm: Norm = "rms"
    norms_per_layer: Literal[1, 2, 4] = 2
    mlp_has_gate: bool = True
    qk_norm: Literal["by_key", "never", "head", "whole"] = "by_key"
    qkv_bias: Literal["by_key", "always"] = "by_key"
    output_has_bias_too: bool = True
    small_parts: frozenset[Bias] = frozenset()
    gates_attention: bool = False
    has_experts: bool = False
    shares_an_expert: bool = False  # as wide as the others


class _Config(msgspec.Struct):
    hidden_size: Size
    num_hidden_layers: Layers
    num_attention_heads: Size
    vocab_size: Size
    intermediate_size: Size | None = None
    n_inner: Size | None = None
    intermediate_size_mlp: Size | None = None
    hidden_act: str | None = None
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    tie_word_embeddings: bool = False
    resid_pdrop: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    use_bias: bool | None = None
    lm_head_bias: bool | None = None
    use_qk_norm: bool | None = None
    num_nextn_predict_layers: Annotated[int, msgspec.Meta(ge=0, le=MOST_MTP_LAYERS)] | None = None

    layer_types: list[str] | None = None
    sliding_window: Count | None = None
    use_sliding_window: bool | None = True
    max_window_layers: Count | None = None
    sliding_window_pattern: Size | str | None = None
    attention_chunk_size: Count | None = None
    full_attention_interval: Size | None = None
    linear_num_key_heads: Size | None = None
    linear_key_head_dim: Size = 128
    linear_num_value_heads: Size = 32
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4

    num_experts: Count | None = None
    num_experts_per_tok: Size | None = None
    moe_intermediate_size: Size | None = None
    n_shared_experts: Count | None = None
    shared_expert_intermediate_size: Count | None = None
    first_k_dense_replace: Count = 0
    moe_layer_end_index: int = -1
    moe_layer_freq: Size | list[int] = 1
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_layers: list[int] | None = None

    q_lora_rank: Size | None = None
    kv_lora_rank: Size | None = None
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size | None = None


@cache
def known_models() -> dict[str, dict[str, Any]]:
    return msgspec.json.decode(_KNOWN.read_bytes(), type=dict[str, dict[str, Any]])


@cache
def _families() -> dict[str, _Family]:
    return msgspec.json.decode(_FAMILIES.read_bytes(), type=dict[str, _Family])


def config_path(model: PathLike) -> Path | None:
    """Return None for a name. A model's folder stands for the config.json in it."""
    path = Path(model)
    if os.path.isfile(path / "config.json"):
        return path / "config.json"
    return path if path.suffix == ".json" or (os.path.exists(path) and not os.path.isdir(path)) else None


def architecture_named(model: PathLike, sequence: int, notes: Notes) -> Architecture:
    """Return the model of that name or config. A window that holds the whole sequence is none."""
    path = config_path(model)
    if path is None:
        name = _known_name(os.fspath(model))
        return _from_fields(name, known_models()[name], sequence, Notes())
    try:
        with open(path, "rb") as stream:
            text = stream.read(_LARGEST_FILE + 1)
        if len(text) > _LARGEST_FILE:
            raise ValueError(f"it has over {_LARGEST_FILE >> 20} MiB")
        fields = msgspec.convert(json.loads(text), dict[str, Any])
        return _from_fields(os.fspath(model), _language_model(fields, notes), sequence, notes)
    except OSError as error:
        raise ChakraError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        advice = "A plan needs the config.json of a transformer's decoder. For any other model, dry-run its script."
        raise ChakraError(f"{path} is no config that can be planned: {error}.", advice) from error


def _known_name(text: str) -> str:
    """Return the name under which a model is known.

    A hub's name, such as meta-llama/Llama-3.1-70B-Instruct, is understood too.
    """
    by_letters = {re.sub(r"[^a-z0-9.]", "", name): name for name in known_models()}
    wanted = re.sub(r"[^a-z0-9.]", "", text.rpartition("/")[2].lower())
    wanted = re.sub(r"^meta|(instruct|chat|base|hf|it|pt|v0\.1)+$", "", wanted)
    wanted = re.sub(r"^llama3\.[13]", "llama3", wanted)  # these releases have the same sizes
    if wanted in by_letters:
        return by_letters[wanted]
    similar = [by_letters[letters] for letters in get_close_matches(wanted, by_letters)]
    hint = f"Did you mean {' or '.join(similar)}? " if similar else ""
    raise ChakraError(
        f"No model is named {text!r}, and no config.json is there.",
        f"{hint}The known ones are {', '.join(known_models())}.",
    )


def _language_model(fields: dict[str, Any], notes: Notes) -> dict[str, Any]:
    """Return the language model's part of a config that has others too."""
    inner = fields.get("text_config")
    if not isinstance(inner, dict):
        return fields
    if others := [key for key, value in fields.items() if key.endswith(("vision_config", "audio_config")) and value]:
        text = f"the encoder in {' and '.join(others)}; this is the plan of training the language model on text"
        notes.say("left out", "encoders", text)
    outer = {key: fields[key] for key in ("tie_word_embeddings",) if key in fields}
    return {"model_type": f"{fields.get('model_type')}_text"} | outer | inner


def _from_fields(name: str, fields: dict[str, Any], sequence: int, notes: Notes) -> Architecture:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str):
        raise ValueError("it has no model_type")
    given = {key: value for key, value in fields.items() if key not in _KEY_OF_ALIAS}
    for alias, key in _KEY_OF_ALIAS.items():
        if alias in fields and given.get(key) is None:
            given[key] = fields[alias]
    if parts := [key for key, value in given.items() if value and _UNMODELLED.search(key)]:
        raise ValueError(f"it has {_listed(parts)}, and we have no model of that part")

    family = _families().get(model_type)
    if family is None:
        _require_known_parts(model_type, given)
        text = f"{model_type!r:.40} is no family that we know, so what its config does not say is as in a Llama"
        notes.say("guessed", "family_unknown", text)
        family = _Family()
    settled = given.keys() | (
        {"sliding_window_pattern", "full_attention_interval"} if given.get("layer_types") else set()
    )
    if taken := {key: value for key, value in family.defaults.items() if key not in settled}:
        listed = ", ".join(f"{key} {json.dumps(value)}" for key, value in taken.items())
        notes.say("inferred", "config_defaults", f"keys that the config leaves out, as in Transformers: {listed}")
    return _architecture(name, msgspec.convert(given | taken, _Config), family, model_type == "gpt2", sequence)


def _listed(keys: list[str]) -> str:
    return ", ".join(f"{key!r:.40}" for key in keys[:6]) + (" and more" if keys[6:] else "")


def _require_known_parts(model_type: str, given: dict[str, Any]) -> None:
    """Refuse a config of an unknown family unless all its keys are understood."""
    unknown = [
        key
        for key, value in given.items()
        if value and key not in _Config.__struct_fields__ and not _HARMLESS.search(key)
    ]
    cause = f"it has {_listed(unknown)}, which may be a part that we cannot model" if unknown else ""
    if given.get("hidden_act") not in ("silu", "swish"):
        cause = cause or "its activation does not show whether its MLP has a gate"
    if not any("rms" in key for key in given):
        cause = cause or "nothing shows that it has a Llama's layers"
    if cause:
        raise ValueError(f"its model_type {model_type!r:.40} is none that we know, and {cause}")


def _architecture(name: str, config: _Config, family: _Family, is_gpt2: bool, sequence: int) -> Architecture:
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    if heads % kv_heads:
        raise ValueError(f"its {kv_heads} key-value heads do not divide its {heads} heads")
    latent = None
    if config.kv_lora_rank:
        latent = LatentAttention(config.q_lora_rank or 0, config.kv_lora_rank, config.qk_rope_head_dim)
        head_size = config.qk_nope_head_dim + config.qk_rope_head_dim
    elif config.head_dim or config.hidden_size % heads == 0:
        head_size = config.head_dim or config.hidden_size // heads
    else:
        raise ValueError(f"its {heads} heads do not divide its width of {config.hidden_size}")
    hidden = (
        (config.n_inner or 4 * config.hidden_size)
        if is_gpt2
        else config.intermediate_size_mlp or config.intermediate_size or config.moe_intermediate_size
    )
    if hidden is None:
        raise ValueError("it has no intermediate_size")

    has_qkv_bias = family.qkv_bias == "always" or bool(config.attention_bias or config.use_bias)
    by_key: dict[Bias, object] = {
        "output": has_qkv_bias and family.output_has_bias_too,
        "mlp": config.mlp_bias or config.use_bias,
        "head": config.lm_head_bias,
    }
    mixers, window = _mixers(config, sequence)
    linear = None
    if "linear" in mixers:
        if not config.linear_num_key_heads:
            raise ValueError("its linear attention is not Gated DeltaNet, and we have no model of any other")
        sizes = config.linear_key_head_dim, config.linear_num_value_heads, config.linear_value_head_dim
        linear = LinearAttention(config.linear_num_key_heads, *sizes, config.linear_conv_kernel_dim)
    return Architecture(
        name=name,
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        heads=heads,
        kv_heads=heads if latent else kv_heads,
        head_size=head_size,
        value_size=config.v_head_dim or (128 if latent else head_size),
        hidden=hidden,
        vocabulary=config.vocab_size,
        is_tied=config.tie_word_embeddings,
        is_gpt2=is_gpt2,
        dropout=config.resid_pdrop,
        normalises_heads=bool(config.use_qk_norm) if family.qk_norm == "by_key" else family.qk_norm != "never",
        has_qkv_bias=has_qkv_bias,
        experts=_experts(config, family),
        latent=latent,
        norm=family.norm,
        norms_per_layer=family.norms_per_layer,
        mlp_has_gate=family.mlp_has_gate,
        normalises_all_heads_at_once=family.qk_norm == "whole",
        gates_attention=family.gates_attention,
        small_parts=family.small_parts | {part for part, is_there in by_key.items() if is_there and not is_gpt2},
        mixers=mixers,
        window=window,
        linear=linear,
        mtp_layers=config.num_nextn_predict_layers or 0,
    )


def _mixers(config: _Config, sequence: int) -> tuple[tuple[Mixer, ...], int]:
    """Return the shortest pattern of the layers' kinds of attention, and the tokens of their window."""
    mixers = list(_each_layers_mixer(config))
    window = config.attention_chunk_size if "chunked" in mixers else config.sliding_window
    if not window or window >= sequence:
        mixers = ["linear" if mixer == "linear" else "full" for mixer in mixers]
    period = next(size for size in range(1, len(mixers) + 1) if mixers[size:] == mixers[: len(mixers) - size])
    return tuple(mixers[:period]), (window or 0) if {"sliding", "chunked"} & set(mixers) else 0


def _each_layers_mixer(config: _Config) -> Iterator[Mixer]:
    layers = range(config.num_hidden_layers)
    if config.layer_types:
        if unknown := sorted(set(config.layer_types) - _MIXERS.keys()):
            raise ValueError(f"it has layers of the type {_listed(unknown)}, and we have no model of those")
        yield from (_MIXERS[config.layer_types[layer % len(config.layer_types)]] for layer in layers)
        return
    pattern = config.sliding_window_pattern
    local: Mixer = "sliding" if config.sliding_window and config.use_sliding_window else "full"
    every = len(pattern) if isinstance(pattern, str) else pattern  # such as LLLG
    if config.linear_num_key_heads or config.attention_chunk_size:
        local = "linear" if config.linear_num_key_heads else "chunked"
        every = config.full_attention_interval
    for layer in layers:
        is_full = (every and (layer + 1) % every == 0) or (
            local == "sliding" and layer < (config.max_window_layers or 0)
        )
        yield "full" if is_full else local


def _experts(config: _Config, family: _Family) -> Experts | None:
    total = config.num_experts
    if not total:
        if family.has_experts:
            raise ValueError("it does not give the number of experts")
        return None
    if not config.num_experts_per_tok or config.num_experts_per_tok > total:
        raise ValueError(f"num_experts_per_tok must be from 1 to its {total} experts")
    hidden = config.moe_intermediate_size or config.intermediate_size or 0
    shared_hidden = config.shared_expert_intermediate_size or hidden * (
        config.n_shared_experts or family.shares_an_expert
    )
    dense_layers = frozenset(layer for layer in range(MOST_LAYERS) if _is_dense(config, layer))
    return Experts(total, config.num_experts_per_tok, hidden, shared_hidden, dense_layers)


def _is_dense(config: _Config, layer: int) -> bool:
    """Tell whether a layer has an ordinary MLP. Layers beyond a list go on as its last two do."""
    count = config.num_hidden_layers
    listed = layer if layer < count else max(0, count - 2 + (layer - count) % 2)
    if config.mlp_layer_types:
        return config.mlp_layer_types[min(listed, len(config.mlp_layer_types) - 1)] == "dense"
    if config.moe_layers is not None:
        return listed not in config.moe_layers
    if isinstance(config.moe_layer_freq, list):
        return not any(config.moe_layer_freq[listed : listed + 1])
    is_outside = layer < config.first_k_dense_replace or 0 <= config.moe_layer_end_index < listed
    is_between = layer % config.moe_layer_freq or (layer + 1) % config.decoder_sparse_step
    return bool(is_outside or is_between or layer in (config.mlp_only_layers or ()))
