"""Plans against the frameworks themselves. `make test-frameworks` installs them."""

import json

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
