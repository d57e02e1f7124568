"""Small integers stay real, since meshes, buckets and masks are made of them. All else has a shape and a stand-in."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_map_only

from chakra_tools.dryrun.worker.endless_loops import LoopWatch
from chakra_tools.dryrun.worker.event_log import Log
from chakra_tools.dryrun.worker.fakes import Fakes
from chakra_tools.dryrun.worker.operators import tensors_in, written_by
from chakra_tools.dryrun.worker.source_lines import current_line
from chakra_tools.errors import ChakraError

_MOST_INTEGERS = 1 << 22
_MOST_FLOATS = 1 << 12
_COUNTS = re.compile("aten::(arange|linspace|logspace)")
_TO_DO = (
    "Give it a shape that is the same in each step, such as a fixed capacity for each expert; or, where CUDA is not "
    "available, compute it from integers that the script makes itself, which stay real."
)


class UnknownInteger(float):
    """It prints and counts as 1, but cannot become a shape."""

    def __format__(self, spec: str) -> str:
        return format(1, spec)

    def __index__(self) -> int:
        raise unknown_shape("an integer that was read from a tensor")


def unknown_shape(what: str) -> ChakraError:
    return ChakraError(f"a shape depends on data, which a dry run does not have ({what})", _TO_DO)


def is_real(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, fake_tensor.FakeTensor)


class Values:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.life_of = log.storages.life_of
        self.reads = 0
        self.fakes = Fakes()
        self.loop_watch = LoopWatch()

    def are_known(self, tensors: list[torch.Tensor]) -> bool:
        return all(is_real(tensor) and not tensor.is_meta and self.life_of(tensor).is_known for tensor in tensors)

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], named: dict[str, Any]) -> Any:
        inputs = list(tensors_in(list(named.values())))
        written = written_by(operator, named)
        are_known = self.are_known(inputs)
        only_relabels = operator.is_view or torch.Tag.inplace_view in operator.tags
        if (are_known and written) or (only_relabels and all(map(is_real, inputs))):
            return operator(*args, **kwargs)
        try:
            result = self.on_fakes(operator, args, kwargs, inputs)
        except fake_tensor.DataDependentOutputException:
            return operator(*args, **kwargs) if are_known else self._read_by(operator, inputs)
        except fake_tensor.DynamicOutputShapeException:
            if not are_known:
                raise unknown_shape(operator._schema.name) from None
            return operator(*args, **kwargs)
        outputs = list(tensors_in(result))
        if are_known and all(_stays_real(operator, tensor, bool(inputs)) for tensor in outputs):
            return operator(*args, **kwargs)
        for tensor in written:
            self.forget(tensor, keep_value="non_finite" in operator._schema.name)
        if len(outputs) == 1 and outputs[0].dtype == torch.bool and not only_relabels:
            self.life_of(outputs[0]).stand_in = self._compared(operator, args, kwargs)
        return result

    def on_fakes(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Any]) -> Any:
        if not any(map(is_real, inputs)):
            return self.fakes.run(operator, args, kwargs, inputs)
        if operator is torch.ops.aten.index.Tensor:
            args = args[0], list(self._without_masks(args[1]))
        originals = {}

        def as_fake(tensor: torch.Tensor) -> torch.Tensor:
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype) if is_real(tensor) else tensor
            originals[id(fake)] = tensor
            return fake

        with self.fakes.mode:
            args, kwargs = tree_map_only(torch.Tensor, as_fake, (args, kwargs))
            result = operator(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)

    def _without_masks(self, indices: list[Any]) -> Iterator[Any]:
        for index in indices:
            is_mask = index is not None and index.dtype == torch.bool and self.are_known([index])
            yield from index.nonzero(as_tuple=True) if is_mask else [index]

    def forget(self, tensor: torch.Tensor, keep_value: bool = False) -> None:
        """Mark a tensor as written from unknown values. With `keep_value` it reads 0, like an overflow flag."""
        if (life := self.life_of(tensor)).is_known:
            life.is_known = False
            life.stand_in = 0 if keep_value else 1

    def _compared(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Return what a comparison gives for the stand-ins, so that a loss is finite and no NaN."""

        def one_element(tensor: torch.Tensor) -> torch.Tensor:
            is_known = tensor.numel() and self.are_known([tensor])
            value = tensor[(0,) * tensor.dim()].item() if is_known else self.life_of(tensor).stand_in
            return torch.full([1] * tensor.dim(), value, dtype=tensor.dtype)

        if not [*tensors_in(args)] or torch.Tag.nondeterministic_seeded in operator.tags or "new_" in str(operator):
            return True
        try:
            args, kwargs = tree_map_only(torch.Tensor, one_element, (args, kwargs))
            return bool(operator(*args, **kwargs).all())
        except (RuntimeError, IndexError, AttributeError):  # it only rearranges, and needs the true shapes for that
            return True

    def _read_by(self, operator: Any, inputs: list[torch.Tensor]) -> Any:
        return (
            self.read(inputs[0])
            if operator is torch.ops.aten._local_scalar_dense.default
            else self._note_stand_in(True)
        )

    def read(self, tensor: torch.Tensor) -> Any:
        life = self.life_of(tensor)
        if life.pending is not None:
            self.log.wait(self.log.current, [life.pending])
        if tensor.dtype == torch.bool:
            return self._note_stand_in(bool(life.stand_in))
        return self._note_stand_in(float(life.stand_in) if tensor.is_floating_point() else int(life.stand_in))

    def _note_stand_in(self, value: bool | int | float) -> Any:
        self.reads += 1
        self.loop_watch.note_read()
        self.log.synchronise("aten::item", self.log.current.content)
        text = f"{current_line() or 'PyTorch'} reads a value, which is a host sync, and gets {value} as a stand-in"
        if isinstance(value, float):
            self.log.notes.say("guessed", "stand_in_value", text)
        else:
            self.log.notes.say("warning", "stand_in_decides", f"{text}; if that decides what runs, the graph is wrong")
        return value


