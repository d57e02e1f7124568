"""Build shim.cpp for the installed PyTorch, once, and load it. This module must not import PyTorch."""

from __future__ import annotations

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from enum import IntEnum
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from chakra_tools import progress
from chakra_tools.errors import ChakraError
from chakra_tools.files import cache_folder

_SOURCE = Path(__file__).with_name("shim.cpp")
Listener = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class Action(IntEnum):
    """What the shim tells its listener."""

    NEW_STREAM = 0
    RECORD = 1
    BLOCK = 2
    SYNC_EVENT = 3
    SYNC_STREAM = 4
    SYNC_DEVICE = 5


def load_shim(scratch: str) -> ctypes.PyDLL:
    """Raise ChakraError with what is missing, if it cannot be built."""
    if sys.platform != "linux":
        raise ChakraError("it works only on Linux", "")
    spec = find_spec("torch")
    assert spec and spec.origin
    torch_folder = Path(spec.origin).parent
    identity = f"{torch_folder} {version('torch')} {_SOURCE.read_text()}"
    path = _cache_folder(scratch) / f"pretend-gpu-{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    if not path.exists():
        _build(torch_folder, path)
    try:
        ctypes.CDLL(str(torch_folder / "lib" / "libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
        ctypes.CDLL(str(torch_folder / "lib" / "libtorch.so"))  # a CUDA build's hooks, so that ours replace them
        shim = ctypes.PyDLL(str(path))
    except OSError as error:
        raise ChakraError(f"{path} does not load: {error}", "Remove that file, so that it is built again.") from None
    shim.resize_storage.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return shim


def _cache_folder(scratch: str) -> Path:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(scratch)
    return folder if os.access(folder, os.W_OK) else Path(scratch)


def _build(torch_folder: Path, path: Path) -> None:
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        raise ChakraError("it needs a C++20 compiler once, and there is none", "Install g++, or name one in CXX.")
    if listener := progress.listener.get():
        listener("Building the pretend GPU, once", 0, 1)
    libraries = torch_folder / "lib"
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # other dry runs may be building it too
        built = Path(folder, path.name)
        command = [compiler, "-std=c++20", "-shared", "-fPIC", "-w", str(_SOURCE), "-o", str(built)]
        command += [f"-I{torch_folder / 'include'}", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
        done = subprocess.run([*command, "-ltorch_cpu", "-lc10"], capture_output=True, text=True, errors="replace")
        if done.returncode:
            lines = done.stderr.splitlines()
            first_error = next((line for line in lines if "error" in line), " ".join(lines[-1:]))
            raise ChakraError(f"{compiler} cannot build it: {first_error}", "It needs C++20, as g++ 10 has.")
        built.replace(path)
