"""What makes ASTRA-sim abort, hang or skip nodes within one rank."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from chakra_tools.astra.lowering import MIN_BYTES, MODELLED, TAG_LIMIT
from chakra_tools.astra.slots import order_edges
from chakra_tools.model import kinds
from chakra_tools.model.comm import SimulatedComm
from chakra_tools.model.finding import Finding, about
from chakra_tools.model.job import Graphs
from chakra_tools.model.kinds import COLLECTIVE, NO_ROW, RECV, SEND, collective_name
from chakra_tools.model.tables import is_any_of, positions_in

Fault = tuple[str, str]  # its code and its text
_RUNNABLE = {*MODELLED.values(), kinds.BROADCAST}
_REQUIRED = {
    COLLECTIVE: ("comm_type", "comm_size"),
    SEND: ("comm_dst", "comm_size", "comm_tag"),
    RECV: ("comm_src", "comm_size", "comm_tag"),
}


def about_row(graphs: Graphs, row: int, code: str, text: str) -> Finding:
    nodes = graphs.nodes
    return about(
        graphs.ranks[nodes.lanes.rank_index[nodes.lane[row]]], nodes.id_of(row), nodes.name_of(row), code, text
    )


def valid_group_name(name: str | None) -> bool:
    return not name or (bool(re.fullmatch(r"[0-9]{1,10}", name)) and int(name) < 1 << 31)


def rank_faults(graphs: Graphs) -> list[Finding]:
    by_row = [*_type_faults(graphs), *_call_faults(graphs), *_open_ends(graphs)]
    findings = [
        *graphs.defects,
        *(about_row(graphs, row, *fault) for row, fault in sorted(by_row, key=lambda row_and_fault: row_and_fault[0])),
    ]
    return sorted(findings, key=lambda finding: finding.rank or 0)


def _type_faults(graphs: Graphs) -> Iterator[tuple[int, Fault]]:
    types = graphs.nodes.type
    costs = graphs.costs
    for row in np.flatnonzero(types == kinds.METADATA).tolist():
        yield row, ("metadata_node", "is a METADATA_NODE, on which ASTRA-sim aborts")
    for row in np.flatnonzero((types == kinds.INVALID) | (types > kinds.CHECKPOINT)).tolist():
        yield row, ("invalid_node", "is an INVALID_NODE or of an unknown type, behind which ASTRA-sim stalls")
    memory = np.flatnonzero(is_any_of(types, kinds.MEM_LOAD, kinds.MEM_STORE))
    for row in memory[positions_in(costs.node[costs.bytes >= 0], memory) == NO_ROW].tolist():
        yield row, ("missing_attribute", "is a memory node with no tensor_size")


def _call_faults(graphs: Graphs) -> Iterator[tuple[int, Fault]]:
    rows = graphs.comm_ops.node
    nodes = graphs.nodes
    columns = (column.tolist() for column in (rows, nodes.rank_index(rows), nodes.on_host[rows]))
    for comm, row, index, on_host in zip(graphs.comm_ops.records, *columns, strict=True):
        simulated = comm.simulated
        if simulated.type not in _REQUIRED:
            continue
        if on_host:
            yield row, ("comm_on_host", "communicates but is marked is_cpu_op, on which ASTRA-sim throws")
        for name in _REQUIRED[simulated.type]:
            if getattr(simulated, name) is None:
                yield row, ("missing_attribute", f"has no integer {name}")
        for fault in (
            _collective_faults(simulated)
            if simulated.type == COLLECTIVE
            else _transfer_faults(graphs.ranks[index], simulated)
        ):
            yield row, fault


def _collective_faults(simulated: SimulatedComm) -> Iterator[Fault]:
    if simulated.comm_type is not None and simulated.comm_type not in _RUNNABLE:
        yield "unsupported_collective", f"is a {collective_name(simulated.comm_type)}, on which ASTRA-sim throws"
    if simulated.comm_size is not None and simulated.comm_size < MIN_BYTES:
        yield "too_small", f"has {simulated.comm_size} bytes; ASTRA-sim hangs on a collective of under {MIN_BYTES}"
    if not valid_group_name(simulated.pg_name):
        yield "bad_group_name", f"has the pg_name {simulated.pg_name!r}; ASTRA-sim needs a 32-bit number as a string"


def _transfer_faults(rank: int, simulated: SimulatedComm) -> Iterator[Fault]:
    if simulated.comm_size is not None and simulated.comm_size <= 0:
        yield "too_small", "is an empty transfer, on which ASTRA-sim aborts"
    if not 0 <= (simulated.comm_tag or 0) < TAG_LIMIT:
        yield "bad_tag", f"has the tag {simulated.comm_tag}; ASTRA-sim needs one under {TAG_LIMIT:,}"
    if (simulated.comm_src if simulated.type == SEND else simulated.comm_dst) not in (None, rank):
        yield "wrong_end", "names another rank as its own end, on which ASTRA-sim throws"


def _open_ends(graphs: Graphs) -> Iterator[tuple[int, Fault]]:
    nodes = graphs.nodes
    unfollowed = is_any_of(nodes.type, SEND, RECV)
    if not unfollowed.any():
        return
    for sources in (graphs.edges.source, nodes.parent, order_edges(graphs)[0]):
        unfollowed[sources[sources != NO_ROW]] = False
    with_a_host = set(nodes.lanes.rank_index[nodes.lanes.on_host].tolist())
    rows = np.flatnonzero(unfollowed)
    for row, index in zip(rows.tolist(), nodes.rank_index(rows).tolist(), strict=True):
        if index in with_a_host:
            yield row, ("ends_on_transfer", "is followed by nothing; ASTRA-sim aborts if a rank ends on it")
