"""Which layouts are tried, their groups, their flags and their memory, on tiny models."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from plans import DEEPSEEK, EXPERTS, GPT2, LLAMA, layout_of, training_of

from chakra_tools import ChakraError
from chakra_tools.hardware.cluster import Cluster, network_of
from chakra_tools.hardware.collective_time import Network, Placement
from chakra_tools.hardware.tensors import Tensor
from chakra_tools.notes import Notes
from chakra_tools.planning import groups, sharding
from chakra_tools.planning.architecture import Architecture, Experts, LatentAttention, LinearAttention
from chakra_tools.planning.blocks import DENSE_LAYER, EMBEDDING, HEAD, Block
from chakra_tools.planning.configs import architecture_named
from chakra_tools.planning.frameworks import FRAMEWORKS
from chakra_tools.planning.sharded_model import ShardedModel
from chakra_tools.planning.sharding import Parameters
from chakra_tools.planning.valid_layouts import layouts_of

MEGATRON, TORCHTITAN = FRAMEWORKS["megatron"], FRAMEWORKS["torchtitan"]
ONES = {"tp": 1, "pp": 1, "virtual_stages": 1, "cp": 1, "ep": 1, "microbatch": 1, "recompute": "none"}
SIZES = {
    "hidden_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "intermediate_size": 56,
    "vocab_size": 301,
}


def read(folder, sequence=20, **fields):
    (folder / "config.json").write_text(json.dumps(SIZES | fields))
    notes = Notes()
    return replace(architecture_named(folder, sequence, notes), name="tiny"), {note.key for note in notes}


def test_a_config_gives_the_architecture(tmp_path):
    assert read(tmp_path, model_type="llama", num_key_value_heads=4)[0] == LLAMA
    assert read(tmp_path, model_type="gpt2")[0] == GPT2
    qwen = read(tmp_path, model_type="qwen2", num_key_value_heads=None, head_dim=5, tie_word_embeddings=True)[0]
    assert qwen == Architecture("tiny", 4, 24, 8, 8, 5, 5, 56, 301, is_tied=True, has_qkv_bias=True)


def test_deepseek_has_latent_attention_and_experts_after_its_first_layers(tmp_path):
    latent = {"q_lora_rank": None, "kv_lora_rank": 13, "qk_nope_head_dim": 5, "qk_rope_head_dim": 2, "v_head_dim": 9}
    experts = {"n_routed_experts": 6, "num_experts_per_tok": 6, "moe_intermediate_size": 10, "n_shared_experts": 2}
    more = {"first_k_dense_replace": 3, "moe_layer_freq": 2, "num_key_value_heads": 2, "num_mtp_layers": 1}
    model, _ = read(tmp_path, model_type="deepseek_v3", **latent, **experts, **more)
    assert replace(model, experts=None) == replace(DEEPSEEK, latent=LatentAttention(0, 13, 2), mtp_layers=1)
    assert model.experts[:4] == (6, 6, 10, 20)
    assert [layer for layer in range(9) if model.has_experts(layer)] == [4, 6, 8]


def test_qwen_has_experts_in_every_nth_layer_but_those_listed(tmp_path):
    fields = {"num_experts": 6, "num_local_experts": 9, "num_experts_per_tok": 2, "decoder_sparse_step": 3}
    model, _ = read(tmp_path, model_type="qwen3_moe", mlp_only_layers=[5], **fields)
    assert [layer for layer in range(9) if model.has_experts(layer)] == [2, 8]
    assert (model.experts.total, model.experts.shared_hidden, model.normalises_heads) == (6, 0, True)
    with pytest.raises(ChakraError, match="from 1 to its 6 experts"):
        read(tmp_path, model_type="qwen3_moe", **fields | {"num_experts_per_tok": 7})


@pytest.mark.parametrize(("window", "is_used", "expected"), [(19, True, 19), (20, True, 0), (19, False, 0)])
def test_a_sliding_window_counts_only_if_it_cuts_the_sequence(tmp_path, window, is_used, expected):
    model, _ = read(tmp_path, model_type="mistral", sliding_window=window, use_sliding_window=is_used)
    assert model.window == expected


def test_a_config_may_have_any_name_and_one_that_is_missing_is_no_unknown_model(tmp_path):
    (tmp_path / "sizes").write_text(json.dumps(SIZES | {"model_type": "gpt2"}))
    assert architecture_named(tmp_path / "sizes", 20, Notes()).width == 24
    for path, cause in ((tmp_path / "gone.json", "Cannot read"), (tmp_path, "No model is named")):
        with pytest.raises(ChakraError, match=cause):
            architecture_named(path, 20, Notes())
    with pytest.raises(ChakraError, match="it has no model_type"):
        read(tmp_path)


def tried(axis, training, gpus_per_node=8, **axes):
    given = {name: [value] for name, value in (ONES | axes).items() if name != axis}
    return [getattr(layout, axis) for layout in layouts_of(training, given, gpus_per_node, Counter())]


def test_an_axis_that_is_not_given_gets_its_likely_values():
    wide = training_of(replace(LLAMA, heads=32, kv_heads=32, hidden=64, layers=12), ranks=32, batch=32, sequence=8192)
    assert (tried("tp", wide), tried("tp", wide, gpus_per_node=72)) == ([1, 2, 4, 8], [1, 2, 4, 8, 16])
    assert (tried("pp", wide), tried("cp", wide), tried("ep", wide)) == ([1, 2, 4, 8], [1, 2, 4], [1])
    assert (tried("cp", training_of()), tried("ep", training_of(EXPERTS))) == ([1], [1, 2])
    assert tried("microbatch", replace(wide, batch=32 * 36)) == [1, 2, 3, 4, 6, 9, 12]
    assert tried("microbatch", replace(wide, batch=16 * 36), cp=2) == [1, 2, 3, 4, 6, 9, 12, 18]
    assert tried("microbatch", replace(wide, batch=64, sequence=1 << 18)) == [1]
    assert tried("virtual_stages", wide) == [1]
    assert tried("virtual_stages", replace(wide, model=replace(wide.model, layers=26)), pp=2) == [1, 2, 4, 7]
    assert tried("recompute", wide) == ["none", "full"]
    assert tried("recompute", replace(wide, attention="math")) == ["none", "selective", "full"]


@pytest.mark.parametrize(
    ("settings", "axes", "cause"),
    [
        ({}, {"tp": 2, "pp": 4, "cp": 2}, "tp x pp x cp must divide"),
        ({"model": replace(LLAMA, hidden=58)}, {"tp": 4}, "tp must divide"),
        ({}, {"tp": 4, "cp": 2}, "tp x cp, and twice cp"),
        ({}, {"cp": 4}, "tp x cp, and twice cp"),
        ({"sequence": 21}, {}, ""),
        ({"model": replace(LLAMA, linear=LinearAttention(2, 5, 4, 7, 3))}, {"tp": 2}, ""),
        ({"model": replace(LLAMA, linear=LinearAttention(2, 5, 4, 7, 3))}, {"tp": 4}, "linear attention"),
        ({"model": replace(LLAMA, linear=LinearAttention(2, 5, 4, 7, 3))}, {"cp": 2}, "linear attention"),
        ({"framework": "megatron-bridge", "has_fast_host_link": True}, {"recompute": "offload"}, ""),
        ({"framework": "megatron-bridge", "has_fast_host_link": True}, {"recompute": "offload", "pp": 2}, "offloading"),
        ({"framework": "megatron-bridge"}, {"recompute": "offload"}, "offloading"),
        ({"sequence": 22}, {"cp": 2}, "tp x cp, and twice cp"),
        ({"batch": 3}, {"tp": 2, "pp": 2}, "the number of replicas"),
        ({"batch": 3}, {"tp": 2, "pp": 2, "cp": 2}, ""),
        ({"model": EXPERTS}, {"ep": 4}, "ep must divide"),
        ({"model": EXPERTS}, {"ep": 3}, "ep must divide"),
        ({"model": EXPERTS, "ranks": 4}, {"ep": 2, "pp": 4}, "ep must divide"),
        ({}, {"microbatch": 3}, "the microbatch must divide"),
        ({}, {"pp": 4, "virtual_stages": 2}, "pp x virtual stages"),
        ({}, {"virtual_stages": 2}, "virtual stages need"),
        ({}, {"pp": 2, "virtual_stages": 2, "microbatch": 4}, "with virtual stages"),
        ({}, {"pp": 2, "microbatch": 4}, ""),
        ({"framework": "torchtitan"}, {"pp": 2, "microbatch": 4}, "torchtitan needs a microbatch"),
        ({"framework": "torchtitan", "model": GPT2}, {"pp": 2}, "torchtitan cannot tie"),
        ({"framework": "torchtitan", "model": GPT2}, {"tp": 2}, ""),
        ({"framework": "torchtitan", "model": EXPERTS}, {"tp": 2}, "torchtitan needs ep"),
        ({"framework": "torchtitan", "model": EXPERTS}, {"tp": 2, "ep": 2}, ""),
        # With the embedding and the head, 6 chunks can be made of 11 or 12 layers, and not of 10 or 13.
        *(
            ({"framework": "torchtitan", "model": replace(LLAMA, layers=layers)}, {"pp": 2, "virtual_stages": 3}, cause)
            for layers, cause in ((8, "torchtitan has no"), (9, ""), (10, ""), (11, "torchtitan has no"))
        ),
        ({"framework": "torchtitan"}, {"pp": 2, "virtual_stages": 2}, ""),
        # In Megatron, the embedding and the head may each have a chunk, as in NVIDIA's layouts of Llama's 405B.
        ({"model": replace(LLAMA, layers=2)}, {"pp": 2, "virtual_stages": 2}, ""),
        ({"model": replace(LLAMA, layers=2)}, {"pp": 4}, "pp x virtual stages"),
    ],
)
def test_a_layout_is_possible_or_refused_for_one_cause(settings, axes, cause):
    refusals = Counter()
    given = {axis: [value] for axis, value in (ONES | axes).items()}
    layouts = list(layouts_of(training_of(**settings), given, 8, refusals))
    assert [(text[: len(cause)], count) for text, count in refusals.items()] == [(cause, 1)] * bool(cause)
    assert len(layouts) == (not cause)


@pytest.mark.parametrize(
    ("purpose", "count", "of_rank_0", "nodes"),
    [
        (groups.TENSOR, 18, (0, 1), 1),
        (groups.CONTEXT, 18, (0, 2), 1),
        (groups.DATA, 6, (0, 2, 4, 6, 8, 10), 3),
        (groups.EXPERT, 12, (0, 1, 2), 2),  # the next group lies across two nodes
        (groups.EXPERT_DATA, 9, (0, 3, 6, 9), 3),
        (groups.ACTIVATIONS, 12, (0, 12, 24), 3),
        (groups.TIED, 12, (0, 24), 2),
        (groups.WORLD, 1, tuple(range(36)), 9),
    ],
)
def test_ranks_are_numbered_by_tp_then_cp_dp_and_pp(purpose, count, of_rank_0, nodes):
    layout = layout_of(tp=2, cp=2, dp=3, pp=3, ep=3)
    found = groups.groups_of(layout, [purpose])
    assert (len(found), found[0].ranks, groups.size_of(layout, purpose)) == (count, of_rank_0, len(of_rank_0))
    assert groups.placement_of(layout, purpose, Network("a100", 4, 300, 50)).nodes == nodes
    assert groups.groups_of(layout_of(), [purpose]) == []


def test_the_embeddings_group_lies_within_a_node_that_holds_the_first_and_the_last_stage():
    networks = [Network("a100", size, 300, 50) for size in (4, 5)]
    assert [groups.placement_of(layout_of(dp=2, pp=3), groups.TIED, network).nodes for network in networks] == [2, 1]


def test_on_switches_a_stage_reduces_alone_while_the_layers_groups_of_all_stages_run_together():
    network = network_of(None, Cluster(2, gpus_per_leaf=2, oversubscription=2))
    layout = layout_of(tp=2, dp=2, pp=3)

    def together(*ranks):
        return Placement.together(ranks, network, 12)

    assert groups.placement_of(layout, groups.DATA, network, stage=1) == together((4, 6), (5, 7))
    assert groups.placement_of(layout, groups.TENSOR, network, stage=1) == together(
        *((rank, rank + 1) for rank in range(0, 12, 2))
    )
    assert groups.placement_of(layout, groups.TIED, network) == together((0, 8))
    assert groups.placement_between(layout, 2, 1, network) == together((8, 4), (9, 5), (10, 6), (11, 7))


def optional_flags(model=LLAMA, settings=None, **axes):
    """Return what Megatron's flags have beyond those of the plain job, and what they lack of them."""
    plain = MEGATRON.launch_flags(training_of(), layout_of())
    flags = MEGATRON.launch_flags(training_of(model, **settings or {}), layout_of(**axes))
    changes = [flag for flag in flags if flag not in plain], [flag for flag in plain if flag not in flags]
    return tuple(" ".join(flag[2:] for flag in side if "parallel-size" not in flag) for side in changes)


