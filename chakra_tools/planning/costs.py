"""What a run of operators takes on one stream, by the models that time a dry run. A search replays such runs whole."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from operator import add
from typing import NamedTuple

from chakra_tools.hardware.collective_time import Placement, collective_time
from chakra_tools.hardware.host_costs import COLLECTIVE_NS, LAUNCH_NS, OPERATOR_NS, operator_ns
from chakra_tools.hardware.op_spec import OpSpec
from chakra_tools.hardware.operator_cost import operands_start
from chakra_tools.hardware.retiming import untraced_workload
from chakra_tools.hardware.uncertainty import HOST_ERROR, KERNEL_ERROR
from chakra_tools.planning import groups
from chakra_tools.planning.blocks import Block
from chakra_tools.planning.frameworks import FRAMEWORKS
from chakra_tools.planning.layout import Layout, Training
from chakra_tools.planning.operators import Collective, Operation
from chakra_tools.predict.modelled_collectives import (
    error_of_placement,
    other_hashes,
    overlap_slowdown,
    slowest_gpu_factor,
)
from chakra_tools.predict.program.timer import TimedKernel, Timer

_VIEWS_PER_OPERATOR = 2  # an estimate of the views and allocations that eager code makes around each kernel
_WITHIN_ANOTHER_CALL = "engine::amax", "engine::sum"  # Transformer Engine launches them with a cast or a matmul
HOST_SCALES = 1, 1 / (1 + HOST_ERROR), 1 + HOST_ERROR  # of the host's times: as modelled, and at the range's two ends


class Cost(NamedTuple):
    """Nanoseconds of the stream, by what it does, and of the host."""

    compute: float = 0
    recompute: float = 0
    tensor_parallel: float = 0  # these three are what the stream waits for
    context_parallel: float = 0
    expert_parallel: float = 0
    host: float = 0
    error: float = 0  # by how much the stream's time may be off
    masked: float = 0  # and by how much more it may be shorter, since the documents' lengths are unknown
    # For each of HOST_SCALES: how long after the host the stream would have to start, never to run dry.
    lags: tuple[float, ...] = (0, 0, 0)

    @property
    def on_stream(self) -> float:
        return self.compute + self.recompute + self.tensor_parallel + self.context_parallel + self.expert_parallel

    def plus(self, later: Cost) -> Cost:
        """Return the cost of this run followed by another."""
        return _joined(self, later)


@lru_cache(maxsize=1 << 12)  # each microbatch joins the same runs again
def _joined(first: Cost, later: Cost) -> Cost:
    on_stream = first.on_stream
    lags = [
        max(mine, scale * first.host - on_stream + theirs)
        for scale, mine, theirs in zip(HOST_SCALES, first.lags, later.lags, strict=True)
    ]
    return Cost._make([*map(add, first[:-1], later), tuple(lags)])


class BlockCost(NamedTuple):
    forward: Cost
    backward: Cost  # with what it recomputes


Piece = Cost | Collective  # a run of operators, or a collective that the stream waits for


class TimedOperator(NamedTuple):
    host_ns: int  # without its launch
    kernel: TimedKernel


class CostModel:
    """For one job on one kind of GPU. Each distinct operator is timed once."""

    def __init__(self, training: Training, timer: Timer) -> None:
        assert timer.gpu
        self.timer = timer
        self.gpu = timer.gpu
        self.slowest_gpu = slowest_gpu_factor(timer.gpu, training.ranks)
        self._framework = FRAMEWORKS[training.framework]
        self._training = training
        self._kernels: dict[OpSpec, TimedOperator] = {}
        self._collectives: dict[tuple[str, int, Placement], float] = {}
        self._blocks: dict[Block, BlockCost] = {}
        self._runs: dict[tuple[tuple[Operation, ...], Layout], Cost] = {}
        self._pieces: dict[tuple[Block, frozenset[str]], tuple[list[Piece], list[Piece]]] = {}

    def timed(self, spec: OpSpec) -> TimedOperator:
        if spec not in self._kernels:
            tensors = spec.inputs + spec.outputs
            dtype = tensors[operands_start(spec.name)].dtype
            size = sum(tensor.bytes for tensor in tensors)
            workload = untraced_workload(spec, dtype, size, max(tensor.elements for tensor in tensors))
            if self._training.is_compiled:
                host_ns = operator_ns("compiled", len(tensors))
            else:
                host_ns = operator_ns("eager", len(tensors)) + _VIEWS_PER_OPERATOR * OPERATOR_NS
            kernel = self._framework.as_it_runs(self.timer.modelled(workload, []), self._training, self.timer)
            if self._training.model.linear and spec.name == "aten::bmm":  # these stand for the delta rule's kernels
                kernel = kernel._replace(error=KERNEL_ERROR["unknown"])
            python_ns = 0 if spec.name.endswith(_WITHIN_ANOTHER_CALL) else self._framework.call_ns
            self._kernels[spec] = TimedOperator(python_ns + host_ns, kernel)
        return self._kernels[spec]

    def collective_host_ns(self, collective: Collective) -> int:
        """Return the host's time for a collective, without its launch."""
        is_sharding = collective.purpose in (groups.DATA, groups.EXPERT_DATA)
        return self._framework.call_ns + COLLECTIVE_NS + is_sharding * self._framework.sharding_ns

    def transfer_ns(self, collective: Collective, layout: Layout, stage: int = 0) -> float:
        return self.collective_ns(collective.kind, collective.tensor.bytes, collective.purpose, layout, stage)

    def collective_ns(self, kind: str, size: int, purpose: str, layout: Layout, stage: int = 0) -> float:
        key = kind, size, groups.placement_of(layout, purpose, self.timer.network, stage)
        if key not in self._collectives:
            self._collectives[key] = collective_time(self.timer.network, *key).total() * 1000
        return self._collectives[key]

    def _lost_to_hashing_ns(self, collective: Collective, layout: Layout) -> float:
        """Return how much longer the collective takes with the worst of ECMP's hashes than on average."""
        if not (hashes := other_hashes(self.timer.network)):
            return 0
        placement = self._placement(collective.purpose, layout)
        worst = collective_time(hashes[-1], collective.kind, collective.tensor.bytes, placement)
        return worst.total() * 1000 - self.transfer_ns(collective, layout)

    def _placement(self, purpose: str, layout: Layout) -> Placement:
        return groups.placement_of(layout, purpose, self.timer.network)

    def of_block(self, block: Block, layout: Layout) -> BlockCost:
        if block not in self._blocks:
            backward = _as_recomputed(self.of(block.recomputed, layout)).plus(self.of(block.backward, layout))
            self._blocks[block] = BlockCost(self.of(block.forward, layout), backward)
        return self._blocks[block]

    def of_run(self, operators: tuple[Operation, ...], layout: Layout) -> Cost:
        """Return what `of` does, for operators that come up again and again."""
        if (operators, layout) not in self._runs:
            self._runs[operators, layout] = self.of(operators, layout)
        return self._runs[operators, layout]

    def sharing_a_link(self, layout: Layout) -> frozenset[str]:
        """Return the purposes of the layers' collectives that compete with data parallelism's for one link."""
        if not self._training.overlaps_dp:
            return frozenset()
        of_data = [groups.DATA, *([groups.EXPERT_DATA] if self._training.model.experts else [])]
        crosses_nodes = {
            purpose: self._placement(purpose, layout).crosses_nodes
            for purpose in (*of_data, *groups.WITHIN_LAYERS)
            if groups.size_of(layout, purpose) > 1
        }
        busy = {crosses_nodes[purpose] for purpose in of_data if purpose in crosses_nodes}
        return frozenset(purpose for purpose in groups.WITHIN_LAYERS if crosses_nodes.get(purpose) in busy)

    def pieces_of(self, block: Block, layout: Layout, apart: frozenset[str]) -> tuple[list[Piece], list[Piece]]:
        """Return a block's forward and its backward, cut at each blocking collective with one of these purposes."""
        if (block, apart) not in self._pieces:
            again = self._cut(block.recomputed, layout, apart)
            again = [_as_recomputed(piece) if isinstance(piece, Cost) else piece for piece in again]
            backward = again + self._cut(block.backward, layout, apart)
            self._pieces[block, apart] = self._cut(block.forward, layout, apart), backward
        return self._pieces[block, apart]

    def _cut(self, operators: Sequence[Operation], layout: Layout, apart: frozenset[str]) -> list[Piece]:
        pieces: list[Piece] = []
        first = 0
        for index, operator in enumerate(operators):
            if isinstance(operator, Collective) and operator.purpose in apart and not operator.overlaps:
                pieces += [self.of(operators[first:index], layout), operator]
                first = index + 1
        return [piece for piece in (*pieces, self.of(operators[first:], layout)) if piece != Cost()]

    def of(self, operators: Sequence[Operation], layout: Layout) -> Cost:
        totals = dict.fromkeys(Cost._fields[:-1], 0.0)
        lags = [0.0] * len(HOST_SCALES)
        on_stream_ns = 0.0
        hidden_ns = 0.0  # of the collectives since the last kernel
        for position, operator in enumerate(operators):
            if isinstance(operator, OpSpec):
                host_ns, kernel = self.timed(operator)
                time_ns = kernel.ns * self.slowest_gpu
                hidden_ns = 0
                totals["compute"] += time_ns
                totals["host"] += host_ns + LAUNCH_NS
                totals["error"] += time_ns * kernel.error
                totals["masked"] += time_ns * kernel.may_shrink
            else:
                time_ns = self.transfer_ns(operator, layout)
                if operator.overlaps:
                    beside = islice(
                        (later for later in operators[position:] if isinstance(later, OpSpec)), operator.span
                    )
                    beside_ns = sum(self.timed(kernel).kernel.ns for kernel in beside) * self.slowest_gpu
                    side_by_side_ns = min(time_ns, beside_ns - hidden_ns)
                    hidden_ns += side_by_side_ns
                    time_ns += side_by_side_ns * (overlap_slowdown(self.gpu) - 2)
                totals[operator.purpose] += time_ns
                totals["host"] += self.collective_host_ns(operator) + LAUNCH_NS
                totals["error"] += time_ns * error_of_placement(self._placement(operator.purpose, layout))
                totals["error"] += self._lost_to_hashing_ns(operator, layout)
            lags = [
                max(lag, scale * totals["host"] - on_stream_ns) for scale, lag in zip(HOST_SCALES, lags, strict=True)
            ]
            on_stream_ns += time_ns
        return Cost(**totals, lags=tuple(lags))


def _as_recomputed(cost: Cost) -> Cost:
    return cost._replace(compute=0, recompute=cost.compute)
