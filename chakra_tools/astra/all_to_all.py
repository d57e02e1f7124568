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
    """Each all-to-all's node stays, with no length, after its transfers: what followed it still does."""
    by_id = {(rank, node.id): node for rank, own in nodes.items() for node in own}
    expansions: Expansions = {rank: {} for rank in nodes}
    last_ids, kept, transfers = dict(last_ids), [], []
    for match in agreement.matches.collectives:
        first = next(iter(match.values()))
        routes = _routes(match, agreement.members[first.group]) if first.kind == "all_to_all" else []
        if not routes:
            kept.append(match)
            continue
        for source, destination, size in routes:
            pair = {}
            for rank, kind, peer in ((source, "send", destination), (destination, "recv", source)):
                last_ids[rank] += 1
                pair[rank] = _transfer(match[rank], last_ids[rank], kind, peer, size)
                whole = by_id[rank, match[rank].node]
                expansions[rank].setdefault(whole.id, []).append(_node_of(pair[rank], whole))
            transfers.append(pair)
        for rank, comm in match.items():
            _become_end(by_id[rank, comm.node], expansions[rank].setdefault(comm.node, []))
    agree_on_transfers(transfers)
    agreement.matches.collectives = kept
    agreement.matches.transfers += transfers
    return expansions


def _routes(match: Match, ranks: tuple[int, ...]) -> list[tuple[int, int, int]]:
    routes = []
    for source, comm in match.items():
        sizes = comm.in_splits if len(comm.in_splits) == len(ranks) else [comm.bytes // len(ranks)] * len(ranks)
        routes += [(source, to, size) for to, size in zip(ranks, sizes, strict=True) if size and to != source]
    return routes


def _transfer(whole: CommOp, node_id: int, kind: str, peer: int, size: int) -> CommOp:
    comm = CommOp(kind, size, whole.group, peer=peer, channel=ALL_TO_ALL_CHANNEL, node=node_id, is_mark=True)
    comm.issued_by, comm.awaited_by = whole.issued_by, whole.awaited_by
    lower(comm, "", 2)
    return comm


def _node_of(comm: CommOp, whole: Node) -> Node:
    edges = tuple(edge for edge in whole.edges if edge.kind != ORDER)
    name, kind = f"[{comm.kind}]", comm.simulated.type
    return msgspec.structs.replace(
        whole, id=comm.node, name=name, role=MARK, duration=0, edges=edges, type=kind, comm=comm
    )


def _become_end(node: Node, transfers: list[Node]) -> None:
    node.edges = tuple(edge for edge in node.edges if edge.kind != ORDER)
    if transfers:
        carrier = transfers[0]
        carrier.name, carrier.role, carrier.duration = node.name, node.role, node.duration
        for transfer in transfers:
            assert transfer.comm is not None
            transfer.comm.batch = carrier.id
        node.name, node.role, node.start = "[all_to_all end]", MARK, node.end
        node.after, node.edges = tuple(transfer.id for transfer in transfers), ()
        node.duration = node.inclusive = node.exclusive = 0
    node.type, node.comm, node.num_ops, node.tensor_size = COMPUTE, None, 1, 1
