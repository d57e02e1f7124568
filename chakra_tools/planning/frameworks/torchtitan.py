"""torchtitan with FSDP2. It runs PyTorch's own kernels, or those that torch.compile fuses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.host_costs import FSDP_HOOK_NS
from chakra_tools.hardware.op_spec import OpSpec, op_spec
from chakra_tools.hardware.tensors import Tensor
from chakra_tools.hardware.uncertainty import SHORTEST_DOCUMENTS
from chakra_tools.planning import groups
from chakra_tools.planning.architecture import Architecture
from chakra_tools.planning.configs import known_models
from chakra_tools.planning.frameworks.base import Framework
from chakra_tools.planning.functions import Function, Functions
from chakra_tools.planning.layout import Layout, Training
from chakra_tools.planning.operators import Collective, Operation
from chakra_tools.predict.program.float8 import ROWWISE, TORCHAO, TORCHAO_MX
from chakra_tools.predict.program.timer import TimedKernel, Timer
from chakra_tools.records import GRADIENTS, OPTIMIZER_STATE, WEIGHTS

# torchtitan 0.3 takes a model's sizes from a function of its own.
_CONFIGS = {
    "llama3-8b": ("llama3", "llama3_8b"),
    "llama3-70b": ("llama3", "llama3_70b"),
    "qwen3-0.6b": ("qwen3", "qwen3_0_6b"),
    "qwen3-1.7b": ("qwen3", "qwen3_1_7b"),
    "qwen3-14b": ("qwen3", "qwen3_14b"),
    "qwen3-32b": ("qwen3", "qwen3_32b"),
    "qwen3-30b-a3b": ("qwen3", "qwen3_30b_a3b"),
    "deepseek-v2-lite": ("deepseek_v3", "deepseek_v3_16b"),
    "deepseek-v3": ("deepseek_v3", "deepseek_v3_671b"),
    "gpt-oss-20b": ("gpt_oss", "gpt_oss_20b"),
    "gpt-oss-120b": ("gpt_oss", "gpt_oss_120b"),
}
_LONGEST_SEQUENCE = {"llama3": 131_072, "qwen3": 40_960, "deepseek_v3": 16_384, "gpt_oss": 131_072}  # of their RoPE
_LOSS_CHUNKS = 8
_PASSES_OF_A_SPLIT_LOSS = {False: 5, True: 2}  # over its float32 logits, in each direction; eager and compiled


class _TorchtitanFunctions(Functions):
    fused_prefix = "triton_poi_fused_"
    recipes: ClassVar = {"float8": TORCHAO, "float8-rowwise": ROWWISE, "mxfp8": TORCHAO_MX}
    vocabulary_multiple = 1
    score_dtype = "float32"
    fuses_mask = False
    fuses_gate = False
    accumulates_gradients = False
    keeps_layer_input = True

    def __init__(self, training: Training, layout: Layout) -> None:
        super().__init__(training, layout)
        self._matmuls = 0

    @classmethod
    def runs_eagerly(cls, training: Training) -> bool:
        return not training.is_compiled

    def add(
        self, forward: Sequence[Operation], backward: Sequence[Operation], saved: int = 0, scratch: int = 0
    ) -> None:
        self.all.append(Function(tuple(forward), tuple(backward), saved, scratch, recomputed=tuple(forward), kept=0))

    def _keep_result(self, result: Tensor, recomputed: Sequence[Operation] = ()) -> None:
        self.all[-1] = self.all[-1]._replace(recomputed=tuple(recomputed), kept=result.bytes)

    def _after_linear(self, y: Tensor, product: OpSpec, is_scattered: bool) -> None:
        """Keep the result of every other matmul, and when compiled that of each reduce-scatter."""
        self._matmuls += 1
        if is_scattered and self.training.is_compiled:
            self._keep_result(y.shard(self.layout.tp))
        elif self._matmuls % 2 == 1:
            self._keep_result(y, [_alone(operator) for operator in self.all[-1].forward if operator is not product])

    def _after_attention(self, output: Tensor, saved: int) -> None:
        if self.training.attention != "math":
            self._keep_result(output)

    def _after_all_to_all(self, routed: Tensor, sort: OpSpec) -> None:
        if self.training.is_compiled:
            self._keep_result(routed, [sort])

    def _column_backward(
        self, x: Tensor, of_input: OpSpec, of_weight: OpSpec, is_summed: bool
    ) -> tuple[list[Operation], int]:
        """Keep all tokens, and reduce-scatter their gradient. Inductor can overlap that only if it is not summed."""
        gradient = x.to("bfloat16")
        scatter = self.collective(
            "reduce_scatter", gradient, groups.TENSOR, self.training.overlaps_tp and not is_summed
        )
        return [of_weight, *self._scattered(of_input, scatter, gradient)], 1

    def _reordered(self, whole: Tensor) -> list[Operation]:
        needs_copy = self.layout.tp > 1 and not self.training.overlaps_tp
        return [op_spec("aten::cat", [whole], [whole])] if needs_copy else []

    def loss(self, logits: Tensor, weight: Tensor, across_vocabulary: list[Operation]) -> None:
        """Add the loss. Unless the logits are whole, it takes chunks of tokens and sums their gradients in float32."""
        is_compiled = self.training.is_compiled and not self.training.has_whole_logits
        wide = logits.to("float32")
        if self.layout.tp > 1:  # the loss over a split vocabulary is written out, and its all-reduces part the kernels
            each_way = _PASSES_OF_A_SPLIT_LOSS[is_compiled]
            forward = [*[op_spec("aten::exp", [wide], [wide])] * each_way, *across_vocabulary]
            backward = [op_spec("aten::mul", [wide], [wide])] * each_way
        elif is_compiled:
            forward = [self.fused("loss", [logits], [Tensor((self.tokens,), "float32")])]
            backward = [self.fused("loss_backward", [logits], [logits])]
        else:
            widen = op_spec("aten::_to_copy", [logits], [wide])
            forward = [widen, op_spec("aten::_log_softmax", [wide], [wide])]
            backward = [
                op_spec("aten::fill_", [], [wide]),
                op_spec("aten::_log_softmax_backward_data", [wide, wide], [wide]),
                op_spec("aten::_to_copy", [wide], [logits]),
            ]
        if self.training.has_whole_logits:
            self.add(forward, backward, saved=wide.bytes, scratch=logits.bytes + 2 * wide.bytes)
            return
        total = weight.to("float32")
        backward += [op_spec("aten::add_", [total, weight], [total])] * (_LOSS_CHUNKS - 1)
        chunk_bytes = (2 * logits.bytes if is_compiled else 3 * wide.bytes) // _LOSS_CHUNKS
        self.all[-1] = self.all[-1]._replace(scratch=0)  # the whole logits never exist
        self.add(forward, backward, scratch=chunk_bytes + total.bytes)


def _alone(operator: Operation) -> Operation:
    return operator._replace(overlaps=False) if isinstance(operator, Collective) else operator


class Torchtitan(Framework):
    functions = _TorchtitanFunctions
    call_ns = 0
    sharding_ns = 4 * FSDP_HOOK_NS
    reduces_by_chunk = True
    trains_mtp = False
    overlaps_dp = True
    compiles = True
    masks_documents = True

    def as_it_runs(self, kernel: TimedKernel, training: Training, timer: Timer) -> TimedKernel:
        """Widen attention's range downwards if the documents' length is not given, since it masks by document."""
        workload = kernel.workload
        if not workload.attention or training.document_length:
            return kernel
        short = workload.attention._replace(keys_per_query=SHORTEST_DOCUMENTS / 2)
        flops = round(workload.flops * short.keys_per_query / workload.attention.keys_per_query)
        masked = timer.modelled(workload._replace(attention=short, flops=flops), [])
        return kernel._replace(may_shrink=max(0, 1 - masked.ns / kernel.ns) * (1 - kernel.error))

    def default_attention(self, gpu: Gpu) -> str:
        return "flash"  # its own choice is flex_attention, which is timed alike

    def useful_recomputation(self, training: Training) -> tuple[str, ...]:
        return "none", "selective", "full"

    def why_not_sharded(self, training: Training, tp: int, pp: int, ep: int) -> str | None:
        if pp > 1 and training.model.is_tied:
            return "torchtitan cannot tie the head to the embedding across a pipeline"
        if training.model.experts and ep < tp:
            return "torchtitan needs ep of at least tp, unless it splits each expert, which is not modelled"
        return None

    def why_not_scheduled(self, training: Training, pp: int, virtual_stages: int, microbatches: int) -> str | None:
        if microbatches < pp:
            return "torchtitan needs a microbatch for each stage"
        chunks = pp * virtual_stages
        if virtual_stages > 2 and -(-(training.model.layers + 2) // _layers_per_chunk(training, chunks)) != chunks:
            return "torchtitan has no number of layers for each chunk that gives so many virtual stages"
        return None

    def layers_of_chunks(self, model: Architecture, chunks: int) -> list[int]:
        """Count the embedding and the head as a layer each, and give the first chunks what is left over."""
        each, left_over = divmod(model.layers + 2, chunks)
        counts = [each + (1 if chunk < left_over else 0) for chunk in range(chunks)]
        counts[0] -= 1
        counts[-1] -= 1
        return counts

    def reshards(self, layout: Layout, is_head: bool) -> bool:
        return layout.pp == 1 or is_head  # the chunked loss gathers the head's weights itself

    def after_gather(self, whole: Tensor, ranks: int) -> list[OpSpec]:
        shard = whole.shard(ranks)
        kernels = [op_spec("aten::_foreach_copy_", [shard.to("float32")], [shard])]
        if ranks > 1:
            kernels.append(op_spec("fsdp::all_gather_copy_in", [shard], [shard]))
            kernels.append(op_spec("fsdp::split_with_sizes_copy", [whole], [whole]))
        return kernels

    def before_reduction(self, whole: Tensor, ranks: int, layout: Layout) -> list[OpSpec]:
        wide = whole.to("float32")
        return [op_spec("fsdp::chunk_cat", [wide if layout.pp > 1 else whole], [wide])]

    def accumulation(self, whole: int, owned: int, layout: Layout) -> list[OpSpec]:
        if layout.microbatches == 1:
            return []
        stays_whole = layout.pp > 1  # until the last microbatch
        gradient = Tensor((whole,)) if stays_whole else Tensor((owned,), "float32")
        total = gradient.to("float32")
        return [op_spec("aten::add_", [total, gradient], [total])]

    def after_update(self, whole: int, state: Tensor) -> list[OpSpec]:
        return []

    def lasting_bytes(self, whole: int, owned: int, training: Training, layout: Layout) -> dict[str, int]:
        moments = 2 * 4 * owned
        if layout.pp > 1:  # FSDP then keeps weights and gradients whole from the first microbatch to the last
            return {WEIGHTS: 4 * owned + 2 * whole, GRADIENTS: 4 * whole, OPTIMIZER_STATE: moments}
        return {WEIGHTS: 4 * owned, GRADIENTS: 4 * owned, OPTIMIZER_STATE: moments}

    def buffer_bytes(self, layout: Layout, is_head: bool) -> int:
        whole_weight = 2
        whole_gradient = 2
        prefetched_weight = 2  # of the next block
        input_of_reduction = 4
        if layout.pp > 1 or is_head:  # the others are counted elsewhere
            return whole_gradient
        return whole_weight + whole_gradient + prefetched_weight + input_of_reduction

    def has_gradients_early(self, layout: Layout) -> bool:
        return layout.microbatches > 1  # FSDP makes them during backward, as the activations go

    def launch_flags(self, training: Training, layout: Layout) -> list[str]:
        return _flags(training, layout)

    def unflagged_settings(self, training: Training) -> list[str]:
        settings = []
        if (config := _config_of(training.model)) is None:
            settings.append("the model's sizes")
        elif training.sequence > (longest := _LONGEST_SEQUENCE[config[0]]):
            settings.append(f"a RoPE for over {longest:,} tokens, without which the job does not start")
        if training.dtype == "float8":
            settings.append("torchao's tensorwise recipe, which the float8 converter of 0.3 no longer offers")
        elif training.dtype != "bfloat16":
            settings.append(f"the {training.dtype} converter")
        if training.has_whole_logits:
            settings.append("a loss that is not taken in chunks")
        if training.attention != "flash":
            settings.append(f"{training.attention} attention")
        return [f"{setting} (set in torchtitan's config function)" for setting in settings]


def _layers_per_chunk(training: Training, chunks: int) -> int:
    """Return the setting from which torchtitan works out the number of chunks."""
    return -(-(training.model.layers + 2) // chunks)


def _config_of(model: Architecture) -> tuple[str, str] | None:
    is_whole = model.name in _CONFIGS and model.layers == known_models()[model.name]["num_hidden_layers"]
    return _CONFIGS[model.name] if is_whole else None


def _flags(training: Training, layout: Layout) -> list[str]:
    flags = []
    if config := _config_of(training.model):
        flags += [f"--module={config[0]}", f"--config={config[1]}"]
    local_batch = layout.microbatch * layout.microbatches if layout.pp > 1 else layout.microbatch
    flags += [
        f"--training.seq_len={training.sequence}",
        f"--training.global_batch_size={training.batch}",
        f"--training.local_batch_size={local_batch}",
        "--training.disable_cuda_graphs",
        f"--parallelism.data_parallel_shard_degree={layout.dp}",
        f"--parallelism.tensor_parallel_degree={layout.tp}",
        f"--parallelism.context_parallel_degree={layout.cp}",
        f"--parallelism.pipeline_parallel_degree={layout.pp}",
    ]
    if training.model.experts:
        flags.append(f"--parallelism.expert_parallel_degree={layout.ep}")
    if layout.pp > 1:
        schedule = "1F1B" if layout.virtual_stages == 1 else "Interleaved1F1B"
        flags.append(f"--parallelism.pipeline_parallel_schedule={schedule}")
        flags.append(f"--parallelism.pipeline_parallel_microbatch_size={layout.microbatch}")
    if layout.virtual_stages > 2:
        layers = _layers_per_chunk(training, layout.pp * layout.virtual_stages)
        flags.append(f"--parallelism.pipeline_parallel_layers_per_stage={layers}")
    compiled = "model" if training.has_whole_logits else "model,loss"
    flags += (
        ["--compile.enable", f"--compile.components={compiled}"] if training.is_compiled else ["--compile.no-enable"]
    )
    if training.overlaps_tp and layout.tp > 1:
        flags.append("--compile.enable_async_tensor_parallel")
    return [*flags, f"activation-checkpoint:{layout.recompute}"]
