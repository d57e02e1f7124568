"""Give a step another batch size."""

from __future__ import annotations

import math

from chakra_tools.errors import ChakraError
from chakra_tools.kernels.catalogue import operator_cost
from chakra_tools.model.kinds import STALL
from chakra_tools.model_edits.batch_follower import BatchFollower, Resized
from chakra_tools.model_edits.parameters import (
    calls_on_activations,
    layout_free,
    parameter_shapes,
)
from chakra_tools.model_edits.retiming import Retimer, may_scale, operator_with_the_cost
from chakra_tools.model_edits.step import Call, Event, RankStep, events_of
from chakra_tools.notes import Notes

_RECORD_SHAPES = "Profile with record_shapes=True, or record an execution trace too, as `chakra_tools.capture` does."
_LEAST_FOLLOWED = 0.9  # of the forward pass's FLOPs must carry the batch
_WORTH_A_NOTE = 0.02  # of the device's time
_MOST_UNSEEN = 0.5  # of the kernels' time may be of operators without shapes


def change_batch(step: RankStep, traced: int, wanted: int, retimer: Retimer, notes: Notes) -> None:
    calls = calls_on_activations(step.calls)
    require_shapes(calls, "--batch")
    follower = BatchFollower(step, calls, traced, wanted)
    resized: dict[Event, Resized] = {}
    for call in calls:
        resized.update(follower.follow(call))
    _require_followed(step, calls, resized, traced)

    factor = wanted / traced
    before = {event: event.time for event in events_of(calls)}
    for call in calls:
        for event in call.comm_events():
            holder = next((around for around in event.ancestors() if around.tensors()), None)
            if holder in resized:
                retimer.resize_exchange(event, factor)
    unseen = [kernel for call in calls if call.phase in ("forward", "backward") for kernel in _unseen_kernels(call)]
    for kernel in unseen:
        retimer.scale_kernel(kernel, factor)
    retimer.change_operators(step, calls, {event: change.operator for event, change in resized.items()})

    doubtful = {event for event, change in resized.items() if change.is_doubtful}
    for event in events_of(calls):
        owners = [event.parent] if event.computes else [owner for owner, _ in event.stretches]
        if doubtful.intersection(owners):
            _may_stay(event, before[event])
    for kernel in unseen:
        _may_stay(kernel, before[kernel])
    _allow_for_unfollowed(step, calls, resized, factor, notes)
    text = "kernels whose operators have no shapes, taken to grow with the batch; the range allows that they do not"
    notes.count("guessed", "batch_unseen", text, len(unseen))
    text = "operators on a shape that both weights and activations have, taken for activations; the range allows either"
    notes.count("guessed", "batch_ambiguous", text, len(doubtful))
    if traced == 1:
        text = (
            "any axis of size 1 may be the batch, so a tensor that all samples share, such as a bias of positions, "
            "may be taken to grow; a trace with a batch of 2 or more is safer"
        )
        notes.say("guessed", "batch_of_one", text)


def _allow_for_unfollowed(
    step: RankStep, calls: list[Call], resized: dict[Event, Resized], factor: float, notes: Notes
) -> None:
    """Work on tensors that are neither weights nor known to carry the batch, such as ragged indexes, may grow too."""
    parameters = parameter_shapes(step.calls)
    unfollowed = []
    for call in calls:
        if call.is_within("FSDP::") or not resized.keys().isdisjoint(call.events):
            continue
        for event in call.events:
            shapes = (
                [layout_free(tensor.shape) for tensor in event.parent.tensors()]
                if event.parent and not event.on_host
                else []
            )
            if (event.computes or event.exchange) and shapes and max(shapes, key=math.prod) not in parameters | {()}:
                unfollowed.append(event)
    for event in unfollowed:
        may_scale(event, factor)
    device_ns = sum(event.time for event in events_of(calls) if not event.on_host)
    if sum(event.time for event in unfollowed) > _WORTH_A_NOTE * device_ns:
        text = "kernels on tensors in which no batch was found, which stay as they are; the range allows that they grow"
        notes.count("guessed", "batch_unfollowed", text, len(unfollowed))


def _may_stay(event: Event, time_before: float) -> None:
    event.may_shrink = max(event.may_shrink, event.time - time_before)
    event.may_grow = max(event.may_grow, time_before - event.time)


def _unseen_kernels(call: Call) -> list[Event]:
    kernels = (event for event in call.events if event.computes and "emset" not in event.name)
    owners = ((kernel, operator_with_the_cost(kernel.parent)) for kernel in kernels)
    unseen = [kernel for kernel, owner in owners if owner is None or not _has_tensors(owner)]
    return [*unseen, *filter(_is_stall_in_a_graph, call.events)]


def _is_stall_in_a_graph(event: Event) -> bool:
    """It stands for kernels of a CUDA graph that were not recorded."""
    return event.role == STALL and any("Graph" in link.source.name for link in event.links)


def _has_tensors(event: Event) -> bool:
    return event.operator is not None and (b"Tensor" in event.operator.signature.output_types or bool(event.tensors()))


def require_shapes(calls: list[Call], flag: str) -> None:
    if not any(tensor.shape for event in events_of(calls) for tensor in event.tensors()):
        raise ChakraError(f"{flag} needs the shapes of tensors, and the trace has none.", _RECORD_SHAPES)
    unseen = sum(kernel.work for call in calls for kernel in _unseen_kernels(call))
    total = sum(event.work for event in events_of(calls) if event.computes or _is_stall_in_a_graph(event))
    if unseen > _MOST_UNSEEN * total:
        cause = f"{flag} needs the shapes of tensors, and {unseen / total:.0%} of the kernels' time has none."
        raise ChakraError(cause, f"A CUDA graph hides them, so trace the job without one. {_RECORD_SHAPES}")


def _require_followed(step: RankStep, calls: list[Call], resized: dict[Event, Resized], traced: int) -> None:
    flops = 0
    followed = 0
    forward = [event for event in events_of(call for call in calls if call.phase == "forward") if event.operator]
    for event in forward:
        assert event.operator
        cost = operator_cost(event.name, event.operator)
        if not cost or not cost.flops:
            continue
        flops += cost.flops
        if event in resized:
            followed += cost.flops
    if resized and followed >= _LEAST_FOLLOWED * flops:
        return
    shapes = dict.fromkeys(
        str(list(tensor.shape)) for event in forward for tensor in event.tensors() if tensor.shape[1:]
    )
    raise ChakraError(
        f"A batch of {traced} cannot be followed through the forward pass of rank {step.rank}: it reaches "
        f"{followed / max(1, flops):.0%} of the FLOPs. The first shapes there are {', '.join(list(shapes)[:4])}.",
        "FROM is the size of one microbatch on one rank. For packed sequences, give the number of tokens.",
    )
