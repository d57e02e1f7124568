"""Change a step's precision: float32 arithmetic to bfloat16, as autocast does, or 16-bit linear layers to float8."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count, islice

from chakra_tools.hardware.attention_backends import attention_named, default_order
from chakra_tools.hardware.op_spec import OpSpec, op_spec
from chakra_tools.hardware.operator_cost import arithmetic_of
from chakra_tools.hardware.profiler import IDLE_OPERATORS
from chakra_tools.hardware.tensors import Tensor
from chakra_tools.job.kinds import LAUNCH, STALL, STREAM_WAIT, TRANSFER_KINDS
from chakra_tools.notes import Notes
from chakra_tools.predict.model.fused_attention import fuse_attention
from chakra_tools.predict.model.parameters import (
    calls_on_activations,
    layout_free,
    parameter_shapes,
    storages_of_weights,
    weight_of,
)
from chakra_tools.predict.model.retiming import Elementwise, Retimer, operator_with_the_cost
from chakra_tools.predict.program.float8 import LAYOUTS, Float8Recipe
from chakra_tools.predict.program.program import FUSED, Call, Link, Op, Program, last_kernel, main_stream, ops_of

_FIRST_NEW_STORAGE = 1 << 40
_KNOWN_OPERATORS = ("aten::", "c10d::", "_c10d_functional::", FUSED)
CAST = "aten::_to_copy"

_VIEWS = IDLE_OPERATORS | {"aten::reshape"}
_HALVES = ("bfloat16", "float16")
_FLOAT8_MULTIPLE = 16  # of the sides of a matrix that _scaled_mm takes

# From the list of "CUDA Ops that can autocast to float32" in PyTorch's documentation, with their backward operators.
_STAYS_WIDE = re.compile(
    r"(layer|group|rms)_norm|(?<!log)_softmax|::softmax|nll_loss|mse_loss|l1_loss|kl_div|binary_cross_entropy"
    r"|::(pow|exp|expm1|log|log1p|log2|rsqrt|reciprocal|cumsum|prod|softplus|norm|linalg_vector_norm)(_backward)?$"
)
_STARTS_A_SPLIT_LOSS = ("aten::amax", "aten::max")  # DTensor and Megatron first widen the logits for good
_FUSED_BYTES = 0.6  # of a compiled kernel's bytes stay: most of its tensors are halved, and the residual is not


def arithmetic_dtypes(programs: Iterable[Program]) -> Counter[str]:
    """Return the time of matmuls, convolutions and attention by their type.

    Attention in float8 is left out, since a server may keep only its cache in that type.
    """
    times: Counter[str] = Counter()
    for program in programs:
        for kernel in ops_of(program.calls):
            dtype = dtype_of(kernel) if kernel.kernel else None
            if dtype and kernel.kernel and (dtype, kernel.kernel.family) != ("float8", "attention"):
                times["float32" if dtype == "tf32" else dtype] += round(kernel.work)
    return times


def float8_share(programs: Iterable[Program]) -> float:
    """Return the share of the matmuls' time that is in float8."""
    matmuls = [op for program in programs for op in ops_of(program.calls) if op.kernel and op.kernel.family == "matmul"]
    return sum(op.work for op in matmuls if dtype_of(op) == "float8") / max(1.0, sum(op.work for op in matmuls))


def dtype_of(kernel: Op) -> str | None:
    """Return None for all but a kernel that multiplies."""
    if not kernel.computes or kernel.kernel is None:
        return None
    arithmetic = arithmetic_of(kernel.name, kernel.kernel.family, kernel.kernel.dtype)
    return arithmetic.dtype if arithmetic else None


def key_of(tensor: Tensor) -> int:
    """Return what identifies a tensor: its storage, or where a trace has none, its size."""
    return tensor.storage or -tensor.elements


