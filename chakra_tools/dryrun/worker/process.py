"""One rank's process. It ends with the last recorded step, so nothing after that runs."""

from __future__ import annotations

import contextlib
import errno
import gc
import importlib
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from subprocess import CalledProcessError
from typing import Any, NoReturn

import msgspec
import torch

from chakra_tools.dryrun.guard import linux, trackers
from chakra_tools.dryrun.guard.view import FileView, Guard
from chakra_tools.dryrun.program import Ask, Failure, Finished, Program, Script
from chakra_tools.dryrun.worker import as_cuda, hooks
from chakra_tools.dryrun.worker.checkpoints import Checkpoints
from chakra_tools.dryrun.worker.collectives import FakeCollectives
from chakra_tools.dryrun.worker.dispatch_mode import DryMode
from chakra_tools.dryrun.worker.event_log import Log
from chakra_tools.dryrun.worker.source_lines import is_installed, is_users
from chakra_tools.dryrun.worker.values import UnknownInteger, Values, patch_readers, unknown_shape
from chakra_tools.errors import ChakraError
from chakra_tools.record import capture
from chakra_tools.records import GRADIENTS

_DEFAULT_STEPS = 2  # steps
_HOW_TO_CAPTURE = "Put its loop in `with chakra_tools.capture(...) as recorder:`, and call recorder.step()."
_PR_SET_PDEATHSIG = 1
_REFUSED_WRITES = (errno.EACCES, errno.EROFS, errno.EOVERFLOW)
_exit = os._exit  # the script gets another
_SHARED_IMPORTS = (
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
)


def import_for_all() -> None:
    """Before the ranks' processes are forked, so that they share it."""
    for name in _SHARED_IMPORTS:
        importlib.import_module(name)
    gc.freeze()  # or each process would copy it all in its first collection


class _Rank:
    def __init__(self, rank: int, up: Connection, down: Connection, files: FileView) -> None:
        self.files = files
        self.rank = rank
        self.up = up
        self.down = down
        self.log = Log()
        self.values = Values(self.log)
        self.collectives = FakeCollectives(self.log, self.values, self.tell, files)
        self.number = 0
        self.skip = 0
        self.handle = 0
        self.steps: int | None = None

    def tell(self, message: Any) -> Any:
        self.up.send(message)
        return self.down.recv() if isinstance(message, Ask) else None

    def leave(self, message: Finished | Failure) -> NoReturn:
        self.tell(message)
        _exit(0)

    @contextlib.contextmanager
    def capturing(self, skip: int, steps: int | None) -> Iterator[capture.Recorder]:
        self.skip = skip
        self.steps = steps
        self.collectives.is_setting_up = False
        if not skip:
            text = "capture skips no step, so the first one, in which optimizers and buckets are set up, is recorded"
            self.log.notes.say("warning", "first_step_recorded", text)
        self._begin_step()
        yield capture.Recorder(None, "", self._step)
        if not any(event.stream is not None for event in self.log.events):
            raise ChakraError(
                f"nothing was computed after capture's {skip} skipped steps", "Run more steps, or skip fewer."
            )
        self._finish()

    def _begin_step(self) -> None:
        if self.number == self.skip:
            self.log.is_on = True
            self.log.storages.begin()
        if self.log.is_on:
            self.handle = self.log.open(f"ProfilerStep#{self.number}")

    def _step(self) -> None:
        self.log.close(self.handle)
        self.values.loop_watch.reset()
        self.number += 1
        if self.number == self.skip + (self.steps or _DEFAULT_STEPS):
            if self.steps is None:
                self.log.notes.say(
                    "left out", "later_steps", f"steps after the first {_DEFAULT_STEPS}; capture's `steps` chooses"
                )
            self._finish()
        self._begin_step()

    def _finish(self) -> NoReturn:
        log = self.log
        if log.events[-1].name.startswith("ProfilerStep#"):  # the block ended just after a step
            log.events.pop()
        for value in _parameters():
            log.storages.label([value.grad], GRADIENTS)
        groups = list(self.collectives.groups.values())
        memory = log.storages.memory()
        program = Program(
            rank=self.rank,
            events=log.events,
            operator_infos=log.operator_infos.all,
            sites=list(log.sites),
            groups=groups,
            memory=memory,
            notes=list(log.notes),
        )
        self.leave(Finished(msgspec.msgpack.encode(program), self.files.changes()))


def _parameters() -> list[Any]:
    return [
        value
        for value in gc.get_objects()
        if issubclass(type(value), torch.Tensor) and value.is_leaf and value.requires_grad
    ]