def test_megatrons_flags_for_a_plain_job():
    assert " ".join(MEGATRON.launch_flags(training_of(overlaps_tp=True), layout_of())).replace("--", "") == (
        "num-layers=4 hidden-size=24 ffn-hidden-size=56 num-attention-heads=8 seq-length=20 max-position-embeddings=20 "
        "hidden-dropout=0 attention-dropout=0 swiglu normalization=RMSNorm position-embedding-type=rope "
        "disable-bias-linear untie-embeddings-and-output-weights group-query-attention num-query-groups=4 "
        "kv-channels=3 "
        "global-batch-size=16 micro-batch-size=2 tensor-model-parallel-size=1 pipeline-model-parallel-size=1 "
        "context-parallel-size=1 use-distributed-optimizer cross-entropy-loss-fusion bf16 "
        "no-create-attention-mask-in-dataloader attention-backend=flash"
    )


@pytest.mark.parametrize(
    ("model", "settings", "axes", "added"),
    [
        (LLAMA, {}, {"tp": 2, "cp": 2}, "sequence-parallel cp-comm-type=a2a"),
        (LLAMA, {"overlaps_tp": True}, {"tp": 2}, "sequence-parallel tp-comm-overlap"),
        (LLAMA, {}, {"pp": 2, "recompute": "selective"}, "recompute-granularity=selective"),
        (
            LLAMA,
            {},
            {"recompute": "full"},
            "recompute-granularity=full recompute-method=uniform recompute-num-layers=1",
        ),
        (
            LLAMA,
            {"dtype": "float8", "overlaps_dp": True},
            {},
            "overlap-grad-reduce overlap-param-gather fp8-format=hybrid",
        ),
        (replace(LLAMA, has_qkv_bias=True, normalises_heads=True), {}, {}, "add-qkv-bias qk-layernorm"),
        (LLAMA, {}, {"tp": 4, "cp": 2}, "sequence-parallel cp-comm-type=p2p"),
        (LLAMA, {}, {"pp": 2, "virtual_stages": 2}, "num-layers-per-virtual-pipeline-stage=1"),
        (replace(LLAMA, mixers=("sliding",), window=8), {}, {}, "window-size=7,0"),
        (
            replace(LLAMA, mixers=("sliding", "full"), window=8, small_parts=frozenset({"sinks"})),
            {},
            {},
            "window-size=7,0 window-attn-skip-freq=[1,0,1,0] softmax-type=learnable",
        ),
        (
            replace(LLAMA, mixers=("linear", "linear", "full"), linear=LinearAttention(2, 5, 4, 7, 3)),
            {},
            {},
            "experimental-attention-variant=gated_delta_net linear-attention-freq=[1,1,0,1] linear-num-key-heads=2 "
            "linear-key-head-dim=5 linear-num-value-heads=4 linear-value-head-dim=7 linear-conv-kernel-dim=3",
        ),
        (GPT2, {}, {}, "ffn-hidden-size=96 hidden-dropout=0.1 attention-dropout=0.1"),
        (
            DEEPSEEK,
            {},
            {},
            "qk-layernorm multi-latent-attention q-lora-rank=11 kv-lora-rank=13 qk-head-dim=5 qk-pos-emb-head-dim=2 "
            "v-head-dim=9",
        ),
        (
            EXPERTS,
            {},
            {},
            "num-experts=6 moe-router-topk=3 moe-ffn-hidden-size=10 moe-grouped-gemm moe-permute-fusion "
            "moe-token-dispatcher-type=alltoall moe-shared-expert-intermediate-size=14 moe-layer-freq=[0,1,1,1]",
        ),
        (
            replace(LLAMA, experts=Experts(6, 3, 10, 0, frozenset())),
            {},
            {},
            "num-experts=6 moe-router-topk=3 moe-ffn-hidden-size=10 moe-grouped-gemm moe-permute-fusion "
            "moe-token-dispatcher-type=alltoall",
        ),
    ],
)
def test_each_setting_adds_its_own_flags_for_megatron(model, settings, axes, added):
    assert optional_flags(model, settings, **axes)[0] == added


