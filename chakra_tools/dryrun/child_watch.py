"""Tell whether a process that the script starts is one of its ranks.

A child that is not forked imports this module afresh, so it must not import PyTorch.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from chakra_tools.dryrun.messages import StartsRanks

_SIBLINGS_SECONDS = 0.5  # for the script to start the other ranks, so that the launcher can count them


@dataclass
class WatchedRun:
    """It takes the place of a process's `run`, and reports the process once that acts as a rank does."""

    process: BaseProcess
    report: StartsRanks
    launcher: Connection

    def __call__(self) -> None:
        if torch := sys.modules.get("torch"):
            torch.distributed.distributed_c10d.rendezvous = self._report
            torch.distributed.distributed_c10d._new_process_group_helper = self._report
            torch.optim.Optimizer.__init__ = self._report
            torch._C._cuda_setDevice = self._report
            if not torch.cuda.is_initialized():  # it was not forked, so it has no pretend GPU
                torch.cuda._lazy_init = self._report
        type(self.process).run(self.process)

    def _report(self, *_: Any, **__: Any) -> NoReturn:
        time.sleep(_SIBLINGS_SECONDS)
        self.launcher.send(self.report)
        threading.Event().wait()  # for the launcher to end it; an exit could make the script fail first
        os._exit(1)
