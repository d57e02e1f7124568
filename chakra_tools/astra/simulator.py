"""Run the user's ASTRA-sim on a job's files, in a folder of its own."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from chakra_tools.astra.starter_files import PROGRAM
from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.progress import listener
from chakra_tools.text import rank_list, short

_FINISHED = re.compile(r"sys\[(\d{1,9})\] finished")
_WHOLE_LOG = "whole.log"
# ASTRA-sim's own log keeps only its last 110 MB. This is in the format of spdlog_setup, which it reads.
_LOGGING = f"""\
[[sink]]
name = "whole"
type = "basic_file_sink_mt"
filename = "{_WHOLE_LOG}"

[[pattern]]
name = "bare"
value = "%v"

[[logger]]
name = "workload"
sinks = ["whole"]
pattern = "bare"
level = "debug"
"""
_SPARE_OPEN_FILES = 64


class Inputs(NamedTuple):
    prefix: PathLike
    system: PathLike
    network: PathLike
    memory: PathLike
    groups: PathLike | None


def program_named(given: PathLike | None) -> str:
    found = shutil.which(os.fspath(given) if given else PROGRAM)
    if found:
        return os.path.abspath(found)
    cause = f"{given} is no program that can be run." if given else f"{PROGRAM} is not on the PATH."
    raise ChakraError(cause, "Build ASTRA-sim's analytical backend, and name it with --astra-sim.")


def run_astra_sim(program: str, inputs: Inputs, ranks: int, folder: Path) -> Path:
    """Return the log, in which every node has its start and its end."""
    (folder / "system.json").write_text(json.dumps(_system_in(inputs.system) | {"trace-enabled": 1}))
    (folder / "logging.toml").write_text(_LOGGING)
    command = [
        program,
        f"--workload-configuration={os.path.abspath(inputs.prefix)}",
        f"--system-configuration={folder / 'system.json'}",
        f"--network-configuration={os.path.abspath(inputs.network)}",
        f"--remote-memory-configuration={os.path.abspath(inputs.memory)}",
        "--logging-configuration=logging.toml",
    ]
    if inputs.groups:
        shutil.copy(inputs.groups, folder / "groups.json")  # it ignores a path that has "empty" anywhere in it
        command.append("--comm-group-configuration=groups.json")

    _allow_open_files(ranks + _SPARE_OPEN_FILES)
    if on_progress := listener.get():
        on_progress("Running ASTRA-sim", 0, 1)
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise ChakraError(f"Cannot start {program}: {error.strerror}.", "Check --astra-sim.") from error

    # It exits with 0 after a deadlock, and can crash after all its results.
    if unfinished := set(range(ranks)) - set(map(int, _FINISHED.findall(done.stdout))):
        last_line = short(" ".join((done.stderr.strip() or done.stdout.strip()).splitlines()[-1:]), 300)
        cause = f"ASTRA-sim ended with status {done.returncode} before ranks {short(rank_list(unfinished))} finished."
        raise ChakraError(cause, f"Its last words were: {last_line}" if last_line else "It printed nothing.")
    return folder / _WHOLE_LOG if (folder / _WHOLE_LOG).exists() else folder / "log" / "log.log"


def _system_in(path: PathLike) -> dict[str, object]:
    try:
        system = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise ChakraError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise ChakraError(f"{path} is no system file of ASTRA-sim's: {error}.", "It must be plain JSON.") from error
    if not isinstance(system, dict):
        raise ChakraError(f"{path} is no system file of ASTRA-sim's.", "It must be a JSON object.")
    return system


def _allow_open_files(count: int) -> None:
    """ASTRA-sim opens every rank's file at once, and inherits our limit."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
