"""Message classes built at run time from schema/et_def.proto's descriptor.

Generated modules work only with some protobuf releases; a descriptor works with all.
"""

from __future__ import annotations

import os
from functools import cache
from typing import Any

from google.protobuf import descriptor_pool, message_factory

_PACKAGE = "chakra_tools"


def _file_descriptor() -> bytes:
    with open(os.path.join(os.path.dirname(__file__), "et_def.desc"), "rb") as stream:
        return stream.read()[3:]  # a set of one file: its key and two-byte length go


@cache
def _pool() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(_file_descriptor())
    return pool


def _class_in(pool: Any, name: str) -> Any:
    descriptor = pool.FindMessageTypeByName(f"{_PACKAGE}.{name}")
    factory: Any = message_factory
    if hasattr(factory, "GetMessageClass"):
        return factory.GetMessageClass(descriptor)
    return factory.MessageFactory(pool).GetPrototype(descriptor)


@cache
def message(name: str) -> Any:
    return _class_in(_pool(), name)


def unknown_fields_of(parsed: Any) -> bytes:
    """Return the fields that its class lacks, as they were encoded."""
    rest = type(parsed)()
    rest.CopyFrom(parsed)
    for field in rest.DESCRIPTOR.fields:
        rest.ClearField(field.name)
    return bytes(rest.SerializeToString())


@cache
def shallow_node() -> Any:
    """Return a Node class whose inner messages stay bytes. Most attributes repeat, and need parsing only once."""
    from google.protobuf import descriptor_pb2

    file = descriptor_pb2.FileDescriptorProto.FromString(_file_descriptor())
    fields = next(kind for kind in file.message_type if kind.name == "Node").field
    del fields[[field.name for field in fields].index("storage")]  # it is carried along with the unknown fields
    for field in fields:
        if field.type == field.TYPE_MESSAGE:
            field.type = field.TYPE_BYTES
            field.ClearField("type_name")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return _class_in(pool, "Node")