@pytest.mark.parametrize("part", ["mlp", "experts"])
def test_megatron_keeps_its_biases_for_a_model_that_has_some(part):
    assert optional_flags(replace(LLAMA, small_parts=frozenset({part}))) == ("", "disable-bias-linear")


@pytest.mark.parametrize(("axes", "queues"), [({}, None), ({"tp": 2}, "1"), ({"cp": 2}, "1")])
def test_megatron_needs_one_queue_for_tensor_or_context_parallelism(axes, queues):
    assert MEGATRON.environment(training_of(), layout_of(**axes)).get("CUDA_DEVICE_MAX_CONNECTIONS") == queues


def torchtitans_flags(model=LLAMA, settings=None, **axes):
    flags = TORCHTITAN.launch_flags(training_of(model, **settings or {}), layout_of(microbatches=6, **axes))
    return " ".join(flag.rpartition(".")[2] for flag in flags if not flag.endswith("degree=1"))


def test_torchtitans_flags_name_its_schedule_and_the_layers_of_a_chunk_beyond_two_on_a_rank():
    common = "seq_len=20 global_batch_size=16 local_batch_size={} disable_cuda_graphs {} activation-checkpoint:none"
    assert torchtitans_flags(settings={"overlaps_tp": True}) == common.format(2, "no-enable")
    assert torchtitans_flags(EXPERTS, {"overlaps_tp": True, "is_compiled": True}, tp=2, ep=2) == common.format(
        2, "tensor_parallel_degree=2 expert_parallel_degree=2 enable components=model,loss enable_async_tensor_parallel"
    )
    pipeline = (
        "pipeline_parallel_degree=2 pipeline_parallel_schedule={} pipeline_parallel_microbatch_size=2 {}no-enable"
    )
    assert [torchtitans_flags(replace(LLAMA, layers=22), pp=2, virtual_stages=count) for count in (1, 2, 3)] == [
        common.format(12, pipeline.format("1F1B", "")),
        common.format(12, pipeline.format("Interleaved1F1B", "")),
        common.format(12, pipeline.format("Interleaved1F1B", "pipeline_parallel_layers_per_stage=4 ")),
    ]


