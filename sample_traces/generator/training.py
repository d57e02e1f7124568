"""The training program: a stack of MLP layers, with tensor, data and 1F1B pipeline parallelism."""

from __future__ import annotations

import itertools
import math
from collections import deque
from dataclasses import dataclass

from sample_traces.generator.machine import AUTOGRAD, COMPUTE_STREAM, MAIN, Blocked, Hardware, Machine, Tensor
from sample_traces.generator.nccl import Group, Handle, Nccl, Network, size_of

FLOPS_PER_NANOSECOND = 200_000
MEMORY_BYTES_PER_NANOSECOND = 1_000


@dataclass(frozen=True)
class Job:
    tensor: int = 2
    data: int = 2
    stages: tuple[int, ...] = (3, 2)  # layers in each pipeline stage
    microbatches: int = 4
    steps: int = 1
    tokens: int = 4096
    width: int = 2048
    sharded: bool = False  # weights are gathered a layer ahead, and gradients scattered, as in FSDP
    experts: bool = False  # an uneven all-to-all in each layer
    norms: int = 1  # in each layer; more make larger graphs with the same communication
    python: int = 20_000  # host time between a layer's operators
    # The changes that what-ifs predict.
    host_syncs: bool = True
    collectives_on_compute_stream: bool = False
    graphs: tuple[tuple[str, ...], ...] = ()  # needs one stage, and no host syncs
    graph_mode: str = "replay"

    @property
    def world(self) -> int:
        return self.tensor * self.data * len(self.stages)

    def groups_of(self, rank: int) -> dict[str, Group]:
        per_stage = self.tensor * self.data
        stage, place = divmod(rank, per_stage)
        first = rank - place % self.tensor, stage * per_stage + place % self.tensor, place
        shapes = {
            "tensor": (1, self.tensor),
            "data": (self.tensor, self.data),
            "pipeline": (per_stage, len(self.stages)),
        }
        groups = {"world": Group("0", "default_pg", tuple(range(self.world)), 20)}
        for number, (kind, (stride, size)) in enumerate(shapes.items()):
            if size > 1:
                ranks = tuple(range(first[number], first[number] + stride * size, stride))
                name = str(1 + number * self.world + ranks[0])
                groups[kind] = Group(name, f"{kind.upper()}_PARALLEL_GROUP", ranks, 24 + 4 * number)
        return groups