def _stays_real(operator: Any, output: torch.Tensor, has_inputs: bool) -> bool:
    """Weights begin as floats made from nothing, and never stay real, so that small models act as large ones do."""
    if not (output.is_floating_point() or output.is_complex()):
        return bool(output.numel() <= _MOST_INTEGERS)
    name = operator._schema.name
    if "empty" in name:
        return not output.dim()
    return bool(output.numel() == 1 or ((has_inputs or _COUNTS.match(name)) and output.numel() <= _MOST_FLOATS))


def patch_readers(values: Values) -> None:
    """The ways to read a tensor that bypass the dispatcher, or whose result may become a shape."""
    item = torch.Tensor.item
    tolist = torch.Tensor.tolist
    numpy = torch.Tensor.numpy
    index = torch.Tensor.__index__

    def guarded(value: Any) -> Any:
        return UnknownInteger(value) if type(value) is int else value

    def read_item(tensor: torch.Tensor) -> Any:
        before = values.reads
        value = item(tensor)
        return guarded(value) if values.reads > before else value

    def read_list(tensor: torch.Tensor) -> Any:
        if values.are_known([tensor]):
            return tolist(tensor)
        stand_in = guarded(values.read(tensor))
        for side in reversed(tensor.shape):
            stand_in = [stand_in] * side
        return stand_in

    def read_array(tensor: torch.Tensor, **options: Any) -> Any:
        import numpy as np

        with torch.utils._python_dispatch._disable_current_modes():
            is_known = values.are_known([tensor])
            return numpy(tensor, **options) if is_known else np.broadcast_to(values.read(tensor), tuple(tensor.shape))

    def read_index(tensor: torch.Tensor) -> Any:
        if not (tensor.is_floating_point() or tensor.numel() != 1 or values.are_known([tensor])):
            raise unknown_shape("a tensor that is used as a size or an index")
        return index(tensor)

    torch.Tensor.item = read_item
    torch.Tensor.numpy = read_array
    torch.Tensor.__index__ = read_index
    torch.Tensor.tolist = read_list
    fake_tensor.FakeTensor.tolist = read_list
    fake_tensor.FakeTensor.__format__ = lambda tensor, spec: (
        str(tensor) if tensor.dim() else format(tensor.item(), spec)
    )