class Caster:
    """Goes through a step's calls, rewrites their tensors, and puts casts between them."""

    def __init__(self, program: Program, retimer: Retimer, notes: Notes) -> None:
        self._program = program
        self._retimer = retimer
        self._notes = notes
        self._elementwise = Elementwise(program, retimer)
        self._new_storages = count(_FIRST_NEW_STORAGE)
        self._copies: dict[int, int] = {}  # by key: the storage of its cast, which backward uses again
        self._calls: list[Call] = []
        self._stream = main_stream(program.calls)

    def run(self) -> None:
        on_activations = set(calls_on_activations(self._program.calls))
        for call in self._program.calls:
            if call in on_activations and call.head.name.startswith(_KNOWN_OPERATORS):
                self._change(call)
            else:
                self._leave(call)
        self._program.calls = self._calls

    def _change(self, call: Call) -> None:
        raise NotImplementedError

    def _leave(self, call: Call) -> None:
        self._calls.append(call)
        if any(dtype_of(kernel) in ("float32", "tf32") for kernel in call.ops) and call.phase != "optimizer":
            text = (
                "matmuls, convolutions and attentions of operators that autocast does not know, which keep their type"
            )
            self._notes.count("left out", "dtype_kept", text)

    def _add_before(self, call: Call, spec: OpSpec) -> None:
        """Add an elementwise call in front of this one. It takes over what the call's kernels waited for."""
        kernels = [op for op in call.ops if not op.on_host]
        stream = next((kernel for kernel in kernels if kernel.computes), None)
        if call.comm_ops() and (stream := last_kernel(self._calls, self._stream)):
            added = self._elementwise.call(spec, call, stream)
            kernels[0].links += (Link(added.ops[-1], STREAM_WAIT),)
            self._calls.append(added)
            return
        if stream is None:
            return
        added = self._elementwise.call(spec, call, stream)
        first = kernels[0]
        waits = tuple(link for link in first.links if link.kind != LAUNCH and link.source not in call.ops)
        if first.role != STALL and first.lane == stream.lane:
            first.links = tuple(link for link in first.links if link not in waits)
        added.ops[-1].links += waits
        self._calls.append(added)

    def _cast_before(self, call: Call, source: Tensor, result: Tensor) -> None:
        result = result.stored_in(next(self._new_storages) if source.storage else 0)
        self._add_before(call, op_spec(CAST, [source], [result]))
        self._copies[key_of(source)] = result.storage

    def _forget(self, outputs: Sequence[Tensor]) -> None:
        for output in outputs:
            self._copies.pop(key_of(output), None)

    def _run_in(self, call: Call, specs: dict[Op, OpSpec], dtype: str) -> None:
        """Give the call's ops their new operators, and its arithmetic the new type."""
        others = Call([], call.phase)
        for op in call.ops:
            owner = operator_with_the_cost(op.parent)
            if dtype_of(op) and owner and owner.spec:
                name = self._kernel_name(op, owner, dtype)
                self._retimer.change_arithmetic(op, owner, specs.get(owner, owner.spec), dtype, name)
            else:
                others.ops.append(op)
        self._retimer.change_operators(self._program, [others], specs)

    def _kernel_name(self, kernel: Op, owner: Op, dtype: str) -> str:
        assert kernel.kernel
        name = owner.name.rpartition("::")[2]
        if kernel.kernel.family == "attention":  # in 16 bits, PyTorch has faster backends
            backend = default_order(self._retimer.kernels.gpu.capability)[0]
            name = f"{backend}_attention{'_backward' if attention_named(kernel.name).is_backward else ''}"
        return f"{name} ({dtype})"


def to_float8(program: Program, recipe: Float8Recipe, retimer: Retimer, notes: Notes) -> None:
    caster = _Float8(program, recipe, retimer, notes)
    caster.run()
    kept = sum(weight.elements for weight in caster.kept_weights)
    program.weight_copies += recipe.kept_bytes(kept, program.is_training)
    notes.say("inferred", "float8_recipe", f"the recipe for float8 is {recipe.description}")


