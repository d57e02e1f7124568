"""Megatron with its distributed optimizer, and with Transformer Engine's fused kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from chakra_tools.hardware.attention_backends import default_order
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.op_spec import OpSpec, op_spec
from chakra_tools.hardware.tensors import Tensor
from chakra_tools.hardware.uncertainty import EXPERT_OVERHEAD_ERROR
from chakra_tools.job.pipeline_schedule import spread_layers
from chakra_tools.planning import groups
from chakra_tools.planning.architecture import Architecture, Experts
from chakra_tools.planning.frameworks.base import Framework
from chakra_tools.planning.functions import Function, Functions
from chakra_tools.planning.layout import Layout, Training
from chakra_tools.planning.operators import EXPERT_OVERHEAD, Operation
from chakra_tools.predict.program.float8 import BLOCKWISE, NVFP4, TRANSFORMER_ENGINE
from chakra_tools.predict.program.timer import TimedKernel, Timer
from chakra_tools.records import GRADIENTS, OPTIMIZER_STATE, WEIGHTS

_ATTENTION_FLAGS = {"cudnn": "fused", "flash": "flash", "math": "unfused"}
_DTYPE_FLAGS = {
    "float8": ["--fp8-format=hybrid"],
    "float8-blockwise": ["--fp8-format=e4m3", "--fp8-recipe=blockwise"],
    "mxfp8": ["--fp8-format=e4m3", "--fp8-recipe=mxfp8"],
    "nvfp4": ["--fp4-format=e2m1", "--fp4-recipe=nvfp4"],
}


class MegatronFunctions(Functions):
    fused_prefix = "transformer_engine::"
    recipes: ClassVar = {
        "float8": TRANSFORMER_ENGINE,
        "float8-blockwise": BLOCKWISE,
        "mxfp8": BLOCKWISE,
        "nvfp4": NVFP4,
    }
    vocabulary_multiple = 128
    score_dtype = "bfloat16"
    fuses_mask = True
    fuses_gate = True
    accumulates_gradients = True
    keeps_layer_input = False

    def context_exchange(self) -> str:
        return context_exchange(self.training, self.layout)

    def add(
        self, forward: Sequence[Operation], backward: Sequence[Operation], saved: int = 0, scratch: int = 0
    ) -> None:
        self.all.append(Function(tuple(forward), tuple(backward), saved, scratch, recomputed=(), kept=saved))

    def _after_linear(self, y: Tensor, product: OpSpec, is_scattered: bool) -> None:
        """Keep what it saves, as for any function."""

    def _after_all_to_all(self, routed: Tensor, sort: OpSpec) -> None:
        """Keep what it saves, as for any function."""

    def _after_attention(self, output: Tensor, saved: int) -> None:
        """Have selective recomputation run attention again, and nothing else."""
        self.all[-1] = self.all[-1]._replace(recomputed=self.all[-1].forward, kept=saved)

    def route(self, x: Tensor, experts: int, routed: Tensor) -> None:
        super().route(x, experts, routed)
        self.add([EXPERT_OVERHEAD], [EXPERT_OVERHEAD])

    def _column_backward(
        self, x: Tensor, of_input: OpSpec, of_weight: OpSpec, is_summed: bool
    ) -> tuple[list[Operation], int]:
        """Save only the rank's own tokens. Backward gathers the rest, and hides both collectives behind matmuls."""
        regather = self.collective("all_gather", x.shard(self.layout.tp), groups.TENSOR, overlaps=True)
        scatter = self.collective("reduce_scatter", x.to("bfloat16"), groups.TENSOR, overlaps=True)
        return [*regather, of_input, *scatter, of_weight], self.layout.tp

    def loss(self, logits: Tensor, weight: Tensor, across_vocabulary: list[Operation]) -> None:
        wide = logits.to("float32")
        forward = [
            self.fused("logits_max", [logits], [wide]),
            self.fused("logits_exp", [wide], [wide]),
            *across_vocabulary,
            self.fused("probabilities", [wide], [wide]),
        ]
        backward = [self.fused("loss_backward", [wide], [wide, logits])]
        self.add(forward, backward, saved=wide.bytes, scratch=logits.bytes)


