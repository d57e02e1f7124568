"""Load a job once, and ask it anything. The commands go through here too."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import fields
from functools import cached_property, partial
from importlib.util import find_spec
from numbers import Integral
from typing import TYPE_CHECKING

from chakra_tools.errors import ChakraError, require
from chakra_tools.files import PathLike, guarding
from chakra_tools.formats.job_files import groups_path
from chakra_tools.memory import collector_paused
from chakra_tools.model.job import Graphs, Job
from chakra_tools.notes import Notes
from chakra_tools.pipeline.loading import load_job
from chakra_tools.ranks.assembly import assemble
from chakra_tools.replay.retiming import event_times
from chakra_tools.replay.run import Baseline, Run, baseline_of, measured_run
from chakra_tools.whatif.options import WhatIf
from chakra_tools.whatif.prediction import Figures, played, predict, predict_wider, steps_by_rank

if TYPE_CHECKING:
    from pandas import DataFrame

    from chakra_tools.analysis.diff import Diff
    from chakra_tools.analysis.frames import Frames
    from chakra_tools.analysis.report import Report


def load(prefix: PathLike, *, groups: PathLike | None = None) -> LoadedJob:
    """Read PREFIX.<rank>.et, of any tool. `groups` is a groups file other than PREFIX.groups.json."""
    with collector_paused():
        job = load_job(prefix, groups)
    return LoadedJob(os.fspath(prefix), job, [groups or groups_path(prefix)])


def replay_job(
    prefix: PathLike,
    what_if: WhatIf | None = None,
    *,
    slots: bool = False,
    groups: PathLike | None = None,
    output: PathLike | None = None,
    step: int | None = None,
) -> ReplayResult:
    """Load and replay in one. With `output`, write the replayed run as graphs there."""
    result = load(prefix, groups=groups).replay(what_if, slots=slots, step=step)
    if output is not None:
        result.save(output)
    return result


class _Tables:
    """The pandas frames of a run."""

    def nodes(self) -> DataFrame:
        """A row for each node of each rank."""
        return self._frames().nodes()

    def collectives(self) -> DataFrame:
        """A row for each rank's part in a collective or a transfer."""
        return self._frames().collectives()

    def operators(self) -> DataFrame:
        """A row for each operator with its shapes and types."""
        return self._frames().operators()

    def _frames(self) -> Frames:
        raise NotImplementedError