class _Float8(Caster):
    """As in today's recipes, the layers' linear maps multiply in float8. The head and all else stay in 16 bits.

    Each operand is cast once. In training that gives both of the layouts that its two products need.
    """

    def __init__(self, program: Program, recipe: Float8Recipe, retimer: Retimer, notes: Notes) -> None:
        super().__init__(program, retimer, notes)
        self.kept_weights: set[Tensor] = set()  # that stay narrow, and so are not cast for each use
        self._is_training = program.is_training
        self._kept_keys: set[int] = set()
        self._recipe = recipe
        self._vocabulary = _side_of_the_head(program.calls)

    def _change(self, call: Call) -> None:
        factors = _factors_of(call)
        sides = {side for factor in factors for side in factor.shape[-2:]}
        fits = bool(sides) and self._vocabulary not in sides and not any(side % _FLOAT8_MULTIPLE for side in sides)
        if fits and any(dtype_of(kernel) in _HALVES for kernel in call.ops):
            self._change_product(call, factors)
        elif any(map(dtype_of, call.ops)):
            text = "attentions, convolutions, and matmuls of the head or of odd shapes, which stay in 16 bits"
            self._notes.count("inferred", "float8_kept", text)
        if self._is_training and call.head.name not in _VIEWS:  # backward uses a cast again, also through a view
            self._forget(call.head.outputs)
        self._calls.append(call)

    def _leave(self, call: Call) -> None:
        self._calls.append(call)
        if any(dtype_of(kernel) in _HALVES for kernel in call.ops) and call.phase != "optimizer":
            text = "matmuls, convolutions and attentions of operators that are not PyTorch's own, which stay in 16 bits"
            self._notes.count("left out", "float8_unknown", text)

    def _change_product(self, call: Call, factors: Sequence[Tensor]) -> None:
        if self._recipe.keeps_weights and call.phase != "backward":
            self.kept_weights.add(factors[1]._replace(argument=0))
            self._kept_keys.add(key_of(factors[1]))
        storages = {}
        for factor in factors:
            key = key_of(factor)
            if key in self._kept_keys and (call.phase == "backward" or factor is factors[1]):
                storages[key] = factor.storage
            elif call.phase != "backward" or key not in self._copies:
                layouts = list(islice(self._new_storages, LAYOUTS if self._is_training else 1))
                for spec in self._recipe.casts(factor, layouts):
                    self._add_before(call, spec)
                storages[key] = layouts[0]
                self._copies[key] = layouts[-1]
            else:
                storages[key] = self._copies[key]

        specs = {}
        for op in call.ops:
            if op.spec:
                inputs = [
                    item.to("float8").stored_in(storages[key_of(item)]) if key_of(item) in storages else item
                    for item in op.inputs
                ]
                specs[op] = op.spec.with_tensors(inputs, op.outputs)
        self._run_in(call, specs, "float8")


def _factors_of(call: Call) -> list[Tensor]:
    products = [op for op in call.ops if op.name in ("aten::mm", "aten::addmm", "aten::_grouped_mm")]
    if len(products) != 1:
        return []
    matrices = [tensor for tensor in products[0].inputs if len(tensor.shape) > 1]
    return matrices[-2:] if len(matrices) > 1 else []


def _side_of_the_head(calls: list[Call]) -> int | None:
    """Return the width of forward's last product, if no earlier layer has that width."""
    forward = [factors for call in calls if call.phase == "forward" and (factors := _factors_of(call))]
    if not forward:
        return None
    head = forward[-1][1].shape
    others = {side for factors in forward if factors[1].shape != head for factor in factors for side in factor.shape}
    is_rare = 2 * sum(factors[1].shape == head for factors in forward) < len(forward)
    return head[-1] if is_rare and head[-1] not in others else None


def to_bfloat16(program: Program, retimer: Retimer, notes: Notes) -> None:
    fuse_attention(program, retimer, notes)
    _Autocast(program, retimer, notes).run()


