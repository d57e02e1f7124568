"""Plan a training job on each of some GPUs, and rank all their layouts together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from chakra_tools.errors import ChakraError
from chakra_tools.hardware.cluster import Cluster
from chakra_tools.hardware.gpu import Gpu, usable_bytes
from chakra_tools.hardware.uncertainty import SHORTEST_DOCUMENTS
from chakra_tools.job.info import PLAN_OF
from chakra_tools.job.job import Graphs
from chakra_tools.notes import Notes
from chakra_tools.planning.costs import CostModel
from chakra_tools.planning.figures import LayoutFigures, PlanFigures, figures_of
from chakra_tools.planning.frameworks import FRAMEWORKS
from chakra_tools.planning.layout import Layout, Training
from chakra_tools.planning.replanning import planned_graphs
from chakra_tools.planning.search import TOO_CLOSE, NoLayoutError, Search, fewest_ranks_that_fit, search
from chakra_tools.planning.sharded_model import ShardedModel
from chakra_tools.predict.program.rank_map import MOST_RANKS
from chakra_tools.predict.program.timer import Timer
from chakra_tools.text import plain_text, size

_FAST_HOST_LINK = 200  # GB/s


class Offer(NamedTuple):
    """A cluster that could be had."""

    gpu: Gpu
    ranks: int
    cluster: Cluster
    network: str  # a name for `cluster`, if several are tried
    price: float | None  # of one GPU for an hour


class _Ranked(NamedTuple):
    figures: LayoutFigures
    model: ShardedModel
    costs: CostModel


class Planner:
    def __init__(
        self,
        training: Training,
        offers: Sequence[Offer],
        given: Mapping[str, Sequence[Any]],
        tokens: float | None,
        replays_all: bool,
        notes: Notes,
    ) -> None:
        """Search and rank the layouts. An empty `training.attention` leaves the backend to the framework."""
        trainings = {offer.gpu.label: _on_gpu(training, offer.gpu) for offer in offers}
        has_sizes = len({offer.ranks for offer in offers}) > 1
        ranked: list[_Ranked] = []
        searches: list[Search] = []
        would_fit = {}
        for offer in offers:
            timer = Timer(offer.gpu, _with_even_racks(offer, notes), None)
            sized = replace(trainings[offer.gpu.label], ranks=offer.ranks, gpus_per_node=timer.network.gpus_per_node)
            try:
                found = search(sized, timer, given, replays_all, notes)
            except NoLayoutError as error:
                if not has_sizes or (offer is offers[-1] and not searches):
                    raise
                notes.say("left out", "ranks_impossible", f"{offer.ranks:,} ranks. {error.cause}")
                continue
            searches.append(found)
            for replayed in found.replayed:
                figures = figures_of(replayed, found.costs, offer.network, tokens, offer.price, notes)
                ranked.append(_Ranked(figures, replayed.model, found.costs))
            label = f"{offer.gpu.label} on {offer.ranks:,} ranks" if has_sizes else offer.gpu.label
            if label not in would_fit and not any(replayed.fits for replayed in found.replayed):
                would_fit[label] = _what_would_fit(sized, found)
        ranked.sort(key=lambda entry: (not entry.figures.fits, entry.figures.step_us))
        layouts = [entry.figures for entry in ranked]
        _mark_ties(layouts)
        _note_assumptions(list(trainings.values()), offers, notes)

        self._winner = ranked[0]
        self.figures = PlanFigures(
            model=training.model.name,
            parameters=_parameters(training),
            ranks=layouts[0].ranks,
            batch=training.batch,
            sequence=training.sequence,
            framework=training.framework,
            dtype=training.dtype,
            attention={label: on_gpu.attention for label, on_gpu in trainings.items()},
            capacity_bytes={offer.gpu.label: usable_bytes(offer.gpu) for offer in offers},
            layouts=layouts,
            not_replayed={
                "too_large": sum(found.too_large for found in searches),
                "too_slow": sum(found.too_slow for found in searches),
            },
            would_fit=would_fit,
            notes=list(notes),
        )

    def graphs(self, all_ranks: bool) -> Graphs:
        """Return the winner's step, operator by operator."""
        figures, model, costs = self._winner
        notes = Notes(self.figures.notes)
        if not figures.fits:
            notes.say(
                "warning", "does_not_fit", "no layout is sure to fit, so these graphs are of one that may not run"
            )
        description = plain_text(f"{PLAN_OF} {self.figures.model} on {figures.gpu}")
        return planned_graphs(model, costs, [description], all_ranks or None, notes)


