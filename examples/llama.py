"""Train a Llama-style model on random tokens, with flags for its layout. Start it with torchrun, or dry."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import chakra_tools

SIZES = "width", "layers", "heads", "kv_heads", "hidden", "vocabulary"
MODELS = {
    "tiny": (64, 4, 4, 2, 128, 256),
    "1b": (2048, 16, 32, 8, 8192, 128_256),
    "8b": (4096, 32, 32, 8, 14_336, 128_256),
    "70b": (8192, 80, 64, 8, 28_672, 128_256),
    "405b": (16_384, 126, 128, 8, 53_248, 128_256),
}
SCHEDULES = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
}


def rotated(x, turns):
    return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns).flatten(-2).type_as(x)


class Attention(nn.Module):
    def __init__(self, o):
        super().__init__()
        self.head = o.width // o.heads
        self.q = nn.Linear(o.width, o.heads * self.head, False)
        self.k = nn.Linear(o.width, o.kv_heads * self.head, False)
        self.v = nn.Linear(o.width, o.kv_heads * self.head, False)
        self.out = nn.Linear(o.width, o.width, False)

    def forward(self, x, turns):
        q = self.q(x).unflatten(-1, (-1, self.head))
        k = self.k(x).unflatten(-1, (-1, self.head))
        v = self.v(x).unflatten(-1, (-1, self.head))
        q = rotated(q, turns).transpose(1, 2)
        k = rotated(k, turns).transpose(1, 2)
        v = v.transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, o):
        super().__init__()
        self.gate = nn.Linear(o.width, o.hidden, False)
        self.up = nn.Linear(o.width, o.hidden, False)
        self.down = nn.Linear(o.hidden, o.width, False)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, o):
        super().__init__()
        self.attention = Attention(o)
        self.mlp = Mlp(o)
        self.recomputes = o.recompute
        self.attention_norm = nn.RMSNorm(o.width)
        self.mlp_norm = nn.RMSNorm(o.width)

    def forward(self, x, turns):
        return checkpoint(self.compute, x, turns, use_reentrant=False) if self.recomputes else self.compute(x, turns)

    def compute(self, x, turns):
        x = x + self.attention(self.attention_norm(x), turns)
        return x + self.mlp(self.mlp_norm(x))


class Stage(nn.Module):
    def __init__(self, o, number, count):
        super().__init__()
        self.embedding = nn.Embedding(o.vocabulary, o.width) if number == 0 else None
        self.blocks = nn.ModuleList(
            Block(o) for _ in range(number * o.layers // count, (number + 1) * o.layers // count)
        )
        self.norm, self.head = (
            (nn.RMSNorm(o.width), nn.Linear(o.width, o.vocabulary, False)) if number == count - 1 else (None, None)
        )
        half = o.width // o.heads // 2
        angles = torch.outer(torch.arange(o.sequence), 500_000 ** -(torch.arange(half) / half))[:, None]
        self.turns = torch.polar(torch.ones_like(angles), angles)

    def forward(self, x):
        x = self.embedding(x) if self.embedding else x
        for block in self.blocks:
            x = block(x, self.turns)
        return self.head(self.norm(x)) if self.head else x


def split_tensors(stage, mesh, by_sequence):
    """With `by_sequence`, each rank holds a part of the sequence between the matmuls."""
    between = Shard(1) if by_sequence else Replicate()
    columns = parallel.ColwiseParallel()
    rows = parallel.RowwiseParallel(output_layouts=between)
    plan = {f"blocks.*.{name}": columns for name in ("attention.[qkv]", "mlp.gate", "mlp.up")}
    plan |= {"blocks.*.attention.out": rows, "blocks.*.mlp.down": rows}
    for name, more in (("attention", [None]), ("mlp", [])):
        layouts = {"input_layouts": (between, *more), "desired_input_layouts": (Replicate(), *more)}
        plan[f"blocks.*.{name}"] = parallel.PrepareModuleInput(**layouts)
    if by_sequence:
        plan |= dict.fromkeys(["blocks.*.*_norm", *["norm"] * bool(stage.norm)], parallel.SequenceParallel())
    if stage.embedding:
        plan["embedding"] = parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=between)
    if stage.head:
        plan["head"] = parallel.ColwiseParallel(input_layouts=between, use_local_output=False)
    parallel.parallelize_module(stage, mesh, plan)


def build(o, number, count, mesh, device):
    with device:
        stage = Stage(o, number, count)
    if o.tp > 1:
        split_tensors(stage, mesh["tp"], o.sequence_parallel)
    policy = MixedPrecisionPolicy(getattr(torch, o.dtype), torch.float32)
    for module in (*stage.blocks, stage):
        fully_shard(module, mesh=mesh["dp"], mp_policy=policy, reshard_after_forward=o.pp == 1)
    return stage


def loss_of(logits, tokens):
    return functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


def options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="?", default="traces", help="where a real run writes them")
    parser.add_argument("--model", choices=MODELS, default="tiny")
    for name in SIZES:
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, help="instead of the model's")
    parser.add_argument("--tp", type=int, default=1, help="tensor parallel ranks")
    parser.add_argument("--pp", type=int, default=1, help="pipeline ranks; those that are left shard with FSDP")
    parser.add_argument("--schedule", choices=SCHEDULES, default="1f1b")
    parser.add_argument("--sequence-parallel", action="store_true")
    parser.add_argument("--recompute", action="store_true", help="activation checkpointing")
    parser.add_argument("--sequence", type=int, default=4096)
    parser.add_argument("--batch", type=int, help="sequences a step on all ranks; by default one microbatch a stage")
    parser.add_argument("--microbatch", type=int, default=1)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parsed = parser.parse_args()
    for name, usual in zip(SIZES, MODELS[parsed.model], strict=True):
        setattr(parsed, name, getattr(parsed, name) or usual)
    world = int(os.environ["WORLD_SIZE"])
    parsed.dp = world // (parsed.tp * parsed.pp)
    if world % (parsed.tp * parsed.pp) or (parsed.batch or 0) % (parsed.dp * parsed.microbatch):
        parser.error("tp x pp must divide the ranks, and the replicas x the microbatch must divide the batch")
    parsed.microbatches = parsed.batch // (parsed.dp * parsed.microbatch) if parsed.batch else parsed.pp
    return parsed


def train(o, build=build, optimizer_of=torch.optim.AdamW):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    mesh = init_device_mesh(device.type, (o.pp, o.dp, o.tp), mesh_dim_names=("pp", "dp", "tp"))
    count = o.pp * (2 if o.schedule == "interleaved" else 1)
    parts = {
        number: build(o, number, count, mesh, device) for number in range(mesh["pp"].get_local_rank(), count, o.pp)
    }
    optimizer = optimizer_of([weight for part in parts.values() for weight in part.parameters()])
    stages = [
        pipelining.PipelineStage(part, n, count, device, group=mesh["pp"].get_group()) for n, part in parts.items()
    ]
    schedule = SCHEDULES[o.schedule](stages if len(stages) > 1 else stages[0], o.microbatches, loss_fn=loss_of)
    tokens = torch.randint(o.vocabulary, (o.microbatches * o.microbatch, o.sequence), device=device)

    with chakra_tools.capture(o.traces, skip=1, steps=1) as recorder, parallel.loss_parallel():
        for _ in range(2):
            if count == 1:
                for batch in tokens.split(o.microbatch):
                    loss_of(parts[0](batch), batch).backward()
            else:
                schedule.step(
                    *[tokens] * (0 in parts), target=tokens if count - 1 in parts else None, return_outputs=False
                )
            optimizer.step()
            optimizer.zero_grad()
            recorder.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    train(options())
