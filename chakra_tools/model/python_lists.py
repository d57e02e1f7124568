"""Chakra's IOInfo holds lists as Python prints them; traces hold them as JSON."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from chakra_tools.records import parse_json

_RESPELLED_INSIDE = re.compile(rb"true|false|null|[^ -&(-z]")  # or anything else that Python would quote its own way


def python_list(text: bytes) -> bytes:
    return repr(parse_json(text)).encode()


def python_literal_list(text: str) -> list[Any]:
    """The way back; empty where the text does not parse."""
    import ast

    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, MemoryError, RecursionError, TypeError):
        return []
    return value if isinstance(value, list) else []


def python_lists(texts: Sequence[bytes]) -> list[bytes]:
    """The same for many lists, several times faster: with plain strings and no floats, only the spelling differs."""
    joined = b",{},".join(texts)
    strings = b"".join(set(joined.split(b'"')[1::2]))
    if b"\\" in joined or joined.count(b"{") != len(texts) - 1 or _RESPELLED_INSIDE.search(strings):
        return list(map(python_list, texts))
    spaced = msgspec.json.format(b"[%b]" % joined, indent=0)[1:-1]
    respelled = (
        spaced.replace(b'"', b"'").replace(b"true", b"True").replace(b"false", b"False").replace(b"null", b"None")
    )
    dot = ord(".")
    if dot not in joined:
        return respelled.split(b", {}, ")
    return [
        python_list(text) if dot in text else done for text, done in zip(texts, respelled.split(b", {}, "), strict=True)
    ]
