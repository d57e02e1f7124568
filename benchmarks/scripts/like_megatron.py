"""GPT-2 in float32, with dropout and unfused attention: a step of model-steps-4gpu.csv."""

import torch
from by_hand import Columns, Sum, o, train, weight
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        own = o.width // o.tp
        self.qkv = weight(o.width, 3 * own)
        self.out = weight(own, o.width)
        self.up = weight(o.width, 4 * own)
        self.down = weight(4 * own, o.width)
        self.biases = nn.ParameterList(weight(size) for size in (3 * own, o.width, 4 * own, o.width))
        self.norms = nn.ModuleList(nn.LayerNorm(o.width) for _ in range(2))
        self.is_later = torch.ones(o.sequence, o.sequence, dtype=torch.bool).triu(1)

    def forward(self, x):
        qkv = Columns.apply(self.norms[0](x), self.qkv) + self.biases[0]
        q, k, v = qkv.view(o.sequence, -1, 3 * o.width // o.heads).transpose(0, 1).chunk(3, -1)
        scores = torch.bmm(q, k.transpose(1, 2)).masked_fill_(self.is_later, -1e4)
        mixed = torch.bmm(functional.dropout(scores.softmax(-1), 0.1), v).transpose(0, 1).reshape(len(x), -1)
        x = x + functional.dropout(Sum.apply(mixed @ self.out) + self.biases[1], 0.1)
        hidden = functional.gelu(Columns.apply(self.norms[1](x), self.up) + self.biases[2])
        return x + functional.dropout(Sum.apply(hidden @ self.down) + self.biases[3], 0.1)


train([Block() for _ in range(o.layers // o.pp)])
