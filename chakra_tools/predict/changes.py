"""Make the changes that a WhatIf asks for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from chakra_tools.edits.compute_stream import collectives_on_compute_stream
from chakra_tools.edits.graph_launch import Savings, graph_launch
from chakra_tools.edits.host_syncs import no_host_syncs
from chakra_tools.edits.remove_profiler import without_profiler
from chakra_tools.errors import ChakraError
from chakra_tools.model.job import Job
from chakra_tools.model.tables import Array
from chakra_tools.notes import Notes
from chakra_tools.predict import speeds
from chakra_tools.predict.link_sharing import with_shared_links
from chakra_tools.predict.op_speed import op_speed
from chakra_tools.predict.target_hardware import TargetHardware
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.replay.run import Run
from chakra_tools.replay.timing import Timing
from chakra_tools.text import rank_list


class _Edit(NamedTuple):
    """A change of the program."""

    description: str
    make: Callable[..., Run]  # of a run, the chosen ranks, and notes=


class _Speed(NamedTuple):
    """A change of the timing alone."""

    subject: str
    speed: float
    make: Callable[..., Timing]  # of a job, a timing, the chosen ranks, and speed=


class Changed(NamedTuple):
    run: Run
    descriptions: list[str]
    unprofiled: Run  # before all changes but the profiler's removal
    unscaled: Timing  # after the edits and the move, and before the speeds
    profiler_scale: float | None  # of the estimate of its cost, where it was removed and no step time pins it
    move: TargetHardware | None


def apply(
    run: Run,
    what_if: WhatIf,
    notes: Notes | None = None,
    graph_savings: Savings = "likely",
    move: TargetHardware | None = None,
) -> Changed:
    """Edits take measured stretches out of the work; the move to other hardware and the speeds multiply what is left.

    So edits go first, and the order among the rest does not matter. `move` stands for the what-if's hardware.
    """
    notes, chosen, changes, first, scale = notes or Notes(), chosen_ranks(run.job, what_if), [], [], None
    if what_if.removes_profiler:
        run, fitted_scale, is_fitted = without_profiler(run, what_if.step_time_us, notes)
        first, scale = ["without the profiler"], None if is_fitted else fitted_scale
    unprofiled = run
    for edit in _edits(what_if, graph_savings):
        run = edit.make(run, chosen, notes=notes)
        changes.append(edit.description)
    if move is not None:
        run = move.applied(run)
        changes += move.descriptions
    unscaled = run.timing
    for subject, speed, make in _speeds(what_if):
        before, run = run.timing, replace(run, timing=make(run.job, run.timing, chosen, speed=speed))
        if speed != 1 and _is_same(before, run.timing):
            text = f"making {subject} {speed:g} times as fast changes nothing: there is no such work to speed up"
            notes.say("warning", "no_effect", text)
        changes.append(f"{subject} {speed:g} times as fast")
    if move and move.comm_ops and move.comm_ops.links and move.comm_ops.shared is not None:
        run = with_shared_links(run, move.comm_ops.links, move.comm_ops.shared)
    if changes and what_if.ranks is not None:
        changes[-1] += f", on ranks {rank_list(set(what_if.ranks))}"
    return Changed(run, first + changes, unprofiled, unscaled, scale, move)


def _edits(what_if: WhatIf, savings: Savings) -> Iterator[_Edit]:
    if (only := what_if.no_host_syncs) is not None:
        yield _Edit(f"no host syncs{f' in {only}' if only else ''}", partial(no_host_syncs, only=only))
    if what_if.collectives_on_compute_stream:
        yield _Edit("collectives on the compute stream", collectives_on_compute_stream)
    if (plan := what_if.graph_launch) is not None:
        mode = what_if.graph_mode
        yield _Edit(f"{plan} launched as graphs ({mode})", partial(graph_launch, plan=plan, mode=mode, savings=savings))


def _speeds(what_if: WhatIf) -> Iterator[_Speed]:
    for regex, speed in what_if.op_speeds.items():
        yield _Speed(regex, float(speed), partial(op_speed, regex=regex))
    whole_parts = (
        _Speed("device work", float(what_if.gpu_speed), speeds.gpu_speed),
        _Speed("host work", float(what_if.host_speed), speeds.host_speed),
        _Speed("transfers", float(what_if.network_speed), speeds.network_speed),
    )
    yield from (part for part in whole_parts if part.speed != 1)
    for group, speed in what_if.group_speeds.items():
        yield _Speed(f"transfers of group {group}", float(speed), partial(speeds.network_speed, group=group))


def chosen_ranks(job: Job, what_if: WhatIf) -> Array:
    wanted = set(job.ranks if what_if.ranks is None else what_if.ranks)
    if absent := wanted.difference(job.ranks):
        raise ChakraError(f"The job has no rank {rank_list(absent)}.", f"Its ranks are {rank_list(job.ranks)}.")
    return np.array([rank in wanted for rank in job.ranks])


def _is_same(before: Timing, after: Timing) -> bool:
    return np.array_equal(before.transfer, after.transfer) and np.array_equal(before.work, after.work)
