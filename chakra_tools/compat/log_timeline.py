"""A simulator's log as a Chrome trace, with a track for each kind of node."""

from __future__ import annotations

from chakra_tools.astra.log import LoggedNode, read_log
from chakra_tools.errors import ChakraError
from chakra_tools.files import PathLike
from chakra_tools.model import kinds
from chakra_tools.notes import Notes
from chakra_tools.render.chrome_trace import write_chrome_trace

# The tracks' numbers.
_LOCAL_MEMORY = 1
_REMOTE_MEMORY = 2
_COMPUTE = 3
_COMMUNICATION = 4


def _track(node: LoggedNode) -> int:
    """Old logs have no types, only telling names."""
    if node.type in (kinds.MEM_LOAD, kinds.MEM_STORE) or node.name.startswith(("MEM_LOAD_NODE", "MEM_STORE_NODE")):
        return _LOCAL_MEMORY if "LOCAL_MEMORY" in node.name else _REMOTE_MEMORY
    return _COMMUNICATION if node.type in kinds.COMM_TYPES or (node.type is None and "COMM_" in node.name) else _COMPUTE


def convert_log(log: PathLike, output: PathLike, ranks: int, megahertz: float, notes: Notes) -> int:
    nodes = read_log(log, notes)
    if (highest := max(node.rank for node in nodes)) >= ranks:
        raise ChakraError(f"{log} has rank {highest}, and --num_npus is {ranks}.", f"Give at least {highest + 1}.")
    events = (
        {
            "pid": node.rank,
            "tid": _track(node),
            "ts": node.start / megahertz,
            "dur": (node.end - node.start) / megahertz,
            "ph": "X",
            "name": node.name,
            "args": {"ms": (node.end - node.start) / megahertz / 1000},
        }
        for node in nodes
    )
    return write_chrome_trace(events, output, {"chakra_tools": "timeline", "meta_cpu_count": ranks})
