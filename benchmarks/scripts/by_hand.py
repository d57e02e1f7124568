"""Data, tensor and pipeline parallelism from plain calls, as Megatron and nanotron have them. Only for dry runs."""

import json
import sys
from collections import deque
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import chakra_tools

o = SimpleNamespace(**json.loads(sys.argv[1]))
dist.init_process_group("nccl")
torch.set_default_device("cuda")
mesh = init_device_mesh("cuda", (o.pp, o.dp, o.tp), mesh_dim_names=("pp", "dp", "tp"))
stage = mesh["pp"].get_local_rank()
tensor_group = mesh["tp"].get_group()
data_group = mesh["dp"].get_group()
is_first = stage == 0
is_last = stage == o.pp - 1
dtype = getattr(torch, o.dtype)


def gathered(x):
    if o.tp == 1 or not o.sequence_parallel:
        return x
    whole = x.new_empty(len(x) * o.tp, *x.shape[1:])
    dist.all_gather_single(whole, x, tensor_group)
    return whole


def summed(x):
    if o.tp > 1 and o.sequence_parallel:
        part = x.new_empty(len(x) // o.tp, *x.shape[1:])
        dist.reduce_scatter_single(part, x, group=tensor_group)
        return part
    if o.tp > 1:
        dist.all_reduce(x, group=tensor_group)
    return x


class Columns(torch.autograd.Function):
    """A matmul of which each rank has some columns. Its input is gathered again for the backward."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return gathered(x) @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return summed(gradient @ weight.T), gathered(x).T @ gradient


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return summed(x)

    @staticmethod
    def backward(_, gradient):
        return gathered(gradient)


def weight(*shape):
    return nn.Parameter(torch.empty(shape, dtype=dtype))


class Stage(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.Sequential(*blocks)
        words = o.vocabulary // o.tp
        self.embedding = weight(words, o.width) if is_first else None
        self.head = (self.embedding if o.tied and is_first else weight(words, o.width)) if is_last else None

    def forward(self, x, tokens):
        x = self.blocks(Sum.apply(nn.functional.embedding(tokens, self.embedding)) if is_first else x)
        return nn.functional.cross_entropy(Columns.apply(x, self.head.T).float(), tokens) if is_last else x


def received(way):
    x = torch.empty(o.microbatch * o.sequence // (o.tp if o.sequence_parallel else 1), o.width, dtype=dtype)
    dist.recv(x, dist.get_rank() + way * o.dp * o.tp)
    torch.cuda.current_stream().synchronize()  # both read the shape that comes with it
    return x


def one_forward_one_backward(model, tokens, after_backward):
    in_flight = deque()
    ahead = min(o.pp - stage - 1, o.microbatches)
    for turn in range(o.microbatches + ahead):
        if turn < o.microbatches:
            x = None if is_first else received(-1).requires_grad_()
            in_flight.append((x, model(x, tokens)))
            if not is_last:
                dist.isend(in_flight[-1][1].detach(), dist.get_rank() + o.dp * o.tp)
        if turn >= ahead:
            x, result = in_flight.popleft()
            result.backward(None if is_last else received(1))
            after_backward()
            if not is_first:
                dist.isend(x.grad, dist.get_rank() - o.dp * o.tp)


def train(blocks):
    """Gradients add up in float32. With `zero`, each replica updates only its share of the weights."""
    model = Stage(blocks)
    tokens = torch.zeros(o.microbatch * o.sequence, dtype=torch.int64)
    weights = list(model.parameters())
    totals = torch.zeros(sum(one.numel() for one in weights))
    own = torch.empty(len(totals) // (o.dp if o.zero else 1))
    own.grad = totals[: len(own)]
    optimizer = torch.optim.AdamW([own], fused=True)
    optimizer.step()  # so that its state exists, and no step need be skipped

    def accumulate():
        for total, one in zip(totals.split([one.numel() for one in weights]), weights, strict=True):
            total.view_as(one).add_(one.grad)
            one.grad = None

    with chakra_tools.capture("unused", skip=0, steps=1) as recorder:
        one_forward_one_backward(model, tokens, accumulate)
        if o.dp > 1:
            dist.all_reduce(totals, group=data_group)
        totals.div_(totals.norm())
        optimizer.step()
        for one in weights if dtype != torch.float32 else ():
            share = one.data.view(-1)[: one.numel() // (o.dp if o.zero else 1)]
            share.copy_(own[: len(share)])
            if o.zero and o.dp > 1:
                dist.all_gather_single(one.data.view(-1)[: len(share) * o.dp], share, data_group)
        totals.zero_()
        recorder.step()
