"""Load a job once, and ask it anything. The commands go through here too."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NoReturn

from chakra_tools.convert.cached_jobs import open_job
from chakra_tools.errors import ChakraError, require, require_extra
from chakra_tools.files import PathLike, guarding, write_text
from chakra_tools.hardware.cluster import CLUSTER_KEYS, UNSPECIFIED, Cluster
from chakra_tools.job.job import Graphs, Job
from chakra_tools.job.ranks.assembly import assemble
from chakra_tools.job.replay.laws import lacks_times, require_kernels
from chakra_tools.job.replay.measured import measured_schedule
from chakra_tools.job.replay.periods import step_index_of
from chakra_tools.job.replay.retiming import event_times
from chakra_tools.job.replay.run import Baseline, Run, baseline_of
from chakra_tools.memory import collector_paused
from chakra_tools.notes import Notes
from chakra_tools.predict.edits.selection import chosen_ranks
from chakra_tools.predict.replay_figures import Crowding, Prediction, ReplayFigures, predict, steps_by_rank, under_rules
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.records import MAX_WORLD
from chakra_tools.text import rank_list

if TYPE_CHECKING:
    from pandas import DataFrame

    from chakra_tools.et.saving import Saved
    from chakra_tools.predict.edits.replicas import ReplicaLayout
    from chakra_tools.report.diff import Diff
    from chakra_tools.report.frames import Frames
    from chakra_tools.report.report import Report
    from chakra_tools.report.sweep import Sweep
    from chakra_tools.report.traffic import Traffic

_MOST_DRAWN_RANKS = 64


def load(prefix: PathLike, *, groups: PathLike | None = None) -> LoadedJob:
    """Load a job, to replay, report on or scale it.

    Args:
        prefix: The graphs PREFIX.<rank>.et of any tool, or raw traces, which are converted into a cache.
        groups: A groups file to use in place of PREFIX.groups.json.
    """
    with collector_paused():
        job, inputs = open_job(prefix, groups)
    return LoadedJob(os.fspath(prefix), job, inputs)


def replay_job(
    prefix: PathLike,
    what_if: WhatIf | None = None,
    *,
    slots: bool = False,
    groups: PathLike | None = None,
    output: PathLike | None = None,
    step: int | None = None,
) -> ReplayResult:
    """Load a job and replay it, as `load(prefix).replay(what_if)` does.

    Args:
        prefix: The graphs PREFIX.<rank>.et, or raw traces.
        what_if: The changes to predict. Without it, the job is replayed as it ran.
        slots: Run one host, one compute and one communication node at a time, as ASTRA-sim does.
        groups: A groups file to use in place of PREFIX.groups.json.
        output: A prefix at which to write the replayed run as graphs.
        step: The number of the step to time, in place of the typical one.
    """
    result = load(prefix, groups=groups).replay(what_if, slots=slots, step=step)
    if output is not None:
        result.saved(result.save(output))
    return result


class _Tables:
    """The pandas frames of a run."""

    def nodes(self) -> DataFrame:
        """Return a DataFrame with a row for each node of each rank."""
        return self._frames().nodes()

    def collectives(self) -> DataFrame:
        """Return a DataFrame with a row for each rank's part in a collective or a transfer."""
        return self._frames().collectives()

    def operators(self) -> DataFrame:
        """Return a DataFrame with a row for each operator with its shapes and types, summed over all ranks."""
        return self._frames().operators()

    def _frames(self) -> Frames:
        raise NotImplementedError