class LoadedJob(_Tables):
    """No method changes it."""

    def __init__(self, prefix: str, job: Job | Callable[[], Graphs], inputs: list[PathLike]) -> None:
        self.prefix, self._made, self._inputs = prefix, job, inputs

    def __repr__(self) -> str:
        return f"<job {self.prefix}: {len(self.ranks):,} ranks, {len(self._graphs.nodes):,} nodes>"

    @property
    def ranks(self) -> list[int]:
        return list(self._graphs.ranks)

    def replay(self, what_if: WhatIf | None = None, *, slots: bool = False, step: int | None = None) -> ReplayResult:
        """Replay all ranks together, as they ran or with changes. `slots` plays by ASTRA-sim's rules."""
        require(isinstance(what_if, WhatIf | None), "what_if", what_if, "a chakra_tools.WhatIf")
        require(slots in (False, True), "slots", slots, "True or False")
        with collector_paused():
            figures, run = predict(self._baseline, what_if or WhatIf(), slots, step)
        return _result(self, figures, run, slots)

    def report(self, *, step: int | None = None, page: PathLike | None = None) -> Report:
        """Where the typical step goes, or the step of that number, and what would shorten it.

        With `page`, also write it there as HTML.
        """
        from chakra_tools.analysis.report import analyse

        require(isinstance(page, str | os.PathLike | None), "page", page, "the path of an HTML file")
        inputs = [*self._inputs, *{source.path for source in self._graphs.sources}]
        with guarding(inputs, [page]), collector_paused():
            report = analyse(self.prefix, self._baseline, step)
            if page is not None:
                from chakra_tools.render.page import write_page

                write_page(report, self._baseline.run, step, page)
        return report

    def diff(self, other: LoadedJob | ReplayResult) -> Diff:
        """What differs from this job's typical step in the other's."""
        from chakra_tools.analysis.diff import compare

        other = other.job if isinstance(other, ReplayResult) else other
        require(isinstance(other, LoadedJob), "other", other, "a job from load(), or a replay's result")
        with collector_paused():
            return compare((self.prefix, other.prefix), (self._baseline.run, other._baseline.run))

    def scale(self, ranks: int, *, data_parallel_group: str | None = None) -> ScaledJob:
        """The job with more data-parallel replicas, `ranks` ranks in all."""
        require(isinstance(ranks, Integral) and ranks > 0, "ranks", ranks, "the number of ranks in all")
        group = data_parallel_group
        require(isinstance(group, str | None), "data_parallel_group", group, 'a group\'s name, such as "0"')
        with collector_paused():
            figures, run = predict_wider(self._baseline, int(ranks), group)
        return ScaledJob(_result(self, figures, run, slots=False))

    def save(self, prefix: PathLike) -> None:
        """Write PREFIX.<rank>.et and PREFIX.groups.json."""
        from chakra_tools.pipeline.writing import write_graphs

        with collector_paused():
            write_graphs(self._graphs, prefix, self._inputs)

    def steps(self) -> DataFrame:
        """A row for each step of each rank."""
        _require_pandas()
        from chakra_tools.analysis.frames import steps_frame

        steps = steps_by_rank(self._job, self._baseline.window, None)
        return steps_frame(dict(zip(self.ranks, steps, strict=True)))

    def _frames(self) -> Frames:
        _require_pandas()
        from chakra_tools.analysis.frames import Frames

        return Frames(self._job, measured_run(self._job).schedule(), self._job.start_in_rank, self._job.nodes.length)

    @cached_property
    def _graphs(self) -> Graphs:
        return self._made if isinstance(self._made, Job) else self._made()

    @cached_property
    def _job(self) -> Job:
        return self._graphs if isinstance(self._graphs, Job) else assemble(self._graphs)

    @cached_property
    def _baseline(self) -> Baseline:
        return baseline_of(self._job)


class ScaledJob(LoadedJob):
    """`prediction` sets it against the job that it was scaled from."""

    def __init__(self, prediction: ReplayResult) -> None:
        super().__init__(prediction.job.prefix, prediction.job._made, prediction.job._inputs)
        self.prediction = prediction


class ReplayResult(Figures, _Tables):
    """Its dataclass fields are what `chakra replay --json` prints."""

    job: LoadedJob  # the replayed run, as a job of its own
    _played: Callable[[], Run]

    def save(self, prefix: PathLike) -> None:
        """Write the replayed run as graphs."""
        self.job.save(prefix)

    def steps(self) -> DataFrame:
        """A row for each step of each rank."""
        _require_pandas()
        from chakra_tools.analysis.frames import steps_frame

        return steps_frame({rank.rank: rank.steps for rank in self.ranks})

    def _frames(self) -> Frames:
        _require_pandas()
        from chakra_tools.analysis.frames import Frames

        run = self._played().lagless()
        schedule = run.schedule()
        return Frames(run.job, schedule, *event_times(schedule, range(len(run.job.ranks))))


def _result(source: LoadedJob, figures: Figures, run: Run, slots: bool) -> ReplayResult:
    result = ReplayResult(**{field.name: getattr(figures, field.name) for field in fields(figures)})
    result.job = LoadedJob(source.prefix, partial(_graphs_of, run, list(figures.changes)), source._inputs)
    result._played = partial(played, run, slots, changed=figures.changes != source._job.changes)
    return result


def _graphs_of(run: Run, changes: list[str]) -> Graphs:
    from chakra_tools.astra.runnable import runnable_graphs

    return runnable_graphs(run, changes, Notes())


def _require_pandas() -> None:
    if not find_spec("pandas"):
        raise ChakraError("Frames need pandas, which is not installed.", "Run: pip install 'chakra-tools[pandas]'")
