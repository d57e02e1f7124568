"""Run a 16-bit step's linear layers in float8."""

from __future__ import annotations

from chakra_tools.model_edits.casts import CAST, Caster, dtype_of, key_of
from chakra_tools.model_edits.operands import Operand, operands_of, with_operands
from chakra_tools.model_edits.retiming import Retimer
from chakra_tools.model_edits.step import Call, RankStep
from chakra_tools.notes import Notes

_HALVES = ("bfloat16", "float16")
_FLOAT8_MULTIPLE = 16  # of the sides of a matrix that _scaled_mm takes


def to_float8(step: RankStep, retimer: Retimer, notes: Notes) -> None:
    _Float8(step, retimer, notes).run()


class _Float8(Caster):
    """As in today's recipes, the layers' linear maps multiply in float8. The head and all else stay in 16 bits.

    Each operand is scanned for its largest value and then cast, in both of the layouts that its two products need.
    """

    def __init__(self, step: RankStep, retimer: Retimer, notes: Notes) -> None:
        super().__init__(step, retimer, notes)
        self._vocabulary = _side_of_the_head(step.calls)

    def _change(self, call: Call) -> None:
        outputs = operands_of(call.head.operator)[1]
        factors = _factors_of(call)
        sides = {side for factor in factors for side in factor.shape[-2:]}
        fits = bool(sides) and self._vocabulary not in sides and not any(side % _FLOAT8_MULTIPLE for side in sides)
        if fits and any(dtype_of(kernel) in _HALVES for kernel in call.events):
            self._change_product(call, factors)
        elif any(map(dtype_of, call.events)):
            text = "attentions, convolutions, and matmuls of the head or of odd shapes, which stay in 16 bits"
            self._notes.count("inferred", "float8_kept", text)
        self._forget(outputs)
        self._calls.append(call)

    def _change_product(self, call: Call, factors: list[Operand]) -> None:
        storages = {}
        for factor in factors:
            key = key_of(factor)
            if call.phase != "backward" or key not in self._copies:
                self._add_before(call, "aten::amax", factor, [])
                layouts = [factor.as_dtype("float8")._replace(storage=next(self._new_storages)) for _ in range(2)]
                self._add_before(call, CAST, factor, layouts)
                self._copies[key] = layouts[1].storage
                storages[key] = layouts[0].storage
            else:
                storages[key] = self._copies[key]

        operators = {}
        for event in call.events:
            if event.operator:
                inputs, outputs = operands_of(event.operator)
                inputs = [
                    item.as_dtype("float8")._replace(storage=storages[key_of(item)])
                    if key_of(item) in storages
                    else item
                    for item in inputs
                ]
                operators[event] = with_operands(event.operator, inputs, outputs)
        self._run_in(call, operators, "float8")


def _factors_of(call: Call) -> list[Operand]:
    products = [event for event in call.events if event.name in ("aten::mm", "aten::addmm", "aten::_grouped_mm")]
    if len(products) != 1:
        return []
    matrices = [operand for operand in operands_of(products[0].operator)[0] if len(operand.shape) > 1]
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