class LoadedJob(_Tables):
    """A job, from files or from a prediction. No method changes it."""

    def __init__(self, prefix: str, job: Job | Callable[[], Graphs], inputs: list[PathLike]) -> None:
        self.prefix = prefix
        self._job_or_maker = job
        self._inputs = inputs
        self._flags = ""  # with which a command on the prefix gets this job

    def __repr__(self) -> str:
        return f"<job {self.prefix}: {len(self.ranks):,} ranks, {len(self._graphs.nodes):,} nodes>"

    @property
    def ranks(self) -> list[int]:
        """The numbers of the job's ranks."""
        return list(self._graphs.ranks)

    def replay(self, what_if: WhatIf | None = None, *, slots: bool = False, step: int | None = None) -> ReplayResult:
        """Replay all ranks together, and return the step time with and without the changes.

        Args:
            what_if: The changes to predict. Without it, the job is replayed as it ran.
            slots: Run one host, one compute and one communication node at a time, as ASTRA-sim does.
            step: The number of the step to time, in place of the typical one.
        """
        require(isinstance(what_if, WhatIf | None), "what_if", what_if, "a chakra_tools.WhatIf")
        require(slots in (False, True), "slots", slots, "True or False")
        with collector_paused():
            if what_if is not None and what_if.ranks is not None:
                self._refuse_job_size(what_if.ranks)
            if self._is_merged:
                from chakra_tools.api.merged import replay_merged

                require(not slots and step is None, "slots or step", "given", "left out for merged jobs")
                return replay_merged(self, what_if or WhatIf())
            source, what_if = self._with_times(what_if or WhatIf())
            return result_of(source, what_if, predicted(source, what_if, slots=slots, step=step), slots)

    def timed(self, gpu: PathLike, cluster: Cluster | PathLike | None = None) -> LoadedJob:
        """Return graphs that have no durations, such as STAGE's, with the times that our models give them.

        Args:
            gpu: The name or the file of the GPU.
            cluster: The cluster, or its file. By default it is that of the GPU's file.
        """
        job, rest = self._with_times(WhatIf(gpu=gpu, cluster=cluster))
        if job is self:
            advice = f"Write the prediction first: chakra replay {self.prefix} --gpu NAME -o PREFIX"
            raise ChakraError(f"{self.prefix} has times already, and --gpu is for graphs that have none.", advice)
        return job._on(rest.target_cluster)

    def _on(self, cluster: Cluster) -> LoadedJob:
        """Return the job as predicted for that cluster."""
        if cluster == UNSPECIFIED:
            return self
        result = self.replay(WhatIf(cluster=cluster))
        job = replace(result.job._job, notes=tuple(result.notes))
        moved = LoadedJob(self.prefix, job, result.job._inputs)
        moved._flags = self._flags + _flags_of(cluster.given())
        return moved

    def _with_times(self, what_if: WhatIf) -> tuple[LoadedJob, WhatIf]:
        """Time graphs that have no durations on the what-if's hardware. Return them, and the changes that are left."""
        gpu = what_if.target_gpu
        if gpu is None or not lacks_times(self._job):
            return self, what_if
        from chakra_tools.predict.untimed import timed_graphs

        cluster = what_if.target_cluster.without_switches()
        graphs = timed_graphs(self._job, gpu, cluster)
        inputs = [*self._inputs, *what_if.files, *(source.path for source in self._job.sources if source.path)]
        hardware: dict[str, Any] = dict.fromkeys(("gpu", "traced_gpu", "cluster", *CLUSTER_KEYS))
        hardware["cluster"] = what_if.target_cluster.switches_only()  # they need the times to tell what overlaps
        job = assemble(graphs)
        timed = LoadedJob(self.prefix, replace(job, notes=(*graphs.infos[0].account.notes, *job.notes)), inputs)
        timed._flags = _flags_of({"gpu": os.fspath(what_if.gpu or "")} | cluster.given())
        return timed, replace(what_if, **hardware)

    def _refuse_job_size(self, chosen: Collection[int]) -> None:
        """Point to `scale` if the list of ranks to change looks like the size of a larger job."""
        if len(chosen) != 1:
            return
        (count,) = chosen
        if count > len(self.ranks) and count not in self.ranks:
            raise ChakraError(
                f"The job has no rank {count}. Its ranks are {rank_list(self.ranks)}, "
                "and in a replay --ranks lists those that a change applies to.",
                f"To predict the job on {count:,} ranks, run: chakra scale {self.prefix} --ranks {count}",
            )

    def report(
        self,
        *,
        step: int | None = None,
        page: PathLike | None = None,
        ranks: Collection[int] | None = None,
        traced_gpu: PathLike | None = None,
    ) -> Report:
        """Return a report of where the step goes, and of what would shorten it.

        Args:
            step: The number of the step to report on, in place of the typical one.
            page: An HTML file to write the report to.
            ranks: Up to 64 ranks for the page's timeline to draw.
            traced_gpu: The name or file of the trace's GPU, if the trace does not say.
        """
        from chakra_tools.report.report import analyse

        given = WhatIf(ranks=ranks, traced_gpu=traced_gpu)
        chosen_ranks(self._job, given.ranks)  # so that a rank which the job lacks is refused at once
        fits = ranks is None or (page is not None and 0 < len(ranks) <= _MOST_DRAWN_RANKS)
        require(fits, "ranks", ranks, f"1 to {_MOST_DRAWN_RANKS} ranks for a page to draw")
        with self._guarding(page, *given.files), collector_paused():
            report = analyse(self.prefix, self._baseline, step, given.source_gpu)
            for finding in report.findings:
                finding.command += self._flags
            if page is not None:
                from chakra_tools.report.render.page import write_page

                write_page(report, self._baseline.run, step, ranks, page)
        return report

    def diff(
        self,
        other: LoadedJob | ReplayResult,
        *,
        page: PathLike | None = None,
        fail_above: float | None = None,
        markdown: PathLike | None = None,
        step: int | Sequence[int] | None = None,
    ) -> Diff:
        """Compare this job's typical step with another's, by phase, operator, kernel and collective.

        Args:
            other: A job, or a replay's result.
            page: An HTML file to write the comparison to.
            fail_above: A fraction, such as 0.05. The result's `regression` then says whether `other` is slower by more
                than that.
            markdown: A file to write a summary to, for a pull request.
            step: The number of the step in both jobs, or one for each, in place of the typical ones.
        """
        from chakra_tools.report.diff import compare, judge
        from chakra_tools.report.render.diff import as_markdown, write_diff_page

        other = other.job if isinstance(other, ReplayResult) else other
        require(isinstance(other, LoadedJob), "other", other, "a job from load(), or a replay's result")
        is_limit = fail_above is None or (isinstance(fail_above, Real) and float(fail_above) >= 0)
        require(is_limit, "fail_above", fail_above, "a fraction, such as 0.05")
        require(isinstance(markdown, str | os.PathLike | None), "markdown", markdown, "the path of a file")
        steps: list[Any] = [*step] if isinstance(step, list | tuple) else [step]
        require(len(steps) in (1, 2), "step", step, "a step's number, or one for each job")
        require(step is None or fail_above is None, "step", step, "left out of a check, which judges typical steps")
        with self._guarding(page), other._guarding(page), guarding([], [page, markdown]), collector_paused():
            runs = self._baseline.run, other._baseline.run
            diff = compare((self.prefix, other.prefix), runs, (steps[0], steps[-1]))
            if fail_above is not None:
                diff.regression = judge(diff, self._job, other._job, float(fail_above))
            if page is not None:
                write_diff_page(diff, page)
            if markdown is not None:
                write_text(markdown, as_markdown(diff))
        return diff

    def traffic(
        self, cluster: Cluster | PathLike | None = None, *, step: int | None = None, output: PathLike | None = None
    ) -> Traffic:
        """Return the bytes of a step between each pair of ranks, and the load on each level of the network.

        Args:
            cluster: The cluster to predict that for, or its file. By default it is the job's own.
            step: The number of the step, in place of the typical one.
            output: A .csv file to write the pairs to, or an .html file for a page.
        """
        from chakra_tools.report.render.html import is_page
        from chakra_tools.report.render.traffic import write_traffic
        from chakra_tools.report.traffic import traffic_of

        what_if = WhatIf(cluster=cluster)
        with self._guarding(output, *what_if.files), collector_paused():
            if output is not None:
                is_page(output)  # so that another name is refused at once
            if self._is_merged:
                from chakra_tools.api.merged import traffic_of_merged

                require(step is None, "step", step, "left out for merged jobs")
                traffic = traffic_of_merged(self, what_if)
            else:
                asked = what_if.target_cluster.over(self._job.infos[0].machine.switches_to_simulate)
                run = self._on(asked)._baseline.run
                traffic = traffic_of(self.prefix, run, step_index_of(run.job, step))
            if output is not None:
                write_traffic(traffic, output)
        return traffic

    def _guarding(self, page: PathLike | None, *inputs: PathLike) -> AbstractContextManager[None]:
        require(isinstance(page, str | os.PathLike | None), "page", page, "the path of an HTML file")
        return guarding([*self._inputs, *inputs, *{source.path for source in self._graphs.sources}], [page])

    def scale(
        self,
        ranks: int,
        what_if: WhatIf | None = None,
        *,
        data_parallel_group: str | None = None,
        step: int | None = None,
    ) -> ScaledJob:
        """Return the job with more data-parallel replicas. Its `prediction` has the step time.

        Its graphs are made when they are first needed.

        Args:
            ranks: The number of ranks in all.
            what_if: Further changes, such as another GPU or network.
            data_parallel_group: PyTorch's name for one data-parallel group, if the trace does not show which they are.
            step: The number of the step to time, in place of the typical one.
        """
        from chakra_tools.predict.edits.data_parallel_groups import find_replicas
        from chakra_tools.predict.edits.replicas import lay_out

        _check_scaling([ranks], what_if, data_parallel_group)
        notes = Notes()
        with collector_paused():
            source, what_if = self._with_times(what_if or WhatIf())
            require_kernels(source._job)
            replicas = find_replicas(source._baseline.run.job, data_parallel_group, notes)
            layout = lay_out(source._job, replicas, int(ranks))
            prediction = result_of(source, what_if, predicted(source, what_if, step=step, layout=layout), layout=layout)
        if widened := [name for name in layout.widened if name not in layout.added]:
            notes.say(
                "guessed", "groups_widened", f"the groups that get more ranks are those named {', '.join(widened)}"
            )
        prediction.notes += notes
        return ScaledJob(prediction, layout)

    def sweep(
        self,
        what_if: WhatIf | None = None,
        *,
        data_parallel_group: str | None = None,
        step: int | None = None,
        **axes: list[Any],
    ) -> Sweep:
        """Predict the step for every combination of the axes' values.

        Args:
            what_if: Changes that apply at every point.
            data_parallel_group: As in `scale`.
            step: The number of the step to time, in place of the typical one.
            **axes: A list of values for any of `ranks`, `gpu` and a Cluster's settings.
        """
        from chakra_tools.report.sweep import AXES, sweep

        for name, values in axes.items():
            require(name in AXES, "An axis", name, f"one of {', '.join(AXES)}")
            require(isinstance(values, list | tuple | range) and len(values) > 0, name, values, "a list of values")
        _check_scaling(axes.get("ranks", []), what_if, data_parallel_group)
        with collector_paused():
            first_point = replace(
                what_if or WhatIf(), **{key: axes[key][0] for key in axes.keys() & {"gpu", *CLUSTER_KEYS}}
            )
            job, _ = self._with_times(first_point)
            return sweep(self.prefix, job._baseline, what_if or WhatIf(), axes, data_parallel_group, step, _replan)

    def save(self, prefix: PathLike) -> Saved:
        """Write the graphs, the groups file and ASTRA-sim's starter files.

        The files that the job was loaded from must still exist.

        Args:
            prefix: The graphs are written as PREFIX.<rank>.et.
        """
        from chakra_tools.et.saving import write_graphs

        with collector_paused():
            return write_graphs(self._graphs, prefix, self._inputs)

    def steps(self) -> DataFrame:
        """Return a DataFrame with a row for each step of each rank."""
        require_extra("pandas", "Frames need")
        from chakra_tools.report.frames import steps_frame

        steps = steps_by_rank(self._job, self._baseline.window, None)
        return steps_frame(dict(zip(self.ranks, steps, strict=True)))

    def _frames(self) -> Frames:
        require_extra("pandas", "Frames need")
        from chakra_tools.report.frames import Frames

        return Frames(self._job, measured_schedule(self._job), self._job.start_in_rank, self._job.nodes.length)

    @cached_property
    def _graphs(self) -> Graphs:
        return self._job_or_maker if isinstance(self._job_or_maker, Job) else self._job_or_maker()

    @cached_property
    def _job(self) -> Job:
        return self._graphs if isinstance(self._graphs, Job) else assemble(self._graphs)

    @property
    def _is_merged(self) -> bool:
        return self._graphs.infos[0].account.merged is not None

    def _refuse_merged(self) -> NoReturn:
        cause = f"{self.prefix} is several merged jobs, which have no common step."
        raise ChakraError(cause, "`chakra replay` and `chakra traffic` take them. Ask anything else of each job alone.")

    @cached_property
    def _baseline(self) -> Baseline:
        if self._is_merged:
            self._refuse_merged()
        return baseline_of(self._job)


