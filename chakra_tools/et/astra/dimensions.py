"""Find settings files whose dimensions disagree, and the messages that ns-3 cannot carry."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from chakra_tools.errors import ChakraError
from chakra_tools.et.astra.lowering import MODELLED
from chakra_tools.et.astra.ns3.files import CONFIG, LOGICAL, MOST_MESSAGE_BYTES, SYSTEM, read_ns3_network
from chakra_tools.et.astra.simulator import system_in
from chakra_tools.et.astra.slots import AstraTrial
from chakra_tools.files import PathLike
from chakra_tools.job.comm import SimulatedComm
from chakra_tools.job.defects import Finding, about
from chakra_tools.job.job import Graphs
from chakra_tools.job.kinds import ALL_GATHER, COLLECTIVE, RECV, SEND
from chakra_tools.text import size

_COUNTS = re.compile(r"^\s*npus_count\s*:\s*(\[[\d,\s]*\]|(?:-\s*\d+\s*)+)", re.MULTILINE)
_ALGORITHM_KEYS = [f"{name}-implementation" for name in ("all-reduce", "all-gather", "reduce-scatter", "all-to-all")]


def analytical_faults(network: PathLike, system: PathLike | None, ranks: int) -> Iterator[Finding]:
    """Compare the analytical backend's network file with the job and with the system file."""
    try:
        match = _COUNTS.search(re.sub("#.*", "", Path(network).read_text("utf-8-sig")))
    except (OSError, UnicodeError) as error:
        yield Finding("network_unreadable", f"cannot read the network file {network}: {error}")
        return
    if not match:
        text = f"{network} has no list npus_count, so it is no network file of ASTRA-sim's"
        yield Finding("network_unreadable", text)
        return
    dimensions = list(map(int, re.findall(r"\d{1,9}", match.group(1))))
    if (count := math.prod(dimensions)) != ranks:
        fate = "run only that many, and exit 0" if count < ranks else "abort"
        text = f"{network} has {count:,} ranks and the job has {ranks:,}; ASTRA-sim would {fate}"
        yield Finding("network_size", text)
    elif system is not None:
        yield from system_faults(system, network, len(dimensions))


def system_faults(path: PathLike, other: PathLike, dimensions: int) -> Iterator[Finding]:
    """Find the lists of algorithms that do not have one for each dimension of the other file."""
    try:
        system = system_in(path)
    except ChakraError as error:
        yield Finding("system_unreadable", error.cause.rstrip("."))
        return
    for key in _ALGORITHM_KEYS:
        algorithms = system.get(key)
        if not isinstance(algorithms, list) or len(algorithms) == dimensions:
            continue
        if len(algorithms) == 1 and str(algorithms[0]).startswith("one"):  # such as oneRing, which spans all of them
            continue
        fate = "skip the others in silence" if len(algorithms) < dimensions else "abort"
        text = f"{path} has {len(algorithms)} in {key}, and {other} has {dimensions} dimensions; ASTRA-sim would {fate}"
        yield Finding("system_dimensions", text)


def ns3_faults(folder: Path, ranks: int) -> Iterator[Finding]:
    """Compare ns-3's logical dimensions with the job, with its system file and with its topology."""
    logical = folder / LOGICAL
    dimensions = _logical_dimensions(logical)
    if dimensions is None:
        text = f'{logical} is missing, or not of the form {{"logical-dims": ["8", "4"]}}, with the numbers as strings'
        yield Finding("ns3_unreadable", text)
        return
    if (count := math.prod(dimensions)) != ranks:
        fate = "run only that many" if count < ranks else "abort"
        yield Finding("logical_size", f"{logical} has {count:,} ranks and the job has {ranks:,}; ns-3 would {fate}")
    yield from system_faults(folder / SYSTEM, logical, len(dimensions))
    yield from host_faults(folder / CONFIG, count, str(logical))


