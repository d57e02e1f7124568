"""MLPs on Gloo. Each round captures the first layout, and times them all: layouts_on_cpu.py FOLDER ROUNDS LAYOUT..."""

import json
import statistics
import sys
import timeit
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

import chakra_tools

folder = Path(sys.argv[1])
rounds = int(sys.argv[2])
layouts = sys.argv[3:]
torch.set_num_threads(1)
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))


def step_of(style, width, batch):
    blocks = [nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(4)]
    model = nn.Sequential(*blocks)
    if style == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif style == "fsdp":
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
    else:
        parallel.parallelize_module(model, mesh, {"*.0": parallel.ColwiseParallel(), "*.2": parallel.RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    inputs = torch.randn(batch, width)

    def step():
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


steps = [step_of(style, int(width), int(batch)) for style, width, batch in map(str.split, layouts)]
truths = []
for number in range(rounds):
    with chakra_tools.capture(folder / str(number), skip=8, steps=3, detail="split") as recorder:
        for _ in range(11):
            steps[0]()
            recorder.step()
    truths.append([1000 * statistics.median(timeit.repeat(step, number=1, repeat=5)) for step in steps])
if dist.get_rank() == 0:
    (folder / "step_ms.json").write_text(json.dumps(truths))
dist.destroy_process_group()
