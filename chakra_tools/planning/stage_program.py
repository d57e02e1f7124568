"""One training step of a pipeline's stage: its passes, its transfers, its data parallelism and its optimizer."""

from __future__ import annotations

from collections.abc import Sequence

from chakra_tools.hardware.tensors import Tensor
from chakra_tools.job.pipeline_schedule import Pass, StageTransfer, passes_of, transfers_of
from chakra_tools.notes import Notes
from chakra_tools.planning import groups, sharding
from chakra_tools.planning.blocks import HEAD, own_vocabulary
from chakra_tools.planning.costs import CostModel
from chakra_tools.planning.operators import Collective
from chakra_tools.planning.sharded_model import PlacedBlock, ShardedModel
from chakra_tools.planning.sharding import Transfer
from chakra_tools.planning.writers import FIRST_FREE_STREAM, OperatorWriter
from chakra_tools.predict.program.program import Op, Program
from chakra_tools.predict.program.rank_map import RankMap
from chakra_tools.predict.program.whole_job import JobPrediction

_GATHER_STREAM = FIRST_FREE_STREAM
_REDUCE_STREAM = FIRST_FREE_STREAM + 1
_FIRST_PIPELINE_STREAM = FIRST_FREE_STREAM + 2


def predict_layout(
    model: ShardedModel, costs: CostModel, writer_type: type[OperatorWriter], notes: Notes
) -> tuple[JobPrediction, Sequence[OperatorWriter]]:
    """Write the step of each stage's first rank, which stands for the others, and replay them together."""
    layout = model.layout
    purposes = [groups.WORLD, groups.TENSOR, groups.CONTEXT, groups.DATA, groups.ACTIVATIONS, groups.GRADIENTS]
    if model.training.model.experts:
        purposes += [groups.EXPERT, groups.EXPERT_DATA]
    if model.training.model.is_tied:
        purposes.append(groups.TIED)
    all_groups = groups.groups_of(layout, purposes)

    writers = [writer_type(stage * layout.stage_ranks, layout, all_groups, costs) for stage in range(layout.pp)]
    programs = [_Stage(model, stage, writer).step() for stage, writer in enumerate(writers)]
    representatives = [writer.rank for writer in writers for _ in range(layout.stage_ranks)]
    rank_map = RankMap(representatives, all_groups)
    return JobPrediction(programs, rank_map, costs.timer, notes, in_step=groups.WITHIN_LAYERS), writers


