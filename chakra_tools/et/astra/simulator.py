"""Run the user's ASTRA-sim on a job's files, in a folder of its own, and read its log as a run of the job."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chakra_tools.byte_stream import ByteStream, ReadOptions
from chakra_tools.columns import Array
from chakra_tools.errors import ChakraError
from chakra_tools.et.astra.ns3.files import SPARE_OPEN_FILES
from chakra_tools.et.astra.runnable import agreed
from chakra_tools.et.astra.slots import astra_collectives
from chakra_tools.et.job_files import graph_path
from chakra_tools.files import PathLike
from chakra_tools.job.job import Graphs, Job
from chakra_tools.job.kinds import NO_ROW, EdgeKind
from chakra_tools.job.replay.longest_path import LONGEST
from chakra_tools.job.replay.retiming import as_measured
from chakra_tools.job.replay.schedule import NEVER, Schedule, StartTimes
from chakra_tools.job.replay.timing import measured_timing, timing_of
from chakra_tools.notes import Notes
from chakra_tools.progress import listener
from chakra_tools.text import rank_list, short

_FINISHED = re.compile(r"sys\[(\d{1,9})\] finished")
_WHOLE_LOG = "whole.log"
# ASTRA-sim's own log keeps only its last 110 MB. This is in the format of spdlog_setup, which it reads.
_LOGGING = """\
[[sink]]
name = "whole"
{sink}

[[pattern]]
name = "bare"
value = "%v"

[[logger]]
name = "workload"
sinks = ["whole"]
pattern = "bare"
level = "debug"
"""

# Names contain commas, so the type is taken from the end of the line.
_LINE = re.compile(
    r"\b(issue|callback), ?sys->id=(\d{1,9}), ?tick=(\d{1,20}), ?node->id=(\d{1,20}),"
    r" ?node->name=(.*?)(?:, ?node->type=(\d))?\s*$"
)


class Inputs(NamedTuple):
    prefix: PathLike
    system: PathLike
    network: PathLike
    memory: PathLike
    groups: PathLike | None


def program_named(given: PathLike | None, usual: str, backend: str) -> str:
    """Return the path of the program that was given, or else of the usual one on the PATH."""
    found = shutil.which(os.fspath(given) if given else usual)
    if found:
        return os.path.abspath(found)
    cause = f"{given} is no program that can be run." if given else f"{usual} is not on the PATH."
    raise ChakraError(cause, f"Build ASTRA-sim's {backend} backend, and name it with --astra-sim.")


def with_a_twin(inputs: Inputs, folder: Path, notes: Notes) -> Inputs:
    """Return the inputs of two ranks that both run a job's only graph, since ASTRA-sim refuses a network of one."""
    for rank in (0, 1):
        graph_path(folder / "twins", rank).symlink_to(os.path.abspath(graph_path(inputs.prefix, 0)))
    (folder / "twins.yml").write_text("topology: [ Switch ]\nnpus_count: [ 2 ]\nbandwidth: [ 100 ]\nlatency: [ 500 ]\n")
    text = "ASTRA-sim needs two ranks, so it ran this job's only rank beside a copy; no network file has any effect"
    notes.say("replaced", "rank_doubled", text)
    return inputs._replace(prefix=folder / "twins", network=folder / "twins.yml", groups=None)


def run_astra_sim(program: str, inputs: Inputs, ranks: int, folder: Path) -> Path:
    """Return the log, in which every node has its start and its end."""
    (folder / "system.json").write_text(json.dumps(system_in(inputs.system) | {"trace-enabled": 1}))
    command = [
        program,
        f"--workload-configuration={os.path.abspath(inputs.prefix)}",
        f"--system-configuration={folder / 'system.json'}",
        f"--network-configuration={os.path.abspath(inputs.network)}",
        f"--remote-memory-configuration={os.path.abspath(inputs.memory)}",
        logging_to(folder, f'type = "basic_file_sink_mt"\nfilename = "{_WHOLE_LOG}"'),
    ]
    if inputs.groups:
        shutil.copy(inputs.groups, folder / "groups.json")  # it ignores a path that has "empty" anywhere in it
        command.append("--comm-group-configuration=groups.json")

    allow_open_files(ranks + SPARE_OPEN_FILES)
    if on_progress := listener.get():
        on_progress("Running ASTRA-sim", 0, 1)
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise not_started(program, error) from error

    # It exits with 0 after a deadlock, and can crash after all its results.
    if unfinished := set(range(ranks)) - set(map(int, _FINISHED.findall(done.stdout))):
        last_line = " ".join((done.stderr.strip() or done.stdout.strip()).splitlines()[-1:])
        raise ended_early(done.returncode, unfinished, last_line)
    return folder / _WHOLE_LOG if (folder / _WHOLE_LOG).exists() else folder / "log" / "log.log"


