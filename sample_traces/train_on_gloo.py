"""Train a small bf16 model on CPUs with Gloo, and capture its traces. Start it with torchrun; see README.md."""

import argparse
import gzip
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.profiler import record_function

import chakra_tools

WIDTH = 128
BATCH = 32
MICROBATCHES = 4
PIPELINES = {"gpipe": pipelining.ScheduleGPipe, "1f1b": pipelining.Schedule1F1B}


class SplitLayer(nn.Module):
    """Half of an MLP; its pair holds the other half."""

    def __init__(self, pair):
        super().__init__()
        self.pair = pair
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        partial = self.down(torch.relu(self.up(x)))
        if self.pair is not None:
            dist.all_reduce(partial.detach(), group=self.pair)
        return x + partial


def build(mode):
    rank = dist.get_rank()
    world = dist.get_world_size()
    pair = replicas = None
    if mode == "hybrid":
        pair = [dist.new_group([r, r + 1], group_desc="tensor_parallel") for r in range(0, world, 2)][rank // 2]
        replicas = [dist.new_group(range(r, world, 2), group_desc="data_parallel") for r in (0, 1)][rank % 2]
    model = nn.Sequential(SplitLayer(pair), SplitLayer(pair)).bfloat16()
    if mode == "fsdp":
        for module in (*model, model):
            fully_shard(module)
        return model
    return nn.parallel.DistributedDataParallel(model, process_group=replicas, bucket_cap_mb=0.1)


def route_tokens():
    """An uneven all-to-all, as in a mixture of experts: rank r gets (r + 1) times a sender's share."""
    rank = dist.get_rank()
    world = dist.get_world_size()
    sent = [4 * (rank + 1) * (to + 1) for to in range(world)]
    received = [4 * (source + 1) * (rank + 1) for source in range(world)]
    tokens = torch.ones(sum(sent), WIDTH, dtype=torch.bfloat16)
    dist.all_to_all_single(tokens.new_empty(sum(received), WIDTH), tokens, received, sent)


def every_other_call():
    rank = dist.get_rank()
    world = dist.get_world_size()
    x = torch.ones(256, dtype=torch.bfloat16)
    dist.all_gather([torch.empty_like(x) for _ in range(world)], x)
    dist.reduce_scatter(torch.empty_like(x), [x.clone() for _ in range(world)])
    dist.broadcast(x, 1)
    dist.reduce(x, 0)
    dist.barrier()
    ring = [dist.P2POp(dist.isend, x, (rank + 1) % world), dist.P2POp(dist.irecv, x.clone(), (rank - 1) % world)]
    for request in dist.batch_isend_irecv(ring):
        request.wait()
    if rank == 0:
        dist.recv(x, tag=7)
    elif rank == world - 1:
        dist.send(x, 0, tag=7)


def pipeline_step(mode):
    """Each rank holds one stage of real matmuls."""
    rank = dist.get_rank()
    world = dist.get_world_size()
    layers = nn.Sequential(*(nn.Linear(4 * WIDTH, 4 * WIDTH) for _ in range(2)))
    stage = pipelining.PipelineStage(layers, rank, world, torch.device("cpu"))
    schedule = PIPELINES[mode](stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)
    batch = torch.randn(MICROBATCHES * 4 * BATCH, 4 * WIDTH)
    inputs = [batch] if rank == 0 else []
    return lambda: schedule.step(*inputs, target=batch if rank == world - 1 else None)


def replicated_step(mode, load):
    model = build(mode)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        with record_function("load batch"):
            time.sleep(load)
            batch = torch.randn(BATCH, WIDTH, dtype=torch.bfloat16)
        with record_function("forward"):
            loss = model(batch).float().square().mean()
        if mode == "experts":
            route_tokens()
        elif mode == "all-calls":
            every_other_call()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach())

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--mode", choices=["hybrid", "ddp", "fsdp", "experts", "all-calls", *PIPELINES], default="hybrid"
    )
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--load-ms", type=float, nargs="+", default=[0.0], help="each rank's time in 'load batch'")
    parser.add_argument("--gzip", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    load = options.load_ms[dist.get_rank() % len(options.load_ms)] / 1000
    step = pipeline_step(options.mode) if options.mode in PIPELINES else replicated_step(options.mode, load)
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)  # Kineto writes the path of its file into it

    with chakra_tools.capture(".", skip=3, steps=options.steps) as recorder:
        for _ in range(3 + options.steps):
            step()
            recorder.step()

    for path in map(Path, (recorder.host_trace, recorder.device_trace) if options.gzip else ()):
        Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
        path.unlink()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