def test_what_a_framework_has_no_flag_for_is_listed():
    whole = training_of(architecture_named("llama3-8b", 20, Notes()))
    assert TORCHTITAN.launch_flags(whole, layout_of())[:2] == ["--module=llama3", "--config=llama3_8b"]
    assert TORCHTITAN.unflagged_settings(whole) == MEGATRON.unflagged_settings(whole) == []
    changed = replace(whole, model=replace(whole.model, layers=4), dtype="float8", attention="efficient")
    assert [text.partition(" (")[0] for text in TORCHTITAN.unflagged_settings(changed)] == [
        "the model's sizes",
        "torchao's tensorwise recipe, which the float8 converter of 0.3 no longer offers",
        "efficient attention",
    ]
    assert MEGATRON.unflagged_settings(changed) == ["efficient attention, for which Megatron has no flag"]


def test_torchtitan_counts_the_embedding_and_the_head_as_layers():
    models = (replace(LLAMA, layers=layers) for layers in (10, 12))
    assert [TORCHTITAN.layers_of_chunks(model, 4) for model in models] == [[2, 3, 3, 2], [3, 4, 3, 2]]


@pytest.mark.parametrize(
    ("layers", "chunks", "counts"), [(61, 8, [8] * 7 + [5]), (61, 16, [4] * 15 + [1]), (4, 4, [1] * 4), (5, 1, [5])]
)
def test_megatron_s_last_chunk_makes_room_for_multi_token_prediction(layers, chunks, counts):
    """The first two are the layouts of NVIDIA's recipes for DeepSeek-V3."""
    assert MEGATRON.layers_of_chunks(replace(LLAMA, layers=layers, mtp_layers=1), chunks) == counts


