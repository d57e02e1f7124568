"""Pieces of protobuf's wire format, from which nodes are joined.

The protobuf library encodes each distinct attribute once. Only the numbers that differ from node to node are encoded
here. A test holds the result equal to the library's.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from chakra_tools.formats.attributes import encode_attribute

ABSENT = -1  # a number whose field is left out
MOST_VARINT_BYTES = 10
ATTR_KEY = b"\x52"  # of Node.attr

cached = lru_cache(maxsize=1 << 14)

# A varint holds 7 bits in each byte, lowest first. The top bit of a byte says that another follows.
_BYTES = [bytes([value]) for value in range(256)]
_ONE_BYTE = _BYTES[:128]
_TWO_BYTES = [low + high for high in _BYTES[1:128] for low in _BYTES[128:]]
_VARINTS = _ONE_BYTE + _TWO_BYTES  # of the numbers under 2**14
LOW_14_BITS = [low + high for high in _BYTES[128:] for low in _BYTES[128:]]  # how each longer varint starts

# What stands before a varint, by the varint's length.
Prefixes = tuple[bytes, ...]


def varint(value: int) -> bytes:
    if value < 16384:
        return _VARINTS[value]
    high_bits = value >> 14
    return LOW_14_BITS[value & 16383] + (_VARINTS[high_bits] if high_bits < 16384 else _cached_varint(high_bits))


_cached_varint = cached(varint)


def field(key: bytes, data: bytes) -> bytes:
    """Return a length-delimited field."""
    return key + varint(len(data)) + data


@cached
def attr(name: str, kind: str, value: Any) -> bytes:
    """Return an attribute, as a field of its node."""
    return field(ATTR_KEY, encode_attribute(name, kind, value))


@cached
def attr_prefixes(name: str, kind: str) -> Prefixes:
    """Return the bytes of an integer attribute up to its value, which stands last."""
    prefixes = [b""]
    for length in range(1, MOST_VARINT_BYTES):
        smallest_of_that_length = 1 << 7 * (length - 1)
        prefixes.append(attr(name, kind, smallest_of_that_length)[:-length])
    return tuple(prefixes)


def count_attr(name: str, kind: str, value: int) -> bytes:
    """Return the same as `attr`, more quickly for numbers that seldom repeat."""
    if not 0 <= value < 1 << 63:
        return attr(name, kind, value)
    number = varint(value)
    return attr_prefixes(name, kind)[len(number)] + number


def scalar_prefixes(key: bytes) -> Prefixes:
    return (key,) * (MOST_VARINT_BYTES + 1)


def packed_prefixes(key: bytes) -> Prefixes:
    """Return the prefixes for a packed list of one number."""
    return tuple(key + length for length in _BYTES[: MOST_VARINT_BYTES + 1])


def number_fields(prefixes: Prefixes, values: Sequence[int], omit_zero: bool = False) -> list[bytes]:
    """Return each value as a varint after its prefix, and nothing for ABSENT. Protobuf omits a scalar that is zero."""
    one_byte = [prefixes[1] + number for number in _ONE_BYTE]
    one_byte.append(b"")  # ABSENT takes the last
    if omit_zero:
        one_byte[0] = b""
    two_bytes = prefixes[2]
    if max(values) < 16384:
        return [one_byte[n] if n < 128 else two_bytes + _VARINTS[n] for n in values]
    return [one_byte[n] if n < 128 else prefixes[len(number := varint(n))] + number for n in values]


def with_lengths(messages: list[bytes]) -> list[bytes]:
    """Return each message with its length in front, as it stands in a file."""
    if max(map(len, messages)) < 16384:
        return [_VARINTS[len(message)] + message for message in messages]
    return [varint(len(message)) + message for message in messages]
