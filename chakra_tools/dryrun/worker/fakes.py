"""Run operators on fake tensors. A result's layout is remembered, which is several times as fast as PyTorch's cache."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

_CPU = torch.device("cpu")
_META = torch.device("meta")


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: Any
    offset: int  # from its base's
    base: int | None  # the input that it is a view of


class _Same(NamedTuple):
    input: int


class _Unusual(Exception):
    """The result cannot be made again from its layout."""


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_conj()
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return type(value), value


class Fakes:
    def __init__(self) -> None:
        self.mode = FakeTensorMode()
        self._recipes: dict[object, Any] = {}

    def run(self, operator: Any, args: Any, kwargs: Any, inputs: list[FakeTensor]) -> Any:
        key = operator, _key(args), *((name, _key(value)) for name, value in kwargs.items())
        if key in self._recipes and (not operator.is_view or inputs[0].untyped_storage().nbytes()):  # FSDP frees some
            return self._made(self._recipes[key], inputs)
        shapes = [tensor.shape for tensor in inputs]
        with self.mode:
            result = operator(*args, **kwargs)
        if torch.Tag.inplace_view not in operator.tags and shapes == [tensor.shape for tensor in inputs]:
            with suppress(_Unusual):
                self._recipes[key] = _recipe(result, inputs, operator)
        return result

    def _made(self, recipe: Any, inputs: list[FakeTensor]) -> Any:
        if isinstance(recipe, _Same):
            return inputs[recipe.input]
        if not isinstance(recipe, _Layout):
            return recipe and type(recipe)(self._made(part, inputs) for part in recipe)
        if recipe.base is None:
            meta = torch.empty_strided(recipe.shape, recipe.stride, dtype=recipe.dtype, device=_META)
        else:
            base = inputs[recipe.base]
            meta = torch.empty(0, dtype=recipe.dtype, device=_META)
            meta.set_(base.untyped_storage(), base.storage_offset() + recipe.offset, recipe.shape, recipe.stride)
        return FakeTensor(self.mode, meta, _CPU)


def _recipe(result: Any, inputs: list[FakeTensor], operator: Any) -> Any:
    if type(result) in (list, tuple):
        return type(result)(_recipe(part, inputs, operator) for part in result)
    if result is None:
        return None
    if not isinstance(result, FakeTensor) or result.layout != torch.strided or result.is_conj() or result.is_neg():
        raise _Unusual
    if len(set(map(id, inputs))) < len(inputs) or "as_strided" in operator._schema.name:  # its offset is absolute
        raise _Unusual
    for index, tensor in enumerate(inputs):
        if tensor is result:
            return _Same(index)
    base = next(
        (index for index, tensor in enumerate(inputs) if tensor.untyped_storage() is result.untyped_storage()), None
    )
    offset = result.storage_offset() - (0 if base is None else inputs[base].storage_offset())
    if base is None and offset:
        raise _Unusual
    if base is not None and result.dtype != inputs[base].dtype:
        raise _Unusual
    return _Layout(tuple(result.shape), result.stride(), result.dtype, offset, base)
