"""Convert a whole job: find its files, convert the ranks side by side, and make them agree."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Literal

from chakra_tools.errors import ChakraError, require
from chakra_tools.files import PARTIAL_SUFFIX, PathLike, guarding
from chakra_tools.formats.byte_stream import ReadOptions
from chakra_tools.formats.job_files import (
    check_prefix,
    file_state,
    graph_path,
    graphs_at,
    read_groups,
    writing_job,
)
from chakra_tools.formats.seal import is_intact
from chakra_tools.hardware.cluster import UNSPECIFIED, Cluster
from chakra_tools.notes import Note, Notes
from chakra_tools.patterns import pattern
from chakra_tools.pipeline import runners
from chakra_tools.pipeline.agreed_job import AgreedJob
from chakra_tools.pipeline.cache import CachedRank, inputs_state, load_cache, save_cache
from chakra_tools.pipeline.discovery import Discovery, discover
from chakra_tools.pipeline.job_replay import replayed_lengths
from chakra_tools.pipeline.worker import Task, Unwritten
from chakra_tools.ranks.profiler_share import warn_of_profiler
from chakra_tools.text import rank_list


@dataclass
class ConvertedRank:
    rank: int
    output: str
    reused: bool  # its inputs and options were unchanged
    operators: int
    matched: int
    device_events: int
    nodes: int
    profiled_us: float
    simulated_us: float
    error: float | None
    costed_share: float | None
    notes: list[Note]


@dataclass
class Failure:
    rank: int | None
    message: str


@dataclass
class ConvertResult:
    ok: bool
    ranks: list[ConvertedRank]
    failures: list[Failure]
    missing_ranks: list[int]
    passed_over: list[str]
    notes: list[Note]
    astra_sim_command: str | None  # None where ASTRA-sim cannot run the job: it needs all ranks, and two or more


def convert_job(
    paths: PathLike | Iterable[PathLike],
    prefix: PathLike,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    step: int | None = None,
    groups: PathLike | None = None,
    all_to_all: Literal["collective", "transfers"] = "collective",
    cluster: Cluster | None = None,
    strict: bool = False,
    max_size: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    comm_kernels: str | None = None,
    ignore_clocks: bool = False,
) -> ConvertResult:
    """Turn the traces under `paths` into PREFIX.<rank>.et. A rank that fails is in the result, not an exception."""
    _check_arguments(paths, prefix, jobs, step, all_to_all, cluster)
    require(isinstance(comm_kernels, str | None), "comm_kernels", comm_kernels, "a regular expression")
    pattern(comm_kernels or "")
    notes, options = Notes(), ReadOptions(strict, max_size)
    given = {} if groups is None else read_groups(groups)
    paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    found = discover(paths, step, options, notes)
    with guarding([groups, *found.traces]), writing_job(prefix), _staging(prefix) as stage:
        tasks = [
            Task(rank, os.path.abspath(kineto), _absolute(host), step, options, str(stage / f"{rank}.et"), comm_kernels)
            for rank, (kineto, host) in found.pairs.items()
        ]
        done, fresh = _convert_ranks(tasks, prefix, found, _runner(jobs, scheduler), progress)
        result = ConvertResult(False, [], _failures(found), [], found.passed_over, [], None)
        if fresh.keys() & done.keys() and (stale := found.failures.keys() & graphs_at(prefix).keys()):
            cause = f"Nothing was written: {prefix} has an earlier job, whose rank {rank_list(stale)} would stay."
            result.failures.append(Failure(None, f"{cause}\nMend what failed, or choose another prefix."))
        elif done:
            where = ", ".join(map(str, paths[:3]))
            agreed = AgreedJob(
                done,
                found.failures.keys(),
                given,
                all_to_all == "transfers",
                ignore_clocks,
                cluster or UNSPECIFIED,
                where,
                notes,
            )
            command = agreed.write(prefix, fresh, notes)
            save_cache(prefix, done)
            result.missing_ranks = sorted(set(range(agreed.world)) - done.keys() - found.failures.keys())
            lengths = replayed_lengths(agreed, prefix, notes)
            result.ranks = [_converted(rank, prefix, agreed, lengths[rank], rank not in fresh) for rank in done]
            result.astra_sim_command = command if len(done) == agreed.world > 1 else None
            warn_of_profiler(agreed.infos.values(), notes)
            _note_coverage(result, found, prefix, strict, notes)
    result.ok, result.notes = not result.failures, list(notes)
    return result


def _check_arguments(
    paths: object, prefix: PathLike, jobs: object, step: object, all_to_all: object, cluster: object
) -> None:
    require(isinstance(paths, Iterable | os.PathLike), "paths", paths, "a path, or a list of paths")
    check_prefix(prefix)
    require(jobs is None or (isinstance(jobs, Integral) and int(jobs) >= 0), "jobs", jobs, "a number of processes")
    require(isinstance(step, Integral | None), "step", step, "the number of a ProfilerStep")
    require(all_to_all in ("collective", "transfers"), "all_to_all", all_to_all, '"collective" or "transfers"')
    require(isinstance(cluster, Cluster | None), "cluster", cluster, "a Cluster")


def _runner(jobs: int | None, scheduler: str | None) -> Callable[[list[Task]], runners.Results]:
    def run(tasks: list[Task]) -> runners.Results:
        if scheduler and tasks:
            return runners.run_on_cluster(tasks, scheduler)
        count = jobs or runners.default_jobs(tasks)
        return runners.run_in_processes(tasks, count) if count > 1 else runners.run_here(tasks)

    return run


def _absolute(path: Path | None) -> str | None:
    return None if path is None else os.path.abspath(path)


@contextlib.contextmanager
def _staging(prefix: PathLike) -> Iterator[Path]:
    """Beside the output, since a cluster's workers must reach it too."""
    base = Path(os.path.abspath(prefix))
    stage = base.with_name(f".{base.name}{PARTIAL_SUFFIX}")
    try:
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ChakraError(
            f"Cannot write in {base.parent}: {error.strerror}.", "Choose another output prefix."
        ) from error
    try:
        yield stage
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _convert_ranks(
    tasks: list[Task],
    prefix: PathLike,
    found: Discovery,
    run: Callable[[list[Task]], runners.Results],
    progress: Callable[[int, int], None] | None,
) -> tuple[dict[int, CachedRank], dict[int, Task]]:
    """All ranks that have a graph, and the tasks of those that were converted just now."""
    cache, states = load_cache(prefix), {task.rank: inputs_state(task) for task in tasks}
    done = {
        rank: one
        for rank, one in cache.items()
        if one.inputs == states.get(rank) and one.output == file_state(graph_path(prefix, rank))
        if is_intact(graph_path(prefix, rank), one.summary.body)
    }
    todo = [task for task in tasks if task.rank not in done]
    shared: dict[tuple[int, ...], tuple[int, ...]] = {}
    if progress and todo:
        progress(0, len(todo))
    with contextlib.closing(run(todo)) as results:
        for count, (task, summary) in enumerate(results, 1):
            if isinstance(summary, Unwritten):
                raise ChakraError(
                    summary.replace(task.columns, task.output).replace(task.output, str(graph_path(prefix, task.rank)))
                )
            if isinstance(summary, str):
                found.failures[task.rank] = summary
            else:
                done[task.rank] = CachedRank(states[task.rank], summary)
                for group in summary.info.groups:  # or each rank would hold its own list of the world
                    group.ranks = shared.setdefault(group.ranks, group.ranks)
            if progress:
                progress(count, len(todo))
    return dict(sorted(done.items())), {task.rank: task for task in todo}


