"""DeepSpeed's ZeRO on an MLP: torchrun with_deepspeed.py 2|3"""

import sys

import deepspeed
import torch
from torch import nn

WIDTH = 1024
config = {
    "train_micro_batch_size_per_gpu": 64,
    "bf16": {"enabled": True},
    "optimizer": {"type": "Adam", "params": {"lr": 1e-4}},
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": int(sys.argv[1]), "reduce_bucket_size": 5_000_000},
}
model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
for _ in range(100):
    batch = torch.randn(64, WIDTH, dtype=torch.bfloat16, device=engine.device)
    engine.backward(engine(batch).square().mean())
    engine.step()
