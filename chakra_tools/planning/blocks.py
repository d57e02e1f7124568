"""A transformer's blocks: the embedding, a layer, and the head with its loss. Each is built once, and then repeated."""

from __future__ import annotations

from dataclasses import dataclass

from chakra_tools.hardware.op_spec import op_spec
from chakra_tools.hardware.tensors import Tensor
from chakra_tools.planning import groups
from chakra_tools.planning.architecture import Architecture, Experts, LatentAttention, LinearAttention
from chakra_tools.planning.frameworks import FRAMEWORKS
from chakra_tools.planning.functions import Functions
from chakra_tools.planning.layout import Layout, Training
from chakra_tools.planning.operators import Operation
from chakra_tools.planning.sharding import Parameters

EMBEDDING = "embedding"
DENSE_LAYER = "layer"
EXPERT_LAYER = "expert layer"
HEAD = "head"
MTP_INPUT = "mtp input"  # multi-token prediction has these two around each of its layers
MTP_HEAD = "mtp head"


def kind_of_layer(model: Architecture, layer: int) -> str:
    """Return the name of the layer's block, such as "expert layer" or "sliding layer"."""
    mixer = model.mixer_of(layer)
    kind = EXPERT_LAYER if model.has_experts(layer) else DENSE_LAYER
    return kind if mixer == "full" else f"{mixer} {kind}"


def is_layer(kind: str) -> bool:
    return kind.endswith(DENSE_LAYER)


@dataclass(frozen=True, eq=False)
class Block:
    """For one microbatch on one rank. Sizes are bytes."""

    kind: str
    forward: tuple[Operation, ...]
    recomputed: tuple[Operation, ...]  # before backward
    backward: tuple[Operation, ...]
    saved: int
    scratch: int  # the most that its backward holds beyond that
    parameters: int
    expert_parameters: int

    @property
    def all_parameters(self) -> Parameters:
        return Parameters(self.parameters, self.expert_parameters)


def build_block(kind: str, training: Training, layout: Layout) -> Block:
    functions = FRAMEWORKS[training.framework].functions(training, layout)
    if kind == EMBEDDING:
        _embedding(functions)
    elif kind in (HEAD, MTP_HEAD):
        _head(functions, has_own_weights=kind == HEAD)
    elif kind == MTP_INPUT:
        _mtp_input(functions)
    else:
        _layer(functions, training.model.experts if kind.endswith(EXPERT_LAYER) else None, mixer=kind.split()[0])

    parts = functions.all
    forward = tuple(operator for part in parts for operator in part.forward)
    backward = tuple(operator for part in reversed(parts) for operator in part.backward)
    all_saved = sum(part.saved for part in parts)
    layer_input = Tensor((functions.own_tokens, training.model.width)).bytes
    needed = (
        parts[: functions.needed_by_backward] if training.is_compiled or functions.stops_recomputing_early else parts
    )
    recomputed: tuple[Operation, ...] = ()
    saved = all_saved
    made_again = 0
    if is_layer(kind) and layout.recompute == "full":
        recomputed = tuple(operator for part in needed for operator in part.forward)
        saved = layer_input
        made_again = all_saved - layer_input
    elif is_layer(kind) and layout.recompute == "selective":
        recomputed = tuple(operator for part in needed for operator in part.recomputed)
        saved = sum(part.kept for part in needed) + (layer_input if functions.keeps_layer_input else 0)
        made_again = sum(max(0, part.saved - part.kept) for part in parts)
    elif is_layer(kind) and layout.recompute == "offload":
        saved = all_saved // 2  # every other layer's go to the host, beside the computing
        made_again = 2 * all_saved  # one that is being fetched back, and one in use
    return Block(
        kind=kind,
        forward=functions.around_layer(forward, is_backward=False),
        recomputed=recomputed,
        backward=functions.around_layer(backward, is_backward=True),
        saved=saved,
        scratch=made_again + max(part.scratch for part in parts),
        parameters=functions.parameters,
        expert_parameters=functions.expert_parameters,
    )