class _Autocast(Caster):
    """Weights stay in float32. An operator's result is narrow if it multiplies, or if all that it reads is."""

    def __init__(self, program: Program, retimer: Retimer, notes: Notes) -> None:
        super().__init__(program, retimer, notes)
        self._parameters = parameter_shapes(program.calls)
        self._weights = storages_of_weights(program.calls)
        self._is_narrow: dict[int, bool] = {}  # by key
        self._input_was_cast: dict[object, bool] = {}  # by the weight that it met in forward
        self._exchanged: list[int] = []  # the sizes of narrow tensors whose collectives' results are yet to be seen
        self._scattered: list[bool] = []  # for each of forward's reduce-scatters: whether it was narrow
        self._fused_user: dict[int, Call] = {}  # by key: the compiled kernel that had it last
        self._has_opaque_kernels = program.has_opaque_kernels()
        self._gradients: set[int] = set()  # storages
        self._group_sizes = {group.name: group.size for group in program.info.groups}

    def _change(self, call: Call) -> None:
        inputs, outputs = (
            [tensor for tensor in side if _is_float32(tensor)] for side in (call.head.inputs, call.head.outputs)
        )
        if call.head.spec and not call.head.spec.has_outputs:
            outputs = _likely_results(call, inputs)
        is_of_gradients = "backward" in call.head.name or any(item.storage in self._gradients for item in inputs)
        made = {output.storage for output in outputs}
        if is_of_gradients:
            self._gradients |= made
        else:
            self._gradients -= made
        if call.comm_ops():
            self._change_comm(call, inputs)
        elif not any(dtype_of(kernel) in ("float32", "tf32") for kernel in call.ops):
            self._change_other(call, inputs, outputs)
        elif inputs:
            self._change_arithmetic(call, inputs, outputs)
        else:
            self._leave(call)

    def _is_weight(self, tensor: Tensor) -> bool:
        if tensor.storage:
            return tensor.storage in self._weights
        return layout_free(tensor.shape) in self._parameters and len(tensor.shape) != 3

    def _narrow(self, tensor: Tensor) -> bool:
        key = key_of(tensor)
        if self._is_weight(tensor):
            return False
        if key not in self._is_narrow:
            is_result = len(tensor.shape) > 1 and tensor.elements in self._exchanged
            self._is_narrow[key] = is_result or (self._has_opaque_kernels and len(tensor.shape) > 1)
            if is_result:
                self._exchanged.remove(tensor.elements)
        return self._is_narrow[key]

    def _change_comm(self, call: Call, inputs: Sequence[Tensor]) -> None:
        """Halve a collective whose tensors are narrow.

        What a pipeline's stages send each other stays, since both ends must agree.
        """
        kinds = {op.comm.record.kind for op in call.comm_ops() if op.comm}
        narrow = {key_of(tensor): tensor.storage for tensor in inputs if self._narrow(tensor)}
        if "reduce_scatter" in kinds and call.phase != "backward":
            self._scattered.append(bool(narrow))
        # Sequence parallelism gathers the gradient of what forward scattered, in that type.
        mirrors_a_scatter = "all_gather" in kinds and bool(inputs) and inputs[-1].storage in self._gradients
        if mirrors_a_scatter and self._scattered and self._scattered.pop() and not narrow:
            self._cast_before(call, inputs[-1], inputs[-1].to("bfloat16"))
            narrow = {key_of(inputs[-1]): self._copies[key_of(inputs[-1])]}
        if narrow and kinds.isdisjoint(TRANSFER_KINDS):
            elements = inputs[-1].elements
            results = [tensor for tensor in (*inputs[:-1], *call.head.outputs) if key_of(tensor) not in narrow]
            for op in call.comm_ops():
                assert op.comm
                members = self._group_sizes.get(op.comm.record.group) or 1
                sizes = {"all_gather": elements * members, "reduce_scatter": elements // members}
                self._exchanged.append(sizes.get(op.comm.record.kind, elements))
                self._retimer.resize_comm(op, 0.5)
            self._is_narrow.update((key_of(tensor), True) for tensor in results)
            self._rewrite(call, narrow | {key_of(item): item.storage for item in results}, {}, makes_narrow=True)
        self._calls.append(call)

    def _change_arithmetic(self, call: Call, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if "attention" in call.arithmetic_families():  # its statistics stay in float32
            inputs = [tensor for tensor in inputs if len(tensor.shape) == 4 and tensor.shape[-1] > 1]
            outputs = [tensor for tensor in outputs if len(tensor.shape) in (1, 4) and tensor.shape[-1] > 1]
        weights = list(filter(None, map(weight_of, call.ops)))
        narrow_storages = {}
        cast = []
        for tensor in inputs:
            key = key_of(tensor)
            is_saved = call.phase == "backward" and key in self._copies
            if not self._narrow(tensor) and key in self._fused_user:
                # The compiler makes the cast a part of the kernel that computes the tensor.
                self._rewrite(self._fused_user.pop(key), {key: tensor.storage}, {}, makes_narrow=False)
                self._is_narrow[key] = True
            elif not self._narrow(tensor) and not is_saved:
                self._cast_before(call, tensor, tensor.to("bfloat16"))
                cast.append(tensor)
            narrow_storages[key] = tensor.storage if self._narrow(tensor) else self._copies[key]
        if call.phase != "backward" and weights:
            activations = [tensor for tensor in cast if len(tensor.shape) > 1 and key_of(tensor) != key_of(weights[0])]
            self._input_was_cast[_weight_key(weights[0])] = bool(activations)

        widened = self._results_to_widen(call, inputs, outputs) if call.phase == "backward" else []
        self._forget(outputs)
        for output in outputs:
            self._is_narrow[key_of(output)] = output not in widened
            narrow_storages[key_of(output)] = next(self._new_storages) if output in widened else output.storage
        self._rewrite(call, narrow_storages, {}, makes_narrow=True, is_arithmetic=True)
        self._calls.append(call)
        kernel = [op for op in call.ops if op.computes][-1]
        for output in widened:
            source = output.to("bfloat16").stored_in(narrow_storages[key_of(output)])
            self._calls.append(self._elementwise.call(op_spec(CAST, [source], [output]), call, kernel))

    def _results_to_widen(self, call: Call, inputs: Sequence[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        """Return the gradients that are cast back to float32.

        A gradient is cast back wherever forward cast its tensor: always a weight's, and often an input's.
        """
        weight = next((tensor for tensor in inputs[1:] if _weight_key(tensor) in self._input_was_cast), None)
        families = call.arithmetic_families()
        if "convolution" in families:
            first_too = weight is not None and self._input_was_cast[_weight_key(weight)]
            return [output for output in outputs if output.argument or first_too]
        if "attention" in families or any(len(tensor.shape) > 2 for tensor in inputs):
            return []
        if weight is None:
            return outputs
        return outputs if self._input_was_cast[_weight_key(weight)] else []

    def _change_other(self, call: Call, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        name = call.head.name
        for tensor in call.head.inputs:
            if "complex" in tensor.dtype and self._is_narrow.get(tensor.storage):  # it has no 16-bit type
                pairs = tensor.reshaped((*tensor.shape, 2))
                self._cast_before(call, pairs.to("bfloat16"), pairs.to("float32"))
        largest = max((tensor.elements for tensor in inputs), default=0)
        deciding = [tensor for tensor in inputs if "batch_norm" not in name or tensor.elements == largest]
        narrow = [tensor for tensor in deciding if self._narrow(tensor)]
        narrow_storages = {key_of(tensor): tensor.storage for tensor in narrow}
        wide_storages = {}
        makes_narrow = bool(narrow) and len(narrow) == len(deciding)
        if name.startswith(FUSED):  # it reads any type, and writes the one that its reader wants
            makes_narrow = False
            if not call.head.inputs:
                self._shrink_opaque(call)
            self._fused_user.update((key_of(item), call) for item in outputs or inputs if not self._is_weight(item))
        elif _STAYS_WIDE.search(name) or name in _STARTS_A_SPLIT_LOSS:
            for tensor in narrow:
                if call.phase != "backward" or key_of(tensor) not in self._copies:
                    self._cast_before(call, tensor.to("bfloat16"), tensor)
                wide_storages[key_of(tensor)] = self._copies[key_of(tensor)]
                if name in _STARTS_A_SPLIT_LOSS:
                    self._is_narrow[key_of(tensor)] = False
            narrow_storages = {}
            makes_narrow = False
        elif (
            call.phase == "backward" and narrow and not makes_narrow and name.endswith(("_backward", "_backward_data"))
        ):
            for tensor in deciding:  # the gradient of a narrow result is narrow
                if tensor not in narrow and tensor.elements == largest:
                    self._cast_before(call, tensor, tensor.to("bfloat16"))
                    narrow_storages[key_of(tensor)] = self._copies[key_of(tensor)]
            makes_narrow = True

        read_keys = {tensor.storage for tensor in inputs if tensor.storage}
        results = [output for output in outputs if output.storage not in read_keys]
        self._forget(results)
        self._is_narrow.update((item.storage, False) for item in call.head.outputs if "complex" in item.dtype)
        for output in results:
            is_narrow = makes_narrow and not (output.argument and "batch_norm" in name)
            self._is_narrow[key_of(output)] = is_narrow
            if is_narrow:
                narrow_storages[key_of(output)] = output.storage
        if narrow_storages or wide_storages:
            self._rewrite(call, narrow_storages, wide_storages, makes_narrow)
        self._calls.append(call)

    def _shrink_opaque(self, call: Call) -> None:
        for kernel in call.ops:
            if kernel.computes:
                self._retimer.scale_kernel(kernel, _FUSED_BYTES, error=1)
        text = f"compiled kernels whose tensors are unknown, taken to move {_FUSED_BYTES:.0%} of their bytes"
        self._notes.count("guessed", "fused_narrowed", text)

    def _rewrite(
        self, call: Call, narrow: dict[int, int], wide: dict[int, int], makes_narrow: bool, is_arithmetic: bool = False
    ) -> None:
        """Give the call's tensors their new types and storages, and retime it.

        `narrow` and `wide` give, by key, the storage that a tensor now has. Inner ones follow the result.
        """
        outer_keys = {key_of(tensor) for tensor in call.head.inputs + call.head.outputs}

        def rewritten(tensor: Tensor) -> Tensor:
            key = key_of(tensor)
            if not _is_float32(tensor):
                return tensor
            if key in narrow:
                return tensor.to("bfloat16").stored_in(narrow[key])
            if key in wide:
                return tensor.stored_in(wide[key])
            return tensor.to("bfloat16") if makes_narrow and key not in outer_keys else tensor

        specs = {}
        for op in call.ops:
            if op.spec:
                specs[op] = op.spec.with_tensors(list(map(rewritten, op.inputs)), list(map(rewritten, op.outputs)))
        if is_arithmetic:
            self._run_in(call, specs, "bfloat16")
        else:
            self._retimer.change_operators(self._program, [call], specs)
        for kernel in call.ops if makes_narrow else ():
            if kernel.kernel and kernel.kernel.dtype == "float32":
                kernel.kernel = kernel.kernel._replace(dtype="bfloat16")
                kernel.name = kernel.name.replace("(float32)", "(bfloat16)")


def _likely_results(call: Call, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Guess the results of a call.

    Kineto alone records no results. A product's size follows from its operands, and others keep their input's.
    """
    for op in call.ops:
        if op.spec and (elements := op.spec.elements_written()):
            return [Tensor((elements,), "float32")]
    return [max(inputs, key=lambda tensor: tensor.elements)] if inputs else []


def _is_float32(tensor: Tensor) -> bool:
    return bool(tensor.shape) and tensor.dtype == "float32"


def _weight_key(weight: Tensor) -> object:
    return weight.storage or layout_free(weight.shape)
