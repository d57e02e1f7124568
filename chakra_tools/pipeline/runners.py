"""Run the per-rank function: in this process, in child processes, or on a Dask cluster."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from chakra_tools.errors import ChakraError
from chakra_tools.memory import available_memory
from chakra_tools.pipeline.worker import Summary, Task, convert_rank

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Results = Generator[tuple[Task, Summary | str], None, None]
_BASE_MEMORY = 60_000_000
_GZIP_RATIO = 30
_FORKS = sys.platform == "linux"


def default_jobs(tasks: list[Task]) -> int:
    """As many as there are cores, if the largest rank fits in memory that often."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    largest = max((sum(_unpacked_size(path) for path in (t.kineto, t.host) if path) for t in tasks), default=0)
    return max(1, min(cores, len(tasks), available_memory() // (2 * largest + _BASE_MEMORY)))


def _unpacked_size(path: str) -> int:
    with open(path, "rb") as stream:
        return os.fstat(stream.fileno()).st_size * (_GZIP_RATIO if stream.read(2) == b"\x1f\x8b" else 1)


def run_here(tasks: list[Task]) -> Results:
    for task in tasks:
        yield task, convert_rank(task)


def run_in_processes(tasks: list[Task], jobs: int) -> Results:
    """Not a standard pool, which fails every waiting task when one worker is killed."""
    import multiprocessing
    from multiprocessing.connection import wait

    context: Any = multiprocessing.get_context("fork" if _FORKS else "spawn")
    queued = tasks[::-1]
    workers: dict[Any, Any] = {}  # processes, by our end of their pipe
    busy: dict[Any, Task] = {}
    try:
        while queued or busy:
            while queued and len(busy) < jobs:
                pipe = next((pipe for pipe in workers if pipe not in busy), None)
                if pipe is None:
                    pipe, theirs = context.Pipe()
                    workers[pipe] = context.Process(target=_serve, args=(theirs,), daemon=True)
                    with _signals_held():
                        workers[pipe].start()
                    theirs.close()
                busy[pipe] = queued.pop()
                with contextlib.suppress(OSError):  # if it has died, the read below says so
                    pipe.send(busy[pipe])
            answered: list[Any] = wait(list(busy))
            for done in answered:
                try:
                    result = done.recv()
                except (EOFError, OSError):
                    result = _death_of(workers.pop(done))
                yield busy.pop(done), result
    finally:
        for process in workers.values():
            if process.pid is not None:
                process.kill()
                process.join()


@contextlib.contextmanager
def _signals_held() -> Generator[None, None, None]:
    """An interrupt within one of the hooks around a fork would be printed, and then ignored."""
    _mask_signals("SIG_BLOCK")
    try:
        yield
    finally:
        _mask_signals("SIG_UNBLOCK")


def _mask_signals(how: str) -> None:
    if _FORKS:
        signal.pthread_sigmask(getattr(signal, how), (signal.SIGINT, signal.SIGTERM))


def _death_of(process: Any) -> str:
    process.join()
    how = (
        f"was killed by signal {-process.exitcode}"
        if process.exitcode < 0
        else f"failed with status {process.exitcode}"
    )
    return f"Its worker {how}.\nIf memory ran out, lower --jobs. Run again to redo this rank alone."


def _serve(pipe: Connection) -> None:
    import multiprocessing
    import threading

    def die_with_parent() -> None:
        parent = multiprocessing.parent_process()
        if parent is not None:
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C for all
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _mask_signals("SIG_UNBLOCK")
    threading.Thread(target=die_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send(convert_rank(pipe.recv()))


def run_on_cluster(tasks: list[Task], scheduler: str) -> Results:
    try:
        from distributed import Client, as_completed
    except ImportError as error:
        advice = 'Install chakra-tools with its cluster extra: pip install ".[cluster]" in a clone.'
        raise ChakraError("--scheduler needs Dask, which is not installed.", advice) from error
    try:
        client = Client(scheduler, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ChakraError(f"Cannot reach a Dask scheduler at {scheduler}: {error}", "Check the address.") from error
    with client:
        futures = {client.submit(convert_rank, task, pure=False): task for task in tasks}
        for future in as_completed(list(futures), loop=client.loop):
            task = futures.pop(future)
            try:
                result = future.result()
            except Exception as error:  # Dask has already tried it on other workers
                result = f"The cluster could not convert it: {error!r}"
            if not isinstance(result, str) and not os.path.exists(task.output):
                result = f"Its worker wrote {task.output}, which is not visible here.\nUse a shared file system."
            future.release()
            yield task, result
