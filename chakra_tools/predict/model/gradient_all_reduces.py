"""Give a step that trains one replica the all-reduces that DDP would add. Each is in a group of its own rank alone.

`scale` then widens those groups, and the network model times them.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

import msgspec

from chakra_tools.errors import ChakraError
from chakra_tools.hardware.host_costs import COLLECTIVE_NS, LAUNCH_NS
from chakra_tools.job.comm import CommOp
from chakra_tools.job.kinds import CPU_DEVICE, KERNEL, STREAM_WAIT
from chakra_tools.job.replay.run import Run
from chakra_tools.notes import Notes
from chakra_tools.predict.edits.data_parallel_groups import ADDED_GROUP
from chakra_tools.predict.model.buckets import DEFAULT_LIMITS
from chakra_tools.predict.model.editing import built_step, require_few_nodes
from chakra_tools.predict.model.parameters import gradients_in
from chakra_tools.predict.model.passes import Stages
from chakra_tools.predict.model.reading import read_programs
from chakra_tools.predict.model.rearranging import comm_like, wait_for
from chakra_tools.predict.program.program import (
    Call,
    Comm,
    Link,
    Op,
    Program,
    first_on_stream,
    last_kernel,
    main_stream,
    ops_of,
)
from chakra_tools.records import GRADIENTS, WEIGHTS, Group
from chakra_tools.text import size

_UNTIMED_NS = 1
_DESCRIPTION = "data_parallel"


def with_all_reduces(run: Run, step_index: int, notes: Notes) -> Run:
    """Return that step alone, with an all-reduce for each of DDP's buckets in its last backward pass."""
    job = run.job
    require_few_nodes(int((job.steps.of_node == step_index).sum()))
    programs = read_programs(run, step_index, range(len(job.ranks)))
    trains = [program for program in programs if program.is_training]
    if not trains:
        raise ChakraError("That step has no backward pass, so it has no gradients to reduce.", "Choose another --step.")
    stages = Stages(job, programs)
    microbatches = stages.schedule_of(programs).microbatches if stages.count > 1 else None
    for program in programs:  # the peak stays, but its curve names nodes that are made anew
        program.memory = program.info.memory and msgspec.structs.replace(program.info.memory, curve=[])
    most_bytes = 0
    for program in trains:
        buckets = _buckets(program, microbatches, notes)
        _add(program, buckets)
        most_bytes = max(most_bytes, sum(buckets.values()))
    text = f"the replicas reduce up to {size(most_bytes)} of gradients a rank, as DDP does with its default buckets"
    notes.say("guessed", "gradients_reduced", text)
    members = job.members | {ADDED_GROUP.format(program.rank): (program.rank,) for program in trains}
    return built_step(programs, replace(job, members=members), step_index, notes).run


def _buckets(program: Program, microbatches: int | None, notes: Notes) -> dict[int, int]:
    """Return the bytes of each bucket, by the index of the call that completes it."""
    calls = program.calls
    gradients = {index: gradient.bytes for index, gradient in gradients_in(calls).items() if gradient}
    last_backward = max(index for index, call in enumerate(calls) if call.phase == "backward")
    if not gradients:
        parts = program.info.memory.parts if program.info.memory else {}
        if not (total := max(parts.get(WEIGHTS, 0), parts.get(GRADIENTS, 0))):
            cause = (
                f"Rank {program.rank}'s trace shows neither its gradients nor its weights, so their size is unknown."
            )
            raise ChakraError(cause, "Profile with record_shapes=True, or trace a run with two or more replicas.")
        text = "the trace does not show when each gradient is ready, so all are reduced after backward"
        notes.say("guessed", "gradients_at_the_end", text)
        return {last_backward: total}

    # Each microbatch hands over the same gradients, and only the last one reduces them.
    sizes = list(gradients.values())
    places = list(gradients)[-(len(sizes) // (microbatches or _repeats(calls, gradients))) :]
    totals = list(accumulate((gradients[place] for place in places), initial=0))
    ends = DEFAULT_LIMITS.bucket_ends([gradients[place] for place in places])
    return {places[end]: totals[end + 1] - totals[start + 1] for start, end in zip([-1, *ends], ends, strict=False)}


def _repeats(calls: list[Call], gradients: dict[int, int]) -> int:
    """Return how many times the same backward passes follow each other. A GAN's two passes differ, and both count."""
    passes: list[list[int]] = [[]]
    for index, call in enumerate(calls):
        if index in gradients:
            passes[-1].append(gradients[index])
        elif call.phase == "forward" and passes[-1] and call.arithmetic_families():
            passes.append([])
    passes = list(filter(None, passes))
    return next(len(passes) // n for n in range(1, len(passes) + 1) if passes == passes[:n] * (len(passes) // n))


def _add(program: Program, buckets: dict[int, int]) -> None:
    calls = program.calls
    name = ADDED_GROUP.format(program.rank)
    program.info.groups = [*program.info.groups, Group(name, 1, (program.rank,), _DESCRIPTION)]
    stream = main_stream(calls)
    lane = 1 + max(op.lane for op in ops_of(calls))
    device = next((op.device for op in ops_of(calls) if op.computes), CPU_DEVICE)
    after_backward = 1 + max(max(buckets), *(index for index, call in enumerate(calls) if call.phase == "backward"))
    added: dict[int, list[Call]] = {}
    for place, bucket_bytes in buckets.items():
        template = Op(f"{'gloo' if stream is None else 'nccl'}:all_reduce", KERNEL, False, lane, device=device)
        template.comm = Comm(CommOp("all_reduce", bucket_bytes, name), _UNTIMED_NS)
        head = calls[place].head
        call = comm_like(
            template, COLLECTIVE_NS + LAUNCH_NS, head, head.parent, last_kernel(calls[: place + 1], stream)
        )
        call.phase = "backward"
        call.ops[-1].follows_lane = bool(added)
        added[place + 1] = [call]

    # What follows backward waits for the last bucket. In a step that ends there, the next step does.
    last = call.ops[-1]
    added.setdefault(after_backward, []).extend(wait_for(last, calls[after_backward:], stream))
    if stream is not None and first_on_stream(calls[after_backward:], stream) is None:
        first = first_on_stream(calls, stream)
        assert first
        first.links += (Link(last, STREAM_WAIT, reaches_back=True),)
    program.calls = [
        new for index in range(len(calls) + 1) for new in (*added.get(index, ()), *calls[index : index + 1])
    ]
