"""Windows, multi-token prediction, narrow types and Megatron Bridge, against counts on paper."""

import json

import pytest
from helpers import collective_bytes

from chakra_tools import ChakraError, WhatIf, check_job, load, plan

WIDTH, HIDDEN, VOCABULARY, SEQUENCE = 1024, 4096, 2048, 4096
LLAMA = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
}
EXPERTS = {"model_type": "mixtral", "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2}
LAYER = 4 * WIDTH**2 + 3 * WIDTH * HIDDEN
PLAIN = {"tp": 1, "pp": 1, "virtual_stages": 1, "cp": 1, "ep": 1, "microbatch": 1, "recompute": "none"}


@pytest.fixture
def planned(tmp_path):
    def plan_it(fields, whole=False, **settings):
        (tmp_path / "config.json").write_text(json.dumps(fields if whole else LLAMA | fields))
        job = {"ranks": 1, "batch": 1, "sequence": SEQUENCE, "gpu": "b200", "output": tmp_path / "job"}
        return plan(tmp_path, **job | PLAIN | settings)

    return plan_it


def flops(folder, family):
    return load(folder / "job").nodes().query(f"family == '{family}' and not on_host and rank == 0").flops.sum()


def keys(frame):
    return {note["key"] for note in frame.attrs["notes"]}


WHOLE = SEQUENCE**2 / 2
SLIDING = sum(min(512, query) for query in range(SEQUENCE))
CHUNKED = 8 * 512**2 / 2


@pytest.mark.parametrize(
    ("fields", "scores"),
    [
        ({}, 4 * WHOLE),
        ({"sliding_window": SEQUENCE}, 4 * WHOLE),
        ({"sliding_window": 512}, 4 * SLIDING),
        ({"sliding_window": 512, "use_sliding_window": False}, 4 * WHOLE),
        ({"sliding_window": 512, "max_window_layers": 3}, 3 * WHOLE + SLIDING),
        ({"sliding_window": 512, "sliding_window_pattern": 4}, WHOLE + 3 * SLIDING),
        ({"sliding_window": 512, "layer_types": ["sliding_attention", "full_attention"] * 2}, 2 * (WHOLE + SLIDING)),
        ({"attention_chunk_size": 512, "no_rope_layer_interval": 2}, 2 * (WHOLE + CHUNKED)),
    ],
)
def test_attention_scores_only_the_keys_in_each_layers_window(planned, tmp_path, fields, scores):
    planned(fields)
    assert flops(tmp_path, "attention") == pytest.approx(7 * 2 * scores * WIDTH, rel=2e-3)


def test_multi_token_prediction_adds_a_projection_a_layer_and_a_head(planned, tmp_path):
    usual = 6 * SEQUENCE * (4 * LAYER + WIDTH * VOCABULARY)
    with_mtp = planned({"num_nextn_predict_layers": 1})
    assert flops(tmp_path, "matmul") == usual + 6 * SEQUENCE * (2 * WIDTH**2 + LAYER + WIDTH * VOCABULARY)
    assert "--mtp-num-layers=1" in with_mtp["flags"][0] and "mtp_layers" in keys(with_mtp)

    assert planned({"num_nextn_predict_layers": 1}, mtp_layers=0).attrs["parameters"] == with_mtp.attrs["parameters"]
    assert flops(tmp_path, "matmul") == usual
    assert "mtp_ignored" in keys(planned({"num_nextn_predict_layers": 1}, framework="torchtitan"))


def test_a_language_model_is_found_within_a_larger_config(planned):
    frame = planned({"model_type": "llava", "text_config": LLAMA, "vision_config": {"hidden_size": 64}}, whole=True)
    assert frame.attrs["parameters"] == 4 * LAYER + 2 * WIDTH * VOCABULARY + 9 * WIDTH
    assert "encoders" in keys(frame)


def test_an_unknown_family_is_planned_only_if_all_its_keys_are_understood(planned):
    fields = {"model_type": "novel", "hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 1e4}
    frame = planned(fields)
    assert frame.attrs["parameters"] == planned({}).attrs["parameters"] and "family_unknown" in keys(frame)
    with pytest.raises(ChakraError, match="'memory_slots', which may be a part"):
        planned(fields | {"memory_slots": 64})


@pytest.mark.parametrize(
    "fields", [{"index_topk": 2048}, {"mamba_d_state": 128}, {"layer_types": ["conv"]}, {"num_kv_shared_layers": 2}]
)
def test_a_part_with_no_model_is_refused_in_any_family(planned, fields):
    with pytest.raises(ChakraError, match="we have no model of"):
        planned(fields)


def test_narrower_types_are_faster_and_need_a_gpu_that_has_them(planned):
    wide = {"hidden_size": 8192, "intermediate_size": 32_768, "num_attention_heads": 64, "num_hidden_layers": 1}
    steps_us = [planned(wide, dtype=dtype).step_us[0] for dtype in ("bfloat16", "mxfp8", "nvfp4")]
    assert steps_us[0] > 1.2 * steps_us[1] > 1.3 * steps_us[2]
    for dtype in ("mxfp8", "nvfp4"):
        with pytest.raises(ChakraError, match="h100-sxm cannot multiply"):
            planned({}, dtype=dtype, gpu="h100-sxm")


BRIDGE = {"framework": "megatron-bridge", "ranks": 4, "batch": 4, "ep": 4}


def test_bridge_sends_a_token_once_to_each_rank_and_reduces_in_16_bits(planned, tmp_path):
    planned(EXPERTS, **BRIDGE)
    sizes = collective_bytes(tmp_path / "job", 0)
    ranks_reached = 4 * (1 - (3 / 4) ** 2)
    assert sizes["all_to_all"] == 4 * 4 * ranks_reached * SEQUENCE * WIDTH * 2
    shared = 4 * (4 * WIDTH**2 + 8 * WIDTH) + 2 * WIDTH * VOCABULARY + 9 * WIDTH
    assert sizes["reduce_scatter"] == 2 * shared


def test_bridge_hides_an_exchange_between_nodes_behind_the_layer(planned, tmp_path):
    wide = EXPERTS | {"intermediate_size": 65_536}
    frame = planned(wide, gpus_per_node=2, inter_node_bandwidth=50, **BRIDGE)
    job = load(tmp_path / "job")
    exchanges_us = job.collectives().query("rank == 0 and kind == 'all_to_all'").transfer_us
    assert len(exchanges_us) == 4 * 4 and frame.parts_us[0]["expert_parallel"] < exchanges_us.sum() / 4
    assert job.replay().step_us == pytest.approx(frame.step_us[0], rel=0.01)
    assert check_job(tmp_path / "job").ok


def test_a_job_of_a_power_of_two_takes_64_gpus_of_each_rack():
    job = {"gpu": "gb300", "sequence": 1024, "layers": 1} | PLAIN
    by_default = plan("gpt2", ranks=128, batch=128, **job)
    assert "racks_even" in keys(by_default)
    assert by_default.step_us[0] == plan("gpt2", ranks=128, batch=128, gpus_per_node=64, **job).step_us[0]
    assert "racks_even" not in keys(plan("gpt2", ranks=144, batch=144, **job))


def test_a_number_of_ranks_with_no_layout_is_left_out_unless_none_has_one():
    job = {"gpu": "h100-sxm", "sequence": 128, "layers": 1, "batch": 4} | PLAIN
    frame = plan("gpt2", ranks=[3, 4, 5], **job)
    assert len(frame) == 1 and "ranks_impossible" in keys(frame)
    with pytest.raises(ChakraError, match="must divide the batch"):
        plan("gpt2", ranks=[3, 5], **job)


def test_only_a_gpu_with_a_fast_link_to_its_host_can_offload(planned):
    job = {"framework": "megatron-bridge", "recompute": "offload"}
    assert planned({}, gpu="gb300", **job).recompute[0] == "offload"
    with pytest.raises(ChakraError, match="offloading needs"):
        planned({}, gpu="h100-sxm", **job)


def test_other_layers_keep_multi_token_prediction(planned, tmp_path):
    five = planned({"num_nextn_predict_layers": 1}, layers=5)
    assert flops(tmp_path, "matmul") == 6 * SEQUENCE * (6 * LAYER + 2 * WIDTH * VOCABULARY + 2 * WIDTH**2)
    planned({"num_nextn_predict_layers": 1})
    assert load(tmp_path / "job").replay(WhatIf(layers=5)).step_us == pytest.approx(five.step_us[0], rel=0.01)


def test_a_plan_in_mxfp8_moves_only_to_a_gpu_that_has_it(planned, tmp_path):
    planned({"mamba_ssm_dtype": "float32"}, dtype="mxfp8")
    assert load(tmp_path / "job").replay(WhatIf(gpu="gb300")).fits
    with pytest.raises(ChakraError, match="h100-sxm cannot multiply mxfp8"):
        load(tmp_path / "job").replay(WhatIf(gpu="h100-sxm"))


@pytest.mark.parametrize("settings", [{"attention": "flash"}, {"tp": 2, "cp": 8}])
def test_megatron_refuses_attention_sinks_where_transformer_engine_has_none(settings):
    with pytest.raises(ChakraError, match="sinks"):
        plan("gpt-oss-20b", ranks=16, batch=16, sequence=32_768, gpu="h100-sxm", **PLAIN | settings)
