"""The names and types of our attributes, and their encoding by the protobuf library."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from chakra_tools.formats.schema import message

FORMAT_VERSION = 1
TIME_ATTRS = ("start_ns", "duration_ns", "inclusive_ns", "exclusive_ns")
HOST_HEADER_ATTRS = {"schema": "string", "pid": "uint64", "time": "string", "start_ts": "uint64", "finish_ts": "uint64"}
# Field: attribute, type. Each is written unless it has its default.
SIMULATED_ATTRS = {
    "comm_type": ("comm_type", "int64"),
    "comm_size": ("comm_size", "int64"),
    "pg_name": ("pg_name", "string"),
    "comm_src": ("comm_src", "int32"),
    "comm_dst": ("comm_dst", "int32"),
    "comm_tag": ("comm_tag", "int32"),
    "involved_dim": ("involved_dim", "bool_list"),
    "stand_in": ("comm_stand_in", "string"),
}
COMM_ATTRS = {
    "kind": ("comm_kind", "string"),
    "bytes": ("comm_bytes", "int64"),
    "group": ("comm_group", "string"),
    "sequence": ("comm_sequence", "int64"),
    "peer": ("comm_peer", "int64"),
    "local_peer": ("comm_local_peer", "int64"),
    "channel": ("comm_channel", "int64"),
    "in_splits": ("comm_in_splits", "int64_list"),
    "out_splits": ("comm_out_splits", "int64_list"),
    "batch": ("comm_batch", "uint64"),
    "issued_by": ("comm_call", "uint64"),
    "awaited_by": ("comm_wait", "uint64"),
    "anchor": ("comm_anchor", "int64_list"),
    "speedup": ("comm_speedup", "double"),
}
KERNEL_ATTRS = {"family": ("family", "string"), "dtype": ("dtype", "string"), "grid": ("grid", "int64_list")}
PREDICTION_ATTR = "chakra_tools_changes"  # on another tool's graph, which has no account to hold them


def wrapped(value: int, kind: str) -> int:
    """Keep the low bits that fit the type, as C would. Traces hold such values as an unsigned -1."""
    bits = 32 if "32" in kind else 64
    value &= (1 << bits) - 1
    is_negative = not kind.startswith("u") and value >= 1 << (bits - 1)
    return value - (1 << bits) if is_negative else value


@lru_cache(maxsize=1 << 14, typed=True)
def encode_attribute(name: str, kind: str, value: Any) -> bytes:
    attribute = message("AttributeProto")(name=name)
    if kind.endswith("_list"):
        getattr(attribute, kind).SetInParent()
        getattr(attribute, kind).values.extend([wrapped(item, kind) for item in value] if "int" in kind else value)
    elif kind == "string":
        attribute.string_val = value.encode(errors="replace").decode()
    else:
        setattr(attribute, f"{kind}_val", wrapped(value, kind) if "int" in kind else value)
    data: bytes = attribute.SerializeToString()
    return data


@lru_cache(maxsize=1 << 14)
def decode_attribute(data: bytes) -> tuple[str, Any]:
    """Return its name and its value."""
    attribute = message("AttributeProto").FromString(data)
    kind = attribute.WhichOneof("value")
    if kind is None:
        return attribute.name, None
    value = getattr(attribute, kind)
    return attribute.name, tuple(value.values) if kind.endswith("_list") else value
