"""Find the fastest layouts. Memory and a lower bound rule most of them out, and the rest are replayed."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from chakra_tools.columns import Array
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.gpu import usable_bytes
from chakra_tools.job.replay.run import Run
from chakra_tools.notes import Notes
from chakra_tools.planning import groups
from chakra_tools.planning.bounds import SAME_PACE, bound_with_transfers_us, lower_bound_us
from chakra_tools.planning.costs import Cost, CostModel
from chakra_tools.planning.layout import Layout, Training
from chakra_tools.planning.operators import Collective
from chakra_tools.planning.sharded_model import ShardedModel
from chakra_tools.planning.stage_program import predict_layout
from chakra_tools.planning.valid_layouts import layouts_of
from chakra_tools.planning.writers import MergingWriter
from chakra_tools.predict.program.timer import Timer
from chakra_tools.progress import tracked

PARTS = (
    "compute",
    "recompute",
    "tensor_parallel",
    "context_parallel",
    "expert_parallel",
    "data_parallel",
    "pipeline",
    "host",
)

MOST_LAYOUTS = 200_000
TOO_CLOSE = 1.03  # layouts within this factor of each other cannot be told apart; an estimate
_FEW_LAYOUTS = 32  # so few are all replayed
_LEAST_SHOWN = 5
_RUNNER_UP = 1.1  # times the best step
_UNFIT_SHOWN = 2
_EFFORT = 12_000  # passes; up to here, layouts that cannot win are replayed too, for comparison
_UNFIT_EFFORT = _EFFORT // 4


class NoLayoutError(ChakraError):
    """The framework allows no layout of the job on so many ranks."""


class LayoutTime(NamedTuple):
    step_us: float
    range_us: list[float]
    parts_us: dict[str, float]  # of the busiest stage; they add up to the step


def microbatches_replayed(layout: Layout, rounds: int = 2) -> list[int]:
    """Return the numbers of microbatches of the steps that are replayed for a layout.

    Once a pipeline is full, each further round of microbatches adds the same. Two short steps tell a long one.
    """
    short = [rounds * layout.pp, (rounds + 1) * layout.pp]
    return short if layout.microbatches > sum(short) else [layout.microbatches]


def _extended(model: ShardedModel, costs: CostModel, notes: Notes, rounds: int = 2) -> Array:
    """Return the figures of `_replayed` for the whole step, from shorter ones where those can tell."""
    layout = model.layout
    counts = microbatches_replayed(layout, rounds)
    shortened = [ShardedModel(model.training, layout._replace(microbatches=count)) for count in counts]
    figures = [_replayed(short, costs, notes) for short in shortened]
    if len(counts) == 1:
        return figures[0]
    per_microbatch = (figures[1] - figures[0]) / (counts[1] - counts[0])
    host_us, step_us = per_microbatch[:2]
    if host_us > step_us * SAME_PACE:  # the host got ahead while a collective was waited for, and will fall behind
        return _extended(model, costs, notes, 4 * rounds)
    extended: Array = figures[1] + per_microbatch * (layout.microbatches - counts[1])
    return extended


def time_layout(model: ShardedModel, costs: CostModel, notes: Notes) -> LayoutTime:
    _, step_us, low_us, high_us, *parts_us = np.maximum(0, _extended(model, costs, notes)).tolist()
    parts = {part: time_us * step_us / sum(parts_us) for part, time_us in zip(PARTS, parts_us, strict=True)}
    return LayoutTime(step_us, [min(low_us, step_us), max(high_us, step_us)], parts)


def _replayed(model: ShardedModel, costs: CostModel, notes: Notes) -> Array:
    """Return the busiest host's work, the step, the two ends of its range, and each of PARTS."""
    prediction, writers = predict_layout(model, costs, MergingWriter, notes)
    estimate = prediction.estimate
    totals = [writer.total() for writer in writers if isinstance(writer, MergingWriter)]
    busiest: Cost = max(totals, key=lambda cost: cost.on_stream)

    # Take one cause after another out of the replay. What is left beyond the busiest stage's work is the pipeline's.
    run = prediction.run
    host_ns = np.add.reduceat(np.where(run.job.nodes.on_host, run.timing.work, 0), run.job.nodes.first[:-1]).max()
    run = replace(run, timing=replace(run.timing, work=np.where(run.job.nodes.on_host, 0, run.timing.work)))
    without_host_us = _step_us(run)
    purpose_of = {group.name: group.description for info in run.job.infos for group in info.groups}
    alone = run.job.nodes.duration * costs.slowest_gpu  # with no collective beside it
    work = np.where(run.job.is_comm, 0, np.minimum(run.timing.work, np.ceil(alone))).astype(run.timing.work.dtype)
    transfer = np.zeros_like(run.timing.transfer)
    for row, comm in enumerate(run.job.comm_ops.records):
        purpose = purpose_of[comm.group]
        if purpose in (groups.ACTIVATIONS, groups.GRADIENTS):
            transfer[row] = run.timing.transfer[row]
        elif purpose in groups.WITHIN_LAYERS:
            transfer[row] = costs.collective_ns(comm.kind, comm.bytes, purpose, model.layout)
    without_data_parallel_us = _step_us(replace(run, timing=replace(run.timing, work=work, transfer=transfer)))

    parts_us = {part: time_ns / 1000 for part, time_ns in busiest._asdict().items() if part in PARTS}
    parts_us["host"] = estimate.step_us - without_host_us
    parts_us["data_parallel"] = without_host_us - without_data_parallel_us
    parts_us["pipeline"] = without_data_parallel_us - busiest.on_stream / 1000 if model.layout.pp > 1 else 0
    return np.array([host_ns / 1000, estimate.step_us, *estimate.range_us, *(parts_us[part] for part in PARTS)])


