"""Replace functions of the standard library, also where a module has already taken a reference to them."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

Function = Callable[..., Any]


class _Replacement:
    """Like a built-in function, and unlike a Python one, it does not become a method when a class holds it."""

    def __init__(self, original: Function, wrapper: Function) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original = original
        self._wrapper = wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._original.__name__


def wrap_everywhere(wrappers: dict[Function, Function]) -> None:
    """Have each function's callers call its wrapper, which gets the original as its first argument."""
    replacements = {id(original): _Replacement(original, wrapper) for original, wrapper in wrappers.items()}
    for module_name, module in list(sys.modules.items()):
        is_standard = module_name.partition(".")[0] in sys.stdlib_module_names
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if id(value) in replacements:
                setattr(module, name, replacements[id(value)])
            elif is_standard and isinstance(value, type):
                _replace_in_class(value, replacements)

    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        supported.update([replacements[id(function)] for function in supported if id(function) in replacements])


def _replace_in_class(owner: type, replacements: dict[int, _Replacement]) -> None:
    """pathlib and glob hold `os` functions as attributes, and tempfile as defaults of its methods."""
    for name, member in list(vars(owner).items()):
        function = member.__func__ if isinstance(member, staticmethod) else member
        if id(function) in replacements:
            setattr(owner, name, replacements[id(function)])
        elif isinstance(function, FunctionType) and function.__defaults__:
            function.__defaults__ = tuple(replacements.get(id(value), value) for value in function.__defaults__)
