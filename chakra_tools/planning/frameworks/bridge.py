"""Megatron Bridge, with the settings of NVIDIA's recipes for performance (its perf_recipes at 067f987).

They overlap all that Megatron can, keep gradients in 16 bits and weights only in the narrow type, dispatch tokens with
HybridEP or DeepEP, and run a layer with experts in CUDA graphs.
"""

from __future__ import annotations

from typing import ClassVar

from chakra_tools.hardware.op_spec import OpSpec
from chakra_tools.hardware.tensors import Tensor
from chakra_tools.planning import groups
from chakra_tools.planning.architecture import Architecture
from chakra_tools.planning.configs import known_models
from chakra_tools.planning.frameworks.base import Framework
from chakra_tools.planning.frameworks.megatron import Megatron, MegatronFunctions, context_exchange, pipeline_layout
from chakra_tools.planning.layout import Layout, Training
from chakra_tools.planning.operators import Collective, Operation
from chakra_tools.predict.program.float8 import CURRENT_SCALING
from chakra_tools.predict.program.timer import TimedKernel, Timer
from chakra_tools.records import GRADIENTS, OPTIMIZER_STATE, WEIGHTS

_MOST_UNSHARDED = 20e9  # parameters on a rank; a dense model with more and no pipeline gets Megatron's FSDP
_PRECISIONS = {
    "bfloat16": "bf16_mixed",
    "float8": "bf16_with_fp8_current_scaling_mixed",
    "float8-blockwise": "bf16_with_fp8_subchannel_scaling_mixed",
    "mxfp8": "bf16_with_mxfp8_mixed",
    "nvfp4": "bf16_with_nvfp4_mixed",
}
# The name of the recipes that have each known model's sizes.
_MODELS = {
    "llama3-8b": "llama3_8b",
    "llama3-70b": "llama3_70b",
    "llama3-405b": "llama31_405b",
    "qwen3-30b-a3b": "qwen3_30b_a3b",
    "qwen3-235b-a22b": "qwen3_235b_a22b",
    "qwen3-next-80b-a3b": "qwen3_next_80b_a3b",
    "deepseek-v3": "deepseek_v3",
    "gpt-oss-20b": "gpt_oss_20b",
    "gpt-oss-120b": "gpt_oss_120b",
    "kimi-k2": "kimi_k2",
}


def _overlaps_experts(training: Training, layout: Layout) -> bool:
    """Tell whether one microbatch's dispatch runs beside another's computing.

    The recipes do that in an interleaved pipeline, and without a pipeline if the tokens leave their node.
    """
    is_worth_it = layout.virtual_stages > 1 or (layout.pp == 1 and layout.ep > training.gpus_per_node)
    return is_worth_it and layout.ep > 1 and layout.recompute != "full"


def _distinct(draws: int, among: int) -> float:
    """Return on how many of so many places a token's experts lie, on average."""
    return among * (1 - (1 - 1 / among) ** draws)


