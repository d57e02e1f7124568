"""nanotron, Composer and an older torchtitan as the planner sees them, so that their measured steps can judge it.

They follow the programs that ran, and have no fitted numbers.
"""

from collections.abc import Iterator

import pandas as pd

from benchmarks.hardware_tables import measured
from chakra_tools.hardware.op_spec import op_spec
from chakra_tools.hardware.tensors import Tensor
from chakra_tools.planning.frameworks import FRAMEWORKS
from chakra_tools.planning.frameworks.megatron import Megatron, MegatronFunctions
from chakra_tools.planning.frameworks.torchtitan import Torchtitan
from chakra_tools.records import GRADIENTS, OPTIMIZER_STATE, WEIGHTS

TRITON_TFLOPS = 184
HIDDEN = {2048: 8192, 3072: 8192, 4096: 14_336, 8192: 28_672, 16_384: 53_248}  # by width


class _OlderTorchtitanFunctions(Torchtitan.functions):
    def norm(self, x):
        """When eager, RMSNorm is written out in float32."""
        if not self.is_eager:
            return super().norm(x)
        wide = x.to("float32")
        widen = op_spec("aten::_to_copy", [x], [wide])
        narrow = op_spec("aten::_to_copy", [wide], [x])
        scale = op_spec("aten::mul", [wide], [wide])
        product = op_spec("aten::mul", [wide, wide], [wide])
        total = op_spec("aten::sum", [wide], [])
        weigh = op_spec("aten::mul", [x], [x])
        of_weight = [op_spec("aten::mul", [x, x], [x]), op_spec("aten::sum", [x], [])]
        backward = [*of_weight, weigh, widen, scale, product, total, scale, product, product, narrow]
        self.parameters += x.shape[-1]
        self.add([widen, scale, total, scale, narrow, weigh], backward, wide.bytes + x.bytes, scratch=3 * wide.bytes)


class OlderTorchtitan(Torchtitan):
    functions = _OlderTorchtitanFunctions


FRAMEWORKS["older-torchtitan"] = OlderTorchtitan()


class _ComposerFunctions(Torchtitan.functions):
    stops_recomputing_early = True  # as torch.utils.checkpoint does by default

    def loss(self, logits, weight, across_vocabulary):
        """The cross-entropy is fused, and two metrics read the logits again."""
        forward = [self.fused("loss", [logits], [])] * 3
        self.add(forward, [self.fused("loss_backward", [logits], [logits])], saved=logits.bytes)


class Composer(Torchtitan):
    """FSDP1 around eager layers."""

    functions = _ComposerFunctions
    compiles = False
    masks_documents = False

    def as_it_runs(self, kernel, training, timer):
        """On an H100, the memory-efficient attention stands for the old Triton kernel, whose rate the table states."""
        attention = kernel.workload.attention
        if attention and attention.backend == "efficient" and timer.gpu.name == "h100-sxm":
            return kernel._replace(ns=round(kernel.workload.flops / TRITON_TFLOPS / 1000))
        return kernel


FRAMEWORKS["composer"] = Composer()


class _NanotronFunctions(MegatronFunctions):
    accumulates_gradients = False

    def activation(self, hidden):
        """The gate is not fused."""
        self.is_eager = True
        super().activation(hidden)
        self.is_eager = False

    def loss(self, logits, weight, across_vocabulary):
        """The cross-entropy is written out in float32, with a kernel for each step."""
        wide = logits.to("float32")
        maximum, total = (op_spec(name, [wide], []) for name in ("aten::max", "aten::sum"))
        shift, exp, divide, scale = (
            op_spec(f"aten::{name}", [wide], [wide]) for name in ("sub", "exp", "div_", "mul_")
        )
        forward = [op_spec("aten::_to_copy", [logits], [wide]), maximum, shift, exp, total, *across_vocabulary, divide]
        self.add(
            forward, [scale, op_spec("aten::_to_copy", [wide], [logits])], wide.bytes, scratch=logits.bytes + wide.bytes
        )


class Nanotron(Megatron):
    """It casts each microbatch's bfloat16 gradients, and adds them to float32 ones."""

    functions = _NanotronFunctions

    def __init__(self, head_in_layers: float, shards_optimizer: bool) -> None:
        self.head_in_layers = head_in_layers
        self.shards_optimizer = shards_optimizer

    def layers_of_chunks(self, model, chunks):
        """A stage takes layers until the weights so far, the head's counted last, exceed its share."""
        layers = model.layers
        counts = [0] * chunks
        stage = 0
        for layer in range(1, layers + 1):
            counts[stage] += 1
            stage += layer > (layers + self.head_in_layers) * (stage + 1) / chunks
        return counts

    def accumulation(self, whole, owned, layout):
        total = Tensor((whole,), "float32")
        return [op_spec("aten::add_", [total, Tensor((whole,))], [total])]

    def gathered(self, shard, training):
        return shard if self.shards_optimizer else shard.to("float32")  # the second half of DDP's all-reduce

    def lasting_bytes(self, whole, owned, training, layout):
        updated = owned if self.shards_optimizer else whole
        return {WEIGHTS: 2 * whole, GRADIENTS: (2 + 4) * whole, OPTIMIZER_STATE: 3 * 4 * updated}


def nanotron_runs(only_sound: bool) -> Iterator[tuple[tuple, dict, dict]]:
    """Yield each row of the sweep, with its model's config and the other arguments of `plan`."""
    table = pd.read_csv(measured() / "tables" / "llama-layouts-h100.csv")
    if only_sound:
        table = table.merge(pd.read_csv(measured() / "tables" / "llama-layouts-h100-sound-rows.csv"))
    for row in table.drop_duplicates("job_id").itertuples():
        width = row.hidden_size
        kv_heads = row.num_heads if pd.isna(row.num_kv_heads) else int(row.num_kv_heads)
        config = {"model_type": "llama", "hidden_size": width, "num_hidden_layers": row.num_layers}
        config |= {"num_attention_heads": row.num_heads, "num_key_value_heads": kv_heads, "vocab_size": row.vocab_size}
        config |= {"intermediate_size": HIDDEN[width], "tie_word_embeddings": width < 4096}
        framework = f"nanotron-{width}-zero{row.zero_stage}"
        FRAMEWORKS.setdefault(framework, Nanotron(row.vocab_size / (4 * width + 3 * HIDDEN[width]), row.zero_stage > 0))
        settings = {"tp": row.tp, "pp": row.pp, "microbatch": row.microbatch_size, "framework": framework}
        settings |= {"ranks": row.dp * row.tp * row.pp, "batch": row.dp * row.microbatch_size * row.microbatches}
        settings |= {"gpu": "h100-sxm", "inter_node_bandwidth": 50, "attention": "flash", "sequence": row.seq_len}
        yield row, config, settings