class ScaledJob(LoadedJob):
    """A job with more replicas. Its `prediction` lists only the traced ranks, which stand for all."""

    def __init__(self, prediction: ReplayResult, layout: ReplicaLayout) -> None:
        super().__init__(prediction.job.prefix, prediction.job._job_or_maker, prediction.job._inputs)
        self.prediction = prediction
        self._layout = layout

    def __repr__(self) -> str:
        return f"<job {self.prefix}, scaled to {self._layout.ranks:,} ranks>"

    @property
    def ranks(self) -> list[int]:
        return list(range(self._layout.ranks))

    def _of_all_ranks(self) -> ReplayFigures:
        """Return the prediction with a row for every rank."""
        from chakra_tools.predict.edits.replicas import copied_ranks

        traced = {rank.rank: rank for rank in self.prediction.ranks}
        copies = enumerate(copied_ranks(tuple(traced), self._layout))
        return replace(self.prediction, ranks=[replace(traced[original], rank=rank) for rank, (original, _) in copies])


class ReplayResult(ReplayFigures, _Tables):
    """The result of a replay. Its dataclass fields are what `chakra replay --json` prints."""

    job: LoadedJob  # the replayed run, as a job of its own
    _played: Callable[[], Run]

    def save(self, prefix: PathLike) -> Saved:
        """Write the replayed run as the graphs PREFIX.<rank>.et."""
        return self.job.save(prefix)

    def steps(self) -> DataFrame:
        """Return a DataFrame with a row for each step of each rank."""
        require_extra("pandas", "Frames need")
        from chakra_tools.report.frames import steps_frame

        return steps_frame({rank.rank: rank.steps for rank in self.ranks})

    def _frames(self) -> Frames:
        require_extra("pandas", "Frames need")
        from chakra_tools.report.frames import Frames

        run = self._played().lagless()
        schedule = run.schedule()
        return Frames(run.job, schedule, *event_times(schedule, range(len(run.job.ranks))))


