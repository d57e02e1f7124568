"""A megatron-core GPT with tensor and pipeline parallelism: torchrun with_megatron.py TP PP"""

import os
import sys

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

LAYERS, WIDTH, VOCABULARY, SEQUENCE, MICROBATCHES = 4, 256, 1024, 128, 4
tp, pp = map(int, sys.argv[1:])

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(tp, pp)
model_parallel_cuda_manual_seed(1)
config = TransformerConfig(
    num_layers=LAYERS,
    hidden_size=WIDTH,
    num_attention_heads=4,
    tensor_model_parallel_size=tp,
    pipeline_model_parallel_size=pp,
    bf16=True,
    params_dtype=torch.bfloat16,
    pipeline_dtype=torch.bfloat16,
    finalize_model_grads_func=finalize_model_grads,
)
gpt = GPTModel(
    config,
    get_gpt_layer_local_spec(),
    vocab_size=VOCABULARY,
    max_sequence_length=SEQUENCE,
    pre_process=parallel_state.is_pipeline_first_stage(),
    post_process=parallel_state.is_pipeline_last_stage(),
)
model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt.cuda().bfloat16())
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-4, bf16=True), [model])


def loss_of(losses):
    return losses.float().mean(), {}


def forward_step(batches, model):
    tokens = torch.randint(VOCABULARY, (1, SEQUENCE), device="cuda")
    positions = torch.arange(SEQUENCE, device="cuda")[None]
    return model(tokens, positions, None, labels=tokens), loss_of


for _ in range(100):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=model,
        num_microbatches=MICROBATCHES,
        seq_length=SEQUENCE,
        micro_batch_size=1,
        forward_only=False,
    )
    optimizer.step()
