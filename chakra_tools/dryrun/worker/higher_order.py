"""Operators that take functions as arguments."""

from __future__ import annotations

from typing import Any

import torch

from chakra_tools.dryrun.worker import flex
from chakra_tools.dryrun.worker.values import Values
from chakra_tools.errors import ChakraError

_KEYS = torch._C.DispatchKey


def run(operator: Any, args: Any, kwargs: dict[str, Any], values: Values) -> Any:
    """Call it within the dry run's mode, which then sees what the operator runs."""
    name = operator.name()
    if name == "flex_attention":
        return flex.forward(values, *args)
    if name == "flex_attention_backward":
        return flex.backward(values, *args)
    for key in (_KEYS.CompositeExplicitAutograd, _KEYS.BackendSelect, _KEYS.CUDA):
        if key in operator.py_kernels:
            return operator.py_kernels[key](*args, **kwargs)
    raise ChakraError(f"a dry run cannot follow the operator {name}", "")
