"""The differentiable transformer block, in one form for every source library."""

import copy
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastowl.backbones.layers.linear import InputGradLinear

# These strings are part of `VisionWeights.digest`, and therefore of the file format.
type Activation = Literal["gelu", "quick_gelu"]
QUICK_GELU_SLOPE = 1.702


class Block(nn.Module):
    """A pre-norm transformer block, split so that a caller can supply its own attention.

    Args:
        attention: The attention branch's norm, fused QKV projection and output projection.
        mlp: The MLP branch's norm, input layer and output layer.
        layer_scales: The (D,) layer scale of each branch, or None.
        head_count: The number of attention heads.
        activation: The MLP's activation function.
    """

    def __init__(
        self,
        *,
        attention: tuple[nn.LayerNorm, nn.Linear, nn.Linear],
        mlp: tuple[nn.LayerNorm, nn.Linear, nn.Linear],
        layer_scales: tuple[nn.Parameter | None, nn.Parameter | None],
        head_count: int,
        activation: Activation,
    ) -> None:
        super().__init__()
        # Saved files depend on the order of these assignments, which determines
        # `VisionWeights.digest`.
        self.attention_norm, self.qkv, self.attention_out = attention
        self.mlp_norm, self.mlp_in, self.mlp_out = mlp
        self.attention_layer_scale, self.mlp_layer_scale = layer_scales
        self.head_count = head_count
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        """Map tokens (B, N, D) to (B, N, D), with unmasked self-attention."""
        queries, keys, values = self.split_heads(self.project_qkv(x))
        return self.apply_output_layers(x, compute_attention(queries, keys, values))

    def project_qkv(self, x: Tensor) -> Tensor:
        """Normalize tokens (..., D) and project them to queries, keys and values, (..., 3 D)."""
        qkv: Tensor = self.qkv(self.attention_norm(x))
        return qkv

    def split_heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Split (B, N, 3 D) into queries, keys and values, each (B, H, N, D / H)."""
        return qkv.view(*qkv.shape[:2], 3, self.head_count, -1).permute(2, 0, 3, 1, 4).unbind()

    def apply_output_layers(self, x: Tensor, attention_output: Tensor) -> Tensor:
        """Compute the block's output from its input and its concatenated heads, all (..., D)."""
        x = x + _apply_layer_scale(self.attention_out(attention_output), self.attention_layer_scale)
        hidden = self.mlp_in(self.mlp_norm(x))
        if self.activation == "gelu":
            hidden = F.gelu(hidden)
        else:
            hidden = F.silu(QUICK_GELU_SLOPE * hidden) / QUICK_GELU_SLOPE
        return x + _apply_layer_scale(self.mlp_out(hidden), self.mlp_layer_scale)

    def create_frozen_copy(self, device: torch.device, dtype: torch.dtype) -> "Block":
        """Return a frozen copy on `device` whose linear layers multiply in `dtype`."""
        layers = (self.qkv, self.attention_out, self.mlp_in, self.mlp_out)
        memo: dict[int, Any] = {id(x): InputGradLinear(x, device, dtype) for x in layers}
        return copy.deepcopy(self, memo).to(device)

    def replace_activation(self, activation: Activation) -> "Block":
        """Return a block that shares these parameters and applies `activation`."""
        block = copy.copy(self)
        block.activation = activation
        return block


def compute_attention(
    queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Tensor | None = None
) -> Tensor:
    """Compute scaled dot-product attention, and concatenate the heads.

    Args:
        queries: (B, H, Q, d).
        keys: (B, H, K, d).
        values: (B, H, K, d).
        attention_mask: (Q, K) booleans, true where a query attends to a key.

    Returns:
        (B, Q, H d).
    """
    if queries.is_cpu:
        # On the CPU two matmuls are faster than PyTorch's fused attention, especially backward.
        scores = (queries * queries.shape[3] ** -0.5) @ keys.mT
        if attention_mask is not None:
            scores = scores.masked_fill(~attention_mask, -torch.inf)
        output: Tensor = scores.softmax(3) @ values
    else:
        output = F.scaled_dot_product_attention(queries, keys, values, attn_mask=attention_mask)
    return output.transpose(1, 2).flatten(2)


def _apply_layer_scale(x: Tensor, layer_scale: Tensor | None) -> Tensor:
    return x if layer_scale is None else x * layer_scale