class _BridgeFunctions(MegatronFunctions):
    recipes: ClassVar = MegatronFunctions.recipes | {"float8": CURRENT_SCALING}

    def __init__(self, training: Training, layout: Layout) -> None:
        super().__init__(training, layout)
        self._last_cheap = -1  # the index of the function
        self._widening: set[Operation] = set()  # the products that make a tensor wider than the model

    def _after_cheap_function(self) -> None:
        self._last_cheap = len(self.all) - 1

    def _after_linear(self, y: Tensor, product: OpSpec, is_scattered: bool) -> None:
        """Have selective recomputation make its input again, if that comes from a norm or an activation."""
        if y.shape[1] * self.layout.tp > self.training.model.width:
            self._widening.add(product)
        self._drop_cheap_input()

    def _drop_cheap_input(self) -> None:
        if self._last_cheap == len(self.all) - 2:
            self.all[-1] = self.all[-1]._replace(recomputed=self.all[-2].forward, kept=0)

    def _after_attention(self, output: Tensor, saved: int) -> None:
        """Have selective recomputation widen latent attention's inputs again. Fused attention itself stays."""
        if self.training.attention == "math":
            super()._after_attention(output, saved)
        elif self.training.model.latent:
            widening = tuple(
                operator for function in self.all[:-1] for operator in function.forward if operator in self._widening
            )
            self.all[-1] = self.all[-1]._replace(recomputed=widening, kept=0)

    def grouped_linear(self, x: Tensor, outputs: int, experts: int, shares_input: bool = False) -> None:
        super().grouped_linear(x, outputs, experts, shares_input)
        self._drop_cheap_input()

    def around_layer(self, operators: tuple[Operation, ...], is_backward: bool) -> tuple[Operation, ...]:
        """Run a layer's four exchanges beside another microbatch's layer. Backward is longer, and hides three."""
        if not (self.expert_parameters and _overlaps_experts(self.training, self.layout)):
            return operators
        kernels = sum(isinstance(operator, OpSpec) for operator in operators)
        return (self._exchange()._replace(overlaps=True, span=kernels),) * (3 if is_backward else 1) + operators

    def _exchange(self) -> Collective:
        """Return the dispatch or the combination. A token goes once to each rank, and once to each other node."""
        experts = self.training.model.experts
        assert experts
        ranks = self.layout.ep
        nodes = -(-ranks // self.training.gpus_per_node)
        copies = _distinct(experts.per_token, nodes if nodes > 1 else ranks)
        sent = Tensor((round(self.own_tokens * copies), self.training.model.width))
        return Collective("all_to_all", sent, groups.EXPERT)

    def _to_other_experts(self, routed: Tensor) -> None:
        if self.layout.ep > 1:
            exchange = [] if _overlaps_experts(self.training, self.layout) else [self._exchange()]
            self.add(exchange, exchange, scratch=2 * routed.bytes)

    def combine(self, routed: Tensor, x: Tensor) -> None:
        """The experts' weights are applied in the activation, so nothing is saved here."""
        super().combine(routed, x)
        self.all[-1] = self.all[-1]._replace(saved=0, kept=0)

    def loss(self, logits: Tensor, weight: Tensor, across_vocabulary: list[Operation]) -> None:
        """Transformer Engine's cross-entropy leaves the gradient in place of the logits."""
        forward = [
            self.fused("online_softmax", [logits], []),
            *across_vocabulary,
            self.fused("loss", [logits], [logits]),
        ]
        self.add(forward, [self.fused("loss_backward", [logits], [logits])], saved=logits.bytes)


class MegatronBridge(Megatron):
    functions = _BridgeFunctions
    overlaps_dp = True
    overlaps_tp = True
    expands_segments = True
    reduction_dtype = "bfloat16"

    def for_job(self, training: Training, layout: Layout) -> Framework:
        return _WITH_FSDP if _uses_fsdp(training, layout) else self

    def as_it_runs(self, kernel: TimedKernel, training: Training, timer: Timer) -> TimedKernel:
        """Give matmuls in 8 or 4 bits the rate of a short benchmark, which its published steps show them to keep."""
        if timer.gpu and kernel.workload.flops and kernel.workload.dtype in ("float8", "float4"):
            return kernel._replace(ns=round(kernel.ns * timer.gpu.sustained))
        return super().as_it_runs(kernel, training, timer)

    def useful_recomputation(self, training: Training) -> tuple[str, ...]:
        return "none", "selective", "full", *(["offload"] if training.has_fast_host_link else [])

    def gathered(self, shard: Tensor, training: Training) -> Tensor:
        return shard.to("float8") if training.dtype in ("float8", "float8-blockwise") else shard

    def lasting_bytes(self, whole: int, owned: int, training: Training, layout: Layout) -> dict[str, int]:
        recipe = self.functions.recipes.get(training.dtype)
        weights = recipe.kept_bytes(whole) if recipe else 2 * whole
        moments = 2 * (2 if training.model.experts else 4)
        return {WEIGHTS: weights, GRADIENTS: 2 * whole, OPTIMIZER_STATE: (4 + moments) * owned}

    def launch_flags(self, training: Training, layout: Layout) -> list[str]:
        """Return the arguments of scripts/training/run_recipe.py."""
        name = _recipe_of(training.model)
        recipe = [f"--model={name}", "--mode=pretrain"] if name else []
        return [*recipe, *(f"{key}={_as_text(value)}" for key, value in _overrides(training, layout).items())]

    def environment(self, training: Training, layout: Layout) -> dict[str, str]:
        needs_many_queues = _uses_fsdp(training, layout) or _overlaps_experts(training, layout)
        queues = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"} if needs_many_queues else super().environment(training, layout)
        return queues | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}

    def unflagged_settings(self, training: Training) -> list[str]:
        settings = [f"the precision (set {_PRECISIONS[training.dtype]} in the recipe)"]
        if training.document_length:
            settings.append("attention masked by document (pack the sequences in the recipe)")
        return settings if _recipe_of(training.model) else ["the model's sizes (start from a recipe of it)", *settings]