def logging_to(folder: Path, sink: str) -> str:
    """Write the settings that send the whole log to that sink, and return the flag that names them."""
    (folder / "logging.toml").write_text(_LOGGING.format(sink=sink))
    return "--logging-configuration=logging.toml"


def not_started(program: str, error: OSError) -> ChakraError:
    return ChakraError(f"Cannot start {program}: {error.strerror}.", "Check --astra-sim.")


def ended_early(status: int, unfinished: set[int], last_line: str) -> ChakraError:
    cause = f"ASTRA-sim ended with status {status} before ranks {short(rank_list(unfinished))} finished."
    return ChakraError(cause, f"Its last words were: {short(last_line, 300)}" if last_line else "It printed nothing.")


def system_in(path: PathLike) -> dict[str, object]:
    try:
        system = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise ChakraError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise ChakraError(f"{path} is no system file of ASTRA-sim's: {error}.", "It must be plain JSON.") from error
    if not isinstance(system, dict):
        raise ChakraError(f"{path} is no system file of ASTRA-sim's.", "It must be a JSON object.")
    return system


def allow_open_files(count: int) -> bool:
    """Raise our limit on open files, and tell whether it now allows so many. ASTRA-sim inherits it."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
    return hard < 0 or count <= hard


@dataclass
class LoggedNode:
    rank: int
    id: int
    name: str
    type: int | None
    start: int  # ticks
    end: int = 0


def parts_of_log(path: PathLike) -> list[Path]:
    """Return all parts of a rotated log, the oldest first.

    At 10 MB, log.log becomes log.1.log, which becomes log.2.log, and so on.
    """
    newest = Path(path, "log.log") if os.path.isdir(path) else Path(path)
    stem, dot, suffixes = newest.name.partition(".")
    suffixes = re.sub(r"^\d+\.", "", suffixes)
    parts = [newest.with_name(f"{stem}{dot}{suffixes}")] if stem else []
    while parts and (older := newest.with_name(f"{stem}.{len(parts)}{dot}{suffixes}")).exists():
        parts.append(older)
    return parts[::-1] if newest in parts and parts[0].exists() else [newest]


def _lines(path: PathLike) -> Iterator[str]:
    parts = parts_of_log(path)
    for part in parts:
        if len(parts) == 1 or part.stat().st_size:
            yield from _lines_of_part(part)


def _lines_of_part(path: PathLike) -> Iterator[str]:
    rest = b""
    for block in ByteStream(path, ReadOptions()).text():
        *lines, rest = (rest + block).replace(b"\r", b"\n").split(b"\n")
        yield from (line.decode() for line in lines)
    yield rest.decode(errors="replace")


def read_log(path: PathLike, notes: Notes) -> list[LoggedNode]:
    running: dict[tuple[int, int], LoggedNode] = {}
    issued: set[tuple[int, int]] = set()
    done: list[LoggedNode] = []
    for line in _lines(path):
        if not (match := _LINE.search(line)):
            if "sys->id=" in line:
                notes.count("left out", "log_lines_unparsed", "lines of the log that do not parse")
            continue
        event, rank, tick, node_id, name, kind = match.groups()
        key = int(rank), int(node_id)
        if event == "issue" and key in issued:  # ASTRA-sim appends to the log of an earlier run
            notes.count("left out", "earlier_runs", "earlier runs in the same log")
            issued.clear()
            running.clear()
            done.clear()
        if event == "issue":
            issued.add(key)
            running[key] = LoggedNode(*key, name, kind and int(kind), int(tick))  # type: ignore[arg-type]
        elif (node := running.pop(key, None)) is not None:
            node.end = int(tick)
            done.append(node)
        else:
            notes.count(
                "left out",
                "log_ends_unstarted",
                "nodes that end in the log without a start (ASTRA-sim keeps its last 11 parts)",
            )
    notes.count(
        "left out",
        "log_starts_unended",
        "nodes that start in the log and never end (a deadlock, or a log cut short)",
        len(running),
    )
    if not done:
        raise ChakraError(
            f"{path} has no issue and callback lines of ASTRA-sim.",
            'Set "trace-enabled": 1 in its system file, and give the log/log.log that it writes.',
        )
    return done


def logged_schedule(job: Job, log: PathLike, notes: Notes, has_twin: bool = False) -> Schedule:
    """Return the log as a schedule, without any twin of the only rank. A node that is not in the log ends at NEVER."""
    return schedule_of(job, read_log(log, notes), log, notes, has_twin)


def schedule_of(job: Job, nodes: list[LoggedNode], log: PathLike, notes: Notes, has_twin: bool = False) -> Schedule:
    """Return the same as `logged_schedule`, from nodes that have been read from the log."""
    by_rank = defaultdict(list)
    indexes = {rank: index for index, rank in enumerate(job.ranks)}
    for node in nodes:
        if max(node.start, node.end) >= LONGEST or node.id >> 64:
            raise ChakraError(f"{log} has a tick or an id that is out of range.", "Give ASTRA-sim's log/log.log.")
        by_rank[node.rank].append(node)
    if has_twin:
        by_rank.pop(1, None)
    start, end = np.full((2, len(job.nodes)), NEVER)
    for rank, logged in by_rank.items():
        rows = job.nodes.rows_of(indexes[rank], [node.id for node in logged]) if rank in indexes else np.array([NO_ROW])
        if rows.min() == NO_ROW:
            cause = f"{log} is not of these graphs: they have no node {logged[rows.argmin()].id} on rank {rank}."
            raise ChakraError(cause, "Check the prefix.")
        start[rows] = [node.start for node in logged]
        end[rows] = [node.end for node in logged]
    notes.count("left out", "not_in_log", "nodes that are not in the log", int((end == NEVER).sum()))
    work = end - start
    comm_ops = job.comm_ops.node
    transfer = work[comm_ops] if (end == NEVER).any() else _transfers(job, start[comm_ops], end[comm_ops])
    work[comm_ops] = 0
    release = StartTimes(np.zeros_like(job.offsets))
    return Schedule(
        job, job.collectives, timing_of(job, work, transfer), release=release, end=end, arrival=start[comm_ops]
    )


def _transfers(job: Job, arrival: Array, end: Array) -> Array:
    """Return each comm op's time in the log, less its wait for the other members."""
    collectives = astra_collectives(job)
    of_members = arrival[collectives.comm_op]
    is_send = collectives.last_needed == collectives.first[collectives.of_member]
    all_there = arrival.copy()
    all_there[collectives.comm_op] = np.where(is_send, of_members, collectives.greatest(of_members))
    transfer: Array = np.maximum(0, end - all_there)
    return transfer


def logged_graphs(job: Job, logged: Schedule) -> Graphs:
    """Return the run as graphs. Ours have no slots, so a node's wait for one becomes a part of it."""
    nodes = job.nodes
    edges = job.edges
    ready = np.where(nodes.parent == NO_ROW, 0, logged.end[nodes.parent])
    in_force = edges.kind < int(EdgeKind.ORDER)
    np.maximum.at(ready, edges.target[in_force], logged.end[edges.source[in_force]])
    slot_wait = np.maximum(0, logged.start(np.arange(len(nodes))) - ready)
    own_lead = np.minimum(measured_timing(job).lead, logged.timing.work[nodes.off_host])
    timing = replace(logged.timing, work=logged.timing.work + slot_wait, lead=own_lead + slot_wait[nodes.off_host])
    return agreed(as_measured(job, replace(logged, timing=timing), [*job.changes, "as ASTRA-sim ran it"]), Notes())
