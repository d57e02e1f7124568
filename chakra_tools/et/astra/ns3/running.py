"""Say what a run of ns-3 will cost, and watch over it, since it neither exits when it is done nor when it is stuck."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from chakra_tools.errors import ChakraError
from chakra_tools.et.astra.ns3.files import MESSAGE_LOG, SPARE_OPEN_FILES, Ns3Network, ns3_flags
from chakra_tools.et.astra.ns3.workload import WORKLOAD, Ns3Workload, Volume
from chakra_tools.et.astra.simulator import allow_open_files, ended_early, logging_to, not_started
from chakra_tools.memory import available_memory
from chakra_tools.notes import Notes
from chakra_tools.progress import listener
from chakra_tools.text import rank_list, short, size

# Measured on a core that nothing else used; benchmarks/ns3_jobs.py prints the estimates beside the runs.
_SECONDS_PER_SWITCH = 0.04
_SECONDS_PER_PACKET_HOP = 2.5e-6
_SECONDS_PER_MESSAGE = 100e-6
_SECONDS_PER_NODE = 30e-6
_BYTES_AT_START = 40e6
_BYTES_PER_SWITCH = 34e6
_BYTES_PER_MESSAGE = 4000
_BYTES_PER_NODE = 2000
_BYTES_PER_OPEN_FILE = 20_000

_POLL_SECONDS = 0.05
_LEAST_PATIENCE = 30.0  # seconds
_PATIENCE = 10  # times as long as the longest silence should be
_OUTPUT = "output.txt"
_FINISHED = re.compile(rb"^[^,\n]*sys\[(\d{1,9})\] finished", re.MULTILINE)  # a node's name follows a comma
_DROPPED = b" Drop: queue:"
_ENDS_THE_GROUP = 'read line; kill -s KILL -- "-$0"'  # the read returns when we die, however that happens


@dataclass
class Ns3Cost:
    """What a run will take, on one core."""

    seconds: float
    memory_bytes: int
    traffic_bytes: int
    messages: int
    switches: int

    def __str__(self) -> str:
        what = f"{size(self.traffic_bytes)} of traffic through {self.switches:,} switch{'es' * (self.switches != 1)}"
        return f"ns-3 will take about {rough_duration(self.seconds)} and {size(self.memory_bytes)}, for {what}."


def rough_duration(seconds: float) -> str:
    units = ("days", 86400), ("hours", 3600), ("minutes", 60)
    name, length = next((unit for unit in units if seconds >= 2 * unit[1]), ("s", 1))
    return f"{max(1, seconds / length):,.0f} {name}"


def _seconds_for(volume: Volume, network: Ns3Network) -> float:
    packet_hops = volume.byte_hops / network.payload_bytes() + volume.message_hops
    return packet_hops * _SECONDS_PER_PACKET_HOP + volume.messages * _SECONDS_PER_MESSAGE


def cost_of(workload: Ns3Workload, network: Ns3Network) -> Ns3Cost:
    _, switches = network.counts()
    volume = workload.volume
    seconds = switches * _SECONDS_PER_SWITCH + workload.nodes * _SECONDS_PER_NODE + _seconds_for(volume, network)
    memory = _BYTES_AT_START + switches * _BYTES_PER_SWITCH + volume.messages * _BYTES_PER_MESSAGE
    memory += workload.nodes * _BYTES_PER_NODE + workload.open_files * _BYTES_PER_OPEN_FILE
    return Ns3Cost(round(seconds, 1), round(memory), volume.bytes, volume.messages, switches)


def require_room_for_switches(network: Ns3Network) -> None:
    """Refuse a network that this machine cannot hold, whatever runs on it."""
    _require_memory(network.counts()[1] * _BYTES_PER_SWITCH)


def _require_memory(needed: float) -> None:
    if needed > (available := available_memory()):
        cause = f"ns-3 would need {size(needed)} of memory, and this machine has {size(available)} free."
        raise ChakraError(cause, "Simulate fewer ranks, or give --write FOLDER and run it on a larger machine.")


def require_room(workload: Ns3Workload, cost: Ns3Cost) -> None:
    """Refuse a run that this machine cannot hold."""
    _require_memory(cost.memory_bytes)
    if not allow_open_files(workload.open_files + SPARE_OPEN_FILES):
        cause = f"ns-3 would keep {workload.open_files:,} files open, one for each rank's part in a collective or send."
        raise ChakraError(cause, "Raise the hard limit that `ulimit -Hn` shows, or simulate fewer steps.")


def patience_for(workload: Ns3Workload, network: Ns3Network) -> float:
    """Return for how many seconds ns-3 may end no node and no message before it counts as stuck."""
    at_once_s = _seconds_for(workload.busiest, network)
    start_s = cost_of(workload, network).seconds - _seconds_for(workload.volume, network)
    return _LEAST_PATIENCE + _PATIENCE * (at_once_s + start_s)


def run_ns3(program: str, folder: Path, ranks: int, cost: Ns3Cost, patience: float, notes: Notes) -> Path:
    """Run the files in the folder, and return the log, in which every node has its start and its end."""
    command = [program, *ns3_flags(WORKLOAD), logging_to(folder, 'type = "stdout_sink_mt"')]  # it is never buffered
    output = _Growing(folder / _OUTPUT)
    message_log = _Growing(folder / MESSAGE_LOG)
    unfinished = set(range(ranks))
    on_progress = listener.get()
    silence = 0.0
    messages = 0
    with _running(command, folder) as process:
        while unfinished:
            time.sleep(_POLL_SECONDS)
            status = process.poll()
            printed = output.new_lines()
            ended = message_log.new_lines()
            unfinished -= set(map(int, _FINISHED.findall(printed)))
            notes.count("warning", "ns3_drops", "packets that ns-3's switches dropped", printed.count(_DROPPED))
            messages += ended.count(b"\n")
            if on_progress:
                total = max(cost.messages, messages + 1) if unfinished else messages
                on_progress("Messages in ns-3", messages, total)
            if unfinished and status is not None:
                raise ended_early(status, unfinished, output.last_line.decode(errors="replace"))
            silence = 0 if printed or ended else silence + _POLL_SECONDS  # so the time of a stopped job does not count
            if silence > patience:
                raise _stuck(unfinished, patience, messages, cost)
    return output.path


def _stuck(unfinished: set[int], patience: float, messages: int, cost: Ns3Cost) -> ChakraError:
    return ChakraError(
        f"ns-3 is stuck, and was ended: nothing finished in {rough_duration(patience)}, after {messages:,} of "
        f"{cost.messages:,} messages. Ranks {short(rank_list(unfinished))} were left.",
        "It does that in a deadlock, and after losing a packet. Give --write FOLDER to run it by hand.",
    )


class _Growing:
    """A file that another process appends to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.last_line = b""
        self._offset = 0
        path.touch()

    def new_lines(self) -> bytes:
        with open(self.path, "rb") as stream:
            stream.seek(self._offset)
            text = stream.read()
        self.last_line = text.strip().rpartition(b"\n")[2] or self.last_line
        whole = text[: text.rfind(b"\n") + 1]
        self._offset += len(whole)
        return whole


@contextlib.contextmanager
def _running(command: list[str], folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Start the program, and end it with all its children on leaving. A watcher does so if we are killed."""
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(open(folder / _OUTPUT, "ab"))
        try:
            process = subprocess.Popen(
                command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            raise not_started(command[0], error) from error
        stack.callback(_end_group, process)
        watcher = subprocess.Popen(
            ["/bin/sh", "-c", _ENDS_THE_GROUP, str(process.pid)], stdin=subprocess.PIPE, start_new_session=True
        )
        stack.enter_context(watcher)
        stack.callback(watcher.kill)
        yield process


def _end_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
