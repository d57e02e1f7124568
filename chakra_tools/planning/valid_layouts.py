"""The layouts that a job can run in, and why it cannot run in the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from chakra_tools.planning.frameworks import FRAMEWORKS
from chakra_tools.planning.layout import Layout, Training

_WIDEST_TP = 16
_SHORTEST_CP_SHARD = 2048  # tokens; with fewer, context parallelism only adds communication
_MOST_MICROBATCH_TOKENS = 1 << 17
_VIRTUAL_STAGES = range(1, 11)


def layouts_of(
    training: Training, given: Mapping[str, Sequence[Any]], gpus_per_node: int, refusals: Counter[str]
) -> Iterator[Layout]:
    """Yield the layouts that the framework accepts. An axis that was not given gets all its likely values."""
    model = training.model
    sizes = _divisors(training.ranks)
    likely: dict[str, Sequence[Any]] = {
        "tp": [tp for tp in sizes if tp <= min(gpus_per_node, _WIDEST_TP)],
        "pp": [pp for pp in sizes if pp <= model.layers],
        "cp": [cp for cp in sizes if cp == 1 or training.sequence // cp >= _SHORTEST_CP_SHARD],
        "ep": sizes if model.experts else [1],
        "recompute": FRAMEWORKS[training.framework].useful_recomputation(training),
    }
    axes = likely | dict(given)
    for tp, pp, cp, ep in product(axes["tp"], axes["pp"], axes["cp"], axes["ep"]):
        if cause := _why_not_sharded(training, tp, pp, cp, ep):
            refusals[cause] += 1
            continue
        dp = training.ranks // (tp * pp * cp)
        per_replica = training.batch // dp
        microbatch_sizes = given.get("microbatch") or _likely_microbatches(per_replica, training.sequence // cp)
        virtual_stage_counts = given.get("virtual_stages") or _likely_virtual_stages(training, pp)
        for microbatch, virtual_stages in product(microbatch_sizes, virtual_stage_counts):
            if cause := _why_not_scheduled(training, pp, virtual_stages, per_replica, microbatch):
                refusals[cause] += 1
                continue
            for recompute in axes["recompute"]:
                if recompute == "offload" and (pp > 1 or "offload" not in likely["recompute"]):
                    refusals[
                        "offloading needs megatron-bridge, no pipeline, and a link to the host such as Grace's"
                    ] += 1
                    continue
                yield Layout(tp, pp, virtual_stages, cp, ep, microbatch, recompute, dp, per_replica // microbatch)


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, int(number**0.5) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _likely_microbatches(per_replica: int, tokens_per_sequence: int) -> list[int]:
    return [
        size for size in _divisors(per_replica) if size == 1 or size * tokens_per_sequence <= _MOST_MICROBATCH_TOKENS
    ]


def _likely_virtual_stages(training: Training, pp: int) -> list[int]:
    """Return the numbers of virtual stages that are worth a search.

    They give all chunks the same number of layers, or do so with the embedding and the head as layers.
    """
    if pp == 1:
        return [1]
    layers = training.model.layers
    return [
        count
        for count in _VIRTUAL_STAGES
        if count in (1, 2, 4) or layers % (pp * count) == 0 or (layers + 2) % (pp * count) == 0
    ]


def _why_not_sharded(training: Training, tp: int, pp: int, cp: int, ep: int) -> str | None:
    model = training.model
    if training.ranks % (tp * pp * cp):
        return f"tp x pp x cp must divide the {training.ranks:,} ranks"
    if model.kv_heads % tp or model.hidden % tp:
        return f"tp must divide the {model.kv_heads} key-value heads and the MLP's width of {model.hidden:,}"
    if model.linear and (cp > 1 or model.linear.key_heads % tp):
        return f"linear attention has no context parallelism, and tp must divide its {model.linear.key_heads} key heads"
    if training.sequence % (tp * cp) or (cp > 1 and training.sequence % (2 * cp)):
        return f"tp x cp, and twice cp, must divide the sequence of {training.sequence:,}"
    if training.batch % (training.ranks // (tp * pp * cp)):
        return f"the number of replicas, ranks / (tp x pp x cp), must divide the batch of {training.batch:,}"
    if model.experts is None and ep > 1:
        return "ep needs a model with experts"
    if model.experts and (model.experts.total % ep or (training.ranks // pp) % ep):
        return f"ep must divide the {model.experts.total} experts and the ranks of a stage"
    framework = FRAMEWORKS[training.framework]
    return framework.why_not_sharded(training, tp, pp, ep) or framework.why_not_in_context(training, tp, cp)


def _why_not_scheduled(
    training: Training, pp: int, virtual_stages: int, per_replica: int, microbatch: int
) -> str | None:
    if per_replica % microbatch:
        return "the microbatch must divide each replica's part of the batch"
    framework = FRAMEWORKS[training.framework]
    chunks = pp * virtual_stages
    # Interleaving leaves each stage some layers.
    has_bare_ends = virtual_stages > 1 and framework.has_bare_ends(training.model, chunks)
    if chunks > training.model.layers and not has_bare_ends:
        return f"pp x virtual stages must not exceed the {training.model.layers} layers"
    if virtual_stages > 1 and pp == 1:
        return "virtual stages need a pipeline"
    microbatches = per_replica // microbatch
    if virtual_stages > 1 and microbatches % pp:
        return "with virtual stages, pp must divide the number of microbatches"
    return framework.why_not_scheduled(training, pp, virtual_stages, microbatches)
