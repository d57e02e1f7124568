"""Graphs whose ranks are copies of others'. Their calls still name the old groups."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import NO_ROW
from chakra_tools.model.tables import Array, CommOps, Costs, Edges, Lanes, Nodes


class _Copier:
    """Copies the rows of one table, in which each rank's rows stand together."""

    def __init__(self, first: Array, copied: Array) -> None:
        self.parts = [slice(first[index], first[index + 1]) for index in copied.tolist()]
        self.sizes = np.diff(first)[copied]
        self.first = np.concatenate([[0], np.cumsum(self.sizes)]).astype(np.int32)
        self.shift = self.first[:-1] - first[copied].astype(np.int32)

    def values(self, column: Array) -> Array:
        return np.concatenate([column[part] for part in self.parts])

    def rows(self, column: Array, of: _Copier) -> Array:
        """For a column that names rows of a table."""
        old = self.values(column)
        return np.where(old == NO_ROW, old, old + np.repeat(of.shift, self.sizes))


def copy_ranks(job: Graphs, copied: Array) -> Graphs:
    """`copied` has a rank index for each new rank."""

    def copier(rows: Array) -> _Copier:
        return _Copier(np.searchsorted(rows, job.nodes.first), copied)

    nodes, edges, comm_ops = _Copier(job.nodes.first, copied), copier(job.edges.target), copier(job.comm_ops.node)
    costs, indexes = copier(job.costs.node), copied.tolist()
    return replace(
        job,
        ranks=tuple(range(len(indexes))),
        infos=tuple(job.infos[index].copy() for index in indexes),
        sources=tuple(job.sources[index] for index in indexes),
        nodes=_nodes(job.nodes, nodes, copied),
        edges=Edges(
            target=edges.rows(job.edges.target, nodes),
            source=edges.rows(job.edges.source, nodes),
            kind=edges.values(job.edges.kind),
            inferred=edges.values(job.edges.inferred),
        ),
        comm_ops=CommOps(
            tuple(comm.copy() for part in comm_ops.parts for comm in job.comm_ops.records[part]),
            *(
                comm_ops.rows(rows, nodes)
                for rows in (job.comm_ops.node, job.comm_ops.issuer, job.comm_ops.waiter, job.comm_ops.carrier)
            ),
        ),
        costs=Costs(
            job.costs.kernels,
            costs.rows(job.costs.node, nodes),
            *map(costs.values, (job.costs.kernel, job.costs.flops, job.costs.bytes)),
        ),
    )


def _nodes(old: Nodes, nodes: _Copier, copied: Array) -> Nodes:
    lanes = _Copier(np.searchsorted(old.lanes.rank_index, np.arange(len(old.first))), copied)
    rank_index = np.repeat(np.arange(len(copied), dtype=np.int32), lanes.sizes)
    plain = ("name", "role", "type", "operator", "start", "length", "duration")
    return Nodes(
        first=nodes.first,
        ids=tuple(old.ids[index] for index in copied.tolist()),
        names=old.names,
        lanes=Lanes(rank_index, *map(lanes.values, (old.lanes.on_host, old.lanes.device, old.lanes.number))),
        lane=nodes.rows(old.lane, lanes),
        parent=nodes.rows(old.parent, nodes),
        **{name: nodes.values(getattr(old, name)) for name in plain},
    )
