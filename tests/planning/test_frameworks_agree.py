"""Plans against the frameworks themselves. `make test-frameworks` installs them."""

import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT

from chakra_tools import plan

pytestmark = pytest.mark.slow

FAMILIES = json.loads((ROOT / "chakra_tools" / "planning" / "families.json").read_text())
ONE_GPU = {"ranks": 1, "gpu": "b200", "batch": 1, "sequence": 1024, "microbatch": 1, "recompute": "none"}
# What a default config leaves open, and a real one gives
NEEDED = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 16, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "glm4_moe": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "ministral": {"head_dim": 128},
}


@pytest.mark.parametrize("family", [name for name, implied in FAMILIES.items() if "defaults" in implied])
def test_a_family_has_as_many_parameters_as_transformers_builds(family, tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers", minversion="5.27")
    config = transformers.AutoConfig.for_model(family, **NEEDED.get(family, {}))
    with torch.device("meta"):
        try:
            model = transformers.AutoModelForCausalLM.from_config(config)
            head = 0
        except ValueError:  # the language model within a larger one
            model = transformers.AutoModel.from_config(config)
            head = 0 if getattr(config, "tie_word_embeddings", False) else config.vocab_size * config.hidden_size
    built = sum(weight.numel() for weight in model.parameters()) + head
    config.to_json_file(tmp_path / "whole.json", use_diff=False)
    (tmp_path / "bare.json").write_text(json.dumps({"model_type": family} | NEEDED.get(family, {})))
    for name in ("whole.json", "bare.json"):
        assert plan(tmp_path / name, mtp_layers=0, **ONE_GPU).attrs["parameters"] == pytest.approx(built, rel=1e-7), (
            name
        )


JOB = {"ranks": 32, "gpu": "b200", "batch": 64, "sequence": 8192}
PLAIN = {"tp": 1, "pp": 1, "virtual_stages": 1, "cp": 1, "ep": 1, "microbatch": 1, "recompute": "none"}
LAYOUTS = [
    ("llama3-8b", {}),
    ("llama3-8b", {"tp": 2, "cp": 2, "microbatch": 2, "recompute": "selective", "overlap_tp": True}),
    ("llama3-70b", {"tp": 8, "cp": 2, "pp": 2, "virtual_stages": 2, "recompute": "full"}),
    ("qwen3-30b-a3b", {"ep": 8, "pp": 2}),
    ("deepseek-v3", {"ep": 8, "pp": 4, "cp": 2}),
    ("gpt-oss-20b", {"ep": 4, "tp": 2}),
]


def planned(model, settings, framework):
    return next(plan(model, framework=framework, **JOB, **PLAIN | settings).itertuples())


@pytest.mark.parametrize(("model", "settings"), LAYOUTS)
def test_torchtitan_parses_the_flags_into_the_planned_layout(model, settings):
    manager = pytest.importorskip("torchtitan.config").ConfigManager()
    wanted = PLAIN | settings
    config = manager.parse_args(planned(model, settings, "torchtitan").flags)
    config.model_spec.model.update_from_config(config=config)
    parallelism = config.parallelism
    degrees = {"tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "expert"}
    assert {axis: getattr(parallelism, f"{name}_parallel_degree") for axis, name in degrees.items()} == {
        axis: wanted[axis] for axis in degrees
    }
    assert (config.training.global_batch_size, config.training.seq_len) == (64, 8192)
    assert config.compile.enable and set(config.compile.components) == {"model", "loss"}
    assert wanted["recompute"] in type(config.activation_checkpoint).__qualname__.lower()


MEGATRON_PARSER = """
import json, torch
from megatron.training import arguments
arguments.get_device_arch_version = lambda: 9
torch.cuda.get_device_capability = lambda: (9, 0)
args = arguments.validate_args(arguments.parse_args())
args.apply_rope_fusion = args.moe_permute_fusion = args.moe_router_fusion = False  # they need Transformer Engine
arguments.core_transformer_config_from_args(args)
print(json.dumps(vars(args), default=str))
"""


@pytest.mark.skipif("MEGATRON_LM" not in os.environ, reason="MEGATRON_LM names no checkout of Megatron-LM 0.16")
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        *LAYOUTS,
        ("llama3-8b", {"dtype": "mxfp8", "overlap_dp": True}),
        ("qwen3-next-80b-a3b", {"ep": 8}),
        ("gemma3-27b", {"pp": 4}),
        ("gpt2-xl", {}),
    ],
)
def test_megatron_accepts_the_flags_and_the_environment(model, settings):
    layout = planned(model, settings, "megatron")
    environment = os.environ | {"PYTHONPATH": os.environ["MEGATRON_LM"], "WORLD_SIZE": "32"} | layout.environment
    own = ["--tokenizer-type=NullTokenizer", "--vocab-size=1000", "--train-iters=1"]
    command = [sys.executable, "-c", MEGATRON_PARSER, *layout.flags, *own]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-700:]
    args = json.loads(done.stdout.splitlines()[-1])
    wanted = PLAIN | settings
    assert args["data_parallel_size"] == 32 // (wanted["tp"] * wanted["pp"] * wanted["cp"])
    assert (args["virtual_pipeline_model_parallel_size"] or 1) == wanted["virtual_stages"]
    assert args["expert_model_parallel_size"] == wanted["ep"]
    assert not args["create_attention_mask_in_dataloader"]