class Trainer:
    def __init__(self, job: Job, machine: Machine, network: Network) -> None:
        self.job = job
        self.m = machine
        self.nccl = Nccl(machine, network)
        self.groups = job.groups_of(machine.rank)
        self.stage = machine.rank // (job.tensor * job.data)
        self.storages = itertools.count(10**8)
        self.sequence = itertools.count()
        self.layers = range(sum(job.stages[: self.stage]), sum(job.stages[: self.stage + 1]))
        hidden = 4 * job.width // job.tensor
        self.weights = {n: (self.new(hidden, job.width), self.new(job.width, hidden)) for n in self.layers}
        self.tapes: deque[list[tuple[int, int, Tensor, Tensor]]] = deque()

    def new(self, *shape: int, dtype: str = "c10::BFloat16") -> Tensor:
        return Tensor(next(self.storages), shape, dtype)

    def activation(self) -> Tensor:
        return self.new(self.job.tokens, self.job.width)

    def pointwise(self, name: str, x: Tensor) -> Tensor:
        with self.m.op(name, x, outputs=(y := self.new(*x.shape),)):
            self.m.kernel("vectorized_elementwise_kernel", 2_000 + 2 * size_of(x) / MEMORY_BYTES_PER_NANOSECOND)
        return y

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        with self.m.op("aten::mm", a, b, outputs=(y := self.new(a.shape[0], b.shape[1]),)):
            self.m.kernel("gemm_bf16", 3_000 + 2 * math.prod(a.shape) * b.shape[1] / FLOPS_PER_NANOSECOND)
        return y

    def blocking(self, kind: str, group: str, tensor: Tensor, **more) -> None:
        if len(self.groups.get(group, Group("", "", (), 0)).ranks) > 1:
            here = self.job.collectives_on_compute_stream
            self.nccl.wait(self.nccl.collective(kind, self.groups[group], tensor, here, **more))

    def item(self, value: Tensor) -> Blocked:
        with self.m.op("aten::item", value), self.m.op("aten::_local_scalar_dense", value):
            self.m.kernel("Memcpy DtoH (Device -> Pinned)", 2_000, "cudaMemcpyAsync").category = "gpu_memcpy"
            if self.job.host_syncs:
                yield from self.m.synchronize()

    def gather(self, layer: int) -> Handle | None:
        if not (self.job.sharded and layer in self.layers and "data" in self.groups):
            return None
        shard = self.new(2 * math.prod(self.weights[layer][0].shape) // self.job.data)
        return self.nccl.collective("all_gather", self.groups["data"], shard)

    def route_tokens(self) -> None:
        """Each rank sends most to the last member, and later ranks send more."""
        job = self.job
        group = self.groups["data"]
        rows = [[job.tokens // 16 * (1 + source + 2 * to) for to in range(job.data)] for source in range(job.data)]
        own = group.ranks.index(self.m.rank)
        splits = rows[own], [row[own] for row in rows]
        heaviest = 2 * job.width * sum(rows[-1])
        self.blocking("all_to_all", "data", self.new(sum(rows[own]), job.width), splits=splits, heaviest=heaviest)

    def forward(self) -> None:
        m = self.m
        x = self.activation()
        tape = []
        with m.op("forward"):
            ahead = self.gather(self.layers[0])
            for layer in self.layers:
                with m.op(f"layer {layer}"):
                    current = ahead
                    ahead = self.gather(layer + 1)
                    self.nccl.wait(current)
                    for weight in self.weights[layer]:
                        m.spend(self.job.python)
                        tape.append((layer, next(self.sequence), x, weight))
                        with m.op("aten::linear", x, weight, sequence=tape[-1][1]) as linear:
                            x = self.matmul(x, Tensor(weight.storage, weight.shape[::-1]))
                            linear.outputs = (x,)
                        x = self.pointwise("aten::gelu", x)
                    self.blocking("all_reduce", "tensor", x)
                    for _ in range(self.job.norms):
                        x = self.pointwise("aten::layer_norm", x)
                    if self.job.experts and "data" in self.groups:
                        self.route_tokens()
                        x = self.pointwise("aten::sigmoid", x)
        self.tapes.append(tape)

    def backward(self, last: bool) -> None:
        m = self.m
        reductions = []
        with m.op("backward"):
            m.thread = AUTOGRAD
            for layer, sequence, x, weight in reversed(self.tapes.popleft()):
                with m.op("autograd::engine::evaluate_function: MmBackward0", sequence=sequence):
                    with m.op("MmBackward0", sequence=sequence):
                        gradient = self.new(x.shape[0], weight.shape[0])
                        self.matmul(self.new(*gradient.shape[::-1]), x)
                        gradient = self.matmul(gradient, weight)
                    if weight is self.weights[layer][0]:
                        self.blocking("all_reduce", "tensor", gradient)
                        self.pointwise("aten::add", gradient)
                        if last and "data" in self.groups:
                            kind = "reduce_scatter" if self.job.sharded else "all_reduce"
                            bucket = self.new(2 * math.prod(weight.shape))
                            reductions.append(self.nccl.collective(kind, self.groups["data"], bucket))
            for reduction in reductions:  # DDP leaves no wait record
                m.wait_event(COMPUTE_STREAM, reduction.event)
            m.thread = MAIN
            m.spend(15_000)

    def optimize(self) -> None:
        with self.m.op("Optimizer.step#AdamW.step"):
            with self.m.op("aten::linalg_vector_norm", self.weights[self.layers[0]][0]):
                self.m.kernel("reduce_kernel", 20_000)
            self.blocking("all_reduce", "world", self.new(1, dtype="float"))
            for weight in itertools.chain(*self.weights.values()):
                self.m.spend(self.job.python)
                self.pointwise("aten::addcdiv_", weight)

    def exchange(self, *wanted: tuple[str, int]) -> None:
        """Transfers with the stage before (-1) or after (+1), where there is one."""
        stride = self.job.tensor * self.job.data
        stages = range(len(self.job.stages))
        transfers = [
            (kind, self.m.rank + way * stride, self.activation()) for kind, way in wanted if self.stage + way in stages
        ]
        if transfers:
            self.nccl.exchange(self.groups["pipeline"], transfers)

    def one_forward_one_backward(self) -> Blocked:
        count = self.job.microbatches
        warm_up = min(len(self.job.stages) - 1 - self.stage, count)
        for _ in range(warm_up):
            self.exchange(("recv", -1))
            self.forward()
            self.exchange(("send", 1))
        if warm_up < count:
            self.exchange(("recv", -1))
        for turn in range(count):
            if turn < count - warm_up:
                self.forward()
                if self.stage == len(self.job.stages) - 1:
                    yield from self.item(self.new(1, dtype="float"))
                self.exchange(("send", 1), ("recv", 1))
            else:
                self.exchange(("recv", 1))
            self.backward(last=turn == count - 1)
            self.exchange(("send", -1), *([("recv", -1)] if turn < count - warm_up - 1 else []))
        self.optimize()

    def in_graphs(self) -> Blocked:
        for joined in self.job.graphs:
            with self.m.graph(self.job.graph_mode):
                for phase in joined:
                    if phase == "forward":
                        self.forward()
                    elif phase == "backward":
                        yield from self.item(self.new(1, dtype="float"))
                        self.backward(last=True)
                    else:
                        self.optimize()

    def train(self) -> Blocked:
        for step in range(self.job.steps):
            with self.m.op(f"ProfilerStep#{step + 1}"):
                with self.m.op("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", cost=300_000):
                    batch = self.new(self.job.tokens, dtype="long int")
                with self.m.op("aten::copy_", batch, batch):
                    self.m.kernel("Memcpy HtoD (Pinned -> Device)", 5_000, "cudaMemcpyAsync").category = "gpu_memcpy"
                yield from self.in_graphs() if self.job.graphs else self.one_forward_one_backward()


def run(job: Job, hardware: Hardware | None = None) -> list[Machine]:
    network = Network()
    machines = [Machine(rank, hardware or Hardware()) for rank in range(job.world)]
    hosts = {machine: Trainer(job, machine, network).train() for machine in machines}
    while True:
        for machine in list(hosts):
            if next(hosts[machine], "done"):
                del hosts[machine]
        if not sum(machine.advance_device() for machine in machines):
            break
    if hosts or any(work.end is None for machine in machines for work in machine.work):
        raise RuntimeError(f"{job} deadlocks")
    return machines
