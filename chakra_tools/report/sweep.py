"""One job on many machines."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

from chakra_tools.errors import ChakraError, require_extra
from chakra_tools.hardware.cluster import CLUSTER_KEYS
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.topology import names_a_file
from chakra_tools.job.ranks.view import view_of, world_size
from chakra_tools.job.replay.laws import require_kernels
from chakra_tools.job.replay.periods import step_index_of
from chakra_tools.job.replay.run import Baseline
from chakra_tools.notes import Note, Notes
from chakra_tools.predict.changes import Changed
from chakra_tools.predict.edited_model import Replanner, Start, must_move_first, start_of
from chakra_tools.predict.edits.data_parallel_groups import find_replicas
from chakra_tools.predict.edits.replicas import ReplicaLayout, lay_out
from chakra_tools.predict.edits.selection import chosen_ranks
from chakra_tools.predict.replay_figures import notes_that_still_hold
from chakra_tools.predict.step_range import alternatives_to, step_with_range
from chakra_tools.predict.target_hardware import TracedHardware
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.progress import tracked
from chakra_tools.records import all_fit
from chakra_tools.report.critical_path import by_network_level, by_operator
from chakra_tools.report.typical_step import TypicalStep
from chakra_tools.results import Result

if TYPE_CHECKING:
    from pandas import DataFrame

AXES = "gpu", "ranks", *CLUSTER_KEYS
MOST_POINTS = 10_000
_LEAST_SAVED = 0.01  # of a step, without its transfers, if those are to count as its limit


@dataclass
class Point:
    """One combination of settings, with its prediction. An unknown setting is None."""

    gpu: str | None
    ranks: int
    gpus_per_node: int | None
    intra_node_bandwidth: float | None
    inter_node_bandwidth: float | None
    inter_node_latency: float | None
    step_us: float
    step_range_us: list[float]
    scaling_efficiency: float  # the step with as many ranks as were traced, on this machine, over this step
    limited_by: str  # compute, host, communication or stall: what has the most of the critical path
    limit_share: float
    main_doubt: str | None
    peak_bytes: int | None  # of the fullest rank
    fits: bool | None
    network_limit: str | None  # the level that adds most to the step
    network_limit_share: float  # of the step
    gpus_per_leaf: int | None
    oversubscription: float | None
    rails: bool | None
    gpus_per_pod: int | None
    pod_oversubscription: float | None
    routing: str | None
    placement: str | None
    link_speed: str | None

    def row(self) -> dict[str, Any]:
        row = asdict(self)
        row["step_low_us"], row["step_high_us"] = row.pop("step_range_us")
        return row


@dataclass(repr=False)
class Sweep(Result):
    """The result of a sweep. Its fields are what `chakra sweep --json` prints."""

    prefix: str
    axes: list[str]  # the settings that were given
    points: list[Point]
    notes: list[Note]
    kind: str | None = None  # of the step that the points are of, if it is a serving step or the steps differ in kind

    def frame(self) -> DataFrame:
        """Return a DataFrame with a row for each point."""
        require_extra("pandas", "Frames need")
        from pandas import DataFrame

        return DataFrame([point.row() for point in self.points])


class _Sweeper:
    def __init__(
        self, baseline: Baseline, base: WhatIf, data_parallel_group: str | None, step: int | None, replan: Replanner
    ) -> None:
        require_kernels(baseline.run.job)
        self.traced = baseline.run
        self.job = baseline.run.job
        self.base = base
        self.replan = replan
        self.data_parallel_group = data_parallel_group
        self.step_index = step_index_of(self.job, step)
        self.notes = Notes([*notes_that_still_hold(baseline.run, base, self.step_index), *baseline.lag_notes])
        self.world = world_size(view_of(self.job))
        self._starts: dict[object, tuple[Start, TracedHardware]] = {}
        self._gpu_by_label: dict[str, Gpu] = {}
        self._unscaled_steps_ns: dict[str, float] = {}  # by machine

    def layouts(self, rank_counts: Sequence[int]) -> dict[int, ReplicaLayout | None]:
        layouts: dict[int, ReplicaLayout | None] = dict.fromkeys(rank_counts)
        other_counts = [ranks for ranks in rank_counts if ranks != self.world]
        if other_counts:
            replicas = find_replicas(self.job, self.data_parallel_group, self.notes)
            layouts.update({ranks: lay_out(self.job, replicas, ranks) for ranks in other_counts})
        return layouts

    def point(self, settings: dict[str, Any], layout: ReplicaLayout | None, notes: Notes) -> Point:
        what_if = replace(self.base, **settings)
        start, traced_hardware = self._start_of(what_if, layout)
        changed = self._changed(what_if, layout, notes)
        periods = changed.run.periods(start.step_index)
        step_ns = periods.of_job
        estimate = step_with_range(
            changed.run, alternatives_to(changed), step_index=start.step_index, factors=start.factors, periods=periods
        )

        machine_key = repr(settings)
        if machine_key not in self._unscaled_steps_ns:
            self._unscaled_steps_ns[machine_key] = self._unscaled_step_ns(what_if) if layout else step_ns

        step = TypicalStep.steady(changed.run.job, periods)
        limit, limit_share = _main_limit(step)
        if limit == "communication":  # it may only delay the end of each step, while the host sets the pace
            timing = changed.run.timing
            free = replace(changed.run, timing=replace(timing, transfer=0 * timing.transfer)).periods(start.step_index)
            if free.of_job > step_ns * (1 - _LEAST_SAVED):
                limit, limit_share = _main_limit(TypicalStep.steady(changed.run.job, free))
        levels_us = by_network_level(changed.run, step.index, periods.of_job, changed.links)
        level, level_us = next(iter(levels_us.items()), (None, 0))
        machine = changed.hardware.machines[0] if changed.hardware else start.run.job.infos[0].machine
        gpu = machine.gpu or traced_hardware.gpus[0]
        memories = [layout.memory_of(info.memory) if layout else info.memory for info in start.run.job.infos]
        cluster = asdict(machine.cluster)
        if names_a_file(what_if.placement):
            cluster["placement"] = str(what_if.placement)
        return Point(
            gpu=self._label(gpu, what_if) if gpu else None,
            ranks=layout.ranks if layout else self.world,
            **cluster,
            step_us=estimate.step_us,
            step_range_us=estimate.range_us,
            scaling_efficiency=self._unscaled_steps_ns[machine_key] / step_ns if step_ns else 1.0,
            limited_by=limit,
            limit_share=limit_share,
            main_doubt=estimate.uncertainties[0].cause if estimate.uncertainties else None,
            peak_bytes=max((memory.peak for memory in memories if memory), default=None),
            fits=all_fit(memories, traced_hardware.capacities(changed.hardware)),
            network_limit=level,
            network_limit_share=level_us / (estimate.step_us or 1),
        )

    def _unscaled_step_ns(self, what_if: WhatIf) -> float:
        """Return the step of as many ranks as were traced. Slow links may lie beyond those, so it has none."""
        if what_if.target_cluster.link_speed:
            what_if = replace(what_if, link_speed="")
        start, _ = self._start_of(what_if, None)
        return self._changed(what_if, None, Notes()).run.periods(start.step_index).of_job

    def _label(self, gpu: Gpu, what_if: WhatIf) -> str:
        """Return a GPU's label. If two files have the same name, the later one gets its path too."""
        if self._gpu_by_label.setdefault(gpu.label, gpu) == gpu:
            return gpu.label
        return f"{gpu.name} ({what_if.gpu})"

    def _changed(self, what_if: WhatIf, layout: ReplicaLayout | None, notes: Notes) -> Changed:
        start, traced_hardware = self._start_of(what_if, layout)
        chosen = chosen_ranks(self.job, what_if.ranks)
        return start.apply(what_if, notes, traced_hardware.target(start.rest_of(what_if), chosen, layout, notes))

    def _start_of(self, what_if: WhatIf, layout: ReplicaLayout | None) -> tuple[Start, TracedHardware]:
        """Return the job with the model's edits applied. It is cached, by GPU if the edits depend on that."""
        adds_all_reduces = bool(layout and layout.added)
        key = what_if.gpu if must_move_first(self.traced, what_if) else None, adds_all_reduces
        if key not in self._starts:
            notes = Notes()
            start = start_of(self.traced, what_if, self.step_index, notes, self.replan, adds_all_reduces)
            if adds_all_reduces:
                start = start.with_gradient_all_reduces(notes)
            self.notes = Notes([*self.notes, *notes])
            self._starts[key] = (start, TracedHardware(start.run, start.rest_of(what_if).source_gpu))
        return self._starts[key]


