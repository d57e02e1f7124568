"""Operators that touch only some rows of their largest tensor."""

from __future__ import annotations

import re
from collections.abc import Callable
from math import prod

from chakra_tools.kernels.tensors import Argument, Tensor

_SPARSE = re.compile(
    r"embedding|lookup|cache|paged|sparse|index(?!_of)|gather(?!_)|scatter(?!_tensor)|aten::(take|put_?)$",
    re.IGNORECASE,
)
_DENSE = re.compile(r"all_?gather|reduce_scatter|embedding_dense_backward|masked_scatter|triton_", re.IGNORECASE)
Touched = tuple[int, int]  # elements, and bytes read and written


def is_sparse(name: str) -> bool:
    return bool(_SPARSE.search(name)) and not _DENSE.search(name)


def _first(args: list[Argument], index: int) -> Tensor:
    return args[index].tensors[0]


def _traffic(elements: int, like: Tensor, passes: int = 2) -> Touched:
    return elements, passes * elements * like.item_size


def _embedding(args: list[Argument]) -> Touched:
    return _traffic(_first(args, 1).elements * _first(args, 0).shape[1], _first(args, 0))


def _embedding_bag(args: list[Argument]) -> Touched:
    table = _first(args, 0)
    indices = _first(args, 1)
    bags = _first(args, 2)
    return indices.elements * table.shape[1], (indices.elements + bags.elements) * table.shape[1] * table.item_size


def _index_select(args: list[Argument]) -> Touched:
    source = _first(args, 0)
    return _traffic(_first(args, 2).elements * prod(source.shape) // source.shape[args[1].value], source)


def _into_cache(args: list[Argument]) -> Touched:
    key = _first(args, 0)
    value = _first(args, 1)
    return _traffic(key.elements + value.elements, key)


_FORMULAS: dict[str, Callable[[list[Argument]], Touched]] = {
    r"aten::embedding": _embedding,
    r"aten::_?embedding_bag(_forward_only)?": _embedding_bag,
    r"aten::index_select": _index_select,
    r"aten::gather": lambda args: _traffic(_first(args, 2).elements, _first(args, 0)),
    r"aten::take": lambda args: _traffic(_first(args, 1).elements, _first(args, 0)),
    r"aten::scatter_": lambda args: _traffic(_first(args, 2).elements, _first(args, 0)),
    r"aten::scatter_(add|reduce)_": lambda args: _traffic(_first(args, 2).elements, _first(args, 0), 3),
    r"aten::index_copy_": lambda args: _traffic(_first(args, 3).elements, _first(args, 0)),
    r"aten::index_add_": lambda args: _traffic(_first(args, 3).elements, _first(args, 0), 3),
    r".*::(reshape_and_cache\w*|concat_and_cache_mla)": _into_cache,
}
_WRITES_WHAT_IT_READS = re.compile(r"aten::(embedding|index_select|gather|index|take)")


def touched(name: str, inputs: list[Argument], outputs: list[Argument]) -> Touched | None:
    """Return the elements and the bytes that the operator touches, or None if its arguments do not tell."""
    try:
        if outputs and _WRITES_WHAT_IT_READS.fullmatch(name):
            return _traffic(_first(outputs, 0).elements, _first(outputs, 0))
        formula = next((formula for named, formula in _FORMULAS.items() if re.fullmatch(named, name)), None)
        traffic = formula(inputs) if formula else None
    except (IndexError, TypeError, ZeroDivisionError):
        return None
    return traffic if traffic and traffic[1] else None
