"""Kernels that a script brings along: Triton's, and extensions that it would build with nvcc.

They cannot run here. Each call becomes one kernel that reads and writes all its tensors.
"""

from __future__ import annotations

import importlib.abc
import importlib.util
import linecache
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

from chakra_tools.dryrun.recorded import OperatorInfo
from chakra_tools.dryrun.worker.calls import tensors_in
from chakra_tools.dryrun.worker.operators import footprint, most_flops
from chakra_tools.dryrun.worker.values import Values
from chakra_tools.records import Signature


def stand_in_for_extensions(values: Values) -> None:
    def of_pytorch(module: Any) -> None:
        module.load = lambda name, *_, **__: _Extension(name, values)
        module.load_inline = module.load

    def of_deepspeed(module: Any) -> None:
        module.OpBuilder.load = lambda builder, verbose=False: _Extension(builder.name, values)

    def of_triton(module: Any) -> None:
        def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
            function = getattr(kernel, "base_fn", None) or kernel.fn
            _launch(values, f"triton::{function.__name__}", _multiplies(function.__code__.co_filename), *args, **kwargs)

        module.JITFunction.run = run
        module.Autotuner.run = run

    patches: dict[str, Callable[[ModuleType], None]] = {
        "torch.utils.cpp_extension": of_pytorch,
        "deepspeed.ops.op_builder.builder": of_deepspeed,
        "triton.runtime": of_triton,
    }
    for name in patches.keys() & sys.modules.keys():
        patches.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _PatchOnImport(patches))


class _Extension:
    def __init__(self, name: str, values: Values) -> None:
        self._name = name
        self._values = values

    def __getattr__(self, function: str) -> Callable[..., None]:
        if function.startswith("__"):
            raise AttributeError(function)
        return partial(_launch, self._values, f"{self._name}::{function}", True)


@cache
def _multiplies(path: str) -> bool:
    """Tell whether a file of Triton kernels may have a matmul."""
    source = "".join(linecache.getlines(path))
    return not source or ".dot" in source


def _launch(values: Values, name: str, may_multiply: bool, /, *args: Any, **kwargs: Any) -> None:
    log = values.log
    tensors = tensors_in([args, list(kwargs.values())])
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.dim():
            values.forget(tensor)
    if any(not tensor.is_floating_point() and values.are_known([tensor]) for tensor in tensors if tensor.numel() > 1):
        text = f"{name} was not run, so any integers that it writes keep their old values"
        log.notes.say("warning", "extension_not_run", text)
    if not tensors:
        return
    log.end_fused_kernel()
    is_on_gpu = any(tensor.is_cuda for tensor in tensors)
    info = OperatorInfo(
        name=name,
        signature=Signature(tid=1),
        bytes=2 * sum(map(footprint, tensors)),
        dtype=str(tensors[-1].dtype).removeprefix("torch."),
        uses_tf32=False,
        tensors=len(tensors),
        elements=0,
        is_strided=False,
        place="gpu" if is_on_gpu else "host",
        most_flops=most_flops([*args, *kwargs.values()]) if may_multiply else 0,
    )
    event = log.event_of(log.operator_infos.add(info))
    if is_on_gpu:
        log.wait_for_inputs(tensors)
        log.launch(event, log.current)


class _PatchOnImport(importlib.abc.MetaPathFinder):
    def __init__(self, patches: dict[str, Callable[[ModuleType], None]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, *_: Any) -> Any:
        patch = self._patches.pop(name, None)
        spec = importlib.util.find_spec(name) if patch else None
        if patch is None or spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def executed(module: ModuleType) -> None:
            execute(module)
            patch(module)

        spec.loader.exec_module = executed  # type: ignore[method-assign]
        return spec
