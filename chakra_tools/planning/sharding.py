"""Data parallelism: the gathering of sharded weights, the reduction of their gradients, and their update."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from chakra_tools.hardware.op_spec import OpSpec, op_spec
from chakra_tools.hardware.tensors import Tensor
from chakra_tools.planning import groups
from chakra_tools.planning.frameworks import FRAMEWORKS
from chakra_tools.planning.layout import Layout, Training
from chakra_tools.planning.operators import Collective


class Parameters(NamedTuple):
    """How many one rank computes with. Each kind is sharded over a group of its own."""

    dense: int
    expert: int

    @property
    def total(self) -> int:
        return self.dense + self.expert


class Transfer(NamedTuple):
    """Collectives that may run beside computing, and the kernels that they need on the compute stream."""

    collectives: tuple[Collective, ...]
    kernels: tuple[OpSpec, ...]  # after a gather, or before a reduction


def _shards(parameters: Parameters, layout: Layout) -> Iterator[tuple[str, Tensor, int]]:
    """Yield the purpose of each kind's group, its parameters as one flat tensor, and the group's size."""
    for purpose, count in ((groups.DATA, parameters.dense), (groups.EXPERT_DATA, parameters.expert)):
        if count:
            size = groups.size_of(layout, purpose)
            yield purpose, Tensor((-(-count // size) * size,)), size


def owned(parameters: Parameters, layout: Layout) -> int:
    """Return how many of the parameters this rank's optimizer updates."""
    return sum(whole.elements // size for _, whole, size in _shards(parameters, layout))


def gather(parameters: Parameters, training: Training, layout: Layout) -> Transfer:
    """Return what gives each rank the whole weights."""
    framework = FRAMEWORKS[training.framework]
    collectives = []
    kernels = []
    for purpose, whole, size in _shards(parameters, layout):
        if size > 1:
            collectives.append(Collective("all_gather", framework.gathered(whole.shard(size), training), purpose))
        kernels += framework.after_gather(whole, size)
    return Transfer(tuple(collectives), tuple(kernels))


def reduce(parameters: Parameters, training: Training, layout: Layout) -> Transfer:
    """Return what gives each rank the sum of its part of the gradients."""
    framework = FRAMEWORKS[training.framework]
    collectives = []
    kernels = []
    for purpose, whole, size in _shards(parameters, layout):
        if size > 1:
            collectives.append(Collective("reduce_scatter", whole.to(framework.reduction_dtype), purpose))
        kernels += framework.before_reduction(whole, size, layout)
    return Transfer(tuple(collectives), tuple(kernels))


class DataParallel(NamedTuple):
    gather: Transfer
    reduction: Transfer
    accumulation: tuple[OpSpec, ...]  # adds a further microbatch's gradients to the earlier ones


@lru_cache(maxsize=64)
def data_parallel(parameters: Parameters, training: Training, layout: Layout) -> DataParallel:
    """Return all that data parallelism does with one block's parameters."""
    accumulation = FRAMEWORKS[training.framework].accumulation(parameters.total, owned(parameters, layout), layout)
    return DataParallel(gather(parameters, training, layout), reduce(parameters, training, layout), tuple(accumulation))


def gradient_norm(parameters: Parameters, layout: Layout) -> OpSpec:
    return op_spec("aten::_foreach_norm", [Tensor((max(1, owned(parameters, layout)),), "float32")], [])


def update(parameters: Parameters, training: Training, layout: Layout) -> list[OpSpec]:
    """Clip the gradients, and step AdamW."""
    state = Tensor((max(1, owned(parameters, layout)),), "float32")
    return [
        op_spec("aten::_foreach_mul_", [state], [state]),
        op_spec("aten::_fused_adamw_", [state] * 4, [state] * 3),
        *FRAMEWORKS[training.framework].after_update(parameters.total, state),
    ]
