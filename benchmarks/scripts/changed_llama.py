"""examples/llama.py with further flags: --autocast, --float8, and --bucket-mb N for DDP in place of FSDP."""

import argparse
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
import llama

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--autocast", action="store_true")
parser.add_argument("--float8", action="store_true", help="torchao's, compiled")
parser.add_argument("--compile", action="store_true")
parser.add_argument("--bucket-mb", type=float)
changes, sys.argv[1:] = parser.parse_known_args()


class Stage(llama.Stage):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        if changes.float8:
            from torchao.float8 import convert_to_float8_training

            convert_to_float8_training(self.blocks)
        if changes.compile:
            for block in self.blocks:
                block.compile()

    def forward(self, x):
        with torch.autocast("cuda", torch.bfloat16, enabled=changes.autocast):
            return super().forward(x)


def build_with_ddp(options, number, count, mesh, device):
    with device:
        stage = Stage(options, number, count)
    model = nn.parallel.DistributedDataParallel(stage, bucket_cap_mb=changes.bucket_mb)
    # DDP sorts its buckets anew in its second step, which must not be the recorded one.
    model(torch.zeros(1, options.sequence, dtype=torch.long, device=device)).sum().backward()
    model.zero_grad()
    return model


def loss_under_autocast(logits, tokens):
    with torch.autocast("cuda", torch.bfloat16):
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


llama.Stage = Stage
if changes.autocast:
    llama.loss_of = loss_under_autocast
llama.train(llama.options(), build=build_with_ddp if changes.bucket_mb else llama.build)
