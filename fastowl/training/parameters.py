"""Parameter initialization from an explicit generator."""

import torch
from torch import nn


def create_linear(
    in_features: int, out_features: int, std: float, generator: torch.Generator, bias: bool = True
) -> nn.Linear:
    """Return a layer with N(0, std^2) weights and zero bias, without using the global RNG."""
    layer = nn.Linear(in_features, out_features, bias, device="meta")
    layer.weight = nn.Parameter(torch.randn(out_features, in_features, generator=generator) * std)
    if bias:
        layer.bias = nn.Parameter(torch.zeros(out_features))
    return layer
