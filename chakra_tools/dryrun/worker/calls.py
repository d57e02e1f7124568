"""One call of an operator, with what all calls on tensors of the same layouts have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from chakra_tools.dryrun.worker.layouts import Recipe
from chakra_tools.dryrun.worker.traits import Traits

_Tensor = torch.Tensor
_SEQUENCES = (list, tuple)
_OPAQUE = (torch.Generator, torch.ScriptObject)


@dataclass(slots=True)
class Shared:
    """It is filled in as it is needed."""

    recipe: Recipe | None = None
    info_index: int | None = None
    is_gpu_kernel: bool = False  # once it is known to be one


class Call:
    __slots__ = ("args", "inputs", "kwargs", "operator", "shared", "traits")

    def __init__(
        self, operator: Any, traits: Traits, args: Any, kwargs: dict[str, Any], known: dict[object, Shared]
    ) -> None:
        self.operator = operator
        self.traits = traits
        self.args = args
        self.kwargs = kwargs
        self.inputs: list[torch.Tensor] = []
        key: tuple[Any, ...] = (traits, self._key(args))
        if kwargs:
            key += (*kwargs, self._key(kwargs.values()))
        shared = known.get(key)
        if shared is None:
            shared = Shared()
            known[key] = shared
        self.shared = shared

    def _key(self, values: Any) -> tuple[Any, ...]:
        """An optimizer's scalars change in each step, so floats count only where they decide a shape."""
        key: list[Any] = []
        for value in values:
            kind = type(value)
            if isinstance(value, _Tensor):
                self.inputs.append(value)
                key.append((value.shape, value.stride(), value.dtype, value.device))
            elif kind is int or value is None:
                key.append(value)
            elif isinstance(value, _SEQUENCES):
                key.append(self._key(value))
            elif kind in _OPAQUE or (kind is float and not self.traits.floats_decide_shapes):
                key.append(kind)
            else:
                key.append((kind, value))
        return tuple(key)

    def arguments(self) -> list[Any]:
        """Return all arguments in the schema's order, with their defaults."""
        arguments = list(self.args)
        for name, default in self.traits.parameters[len(arguments) :]:
            arguments.append(self.kwargs.get(name, default))
        return arguments

    def named(self) -> dict[str, Any]:
        return {name: value for (name, _), value in zip(self.traits.parameters, self.arguments(), strict=True)}

    def written(self) -> list[torch.Tensor]:
        if not self.traits.written:
            return []
        arguments = self.arguments()
        return tensors_in([arguments[position] for position in self.traits.written])


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, _Tensor):
        return [value]
    tensors = []
    if isinstance(value, _SEQUENCES):
        for item in value:
            tensors += tensors_in(item)
    return tensors