def _converted(rank: int, prefix: PathLike, agreed: AgreedJob, simulated: int, reused: bool) -> ConvertedRank:
    account, profiled = agreed.infos[rank].account, agreed.infos[rank].profiled or 0
    return ConvertedRank(
        rank=rank,
        output=str(graph_path(prefix, rank)),
        reused=reused,
        operators=account.operators,
        matched=account.matched,
        device_events=account.device_events,
        nodes=agreed.done[rank].summary.nodes,
        profiled_us=profiled / 1000,
        simulated_us=simulated / 1000,
        error=simulated / profiled - 1 if profiled else None,
        costed_share=account.costed_share,
        notes=account.notes,
    )


def _failures(found: Discovery) -> list[Failure]:
    failures = [Failure(None, problem) for problem in found.problems]
    return failures + [Failure(rank, message) for rank, message in sorted(found.failures.items())]


def _note_coverage(result: ConvertResult, found: Discovery, prefix: PathLike, strict: bool, notes: Notes) -> None:
    converted = [one.rank for one in result.ranks]
    if result.missing_ranks:
        text = f"no trace of rank{'s' * (len(result.missing_ranks) > 1)} {rank_list(result.missing_ranks)} was found"
        if strict or (len(converted) > 1 and result.missing_ranks[0] < converted[-1]):
            result.failures.append(Failure(None, f"The job has missing ranks: {text}.\nASTRA-sim needs them all."))
        else:
            notes.say(
                "warning", "missing_ranks", f"{text}; ASTRA-sim needs the missing ranks, `chakra replay` does not"
            )
    without_host = [rank for rank in converted if found.pairs[rank][1] is None]
    if 0 < len(without_host) < len(converted):
        notes.say(
            "warning",
            "no_execution_trace",
            f"ranks {rank_list(without_host)} have no execution trace, and use Kineto's alone",
        )
    if strangers := graphs_at(prefix).keys() - {*converted, *found.failures}:
        notes.say(
            "warning",
            "earlier_ranks",
            f"{prefix} also has ranks {rank_list(strangers)} from an earlier run; remove those files",
        )
