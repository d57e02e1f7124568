"""The choices that a dry run makes in place of a router, whose scores it does not have."""

from __future__ import annotations

import torch

MOST_EXPERTS = 1024
_ROUNDING = 50  # the busiest expert may get up to one token in this many more than was asked for


def chosen_experts(tokens: int, choices: int, experts: int, imbalance: float) -> torch.Tensor:
    """Return each token's experts, as [tokens, choices]. Expert 0 gets `imbalance` times the mean, and the rest as
    evenly as can be. It gets each token at most once.
    """
    slots = torch.arange(tokens * choices, device="cpu")
    if imbalance == 1 or choices == experts:
        return (slots % experts).view(tokens, choices)
    busiest = min(tokens, round(imbalance * tokens * choices / experts))
    uneven = (tokens * choices - busiest) % (experts - 1)  # without these, all other experts' ranks are alike
    if uneven * _ROUNDING < busiest <= tokens - uneven:
        busiest += uneven
    is_busiest = (slots % choices == 0) & (slots // choices < busiest)
    place_among_others = torch.cumsum(~is_busiest, 0) - 1
    return torch.where(is_busiest, 0, 1 + place_among_others % (experts - 1)).view(tokens, choices)
