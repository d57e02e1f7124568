"""One rank's process. It ends with the last recorded step, so nothing after that runs."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import os
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import msgspec
import torch
from torch.distributed.tensor import DTensor

from chakra_tools.convert import capture
from chakra_tools.dryrun.guard import trackers
from chakra_tools.dryrun.guard.isolation import isolate
from chakra_tools.dryrun.guard.settings import Guard
from chakra_tools.dryrun.guard.view import FileView
from chakra_tools.dryrun.messages import (
    Ask,
    AskCompiled,
    Finished,
    Script,
    ScriptFailure,
    Unsettled,
    UsesNoGpu,
    Working,
    mentions_capture,
)
from chakra_tools.dryrun.pretend import cuda_api, cuda_graphs, extensions
from chakra_tools.dryrun.recorded import RecordedRank
from chakra_tools.dryrun.worker import as_cuda, compiling, flex, hooks, short_cuts
from chakra_tools.dryrun.worker.checkpoints import Checkpoints
from chakra_tools.dryrun.worker.collectives import FakeCollectives
from chakra_tools.dryrun.worker.compiled_graph import Runtime
from chakra_tools.dryrun.worker.data_parallel import Replica
from chakra_tools.dryrun.worker.dispatch_mode import DryMode
from chakra_tools.dryrun.worker.event_log import Log
from chakra_tools.dryrun.worker.failures import failure_of
from chakra_tools.dryrun.worker.readers import patch_readers
from chakra_tools.dryrun.worker.source_lines import current_line
from chakra_tools.dryrun.worker.spawning import Spawning
from chakra_tools.dryrun.worker.steps import Bound, StepMarker, cut_out
from chakra_tools.dryrun.worker.values import Values
from chakra_tools.errors import ChakraError
from chakra_tools.hardware.gpu import usable_bytes
from chakra_tools.records import GRADIENTS, WEIGHTS

_DEBUG_VARIABLE = "CHAKRA_TRACEBACK"
_PROGRESS_SECONDS = 0.5
_LARGE_TENSOR_BYTES = 1 << 20
_exit = os._exit  # the script gets another
_SHARED_IMPORTS = (
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
)


def import_for_all() -> None:
    """Import what all ranks need before their processes are forked, so that they share it."""
    for name in _SHARED_IMPORTS:
        importlib.import_module(name)
    gc.freeze()  # or each process would copy it all in its first collection


class _Channel:
    """To the process that runs the ranks."""

    def __init__(self, up: Connection, down: Connection) -> None:
        self._up = up
        self._down = down
        self._lock = threading.Lock()

    def tell(self, message: Any) -> Any:
        with self._lock:
            self._up.send(message)
        return self._down.recv() if isinstance(message, Ask | AskCompiled) else None

    def leave(self, message: Finished | ScriptFailure | UsesNoGpu) -> NoReturn:
        self.tell(message)
        _exit(0)


class _Rank:
    def __init__(
        self, script: Script, rank: int, shim: ctypes.PyDLL | None, channel: _Channel, files: FileView
    ) -> None:
        self.script = script
        self.rank = rank
        self.shim = shim if script.gpu and script.sees_gpu else None
        self.channel = channel
        self.files = files
        self.log = Log(self.shim)
        self.values = Values(self.log, script.expert_imbalance)
        self.collectives = FakeCollectives(self.log, self.values, channel.tell, files)
        self.steps = StepMarker(
            self.log,
            script,
            waits_for_capture=mentions_capture(script),
            finish=self._finish,
            on_step=self._on_step,
            on_unsettled=lambda step: channel.tell(Unsettled(step)),
            on_cpu_only=lambda: channel.leave(UsesNoGpu()),
        )

    @contextlib.contextmanager
    def capturing(self, skip: int, steps: int | None) -> Iterator[capture.Recorder]:
        self.steps.begin_capture(skip, steps)
        yield capture.Recorder(None, "", self.steps.end_captured_step)
        self.steps.end_capture()

    def _on_step(self) -> None:
        self.collectives.is_setting_up = False
        self.values.loop_watch.reset()

    def report_progress(self) -> None:
        """Report the script's step and line at intervals.

        It has its own thread, so it also tells where a script hangs.
        """
        main_thread = threading.main_thread().ident
        while True:
            time.sleep(_PROGRESS_SECONDS)
            phase = "setting up" if self.collectives.is_setting_up else f"step {self.steps.number}"
            line = current_line(sys._current_frames().get(main_thread or 0))
            self.channel.tell(Working(f"rank {self.rank}, {phase}, {line}"))

    def _finish(self, bounds: list[Bound]) -> NoReturn:
        log = self.log
        _label_parameters(log)
        _require_one_gpu(log)
        gpu = self.script.gpu
        # Where the CPU stands for the GPU, what the set-up allocates may never be meant for the GPU.
        since = (self.steps.first_pass or bounds[0]).change if log.storages.cpu_is_gpu else 0
        events, memory = cut_out(log, bounds, since, capacity=usable_bytes(gpu) if gpu else None)
        if (
            self.shim
            and not any(event.stream is not None and not event.collective for event in events)
            and not memory.peak
        ):
            self.channel.leave(UsesNoGpu())
        program = RecordedRank(
            rank=self.rank,
            events=events,
            operator_infos=log.operator_infos.all,
            sites=list(log.sites),
            groups=list(self.collectives.groups.values()),
            memory=memory,
            notes=list(log.notes),
        )
        steps = range(bounds[0].number, bounds[-1].number)
        self.channel.leave(Finished(msgspec.msgpack.encode(program), steps, self.files.changes()))


def _require_one_gpu(log: Log) -> None:
    devices = {life.device for life in log.storages.alive.copy() if life.size >= _LARGE_TENSOR_BYTES} - {-1}
    if len(devices) > 1:
        raise ChakraError(
            f"one process keeps tensors on {len(devices)} GPUs, and a dry run follows one GPU in each process",
            "Give each GPU a process, as torch.distributed.pipelining and FSDP do, or predict the model on one GPU.",
        )


def _label_parameters(log: Log) -> None:
    for value in gc.get_objects():
        if issubclass(type(value), torch.nn.Module):
            weights = [*vars(value).get("_parameters", {}).values(), *vars(value).get("_buffers", {}).values()]
            log.storages.label(weights, WEIGHTS)
        elif type(value) in (torch.Tensor, torch.nn.Parameter, DTensor) and value.is_leaf and value.requires_grad:
            log.storages.label([value.grad], GRADIENTS)


def run_rank(
    script: Script, rank: int, shim: ctypes.PyDLL | None, guard: Guard, *, up: Connection, down: Connection, prints: int
) -> NoReturn:
    """Run the script as one rank in this process, and exit. What it prints goes to the pipe `prints`."""
    os.dup2(prints, 1)
    os.dup2(prints, 2)
    os.close(prints)
    sys.stdout = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    sys.stderr = sys.stdout
    os.environ.update(_torchrun_variables(script, rank))
    sys.argv = [script.path, *script.args]
    sys.path[:0] = [os.getcwd() if script.is_module else os.path.dirname(os.path.abspath(script.path))]
    channel = _Channel(up, down)
    try:
        worker = _Rank(script, rank, shim, channel, isolate(guard))
        trackers.switch_off(guard, rank)
        threading.Thread(target=worker.report_progress, daemon=True).start()
        _report_hard_exits(worker, script)
        _prepare(worker, script)
        spawning = Spawning(script, rank, worker.collectives, up)
        spawning.follow()
        with DryMode(worker.log, worker.values, worker.collectives, worker.steps):
            _run(script)
        spawning.require_all_ranks()
        worker.steps.end_script()
    except BaseException as error:  # whatever it is, this process must not return into the one that it was forked from
        if os.environ.get(_DEBUG_VARIABLE):
            channel.leave(ScriptFailure(traceback.format_exc(), ""))
        channel.leave(failure_of(error, script.path, rank))


def _torchrun_variables(script: Script, rank: int) -> dict[str, str]:
    local = script.local_ranks
    variables = {
        "RANK": rank,
        "WORLD_SIZE": script.ranks,
        "LOCAL_RANK": rank % local,
        "LOCAL_WORLD_SIZE": local,
        "GROUP_RANK": rank // local,
        "GROUP_WORLD_SIZE": -(-script.ranks // local),
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": script.ranks,
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": 0,
        "TORCHELASTIC_RUN_ID": "dry-run",
    }
    return {name: str(value) for name, value in variables.items()}


def _report_hard_exits(worker: _Rank, script: Script) -> None:
    rank_process = os.getpid()

    def exit_reported(status: int) -> NoReturn:
        if os.getpid() != rank_process:  # multiprocessing ends its workers so
            _exit(status)
        caller = traceback.extract_stack(limit=2)[0]
        cause = f"{script.path} called os._exit({status}) on rank {worker.rank}, before its steps were recorded."
        worker.channel.leave(ScriptFailure(f"{cause}\n  {caller.filename}, line {caller.lineno}: {caller.line}", ""))

    os._exit = exit_reported


def _run(script: Script) -> None:
    try:
        if script.is_module:
            runpy.run_module(script.path, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(script.path), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise


def _prepare(worker: _Rank, script: Script) -> None:
    log = worker.log
    gc.enable()  # a script's tensors can be in cycles
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)
    capture.dry_run = worker.capturing
    worker.collectives.use_fake_groups(worker.rank, script.ranks)
    patch_readers(worker.values)
    Checkpoints(worker.values).accept_fakes()
    hooks.follow_annotations(log)
    hooks.follow_modules(log, worker.steps)
    hooks.follow_threads(lambda: DryMode(log, worker.values, worker.collectives, steps=None))
    hooks.turn_off_side_effects(log)
    hooks.hide_from_dynamo()
    compiling.replace_inductor(
        Runtime(log, worker.steps.awaits_training), worker.channel.tell if script.ranks > 1 else None
    )
    flex.sample_block_masks()
    short_cuts.chunk_on_demand()
    if worker.shim and script.gpu:
        cuda_api.switch_on(worker.shim, log, script.gpu, script.local_ranks)
        cuda_api.register_kernels(worker.shim, worker.values, script.gpu, script.attention)
        cuda_graphs.follow_graphs(log, worker.steps)
        extensions.stand_in_for_extensions(worker.values)
        Replica(script, worker.rank, worker.collectives).follow()
    elif script.as_cuda:
        as_cuda.act_as_cuda(script.gpu.capability if script.gpu else "", script.attention, log.notes)
        as_cuda.give_the_cpu_streams(log)
