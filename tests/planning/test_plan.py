"""Plans of small models, against counts on paper."""

import json
import subprocess
import sys
from collections import Counter

import pytest
from helpers import chakra, chakra_json, collective_bytes, gpu_file, read_job

from chakra_tools import ChakraError, check_job, load, plan

WIDTH, HIDDEN, VOCABULARY, LAYERS, SEQUENCE = 1024, 4096, 2048, 4, 2048
LLAMA = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
PROJECTIONS = WIDTH * (8 + 4 + 4) * 128 + WIDTH * WIDTH
MLP = 3 * WIDTH * HIDDEN
HEAD = WIDTH * VOCABULARY
NORMS = (2 * LAYERS + 1) * WIDTH
PARAMETERS = LAYERS * (PROJECTIONS + MLP) + 2 * HEAD + NORMS
ACTIVATION_BYTES = 2 * SEQUENCE * WIDTH
PLAIN = {"tp": 1, "pp": 1, "virtual_stages": 1, "cp": 1, "ep": 1, "microbatch": 1, "recompute": "none"}


@pytest.fixture
def config(tmp_path):
    def write(fields=LLAMA, **changes):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(fields | changes))
        return path

    return write


def one_layout(model, ranks=8, batch=8, gpu="h100-sxm", sequence=SEQUENCE, **settings):
    frame = plan(model, ranks=ranks, batch=batch, gpu=gpu, sequence=sequence, **PLAIN | settings)
    (layout,) = frame.itertuples()
    return layout


def large_collectives(prefix, rank=0):
    return {kind: size for kind, size in collective_bytes(prefix, rank).items() if size > 100_000}


def matmul_flops(prefix):
    nodes = load(prefix).nodes()
    return nodes.query("family == 'matmul' and not on_host").flops.sum()


class TestModels:
    @pytest.mark.parametrize(
        ("name", "published"),
        [
            ("meta-llama/Meta-Llama-3.1-8B-Instruct", 8_030_261_248),
            ("llama3-70b", 70_553_706_496),
            ("Qwen/Qwen3-30B-A3B", 30_532_122_624),
            ("mixtral-8x7b", 46_702_792_704),
            ("gpt2", 124_439_808),
            ("deepseek-v2-lite", 15_706_484_224),
            ("deepseek-v3", 671_026_419_200),
            ("openai/gpt-oss-120b", 116_829_156_672),
            ("microsoft/phi-4", 14_659_507_200),
            ("olmo2-7b", 7_298_617_344),
        ],
    )
    def test_a_known_model_has_its_published_parameters(self, name, published):
        frame = plan(name, ranks=8, batch=8, gpu="b200", sequence=1024, **PLAIN)
        assert frame.attrs["parameters"] == pytest.approx(published, rel=1e-5)

    def test_a_folder_stands_for_its_config_and_layers_cuts_it(self, config):
        job = {"ranks": 1, "batch": 1, "gpu": "b200", "sequence": SEQUENCE}
        assert plan(config().parent, **job).attrs["parameters"] == PARAMETERS
        one_layer = PROJECTIONS + MLP + 2 * WIDTH
        assert plan(config(), layers=1, **job).attrs["parameters"] == PARAMETERS - 3 * one_layer

    @pytest.mark.parametrize(
        ("changes", "cause"),
        [
            ({"model_type": "mamba"}, "its model_type 'mamba' is none that we know"),
            ({"hidden_size": "wide"}, "hidden_size"),
            ({"num_attention_heads": 12}, "12 heads do not divide its width"),
            ({"num_key_value_heads": 3}, "3 key-value heads do not divide"),
            ({"model_type": "mixtral", "num_local_experts": None}, "does not give the number of experts"),
            ({"num_hidden_layers": 5000}, "<= 1024"),
        ],
    )
    def test_a_wrong_config_is_named_with_the_cause(self, config, changes, cause):
        with pytest.raises(ChakraError, match=f"config.json is no config.*{cause}"):
            one_layout(config(**changes))

    def test_a_key_that_is_left_out_takes_its_familys_default(self, config):
        """Qwen3's heads are 128 wide whatever the model's width, and it normalises queries and keys."""
        model = config(model_type="qwen3", num_attention_heads=16)
        frame = plan(model, ranks=1, batch=1, gpu="b200", sequence=SEQUENCE, **PLAIN)
        attention = WIDTH * (16 + 4 + 4) * 128 + 16 * 128 * WIDTH + 2 * 128
        assert frame.attrs["parameters"] == LAYERS * (attention + MLP) + 2 * HEAD + NORMS
        assert any("head_dim 128" in note["text"] for note in frame.attrs["notes"])

    @pytest.mark.parametrize(
        "family",
        [
            "gpt2",
            "llama",
            "mistral",
            "mixtral",
            "qwen2",
            "qwen2_moe",
            "qwen3",
            "qwen3_moe",
            "deepseek_v2",
            "deepseek_v3",
        ],
    )
    @pytest.mark.parametrize("given", [{}, {"hidden_size": 1536, "num_hidden_layers": 4}, {"num_experts": 16}])
    def test_a_sparse_config_has_the_parameters_that_transformers_builds(self, config, family, given):
        torch = pytest.importorskip("torch")
        transformers = pytest.importorskip("transformers")
        fields = {"model_type": family} | given
        if "num_experts" in given and family not in ("mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v2"):
            del fields["num_experts"]
            fields["vocab_size"] = 4096
        if family == "deepseek_v2":  # it has no default
            fields["num_experts_per_tok"] = 6
        path = config(fields)
        with torch.device("meta"):
            built = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(path.parent))
        planned = plan(path, ranks=1, batch=1, gpu="b200", sequence=1024, **PLAIN).attrs["parameters"]
        assert planned == pytest.approx(built.num_parameters(), rel=1e-4)

    def test_a_wrong_name_gets_a_suggestion(self):
        with pytest.raises(ChakraError) as raised:
            one_layout("lama3-70b")
        assert "Did you mean llama3-70b" in raised.value.advice

    def test_what_is_not_modelled_is_said(self, config):
        model = config(MIXTRAL)
        notes = plan(model, ranks=8, batch=8, gpu="mi355x", sequence=SEQUENCE, **PLAIN).attrs["notes"]
        assert {"routing_balanced", "gpu_unmeasured"} <= {note["key"] for note in notes}