class Megatron(Framework):
    functions: type[Functions] = MegatronFunctions
    # benchmarks/calibration.py fits these two. Transformer Engine's shortest calls in SimuMax's table take 90 us.
    call_ns = 110_000
    expert_overhead_ns = 800_000  # in each pass through a layer with experts
    reduces_by_chunk = False
    trains_mtp = True
    overlaps_dp = False

    def as_it_runs(self, kernel: TimedKernel, training: Training, timer: Timer) -> TimedKernel:
        if kernel.workload.name != EXPERT_OVERHEAD.name:
            return kernel
        return kernel._replace(ns=kernel.ns + self.expert_overhead_ns, error=EXPERT_OVERHEAD_ERROR)

    def default_attention(self, gpu: Gpu) -> str:
        return default_order(gpu.capability)[0]

    def useful_recomputation(self, training: Training) -> tuple[str, ...]:
        keeps_scores = training.attention == "math"  # they are all that its selective kind saves
        return ("none", "selective", "full") if keeps_scores else ("none", "full")

    def why_not_sharded(self, training: Training, tp: int, pp: int, ep: int) -> str | None:
        if training.model.has("sinks") and training.attention == "flash":
            return "Transformer Engine's FlashAttention has no attention sinks, so give --attention cudnn"
        return None

    def why_not_in_context(self, training: Training, tp: int, cp: int) -> str | None:
        if cp > 1 and training.attention == "math":
            return "Transformer Engine's context parallelism needs fused attention"
        if training.model.has("sinks") and cp > 1 and training.model.kv_heads % (tp * cp):
            return "with attention sinks, Transformer Engine needs tp x cp to divide the key-value heads"
        return None

    def why_not_scheduled(self, training: Training, pp: int, virtual_stages: int, microbatches: int) -> str | None:
        return None

    def layers_of_chunks(self, model: Architecture, chunks: int) -> list[int]:
        return _layers_of_chunks(model, chunks)

    def has_bare_ends(self, model: Architecture, chunks: int) -> bool:
        return _has_bare_ends(model, chunks)

    def reshards(self, layout: Layout, is_head: bool) -> bool:
        return False

    def after_gather(self, whole: Tensor, ranks: int) -> list[OpSpec]:
        return []

    def before_reduction(self, whole: Tensor, ranks: int, layout: Layout) -> list[OpSpec]:
        wide = whole.to(self.reduction_dtype)
        return [op_spec("aten::mul_", [wide], [wide])] if ranks > 1 else []

    def accumulation(self, whole: int, owned: int, layout: Layout) -> list[OpSpec]:
        return []  # its matmuls add to the gradients themselves

    def after_update(self, whole: int, state: Tensor) -> list[OpSpec]:
        return [
            op_spec("aten::copy_", [state], [state.to("bfloat16")]),
            op_spec("aten::zero_", [], [Tensor((whole,), self.reduction_dtype)]),
        ]

    def lasting_bytes(self, whole: int, owned: int, training: Training, layout: Layout) -> dict[str, int]:
        narrow_copies = recipe.kept_bytes(whole) if (recipe := self.functions.recipes.get(training.dtype)) else 0
        master_and_moments = 3 * 4 * owned
        return {WEIGHTS: 2 * whole + narrow_copies, GRADIENTS: 4 * whole, OPTIMIZER_STATE: master_and_moments}

    def buffer_bytes(self, layout: Layout, is_head: bool) -> int:
        return 0

    def has_gradients_early(self, layout: Layout) -> bool:
        return True

    def launch_flags(self, training: Training, layout: Layout) -> list[str]:
        return [*_model_flags(training), *_layout_flags(training, layout)]

    def environment(self, training: Training, layout: Layout) -> dict[str, str]:
        # Before Blackwell, Megatron asserts this, so that a collective starts ahead of the matmul beside it.
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if layout.tp * layout.cp > 1 else {}

    def unflagged_settings(self, training: Training) -> list[str]:
        model = training.model
        lacking = {
            f"{training.attention} attention": training.attention not in _ATTENTION_FLAGS,
            "a number of norms in a layer other than two": model.norms_per_layer != 2,
            "a norm over all heads at once": model.normalises_all_heads_at_once,
            "attention in chunks": "chunked" in model.mixers,
            "packed documents in pretraining": training.document_length is not None,
        }
        return [f"{setting}, for which Megatron has no flag" for setting, is_needed in lacking.items() if is_needed]