def own_vocabulary(training: Training, layout: Layout) -> int:
    multiple = FRAMEWORKS[training.framework].functions.vocabulary_multiple
    return -(-training.model.vocabulary // (layout.tp * multiple)) * multiple


def _embedding(functions: Functions) -> None:
    training = functions.training
    width = training.model.width
    table = Tensor((own_vocabulary(training, functions.layout), width))
    x = Tensor((functions.tokens, width))
    functions.parameters += table.elements + (training.sequence * width if training.model.is_gpt2 else 0)

    forward = [op_spec("aten::index_select", [x], [x]), *functions.collective("reduce_scatter", x, groups.TENSOR)]
    backward = functions.collective("all_gather", x.shard(functions.layout.tp), groups.TENSOR)
    backward.append(op_spec("aten::embedding_dense_backward", [x], [table]))
    if functions.accumulates_gradients:
        main_grad = table.to("float32")
        backward.append(op_spec("aten::add_", [main_grad, table], [main_grad]))
    functions.add(forward, backward, scratch=table.bytes + x.bytes)


def _mtp_input(functions: Functions) -> None:
    """Join the hidden states with the next tokens' embeddings. A pipeline's last stage has its own copy of those."""
    model = functions.training.model
    _embedding(functions)
    if functions.layout.pp == 1:
        functions.parameters = 0
    else:
        functions.parameters //= model.mtp_layers  # all of these layers share it
    x = Tensor((functions.own_tokens, model.width))
    functions.norm(x)
    functions.norm(x)
    functions.rearrange(Tensor((functions.own_tokens, 2 * model.width)), also_forward=True)
    functions.linear(2 * model.width, model.width, "column")


def _layer(functions: Functions, experts: Experts | None, mixer: str) -> None:
    model = functions.training.model
    x = Tensor((functions.own_tokens, model.width))
    functions.norm(x)
    if mixer == "linear" and model.linear:
        _gated_delta_net(functions, model.linear)
    else:
        _attention(functions, mixer)
    if model.norms_per_layer == 4:
        functions.norm(x)
    functions.residual(x)

    if model.norms_per_layer > 1:
        functions.norm(x)
    if experts:
        _mixture_of_experts(functions, x, experts)
    else:
        _mlp(functions, model.hidden)
    if model.norms_per_layer == 4:
        functions.norm(x)
        functions.end_recomputation()
    functions.residual(x)


def _attention(functions: Functions, mixer: str) -> None:
    training = functions.training
    model = training.model
    heads = model.heads // functions.layout.tp
    if model.latent:
        _latent_projections(functions, model.latent)
    else:
        _projections(functions)
    functions.attention(_keys_per_query(training, mixer))
    functions.parameters += heads * model.has("sinks")
    if model.gates_attention:
        functions.gate(Tensor((functions.tokens, heads * model.value_size)))
    functions.linear(model.heads * model.value_size, model.width, "row", has_bias=model.has("output"))


def _keys_per_query(training: Training, mixer: str) -> int | None:
    """Return how many keys a query meets on average, or None if that is all before it in the sequence."""
    tokens = min(training.document_length or training.sequence, training.sequence)
    window = min(training.model.window, tokens)
    if mixer == "sliding":
        scores = window * (tokens - window / 2)
    elif mixer == "chunked":
        whole_chunks, rest = divmod(tokens, window)
        scores = (whole_chunks * window**2 + rest**2) / 2
    elif tokens < training.sequence:
        scores = tokens**2 / 2
    else:
        return None
    return max(1, round(scores / tokens))


def _projections(functions: Functions) -> None:
    training = functions.training
    model = training.model
    tp = functions.layout.tp
    query_heads = model.heads * (2 if model.gates_attention else 1)
    width = (query_heads + model.kv_heads) * model.head_size + model.kv_heads * model.value_size
    functions.linear(model.width, width, "column", has_bias=model.is_gpt2)
    if model.has_qkv_bias and not model.is_gpt2:  # its gradient comes with the weight's
        functions.parameters += width // tp
    functions.rearrange(Tensor((functions.tokens, width // tp)), also_forward=functions.is_eager and not model.is_gpt2)
    for heads in (model.heads, model.kv_heads):
        by_head = Tensor((functions.tokens, heads // tp, model.head_size))
        if model.normalises_all_heads_at_once:
            functions.norm(Tensor((functions.tokens, heads // tp * model.head_size)))
        elif model.normalises_heads:
            functions.norm(by_head)
        if not model.is_gpt2:
            functions.rotate(by_head)


def _gated_delta_net(functions: Functions, linear: LinearAttention) -> None:
    width = functions.training.model.width
    tp = functions.layout.tp
    keys = linear.key_heads * linear.key_size
    values = linear.value_heads * linear.value_size
    # The queries, keys and values, the output's gate, and each head's rates of decay and of writing.
    functions.linear(width, 2 * keys + 2 * values + 2 * linear.value_heads, "column")
    functions.convolution(Tensor((functions.tokens, (2 * keys + values) // tp)), linear.convolution)
    functions.parameters += 2 * linear.value_heads // tp
    functions.delta_rule(linear.value_heads // tp, linear.key_size, linear.value_size)
    functions.norm(Tensor((functions.tokens, linear.value_heads // tp, linear.value_size)))
    functions.gate(Tensor((functions.tokens, values // tp)))
    functions.linear(values, width, "row")


def _latent_projections(functions: Functions, latent: LatentAttention) -> None:
    """Add the projections of latent attention.

    DeepSeek compresses the queries, and the keys with the values, before it widens them to all heads.
    """
    model = functions.training.model
    heads = model.heads // functions.layout.tp
    if latent.query_rank:
        functions.linear(model.width, latent.query_rank, split=None)
        functions.norm(Tensor((functions.own_tokens, latent.query_rank)))
    functions.linear(latent.query_rank or model.width, model.heads * model.head_size, "column")

    compressed = latent.key_value_rank + latent.rotary_size
    functions.linear(model.width, compressed, split=None, shares_input=True)
    functions.norm(Tensor((functions.own_tokens, latent.key_value_rank)))
    key_and_value = model.head_size - latent.rotary_size + model.value_size
    functions.linear(latent.key_value_rank, model.heads * key_and_value, "column")

    functions.rotate(Tensor((functions.tokens, heads + 1, latent.rotary_size)))
    for size in (model.head_size, model.head_size, model.value_size):
        functions.rearrange(Tensor((functions.tokens, heads, size)), also_forward=True)


def _mlp(functions: Functions, hidden: int) -> None:
    model = functions.training.model
    has_bias = model.has("mlp")
    if not model.is_gated:
        functions.linear(model.width, hidden, "column", has_bias=has_bias)
    elif functions.fuses_gate:
        functions.linear(model.width, 2 * hidden, "column", has_bias=has_bias)
    else:
        functions.linear(model.width, hidden, "column", has_bias=has_bias, lends_input=True)
        functions.linear(model.width, hidden, "column", shares_input=True, has_bias=has_bias)
    functions.activation(Tensor((functions.tokens, hidden // functions.layout.tp)))
    functions.end_recomputation()
    functions.linear(hidden, model.width, "row", has_bias=has_bias)


def _mixture_of_experts(functions: Functions, x: Tensor, experts: Experts) -> None:
    tokens, width = x.shape
    routed = Tensor((tokens * experts.per_token, width))
    hidden = Tensor((routed.shape[0], experts.hidden))
    own_experts = experts.total // functions.layout.ep
    functions.route(x, experts.total, routed)
    if functions.fuses_gate:
        functions.grouped_linear(routed, 2 * experts.hidden, own_experts)
    else:
        functions.grouped_linear(routed, experts.hidden, own_experts)
        functions.grouped_linear(routed, experts.hidden, own_experts, shares_input=True)
    model = functions.training.model
    if model.has("experts"):
        functions.expert_bias(Tensor((routed.shape[0], 2 * experts.hidden)), is_fused=True)
    functions.activation(hidden)
    functions.grouped_linear(hidden, width, own_experts)
    if model.has("experts"):
        functions.expert_bias(routed, is_fused=functions.training.is_compiled)
    functions.combine(routed, x)
    functions.parameters += experts.total * model.has("router") + width * model.has("shared_gate")
    functions.expert_parameters += own_experts * (2 * experts.hidden + width) * model.has("experts")
    if experts.shared_hidden:
        _mlp(functions, experts.shared_hidden)
        functions.residual(x)


def _head(functions: Functions, has_own_weights: bool) -> None:
    training = functions.training
    layout = functions.layout
    model = training.model
    logits = Tensor((functions.tokens, own_vocabulary(training, layout)))
    weight = Tensor((model.width, logits.shape[1]))
    functions.norm(Tensor((functions.own_tokens, model.width)))
    functions.linear(model.width, logits.shape[1] * layout.tp, "column", dtype="bfloat16")
    if (model.is_tied and layout.pp == 1) or not has_own_weights:
        functions.parameters -= weight.elements
    functions.parameters += logits.shape[1] * (model.has("head") and has_own_weights)

    per_token = Tensor((functions.tokens,), "float32")
    across_vocabulary = 2 * functions.collective("all_reduce", per_token, groups.TENSOR)  # the maximum, and the sum
    functions.loss(logits, weight, across_vocabulary)