def predicted(
    source: LoadedJob,
    what_if: WhatIf,
    *,
    slots: bool = False,
    step: int | None = None,
    layout: ReplicaLayout | None = None,
    crowding: Crowding | None = None,
) -> Prediction:
    if what_if.removes_profiler or what_if.edits_model or what_if.graph_launch is not None:
        _refuse_compacted(source._job)
    return predict(source._baseline, what_if, slots=slots, step=step, layout=layout, replan=_replan, crowding=crowding)


def result_of(
    source: LoadedJob, what_if: WhatIf, prediction: Prediction, slots: bool = False, layout: ReplicaLayout | None = None
) -> ReplayResult:
    figures, changed, estimate, periods = prediction
    run = changed.run
    if changed.links and not slots:
        from chakra_tools.report.critical_path import by_network_level

        figures.network_levels_us = by_network_level(run, periods.step_index, periods.of_job, changed.links)

    def make_graphs() -> Graphs:
        from chakra_tools.predict.predicted_graphs import graphs_of_what_if

        return graphs_of_what_if(changed, list(figures.changes), layout, estimate.range_for_graphs())

    result = ReplayResult(**vars(figures))
    result.job = LoadedJob(source.prefix, make_graphs, [*source._inputs, *what_if.files])
    result._played = partial(under_rules, run, slots, is_changed=figures.changes != source._job.changes)
    return result