def host_faults(config: PathLike, ranks: int, whose: str) -> Iterator[Finding]:
    """Find out whether the topology that a config names has a host for each rank."""
    try:
        network = read_ns3_network(config)
    except ChakraError as error:
        yield Finding("ns3_unreadable", error.cause.rstrip("."))
        return
    hosts, switches = network.counts()
    switch_ids = network.topology.split()[3 : 3 + switches]
    if hosts < ranks:
        text = f"the topology of {config} has {hosts:,} hosts, and {whose} has {ranks:,} ranks; ns-3 would crash"
        yield Finding("topology_size", text)
    elif taken := [word for word in switch_ids if word.isdecimal() and len(word) < 10 and int(word) < ranks]:
        text = f"node {taken[0]} is a switch in the topology of {config}, not that rank's host; ns-3 would crash"
        yield Finding("topology_size", text)


def _logical_dimensions(path: Path) -> list[int] | None:
    try:
        listed = json.loads(path.read_bytes())["logical-dims"]
    except (OSError, ValueError, RecursionError, LookupError, TypeError):
        return None
    is_valid = isinstance(listed, list) and all(isinstance(x, str) and re.fullmatch("[0-9]{1,9}", x) for x in listed)
    return list(map(int, listed)) if is_valid and listed else None


def ns3_warnings(graphs: Graphs, trial: AstraTrial, folder: Path | None) -> Iterator[Finding]:
    """Warn of the first message of each kind that ns-3 fails on, if it is given the graphs as they are.

    Without its folder, a collective counts as one chunk in one dimension.
    """
    ranks = len(graphs.ranks)
    dimensions = (folder and _logical_dimensions(folder / LOGICAL)) or [ranks]
    chunks = _chunks_in(folder / SYSTEM) if folder else 1
    rows = graphs.comm_ops.node
    records = graphs.comm_ops.records
    found: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
    pending_until: dict[object, int] = {}
    alone = trial.without_slots
    order = alone.start[rows].argsort(kind="stable")
    columns = order.tolist(), rows[order].tolist(), graphs.ranks_of(rows[order])
    for index, row, rank in zip(*columns, strict=True):
        simulated = records[index].simulated
        if (largest := _largest_message(simulated, graphs.groups, dimensions, chunks)) > MOST_MESSAGE_BYTES:
            text = f"sends a message of {size(largest)}; from 2 GiB on, ns-3 hangs or sends only a part"
            found["ns3_message_size"].append((rank, row, text))
        if simulated.type == SEND and simulated.comm_dst == rank:
            found["ns3_own_send"].append((rank, row, "sends to its own rank, on which ns-3 crashes"))
        if simulated.type == RECV:
            route = rank, simulated.comm_src, simulated.comm_tag
            if alone.start[row] < pending_until.get(route, 0):
                text = "waits beside another receive with the same peer and tag, on which ns-3 hangs"
                found["ns3_same_tag"].append((rank, row, text))
            pending_until[route] = alone.end[row]
    for code, ((rank, row, text), *others) in found.items():
        text += f" ({len(others):,} more do so)" if others else ""
        text += "; `chakra simulate --backend ns3` avoids that"
        yield about(rank, graphs.nodes.id_of(row), graphs.nodes.name_of(row), code, text)


def _chunks_in(system: Path) -> int:
    try:
        chunks: Any = system_in(system).get("preferred-dataset-splits")
    except ChakraError:  # it is a fault of its own
        return 1
    return max(1, chunks) if isinstance(chunks, int) else 1


def _largest_message(simulated: SimulatedComm, groups: Mapping[str, list[int]], logical: list[int], chunks: int) -> int:
    """Return the bytes of the largest message in ASTRA-sim's ring. Only the world has several dimensions."""
    whole = simulated.comm_size or 0
    if simulated.type != COLLECTIVE or simulated.comm_type not in MODELLED.values():
        return whole if simulated.type == SEND else 0
    world = math.prod(logical)
    members = len(groups.get(simulated.pg_name or "", ())) or world
    first = logical[0] if members == world else members
    return whole * (members if simulated.comm_type == ALL_GATHER else 1) // max(1, first) // chunks
