"""Record a script in a process apart, which imports PyTorch once and forks the ranks.

The launcher has a session of its own and watches a pipe from its caller. However the caller ends, `kill -9` included,
the pipe closes, and the launcher stops the ranks and removes the scratch area.

Rank 0 and all that it reaches by sends make a chain, such as one pipeline. The other ranks are that chain again, moved
by some number of ranks. Two of them are run to check that.
"""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from chakra_tools import progress
from chakra_tools.dryrun.guard import account
from chakra_tools.dryrun.guard.isolation import require_isolation
from chakra_tools.dryrun.guard.settings import Guard
from chakra_tools.dryrun.messages import Script, mentions_capture
from chakra_tools.dryrun.pretend.shim import load_shim
from chakra_tools.dryrun.processes import (
    MOST_PROCESSES,
    CallerGone,
    ComputesOnCpu,
    NeedsPreparing,
    Processes,
    StartsOwnRanks,
)
from chakra_tools.dryrun.recorded import RecordedRank
from chakra_tools.errors import ChakraError, require_extra
from chakra_tools.notes import Note, Notes
from chakra_tools.predict.program.rank_map import RankMap
from chakra_tools.text import rank_list, short

_ALIKE = 0.02  # the last shard of a weight is often a little smaller, and so is that of an optimizer's work

TESTED_TORCH_RELEASES = ("2.13", "2.14")

# The caller's import path is passed on, so that the launcher finds the same packages.
_START = "import sys; sys.path[:] = sys.argv[3:]; from chakra_tools.dryrun.launcher import main; main()"


# Which ranks must be run, and which of them each other rank is like.


def find_representatives(processes: Processes, every_rank: bool, notes: Notes) -> list[int]:
    """Return, for each rank, the rank that was run in its place."""
    world = processes.script.ranks
    programs = processes.programs
    processes.run(range(world) if every_rank else [0])
    chain = sorted(programs)
    representatives = _tiled(chain, world)
    last = world - 1
    if representatives is not None and len(chain) < world:
        like_chain = {*chain, *_in_same_place(representatives, programs)}
        second = next((rank for rank in range(world) if rank not in like_chain and not representatives[rank]), last)
        processes.run([second, last], representatives.__getitem__)
        if not _all_alike(programs, representatives, (second, last)):  # rank 0's chain may be special, as when it logs
            processes.run([second + rank for rank in chain], representatives.__getitem__)
            representatives = [
                representative if rank in like_chain else second + representative
                for rank, representative in enumerate(representatives)
            ]
        if not _all_alike(programs, representatives, [last]) and world > MOST_PROCESSES:
            stand_in = representatives[last]
            if not _near(_outline(programs[last])[1], _outline(programs[stand_in])[1]):
                cause = (
                    f"Rank {last} has other work or memory than rank {stand_in}, so a few ranks cannot stand for all."
                )
                raise ChakraError(cause, "--every-rank runs them all.")
            text = f"rank {last} has other syncs or collectives than rank {stand_in}, which stands for it"
            notes.say("warning", "ranks_differ", f"{text}; --every-rank runs them all")
        elif not _all_alike(programs, representatives, [last]):
            representatives = None
    if representatives is None and world > MOST_PROCESSES:
        cause = f"Ranks {short(rank_list(chain))} send to each other, and the other ranks do not repeat that pattern."
        raise ChakraError(cause, "--every-rank runs them all.")
    if representatives is None:
        processes.run(range(world))
        return list(range(world))
    if len(programs) < world:
        text = (
            f"ranks {short(rank_list(programs))} were run, and the rest are taken to be like them; --every-rank checks"
        )
        notes.say("guessed", "ranks_alike", text)
    return representatives


def _in_same_place(representatives: list[int], programs: dict[int, RecordedRank]) -> list[int]:
    """Return the ranks with their representative's place in an uneven all-to-all: they hold the busiest expert too."""
    uneven = {}
    for rank, program in programs.items():
        for event in program.events:
            if event.collective and event.collective.in_splits:
                uneven[rank] = program.groups[event.collective.group]
    if not uneven:
        return []
    rank_map = RankMap(representatives, [group for program in programs.values() for group in program.groups])
    ranks = []
    for rank, representative in enumerate(representatives):
        group = uneven.get(representative)
        if group and rank_map.group_on(rank, group.name).ranks.index(rank) == group.ranks.index(representative):
            ranks.append(rank)
    return ranks


