"""Small integers stay real, since meshes, buckets and masks are made of them. All else has a shape and a stand-in."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from chakra_tools.dryrun.worker.calls import Call, Shared
from chakra_tools.dryrun.worker.endless_loops import LoopWatch
from chakra_tools.dryrun.worker.event_log import Log
from chakra_tools.dryrun.worker.layouts import CPU, Layout, Recipe, blank, made_from, on_cpu, recipe_of
from chakra_tools.dryrun.worker.routing import MOST_EXPERTS, chosen_experts
from chakra_tools.dryrun.worker.source_lines import current_line
from chakra_tools.dryrun.worker.traits import Traits, traits_of
from chakra_tools.errors import ChakraError

_MOST_INTEGERS = 1 << 22
_MOST_FLOATS = 1 << 12
_COUNTS = re.compile("aten::(arange|linspace|logspace)")
_TO_DO = (
    "Give it a shape that is the same in each step, or compute it from integers that the script makes itself or "
    "from the indices of topk, which stay real."
)
_aten = torch.ops.aten
_Originals = dict[int, tuple[torch.Tensor, torch.Tensor]]  # by the id of an alias on the CPU: its tensor, and itself


class UnknownInteger(float):
    """It prints and counts as 1, but cannot become a shape."""

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __index__(self) -> int:
        raise unknown_shape("an integer that was read from a tensor")


def unknown_shape(what: str) -> ChakraError:
    return ChakraError(f"a shape depends on data, which a dry run does not have ({what})", _TO_DO)


class Values:
    def __init__(self, log: Log, expert_imbalance: float) -> None:
        self.log = log
        self.storages = log.storages
        self.life_of = log.storages.life_of
        self.expert_imbalance = expert_imbalance
        self.reads = 0
        self.loop_watch = LoopWatch()
        self._shared: dict[object, Shared] = {}

    def call_of(self, operator: Any, args: Any, kwargs: dict[str, Any], traits: Traits | None = None) -> Call:
        return Call(operator, traits or traits_of(operator), args, kwargs, self._shared)

    def are_known(self, tensors: list[torch.Tensor]) -> bool:
        life_of = self.life_of
        for tensor in tensors:  # noqa: SIM110 (this runs for each operator)
            if not life_of(tensor).is_known:
                return False
        return True

    def run(self, call: Call) -> Any:
        """Return the operator's result: a real one if that is small and its inputs are real, and else a blank."""
        traits = call.traits
        operator = call.operator
        are_known = not traits.reads_values or self.are_known(call.inputs)
        if traits.gives_python_value and call.inputs:
            return self._read_by(call, are_known)
        if are_known and traits.written:
            return self._really(call)
        if operator is _aten.index.Tensor and not are_known:
            call = self._without_masks(call)
        try:
            recipe = self.recipe(call)
        except (NotImplementedError, RuntimeError):
            if are_known:
                return self._really(call)
            if torch.Tag.dynamic_output_shape in operator.tags:
                raise unknown_shape(traits.name) from None
            raise
        if are_known and not traits.is_arithmetic and all(self._stays_real(call, layout) for layout in recipe.layouts):
            return self._really(call)
        return self._pretending(call)

    def recipe(self, call: Call) -> Recipe:
        if call.shared.recipe is None:
            call.shared.recipe = recipe_of(call.operator, call.args, call.kwargs, call.inputs)
        return call.shared.recipe

    def blank_result(self, call: Call) -> tuple[Any, list[torch.Tensor]]:
        """Return a result without values, and the tensors that are new in it."""
        recipe = self.recipe(call)
        for position, shape in recipe.resized:
            call.inputs[position].resize_(shape)
            self.storages.resized(call.inputs[position].untyped_storage())
        made: list[torch.Tensor] = []
        result = made_from(recipe.result, call.inputs, _device_of(call), made)
        is_fused = self.log.fusion is not None and call.traits.is_fusible  # it may never reach the memory
        for tensor in made:
            self.storages.new_life(tensor, is_known=False, takes_memory=not is_fused)
        return result, made

    def _pretending(self, call: Call) -> Any:
        traits = call.traits
        result, made = self.blank_result(call)
        written = call.written()
        results = made or written
        is_flag = len(results) == 1 and (results[0].dtype == torch.bool or self._are_flags(call.inputs))
        flag = self._from_stand_ins(call) if is_flag and traits.fill is None else None
        for tensor in written:
            self.forget(tensor, keep_value="non_finite" in traits.name)
        if traits.fill is not None:
            self.life_of(made[0]).is_filled = True
            self.life_of(made[0]).stand_in = traits.fill
        elif traits.is_copy and made and self.life_of(call.inputs[0]).is_filled:
            self._copy_fill(call.inputs[0], made[0])
        elif flag is not None:
            self.life_of(results[0]).is_flag = True
            self.life_of(results[0]).stand_in = flag
        elif traits.name == "aten::topk":
            self._route(call, result[1])
        return result

    def _are_flags(self, tensors: list[torch.Tensor]) -> bool:
        """Tell whether all that is unknown of these tensors comes from comparisons."""
        has_flag = False
        for tensor in tensors:
            life = self.life_of(tensor)
            if not (life.is_known or life.is_flag):
                return False
            has_flag = has_flag or not life.is_known
        return has_flag

    def _copy_fill(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        """A router's map of tokens to experts often starts as zeros like its scores."""
        if not copy.is_floating_point() and copy.numel() <= _MOST_INTEGERS:
            on_cpu(copy).fill_(self.life_of(source).stand_in)
            self.life_of(copy).is_known = True

    def _route(self, call: Call, indices: torch.Tensor) -> None:
        """The best few of a few scores, for each of many tokens, is what a router picks."""
        scores = call.inputs[0]
        along_last = call.named()["dim"] in (-1, scores.dim() - 1)
        if not (
            along_last
            and scores.dim() > 1
            and scores.shape[-1] <= MOST_EXPERTS
            and 0 < indices.numel() <= _MOST_INTEGERS
        ):
            return
        choices = indices.shape[-1]
        chosen = chosen_experts(indices.numel() // choices, choices, scores.shape[-1], self.expert_imbalance)
        on_cpu(indices).copy_(chosen.view(indices.shape))
        self.life_of(indices).is_known = True
        how = "is balanced; --expert-imbalance changes that"
        if self.expert_imbalance != 1:
            times_the_mean = float((chosen == 0).float().mean()) * scores.shape[-1]
            how = f"gives the busiest expert {times_the_mean:.3g} times the mean"
        self.log.notes.say("guessed", "routing", f"the topk at {current_line()} is taken for routing that {how}")

    def _really(self, call: Call) -> Any:
        """Run the operator on the CPU. Its results then move to the device that they belong on."""
        originals: _Originals = {}
        if "out" in call.kwargs:
            self.blank_result(call)  # which gives `out` its shape
        kwargs = {name: _for_the_cpu(value, originals) for name, value in call.kwargs.items() if name != "pin_memory"}
        try:
            result = call.operator(*_for_the_cpu(call.args, originals), **kwargs)
        except NotImplementedError:
            if not self._runs_on_meta(call):
                raise
            return self._pretending(call)  # as for a type that the CPU's kernel lacks
        device = _device_of(call)

        def on_its_device(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in originals:
                return originals[id(tensor)][0]
            if device.type == "cuda":
                moved = blank(Layout(tensor.shape, tensor.stride(), tensor.dtype), device)
                on_cpu(moved).copy_(tensor)
                tensor = moved
            self.life_of(tensor)
            return tensor

        if isinstance(result, torch.Tensor):
            return on_its_device(result)
        return tree_map_only(torch.Tensor, on_its_device, result)

    def _runs_on_meta(self, call: Call) -> bool:
        try:
            self.recipe(call)
        except (NotImplementedError, RuntimeError):
            return False
        return True

    def _stays_real(self, call: Call, output: Layout) -> bool:
        """Weights begin as floats made from nothing, and never stay real, so that small models act as large ones do."""
        elements = output.elements()
        if not (output.dtype.is_floating_point or output.dtype.is_complex):
            return elements <= _MOST_INTEGERS
        name = call.traits.name
        if "empty" in name:
            return not output.shape
        if call.traits.is_copy and not call.inputs[-1].is_floating_point():  # as for a histogram of experts
            return elements <= _MOST_INTEGERS
        has_values = bool(call.inputs) or bool(_COUNTS.match(name))
        is_like_unknown = not call.traits.reads_values and not self.are_known(call.inputs)
        return elements == 1 or (has_values and not is_like_unknown and elements <= _MOST_FLOATS)

    def _without_masks(self, call: Call) -> Call:
        """A mask with real values becomes its positions, so that the result has a shape."""
        tensor, indices = call.args
        if not any(index is not None and index.dtype == torch.bool for index in indices):
            return call

        def positions() -> Iterator[Any]:
            for index in indices:
                is_real_mask = index is not None and index.dtype == torch.bool and self.are_known([index])
                yield from on_cpu(index).nonzero(as_tuple=True) if is_real_mask else [index]

        without_masks = self.call_of(call.operator, (tensor, list(positions())), {})
        call.shared = without_masks.shared
        return without_masks

    def forget(self, tensor: torch.Tensor, keep_value: bool = False) -> None:
        """Mark a tensor as written from unknown values. With `keep_value` it reads 0, like an overflow flag."""
        life = self.life_of(tensor)
        if life.is_known or life.is_filled:
            life.is_known = False
            life.is_filled = False
            life.is_flag = keep_value
            life.stand_in = 0 if keep_value else 1
            if self.storages.cpu_is_gpu and not life.is_on_gpu:
                life.is_on_gpu = True

    def _from_stand_ins(self, call: Call) -> float:
        """Return what the operator gives for the stand-ins, so that a loss is finite and no gradient overflows."""

        def one_element(tensor: torch.Tensor) -> torch.Tensor:
            is_known = tensor.numel() and self.are_known([tensor])
            value = on_cpu(tensor)[(0,) * tensor.dim()].item() if is_known else self.life_of(tensor).stand_in
            return torch.full([1] * tensor.dim(), value, dtype=tensor.dtype, device=CPU)

        if not call.inputs or call.traits.is_random or not call.traits.reads_values:
            return True
        try:
            args, kwargs = tree_map_only(torch.Tensor, one_element, (call.args, call.kwargs))
            if "device" in kwargs:
                kwargs["device"] = CPU
            value: float = call.operator(*args, **kwargs).flatten()[0].item()
            return value if math.isfinite(value) else 1
        except (RuntimeError, IndexError, AttributeError, TypeError):  # it only rearranges, and needs the true shapes
            return self.life_of(call.inputs[0]).stand_in

    def _read_by(self, call: Call, are_known: bool) -> Any:
        """Give a Python value, as `item` and `equal` do."""
        if are_known:
            if any(tensor.is_cuda for tensor in call.inputs):
                self.wait_for(call.inputs[0])
            return self._really(call)
        if call.operator is _aten._local_scalar_dense.default:
            return self.read(call.inputs[0])
        self.wait_for(call.inputs[0])
        return self._note_stand_in(True)

    def read(self, tensor: torch.Tensor) -> Any:
        self.wait_for(tensor)
        stand_in = self.life_of(tensor).stand_in
        if tensor.dtype == torch.bool:
            return self._note_stand_in(bool(stand_in))
        return self._note_stand_in(float(stand_in) if tensor.is_floating_point() else int(stand_in))

    def wait_for(self, tensor: torch.Tensor) -> None:
        """The host waits until the GPU has made the tensor."""
        life = self.life_of(tensor)
        if life.is_on_gpu:
            self.log.wait(self.log.current, [] if life.pending is None else [life.pending])
            self.log.synchronise("aten::item", self.log.current)

    def _note_stand_in(self, value: bool | int | float) -> Any:
        self.reads += 1
        self.loop_watch.note_read()
        text = f"{current_line() or 'PyTorch'} reads a value, which is a host sync, and gets {value} as a stand-in"
        if isinstance(value, float):
            self.log.notes.say("guessed", "stand_in_value", text)
        else:
            self.log.notes.say("warning", "stand_in_decides", f"{text}; if that decides what runs, the graph is wrong")
        return value


def _device_of(call: Call) -> torch.device:
    """Return the device of the operator's results."""
    device = call.kwargs.get("device")
    if call.traits.name == "prims::device_put":
        device = call.args[1]
    if device is not None:
        return device
    for tensor in call.inputs:
        if tensor.is_cuda:
            return tensor.device
    return CPU


def _for_the_cpu(value: Any, originals: _Originals) -> Any:
    if isinstance(value, torch.Tensor):
        alias = on_cpu(value)
        originals[id(alias)] = (value, alias)
        return alias
    if isinstance(value, list | tuple):
        return [_for_the_cpu(item, originals) for item in value]
    if isinstance(value, torch.Generator) and value.device.type != "cpu":
        return None
    return CPU if isinstance(value, torch.device) else value
