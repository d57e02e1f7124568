"""What each key of a config.json means. The configs are of no known family, so that no default hides a key."""

import json

import pytest

from chakra_tools import ChakraError
from chakra_tools.notes import Notes
from chakra_tools.planning.architecture import LinearAttention
from chakra_tools.planning.configs import architecture_named

PLAIN = {
    "model_type": "novel",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "hidden_size": 24,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "intermediate_size": 56,
    "vocab_size": 301,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2}


@pytest.fixture
def read(tmp_path):
    def read_it(fields, without="", notes=None):
        config = {key: value for key, value in (PLAIN | fields).items() if key != without}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return architecture_named(tmp_path, 20, Notes() if notes is None else notes)

    return read_it


@pytest.mark.parametrize(
    ("fields", "pattern", "window"),
    [
        ({}, "f", 0),
        ({"sliding_window": 19}, "s", 19),
        ({"sliding_window": 20}, "f", 0),
        ({"sliding_window": 8, "use_sliding_window": False}, "f", 0),
        ({"sliding_window": 8, "sliding_window_pattern": 3}, "ssf", 8),
        ({"sliding_window": 8, "sliding_window_pattern": "LLLG"}, "sssf", 8),
        ({"sliding_window": 8, "max_window_layers": 2}, "ffssss", 8),
        ({"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]}, "fs", 8),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "f", 0),
        ({"sliding_window": 8, "attention_chunk_size": 5, "no_rope_layer_interval": 3}, "ccf", 5),
        ({"linear_num_key_heads": 2, "full_attention_interval": 3, "max_window_layers": 2}, "llf", 0),
    ],
)
def test_the_layers_kinds_of_attention_repeat(read, fields, pattern, window):
    model = read(fields)
    assert ("".join(mixer[0] for mixer in model.mixers), model.window) == (pattern, window)


def test_linear_attention_has_sizes_of_its_own(read):
    keys = {"linear_num_key_heads": 2, "linear_key_head_dim": 5}
    values = {"linear_num_value_heads": 4, "linear_value_head_dim": 7, "linear_conv_kernel_dim": 3}
    assert read(keys | values).linear == LinearAttention(2, 5, 4, 7, 3)


@pytest.mark.parametrize(
    ("fields", "layers"),
    [
        ({}, "eeeeee eeee"),
        ({"moe_layer_start_index": 2}, "--eeee eeee"),
        ({"moe_layer_end_index": 3}, "eeee-- ----"),
        ({"moe_layer_end_index": 0}, "e----- ----"),
        ({"moe_layer_end_index": 5}, "eeeeee eeee"),
        ({"interleave_moe_layer_step": 2}, "-e-e-e -e-e"),
        ({"moe_layers": [0, 1, 4]}, "ee--e- e-e-"),
        ({"moe_layers": [0], "num_hidden_layers": 1}, "eeeeee eeee"),
        ({"moe_layer_freq": [0, 1, 0, 0, 0, 1]}, "-e---e -e-e"),
        ({"mlp_layer_types": ["sparse", "dense", "sparse"]}, "e-eeee eeee"),
        ({"mlp_layer_types": ["dense"] * 5 + ["sparse"]}, "-----e -e-e"),
    ],
)
def test_which_layers_have_experts_and_how_further_ones_go_on(read, fields, layers):
    model = read(EXPERTS | fields)
    assert "".join("e" if model.has_experts(layer) else "-" for layer in range(10)) == layers.replace(" ", "")


@pytest.mark.parametrize(
    ("fields", "hidden", "shared"),
    [
        ({}, 56, 0),
        ({"moe_intermediate_size": 10, "num_shared_experts": 3}, 10, 30),
        ({"moe_intermediate_size": 10, "shared_expert_intermediate_size": 14}, 10, 14),
        ({"model_type": "llama4_text"}, 56, 56),
    ],
)
def test_the_widths_of_routed_and_shared_experts(read, fields, hidden, shared):
    assert read(EXPERTS | fields).experts[:4] == (6, 2, hidden, shared)


@pytest.mark.parametrize(
    ("fields", "biases"),
    [
        ({}, ""),
        ({"attention_bias": True}, "qkv output"),
        ({"use_bias": True}, "qkv output mlp"),
        ({"mlp_bias": True}, "mlp"),
        ({"lm_head_bias": True}, "head"),
        ({"model_type": "qwen2", "num_key_value_heads": 4}, "qkv"),
    ],
)
def test_each_key_for_a_bias_gives_its_own(read, fields, biases):
    model = read(fields)
    assert ["qkv"] * model.has_qkv_bias + list(filter(model.has, ("output", "mlp", "head"))) == biases.split()


@pytest.mark.parametrize(
    ("fields", "has_norm", "is_over_all_heads"),
    [
        ({}, False, False),
        ({"qk_layernorm": True}, True, False),
        ({"model_type": "olmo2"}, True, True),
        ({"model_type": "llama4_text", "use_qk_norm": True}, False, False),  # its norm has no weights
    ],
)
def test_a_key_or_the_family_gives_the_norm_of_queries_and_keys(read, fields, has_norm, is_over_all_heads):
    model = read(fields)
    assert (model.normalises_heads, model.normalises_all_heads_at_once) == (has_norm, is_over_all_heads)


def test_latent_attention_has_deepseeks_sizes_unless_told(read):
    model = read({"kv_lora_rank": 13, "num_key_value_heads": 2})
    assert (model.head_size, model.value_size, model.kv_heads) == (192, 128, 8)


@pytest.mark.parametrize(
    ("fields", "without", "cause"),
    [
        ({}, "model_type", "it has no model_type"),
        ({}, "intermediate_size", "it has no intermediate_size"),
        ({}, "rms_norm_eps", "nothing shows that it has a Llama's layers"),
        ({"hidden_act": "gelu"}, "", "whether its MLP has a gate"),
        ({"num_key_value_heads": 3}, "", "3 key-value heads do not divide its 8 heads"),
        ({"hidden_size": 25}, "", "8 heads do not divide its width of 25"),
        ({"layer_types": ["linear_attention"]}, "", "not Gated DeltaNet"),
        ({"num_experts": 6}, "", "from 1 to its 6 experts"),
        ({"num_experts": 6, "num_experts_per_tok": 7}, "", "from 1 to its 6 experts"),
        ({"model_type": "mixtral", "num_experts": 0}, "", "does not give the number of experts"),
        (dict.fromkeys("abcdef", 1), "", "'e', 'f', which"),
        (dict.fromkeys("abcdefg", 1), "", "'e', 'f' and more, which"),
    ],
)
def test_a_config_that_makes_no_model_is_refused_with_its_cause(read, fields, without, cause):
    with pytest.raises(ChakraError, match=cause):
        read(fields, without)


def test_a_part_that_is_switched_off_is_no_cause_to_refuse(read):
    assert read({"alibi": False, "memory_slots": 0}) == read({})


@pytest.mark.parametrize(("vision", "is_told"), [({"depth": 2}, True), (None, False)])
def test_a_language_model_takes_its_family_and_its_tying_from_the_outer_config(read, vision, is_told):
    inner = {key: value for key, value in PLAIN.items() if key != "model_type"}
    outer = {"model_type": "gemma3", "tie_word_embeddings": False, "text_config": inner, "vision_config": vision}
    notes = Notes()
    model = read(outer, notes=notes)
    assert (model.norms_per_layer, model.is_tied) == (4, False)
    assert {note.key for note in notes} == {"config_defaults"} | ({"encoders"} if is_told else set())