class _WithFsdp(MegatronBridge):
    """Megatron's own FSDP shards the weights and the gradients too."""

    def reshards(self, layout: Layout, is_head: bool) -> bool:
        return True

    def lasting_bytes(self, whole: int, owned: int, training: Training, layout: Layout) -> dict[str, int]:
        return super().lasting_bytes(owned, owned, training, layout)

    def buffer_bytes(self, layout: Layout, is_head: bool) -> int:
        return 2 * (2 + 2)  # two buffers each for the weights and the gradients


_WITH_FSDP = _WithFsdp()


def _uses_fsdp(training: Training, layout: Layout) -> bool:
    model = training.model
    attention = 2 * (model.heads + model.kv_heads) * model.head_size
    parameters = model.layers * model.width * (attention + (2 + model.is_gated) * model.hidden)
    is_alone = layout.dp * layout.cp == 1
    return layout.pp == 1 and not model.experts and not is_alone and parameters / layout.tp > _MOST_UNSHARDED


def _recipe_of(model: Architecture) -> str | None:
    is_whole = model.name in _MODELS and model.layers == known_models()[model.name]["num_hidden_layers"]
    return _MODELS[model.name] if is_whole else None


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(value)}]"
    if isinstance(value, str) and "|" in value:
        return f"'{value}'"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _overrides(training: Training, layout: Layout) -> dict[str, object]:
    model = training.model
    overrides: dict[str, object] = {
        "train.global_batch_size": training.batch,
        "train.micro_batch_size": layout.microbatch,
        "dataset.seq_length": training.sequence,
        "model.tensor_model_parallel_size": layout.tp,
        "model.sequence_parallel": layout.tp > 1,
        "model.pipeline_model_parallel_size": layout.pp,
        "model.virtual_pipeline_model_parallel_size": layout.virtual_stages if layout.virtual_stages > 1 else None,
        "model.pipeline_model_parallel_layout": pipeline_layout(training, layout),
        "model.context_parallel_size": layout.cp,
        "model.mtp_num_layers": model.mtp_layers or None,
        "model.cross_entropy_fusion_impl": "te",
        "model.recompute_granularity": layout.recompute if layout.recompute in ("selective", "full") else None,
        "ddp.grad_reduce_in_fp32": False,
        "ddp.overlap_grad_reduce": True,
        "ddp.overlap_param_gather": True,
        "ddp.use_megatron_fsdp": _uses_fsdp(training, layout),
        "comm_overlap.tp_comm_overlap": training.overlaps_tp and layout.tp > 1,
    }
    if layout.pp > 1:  # some recipes set these, which split the layers otherwise, and clash with a layout
        overrides["model.account_for_embedding_in_pipeline_split"] = False
        overrides["model.account_for_loss_in_pipeline_split"] = False
    if layout.cp > 1:
        overrides["model.cp_comm_type"] = context_exchange(training, layout)
    if _uses_fsdp(training, layout):
        overrides["ddp.data_parallel_sharding_strategy"] = "optim_grads_params"
    if layout.recompute == "selective":
        modules = ["layernorm", *(["moe_act"] if model.experts else []), *(["mla_up_proj"] if model.latent else [])]
        overrides["model.recompute_modules"] = modules
    elif layout.recompute == "full":
        overrides |= {"model.recompute_method": "uniform", "model.recompute_num_layers": 1}
    elif layout.recompute == "offload":
        overrides |= {"model.cpu_offloading": True, "model.cpu_offloading_num_layers": model.layers // 2}
    if model.experts:
        overrides |= {
            "model.expert_model_parallel_size": layout.ep,
            "model.moe_token_dispatcher_type": "flex",
            "model.moe_flex_dispatcher_backend": "hybridep",
            "model.cuda_graph_impl": "transformer_engine",
            "model.cuda_graph_scope": ["attn", "moe_router", "moe_preprocess"],
            "comm_overlap.overlap_moe_expert_parallel_comm": _overlaps_experts(training, layout),
            "optimizer.use_precision_aware_optimizer": True,
            "optimizer.exp_avg_dtype": "bfloat16",
            "optimizer.exp_avg_sq_dtype": "bfloat16",
        }
    return overrides
