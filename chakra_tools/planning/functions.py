"""The parts that a transformer is made of, each with its forward and backward operators and what it keeps between them.

Each module in frameworks/ has a subclass, which fills in what its framework does differently.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from chakra_tools.hardware.op_spec import OpSpec, op_spec
from chakra_tools.hardware.tensors import Tensor
from chakra_tools.planning import groups
from chakra_tools.planning.layout import Layout, Training
from chakra_tools.planning.operators import Collective, Operation, fused_attention, grouped_matmul, matmul, stored_bytes
from chakra_tools.predict.program.float8 import Float8Recipe

_DELTA_CHUNK = 64


class Function(NamedTuple):
    """As a torch.autograd.Function. Sizes are bytes."""

    forward: tuple[Operation, ...]
    backward: tuple[Operation, ...]
    saved: int
    scratch: int  # that its backward holds for a moment
    # Under selective recomputation:
    recomputed: tuple[Operation, ...]
    kept: int


def _with_tokens(tensors: list[Tensor], tokens: int) -> list[Tensor]:
    return [Tensor((*tensor.shape[:2], tokens, tensor.shape[3])) for tensor in tensors]


class Functions(ABC):
    """Collects the functions of one block, for one microbatch on one rank."""

    fused_prefix: str  # of the names of its fused kernels
    recipes: ClassVar[dict[str, Float8Recipe]]  # by the job's dtype
    vocabulary_multiple: int  # to which each rank's part is padded
    score_dtype: str  # of a router's scores, and of those of unfused attention
    fuses_mask: bool  # with unfused attention's softmax
    fuses_gate: bool  # with the MLP's other first matmul
    accumulates_gradients: bool  # its matmuls add each weight's gradient to a float32 one
    keeps_layer_input: bool  # under selective recomputation, beside what the functions keep
    stops_recomputing_early = False  # once backward has all that it needs; a compiled layer always does

    def __init__(self, training: Training, layout: Layout) -> None:
        self.all: list[Function] = []
        self.needed_by_backward: int | None = None
        self.parameters = 0
        self.expert_parameters = 0
        self.training = training
        self.layout = layout
        self.tokens = layout.microbatch * training.sequence // layout.cp
        self.own_tokens = self.tokens // layout.tp  # between a layer's matmuls, by sequence parallelism
        self.is_eager = self.runs_eagerly(training)

    @property
    def recipe(self) -> Float8Recipe:
        return self.recipes.get(self.training.dtype) or self.recipes["float8"]

    @classmethod
    def runs_eagerly(cls, training: Training) -> bool:
        """Tell whether the job runs PyTorch's operators one by one, with no fused kernels."""
        return False

    @abstractmethod
    def add(
        self, forward: Sequence[Operation], backward: Sequence[Operation], saved: int = 0, scratch: int = 0
    ) -> None:
        """Append a function, which selective recomputation treats in the framework's usual way."""

    @abstractmethod
    def loss(self, logits: Tensor, weight: Tensor, across_vocabulary: list[Operation]) -> None:
        """Append the loss. It follows the head, and needs those collectives if the vocabulary is split."""

    @abstractmethod
    def _column_backward(
        self, x: Tensor, of_input: OpSpec, of_weight: OpSpec, is_summed: bool
    ) -> tuple[list[Operation], int]:
        """Return the backward of a linear map that gathered `x`, and over how many ranks the saved `x` is split.

        The gradient of `x` is in bfloat16, whatever the type in which `x` was sent. It `is_summed` with another's
        if the next linear map shares the input.
        """

    def context_exchange(self) -> str:
        """Return how context parallelism moves its data, by Megatron's names: "a2a", "p2p" or "all_gather"."""
        return "all_gather"

    def _reordered(self, whole: Tensor) -> list[Operation]:
        """Return what moves the tokens to or from the first dimension, which is the one that collectives cut."""
        return []

    @abstractmethod
    def _after_all_to_all(self, routed: Tensor, sort: OpSpec) -> None:
        """Decide what selective recomputation does with the exchange of tokens that was just added."""

    @abstractmethod
    def _after_linear(self, y: Tensor, product: OpSpec, is_scattered: bool) -> None:
        """Decide what selective recomputation does with the linear map that was just added."""

    @abstractmethod
    def _after_attention(self, output: Tensor, saved: int) -> None:
        """Decide what selective recomputation does with the attention that was just added."""

    def _after_cheap_function(self) -> None:  # noqa: B027
        """Decide what selective recomputation does with the norm or the activation that was just added."""

    def around_layer(self, operators: tuple[Operation, ...], is_backward: bool) -> tuple[Operation, ...]:
        """Return a block's forward or backward operators, with the collectives that run beside all of them."""
        return operators

    def end_recomputation(self) -> None:
        """Mark the last function so far whose result backward needs. The compiler recomputes none after it."""
        self.needed_by_backward = len(self.all)

    def fused(self, name: str, reads: list[Tensor], writes: list[Tensor]) -> OpSpec:
        return op_spec(self.fused_prefix + name, reads, writes)

    def collective(self, kind: str, tensor: Tensor, purpose: str, overlaps: bool = False) -> list[Operation]:
        """Return no operator for a group of one."""
        return [Collective(kind, tensor, purpose, overlaps)] if groups.size_of(self.layout, purpose) > 1 else []

    def norm(self, x: Tensor) -> None:
        kind = self.training.model.kind_of_norm
        is_layer_norm = kind != "rms"
        self.parameters += x.shape[-1] * {"layer": 2, "layer_without_weights": 0}.get(kind, 1)
        if self.is_eager:
            name = "aten::native_layer_norm" if is_layer_norm else "aten::_fused_rms_norm"
            forward = op_spec(name, [x], [x])
            backward = op_spec(f"{name}_backward", [x, x], [x])
        else:
            name = "layer_norm" if is_layer_norm else "rms_norm"
            forward = self.fused(name, [x], [x])
            backward = self.fused(f"{name}_backward", [x, x], [x])
        self.add([forward], [backward], saved=x.bytes, scratch=2 * x.bytes)
        self._after_cheap_function()

    def residual(self, x: Tensor) -> None:
        """Add a branch's result to the stream. Backward adds the two gradients of the branch's input."""
        addition = op_spec("aten::add", [x, x], [x])
        if not self.training.model.dropout:
            self.add([addition], [addition])
            return
        mask = x.to("bool")
        forward = [self.fused("dropout_add", [x, x], [x, mask])]
        if self.is_eager:
            forward = [op_spec("aten::native_dropout", [x], [x, mask]), addition]
        self.add(forward, [op_spec("aten::native_dropout_backward", [x, mask], [x]), addition], saved=mask.bytes)

    def linear(
        self,
        inputs: int,
        outputs: int,
        split: str | None,
        shares_input: bool = False,
        dtype: str = "",
        has_bias: bool = False,
        lends_input: bool = False,
    ) -> None:
        """Add a linear map. `split` is how tensor parallelism cuts the weight: by "column", by "row", or not at all."""
        tp = self.layout.tp
        tokens = self.tokens if split else self.own_tokens
        x = Tensor((tokens, inputs // tp if split == "row" else inputs))
        y = Tensor((tokens, -(-outputs // tp) if split == "column" else outputs))
        dtype = dtype or self.training.operand_dtype
        weight = Tensor((x.shape[1], y.shape[1]), dtype)
        self.parameters += weight.elements

        product = matmul(x.to(dtype), weight)
        input_gradient = matmul(y.to(dtype), weight.transposed())
        weight_gradient = matmul(y.to(dtype).transposed(), x.to(dtype), accumulates=self.accumulates_gradients)
        before = [] if shares_input else self._to_float8(x, dtype)
        before += self._weight_to_float8(weight)
        before_backward = self._to_float8(y, dtype)
        if has_bias:
            bias = Tensor(y.shape[1:])
            self.parameters += bias.elements
            before_backward.append(op_spec("aten::sum", [y], [bias]))
        is_narrow = dtype != "bfloat16"
        sent = "float8" if is_narrow and self.recipe.gathers_narrow else "bfloat16"

        overlaps = self.training.overlaps_tp
        saved = 0 if shares_input else stored_bytes(x.to(dtype))
        scatter: list[Operation] = []
        if split == "column" and not shares_input:
            forward = [*before, *self._gathered(x.to(sent)), product]
            gradients, sharing_ranks = self._column_backward(x.to(sent), input_gradient, weight_gradient, lends_input)
            backward = [*before_backward, *gradients]
            saved //= sharing_ranks
        elif split == "row":
            scatter = self.collective("reduce_scatter", y, groups.TENSOR, overlaps)
            forward = [*before, *self._scattered(product, scatter, y)]
            backward = [*before_backward, *self._gathered(y.to(sent)), input_gradient, weight_gradient]
        else:
            forward = [*before, product]
            backward = [*before_backward, input_gradient, weight_gradient]
        if is_narrow and self.recipe.rescales_gradients:
            backward += [self.fused("rescale", [result], [result]) for result in (x, weight.to("bfloat16"))]
        if shares_input and self.is_eager:
            backward.append(op_spec("aten::add", [x, x], [x]))
        self.add(forward, backward, saved, scratch=2 * x.bytes + y.bytes)
        self._after_linear(y, product, is_scattered=bool(scatter))

    def _gathered(self, whole: Tensor) -> list[Operation]:
        overlaps = self.training.overlaps_tp
        gather = self.collective("all_gather", whole.shard(self.layout.tp), groups.TENSOR, overlaps)
        return [*gather, *self._reordered(whole)]

    def _scattered(self, product: Operation, scatter: list[Operation], whole: Tensor) -> list[Operation]:
        """Return a product together with the reduce-scatter of its result.

        An overlapped reduce-scatter sends each part of the product as soon as that is ready, and sums them afterwards.
        """
        if any(isinstance(each, Collective) and each.overlaps for each in scatter):
            return [*scatter, product, self.fused("sum", [whole], [whole.shard(self.layout.tp)])]
        return [product, *self._reordered(whole), *scatter]

    def _to_float8(self, tensor: Tensor, dtype: str) -> list[Operation]:
        """Return what casts a tensor in both of its layouts, if that is the type."""
        return [] if dtype == "bfloat16" else [*self.recipe.casts(tensor)]

    def _weight_to_float8(self, weight: Tensor) -> list[Operation]:
        """Return what casts a weight before each use."""
        return [] if self.recipe.keeps_weights else self._to_float8(weight.to("bfloat16"), weight.dtype)

    def activation(self, hidden: Tensor) -> None:
        h = hidden
        if not self.training.model.is_gated:
            forward = [op_spec("aten::gelu", [h], [h])]
            backward = [op_spec("aten::gelu_backward", [h, h], [h])]
            self.add(forward, backward, saved=h.bytes, scratch=2 * h.bytes)
        elif self.is_eager:
            product = op_spec("aten::mul", [h, h], [h])
            forward = [op_spec("aten::silu", [h], [h]), product]
            backward = [product, product, op_spec("aten::silu_backward", [h, h], [h])]
            self.add(forward, backward, saved=3 * h.bytes, scratch=3 * h.bytes)
        else:
            fused_forward = self.fused("swiglu", [h, h], [h])
            fused_backward = self.fused("swiglu_backward", [h, h, h], [h, h])
            self.add([fused_forward], [fused_backward], saved=2 * h.bytes, scratch=3 * h.bytes)
        self._after_cheap_function()

    def gate(self, x: Tensor) -> None:
        """Multiply by a function of another tensor of the same size."""
        self.add(
            [self.fused("gate", [x, x], [x])],
            [self.fused("gate_backward", [x, x, x], [x, x])],
            2 * x.bytes,
            3 * x.bytes,
        )

    def convolution(self, x: Tensor, width: int) -> None:
        """Mix each channel over the last few tokens."""
        self.parameters += x.shape[-1] * width
        self.add(
            [self.fused("mix_tokens", [x], [x])], [self.fused("mix_tokens_backward", [x, x], [x])], x.bytes, 2 * x.bytes
        )

    def delta_rule(self, heads: int, key_size: int, value_size: int) -> None:
        """Add the gated delta rule in chunks of 64 tokens (Yang et al., arXiv 2412.06464), as batched matmuls.

        Backward makes the chunks' states again, and has two products for each of forward's.
        """
        chunks = heads * max(1, self.tokens // _DELTA_CHUNK)
        keys, values, square = (Tensor((chunks, _DELTA_CHUNK, size)) for size in (key_size, value_size, _DELTA_CHUNK))
        state = Tensor((chunks, key_size, value_size))
        to_states = [matmul(square, keys), matmul(square, values), matmul(keys.transposed(), values)]
        forward = [matmul(keys, keys.transposed()), *to_states, matmul(keys, state), matmul(square, values)]
        saved = 2 * keys.bytes + values.bytes + square.bytes
        self.add(forward, [*to_states, *forward, *forward], saved, scratch=2 * state.bytes + saved)

    def rotate(self, x: Tensor) -> None:
        if not self.is_eager:
            self.add([self.fused("rope", [x], [x])], [self.fused("rope_backward", [x], [x])])
            return
        wide = x.to("float32")
        as_complex = [
            op_spec("aten::_to_copy", [x], [wide]),
            op_spec("aten::mul", [wide], [wide]),
            op_spec("aten::_to_copy", [wide], [x]),
        ]
        self.add(as_complex, as_complex, scratch=2 * wide.bytes)

    def rearrange(self, x: Tensor, also_forward: bool) -> None:
        """Split a tensor, or join several. Backward has to copy, even where forward can do with views."""
        copy = op_spec("aten::cat", [x], [x])
        self.add([copy] if also_forward else [], [copy], scratch=x.bytes)

    def attention(self, keys_in_window: int | None = None) -> None:
        """Add causal attention. With a window, a query meets that many keys on average."""
        model = self.training.model
        layout = self.layout
        sequence = self.training.sequence
        heads = model.heads // layout.tp
        kv_heads = model.kv_heads // layout.tp
        queries = keys = sequence
        is_causal = True
        exchange = self.context_exchange() if layout.cp > 1 else ""
        by_all_to_all = exchange == "a2a"
        if by_all_to_all:
            heads //= layout.cp
            kv_heads //= layout.cp
        elif layout.cp > 1:
            # Each rank has an early and a late part of the queries, so that they meet half of the keys on average.
            queries //= layout.cp
            keys //= 2
            is_causal = False
        query = Tensor((layout.microbatch, heads, queries, model.head_size))
        key = Tensor((layout.microbatch, kv_heads, keys, model.head_size))
        value = Tensor((layout.microbatch, kv_heads, keys, model.value_size))
        output = Tensor((layout.microbatch, heads, queries, model.value_size))

        held = [key, value]
        if by_all_to_all:
            for tensor in (query, key, value):
                self._swap_heads_and_tokens(tensor)
        elif exchange == "p2p":
            held = _with_tokens(held, queries)
        elif exchange == "all_gather":
            held = _with_tokens(held, sequence)
            for tensor in held:
                self._gather_tokens(tensor)
        saved = query.bytes + sum(tensor.bytes for tensor in held)

        if self.training.attention == "math":
            self._unfused_attention(query, key, value, saved)
        elif exchange == "p2p":
            self._ring_attention(query, held, keys_in_window or keys, saved)
        else:
            if keys_in_window:  # the kernel skips the rest, so it works as on so many keys with no mask
                key, value = _with_tokens([key, value], keys_in_window)
                is_causal = False
            forward, backward = fused_attention(self.training.attention, query, key, value, is_causal)
            self.add([forward], [backward], saved, scratch=2 * saved)
        self._after_attention(output, saved)
        if by_all_to_all:
            self._swap_heads_and_tokens(output, saved=output.bytes)

    def _ring_attention(self, query: Tensor, held: list[Tensor], keys_per_query: int, saved: int) -> None:
        """Add ring attention: one step for each rank's keys and values, which arrive during the step before.

        Forward merges each step's output. Backward adds up the gradients, and sends those of the keys and values round
        too. A whole round moves what an all-gather or a reduce-scatter does, and is timed as one.
        """
        ranks = self.layout.cp
        key, value = _with_tokens(held, max(1, keys_per_query // ranks))
        forward, backward = fused_attention(self.training.attention, query, key, value, is_causal=False)
        output = forward.outputs[0]
        own = Tensor((sum(tensor.elements for tensor in held),))
        merge = self.fused("merge_outputs", [output, output], [output])
        add_up = self.fused("add_gradients", [query, query, own, own], [query, own])
        passing = Collective("all_gather", own, groups.CONTEXT, overlaps=True, span=2 * (ranks - 1))
        returning = passing._replace(kind="reduce_scatter", tensor=Tensor((ranks * own.elements,)))
        scratch = 2 * saved + 4 * own.bytes  # two buffers, each with a step's keys and values and their gradients
        self.add(
            [passing, *[forward, merge] * ranks], [passing, returning, *[backward, add_up] * ranks], saved, scratch
        )

    def _swap_heads_and_tokens(self, tensor: Tensor, saved: int = 0) -> None:
        reorder = op_spec("aten::copy_", [tensor], [tensor])
        swap = [reorder, *self.collective("all_to_all", tensor, groups.CONTEXT), reorder]
        self.add(swap, swap, saved, scratch=2 * tensor.bytes)

    def _gather_tokens(self, whole: Tensor) -> None:
        part = Tensor((whole.elements // self.layout.cp,))
        reorder = op_spec("aten::cat", [whole], [whole])
        forward = [*self.collective("all_gather", part, groups.CONTEXT), reorder]
        self.add(forward, [reorder, *self.collective("reduce_scatter", whole, groups.CONTEXT)], scratch=2 * whole.bytes)

    def _unfused_attention(self, query: Tensor, key: Tensor, value: Tensor, saved: int) -> None:
        dtype = self.score_dtype
        batch, heads, queries, head_size = query.shape
        keys = self.training.sequence
        q = Tensor((batch * heads, queries, head_size), dtype)
        k = Tensor((batch * heads, keys, key.shape[-1]), dtype)
        v = Tensor((batch * heads, keys, value.shape[-1]), dtype)
        scores = Tensor((batch * heads, queries, keys), dtype)
        output = Tensor((batch * heads, queries, value.shape[-1]), dtype)

        forward = [matmul(q, k.transposed())]
        if not self.fuses_mask:
            forward.append(op_spec("aten::add", [scores], [scores]))
        forward.append(op_spec("aten::_softmax", [scores], [scores]))
        backward = [matmul(output, v.transposed()), matmul(scores.transposed(), output)]
        saved += scores.bytes
        if self.training.model.dropout:
            mask = scores.to("bool")
            forward.append(op_spec("aten::native_dropout", [scores], [scores, mask]))
            backward.append(op_spec("aten::native_dropout_backward", [scores, mask], [scores]))
            saved += scores.bytes + mask.bytes
        forward += [matmul(scores, v), op_spec("aten::copy_", [output], [output], is_strided=True)]
        backward.append(op_spec("aten::_softmax_backward_data", [scores, scores], [scores]))
        backward += [matmul(scores, k), matmul(scores.transposed(), q)]
        self.add(forward, backward, saved, scratch=2 * scores.bytes)

    def route(self, x: Tensor, experts: int, routed: Tensor) -> None:
        """Score the experts, sort the tokens by expert, and send each to its experts' ranks. All get as many."""
        dtype = self.score_dtype
        weight = Tensor((x.shape[1], experts), dtype)
        scores = Tensor((x.shape[0], experts), dtype)
        self.parameters += weight.elements
        choose = [op_spec(name, [scores], [scores]) for name in ("aten::_softmax", "aten::topk", "aten::sort")]
        gradients = [matmul(scores, weight.transposed()), matmul(scores.transposed(), x.to(dtype))]
        backward = [op_spec("aten::_softmax_backward_data", [scores, scores], [scores]), *gradients]
        self.add([matmul(x.to(dtype), weight), *choose], backward, saved=x.to(dtype).bytes)

        self.add([self.fused("permute", [routed], [routed])], [self.fused("permute_backward", [routed], [x])])
        self._to_other_experts(routed)

    def _to_other_experts(self, routed: Tensor) -> None:
        """Add the all-to-all of routed tokens. They arrive sorted by their sender, and are sorted again by expert."""
        if collective := self.collective("all_to_all", routed, groups.EXPERT):
            sort = self.fused("sort_chunks", [routed], [routed])
            self.add([*collective, sort], [sort, *collective], scratch=3 * routed.bytes)
            self._after_all_to_all(routed, sort)

    def grouped_linear(self, x: Tensor, outputs: int, experts: int, shares_input: bool = False) -> None:
        dtype = self.training.operand_dtype
        weight = Tensor((experts, x.shape[1], outputs), dtype)
        y = Tensor((x.shape[0], outputs))
        gradient = weight.to("float32" if self.accumulates_gradients else "bfloat16")
        self.expert_parameters += weight.elements
        casts = [*([] if shares_input else self._to_float8(x, dtype)), *self._weight_to_float8(weight)]
        backward = [
            *self._to_float8(y, dtype),
            grouped_matmul(y.to(dtype), weight.transposed(), x),
            grouped_matmul(x.to(dtype).transposed(), y.to(dtype), gradient),
        ]
        saved = 0 if shares_input else stored_bytes(x.to(dtype))
        self.add([*casts, grouped_matmul(x.to(dtype), weight, y)], backward, saved, scratch=x.bytes + y.bytes)

    def expert_bias(self, y: Tensor, is_fused: bool) -> None:
        """Add each expert's bias to its tokens. Unfused, it is weighted and added expert by expert, and then joined."""
        reduce = op_spec("aten::sum", [y], [])
        if is_fused:
            self.add([], [reduce])
            return
        weigh = op_spec("aten::mul", [], [y])
        join = op_spec("aten::cat", [y], [y])
        product = op_spec("aten::mul", [y], [y], is_strided=True)
        self.add([weigh, op_spec("aten::add", [y, y], [y]), join], [product, reduce, product, reduce, join])

    def combine(self, routed: Tensor, x: Tensor) -> None:
        """Bring the experts' results back, and add them up with their weights."""
        self._to_other_experts(routed)
        if not self.is_eager:
            forward = [self.fused("unpermute", [routed], [x])]
            backward = [self.fused("unpermute_backward", [x, routed], [routed])]
            self.add(forward, backward, saved=routed.bytes, scratch=routed.bytes)
            return
        wide = routed.to("float32")
        widen = op_spec("aten::_to_copy", [routed], [wide])
        weigh = op_spec("aten::mul", [wide], [wide], is_strided=True)
        narrow = op_spec("aten::_to_copy", [wide], [routed])
        weights_gradient = [op_spec("aten::mul", [wide, wide], [wide]), op_spec("aten::sum", [wide], [])]
        forward = [widen, weigh, narrow, op_spec("aten::scatter_add", [routed, x], [x])]
        backward = [op_spec("aten::gather", [routed], [routed]), widen, weigh, *weights_gradient, narrow]
        self.add(forward, backward, saved=wide.bytes, scratch=3 * wide.bytes)
