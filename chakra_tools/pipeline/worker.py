"""Convert one rank to a file, and keep only its communication in memory."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import msgspec

from chakra_tools.convert.converter import convert
from chakra_tools.errors import ChakraError
from chakra_tools.files import WriteError, atomic_write
from chakra_tools.formats.byte_stream import ReadOptions
from chakra_tools.formats.node_bytes import encode_payloads
from chakra_tools.formats.writer import encode_metadata, encoded_chunks
from chakra_tools.link.linker import link_files
from chakra_tools.memory import collector_paused
from chakra_tools.model.info import Info
from chakra_tools.model.node import Graph, Node
from chakra_tools.model.node_order import earliest_ends
from chakra_tools.model.rank_columns import columns_of


@dataclass(frozen=True)
class Task:
    rank: int
    kineto: str
    host: str | None
    step: int | None
    options: ReadOptions
    output: str
    comm_kernels: str | None = None

    @property
    def columns(self) -> str:
        return f"{self.output}.columns"


class _BareNode(Node, array_like=True):
    payload: None = None


class Entry(msgspec.Struct, array_like=True, gc=False):
    """A communication node as its rank alone sees it, and where its bytes lie in the rank's file."""

    offset: int
    length: int
    payload: tuple[int, int]  # the place and length, within those bytes, of what the step across ranks never reads
    micros: int
    replayed: tuple[int, int]  # its start and end in the rank's own replay
    node: _BareNode

    def copy_of_node(self) -> Node:
        return msgspec.structs.replace(self.node, comm=self.node.comm and self.node.comm.copy())


class Summary(msgspec.Struct):
    info: Info
    nodes: int
    simulated: int
    body: int  # where the nodes start in the file
    entries: list[Entry]


class Unwritten(str):
    """The message of a failure that is the disk's, not the rank's."""


def convert_rank(task: Task) -> Summary | str:
    """A failure comes back as its message, since it must not stop the other ranks."""
    try:
        with collector_paused():
            return _convert(task)
    except WriteError as error:
        return Unwritten(error)
    except ChakraError as error:
        return str(error)
    except MemoryError:
        return f"Out of memory while converting {task.kineto}.\nLower --jobs, or pick one step with --step."


def _convert(task: Task) -> Summary:
    trace = link_files(task.kineto, task.host, task.step, task.options)
    trace.placement.rank = task.rank
    graph = convert(trace, comm_kernels=task.comm_kernels)
    del trace
    ends = earliest_ends(graph.nodes)
    metadata = encode_metadata(graph.info)
    summary = Summary(graph.info, len(graph.nodes), max(ends.values()), len(metadata), [])
    with atomic_write(task.columns) as stream:
        stream.write(msgspec.msgpack.encode(columns_of(graph)))
    with atomic_write(task.output) as stream:
        offset = stream.write(metadata)
        for nodes, micros, frames in encoded_chunks(graph, ends):
            places = [place for place, node in enumerate(nodes) if node.comm]
            offsets = list(accumulate(map(len, frames), initial=offset)) if places else []
            for place, payload in zip(places, encode_payloads(nodes[place].payload for place in places), strict=True):
                entry = Entry(
                    offset=offsets[place],
                    length=len(frames[place]),
                    payload=(frames[place].rindex(payload), len(payload)),
                    micros=micros[place],
                    replayed=_replayed_span(graph, nodes[place], ends),
                    node=msgspec.structs.replace(_BareNode(**msgspec.structs.asdict(nodes[place])), payload=None),
                )
                summary.entries.append(entry)
            offset += stream.write(b"".join(frames))
    return summary


def _replayed_span(graph: Graph, node: Node, ends: dict[int, int]) -> tuple[int, int]:
    timed = graph.nodes[node.comm.batch - 1] if node.comm and node.comm.batch else node
    return ends[timed.id] - timed.duration, ends[timed.id]
