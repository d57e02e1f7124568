"""Convert a whole job: find its files, convert the ranks side by side, and make them agree."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from chakra_tools.errors import ChakraError
from chakra_tools.files import PARTIAL_SUFFIX, Batch, PathLike, refuse_overwrite, whole_files
from chakra_tools.graph.lowering import note_stand_ins
from chakra_tools.graph.model import ORDER, Groups, Info, Node
from chakra_tools.job import runners
from chakra_tools.job.agreement import agree
from chakra_tools.job.all_to_all import Expansions, lower_to_transfers
from chakra_tools.job.astra import Cluster, add_starter_files
from chakra_tools.job.cache import Remembered, file_state, inputs_state, load_cache, save_cache
from chakra_tools.job.discovery import Discovery, discover
from chakra_tools.job.ordering import chain, constraints_from_times, drop_order_edges, needs_chain
from chakra_tools.job.splice import splice
from chakra_tools.job.store import add_groups_file, check_prefix, graph_path, graphs_at, groups_path, read_groups
from chakra_tools.job.view import JobView, RankView, world_size
from chakra_tools.job.worker import Summary, Task
from chakra_tools.notes import Note, Notes
from chakra_tools.text import rank_list
from chakra_tools.traces.source import ReadOptions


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
) -> ConvertResult:
    """Turn the traces under `paths` into PREFIX.<rank>.et. A rank that fails is in the result, not an exception."""
    check_prefix(prefix)
    notes, options = Notes(), ReadOptions(strict, max_size)
    given = {} if groups is None else read_groups(groups)
    refuse_overwrite(groups_path(prefix), [groups])
    found = discover([paths] if isinstance(paths, str | os.PathLike) else list(paths), options, notes)
    with _staging(prefix) as stage:
        tasks = [
            Task(rank, os.path.abspath(kineto), _absolute(host), step, options, str(stage / f"{rank}.et"))
            for rank, (kineto, host) in found.pairs.items()
        ]
        done, fresh = _convert_ranks(tasks, prefix, found, jobs, scheduler, progress)
        result = ConvertResult(False, [], _failures(found, prefix), [], found.passed_over, [], None)
        if done:
            view = {rank: _view(one.summary) for rank, one in done.items()}
            world = max([world_size(view), *(rank + 1 for rank in found.failures)])
            result.missing_ranks = [rank for rank in range(world) if rank not in done and rank not in found.failures]
            for own in view.values():
                own.info.world_size = world
            job_groups, expansions = _make_agree(view, done, given, all_to_all, notes)
            with whole_files() as batch:
                for rank, one in done.items():
                    source = Path(stage, f"{rank}.et") if rank in fresh else None
                    _add_rank(batch, graph_path(prefix, rank), source, one, view[rank], expansions.get(rank, {}))
                add_groups_file(batch, prefix, job_groups)
                command = add_starter_files(batch, prefix, world, bool(job_groups), cluster or Cluster(), notes)
            for rank, one in done.items():
                one.output = file_state(graph_path(prefix, rank))
                result.ranks.append(_converted(rank, prefix, one.summary, view[rank].info, rank not in fresh))
            save_cache(prefix, done)
            result.astra_sim_command = command if len(done) == world > 1 else None
            _note_coverage(result, found, prefix, strict, notes)
    result.ok, result.notes = not result.failures, list(notes)
    return result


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
    tasks: list[Task], prefix: PathLike, found: Discovery, jobs: int | None, scheduler: str | None,
    progress: Callable[[int, int], None] | None,
) -> tuple[dict[int, Remembered], set[int]]:  # fmt: skip
    """All ranks that have a graph, and those of them that were converted just now."""
    cache, states = load_cache(prefix), {task.rank: inputs_state(task) for task in tasks}
    done = {
        rank: one
        for rank, one in cache.items()
        if one.inputs == states.get(rank) and one.output == file_state(graph_path(prefix, rank))
    }
    todo = [task for task in tasks if task.rank not in done]
    for task in todo:
        refuse_overwrite(graph_path(prefix, task.rank), (task.kineto, task.host))
    if scheduler and todo:
        results = runners.run_on_cluster(todo, scheduler)
    elif (jobs := jobs or runners.default_jobs(todo)) > 1:
        results = runners.run_in_processes(todo, jobs)
    else:
        results = runners.run_here(todo)
    shared: dict[tuple[int, ...], tuple[int, ...]] = {}
    if progress and todo:
        progress(0, len(todo))
    with contextlib.closing(results):
        for count, (task, summary) in enumerate(results, 1):
            if isinstance(summary, str):
                found.failures[task.rank] = summary
            else:
                done[task.rank] = Remembered(states[task.rank], summary)
                for group in summary.info.groups:  # or each rank would hold its own list of the world
                    group.ranks = shared.setdefault(group.ranks, group.ranks)
            if progress:
                progress(count, len(todo))
    return dict(sorted(done.items())), {task.rank for task in todo}


def _view(summary: Summary) -> RankView:
    """A copy: the summary stays as its rank alone saw things, for the next run."""
    info, copy = summary.info, msgspec.structs.replace
    own = dataclasses.replace(info, groups=[copy(group) for group in info.groups], account=copy(info.account))
    return RankView(own, [entry.node() for entry in summary.entries])


def _make_agree(
    view: JobView, done: dict[int, Remembered], given: Groups, all_to_all: str, notes: Notes
) -> tuple[Groups, Expansions]:
    agreement = agree(view, given, notes)
    expansions: Expansions = {}
    if all_to_all == "transfers":
        expansions = lower_to_transfers(view, agreement, {rank: one.summary.nodes for rank, one in done.items()})
        notes.count("replaced", "all-to-all calls, lowered to sends and receives", sum(map(len, expansions.values())))
    if len(view) == world_size(view):
        drop_order_edges(view)
        if needs_chain(agreement.matches):
            spans = {rank: _replayed_spans(one.summary, expansions.get(rank, {})) for rank, one in done.items()}
            ends = {(r, node): (view[r].info.origin or 0) + end for r in spans for node, (_, end) in spans[r].items()}
            if chain(agreement.matches, (c for rank in spans for c in constraints_from_times(rank, spans[rank])), ends):
                notes.say(
                    "warning", "the ranks' collectives fit no single order; `chakra check` shows if they deadlock"
                )
            added = sum(edge.kind == ORDER for one in view.values() for node in one.nodes for edge in node.edges)
            notes.count("inferred", "order edges, which chain the collectives for ASTRA-sim only", added)
    for one in view.values():
        own = (note for note in one.info.account.notes if "needs a groups file" not in note.text)
        one.info.account.notes = note_stand_ins(own, (comm for _, comm in one.calls()))
    return agreement.groups, expansions


def _replayed_spans(summary: Summary, inserted: dict[int, list[Node]]) -> dict[int, tuple[int, int]]:
    spans = {}
    for entry in summary.entries:
        node_id = entry.fields[0]
        spans.update(dict.fromkeys([node.id for node in inserted.get(node_id, ())] or [node_id], entry.replayed))
    return spans


def _add_rank(
    batch: Batch, path: Path, source: Path | None, one: Remembered, view: RankView, inserted: dict[int, list[Node]]
) -> None:
    agreement = zlib.crc32(msgspec.msgpack.encode((view.info, view.nodes, inserted)))
    if source is not None or agreement != one.agreement:
        with batch.open(path) as target, open(source or path, "rb") as stream:
            splice(stream, target, one.summary, view.info, view.nodes, inserted)
        one.agreement = agreement
    if source is not None:
        source.unlink()  # so that the disk never holds the job twice


def _converted(rank: int, prefix: PathLike, summary: Summary, info: Info, reused: bool) -> ConvertedRank:
    account, profiled = info.account, info.profiled or 0
    return ConvertedRank(
        rank,
        str(graph_path(prefix, rank)),
        reused,
        account.operators,
        account.matched,
        account.device_events,
        summary.nodes,
        profiled / 1000,
        summary.simulated / 1000,
        summary.simulated / profiled - 1 if profiled else None,
        account.costed_share,
        account.notes,
    )


def _failures(found: Discovery, prefix: PathLike) -> list[Failure]:
    failures = [Failure(None, problem) for problem in found.problems]
    for rank, message in sorted(found.failures.items()):
        earlier = graph_path(prefix, rank)
        failures.append(Failure(rank, message + (f"\n{earlier} is from an earlier run." if earlier.exists() else "")))
    return failures


def _note_coverage(result: ConvertResult, found: Discovery, prefix: PathLike, strict: bool, notes: Notes) -> None:
    converted = [one.rank for one in result.ranks]
    if result.missing_ranks:
        text = f"no trace of rank{'s' * (len(result.missing_ranks) > 1)} {rank_list(result.missing_ranks)} was found"
        if strict or (len(converted) > 1 and result.missing_ranks[0] < converted[-1]):
            result.failures.append(Failure(None, f"The job has missing ranks: {text}.\nASTRA-sim needs them all."))
        else:
            notes.say("warning", f"{text}; ASTRA-sim needs the missing ranks, `chakra replay` does not")
    without_host = [rank for rank in converted if found.pairs[rank][1] is None]
    if 0 < len(without_host) < len(converted):
        notes.say("warning", f"ranks {rank_list(without_host)} have no execution trace, and use Kineto's alone")
    if strangers := graphs_at(prefix).keys() - {*converted, *found.failures}:
        notes.say("warning", f"{prefix} also has ranks {rank_list(strangers)} from an earlier run; remove those files")