def test_megatron_has_no_context_parallelism_with_unfused_attention():
    assert "needs fused attention" in MEGATRON.why_not_in_context(training_of(attention="math"), tp=1, cp=2)


def sizes(operators):
    """Return each operator's name, and the bytes that it reads and writes."""
    return [(one.name.rpartition("::")[2], sum(item.bytes for item in one.inputs + one.outputs)) for one in operators]


def test_parameters_are_padded_to_their_group_and_experts_have_a_group_of_their_own():
    layout = layout_of(dp=4, ep=2)
    parameters = Parameters(dense=98, expert=30)
    gather, reduction, accumulation = sharding.data_parallel(parameters, training_of(), layout)
    assert [(one.tensor, one.purpose) for one in gather.collectives + reduction.collectives] == [
        (Tensor((25,)), groups.DATA),
        (Tensor((15,)), groups.EXPERT_DATA),
        (Tensor((100,), "float32"), groups.DATA),
        (Tensor((30,), "float32"), groups.EXPERT_DATA),
    ]
    assert (gather.kernels, sizes(reduction.kernels), accumulation) == ((), [("mul_", 800), ("mul_", 240)], ())
    updates = [sharding.gradient_norm(parameters, layout), *sharding.update(parameters, training_of(), layout)]
    assert sizes(updates) == [
        ("_foreach_norm", 40 * 4),
        ("_foreach_mul_", 40 * 8),
        ("_fused_adamw_", 40 * 28),  # it reads the weight, the gradient and two moments, and writes three of them
        ("copy_", 40 * 6),
        ("zero_", 128 * 4),
    ]
    assert sharding.data_parallel(parameters, training_of(), layout_of()) == (((), ()), ((), ()), ())


