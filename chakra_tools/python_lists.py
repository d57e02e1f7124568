"""Chakra's IOInfo holds lists as Python prints them, and traces hold them as JSON. Convert between the two."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec

from chakra_tools.records import parse_json

# Strings that a plain replacement would spoil, or that Python would quote in its own way.
_UNSAFE_IN_A_STRING = re.compile(rb"true|false|null|[^ -&(-z]")
_PYTHON_SPELLINGS = {b'"': b"'", b"true": b"True", b"false": b"False", b"null": b"None"}
_DECIMAL_POINT = ord(".")


def python_list(text: bytes) -> bytes:
    return repr(parse_json(text)).encode()


cached_python_list = lru_cache(maxsize=1 << 14)(python_list)  # for shapes and types, which repeat


def python_literal_list(text: str) -> list[Any]:
    """Parse a list as Python prints it. Return an empty list if it does not parse."""
    import ast

    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, MemoryError, RecursionError, TypeError):
        return []
    return value if isinstance(value, list) else []


def python_lists(texts: Sequence[bytes]) -> list[bytes]:
    """Do what `python_list` does for many lists, several times faster.

    With plain strings and no floats, JSON and Python differ only in spacing and spelling. So all the lists are joined,
    with an empty object between them, and respelled in one pass.
    """
    joined = b",{},".join(texts)
    strings = b"".join(set(joined.split(b'"')[1::2]))
    has_objects = joined.count(b"{") != len(texts) - 1
    if b"\\" in joined or has_objects or _UNSAFE_IN_A_STRING.search(strings):
        return list(map(python_list, texts))

    respelled = msgspec.json.format(b"[%b]" % joined, indent=0)[1:-1]
    for in_json, in_python in _PYTHON_SPELLINGS.items():
        respelled = respelled.replace(in_json, in_python)
    lists = respelled.split(b", {}, ")
    if _DECIMAL_POINT in joined:
        for index in [index for index, text in enumerate(texts) if _DECIMAL_POINT in text]:
            lists[index] = cached_python_list(texts[index])
    return lists
