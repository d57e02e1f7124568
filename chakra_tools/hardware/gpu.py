"""A GPU, as a data file describes it."""

from __future__ import annotations

import os
import re
from functools import cache
from pathlib import Path
from typing import Annotated

import msgspec

from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.records import DeviceProperties

FOLDER = Path(__file__).with_name("gpus")
Positive = Annotated[float, msgspec.Meta(gt=1e-6, lt=1e9)]
Count = Annotated[int, msgspec.Meta(gt=0, lt=1 << 20)]
IDEAL_US = 0.25, 1, 4, 16, 64, 256, 2048  # a curve has a point for each of these times at the full rate
Curve = Annotated[tuple[Positive, ...], msgspec.Meta(min_length=len(IDEAL_US), max_length=len(IDEAL_US))]
_LARGEST_FILE = 1 << 20
_CONTEXT_BYTES = 512 << 20  # an estimate of what the CUDA context and its libraries take


class Curves(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The share of the full rate that work of each size attains."""

    floor_us: Positive
    matmul: Curve
    memory: Curve


class Gpu(msgspec.Struct, forbid_unknown_fields=True, kw_only=True, omit_defaults=True):
    name: str
    kineto_names: list[str] = []
    capability: str = ""
    sms: Count
    memory_gb: Positive
    reported_share: Positive = 0.92  # of that, as the driver reports it; the default is that of cards with GDDR and ECC
    memory_bandwidth: Positive  # GB/s, as are the links, in each direction
    tflops: dict[str, Positive]  # dense, by dtype
    attained: dict[str, Positive] = {}  # the share of that which large matmuls reach
    streaming: Positive | None = None  # the share of the bandwidth that large elementwise kernels reach
    host_link: Positive = 31
    link: Positive  # to the other GPUs of its node
    link_per_peer: Positive | None = None  # where each pair has a link of its own
    fabric: str = "a100"  # the measured node whose collectives its own resemble
    gpus_per_node: Count = 8
    curves: Curves | None = None  # without them it has the typical GPU's
    sources: list[str] = []

    @property
    def label(self) -> str:
        """Its name, marked if it is that of one of our GPUs with other figures."""
        ours = next((gpu for gpu in known_gpus() if gpu.name == self.name), self)
        return self.name if ours == self else f"{self.name} (edited)"

    @property
    def is_amd(self) -> bool:
        return any("AMD" in name for name in self.kineto_names)

    @property
    def reported_bytes(self) -> int:
        return round(self.memory_gb * 2**30 * self.reported_share)


def read_data(path: PathLike, kind: type[msgspec.Struct], what: str) -> msgspec.Struct:
    import json

    try:
        with open(path, "rb") as stream:
            return msgspec.convert(json.loads(stream.read(_LARGEST_FILE)), kind, strict=False)
    except OSError as error:
        raise ChakraError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ChakraError(f"{path} is no {what} file: {error}.", "The manual's page on hardware shows one.") from error


def read_gpu(path: PathLike) -> Gpu:
    gpu = read_data(path, Gpu, "GPU")
    assert isinstance(gpu, Gpu)
    return gpu


@cache
def known_gpus() -> tuple[Gpu, ...]:
    return tuple(msgspec.json.decode(path.read_bytes(), type=Gpu) for path in sorted(FOLDER.glob("*.json")))


@cache
def _normalized(name: object) -> str:
    return re.sub(r"^(nvidia|tesla|amd|instinct)+", "", re.sub(r"[^a-z0-9]", "", str(name).lower()))


@cache
def _by_name(name: object) -> Gpu | None:
    return next(
        (gpu for gpu in known_gpus() if _normalized(name) in map(_normalized, (gpu.name, *gpu.kineto_names))), None
    )


def gpu_named(name: PathLike) -> Gpu:
    """Find a GPU by its short name, by Kineto's name for it, or by the path of its file."""
    text = os.fspath(name)
    if text.endswith(".json") or os.path.isfile(text):
        return read_gpu(name)
    if gpu := _by_name(text):
        return gpu
    similar = _similar_names(text)
    hint = f"Did you mean {' or '.join(similar)}? " if similar else ""
    raise ChakraError(f"No GPU is named {text!r}.", f"{hint}`chakra gpus` lists them.")


def _similar_names(text: str) -> list[str]:
    from difflib import get_close_matches

    wanted = _normalized(text)
    short_names = {_normalized(alias): gpu.name for gpu in known_gpus() for alias in (*gpu.kineto_names, gpu.name)}
    similar = [alias for alias in short_names if wanted and alias.startswith(wanted)]
    similar = similar or get_close_matches(wanted, short_names)
    return list(dict.fromkeys(short_names[alias] for alias in similar))


def gpu_of(device: DeviceProperties) -> tuple[Gpu | None, bool]:
    """Return the GPU that Kineto describes, and whether it was guessed from its capability, SMs and memory."""
    if gpu := _by_name(device.get("name", "")):
        return gpu, False
    capability = f"{device.get('computeMajor')}.{device.get('computeMinor')}"
    memory = device.get("totalGlobalMem")
    alike = [gpu for gpu in known_gpus() if (gpu.capability, gpu.sms) == (capability, device.get("numSms"))]
    fitting = [gpu for gpu in alike if isinstance(memory, int) and abs(memory / 2**30 / gpu.memory_gb - 1) < 0.1]
    return max(fitting, key=lambda gpu: gpu.link, default=None), True


def usable_bytes(gpu: Gpu) -> int:
    """Return how much of the GPU's memory tensors can use."""
    return without_context(gpu.reported_bytes)


def without_context(total_bytes: int) -> int:
    return max(0, total_bytes - _CONTEXT_BYTES)


def as_device(gpu: Gpu) -> DeviceProperties:
    return {"name": gpu.name, "numSms": gpu.sms, "totalGlobalMem": gpu.reported_bytes}