def run_rank(script: Script, rank: int, guard: Guard, up: Connection, down: Connection, prints: int) -> NoReturn:
    """What the script prints goes to the pipe `prints`."""
    os.setsid()  # so that its children can be stopped with it
    if sys.platform == "linux":
        linux.call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)
    os.dup2(prints, 1)
    os.dup2(prints, 2)
    os.close(prints)
    sys.stdout = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.stderr = sys.stdout
    local = min(script.gpus_per_node, script.ranks)
    variables = {"RANK": rank, "WORLD_SIZE": script.ranks, "LOCAL_RANK": rank % local, "LOCAL_WORLD_SIZE": local}
    variables |= {"GROUP_RANK": rank // local, "MASTER_PORT": 0}
    os.environ.update({name: str(value) for name, value in variables.items()}, MASTER_ADDR="localhost")
    sys.argv = [script.path, *script.args]
    sys.path[:0] = [os.path.dirname(os.path.abspath(script.path))]
    worker = _Rank(rank, up, down, FileView(guard))
    try:
        trackers.switch_off(guard)
        worker.files.enter()
        _report_hard_exits(worker, script)
        _prepare(worker, script)
        with DryMode(worker.log, worker.values, worker.collectives):
            _run(os.path.abspath(script.path))
        worker.leave(
            Failure(f"{script.path} ended on rank {rank} without calling chakra_tools.capture.", _HOW_TO_CAPTURE)
        )
    except BaseException as error:  # whatever it is, this process must not return into the one that it was forked from
        worker.leave(_failure(error, script.path, rank))


def _report_hard_exits(worker: _Rank, script: Script) -> None:
    rank_process = os.getpid()

    def exit_reported(status: int) -> NoReturn:
        if os.getpid() != rank_process:  # multiprocessing ends its workers so
            _exit(status)
        caller = traceback.extract_stack(limit=2)[0]
        cause = f"{script.path} called os._exit({status}) on rank {worker.rank}, before its steps were recorded."
        worker.leave(Failure(f"{cause}\n  {caller.filename}, line {caller.lineno}: {caller.line}", ""))

    os._exit = exit_reported


def _run(path: str) -> None:
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise


def _prepare(worker: _Rank, script: Script) -> None:
    gc.enable()  # a script's tensors can be in cycles
    torch.set_num_threads(1)
    capture.dry_run = worker.capturing
    worker.collectives.use_fake_groups(worker.rank, script.ranks)
    patch_readers(worker.values)
    hooks.accept_fakes(worker.values)
    Checkpoints(worker.values, worker.files).accept_fakes()
    for patch in (hooks.follow_annotations, hooks.follow_modules, hooks.turn_off_side_effects):
        patch(worker.log)
    if script.as_cuda:
        as_cuda.act_as_cuda()
        as_cuda.give_the_cpu_streams(worker.log)


def _failure(error: BaseException, script: str, rank: int) -> Failure:
    if isinstance(error, SystemExit):
        return Failure(f"{script} exited on rank {rank}: {error.code}.", "")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    shown = [frame for frame in frames if not is_installed(frame.filename)][-1:] + frames[-1:]
    lines = dict.fromkeys(f"  {frame.filename}, line {frame.lineno}: {frame.line}" for frame in shown)
    causes = list(_chain(error))
    if UnknownInteger.__name__ in str(error):
        causes.append(unknown_shape("an integer that was read from a tensor"))
    cause = f"{type(error).__name__}: {error}"
    advice = "If it runs on the CPU without a dry run, this is a limit of ours."
    if ours := next((link for link in causes if isinstance(link, ChakraError)), None):
        cause = ours.cause
        advice = ours.advice
    elif "offline" in cause.lower() or "huggingface.co" in cause:
        advice = (
            "A dry run keeps the Hugging Face Hub offline, so that nothing is uploaded. "
            f"To download public models, give --allow-writes {trackers.hub_cache()}."
        )
    elif any(os.strerror(number) in cause for number in _REFUSED_WRITES) or isinstance(error, CalledProcessError):
        advice = "A dry run refuses the writes that it cannot redirect. --allow-writes DIR lets real ones through."
    elif "cuda" in str(error).lower() or "nvidia" in str(error).lower():
        advice = "A dry run has no GPU. Let the script choose the CPU where torch.cuda.is_available() is False."
    return Failure("\n".join([f"{script} failed on rank {rank}: {cause.rstrip('.')}.", *lines]), advice)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