def _tiled(chain: list[int], world: int) -> list[int] | None:
    representatives: dict[int, int] = {}
    for offset in range(world):
        if offset not in representatives:
            if any(offset + rank in representatives or offset + rank >= world for rank in chain):
                return None
            representatives.update({offset + rank: rank for rank in chain})
    return [representatives[rank] for rank in range(world)]


def _all_alike(programs: dict[int, RecordedRank], representatives: list[int], ranks: Iterable[int]) -> bool:
    for rank in ranks:
        structure, amounts = _outline(programs[rank])
        expected_structure, expected_amounts = _outline(programs[representatives[rank]])
        if structure != expected_structure or not _near(amounts, expected_amounts):
            return False
    return True


def _near(amounts: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    return all(abs(own - other) <= _ALIKE * own for own, other in zip(amounts, expected, strict=True))


def _outline(program: RecordedRank) -> tuple[object, tuple[int, ...]]:
    """Return what must be equal between like ranks, and the amounts that must be near."""
    member_of = [index for index, group in enumerate(program.groups) if program.rank in group.ranks]
    collectives = []
    launched = []
    flops = 0
    for event in program.events:
        if collective := event.collective:
            peer_offset = collective.peer - program.rank if collective.peer >= 0 else 0
            group = member_of.index(collective.group)
            collectives.append((collective.kind, collective.bytes, collective.in_splits, group, peer_offset))
        elif event.stream is not None:
            launched.append(program.operator_infos[event.info_index])
            if event.name.endswith("mm") and (cost := program.spec_of(event).cost()):
                flops += cost.flops
    syncs = sum(event.awaits is not None for event in program.events)
    bytes_moved = sum(info.bytes for info in launched)
    return (collectives, syncs), (flops, bytes_moved, program.memory.peak)


# Record a script in a process apart, which imports PyTorch once and forks the ranks.


@dataclass
class Recording:
    """What the ranks did. It holds no times, so it serves any hardware."""

    script: Script
    programs: dict[int, RecordedRank]
    representatives: list[int]
    notes: Notes
    file_changes: dict[str, list[str]]


class _Request(NamedTuple):
    script: Script
    every_rank: bool
    guard: Guard


class _Progress(NamedTuple):
    label: str
    done: int
    total: int


def record(
    script: Script,
    every_rank: bool = False,
    allow_writes: tuple[str, ...] = (),
    warn: Callable[[Note], None] = lambda note: None,
    allow_network: bool = False,
    unguarded: bool = False,
) -> Recording:
    """Run the script's ranks. `warn` gets what the user should know before they end."""
    require_extra("torch", "A dry run needs")
    if not script.is_module and not os.path.isfile(script.path):
        raise ChakraError(
            f"There is no script {script.path}.", "Give its path after the flags, and its own arguments after that."
        )
    allowed_folders = tuple(_allowed_folder(folder) for folder in allow_writes)
    launcher_reads, requests = multiprocessing.Pipe(duplex=False)
    answers, launcher_writes = multiprocessing.Pipe(duplex=False)
    descriptors = [launcher_reads.fileno(), launcher_writes.fileno()]
    launcher = subprocess.Popen(
        [sys.executable, "-c", _START, *map(str, descriptors), *sys.path],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,
    )
    launcher_reads.close()
    launcher_writes.close()

    scratch = os.path.realpath(tempfile.mkdtemp(prefix="chakra-dry-run-"))
    try:
        guard = Guard(scratch, allowed_folders, allow_network, is_on=not unguarded)
        requests.send(_Request(script, every_rank, guard))
        return _await_recording(answers, warn)
    except (EOFError, BrokenPipeError):
        cause = f"The process that runs the ranks of {script.path} ended with status {launcher.wait()}."
        raise ChakraError(cause, "It may have run out of memory, or failed to import PyTorch.") from None
    finally:
        requests.close()
        answers.close()
        launcher.wait()
        _remove_scratch(scratch)


def _allowed_folder(folder: str) -> str:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise ChakraError(f"Cannot allow writes in {folder}: {error.strerror}.", "Name a folder.") from None
    return os.path.realpath(folder)


def _await_recording(answers: Connection, warn: Callable[[Note], None]) -> Recording:
    while True:
        answer = answers.recv()
        if isinstance(answer, Recording):
            return answer
        if isinstance(answer, ChakraError):
            raise answer
        if isinstance(answer, Note):
            warn(answer)
        elif listener := progress.listener.get():
            listener(*answer)


def main() -> None:
    """Serve one request in the launcher's process: record the ranks, and send back the result or the error."""
    requests = Connection(int(sys.argv[1]), writable=False)
    answers = Connection(int(sys.argv[2]), readable=False)
    with contextlib.suppress(CallerGone, BrokenPipeError, EOFError):
        request: _Request = requests.recv()
        progress.listener.set(lambda *state: answers.send(_Progress(*state)))
        try:
            answers.send(_record_ranks(request, requests, answers))
        except ChakraError as error:
            answers.send(error)
        finally:
            _remove_scratch(request.guard.scratch)
    os._exit(0)  # to unload PyTorch would take a second


def _record_ranks(request: _Request, requests: Connection, answers: Connection) -> Recording:
    """Run the script's ranks and return their recording.

    A script sees the pretend GPU if it can. Otherwise its CPU tensors count as the GPU's.
    """
    notes = Notes()
    if request.guard.is_on:
        require_isolation(request.guard)
    account.note_what_is_open(request.guard, notes)
    _note_untested_torch(notes)
    shim = _shim_for(request, notes)
    for note in notes:
        answers.send(note)

    def record_with(script: Script) -> Recording:
        guard = request.guard
        while True:
            guard = guard._replace(scratch=tempfile.mkdtemp(dir=request.guard.scratch))
            try:
                return _recording(Processes(script, shim, guard, requests, answers), request, notes)
            except NeedsPreparing as refusal:  # an upper layer cannot be changed while it is mounted
                guard = guard._replace(prepared_paths=(*guard.prepared_paths, *refusal.args))
            except StartsOwnRanks as start:
                script = script._replace(rank_function=start.args[0])

    on_cpu = request.script._replace(sees_gpu=False)
    if shim is None:
        return record_with(on_cpu)
    try:
        return record_with(request.script)
    except ComputesOnCpu:
        notes.say("guessed", "cpu_as_gpu", "the script computes on the CPU, so its CPU tensors are taken for the GPU's")
        return record_with(on_cpu)
    except ChakraError as error:
        if not _may_be_written_for_us(request.script):
            raise
        with contextlib.suppress(ChakraError):  # it may have been written for a dry run on the CPU
            first_line = error.cause.splitlines()[0]
            text = f"it runs only when it sees no GPU, so its CPU tensors are taken for the GPU's: {first_line}"
            notes.say("warning", "cpu_as_gpu", text)
            return record_with(on_cpu)
        raise


def _may_be_written_for_us(script: Script) -> bool:
    """Tell whether the script, or a module beside it that it imports, mentions `capture`."""
    if script.is_module or mentions_capture(script):
        return not script.is_module
    imported = set(re.findall(r"^\s*(?:from|import) (\w+)", Path(script.path).read_text(errors="replace"), re.M))
    modules = (Path(script.path).with_name(f"{name}.py") for name in imported)
    return any(mentions_capture(script._replace(path=str(module))) for module in modules if module.is_file())


def _shim_for(request: _Request, notes: Notes) -> ctypes.PyDLL | None:
    if request.script.gpu is None:
        return None
    try:
        return load_shim(request.guard.scratch)
    except ChakraError as error:
        text = (
            f"there is no pretend GPU, since {error.cause}. The script sees no CUDA and must choose the CPU, where "
            f"frameworks run another program. {error.advice}"
        )
        notes.say("warning", "no_pretend_gpu", text.strip())
        return None


def _recording(processes: Processes, request: _Request, notes_so_far: Notes) -> Recording:
    notes = Notes(notes_so_far)
    representatives = find_representatives(processes, request.every_rank, notes)
    notes.extend(processes.connection_notes)
    file_changes = account.changes_by_kind(processes.file_changes)
    account.note_changes(file_changes, notes)
    return Recording(processes.script, processes.programs, representatives, notes, file_changes)


def _note_untested_torch(notes: Notes) -> None:
    from importlib.metadata import version

    installed = version("torch")
    release = ".".join(installed.split(".")[:2])
    if release not in TESTED_TORCH_RELEASES:
        text = f"dry runs are tested with PyTorch {' and '.join(TESTED_TORCH_RELEASES)}, and this is {installed}"
        notes.say("warning", "untested_torch", text)


def _remove_scratch(scratch: str) -> None:
    """Remove the scratch folder.

    Overlays and scripts leave folders that even their owner may not enter.
    """
    for folder, subfolders, _ in os.walk(scratch):
        for name in subfolders:
            path = os.path.join(folder, name)
            if not os.path.islink(path):  # a link leads to a real folder
                with contextlib.suppress(OSError):
                    os.chmod(path, stat.S_IRWXU)
    shutil.rmtree(scratch, ignore_errors=True)
