"""A layout's process groups. Ranks are numbered by tp first, then by cp, dp and pp, as in Megatron and torchtitan."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from chakra_tools.hardware.collective_time import Network, Placement
from chakra_tools.planning.layout import Layout
from chakra_tools.records import Group

TENSOR = "tensor_parallel"
CONTEXT = "context_parallel"
DATA = "data_parallel"  # it spans the context-parallel ranks too, since they hold the same weights
EXPERT = "expert_parallel"
EXPERT_DATA = "expert_data_parallel"
ACTIVATIONS = "pipeline_forward"
GRADIENTS = "pipeline_backward"
TIED = "embedding"  # the first and the last stage
WORLD = "default_pg"
WITHIN_LAYERS = TENSOR, CONTEXT, EXPERT


def size_and_stride(layout: Layout, purpose: str) -> tuple[int, int]:
    if purpose == TENSOR:
        return layout.tp, 1
    if purpose == CONTEXT:
        return layout.cp, layout.tp
    if purpose == DATA:
        return layout.cp * layout.dp, layout.tp
    if purpose == EXPERT:
        return layout.ep, 1
    if purpose == EXPERT_DATA:
        return layout.stage_ranks // layout.ep, layout.ep
    if purpose == WORLD:
        return layout.stage_ranks * layout.pp, 1
    return layout.pp, layout.stage_ranks


def size_of(layout: Layout, purpose: str) -> int:
    if purpose == TIED:
        return min(2, layout.pp)
    return size_and_stride(layout, purpose)[0]


def _members(ranks: int, size: int, stride: int) -> Iterator[range]:
    for block in range(0, ranks, size * stride):
        for first in range(block, block + stride):
            yield range(first, first + size * stride, stride)


def groups_of(layout: Layout, purposes: list[str]) -> list[Group]:
    """Return all groups of those purposes, named by number as PyTorch does. A group of one rank is left out."""
    ranks = layout.stage_ranks * layout.pp
    groups: list[Group] = []
    for purpose in purposes:
        size, stride = size_and_stride(layout, purpose)
        for members in _members(ranks, size, stride) if size > 1 else ():
            listed = (members[0], members[-1]) if purpose == TIED else tuple(members)
            groups.append(Group(str(len(groups)), len(listed), listed, purpose))
    return groups


def placement_of(layout: Layout, purpose: str, network: Network, stage: int = 0) -> Placement:
    """Return the placement of the groups that run at once: the layers' on all stages, or one stage's own."""
    ranks = layout.stage_ranks * layout.pp
    if purpose == TIED:
        return Placement.together([(0, ranks - layout.stage_ranks)], network, ranks)
    among = range(ranks)
    if network.topology and purpose in (DATA, EXPERT_DATA):
        among = range(stage * layout.stage_ranks, (stage + 1) * layout.stage_ranks)
    return _placement(network, ranks, among, *size_and_stride(layout, purpose))


def placement_between(layout: Layout, sender: int, receiver: int, network: Network) -> Placement:
    """Return the placement of the transfers from one stage to another."""
    return _between_stages(network, layout.stage_ranks, layout.pp, sender, receiver)


@lru_cache(maxsize=4096)
def _between_stages(network: Network, stage_ranks: int, stages: int, sender: int, receiver: int) -> Placement:
    pairs = [(sender * stage_ranks + rank, receiver * stage_ranks + rank) for rank in range(stage_ranks)]
    return Placement.together(pairs, network, stage_ranks * stages)


@lru_cache(maxsize=4096)
def _placement(network: Network, ranks: int, among: range, size: int, stride: int) -> Placement:
    groups = [members for members in _members(ranks, size, stride) if members[0] in among]
    if network.topology is None:  # then only a group's first GPU in its node tells it from the others
        groups = list({members[0] % network.gpus_per_node: members for members in groups}.values())
    return Placement.together(groups, network, ranks)
