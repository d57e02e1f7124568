"""The order in which a pipeline's stage runs its passes: 1F1B, interleaved if the stage has several chunks."""

from __future__ import annotations

from typing import NamedTuple

from chakra_tools.planning.layout import Layout


class Pass(NamedTuple):
    is_backward: bool
    chunk: int  # counted through the whole model
    microbatch: int


def warm_up_passes(layout: Layout, stage: int) -> int:
    """Return how many forward passes the stage runs before it begins to alternate."""
    later_stages = layout.pp - stage - 1
    if layout.virtual_stages == 1:
        return min(later_stages, layout.microbatches)
    return min(2 * later_stages + (layout.virtual_stages - 1) * layout.pp, layout.microbatches * layout.virtual_stages)


def nth_pass(layout: Layout, stage: int, number: int, is_backward: bool) -> Pass:
    """The stage takes pp microbatches through one chunk, and then the same ones through its next."""
    turn, within_turn = divmod(number, layout.pp)
    cycle, own_chunk = divmod(turn, layout.virtual_stages)
    if is_backward:
        own_chunk = layout.virtual_stages - 1 - own_chunk
    return Pass(is_backward, own_chunk * layout.pp + stage, cycle * layout.pp + within_turn)


def passes_of(layout: Layout, stage: int) -> list[Pass]:
    count = layout.microbatches * layout.virtual_stages
    forward = [nth_pass(layout, stage, number, is_backward=False) for number in range(count)]
    backward = [nth_pass(layout, stage, number, is_backward=True) for number in range(count)]
    warm_up = warm_up_passes(layout, stage)
    passes = forward[:warm_up]
    for pair in zip(forward[warm_up:], backward, strict=False):
        passes += pair
    return passes + backward[count - warm_up :]


def most_in_flight(layout: Layout, stage: int, own_chunk: int) -> int:
    """Return for how many microbatches a chunk holds activations when its stage's first backward pass begins."""
    passes = min(warm_up_passes(layout, stage) + 1, layout.microbatches * layout.virtual_stages)
    cycles, rest = divmod(passes, layout.pp * layout.virtual_stages)
    return cycles * layout.pp + min(layout.pp, max(0, rest - own_chunk * layout.pp))
