"""Make graphs whose ranks are copies of other ranks. Their comm ops still name the original groups."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.model.tables import Array, CommOps, Costs, Edges, Lanes, Nodes


class _TableCopy:
    """Copies the rows of one table, in which each rank's rows are together. `first` has each rank's first row."""

    def __init__(self, first: Array, originals: Array) -> None:
        self.parts = [slice(first[index], first[index + 1]) for index in originals.tolist()]
        self.sizes = np.diff(first)[originals]
        self.first = np.concatenate([[0], np.cumsum(self.sizes)]).astype(np.int32)
        self.shift = self.first[:-1] - first[originals].astype(np.int32)

    def values(self, column: Array) -> Array:
        return np.concatenate([column[part] for part in self.parts])

    def rows(self, column: Array, of_table: _TableCopy) -> Array:
        """Copy a column that holds rows of a table, and make it hold the rows of their copies."""
        old_rows = self.values(column)
        return np.where(old_rows == NO_ROW, old_rows, old_rows + np.repeat(of_table.shift, self.sizes))


def copy_ranks(graphs: Graphs, originals: Array) -> Graphs:
    """`originals` has, for each new rank, the index of the rank that it copies."""

    def copy_of_table(node_column: Array) -> _TableCopy:
        return _TableCopy(np.searchsorted(node_column, graphs.nodes.first), originals)

    nodes = _TableCopy(graphs.nodes.first, originals)
    edges = copy_of_table(graphs.edges.target)
    comm_ops = copy_of_table(graphs.comm_ops.node)
    costs = copy_of_table(graphs.costs.node)
    indexes = originals.tolist()
    return replace(
        graphs,
        ranks=tuple(range(len(indexes))),
        infos=tuple(graphs.infos[index].copy() for index in indexes),
        sources=tuple(graphs.sources[index] for index in indexes),
        nodes=_copy_nodes(graphs.nodes, nodes, originals),
        edges=Edges(
            target=edges.rows(graphs.edges.target, nodes),
            source=edges.rows(graphs.edges.source, nodes),
            kind=edges.values(graphs.edges.kind),
            inferred=edges.values(graphs.edges.inferred),
        ),
        comm_ops=CommOps(
            records=tuple(comm.copy() for part in comm_ops.parts for comm in graphs.comm_ops.records[part]),
            node=comm_ops.rows(graphs.comm_ops.node, nodes),
            issuer=comm_ops.rows(graphs.comm_ops.issuer, nodes),
            waiter=comm_ops.rows(graphs.comm_ops.waiter, nodes),
            carrier=comm_ops.rows(graphs.comm_ops.carrier, nodes),
        ),
        costs=Costs(
            kernels=graphs.costs.kernels,
            node=costs.rows(graphs.costs.node, nodes),
            kernel=costs.values(graphs.costs.kernel),
            flops=costs.values(graphs.costs.flops),
            bytes=costs.values(graphs.costs.bytes),
        ),
    )


def _copy_nodes(old: Nodes, nodes: _TableCopy, originals: Array) -> Nodes:
    lanes = _TableCopy(np.searchsorted(old.lanes.rank_index, np.arange(len(old.first))), originals)
    rank_index = np.repeat(np.arange(len(originals), dtype=np.int32), lanes.sizes)
    plain = ("name", "role", "type", "operator", "start", "length", "duration")
    return Nodes(
        first=nodes.first,
        ids=tuple(old.ids[index] for index in originals.tolist()),
        names=old.names,
        lanes=Lanes(rank_index, *map(lanes.values, (old.lanes.on_host, old.lanes.device, old.lanes.number))),
        lane=nodes.rows(old.lane, lanes),
        parent=nodes.rows(old.parent, nodes),
        **{name: nodes.values(getattr(old, name)) for name in plain},
    )
