"""Run `nn.DataParallel`, in which one process drives several GPUs, with a rank for each GPU.

Every rank runs the whole script, and records only what its own GPU does. The first GPU does all that lies outside
the replicas, such as the loss and the optimizer's step.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._utils import _flatten_dense_tensors, _take_tensors, _unflatten_dense_tensors
from torch.autograd import Function
from torch.nn.parallel import _functions

from chakra_tools.dryrun.messages import SHARED_HOST, Script
from chakra_tools.dryrun.worker.collectives import FakeCollectives
from chakra_tools.errors import ChakraError
from chakra_tools.records import WEIGHTS, Group

_BUCKET_BYTES = 10 << 20  # the default of torch.nn.parallel.comm
_ON_SHARED_HOST = (
    "DataParallel's GPUs share one Python process; the step time is that of a host for each, "
    "and the range's high end is that of their taking turns"
)


class Replica:
    """This rank's GPU. Where PyTorch expects a value for each GPU, it gets this one's again and again."""

    def __init__(self, script: Script, rank: int, collectives: FakeCollectives) -> None:
        self._script = script
        self._rank = rank
        self._collectives = collectives
        self._log = collectives.log
        self._group = Group("data_parallel", script.ranks, tuple(range(script.ranks)), "DataParallel")
        self._shares = [1] * script.ranks  # each GPU's rows of the latest batch
        self._has_begun = False

    def follow(self) -> None:
        """Put this rank's part in the place of PyTorch's four steps: scatter, replicate, apply and gather."""
        make = torch.nn.DataParallel.__init__

        @functools.wraps(make)
        def made(wrapper: Any, module: Any, device_ids: Any = None, *rest: Any, **options: Any) -> None:
            if device_ids is not None and len(device_ids) > torch.cuda.device_count():
                self._require_rank_for_each(device_ids)
            make(wrapper, module, device_ids, *rest, **options)

        torch.nn.DataParallel.__init__ = made
        _functions.Scatter.apply = self._scatter
        _functions.Gather.apply = self._gather
        vars(sys.modules["torch.nn.parallel.replicate"])["_broadcast_coalesced_reshape"] = self._broadcast
        for name in ("torch.nn.parallel", "torch.nn.parallel.data_parallel"):
            vars(sys.modules[name])["parallel_apply"] = self._apply

    def _require_rank_for_each(self, devices: Sequence[Any]) -> None:
        count = len(devices)
        if dist.is_initialized():
            raise ChakraError(
                f"it runs DataParallel on {count} GPUs within a process group, which a dry run cannot follow",
                "Give each process one GPU, with DistributedDataParallel.",
            )
        if count != self._script.ranks or count > self._script.gpus_per_node:
            raise ChakraError(
                f"it runs DataParallel on {count} GPUs of one node, and --ranks is {self._script.ranks}, "
                f"with {self._script.gpus_per_node} GPUs in a node",
                f"Give --ranks {count}, and --gpus-per-node {count} if a node has fewer.",
            )

    def _begin(self, devices: Sequence[Any]) -> None:
        self._require_rank_for_each(devices)
        if self._has_begun:
            return
        self._has_begun = True
        self._log.notes.say("warning", SHARED_HOST, _ON_SHARED_HOST)
        if self._rank:
            self._log.storages.forget_all()
        self.leave()

    # Whose work the script is doing

    def enter(self) -> None:
        self._log.is_muted = self._log.storages.is_elsewhere = False

    def leave(self) -> None:
        self._log.is_muted = self._log.storages.is_elsewhere = self._rank > 0

    @contextlib.contextmanager
    def _on_own_gpu(self) -> Iterator[None]:
        self.enter()
        try:
            yield
        finally:
            self.leave()

    def _received(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return this GPU's copy of a tensor of the first GPU's. The collective pays for it."""
        if not self._rank:
            return tensor.view_as(tensor)
        self._log.is_muted = True
        copy = tensor.clone()
        self._log.is_muted = False
        return copy

    def _record(self, kind: str, tensors: list[torch.Tensor], size_bytes: int | None = None) -> None:
        if size_bytes is None:
            size_bytes = sum(tensor.nbytes for tensor in tensors)
        self._collectives.within_process(kind, self._group, tensors, size_bytes)

    # PyTorch's four steps

    def _scatter(self, devices: Sequence[Any], sizes: Any, dim: int, batch: torch.Tensor) -> tuple[Any, ...]:
        if len(devices) == 1:
            return (batch.to(torch.device("cuda", torch.cuda._get_device_index(devices[0], optional=True))),)
        self._begin(devices)
        self._shares = list(sizes or (chunk.size(dim) for chunk in batch.chunk(len(devices), dim)))
        if len(self._shares) < len(devices) or not all(self._shares):
            raise ChakraError(
                f"DataParallel splits a batch of {batch.size(dim)} so that some of its {len(devices)} GPUs stay idle",
                "A dry run needs work for each. Use a larger batch, fewer GPUs, or drop_last=True if it is the last.",
            )
        home = torch.device("cuda", torch.cuda._get_device_index(devices[0], optional=True))
        return (_Scatter.apply(self, self._shares, dim, home, batch),) * len(devices)

    def _broadcast(self, tensors: Sequence[torch.Tensor], devices: Sequence[Any], detach: bool = False) -> Any:
        if len(devices) == 1:
            return [list(tensors)]
        self._begin(devices)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not detach):
            return [list(_Broadcast.apply(self, *tensors)) if tensors else []] * len(devices)

    def _apply(self, modules: Sequence[Any], inputs: Sequence[Any], kwargs_tup: Any = None, devices: Any = None) -> Any:
        index = 0
        if len(modules) > 1:
            self._begin(modules)
            index = self._rank
        args = inputs[index] if isinstance(inputs[index], list | tuple) else (inputs[index],)
        with self._on_own_gpu() if len(modules) > 1 else contextlib.nullcontext():
            return [modules[index](*args, **(kwargs_tup[index] if kwargs_tup else {}))] * len(modules)

    def _gather(self, device: Any, dim: int, *parts: torch.Tensor) -> Any:
        part = parts[self._rank if len(parts) == self._script.ranks else 0]
        shares = self._shares
        if not part.dim():
            part = part.view(1)
            shares = [1] * len(parts)
        if len(parts) == 1:
            return part.to(device)
        self._begin(parts)
        if device == "cpu" or torch.cuda._get_device_index(device, optional=True) != part.get_device():
            raise ChakraError(
                f"DataParallel gathers its outputs on device {device}, which is not its first GPU",
                "A dry run cannot follow that. Leave output_device out.",
            )
        rows = part.size(dim)
        own = shares[self._rank]
        sizes = [rows] * len(parts) if rows % own else [rows // own * share for share in shares]
        return _Gather.apply(self, sizes, dim, part)

    # What moves, in either direction. All ranks give the bytes of the largest part, since that one takes longest.

    def part_of(self, whole: torch.Tensor, sizes: list[int], dim: int, home: torch.device) -> torch.Tensor:
        part = whole.narrow(dim, sum(sizes[: self._rank]), sizes[self._rank])
        with self._on_own_gpu():
            if not whole.is_cuda:
                return part.to(home)
            part = self._received(part)
            self._record("scatter", [part], part.nbytes * max(sizes) // max(1, sizes[self._rank]))
        return part

    def whole_of(self, part: torch.Tensor, sizes: list[int], dim: int) -> torch.Tensor:
        with self._on_own_gpu():
            self._record("gather", [part], part.nbytes * max(sizes) // max(1, sizes[self._rank]))
        shape = list(part.shape)
        shape[dim] = sum(sizes)
        whole = part.new_empty(shape)
        self._collectives.values.forget(whole)
        return whole

    def copies_of(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with self._on_own_gpu():
            copies = list(map(self._received, tensors))
            self._log.storages.label(copies, WEIGHTS)
            for bucket in _take_tensors(copies, _BUCKET_BYTES):
                self._record("broadcast", bucket if self._rank else [_flatten_dense_tensors(bucket)])
        return copies

    def sums_of(self, gradients: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        sums: dict[int, torch.Tensor] = {}
        for bucket in _take_tensors(gradients, _BUCKET_BYTES):
            with self._on_own_gpu():
                flat = _flatten_dense_tensors(bucket)
                self._record("reduce", [flat])
            sums |= dict(zip(map(id, bucket), _unflatten_dense_tensors(torch.empty_like(flat), bucket), strict=True))
        return [sums[id(gradient)] for gradient in gradients]


class _Scatter(Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, replica: Replica, sizes: list[int], dim: int, home: Any, whole: Any) -> Any:
        context.split = replica, sizes, dim, whole.device
        return replica.part_of(whole, sizes, dim, home)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        replica, sizes, dim, device = context.split
        return None, None, None, None, replica.whole_of(gradient, sizes, dim).to(device)


class _Broadcast(Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, replica: Replica, *tensors: Any) -> Any:
        context.replica = replica
        copies = replica.copies_of(tensors)
        needs = context.needs_input_grad[1:]
        context.mark_non_differentiable(*(copy for copy, needed in zip(copies, needs, strict=True) if not needed))
        return tuple(copies)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return None, *context.replica.sums_of(gradients)


class _Gather(Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, replica: Replica, sizes: list[int], dim: int, part: Any) -> Any:
        context.split = replica, sizes, dim
        return replica.whole_of(part, sizes, dim)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        replica, sizes, dim = context.split
        part = replica.part_of(gradient, sizes, dim, gradient.device)
        replica.enter()  # autograd takes the latest nodes first, so the replica's follow, up to the broadcast
        return None, None, None, part
