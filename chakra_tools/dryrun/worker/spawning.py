"""Follow a script that starts its own ranks. Each of our processes runs the one child that has its rank.

`mp.spawn` with a process for each GPU is taken for such a start. Any other child really starts, and is watched. If it
acts as a rank does, the script is run again with the children of that function in the place of ranks.
"""

from __future__ import annotations

import functools
import multiprocessing.managers
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.managers import BaseProxy
from multiprocessing.process import BaseProcess
from multiprocessing.queues import Queue, SimpleQueue
from multiprocessing.synchronize import Barrier, Event
from typing import Any

import torch
import torch.distributed as dist

from chakra_tools.dryrun.child_watch import WatchedRun
from chakra_tools.dryrun.messages import ChildStarted, Script, StartsRanks
from chakra_tools.dryrun.worker.collectives import FakeCollectives
from chakra_tools.errors import ChakraError

_POOLS = ("multiprocessing.pool", "concurrent.futures")
_PATIENCE_SECONDS = 10
_BARRIER_PROXY, _EVENT_PROXY = (vars(multiprocessing.managers)[name] for name in ("BarrierProxy", "EventProxy"))


class _Finished:
    """What a `Process` asks about its child, for one that was never started."""

    pid = None
    sentinel = None

    def __init__(self, on_wait: Callable[[], None]) -> None:
        self._on_wait = on_wait

    def poll(self, *_: Any) -> int:
        self._on_wait()
        return 0

    wait = terminate = kill = close = poll


class Spawning:
    def __init__(self, script: Script, rank: int, collectives: FakeCollectives, launcher: Connection) -> None:
        self._script = script
        self._local_ranks = script.local_ranks
        self._local_rank = rank % self._local_ranks
        self._collectives = collectives
        self._launcher = launcher
        self._ranks_started: list[BaseProcess] = []
        self._is_in_rank = False
        self._spawned: StartsRanks | None = None  # while `mp.spawn` really starts processes

    def follow(self) -> None:
        module: Any = sys.modules["torch.multiprocessing.spawn"]
        start_processes = module.start_processes
        start = BaseProcess.start

        @functools.wraps(start_processes)
        def spawn(fn: Any, args: Any = (), nprocs: int = 1, join: bool = True, *rest: Any, **options: Any) -> Any:
            if self._may_start_ranks() and nprocs == self._local_ranks:
                self._run_spawned(fn, args)
                return None if join else module.ProcessContext([], [])
            self._spawned = StartsRanks(_name_of(fn), nprocs)
            try:
                return start_processes(fn, args, nprocs, join, *rest, **options)
            finally:
                self._spawned = None

        def started(process: Any) -> None:
            if not self._may_start_ranks():
                return start(process)
            function = getattr(process, "_target", None) or type(process)
            is_pooled = str(getattr(function, "__module__", "")).startswith(_POOLS)
            report = self._spawned or StartsRanks(_name_of(function), None, is_pooled)
            if report.function == self._script.rank_function:
                return self._start_rank(process)
            self._collectives.tell(ChildStarted(report.function))
            process.run = WatchedRun(process, report, self._launcher)
            try:
                return start(process)
            finally:
                del process.run

        module.start_processes = torch.multiprocessing.start_processes = spawn
        BaseProcess.start = started  # type: ignore[method-assign, assignment]

    def _may_start_ranks(self) -> bool:
        """Tell whether this process is still the script's parent, which neither trains nor has joined a group."""
        is_rank = self._is_in_rank or dist.is_initialized() or not self._collectives.is_setting_up
        return not is_rank

    def _run_spawned(self, function: Callable[..., Any], args: Any) -> None:
        storages = self._collectives.log.storages
        peak_before = storages.peak
        _without_peers(args)
        self._as_rank(functools.partial(function, self._local_rank, *args))
        if self._collectives.is_setting_up and not self._collectives.groups and storages.peak == peak_before:
            for index in range(self._local_ranks):  # they were only helpers, and the script needs the work of all
                if index != self._local_rank:
                    self._as_rank(functools.partial(function, index, *args))

    def _start_rank(self, process: Any) -> None:
        """Take a process for the next rank of the node, and run this rank's once there is one for each."""
        process._popen = _Finished(self.require_all_ranks)
        self._ranks_started.append(process)
        if len(self._ranks_started) > self._local_ranks:
            self.require_all_ranks()
        if len(self._ranks_started) == self._local_ranks:
            own: Any = self._ranks_started[self._local_rank]
            _without_peers(vars(own))
            self._as_rank(own.run)

    def require_all_ranks(self) -> None:
        """Refuse a script that has started some ranks itself, but not one for each GPU of the node."""
        if len(self._ranks_started) not in (0, self._local_ranks):
            raise StartsRanks(self._script.rank_function or "", len(self._ranks_started)).refusal(self._script, "it")

    def _as_rank(self, run: Callable[[], Any]) -> None:
        self._is_in_rank = self._collectives.is_spawned = True
        try:
            run()
        except SystemExit as stop:  # it would end only the child
            if stop.code:
                raise
        finally:
            self._is_in_rank = self._collectives.is_spawned = False


def _without_peers(given: Any) -> None:
    """Keep a rank from waiting for ever on the barriers, events, queues and pipes among its arguments."""
    if isinstance(given, list | tuple | dict):
        for value in given.values() if isinstance(given, dict) else given:
            _without_peers(value)
    elif isinstance(given, Barrier | _BARRIER_PROXY):
        vars(given)["wait"] = lambda timeout=None: 0
    elif isinstance(given, Event | _EVENT_PROXY):
        _refuse_endless(given, "wait", given.is_set)
    elif isinstance(given, Queue | SimpleQueue) or (isinstance(given, BaseProxy) and hasattr(given, "qsize")):
        queue: Any = given
        _refuse_endless(queue, "get", lambda: not queue.empty())
    elif isinstance(given, Connection):
        _refuse_endless(given, "recv", given.poll)


def _refuse_endless(channel: Any, method: str, is_ready: Callable[[], bool]) -> None:
    """Make a blocking method fail once no process is left that could end its wait."""
    blocking = getattr(channel, method)

    def guarded(*args: Any, **options: Any) -> Any:
        alone_since = time.monotonic()
        while not (args or options or is_ready()):
            time.sleep(0.01)
            children = multiprocessing.active_children()  # a loader's workers are daemons
            if any(not (child.daemon or child.name.startswith("SyncManager")) for child in children):
                alone_since = time.monotonic()
            elif time.monotonic() > alone_since + _PATIENCE_SECONDS:
                raise ChakraError(
                    f"a rank waits in {type(channel).__name__}.{method} for its parent or for another rank",
                    "A dry run keeps the ranks apart. Pass that data as an argument, or through torch.distributed.",
                )
        return blocking(*args, **options)

    setattr(channel, method, guarded)


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__qualname__", type(function).__qualname__))
