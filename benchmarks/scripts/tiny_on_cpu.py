"""A model so small that only the host takes time. Prints its step in milliseconds: tiny_on_cpu.py TYPE [dry]"""

import statistics
import sys
import timeit

import torch
import transformers

import chakra_tools

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 12, "num_attention_heads": 2, "vocab_size": 16}
model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(sys.argv[1], **sizes))
tokens = torch.ones(1, 4, dtype=torch.int64)
torch.set_num_threads(1)


def step():
    model(tokens)[0].sum().backward()
    model.zero_grad()


if "dry" in sys.argv:
    with chakra_tools.capture("unused", skip=1, steps=1) as recorder:
        for _ in range(2):
            step()
            recorder.step()
print(1000 * statistics.median(timeit.repeat(step, number=1, repeat=61)))
