"""Make the changes that a WhatIf asks for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from chakra_tools.job.replay.run import Run
from chakra_tools.job.replay.timing import Timing
from chakra_tools.notes import Notes
from chakra_tools.predict import speeds
from chakra_tools.predict.edits.compute_stream import collectives_on_compute_stream
from chakra_tools.predict.edits.graph_launch import Savings, graph_launch
from chakra_tools.predict.edits.host_syncs import no_host_pauses, no_host_syncs
from chakra_tools.predict.edits.profiler import without_profiler
from chakra_tools.predict.edits.selection import chosen_ranks
from chakra_tools.predict.modelled_collectives import Links, with_shared_links
from chakra_tools.predict.speeds import op_speed
from chakra_tools.predict.target_hardware import TargetHardware, with_recorded_links
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.text import rank_list

_NO_CHANGE = WhatIf()


class _Edit(NamedTuple):
    """A change of the program."""

    description: str
    apply: Callable[..., Run]  # takes a run, the chosen ranks, and notes=


class _Speedup(NamedTuple):
    """A change of the timing alone."""

    subject: str
    speed: float
    apply: Callable[..., Timing]  # takes a job, a timing, the chosen ranks, and speed=


class Changed(NamedTuple):
    """A run with a what-if's changes, and the stages on the way that its range is worked out from."""

    run: Run
    descriptions: list[str]
    what_if: WhatIf
    hardware: TargetHardware | None
    original: Run  # before all changes
    traced: Run  # the same, or else with its model edited
    unprofiled: Run  # after the profiler's removal, and before the rest
    before_speeds: Timing  # after the edits and the hardware
    after_speeds: Timing  # and before comm ops slow each other down
    profiler_scale: float | None  # how much of its estimated cost was removed; None if no estimate was needed
    other_starts: tuple[Timing, ...] = ()  # in place of the timing of `unprofiled`, if its model was edited

    @property
    def links(self) -> Links | None:
        """The links that its comm ops use, if a network was modelled."""
        return self.hardware.comm_ratios.links if self.hardware and self.hardware.comm_ratios else None


def apply_changes(
    traced: Run,
    what_if: WhatIf,
    notes: Notes | None = None,
    *,
    hardware: TargetHardware | None = None,
    graph_savings: Savings = "likely",
) -> Changed:
    """Return the run with the what-if's changes of the program, the hardware and the speeds.

    `hardware` stands for the what-if's GPU and cluster.

    Edits take measured stretches out of the work, so they go first. Hardware and speeds multiply what is left.
    """
    notes = notes or Notes()
    chosen = chosen_ranks(traced.job, what_if.ranks)
    if not (hardware and hardware.comm_ratios) and (what_if != _NO_CHANGE or hardware):
        hardware = with_recorded_links(traced, hardware)
    run = traced
    profiler_scale = None
    if what_if.removes_profiler:
        removal = without_profiler(run, what_if.step_time_us, notes)
        run = removal.run
        profiler_scale = None if removal.is_fitted else removal.scale
    unprofiled = run

    descriptions = []
    for edit in _edits(what_if, graph_savings):
        run = edit.apply(run, chosen, notes=notes)
        descriptions.append(edit.description)
    if hardware is not None:
        run = hardware.retime(run)
        descriptions += hardware.descriptions
    before_speeds = run.timing

    for speedup in _speedups(what_if):
        timing = speedup.apply(run.job, run.timing, chosen, speed=speedup.speed)
        description = f"{speedup.subject} {speedup.speed:g} times as fast"
        if speedup.speed != 1 and _is_same(run.timing, timing):
            notes.say(
                "warning", "no_effect", f"making {description} changes nothing: there is no such work to speed up"
            )
        run = replace(run, timing=timing)
        descriptions.append(description)

    after_speeds = run.timing
    comm_ratios = hardware.comm_ratios if hardware else None
    if comm_ratios and comm_ratios.links and comm_ratios.sharing_slowdown is not None:
        run = with_shared_links(run, comm_ratios.links, comm_ratios.sharing_slowdown)

    if descriptions and what_if.ranks is not None:
        descriptions[-1] += f", on ranks {rank_list(set(what_if.ranks))}"
    if what_if.removes_profiler:
        descriptions.insert(0, "without the profiler")
    return Changed(
        run=run,
        descriptions=descriptions,
        what_if=what_if,
        hardware=hardware,
        original=traced,
        traced=traced,
        unprofiled=unprofiled,
        before_speeds=before_speeds,
        after_speeds=after_speeds,
        profiler_scale=profiler_scale,
    )


def _edits(what_if: WhatIf, savings: Savings) -> Iterator[_Edit]:
    if what_if.no_host_pauses:
        yield _Edit("no host pauses", no_host_pauses)
    if what_if.no_host_syncs is not None:
        regex = what_if.no_host_syncs
        yield _Edit(f"no host syncs in {regex}" if regex else "no host syncs", partial(no_host_syncs, regex=regex))
    if what_if.collectives_on_compute_stream:
        yield _Edit("collectives on the compute stream", collectives_on_compute_stream)
    if what_if.graph_launch is not None:
        launch = partial(graph_launch, plan=what_if.graph_launch, mode=what_if.graph_mode, savings=savings)
        yield _Edit(f"{what_if.graph_launch} launched as graphs ({what_if.graph_mode})", launch)


def _speedups(what_if: WhatIf) -> Iterator[_Speedup]:
    for regex, speed in what_if.op_speeds.items():
        yield _Speedup(regex, float(speed), partial(op_speed, regex=regex))
    if what_if.gpu_speed != 1:
        yield _Speedup("device work", float(what_if.gpu_speed), speeds.gpu_speed)
    if what_if.host_speed != 1:
        yield _Speedup("host work", float(what_if.host_speed), speeds.host_speed)
    if what_if.network_speed != 1:
        yield _Speedup("transfers", float(what_if.network_speed), speeds.network_speed)
    for group, speed in what_if.group_speeds.items():
        yield _Speedup(f"transfers of group {group}", float(speed), partial(speeds.network_speed, group=group))


def _is_same(before: Timing, after: Timing) -> bool:
    return np.array_equal(before.transfer, after.transfer) and np.array_equal(before.work, after.work)
