"""Times that a layout's step cannot be under. They spare the search most of its replays."""

from __future__ import annotations

from collections import deque
from functools import cache

from chakra_tools.hardware.collective_time import collective_time
from chakra_tools.hardware.tensors import Tensor
from chakra_tools.job.pipeline_schedule import Pass, passes_of, transfers_of
from chakra_tools.planning import groups, sharding
from chakra_tools.planning.blocks import HEAD
from chakra_tools.planning.costs import CostModel
from chakra_tools.planning.sharded_model import ShardedModel
from chakra_tools.planning.sharding import Parameters

SAME_PACE = 1.001
_MOST_BOUNDED_PASSES = 50_000


def lower_bound_us(model: ShardedModel, costs: CostModel) -> float:
    """Return a time that the layout's step cannot be under.

    One microbatch comes through the earlier stages, the stage runs all its passes, and one goes back. Its host also
    has to launch them all.
    """
    layout = model.layout
    block_ns = {}
    host_ns = {}
    for kind, block in model.blocks.items():
        forward, backward = costs.of_block(block, layout)
        block_ns[kind] = forward.on_stream + backward.on_stream
        host_ns[kind] = (forward.host + backward.host) / SAME_PACE

    longest_ns = 0.0
    launching_ns = 0.0
    earlier_stages_ns = 0.0
    for stage, counts in enumerate(model.stage_counts):
        own_ns = layout.microbatches * sum(block_ns[kind] * count for kind, count in counts.items())
        launching_ns = max(
            launching_ns, layout.microbatches * sum(host_ns[kind] * count for kind, count in counts.items())
        )
        longest_ns = max(longest_ns, earlier_stages_ns + own_ns)
        earlier_stages_ns += sum(block_ns[kind] * count for kind, count in model.counts_of(stage).items())

    training = model.training
    if not training.overlaps_dp:  # the first stage ends last, and only then reduces and gathers
        gather_ns, reduce_ns = _data_parallel_ns(model.parameters_of(0), model, costs)
        longest_ns += gather_ns + reduce_ns
    elif model.framework.reshards(layout, is_head=False):  # FSDP gathers twice for each microbatch, on one stream
        gather_ns, _ = _data_parallel_ns(model.parameters_of(0), model, costs)
        longest_ns = max(longest_ns, 2 * gather_ns * layout.microbatches)
    return max(longest_ns, launching_ns) / 1000


def bound_with_transfers_us(model: ShardedModel, costs: CostModel) -> float:
    """Return a closer bound for slow switches: the passes in their order, each behind its input and its weights.

    It costs more than `lower_bound_us`, and far less than a replay.
    """
    layout = model.layout
    training = model.training
    if layout.pp * layout.virtual_stages * layout.microbatches > _MOST_BOUNDED_PASSES:
        return 0
    size = Tensor((layout.microbatch * training.sequence // (layout.cp * layout.tp), training.model.width)).bytes

    @cache
    def pass_ns(chunk: int, is_backward: bool) -> float:
        by_block = (
            (costs.of_block(model.blocks[kind], layout), count) for kind, count in model.counts_of(chunk).items()
        )
        return sum(count * cost[is_backward].on_stream for cost, count in by_block)

    @cache
    def transfer_ns(sender: int, receiver: int) -> float:
        placement = groups.placement_between(layout, sender, receiver, costs.timer.network)
        return 1000 * collective_time(costs.timer.network, "send", size, placement).total()

    @cache
    def sharding_ns(chunk: int, is_first_use: bool, is_last_use: bool) -> tuple[float, float]:
        """Return the gathers that a pass waits for, and the reductions that it starts in backward."""
        gathers_ns = reductions_ns = 0.0
        for kind, count in model.counts_of(chunk).items() if training.overlaps_dp else ():
            gather_ns, reduce_ns = _data_parallel_ns(model.blocks[kind].all_parameters, model, costs, chunk % layout.pp)
            reshards = model.framework.reshards(layout, is_head=kind == HEAD)
            gathers_ns += count * gather_ns * (reshards or is_first_use)
            reductions_ns += count * reduce_ns * (reshards or is_last_use)
        return gathers_ns, reductions_ns

    reduced_ns = [0.0] * layout.pp  # when each stage's stream of reductions is done
    waiting = [deque(passes_of(layout, stage)) for stage in range(layout.pp)]
    ends = [[0.0, 0.0] for _ in waiting]  # of each stage's passes
    end_of: dict[Pass, float] = {}
    while any(waiting):
        for stage, passes in enumerate(waiting):
            while passes:
                current = passes[0]
                start_ns = ends[stage][-1]
                if receive := transfers_of(layout, current)[0]:
                    sent_ns = end_of.get(current._replace(chunk=current.chunk + (1 if current.is_backward else -1)))
                    if sent_ns is None:
                        break
                    posted_ns = ends[stage][-2]  # a receive is posted one pass ahead
                    start_ns = max(start_ns, max(sent_ns, posted_ns) + transfer_ns(receive.peer_stage, stage))
                is_first_use = not current.is_backward and current.microbatch == 0
                is_last_use = current.microbatch == layout.microbatches - 1
                gathers_ns, reductions_ns = sharding_ns(current.chunk, is_first_use, is_last_use)
                computed_ns = start_ns + pass_ns(current.chunk, current.is_backward)
                if current.is_backward and reductions_ns:
                    reduced_ns[stage] = max(reduced_ns[stage], start_ns) + reductions_ns
                end_of[passes.popleft()] = max(computed_ns, ends[stage][-1] + gathers_ns)
                ends[stage].append(end_of[current])
    last_ns = 0 if training.overlaps_dp else sum(_data_parallel_ns(model.parameters_of(0), model, costs))
    return max(*reduced_ns, ends[0][-1] + last_ns) / SAME_PACE / 1000


def _data_parallel_ns(
    parameters: Parameters, model: ShardedModel, costs: CostModel, stage: int = 0
) -> tuple[float, float]:
    gather = sharding.gather(parameters, model.training, model.layout)
    reduction = sharding.reduce(parameters, model.training, model.layout)
    gather_ns = sum(costs.transfer_ns(collective, model.layout, stage) for collective in gather.collectives)
    reduce_ns = sum(costs.transfer_ns(collective, model.layout, stage) for collective in reduction.collectives)
    return gather_ns, reduce_ns
