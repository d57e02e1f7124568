"""Write a job whole: its graphs, its groups file and its column file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np

from chakra_tools.astra.starter_files import add_starter_files
from chakra_tools.errors import ChakraError
from chakra_tools.files import Batch, PathLike, atomic_batch, guarding
from chakra_tools.formats.column_file import ColumnWriter
from chakra_tools.formats.job_files import add_groups_file, file_state, graph_path, graphs_at, writing_job
from chakra_tools.formats.node_bytes import encode_nodes, encode_payloads
from chakra_tools.formats.reader import read_graph
from chakra_tools.formats.seal import Sealer
from chakra_tools.formats.writer import encode_metadata, encoded_chunks
from chakra_tools.hardware.profiler import Overhead
from chakra_tools.model.comm import CommOp, Groups
from chakra_tools.model.defects import stand_in_order
from chakra_tools.model.info import Info
from chakra_tools.model.job import Graphs, Source
from chakra_tools.model.kinds import NO_ROW, EdgeKind, Role
from chakra_tools.model.node import Edge, Graph, Node, comm_ops_of, update_comm_nodes
from chakra_tools.model.node_order import topological
from chakra_tools.model.rank_columns import Columns, columns_of, columns_of_any, encode_head
from chakra_tools.model.tables import Array, Nodes, is_any_of
from chakra_tools.notes import Note, Notes
from chakra_tools.progress import tracked
from chakra_tools.ranks.view import view_of, world_size
from chakra_tools.text import rank_list

Encoded = tuple[int, list[bytes], Columns]  # a rank, the messages of its .et file, and its columns


@dataclass
class Saved:
    astra_sim_command: str | None  # None for a part of a job, which ASTRA-sim cannot run
    notes: list[Note]


def write_files(files: Mapping[int, Graph], groups: Groups, prefix: PathLike, inputs: list[PathLike]) -> None:
    """Graphs as the codec holds them."""
    encoded = ((rank, _frames(graph)[0], columns_of_any(rank, graph)) for rank, graph in files.items())
    _write(list(files), encoded, groups, prefix, inputs)


def write_graphs(graphs: Graphs, prefix: PathLike, inputs: list[PathLike]) -> Saved:
    """The tables, with what they leave out taken from the files that they were read from; and the starter files."""
    sources, view, saved = [source.path for source in set(graphs.sources)], view_of(graphs), Saved(None, [])

    def add_starters(batch: Batch) -> None:
        notes = Notes()
        command = add_starter_files(batch, prefix, view, graphs.groups, notes)
        if len(view) == world_size(view) > 1:
            saved.astra_sim_command, saved.notes = command, list(notes)

    _write(list(graphs.ranks), _encoded_ranks(graphs), graphs.groups, prefix, [*inputs, *sources], add_starters)
    return saved


def read_source(source: Source) -> Graph:
    if file_state(source.path) != source.state:
        raise ChakraError(f"{source.path} has changed since the job was loaded.", "Load the job again.")
    return read_graph(source.path)


def _write(
    ranks: list[int],
    encoded: Iterator[Encoded],
    groups: Groups,
    prefix: PathLike,
    inputs: list[PathLike],
    add_more: Callable[[Batch], None] = lambda _: None,
) -> None:
    """All files appear together."""
    with guarding(inputs), writing_job(prefix), ColumnWriter(prefix) as cache:
        if strangers := graphs_at(prefix).keys() - set(ranks):
            raise ChakraError(
                f"{prefix} already has ranks {rank_list(strangers)}, which would be taken for part of this job.",
                "Remove those files, or choose another prefix.",
            )
        with atomic_batch() as batch:
            add_groups_file(batch, prefix, groups)
            add_more(batch)
            for rank, frames, columns in encoded:
                with batch.open(graph_path(prefix, rank)) as stream:
                    sealer = Sealer(stream, frames[0], len(frames) - 1)
                    sealer.write(b"".join(frames[1:]))
                    sealer.finish()
                cache.add(rank, columns)
        cache.finish(lambda rank: file_state(graph_path(prefix, rank)))


def _frames(graph: Graph) -> tuple[list[bytes], list[int]]:
    """The metadata and then each node; and each node's whole microseconds."""
    frames, micros = [encode_metadata(graph.info)], []
    for _, own_micros, own_frames in encoded_chunks(graph):
        frames += own_frames
        micros += own_micros
    return frames, micros