class TestFigures:
    def test_speed_days_and_cost_follow_from_the_step(self, config):
        layout = one_layout(config(), batch=32, tokens="2B", price=3)
        tokens = 32 * SEQUENCE
        seconds = layout.step_us / 1e6
        assert layout.tokens_per_s_per_gpu == pytest.approx(tokens / 8 / seconds)
        assert layout.days == pytest.approx(2e9 / tokens * seconds / 86_400)
        assert layout.cost == pytest.approx(2e9 / tokens * seconds / 3600 * 8 * 3)
        assert sum(layout.parts_us.values()) == pytest.approx(layout.step_us)
        assert layout.step_range_us[0] < layout.step_us < layout.step_range_us[1]

    @pytest.mark.parametrize("framework", ["megatron", "torchtitan"])
    @pytest.mark.parametrize("axes", [{}, {"tp": 2, "pp": 2}, {"cp": 2}, {"recompute": "full"}, {"dtype": "float8"}])
    def test_mfu_counts_the_models_flops_in_any_layout(self, config, framework, axes):
        layout = one_layout(config(), framework=framework, **axes)
        causal_attention = 6 * SEQUENCE * WIDTH  # two products forward and four backward, over half of the square
        flops = 8 * SEQUENCE * (6 * (LAYERS * (PROJECTIONS + MLP) + HEAD) + LAYERS * causal_attention)
        dtype, tflops = ("float8", 1979) if "dtype" in axes else ("bfloat16", 989.4)
        assert (layout.peak_dtype, layout.peak_tflops) == (dtype, pytest.approx(tflops, rel=1e-3))
        assert layout.mfu * layout.step_us * 8 * tflops * 1e6 == pytest.approx(flops, rel=1e-3)

    def test_hfu_also_counts_what_is_recomputed(self, config):
        """Megatron runs each layer's forward again, and attention's backward has a fifth product."""
        layout = one_layout(config(), recompute="full")
        flops = 8 * SEQUENCE * (8 * LAYERS * (PROJECTIONS + MLP) + 6 * HEAD + LAYERS * 9 * SEQUENCE * WIDTH)
        assert layout.hfu * layout.step_us * 8 * 989.4e6 == pytest.approx(flops, rel=1e-3)

    @pytest.mark.parametrize("framework", ["megatron", "torchtitan"])
    @pytest.mark.parametrize(
        "axes", [{"recompute": "full"}, {"recompute": "selective", "pp": 2}, {"dtype": "float8"}, {"attention": "math"}]
    )
    def test_the_report_of_a_plan_has_its_mfu_and_hfu(self, config, tmp_path, framework, axes):
        layout = one_layout(
            config(), ranks=2, batch=4, sequence=8192, framework=framework, output=tmp_path / "j", **axes
        )
        limits = load(tmp_path / "j").report().limits
        assert (limits.mfu, limits.hfu) == pytest.approx((layout.mfu, layout.hfu), rel=0.01)
        assert limits.peak_dtype == layout.peak_dtype

    def test_megatron_shards_only_the_optimizer(self, config):
        parts = one_layout(config()).memory_parts
        assert (parts["weights"], parts["gradients"]) == (2 * PARAMETERS, 4 * PARAMETERS)
        assert parts["optimizer_state"] == 12 * PARAMETERS / 8

    def test_fsdp_shards_everything(self, config):
        parts = one_layout(config(), batch=16, framework="torchtitan").memory_parts
        assert (parts["weights"], parts["gradients"], parts["optimizer_state"]) == (
            4 * PARAMETERS / 8,
            4 * PARAMETERS / 8,
            8 * PARAMETERS / 8,
        )

    def test_a_further_layer_saves_its_inputs_or_only_its_first(self, config):
        def growth(recompute, **settings):
            few, more = (one_layout(config(), layers=layers, recompute=recompute, **settings) for layers in (4, 5))
            return more.memory_parts["activations"] - few.memory_parts["activations"]

        # The inputs of two norms and of three matmuls, the queries, the keys with the values, and the MLP's three.
        assert growth("none") == (2 + 3 + 1 + 1) * ACTIVATION_BYTES + 3 * 2 * SEQUENCE * HIDDEN
        assert growth("full") == ACTIVATION_BYTES
        # Megatron's selective kind drops unfused attention's scores, and so saves what fused attention does.
        assert growth("selective", attention="math") == growth("none")

    def test_a_pipelines_bubble_shrinks_with_virtual_stages(self, config, tmp_path):
        """On a slow GPU with fast links and no head to speak of, the bubble is (pp - 1) / (v x microbatches)."""
        gpu = gpu_file(tmp_path, "slow", tflops=1, bandwidth=1e5, link=1e5)
        model = config(vocab_size=128, num_hidden_layers=8)

        def step_us(**axes):
            return one_layout(model, batch=8, gpu=gpu, **axes).step_us

        without_bubble_us = step_us(ranks=1) / 4
        assert step_us(ranks=4, pp=4) / without_bubble_us == pytest.approx(1 + 3 / 8, rel=0.01)
        assert step_us(ranks=4, pp=4, virtual_stages=2) / without_bubble_us == pytest.approx(1 + 3 / 16, rel=0.01)

    def test_a_slower_network_or_attention_never_helps(self, config):
        def step_us(**settings):
            return one_layout(config(), ranks=16, batch=16, microbatch=1, sequence=16_384, **settings).step_us

        assert step_us(inter_node_bandwidth=5) > step_us(inter_node_bandwidth="400Gb/s")
        assert step_us(inter_node_bandwidth=5) > step_us(inter_node_bandwidth=5, overlap_dp=True)
        by_backend = [step_us(attention=backend) for backend in ("cudnn", "flash", "efficient", "math")]
        assert by_backend == sorted(set(by_backend))


