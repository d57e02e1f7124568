"""Run a float32 step's matmuls, convolutions and attention in bfloat16, with the casts that autocast adds."""

from __future__ import annotations

import re

from chakra_tools.kernels.families import dtype_named
from chakra_tools.kernels.flops import count_flops
from chakra_tools.kernels.tensors import inputs_of
from chakra_tools.model.kinds import TRANSFER_KINDS
from chakra_tools.model_edits.casts import CAST, Caster, dtype_of, key_of
from chakra_tools.model_edits.fused_attention import fuse_attention
from chakra_tools.model_edits.operands import Operand, operands_of, with_operands
from chakra_tools.model_edits.parameters import (
    layout_free,
    parameter_shapes,
    storages_of_weights,
    weight_among,
)
from chakra_tools.model_edits.retiming import Retimer
from chakra_tools.model_edits.step import FUSED, Call, RankStep
from chakra_tools.notes import Notes

# From the list of "CUDA Ops that can autocast to float32" in PyTorch's documentation, with their backward operators.
_STAYS_WIDE = re.compile(
    r"(layer|group|rms)_norm|(?<!log)_softmax|::softmax|nll_loss|mse_loss|l1_loss|kl_div|binary_cross_entropy"
    r"|::(pow|exp|expm1|log|log1p|log2|rsqrt|reciprocal|cumsum|prod|softplus|norm|linalg_vector_norm)(_backward)?$"
)
_STARTS_A_SPLIT_LOSS = ("aten::amax", "aten::max")  # DTensor and Megatron first widen the logits for good
_FUSED_BYTES = 0.6  # of a compiled kernel's bytes stay: most of its tensors are halved, and the residual is not


def to_bfloat16(step: RankStep, retimer: Retimer, notes: Notes) -> None:
    fuse_attention(step, retimer, notes)
    _Autocast(step, retimer, notes).run()


