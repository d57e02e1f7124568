"""Read an ASTRA-sim 1.0 text workload."""

from __future__ import annotations

import re
from dataclasses import dataclass

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.formats.byte_stream import ByteStream, ReadOptions
from chakra_tools.model import kinds
from chakra_tools.notes import Notes

COLLECTIVES = {
    "NONE": None,
    "ALLREDUCE": kinds.ALL_REDUCE,
    "ALLTOALL": kinds.ALL_TO_ALL,
    "ALLGATHER": kinds.ALL_GATHER,
    "REDUCESCATTER": kinds.REDUCE_SCATTER,
}
PARALLELISMS = (
    "MICRO",
    "DATA",
    "MODEL",
    "HYBRID_DATA_MODEL",
    "HYBRID_MODEL_DATA",
    "HYBRID_DLRM",
    "HYBRID_DLRM_ENHANCED",
)
FORWARD = "FWD"
INPUT_GRADIENT = "BWD_IG"
WEIGHT_GRADIENT = "BWD_WG"
PASSES = FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT
_COLUMNS = 12
_LAYOUT = "A layer has a name, an unused column, three times (time, collective, bytes), and an update time."


@dataclass(frozen=True)
class Part:
    time: int
    collective: str
    bytes: int


@dataclass(frozen=True)
class Layer:
    name: str
    parts: dict[str, Part]  # by pass


@dataclass
class Workload:
    text: str
    parallelism: str
    last_bottom_layer: int
    layers: list[Layer]


def read_workload(path: PathLike, notes: Notes) -> Workload:
    source = ByteStream(path, ReadOptions())
    text = b"".join(source.text()).decode().replace("\r\n", "\n").replace("\r", "\n")
    notes.count("repaired", "bad_bytes", "bytes that are not UTF-8", source.bad_bytes)
    lines = [(number, line.split()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
    if len(lines) < 3 or lines[0][1][0].upper() not in PARALLELISMS:
        raise ChakraError(
            f"{path} is not a text workload: it needs a parallelism, a layer count and layers.",
            f"Its first line must be one of {', '.join(PARALLELISMS)}.",
        )
    first, words = lines[0]
    second, count = lines[1]
    layers = [_layer(path, number, columns) for number, columns in lines[2:]]
    if _whole_number(path, second, count[0]) != len(layers):
        raise ChakraError(
            f"{path}, line {second}: it announces {count[0]} layers, and {len(layers)} follow.", "Correct the count."
        )
    workload = Workload(text, words[0].upper(), 0, layers)
    if "DLRM" in workload.parallelism:
        workload.last_bottom_layer = _whole_number(path, first, " ".join(words[1:2]))
        if layers[0].parts[FORWARD].collective != "ALLTOALL" or not 0 < workload.last_bottom_layer < len(layers):
            raise ChakraError(
                f"{path} is no DLRM workload.",
                "Its first layer must have an ALLTOALL in forward, and its last bottom layer must be a later one.",
            )
    return workload


def _whole_number(path: PathLike, line: int, word: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", word):
        raise ChakraError(f"{path}, line {line}: {word!r} is not a whole number.", "Write digits only.")
    return int(word)


def _layer(path: PathLike, line: int, columns: list[str]) -> Layer:
    if len(columns) < _COLUMNS:
        raise ChakraError(f"{path}, line {line}: it has {len(columns)} columns, not {_COLUMNS}.", _LAYOUT)
    parts = {}
    for name, first in zip(PASSES, (2, 5, 8), strict=True):
        time, collective, size = columns[first : first + 3]
        if collective.upper() not in COLLECTIVES:
            raise ChakraError(f"{path}, line {line}: {collective!r} is none of {', '.join(COLLECTIVES)}.", _LAYOUT)
        parts[name] = Part(_whole_number(path, line, time), collective.upper(), _whole_number(path, line, size))
    return Layer(columns[0], parts)