@pytest.mark.parametrize(
    ("axes", "gathering", "reducing", "adding"),
    [
        ({"dp": 1}, [100 * 6], [100 * 6], []),
        ({"dp": 2, "microbatches": 2}, [50 * 6, 50 * 4, 100 * 4], [100 * 6], [50 * 12]),
        ({"dp": 2, "microbatches": 2, "pp": 2}, [50 * 6, 50 * 4, 100 * 4], [100 * 8], [100 * 10]),
    ],
)
def test_fsdp_copies_around_its_collectives(axes, gathering, reducing, adding):
    found = sharding.data_parallel(Parameters(100, 0), training_of(framework="torchtitan"), layout_of(**axes))
    kernels = found.gather.kernels, found.reduction.kernels, found.accumulation
    assert [[size for _, size in sizes(part)] for part in kernels] == [gathering, reducing, adding]
    assert len(found.gather.collectives) == len(found.reduction.collectives) == axes["dp"] - 1


def memory(stage=0, settings=None, layer=(1000, 300), head=(500, 200), embedding=(0, 700), **axes):
    """Each block is what it saves and its scratch. A layer has 10 parameters and 2 of experts, and the others 20."""
    model = ShardedModel(training_of(**settings or {}), layout_of(**{"dp": 2, "microbatches": 8} | axes))
    blocks = {DENSE_LAYER: (*layer, 10, 2), HEAD: (*head, 20, 0), EMBEDDING: (*embedding, 20, 0)}
    model.blocks = {kind: Block(kind, (), (), (), *sizes) for kind, sizes in blocks.items()}
    found = model.fullest if stage is None else model.memory_of(stage)
    assert found.curve == [(0, found.peak)] and found.peak == sum(found.parts.values())
    return *found.parts.values(), found.reserved - sum(list(found.parts.values())[:3])


