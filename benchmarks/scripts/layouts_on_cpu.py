"""An MLP on Gloo, which also times its unprofiled step: layouts_on_cpu.py FOLDER ddp|fsdp|tensor WIDTH BATCH"""

import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

import chakra_tools

folder, style, width, batch = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
torch.set_num_threads(1)
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
blocks = [nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(4)]
model = nn.Sequential(*blocks)
if style == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif style == "fsdp":
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
else:
    parallel.parallelize_module(model, mesh, {"*.0": parallel.ColwiseParallel(), "*.2": parallel.RowwiseParallel()})
optimizer, inputs = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(batch, width)


def step():
    start = time.perf_counter()
    model(inputs).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return time.perf_counter() - start


with chakra_tools.capture(folder, skip=8, steps=3, detail="split") as recorder:
    for _ in range(11):
        step()
        recorder.step()
(folder / f"step_ms.{dist.get_rank()}").write_text(str(1000 * statistics.median(step() for _ in range(21))))
dist.destroy_process_group()