def _flags_of(settings: dict[str, Any]) -> str:
    words = []
    for key, value in settings.items():
        flag = key.replace("_", "-")
        words += [f"--{'' if value else 'no-'}{flag}"] if isinstance(value, bool) else [f"--{flag}", str(value)]
    return f" {shlex.join(words)}"


def _refuse_compacted(job: Job) -> None:
    from chakra_tools.et.anonymous.smaller import COMPACTED, MERGED

    if job.infos[0].account.has_note(COMPACTED):
        raise ChakraError(f"In these graphs, {MERGED}.", "Ask for graphs that were anonymized without --compact.")


def _replan(*arguments: Any) -> Graphs | None:
    """Edit a plan. The planner is imported only then."""
    from chakra_tools.planning.replanning import replanned

    return replanned(*arguments)


def _check_scaling(counts: list[int], what_if: object, group: object) -> None:
    for ranks in counts:
        fits = isinstance(ranks, Integral) and 0 < ranks <= MAX_WORLD
        require(fits, "ranks", ranks, f"the number of ranks in all, up to {MAX_WORLD:,}")
    require(isinstance(what_if, WhatIf | None), "what_if", what_if, "a chakra_tools.WhatIf")
    require(isinstance(group, str | None), "data_parallel_group", group, 'a group\'s name, such as "0"')
