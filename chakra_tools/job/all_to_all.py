"""Lower all-to-all to sends and receives, which keeps the hot spots that one mean size would hide."""

from __future__ import annotations

import msgspec

from chakra_tools.graph.lowering import lower
from chakra_tools.graph.model import COMPUTE, MARK, ORDER, Comm, Node
from chakra_tools.job.agreement import Agreement, agree_on_transfers
from chakra_tools.job.matching import Party
from chakra_tools.job.view import JobView, comm_of

CHANNEL = 1 << 30  # no caller's tag, so these transfers match only each other
Expansions = dict[int, dict[int, list[Node]]]  # by rank and id: the transfers that go before that node


def lower_to_transfers(view: JobView, agreement: Agreement, last_ids: dict[int, int]) -> Expansions:
    """Each all-to-all's node stays, with no length, after its transfers: what followed it still does."""
    expansions: Expansions = {rank: {} for rank in view}
    last_ids, kept, transfers = dict(last_ids), [], []
    for party in agreement.matches.collectives:
        first = comm_of(next(iter(party.values())))
        routes = _routes(party, agreement.members[first.group]) if first.kind == "all_to_all" else []
        if not routes:
            kept.append(party)
            continue
        for source, destination, size in routes:
            pair = {}
            for rank, kind, peer in ((source, "send", destination), (destination, "recv", source)):
                last_ids[rank] += 1
                pair[rank] = _transfer(party[rank], last_ids[rank], kind, peer, size)
                expansions[rank].setdefault(party[rank].id, []).append(pair[rank])
            transfers.append(pair)
        for rank, node in party.items():
            _become_end(node, expansions[rank].setdefault(node.id, []))
    agree_on_transfers(transfers)
    agreement.matches.collectives = kept
    agreement.matches.transfers += transfers
    return expansions


def _routes(party: Party, ranks: tuple[int, ...]) -> list[tuple[int, int, int]]:
    routes = []
    for source, node in party.items():
        comm = comm_of(node)
        sizes = comm.in_splits if len(comm.in_splits) == len(ranks) else [comm.bytes // len(ranks)] * len(ranks)
        routes += [(source, to, size) for to, size in zip(ranks, sizes, strict=True) if size and to != source]
    return routes


def _transfer(whole: Node, node_id: int, kind: str, peer: int, size: int) -> Node:
    called = comm_of(whole)
    comm = Comm(kind, size, called.group, peer=peer, channel=CHANNEL, call=called.call, wait=called.wait)
    edges = tuple(edge for edge in whole.edges if edge.kind != ORDER)
    node = msgspec.structs.replace(whole, id=node_id, name=f"[{kind}]", role=MARK, duration=0, edges=edges, comm=comm)
    lower(node, "", 2)
    return node


def _become_end(node: Node, transfers: list[Node]) -> None:
    node.edges = tuple(edge for edge in node.edges if edge.kind != ORDER)
    if transfers:
        carrier = transfers[0]
        carrier.name, carrier.role, carrier.duration = node.name, node.role, node.duration
        for transfer in transfers:
            comm_of(transfer).batch = carrier.id
        node.name, node.role, node.start = "[all_to_all end]", MARK, node.end
        node.after, node.edges = tuple(transfer.id for transfer in transfers), ()
        node.duration = node.inclusive = node.exclusive = 0
    node.type, node.comm, node.num_ops, node.tensor_size = COMPUTE, None, 1, 1
