"""The folder from which ns-3 runs: its topology, config, logical dimensions and system file, and a script."""

from __future__ import annotations

import json
import math
import os
import shlex
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from chakra_tools.errors import ChakraError
from chakra_tools.et.astra.ns3.links import wiring_of
from chakra_tools.files import Batch, PathLike
from chakra_tools.hardware.collective_time import Network

NS3_PROGRAM = "ns3.42-AstraSimNetwork"
TOPOLOGY = "topology.txt"
CONFIG = "config.txt"
LOGICAL = "logical.json"
SYSTEM = "system.json"
MEMORY = "memory.json"
SCRIPT = "run.sh"
MESSAGE_LOG = "fct.txt"  # ns-3 adds a line for each message that ends
_NOTHING = "nothing.txt"  # for the lists of background flows and of traced hosts

PAYLOAD_BYTES = 4000
MOST_MESSAGE_BYTES = (1 << 31) - 1  # ns-3 counts them in a signed 32-bit number
SPARE_OPEN_FILES = 64

_MOST_RANKS = 2048  # their cards alone then take 70 GB
_MOST_PORTS = 1024
_SHARED_BUFFER_MIB = 32
_MOST_BUFFER_MIB = 4095  # its bytes are counted in 32 bits
_RESERVED_BYTES = 4096  # of that buffer, by each port
_USUAL_HEADROOM = 3  # what a port also reserves for packets that come after a pause, in cables' worth of bytes
_ECN = {"KMIN_MAP": 800, "KMAX_MAP": 3200, "PMAX_MAP": 0.2}  # kB, kB and a probability

# What ns-3 reads and writes beside its topology, and what keeps it from polling its queues all the time.
RUN_SETTINGS = {
    "FLOW_FILE": _NOTHING,
    "TRACE_FILE": _NOTHING,
    "TRACE_OUTPUT_FILE": os.devnull,
    "FCT_OUTPUT_FILE": MESSAGE_LOG,
    "PFC_OUTPUT_FILE": "pfc.txt",
    "QLEN_MON_FILE": os.devnull,
    "QLEN_MON_START": str(10**15),
}
_TRANSPORT = {
    "PACKET_PAYLOAD_SIZE": str(PAYLOAD_BYTES),
    "CC_MODE": "12",  # no congestion control: only the window and pauses hold a sender back
    "HAS_WIN": "1",
    "GLOBAL_T": "0",
    "VAR_WIN": "1",
    "RATE_AI": "50Mb/s",
    "RATE_HAI": "100Mb/s",
    "L2_CHUNK_SIZE": str(PAYLOAD_BYTES),
    "L2_ACK_INTERVAL": "1",
}

_SCRIPT = """\
#!/bin/sh
# Usage: sh run.sh [PROGRAM]
# ns-3 may never exit, so this ends it once every rank has finished. The ranks' cycles are nanoseconds.
program=$(command -v "${{1:-{program}}}") || {{ echo "Name ASTRA-sim's ns-3 program." >&2; exit 2; }}
case $program in /*) ;; *) program=$PWD/$program ;; esac
cd "$(dirname "$0")" || exit
[ "$(ulimit -n)" -ge {open_files} ] || ulimit -n {open_files} || exit
: > output.txt
"$program" \\
  {flags} >> output.txt 2>&1 &
ns3=$!
trap 'kill $ns3 2> /dev/null; wait' EXIT
trap 'exit 130' HUP INT TERM
all_finished() {{ [ "$(grep -c 'sys\\[[0-9]*\\] finished' output.txt)" -ge {ranks} ]; }}
while kill -0 $ns3 2> /dev/null && ! all_finished; do sleep 1; done
all_finished || {{ tail output.txt >&2; exit 1; }}
grep 'sys\\[[0-9]*\\] finished' output.txt
"""

Config = dict[str, str]


class Ns3Network(NamedTuple):
    """The contents of a config and of the topology file that it names."""

    config: Config
    topology: str

    def counts(self) -> tuple[int, int]:
        """Return how many hosts there are, and how many switches."""
        devices, switches = map(int, self.topology.split(None, 2)[:2])
        return devices - switches, switches

    def payload_bytes(self) -> int:
        given = self.config.get("PACKET_PAYLOAD_SIZE", "")
        return max(1, int(given)) if given.isdecimal() else 1000  # ns-3's own default


def ns3_folder(prefix: PathLike) -> Path:
    return Path(f"{os.fspath(prefix)}.ns3")