class _Template(NamedTuple):
    """An encoded rank. Its replicas differ from it only in their metadata and their calls."""

    frames: list[bytes]
    columns: Columns
    overhead: Overhead
    comm_ops: list[tuple[int, Node, int]]  # the place, the node and the microseconds of each

    def replica(self, info: Info, records: list[CommOp]) -> tuple[list[bytes], Columns]:
        info = msgspec.structs.replace(info, overhead=self.overhead)
        by_id = {record.node: record.copy() for record in records}
        nodes = [msgspec.structs.replace(node, comm=by_id[node.id]) for _, node, _ in self.comm_ops]
        update_comm_nodes(nodes)
        frames = [encode_metadata(info), *self.frames[1:]]
        encoded = encode_nodes(nodes, [micros for _, _, micros in self.comm_ops], info.origin) if nodes else []
        for (place, _, _), frame in zip(self.comm_ops, encoded, strict=True):
            frames[place + 1] = frame
        return frames, self.columns | {"head": encode_head(info, comm_ops_of(nodes))}


def _encoded_ranks(graphs: Graphs) -> Iterator[Encoded]:
    view, read = view_of(graphs), lru_cache(maxsize=1)(read_source)
    known: tuple[object, _Template] | None = None
    for index in tracked(sorted(range(len(graphs.ranks)), key=graphs.sources.__getitem__), "Writing graphs"):
        rank, likeness = graphs.ranks[index], _likeness(graphs, index)
        if known is None or known[0] != likeness:
            known = likeness, _template(_graph_of(graphs, index, read(graphs.sources[index]), view[rank].comm_ops))
        yield rank, *known[1].replica(graphs.infos[index], view[rank].comm_ops)


def _likeness(graphs: Graphs, index: int) -> object:
    nodes, edges, rows = graphs.nodes, graphs.edges, graphs.nodes.by_rank[index]
    own = edges.into(rows)
    columns = [column[rows] for column in (nodes.start, nodes.length, nodes.duration)]
    columns += [nodes.lanes.number[nodes.lane[rows]], edges.kind[own], edges.source[own] - rows.start]
    return graphs.sources[index], graphs.infos[index].origin, [column.tobytes() for column in columns]


def _template(graph: Graph) -> _Template:
    if not stand_in_order(graph.nodes):
        graph.nodes = topological(graph.nodes)
    frames, micros = _frames(graph)
    columns = columns_of(graph)
    places = [place for place, node in enumerate(graph.nodes) if node.comm]
    nodes = [graph.nodes[place] for place in places]
    for node, payload in zip(nodes, encode_payloads(node.payload for node in nodes), strict=True):
        node.payload = payload
    return _Template(
        frames, columns, graph.info.overhead, [(place, graph.nodes[place], micros[place]) for place in places]
    )


def _graph_of(graphs: Graphs, index: int, source: Graph, records: list[CommOp]) -> Graph:
    nodes, rows = graphs.nodes, graphs.nodes.by_rank[index]
    stored, comm_ops = {node.id: node for node in source.nodes}, {record.node: record.copy() for record in records}
    ids, made = nodes.ids[index].tolist(), []
    lanes = nodes.lanes.number[nodes.lane[rows]]
    columns = nodes.start[rows], nodes.length[rows], nodes.duration[rows], lanes, _exclusive(nodes, rows)
    for row, (node_id, *values) in enumerate(
        zip(ids, *(column.tolist() for column in columns), strict=True), rows.start
    ):
        old = stored.get(node_id) or Node(node_id, nodes.name_of(row), Role(nodes.role[row]).name.lower(), on_host=True)
        start, length, duration, lane, own_part = values
        new = {"start": start, "inclusive": length, "exclusive": own_part, "duration": duration, "lane": lane}
        made.append(msgspec.structs.replace(old, after=(), edges=(), comm=comm_ops.get(node_id), **new))
    _add_edges(graphs, rows, made)
    update_comm_nodes(made)
    return Graph(graphs.infos[index].copy(), made)


def _exclusive(nodes: Nodes, rows: slice) -> Array:
    """Each event's length without the operators in it."""
    length, parent = nodes.length[rows], nodes.parent[rows]
    inner = is_any_of(nodes.role[rows], Role.OPERATOR, Role.ANNOTATION) & (parent != NO_ROW)
    within = np.bincount(parent[inner] - rows.start, length[inner], len(length)).astype(np.int64)
    return np.where(length > within, length - within, 0)


def _add_edges(graphs: Graphs, rows: slice, made: list[Node]) -> None:
    edges, own = graphs.edges, graphs.edges.into(rows)
    kept = own.start + np.flatnonzero(edges.kind[own] < int(EdgeKind.CONTROL))
    columns = edges.target[kept] - rows.start, edges.source[kept] - rows.start, edges.kind[kept], edges.inferred[kept]
    names = [kind.name.lower() for kind in EdgeKind]
    plain: dict[int, list[int]] = {}
    for target, source, kind, inferred in zip(*(column.tolist() for column in columns), strict=True):
        if not kind:
            plain.setdefault(target, []).append(made[source].id)
        elif (edge := Edge(made[source].id, names[kind], bool(inferred))) not in made[target].edges:
            made[target].edges += (edge,)
    for target, sources in plain.items():
        made[target].after = tuple(sources)
