"""Put a fused kernel in place of the attention that PyTorch writes out.

In float32 it has no fused kernel for grouped queries, and calls a softmax that nothing else uses. In 16 bits it has.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chakra_tools.hardware.attention import SCHEMAS
from chakra_tools.hardware.op_spec import op_spec
from chakra_tools.hardware.tensors import Tensor
from chakra_tools.job.kinds import LAUNCH
from chakra_tools.notes import Notes
from chakra_tools.predict.model.rearranging import without_launches
from chakra_tools.predict.model.retiming import Elementwise, Retimer
from chakra_tools.predict.program.program import Call, Program, ops_of
from chakra_tools.records import as_upper_bound

_SOFTMAX = "aten::_safe_softmax"
_FORWARD = "aten::_scaled_dot_product_flash_attention"
_PREPARES = ("aten::mul", "aten::clone", "aten::sum")  # with one tensor: they scale it, lay it out, or repeat its heads
_MAKES_THE_MASK = ("aten::ones", "aten::tril", "aten::where", "aten::scalar_tensor")
_REACH = 64  # calls on either side of a softmax


class _Attention(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    is_causal: bool


def fuse_attention(program: Program, retimer: Retimer, notes: Notes) -> None:
    softmaxes = [op for op in ops_of(program.calls) if op.name == _SOFTMAX]
    if not softmaxes:
        return
    fuser = _Fuser(program, retimer)
    if fuser.find_all():
        fuser.replace()
        text = "runs of PyTorch's unfused attention, by the fused kernel that it has in 16 bits"
        notes.count("replaced", "attention_fused", text, len(softmaxes))
        return

    scores = {tensor.elements for op in softmaxes for tensor in op.inputs}
    for kernel in ops_of(program.calls):
        inputs = kernel.parent.inputs if kernel.computes and kernel.parent else []
        if any(tensor.elements in scores for tensor in inputs):
            kernel.may_shrink = kernel.work
    text = (
        "the trace has PyTorch's unfused attention, which cannot be followed through its tensors and stays. In "
        "bfloat16 PyTorch would likely fuse it, so expect the low end of the range; the memory is an upper bound"
    )
    program.info.memory = as_upper_bound(program.info.memory)
    notes.say("warning", "attention_unfused", text)


class _Fuser:
    def __init__(self, program: Program, retimer: Retimer) -> None:
        self._program = program
        self._calls = program.calls
        self._retimer = retimer
        self._elementwise = Elementwise(program, retimer)
        self._by_scores: dict[int, _Attention] = {}  # by the storage of the softmax's result
        self._fused: dict[int, Call] = {}  # by the index of the call that it goes in front of
        self._replaced: set[int] = set()

    def find_all(self) -> bool:
        """Return whether each attention could be followed, in forward and in backward."""
        for index, call in enumerate(self._calls):
            for op in call.ops:
                inputs = op.inputs
                outputs = op.outputs
                if op.name == _SOFTMAX and not (outputs and self._find_forward(index, outputs[0])):
                    return False
                is_backward = op.name == "aten::_softmax_backward_data" and len(inputs) > 1
                if is_backward and inputs[1].storage in self._by_scores and not self._find_backward(index, inputs[1]):
                    return False
        return True

    def replace(self) -> None:
        calls = []
        for index, call in enumerate(self._calls):
            calls += [self._fused[index], call] if index in self._fused else [call]
        replaced = ops_of(self._calls[index] for index in self._replaced)
        self._program.calls, _ = without_launches(calls, {op for op in replaced if op.computes})

    def _find_forward(self, index: int, scores: Tensor) -> bool:
        if len(scores.shape) != 4:
            return False
        parts = {index}
        if self._calls[index].head.name == _SOFTMAX:
            parts, products = self._on_scores(index, scores, products_on_each_side=1)
            if not products:
                return False
            first, last = products
            queries, keys = (self._source(tensor, first, parts) for tensor in self._inputs(first)[-2:])
            values = self._source(self._inputs(last)[-1], last, parts)
            parts.update(place for place in range(min(parts), index) if self._calls[place].head.name in _MAKES_THE_MASK)
            widths = self._inputs(first)[-2].shape[-1], self._inputs(last)[-1].shape[-1]
            output = self._outputs(last)[0]
            key_heads = keys.shape[1] if len(keys.shape) == 5 else scores.shape[1]  # repeated for each group
        elif "scaled_dot_product_attention" not in self._calls[index].head.name:
            return False
        else:  # a real trace has one operator around all the parts
            queries, keys, values = self._inputs(index)[:3]
            widths = queries.shape[-1], values.shape[-1]
            output = self._outputs(index)[0]
            key_heads = keys.shape[1]

        batch, heads, query_count, key_count = scores.shape
        attention = _Attention(
            query=queries.reshaped((batch, heads, query_count, widths[0])),
            key=keys.reshaped((batch, key_heads, key_count, widths[0])),
            value=values.reshaped((batch, key_heads, key_count, widths[1])),
            output=output.reshaped((batch, heads, query_count, widths[1])),
            is_causal=any(op.name == "aten::tril" for op in ops_of(self._calls[part] for part in parts)),
        )
        self._by_scores[scores.storage] = attention
        self._add(_FORWARD, list(attention[:3]), [attention.output], attention.is_causal, parts, max(parts))
        return True

    def _find_backward(self, index: int, scores: Tensor) -> bool:
        parts, products = self._on_scores(index, scores, products_on_each_side=2)
        if not products:
            return False
        attention = self._by_scores.pop(scores.storage)
        of_values, _, of_keys, of_queries = products  # the order in which autograd runs them
        incoming = self._source(self._inputs(of_values)[-1], of_values, parts).reshaped(attention.output.shape)
        gradients = [
            self._result(product, parts).reshaped(tensor.shape)
            for product, tensor in zip((of_queries, of_keys, of_values), attention[:3], strict=True)
        ]
        inputs = [incoming, *attention[:4]]
        self._add(f"{_FORWARD}_backward", inputs, gradients, attention.is_causal, parts, of_values)
        return True

    def _on_scores(self, softmax: int, scores: Tensor, products_on_each_side: int) -> tuple[set[int], list[int]]:
        """Return the calls that read or write the scores, and the products among them."""
        parts = {softmax}
        products: list[int] = []
        for places in (self._before(softmax), self._after(softmax)):
            found = 0
            for place in places:
                tensors = (*self._inputs(place), *self._outputs(place))
                if found < products_on_each_side and any(item.elements == scores.elements for item in tensors):
                    parts.add(place)
                    if "matmul" in self._calls[place].arithmetic_families():
                        products.append(place)
                        found += 1
        return parts, sorted(products) if len(products) == 2 * products_on_each_side else []

    def _source(self, tensor: Tensor, reader: int, parts: set[int]) -> Tensor:
        """Return what the operand was prepared from. The calls that did so become parts."""
        for place in self._before(reader):
            writes_it = any(output.storage == tensor.storage for output in self._outputs(place))
            if writes_it and self._launches(place):
                if not self._prepares(place):
                    break
                parts.add(place)
                tensor = self._inputs(place)[0]
        return tensor

    def _result(self, product: int, parts: set[int]) -> Tensor:
        """Return what the product's result is turned into. The calls that do so become parts."""
        tensor = self._outputs(product)[0]
        for place in self._after(product):
            if any(item.storage == tensor.storage for item in self._inputs(place)) and self._launches(place):
                if not self._prepares(place):
                    break
                parts.add(place)
                tensor = self._outputs(place)[0]
        return tensor

    def _add(
        self,
        name: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        is_causal: bool,
        parts: set[int],
        place: int,
    ) -> None:
        kernels = [op for op in ops_of(self._calls[part] for part in sorted(parts)) if op.computes]
        unused = [None] * (SCHEMAS[name].causal - len(inputs))
        call = self._elementwise.call(
            op_spec(name, [*inputs, *unused, is_causal], outputs), self._calls[place], kernels[0]
        )
        operator, _, kernel = call.ops
        self._retimer.model_attention(kernel, operator)
        kernel.links += tuple(link for part in kernels for link in part.links if link.kind != LAUNCH)
        self._fused[place] = call
        self._replaced |= parts

    def _before(self, place: int) -> Iterator[int]:
        return reversed(range(max(0, place - _REACH), place))

    def _after(self, place: int) -> range:
        return range(place + 1, min(len(self._calls), place + _REACH))

    def _inputs(self, place: int) -> list[Tensor]:
        return [tensor for tensor in self._calls[place].head.inputs if tensor.shape]

    def _outputs(self, place: int) -> Sequence[Tensor]:
        return self._calls[place].head.outputs

    def _launches(self, place: int) -> bool:
        return any(op.computes for op in self._calls[place].ops)

    def _prepares(self, place: int) -> bool:
        return self._calls[place].head.name in _PREPARES and len(self._inputs(place)) == 1