def ns3_network(network: Network, ranks: int) -> Ns3Network:
    """Return the files for the network's links, with buffers in which no packet is dropped."""
    if ranks > _MOST_RANKS:
        cause = f"The job has {ranks:,} ranks, and ns-3 is of use up to {_MOST_RANKS:,}."
        raise ChakraError(cause, "Simulate fewer ranks, or use `chakra replay`.")
    wiring = wiring_of(network, ranks)
    if (ports := wiring.ports()) > _MOST_PORTS:
        cause = f"A switch would have {ports:,} ports, and ns-3's limit is {_MOST_PORTS:,}."
        raise ChakraError(cause, "Describe smaller switches, with --gpus-per-leaf and --gpus-per-pod.")
    in_flight = [cable.bits_per_s * cable.nanoseconds / 8e9 for cable in wiring.cables]
    for_a_packet = math.floor(_USUAL_HEADROOM * PAYLOAD_BYTES / max(min(in_flight, default=1), 100))
    headroom = _USUAL_HEADROOM + for_a_packet  # a slow cable holds less than the packets at its two ends
    reserved: Counter[int] = Counter()
    for cable, cable_bytes in zip(wiring.cables, in_flight, strict=True):
        reserved.update(dict.fromkeys(cable[:2], math.ceil(headroom * cable_bytes) + _RESERVED_BYTES))
    buffer_mib = _SHARED_BUFFER_MIB + math.ceil(max(reserved.values(), default=0) / 2**20)
    if buffer_mib > _MOST_BUFFER_MIB:
        cause = f"A switch would need a buffer of {buffer_mib:,} MiB, and ns-3's limit is {_MOST_BUFFER_MIB:,}."
        raise ChakraError(cause, "Give a lower --inter-node-latency, or lower bandwidths.")

    rates = sorted({cable.bits_per_s for cable in wiring.cables})
    maps = {key: " ".join([str(len(rates)), *(f"{rate} {value}" for rate in rates)]) for key, value in _ECN.items()}
    buffers = {"BUFFER_SIZE": str(buffer_mib), "HEADROOM_FACTOR": str(headroom)}
    return Ns3Network({"TOPOLOGY_FILE": TOPOLOGY} | RUN_SETTINGS | _TRANSPORT | buffers | maps, wiring.text())


def read_ns3_network(path: PathLike) -> Ns3Network:
    """Read a config and its topology file, whose path counts from the config's folder."""
    lines = [line.split(None, 1) for line in _text_of(path).splitlines()]
    config = {words[0]: words[1].strip() for words in lines if len(words) == 2}
    if "TOPOLOGY_FILE" not in config:
        raise ChakraError(f"{path} has no TOPOLOGY_FILE, so it is no config of ns-3's.", "Edit a copy of config.txt.")
    topology_path = Path(path).parent / config["TOPOLOGY_FILE"]
    topology = _text_of(topology_path)
    words = topology.split()
    counts = [int(word) for word in words[:3] if word.isdecimal() and len(word) < 10]
    if len(counts) < 3 or len(words) < 3 + counts[1] + 5 * counts[2]:
        advice = "It starts with its numbers of nodes, switches and links, and then lists that many switches and links."
        raise ChakraError(f"{topology_path} is no whole topology file of ns-3's.", advice)
    return Ns3Network(config, topology)


def _text_of(path: PathLike) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ChakraError(f"Cannot read {path}: {cause}.", "Check the path.") from error


def ns3_flags(workload: str, groups: str | None = None) -> list[str]:
    """Return the program's arguments. Their paths count from the folder."""
    files = {"workload": workload, "system": SYSTEM, "network": CONFIG, "remote-memory": MEMORY}
    files |= {"logical-topology": LOGICAL} | ({"comm-group": groups} if groups else {})
    return [f"--{name}-configuration={path}" for name, path in files.items()]


def add_ns3_files(
    batch: Batch,
    folder: Path,
    network: Ns3Network,
    system: Mapping[str, object],
    dimensions: list[int],
    flags: list[str],
    open_files: int,
) -> str:
    """Add all files but the workload's, and return the command that runs them."""
    config = network.config | {"TOPOLOGY_FILE": TOPOLOGY} | RUN_SETTINGS
    texts = {
        TOPOLOGY: network.topology,
        CONFIG: "".join(f"{key} {value}\n" for key, value in config.items()),
        LOGICAL: json.dumps({"logical-dims": list(map(str, dimensions))}) + "\n",
        SYSTEM: json.dumps(system, indent=2) + "\n",
        MEMORY: json.dumps({"memory-type": "NO_MEMORY_EXPANSION"}) + "\n",
        _NOTHING: "0\n",
        SCRIPT: _SCRIPT.format(
            program=NS3_PROGRAM,
            flags=" \\\n  ".join(map(shlex.quote, flags)),
            ranks=math.prod(dimensions),
            open_files=open_files + SPARE_OPEN_FILES,
        ),
    }
    for name, text in texts.items():
        with batch.open(folder / name) as stream:
            stream.write(os.fsencode(text))
    return shlex.join(["sh", os.fspath(folder / SCRIPT), NS3_PROGRAM])
