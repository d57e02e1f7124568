"""Run some ranks of a script, each in a process, and carry the small messages between them."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import msgspec

from chakra_tools import progress
from chakra_tools.dryrun.guard import account
from chakra_tools.dryrun.guard.isolation import SIGNAL_STATUS
from chakra_tools.dryrun.guard.settings import Changes, Guard
from chakra_tools.dryrun.messages import (
    Ask,
    AskCompiled,
    ChildStarted,
    Compiled,
    Finished,
    Peer,
    Post,
    Script,
    ScriptFailure,
    StartsRanks,
    Unsettled,
    UsesNoGpu,
    Working,
)
from chakra_tools.dryrun.recorded import RecordedRank
from chakra_tools.errors import ChakraError
from chakra_tools.notes import Note
from chakra_tools.text import rank_list

MOST_PROCESSES = 64  # at once
_LINES_SHOWN = 12
_OUTPUT_KEPT_BYTES = 4096
_PIPE_BYTES = 1 << 16
_TICK_SECONDS = 1.0
_STOP_SECONDS = 10.0


class ComputesOnCpu(Exception):
    """The script does not use the GPU that it sees."""


class StartsOwnRanks(Exception):
    """The script starts a process for each rank. Its argument names the function that they run."""


class CallerGone(Exception):
    """Nobody waits for the result any more."""


class NeedsPreparing(Exception):
    """The script failed at paths that the overlay takes only if they are copied in advance. They are its arguments."""


@dataclass
class _RankProcess:
    rank: int
    process: BaseProcess
    from_rank: Connection
    to_rank: Connection
    output: int | None  # the pipe that it prints to, until that is closed
    output_tail: bytes = b""
    question: Ask | None = None  # what it waits for
    children: list[str] = field(default_factory=list)  # the function of each process that it has started

    def read_output(self) -> None:
        if self.output is None:
            return
        chunk = os.read(self.output, _PIPE_BYTES)
        self.output_tail = (self.output_tail + chunk)[-_OUTPUT_KEPT_BYTES:]
        if not chunk:
            os.close(self.output)
            self.output = None

    def answer(self, data: bytes | None) -> None:
        with contextlib.suppress(BrokenPipeError):  # it has died, which the next look at it will tell
            self.to_rank.send(data)
        self.question = None

    def stop(self, is_guarded: bool) -> None:
        """End it, with the processes that it started, and read the last that it printed."""
        self.process.terminate()  # a guarded rank then exits once all its processes have ended
        self.process.join(_STOP_SECONDS if is_guarded else 0)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid or 0, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        if self.output is not None and wait([self.output], 0):
            self.read_output()
        if self.output is not None:
            os.close(self.output)
            self.output = None


class Processes:
    """`from_caller` closes when the caller ends. No rank may hold it or `to_caller` open."""

    def __init__(
        self, script: Script, shim: ctypes.PyDLL | None, guard: Guard, from_caller: Connection, to_caller: Connection
    ) -> None:
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")  # no real GPU may be touched
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(guard.scratch, "inductor")  # an import makes it
        from chakra_tools.dryrun.worker.process import import_for_all

        import_for_all()
        self.script = script
        self.programs: dict[int, RecordedRank] = {}
        self.file_changes: Changes = {}
        self.connection_notes: list[Note] = []
        self._shim = shim
        self._guard = guard
        self._latest = "Starting the ranks"
        self._from_caller = from_caller
        self._to_caller = to_caller
        self._mail: dict[tuple[int, object], bytes | None] = {}  # by sender and key
        self._compiled: dict[str, bytes] = {}
        self._steps: dict[int, range] = {}  # that each program holds
        self._earliest_step = 0  # that all ranks can record
        self._earliest_at_start: dict[int, int] = {}  # what that was when each rank was last started
        self._running: dict[int, _RankProcess] = {}

    def run(self, ranks: Iterable[int], representative_of: Callable[[int], int] | None = None) -> None:
        """Run these ranks until each has its program.

        A message comes from its sender's model. Without models, the peers of these ranks are run too.
        """
        queue = [rank for rank in dict.fromkeys(ranks) if rank not in self.programs]
        try:
            while queue or self._running:
                busy = sum(running.question is None for running in self._running.values())
                if queue and busy < (os.cpu_count() or 1):
                    self._start(queue.pop(0))
                    continue
                if not busy:  # each waits for another, so nobody will send it
                    next(iter(self._running.values())).answer(None)
                for peer in self._listen():
                    if representative_of is None and peer not in (*queue, *self.programs, *self._running):
                        queue.append(peer)
                self._queue_early_ranks(queue, representative_of)
                self._deliver(queue, representative_of)
                self._tell_of_connections()
                if listener := progress.listener.get():
                    listener(self._latest, len(self.programs), len(self.programs) + len(self._running) + len(queue))
        finally:
            for running in self._running.values():
                running.stop(self._guard.is_on)
        self._require_same_steps()

    def _queue_early_ranks(self, queue: list[int], representative_of: Callable[[int], int] | None) -> None:
        """Run the ranks again that settled before another one did, once the rest are done or need their messages."""
        questions = [running.question for running in self._running.values() if running.question]
        awaited = {question.sender for question in questions if question not in self._mail}
        if representative_of is not None:
            awaited |= set(map(representative_of, awaited))
        is_done = not queue and not self._running
        for rank in list(self.programs):
            is_early = max(self._steps[rank].start, self._earliest_at_start[rank]) < self._earliest_step
            if is_early and (is_done or rank in awaited):
                del self.programs[rank]
                queue.append(rank)

    def _require_same_steps(self) -> None:
        """Raise ChakraError unless all programs hold the same steps."""
        rank_of_steps = {self._steps[rank]: rank for rank in sorted(self.programs, reverse=True)}
        if len(rank_of_steps) > 1:
            parts = [f"rank {rank} has step {rank_list(steps)}" for steps, rank in reversed(rank_of_steps.items())]
            raise ChakraError(
                f"The ranks of {self.script.path} do not record the same steps: {', and '.join(parts[:2])}.",
                "Let them all run equally many, or choose steps that all have with --skip and --steps.",
            )

    def _start(self, rank: int) -> None:
        if len(self._running) >= MOST_PROCESSES:
            raise ChakraError(
                f"More than {MOST_PROCESSES} ranks of {self.script.path} wait for each other's sends.",
                "That is the limit. Use fewer pipeline stages, or fewer ranks.",
            )
        self._earliest_at_start[rank] = self._earliest_step
        context = multiprocessing.get_context("fork")
        from_rank, rank_sends = context.Pipe(duplex=False)
        rank_receives, to_rank = context.Pipe(duplex=False)
        output, rank_prints = os.pipe()
        process = context.Process(target=self._become_rank, args=(rank, rank_sends, rank_receives, rank_prints))
        process.start()
        rank_sends.close()
        rank_receives.close()
        os.close(rank_prints)
        self._running[rank] = _RankProcess(rank, process, from_rank, to_rank, output)

    def _become_rank(self, rank: int, sends: Connection, receives: Connection, prints: int) -> None:
        from chakra_tools.dryrun.worker.process import run_rank

        self._from_caller.close()
        self._to_caller.close()
        progress.listener.set(None)
        script = self.script._replace(earliest_step=self._earliest_step)
        run_rank(script, rank, self._shim, self._guard, up=sends, down=receives, prints=prints)

    def _listen(self) -> list[int]:
        """Wait for the ranks' next messages, and return the peers that they named."""
        sources: list[Any] = [self._from_caller]
        sources += [running.from_rank for running in self._running.values()]
        sources += [running.output for running in self._running.values() if running.output is not None]
        ready = wait(sources, _TICK_SECONDS)
        if self._from_caller in ready:
            raise CallerGone

        peers = []
        for running in list(self._running.values()):
            if running.output in ready:
                running.read_output()
            # A child of the rank's may hold its pipe open after it has died.
            if running.from_rank not in ready and running.process.is_alive():
                continue
            message = self._next_message(running)
            if isinstance(message, Peer):
                peers.append(message.rank)
            elif isinstance(message, Finished | ScriptFailure):
                self._on_end(running, message)
            else:
                self._on_message(running, message)
        return peers

    def _on_message(self, running: _RankProcess, message: Any) -> None:
        if isinstance(message, Working):
            self._latest = message.text
        elif isinstance(message, UsesNoGpu):
            raise ComputesOnCpu
        elif isinstance(message, ChildStarted):
            running.children.append(message.function)
        elif isinstance(message, StartsRanks):
            raise self._on_child_rank(message, running.children.count(message.function))
        elif isinstance(message, Post):
            self._mail[running.rank, message.key] = message.data
        elif isinstance(message, Ask):
            running.question = message
        elif isinstance(message, Compiled):
            self._compiled[message.key] = message.data
        elif isinstance(message, AskCompiled):
            running.answer(self._compiled.get(message.key))
        elif isinstance(message, Unsettled):
            self._earliest_step = max(self._earliest_step, message.step)

    def _on_end(self, running: _RankProcess, message: Finished | ScriptFailure) -> None:
        """Stop a rank, and keep its program or raise its failure."""
        self._running.pop(running.rank).stop(self._guard.is_on)
        if isinstance(message, ScriptFailure):
            refused = {_nearest_real_path(path) for path in message.refused_paths}
            if self._guard.is_on and not refused <= set(self._guard.prepared_paths):
                raise NeedsPreparing(*refused)
            raise account.with_refused_connections(_error_of(message, running.output_tail), self._guard)
        self._steps[running.rank] = message.steps
        self._earliest_step = max(self._earliest_step, message.steps.start)
        self.programs[running.rank] = msgspec.msgpack.decode(message.program, type=RecordedRank)
        self._add_changes(message.file_changes)

    def _on_child_rank(self, child: StartsRanks, started: int) -> Exception:
        """Return what ends this attempt, now that a process of the script's has turned out to be a rank."""
        if child.processes is None and not child.is_pooled and started > self.script.local_ranks:
            child = child._replace(processes=started)
        if child.processes is not None:
            error = child.refusal(self.script, self.script.path)
            return ChakraError(f"{error.cause}.", error.advice)
        if self.script.rank_function is None and not child.is_pooled:
            return StartsOwnRanks(child.function)
        return ChakraError(
            f"{self.script.path} trains or uses a GPU in a pool of processes, or in processes of several functions.",
            "A dry run follows mp.spawn, and one Process for each rank if they all run the same function.",
        )

    def _add_changes(self, changes: Changes) -> None:
        """Add a rank's changes. A folder that one rank has replaced stays so, though another only wrote in it."""
        for path, change in changes.items():
            if change != "made folder" or self.file_changes.get(path) != "remade folder":
                self.file_changes[path] = change

    def _tell_of_connections(self) -> None:
        """Send the caller each new note at once, since a client may go on trying for minutes."""
        for note in account.connection_notes(self._guard)[len(self.connection_notes) :]:
            self.connection_notes.append(note)
            self._to_caller.send(note)

    def _next_message(self, running: _RankProcess) -> Any:
        with contextlib.suppress(EOFError):
            if running.from_rank.poll():
                return running.from_rank.recv()
        running.process.join(_TICK_SECONDS)
        status = running.process.exitcode
        if status is not None and status - SIGNAL_STATUS in signal.valid_signals():
            status = SIGNAL_STATUS - status
        process = f"The process of rank {running.rank} of {self.script.path}"
        if status is None or status >= 0:
            cause = f"{process} ended before its steps were recorded, with status {status or 0}."
            return ScriptFailure(cause, "Native code called exit, or the script put another program in its place.")
        cause = f"{process} was killed by signal {-status} ({signal.strsignal(-status)})."
        return ScriptFailure(
            cause, "It may have run out of memory, or passed a tensor to a CUDA kernel outside PyTorch."
        )

    def _deliver(self, queue: list[int], representative_of: Callable[[int], int] | None) -> None:
        unfinished = {*queue, *self._running}
        for running in self._running.values():
            if running.question is None:
                continue
            sender, key = running.question
            if representative_of is not None and sender not in unfinished and sender not in self.programs:
                sender = representative_of(sender)
            if (sender, key) in self._mail or sender not in unfinished:
                running.answer(self._mail.get((sender, key)))


def _nearest_real_path(path: str) -> str:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def _error_of(failure: ScriptFailure, output_tail: bytes) -> ChakraError:
    lines = [failure.cause]
    printed = output_tail.decode(errors="replace").splitlines()[-_LINES_SHOWN:]
    if printed:
        lines.append("It had printed:")
        lines += [f"  {line}" for line in printed]
    return ChakraError("\n".join(lines), failure.advice)