def context_exchange(training: Training, layout: Layout) -> str:
    """Return how context parallelism exchanges data.

    Transformer Engine has only the ring for latent attention, and its ring has no windows.
    """
    model = training.model
    if model.latent:
        return "p2p"
    if model.kv_heads % (layout.tp * layout.cp) == 0:
        return "a2a"
    return "all_gather" if {"sliding", "chunked"} & set(model.mixers) else "p2p"


def _has_bare_ends(model: Architecture, chunks: int) -> bool:
    return chunks == model.layers + 2 and not model.mtp_layers


def _layers_of_chunks(model: Architecture, chunks: int) -> list[int]:
    """Return the layers in each chunk. The last has up to two fewer for each layer of multi-token prediction."""
    if _has_bare_ends(model, chunks):
        return [0, *[1] * model.layers, 0]
    extra = min(2 * model.mtp_layers, model.layers // chunks)
    while (counts := spread_layers(model.layers + extra, chunks))[-1] <= extra and extra:
        extra -= 1
    counts[-1] -= extra
    return counts


def pipeline_layout(training: Training, layout: Layout) -> str | None:
    """Return the layers of each chunk in Megatron's notation, or None if all chunks have as many."""
    counts = _layers_of_chunks(training.model, layout.pp * layout.virtual_stages)
    chunks = "|".join(f"t*{count}" for count in counts)
    return f"E{chunks},{'m' * training.model.mtp_layers}L" if len(set(counts)) > 1 else None


def _layout_flags(training: Training, layout: Layout) -> list[str]:
    flags = [
        f"--global-batch-size={training.batch}",
        f"--micro-batch-size={layout.microbatch}",
        f"--tensor-model-parallel-size={layout.tp}",
        f"--pipeline-model-parallel-size={layout.pp}",
        f"--context-parallel-size={layout.cp}",
        "--use-distributed-optimizer",
        "--cross-entropy-loss-fusion",
        "--bf16",
        "--no-create-attention-mask-in-dataloader",  # the mask takes sequence x sequence bytes, and no kernel reads it
    ]
    if uneven := pipeline_layout(training, layout):
        flags.append(f"--pipeline-model-parallel-layout={uneven}")
    elif layout.virtual_stages > 1:
        each = training.model.layers // (layout.pp * layout.virtual_stages)
        flags.append(f"--num-layers-per-virtual-pipeline-stage={each}")
    if layout.tp > 1:
        flags.append("--sequence-parallel")
    if layout.cp > 1:
        flags.append(f"--cp-comm-type={context_exchange(training, layout)}")
    if training.model.experts:
        flags += [f"--expert-model-parallel-size={layout.ep}", "--expert-tensor-parallel-size=1"]
    if layout.recompute != "none":
        flags.append(f"--recompute-granularity={layout.recompute}")
    if layout.recompute == "full":
        flags += ["--recompute-method=uniform", "--recompute-num-layers=1"]
    if training.overlaps_dp:
        flags += ["--overlap-grad-reduce", "--overlap-param-gather"]
    if training.overlaps_tp and layout.tp > 1:
        flags.append("--tp-comm-overlap")
    flags += _DTYPE_FLAGS.get(training.dtype, ())
    if training.attention in _ATTENTION_FLAGS:
        flags.append(f"--attention-backend={_ATTENTION_FLAGS[training.attention]}")
    return flags


def _model_flags(training: Training) -> list[str]:
    model = training.model
    flags = [
        f"--num-layers={model.layers}",
        f"--hidden-size={model.width}",
        f"--ffn-hidden-size={model.hidden}",
        f"--num-attention-heads={model.heads}",
        f"--seq-length={training.sequence}",
        f"--max-position-embeddings={training.sequence}",
        f"--hidden-dropout={model.dropout:g}",
        f"--attention-dropout={model.dropout:g}",
    ]
    if not model.is_gpt2:
        flags += ["--swiglu"] if model.is_gated else []
        flags += ["--normalization=RMSNorm"] if model.norm == "rms" else []
        flags.append("--position-embedding-type=rope")
        flags += [] if model.has("mlp") or model.has("experts") else ["--disable-bias-linear"]
    if not model.is_tied:
        flags.append("--untie-embeddings-and-output-weights")
    if model.has_qkv_bias and not model.is_gpt2:
        flags.append("--add-qkv-bias")
    if model.kv_heads < model.heads:
        flags += ["--group-query-attention", f"--num-query-groups={model.kv_heads}"]
    if model.normalises_heads or model.latent:
        flags.append("--qk-layernorm")
    if model.latent:
        flags += [
            "--multi-latent-attention",
            *([f"--q-lora-rank={model.latent.query_rank}"] if model.latent.query_rank else []),
            f"--kv-lora-rank={model.latent.key_value_rank}",
            f"--qk-head-dim={model.head_size - model.latent.rotary_size}",
            f"--qk-pos-emb-head-dim={model.latent.rotary_size}",
            f"--v-head-dim={model.value_size}",
        ]
    else:
        flags.append(f"--kv-channels={model.head_size}")
    return flags + _mixer_flags(model) + (_expert_flags(model, model.experts) if model.experts else [])


def _mixer_flags(model: Architecture) -> list[str]:
    def layers_with(mixer: str) -> str:
        return f"[{','.join(str(int(model.mixer_of(layer) == mixer)) for layer in range(model.layers))}]"

    flags = []
    if "sliding" in model.mixers:
        flags.append(f"--window-size={model.window - 1},0")
        flags += [f"--window-attn-skip-freq={layers_with('sliding')}"] if len(model.mixers) > 1 else []
    if linear := model.linear:
        flags += [
            "--experimental-attention-variant=gated_delta_net",
            f"--linear-attention-freq={layers_with('linear')}",
            f"--linear-num-key-heads={linear.key_heads}",
            f"--linear-key-head-dim={linear.key_size}",
            f"--linear-num-value-heads={linear.value_heads}",
            f"--linear-value-head-dim={linear.value_size}",
            f"--linear-conv-kernel-dim={linear.convolution}",
        ]
    flags += ["--attention-output-gate"] if model.gates_attention else []
    flags += ["--softmax-type=learnable"] if model.has("sinks") else []
    return flags + ([f"--mtp-num-layers={model.mtp_layers}"] if model.mtp_layers else [])


def _expert_flags(model: Architecture, experts: Experts) -> list[str]:
    flags = [
        f"--num-experts={experts.total}",
        f"--moe-router-topk={experts.per_token}",
        f"--moe-ffn-hidden-size={experts.hidden}",
        "--moe-grouped-gemm",
        "--moe-permute-fusion",
        "--moe-token-dispatcher-type=alltoall",
    ]
    if experts.shared_hidden:
        flags.append(f"--moe-shared-expert-intermediate-size={experts.shared_hidden}")
    if model.has("shared_gate"):
        flags.append("--moe-shared-expert-gate")
    pattern = ["1" if model.has_experts(layer) else "0" for layer in range(model.layers)]
    if "0" in pattern:
        flags.append(f"--moe-layer-freq=[{','.join(pattern)}]")
    return flags