def _main_limit(step: TypicalStep) -> tuple[str, float]:
    """Return the kind of work that has the most of the critical path, and its share."""
    shares: dict[str, float] = defaultdict(float)
    for part in by_operator(step):
        shares[part.kind] += part.share
    return max(shares.items(), key=lambda item: item[1], default=("host", 0))


def sweep(
    prefix: str,
    baseline: Baseline,
    base: WhatIf,
    axes: Mapping[str, Sequence[Any]],
    data_parallel_group: str | None,
    step: int | None,
    replan: Replanner,
) -> Sweep:
    if (count := math.prod(map(len, axes.values()))) > MOST_POINTS:
        raise ChakraError(f"The sweep has {count:,} points, and the limit is {MOST_POINTS:,}.", "Give fewer values.")
    for name in axes.keys() - {"ranks"}:
        for value in axes[name]:
            replace(base, **{name: value})  # so that a bad value is refused at once
    sweeper = _Sweeper(baseline, base, data_parallel_group, step, replan)
    points = []
    points_with_note = Counter[Note]()
    layouts = sweeper.layouts(axes.get("ranks", [sweeper.world]))
    for values in tracked(list(product(*axes.values())), "Sweeping"):
        settings = dict(zip(axes, values, strict=True))
        notes = Notes()
        layout = layouts[settings.pop("ranks", sweeper.world)]
        points.append(sweeper.point(settings, layout, notes))
        points_with_note.update(notes)
    # That a setting changes nothing at some points is no news: the table shows it.
    point_notes = [note for note, times in points_with_note.items() if note.key != "no_effect" or times == count]
    return Sweep(
        prefix, list(axes), points, [*sweeper.notes, *point_notes], baseline.run.job.steps.kind_at(sweeper.step_index)
    )
