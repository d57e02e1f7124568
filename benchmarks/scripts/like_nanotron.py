"""Llama in bfloat16, with sequence parallelism and fused kernels: a step of llama-layouts-h100.csv."""

from by_hand import Columns, Sum, o, stage, train, weight
from torch import nn
from torch.nn import functional

head = o.width // o.heads


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = [o.heads // o.tp, *[max(1, o.kv_heads // o.tp)] * 2]
        self.qkv = weight(o.width, sum(self.heads) * head)
        self.out = weight(o.width // o.tp, o.width)
        self.up = weight(o.width, 2 * o.hidden // o.tp)
        self.down = weight(o.hidden // o.tp, o.width)
        self.scales = nn.ParameterList(weight(o.width) for _ in range(2))

    def forward(self, x):
        qkv = Columns.apply(functional.rms_norm(x, [o.width], self.scales[0]), self.qkv)
        q, k, v = qkv.view(o.microbatch, o.sequence, -1, head).transpose(1, 2).split(self.heads, 1)
        # What the fused rotary kernel reads and writes.
        q = q * 1
        k = k * 1
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + Sum.apply(mixed.transpose(1, 2).reshape(len(qkv), -1) @ self.out)
        gate, up = Columns.apply(functional.rms_norm(x, [o.width], self.scales[1]), self.up).chunk(2, -1)
        return x + Sum.apply(functional.silu(gate) * up @ self.down)


def layers_of_each_stage():
    """A stage ends with the layer that takes it past its share of the weights, the head's among them."""
    layer = 4 * o.width + 3 * o.hidden
    counts = [0] * o.pp
    at = 0
    for number in range(1, o.layers + 1):
        counts[at] += 1
        at += at < o.pp - 1 and number * layer > (at + 1) * (o.layers * layer + o.vocabulary) / o.pp
    return counts


train([Block() for _ in range(layers_of_each_stage()[stage])])
