"""Run some ranks of a script, each in a process, and carry the small messages between them."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, cast

import msgspec

from chakra_tools import progress
from chakra_tools.errors import ChakraError, require_extra
from chakra_tools.record.dry.program import Ask, Failure, Peer, Post, Program, Script

MOST_PROCESSES = 64  # at once
_LAST_LINES, _TICK = 12, 1.0


@dataclass
class _Running:
    rank: int
    process: BaseProcess
    down: Connection
    asks: Ask | None = None


class Processes:
    def __init__(self, script: Script, scratch: Path) -> None:
        require_extra("torch", "A dry run needs")
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")  # so that the script chooses the CPU
        from chakra_tools.record.dry.process import import_for_all

        import_for_all()
        self.script, self.scratch = script, scratch
        self.programs: dict[int, Program] = {}
        self._mail: dict[tuple[int, object], bytes | None] = {}
        self._running: dict[Connection, _Running] = {}

    def run(self, ranks: Iterable[int], model_of: Callable[[int], int] | None = None) -> None:
        """A message comes from its sender's model. Without models, the peers of these ranks are run too."""
        queue = [rank for rank in dict.fromkeys(ranks) if rank not in self.programs]
        try:
            while queue or self._running:
                is_stuck = all(one.asks for one in self._running.values())
                if queue and (is_stuck or sum(not one.asks for one in self._running.values()) < (os.cpu_count() or 1)):
                    self._start(queue.pop(0))
                    continue
                if is_stuck:  # nobody will send it
                    self._answer(next(iter(self._running.values())), None)
                for peer in self._listen():
                    if model_of is None and peer not in (*queue, *self._begun()):
                        queue.append(peer)
                self._deliver(queue, model_of)
                if tell := progress.listener.get():
                    tell("Running ranks", len(self.programs), len(self._begun()) + len(queue))
        finally:
            for one in self._running.values():
                one.process.kill()
                one.process.join()

    def _begun(self) -> list[int]:
        return [*self.programs, *(one.rank for one in self._running.values())]

    def _start(self, rank: int) -> None:
        from chakra_tools.record.dry.process import run_rank

        if len(self._running) >= MOST_PROCESSES:
            raise ChakraError(
                f"More than {MOST_PROCESSES} ranks of {self.script.path} wait for each other's sends.",
                "That is the limit. Use fewer pipeline stages, or fewer ranks.",
            )
        context = multiprocessing.get_context("fork")
        (up, their_up), (their_down, down) = context.Pipe(duplex=False), context.Pipe(duplex=False)
        process = context.Process(target=run_rank, args=(self.script, rank, their_up, their_down, self._printed(rank)))
        process.start()
        their_up.close()
        their_down.close()
        self._running[up] = _Running(rank, process, down)

    def _printed(self, rank: int) -> Path:
        return self.scratch / f"printed.{rank}"

    def _listen(self) -> list[int]:
        """Returns the peers that ranks named."""
        peers = []
        for up in cast(list[Connection], wait(list(self._running), _TICK)):
            one, message = self._running[up], self._next_message(up)
            if isinstance(message, Peer):
                peers.append(message.rank)
            elif isinstance(message, Post):
                self._mail[one.rank, message.key] = message.data
            elif isinstance(message, Ask):
                one.asks = message
            elif isinstance(message, Failure):
                last = self._printed(one.rank).read_text(errors="replace").splitlines()[-_LAST_LINES:]
                printed = ["It had printed:", *(f"  {line}" for line in last)] if last else []
                raise ChakraError("\n".join([message.cause, *printed]), message.advice)
            else:
                self.programs[one.rank] = msgspec.msgpack.decode(message, type=Program)
                self._running.pop(up).process.join()
        return peers

    def _next_message(self, up: Connection) -> Any:
        try:
            return up.recv()
        except EOFError:
            one = self._running[up]
            one.process.join()
            cause = f"The process of rank {one.rank} of {self.script.path} died with status {one.process.exitcode}."
            return Failure(cause, "It may have run out of memory, or passed a fake tensor to code outside PyTorch.")

    def _deliver(self, queue: list[int], model_of: Callable[[int], int] | None) -> None:
        alive = {*queue, *(one.rank for one in self._running.values())}
        for one in self._running.values():
            if one.asks:
                sender = one.asks.sender
                sender = sender if model_of is None or sender in alive or sender in self.programs else model_of(sender)
                if (sender, one.asks.key) in self._mail or sender not in alive:
                    self._answer(one, self._mail.get((sender, one.asks.key)))

    @staticmethod
    def _answer(one: _Running, data: bytes | None) -> None:
        one.down.send(data)
        one.asks = None
