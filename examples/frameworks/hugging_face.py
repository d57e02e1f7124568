"""Hugging Face's Trainer on a Llama made from a config: torchrun hugging_face.py --output_dir out [its usual flags]"""

from dataclasses import dataclass

import torch
from transformers import HfArgumentParser, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments


@dataclass
class Sizes:
    layers: int = 2
    width: int = 256
    vocabulary: int = 1000
    sequence: int = 128
    lora_rank: int = 0


class RandomTokens(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        tokens = torch.randint(sizes.vocabulary, (sizes.sequence,))
        return {"input_ids": tokens, "labels": tokens}


sizes, arguments = HfArgumentParser((Sizes, TrainingArguments)).parse_args_into_dataclasses()
config = LlamaConfig(
    num_hidden_layers=sizes.layers,
    hidden_size=sizes.width,
    intermediate_size=4 * sizes.width,
    num_attention_heads=sizes.width // 64,
    vocab_size=sizes.vocabulary,
)
model = LlamaForCausalLM(config)
if sizes.lora_rank:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=sizes.lora_rank, target_modules=["q_proj", "v_proj"]))
Trainer(model=model, args=arguments, train_dataset=RandomTokens()).train()
