"""What a framework does with weights and gradients: Megatron's distributed optimizer, and torchtitan's FSDP2."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from chakra_tools.planning import groups
from chakra_tools.planning.layout import Layout, Training
from chakra_tools.planning.operators import Exchange, Kernel, Tensor, pointwise


class Parameters(NamedTuple):
    """How many one rank computes with. Each kind is sharded over a group of its own."""

    dense: int
    expert: int

    @property
    def total(self) -> int:
        return self.dense + self.expert


class Transfer(NamedTuple):
    """Collectives that may run beside computing, and the kernels that they need on the compute stream."""

    exchanges: tuple[Exchange, ...]
    kernels: tuple[Kernel, ...]  # after a gather, or before a reduction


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
    exchanges = []
    kernels = []
    for purpose, whole, size in _shards(parameters, layout):
        shard = whole.shard(size)
        if size > 1:
            exchanges.append(Exchange("all_gather", shard, purpose))
        if not training.is_megatron:
            kernels.append(pointwise("aten::_foreach_copy_", [shard.to("float32")], [shard]))
            if size > 1:
                kernels.append(pointwise("fsdp::all_gather_copy_in", [shard], [shard]))
                kernels.append(pointwise("fsdp::split_with_sizes_copy", [whole], [whole]))
    return Transfer(tuple(exchanges), tuple(kernels))


def reduce(parameters: Parameters, training: Training, layout: Layout) -> Transfer:
    """Both frameworks reduce in float32."""
    exchanges = []
    kernels = []
    for purpose, whole, size in _shards(parameters, layout):
        wide = whole.to("float32")
        if size > 1:
            exchanges.append(Exchange("reduce_scatter", wide, purpose))
        if not training.is_megatron:
            kernels.append(pointwise("fsdp::chunk_cat", [wide if layout.pp > 1 else whole], [wide]))
        elif size > 1:
            kernels.append(pointwise("aten::mul_", [wide], [wide]))
    return Transfer(tuple(exchanges), tuple(kernels))


def accumulate(parameters: Parameters, training: Training, layout: Layout) -> tuple[Kernel, ...]:
    """Return what adds a further microbatch's gradients to the earlier ones. Megatron's matmuls do that themselves."""
    if training.is_megatron or layout.microbatches == 1:
        return ()
    stays_whole = layout.pp > 1  # until the last microbatch
    gradient = Tensor((parameters.total,)) if stays_whole else Tensor((owned(parameters, layout),), "float32")
    total = gradient.to("float32")
    return (pointwise("aten::add_", [total, gradient], [total]),)


def gradient_norm(parameters: Parameters, layout: Layout) -> Kernel:
    return pointwise("aten::_foreach_norm", [Tensor((max(1, owned(parameters, layout)),), "float32")], [])


def update(parameters: Parameters, training: Training, layout: Layout) -> list[Kernel]:
    """Clip the gradients, and step AdamW."""
    state = Tensor((max(1, owned(parameters, layout)),), "float32")
    kernels = [
        pointwise("aten::_foreach_mul_", [state], [state]),
        pointwise("aten::_fused_adamw_", [state] * 4, [state] * 3),
    ]
    if training.is_megatron:
        kernels.append(pointwise("aten::copy_", [state], [state.to("bfloat16")]))
        kernels.append(pointwise("aten::zero_", [], [Tensor((parameters.total,), "float32")]))
    return kernels