TITAN = {"framework": "torchtitan"}


@pytest.mark.parametrize(
    ("options", "weights", "gradients", "state", "activations", "reserved"),
    [
        ({}, 2 * 88, 4 * 88, 12 * 44, 4500 + 200, 4500 + 300 + 700),
        (
            {"settings": {"dtype": "float8"}, "layer": (1000, 900)},
            4 * 88,
            4 * 88,
            12 * 44,
            4000 + 900,
            4500 + 900 + 700,
        ),
        ({"embedding": (0, 9000)}, 2 * 88, 4 * 88, 12 * 44, 9000, 4500 + 300 + 9000),
        # The first of two stages holds two microbatches, and the last one.
        ({"pp": 2}, 2 * 44, 4 * 44, 12 * 22, 2 * 2000 + 300, 4000 + 300 + 700),
        ({"pp": 2, "stage": 1}, 2 * 44, 4 * 44, 12 * 22, 2500 + 200, 2500 + 300 + 200),
        ({"pp": 2, "stage": None, "head": (9000, 0)}, 2 * 44, 4 * 44, 12 * 22, 11_000, 11_000 + 300),
        ({"pp": 4, "stage": 1}, 2 * 12, 4 * 12, 12 * 6, 3 * 1000 + 300, 3000 + 300),
        # FSDP has 10 more bytes for each parameter of the block at work, and 2 in the head or in a pipeline.
        ({"settings": TITAN}, 4 * 44, 4 * 44, 8 * 44, 4500 + 240, 4500 + 420 + 900),
        ({"settings": TITAN, "pp": 2}, 4 * 22 + 2 * 44, 4 * 44, 8 * 22, 4000 + 324, 4000 + 324 + 740),
        # With one microbatch its gradients appear as the activations go.
        ({"settings": TITAN, "microbatches": 1}, 4 * 44, 0, 8 * 44, 4500 + 240, 4500 + 420 + 900 + 4 * 44),
        ({"settings": TITAN, "microbatches": 1, "layer": (50, 300)}, 4 * 44, 4 * 44, 8 * 44, 900, 700 + 420 + 900),
    ],
)
def test_a_stages_memory_is_that_of_its_fullest_moment(options, weights, gradients, state, activations, reserved):
    assert memory(**options) == (weights, gradients, state, activations, reserved)


def test_a_replica_s_sequences_are_shared_out_over_its_microbatches():
    given = {axis: [value] for axis, value in (ONES | {"tp": 2, "microbatch": 2}).items()}
    (layout,) = layouts_of(training_of(batch=48), given, 8, Counter())
    assert (layout.dp, layout.microbatches) == (8 // 2, 48 // 4 // 2)