def _with_even_racks(offer: Offer, notes: Notes) -> Cluster:
    """Return the offer's cluster. A job of a power of two takes 64 GPUs of each rack of 72, so no group is cut."""
    in_rack = offer.gpu.gpus_per_node
    used = 1 << in_rack.bit_length() - 1
    if offer.cluster.gpus_per_node or offer.ranks % in_rack == 0 or offer.ranks % used or offer.ranks < in_rack:
        return offer.cluster
    text = f"the job takes {used} of the {in_rack} GPUs in each {offer.gpu.name} rack; see --gpus-per-node"
    notes.say("guessed", "racks_even", text)
    return replace(offer.cluster, gpus_per_node=used)


def _on_gpu(training: Training, gpu: Gpu) -> Training:
    for dtype in dict.fromkeys(["bfloat16", training.operand_dtype]):
        if dtype not in gpu.tflops:
            raise ChakraError(f"{gpu.name} cannot multiply {dtype} matrices.", f"It has {', '.join(gpu.tflops)}.")
    if training.dtype == "mxfp8" and "float4" not in gpu.tflops:  # the same tensor cores scale by the block
        raise ChakraError(f"{gpu.name} cannot multiply mxfp8 matrices.", "Try --dtype float8-blockwise.")
    attention = training.attention or FRAMEWORKS[training.framework].default_attention(gpu)
    return replace(training, attention=attention, has_fast_host_link=gpu.host_link >= _FAST_HOST_LINK)


def _mark_ties(layouts: list[LayoutFigures]) -> None:
    best_us: dict[object, float] = {}
    for layout in layouts:
        if layout.fits:
            layout.is_tied_with_best = layout.step_us <= TOO_CLOSE * best_us.setdefault(layout.offer, layout.step_us)


def _parameters(training: Training) -> int:
    alone = Layout(tp=1, pp=1, virtual_stages=1, cp=1, ep=1, microbatch=1, recompute="none", dp=1, microbatches=1)
    model = replace(training.model, mtp_layers=0)  # as models are usually counted
    unpadded = replace(training, model=model, framework="torchtitan", attention="flash", dtype="bfloat16")
    return ShardedModel(unpadded, alone).parameters_of(0).total


def _note_assumptions(trainings: list[Training], offers: Sequence[Offer], notes: Notes) -> None:
    if trainings[0].model.experts:
        notes.say("guessed", "routing_balanced", "every expert gets as many tokens; uneven routing makes a step longer")
    if trainings[0].model.mtp_layers:
        text = "layers for multi-token prediction are trained too, and are not among the parameters; see --mtp-layers"
        notes.count("inferred", "mtp_layers", text, trainings[0].model.mtp_layers)
    if trainings[0].model.linear:
        notes.say("guessed", "linear_attention", "we have no table of the delta rule's kernels, and time it as matmuls")
    guesses_documents = FRAMEWORKS[trainings[0].framework].masks_documents and not trainings[0].document_length
    if guesses_documents and trainings[0].sequence > SHORTEST_DOCUMENTS:
        text = f"one document fills a sequence; the range's low end has documents of {SHORTEST_DOCUMENTS:,} tokens"
        notes.say("guessed", "document_length", f"{text}, and --document-length gives yours")
    for offer in offers:
        if not offer.gpu.curves:
            notes.say("guessed", "gpu_unmeasured", f"{offer.gpu.name}'s rates, since we have no tables of its kernels")
    for training in trainings:
        for setting in FRAMEWORKS[training.framework].unflagged_settings(training):
            notes.say("left out", "no_flag", f"from the flags, {setting}")


def _what_would_fit(training: Training, found: Search) -> str:
    least = min(replayed.model.fullest.may_need for replayed in found.replayed)
    gpus_per_node = found.costs.timer.network.gpus_per_node
    ranks = fewest_ranks_that_fit(training, usable_bytes(found.costs.gpu), gpus_per_node, MOST_RANKS)
    larger_gpu = f"a GPU with {size(round(least))} for tensors"
    if ranks is None:
        return f"{larger_gpu}, a shorter --sequence or fewer --layers"
    if ranks == training.ranks:
        return f"the same ranks with other values of the axes that you gave, or {larger_gpu}"
    return f"{ranks:,} ranks, or {larger_gpu}"
