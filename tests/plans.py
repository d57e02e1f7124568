"""Tiny models and their layouts, for tests of the planner's parts."""

from dataclasses import replace

from chakra_tools.planning.architecture import Architecture, Experts, LatentAttention
from chakra_tools.planning.layout import Layout, Training

LLAMA = Architecture(
    "tiny", layers=4, width=24, heads=8, kv_heads=4, head_size=3, value_size=3, hidden=56, vocabulary=301, is_tied=False
)
GPT2 = replace(LLAMA, kv_heads=8, hidden=96, is_tied=True, is_gpt2=True, dropout=0.1, has_qkv_bias=True)
DEEPSEEK = replace(LLAMA, kv_heads=8, head_size=7, value_size=9, latent=LatentAttention(11, 13, rotary_size=2))
EXPERTS = replace(LLAMA, experts=Experts(6, per_token=3, hidden=10, shared_hidden=14, dense_layers=frozenset({0})))


def training_of(model=LLAMA, **settings):
    usual = Training(model, 8, 16, 20, "megatron", "bfloat16", "flash", False, overlaps_dp=False, overlaps_tp=False)
    return replace(usual, **settings)


def layout_of(**axes):
    plain = Layout(tp=1, pp=1, virtual_stages=1, cp=1, ep=1, microbatch=2, recompute="none", dp=1, microbatches=1)
    return plain._replace(**axes)
