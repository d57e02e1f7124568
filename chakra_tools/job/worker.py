"""Convert one rank to a file, and keep only its communication in memory."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import msgspec

from chakra_tools.convert.converter import convert
from chakra_tools.errors import ChakraError
from chakra_tools.files import whole_file
from chakra_tools.graph.model import Comm, Edge, Info, Node
from chakra_tools.graph.node_bytes import encode_payloads
from chakra_tools.graph.timing import earliest_ends
from chakra_tools.graph.writer import encode_metadata, encoded_chunks
from chakra_tools.link.linker import link_files
from chakra_tools.memory import collector_paused
from chakra_tools.traces.source import ReadOptions


@dataclass(frozen=True)
class Task:
    rank: int
    kineto: str
    host: str | None
    step: int | None
    options: ReadOptions
    output: str


class Entry(msgspec.Struct, array_like=True, gc=False):
    """A communication node as its rank alone sees it, and where its bytes lie in the rank's file."""

    offset: int
    length: int
    payload: tuple[int, int]  # the place and length, within those bytes, of what the step across ranks never reads
    micros: int
    replayed: tuple[int, int]  # its start and end in the rank's own replay
    fields: tuple[int, str, str, bool, int, int, int, int, int, tuple[int, ...], tuple[int, ...], tuple[Edge, ...]]
    type: int
    device: int
    comm: Comm
    cost: int | None

    def node(self) -> Node:
        comm = msgspec.structs.replace(self.comm)
        return Node(*self.fields, None, self.type, self.device, comm, self.cost, self.cost)


class Summary(msgspec.Struct):
    info: Info
    nodes: int
    simulated: int
    body: int  # where the nodes start in the file
    entries: list[Entry]


def convert_rank(task: Task) -> Summary | str:
    """A failure comes back as its message, since it must not stop the other ranks."""
    try:
        with collector_paused():
            return _convert(task)
    except ChakraError as error:
        return str(error)
    except MemoryError:
        return f"Out of memory while converting {task.kineto}.\nLower --jobs, or pick one step with --step."


def _convert(task: Task) -> Summary:
    trace = link_files(task.kineto, task.host, task.step, task.options)
    trace.placement.rank = task.rank
    graph = convert(trace)
    del trace
    ends = earliest_ends(graph.nodes)
    metadata = encode_metadata(graph.info)
    summary = Summary(graph.info, len(graph.nodes), max(ends.values()), len(metadata), [])
    with whole_file(task.output) as stream:
        offset = stream.write(metadata)
        for nodes, micros, frames in encoded_chunks(graph, ends):
            calls = [(place, node, node.comm) for place, node in enumerate(nodes) if node.comm]
            offsets = list(accumulate(map(len, frames), initial=offset)) if calls else []
            for (place, node, comm), payload in zip(calls, encode_payloads(c[1].payload for c in calls), strict=True):
                timed, frame = graph.nodes[comm.batch - 1] if comm.batch else node, frames[place]
                summary.entries.append(
                    Entry(
                        offsets[place], len(frame), (frame.rindex(payload), len(payload)), micros[place],
                        (ends[timed.id] - timed.duration, ends[timed.id]), msgspec.structs.astuple(node)[:12],
                        node.type, node.device, comm, node.num_ops,
                    )
                )  # fmt: skip
            offset += stream.write(b"".join(frames))
    return summary