class TestGraphs:
    @pytest.fixture
    def job(self, tmp_path):
        return tmp_path / "out" / "job"

    def test_data_parallelism(self, config, job):
        one_layout(config(), batch=16, output=job)
        assert large_collectives(job) == {"reduce_scatter": 4 * PARAMETERS, "all_gather": 2 * PARAMETERS / 8}
        assert matmul_flops(job) == 16 * SEQUENCE * 6 * (LAYERS * (PROJECTIONS + MLP) + HEAD)

    def test_fsdp_gathers_twice_and_reduces_once_for_each_microbatch(self, config, job):
        one_layout(config(), batch=16, framework="torchtitan", output=job)
        assert large_collectives(job) == {"reduce_scatter": 2 * 4 * PARAMETERS, "all_gather": 4 * 2 * PARAMETERS / 8}

    def test_tensor_parallelism(self, config, job):
        one_layout(config(), ranks=4, batch=1, tp=4, output=job)
        scatters = 4 * LAYERS + 2  # two a layer in each direction, the embedding's forward and the head's backward
        gathers = 6 * LAYERS + 3  # backward gathers each column matmul's input again
        assert large_collectives(job) == {
            "reduce_scatter": scatters * ACTIVATION_BYTES,
            "all_gather": gathers * ACTIVATION_BYTES / 4,
        }

    def test_a_pipeline_passes_each_microbatch_on_and_back(self, config, job):
        one_layout(config(), ranks=4, batch=6, pp=4, output=job)
        assert large_collectives(job, rank=0) == {"send": 6 * ACTIVATION_BYTES, "recv": 6 * ACTIVATION_BYTES}
        assert large_collectives(job, rank=1) == {"send": 12 * ACTIVATION_BYTES, "recv": 12 * ACTIVATION_BYTES}

    def test_experts(self, config, job):
        one_layout(config(MIXTRAL), ep=8, output=job)
        dense = LAYERS * (PROJECTIONS + 8 * WIDTH) + 2 * HEAD + NORMS
        assert large_collectives(job) == {
            "all_to_all": LAYERS * 4 * 2 * ACTIVATION_BYTES,  # there and back in each direction, for two experts
            "reduce_scatter": 4 * dense,
            "all_gather": 2 * dense / 8,
        }
        assert matmul_flops(job) == 8 * SEQUENCE * 6 * (LAYERS * (PROJECTIONS + 8 * WIDTH + 2 * MLP) + HEAD)

    def test_full_recomputation_runs_the_layers_forward_again(self, config, job):
        one_layout(config(), ranks=1, batch=1, recompute="full", output=job)
        assert matmul_flops(job) == SEQUENCE * (8 * LAYERS * (PROJECTIONS + MLP) + 6 * HEAD)

    @pytest.mark.parametrize(
        ("fields", "settings"),
        [
            (LLAMA, {"batch": 24, "tp": 2, "pp": 2, "virtual_stages": 2, "overlap_dp": True, "overlap_tp": True}),
            (LLAMA | {"tie_word_embeddings": True}, {"batch": 22, "pp": 4, "cp": 2}),
            (LLAMA, {"batch": 12, "framework": "torchtitan", "tp": 2, "cp": 2, "recompute": "selective"}),
            (LLAMA, {"batch": 16, "framework": "torchtitan", "pp": 2, "dtype": "float8"}),
            (MIXTRAL, {"batch": 8, "ep": 4, "pp": 2, "tp": 2}),
        ],
    )
    def test_the_winner_is_an_ordinary_job_with_the_planned_step(self, config, job, fields, settings):
        """The search replays merged kernels and fewer microbatches, and the graphs have all operators."""
        layout = one_layout(config(fields), sequence=16_384, gpus_per_node=4, output=job, **settings)
        assert check_job(job).faults == []
        assert list(read_job(job)) == list(range(8))
        assert load(job).replay().step_us == pytest.approx(layout.step_us, rel=0.01)
        report = chakra("report", job, "--brief")
        assert "predicted" in report and "profiled" not in report

    def test_a_host_that_is_hidden_only_in_a_short_step_still_bounds_a_long_one(self, job):
        """The host runs ahead during the first, slow all-gather. Over 16 microbatches it falls behind."""
        settings = {"ranks": 16, "batch": 64, "layers": 4, "tp": 4, "overlap_dp": True, "inter_node_bandwidth": 20}
        layout = one_layout("llama3-8b", output=job, **settings)
        assert layout.step_us == pytest.approx(load(job).replay().step_us, rel=0.01)

    @pytest.mark.parametrize("framework", ["megatron", "torchtitan"])
    def test_the_search_sees_what_delays_the_kernels_within_a_layer(self, job, framework):
        """Megatron's stream waits for its host until the head. FSDP's collectives take the link from the layers'."""
        layout = one_layout("llama3-8b", ranks=4, layers=6, tp=2, framework=framework, output=job)
        assert layout.step_us == pytest.approx(load(job).replay().step_us, rel=0.003)
        assert layout.parts_us["pipeline"] == 0

    @pytest.mark.parametrize(("room", "fits"), [("ample", True), ("tensors only", None), ("too little", False)])
    def test_every_command_says_the_same_of_whether_it_fits(self, config, job, tmp_path, room, fits):
        """Without a fused kernel, attention's scores leave the allocator with far more than the tensors take."""
        model = config(vocab_size=50_000)
        settings = {"ranks": 1, "batch": 1, "sequence": 8192, "attention": "math", "layers": 1}
        layout = one_layout(model, gpu="h200", output=job, **settings)
        assert layout.reserved_bytes > 1.1 * layout.peak_bytes
        capacity = {"ample": 2 * layout.reserved_bytes, "tensors only": layout.reserved_bytes - 1e6}.get(room, 1e9)
        gpu = gpu_file(tmp_path, "small", memory_gb=capacity / 2**30 + 0.5, reported_share=1)
        axes = [f"--{key.replace('_', '-')}={value}" for key, value in (PLAIN | settings).items()]
        answers = {
            "plan": chakra_json("plan", model, "--gpu", gpu, *axes)["layouts"][0]["fits"],
            "sweep": chakra_json("sweep", job, "--gpu", gpu)["points"][0]["fits"],
            "replay": chakra_json("replay", job, "--gpu", gpu, "-o", tmp_path / "moved")["fits"],
            "report": chakra_json("report", tmp_path / "moved")["memory"][0]["fits"],
        }
        assert answers == dict.fromkeys(answers, fits)

    def test_it_does_not_overwrite_its_input(self, config):
        with pytest.raises(ChakraError):
            one_layout(config(), page=config())
        assert json.loads(config().read_text()) == LLAMA


