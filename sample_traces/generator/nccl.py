"""Communication calls, with the events that PyTorch's NCCL backend leaves."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from sample_traces.generator.machine import COMPUTE_STREAM, Machine, Tensor, Work

ITEM_SIZES = {"c10::BFloat16": 2, "float": 4, "long int": 8}
BYTES_PER_NANOSECOND = 100
LATENCY = 10_000
# The c10d operator, the record's name, and the share of the input that a ring of n moves.
_COLLECTIVES = {
    "all_reduce": ("allreduce_", "allreduce", lambda n: 2 * (n - 1) / n),
    "all_gather": ("_allgather_base_", "_allgather_base", lambda n: n - 1),
    "reduce_scatter": ("_reduce_scatter_base_", "_reduce_scatter_base", lambda n: (n - 1) / n),
    "all_to_all": ("alltoall_base_", "all_to_allv", lambda n: (n - 1) / n),
}


@dataclass(frozen=True)
class Group:
    name: str
    description: str
    ranks: tuple[int, ...]
    stream: int


@dataclass
class Handle:
    group: Group
    sequence: int
    is_transfer: bool
    event: tuple[int, int, list[Work]]


def size_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * ITEM_SIZES[tensor.dtype]


class Network:
    def __init__(self) -> None:
        self.meetings: dict[object, list[Work]] = defaultdict(list)


class Nccl:
    def __init__(self, machine: Machine, network: Network) -> None:
        self.machine = machine
        self.network = network
        self.turns: Counter[object] = Counter()

    def _turn(self, key: object) -> int:
        self.turns[key] += 1
        return self.turns[key]

    def _record(self, name, group, sequence, is_transfer, tensor=None, peer=None, splits=((), ())):
        local = group.ranks.index(self.machine.rank if peer is None else peer)
        comm = {"name": name, "group": group, "sequence": sequence, "is_transfer": is_transfer, "local": local}
        return self.machine.op("record_param_comms", cost=3_000, comm=comm | {"tensor": tensor, "splits": splits})

    def _length(self, moved: float) -> float:
        return (LATENCY + moved / BYTES_PER_NANOSECOND) / self.machine.hardware.network

    def collective(self, kind, group, tensor, on_compute_stream=False, splits=((), ()), heaviest=None) -> Handle | None:
        m = self.machine
        (operator, name, share) = _COLLECTIVES[kind]
        sequence = self._turn(group)
        handle = None
        stream = COMPUTE_STREAM if on_compute_stream else group.stream
        arguments = ([tensor],) if kind == "all_reduce" else (tensor, tensor)
        with m.op(f"c10d::{operator}", *arguments), self._record(name, group, sequence, False, tensor, splits=splits):
            if not on_compute_stream:
                m.wait_event(stream, m.record_event(COMPUTE_STREAM))
            with m.op(f"nccl:{kind}", tensor):
                length = self._length((heaviest or size_of(tensor)) * share(len(group.ranks)))
                work = m.launch("ncclDevKernel_Generic", length, stream, "cudaLaunchKernelExC")
                work.meetings.append((self.network.meetings[group, sequence], len(group.ranks)))
            if not on_compute_stream:
                handle = Handle(group, sequence, False, m.record_event(stream))
        return handle

    def wait(self, handle: Handle | None) -> None:
        if handle is not None:
            with self._record("wait", handle.group, handle.sequence, handle.is_transfer):
                self.machine.wait_event(COMPUTE_STREAM, handle.event)

    def exchange(self, group: Group, transfers: list[tuple[str, int, Tensor]]) -> None:
        """batch_isend_irecv, and the wait for it."""
        m = self.machine
        sequence = self._turn((group, "transfers"))
        meetings = []
        for kind, peer, tensor in transfers:
            operator = "c10d::send" if kind == "send" else "c10d::recv_"
            with m.op(operator, [tensor], "<Object>", group.ranks.index(peer), 0):  # noqa: SIM117
                with self._record(kind, group, sequence, True, tensor, peer):
                    m.wait_event(group.stream, m.record_event(COMPUTE_STREAM))
            route = (m.rank, peer) if kind == "send" else (peer, m.rank)
            meetings.append((self.network.meetings[route, self._turn((kind, peer))], 2))
        with m.op("nccl:coalesced"):
            length = self._length(max(size_of(tensor) for _, _, tensor in transfers))
            m.launch("ncclDevKernel_SendRecv", length, group.stream, "cudaLaunchKernelExC").meetings = meetings
        self.wait(Handle(group, sequence, True, m.record_event(group.stream)))
