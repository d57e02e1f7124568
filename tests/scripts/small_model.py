"""A small transformer in the styles that examples/llama.py lacks: small_model.py FOLDER FEATURE..."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.utils.checkpoint import checkpoint

import chakra_tools

folder, *features = sys.argv[1:]
dist.init_process_group("gloo")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(500, 128), nn.Linear(128, 500)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True) for _ in "ab")

    def forward(self, input_ids, labels):
        x = self.embedding(input_ids)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if "recompute" in features else layer(x)
        return [nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())]


def from_hugging_face():
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=500, **sizes))


model = (from_hugging_face() if "hugging-face" in features else Model()).to("cpu")
if "ddp" in features:
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.5)
if "compress" in features:
    model.register_comm_hook(None, fp16_compress_hook)
optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
batches = iter(torch.utils.data.DataLoader(torch.randint(500, (200, 128)), batch_size=32))

with chakra_tools.capture(folder, skip=2, steps=1) as recorder:
    for _ in range(3):
        for is_last in (False, True) if "accumulate" in features else (True,):
            tokens = next(batches)
            with contextlib.nullcontext() if is_last else model.no_sync():
                with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in features):
                    loss = model(input_ids=tokens, labels=tokens)[0]
                loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"loss {loss:.3f}")
        recorder.step()
dist.destroy_process_group()
