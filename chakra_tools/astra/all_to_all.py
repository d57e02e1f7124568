"""Lower all-to-all to sends and receives, which keeps the hot spots that one mean size would hide."""

from __future__ import annotations

import msgspec

from chakra_tools.astra.agreement import Agreement, agree_on_transfers
from chakra_tools.astra.lowering import lower
from chakra_tools.model.comm import CommOp
from chakra_tools.model.kinds import ALL_TO_ALL_CHANNEL, COMPUTE, MARK, ORDER
from chakra_tools.model.node import Node
from chakra_tools.ranks.matching import Match

Expansions = dict[int, dict[int, list[Node]]]  # by rank and id: the transfers that go before that node


def lower_to_transfers(nodes: dict[int, list[Node]], agreement: Agreement, last_ids: dict[int, int]) -> Expansions:
    """Put sends and receives before each all-to-all's node. That node stays, with no length, for its followers."""
    by_id = {(rank, node.id): node for rank, rank_nodes in nodes.items() for node in rank_nodes}
    expansions: Expansions = {rank: {} for rank in nodes}
    last_ids = dict(last_ids)
    not_lowered = []
    transfers = []
    for match in agreement.matches.collectives:
        first = next(iter(match.values()))
        routes = _routes(match, agreement.members[first.group]) if first.kind == "all_to_all" else []
        if not routes:
            not_lowered.append(match)
            continue
        for source, destination, size in routes:
            pair = {}
            for rank, kind, peer in ((source, "send", destination), (destination, "recv", source)):
                last_ids[rank] += 1
                pair[rank] = _transfer(match[rank], last_ids[rank], kind, peer, size)
                all_to_all = by_id[rank, match[rank].node]
                expansions[rank].setdefault(all_to_all.id, []).append(_node_of(pair[rank], all_to_all))
            transfers.append(pair)
        for rank, comm in match.items():
            _become_end(by_id[rank, comm.node], expansions[rank].setdefault(comm.node, []))
    agree_on_transfers(transfers)
    agreement.matches.collectives = not_lowered
    agreement.matches.transfers += transfers
    return expansions


def _routes(match: Match, ranks: tuple[int, ...]) -> list[tuple[int, int, int]]:
    routes = []
    for source, comm in match.items():
        sizes = comm.in_splits if len(comm.in_splits) == len(ranks) else [comm.bytes // len(ranks)] * len(ranks)
        routes += [
            (source, destination, size)
            for destination, size in zip(ranks, sizes, strict=True)
            if size and destination != source
        ]
    return routes


def _transfer(all_to_all: CommOp, node_id: int, kind: str, peer: int, size: int) -> CommOp:
    comm = CommOp(kind, size, all_to_all.group, peer=peer, channel=ALL_TO_ALL_CHANNEL, node=node_id, is_mark=True)
    comm.issued_by = all_to_all.issued_by
    comm.awaited_by = all_to_all.awaited_by
    lower(comm, "", 2)
    return comm


def _node_of(comm: CommOp, all_to_all: Node) -> Node:
    edges = tuple(edge for edge in all_to_all.edges if edge.kind != ORDER)
    name = f"[{comm.kind}]"
    kind = comm.simulated.type
    return msgspec.structs.replace(
        all_to_all, id=comm.node, name=name, role=MARK, duration=0, edges=edges, type=kind, comm=comm
    )


def _become_end(node: Node, transfers: list[Node]) -> None:
    node.edges = tuple(edge for edge in node.edges if edge.kind != ORDER)
    if transfers:
        carrier = transfers[0]
        carrier.name = node.name
        carrier.role = node.role
        carrier.duration = node.duration
        for transfer in transfers:
            assert transfer.comm is not None
            transfer.comm.batch = carrier.id
        node.name = "[all_to_all end]"
        node.role = MARK
        node.start = node.end
        node.after = tuple(transfer.id for transfer in transfers)
        node.edges = ()
        node.duration = 0
        node.inclusive = 0
        node.exclusive = 0
    node.type = COMPUTE
    node.comm = None
    node.num_ops = 1
    node.tensor_size = 1