class _Autocast(Caster):
    """Weights stay in float32. An operator's result is narrow if it multiplies, or if all that it reads is."""

    def __init__(self, step: RankStep, retimer: Retimer, notes: Notes) -> None:
        super().__init__(step, retimer, notes)
        self._parameters = parameter_shapes(step.calls)
        self._weights = storages_of_weights(step.calls)
        self._is_narrow: dict[int, bool] = {}  # by key
        self._input_was_cast: dict[object, bool] = {}  # by the weight that it met in forward
        self._exchanged: list[int] = []  # the sizes of narrow tensors whose collectives' results are yet to be seen
        self._scattered: list[bool] = []  # for each of forward's reduce-scatters: whether it was narrow
        self._fused_user: dict[int, Call] = {}  # by key: the compiled kernel that had it last
        self._has_opaque_kernels = step.has_opaque_kernels()
        self._gradients: set[int] = set()  # storages
        self._group_sizes = {group.name: group.size for group in step.info.groups}

    def _change(self, call: Call) -> None:
        inputs, outputs = (
            [operand for operand in side if _is_float32(operand)] for side in operands_of(call.head.operator)
        )
        if call.head.operator and not call.head.operator.id:
            outputs = _likely_results(call, inputs)
        is_of_gradients = "backward" in call.head.name or any(item.storage in self._gradients for item in inputs)
        made = {output.storage for output in outputs}
        if is_of_gradients:
            self._gradients |= made
        else:
            self._gradients -= made
        if call.comm_events():
            self._change_exchange(call, inputs)
        elif not any(dtype_of(kernel) in ("float32", "tf32") for kernel in call.events):
            self._change_other(call, inputs, outputs)
        elif inputs:
            self._change_arithmetic(call, inputs, outputs)
        else:
            self._leave(call)

    def _is_weight(self, operand: Operand) -> bool:
        if operand.storage:
            return operand.storage in self._weights
        return layout_free(operand.shape) in self._parameters and len(operand.shape) != 3

    def _narrow(self, operand: Operand) -> bool:
        key = key_of(operand)
        if self._is_weight(operand):
            return False
        if key not in self._is_narrow:
            is_result = len(operand.shape) > 1 and operand.elements in self._exchanged
            self._is_narrow[key] = is_result or (self._has_opaque_kernels and len(operand.shape) > 1)
            if is_result:
                self._exchanged.remove(operand.elements)
        return self._is_narrow[key]

    def _change_exchange(self, call: Call, inputs: list[Operand]) -> None:
        """What a pipeline's stages send each other stays, since both ends must agree."""
        kinds = {event.exchange.comm.kind for event in call.comm_events() if event.exchange}
        narrow = {key_of(operand): operand.storage for operand in inputs if self._narrow(operand)}
        if "reduce_scatter" in kinds and call.phase != "backward":
            self._scattered.append(bool(narrow))
        # Sequence parallelism gathers the gradient of what forward scattered, in that type.
        mirrors_a_scatter = "all_gather" in kinds and bool(inputs) and inputs[-1].storage in self._gradients
        if mirrors_a_scatter and self._scattered and self._scattered.pop() and not narrow:
            self._cast_before(call, inputs[-1], inputs[-1].as_dtype("bfloat16"))
            narrow = {key_of(inputs[-1]): self._copies[key_of(inputs[-1])]}
        if narrow and kinds.isdisjoint(TRANSFER_KINDS):
            elements = inputs[-1].elements
            results = [
                operand
                for operand in (*inputs[:-1], *operands_of(call.head.operator)[1])
                if key_of(operand) not in narrow
            ]
            for event in call.comm_events():
                assert event.exchange
                members = self._group_sizes.get(event.exchange.comm.group) or 1
                sizes = {"all_gather": elements * members, "reduce_scatter": elements // members}
                self._exchanged.append(sizes.get(event.exchange.comm.kind, elements))
                self._retimer.resize_exchange(event, 0.5)
            self._is_narrow.update((key_of(operand), True) for operand in results)
            self._rewrite(call, narrow | {key_of(item): item.storage for item in results}, {}, makes_narrow=True)
        self._calls.append(call)

    def _change_arithmetic(self, call: Call, inputs: list[Operand], outputs: list[Operand]) -> None:
        if "attention" in call.arithmetic_families():  # its statistics stay in float32
            inputs = [operand for operand in inputs if len(operand.shape) == 4 and operand.shape[-1] > 1]
            outputs = [operand for operand in outputs if len(operand.shape) in (1, 4) and operand.shape[-1] > 1]
        weights = [
            weight for event in call.events if (weight := weight_among(event.name, operands_of(event.operator)[0]))
        ]
        narrow_storages = {}
        cast = []
        for operand in inputs:
            key = key_of(operand)
            is_saved = call.phase == "backward" and key in self._copies
            if not self._narrow(operand) and key in self._fused_user:
                # The compiler makes the cast a part of the kernel that computes the tensor.
                self._rewrite(self._fused_user.pop(key), {key: operand.storage}, {}, makes_narrow=False)
                self._is_narrow[key] = True
            elif not self._narrow(operand) and not is_saved and operand not in cast:
                self._cast_before(call, operand, operand.as_dtype("bfloat16"))
                cast.append(operand)
            narrow_storages[key] = operand.storage if self._narrow(operand) else self._copies[key]
        if call.phase != "backward" and weights:
            activations = [
                operand for operand in cast if len(operand.shape) > 1 and key_of(operand) != key_of(weights[0])
            ]
            self._input_was_cast[_weight_key(weights[0])] = bool(activations)

        widened = self._results_to_widen(call, inputs, outputs) if call.phase == "backward" else []
        self._forget(outputs)
        for output in outputs:
            self._is_narrow[key_of(output)] = output not in widened
            narrow_storages[key_of(output)] = next(self._new_storages) if output in widened else output.storage
        self._rewrite(call, narrow_storages, {}, makes_narrow=True, is_arithmetic=True)
        self._calls.append(call)
        kernel = [event for event in call.events if event.computes][-1]
        for output in widened:
            source = output.as_dtype("bfloat16")._replace(storage=narrow_storages[key_of(output)])
            self._calls.append(self._elementwise.call(CAST, [source], [output], call, kernel))

    def _results_to_widen(self, call: Call, inputs: list[Operand], outputs: list[Operand]) -> list[Operand]:
        """A gradient is cast back wherever forward cast its tensor: always a weight's, and often an input's."""
        weight = next((operand for operand in inputs[1:] if _weight_key(operand) in self._input_was_cast), None)
        families = call.arithmetic_families()
        if "convolution" in families:
            first_too = weight is not None and self._input_was_cast[_weight_key(weight)]
            return [output for output in outputs if output.argument or first_too]
        if "attention" in families or any(len(operand.shape) > 2 for operand in inputs):
            return []
        if weight is None:
            return outputs
        return outputs if self._input_was_cast[_weight_key(weight)] else []

    def _change_other(self, call: Call, inputs: list[Operand], outputs: list[Operand]) -> None:
        name = call.head.name
        for operand in operands_of(call.head.operator)[0]:
            if "complex" in operand.type.lower() and self._is_narrow.get(operand.storage):  # it has no 16-bit type
                pairs = operand._replace(shape=(*operand.shape, 2))
                self._cast_before(call, pairs.as_dtype("bfloat16"), pairs.as_dtype("float32"))
        largest = max((operand.elements for operand in inputs), default=0)
        deciding = [operand for operand in inputs if "batch_norm" not in name or operand.elements == largest]
        narrow = [operand for operand in deciding if self._narrow(operand)]
        narrow_storages = {key_of(operand): operand.storage for operand in narrow}
        wide_storages = {}
        makes_narrow = bool(narrow) and len(narrow) == len(deciding)
        if name.startswith(FUSED):  # it reads any type, and writes the one that its reader wants
            makes_narrow = False
            if not call.head.tensors():
                self._shrink_opaque(call)
            self._fused_user.update((key_of(item), call) for item in outputs or inputs if not self._is_weight(item))
        elif _STAYS_WIDE.search(name) or name in _STARTS_A_SPLIT_LOSS:
            for operand in narrow:
                if call.phase != "backward" or key_of(operand) not in self._copies:
                    self._cast_before(call, operand.as_dtype("bfloat16"), operand)
                wide_storages[key_of(operand)] = self._copies[key_of(operand)]
                if name in _STARTS_A_SPLIT_LOSS:
                    self._is_narrow[key_of(operand)] = False
            narrow_storages = {}
            makes_narrow = False
        elif (
            call.phase == "backward" and narrow and not makes_narrow and name.endswith(("_backward", "_backward_data"))
        ):
            for operand in deciding:  # the gradient of a narrow result is narrow
                if operand not in narrow and operand.elements == largest:
                    self._cast_before(call, operand, operand.as_dtype("bfloat16"))
                    narrow_storages[key_of(operand)] = self._copies[key_of(operand)]
            makes_narrow = True

        read_keys = {operand.storage for operand in inputs if operand.storage}
        results = [output for output in outputs if output.storage not in read_keys]
        self._forget(results)
        self._is_narrow.update(
            (item.storage, False) for item in operands_of(call.head.operator)[1] if "complex" in item.type.lower()
        )
        for output in results:
            is_narrow = makes_narrow and not (output.argument and "batch_norm" in name)
            self._is_narrow[key_of(output)] = is_narrow
            if is_narrow:
                narrow_storages[key_of(output)] = output.storage
        if narrow_storages or wide_storages:
            self._rewrite(call, narrow_storages, wide_storages, makes_narrow)
        self._calls.append(call)

    def _shrink_opaque(self, call: Call) -> None:
        for kernel in call.events:
            if kernel.computes:
                self._retimer.scale_kernel(kernel, _FUSED_BYTES, error=1)
        text = f"compiled kernels whose tensors are unknown, taken to move {_FUSED_BYTES:.0%} of their bytes"
        self._notes.count("guessed", "fused_narrowed", text)

    def _rewrite(
        self, call: Call, narrow: dict[int, int], wide: dict[int, int], makes_narrow: bool, is_arithmetic: bool = False
    ) -> None:
        """`narrow` and `wide` give, by key, the storage that a tensor now has. Inner ones follow the result."""
        outer_keys = {key_of(operand) for side in operands_of(call.head.operator) for operand in side}

        def rewritten(operand: Operand) -> Operand:
            key = key_of(operand)
            if not _is_float32(operand):
                return operand
            if key in narrow:
                return operand.as_dtype("bfloat16")._replace(storage=narrow[key])
            if key in wide:
                return operand._replace(storage=wide[key])
            return operand.as_dtype("bfloat16") if makes_narrow and key not in outer_keys else operand

        operators = {}
        for event in call.events:
            if event.operator:
                inputs, outputs = operands_of(event.operator)
                operators[event] = with_operands(
                    event.operator, list(map(rewritten, inputs)), list(map(rewritten, outputs))
                )
        if is_arithmetic:
            self._run_in(call, operators, "bfloat16")
        else:
            self._retimer.change_operators(self._step, [call], operators)
        for kernel in call.events if makes_narrow else ():
            if kernel.kernel and kernel.kernel.dtype == "float32":
                kernel.kernel = kernel.kernel._replace(dtype="bfloat16")
                kernel.name = kernel.name.replace("(float32)", "(bfloat16)")


def _likely_results(call: Call, inputs: list[Operand]) -> list[Operand]:
    """Kineto alone records no results. A product's size follows from its operands, and others keep their input's."""
    for event in call.events:
        if flop_count := count_flops(event.name, inputs_of(event.operator), []):
            return [Operand(0, (flop_count.elements_written,), "float", storage=0)]
    return [max(inputs, key=lambda operand: operand.elements)] if inputs else []


def _is_float32(operand: Operand) -> bool:
    return bool(operand.shape) and dtype_named(operand.type) == "float32" and "complex" not in operand.type.lower()


def _weight_key(weight: Operand) -> object:
    return weight.storage or layout_free(weight.shape)
