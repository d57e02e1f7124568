"""Follow annotations, modules and optimizers, and turn off what a dry run must not do."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules import module
from torch.optim.optimizer import register_optimizer_step_post_hook

from chakra_tools.dryrun.worker.event_log import Log
from chakra_tools.dryrun.worker.values import Values
from chakra_tools.records import GRADIENTS, OPTIMIZER_STATE, WEIGHTS


def follow_annotations(log: Log) -> None:
    def enter(record: Any) -> Any:
        record.handle = log.open(record.name) if log.is_on else None
        if "DataLoader" in record.name:
            log.loading += 1
        return record

    def leave(record: Any, *_: object) -> None:
        if "DataLoader" in record.name:
            log.loading -= 1
        log.close(record.handle)

    record_function = torch.autograd.profiler.record_function
    record_function.__enter__ = enter
    record_function.__exit__ = leave


def follow_modules(log: Log) -> None:
    """Track the current module, and label storages as weights, gradients or optimizer state."""
    label = log.storages.label

    def enter(called: Any, _: Any) -> None:
        log.modules.append(type(called).__name__)
        if log.is_on:
            label([*called._parameters.values(), *called._buffers.values()], WEIGHTS)

    def leave(*_: Any) -> None:
        del log.modules[-1:]

    def stepped(optimizer: Any, *_: Any) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        label((value for state in optimizer.state.values() for value in state.values()), OPTIMIZER_STATE)
        label((weight.grad for weight in weights), GRADIENTS)
        label(weights, WEIGHTS)

    module.register_module_forward_pre_hook(enter)
    module.register_module_forward_hook(leave, always_call=True)
    register_optimizer_step_post_hook(stepped)
    resize = torch.UntypedStorage.resize_

    def resized(storage: Any, size: int) -> Any:
        resize(storage, size)
        log.storages.resized(storage)
        return storage

    torch.UntypedStorage.resize_ = resized


def accept_fakes(values: Values) -> None:
    for name in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        importlib.import_module(name)._foreach_supported_types.append(FakeTensor)
    swap = torch.utils.swap_tensors

    def swapped(*tensors: Any) -> None:
        values.fakes.mode.fake_tensor_converter.meta_converter.tensor_memo.clear()  # its weak references forbid a swap
        swap(*tensors)

    torch.utils.swap_tensors = swapped


def turn_off_side_effects(log: Log) -> None:
    def uncompiled(model: Any = None, **_: Any) -> Any:
        log.notes.say("warning", "not_compiled", "torch.compile is off: the prediction is of the eager program")
        return uncompiled if model is None else model

    torch.compile = uncompiled
    iterate: Callable[[Any], Any] = torch.utils.data.DataLoader.__iter__

    def in_this_process(loader: Any) -> Any:
        log.notes.say("guessed", "loader_free", "the data loader is taken to keep up, and costs no time")
        vars(loader).update(num_workers=0, persistent_workers=False, pin_memory=False, timeout=0, prefetch_factor=None)
        return iterate(loader)

    torch.utils.data.DataLoader.__iter__ = in_this_process
