"""Megatron Bridge's settings for a layout, and the bytes that it holds for a parameter."""

from dataclasses import replace

import pytest
from plans import DEEPSEEK, EXPERTS, LLAMA, layout_of, training_of

from chakra_tools.hardware.tensors import Tensor
from chakra_tools.notes import Notes
from chakra_tools.planning.configs import architecture_named
from chakra_tools.planning.frameworks import FRAMEWORKS
from chakra_tools.records import GRADIENTS, OPTIMIZER_STATE, WEIGHTS

BRIDGE = FRAMEWORKS["megatron-bridge"]
# Each layer has 1000 * (2 * 1000 + 2 * 500 + 3 * 9000) = 30 million parameters, so 667 are just over 20 billion.
LARGE = replace(LLAMA, layers=667, width=1000, head_size=125, value_size=125, hidden=9000)
OWN_SPLIT = "account_for_embedding_in_pipeline_split=false account_for_loss_in_pipeline_split=false"


def flags_of(model=LLAMA, settings=None, **axes):
    flags = BRIDGE.launch_flags(training_of(model, **settings or {}), layout_of(**axes))
    return [flag.rpartition(".")[2] for flag in flags]


def test_the_overrides_for_a_plain_job():
    assert " ".join(flags_of(settings={"overlaps_tp": True})) == (
        "global_batch_size=16 micro_batch_size=2 seq_length=20 tensor_model_parallel_size=1 sequence_parallel=false "
        "pipeline_model_parallel_size=1 virtual_pipeline_model_parallel_size=null pipeline_model_parallel_layout=null "
        "context_parallel_size=1 mtp_num_layers=null cross_entropy_fusion_impl=te recompute_granularity=null "
        "grad_reduce_in_fp32=false overlap_grad_reduce=true overlap_param_gather=true use_megatron_fsdp=false "
        "tp_comm_overlap=false"
    )


@pytest.mark.parametrize(
    ("model", "axes", "changed"),
    [
        (LLAMA, {"tp": 2}, "tensor_model_parallel_size=2 sequence_parallel=true tp_comm_overlap=true"),
        (LLAMA, {"cp": 2}, "context_parallel_size=2 cp_comm_type=a2a"),
        (DEEPSEEK, {"cp": 2}, "context_parallel_size=2 cp_comm_type=p2p"),
        (
            LLAMA,
            {"pp": 2, "virtual_stages": 2},
            f"pipeline_model_parallel_size=2 virtual_pipeline_model_parallel_size=2 {OWN_SPLIT}",
        ),
        (
            replace(LLAMA, layers=2),
            {"pp": 2, "virtual_stages": 2},
            "pipeline_model_parallel_size=2 virtual_pipeline_model_parallel_size=2 "
            f"pipeline_model_parallel_layout='Et*0|t*1|t*1|t*0,L' {OWN_SPLIT}",
        ),
        (
            replace(LLAMA, layers=7, mtp_layers=2),
            {"pp": 2},
            "pipeline_model_parallel_size=2 pipeline_model_parallel_layout='Et*5|t*2,mmL' "
            f"mtp_num_layers=2 {OWN_SPLIT}",
        ),
        (LLAMA, {"recompute": "full"}, "recompute_granularity=full recompute_method=uniform recompute_num_layers=1"),
        (
            DEEPSEEK,
            {"recompute": "selective"},
            "recompute_granularity=selective recompute_modules=[layernorm,mla_up_proj]",
        ),
        (LLAMA, {"recompute": "offload"}, "cpu_offloading=true cpu_offloading_num_layers=2"),
        (LARGE, {"dp": 2}, "use_megatron_fsdp=true data_parallel_sharding_strategy=optim_grads_params"),
    ],
)
def test_each_axis_changes_its_own_overrides(model, axes, changed):
    plain = flags_of()
    assert [flag for flag in flags_of(model, {"overlaps_tp": True}, **axes) if flag not in plain] == changed.split()


@pytest.mark.parametrize(("gpus_per_node", "overlaps", "queues"), [(2, "false", None), (1, "true", "32")])
def test_experts_on_other_nodes_overlap_and_need_many_queues(gpus_per_node, overlaps, queues):
    settings = {"gpus_per_node": gpus_per_node}
    wanted = {f"overlap_moe_expert_parallel_comm={overlaps}", "use_precision_aware_optimizer=true"}
    assert wanted <= set(flags_of(EXPERTS, settings, ep=2))
    environment = BRIDGE.environment(training_of(EXPERTS, **settings), layout_of(ep=2))
    assert environment.get("CUDA_DEVICE_MAX_CONNECTIONS") == queues


@pytest.mark.parametrize(
    ("changes", "axes", "shards"),
    [
        ({}, {"dp": 2}, True),
        ({}, {"cp": 2}, True),
        ({}, {"dp": 2, "cp": 2}, True),
        ({}, {}, False),
        ({}, {"dp": 2, "pp": 2}, False),
        ({}, {"dp": 2, "tp": 2}, False),
        ({"layers": 666}, {"dp": 2}, False),
        ({"mlp_has_gate": False}, {"dp": 2}, False),
        ({"experts": EXPERTS.experts}, {"dp": 2}, False),
    ],
)
def test_over_20_billion_dense_parameters_on_a_rank_are_sharded(changes, axes, shards):
    training, layout = training_of(replace(LARGE, **changes)), layout_of(**axes)
    framework = BRIDGE.for_job(training, layout)
    assert (framework.reshards(layout, is_head=True), framework.buffer_bytes(layout, False)) == (shards, 8 * shards)
    assert framework.lasting_bytes(1000, 500, training, layout)[GRADIENTS] == (1000 if shards else 2000)


@pytest.mark.parametrize(("model", "state"), [(LLAMA, 4 + 4 + 4), (EXPERTS, 4 + 2 + 2)])
def test_a_model_with_experts_keeps_its_moments_in_16_bits(model, state):
    parts = BRIDGE.lasting_bytes(1000, 100, training_of(model), layout_of())
    assert parts == {WEIGHTS: 2000, GRADIENTS: 2000, OPTIMIZER_STATE: 100 * state}


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 20), ("float8", 10), ("mxfp8", 20)])
def test_weights_are_gathered_in_float8(dtype, size):
    assert BRIDGE.gathered(Tensor((10,)), training_of(dtype=dtype)).bytes == size


def test_only_a_whole_known_model_has_a_recipe():
    model = architecture_named("llama3-8b", 20, Notes())
    assert flags_of(model)[:2] == ["--model=llama3_8b", "--mode=pretrain"]
    assert flags_of(replace(model, layers=4)) == flags_of()
    assert [len(BRIDGE.unflagged_settings(training_of(one))) for one in (model, LLAMA)] == [1, 2]


def test_a_mask_by_document_is_told_to_be_missing_from_the_overrides():
    trainings = (training_of(framework="megatron-bridge", document_length=length) for length in (None, 8))
    told = [" ".join(FRAMEWORKS["megatron-bridge"].unflagged_settings(training)) for training in trainings]
    assert ["masked by document" in text for text in told] == [False, True]
