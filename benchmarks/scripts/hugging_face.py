"""A step of model-steps-fp32.csv: hugging_face.py MODEL inf|train SEQUENCE BATCH"""

import sys

import torch
import transformers

import chakra_tools

CONFIGS = {
    "bert_large": transformers.BertConfig(
        hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096
    ),
    "gpt2_large": transformers.GPT2Config(n_embd=1280, n_layer=36, n_head=20),
}


def run(config, trains, sequence, batch):
    kind = transformers.AutoModelForCausalLM
    if config.model_type == "bert":
        kind = transformers.AutoModelForPreTraining if trains else transformers.AutoModelForSequenceClassification
    model = kind.from_config(config, attn_implementation="eager").train(trains).cuda()
    tokens = torch.ones(batch, sequence, dtype=torch.int64, device="cuda")
    with chakra_tools.capture("unused", skip=1, steps=1) as recorder, torch.set_grad_enabled(trains):
        for _ in range(2):
            logits = model(tokens)[0]
            if trains:
                torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
            torch.cuda.synchronize()  # each was timed alone
            recorder.step()


if __name__ == "__main__":
    run(CONFIGS[sys.argv[1]], sys.argv[2] == "train", int(sys.argv[3]), int(sys.argv[4]))
