"""Find the body of a `torch.library.custom_op`, where it only calls PyTorch and can therefore be followed."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

_bodies: dict[Any, Callable[..., Any] | None] = {}


def plain_body(operator: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """Return the operator's function, or None if it calls anything else or needs its tensors' values."""
    if operator not in _bodies:
        definition = OPDEFS.get(operator._schema.name)
        body = definition._init_fn if definition and list(definition._backend_fns) in ([None], ["cuda"]) else None
        is_plain = inspect.isfunction(body) and _uses_only_torch(body) and _runs_on_shapes(body, args, kwargs)
        _bodies[operator] = body if is_plain else None
    return _bodies[operator]


def _uses_only_torch(body: Callable[..., Any]) -> bool:
    """Tell whether it names nothing but PyTorch and constants. An extension could crash on tensors with no memory."""
    used = inspect.getclosurevars(body)
    has_imports = any(instruction.opname == "IMPORT_NAME" for instruction in dis.get_instructions(body))
    return (
        not has_imports
        and "ops" not in body.__code__.co_names
        and all(
            isinstance(value, int | float | str) or (isinstance(value, ModuleType) and _is_known(value))
            for value in (*used.globals.values(), *used.nonlocals.values())
        )
    )


def _is_known(module: ModuleType) -> bool:
    return module.__name__ in ("math", "torch", "torch.nn.functional")


def _runs_on_shapes(body: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    with _disable_current_modes():
        args, kwargs = tree_map_only(torch.Tensor, lambda x: torch.empty_like(x, device="meta"), (args, kwargs))
        try:
            body(*args, **kwargs)
        except Exception:
            return False
    return True