def _step_us(run: Run) -> float:
    return run.periods().of_job / 1000


class Replayed(NamedTuple):
    model: ShardedModel
    time: LayoutTime
    fits: bool | None


@dataclass
class Search:
    """Of one kind of GPU."""

    costs: CostModel
    replayed: list[Replayed]
    too_large: int  # layouts that were not replayed, by the reason
    too_slow: int


def search(
    training: Training, timer: Timer, given: Mapping[str, Sequence[Any]], replays_all: bool, notes: Notes
) -> Search:
    costs = CostModel(training, timer)
    capacity = usable_bytes(costs.gpu)
    layouts = _valid_layouts(training, given, timer.network.gpus_per_node, notes)
    fitting: list[ShardedModel] = []
    unfit: list[ShardedModel] = []
    for layout in tracked(layouts, f"Sizing layouts for {costs.gpu.name}"):
        model = ShardedModel(training, layout)
        (fitting if model.fullest.fits(capacity) else unfit).append(model)

    replays_all = replays_all or len(layouts) <= _FEW_LAYOUTS
    bounded = sorted(((lower_bound_us(model, costs), model) for model in fitting), key=lambda pair: pair[0])
    replayed: list[Replayed] = []
    best_us = math.inf
    effort = 0
    in_order = _by_closer_bounds(bounded, costs, lambda: best_us) if timer.network.topology else iter(bounded)
    for _, (bound_us, model) in zip(tracked(bounded, f"Replaying layouts for {costs.gpu.name}"), in_order, strict=True):
        may_win = bound_us <= best_us
        is_wanted = len(replayed) < _LEAST_SHOWN or (effort < _EFFORT and len(replayed) < _FEW_LAYOUTS)
        if replays_all or may_win or is_wanted:
            replayed.append(Replayed(model, time_layout(model, costs, notes), fits=True))
            best_us = min(best_us, replayed[-1].time.step_us)
            effort += _passes_replayed(model, costs)
    too_slow = len(fitting) - len(replayed)

    unfit.sort(key=lambda model: model.fullest.may_need)
    # Beside layouts that fit, these are only for comparison, and so not worth a long replay.
    worth_showing = (model for model in unfit if not fitting or _passes_replayed(model, costs) < _UNFIT_EFFORT)
    shown = unfit if replays_all else list(islice(worth_showing, _UNFIT_SHOWN))
    for model in tracked(shown, "Replaying layouts that do not fit"):
        replayed.append(Replayed(model, time_layout(model, costs, notes), fits=model.fullest.fits(capacity)))
    return Search(costs, replayed, too_large=len(unfit) - len(shown), too_slow=too_slow)


def _by_closer_bounds(
    bounded: list[tuple[float, ShardedModel]], costs: CostModel, best_us: Callable[[], float]
) -> Iterator[tuple[float, ShardedModel]]:
    """Yield the layouts by rising bound. Each that may come near the best so far first gets its closer one."""
    heap = [(bound_us, False, index) for index, (bound_us, _) in enumerate(bounded)]
    while heap:
        bound_us, is_close, index = heapq.heappop(heap)
        model = bounded[index][1]
        if is_close or bound_us > _RUNNER_UP * best_us():
            yield bound_us, model
        else:
            heapq.heappush(heap, (max(bound_us, bound_with_transfers_us(model, costs)), True, index))


def _valid_layouts(
    training: Training, given: Mapping[str, Sequence[Any]], gpus_per_node: int, notes: Notes
) -> list[Layout]:
    refusals: Counter[str] = Counter()
    layouts = []
    for layout in layouts_of(training, given, gpus_per_node, refusals):
        layouts.append(layout)
        if len(layouts) > MOST_LAYOUTS:
            raise ChakraError(f"There are over {MOST_LAYOUTS:,} layouts.", "Fix an axis, as with --microbatch 1.")
    causes = "; ".join(cause for cause, _ in refusals.most_common())
    if not layouts:
        raise NoLayoutError(
            f"No layout is possible: {causes}.", "Change the batch, the ranks, or the axes that you gave."
        )
    for axis, values in given.items():
        for value in set(values) - {getattr(layout, axis) for layout in layouts}:
            notes.say("left out", "value_impossible", f"{axis} {value}, since no layout is possible with it: {causes}")
    return layouts


def _passes_replayed(model: ShardedModel, costs: CostModel) -> int:
    """Return about how many merged runs of kernels the layout's replays have."""
    layout = model.layout
    is_by_block = model.framework.reshards(layout, is_head=False)  # FSDP's collectives then part the blocks
    parts = 2 * (model.training.model.layers + 2 if is_by_block else model.chunk_count)
    apart = costs.sharing_a_link(layout)
    for kind, block in model.blocks.items() if apart else ():
        cuts = sum(
            isinstance(piece, Collective) for pieces in costs.pieces_of(block, layout, apart) for piece in pieces
        )
        parts += cuts * sum(counts[kind] for counts in model.stage_counts)
    return parts * sum(microbatches_replayed(layout))


def fewest_ranks_that_fit(training: Training, capacity: int, gpus_per_node: int, most_ranks: int) -> int | None:
    """Double the ranks until some layout fits, with all axes free."""
    ranks = training.ranks
    while ranks <= most_ranks:
        larger = replace(training, ranks=ranks)
        leanest: dict[str, Sequence[Any]] = {"microbatch": [1], "recompute": ["full"], "virtual_stages": [1]}
        for layout in layouts_of(larger, leanest, gpus_per_node, Counter()):
            if ShardedModel(larger, layout).fullest.fits(capacity):
                return ranks
        ranks *= 2
    return None
