"""Hugging Face's Llama-3.2-1B in bfloat16 with plain SGD: a step of llama1b-h200.csv. llama1b.py BATCH SEQUENCE"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

batch, sequence = map(int, sys.argv[1:])
config = LlamaConfig(
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128_256,
    max_position_embeddings=131_072,
    tie_word_embeddings=True,
)
model = LlamaForCausalLM(config).to("cuda", torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
embeddings = torch.randn(batch, sequence, config.hidden_size, device="cuda", dtype=torch.bfloat16)
mask = torch.ones(batch, sequence, device="cuda", dtype=torch.long)
targets = torch.randint(config.vocab_size, (batch * sequence,), device="cuda")

for _ in range(10):
    optimizer.zero_grad()
    logits = model(inputs_embeds=embeddings, attention_mask=mask).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets).backward()
    optimizer.step()
