"""A model's blocks as a layout places them, and the memory that they take."""

from __future__ import annotations

from collections import Counter
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

from chakra_tools.job.pipeline_schedule import most_in_flight
from chakra_tools.planning import sharding
from chakra_tools.planning.blocks import (
    EMBEDDING,
    HEAD,
    MTP_HEAD,
    MTP_INPUT,
    Block,
    build_block,
    is_layer,
    kind_of_layer,
)
from chakra_tools.planning.frameworks import FRAMEWORKS
from chakra_tools.planning.layout import Layout, Training
from chakra_tools.planning.sharding import Parameters
from chakra_tools.predict.program.memory import fullest
from chakra_tools.records import ACTIVATIONS, GRADIENTS, Memory


class PlacedBlock(NamedTuple):
    module: str
    block: Block


class _Split(NamedTuple):
    """The model's modules by chunk, each with its kind of block."""

    modules: list[list[tuple[str, str]]]
    counts: list[Counter[str]]


class ShardedModel:
    def __init__(self, training: Training, layout: Layout) -> None:
        self.training = training
        self.layout = layout
        self.framework = FRAMEWORKS[training.framework].for_job(training, layout)
        self._split = _split(training, _only(layout, "pp", "virtual_stages"))
        # A block depends on the pipeline only in whether there is one, and whether it is interleaved.
        deciding = _only(layout, "tp", "cp", "ep", "microbatch", "recompute")._replace(pp=min(2, layout.pp))
        if training.model.experts:
            deciding = deciding._replace(virtual_stages=min(2, layout.virtual_stages))
        kinds = dict.fromkeys(kind for counts in self._split.counts for kind in counts)
        self.blocks = {kind: _block(kind, training, deciding) for kind in kinds}

    @property
    def chunk_count(self) -> int:
        return len(self._split.counts)

    def blocks_of(self, chunk: int) -> list[PlacedBlock]:
        return [PlacedBlock(module, self.blocks[kind]) for module, kind in self._split.modules[chunk]]

    def counts_of(self, chunk: int) -> Counter[str]:
        return self._split.counts[chunk]

    def chunks_of(self, stage: int) -> range:
        return range(stage, self.chunk_count, self.layout.pp)

    @cached_property
    def stage_counts(self) -> list[Counter[str]]:
        return _stage_counts(self.training, _only(self.layout, "pp", "virtual_stages"))

    def parameters_of(self, stage: int) -> Parameters:
        counts = self.stage_counts[stage].items()
        return Parameters(
            dense=sum(self.blocks[kind].parameters * count for kind, count in counts),
            expert=sum(self.blocks[kind].expert_parameters * count for kind, count in counts),
        )

    @cached_property
    def fullest(self) -> Memory:
        """A later stage holds fewer microbatches, so only the first of the stages with the same blocks can be it."""
        first_with_blocks: dict[frozenset[tuple[str, int]], int] = {}
        for stage, counts in enumerate(self.stage_counts):
            first_with_blocks.setdefault(frozenset(counts.items()), stage)
        return fullest(map(self.memory_of, first_with_blocks.values()))

    def memory_of(self, stage: int) -> Memory:
        """Return the stage's memory at its peak.

        The peak comes early in the first backward pass of a full pipeline, or else once all gradients exist.
        """
        blocks = {kind: self.blocks[kind] for kind in self.stage_counts[stage]}
        saved = 0
        for own_chunk, chunk in enumerate(self.chunks_of(stage)):
            per_microbatch = sum(blocks[kind].saved * count for kind, count in self.counts_of(chunk).items())
            saved += per_microbatch * most_in_flight(self.layout, stage, own_chunk)

        parameters = self.parameters_of(stage)
        owned = sharding.owned(parameters, self.layout)
        parts = self.framework.lasting_bytes(parameters.total, owned, self.training, self.layout)
        scratch = {kind: block.scratch + self._buffer_bytes(block) for kind, block in blocks.items()}
        freed_first = blocks[HEAD].saved if HEAD in blocks else 0
        in_layers = max((scratch[kind] for kind in blocks if is_layer(kind)), default=0)
        early = saved + max(scratch.get(HEAD, 0), in_layers - freed_first)
        late = max(in_layers, scratch.get(EMBEDDING, 0))
        # What one kind of block frees is of the wrong sizes for another, and stays in the allocator's cache.
        of_vocabulary = max(scratch.get(HEAD, 0), scratch.get(EMBEDDING, 0))
        reserved = sum(parts.values()) + saved + in_layers + of_vocabulary

        has_gradients_early = self.framework.has_gradients_early(self.layout)
        if not has_gradients_early and early > parts[GRADIENTS] + late:
            parts[GRADIENTS] = 0
        elif not has_gradients_early:
            early = 0
        parts[ACTIVATIONS] = max(early, late)
        peak = sum(parts.values())
        return Memory("dry_run", peak, [(0, peak)], parts, peak if self.framework.expands_segments else reserved)

    def _buffer_bytes(self, block: Block) -> int:
        return self.framework.buffer_bytes(self.layout, block.kind == HEAD) * (
            block.parameters + block.expert_parameters
        )


def _only(layout: Layout, *axes: str) -> Layout:
    """Return a layout that is the same in those axes alone, so that others can share what is built for it."""
    plain = Layout(tp=1, pp=1, virtual_stages=1, cp=1, ep=1, microbatch=1, recompute="none", dp=1, microbatches=1)
    return plain._replace(**{axis: getattr(layout, axis) for axis in axes})


_block = lru_cache(maxsize=8192)(build_block)


@lru_cache(maxsize=256)
def _split(training: Training, layout: Layout) -> _Split:
    """Give each chunk its layers. Chunk c lies on stage c % pp. The first has the embedding, and the last the head."""
    counts = FRAMEWORKS[training.framework].layers_of_chunks(training.model, layout.pp * layout.virtual_stages)
    modules = [
        [(f"layers.{layer}", kind_of_layer(training.model, layer)) for layer in layers]
        for layers in starmap(range, pairwise(accumulate(counts, initial=0)))
    ]
    modules[0].insert(0, (EMBEDDING, EMBEDDING))
    for number in range(training.model.mtp_layers):
        kinds = MTP_INPUT, kind_of_layer(training.model, training.model.layers - 1), MTP_HEAD
        modules[-1] += [(f"mtp.{number}", kind) for kind in kinds]
    modules[-1].append((HEAD, HEAD))
    return _Split(modules, [Counter(kind for _, kind in chunk) for chunk in modules])


@lru_cache(maxsize=256)
def _stage_counts(training: Training, layout: Layout) -> list[Counter[str]]:
    by_chunk = _split(training, layout).counts
    return [sum(by_chunk[stage :: layout.pp], Counter()) for stage in range(layout.pp)]