class TestSearch:
    JOB = "--ranks=16", "--batch=32", "--sequence=8192", "--inter-node-bandwidth=25"

    @pytest.mark.parametrize("framework", ["megatron", "torchtitan"])
    def test_pruning_keeps_the_fastest(self, framework):
        flags = "llama3-8b", "--layers=8", "--gpu=l4", "--microbatch=1,4", "--virtual-stages=1", "--cp=1,2"
        pruned = chakra_json("plan", *flags, *self.JOB, f"--framework={framework}")
        whole = chakra_json("plan", *flags, *self.JOB, f"--framework={framework}", "--replay-all")
        assert pruned["not_replayed"]["too_large"] and pruned["not_replayed"]["too_slow"]
        assert len(whole["layouts"]) == len(pruned["layouts"]) + sum(pruned["not_replayed"].values())
        assert pruned["layouts"][:3] == whole["layouts"][:3]
        order = [(not layout["fits"], layout["step_us"]) for layout in whole["layouts"]]
        assert order == sorted(order)
        capacity = whole["capacity_bytes"]["l4"]
        for layout in whole["layouts"]:
            assert (layout["fits"] is False) == (layout["peak_bytes"] > capacity)
            assert not layout["fits"] or layout["reserved_bytes"] <= capacity

    def test_a_flag_lists_the_values_of_its_axis(self, config):
        axes = "--tp=1,2,3", "--pp=2", "--virtual-stages=1", "--cp=1", "--microbatch=1,2", "--recompute=none,full"
        result = chakra_json("plan", config(), "--gpu=h100-sxm", *self.JOB, *axes)
        found = Counter((layout["tp"], layout["dp"], layout["microbatches"]) for layout in result["layouts"])
        assert found == {(1, 8, 4): 2, (1, 8, 2): 2, (2, 4, 8): 2, (2, 4, 4): 2}
        assert any(note["key"] == "value_impossible" and "tp 3" in note["text"] for note in result["notes"])

    def test_virtual_stages_are_searched_where_they_divide_the_layers(self, config):
        axes = "--tp=1", "--pp=2", "--cp=1", "--microbatch=1", "--recompute=none", "--replay-all"
        result = chakra_json("plan", config(), "--layers=18", "--gpu=h100-sxm", *self.JOB, *axes)
        # A stage has 9 layers, or 10 with the embedding or the head. 1, 2 and 4 are always tried.
        assert {layout["virtual_stages"] for layout in result["layouts"]} == {1, 2, 3, 4, 5, 9, 10}

    def test_each_gpu_has_its_own_price(self, config):
        flags = "--gpu=h100-sxm,b200", "--tokens=1T", "--price=1,100", "--tp=1", "--pp=1", "--cp=1"
        printed = chakra("plan", config(), *self.JOB, *flags).splitlines()
        assert any(line.startswith("Fastest:") and "on b200" in line for line in printed)
        assert any(line.startswith("Cheapest:") and "on h100-sxm" in line for line in printed)

    def test_when_nothing_fits_it_says_what_would(self):
        job = "llama3-70b", "--gpu=h100-sxm", "--batch=64", "--sequence=2048", "--microbatch=1", "--virtual-stages=1"
        result = chakra_json("plan", *job, "--ranks=8", "--cp=1")
        assert not any(layout["fits"] for layout in result["layouts"])
        # 18 bytes for each of 70.6 billion parameters are 159 GB on each of 8 ranks, and 79 GB on each of 16.
        assert result["would_fit"]["h100-sxm"].startswith("32 ranks")
        assert chakra_json("plan", *job, "--ranks=32", "--cp=1", "--tp=8")["layouts"][0]["fits"]

    @pytest.mark.parametrize(
        ("flags", "cause"),
        [
            ("--tp=8", "tp must divide the 4 key-value heads"),
            ("--ep=2", "ep needs a model with experts"),
            ("--pp=8", "must not exceed the 4 layers"),
            ("--price=1,2", "price"),
            ("--tokens=many", "tokens"),
            ("--recompute=some", "recompute"),
            ("--dtype=float8", "cannot multiply float8"),
            ("--compile", "compile"),
        ],
    )
    def test_an_impossible_request_gets_the_cause(self, config, flags, cause):
        assert cause in chakra("plan", config(), "--gpu=a100-sxm-80gb", *self.JOB, flags, status=1)

    def test_it_needs_no_pytorch(self):
        command = "plan gpt2 --ranks 2 --batch 2 --sequence 1024 --gpu l4"
        program = (
            f"import sys; sys.modules['torch'] = None; from chakra_tools.cli.main import main; main({command.split()})"
        )
        done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        assert done.returncode == 0 and "Fastest:" in done.stdout, done.stderr


