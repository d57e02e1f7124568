"""One job on many machines."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

from chakra_tools.analysis.critical_path import by_operator
from chakra_tools.analysis.memory import memory_of
from chakra_tools.analysis.typical_step import TypicalStep
from chakra_tools.edits.data_parallel_groups import find_replicas
from chakra_tools.edits.replica_layout import Layout, lay_out
from chakra_tools.errors import ChakraError, require_extra
from chakra_tools.notes import Note, Notes
from chakra_tools.predict.alternatives import doubts_of, known_spreads, step_range, variants_of
from chakra_tools.predict.changes import Changed, apply, chosen_ranks
from chakra_tools.predict.target_hardware import TracedHardware
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.progress import tracked
from chakra_tools.ranks.profiler_share import PROFILER_OVERHEAD
from chakra_tools.ranks.view import view_of, world_size
from chakra_tools.replay.run import Baseline

if TYPE_CHECKING:
    from pandas import DataFrame

AXES = "gpu", "ranks", "gpus_per_node", "intra_node_bandwidth", "inter_node_bandwidth", "inter_node_latency"
MOST_POINTS = 10_000


@dataclass
class Point:
    """A setting is None where it is unknown."""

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
    peak_bytes: int | None  # of the fullest rank, as traced
    fits: bool | None

    def row(self) -> dict[str, Any]:
        row = asdict(self)
        row["step_low_us"], row["step_high_us"] = row.pop("step_range_us")
        return row


@dataclass
class Sweep:
    """Its fields are what `chakra sweep --json` prints."""

    prefix: str
    axes: list[str]  # the settings that were given
    points: list[Point]
    notes: list[Note]

    def frame(self) -> DataFrame:
        """A row for each point."""
        require_extra("pandas", "Frames need")
        from pandas import DataFrame

        return DataFrame([point.row() for point in self.points])


class _Sweeper:
    def __init__(self, baseline: Baseline, base: WhatIf, group: str | None) -> None:
        self.baseline, self.job, self.group = baseline, baseline.run.job, group
        kept = [note for note in self.job.notes if not (base.removes_profiler and note.key == PROFILER_OVERHEAD)]
        self.notes, self.world = Notes([*kept, *baseline.lag_notes]), world_size(view_of(self.job))
        self.origin, self.base = TracedHardware(baseline.run, base.source_gpu), base
        self.narrow_steps: dict[str, float] = {}

    def layouts(self, counts: Sequence[int]) -> dict[int, Layout | None]:
        wider = [ranks for ranks in counts if ranks != self.world]
        replicas = find_replicas(self.job, self.group, self.notes) if wider else None
        return {ranks: lay_out(self.job, replicas, ranks) if replicas and ranks in wider else None for ranks in counts}

    def changed(self, what_if: WhatIf, layout: Layout | None, notes: Notes) -> Changed:
        move = self.origin.move(what_if, chosen_ranks(self.job, what_if), layout, notes)
        return apply(self.baseline.run, what_if, notes, move=move)

    def point(self, settings: dict[str, Any], layout: Layout | None, notes: Notes) -> Point:
        what_if = replace(self.base, **settings)
        changed = self.changed(what_if, layout, notes)
        step = TypicalStep(changed.run, None)
        time, variants = step.periods.of_job, variants_of(self.baseline.run, changed, what_if)
        doubts = doubts_of(variants, time, known_spreads(self.job, self.baseline.window.steps, None), None)
        if (key := repr(settings)) not in self.narrow_steps:
            self.narrow_steps[key] = self.changed(what_if, None, Notes()).run.periods().of_job if layout else time
        shares: Counter[str] = Counter()
        for share in by_operator(step):
            shares[share.kind] += share.share  # type: ignore[assignment]
        limit, share_of_it = shares.most_common(1)[0] if shares else ("host", 0)
        machine = changed.move.machine if changed.move else self.job.infos[0].machine
        gpu = machine.gpu or self.origin.gpus[0]
        memory = memory_of(self.job, [gpu] * len(self.job.ranks))
        fits = [one.fits for one in memory]
        return Point(
            gpu.name if gpu else None,
            layout.ranks if layout else self.world,
            **asdict(machine.cluster),
            step_us=time / 1000,
            step_range_us=step_range(time / 1000, doubts),
            scaling_efficiency=self.narrow_steps[key] / time if time else 1.0,
            limited_by=limit,
            limit_share=share_of_it,
            main_doubt=doubts[0].cause if doubts else None,
            peak_bytes=max((one.peak_bytes for one in memory if one.peak_bytes is not None), default=None),
            fits=False if False in fits else None if None in fits else True,
        )


def sweep(prefix: str, baseline: Baseline, base: WhatIf, axes: Mapping[str, Sequence[Any]], group: str | None) -> Sweep:
    if (count := math.prod(map(len, axes.values()))) > MOST_POINTS:
        raise ChakraError(f"The sweep has {count:,} points, and the limit is {MOST_POINTS:,}.", "Give fewer values.")
    for name in axes.keys() - {"ranks"}:
        for value in axes[name]:
            replace(base, **{name: value})  # so that a bad value is refused at once
    sweeper, points, said = _Sweeper(baseline, base, group), [], Counter[Note]()
    layouts = sweeper.layouts(axes.get("ranks", [sweeper.world]))
    for values in tracked(list(product(*axes.values())), "Sweeping"):
        settings, notes = dict(zip(axes, values, strict=True)), Notes()
        layout = layouts[settings.pop("ranks", sweeper.world)]
        points.append(sweeper.point(settings, layout, notes))
        said.update(notes)
    # That a setting changes nothing at some points is no news: the table shows it.
    kept = [note for note, times in said.items() if note.key != "no_effect" or times == count]
    return Sweep(prefix, list(axes), points, [*sweeper.notes, *kept])
