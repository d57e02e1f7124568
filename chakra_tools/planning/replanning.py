"""Edit a written plan by planning the changed model in the same layout, so that the edit and a plan cannot disagree."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

import msgspec

from chakra_tools.errors import ChakraError
from chakra_tools.hardware.attention_backends import BACKENDS
from chakra_tools.job.info import Planned
from chakra_tools.job.job import Graphs, Job
from chakra_tools.notes import Notes
from chakra_tools.planning.architecture import MOST_LAYERS
from chakra_tools.planning.costs import CostModel
from chakra_tools.planning.frameworks import FRAMEWORKS
from chakra_tools.planning.layout import AXES, OPERAND_DTYPES, Layout, Training
from chakra_tools.planning.sharded_model import ShardedModel
from chakra_tools.planning.stage_program import predict_layout
from chakra_tools.planning.valid_layouts import layouts_of
from chakra_tools.planning.writers import OperatorWriter
from chakra_tools.predict.program.timer import Timer
from chakra_tools.predict.what_if import ModelEdits

_MOST_OPERATORS = 3_000_000  # in the graphs of one rank of each stage


class _Settings(msgspec.Struct):
    """What a plan's graphs record in `Account.plan`."""

    training: Training
    layout: Layout


def planned_graphs(
    model: ShardedModel, costs: CostModel, changes: list[str], all_ranks: bool | None, notes: Notes
) -> Graphs:
    """Return a layout's step, operator by operator. If `all_ranks` is None, the job's size decides on that."""
    operators = model.layout.microbatches * sum(
        count * (len(block.forward) + len(block.recomputed) + len(block.backward))
        for counts in model.stage_counts
        for block, count in ((model.blocks[kind], count) for kind, count in counts.items())
    )
    if operators > _MOST_OPERATORS:
        cause = f"One replica's step has {operators:,} operators, past the limit of {_MOST_OPERATORS:,} for graphs."
        raise ChakraError(cause, "Write a smaller --batch, or fewer --layers.")
    prediction, _ = predict_layout(model, costs, OperatorWriter, notes)
    graphs = prediction.graphs(changes, all_ranks, notes)
    settings = msgspec.json.encode(_Settings(model.training, model.layout), order="deterministic").decode()
    record = Planned(settings, len(changes), scales_by_block=model.training.dtype == "mxfp8")
    for info in graphs.infos:
        info.account.plan = record
    return graphs


def replanned(job: Job, edits: ModelEdits, changes: list[str], notes: Notes) -> Graphs | None:
    """Return the graphs of the planned job with these edits, or None if the model already is as asked."""
    before = _settings_of(job)
    training = _edited(before.training, before.layout, edits, notes)
    microbatch = _microbatch_of(before.training, before.layout, edits.batch)
    training = replace(
        training, batch=before.layout.dp * microbatch * (edits.microbatches or before.layout.microbatches)
    )
    layout = _valid_layout(training, before.layout._replace(microbatch=microbatch))
    if (training, layout) == (before.training, before.layout):
        return None
    info = job.infos[0]
    costs = CostModel(training, Timer(info.machine.gpu, info.machine.cluster, None))
    notes.say(
        "inferred", "planned_again", "these graphs are a plan, so the changed model is planned in the same layout"
    )
    kept_notes = Notes(note for note in info.account.notes if note.key != "does_not_fit")
    return planned_graphs(ShardedModel(training, layout), costs, changes, not info.account.folded, kept_notes)


def _settings_of(job: Job) -> _Settings:
    info = job.infos[0]
    assert info.account.plan
    advice = "Write the plan again with `chakra plan -o`."
    try:
        settings = msgspec.json.decode(info.account.plan.settings, type=_Settings)
    except msgspec.DecodeError as error:
        raise ChakraError(f"The settings that this plan recorded do not parse ({error}).", advice) from error
    training = settings.training
    is_known = training.framework in FRAMEWORKS and training.attention in BACKENDS and training.dtype in OPERAND_DTYPES
    if not is_known or info.machine.gpu is None or training.ranks != info.world_size:
        raise ChakraError("The settings that this plan recorded are not those of its graphs.", advice)
    return settings


def _edited(training: Training, layout: Layout, edits: ModelEdits, notes: Notes) -> Training:
    """Return the job with the edits' layers and type. Note each edit that asks for what it has already."""
    model = training.model
    unchanged = {
        f"the model has {model.layers} layers": edits.layers == model.layers,
        f"the step has {layout.microbatches} microbatches": edits.microbatches == layout.microbatches,
        f"the job multiplies in {training.dtype}": edits.dtype == training.dtype,
        "the batch has that size": edits.batch is not None and edits.batch[0] == edits.batch[1],
    }
    for text in (text for text, holds in unchanged.items() if holds):
        notes.say("warning", "no_effect", f"{text} already, so that edit changes nothing")
    if (edits.layers or 0) > MOST_LAYERS:
        raise ChakraError(f"A plan can have up to {MOST_LAYERS:,} layers.", "Ask for fewer.")
    if edits.dtype == "float8" and FRAMEWORKS[training.framework].functions.runs_eagerly(training):
        cause = f"This plan is of eager {training.framework}, whose float8 is modelled only when compiled."
        raise ChakraError(cause, "Plan it with --compile.")
    model = replace(model, layers=edits.layers or model.layers)
    return replace(training, model=model, dtype=edits.dtype or training.dtype)


def _microbatch_of(training: Training, layout: Layout, batch: tuple[int, int] | None) -> int:
    """Return the sequences in a microbatch after the edit, which may count sequences or their tokens."""
    if batch is None:
        return layout.microbatch
    planned, wanted = batch
    for unit in (1, training.sequence):
        if planned == layout.microbatch * unit and wanted % unit == 0:
            return wanted // unit
    raise ChakraError(
        f"This plan has a microbatch of {layout.microbatch} x {training.sequence:,} tokens, so its batch cannot go "
        f"from {planned} to {wanted}.",
        f"Give --batch {layout.microbatch}:N for N sequences.",
    )


def _valid_layout(training: Training, like: Layout) -> Layout:
    """Return the job's layout with the same axes. Refuse one that its framework would."""
    refusals: Counter[str] = Counter()
    given: dict[str, Any] = {axis: [getattr(like, axis)] for axis in AXES}
    layout = next(layouts_of(training, given, like.tp, refusals), None)
    if layout is None:
        cause = f"The changed model cannot run in the plan's layout: {'; '.join(refusals)}."
        raise ChakraError(cause, "Search its layouts with `chakra plan`.")
    return layout