class TestFlags:
    def test_megatron(self, config):
        flags = one_layout(config(), batch=16, tp=2, pp=2, virtual_stages=2, recompute="full").flags
        assert {
            "--num-layers=4",
            "--num-query-groups=4",
            "--global-batch-size=16",
            "--tensor-model-parallel-size=2",
            "--sequence-parallel",
            "--pipeline-model-parallel-size=2",
            "--num-layers-per-virtual-pipeline-stage=1",
            "--recompute-granularity=full",
        } <= set(flags)

    def test_megatron_with_layers_that_do_not_divide(self, config):
        flags = one_layout(config(num_hidden_layers=10), batch=16, pp=4).flags
        assert "--pipeline-model-parallel-layout=Et*2|t*3|t*3|t*2,L" in flags

    def test_torchtitan_takes_a_pipelines_microbatches_as_one_local_batch(self):
        flags = one_layout("llama3-8b", batch=32, pp=2, microbatch=2, framework="torchtitan").flags
        assert {
            "--config=llama3_8b",
            "--training.local_batch_size=8",
            "--parallelism.data_parallel_shard_degree=4",
            "--parallelism.pipeline_parallel_microbatch_size=2",
        } <= set(flags)


def test_torchtitan_s_range_holds_short_documents_unless_their_length_is_given():
    job = {"ranks": 8, "gpu": "b200", "batch": 8, "sequence": 32_768, "layers": 4, "framework": "torchtitan"}
    job |= {"tp": 1, "pp": 1, "cp": 1, "recompute": "none"}
    unknown, whole, short = (plan("llama3-8b", **job, document_length=length) for length in (None, 32_768, 1024))
    assert unknown.step_us[0] == whole.step_us[0]
    assert unknown.step_range_us[0][0] < short.step_us[0] < whole.step_range_us[0][0]
    assert unknown.step_range_us[0][1] == pytest.approx(whole.step_range_us[0][1])
    assert ["document_length" in str(result.attrs["notes"]) for result in (unknown, whole)] == [True, False]
    with pytest.raises(ChakraError, match="document_length"):
        plan("llama3-8b", **job, document_length=32_769)


def test_a_sharded_job_on_more_ranks_has_a_range_and_a_fit_that_allow_for_smaller_shards(tmp_path):
    """With short sequences, the optimizer has much of the step and of the memory."""
    job = {"gpu": "h100-sxm", "sequence": 128, "layers": 8, "framework": "torchtitan", "tp": 1, "pp": 1, "cp": 1}
    plan("llama3-8b", ranks=2, batch=2, recompute="none", **job, output=tmp_path / "job")
    wider = load(tmp_path / "job").scale(8).prediction
    shards = next(doubt for doubt in wider.doubts if doubt.cause == "shards")
    optimizer_us = load(tmp_path / "job").nodes().query("rank == 0 and phase == 'optimizer' and role == 'kernel'")
    assert shards.high_us - shards.low_us == pytest.approx(0.75 * optimizer_us.duration_us.sum(), rel=0.02)

    small = plan("llama3-8b", ranks=8, batch=8, recompute="none", **job | {"gpu": "l4"})
    fits = [point.fits for point in load(tmp_path / "job").sweep(gpu=["l4"], ranks=[2, 8]).points]
    assert (fits, small.fits[0]) == ([False, None], True)
