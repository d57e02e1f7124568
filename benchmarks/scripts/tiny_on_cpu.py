"""Models so small that only the host takes time: tiny_on_cpu.py real TYPE:WAY..., or tiny_on_cpu.py dry TYPE:WAY

The real run prints each step in milliseconds. The models take turns, since the machine's pace drifts.
"""

import statistics
import sys
import timeit

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import chakra_tools

ROUNDS = 15
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 12, "vocab_size": 16, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False}


def parallelize(model, way):
    mesh = init_device_mesh("cpu", (2,))
    if way == "fsdp":
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
        return
    columns = dict.fromkeys(["self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"], ColwiseParallel())
    rows = dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], RowwiseParallel())
    for layer in model.layers:
        parallelize_module(layer, mesh, columns | rows)


def step_of(kind, way):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **({} if kind == "falcon" else {"head_dim": 4}))
    model = transformers.AutoModel.from_config(config).train()
    if way in ("fsdp", "tensor"):
        parallelize(model, way)
    elif way == "recompute":
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False) if way == "optimizer" else None
    tokens = torch.ones(1, 4, dtype=torch.int64)

    def step():
        with torch.set_grad_enabled(way != "inference"):
            loss = model(tokens)[0].sum()
        if loss.requires_grad:
            loss.backward()
        if optimizer:
            optimizer.step()
        model.zero_grad()

    return step


torch.set_num_threads(1)
is_dry = sys.argv[1] == "dry"
if is_dry:
    dist.init_process_group("gloo")
else:  # its collectives move nothing, so that it too has only the host's time
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
steps = [step_of(*case.split(":")) for case in sys.argv[2:]]

if is_dry:
    with chakra_tools.capture("unused", skip=1, steps=1) as recorder:
        for _ in range(2):
            steps[0]()
            recorder.step()
else:
    rounds = [[statistics.median(timeit.repeat(step, number=1, repeat=3)) for step in steps] for _ in range(ROUNDS)]
    print(*(1000 * statistics.median(times) for times in zip(*rounds, strict=True)))
