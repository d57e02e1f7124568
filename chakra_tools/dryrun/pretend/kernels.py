"""Give the pretend GPU the kernels whose mere presence decides which path PyTorch takes."""

from __future__ import annotations

import ctypes
import warnings
from functools import partial
from typing import Any

import torch

from chakra_tools.dryrun.worker import attention
from chakra_tools.dryrun.worker.values import Values
from chakra_tools.hardware.gpu import Gpu

_KEYS = torch._C.DispatchKey
# PyTorch calls these with all modes switched off, as when it builds a tensor from a list.
_CALLED_WITHOUT_MODES = ("copy_", "_local_scalar_dense", "fill_.Scalar", "zero_")
_libraries: list[Any] = []  # their kernels last as long as they do


def register(shim: ctypes.PyDLL, values: Values, gpu: Gpu, attention_backend: str | None) -> None:
    def run(operator: Any, *args: Any, **kwargs: Any) -> Any:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return values.run(values.call_of(operator, args, kwargs))

    aten = torch.library.Library("aten", "IMPL")
    everything = torch.library.Library("_", "IMPL")
    _libraries.extend([aten, everything])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a CUDA build's kernels
        everything.fallback(run, "CUDA")
        attention.choose_as_cuda(aten, "CUDA", gpu.capability, attention_backend, values.log.notes)
        for name in (*_CALLED_WITHOUT_MODES, "_fused_rms_norm", *_fused_on_cuda()):
            packet, _, overload = name.partition(".")
            aten.impl(name, partial(run, getattr(getattr(torch.ops.aten, packet), overload or "default")), "CUDA")
    _resize_storages(shim, values)


def _fused_on_cuda() -> list[str]:
    """Return the operators, such as silu_backward, that a device without a kernel of its own takes apart."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    names = set(registered("CompositeImplicitAutograd")) & set(registered("CPU"))
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def _resize_storages(shim: ctypes.PyDLL, values: Values) -> None:
    """The Python binding of a storage does not go through the dispatcher, and has CUDA's code only in a CUDA build."""
    resize = torch.UntypedStorage.resize_
    clone = torch.UntypedStorage.clone

    def resized(storage: Any, size: int) -> Any:
        if storage.device.type != "cuda":
            return resize(storage, size)
        shim.resize_storage(storage._cdata, size)
        values.storages.resized(storage)
        return storage

    def cloned(storage: Any) -> Any:
        if storage.device.type != "cuda":
            return clone(storage)
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()

    torch.UntypedStorage.resize_ = resized
    torch.UntypedStorage.clone = cloned