class _Stage:
    def __init__(self, model: ShardedModel, stage: int, writer: OperatorWriter) -> None:
        self._model = model
        self._training = model.training
        self._layout = model.layout
        self._stage = stage
        self._writer = writer
        self._blocks = {chunk: model.blocks_of(chunk) for chunk in model.chunks_of(stage)}
        self._data_parallel = {
            kind: sharding.data_parallel(block.all_parameters, model.training, model.layout)
            for kind, block in model.blocks.items()
        }
        self._before_last_pass: list[Op] = []
        self._reductions: list[Op] = []  # that are still running

    def step(self) -> Program:
        for current in passes_of(self._layout, self._stage):
            self._writer.open("backward" if current.is_backward else "forward")
            receive, send = transfers_of(self._layout, current)
            self._receive(receive)
            self._run_blocks(current)
            if send:
                self._transfer(send, self._writer.computed())
            self._writer.close()
        self._finish_gradients()
        self._update()

        return self._writer.finish(self._model.memory_of(self._stage))

    def _transfer(self, transfer: StageTransfer, after: Sequence[Op]) -> Op:
        layout = self._layout
        tokens = layout.microbatch * self._training.sequence // (layout.cp * layout.tp)
        purpose = groups.GRADIENTS if transfer.is_backward else groups.ACTIVATIONS
        collective = Collective(transfer.kind, Tensor((tokens, self._training.model.width)), purpose)
        peer = transfer.peer_stage * layout.stage_ranks
        return self._writer.start(collective, _FIRST_PIPELINE_STREAM + transfer.stream, after, peer)

    def _receive(self, receive: StageTransfer | None) -> None:
        """Make the pass wait for its input.

        The receive is posted one pass ahead, so that it can run beside that pass.
        """
        if self._layout.pp == 1:
            return
        posted_after = self._before_last_pass
        self._before_last_pass = self._writer.computed()
        if receive:
            self._writer.wait_for([self._transfer(receive, posted_after)])

    def _run_blocks(self, current: Pass) -> None:
        blocks = self._blocks[current.chunk]
        if not blocks:  # a stage may only pass the activations on
            return
        if current.is_backward:
            blocks = blocks[::-1]
        gathers = [self._gather_before(placed, current) for placed in blocks]
        gathering = self._start(gathers[0], _GATHER_STREAM)
        for placed, gather, next_gather in zip(blocks, gathers, [*gathers[1:], None], strict=True):
            if gather:
                self._writer.wait_for(gathering)
                self._writer.run(gather.kernels)
            gathering = self._start(next_gather, _GATHER_STREAM)
            if current.is_backward:
                self._writer.backward(placed)
                self._after_backward(placed, current)
            else:
                self._writer.forward(placed)

    def _is_resharded(self, placed: PlacedBlock) -> bool:
        return self._model.framework.reshards(self._layout, is_head=placed.block.kind == HEAD)

    def _gather_before(self, placed: PlacedBlock, current: Pass) -> Transfer | None:
        is_first_use = not current.is_backward and current.microbatch == 0
        if self._is_resharded(placed) or (is_first_use and self._training.overlaps_dp):
            return self._data_parallel[placed.block.kind].gather
        return None

    def _after_backward(self, placed: PlacedBlock, current: Pass) -> None:
        data_parallel = self._data_parallel[placed.block.kind]
        is_last = current.microbatch == self._layout.microbatches - 1
        self._writer.run(data_parallel.accumulation)
        if self._is_resharded(placed):
            self._writer.wait_for(self._reductions)  # FSDP holds the input of only one reduction at a time
            self._reductions = []
        by_chunk = self._model.framework.reduces_by_chunk
        if self._is_resharded(placed) or (is_last and self._training.overlaps_dp and not by_chunk):
            self._reduce(data_parallel.reduction)
        if is_last and by_chunk and placed is self._blocks[current.chunk][0]:
            for other in reversed(self._blocks[current.chunk]):
                if not self._is_resharded(other):
                    self._reduce(self._data_parallel[other.block.kind].reduction)

    def _reduce(self, reduction: Transfer) -> None:
        self._writer.run(reduction.kernels)
        self._reductions += self._start(reduction, _REDUCE_STREAM)

    def _start(self, transfer: Transfer | None, stream: int) -> list[Op]:
        if transfer is None:
            return []
        return [self._writer.start(collective, stream, self._writer.computed()) for collective in transfer.collectives]

    def _finish_gradients(self) -> None:
        if not self._training.overlaps_dp:
            self._reduce(sharding.reduce(self._model.parameters_of(self._stage), self._training, self._layout))
        self._writer.wait_for(self._reductions)
        holds_embedding = self._stage in (0, self._layout.pp - 1)
        if self._training.model.is_tied and self._layout.pp > 1 and holds_embedding:
            gradient = Tensor((own_vocabulary(self._training, self._layout), self._training.model.width), "float32")
            self._writer.blocking(Collective("all_reduce", gradient, groups.TIED))

    def _update(self) -> None:
        writer = self._writer
        parameters = self._model.parameters_of(self._stage)
        writer.open("Optimizer.step#AdamW.step")
        writer.run([sharding.gradient_norm(parameters, self._layout)])
        if self._training.ranks > 1:
            writer.blocking(Collective("all_reduce", Tensor((1,), "float32"), groups.WORLD))
        writer.run(sharding.update(parameters, self._training, self._layout))
        if not self._training.overlaps_dp:
            self._start(sharding.gather(parameters, self._training, self._layout), _GATHER_STREAM)
        writer.close()
