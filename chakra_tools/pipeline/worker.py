"""What a worker does for one rank. A conversion has two rounds, with the ranks' agreement between them.

In the first round a worker converts the rank, leaves its columns in a staging folder, and returns only its
communication. In the second it writes the .et file from those columns, with the communication that was agreed on.
"""

from __future__ import annotations

import contextlib
import os
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

import msgspec

from chakra_tools.convert.converter import convert
from chakra_tools.errors import ChakraError
from chakra_tools.files import WriteError
from chakra_tools.formats.byte_stream import ReadOptions
from chakra_tools.formats.column_file import pack_columns
from chakra_tools.formats.node_bytes import NodeTimes
from chakra_tools.formats.payloads import encode_in_chunks, encode_payloads
from chakra_tools.formats.writer import node_times_of, write_columns
from chakra_tools.link.linker import link
from chakra_tools.model.info import Info
from chakra_tools.model.node import Graph, Node, comm_ops_of
from chakra_tools.model.rank_columns import RankColumns, columns_of
from chakra_tools.notes import Notes
from chakra_tools.traces.host import read_host_trace
from chakra_tools.traces.kineto import KinetoTrace, read_kineto_trace

if TYPE_CHECKING:
    from chakra_tools.traces.nsight.processes import RankInExport


@dataclass(frozen=True)
class Task:
    """The first round."""

    rank: int
    kineto: str
    host: str | None
    step: int | None
    options: ReadOptions
    output: str  # in the staging folder
    comm_kernels: str | None = None
    in_export: RankInExport | None = None  # where `kineto` is an export of Nsight's

    def run(self) -> Summary:
        graph = _convert(self)
        columns = columns_of(graph)
        times = node_times_of(graph)
        with _creating(self.output, shown_as=self.output) as stream:
            _dump(stream, columns.blocks)
            _dump(stream, [array("q", column).tobytes() for column in times])
            for chunk in encode_in_chunks(node.payload for node in graph.nodes):
                _dump(stream, chunk)
        comm_nodes = [_comm_node(graph, row, times) for row in columns.column("comm_node")]
        return Summary(graph.info, len(graph.nodes), max(times.replayed_end), comm_nodes)


@dataclass(frozen=True)
class WriteTask:
    """The second round. It leaves the rank's final columns in the staging folder, for the column file."""

    conversion: Task
    info: Info
    comm_nodes: list[Node]  # as agreed on, without their payloads
    inserted: dict[int, list[Node]]  # by id: the sends and receives that go before an all-to-all's node
    output: str  # a hidden file, which the parent renames
    final_path: str

    def run(self) -> None:
        staged_path = self.conversion.output
        if os.path.exists(staged_path) and not self.inserted:
            with open(staged_path, "rb") as staged:
                columns = self._write_staged(staged)
        else:  # the rank has other nodes now, or it was reused and the other ranks have changed its graph
            columns = self._convert_and_write()
        with _creating(staged_path, shown_as=self.final_path) as stream:
            _dump(stream, pack_columns(columns))

    def _write_staged(self, staged: BinaryIO) -> RankColumns:
        items = load_staged(staged)
        columns = RankColumns(self.info, comm_ops_of(self.comm_nodes), blocks=next(items))
        times = NodeTimes(*(array("q", column) for column in next(items)))
        self._write(columns, times, (payload for chunk in items for payload in chunk))
        return columns

    def _convert_and_write(self) -> RankColumns:
        converted = _convert(self.conversion).nodes
        agreed = {node.id: node for node in self.comm_nodes}
        if [node.id for node in converted if node.comm] != list(agreed):
            raise ChakraError(f"{self.conversion.kineto} changed during the conversion.", "Convert it again.")
        nodes: list[Node] = []
        for node in converted:
            if node.id in agreed:
                nodes += self.inserted.get(node.id, ())
                node = msgspec.structs.replace(agreed[node.id], payload=node.payload)
            nodes.append(node)
        graph = Graph(self.info, nodes)
        columns = columns_of(graph)
        self._write(columns, node_times_of(graph), encode_payloads(node.payload for node in nodes))
        return columns

    def _write(self, columns: RankColumns, times: NodeTimes, payloads: Iterable[bytes]) -> None:
        with _creating(self.output, shown_as=self.final_path) as stream:
            write_columns(stream, columns, times, payloads)


class _NodeWithoutPayload(Node, array_like=True):
    payload: None = None


class CommNode(msgspec.Struct, array_like=True, gc=False):
    """A communication node, as its rank sees it before the agreement."""

    node: _NodeWithoutPayload
    replayed: tuple[int, int]  # its start and end in a replay of the rank alone

    def copy_of_node(self) -> Node:
        return msgspec.structs.replace(self.node, comm=self.node.comm and self.node.comm.copy())


class Summary(msgspec.Struct):
    """All that the parent keeps of a rank."""

    info: Info
    node_count: int
    replayed_ns: int  # in a replay of the rank alone
    comm_nodes: list[CommNode]


def _convert(task: Task) -> Graph:
    notes = Notes()
    host = None if task.host is None else read_host_trace(task.host, task.options, notes)
    trace = link(_read_times(task, notes), host, task.step, notes)
    del host
    trace.placement.rank = task.rank
    return convert(trace, comm_kernels=task.comm_kernels)


def _read_times(task: Task, notes: Notes) -> KinetoTrace:
    if task.in_export is None:
        return read_kineto_trace(task.kineto, task.options, notes)
    from chakra_tools.traces.nsight.reader import read_export

    return read_export(task.kineto, task.in_export, task.options, notes)


def _comm_node(graph: Graph, row: int, times: NodeTimes) -> CommNode:
    node = graph.nodes[row]
    # The transfers of a batch all have the time of the node that carries their kernel.
    timed_row = node.comm.batch - 1 if node.comm and node.comm.batch else row
    end = times.replayed_end[timed_row]
    start = end - graph.nodes[timed_row].duration
    without_payload = _NodeWithoutPayload(*msgspec.structs.astuple(node))
    without_payload.payload = None
    return CommNode(without_payload, (start, end))


@contextlib.contextmanager
def _creating(path: str, shown_as: str) -> Iterator[BinaryIO]:
    try:
        with open(path, "wb") as stream:
            yield stream
    except OSError as error:
        raise WriteError(shown_as, error) from error


def _dump(stream: BinaryIO, item: object) -> None:
    data = msgspec.msgpack.encode(item)
    stream.write(len(data).to_bytes(8, "little"))
    stream.write(data)


def load_staged(stream: BinaryIO) -> Iterator[Any]:
    """Yield the items of a staged file one at a time, so that a large rank's payloads never fill the memory."""
    while length := stream.read(8):
        yield msgspec.msgpack.decode(stream.read(int.from_bytes(length, "little")))
